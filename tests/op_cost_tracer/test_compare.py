"""`compare` and `measure`, on steps that really run here, some with a fault planted in them."""

import dataclasses
import json
import time
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from op_cost_tracer import Comparison, Hardware, Links, compare, measure, read_trace, trace

# On this no kernel is slower than predicted, however busy the machine is.
SLOW = Hardware(
    name="slow",
    memory=10**10,
    memory_bandwidth=1e6,
    matmul={"float32": 1e6},
    vector={"float32": 1e6},
    links=Links(bandwidth=1e12),
)
PAUSE = 0.15
SAMPLE = Path(__file__).with_name("samples") / "comparison-v1.json"


def ones(*shape):
    return jnp.ones(shape, jnp.float32)


def profiled(folder, step, count=4):
    jax.block_until_ready(step(0))
    with jax.profiler.trace(folder):
        for number in range(count):
            jax.block_until_ready(step(number))
    return folder


def layers(params, x):
    for name in ("up", "down"):
        x = jax.nn.gelu(x @ params[name]["w"])
    return jnp.square(x).mean()


def dict_model(batch=256):
    return {"up": {"w": ones(128, 512)}, "down": {"w": ones(512, 128)}}, ones(batch, 128)


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(128, name="down")(nn.gelu(nn.Dense(512, name="up")(x)))


def linen_step():
    params = Linen().init(jax.random.key(0), x := ones(256, 128))
    return jax.jit(jax.grad(lambda params, x: Linen().apply(params, x).var())), (params, x)


def equinox_step():
    model = eqx.nn.MLP(128, 128, 512, 1, key=jax.random.key(0))
    step = eqx.filter_jit(eqx.filter_grad(lambda model, x: jax.vmap(model)(x).var()))
    return step, (model, ones(256, 128))


def dict_step():
    def step(params, x):
        return jax.tree.map(jnp.subtract, params, jax.grad(layers)(params, x))

    return jax.jit(step, donate_argnums=0), dict_model()


def assert_layers(result, first, second):
    """The first layer has no gradient for its input, so it does two products and the second three."""
    rows, product = result.by("layer"), 2 * 256 * 128 * 512
    # Bytes stand for time, which a busy machine can add to any op.
    moved = {name: row.bytes_moved for name, row in rows.items()}
    assert moved.get("(unmatched)", 0) < 0.1 * sum(moved.values())
    assert sum(row.measured for row in rows.values()) == pytest.approx(result.measured_seconds)
    assert rows[first].flops == pytest.approx(2 * product, rel=0.15)
    assert rows[second].flops == pytest.approx(3 * product, rel=0.15)
    assert {"forward", "backward"} <= result.by("phase").keys()


@pytest.mark.parametrize(
    ("build", "names"),
    [
        (dict_step, ("up", "down")),
        (linen_step, ("Linen/up", "Linen/down")),
        (equinox_step, ("layers/0", "layers/1")),
    ],
)
def test_measure_names_the_layers(build, names):
    step, args = build()
    result = measure(step, SLOW)(*args)
    assert_layers(result, *names)
    assert result.predicted_seconds == pytest.approx(trace(step)(*args).predict(SLOW).seconds)
    assert not any(x.is_deleted() for x in jax.tree.leaves(args) if isinstance(x, jax.Array))


@pytest.mark.slow
def test_measure_follows_a_scanned_and_recomputed_step(programs, standard_promotion):
    model = programs.transformer("scanned rematerialised", batch=1, seq=32, width=64, vocab=64)
    step, specs = programs.train_step(*model)
    result = measure(step, SLOW)(*jax.tree.map(lambda s: jnp.ones(s.shape, s.dtype), specs))
    moved = {name: row.bytes_moved for name, row in result.by("layer").items()}
    assert moved.get("(unmatched)", 0) < 0.1 * sum(moved.values())
    assert result.by("phase")["recompute"].flops > 0


