"""Reading the SQLite files of formats 1 and 2, without ever writing to them."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import itertools
import os
import pickle
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..._compat import weakly_typed
from ..._reach import lookup
from ..._shipping import cached_function, jax_array, random_key
from .._records import Refusal

SIDE_FILES = ("-wal", "-journal", "-shm")
_APPLICATION = int.from_bytes(b"PDsp")
_LONGEST_GAP = 50_000  # unreadable rows in a row, after which a scan stops looking for more


def is_old(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(16) == b"SQLite format 3\0"


@contextlib.contextmanager
def opened(path: str) -> Iterator[tuple[sqlite3.Connection, int]]:
    """The database, and its format."""
    with contextlib.ExitStack() as stack:
        address = f"{Path(path).as_uri()}?immutable=1"
        if logs := [end for end in SIDE_FILES[:2] if os.path.exists(path + end)]:
            # SQLite takes in what a killed sweep left in its log by writing, so it gets a copy.
            copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), "copy")
            for end in (*logs, ""):
                shutil.copyfile(path + end, f"{copy}{end}")
            address = copy.as_uri()
        try:
            db = stack.enter_context(contextlib.closing(sqlite3.connect(address, uri=True)))
            db.text_factory = lambda data: data.decode(
                errors="replace"
            )  # for the checksum to catch
            db.execute("PRAGMA writable_schema = ON")  # or SQLite will not open a truncated file
            (application,) = db.execute("PRAGMA application_id").fetchone()
            (number,) = db.execute("PRAGMA user_version").fetchone()
            if application != _APPLICATION or number not in (1, 2):
                raise Refusal("is a database, but not a checkpoint")
            yield db, number
        except sqlite3.DatabaseError as error:
            raise Refusal(f"is not a checkpoint, or is damaged ({error})") from error


def _is_damage(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_CORRUPT


# Format 2


class Row(NamedTuple):
    """One item's outcome, as it is stored."""

    id: bytes
    position: int
    label: str  # a short text of the item
    item: bytes  # its pickle, or empty if it is large or cannot be pickled
    seconds: float | None
    finished: float | None  # seconds since 1970
    error: str | None
    traceback: str | None
    result: bytes  # its pickle, or empty if the item failed


def _checksum(*values: object) -> bytes:
    total = hashlib.sha256()
    for value in values:
        data = value if isinstance(value, bytes) else ascii(value).encode()
        total.update(len(data).to_bytes(8))
        total.update(data)
    return total.digest()[:16]


def read_rows(db: sqlite3.Connection, table: str) -> list[tuple[str, ...]]:
    """The sound rows of `sweep` or `captured`."""
    try:
        rows = db.execute(f"SELECT * FROM {table}").fetchall()
    except sqlite3.DatabaseError as error:
        if not _is_damage(error):
            raise
        return []
    return [row[:-1] for row in rows if _checksum(*row[:-1]) == row[-1]]


def _verified(db: sqlite3.Connection, row: tuple[Any, ...]) -> Row | None:
    """A row's trial with the parts of its result joined, or None if its checksum is wrong."""
    *fields, result, count, expected = row
    if count != 0:
        parts = db.execute("SELECT data FROM parts WHERE id = ? ORDER BY number", fields[:1])
        pieces = [result, *(data for (data,) in parts)]
        if not all(isinstance(piece, bytes) for piece in pieces):
            return None
        result = b"".join(pieces)
    trial = Row(*fields, result)  # type: ignore[call-arg]
    return trial if _checksum(*trial) == expected else None


def scan(db: sqlite3.Connection) -> Iterator[Row | None]:
    """Every sound trial, and a None for each damaged row or stretch of rows."""
    gap = 0
    # One row at a time, because a query over the table stops at the first damaged page.
    for rowid in itertools.count(1):
        try:
            row = db.execute("SELECT * FROM trials WHERE rowid = ?", (rowid,)).fetchone()
            if (
                row is None
                and not db.execute("SELECT 1 FROM trials WHERE rowid > ?", (rowid,)).fetchone()
            ):
                return
            trial = row and _verified(db, row)
        except sqlite3.DatabaseError as error:
            if not _is_damage(error):
                raise
            row = trial = None
        if row or not gap:
            yield trial
        gap = 0 if row else gap + 1
        if gap > _LONGEST_GAP:
            return


# Format 1, whose pickles name private functions of release 0.1.0


def load_result(payload: bytes) -> Any:
    """Unpickle one saved result."""
    return _Unpickler(io.BytesIO(payload)).load()


_MOVED = {
    ("parallel_dispatch._pickling", "_jax_array"): jax_array,
    ("parallel_dispatch._pickling", "_key"): random_key,
    ("parallel_dispatch._pickling", "_lookup"): lookup,
    ("parallel_dispatch._pickling", "_cached"): cached_function,
    ("parallel_dispatch._pickling", "_one_copy"): functools.lru_cache(maxsize=256)(load_result),
    ("parallel_dispatch._compat", "weakly_typed"): weakly_typed,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _MOVED.get((module, name)) or super().find_class(module, name)
