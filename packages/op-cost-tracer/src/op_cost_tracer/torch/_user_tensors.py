"""The user's own tensors, whether real, meta or fake.

Ops see an abstract stand-in for each. Whatever the trace does change in them is put back after it.
"""

from __future__ import annotations

from typing import Any

import torch

from op_cost_tracer._graph.op import TensorInfo
from op_cost_tracer.torch import _compat
from op_cost_tracer.torch._abstract import (
    CPU,
    META,
    AbstractStorage,
    AbstractTensor,
    Geometry,
    Known,
    make_abstract,
)
from op_cost_tracer.torch._tape import Tape
from op_cost_tracer.torch._values import is_followed


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether the trace made this tensor. To hold on to it would keep it in memory."""
    return all(type(plain) is AbstractTensor for plain in _compat.plain_tensors(tensor))


class UserTensors:
    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.names: dict[int, str] = {}
        self.arguments: set[int] = set()
        # By id. Each tensor is held, so that its id is not used again.
        self.used: dict[int, tuple[Any, AbstractTensor]] = {}
        # What calls get in place of a tensor. None asks for a detached copy on first use.
        self.replaced: dict[int, Any] = {}
        self._geometries: dict[Any, Geometry] = {}
        self._dense: dict[Geometry, Geometry] = {}
        self._storages: dict[int, AbstractStorage] = {}
        self._states: dict[int, tuple[Any, ...]] = {}
        self._reshaped: list[tuple[Any, ...]] = []
        self._wrapped: list[tuple[Any, str, Any]] = []

    def geometry_of(self, tensor: torch.Tensor, device: torch.device) -> Geometry:
        key = tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype, device
        return self._geometries.get(key) or self._geometries.setdefault(key, Geometry(*key))

    def gradient_geometry(self, tensor: torch.Tensor) -> Geometry:
        """The geometry of this tensor's gradient."""
        geometry = self.abstract(tensor).geometry
        if geometry not in self._dense:
            with _compat.no_dispatch_mode():
                self._dense[geometry] = self.geometry_of(
                    torch.empty_like(geometry.meta()), geometry.device
                )
        return self._dense[geometry]

    def check_dense(self, tensor: torch.Tensor) -> None:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise NotImplementedError(
                f"trace: {self.tape.here().line} uses a sparse, nested or quantised tensor, whose "
                "size its shape does not give. Trace the dense or padded form."
            )

    def abstract(self, tensor: torch.Tensor) -> AbstractTensor:
        return tensor if type(tensor) is AbstractTensor else self.stand_in(tensor)

    def blank(self, tensor: torch.Tensor) -> AbstractTensor:
        """A tensor of the same geometry, whose memory is not counted."""
        geometry, tape = self.abstract(tensor).geometry, Tape()
        return make_abstract(geometry, AbstractStorage(tape, tape.allocate(geometry.type, 0, None)))

    def stand_in(self, tensor: torch.Tensor) -> AbstractTensor:
        """The abstract tensor that ops see in place of one of the user's."""
        if entry := self.used.get(id(tensor)):
            return entry[1]
        self.check_dense(tensor)
        self.remember(tensor)
        fake = hasattr(tensor, "fake_device")
        device = tensor.fake_device if fake else tensor.device
        if fake and device.type == "cuda" and not torch.cuda.is_available():
            device = META
        geometry, storage = self.geometry_of(tensor, device), tensor.untyped_storage()
        buffer = self._storages.get(_compat.storage_id(storage))
        first = buffer is None
        if buffer is None:
            name, size = self.names.get(id(tensor), "constant"), storage.nbytes()
            count = size // tensor.element_size()
            whole = (
                geometry.type
                if geometry.type.size == count
                else TensorInfo((count,), geometry.type.dtype)
            )
            buffer = AbstractStorage(self.tape, self.tape.allocate(whole, size, None, name))
            self._storages[_compat.storage_id(storage)] = buffer
        abstract = make_abstract(geometry, buffer)
        self.used[id(tensor)] = tensor, abstract
        if (
            first
            and not fake
            and device != META
            and is_followed(tensor)
            and not tensor.requires_grad
        ):
            # A scalar that is not an argument is taken for a step count or a learning rate.
            setting = not tensor.dim() and id(tensor) not in self.arguments
            if setting or not (tensor.is_floating_point() or tensor.is_complex()):
                with _compat.no_dispatch_mode():
                    abstract.values = tensor.to(CPU, copy=True)
                buffer.known = Known.FROM_DATA if tensor.dim() or not setting else Known.CONSTANT
        return abstract

    def adopt(self, tensor: torch.Tensor) -> AbstractTensor:
        """Count a tensor that the step has just made from Python numbers."""
        if type(tensor) is AbstractTensor:
            return tensor
        geometry, size = self.geometry_of(tensor, tensor.device), tensor.untyped_storage().nbytes()
        allocation = self.tape.allocate(geometry.type, size, self.tape.label("tensor"))
        abstract = make_abstract(geometry, AbstractStorage(self.tape, allocation))
        if tensor.device == CPU and is_followed(tensor):
            with _compat.no_dispatch_mode():
                # It may share the memory of a NumPy array.
                abstract.values, abstract.buffer.known = tensor.clone(), Known.CONSTANT
        return abstract

    def rebind(self, tensor: torch.Tensor, data: Any) -> None:
        """`tensor.data = data`, for the length of the trace."""
        old, new = self.abstract(tensor), self.abstract(data)
        if old.geometry.type != new.geometry.type:
            raise NotImplementedError(
                f"trace: {self.tape.here().line} sets .data to another shape or dtype. Do that "
                "before the trace."
            )
        if old.buffer is not new.buffer and id(tensor) not in self.arguments:
            self.release(tensor)
        old.buffer, old.values = new.buffer, new.values

    def release(self, tensor: torch.Tensor) -> None:
        """The step has dropped a tensor, which only the trace now holds."""
        if type(tensor) is not AbstractTensor:
            self.tape.free(self.stand_in(tensor).buffer.allocation)

    def reshape(self, tensor: torch.Tensor, abstract: AbstractTensor) -> None:
        """Change the shape of a user's tensor, which autograd and their code will look at."""
        geometry = abstract.geometry
        if geometry.span * tensor.element_size() <= tensor.untyped_storage().nbytes():
            self._reshaped.append((tensor, tensor.shape, tensor.stride(), tensor.storage_offset()))
            _compat.restride(tensor, geometry.shape, geometry.stride, geometry.offset)
        else:
            self.replaced[id(tensor)] = abstract

    def replace(self, tensor: torch.Tensor) -> Any:
        if id(tensor) not in self.replaced:
            return tensor
        if self.replaced[id(tensor)] is None:
            self.replaced[id(tensor)] = tensor.detach().requires_grad_()
        return self.replaced[id(tensor)]

    def new_leaf(self, tensor: torch.Tensor) -> torch.Tensor:
        """Replace a leaf by one with the same data, gradient and hooks, but its own autograd node."""
        leaf = self.replaced[id(tensor)] = tensor.detach().requires_grad_()
        leaf.grad = tensor.grad
        vars(leaf).update(vars(tensor) | vars(leaf))
        before, after = (getattr(tensor, name) or {} for name in _compat.TENSOR_HOOKS)
        for hook in before.values():
            leaf.register_hook(hook)
        for hook in after.values():
            leaf.register_post_accumulate_grad_hook(lambda _, hook=hook: hook(tensor))
        self.names[id(leaf)] = self.names.get(id(tensor), "constant")
        self.tape.owners[id(leaf)] = self.tape.owners.get(id(tensor), "")
        return leaf

    def remember(self, tensor: torch.Tensor) -> None:
        """Save what autograd may change in a tensor before the dispatch mode sees any op on it."""
        if id(tensor) not in self._states and not is_traced(tensor):
            leaf = tensor.is_leaf
            version = None if tensor.is_inference() else _compat.version(tensor)
            hooks = [dict(getattr(tensor, name) or ()) for name in _compat.TENSOR_HOOKS]
            grad = tensor.grad if leaf else None
            self._states[id(tensor)] = tensor, leaf, tensor.requires_grad, grad, version, hooks
            self._wrapped += [(tensor, *pair) for pair in _compat.inner_tensors(tensor).items()]

    def restore(self) -> None:
        for arguments in reversed(self._reshaped):
            _compat.restride(*arguments)
        for wrapper, name, inner in self._wrapped:
            if getattr(wrapper, name) is not inner:
                setattr(wrapper, name, inner)
        for tensor, leaf, requires_grad, grad, version, hooks in self._states.values():
            if leaf:
                if not tensor.is_leaf and not _compat.is_view(tensor):
                    tensor.detach_()
                if tensor.is_leaf and tensor.requires_grad != requires_grad:
                    tensor.requires_grad_(requires_grad)
                if tensor.is_leaf and tensor.grad is not grad:
                    tensor.grad = grad
            if version is not None and _compat.version(tensor) != version:
                _compat.set_version(tensor, version)
            for name, before in zip(_compat.TENSOR_HOOKS, hooks, strict=True):
                if (now := getattr(tensor, name)) is not None and now != before:
                    now.clear()
                    now.update(before)
