"""A step that is assembled from pieces, against the trace of the whole step."""

import dataclasses
import random

import pytest
from op_cost.whole_step import whole_report
from op_cost_tracer._options.mesh import batch_ways
from op_cost_tracer._options.model import Options
from op_cost_tracer._options.presets import PRESETS
from op_cost_tracer._steps.api import pieces_of, report_of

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
        options |= choose([{}, {}, {"loss_chunks": 4}, {"lora": 8}])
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
    # At the end of a step, the whole trace casts all layers' gradients before it sends any, and
    # updates all weights before it gathers any. Frameworks work in buckets, as the pieces do.
    sends_at_the_end = "dp" in options.mesh and (options.accumulate > 1 or options.zero > 0)
    share = 0.035 if sends_at_the_end else 0.01
    assert_alike(report_of(model, pieces, options), whole_report(pieces.arch, options), share)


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
