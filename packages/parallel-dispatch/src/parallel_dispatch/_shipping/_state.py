"""The state of the user's modules. A worker imports those afresh, and so misses later changes.

The caller sends a digest of each variable that its function reaches. The worker compares those with
its own values, and asks for the ones that differ. So what nobody has changed is not sent, and stays the
worker's own: its data sets, its locks, and the objects that are compared by identity.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from .._errors import SharedStateError, describe
from .._memmap import file_view
from .._reach import Contents, Part, Skim, Walk, is_importable, is_users, lookup, name_of
from ._code import Packer, unpacker
from ._pickler import LARGE, MappedArrays, Parcel

_MISSING = object()


class Place(NamedTuple):
    """An attribute of a module, or of a class or function in it."""

    module: str
    owner: str  # a qualified name, or empty for the module itself
    attribute: str

    def find_owner(self) -> Any:
        return lookup(*self[:2]) if self.owner else importlib.import_module(self.module)

    def get(self) -> Any:
        owner = self.find_owner()
        if isinstance(owner, types.FunctionType):
            return getattr(owner, self.attribute, _MISSING)
        return vars(owner).get(self.attribute, _MISSING)

    def __str__(self) -> str:
        return ".".join(filter(None, self))


class State(NamedTuple):
    """Some of the caller's variables, on their way to a worker."""

    digests: dict[Place, bytes]
    included: set[Place]
    values: Parcel  # of those, by place. It is one pickle, so that what was one object stays one.
    unsendable: dict[Place, str]  # why these are not included


class Lacking(Exception):
    """A worker needs the values of these places."""

    def __init__(self, places: list[Place]) -> None:
        self.places = places


class _ValueWalk(Walk):
    def take_apart(self, value: Any) -> Contents:
        if isinstance(value, np.ndarray) and (view := file_view(value, {})):
            # Its contents may be larger than memory, and another node sees another inode.
            return Contents("mapped file", view._replace(inode=0))
        return super().take_apart(value)


class Variables:
    """In the caller, the variables of importable modules that some code reaches."""

    wanted: ClassVar[set[Place]] = set()  # what any worker has asked for, and is sent from then on

    def __init__(self, mapped: MappedArrays) -> None:
        self.mapped = mapped
        self._skim, self._walk = Skim(), _ValueWalk()
        self.digests: dict[Place, bytes] = {}

    def add(self, callables: Iterable[object]) -> None:
        """Take in what these functions, classes and callable objects reach."""
        distinct = list({id(x): x for x in callables}.values())
        parts = self._skim.reach([self._skim.of(distinct, whole=True)]) if distinct else []
        places = [place for part in parts for place in _places(part)]
        for module, name in filter(None, map(name_of, distinct)):  # a name may have been rebound
            if "." not in name and is_users(module) and is_importable(module):
                places.append(Place(module, "", name))
        for place in places:
            if place not in self.digests:
                self.digests[place] = self._walk.digest(place.get())

    def pack(self, places: Iterable[Place], packer: Packer, share: bool = False) -> State:
        digests = {place: self.digests[place] for place in places}
        values = {place: _as_sent(place) for place in digests if place in self.wanted}
        unsendable = {place: why for place, x in values.items() if (why := self._obstacle(x))}
        # A function that opens a connection on first use must do so again in each worker. So its
        # module keeps the globals that its code assigns, with any flag that says "already open".
        lazy = {
            x for x in digests if not x.owner and (x.module, x.attribute) in self._skim.assigned
        }
        modules = {place.module for place in lazy & unsendable.keys()}
        kept = {place for place in lazy if place.module in modules}
        kept |= {place for place in unsendable if _is_declared(place)}
        digests = {place: digests[place] for place in digests if place not in kept}
        sendable = {x: values[x] for x in values if x in digests and x not in unsendable}
        return State(digests, set(sendable), packer.pack_data(sendable, share), unsendable)

    def _obstacle(self, value: object) -> str:
        if isinstance(value, np.memmap) and value.nbytes >= LARGE and self.mapped != "map":
            return "it is a mapped file, and another node has other files"
        try:
            Packer(self.mapped).pack_data(value, share=True)
        except Exception as error:
            return describe(error)
        return ""


