"""The file of format 3: a first line, and then records that are only ever added at its end.

Nothing is written in place and there is no second file. So a reader needs no lock and no right to
write, a kill can tear only the last record, and damage costs only the records that it touches.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import pickle
import struct
import sys
import time
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

FORMAT = 3
TITLE = b"parallel-dispatch checkpoint, format "
FIRST_LINE = b"%s%d\n" % (TITLE, FORMAT)

_MARK = b"\xf1record\x8a"
_HEADER = struct.Struct("<8sQQ16s")  # the mark, the sizes of the fields and the data, a checksum
_BLOCK_BYTES = 1 << 20
_SYNC_SECONDS = 1.0


class Record(NamedTuple):
    kind: str
    fields: Any  # built-in values only
    data_offset: int  # where in the file its data start


class Gap(NamedTuple):
    """Bytes that are no sound record."""

    start: int
    is_last: bool  # so a writer may be adding it just now


def pack(kind: str, fields: object, data: Sequence[bytes] = ()) -> list[bytes]:
    """The bytes of a record, in pieces. A large result is not copied."""
    pickled = pickle.dumps((kind, fields), 5)
    size = sum(map(len, data))
    body = [pickled, b"".join(data)] if size < _BLOCK_BYTES else [pickled, *data]
    checksum = hashlib.sha256()
    for piece in body:
        checksum.update(piece)
    header = _HEADER.pack(_MARK, len(pickled), size, checksum.digest()[:16])
    return [b"".join([header, *body])] if size < _BLOCK_BYTES else [header, *body]


def scan(file: IO[bytes]) -> Iterator[Record | Gap]:
    """All that the file holds after its first line, up to where it ends now."""
    offset, end = len(FIRST_LINE), os.fstat(file.fileno()).st_size
    gap_start = None
    while offset < end:
        if record := _record_at(file, offset, end):
            offset = file.tell()
            if gap_start is not None:
                yield Gap(gap_start, is_last=False)
            gap_start = None
            yield record
        else:
            gap_start = gap_start or offset
            offset = _next_mark(file, offset + 1, end)
    if gap_start is not None:
        yield Gap(gap_start, is_last=True)


def _record_at(file: IO[bytes], offset: int, end: int) -> Record | None:
    file.seek(offset)
    if len(header := file.read(_HEADER.size)) < _HEADER.size:
        return None
    mark, fields_size, data_size, expected = _HEADER.unpack(header)
    data_offset = offset + _HEADER.size + fields_size
    if mark != _MARK or data_offset + data_size > end:
        return None
    pickled = file.read(fields_size)
    checksum = hashlib.sha256(pickled)
    for start in range(0, data_size, _BLOCK_BYTES):
        checksum.update(file.read(min(_BLOCK_BYTES, data_size - start)))
    if checksum.digest()[:16] != expected:
        return None
    kind, fields = pickle.loads(pickled)
    return Record(kind, fields, data_offset)


def _next_mark(file: IO[bytes], offset: int, end: int) -> int:
    for start in range(offset, end, _BLOCK_BYTES):
        file.seek(start)
        if (found := file.read(_BLOCK_BYTES + len(_MARK)).find(_MARK)) >= 0:
            return start + found
    return end


def open_private(path: str, mode: str) -> IO[bytes]:
    """Open a file without a buffer. If that creates it, only its owner may read it."""
    return open(path, mode, buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600))


def write_all(file: IO[bytes], pieces: Sequence[bytes]) -> None:
    for piece in pieces:
        written = file.write(piece)
        while written < len(piece):
            written += file.write(memoryview(piece)[written:])


class Lock:
    """Has writers take turns, where the file system can. On NFS it also refreshes the file's size."""

    def __init__(self, file: IO[bytes], shared: bool = False) -> None:
        self._file, self._shared = file, shared

    if sys.platform == "win32":

        def _set(self, is_held: bool) -> None:
            pass

    else:

        def _set(self, is_held: bool) -> None:
            import fcntl

            held = fcntl.LOCK_SH if self._shared else fcntl.LOCK_EX
            with contextlib.suppress(OSError):  # many cluster file systems have no locks
                fcntl.flock(self._file, held if is_held else fcntl.LOCK_UN)

    def __enter__(self) -> None:
        self._set(True)

    def __exit__(self, *details: object) -> None:
        self._set(False)


class Writer:
    """Adds records to a file."""

    def __init__(self, path: str) -> None:
        self._file = open_private(path, "ab")
        self._lock = Lock(self._file)
        self._synced_at = time.monotonic()

    def append(self, pieces: Sequence[bytes]) -> None:
        """Add all of these bytes or, if the disk is full, none."""
        with self._lock:
            size = self._file.seek(0, os.SEEK_END)
            try:
                write_all(self._file, pieces if size else [FIRST_LINE, *pieces])
            except BaseException:
                with contextlib.suppress(OSError):
                    self._file.truncate(size)
                raise
        # What is written outlives this process. This makes it outlive the machine too.
        if time.monotonic() > self._synced_at + _SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced_at = time.monotonic()

    def close(self) -> None:
        self._file.close()
