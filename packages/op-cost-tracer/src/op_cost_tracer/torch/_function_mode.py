"""The function mode, which sees calls that must be handled before autograd splits them into ops.

While it is active, `nn.TransformerEncoder` also avoids its fast path, which needs real data.
"""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, redispatch_function

from op_cost_tracer.torch import _compat
from op_cost_tracer.torch._abstract import (
    AbstractTensor,
    Known,
    UnknownFloat,
    map_tensors,
    tensors_in,
)
from op_cost_tracer.torch._attention import fused_attention
from op_cost_tracer.torch._dispatch_mode import Recorder
from op_cost_tracer.torch.distributed.fsdp import ResizableStorage

Tensor = torch.Tensor
ITEM = "Floats read with .item() have no value in a trace. They are taken to be finite."
FLEX = "flex_attention is counted as plain attention over all scores, without its score_mod."
NO_END_TOKEN = "No sequence is taken to reach an end token, so generation runs to its full length."
AUTOCAST = (
    "torch.autocast does not act on meta tensors, so they kept their dtypes. Build the model under "
    "FakeTensorMode instead, or cast it."
)
_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
# torch turns a mode off inside the calls that it handles. Inside these, it must stay on.
_TRACED_INSIDE = (*_BACKWARDS, torch.nn.functional.multi_head_attention_forward)
_READERS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
# These read a tensor of sizes straight from memory, with no op that a trace could see.
_SIZED = (*_RECURRENT, _compat.pad_packed_sequence, torch.tensor_split, Tensor.tensor_split)

# What beam search asks, in which of its functions, and the answer if no beam ends early.
_BEAM_ANSWERS: dict[Any, tuple[str, bool]] = {
    torch.any: ("_beam_search_has_unfinished_sequences", True),  # can a score still improve?
    torch.all: ("_beam_search_has_unfinished_sequences", False),  # have all beams ended?
    Tensor.bool: ("_beam_search", True),  # which places hold a token?
}


