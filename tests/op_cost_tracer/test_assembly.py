"""A step that is assembled from pieces, against the trace of the whole step."""

import dataclasses
import random

import pytest
from op_cost.whole_step import whole_report
from op_cost_tracer._options.mesh import batch_ways
from op_cost_tracer._options.model import Options
from op_cost_tracer._options.presets import PRESETS
from op_cost_tracer._steps.api import pieces_of, report_of
from op_cost_tracer._steps.assemble import assemble

pytestmark = pytest.mark.one_version

DENSE = ["gpt2", "llama-3.2-1b", "llama-3.1-8b", "gemma-2-9b"]
WITH_EXPERTS = ["mixtral-8x7b", "qwen3-30b-a3b", "deepseek-v3"]
MESHES = [{}, {"dp": 8}, {"fsdp": 8}, {"tp": 4}, {"dp": 2, "tp": 2}, {"fsdp": 4, "tp": 2}]


def draw(seed):
    choose = random.Random(seed).choice
    model, mode = (
        choose(DENSE + WITH_EXPERTS),
        choose(["train"] * 4 + ["forward", "prefill", "decode"]),
    )
    mesh = choose(MESHES + [{"dp": 2, "cp": 2}] * (mode == "train"))
    if model in WITH_EXPERTS:
        mesh = mesh | choose([{}, {"ep": 4}])
    options = {"batch": batch_ways(mesh) * choose([2, 4, 8]), "seq": choose([512, 1024])}
    options["tp_overlap"] = "tp" in mesh and choose([False, True])
    if mode == "train":
        options |= {"remat": choose(["none", "dots", "full"]), "accumulate": choose([1, 2])}
        options |= choose([{}, {}, {"loss_chunks": 4}, {"lora": 8, "software": "xla"}])
        options["zero"] = choose([0, 1, 2]) if "dp" in mesh else 0
    return model, Options(mode=mode, mesh=mesh, **options)


def seeds(quick, all):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, all))]


def assert_alike(found, expected, share):
    assert found.total.matmul_flops == pytest.approx(expected.total.matmul_flops, rel=1e-6)
    assert found.peak_memory == pytest.approx(expected.peak_memory, rel=share)
    seconds = expected.predict("h100-sxm").seconds
    assert found.predict("h100-sxm").seconds == pytest.approx(seconds, rel=share)


@pytest.mark.parametrize("seed", seeds(10, 50))
def test_the_pieces_add_up_to_the_whole_trace(seed):
    model, options = draw(seed)
    pieces = pieces_of(model, PRESETS[model], options)
    assert_alike(report_of(model, pieces, options), whole_report(pieces.arch, options), 0.01)


@pytest.mark.parametrize("zero", [0, pytest.param(1, marks=pytest.mark.slow), 2])
@pytest.mark.parametrize("accumulate", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_they_do_when_replicas_send_more_than_they_compute(zero, accumulate):
    choices = {"mesh": {"dp": 8}, "zero": zero, "accumulate": accumulate}
    options = Options(mode="train", batch=16, seq=512, **choices)
    pieces = pieces_of("", PRESETS["qwen3-30b-a3b"], options)
    assert_alike(report_of("", pieces, options), whole_report(pieces.arch, options), 0.01)


@pytest.mark.parametrize(
    "choices",
    [
        {"mesh": {"fsdp": 8}, "optimizer": "adamw-8bit"},
        {"mesh": {"pp": 4, "ep": 2}, "zero": 1, "accumulate": 4},
        pytest.param({"mesh": {"dp": 8}, "zero": 2, "optimizer": "muon"}, marks=pytest.mark.slow),
        pytest.param({"mesh": {"tp": 2}, "lora": 8, "accumulate": 2}, marks=pytest.mark.slow),
    ],
)
def test_an_outline_and_the_least_state_bound_a_step_closely(choices):
    options = Options(mode="train", batch=8, seq=1024, **choices)
    pieces = pieces_of("", PRESETS["deepseek-v3"], options)
    outline, whole = assemble(pieces, options, outline=True), assemble(pieces, options)
    assert (len(outline.traced), len(whole.traced)) == (3, 4)  # it lacks the dense layer
    least = outline.peak_memory + pieces.least_state(options)
    assert 0.85 * whole.peak_memory < least <= whole.peak_memory


def test_a_share_of_a_weight_is_not_taken_for_a_batch():
    # Each device sums 67 of a matrix's 4,096 rows, and 67 is the first choice for a marker.
    options = Options(mode="train", batch=62, mesh={"dp": 62}, zero=2)
    resized, traced = (
        report_of("", pieces_of("", PRESETS["llama-3-8b"], options, resizes=resizes), options)
        for resizes in (True, False)
    )
    assert_alike(resized, traced, 0.002)


@pytest.mark.parametrize("seed", seeds(5, 25))
def test_resized_pieces_are_those_traced_at_that_size(seed):
    model, options = draw(1000 + seed)
    if options.mode == "train" and not options.lora:
        more = [{"remat": "offload"}, {"remat": "qkv"}, {"dtype": "fp8"}, {"optimizer": "muon"}]
        options = dataclasses.replace(options, **more[seed % 4])
    resized, traced = (
        report_of(model, pieces_of(model, PRESETS[model], options, resizes=resizes), options)
        for resizes in (True, False)
    )
    assert_alike(resized, traced, 0.002)
