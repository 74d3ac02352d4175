"""Bytes moved and peak memory, against hand counts and against XLA."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from op_cost_tracer import compiled_memory, region, trace

MIB = 2**20
ARRAY = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)  # 4 MiB
SIZE = 4 * MIB


def traffic(fn, *args, **options):
    cost = trace(fn, strict=True, **options)(*args).total
    return cost.bytes_read, cost.bytes_written, cost.bytes_updated


def test_an_elementwise_chain_is_one_kernel():
    chain = lambda x, y: jnp.tanh(x * 2 + y) * x - 1
    assert traffic(chain, ARRAY, ARRAY) == (2 * SIZE, SIZE, 0)
    assert trace(chain)(ARRAY, ARRAY).total.launches == 1


def test_a_reduction_absorbs_its_producers():
    assert traffic(lambda x: jnp.square(x - 1).sum(), ARRAY) == (SIZE, 4, 0)


def test_views_are_free():
    assert traffic(lambda x: x.T.reshape(4, -1)[None], ARRAY) == (0, 0, 0)
    assert traffic(lambda x: x.T @ x[:, :512], ARRAY) == (SIZE, SIZE // 2, 0)
    assert traffic(lambda x: x[:8] + 1, ARRAY) == (8 * 4096, 8 * 4096, 0)


def test_a_broadcast_reads_only_its_source():
    row = jax.ShapeDtypeStruct((1024,), jnp.float32)
    assert traffic(lambda x, b: x + b[None], ARRAY, row) == (SIZE + 4096, SIZE, 0)


@pytest.mark.parametrize("take", [lambda t, i: t[i], functools.partial(jnp.take, axis=0)])
def test_a_gather_reads_only_its_rows(take):
    table = jax.ShapeDtypeStruct((128256, 4096), jnp.float32)
    ids = jax.ShapeDtypeStruct((8,), jnp.int32)
    assert trace(take)(table, ids).total.bytes_moved == 262_176
    cast_first = trace(lambda t, i: take(t.astype(jnp.bfloat16), i))(table, ids)
    assert cast_first.total.bytes_moved == 8 * 4096 * (4 + 2) + 32


@pytest.mark.parametrize(
    "write",
    [
        lambda cache, row, at: cache.at[at].set(row),
        lambda cache, row, at: lax.dynamic_update_index_in_dim(cache, row, at, 0),
    ],
)
def test_a_row_is_written_in_place_only_if_the_cache_is_donated(write):
    args = ARRAY, jax.ShapeDtypeStruct((1024,), jnp.float32), jax.ShapeDtypeStruct((), jnp.int32)
    assert traffic(write, *args, donate_argnums=0) == (4096 + 4, 4096, 0)
    assert traffic(write, *args) == (SIZE + 4096 + 4, SIZE + 4096, 0)
    assert trace(write, donate_argnums=0)(*args).peak_memory == SIZE + 4096 + 4


def test_a_scatter_add_updates_its_rows():
    rows, ids = jax.ShapeDtypeStruct((8, 1024), jnp.float32), jax.ShapeDtypeStruct((8,), jnp.int32)
    add = lambda table, rows, ids: table.at[ids].add(rows)
    assert traffic(add, ARRAY, rows, ids, donate_argnums=0) == (8 * 4096 + 32, 0, 8 * 4096)


def test_an_update_copies_an_array_that_is_still_needed():
    def both(x):
        y = x @ x
        return y.at[0].set(0.0) @ y

    assert trace(both)(ARRAY).by("op")["copy"].bytes_written == SIZE


@pytest.mark.parametrize(("dtype", "size"), [("int4", MIB // 2), ("float8_e4m3fn", MIB)])
def test_narrow_weights_are_read_packed(dtype, size):
    x, w = jax.ShapeDtypeStruct((1, 1024), jnp.bfloat16), jax.ShapeDtypeStruct((1024, 1024), dtype)
    report = trace(lambda x, w: x @ w.astype(x.dtype))(x, w)
    assert report.total.bytes_moved == report.peak_memory == size + 2 * 2048


@pytest.mark.parametrize(("donated", "peak"), [((), 8 * MIB), ((0,), 4 * MIB)])
def test_donation_saves_the_output(donated, peak):
    assert trace(lambda x: x + 1, donate_argnums=donated)(ARRAY).peak_memory == peak
    jitted = jax.jit(lambda x: x + 1, donate_argnums=donated)
    assert trace(jitted)(ARRAY).peak_memory == compiled_memory(jitted)(ARRAY) == peak


def test_temporaries_are_freed():
    report = trace(lambda x: functools.reduce(jnp.matmul, [x] * 20))(ARRAY)
    assert report.peak_memory == 3 * SIZE
    assert (report.at_peak[0].name, report.at_peak[0].kind) == ("x", "argument")


def test_a_returned_argument_needs_a_copy():
    assert trace(lambda x: x)(ARRAY).peak_memory == 2 * SIZE
    assert trace(lambda x: x, donate_argnums=0)(ARRAY).peak_memory == SIZE


def test_closed_over_arrays_count_once():
    table = jnp.zeros((256, 256))
    x = jax.ShapeDtypeStruct((256, 256), jnp.float32)
    assert trace(lambda x: (x + table) * table)(x).peak_memory == 3 * table.nbytes


def test_cond_needs_the_memory_of_its_largest_branch():
    tall = lambda x: lax.sort(jnp.tile(x, (8, 1)))[:1024]
    fn = lambda flag, x: lax.cond(flag, lambda x: x @ x, tall, x)
    assert trace(fn)(jax.ShapeDtypeStruct((), bool), ARRAY).peak_memory > 16 * SIZE


def scanned_loss(remat=False):
    def block(x, _):
        return jnp.sin(x @ x), None

    body = jax.checkpoint(block) if remat else block
    return jax.grad(lambda x: lax.scan(body, x, length=50)[0].sum())


def test_scan_keeps_residuals_for_every_trip():
    assert trace(scanned_loss())(ARRAY).peak_memory / SIZE == pytest.approx(100, abs=7)
    assert trace(scanned_loss(remat=True))(ARRAY).peak_memory / SIZE == pytest.approx(50, abs=7)


def test_offloaded_residuals_take_no_device_memory():
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["input"],
        offload_src="device",
        offload_dst="pinned_host",
    )

    def block(x, _):
        x = checkpoint_name(x, "input")
        return jnp.sin(x @ x), None

    body = jax.checkpoint(block, policy=policy)
    report = trace(jax.grad(lambda x: lax.scan(body, x, length=50)[0].sum()))(ARRAY)
    assert report.peak_memory < 10 * SIZE
    assert "host memory" in report.assumptions[0]


def attend(q, fused):
    with region("attention", fused=fused):
        mask = jnp.tri(len(q), dtype=bool)
        return jax.nn.softmax(jnp.where(mask, q @ q.T, -1e9)) @ q


def test_a_fused_region_keeps_its_intermediates_on_chip():
    q = jax.ShapeDtypeStruct((4096, 64), jnp.float32)
    plain, fused = (trace(functools.partial(attend, fused=flag))(q) for flag in (False, True))
    assert fused.total.flops == plain.total.flops
    assert (fused.total.launches, fused.total.bytes_moved, fused.peak_memory) == (
        1,
        2 * MIB,
        2 * MIB,
    )
    assert plain.peak_memory > 4096 * 4096 * 4


def test_a_fused_region_keeps_its_mask_inside_a_differentiated_scan():
    kernel = jax.custom_vjp(lambda q: attend(q, True))
    kernel.defvjp(lambda q: (kernel(q), None), lambda _, ct: (ct,))
    loss = lambda q: lax.scan(lambda q, _: (kernel(q), None), q, length=3)[0].sum()
    q = jax.ShapeDtypeStruct((4096, 64), jnp.float32)
    assert trace(jax.value_and_grad(loss))(q).peak_memory < 8 * MIB


def test_two_calls_of_a_fused_function_are_two_kernels():
    cached = jax.jit(functools.partial(attend, fused=True))
    assert trace(lambda q: cached(cached(q)))(ARRAY).total.launches == 2


def test_a_repeated_region_stands_for_the_unrolled_ones():
    def loss(w, x, blocks, repeat):
        for _ in range(blocks):
            with region("block", repeat=repeat):
                x = jnp.tanh(x @ w)
        return x.sum()

    step = trace(jax.value_and_grad(loss, (0, 1)), static_argnums=(2, 3))
    w, x = (
        jax.ShapeDtypeStruct((64, 64), jnp.float32),
        jax.ShapeDtypeStruct((4096, 64), jnp.float32),
    )
    unrolled, repeated = step(w, x, 16, 1), step(w, x, 1, 16)
    assert repeated.total.matmul_flops == unrolled.total.matmul_flops
    assert repeated.peak_memory == pytest.approx(unrolled.peak_memory, rel=0.1)


STEPS = [
    lambda x, y: x @ y,
    lambda x, y: jnp.tanh(x) + y,
    lambda x, y: x.T,
    lambda x, y: x.at[1].add(y[0]),
    lambda x, y: x - y.mean(0, keepdims=True),
    lambda x, y: lax.scan(lambda c, row: (c * row, c), y[0], x)[1],
]


@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 99)), min_size=1, max_size=8))
def test_what_is_live_adds_up_to_the_peak(steps):
    def program(x):
        values = [x]
        for step, other in steps:
            values.append(step(values[-1], values[other % len(values)]))
        return values[-1]

    kept, donated = (trace(program, donate_argnums=d)(ARRAY) for d in ((), 0))
    for report in (kept, donated):
        assert sum(buffer.bytes for buffer in report.at_peak) == report.peak_memory
    assert SIZE <= donated.peak_memory <= kept.peak_memory >= 2 * SIZE


def test_an_activation_is_recomputed_from_its_matmul():
    def loss(ws, x):
        return functools.reduce(lambda x, w: jax.nn.gelu(x @ w), ws, x).sum()

    x = jax.ShapeDtypeStruct((2**14, 64), jnp.float32)
    w = jax.ShapeDtypeStruct((64, 64), jnp.float32)
    shallow, deep = (trace(jax.grad(loss))([w] * n, x).peak_memory for n in (4, 14))
    assert (deep - shallow) / 10 == pytest.approx(2 * SIZE, rel=0.01)  # a product and its gelu


def test_a_barrier_stores_what_would_be_fused():
    assert trace(lambda x: lax.optimization_barrier(x * 2).sum())(ARRAY).peak_memory == 2 * SIZE + 4


@pytest.mark.parametrize(("clipped", "gradients"), [(False, 1), (True, 12)])
def test_a_gradient_is_freed_as_soon_as_its_weight_can_be_updated(clipped, gradients):
    def step(ws, x):
        grads = jax.grad(lambda ws: functools.reduce(jnp.matmul, ws, x).sum())(ws)
        scale = 1 / optax.tree.norm(grads) if clipped else 0.1
        return [w - scale * grad for w, grad in zip(ws, grads, strict=True)]

    report = trace(step, donate_argnums=0)([ARRAY] * 12, jax.ShapeDtypeStruct((2, 1024), "float32"))
    assert report.peak_memory == pytest.approx((12 + gradients) * SIZE, rel=0.01)


@pytest.mark.parametrize(("shift", "arrays"), [(0, 1), (1, 2)])
def test_a_stencil_cannot_overwrite_its_input(shift, arrays):
    step = lambda _, u: u + (jnp.roll(u, shift, 0) if shift else u)
    report = trace(lambda u: lax.fori_loop(0, 9, step, u), donate_argnums=0)(ARRAY)
    assert report.peak_memory == pytest.approx(arrays * SIZE, abs=64)


@pytest.mark.parametrize(
    ("body", "copies"),
    [
        (lambda stack, state: lax.dynamic_update_slice(stack, 2 * state, (0, 0)), 1),
        # The updated array is used inside the kernel, so all of it is read and written again.
        (lambda stack, state: 3 * lax.dynamic_update_slice(stack, 2 * state, (0, 0)), 2 + 4),
    ],
)
def test_a_scan_kernel_writes_its_state_in_place(body, copies):
    def step(stack, state):
        with region("core", fused=True, kind="scan"):
            return body(stack, state)

    state = jax.ShapeDtypeStruct((256, 1024), jnp.float32)  # 1 MiB
    read, written, _ = traffic(step, ARRAY, state, donate_argnums=(0,))
    assert (read, written) == pytest.approx((copies * MIB, copies * MIB), abs=64)


def test_a_loop_of_equinox_writes_its_buffer_in_place():
    from equinox.internal import while_loop

    def fill(table):
        step = lambda state: (state[0] + 1, state[1].at[state[0]].set(jnp.ones(1024)))
        options = {"max_steps": 8, "buffers": lambda state: state[1], "kind": "lax"}
        return while_loop(lambda state: state[0] < 8, step, (0, table), **options)[1]

    report = trace(fill, donate_argnums=0, while_trips=8, strict=True)(ARRAY)
    assert report.by("op")["maybe_set"].bytes_written == pytest.approx(8 * 4096, rel=0.01)
    assert report.peak_memory == pytest.approx(SIZE, rel=0.01)
