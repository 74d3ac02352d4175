"""FLOPs of single ops and of control flow, against counts made by hand."""

import math

import jax
import jax.extend.core
import jax.numpy as jnp
import jax.scipy.linalg
import jax.scipy.special
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.experimental import pallas as pl
from op_cost_tracer import trace
from op_cost_tracer._jax.program import KNOWN

M = 2 * 128**3


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def i32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


X = f32(128, 128)


def matmul_flops(fn, *args, **options):
    return trace(fn, strict=True, **options)(*args).total.matmul_flops


def counted(start, test, step):
    def loop(x):
        body = lambda state: (step(state[0]), state[1] @ x)
        return lax.while_loop(lambda state: test(state[0]), body, (start, x))[1]

    return loop


def on_data(x):
    return lax.while_loop(lambda y: y.sum() < 5, lambda y: y @ x, x)


def test_scan_and_fori_loop_count_every_trip():
    assert (
        matmul_flops(lambda x: lax.scan(lambda y, _: (y @ x, None), x, length=10)[0], X) == 10 * M
    )
    assert matmul_flops(lambda x: lax.fori_loop(0, 10, lambda _, y: y @ x, x), X) == 10 * M
    assert matmul_flops(lambda xs: lax.map(lambda x: x @ x, xs), f32(0, 128, 128)) == 0


def test_nested_loops_multiply():
    inner = counted(0, lambda i: i < 3, lambda i: i + 1)
    assert matmul_flops(lambda x: lax.fori_loop(0, 5, lambda _, y: inner(y), x), X) == 15 * M


