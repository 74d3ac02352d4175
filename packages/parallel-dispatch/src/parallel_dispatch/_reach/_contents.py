"""What one value holds, whatever its layout in memory and whichever process made it."""

from __future__ import annotations

import contextvars
import copyreg
import enum
import functools
import gc
import hashlib
import io
import marshal
import os
import random
import sys
import types
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from pytree_types import ConfigVar

from .._arrays import is_key
from ._bytecode import read_code
from ._modules import is_users, is_users_function, name_of, qualified_name

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_SEQUENCES = frozenset({list, tuple, set, frozenset})
_DICT_VIEWS: Any = (type({}.keys()), type({}.values()), type({}.items()))
_BLOCK_BYTES = 1 << 22
_Jitted: Any = type(jax.jit(abs))
_Cached: Any = type(functools.cache(abs))
# What `functools.wraps` copies.
LABELS = {"__doc__", "__module__", "__name__", "__qualname__", "__annotations__", "__type_params__"}
_jax_digests: dict[int, bytes] = {}  # by id, for as long as the array lives


class Unreadable(TypeError):
    """A value that shows nothing of its state, such as a lock or a connection."""


class Contents(NamedTuple):
    """A kind of value, and the simpler values that determine one of that kind."""

    kind: str
    members: Iterable[Any] = ()
    is_ordered: bool = True


def encode(plain: Any) -> bytes:
    """Equal bytes for equal built-in data. Later versions of marshal depend on what is shared."""
    return marshal.dumps(plain, 2)


def contents(value: Any, as_argument: bool) -> Contents:
    """Take a value apart.

    With `as_argument`, the order of a dict and the library of an array make no difference.

    Raises:
        Exception: the value cannot be taken apart.
    """
    cls = type(value)
    if cls in _SEQUENCES or cls is dict:
        if len(value) > 32 and _is_plain(value, with_dicts=not as_argument):
            return Contents("plain", [hashlib.sha256(encode(value)).digest()])
        if cls is dict:
            return Contents("dict", list(value.items()), is_ordered=not as_argument)
        return Contents(cls.__name__, list(value), is_ordered=cls in (list, tuple))
    if cls in (np.ndarray, np.memmap) or isinstance(value, (np.generic, jax.Array)):
        library = isinstance(value, jax.Array), getattr(value, "weak_type", np.isscalar(value))
        form = f"array {value.dtype} {value.shape} {'' if as_argument else library}"
        return Contents(form, [_elements(value)])
    if isinstance(value, os.PathLike) and not is_users(cls.__module__):
        return Contents("path", [os.fspath(value)])
    if isinstance(value, enum.Enum):
        return Contents("enum", [cls, value.name, value.value])
    if isinstance(value, (set, frozenset)):
        return Contents("subclass of set", [cls, set(value), getattr(value, "__dict__", None)])
    if isinstance(value, ConfigVar):
        return Contents("ConfigVar", [value.name, value.value])
    if isinstance(value, contextvars.ContextVar):
        return Contents("ContextVar", [value.name, value.get(None)])
    if is_global_state(value):
        return Contents(qualified_name(cls))
    return _code_contents(value) or _table_contents(value) or _pickled_contents(value, as_argument)


def is_global_state(value: object) -> bool:
    """Whether this belongs to the process: its environment, or a generator such as `random`'s."""
    if isinstance(value, (random.Random, np.random.RandomState)):
        owners = (getattr(draw, "__self__", None) for draw in (random.random, np.random.rand))
        return any(value is owner for owner in owners)
    return isinstance(value, type(os.environ))


def _is_plain(value: object, with_dicts: bool) -> bool:
    """Whether this is built-in data a few levels deep. It looks at one whole level at a time."""
    allowed = ATOMS | _SEQUENCES | ({dict} if with_dicts else set())
    level = [value]
    for _ in range(5):
        kinds = set(map(type, level))
        if kinds <= ATOMS or not kinds <= allowed:
            return kinds <= ATOMS
        level = gc.get_referents(*level)
    return False


