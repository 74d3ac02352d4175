"""Rewriting an old checkpoint in format 3, once its sweep is run again.

Format 1 knew a result by its position, so the call's items give its trials their ids. Format 2 has
ids of its own. Its trials keep those until their items turn up, and are then renamed.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import re
import sqlite3
from collections.abc import Callable, Iterator

import jax
import numpy as np

from ..._call import Call
from ..._errors import describe
from ..._reach import key_token
from ..._shipping import dumps_portable, loads_portable
from .. import _log
from .._identity import Program, TrialIds, Version, check_sweep
from .._records import Index, Refusal, Trial, describe_item, pack_trials
from . import _database
from ._identity import digest, identify_sweep

VERSION = b"format 2"  # that its trials have. What it stands for is settled by `settle_version`.
_CAPTURED = b"format 2's digests"  # a version with the few values that this format knew of
_KEY = re.compile(r"""\[(b?'(?:[^'\\]|\\.)*'|b?"(?:[^"\\]|\\.)*"|[^\]]*)\]""")
_BROKEN_PICKLE = (pickle.UnpicklingError, EOFError, UnicodeDecodeError)

Records = Iterator[list[bytes] | None]  # None for damage


def convert(
    path: str, call: Call, sweep: dict[str, str], program: Program, warn: Callable[[int], None]
) -> None:
    """Replace an old file in one step, so that a kill leaves one format or the other, whole.

    `warn` is told how many trials were sound, if some were not.
    """
    path = os.path.realpath(path)
    if _database.is_old(path):
        with open(path, "rb+") as old, _log.Lock(old):
            if _database.is_old(path):  # still, now that no other sweep is converting it
                _rewrite(path, call, sweep, program, warn)
    for end in _database.SIDE_FILES:  # they too may hold the text of captured values
        if os.path.exists(path + end) and _is_converted(path):
            os.remove(path + end)


def _is_converted(path: str) -> bool:
    with open(path, "rb") as file:
        return file.readline(100) == _log.FIRST_LINE


def _rewrite(
    path: str, call: Call, sweep: dict[str, str], program: Program, warn: Callable[[int], None]
) -> None:
    draft = f"{path}-converting"  # always this name, so that the next try removes what a kill left
    counts = {"kept": 0, "lost": 0}
    try:
        with contextlib.suppress(FileNotFoundError):
            os.remove(draft)
        with _database.opened(path) as (db, number), _log.open_private(draft, "xb") as file:
            _log.write_all(file, [_log.FIRST_LINE])
            head, trials = (_format_1 if number == 1 else _format_2)(db, call, sweep, program)
            _log.write_all(file, head)
            for record in trials:
                counts["kept" if record else "lost"] += 1
                _log.write_all(file, record or [])
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(draft)
    if counts["lost"]:
        warn(counts["kept"])


def _format_1(
    db: sqlite3.Connection, call: Call, sweep: dict[str, str], program: Program
) -> tuple[list[bytes], Records]:
    advice = (
        ". It has format 1, which covers the items too. Repeat the original call once, with "
        "parallel_map, to convert it. After that the items may change"
    )
    if call.lazy and call.has_iterator():  # it may be endless
        raise Refusal(f"cannot be resumed from an iterator{advice}")
    call.read_all()
    now = identify_sweep(call, zip(call.argnums, call.mapped, strict=True))
    saved = dict.fromkeys(now, "") | dict(db.execute("SELECT name, value FROM sweep"))
    check_sweep(saved, now, advice)

    def trials() -> Records:
        ids, versions = TrialIds(call, sweep), set()
        for index, item in enumerate(call.items()):
            content, version = program.identify(item)
            trial_id = ids.next(index, content)
            for (payload,) in db.execute("SELECT value FROM results WHERE item = ?", (index,)):
                try:
                    result = dumps_portable(_database.load_result(payload))
                except _BROKEN_PICKLE:
                    yield None
                    continue
                except Exception as error:
                    raise Refusal(
                        f"has a result that cannot be read ({describe(error)})"
                    ) from error
                record = []
                if version.id not in versions:
                    versions.add(version.id)
                    record = _log.pack("version", (version.id, version.digests))
                trial = (
                    trial_id,
                    version.id,
                    index,
                    *describe_item(item),
                    *[None] * 4,
                    len(result),
                )
                yield record + pack_trials([trial], [result])

    return _log.pack("sweep", sweep), trials()


def _format_2(
    db: sqlite3.Connection, call: Call, sweep: dict[str, str], program: Program
) -> tuple[list[bytes], Records]:
    now = identify_sweep(call)
    check_sweep({row[0]: row[1] for row in _database.read_rows(db, "sweep")}, now)
    # A name that has several digests had results under each, so it matches no value.
    captured: dict[str, bytes] = {}
    ignored = []
    for name, text, _ in _database.read_rows(db, "captured"):
        name = _KEY.sub(lambda match: key_token(match[1]), name)
        captured[name] = captured.get(name, b"") + bytes.fromhex(text)
        if not text:
            ignored.append(name)
    head = _log.pack("sweep", sweep | {"format 2": digest(now).hex()})
    head += _log.pack("version", (_CAPTURED, captured)) + _log.pack("ignored", (VERSION, ignored))
    trials = (row and pack_trials([_as_trial(row)], [row.result]) for row in _database.scan(db))
    return head, trials


def _as_trial(row: _database.Row) -> Trial:
    item = b"" if b"cloudpickle" in row.item else row.item  # its code brought captured values
    outcome = row.seconds, row.finished, row.error, row.traceback
    return Trial(row.id, VERSION, row.position, item, row.label, *outcome, len(row.result))


def settle_version(index: Index, version: Version) -> list[bytes]:
    """Tell the index what the results from format 2 rest on. Gives a record to add, if any.

    If the values that they were saved with still hold, they become results of the present version.
    """
    if VERSION in index.versions or _CAPTURED not in index.versions:
        return []
    changed = [
        name
        for name, saved in index.versions[_CAPTURED].items()
        if name not in index.ignored[VERSION] and _has_changed(name, saved, version)
    ]
    if changed:
        index.versions[VERSION] = dict.fromkeys(changed, b"")
        return []
    index.versions[VERSION] = version.digests
    return _log.pack("version", (VERSION, version.digests))


def _has_changed(name: str, saved: bytes, version: Version) -> bool:
    if name not in version.pieces or name.replace(" in ", " (2) in ") in version.pieces:
        return False  # format 2 merged the variables of two closures of one function
    value = version.pieces[name].value
    is_model = jax.tree_util.is_tree_node(type(value)) and not isinstance(
        value, (tuple, list, dict)
    )
    if isinstance(value, np.memmap) or (is_model and value is not None):
        return False  # it had only a summary of these
    try:
        return digest([digest(value)]) != saved
    except Exception:
        return True


def read_trials(path: str) -> Iterator[tuple[Trial, Callable[[], object]] | None]:
    """Each trial of an old file with a function that loads its result, and None for damage."""
    with _database.opened(path) as (db, number):
        if number == 1:
            for index, payload in db.execute("SELECT item, value FROM results"):
                trial = Trial(b"", b"", index, b"", "", None, None, None, None, len(payload))
                yield trial, functools.partial(_database.load_result, payload)
            return
        for row in _database.scan(db):
            if row is None:
                yield None
            else:
                yield _as_trial(row), functools.partial(loads_portable, row.result, stand_ins=True)
