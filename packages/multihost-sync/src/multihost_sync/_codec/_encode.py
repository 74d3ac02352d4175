"""Turns a value into its structure and data, or into a digest of them."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import hashlib
import inspect
import pathlib
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from .._errors import LeafError
from . import _format as f
from . import _stdlib
from ._format import PyTree, TreeNode
from ._names import label, public_name

_PADDING = bytes(f.ALIGN)
_NATIVE = frozenset({type(None), bool, float, str})
_ABSENT = object()


def encode(value: PyTree) -> f.Payload:
    """Raises LeafError, with the path, for a part that cannot be sent."""
    encoder = Encoder()
    structure = f.pack(encoder.node(value, 0))
    head = bytes([f.VERSION]) + len(structure).to_bytes(7) + structure
    head += _PADDING[: -len(head) % f.ALIGN]
    return f.Payload([head, *encoder.buffers], len(head) + encoder.size, encoder.may_fail)


def static_fingerprint(value: PyTree) -> bytes:
    """A digest by which a receiver checks its template. What is not data counts by its type."""
    try:
        return _TemplateDigester().digest(value)
    except (LeafError, RecursionError):
        return label(type(value)).encode()


def is_key(value: PyTree) -> bool:
    if not isinstance(value, jax.Array) or isinstance(value.dtype, np.dtype):
        return False
    return jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def check_readable(array: jax.Array, *path: str) -> None:
    if isinstance(array, jax.core.Tracer):
        raise LeafError("is a tracer. Make this call outside jit, vmap and grad.", *path)
    if array.is_deleted():
        raise LeafError("has been deleted, perhaps by donating it to a jitted function.", *path)


def check_whole(array: jax.Array, *path: str) -> None:
    """Raise LeafError unless this host can read all of `array`."""
    check_readable(array, *path)
    if not is_whole(array):
        raise LeafError(
            "is sharded over several hosts, so this host has only part of it. Fetch it with "
            "compat.process_allgather(array, tiled=True), or send its addressable_shards' data.",
            *path,
        )


def is_whole(array: jax.Array) -> bool:
    return array.is_fully_addressable or (
        array.is_fully_replicated and bool(array.addressable_shards)
    )


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def one_level(value: PyTree) -> tuple[list[str], list[Any], Any]:
    """The steps to the children of a registered pytree node, the children, and its treedef."""
    top = iter([False])  # `is_leaf` says False for the node itself, and True for all below it
    pairs, treedef = jax.tree.flatten_with_path(value, is_leaf=lambda _: next(top, True))
    return [jax.tree_util.keystr(path) for path, _ in pairs], [c for _, c in pairs], treedef


def attributes(value: PyTree) -> dict[str, Any]:
    """A dataclass's fields and other attributes. The receiver skips `__init__`, so needs both."""
    found = {
        field.name: item
        for field in dataclasses.fields(value)
        if (item := getattr(value, field.name, _ABSENT)) is not _ABSENT
    }
    for name, item in getattr(value, "__dict__", {}).items():
        if name in found or not _is_cache(type(value), name):
            found[name] = item
    return found


def _is_cache(cls: type, name: str) -> bool:
    declared = inspect.getattr_static(cls, name, None)
    return name == "__orig_class__" or isinstance(declared, functools.cached_property)