def _elements(array: Any) -> Any:
    if isinstance(array, jax.Array):
        if id(array) not in _jax_digests:
            data = jax.random.key_data(array) if is_key(array) else array
            _jax_digests[id(array)] = _elements(np.asarray(data))
            weakref.finalize(array, _jax_digests.pop, id(array), None)
        return _jax_digests[id(array)]
    array = np.atleast_1d(np.asarray(array))
    if array.dtype.names:  # its bytes include padding
        return [array[name] for name in array.dtype.names]
    if array.dtype.hasobject:  # its bytes are addresses
        return array.ravel().tolist()
    total = hashlib.sha256()
    rows = max(1, _BLOCK_BYTES // max(1, array[:1].nbytes))
    for start in range(0, len(array) if array.nbytes else 0, rows):
        block = np.ascontiguousarray(array[start : start + rows])
        total.update(block.reshape(-1).view(np.uint8).data)
    return total.digest()


def closure_of(f: types.FunctionType) -> dict[str, types.CellType]:
    """The cells of a function's closure that hold a value, by name."""
    cells = zip(f.__code__.co_freevars, f.__closure__ or (), strict=True)
    return {name: cell for name, cell in cells if cell != types.CellType()}


def attributes_of(obj: object) -> dict[str, Any]:
    return {name: x for name, x in getattr(obj, "__dict__", {}).items() if name not in LABELS}


def _code_contents(value: Any) -> Contents | None:
    """For a library's code, and for what wraps a function."""
    if isinstance(value, types.MethodType):
        return Contents("method", [value.__func__, value.__self__])
    if isinstance(value, (staticmethod, classmethod)):
        return Contents(type(value).__name__, [value.__func__])
    if isinstance(value, property):
        return Contents("property", [value.fget, value.fset, value.fdel])
    if isinstance(value, functools.cached_property):
        return Contents("cached property", [value.func])
    if isinstance(value, types.CodeType):
        return Contents("code", [read_code(value).digest])
    if type(value) in (_Jitted, _Cached):  # the rest of them is caches and line numbers
        return Contents(type(value).__name__, [value.__wrapped__])
    if isinstance(value, type):
        return Contents(qualified_name(value))
    if isinstance(value, types.FunctionType) and not is_users_function(value):
        code = value.__code__
        closure = [cell.cell_contents for cell in closure_of(value).values()]
        held = [closure, value.__defaults__, value.__kwdefaults__, vars(value).get("__wrapped__")]
        name = f"{value.__globals__.get('__name__')}.{code.co_qualname}"
        return Contents(name, [code if code.co_name == "<lambda>" else None, *held])
    return None


def _table_contents(value: Any) -> Contents | None:
    """For tensors and data frames, whose pickles hold addresses or depend on their history."""
    torch, pandas = sys.modules.get("torch"), sys.modules.get("pandas")
    if torch and isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().cpu().resolve_conj().resolve_neg()
        data = dense.contiguous().reshape(-1).view(torch.uint8).numpy()
        return Contents(f"tensor {value.dtype} {tuple(value.shape)} {value.requires_grad}", [data])
    if pandas and isinstance(value, pandas.DataFrame):
        columns = [column.array for _, column in value.items()]
        return Contents("table", [type(value), value.columns, value.index, value.attrs, *columns])
    if pandas and isinstance(value, pandas.Series):
        return Contents("column", [type(value), value.name, value.index, value.attrs, value.array])
    return None


def _pickled_contents(value: Any, as_argument: bool) -> Contents:
    cls = type(value)
    if cls is types.MappingProxyType:
        return Contents("mapping", [dict(value)])
    if cls in _DICT_VIEWS:
        return Contents(cls.__name__, list(value))
    if isinstance(value, (memoryview, bytearray)):
        return Contents(cls.__name__, [np.asarray(value)])
    if isinstance(value, jax.Device):
        return Contents("device", [str(value)])
    if isinstance(value, io.IOBase) and hasattr(value, "name"):
        raise Unreadable(f"it holds an open file, a {cls.__name__}")
    if cls.__module__ == "itertools":  # Python 3.12 warns if these are pickled
        raise Unreadable(f"it holds an iterator, a {cls.__name__}")
    try:
        reducer = copyreg.dispatch_table.get(cls)
        reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        if not attributes_of(value):
            raise
        return Contents("object", [cls, attributes_of(value)])
    if type(reduced) is str:
        return Contents("global", [cls, reduced, name_of(value)])
    # The first part is the function that rebuilds it, whose name may change with its library.
    arguments, state, items, entries = [*reduced, None, None, None][1:5]
    if is_users(cls.__module__) and not as_argument and type(state) is not tuple:
        state = dict(getattr(value, "__dict__", ())) or state  # `__getstate__` may leave some out
    if callable(value) and type(state) is dict:
        state = {name: x for name, x in state.items() if name not in LABELS}
    return Contents("object", [cls, arguments, state, list(items or ()), list(entries or ())])
