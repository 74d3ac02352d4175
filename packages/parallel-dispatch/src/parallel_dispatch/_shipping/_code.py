"""Sending code that a worker may have seen before.

Functions and classes that cannot be imported travel as parcels of their own, which a worker caches
by digest. So the same function is the same object on every call, and jit's cache stays warm.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import hashlib
import io
import pickle
import types
import uuid
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from .._reach import closure_of, is_users_file
from ._pickler import ArrayPickler, MappedArrays, Override, Parcel, dump, dump_result

_CACHED_PARCELS, _CACHED_BYTES = 64, 1 << 30


# In the caller. Code that comes back in a result is looked up here: unpickling a class again would
# replace its methods with copies that no longer see the caller's globals.

_originals: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()
_class_tokens: weakref.WeakKeyDictionary[type, bytes] = weakref.WeakKeyDictionary()
_sent: contextvars.ContextVar[Mapping[bytes, Any]] = contextvars.ContextVar("sent")


@contextlib.contextmanager
def originals(sent: Mapping[bytes, Any]) -> Iterator[None]:
    """Look code up in `sent` first, while one reply is unpickled.

    Equal functions share a token, and the one that `_originals` last saw may have been freed.
    """
    before = _sent.set(sent)
    try:
        yield
    finally:
        _sent.reset(before)


def _original(token: bytes) -> Any:
    sent = _sent.get({})
    return sent[token] if token in sent else _originals[token]


class Packer:
    """Pickles the values of one message, and gathers the code and JAX arrays that they refer to."""

    def __init__(self, mapped: MappedArrays = "copy") -> None:
        self.mapped = mapped
        self._inodes: dict[int, int | None] = {}
        self.code: dict[bytes, Parcel] = {}
        self.sent: dict[bytes, Any] = {}  # the objects in `code` that a result may refer to
        self.arrays: list[jax.Array] = []
        self.callables: list[Any] = []  # and modules
        self._references: dict[int, tuple[Any, Any]] = {}

    def pack_code(self, obj: object, share: bool = False) -> bytes:
        """Add a parcel to `code`, and give its digest."""
        classes = []

        def note(obj: object, by_value: bool) -> None:
            if callable(obj) or isinstance(obj, types.ModuleType):
                self.callables.append(obj)
            if by_value and isinstance(obj, type):
                token = _class_tokens.setdefault(obj, uuid.uuid4().bytes)
                _originals[token] = obj
                classes.append((token, obj))

        # The list fills while `obj` is pickled, so it is complete when its own turn comes.
        parcel = self._dump((obj, classes), note, share)
        digest = hashlib.sha256(parcel.payload)
        for buffer in parcel.buffers:
            digest.update(buffer)
        self.code[digest.digest()] = parcel
        return digest.digest()

    def pack_data(self, value: object, share: bool = False) -> Parcel:
        """With `share`, JAX arrays go to `arrays`, so that loading the parcel again is cheap."""

        def refer(obj: object, by_value: bool) -> Any:
            if id(obj) not in self._references:
                reference: Any
                if by_value:
                    token = self.pack_code(obj)
                    self.sent[token] = _originals[token] = obj
                    reference = _code, (token,)
                elif share and isinstance(obj, jax.Array):
                    reference = _shared_array, (len(self.arrays),)
                    self.arrays.append(obj)
                else:
                    if callable(obj) or isinstance(obj, types.ModuleType):
                        self.callables.append(obj)
                    return None
                self._references[id(obj)] = obj, reference
            return self._references[id(obj)][1]

        return self._dump(value, refer, share)

    def _dump(self, value: object, special: Override, share: bool) -> Parcel:
        pickler = ArrayPickler(special, share, self.mapped, self._inodes)
        pickler.dump(value)
        return pickler.parcel()

    def pack_arrays(self) -> Parcel:
        return dump(self.arrays, None, share=True)


# In the worker.


def _closure_state(f: object) -> bytes:
    """Bytes that change when a plain function changes its closure. Large arrays are left out."""
    file = io.BytesIO()
    if isinstance(f, types.FunctionType) and f.__closure__:
        with contextlib.suppress(Exception):  # even part of a pickle shows most changes
            _StatePickler(file, 5, buffer_callback=lambda x: x.raw().nbytes < 1 << 16).dump(f)
    return file.getvalue()


class _StatePickler(pickle.Pickler):
    def persistent_id(self, obj: object) -> int | None:
        # The file tells whose function it is, since a worker may not have imported its module.
        if isinstance(obj, types.FunctionType) and is_users_file(obj.__code__.co_filename):
            return None
        return (
            id(obj)
            if callable(obj) or isinstance(obj, (types.ModuleType, jax.Array, np.memmap))
            else None
        )

    def reducer_override(self, obj: object) -> Any:
        if not isinstance(obj, types.FunctionType):
            return NotImplemented
        return list, (), None, (cell.cell_contents for cell in closure_of(obj).values())


class _Loaded(NamedTuple):
    """Cached code, with its classes' attributes and its closure's state as they arrived."""

    obj: Any
    classes: list[tuple[type, dict[str, Any]]]
    size: int
    state: bytes


class Unpacker:
    """A worker's cache of code, and the parcels of its current call."""

    def __init__(self) -> None:
        self._cache: collections.OrderedDict[bytes, _Loaded] = collections.OrderedDict()
        self._tokens: dict[int, bytes] = {}
        self.begin({}, Parcel(b""))

    def begin(self, code: dict[bytes, Parcel], arrays: Parcel) -> None:
        self.parcels = collections.ChainMap({}, code)  # a chunk's, then the call's
        self._array_parcel = arrays
        self._arrays: list[jax.Array] = []
        self._checked: set[bytes] = set()

    def clear(self) -> None:
        self._cache.clear()

    def array(self, position: int) -> jax.Array:
        if not self._arrays or self._arrays[position].is_deleted():  # an item donated it
            self._arrays = self._array_parcel.load()
        return self._arrays[position]

    def code(self, digest: bytes, comes_back: bool = True) -> Any:
        """The function or class with this digest. `comes_back` says that a result may hold it."""
        if comes_back and self._has_changed(digest):  # no item may see what another did to it
            self._tokens.pop(id(self._cache.pop(digest).obj), None)
        if digest not in self._cache:
            self._load(digest)
        self._cache.move_to_end(digest)
        obj, classes, *_ = self._cache[digest]
        if classes and digest not in self._checked:
            # All parcels share one class object, and a later one may have changed it.
            self._checked.add(digest)
            for cls, attributes in classes:
                for name, value in attributes.items():
                    if vars(cls).get(name) is not value:
                        setattr(cls, name, value)
        if comes_back:
            self._remember(obj, digest)
        return obj

    def _has_changed(self, digest: bytes) -> bool:
        loaded = self._cache.get(digest)
        return loaded is not None and _closure_state(loaded.obj) != loaded.state

    def _load(self, digest: bytes) -> None:
        parcel = self.parcels[digest]
        obj, classes = parcel.load()
        for token, cls in classes:
            self._remember(cls, token)
        size = len(parcel.payload) + sum(map(len, parcel.buffers))
        while self._cache and (
            len(self._cache) >= _CACHED_PARCELS
            or size + sum(entry.size for entry in self._cache.values()) > _CACHED_BYTES
        ):
            self._cache.popitem(last=False)
        attributes = [(cls, dict(vars(cls))) for _, cls in classes]
        self._cache[digest] = _Loaded(obj, attributes, size, _closure_state(obj))

    def _remember(self, obj: object, token: bytes) -> None:
        if id(obj) not in self._tokens:
            self._tokens[id(obj)] = token
            _originals[token] = obj  # so that the worker can check that a pickle of its own loads
            weakref.finalize(obj, self._tokens.pop, id(obj), None)

    def dumps(self, result: object) -> bytes:
        """Pickle a result. Code that came from the caller goes back as a reference to the original."""

        def refer(obj: object, by_value: bool) -> Any:
            token = self._tokens.get(id(obj))
            return token and not self._has_changed(token) and (_original, (token,))

        return dump_result(result, refer)


unpacker = Unpacker()


def _code(digest: bytes) -> Any:
    return unpacker.code(digest)


def _shared_array(position: int) -> jax.Array:
    return unpacker.array(position)
