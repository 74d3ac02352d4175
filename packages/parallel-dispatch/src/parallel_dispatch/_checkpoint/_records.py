"""The kinds of record in a checkpoint, and what a file's records add up to."""

from __future__ import annotations

import collections
import dataclasses
import pickle
import reprlib
from collections.abc import Iterable, Sequence
from typing import IO, Any, NamedTuple

from .._arrays import is_array
from .._reach import ATOMS
from .._run import Item
from .._shipping import dump_without_code
from .._snapshots import SmallFile
from . import _log

_ITEM_BYTES = 1 << 14  # a larger item is stored only as its label


class Refusal(Exception):
    """A file cannot be used. The text completes the sentence "The file ..."."""


class Trial(NamedTuple):
    """One item's outcome, as it is stored. The pickles of the results are the record's data."""

    id: bytes
    version: bytes  # the id of the `Version` that it ran under
    position: int
    item: bytes  # its pickle, or empty if it is large or cannot be pickled
    label: str  # a short text of the item, in case its pickle cannot be loaded
    seconds: float | None
    finished: float | None  # seconds since 1970
    error: str | None
    traceback: str | None
    size: int  # of its result's pickle


class Saved(NamedTuple):
    trial: Trial
    offset: int  # of its result in the file

    def read(self, file: IO[bytes]) -> bytes:
        file.seek(self.offset)
        return file.read(self.trial.size)


def pack_trials(trials: Iterable[Sequence[Any]], results: Sequence[bytes]) -> list[bytes]:
    return _log.pack("trials", list(map(tuple, trials)), results)


@dataclasses.dataclass
class Index:
    """Everything in a file but the results themselves."""

    sweep: dict[str, str] = dataclasses.field(default_factory=dict)  # see `identify_sweep`
    versions: dict[bytes, dict[str, bytes]] = dataclasses.field(default_factory=dict)
    # By version, the names of the values that the sweep itself changes.
    ignored: dict[bytes, set[str]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(set)
    )
    trials: dict[bytes, list[Saved]] = dataclasses.field(
        default_factory=dict
    )  # by id, oldest first
    gaps: dict[int, _log.Gap] = dataclasses.field(
        default_factory=dict
    )  # not yet reported, by start

    @classmethod
    def read(cls, file: IO[bytes]) -> Index:
        first_line = file.readline(100)
        if first_line.startswith(_log.TITLE) and first_line != _log.FIRST_LINE:
            number = first_line.removeprefix(_log.TITLE).decode(errors="replace").strip()
            raise Refusal(f"has format {number}, and this release reads up to {_log.FORMAT}")
        if first_line not in (b"", _log.FIRST_LINE):
            raise Refusal("is not a checkpoint, or its first line is damaged")
        index = cls()
        for record in _log.scan(file):
            if isinstance(record, _log.Gap):
                index.gaps[record.start] = record
            else:
                index._add(record)
        return index

    def _add(self, record: _log.Record) -> None:
        match record.kind, record.fields:
            case "sweep", sweep:
                self.sweep = self.sweep or sweep
            case "version", (version, digests):
                self.versions[version] = digests
            case "ignored", (version, names):
                self.ignored[version].update(names)
            case "gaps", starts:
                for start in starts:
                    self.gaps.pop(start, None)
            case "trials", rows:
                offset = record.data_offset
                for trial in map(Trial._make, rows):
                    self._add_trial(Saved(trial, offset))
                    offset += trial.size
            case "renamed", renamings:
                for old_id, new_id, version in renamings:
                    for trial, offset in self.trials.pop(old_id, ()):
                        self._add_trial(Saved(trial._replace(id=new_id, version=version), offset))

    def _add_trial(self, saved: Saved) -> None:
        earlier = self.trials.setdefault(saved.trial.id, [])
        if earlier and earlier[-1].trial.error is not None:  # a failure gives way to what follows
            earlier.pop()
        earlier.append(saved)


def describe_item(item: Item) -> tuple[bytes, str]:
    """The `item` and `label` of a trial."""
    value = item[0] if len(item) == 1 else item
    if type(value) in ATOMS and len(pickled := pickle.dumps(value, 5)) <= _ITEM_BYTES:
        return pickled, ""
    file = SmallFile(_ITEM_BYTES)
    try:
        dump_without_code(value, file)
    except Exception:
        return b"", _LABELS.repr(value)
    return file.getvalue(), _LABELS.repr(value)


class _Labels(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxdict = self.maxlist = self.maxtuple = 12
        self.maxstring = self.maxother = 200

    def repr_instance(self, x: Any, level: int) -> str:
        if is_array(x) and x.ndim:  # printing its values would take longer than many items do
            return f"<{x.dtype} array of shape {x.shape}>"
        return super().repr_instance(x, level)


_LABELS = _Labels()
