"""How formats 1 and 2 knew a sweep and its items. Stored files hold these digests, so nothing changes."""

from __future__ import annotations

import copyreg
import enum
import functools
import hashlib
import os
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from ..._arrays import is_array, is_key
from ..._call import Call
from ..._reach import closure_of, qualified_name
from ..._run import Item
from .._identity import TrialIds, bound_inputs


def identify_sweep(call: Call, items: Iterable[tuple[int, object]] = ()) -> dict[str, str]:
    """Format 1 also passed the `items`."""
    inputs = [sorted(call.argnums), ("key", call.options.key), (None, bound_inputs(call.f))]
    digests = map(digest, [*inputs, *items, *call.unmapped()])
    return {
        "function": qualified_name(call.f),
        "inputs": hashlib.sha256(b"".join(sorted(digests))).hexdigest(),
        "checkpoint_version": digest(call.options.checkpoint_version).hex(),
    }


def old_ids(call: Call, sweep: Mapping[str, str]) -> Callable[[int, Item], bytes] | None:
    """If a file was converted from format 2, a function that gives each item's id there in turn."""
    if "format 2" not in sweep:
        return None
    ids = TrialIds(call, sweep)

    def next_id(index: int, item: Item) -> bytes:
        try:
            content = b"".join(sorted(map(digest, zip(call.argnums, item, strict=True))))
        except Exception:  # so format 2 cannot have held it
            return b""
        number = ids.next(index, content)[-8:]
        return hashlib.sha256(bytes.fromhex(sweep["format 2"]) + content + number).digest()

    return next_id


def digest(value: Any, parents: tuple[int, ...] = ()) -> bytes:
    """The SHA-256 of a value. `parents` has the ids of the values around it, to detect cycles."""
    cls = type(value)
    if value is None or cls in (bool, float, complex):
        return _hash(cls.__name__, repr(value).encode())
    if cls is int:
        return _hash("int", hex(value).encode())
    if cls is str:
        return _hash("str", value.encode(errors="surrogatepass"))
    if cls in (bytes, bytearray):
        return _hash("bytes", value)
    if id(value) in parents:
        return _hash("cycle", str(parents.index(id(value))).encode())
    inner = functools.partial(digest, parents=(*parents, id(value)))
    if cls in (list, tuple):
        return _hash(cls.__name__, b"".join(map(inner, value)))
    if cls in (dict, set, frozenset):
        members = value.items() if cls is dict else value
        return _hash(cls.__name__, b"".join(sorted(map(inner, members))))
    if is_array(value) and not isinstance(value, np.ma.MaskedArray):
        array = np.asarray(jax.random.key_data(value) if is_key(value) else value)
        if array.dtype.hasobject or array.dtype.names:  # their bytes hold addresses or padding
            data: Any = inner(array.tolist())
        else:
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return _hash(f"array {value.dtype} {array.shape}", data)
    return _hash("object", inner(_parts(value)))


def _hash(tag: str, data: Any) -> bytes:
    result = hashlib.sha256(tag.encode() + b"\0")
    result.update(data)
    return result.digest()


def _parts(value: Any) -> Any:
    """Simpler values that determine this one."""
    name = qualified_name(type(value))
    if isinstance(value, os.PathLike):
        return "path", os.fspath(value)
    if isinstance(value, enum.Enum):
        return name, value.name
    if isinstance(value, types.ModuleType):
        return "module", value.__name__
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, types.FunctionType) and not hasattr(value, "__wrapped__"):
        # All lambdas have one name, and so do all closures of one function.
        code = value.__code__ if value.__name__ == "<lambda>" else None
        closure = [cell.cell_contents for cell in closure_of(value).values()]
        return qualified_name(value), code, closure, value.__defaults__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if callable(value) and hasattr(value, "__name__"):
        wrapped = getattr(value, "__wrapped__", None)
        is_local = "<" in qualified_name(value)
        return qualified_name(value), bound_inputs(value), wrapped if is_local else None
    if isinstance(value, (set, frozenset)):
        return name, set(value)
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return name, reduced
    # The first part is the function that rebuilds it, whose name may change with its library.
    return name, reduced[1:3], [list(extra or ()) for extra in reduced[3:5]]
