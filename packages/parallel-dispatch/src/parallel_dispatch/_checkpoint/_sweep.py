"""A call's checkpoint: it opens the file, finds the results that still hold, and saves new ones."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from .._call import Call
from .._errors import Failure, StaleCheckpointWarning, describe
from .._run import Item
from .._shipping import dumps_portable, loads_portable
from . import _log, _old
from ._identity import (
    Program,
    TrialIds,
    Version,
    check_sweep,
    differences,
    identify_sweep,
    summarise,
)
from ._records import Index, Refusal, Saved, describe_item, pack_trials

_logger = logging.getLogger("parallel_dispatch")


class SaveError(Exception):
    """An item finished, but its result could not be saved."""

    def __init__(self, index: int, summary: str) -> None:
        super().__init__(summary)
        self.index = index


class Checkpoint:
    """The checkpoint of one call. `warn` issues a warning to whoever made the call.

    It can be used again after `close`, as an `Executor` does each time that it has tasks.
    """

    def __init__(self, call: Call, warn: Callable[[Warning], None]) -> None:
        assert call.options.checkpoint is not None
        self.path = os.path.abspath(os.path.expanduser(call.options.checkpoint))
        self._call, self._warn = call, warn
        sweep = identify_sweep(call)
        self._ids = TrialIds(call, sweep)
        self._program = Program(call)
        self._reader: IO[bytes] | None = None
        self._writer: _log.Writer | None = None
        # By index, the items that have no outcome yet, as the first fields of their trials.
        self._started: dict[int, tuple[bytes, bytes, int, bytes, str]] = {}
        self._saved_as: dict[bytes, bytes] = {}  # the ids in the file of this call's versions
        self._differences: dict[tuple[bytes, bytes], list[str]] = {}  # by the ids of two versions
        self._is_watching = not call.is_live
        self._has_saved = self._has_reported = False
        try:
            with self._explaining_errors():
                self._open(sweep)
        except BaseException:
            self.close()
            raise

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except Refusal as error:
            raise ValueError(
                f"checkpoint={self.path!r} {error}.\nNothing was overwritten. Choose another path, "
                "or delete the file to start again."
            ) from error.__cause__
        except OSError as error:
            raise OSError(
                f"Cannot open checkpoint={self.path!r}: {error}. It must be a file that can be "
                "written, on a disk that is not full."
            ) from error

    def _open(self, sweep: dict[str, str]) -> None:
        if not os.path.exists(self.path):
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
            self._append([])
        _old.convert(self.path, self._call, sweep, self._program, self._warn_of_damage)
        file = self._open_reader()
        with _log.Lock(file, shared=True):  # so that another sweep's last record is whole
            self._index = index = Index.read(file)
        check_sweep(index.sweep, sweep)
        if not index.sweep:
            self._append(_log.pack("sweep", sweep))
        if index.gaps:
            self._append(_log.pack("gaps", list(index.gaps)))
            self._warn_of_damage(len(index.trials))
        self._old_ids = _old.old_ids(self._call, index.sweep)
        if adoption := _old.settle_version(index, self._program.version):
            self._append(adoption)
        if self._call.options.on_change == "raise":  # now, so that nothing runs first
            results = (x for saved in index.trials.values() for x in saved if x.trial.error is None)
            versions = dict.fromkeys(x.trial.version for x in results)
            changes = [self._changes(saved, self._program.version) for saved in versions]
            if changes and all(changes):
                self._report(changes[-1])

    def _open_reader(self) -> IO[bytes]:
        self._reader = self._reader or open(self.path, "rb")  # noqa: SIM115
        return self._reader

    def _append(self, pieces: Sequence[bytes]) -> None:
        self._writer = self._writer or _log.Writer(self.path)
        self._writer.append(pieces)

    def _warn_of_damage(self, kept: int) -> None:
        self._warn(
            RuntimeWarning(
                f"checkpoint={self.path!r} was damaged, or cut short while it was written. Its "
                f"{kept} sound trial(s) are kept, and any item whose result was lost runs again."
            )
        )

    # Finding results

    def find(self, indices: Sequence[int], items: Sequence[Item]) -> dict[int, Any]:
        """The saved results of these items, by index. It must be given all the items, in order."""
        if self._call.is_live:
            self._program = Program(self._call)
        found, renamed = {}, []
        identify, next_id, trials = self._program.identify, self._ids.next, self._index.trials
        with self._explaining_errors():
            for index, item in zip(indices, items, strict=True):
                try:
                    content, version = identify(item)
                except TypeError as error:
                    if not self._call.is_live:
                        raise
                    found[index] = Failure.raised(error)  # an executor's other tasks go on
                    continue
                trial_id = next_id(index, content)
                candidates = trials.get(trial_id, ())
                if self._old_ids and (old := trials.get(self._old_ids(index, item))):
                    candidates = [*old, *candidates]
                    if not self._changes(_old.VERSION, version):
                        renamed.append((old[0].trial.id, trial_id, self._store(version)))
                if candidates and (saved := self._choose(candidates, version)):
                    found[index] = self._load(saved)
                else:  # the item is described now, since the function may change it
                    version_id = self._saved_as.get(version.id) or self._store(version)
                    self._started[index] = trial_id, version_id, index, *describe_item(item)
            if renamed:
                self._append(_log.pack("renamed", renamed))
        return found

    def _changes(self, saved_id: bytes, version: Version) -> list[str]:
        """The names of what has changed since a version in the file."""
        if saved_id == version.id:
            return []
        if saved_id not in self._index.versions:
            return ["something whose record was damaged"]
        if (key := (saved_id, version.id)) not in self._differences:
            saved, ignored = self._index.versions[saved_id], self._index.ignored[saved_id]
            self._differences[key] = differences(version.digests, saved, ignored)
        return self._differences[key]

    def _choose(self, candidates: Sequence[Saved], version: Version) -> Saved | None:
        """The result of this version, or else the latest one if `on_change` allows that."""
        results = [saved for saved in candidates if saved.trial.error is None]
        for saved in results:
            if not self._changes(saved.trial.version, version):
                return saved
        if not results:
            return None
        self._report(self._changes(results[-1].trial.version, version))
        return results[-1] if self._call.options.on_change == "keep" else None

    def _report(self, changes: list[str]) -> None:
        if self._has_reported:
            return
        on_change = self._call.options.on_change
        text = f"checkpoint={self.path!r} has results from before a change to {summarise(changes)}."
        if on_change == "raise":
            raise ValueError(
                f'{text}\nPass on_change="rerun" to run their items again, or "keep" to use them.'
            )
        self._has_reported = True
        if on_change == "keep":
            self._warn(StaleCheckpointWarning(f"{text} They are used as they are."))
        else:
            _logger.warning('%s Their items run again; on_change="keep" would use them.', text)

    def _load(self, saved: Saved) -> Any:
        payload = saved.read(self._open_reader())
        try:
            return loads_portable(payload)
        except Exception as error:
            raise Refusal(f"has a result that cannot be read ({describe(error)})") from error

    # Saving results

    def _store(self, version: Version) -> bytes:
        """Add a version to the file, unless one there is the same but for the sweep's own changes."""
        if version.id not in self._saved_as:
            for saved_id, saved in self._index.versions.items():
                # It must lack nothing but entries of containers, such as those of a cache.
                is_complete = all("[#" in name for name in version.digests.keys() - saved.keys())
                if is_complete and not self._changes(saved_id, version):
                    self._append([])  # so that a file that cannot be written fails before items run
                    break
            else:
                saved_id = version.id
                self._append(_log.pack("version", (saved_id, version.digests)))
                self._index.versions[saved_id] = version.digests
            self._saved_as[version.id] = saved_id
        return self._saved_as[version.id]

    def save(
        self, indices: Sequence[int], values: Sequence[Any], durations: Sequence[float | None]
    ) -> None:
        """Store a result or a `Failure` for each of these items."""
        trials: list[tuple[Any, ...]] = []
        results, unpicklable, now = [], None, time.time()
        for index, value, seconds in zip(indices, values, durations, strict=True):
            start = self._started.pop(index)
            seconds = None if seconds is None else float(seconds)
            if type(value) is Failure:
                trials.append((*start, seconds, now, describe(value.error), value.traceback, 0))
                continue
            try:
                results.append(dumps_portable(value))
            except Exception as error:
                unpicklable = unpicklable or (index, error)
            else:
                trials.append((*start, seconds, now, None, None, len(results[-1])))
        try:
            if not self._has_saved:  # not only at the end, which a kill never reaches
                self._has_saved = True
                self._note_own_changes()
            self._append(pack_trials(trials, results))
        except OSError as error:
            raise SaveError(
                min(indices),
                f"finished, but cannot be saved in checkpoint={self.path!r}: {error}.\nIf the disk "
                "is full, make room and repeat the call: what was saved is kept. The finished "
                "results are also in this error's .results.",
            ) from error
        if unpicklable:
            index, cause = unpicklable
            summary = f"has a result that cannot be pickled for the checkpoint: {describe(cause)}"
            raise SaveError(index, summary) from cause

    def _note_own_changes(self) -> None:
        """A value that changed while items ran is the sweep's log or cache, and not a setting."""
        if not self._is_watching or sys.is_finalizing():
            return
        changed = self._program.changed()
        for version_id in set(self._saved_as.values()):
            if names := changed - self._index.ignored[version_id]:
                self._append(_log.pack("ignored", (version_id, sorted(names))))
                self._index.ignored[version_id] |= names

    def stop_watching(self) -> None:
        """The caller is about to run, so from now on a change may be its doing."""
        if self._has_saved:
            with contextlib.suppress(OSError):  # at worst, items run again
                self._note_own_changes()
        self._is_watching = False

    def close(self) -> None:
        try:
            self.stop_watching()
        finally:
            for file in (self._reader, self._writer):
                if file:
                    file.close()
            self._reader = self._writer = None