@pytest.mark.parametrize(
    ("start", "test", "step", "trips"),
    [
        (0, lambda i: i < 10, lambda i: i + 1, 10),
        (0, lambda i: i <= 10, lambda i: i + 3, 4),
        (10, lambda i: i > 0, lambda i: i - 1, 10),
        (0, lambda i: i != 8, lambda i: i + 2, 4),
        (1, lambda i: i < 100, lambda i: i * 2, 7),
        (100, lambda i: i > 0, lambda i: i // 2, 7),
        (0.0, lambda t: t < 1.0, lambda t: t + 0.25, 4),
        (5, lambda i: i < 5, lambda i: i + 1, 0),
        (np.int32(2), lambda i: (i < 9) & (i < 6), lambda i: i + 1, 4),
        (0, lambda i: i < 10**9, lambda i: i + 1, 10**9),
        (0, lambda i: i < 2 * 10**9, lambda i: i + 1, 2 * 10**9),
        (0, lambda i: i < 2048, lambda i: i + 1, 2048),
        (0, lambda i: i < 2049, lambda i: i + 1, 2049),
        (10**5, lambda i: i >= 0, lambda i: i - 7, 14_286),
        (0.0, lambda t: t < 1000.0, lambda t: t + 0.25, 4000),
        (np.uint8(250), lambda i: i != 4, lambda i: i + np.uint8(1), 10),
    ],
)
def test_counted_while_loops(start, test, step, trips):
    report = trace(counted(start, test, step))(X)
    assert report.total.matmul_flops == trips * M
    assert report.assumptions == []


def test_a_bound_in_a_closed_over_array_is_known():
    bound = jnp.array(6)
    assert matmul_flops(lambda x: lax.fori_loop(0, bound + 1, lambda _, y: y @ x, x), X) == 7 * M


@pytest.mark.parametrize("loop", [on_data, counted(0, lambda i: i >= 0, lambda i: i)])
def test_a_while_loop_of_unknown_length_says_so(loop):
    report = trace(loop)(X)
    assert report.total.matmul_flops == M
    assert "1 trip" in report.assumptions[0]
    assert "test_flops.py" in report.assumptions[0]
    assert matmul_flops(loop, X, while_trips=7) == 7 * M


def test_cond_counts_its_dearest_branch():
    def either(flag, x):
        return lax.cond(flag, lambda: x @ x, lambda: x @ x @ x)

    assert matmul_flops(either, jax.ShapeDtypeStruct((), bool), X) == 2 * M
    branches = [lambda x: x, lambda x: x @ x @ x @ x, lambda x: x @ x]
    assert matmul_flops(lambda i, x: lax.switch(i, branches, x), i32(), X) == 3 * M


def test_dead_code_is_not_counted():
    assert matmul_flops(jax.grad(lambda w, x: (x @ w).sum()), X, X) == M
    assert matmul_flops(lambda x: jax.jit(lambda x: (x @ x, x + 1))(x)[1], X) == 0

    def with_dead_carry(x):
        body = lambda s: (s[0] + 1, s[1] @ x, s[2] @ x)
        return lax.while_loop(lambda s: s[0] < 4, body, (0, x, x))[1]

    assert matmul_flops(with_dead_carry, X) == 4 * M


def test_remat_repeats_the_forward_pass():
    def loss(w, x):
        return jax.checkpoint(lambda x: jnp.tanh(x @ w))(x).sum()

    phases = trace(jax.value_and_grad(loss))(X, X).by("phase")
    assert {phase: cost.matmul_flops for phase, cost in phases.items()} == dict.fromkeys(
        ("forward", "recompute", "backward"), M
    )


def test_custom_derivatives_cost_what_their_rules_do():
    @jax.custom_vjp
    def square(x):
        return x @ x

    square.defvjp(lambda x: (x @ x, x), lambda x, g: (g @ x @ x @ x,))
    assert matmul_flops(square, X) == M
    assert matmul_flops(jax.value_and_grad(lambda x: square(x).sum()), X) == 4 * M

    cube = jax.custom_jvp(lambda x: x @ x @ x)
    cube.defjvps(lambda t, out, x: t @ x)
    assert matmul_flops(lambda x, t: jax.jvp(cube, (x,), (t,)), X, X) == 3 * M


def test_ragged_dot_meets_one_group_a_row():
    args = X, f32(8, 128, 128), i32(8)
    assert matmul_flops(lax.ragged_dot, *args) == M
    both = jax.grad(lambda x, w, sizes: lax.ragged_dot(x, w, sizes).sum(), (0, 1))
    assert matmul_flops(both, *args) == 2 * M


def test_a_pallas_kernel_runs_once_for_each_grid_point():
    def kernel(a, b, out):
        out[...] = a[...] @ b[...]

    rows = pl.BlockSpec((32, 128), lambda i: (i, 0))
    whole = pl.BlockSpec((128, 128), lambda i: (0, 0))
    call = pl.pallas_call(kernel, X, grid=(4,), in_specs=[rows, whole], out_specs=rows)
    cost = trace(call, strict=True)(X, X).total
    assert (cost.matmul_flops, cost.launches) == (M, 1)
    assert cost.bytes_moved == 3 * 128 * 128 * 4  # the whole operand stays on chip


def test_attention_counts_the_full_square():
    q = f32(1, 256, 4, 64)
    assert matmul_flops(jax.nn.dot_product_attention, q, q, q) == 67_108_864
    causal = lambda q, k, v: jax.nn.dot_product_attention(q, k, v, is_causal=True)
    assert matmul_flops(causal, q, q, q) == 67_108_864


@pytest.mark.parametrize(("layout", "shape"), [(0, (1, 256, 4, 64)), (1, (1, 4, 256, 64))])
def test_cudnn_attention(layout, shape):
    # JAX refuses to trace the real one without cuDNN, so this has only its name and operands.
    def flops(name):
        kernel = jax.extend.core.Primitive(name)
        kernel.def_abstract_eval(lambda q, k, v, **params: q)
        return matmul_flops(lambda q: kernel.bind(q, q, q, layout=layout), f32(*shape))

    assert flops("dot_product_attention_fwd_wrapper") == 67_108_864
    assert flops("dot_product_attention_bwd_wrapper") == 2 * 67_108_864


def test_a_bias_is_not_a_matmul():
    cost = trace(lambda x, w, b: x @ w + b[None])(f32(2, 73), f32(73, 256), f32(256)).total
    assert (cost.matmul_flops, cost.other_flops) == (74_752, 512)


def test_convolution_counts_its_padding():
    assert (
        matmul_flops(lambda x, k: lax.conv(x, k, (1, 1), "SAME"), f32(1, 1, 4, 4), f32(2, 1, 2, 2))
        == 256
    )


@given(
    size=st.integers(1, 9),
    window=st.integers(1, 4),
    stride=st.integers(1, 3),
    groups=st.sampled_from([1, 2]),
    dilation=st.integers(1, 2),
    padding=st.sampled_from(["SAME", "VALID"]),
)
def test_each_gradient_of_a_convolution_costs_as_much_as_it(
    size, window, stride, groups, dilation, padding
):
    size += (window - 1) * dilation * (padding == "VALID")

    def conv(x, k):
        return lax.conv_general_dilated(
            x, k, (stride,), padding, rhs_dilation=(dilation,), feature_group_count=groups
        )

    args = f32(3, 4, size), f32(6, 4 // groups, window)
    forward = 2 * math.prod(jax.eval_shape(conv, *args).shape) * (4 // groups) * window
    assert matmul_flops(conv, *args) == forward
    assert matmul_flops(jax.grad(lambda x, k: conv(x, k).sum(), (0, 1)), *args) == 2 * forward


def test_a_transposed_convolution_does_not_count_inserted_zeros():
    up = lambda x, k: lax.conv_transpose(x, k, (2, 2), "SAME")
    args = f32(1, 8, 8, 3), f32(4, 4, 3, 5)
    forward = 2 * 8 * 8 * 4 * 4 * 3 * 5
    assert matmul_flops(up, *args) == forward
    assert matmul_flops(jax.grad(lambda x, k: up(x, k).sum(), (0, 1)), *args) == 2 * forward


@given(st.lists(st.integers(0, 7), min_size=4, max_size=4), st.integers(1, 3))
def test_einsum_is_two_flops_a_term(sizes, copies):
    b, m, n, k = sizes
    product = jax.vmap(lambda x, y: jnp.einsum("bmk,nbk->nmb", x, y), (0, None))
    assert matmul_flops(product, f32(copies, b, m, k), f32(n, b, k)) == 2 * copies * b * m * n * k


def test_factorisations_and_ffts():
    flops = lambda fn, *args: trace(fn, strict=True)(*args).total.flops
    assert flops(lambda x: lax.linalg.cholesky(x, symmetrize_input=False), X) == pytest.approx(
        128**3 / 3, rel=0.05
    )
    assert flops(jnp.linalg.cholesky, X) == pytest.approx(699_050, rel=0.1)
    assert flops(lax.linalg.lu, f32(5, 128, 128)) == pytest.approx(5 * 2 * 128**3 / 3, rel=0.01)
    # One factorisation and two triangular solves; not the matvec that only derivatives use.
    assert flops(jnp.linalg.solve, X, X) == pytest.approx(8 * 128**3 / 3, rel=0.01)
    assert flops(jnp.fft.fft, jax.ShapeDtypeStruct((3, 1024), jnp.complex64)) == 3 * 5 * 1024 * 10


def test_flops_by_dtype():
    half = jax.ShapeDtypeStruct((128, 128), jnp.bfloat16)
    wide = lambda a: jnp.matmul(a, a, preferred_element_type=jnp.float32)
    by_dtype = trace(lambda a, b: (wide(a), b @ b @ b))(half, X).by("dtype")
    assert {key: cost.matmul_flops for key, cost in by_dtype.items()} == {
        "bfloat16": M,
        "float32": 2 * M,
    }


def test_counts_do_not_overflow():
    side = 2**30
    assert matmul_flops(lambda x: x @ x, f32(side, side)) == 2 * side**3


def test_every_exported_primitive_has_a_rule():
    modules = jax.extend.core.primitives, lax, lax.linalg, jax.random
    found = [
        vars(module)[name] for module in modules for name in vars(module) if name.endswith("_p")
    ]
    names = {item.name for item in found if isinstance(item, jax.extend.core.Primitive)}
    assert len(names) > 150
    assert names - KNOWN == set()


KEY = jax.eval_shape(jax.random.key, 0)
SQUARE = f32(6, 6)
LIBRARY = {
    **{
        f"random.{name}": (lambda k, name=name: getattr(jax.random, name)(k, shape=(4,)), KEY)
        for name in ("normal", "uniform", "gumbel", "bernoulli", "bits", "cauchy", "maxwell")
    },
    **{
        f"random.{name}": (lambda k, name=name: getattr(jax.random, name)(k, 3.0, shape=(4,)), KEY)
        for name in ("gamma", "poisson", "t", "chisquare")
    },
    "random.permutation": (lambda k: jax.random.permutation(jax.random.fold_in(k, 1), 9), KEY),
    "random.rbg": (lambda x: jax.random.normal(jax.random.key(x, impl="rbg"), (4,)), i32()),
    **{
        f"linalg.{name}": (getattr(jnp.linalg, name), SQUARE)
        for name in ("svd", "qr", "eig", "eigh", "inv", "det", "pinv", "slogdet", "matrix_rank")
    },
    **{
        f"scipy.{name}": (getattr(jax.scipy.linalg, name), SQUARE)
        for name in ("expm", "schur", "hessenberg", "lu", "sqrtm")
    },
    **{
        f"nn.{name}": (jax.grad(lambda x, name=name: getattr(jax.nn, name)(x).sum()), SQUARE)
        for name in ("gelu", "softmax", "logsumexp", "mish", "glu", "standardize", "elu")
    },
    **{
        f"jnp.{name}": (getattr(jnp, name), SQUARE)
        for name in ("sort", "argsort", "cumsum", "median", "corrcoef", "i0", "sinc", "trace")
    },
    "jnp.unique": (lambda x: jnp.unique(x, size=3), SQUARE),
    "jnp.searchsorted": (lambda x: jnp.searchsorted(x[0], x[1]), SQUARE),
    "jnp.polyval": (lambda x: jnp.polyval(x[0], x[1]), SQUARE),
    "fft.irfft2": (lambda x: jnp.fft.irfft2(jnp.fft.rfft2(x)), SQUARE),
    "pool": (
        jax.grad(lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (2, 2), (2, 2), "VALID").sum()),
        SQUARE,
    ),
    "top_k": (lambda x: (lax.top_k(x, 2), lax.approx_max_k(x, 2)), SQUARE),
    "cg": (lambda x: jax.scipy.sparse.linalg.cg(x, x[0])[0], SQUARE),
    "ref": (lambda x: jax.freeze(jax.new_ref(x * 2)) + 1, SQUARE),
}


@pytest.mark.parametrize("name", LIBRARY)
def test_library_functions_have_no_unknown_op(name, standard_promotion):
    fn, argument = LIBRARY[name]
    cost = trace(fn, strict=True, while_trips=1)(argument).total
    assert cost.flops > 0
    assert cost.bytes_moved > 0