def test_measure_gives_the_loss_and_the_attention_to_real_layers():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.query, self.key = nnx.Linear(8, 8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)

        def __call__(self, x):
            return jax.nn.logsumexp(self.query(x) @ self.key(x).T)

    args = Model(nnx.Rngs(0)), ones(256, 8)
    step = nnx.jit(nnx.grad(lambda model, x: model(x)))
    rows, whole = measure(step, SLOW)(*args).by("layer"), trace(step)(*args).predict(SLOW).seconds
    assert "(top)" not in rows
    assert rows["query"].predicted + rows["key"].predicted == pytest.approx(whole)
    assert rows["query"].flops + rows["key"].flops >= 3 * 2 * 256 * 256 * 8


def test_a_matmul_of_no_layer_is_not_given_to_one():
    def step(x, y):
        with jax.named_scope("small"):
            x = jnp.tanh(x)
        return x, y @ y

    assert measure(step, SLOW)(ones(8), ones(64, 64)).by("layer")["(top)"].flops == 2 * 64**3


def test_a_loop_that_is_compiled_as_one_kernel_keeps_its_time():
    def step(params, x):
        return jax.lax.fori_loop(0, 10**6, lambda _, y: jnp.sin(y * params["cell"]["w"]), x)

    result = measure(step, SLOW)({"cell": {"w": ones(2)}}, ones(2))
    assert result.by("layer")["cell"].measured == pytest.approx(result.kernel_seconds, rel=0.1)


def test_measure_leaves_a_ref_as_it_was():
    def step(total):
        total[...] += 1

    assert measure(step, SLOW)(total := jax.new_ref(ones(64))).measured_seconds > 0
    assert total[...].tolist() == [1] * 64


def test_measure_needs_arrays():
    with pytest.raises(TypeError, match="needs arrays"):
        measure(jnp.sin, SLOW)(jax.ShapeDtypeStruct((4,), jnp.float32))


def test_a_report_is_joined_by_the_programs_own_scopes(tmp_path, op_cost):
    step, args = linen_step()
    folder = profiled(tmp_path / "trace", lambda _: step(*args))
    trace(step)(*args).on(SLOW).save(report := tmp_path / "report.json")
    assert op_cost("compare", folder, report, "-o", tmp_path / "out.json")[0] == 0
    assert_layers(Comparison.load(tmp_path / "out.json"), "Linen/up", "Linen/down")


@pytest.mark.parametrize("scope", ["net/body/up", "block(0)"])
def test_a_layer_may_be_named_like_a_scope_of_jax(tmp_path, scope):
    step, x = jax.jit(jax.named_scope(scope)(lambda x: x @ x)), ones(64, 64)
    result = compare(profiled(tmp_path, lambda _: step(x)), trace(step)(x), SLOW)
    assert result.by("layer")[scope].flops == 2 * 64**3


def test_a_trace_without_its_program_says_so(tmp_path):
    step, args = linen_step()
    (path,) = profiled(tmp_path, lambda _: step(*args)).rglob("*.trace.json.gz")
    for report in (None, trace(step)(*args)):
        assert "Give its .xplane.pb file" in compare(path, report, SLOW).notes[-1]


def test_time_that_matches_no_layer_is_not_spread(tmp_path):
    step, args = jax.jit(layers), dict_model()
    result = compare(profiled(tmp_path, lambda _: step(*args)), trace(step)(*args), SLOW)
    assert result.unmatched_seconds == result.measured_seconds > 0
    assert result.by("layer")["up"].measured == 0
    assert "use `measure`" in result.notes[0]


def next_batch():
    time.sleep(PAUSE)


def write_log():
    time.sleep(PAUSE)


@pytest.mark.parametrize(
    ("pause", "cause"), [(next_batch, "waiting for data"), (write_log, "waiting for the host")]
)
def test_a_planted_wait_comes_first(tmp_path, pause, cause):
    step, args = jax.jit(layers), dict_model(8)
    result = compare(profiled(tmp_path, lambda _: (pause(), step(*args))), hardware=SLOW)
    assert result.findings[0].cause == cause
    assert result.findings[0].seconds >= 0.7 * PAUSE


def test_planted_recompilation_comes_first(tmp_path):
    step, inputs = jax.jit(layers), [dict_model(8 + n) for n in range(4)]
    result = compare(profiled(tmp_path, lambda n: step(*inputs[n])), hardware=SLOW)
    assert result.findings[0].cause == "recompilation"


