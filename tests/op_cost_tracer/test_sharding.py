"""Sharded programs, against the ring formulas and against what XLA compiles."""

import contextlib
import math
import re

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from op_cost_tracer import trace

WHOLE = 128 * 128 * 4
KINDS = {"explicit": AxisType.Explicit, "auto": AxisType.Auto}


def abstract(kind, **sizes):
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), axis_types=(KINDS[kind],) * len(sizes))


def on(mesh, shape, *spec, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("op", "body", "sent"),
    [
        ("all_reduce", lambda x: lax.psum(x, "i"), 98_304),
        ("all_reduce", lambda x: lax.pmean(x, "i"), 98_304),
        ("all_gather", lambda x: lax.all_gather(x, "i", tiled=True), 3 * WHOLE),
        ("reduce_scatter", lambda x: lax.psum_scatter(x, "i", tiled=True), 3 * WHOLE // 4),
        ("all_to_all", lambda x: lax.all_to_all(x, "i", 0, 1, tiled=True), 3 * WHOLE // 4),
        ("permute", lambda x: lax.ppermute(x, "i", [(i, (i + 1) % 4) for i in range(4)]), WHOLE),
    ],
)
def test_written_collectives(kind, op, body, sent):
    mesh = abstract(kind, i=4)
    fn = jax.shard_map(body, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
    report = trace(fn, strict=True)(on(mesh, (512, 128), "i"))
    assert (report.per_device.comm_bytes, report.total.comm_bytes) == (sent, 4 * sent)
    assert [(c.op, c.axes, c.bytes) for c in report.collectives] == [(op, ("i",), sent)]
    assert report.assumptions == []


def test_an_unsharded_argument_lies_as_shard_map_asks():
    fn = jax.shard_map(
        lambda x: x + 1, mesh=abstract("auto", i=4), in_specs=P("i"), out_specs=P("i")
    )
    assert trace(fn)(jax.ShapeDtypeStruct((512, 128), jnp.float32)).peak_memory == 2 * WHOLE


def test_pmap(need_devices):
    need_devices(4)
    report = trace(jax.pmap(lambda x: lax.psum(x @ x, "i"), "i"))(jnp.ones((4, 128, 128)))
    assert (report.per_device.comm_bytes, report.total.matmul_flops) == (98_304, 4 * 2 * 128**3)


@pytest.mark.parametrize(("kind", "devices"), [("explicit", 4096), ("auto", 32)])
def test_meshes_larger_than_this_machine(kind, devices):
    mesh = abstract(kind, data=devices)
    step = jax.grad(lambda p, x: jnp.square(x @ p["dense"]["w"]).sum())
    report = trace(step)(
        {"dense": {"w": on(mesh, (128, 128))}}, on(mesh, (128 * devices, 128), "data")
    )
    assert report.per_device.matmul_flops == 2 * 2 * 128**3
    (row,) = report.collectives
    assert (row.op, row.axes, row.layer, row.blocking) == ("all_reduce", ("data",), "dense", False)
    assert row.bytes == 2 * WHOLE * (devices - 1) // devices
    assert report.peak_memory <= 5 * WHOLE
    assert any("simulated" in text for text in report.assumptions) == (kind == "auto")


@pytest.mark.parametrize("kind", KINDS)
def test_replicated_work_is_not_useful(kind):
    mesh = abstract(kind, a=2, b=4)
    split, repeated = (
        trace(jnp.matmul)(on(mesh, (8192, 8192), spec), on(mesh, (8192, 8192)))
        for spec in (("a", "b"), "a")
    )
    assert repeated.total.matmul_flops == 4 * split.total.matmul_flops == 4 * 2 * 8192**3
    assert repeated.predict("h100-sxm").mfu == pytest.approx(
        split.predict("h100-sxm").mfu / 4, rel=0.1
    )


def test_a_jitted_function_keeps_its_shardings(need_devices):
    mesh = jax.sharding.Mesh(need_devices(4), ("i",))
    rows, whole = NamedSharding(mesh, P("i")), NamedSharding(mesh, P())
    fn = jax.jit(lambda x: x + 1, in_shardings=rows, out_shardings=whole)
    report = trace(fn)(jax.ShapeDtypeStruct((512, 128), jnp.float32))
    assert (report.devices, report.per_device.comm_bytes) == (4, 3 * WHOLE)
    assert 5 * WHOLE <= report.peak_memory <= 6 * WHOLE  # the sum may come before the gather


@pytest.mark.parametrize("current", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_in_shardings_split_arguments_that_have_none(kind, current, need_devices, sharded):
    mesh = jax.sharding.Mesh(need_devices(4), ("i",), axis_types=(KINDS[kind],))
    rows, whole = NamedSharding(mesh, P("i")), NamedSharding(mesh, P())
    step = jax.grad(lambda w, x: jnp.square(x @ w).sum())
    step = jax.jit(step, in_shardings=(whole, rows), out_shardings=whole)
    args = [jax.ShapeDtypeStruct((n, 128), jnp.float32) for n in (128, 512)]
    with jax.set_mesh(mesh) if current else contextlib.nullcontext():
        report = trace(step)(*args)
        compiled = step.lower(*args).compile()
    assert report.per_device.comm_bytes == sharded.bytes_sent(compiled)
    if kind == "auto" or not current:  # otherwise JAX itself gathers the rows
        assert report.per_device.matmul_flops == 2 * 2 * 128**3
        assert all(buffer.shape != (512, 128) for buffer in report.at_peak)


def test_sixteen_bit_collectives_are_not_widened():
    x = on(abstract("auto", i=4), (512, 128), "i", dtype=jnp.bfloat16)
    assert trace(lambda x: x.T @ x)(x).per_device.comm_bytes == 98_304 // 2


@pytest.mark.parametrize("cast_first", [True, False])
@pytest.mark.parametrize("dtypes", [("float32", "bfloat16"), ("bfloat16", "float32")])
def test_an_array_is_gathered_in_the_narrower_dtype_of_a_cast(dtypes, cast_first):
    """As in what XLA compiles for an H100, although its partitioner may gather the wider."""
    mesh, (stored, used) = abstract("auto", i=4), dtypes
    gather = lambda w: lax.with_sharding_constraint(w, P())
    product = jax.shard_map(jnp.matmul, mesh=mesh, in_specs=(P("i"), P()), out_specs=P("i"))
    fn = lambda x, w: product(x, gather(w.astype(used)) if cast_first else gather(w).astype(used))
    report = trace(fn)(
        on(mesh, (512, 128), "i", dtype=used), on(mesh, (128, 128), "i", dtype=stored)
    )
    assert [(c.op, c.bytes) for c in report.collectives] == [("all_gather", WHOLE // 2 * 3 // 4)]


def test_a_program_that_xla_cannot_partition_says_so():
    unlowerable = jax.extend.core.Primitive("reciprocal")
    unlowerable.def_abstract_eval(lambda x: x)
    with pytest.warns(UserWarning, match="could not partition"):
        report = trace(unlowerable.bind)(on(abstract("auto", i=4), (512, 128), "i"))
    assert "could not partition" in report.assumptions[0]


@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("strategy", ["data", "fsdp", "tensor", "fsdp and tensor", "expert"])
@pytest.mark.slow
def test_collectives_are_those_that_xla_compiles(strategy, kind, scanned, need_devices, sharded):
    step, args, mesh, flops = sharded.train_step(strategy, KINDS[kind], scanned, need_devices(8))
    with jax.set_mesh(mesh):
        report = trace(step, strict=True)(*args)
        compiled = jax.jit(step).lower(*args).compile()
    assert report.per_device.comm_bytes == pytest.approx(sharded.bytes_sent(compiled), rel=0.1)
    assert report.total.matmul_flops == flops
    held = sum(math.prod(x.sharding.shard_shape(x.shape)) * 4 for x in jax.tree.leaves(args))
    assert sum(buffer.bytes for buffer in report.at_peak if buffer.kind == "argument") == held
    assert all(
        row.axes and re.match("embed|blocks|head|.top", row.layer) for row in report.collectives
    )
