"""The rule for each JAX primitive, by name: several primitives are not exported."""

from __future__ import annotations

import math
from collections.abc import Callable

from op_cost_tracer._graph.formulas import HASH_OPS, fft_flops, power_flops, sort_flops
from op_cost_tracer._graph.methods import Method, radix_sort
from op_cost_tracer._graph.op import OpInfo
from op_cost_tracer._graph.work import Kind, Work, main_dtype
from op_cost_tracer._jax.rules import gather_ops, linalg
from op_cost_tracer._util.dtypes import dtype_bits

Rule = Callable[[OpInfo], Work]
RULES: dict[str, Rule] = linalg.RULES | gather_ops.RULES


def _add(names: str, rule: Rule) -> None:
    RULES.update(dict.fromkeys(names.split(), rule))


def _per_output(kind: Kind, flops: int) -> Rule:
    return lambda op: Work(kind, main_dtype(op), other_flops=flops * _first_size(op))


def _per_input(kind: Kind) -> Rule:
    return lambda op: Work(kind, op.inputs[0].dtype, other_flops=op.inputs[0].size)


def _first_size(op: OpInfo) -> int:
    return op.outputs[0].size if op.outputs else 0


# Each result is its operand, unchanged. No op is made for these.
IDENTITIES = frozenset(
    """after_all dce_sink device_put freeze layout_constraint multiple_of name optimization_barrier
    pin preduced pvary random_clone reduced_vary_cast reduced_vary_cast_p relayout reshard
    sharding_constraint stage stop_gradient unpin vary_unreduced_cast vary_unreduced_cast_p
    with_memory_space_constraint xla_metadata_value all_gather_done all_to_all_done pbroadcast_done
    ppermute_done psum_done reduce_scatter_done
    announce_jaxpr nonbatchable nondifferentiable_backward nontraceable""".split()  # noqa: SIM905
)

_add("reshape squeeze transpose", _per_output(Kind.VIEW, 0))
_add("random_wrap random_unwrap to_edtype from_edtype raw_bits", _per_output(Kind.VIEW, 0))
_add("slice dynamic_slice split unstack", _per_output(Kind.SLICE, 0))
_add(
    """axis_index complex concatenate copy create_token empty empty2 imag iota iota_2x32_shape
    num_programs pad platform_index program_id random_seed real reduce_precision rev stack tile
    zeros_like bitcast bitcast_convert_type repeat roll select_if_vmap select_n empty_ref
    and eq eq_to ge gt is_finite le le_to lt lt_to ne not or""",
    _per_output(Kind.CHEAP, 0),
)
_add(
    """abs add add_any ceil clz conj floor max min mul mulhi neg nextafter population_count round
    shift_left shift_right_arithmetic shift_right_logical sign square sub xor""",
    _per_output(Kind.CHEAP, 1),
)
_add("clamp fma fmuladd one_minus_square", _per_output(Kind.CHEAP, 2))
_add(
    """acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e
    cbrt cos cosh cospi digamma div erf erf_inv erfc exp exp2 exp2m1 expm1 igamma igamma_grad_a
    igammac lgamma log log1p log2 log2p1 logistic polygamma pow reciprocal
    regularized_incomplete_beta rem rsqrt sin sinh sinpi sqrt tan tanh tanpi zeta""",
    _per_output(Kind.COSTLY, 1),
)
_add("gather", _per_output(Kind.COSTLY, 0))
_add(
    "random_bits random_fold_in random_split threefry2x32 threefry4x32 philox2x32 philox4x32",
    _per_output(Kind.COSTLY, HASH_OPS),
)
_add("rng_bit_generator rng_uniform", lambda op: _random_draws(op, draws=1))
# Rejection samplers: about three draws for each sample.
_add("random_gamma random_gamma_grad random_poisson", lambda op: _random_draws(op, draws=3))
_add(
    """argmax argmin reduce reduce_and reduce_max reduce_min reduce_or reduce_prod
    reduce_xor cumlogsumexp cummax cummin cumprod cumsum""",
    _per_input(Kind.REDUCE),
)
# Stands for a custom backward rule until it is transposed, and cannot itself run.
_add("custom_lin", _per_output(Kind.KERNEL, 0))
# Equinox's own, from its checks and loops.
_add("unvmap_all unvmap_any unvmap_max", _per_input(Kind.REDUCE))
_add("approx_top_k", _per_input(Kind.KERNEL))
_add("new_ref", _per_output(Kind.REDUCE, 0))
_add(
    """check debug_callback debug_print delay free_ref inspect_sharding semaphore_read
    semaphore_signal semaphore_wait shape_assertion dma_start dma_wait get_barrier_semaphore
    debug_barrier trace_start trace_stop prng_seed""",
    _per_output(Kind.KERNEL, 0),
)


def _rule(names: str) -> Callable[[Rule], Rule]:
    def add(rule: Rule) -> Rule:
        _add(names, rule)
        return rule

    return add


def _random_draws(op: OpInfo, draws: int) -> Work:
    sample = op.outputs[-1]
    return Work(Kind.KERNEL, sample.dtype, other_flops=draws * HASH_OPS * sample.size)