class FunctionMode(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder, self.user_tensors = recorder, recorder.user_tensors
        self.swaps: list[Callable[[Any], Any]] = []  # each may replace any tensor argument
        self.fsdp_on_meta = False
        self.after_backward: list[Callable[[], None]] = []
        self._handlers: dict[Any, Callable[..., Any]] = {
            torch.nn.functional.scaled_dot_product_attention: fused_attention,
            torch.nn.functional.dropout: _dropout,
            torch.nn.functional.rms_norm: _rms_norm,
            torch.rms_norm: _rms_norm,
            torch.tensor: _tensor,
            torch.empty: self._empty,
            torch.isin: self._isin,
            **{func: functools.partial(self._beam_test, func) for func in _BEAM_ANSWERS},
            Tensor.item: self._item,
            Tensor.__format__: self._format,
            Tensor.__repr__: lambda tensor, **_: repr(self.user_tensors.abstract(tensor)),
            Tensor.__deepcopy__: _copy,
            Tensor.grad.__get__: lambda tensor: self.user_tensors.replace(tensor).grad,
            Tensor.grad.__set__: self._set_grad,
            Tensor.untyped_storage: self._storage,
            Tensor.data.__set__: self.user_tensors.rebind,
            _compat.pack_padded_sequence: self._pack,
            _compat.is_mask_left_aligned: lambda *_: False,  # avoids the fast path
            **{func: functools.partial(self._read, func) for func in _READERS},
            **{func: functools.partial(self._with_sizes, func) for func in _SIZED},
        }

    def __torch_function__(
        self, func: Any, kinds: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and type(args[0]) is not AbstractTensor and isinstance(args[0], Tensor):
            self.user_tensors.remember(args[0])
        if _compat.is_any_autocast_enabled() and any(t.is_meta for t in tensors_in(args)):
            self.recorder.tape.assume(AUTOCAST)
        swaps = (
            [self.user_tensors.replace, *self.swaps] if self.user_tensors.replaced else self.swaps
        )
        if swaps and not isinstance(func, types.MethodWrapperType):  # not for an attribute
            for swap in swaps:
                args, kwargs = map_tensors(swap, (args, kwargs))
        if handler := self._handlers.get(func):
            return handler(*args, **kwargs)
        if func in _TRACED_INSIDE:
            with self:
                result = redispatch_function(func, kinds, args, kwargs)
            if func is torch.autograd.backward:
                for callback in self.after_backward:
                    callback()
            return result
        if isinstance(func, _compat.HigherOrderOperator):
            return self._higher_order(func, *args)
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if "data is not allocated" in str(error):  # C++ read the data without an op
                self.recorder.refuse(func.__name__)
            raise

    def _higher_order(self, func: Any, *args: Any) -> Any:
        if func.name() == "cond":
            with self:
                branches = [functools.partial(branch, *args[3]) for branch in args[1:3]]
                return max(branches, key=self.recorder.tape.rehearse)()
        if func.name() != "flex_attention":
            raise NotImplementedError(
                f"trace: {self.recorder.tape.here().line} uses the higher-order op {func.name()}. "
                "Call its body in a region(name, repeat=trips) instead."
            )
        self.recorder.tape.assume(FLEX)
        out = fused_attention(*args[:3], enable_gqa=True)
        totals = out.new_empty(out.shape[:-1], dtype=torch.float32)
        return out, totals, totals

    def _item(self, tensor: torch.Tensor) -> Any:
        if type(tensor) is not AbstractTensor and hasattr(tensor, "__tensor_flatten__"):
            known = False
        else:
            known = bool(self.user_tensors.abstract(tensor).buffer.known)
        if known or not tensor.is_floating_point() or tensor.numel() != 1:
            return tensor.item()
        self.recorder.tape.assume(ITEM)
        if any(isinstance(o, torch.optim.Adafactor) for o in self.recorder.tape.optimizers):
            return 1.0  # it compares norms, but only to bound its step size
        number = UnknownFloat(1.0)
        number.refuse = functools.partial(self.recorder.refuse, "a test of its .item()")
        return number

    def _isin(self, *args: Any, **kwargs: Any) -> Any:
        """`torch.isin`, which finds nothing when `generate` looks for an end token."""
        found = torch.isin(*args, **kwargs)
        if type(found) is not AbstractTensor:  # the user's `out=`, or a tensor subclass
            return found
        if found.buffer.known or not _compat.is_testing_for_end_token():
            return found
        return self._without_end_token(found, answer=False)

    def _beam_test(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        found, (caller, answer) = func(*args, **kwargs), _BEAM_ANSWERS[func]
        unknown = type(found) is AbstractTensor and not found.buffer.known
        if unknown and _compat.beam_search_caller() == caller:
            return self._without_end_token(found, answer=answer)
        return found

    def _without_end_token(self, found: AbstractTensor, *, answer: bool) -> AbstractTensor:
        self.recorder.tape.assume(NO_END_TOKEN)
        with _compat.no_dispatch_mode():
            found.values = torch.full(found.shape, answer, dtype=torch.bool, device="cpu")
        found.buffer.known = Known.CONSTANT
        return found

    def _format(self, tensor: torch.Tensor, spec: str) -> str:
        return repr(self.user_tensors.abstract(tensor)) if tensor.dim() else format(math.nan, spec)

    def _read(self, func: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        values = self.recorder.values_of(tensor, f".{func.__name__}()")
        with _compat.no_dispatch_mode():
            return func(values, *args, **kwargs)

    def _set_grad(self, tensor: torch.Tensor, grad: Any) -> None:
        tensor = self.user_tensors.replace(tensor)
        old = tensor.grad
        if old is not None and old is not grad:
            for plain in _compat.plain_tensors(old):
                self.user_tensors.release(plain)
        tensor.grad = grad

    def _storage(self, tensor: torch.Tensor) -> Any:
        if _compat.is_resizing_for_fsdp():
            return ResizableStorage(self.user_tensors.abstract(tensor))
        return tensor.untyped_storage()

    def _empty(self, *args: Any, **kwargs: Any) -> Any:
        """FSDP allocates on its mesh's device, and a gradient must be on that of its parameter."""
        if self.fsdp_on_meta and _compat.is_allocating_for_fsdp():
            kwargs["device"] = "meta"
        return torch.empty(*args, **kwargs)

    def _pack(self, padded: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> Any:
        """Pack by slicing, as torch's own backward pass would read the sizes straight from memory."""
        sizes = self._read(Tensor.tolist, lengths)
        counts = [sum(size > step for size in sizes) for step in range(max(sizes))]
        padded = padded.transpose(0, 1) if batch_first else padded
        rows = [step[:count] for step, count in zip(padded.unbind(), counts, strict=False)]
        return torch.cat(rows), torch.tensor(counts, device="cpu")

    def _with_sizes(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 1 and torch.is_tensor(args[1]) and not args[1].is_floating_point():
            args = args[0], self.recorder.values_of(args[1], func.__name__), *args[2:]
        if func is _compat.pad_packed_sequence:
            return self._unpack(*args)
        if func not in _RECURRENT:
            return func(*args, **kwargs)
        # The CPU's fused LSTM hides what it saves. Step by step, all devices give one answer.
        with _compat.no_mkldnn():
            return func(*args, **kwargs)

    def _unpack(self, rows: Any, sizes: Any, batch_first: bool, fill: float, length: int) -> Any:
        with _compat.no_dispatch_mode():
            counts = sizes.tolist()
        padded = rows.new_full((max(length, len(counts)), counts[0], *rows.shape[1:]), fill)
        for step, part in enumerate(rows.split(counts)):
            padded[step, : len(part)] = part
        lengths = [sum(count > row for count in counts) for row in range(counts[0])]
        return padded.transpose(0, 1) if batch_first else padded, torch.tensor(
            lengths, device="cpu"
        )


def _dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """On a GPU, this is one kernel, which saves a mask of bytes."""
    if training and 0 < p < 1 and not inplace and input.numel():
        return torch.native_dropout(input, p, True)[0]
    return torch.nn.functional.dropout(input, p, training, inplace)


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    """On a GPU, this is one kernel each way, unless the weight has another dtype."""
    shape = tuple(normalized_shape)
    valid = shape and input.shape[-len(shape) :] == shape and input.is_floating_point()
    alike = weight is None or (weight.dtype, weight.shape) == (input.dtype, shape)
    if valid and alike and input.numel() and not _compat.is_in_function_transform():
        return _compat.fused_rms_norm(input.contiguous(), shape, weight, eps)
    return torch.rms_norm(input, shape, weight, eps)


def _tensor(data: Any, **options: Any) -> Any:
    """`torch.tensor`, which would otherwise read a list of tensors number by number."""
    if type(data) in (list, tuple) and data and all(map(torch.is_tensor, data)):
        requires_grad = options.pop("requires_grad", False)
        stacked = torch.stack([item.detach().reshape(()) for item in data])
        return stacked.to(options.get("device"), options.get("dtype")).requires_grad_(requires_grad)
    return torch.tensor(data, **options)


def _copy(tensor: torch.Tensor, memo: dict[int, Any]) -> Any:
    return memo.setdefault(id(tensor), tensor.detach().clone().requires_grad_(tensor.requires_grad))
