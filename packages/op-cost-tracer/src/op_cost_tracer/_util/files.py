"""Read and write users' files."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import stat
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

PathLike = str | os.PathLike[str]
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # the first that is valid holds


def read_text(path: PathLike, *, limit: int) -> str:
    """Text as editors save it: UTF-8, UTF-16 or Windows-1252."""
    with open(path, "rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise ValueError(
            f"{path} is larger than the limit of {limit // 10**6} MB. Is it the right file?"
        )
    readings = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf)
    if not readings:
        raise ValueError(f"{path} is not text. Save it as UTF-8.")
    return str(min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding)))


def named_or_loaded(kind: Any, given: object, example: str) -> Any:
    """The `Hardware` or `Software` that an argument means: itself, a built-in name or a file."""
    if isinstance(given, kind):
        return given
    if not isinstance(given, str | os.PathLike):
        raise TypeError(
            f"{kind.__name__.lower()} must be a {kind.__name__}, a name such as {example!r} or a "
            f"path, got {given!r:.60}."
        )
    text = os.fspath(given)
    is_file = text.endswith(".toml") or os.sep in text or os.path.isfile(text)
    return kind.load(text) if is_file else kind.named(text)


def read_json(path: PathLike, *, limit: int) -> dict[str, Any]:
    """The JSON object in a file of at most `limit` bytes."""
    text = read_text(path, limit=limit)
    try:
        data = json.loads(text)
    except json.JSONDecodeError as error:
        cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        raise ValueError(
            f"{path} is not valid JSON: {error.msg.removesuffix(' at')} at line {error.lineno}, "
            f"column {error.colno}.{' The file seems to be truncated.' if cut else ''}"
        ) from None
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{path} cannot be read as JSON: {error}.") from None
    if not isinstance(data, dict):
        raise ValueError(f"{path} must hold a JSON object, but holds a {type(data).__name__}.")
    return data


def refuse_newer(path: PathLike, version: int, newest: int) -> None:
    if version > newest:
        raise ValueError(
            f"{path} has the newer format version {version}, and this release reads up to "
            f"{newest}. Upgrade op-cost-tracer."
        )


def write_text(path: PathLike, text: str) -> None:
    """Replace a file whole or not at all, and keep its mode. A stream is written to as it is."""
    data = text.encode("utf-8", errors="backslashreplace")
    try:
        if (descriptor := _descriptor(path)) is not None:
            # Opening it again would truncate a log that it appends to.
            with open(descriptor, "wb", closefd=False) as stream:
                stream.write(data)
        elif not _replace(Path(os.path.realpath(path)), data):
            Path(path).write_bytes(data)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None


def _descriptor(path: PathLike) -> int | None:
    """The open stream of this process that a path means, such as /dev/stdout or the file behind it."""
    if match := re.fullmatch(r"/(?:dev|proc/self)/fd/(\d{1,9})", os.path.abspath(path)):
        return int(match[1])
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(os.stat(path), os.fstat(descriptor)):
                return descriptor
    return None


def _replace(target: Path, data: bytes) -> bool:
    """Put a finished draft in a file's place, unless that would change more than its contents."""
    old = target.stat() if os.path.lexists(target) else None
    if old is not None:
        plain = stat.S_ISREG(old.st_mode) and old.st_nlink == 1
        if not (plain and os.access(target, os.W_OK) and os.access(target.parent, os.W_OK)):
            return False
    draft = target.with_name(f".{os.urandom(16).hex()}.tmp")
    try:
        # A private file's new text is never readable by others, even for a moment.
        with open(
            os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else 0o666), "wb"
        ) as file:
            file.write(data)
        if old is not None:
            new = draft.stat()
            if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
                try:
                    os.chown(draft, old.st_uid, old.st_gid)
                except PermissionError:
                    return False
            draft.chmod(stat.S_IMODE(old.st_mode))
        draft.replace(target)
        return True
    finally:
        draft.unlink(missing_ok=True)


def write_if_asked(path: PathLike | None, text: str) -> str:
    if path is not None:
        write_text(path, text)
    return text
