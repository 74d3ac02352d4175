"""Hardware profiles, the time model, published runs and the search for plans."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from op_cost_tracer import Efficiency, Hardware, Links, fit, trace, trace_model

SAMPLE = Path(__file__).with_name("samples") / "hardware-v1.toml"
IDEAL = Efficiency(matmul=1, half_size=0, attention=1, vector=1, memory=1, links=1, overlap=1)
LINKS = Links(bandwidth=1e9, latency=0, startup=0, network_bandwidth=1e7, network_latency=0)
TOY = Hardware(
    name="toy",
    memory=2**30,
    memory_bandwidth=1e10,
    launch=1e-6,
    matmul={"float32": 1e12, "bfloat16": 4e12},
    vector={"float32": 1e12},
    links=LINKS,
    efficiency=IDEAL,
)


def square(side, dtype="float32"):
    return jax.ShapeDtypeStruct((side, side), dtype)


def test_a_kernel_takes_its_compute_or_its_memory_time():
    product = trace(lambda x: x @ x)(square(4096)).predict(TOY, tokens=10)
    assert product.seconds == pytest.approx(2 * 4096**3 / 1e12 + 1e-6)
    assert (product.bound, product.fits, product.memory_seconds) == ("compute", True, 0)
    assert product.mfu == pytest.approx(1, abs=1e-4)
    assert product.tokens_per_second == 10 / product.seconds
    added = trace(lambda x: x + 1)(square(2**14)).predict(TOY)
    assert added.seconds == pytest.approx(2**31 / 1e10 + 1e-6)
    assert (added.bound, added.fits, added.mfu) == ("memory", False, 0)
    assert added.headroom + added.reserved_bytes == -(2**30)


def test_small_matmuls_are_less_efficient():
    mfus = [
        trace(lambda x: x @ x)(square(n, "bfloat16")).predict("h100").mfu
        for n in (256, 2048, 16384)
    ]
    assert 0 < mfus[0] < mfus[1] < mfus[2] < 1


def test_a_dtype_with_no_peak_says_what_stands_in():
    estimate = trace(lambda x: x @ x)(square(8192, "float8_e4m3fn")).predict(TOY)
    assert estimate.compute_seconds == pytest.approx(2 * 8192**3 / 4e12)
    assert "bfloat16" in estimate.assumptions[0]


def test_recomputation_is_not_useful_work():
    plain, full = (
        trace_model("llama-3-8b", mode="train", remat=r).predict("h100") for r in ("none", "full")
    )
    assert full.seconds > 1.1 * plain.seconds
    assert full.mfu * full.seconds == pytest.approx(plain.mfu * plain.seconds)


def sharded(body, devices):
    mesh = AbstractMesh((devices,), ("i",), axis_types=(AxisType.Explicit,))
    x = jax.ShapeDtypeStruct(
        (devices * 1024, 1024), "float32", sharding=NamedSharding(mesh, P("i"))
    )
    return trace(jax.shard_map(body, mesh=mesh, in_specs=P("i"), out_specs=P("i")))(x)


@pytest.mark.parametrize(
    ("devices", "links", "seconds_a_byte"),
    [
        (8, LINKS, 2 * 7 / 8 / 1e9),
        (32, LINKS, 2 * 3 / 4 / 8 / 1e7),  # four nodes, each with eight adapters
        (64, dataclasses.replace(LINKS, node_size=64, torus_axes=3), 2 * 63 / 64 / 6e9),
    ],
)
def test_an_all_reduce_over_each_topology(devices, links, seconds_a_byte):
    estimate = sharded(lambda x: lax.psum(x, "i"), devices).predict(
        dataclasses.replace(TOY, links=links)
    )
    assert estimate.communication_seconds == pytest.approx(2**22 * seconds_a_byte)


def test_only_a_collective_between_matmuls_cannot_be_hidden():
    def between(x):
        return jnp.linalg.matrix_power(lax.psum(x @ x, "i"), 32)

    def beside(x):
        return lax.psum(x, "i") @ jnp.linalg.matrix_power(x, 32)

    assert sharded(between, 8).predict(TOY).communication_seconds == pytest.approx(
        2**22 * 1.75 / 1e9
    )
    assert sharded(beside, 8).predict(TOY).communication_seconds == 0
    with pytest.raises(ValueError, match=r"has no \[links\]"):
        sharded(between, 8).predict(dataclasses.replace(TOY, links=None))


def test_serving_times():
    prefill, decode = (
        trace_model("llama-3-8b", mode=m).predict("h100") for m in ("prefill", "decode")
    )
    assert (prefill.time_to_first_token, prefill.time_per_token) == (prefill.seconds, None)
    assert (decode.time_per_token, decode.bound) == (decode.seconds, "memory")
    assert sum(times.seconds for times in decode.layers.values()) == pytest.approx(decode.seconds)


@pytest.mark.parametrize("name", Hardware.names())
def test_profiles_name_their_sources_and_round_trip(name, tmp_path):
    hardware = Hardware.named(name)
    assert set(hardware.sources) >= {
        "memory",
        "matmul",
        "vector",
        "links",
        "fitted",
        "host_bandwidth",
        "precision",
    }
    hardware.save(tmp_path / "copy.toml")
    assert Hardware.load(tmp_path / "copy.toml") == hardware


def test_a_stored_profile_of_version_1_loads(tmp_path):
    hardware = Hardware.load(SAMPLE)
    assert (hardware.memory, hardware.memory_bandwidth, hardware.launch) == (
        24 * 2**30,
        1.008e12,
        2.5e-6,
    )
    assert hardware.matmul == {"bfloat16": 165e12, "float8": 330e12}
    assert (hardware.links.network_bandwidth, hardware.efficiency.matmul) == (12.5e9, 0.9)
    (tmp_path / "windows.toml").write_text(SAMPLE.read_text(), encoding="utf-16", newline="\r\n")
    assert Hardware.load(tmp_path / "windows.toml") == hardware


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "memory_bandwidth",
            "memory_bandwith",
            "'memory_bandwith'. Did you mean 'memory_bandwidth'",
        ),
        ('memory = "24 GiB"', "", "'memory' is missing"),
        ('bandwidth = "32 GB/s"', "", "'links.bandwidth' is missing"),
        ('"24 GiB"', "24", "memory is 24, but must be a number and its unit"),
        ('"24 GiB"', '"24 GB/s"', "memory is '24 GB/s'"),
        ('"24 GiB"', '"0 GiB"', "above zero"),
        ("bf16 =", "bfloat =", "matmul.bfloat names no dtype"),
        ("matmul = 0.9", "matmul = 90", "efficiency.matmul is 90"),
        ("version = 1", "version = 99", "Upgrade"),
        ("version = 1", 'version = "1"', "version is '1', but must be a whole number"),
        ("version = 1", "version = true", "must be a whole number"),
        ("version = 1", "version = 0", "must be a whole number"),
        ("version = 1", 'version = 2\nplatform = "GPU"', "platform is 'GPU', but must be"),
        ("[links]", "[links", "not valid TOML"),
    ],
)
def test_a_bad_profile_names_its_fault(old, new, message, tmp_path):
    (tmp_path / "bad.toml").write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        Hardware.load(tmp_path / "bad.toml")


@pytest.mark.slow
def test_calibrate_writes_a_usable_profile(op_cost, tmp_path, monkeypatch):
    monkeypatch.setattr("op_cost_tracer._calibrate._SECONDS", 0)
    assert op_cost("calibrate", "-o", tmp_path / "here.toml")[0] == 0
    hardware = Hardware.load(tmp_path / "here.toml")
    assert (hardware.links is None) == (jax.local_device_count() == 1)
    assert trace(lambda x: x @ x)(square(4096)).predict(tmp_path / "here.toml").seconds > 0


def build(plan):
    """Gradients of 256 MiB of weights, with 32 MiB of activations for each sample."""
    mesh = AbstractMesh(
        tuple(plan.mesh.values()), tuple(plan.mesh), axis_types=(AxisType.Explicit,) * 2
    )

    def array(shape, *spec):
        return jax.ShapeDtypeStruct(shape, "float32", sharding=NamedSharding(mesh, P(*spec)))

    def loss(ws, x):
        layer = lambda x, w: (jnp.tanh(x @ jax.reshard(w, P())), None)
        return lax.scan(jax.checkpoint(layer) if plan.remat == "full" else layer, x, ws)[0].sum()

    if 1024 % plan.mesh["fsdp"]:
        return None
    return jax.grad(loss), (
        array((64, 1024, 1024), None, "fsdp"),
        array((plan.batch, 128, 1024), ("dp", "fsdp")),
    )


SEARCH = {"axes": ("dp", "fsdp"), "remats": ("none", "full")}


def test_fit_ranks_plans_and_takes_the_largest_batch_that_fits():
    result = fit(build, TOY, 4, max_device_batch=64, **SEARCH)
    rates = [candidate.throughput for candidate in result.plans]
    assert len(rates) >= 2
    assert rates == sorted(rates, reverse=True)
    for candidate in result.plans:
        fn, args = build(dataclasses.replace(candidate.plan, batch=2 * candidate.plan.batch))
        assert candidate.report.peak_memory <= TOY.memory < trace(fn)(*args).peak_memory


def test_fit_says_how_far_off_it_is():
    small = dataclasses.replace(TOY, memory=200 * 2**20)
    result = fit(build, small, 1, **SEARCH)
    assert (result.plans, result.fewest_devices) == ([], 4)
    assert -result.nearest.estimate.headroom > 312 * 2**20
    assert fit(build, dataclasses.replace(TOY, memory=2**20), 1, **SEARCH).fewest_devices is None
    with pytest.raises(TypeError, match="Return a Report"):
        fit(lambda plan: 1, TOY, 1)


def test_the_fewest_devices_for_an_odd_batch():
    def rows(plan):  # 768 MiB to read and as much to write, split over the batch
        mesh = AbstractMesh((plan.mesh["dp"],), ("dp",), axis_types=(AxisType.Explicit,))
        sharding = NamedSharding(mesh, P("dp"))
        return jnp.sin, (jax.ShapeDtypeStruct((plan.batch, 2**26), "float32", sharding=sharding),)

    assert fit(rows, TOY, 1, batch=3, axes=["dp"], remats=["none"]).fewest_devices == 3


def test_fit_tries_no_more_tp_once_it_loses():
    def experts(plan):
        tried.append((plan.mesh["tp"], plan.mesh["ep"]))
        side = 1024 + 512 * (plan.mesh["tp"] > 1) + 128 * (plan.mesh["ep"] != 2)
        return (lambda x: x @ x), (square(side),)

    tried = []
    result = fit(experts, TOY, 8, batch=8, axes=["fsdp", "ep", "tp"], remats=["none"])
    assert result.plans[0].plan.mesh == {"fsdp": 4, "ep": 2, "tp": 1}
    assert len(set(tried)) == len(tried) and max(tp for tp, _ in tried) == 2
