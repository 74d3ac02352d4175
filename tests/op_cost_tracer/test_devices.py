"""Devices that do different work, pipelines, and an MFU that cannot pass 100%."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import P, lax
from op_cost_tracer import Report, UncertainCostError, region, trace
from toys import FLOPS, LINK, PURE, each_device, mesh_of, on

SIDE = 256
PRODUCT = 2 * SIDE**3
RING = [(j, (j + 1) % 4) for j in range(4)]


def square_if(condition, x):
    return lax.cond(condition, lambda: x @ x, lambda: x)


def traced(body, **sizes):
    mesh = mesh_of(**sizes)
    return trace(each_device(body, mesh), strict=True)(
        on(mesh, (mesh.size * SIDE, SIDE), mesh.axis_names)
    )


@pytest.mark.parametrize(
    ("condition", "devices"),
    [
        (lambda a, b: b == 3, 2),
        (lambda a, b: (a == 0) & (b == 3), 1),
        (lambda a, b: b % 2 == 0, 4),
        (lambda a, b: a < b, 5),
        (lambda a, b: jnp.array([True, False, True, True])[b], 6),
        (lambda a, b: lax.axis_index(("a", "b")) >= 5, 3),
        (lambda a, b: b > 9, 0),
        (lambda a, b: jnp.take(jnp.array([1, 0, 1, 1]), b) == 1, 6),
        (lambda a, b: b.astype("float32") / 4 < 0.5, 4),
        (lambda a, b: jnp.cumsum(jnp.arange(4))[b] ** 2 > 9, 2),
        (lambda a, b: lax.ppermute(b, "b", [(3, 0), (2, 1)]) > a + 1, 3),
        (lambda a, b: lax.pmax(a + b, "b") == 4, 4),
        (lambda a, b: lax.cond(a == 0, lambda: b, lambda: 0) > 0, 3),
        (lambda a, b: (b == 3) & jax.random.bernoulli(jax.random.key(0)), 2),
    ],
)
def test_work_under_a_condition_counts_on_the_devices_that_do_it(condition, devices, tmp_path):
    report = traced(
        lambda x: square_if(condition(lax.axis_index("a"), lax.axis_index("b")), x), a=2, b=4
    )
    assert report.total.matmul_flops == devices * PRODUCT
    assert report.per_device.matmul_flops == min(devices, 1) * PRODUCT
    assert sum(report.by("op").values()) == report.total
    assert report.predict(PURE).mfu == pytest.approx(devices / 8, rel=1e-3)  # two send an int
    report.save(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json") == report


def test_devices_that_each_take_their_own_branch_of_one_array_all_do_useful_work():
    branches = [lambda x: x @ x, lambda x: x @ x.T]
    mesh = mesh_of(i=2)
    fn = each_device(lambda x: lax.switch(lax.axis_index("i"), branches, x), mesh, P())
    assert trace(fn)(on(mesh, (SIDE, SIDE))).predict(PURE).mfu == pytest.approx(1)


def test_a_loop_whose_length_depends_on_the_device():
    report = traced(lambda x: lax.fori_loop(0, lax.axis_index("i"), lambda _, y: y @ x, x), i=4)
    assert (report.total.matmul_flops, report.per_device.matmul_flops) == (6 * PRODUCT, 3 * PRODUCT)


@pytest.mark.parametrize(("upwards", "trips"), [(True, 1 + 2 + 3 + 4), (False, 0 + 1 + 2 + 3)])
def test_a_while_loop_that_counts_to_or_from_the_device(upwards, trips):
    def body(x):
        i = lax.axis_index("i")
        goes_on = (lambda c: c[0] <= i) if upwards else (lambda c: c[0] > 0)
        step = lambda c: (c[0] + (1 if upwards else -1), c[1] @ x)
        return lax.while_loop(goes_on, step, (0 if upwards else i, x))[1]

    assert traced(body, i=4).total.matmul_flops == trips * PRODUCT


@pytest.mark.parametrize(
    ("goes_on", "step", "trips"),
    [
        (lambda n, i: n <= 2 * i, lambda n: 2 * n, 0 + 2 + 3 + 3),
        (lambda n, i: (n <= i) & (n < 3), lambda n: n + 1, 0 + 1 + 2 + 2),
        (lambda n, i: n <= 5000 * i, lambda n: n + 1, 5000 * (0 + 1 + 2 + 3)),
    ],
)
def test_any_loop_on_known_scalars_is_counted_for_each_device(goes_on, step, trips):
    def body(x):
        i = lax.axis_index("i")
        return lax.while_loop(lambda c: goes_on(c[0], i), lambda c: (step(c[0]), c[1] @ x), (1, x))[
            1
        ]

    assert traced(body, i=4).total.matmul_flops == trips * PRODUCT


def test_a_causal_ring_that_passes_each_blocks_owner_along():
    def body(x):
        me = lax.axis_index("i")

        def step(carry, _):
            owner, y = carry
            y = square_if(owner <= me, y)
            return (lax.ppermute(owner, "i", [(j, (j + 1) % 4) for j in range(4)]), y), None

        return lax.scan(step, (me, x), None, 4)[0][1]

    assert traced(body, i=4).total.matmul_flops == (1 + 2 + 3 + 4) * PRODUCT


def test_devices_work_side_by_side_until_a_collective():
    def body(x, between):
        i = lax.axis_index("i")
        return square_if(i == 1, between(square_if(i == 0, x)))

    apart = traced(lambda x: body(x, lambda x: x), i=2).predict(PURE)
    assert apart.seconds == pytest.approx(PRODUCT / FLOPS)
    in_turn = traced(lambda x: body(x, lambda x: lax.ppermute(x, "i", [(0, 1)])), i=2).predict(PURE)
    assert in_turn.seconds == pytest.approx(2 * PRODUCT / FLOPS + 4 * SIDE**2 / LINK)
    assert in_turn.bubble_seconds == pytest.approx(PRODUCT / FLOPS)


def pipeline(stages, batches, skips):
    mesh = mesh_of(pp=stages)

    def body(w, xs):
        stage = lax.axis_index("pp")

        def tick(carried, t):
            x = jnp.where(stage == 0, xs[jnp.minimum(t, batches - 1)], carried)
            busy = (t >= stage) & (t < stage + batches)
            y = lax.cond(busy, lambda: x @ w[0], lambda: x) if skips else x @ w[0]
            return lax.ppermute(y, "pp", [(j, j + 1) for j in range(stages - 1)]), y.sum()

        return lax.scan(tick, jnp.zeros_like(xs[0]), jnp.arange(batches + stages - 1))[1]

    args = on(mesh, (stages, SIDE, SIDE), "pp"), on(mesh, (batches, SIDE, SIDE))
    return each_device(body, mesh, (P("pp"), P())), args


@pytest.mark.parametrize("skips", [True, False], ids=["skips idle ticks", "computes on them"])
@pytest.mark.parametrize("batches", [1, 16])
def test_a_pipelines_idle_ticks_are_not_useful(batches, skips):
    fn, args = pipeline(8, batches, skips)
    report, ticks = trace(fn)(*args), batches + 7
    estimate = report.predict(PURE)
    assert report.total.matmul_flops == 8 * (batches if skips else ticks) * PRODUCT
    assert estimate.seconds == pytest.approx(ticks * (PRODUCT / FLOPS + 4 * SIDE**2 / LINK))
    assert estimate.mfu * estimate.seconds == pytest.approx(batches * PRODUCT / FLOPS)
    assert estimate.bubble_seconds == pytest.approx(7 * skips * PRODUCT / FLOPS, abs=1e-12)

    trained = trace(jax.grad(lambda *args: fn(*args).sum()))(*args).predict(PURE)
    assert trained.mfu * trained.seconds == pytest.approx(3 * batches * PRODUCT / FLOPS)


@pytest.mark.parametrize(
    "feed",
    [
        lambda first, new, old: new * jnp.float32(first) + old * jnp.float32(~first),
        lambda first, new, old: old + jnp.where(first, new, 0),
    ],
    ids=["masks", "adds"],
)
def test_a_pipeline_may_feed_its_first_stage_in_other_ways(feed):
    def body(w, xs):
        first = lax.axis_index("pp") == 0

        def tick(carried, t):
            y = feed(first, xs[t % 2], carried) @ w
            return lax.ppermute(y, "pp", [(0, 1), (1, 2), (2, 3)]), y.sum()

        return lax.scan(tick, jnp.zeros_like(xs[0]), jnp.arange(2 + 3))[1]

    mesh = mesh_of(pp=4)
    loss = lambda *args: each_device(body, mesh, (P("pp"), P()))(*args).sum()
    args = on(mesh, (4 * SIDE, SIDE), "pp"), on(mesh, (2, SIDE, SIDE))
    estimate = trace(jax.grad(loss))(*args).predict(PURE)
    assert estimate.mfu * estimate.seconds == pytest.approx(3 * 2 * PRODUCT / FLOPS)


def test_a_pipeline_whose_last_stage_also_has_a_head():
    def body(x):
        stage = lax.axis_index("i")

        def tick(carried, t):
            y = jnp.where(stage == 0, x, carried) @ x
            out = square_if((stage == 3) & (t >= 3), y)
            return lax.ppermute(y, "i", [(0, 1), (1, 2), (2, 3)]), out.sum()

        return lax.scan(tick, x, jnp.arange(2 + 3))[1]

    estimate = traced(body, i=4).predict(PURE)
    assert estimate.mfu * estimate.seconds * 4 == pytest.approx(2 * (4 + 1) * PRODUCT / FLOPS)


def test_a_halo_exchange_is_no_pipeline():
    def layer(x, _):
        halo = lax.ppermute(x[-1:], "i", [(j, (j + 1) % 4) for j in range(4)])
        halo = jnp.where(lax.axis_index("i") == 0, 0, halo)
        return jnp.concatenate([halo, x[:-1]]) @ x, None

    estimate = traced(lambda x: lax.scan(layer, x, None, 6)[0], i=4).predict(PURE)
    assert estimate.mfu * estimate.seconds == pytest.approx(6 * PRODUCT / FLOPS)


def _first_stage(buffer):
    return lax.broadcasted_iota("int32", buffer.shape, 0) == 0


def _padded(buffer):
    return jnp.pad(buffer, [(1, 0), (0, 0), (0, 0)])[:-1]


SHIFTS = {
    "concatenate": lambda new, buffer: jnp.concatenate([new[None], buffer[:-1]]),
    "roll": lambda new, buffer: jnp.roll(buffer, 1, 0).at[0].set(new),
    "roll back": lambda new, buffer: jnp.roll(buffer, -1, 0).at[-1].set(new),
    "pad": lambda new, buffer: jnp.where(_first_stage(buffer), new, _padded(buffer)),
    "set": lambda new, buffer: buffer.at[1:].set(buffer[:-1]).at[0].set(new),
}


def over_stages(shift, loop=lax.scan):
    def run(w, xs):
        def tick(buffer, x):
            buffer = jax.vmap(lambda x, w: x + jnp.tanh(x @ w))(shift(x, buffer), w)
            return buffer, buffer.sum()

        return loop(tick, jnp.zeros_like(w), xs)[1].sum()

    return run


def in_python(tick, carry, xs):
    results = []
    for x in xs:
        carry, result = tick(carry, x)
        results.append(result)
    return carry, jnp.stack(results)


def squares(*counts):
    return [jax.ShapeDtypeStruct((count, SIDE, SIDE), "float32") for count in counts]


def useful_products(report):
    estimate = report.predict(PURE)
    return estimate.mfu * estimate.seconds * FLOPS * report.devices / PRODUCT


@pytest.mark.parametrize("stages", [2, 4])
@pytest.mark.parametrize("shift", SHIFTS)
def test_a_pipeline_may_vmap_over_its_stages(shift, stages):
    run, args = over_stages(SHIFTS[shift]), squares(stages, 3 + stages - 1)
    assert useful_products(trace(run, strict=True)(*args)) == pytest.approx(3 * stages)
    assert useful_products(trace(jax.grad(run))(*args)) == pytest.approx(3 * 3 * stages)
    with pytest.raises(UncertainCostError, match=f"pipeline of {stages} stages that is unrolled"):
        trace(over_stages(SHIFTS[shift], in_python), strict=True)(*args)


def test_a_stage_buffer_may_be_sharded_and_wait_a_tick_before_it_is_sent():
    mesh = mesh_of(pp=4)
    passed = lambda y: lax.ppermute(y, "pp", RING)
    send = each_device(lambda y: jnp.where(lax.axis_index("pp") == 0, 0, passed(y)), mesh)

    def run(w, xs):
        def tick(carry, x):
            arrived, waiting = carry
            fresh = jnp.zeros_like(w) + x[None]
            first = jnp.zeros_like(w, "int32") + jnp.arange(4)[:, None, None] == 0
            y = jax.vmap(jnp.matmul)(jnp.where(first, fresh, arrived), w)
            return (send(waiting), y), y.sum()

        return lax.scan(tick, (jnp.zeros_like(w),) * 2, xs)[1]

    args = on(mesh, (4, SIDE, SIDE), "pp"), on(mesh, (5 + 2 * 3, SIDE, SIDE))
    assert useful_products(trace(run)(*args)) == pytest.approx(5 * 4)
    trained = trace(jax.grad(lambda *args: run(*args).sum()))(*args)
    assert useful_products(trained) == pytest.approx(3 * 5 * 4)


def test_a_circular_pipeline_has_one_bubble():
    def run(w, xs):
        def tick(carry, x):
            moving, stored, buffer = carry
            first = jnp.where(x.sum() > 0, x, stored[0])
            y = jax.vmap(jnp.matmul)(jnp.where(_first_stage(w), first, buffer), w)
            stored = jnp.where(x.sum() > 0, stored, jnp.roll(moving, 1, 0))
            return (y, stored, _padded(y)), y.sum()

        return lax.scan(tick, (jnp.zeros_like(w),) * 3, xs)[1]

    assert useful_products(trace(run)(*squares(4, 2 * 8 + 3))) == pytest.approx(2 * 8 * 4)


@pytest.mark.parametrize("loop", [lax.scan, in_python])
@pytest.mark.parametrize(
    "mix",
    [
        lambda new, u: u + SHIFTS["concatenate"](new, u),
        lambda new, u: (jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0)).at[0].set(new),
        lambda new, u: jnp.roll(jnp.where(u > 0, u, 0), 1, 0),
    ],
    ids=["token shift", "stencil", "ring"],
)
def test_other_shifts_are_no_pipeline(mix, loop):
    report = trace(over_stages(mix, loop), strict=True)(*squares(4, 6))
    assert useful_products(report) == pytest.approx(4 * 6)


@pytest.mark.parametrize("accumulates", [False, True])
def test_a_pipeline_that_is_unrolled_is_a_doubt(accumulates):
    def ticks(w):
        carried = jnp.zeros_like(w)
        for t in range(2 + 3):
            fed = jnp.where(lax.axis_index("i") == 0, w * t, carried)
            carried = lax.ppermute(jnp.tanh(fed @ w.T), "i", RING)
        return carried

    body = (
        (lambda w: lax.scan(lambda w, _: (ticks(w), None), w, None, 8)[0]) if accumulates else ticks
    )
    with pytest.raises(UncertainCostError, match=r"test_devices.py:\d+ .* 4 stages .* lax.scan"):
        traced(body, i=4)


def _unrolled_halo(w):
    x = w
    for _ in range(6):
        halo = jnp.where(lax.axis_index("i") == 0, w[:1], lax.ppermute(x[-1:], "i", RING))
        x = jnp.concatenate([halo, x[:-1]]) @ w
    return x


def _unrolled_ring_attention(w):
    x = w
    for _ in range(2):
        keys, out = x @ w, jnp.zeros_like(x)
        for step in range(4):
            out = jnp.where(lax.axis_index("i") >= step, out + (x @ keys.T) @ keys, out)
            keys = lax.ppermute(keys, "i", RING)
        x = out
    return x


@pytest.mark.parametrize(
    ("body", "products"), [(_unrolled_halo, 6), (_unrolled_ring_attention, 18)]
)
def test_unrolled_halos_and_rings_are_no_doubt(body, products):
    assert useful_products(traced(body, i=4)) == pytest.approx(4 * products)


def test_a_condition_on_the_trip_counts_the_trips_that_take_it():
    def every_third(x):
        return lax.fori_loop(0, 10, lambda i, y: square_if(i % 3 == 0, y), x)

    assert traced(every_third, i=2).per_device.matmul_flops == 4 * PRODUCT


MESH = mesh_of(a=2, b=4)
ROWS = P(("a", "b"))


def _masked(x, w):
    with region("masked", fused=True, density=0.1):
        return x @ w


def _inside(body, spec=ROWS):
    return lambda x, w: each_device(body, MESH, (spec, P()), spec)(jax.reshard(x, spec), w)


OPS = [
    jnp.matmul,
    _masked,
    lambda x, w: jax.reshard(x, P("a")) @ w,
    lambda x, w: jax.reshard(x, P()) @ w,
    lambda x, w: jax.reshard(x, ROWS) + _inside(lambda x, w: jnp.tanh(x))(x, w),
    _inside(jnp.matmul),
    _inside(jnp.matmul, P("b")),
    _inside(lambda x, w: lax.psum(x @ w, "a")),
    _inside(lambda x, w: lax.cond(lax.axis_index("b") == 0, lambda: x @ w, lambda: x)),
    _inside(lambda x, w: lax.scan(lambda c, _: (c @ w, None), x, None, 3)[0]),
]


@given(st.lists(st.sampled_from(OPS), min_size=1, max_size=5), st.booleans())
def test_mfu_never_passes_one(ops, differentiate):
    def program(w, x):
        for op in ops:
            x = op(x, w)
        return (x @ w).sum()

    report = trace(jax.grad(program) if differentiate else program)(
        on(MESH, (SIDE, SIDE)), on(MESH, (8 * SIDE, SIDE), ("a", "b"))
    )
    # Links take no time here, so that they cannot hide a FLOP that is credited twice.
    links = dataclasses.replace(PURE.links, bandwidth=1e30)
    assert 0 < report.predict(dataclasses.replace(PURE, links=links)).mfu <= 1 + 1e-9


def test_an_array_used_inside_and_outside_shard_map_is_split_once():
    inside = each_device(jnp.tanh, MESH)
    args = on(MESH, (8 * SIDE, SIDE), ("a", "b")), on(MESH, (SIDE, SIDE))
    assert trace(lambda x, w: (x + inside(x)) @ w)(*args).predict(PURE).mfu == pytest.approx(1)