@_rule("broadcast_in_dim broadcast_to")
def _broadcast(op: OpInfo) -> Work:
    grows = op.outputs[0].size != op.inputs[0].size
    return Work(Kind.CHEAP if grows else Kind.VIEW, main_dtype(op))


@_rule("reduce_sum")
def _sum(op: OpInfo) -> Work:
    # einsum drops an axis of size 1 by summing over it. XLA makes that a reshape.
    (terms,), (total,) = op.inputs, op.outputs
    if terms.size == total.size > 1:
        return Work(Kind.VIEW, total.dtype)
    return Work(Kind.REDUCE, terms.dtype, other_flops=terms.size)


@_rule("convert_element_type")
def _convert(op: OpInfo) -> Work:
    old, new = op.inputs[0].dtype, op.outputs[0].dtype
    if old == new:
        return Work(Kind.VIEW, new)
    return Work(Kind.CHEAP, new, dequantises=dtype_bits(old) <= min(8, dtype_bits(new)))


@_rule("integer_pow")
def _integer_pow(op: OpInfo) -> Work:
    power = op.params["y"]
    kind = Kind.COSTLY if power < 0 else Kind.CHEAP
    return Work(kind, main_dtype(op), other_flops=power_flops(power) * op.outputs[0].size)


@_rule("polynomial")
def _polynomial(op: OpInfo) -> Work:
    degree = max(0, len(op.inputs) - 2)
    return Work(Kind.CHEAP, main_dtype(op), other_flops=2 * degree * op.outputs[0].size)


@_rule("reduce_window reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add")
def _window(op: OpInfo) -> Work:
    flops = op.outputs[0].size * math.prod(op.params["window_dimensions"])
    return Work(Kind.REDUCE, main_dtype(op), other_flops=flops)


@_rule("select_and_scatter select_and_scatter_add")
def _window_gradient(op: OpInfo) -> Work:
    windows = min(array.size for array in op.inputs[:2])
    flops = windows * (math.prod(op.params["window_dimensions"]) + 1)
    return Work(Kind.KERNEL, main_dtype(op), other_flops=flops)


@_rule("sort")
def _sort(op: OpInfo) -> Work:
    keys = op.inputs[0]
    flops = sort_flops(keys.size, keys.shape[op.params["dimension"]])
    method = radix_sort(keys.bytes // max(keys.size, 1))
    return Work(Kind.KERNEL, keys.dtype, other_flops=flops, method=method)


@_rule("top_k")
def _top_k(op: OpInfo) -> Work:
    flops = op.inputs[0].size * op.params["k"].bit_length()
    return Work(Kind.KERNEL, op.inputs[0].dtype, other_flops=flops)


@_rule("fft")
def _fft(op: OpInfo) -> Work:
    points = math.prod(op.params["fft_lengths"])
    size = max(op.inputs[0].size, op.outputs[0].size)
    real = op.inputs[0].dtype != op.outputs[0].dtype
    return Work(Kind.KERNEL, main_dtype(op), other_flops=fft_flops(size, points, real=real))


def _update(op: OpInfo, source: int, *, combines: bool) -> Work:
    """Part of operand 0 is changed where it lies, with the values of operand `source`."""
    values = op.inputs[source]
    return Work(
        Kind.REDUCE,
        values.dtype,
        other_flops=values.size if combines else 0,
        reads=(0, *(array.size for array in op.inputs[1:])),
        in_place=((0, 0),) if op.outputs else (),
        written=0 if combines else values.bytes,
        updated=values.bytes if combines else 0,
        method=Method("scatter", values.size) if op.name.startswith("scatter") else None,
    )


_add("dynamic_update_slice", lambda op: _update(op, 1, combines=False))
_add("scatter", lambda op: _update(op, 2, combines=False))
_add(
    "scatter-add scatter-sub scatter-mul scatter-min scatter-max",
    lambda op: _update(op, 2, combines=True),
)
_add(
    "addupdate accum_grad_in_ref",
    lambda op: _update(op, -1 if len(op.inputs) < 3 else 1, combines=True),
)


@_rule("maybe_set")
def _conditional_write(op: OpInfo) -> Work:
    """Equinox's loops save their results with this. It takes a condition, the array and values."""
    values, reads = op.inputs[2], tuple(0 if i == 1 else x.size for i, x in enumerate(op.inputs))
    return Work(Kind.REDUCE, values.dtype, reads=reads, in_place=((0, 1),), written=values.bytes)


@_rule("get masked_load")
def _ref_read(op: OpInfo) -> Work:
    # Not fusible: the reference may change before the consumer runs.
    reads = (op.outputs[0].size, *(array.size for array in op.inputs[1:]))
    return Work(Kind.REDUCE, main_dtype(op), reads=reads)


@_rule("swap masked_swap")
def _ref_write(op: OpInfo) -> Work:
    # The result, which holds the old values, stands for the bytes written.
    return Work(Kind.REDUCE, main_dtype(op), reads=(0, *(array.size for array in op.inputs[1:])))
