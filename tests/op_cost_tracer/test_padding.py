"""Grouped matmuls on buffers that are larger than their groups, as in expert parallelism."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental.pallas.ops.tpu.megablox import gmm
from op_cost_tracer import UncertainCostError, region, trace
from toys import FLOPS, PURE, array, each_device, mesh_of, on

pytestmark = pytest.mark.usefixtures("standard_promotion")
ROWS, K, N = 1024, 256, 512
PRODUCT = 2 * ROWS * K * N
each_kernel = pytest.mark.parametrize("multiply", [gmm, lax.ragged_dot], ids=["gmm", "ragged_dot"])
MESH = mesh_of(ep=4)
SHARDED = (
    on(MESH, (4 * ROWS, K), "ep"),
    on(MESH, (8, K, N), "ep"),
    on(MESH, (16,), "ep", dtype="int32"),
)


def gradients(fn):
    return jax.value_and_grad(lambda *args: fn(*args).sum(), (0, 1))


@each_kernel
@pytest.mark.parametrize("padding", [1, 4])
@pytest.mark.parametrize("sizes", [lambda: np.array([256, 768]), lambda: jnp.full(2, 512)])
def test_constant_groups_cost_their_own_rows(multiply, padding, sizes):
    step = gradients(lambda x, w: multiply(x, w, jnp.asarray(sizes(), jnp.int32)))
    report = trace(step, strict=True)(array(padding * ROWS, K), array(2, K, N))
    assert report.total.matmul_flops == 3 * PRODUCT
    assert report.predict(PURE).seconds == pytest.approx(3 * PRODUCT / FLOPS)


@each_kernel
def test_rows_that_were_padded_on_cost_nothing(multiply):
    padded = lambda x, w, sizes: multiply(jnp.pad(x, ((0, 3 * ROWS), (0, 0))), w, sizes)
    report = trace(gradients(padded))(array(ROWS, K), array(2, K, N), array(2, dtype="int32"))
    assert report.total.matmul_flops == 3 * PRODUCT


@each_kernel
def test_an_unrelated_buffer_of_as_many_rows_is_no_sign_of_padding(multiply):
    def step(x, w, sizes, other):
        return jnp.pad(other, ((0, ROWS - 96), (0, 0))), multiply(x, w, sizes)

    args = array(ROWS, K), array(2, K, N), array(2, dtype="int32"), array(96, K)
    assert trace(step, strict=True)(*args).total.matmul_flops == PRODUCT


def test_a_padded_buffer_is_followed_into_a_loop():
    def step(x, ws, sizes):
        padded = jnp.pad(x, ((0, 3 * ROWS), (0, 0)))
        return lax.map(lambda w: lax.ragged_dot(padded, w, sizes), ws)

    report = trace(step)(array(ROWS, K), array(3, 2, K, N), array(2, dtype="int32"))
    assert report.total.matmul_flops == 3 * PRODUCT


@each_kernel
def test_a_slice_of_the_result_is_no_sign_of_padding(multiply):
    step = gradients(lambda x, w, sizes: multiply(x, w, sizes)[:128])
    report = trace(step, strict=True)(array(ROWS, K), array(2, K, N), array(2, dtype="int32"))
    assert report.total.matmul_flops == 3 * PRODUCT


@each_kernel
def test_a_buffer_for_the_worst_case_holds_what_was_sent(multiply):
    def send(x, rows, sizes):
        room = jnp.zeros((rows, x.shape[1]))
        return lax.ragged_all_to_all(x, room, sizes, sizes, sizes, sizes, axis_name="ep")

    @jax.checkpoint
    def experts(x, w, sizes):
        received = send(x, 4 * ROWS, sizes)[::-1]
        return send(jnp.tanh(multiply(received, w, sizes[:2])), ROWS, sizes)

    report = trace(gradients(each_device(experts, MESH)), strict=True)(*SHARDED)
    assert report.per_device.matmul_flops == 4 * PRODUCT
    assert any("4,096 rows. With even routing, 1,024" in text for text in report.assumptions)
    there, back, *_ = (row.bytes for row in report.collectives if row.op == "all_to_all")
    assert (there, back) == (ROWS * K * 4 * 3 // 4, ROWS * N * 4 * 3 // 4)


@each_kernel
def test_a_buffer_of_equal_parts_is_a_doubt_until_its_share_is_stated(multiply):
    def experts(density, x, w, sizes):
        received = lax.all_to_all(x.reshape(4, -1, K), "ep", 0, 0).reshape(x.shape)
        with region("experts", density=density):
            return multiply(received, w, sizes[:2])

    unknown, stated = (each_device(functools.partial(experts, d), MESH) for d in (1.0, 0.25))
    with pytest.raises(UncertainCostError, match="may be padding"):
        trace(unknown, strict=True)(*SHARDED)
    estimate = trace(stated, strict=True)(*SHARDED).predict(PURE)
    assert estimate.mfu * estimate.seconds == pytest.approx(PRODUCT / 4 / FLOPS)


def test_megablox_with_some_of_the_groups_runs_only_their_rows():
    def own(sizes, x, w):
        return gmm(x, w, sizes, group_offset=2 * lax.axis_index("ep"))

    fn = each_device(own, MESH, (P(), P(), P("ep")))
    x, w = on(MESH, (ROWS, K)), SHARDED[1]
    even = trace(fn)(on(MESH, (8,), dtype="int32"), x, w)
    assert even.total.matmul_flops == PRODUCT
    skewed = np.array([0, 0, 256, 256, 128, 128, 128, 128], np.int32)
    assert trace(lambda x, w: fn(skewed, x, w))(x, w).per_device.matmul_flops == PRODUCT // 2
