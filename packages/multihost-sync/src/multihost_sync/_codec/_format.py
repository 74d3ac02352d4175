"""The layout of an encoded value.

    version (1 byte) | length of the structure (7 bytes) | structure (msgpack) | data

The data holds the arrays, each aligned to 16 bytes. In the structure None, bool, float, str and
ints of up to 64 bits stand for themselves, and all else is a list that starts with a tag.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import ml_dtypes
import msgpack
import numpy as np

PyTree: TypeAlias = Any  # a value of the program
TreeNode: TypeAlias = Any  # a piece of the structure, as described above

VERSION = 1
ALIGN = 16
MAX_DEPTH = 100

# The tags of leaves, with what follows each in its list
ARRAY = 0  # kind, dtype, shape, offset
KEY = 1  # implementation, array of key data
BYTES = 2  # whether mutable, array
BIG_INT = 3  # two's complement bytes
COMPLEX = 4  # real, imaginary
DTYPE = 5  # dtype
NAMED = 6  # name of a function or class
ENUM = 7  # name of the class, name or value of the member
PATH = 8  # whether pure, text
LOCAL = 9  # description of something that must come from the template
# The tags of containers. Each is followed by its class (or None), its children's keys (or None) and
# its children.
LIST = 10
TUPLE = 11
DICT = 12
SET = 13
FROZENSET = 14
ORDERED_DICT = 15
RANGE = 16
SLICE = 17
PARTIAL = 18
NAMED_TUPLE = 19
DATACLASS = 20
CUSTOM = 21  # a registered pytree node
STDLIB = 22  # one of the holders in `_stdlib.py`
OBJECT = 23  # a function or an object that `_fingerprint.py` has taken apart; it is never sent

# Kinds of array
NUMPY, SCALAR, JAX, WEAK = range(4)


@dataclasses.dataclass(slots=True)
class Payload:
    """An encoded value. Its large buffers are views of the caller's arrays, and not copies."""

    buffers: list[Any]  # flat bytes
    size: int
    may_fail: bool  # whether the receiver needs types, functions or a template of its own

    def join(self) -> bytes:
        return b"".join(self.buffers)

    def chunks(self, limit: int) -> Iterator[tuple[int, Any]]:
        """(offset, bytes) pieces. Small buffers are joined; large ones are sliced, not copied."""
        offset = held = 0
        small: list[Any] = []
        for buffer in self.buffers:
            large = len(buffer) >= limit // 4
            if held and (large or held >= limit):
                yield offset, b"".join(small)
                offset, held, small = offset + held, 0, []
            if large:
                for start in range(0, len(buffer), limit):
                    yield offset + start, buffer[start : start + limit]
                offset += len(buffer)
            else:
                small.append(buffer)
                held += len(buffer)
        if held:
            yield offset, b"".join(small)


def pack(structure: TreeNode) -> bytes:
    return msgpack.packb(structure, unicode_errors="surrogatepass", buf_size=1024)


def unpack(data: memoryview) -> TreeNode:
    return msgpack.unpackb(data, unicode_errors="surrogatepass")


def write_dtype(dtype: np.dtype) -> Any:
    """A dtype as plain data. Raises TypeError for one whose items are pointers."""
    if dtype.hasobject or dtype.kind == "T":
        raise TypeError(f"has dtype {dtype}, which holds pointers")
    if dtype.names is not None:
        fields: list[Any] = [(name, *dtype.fields[name][:2]) for name in dtype.names]  # type: ignore[index]
        return [dtype.itemsize, [[name, write_dtype(part), at] for name, part, at in fields]]
    if dtype.subdtype is not None:
        return [list(dtype.shape), write_dtype(dtype.base)]
    return _dtype_name(dtype)


@functools.lru_cache(256)
def _dtype_name(dtype: np.dtype) -> str:
    name = dtype.name if dtype.type.__module__ == ml_dtypes.__name__ else dtype.str
    if read_dtype(name) != dtype:
        raise TypeError(f"has dtype {dtype}, which is not NumPy's or JAX's")
    return name


def read_dtype(written: TreeNode) -> np.dtype:
    if isinstance(written, str):
        return _named_dtype(written)
    size, parts = written
    if isinstance(size, list):
        return np.dtype((read_dtype(parts), tuple(size)))
    return np.dtype(
        {
            "names": [name for name, _, _ in parts],
            "formats": [read_dtype(part) for _, part, _ in parts],
            "offsets": [at for _, _, at in parts],
            "itemsize": size,
        }
    )


@functools.lru_cache(256)
def _named_dtype(name: str) -> np.dtype:
    if name in ml_dtypes.__all__:
        return np.dtype(vars(ml_dtypes)[name])
    if name[:1] not in "<>|" or name[1:2] not in "biufcmMSUV" or "," in name:
        raise TypeError(f"has dtype {name!r}, which is not plain data")
    return np.dtype(name)


def step(tag: int, keys: Sequence[object] | None, index: int) -> str:
    """A child's part of a path, as `jax.tree_util.keystr` would write it."""
    if keys is None:
        return f"[{index}]"
    return (
        f"[{keys[index]!r}]"
        if tag in (DICT, ORDERED_DICT)
        else f"{'.' * (tag not in (CUSTOM, STDLIB))}{keys[index]}"
    )