def test_a_planted_layout_copy_comes_first():
    step = jax.jit(lambda x: x.transpose(2, 1, 0))
    assert measure(step, SLOW)(ones(256, 256, 256)).findings[0].cause == "layout copy"


@pytest.mark.parametrize("device", [0, 1])
def test_a_planted_slow_device_comes_first(tmp_path, device):
    def body(x):
        trips = 100 * jax.lax.axis_index("d")
        return jax.lax.psum(jax.lax.fori_loop(0, trips, lambda _, y: jnp.tanh(y @ y), x), "d")

    mesh = jax.sharding.Mesh(jax.devices()[:2], ("d",))
    step = jax.jit(jax.shard_map(body, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P()))
    x = jax.device_put(ones(768, 384), jax.NamedSharding(mesh, jax.P("d")))
    timeline = read_trace(profiled(tmp_path, lambda _: step(x), 3), device)
    first = compare(timeline, hardware=SLOW).findings[0]
    assert (first.cause, first.where) == ("slow rank", "device 1")


def test_two_traces(tmp_path):
    step, args = jax.jit(layers), dict_model(8)
    before = profiled(tmp_path / "before", lambda _: step(*args))
    after = profiled(tmp_path / "after", lambda _: (write_log(), step(*args)))
    result, alone = compare(after, before), compare(before, hardware=SLOW)
    assert result.findings[0].cause == "waiting for the host"
    assert result.predicted_seconds == pytest.approx(alone.step_seconds)
    assert result.by("op")["dot_general"].predicted == alone.by("op")["dot_general"].measured


def test_each_class_of_kernel_gets_its_own_rate(tmp_path, op_cost):
    def step(x, y):
        return x @ x, jnp.tanh(y)

    jitted, args = jax.jit(step), (ones(1536, 1536), ones(2048, 2048))
    folder = profiled(tmp_path / "trace", lambda _: jitted(*args))
    SLOW.save(slow := tmp_path / "slow.toml")
    status, *_ = op_cost("calibrate", "--trace", folder, "--hardware", slow, "-o", tmp_path / "h")
    fitted = dataclasses.replace(Hardware.load(tmp_path / "h"), launch=0.0)
    rows = compare(folder, hardware=fitted).by("op")
    assert (status, fitted.name) == (0, "slow-fitted")
    assert rows["tanh"].predicted == pytest.approx(rows["tanh"].measured, rel=0.02)
    # On a busy machine, the tanh can set a bandwidth at which the matmul's bytes alone take longer.
    moving = 3 * args[0].nbytes / (fitted.memory_bandwidth * fitted.efficiency.memory)
    product = rows["dot_general"]
    assert 0.98 * product.measured <= product.predicted <= 1.02 * max(product.measured, moving)


@pytest.mark.parametrize("rows", [256, 4096])
def test_the_fit_tells_paging_from_the_rates(tmp_path, rows):
    """The times are planted: 10 GB/s, and 50 ms for the first touch of a result of 64 MiB."""
    step = jax.jit(lambda arrays: [jnp.tanh(arrays[0]), *map(jnp.max, arrays[1:])])
    arrays = [ones(rows, 4096), *(ones(4000 + n, 4096) for n in range(4))]
    report = trace(step)(arrays)
    timeline = read_trace(profiled(tmp_path, lambda _: step(arrays), 3))
    for run in timeline._steady:
        for kernel in run.kernels:
            kernel.seconds = kernel.call.work.bytes_moved / 1e10
        if rows == 4096:
            max(run.kernels, key=lambda kernel: kernel.seconds).seconds += 0.05
    start = dataclasses.replace(SLOW, vector={"float32": 1e12}, paging_bandwidth=5e8)
    fitted = compare(timeline, report, start).calibrated()
    assert fitted.paging_bandwidth == pytest.approx(2**26 / 0.05 if rows == 4096 else 5e8, rel=0.01)
    planted = sum(kernel.seconds for kernel in timeline._steady[0].kernels)
    predicted = report.predict(dataclasses.replace(fitted, launch=0.0)).seconds
    assert predicted == pytest.approx(planted, rel=0.01)
    alone = dataclasses.replace(compare(timeline, hardware=start).calibrated(), launch=0.0)
    assert alone.memory_bandwidth * alone.efficiency.memory == pytest.approx(1e10, rel=0.01)
    assert compare(timeline, hardware=alone).predicted_seconds == pytest.approx(planted, rel=0.01)


