"""The pickler under every message: cloudpickle, taught about arrays and wrapped functions."""

from __future__ import annotations

import functools
import io
import pickle
import sys
import types
from collections.abc import Callable, Iterable
from typing import IO, Any, Literal, NamedTuple

import cloudpickle
import jax
import numpy as np
from pytree_types.pickling import Pickler

from .._arrays import is_key
from .._compat import weakly_typed
from .._memmap import FileView, file_view, writes_are_shared
from .._reach import is_importable, is_users, lookup, name_of

LARGE = 1 << 20  # bytes from which an array is shared and not copied
_LruCached: Any = type(functools.cache(print))


# Takes an object and whether it would be copied into the pickle, as code that cannot be imported
# is. Gives a tuple as from `__reduce__` to pickle in its place, or something false.
Override = Callable[[Any, bool], Any]

# What becomes of an array in a mapped file or in shared memory. A result is copied. An argument is
# mapped again by a worker on this machine. Where that cannot be done it is copied read-only, so
# that a write fails and is not silently lost.
MappedArrays = Literal["copy", "map", "read-only"]


class Parcel(NamedTuple):
    """A pickle, with its large arrays beside it."""

    payload: bytes
    buffers: Iterable[Any] = ()

    def load(self) -> Any:
        return pickle.loads(self.payload, buffers=self.buffers)


class ArrayPickler(Pickler):
    """With `share`, large arrays are left out of the pickle and gathered in `buffers`."""

    def __init__(
        self,
        special: Override | None,
        share: bool,
        mapped: MappedArrays = "copy",
        inodes: dict[int, int | None] | None = None,
        file: IO[bytes] | None = None,
    ) -> None:
        self.file: Any = io.BytesIO() if file is None else file
        self.special, self.share, self.mapped = special, share, mapped
        self.inodes = {} if inodes is None else inodes
        self.buffers = buffers = list[np.ndarray]()

        def keep_inline(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < LARGE:
                return True
            buffers.append(np.frombuffer(buffer.raw(), np.uint8))
            return False

        super().__init__(self.file, 5, keep_inline if share else None)

    def parcel(self) -> Parcel:
        return Parcel(self.file.getvalue(), self.buffers)

    def reducer_override(self, obj: Any) -> Any:
        reduced = self._reduce(obj)
        if isinstance(obj, (type, types.FunctionType)):
            by_value = reduced is not NotImplemented and len(reduced) > 2  # it has state to set
        else:  # a wrapper, such as a jitted function, is code too
            is_wrapper = callable(obj) and "__wrapped__" in getattr(obj, "__dict__", ())
            by_value = is_wrapper and (reduced is NotImplemented or len(reduced) > 2)
        return (self.special and self.special(obj, by_value)) or reduced

    def _reduce(self, obj: Any) -> Any:
        if type(obj) in (np.ndarray, np.memmap):
            return self._reduce_numpy(obj)
        if isinstance(obj, jax.core.Tracer):
            raise TypeError(
                'it is being traced, and only backend="devices" works under a transform'
            )
        if isinstance(obj, jax.Array):
            if is_key(obj):
                return random_key, (jax.random.key_data(obj), jax.random.key_impl(obj))
            if obj.weak_type and obj.nbytes < LARGE:
                return NotImplemented
            return weakly_typed if obj.weak_type else jax_array, (np.asarray(obj),)
        if not (callable(obj) or isinstance(obj, types.ModuleType)):
            return super().reducer_override(obj)
        module = (
            obj.__name__ if isinstance(obj, types.ModuleType) else getattr(obj, "__module__", "")
        )
        if is_users(module):
            if module != "__main__" and module in sys.modules and not is_importable(module):
                cloudpickle.register_pickle_by_value(sys.modules[module])
        elif not isinstance(obj, (type, types.FunctionType)) and (name := name_of(obj)):
            return lookup, name  # a copy of jax.nn.relu would not equal the original
        if isinstance(obj, jax.custom_vjp):  # its __new__ wants arguments that pickle does not give
            return object.__new__, (type(obj),), vars(obj)
        if type(obj) is _LruCached and not (name_of(obj) and is_importable(str(module))):
            return cached_function, (obj.__wrapped__, obj.cache_parameters()), None
        return super().reducer_override(obj)

    def _reduce_numpy(self, array: np.ndarray) -> Any:
        if self.mapped == "map" and (view := file_view(array, self.inodes)):
            return FileView.open, (view,)
        is_protected = self.mapped != "copy" and array.size and writes_are_shared(array)
        is_large = self.share and array.nbytes >= LARGE and not array.dtype.hasobject
        if not (is_protected or is_large):
            return NotImplemented
        # NumPy itself would copy a bfloat16 or a strided array into the pickle.
        order: Any = "F" if array.flags.f_contiguous else "C"
        data = pickle.PickleBuffer(np.asarray(array).ravel(order).view(np.uint8).data)
        return _read_only if is_protected else numpy_array, (data, array.dtype, array.shape, order)


def numpy_array(
    data: bytes | bytearray, dtype: np.dtype, shape: tuple[int, ...], order: Any
) -> np.ndarray:
    return np.frombuffer(data, np.uint8).view(dtype).reshape(shape, order=order)


def _read_only(data: bytes, dtype: np.dtype, shape: tuple[int, ...], order: str) -> np.ndarray:
    array = numpy_array(data, dtype, shape, order)
    array.flags.writeable = False
    return array


def jax_array(value: np.ndarray) -> jax.Array:
    return jax.device_put(value)


def random_key(data: jax.Array, impl: str) -> jax.Array:
    return jax.random.wrap_key_data(data, impl=impl)


def cached_function(f: Callable[..., Any], options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(f)


def dump(value: object, special: Override | None, share: bool = False) -> Parcel:
    pickler = ArrayPickler(special, share)
    pickler.dump(value)
    return pickler.parcel()


def dump_result(result: object, refer: Override) -> bytes:
    def special(obj: object, by_value: bool) -> Any:
        if reference := refer(obj, by_value):
            return reference
        # Results must hold one function, not a copy each, to be stacked: a model's default lambda.
        is_stateless = by_value and isinstance(obj, types.FunctionType) and not obj.__closure__
        return is_stateless and (_one_copy, (dump(obj, refer).payload,))

    return dump(result, special).payload


@functools.lru_cache(maxsize=256)
def _one_copy(payload: bytes) -> Any:
    return pickle.loads(payload)