def _places(part: Part) -> list[Place]:
    """Where a worker finds its own value of a part. What is sent by value has no such place."""
    owner = part.owner
    if isinstance(owner, types.ModuleType):
        name: tuple[str, str] | None = owner.__name__, ""
    else:
        name = name_of(owner)
    if name is None or not is_importable(name[0]):
        return []
    if not isinstance(owner, types.FunctionType):
        return [Place(*name, part.attribute)]
    if part.attribute.startswith("."):
        return [Place(*name, part.attribute[1:])]
    return [Place(*name, "__defaults__"), Place(*name, "__kwdefaults__")]


def _is_wrapper(f: object) -> bool:
    """After `f = jax.grad(f)`, the name of this wrapper would find another function in a worker."""
    return (
        isinstance(f, types.FunctionType) and hasattr(f, "__wrapped__") and is_users(f.__module__)
    )


def _is_declared(place: Place) -> bool:
    """Whether this is a decorated function or a descriptor, which may differ only in a cache."""
    value = place.get()
    if isinstance(value, types.FunctionType) or hasattr(value, "__wrapped__"):
        name = ".".join(filter(None, [place.owner, place.attribute]))
        return name_of(value) == (place.module, name)
    return bool(place.owner) and hasattr(type(value), "__get__")


def _as_sent(place: Place) -> Any:
    """A variable's value. A wrapper is copied, so that it has no name to be pickled by."""
    f = place.get()
    if not _is_wrapper(f):
        return f
    copy = types.FunctionType(f.__code__, f.__globals__, None, f.__defaults__, f.__closure__)
    copy.__kwdefaults__ = f.__kwdefaults__
    return functools.update_wrapper(copy, f.__wrapped__)


# In the worker: the digest of the value that each variable last had, and its id if it is code.
_last: dict[Place, tuple[bytes, int | None]] = {}


def assign(state: State, undo: contextlib.ExitStack) -> None:
    """Give this worker's variables the caller's values, until `undo` is closed."""
    walk = _ValueWalk()
    differing = [x for x, digest in state.digests.items() if _own_digest(x, walk) != digest]
    for place in differing:
        if place in state.unsendable:
            raise SharedStateError(
                f"{place} is not what a worker gets by importing {place.module}, and it cannot be "
                f"sent ({state.unsendable[place]}).\nCreate it inside the function, keep your "
                'settings apart from what cannot be pickled, or use backend="threads".'
            )
    if lacking := [place for place in differing if place not in state.included]:
        raise Lacking(lacking)
    values: Mapping[Place, Any] = state.values.load() if differing else {}
    for place in differing:
        owner, old = place.find_owner(), place.get()
        if old is _MISSING:
            undo.callback(delattr, owner, place.attribute)
        else:
            undo.callback(setattr, owner, place.attribute, old)
        setattr(owner, place.attribute, values[place])

    now: dict[Place, tuple[bytes, int | None]] = {
        x: (digest, None) for x, digest in state.digests.items()
    }
    now |= {x: (state.digests[x], id(values[x])) for x in differing if _is_code(values[x])}
    if any(_last.get(place, version) != version for place, version in now.items()):
        _clear_caches()
    _last.update(now)


def _own_digest(place: Place, walk: Walk) -> bytes | None:
    value = place.get()
    return None if value is _MISSING else walk.digest(value)


def _is_code(value: object) -> bool:
    """A script's function has one digest whatever its code, but each version is another object."""
    return callable(value) and getattr(value, "__module__", None) == "__main__"


def _clear_caches() -> None:
    """Forget what was traced or memoised under the values of an earlier call."""
    jax.clear_caches()
    unpacker.clear()
    for name in filter(is_users, list(sys.modules)):
        for value in list(getattr(sys.modules[name], "__dict__", {}).values()):
            if hasattr(type(value), "cache_clear"):
                value.cache_clear()
