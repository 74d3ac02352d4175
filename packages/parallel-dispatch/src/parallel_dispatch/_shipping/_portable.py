"""Pickles for another run of the same program: a checkpoint's reader, or another host.

A script's classes go by name, so that the reader gets instances of its own. Checkpoints outlive
releases, so these pickles name no private module. They refer to this package's constructors by the
ids in `_CONSTRUCTORS`, which are part of the checkpoint format, and to libraries by public names.
"""

from __future__ import annotations

import functools
import io
import pickle
import sys
import types
from collections.abc import Mapping
from typing import IO, Any

import jax
import numpy as np

from .._arrays import NUMPY_NUMBERS, is_concrete, is_key
from .._compat import weakly_typed
from .._reach import is_users, lookup, name_of
from ._pickler import (
    ArrayPickler,
    cached_function,
    jax_array,
    numpy_array,
    random_key,
)

_ATOMS = (type(None), bool, int, float, str, bytes)

# Classes and functions that both sides have but cannot import, by module and qualified name.
LocalCode = Mapping[tuple[str, str], object]


def dumps_portable(value: object, local_code: LocalCode | None = None) -> bytes:
    if type(value) in _ATOMS:
        return pickle.dumps(value, 5)
    file = io.BytesIO()
    _PortablePickler(file, local_code or {}).dump(value)
    return file.getvalue()


def dump_without_code(value: object, file: IO[bytes]) -> None:
    """Pickle data alone. A copy of a function or class would bring the values that it captures."""

    def by_name(obj: Any, by_value: bool) -> Any:
        if by_value and not isinstance(obj, type):
            raise pickle.PicklingError(f"{obj!r} has no name")
        return by_value and (lookup, (obj.__module__, obj.__qualname__))

    pickler = _PortablePickler(file, {}, root=file)
    pickler.special = by_name
    pickler.dump(value)


def loads_portable(
    payload: bytes, local_code: LocalCode | None = None, stand_ins: bool = False
) -> Any:
    """With `stand_ins`, an instance of a class that cannot be found becomes a namespace."""
    return _PortableUnpickler(payload, local_code or {}, stand_ins).load()


def _numpy_scalar(data: bytes, dtype: np.dtype) -> np.generic:
    return np.frombuffer(data, dtype)[0]


def _own_array(data: bytes, dtype: np.dtype, shape: tuple[int, ...], order: str) -> np.ndarray:
    return numpy_array(
        data if isinstance(data, bytearray) else bytearray(data), dtype, shape, order
    )


@functools.lru_cache(maxsize=256)
def _one_copy(payload: bytes) -> Any:
    """Results must hold one function, not a copy each, to be stacked: a model's default lambda."""
    return loads_portable(payload)


_CONSTRUCTORS: dict[str, Any] = {
    "numpy array": _own_array,
    "numpy scalar": _numpy_scalar,
    "jax array": jax_array,
    "weakly typed jax array": weakly_typed,
    "random key": random_key,
    "cached function": cached_function,
    "name": lookup,
    "function": _one_copy,
}
_IDS = {id(constructor): name for name, constructor in _CONSTRUCTORS.items()}


class _PortablePickler(ArrayPickler):
    def __init__(self, file: IO[bytes], local_code: LocalCode, root: object = None) -> None:
        super().__init__(None, share=False, file=file)
        self._local_code, self._root = local_code, root

    def persistent_id(self, obj: object) -> str | None:
        return _IDS.get(id(obj))

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) in (np.ndarray, np.memmap) and obj.size and not obj.dtype.hasobject:
            order: Any = "F" if obj.flags.f_contiguous else "C"
            data = pickle.PickleBuffer(np.asarray(obj).ravel(order).view(np.uint8).data)
            return _own_array, (data, obj.dtype, obj.shape, order)
        if type(obj) is np.ndarray and not obj.size:
            return np.empty, (obj.shape, obj.dtype)
        if type(obj) in NUMPY_NUMBERS:
            return _numpy_scalar, (obj.tobytes(), obj.dtype)
        if is_concrete(obj) and not is_key(obj) and jax.typeof(obj).weak_type:
            return weakly_typed, (np.asarray(obj),)
        if callable(obj) and (name := self._name_for(obj)):
            return lookup, name
        is_lambda = isinstance(obj, types.FunctionType) and not (obj.__closure__ or name_of(obj))
        if is_lambda and self._root is None:
            file = io.BytesIO()
            _PortablePickler(file, {}, root=obj).dump(obj)
            return _one_copy, (file.getvalue(),)
        return super().reducer_override(obj)

    def _name_for(self, obj: object) -> tuple[str, str] | None:
        """The name to store, if the standard pickler would copy this or name a private module."""
        if (name := name_of(obj)) is None:
            local = getattr(obj, "__module__", ""), getattr(obj, "__qualname__", "")
            return local if self._local_code.get(local) is obj else None
        return name if is_users(name[0]) else _public_name(*name)


@functools.lru_cache(maxsize=1024)
def _public_name(module: str, name: str) -> tuple[str, str] | None:
    """Where a library exports something that it defines in a private module."""
    if "._" not in module:
        return None
    package, obj = module.partition(".")[0], lookup(module, name)
    public = [m for m in sys.modules.copy() if m.partition(".")[0] == package and "._" not in m]
    for candidate in sorted(public, key=lambda m: (m.count("."), m)):
        if getattr(sys.modules.get(candidate), "__dict__", {}).get(name) is obj:
            return candidate, name
    return None


class _StandIn(types.SimpleNamespace):
    """An instance of a class that the reader lacks, with its attributes or its `args`."""

    def __new__(cls, *args: object) -> _StandIn:
        self = super().__new__(cls)
        if args:
            self.args = args
        return self

    def __init__(self, *args: object) -> None:
        pass


class _PortableUnpickler(pickle.Unpickler):
    def __init__(self, payload: bytes, local_code: LocalCode, stand_ins: bool) -> None:
        super().__init__(io.BytesIO(payload))
        self._local_code, self._stand_ins = local_code, stand_ins

    def persistent_load(self, name: str) -> Any:
        return self.find_class if name == "name" else _CONSTRUCTORS[name]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in self._local_code:
            return self._local_code[module, name]
        try:
            return lookup(module, name)
        except (ImportError, AttributeError):
            if not self._stand_ins:
                raise
            return _stand_in(name)


@functools.cache
def _stand_in(name: str) -> type:
    return type(name, (_StandIn,), {})
