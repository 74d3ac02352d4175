"""Tensors that have a shape, strides, a device and a storage, but no data."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from op_cost_tracer._graph.op import TensorInfo
from op_cost_tracer.torch import _compat

if TYPE_CHECKING:
    from op_cost_tracer.torch._tape import Allocation, Axis, Tape

META, CPU = torch.device("meta"), torch.device("cpu")


class DataDependentError(ValueError):
    """The traced program needs the values in a tensor, to choose a branch or a shape.

    The message names the line.
    """


class Geometry:
    """Everything about a tensor but its data. Equal ones share an object, so they hash quickly."""

    __slots__ = ("device", "distinct", "dtype", "offset", "shape", "span", "stride", "type")

    def __init__(
        self,
        shape: tuple[int, ...],
        stride: tuple[int, ...],
        offset: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.shape, self.stride, self.offset = shape, stride, offset
        self.dtype, self.device = dtype, device
        self.type = TensorInfo(shape, dtype_name(dtype))
        axes = list(zip(shape, stride, strict=True))
        last = offset + sum((size - 1) * step for size, step in axes)
        self.span = 0 if 0 in shape else last + 1  # elements of the storage that it reaches
        # A broadcast or a window shows one element many times.
        self.distinct = min(self.span, math.prod(size for size, step in axes if step))

    def meta(self) -> Any:
        storage = torch.empty(max(self.span, self.offset), dtype=self.dtype, device=META)
        return storage.as_strided(self.shape, self.stride, self.offset)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Known(enum.IntEnum):
    """Where a storage's values come from. A result is as known as its least known operand."""

    NO = 0
    FROM_DATA = 1
    CONSTANT = 2


class AbstractStorage:
    """Shared by a tensor and its views, and dropped when a real one would be freed."""

    __slots__ = ("allocation", "known", "tape", "varies")

    def __init__(self, tape: Tape, allocation: Allocation) -> None:
        self.tape, self.allocation, self.known = tape, allocation, Known.NO
        self.varies: frozenset[Axis] = frozenset()  # see _copies.py

    def __del__(self) -> None:
        self.tape.free(self.allocation)


class AbstractTensor(torch.Tensor):
    """What each traced op returns. Unlike a meta tensor it keeps its device, so autocast works."""

    geometry: Geometry
    buffer: AbstractStorage
    values: Any = None  # a real tensor, for a small one made from constants

    __torch_function__ = _compat.no_torch_function

    @classmethod
    def __torch_dispatch__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        raise RuntimeError(
            f"{func} got a tensor that was made during a trace, and has no data. Use such tensors "
            "only inside the traced function, and on its thread."
        )

    def __repr__(self) -> str:
        return f"tensor(..., size={self.geometry.shape}, dtype={self.geometry.dtype})"


def make_abstract(geometry: Geometry, buffer: AbstractStorage) -> AbstractTensor:
    abstract: AbstractTensor = _compat.make_wrapper_subclass(
        AbstractTensor,
        geometry.shape,
        geometry.stride,
        geometry.offset,
        dtype=geometry.dtype,
        device=geometry.device,
    )
    abstract.geometry, abstract.buffer = geometry, buffer
    return abstract


def reshape_in_place(abstract: AbstractTensor, geometry: Geometry) -> None:
    """Give a tensor another geometry, as `t_` and `resize_` do."""
    _compat.set_geometry(abstract, geometry.shape, geometry.stride, geometry.offset)
    abstract.geometry = geometry


class UnknownFloat(float):
    """What `.item()` gives for a float. It can be logged and computed with, but not tested."""

    refuse: Callable[[], NoReturn]

    def _same(self, *_: Any) -> UnknownFloat:
        return self

    def _arithmetic(self, other: Any) -> Any:
        return self if isinstance(other, int | float) else NotImplemented

    def _refuse(self, *_: Any) -> NoReturn:
        self.refuse()

    __hash__ = float.__hash__
    __neg__ = __pos__ = __abs__ = _same
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _arithmetic
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = _arithmetic  # type: ignore[assignment]
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _arithmetic
    __bool__ = __int__ = __trunc__ = __floor__ = __ceil__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _refuse

    def __round__(self, digits: Any = None) -> Any:
        return self.refuse() if digits is None else self


def map_tensors(fn: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `fn` to each tensor. torch's `tree_map` makes cycles that would keep tensors alive."""
    if isinstance(tree, torch.Tensor):
        return fn(tree)
    if type(tree) in (tuple, list):
        return type(tree)([map_tensors(fn, item) for item in tree])
    if type(tree) is dict:
        return {key: map_tensors(fn, item) for key, item in tree.items()}
    return tree


def tensors_in(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_tensors(found.append, tree)
    return found
