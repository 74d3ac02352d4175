"""The few values that a trace follows: step counts, positions, masks and lengths.

Optimisers and model libraries branch on these all the time, and they are cheap to compute.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from op_cost_tracer.torch import _compat
from op_cost_tracer.torch._abstract import CPU, META, AbstractTensor, Known, map_tensors, tensors_in
from op_cost_tracer.torch._effect import Effect
from op_cost_tracer.torch.rules.products import keeps_channels_last
from op_cost_tracer.torch.rules.traffic import FREE, TEMPLATES

aten = torch.ops.aten
_TINY, _MOST = 2**10, 2**20  # limits on the elements of a tensor whose values are followed
BUDGET = 2**27  # bytes that one trace may compute, not counting tiny results


def is_followed(tensor: torch.Tensor) -> bool:
    """Whether a tensor is small enough for its values to be followed."""
    exact = not (tensor.is_floating_point() or tensor.is_complex())
    return bool(tensor.numel() <= (_MOST if exact else _TINY))


def is_small(func: _compat.OpOverload, name: str, outputs: list[Any]) -> bool:
    """Whether an op's results are worth computing when its operands are known."""
    if func is aten.rand.default:  # one draw, as for dropping a layer
        return bool(outputs[0].numel() == 1)
    if func.namespace != "aten" or name in FREE or torch.Tag.nondeterministic_seeded in func.tags:
        return False
    # A mask may start as floats, so these ops may have large float results. Others may not.
    mask = func is aten.ones.default or func.is_view or name in ("_to_copy", "cumsum", "mul", "sub")
    return bool(outputs) and all(is_followed(t) or (mask and t.numel() <= _MOST) for t in outputs)


def propagate(
    func: _compat.OpOverload,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    abstracts: list[AbstractTensor],
    effect: Effect,
    result: Any,
    budget: int,
) -> int:
    """Compute the results of an op if its operands are known, or else forget what it changes.

    Returns the bytes spent of the budget.
    """
    known, spent = Known.CONSTANT if effect.small else Known.NO, 0
    template = effect.name.endswith("_like") or ".new_" in effect.name
    template = template and effect.name.partition(".")[2] in TEMPLATES
    for abstract in () if template else abstracts:
        known = min(known, abstract.buffer.known) if abstract.values is not None else Known.NO
    if known and effect.work is not None:
        spent = sum(t.nbytes for t in tensors_in(result) if t.numel() > _TINY)
        if spent > budget:
            known, spent = Known.NO, 0
    if known:
        try:
            with _compat.no_dispatch_mode(), torch.no_grad():
                if func is aten.rand.default:
                    real, known = torch.full(args[0], 0.5, device=CPU), Known.FROM_DATA
                else:
                    operands = (
                        [abstracts[0].geometry.meta()]
                        if template
                        else [g.values for g in abstracts]
                    )
                    real = _call(func, args, kwargs, operands)
        except (RuntimeError, IndexError):  # such as a dtype that the CPU has no kernel for
            known = Known.NO
        else:
            for abstract, values in zip(tensors_in(result), tensors_in(real), strict=False):
                if type(abstract) is AbstractTensor:
                    abstract.values, abstract.buffer.known = values, known
    for index in effect.mutated:
        abstracts[index].buffer.known = known
    return spent


def _call(
    func: _compat.OpOverload, args: Sequence[Any], kwargs: dict[str, Any], operands: list[Any]
) -> Any:
    supply = iter(operands)
    args, kwargs = map_tensors(lambda _: next(supply), (args, kwargs))
    if any(arg.name == "device" and arg.kwarg_only for arg in _compat.schema(func).arguments):
        kwargs = {**kwargs, "device": CPU, "pin_memory": None}
    return func(*args, **kwargs)


def run_on_meta(func: _compat.OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if func in (aten._local_scalar_dense.default, aten.equal.default, aten.allclose.default):
        raise RuntimeError("a meta tensor has no values")
    if func is aten._grouped_mm.default and args[0].dtype != torch.bfloat16:
        # The meta kernel accepts only the operands that the GPU's fastest kernel accepts.
        narrow = [tensor.to(torch.bfloat16) for tensor in args[:2]]
        return func(*narrow, *args[2:], **kwargs).to(args[0].dtype)
    if func is aten.convolution.default and keeps_channels_last(*args[:2]):
        # The meta kernel does not, though those of every real device do.
        return func(*args, **kwargs).movedim(1, -1).contiguous().movedim(-1, 1)
    return func(*args, **kwargs)


def needs_values(func: _compat.OpOverload, error: Exception) -> bool:
    if func is aten.index.Tensor:
        return "nonzero" in str(error)
    tags = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
    dynamic = "data-dependent" in str(error) or func is aten._pack_padded_sequence.default
    return dynamic or any(tag in func.tags for tag in tags)


def run_on_values(
    values_of: Callable[[AbstractTensor, str], Any],
    func: _compat.OpOverload,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    abstracts: list[AbstractTensor],
) -> Any:
    """Run an op whose result, or the shape of it, depends on values."""
    what = (
        _compat.schema(func)
        .name.replace("::", ".")
        .replace("aten._local_scalar_dense", "as a number")
    )
    flag = func is aten._local_scalar_dense.default and abstracts[0].dtype == torch.bool
    if flag and not abstracts[0].buffer.known and _compat.is_testing_for_special_mask():
        return False
    # The shape of a selection depends on the mask, and not on what it selects from.
    selects = func in (aten.index.Tensor, aten.masked_select.default)
    skip = int(selects or func is aten._pack_padded_sequence.default)
    operands = [values_of(abstract, what) for abstract in abstracts[skip:]]
    if func is aten.masked_select.default:
        count = int(operands[0].expand(torch.broadcast_shapes(*(g.shape for g in abstracts))).sum())
        return torch.empty(count, dtype=abstracts[0].dtype, device=META)
    return _call(
        func, args, kwargs, [abstract.geometry.meta() for abstract in abstracts[:skip]] + operands
    )