class Encoder:
    """Walks a value. `node` returns the structure, and the arrays' bytes collect in `buffers`."""

    def __init__(self) -> None:
        self.buffers: list[Any] = []
        self.size = 0
        self.may_fail = False

    def node(self, value: PyTree, depth: int) -> TreeNode:
        cls = type(value)
        if cls in _NATIVE:
            return value
        if cls is np.ndarray:
            return self.array(value, f.NUMPY)
        if cls is int:
            if -(1 << 63) <= value < 1 << 64:
                return value
            return [f.BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, signed=True)]
        if cls is dict or cls is collections.OrderedDict:
            return self.mapping(f.DICT if cls is dict else f.ORDERED_DICT, value, depth)
        if cls is list or cls is tuple:
            return self.branch(f.LIST if cls is list else f.TUPLE, None, None, value, depth)
        if isinstance(value, np.generic):
            return self.array(np.asarray(value), f.SCALAR)
        if isinstance(value, jax.Array):
            return self.jax_array(value)
        if isinstance(value, np.ndarray) and not hasattr(value, "mask"):
            return self.array(np.asarray(value), f.NUMPY)
        return self.builtin(value, depth) or self.instance(value, depth)

    def builtin(self, value: PyTree, depth: int) -> TreeNode:
        cls = type(value)
        if cls is bytes or cls is bytearray:
            return [f.BYTES, cls is bytearray, self.array(np.frombuffer(value, np.uint8), f.NUMPY)]
        if cls is complex:
            return [f.COMPLEX, value.real, value.imag]
        if cls is set or cls is frozenset:
            tag = f.SET if cls is set else f.FROZENSET
            return self.branch(tag, None, None, self.order(value), depth)
        if cls is range or cls is slice:
            tag = f.RANGE if cls is range else f.SLICE
            return self.branch(tag, None, None, [value.start, value.stop, value.step], depth)
        if cls is functools.partial:
            parts = [value.func, value.args, value.keywords]
            return self.branch(f.PARTIAL, None, ["func", "args", "keywords"], parts, depth)
        if cls is pathlib.PosixPath or cls is pathlib.PurePosixPath:
            return [f.PATH, cls is pathlib.PurePosixPath, str(value)]
        if isinstance(value, np.dtype):
            return [f.DTYPE, self.dtype(value)]
        if (holder := _stdlib.BY_CLASS.get(cls)) is not None:
            self.may_fail = True  # the receiver may lack a time zone, for instance
            named = holder.split(value)
            steps = self.order(named)
            return self.branch(f.STDLIB, cls.__name__, steps, map(named.__getitem__, steps), depth)
        return None

    def instance(self, value: PyTree, depth: int) -> TreeNode:
        """Encode a value that the receiver can rebuild only with a class or function of its own."""
        self.may_fail = True
        cls = type(value)
        if isinstance(value, enum.Enum):
            return [f.ENUM, label(cls), value.value if isinstance(value, enum.Flag) else value.name]
        if is_named_tuple(cls):
            return self.branch(f.NAMED_TUPLE, label(cls), list(value._fields), value, depth)
        if dataclasses.is_dataclass(cls):
            state = attributes(value)
            what: list[Any] = [label(cls), [field.name for field in dataclasses.fields(cls)]]
            return self.branch(f.DATACLASS, what, list(state), state.values(), depth, owner=value)
        if jax.tree_util.is_tree_node(cls):
            steps, children, treedef = one_level(value)
            data = treedef.node_data()[1]
            if data is value:  # its class was given to `register_static`
                data = self.static_object(value)
            what = [label(cls), self.static_data(data, depth)]
            return self.branch(f.CUSTOM, what, steps, children, depth)
        if callable(value) and hasattr(value, "__name__"):
            return self.function(value, depth)
        return self.unknown(value, depth)

    def function(self, value: Any, depth: int) -> TreeNode:
        name = public_name(value)
        return [f.NAMED, name] if name else [f.LOCAL, label(value), None]

    def static_object(self, value: object) -> object:
        """What stands for a pytree node that is its own static data."""
        return None

    def static_data(self, data: object, depth: int) -> bytes:
        return static_fingerprint(data)

    def unknown(self, value: PyTree, depth: int) -> TreeNode:
        raise LeafError(
            f"is a {label(type(value)).replace(':', '.').removeprefix('builtins.')}, which is not "
            "data that can be sent. Turn it into arrays, numbers, str or bytes, or register its "
            "class as a pytree."
        )

    def mapping(self, tag: int, value: dict, depth: int) -> TreeNode:
        keys = self.order(value) if tag == f.DICT else list(value)
        node = self.branch(tag, None, keys, map(value.__getitem__, keys), depth)
        try:
            node[2] = [key if type(key) is str else self.node(key, depth + 1) for key in keys]
        except LeafError as error:
            raise LeafError(f"has a key that {error.problem}") from None
        return node

    def branch(
        self,
        tag: int,
        what: TreeNode,
        keys: Sequence[object] | None,
        items: Iterable[PyTree],
        depth: int,
        owner: object = None,
    ) -> list[Any]:
        if depth >= f.MAX_DEPTH:
            raise LeafError(f"is nested more than {f.MAX_DEPTH} levels deep, or contains itself.")
        children: list[Any] = []
        for item in items:
            try:
                children.append(self.node(item, depth + 1))
            except LeafError as error:
                if not _is_static(item, owner):
                    error.steps.append(f.step(tag, keys, len(children)))
                    raise
                try:
                    children.append([f.LOCAL, label(type(item)), self.static_data(item, depth)])
                except LeafError as inner:
                    inner.steps.append(f.step(tag, keys, len(children)))
                    raise
        return [tag, what, keys, children]

    def order(self, items: Iterable[Any]) -> Sequence[Any]:
        return list(items)

    def jax_array(self, value: jax.Array) -> Any:
        check_whole(value)
        if is_key(value):
            self.may_fail = True
            whole = value if value.is_fully_addressable else value.addressable_data(0)
            data = np.asarray(jax.random.key_data(whole))
            return [f.KEY, str(jax.random.key_impl(value)), self.array(data, f.NUMPY)]
        return self.array(np.asarray(value), f.WEAK if value.weak_type else f.JAX)

    def array(self, value: np.ndarray, kind: int) -> list[Any]:
        node = [f.ARRAY, kind, self.dtype(value.dtype), value.shape, self.size]
        if size := value.nbytes:
            if size < 4096:
                self.buffers.append(value.tobytes())
            else:
                self.buffers.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            if gap := -size % f.ALIGN:
                self.buffers.append(_PADDING[:gap])
            self.size += size + gap
        return node

    def dtype(self, dtype: np.dtype) -> Any:
        try:
            return f.write_dtype(dtype)
        except TypeError as error:
            raise LeafError(f"{error}. Use a list, or a numeric or fixed-width dtype.") from None


def _is_static(item: object, owner: object) -> bool:
    """Whether `item` is a field that JAX keeps in the structure of the dataclass `owner`."""
    if owner is None or not jax.tree_util.is_tree_node(type(owner)):
        return False
    return all(item is not child for child in one_level(owner)[1])


class Digester(Encoder):
    """Ignores the order of dicts and sets, and whether an array is NumPy's or JAX's."""

    def digest(self, value: PyTree, depth: int = 0) -> bytes:
        digest = hashlib.sha256(f.pack(self.node(value, depth)))
        for buffer in self.buffers:
            digest.update(buffer)
        return digest.digest()

    def order(self, items: Iterable[Any]) -> Sequence[Any]:
        listed = list(items)
        if all(type(item) is str for item in listed):
            return sorted(listed)
        return sorted(listed, key=static_fingerprint)

    def array(self, value: np.ndarray, kind: int) -> list[Any]:
        return super().array(value, f.NUMPY)


class _TemplateDigester(Digester):
    def unknown(self, value: PyTree, depth: int) -> TreeNode:
        return [f.LOCAL, label(type(value)), None]