def test_the_stored_form_of_version_1(tmp_path):
    result = Comparison.load(SAMPLE)
    assert (result.steps, result.findings[0].cause) == (4, "waiting for the host")
    assert result.by("op")["aten::mm"].measured == pytest.approx(400e-6)
    assert "measured: communication" in result.to_html()
    result.save(again := tmp_path / "again.json")
    assert Comparison.load(again) == result
    again.write_text(json.dumps(json.loads(SAMPLE.read_text()) | {"version": 99}))
    with pytest.raises(ValueError, match="newer format version 99"):
        Comparison.load(again)


@pytest.mark.slow
@pytest.mark.one_version
class TestTorch:
    @pytest.fixture
    def torch(self):
        torch = pytest.importorskip("torch")
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        yield torch
        torch.set_num_threads(threads)

    @pytest.fixture
    def step(self, torch):
        linear = torch.nn.Linear
        model = torch.nn.Sequential(linear(128, 512), torch.nn.ReLU(), linear(512, 128))
        optimizer, x = torch.optim.SGD(model.parameters(), 1e-3), torch.ones(256, 128)

        def step():
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        return step

    @pytest.fixture
    def record(self, torch, tmp_path):
        def record(run):
            with torch.profiler.profile(record_shapes=True, acc_events=True) as recording:
                run()
            recording.export_chrome_trace(str(tmp_path / "trace.json"))
            return tmp_path / "trace.json"

        return record

    def test_measure_names_the_layers(self, step):
        from op_cost_tracer.torch import measure

        assert_layers(measure(step, SLOW)(), "0", "2")

    def test_the_loss_joins_the_last_layer_and_never_the_optimiser(self, torch, step):
        from op_cost_tracer.torch import measure

        assert not getattr(measure(step, SLOW)().by("layer").get("(top)"), "predicted", 0)
        bare = torch.nn.Linear(64, 64, bias=False)
        optimizer = torch.optim.SGD(bare.parameters(), 1e-3)
        result = measure(lambda x: (bare(x).sum().backward(), optimizer.step()), SLOW)
        assert result(torch.ones(64, 64)).by("layer")["optimizer"].flops < 64**3

    def test_a_report_is_joined_by_order(self, step, record):
        from op_cost_tracer.torch import trace

        result = compare(record(lambda: [step() for _ in range(4)]), trace(step)(), SLOW)
        assert result.steps in (3, 4)  # the first may be slow enough to count as a warm-up
        assert_layers(result, "0", "2")

    def test_a_slow_data_loader_comes_first(self, torch, step, record):
        loader = torch.utils.data.DataLoader(range(4), collate_fn=lambda _: time.sleep(3 * PAUSE))
        result = compare(record(lambda: [step() for _ in loader]), hardware=SLOW)
        assert result.findings[0].cause == "waiting for data"

    def test_a_layout_copy_comes_first(self, torch):
        from op_cost_tracer.torch import measure

        result = measure(lambda x: x.permute(2, 1, 0).contiguous(), SLOW)(torch.ones(256, 256, 128))
        assert result.findings[0].cause == "layout copy"

    @pytest.mark.parametrize(
        ("width", "cause"), [(50257, "unaligned matmul"), (50304, "slow kernels")]
    )
    def test_an_unaligned_matmul_on_a_gpu(self, torch, tmp_path, width, cause):
        shapes = {"Input Dims": [[8192, 768], [768, width]], "Input type": ["c10::Half"] * 2}
        events = [
            {"cat": "cpu_op", "name": "aten::mm", "ts": 0, "dur": 9, "args": shapes},
            {"cat": "cuda_runtime", "ts": 1, "dur": 2, "args": {"correlation": 1}},
            {"cat": "kernel", "name": "gemm", "ts": 5, "dur": 5000, "args": {"correlation": 1}},
        ]
        (path := tmp_path / "t.json").write_text(json.dumps([e | {"ph": "X"} for e in events]))
        result = compare(path, hardware="h100")
        assert result.by("op")["aten::mm"].flops == 2 * 8192 * 768 * width
        assert result.findings[0].cause == cause
