"""The host, which launches an eager program's kernels, as a resource in the schedule."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st
from op_cost_tracer import Efficiency, Hardware, Report, Software, trace, trace_model
from op_cost_tracer._timing.timeline import PredictedTimeline

pytestmark = pytest.mark.one_version

# Each kernel below reads and writes `n` bytes, which takes `n` nanoseconds here.
CHIP = Hardware(
    name="chip",
    platform="gpu",
    memory=10**12,
    memory_bandwidth=2e9,
    launch=0.0,
    matmul={"float32": 1e18},
    vector={"float32": 1e18},
    efficiency=Efficiency(memory=1.0),
)


def hosted(microseconds):
    software = Software.named("xla")
    gpu = dataclasses.replace(software.gpu, dispatch=microseconds / 1e6, fusion=0.0)
    return dataclasses.replace(software, gpu=gpu)


def kernels_of(microseconds, dispatch):
    arrays = [jax.ShapeDtypeStruct((250 * n,), jnp.float32) for n in microseconds]
    return trace(lambda arrays: [-x for x in arrays], software=hosted(dispatch))(arrays)


@pytest.mark.parametrize(
    ("kernels", "seconds", "waited"),
    [
        ([1] * 10, 100e-6, 90e-6),
        ([30] * 10, 300e-6, 0),
        ([100, 1, 1, 1], 103e-6, 0),  # the host gets ahead during the long one
        ([1, 1, 1, 100], 130e-6, 27e-6),
    ],
)
def test_the_device_waits_only_for_kernels_that_are_not_yet_launched(kernels, seconds, waited):
    estimate = kernels_of(kernels, dispatch=10).predict(CHIP)
    assert (estimate.seconds, estimate.host_seconds) == pytest.approx((seconds, waited))
    assert estimate.launch_seconds == pytest.approx(waited)


@given(st.lists(st.integers(1, 60), min_size=1, max_size=8), st.integers(1, 40))
def test_a_step_takes_at_least_each_resources_time_and_at_most_both(kernels, dispatch):
    report = kernels_of(kernels, dispatch)
    device, host = sum(kernels) / 1e6, dispatch * len(kernels) / 1e6
    seconds = report.predict(CHIP).seconds
    assert max(device, host) - 1e-12 <= seconds <= device + host
    faster = dataclasses.replace(CHIP, memory_bandwidth=3e9)
    assert report.predict(faster).seconds <= seconds + 1e-12


def test_the_timeline_has_a_track_for_the_host():
    report = kernels_of([1, 1, 30], dispatch=10)
    events = PredictedTimeline(report, CHIP, report.software).tracks(100).events
    assert [event.start for event in events["host"]] == pytest.approx([0, 10e-6, 20e-6])
    assert [event.start for event in events["compute"]] == pytest.approx([9e-6, 19e-6, 20e-6])


def test_a_profile_is_adjusted_to_a_faster_host():
    report = kernels_of([1] * 10, dispatch=10)
    assert report.predict(CHIP.adjusted(report, 40e-6)).seconds == pytest.approx(40e-6)


def test_a_small_eager_model_is_said_to_be_limited_by_the_host(tmp_path):
    eager, compiled, xla = (
        trace_model("gpt2", mode="decode", seq=128, software=name).on("h100-sxm")
        for name in ("torch-eager", "torch-compile", "xla")
    )
    assert eager.estimate.seconds > 3 * compiled.estimate.seconds > 3 * xla.estimate.seconds
    assert (eager.estimate.bound, xla.estimate.host_seconds) == ("launch", 0)
    eager.save(tmp_path / "report.json")
    assert "limited by the host" in " ".join(str(Report.load(tmp_path / "report.json")).split())
    assert "host" not in str(xla)
    assert "torch.compile" in str(eager) and "torch.compile" not in str(compiled)


def test_a_large_eager_step_hardly_waits_for_the_host():
    report = trace_model("llama-3-8b", seq=8192, software="torch-eager")
    estimate = report.predict("h100-sxm")
    assert estimate.host_seconds < 0.01 * estimate.seconds
