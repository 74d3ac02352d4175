"""Quantised checkpoints, fine-tuning, memory by role, and what to do when a step does not fit."""

import json
import re
import statistics

import jax
import optax
import pytest
from op_cost.memory_runs import MEMORY_RUNS
from op_cost_tracer import Hardware, trace, trace_model
from op_cost_tracer._options.presets import PRESETS
from toys import array, each_device, mesh_of, on

LLAMA = PRESETS["llama-3-8b"]
PROJECTIONS = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
ATTENTION = 32 * 4096 * (2 * 4096 + 2 * 1024)
PARAMS = 8_030_261_248


def argument_bytes(report, name):
    return sum(b.bytes for b in report.at_peak if b.kind == "argument" and b.name.startswith(name))


def groups(**weights):
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}


@pytest.mark.parametrize(
    ("scheme", "bytes_each", "left_wide"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 1 + 4 / 128**2, 0),
        ({"quant_method": "fp8", "modules_to_not_convert": ["self_attn"]}, 1, ATTENTION),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 0.5 + 2.5 / 128, 0),
        ({"quant_method": "gptq", "bits": 8, "group_size": 32}, 1 + 3 / 32, 0),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 0.5 + 4 / 64, 0),
        ({"quant_algo": "NVFP4", "exclude_modules": ["model.layers.3.*"]}, 0.5 + 1 / 16, PROJECTIONS // 32),
        (groups(num_bits=4, type="int", group_size=32) | {"ignore": ["lm_head", "re:.*self_attn.*"]}, 0.5 + 2 / 32, ATTENTION),
        (groups(num_bits=4, type="float", group_size=32) | {"ignore": ["lm_head"]}, 0.5 + 1 / 32, 0),
    ],
)  # fmt: skip
def test_weight_bytes_of_each_scheme(scheme, bytes_each, left_wide):
    report = trace_model(LLAMA | {"quantization_config": scheme}, mode="decode", seq=8)
    narrow = PROJECTIONS - left_wide
    stored = narrow * bytes_each + 2 * (PARAMS - narrow)
    assert (report.params, report.doubts) == (PARAMS, [])
    assert argument_bytes(report, "params") == pytest.approx(stored, rel=1e-6)
    assert report.total.bytes_moved == pytest.approx(stored - 2 * 128256 * 4096, rel=0.01)


def test_flags_override_the_scheme_and_an_unknown_one_is_a_doubt():
    config = LLAMA | {"quantization_config": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    given, wide = (
        trace_model(config, mode="decode", **flags).memory_by_role
        for flags in ({}, {"weight_dtype": "bf16", "cache_dtype": "bf16"})
    )
    assert (wide["weights"], wide["cache"]) == (
        pytest.approx(2 * PARAMS, rel=0.01),
        2 * given["cache"],
    )
    for scheme in (
        {"quant_method": "aqlm"},
        {"quant_method": "gptq", "bits": 3},
        "fp8",
        {"config_groups": [1]},
    ):
        assert (
            "quantization_config"
            in trace_model(LLAMA | {"quantization_config": scheme}, seq=8).doubts[0]
        )


def test_gpt_oss_fits_one_h100_and_reads_only_the_experts_that_it_hits():
    report = trace_model("gpt-oss-120b", mode="decode", seq=4096)
    experts = 36 * 128 * 3 * 2880**2
    stored = experts * (0.5 + 1 / 32) + 2 * (report.params - experts)
    assert argument_bytes(report, "params") == stored and report.predict("h100").fits
    read = report.by("layer")["layers/mlp/up"].bytes_moved
    assert read == pytest.approx(36 * 4 * 2880**2 * (0.5 + 1 / 32), rel=0.02)


@pytest.mark.slow
def test_lora_trains_only_its_adapters():
    everywhere, some = (
        trace_model(LLAMA, mode="train", seq=1024, lora=16, lora_targets=targets)
        for targets in (None, "q_proj,v")
    )
    assert some.trainable_params == 32 * 16 * (3 * 4096 + 1024)
    assert everywhere.trainable_params == 32 * 16 * (9 * 4096 + 2 * 1024 + 3 * 14336)
    assert argument_bytes(some, "params") == 2 * PARAMS + 4 * some.trainable_params
    assert argument_bytes(some, "opt_state") == 8 * some.trainable_params + 4 * (
        32 + 2
    )  # and counts
    # A frozen weight has no gradient, so its backward pass is one product and not two.
    up = dict.fromkeys(("forward", "backward"), 2 * 32 * 1024 * 4096 * 14336)
    assert some.by("layer")["layers/mlp/up"].matmul_flops == sum(up.values())
    qlora = trace_model(LLAMA, mode="train", seq=1024, lora=16, weight_dtype="int4")
    saved = argument_bytes(everywhere, "params") - argument_bytes(qlora, "params")
    assert saved == 1.5 * PROJECTIONS


@pytest.mark.parametrize(
    ("flags", "weights", "state"),
    [
        ({}, 4, 8),
        ({"weight_dtype": "bf16"}, 2, 4),
        ({"optimizer": "adamw-8bit"}, 4, 2 + 8 / 256),
        ({"optimizer": "sgd"}, 4, 0),
        ({"optimizer": "adafactor"}, 4, 0),
        ({"optimizer": "muon"}, 4, 8 - 4 * PROJECTIONS / PARAMS),
        ({"offload_optimizer": True}, 4, 0),
        ({"zero": 1, "mesh": {"dp": 4}}, 2, 12 / 4),
        ({"offload_optimizer": True, "zero": 2, "mesh": {"dp": 4}}, 2, 0),
    ],
)
def test_bytes_for_each_parameter(flags, weights, state):
    report = trace_model(LLAMA, mode="train", batch=4, seq=128, **flags)
    assert argument_bytes(report, "params") == weights * PARAMS
    assert argument_bytes(report, "opt_state") / PARAMS == pytest.approx(state, abs=0.01)
    assert report.peak_memory < 1.15 * (2 * weights + state) * PARAMS + 6e9
    assert sum(report.memory_by_role.values()) == report.peak_memory
    if "offload_optimizer" in flags and "zero" not in flags:  # both moments, each way, in turn
        assert report.predict("h100").communication_seconds > 8 * PARAMS / 64e9


def test_accumulation_keeps_one_copy_of_the_gradients():
    report = trace_model(LLAMA, mode="train", batch=4, seq=128, accumulate=4)
    assert report.memory_by_role["gradients"] == pytest.approx(4 * PARAMS, rel=0.12)


@pytest.mark.parametrize(("kernels", "size"), [("fused", 2), ("eager", 4)])
def test_a_chunked_loss_holds_one_chunk_of_logits(kernels, size):
    step = {"mode": "train", "seq": 2**15, "remat": "full", "lora": 8, "kernels": kernels}
    whole, chunked = (trace_model("llama-3.2-1b", loss_chunks=n, **step) for n in (1, 16))
    largest = lambda report: max(b.bytes for b in report.at_peak if b.kind == "temporary")
    assert largest(whole) == size * 2**15 * 128256 >= 3 * largest(chunked)


def test_remat_attention_drops_the_scores():
    plain, lean = (
        trace_model(LLAMA, mode="train", seq=4096, attention="naive", remat=remat).memory_by_role
        for remat in ("none", "attention")
    )
    assert plain["activations"] - lean["activations"] > 30 * 32 * 4096**2 * 2


def test_roles_in_your_own_step(standard_promotion):
    optimizer, params = optax.adam(1e-3), {"a": {"w": array(512, 256)}, "b": {"w": array(256, 128)}}

    def step(params, opt_state, x):
        grads = jax.grad(lambda p: (jax.nn.tanh(x @ p["a"]["w"]) @ p["b"]["w"]).sum())(params)
        updates, opt_state = optimizer.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state

    state = jax.eval_shape(optimizer.init, params)
    roles = trace(step, donate_argnums=(0, 1))(params, state, array(8192, 512)).memory_by_role
    size = 4 * (512 * 256 + 256 * 128)
    assert (roles["weights"], roles["optimizer"], roles["cache"]) == (size, 2 * size + 4, 0)
    assert roles["activations"] >= 4 * 8192 * 256 and roles["other"] >= 4 * 8192 * 512


@pytest.mark.parametrize(
    ("arguments", "role", "flag"),
    [
        ("llama-3.2-1b --mode train --batch 8 --seq 4k --hardware l40s", "activations", "--accumulate 8"),
        pytest.param("llama-3-8b --mode train --hardware rtx-4090", "optimiser state", "--lora 16", marks=pytest.mark.slow),
        ("llama-3-8b --mode decode --batch 512 --seq 32k --hardware h100", "KV cache", "--batch 15"),
        ("llama-3-8b --batch 64 --seq 8k --hardware h100", "activations", "--batch"),
        ("llama-3-70b --mode decode --hardware l40s", "weights", "--weight-dtype int4"),
        ("llama-3-8b --mode decode --batch 20 --seq 32k --hardware h100", "KV cache", "--cache-dtype fp8"),
    ],
)  # fmt: skip
def test_a_step_that_does_not_fit_gets_flags_that_work(op_cost, arguments, role, flag):
    verdict = " ".join(op_cost("report", *arguments.split())[1].split("\n\n")[1].split())
    advice = re.search(r"It fits with (.*) \(", verdict)[1]
    assert f"The largest part is {role}" in verdict and flag in advice
    kept = re.sub(r"--batch \d+", "", arguments) if "--batch" in advice else arguments
    assert "Fits on" in op_cost("report", *kept.split(), *advice.split())[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"weight_dtype": "int4"}, "Add lora=16"),
        ({"lora": 8, "lora_targets": "z"}, "Choose from: q, k, v, out"),
        ({"lora_targets": "q"}, "needs a rank"),
        ({"loss_chunks": 7}, "nearest that does is 8"),
        ({"zero": 3}, "fsdp"),
        ({"batch": 8, "accumulate": 5}, "Use accumulate=4, or a batch of 10"),
        ({"lora": 8, "weight_dtype": "NF4"}, "Use 'int4'"),
        ({"mode": "decode", "lora": 8}, "lora is for training"),
    ],
)
def test_an_impossible_combination_names_the_nearest_that_works(flags, message):
    with pytest.raises(ValueError, match=message):
        trace_model(LLAMA, **{"mode": "train"} | flags)


@pytest.mark.slow
def test_advice_keeps_the_scheme_of_a_quantised_checkpoint(op_cost):
    text = " ".join(op_cost("report", "gpt-oss-20b", "--mode=train", "--hardware=5090")[1].split())
    assert "It fits with --lora 16 " in text
    assert "--weight-dtype" not in text


def test_a_miss_by_the_reserve_alone_names_the_reserve(op_cost):
    # 24.5 GB of weights and cache, on a card with 25.3 GB.
    command = "report", "llama-3-8b", "--mode=decode", "--batch=16", "--seq=4k", "--hardware=4090"
    text = " ".join(op_cost(*command)[1].split())
    assert "Its arrays would fit, but not with the 1.6 GB" in text and "largest part" not in text


def test_fit_says_what_is_too_large_and_which_flags_help(op_cost):
    command = "fit", "llama-3-70b", "--mode=decode", "--hardware=l40s", "--devices=1"
    text = " ".join(op_cost(*command)[1].split())
    assert "The largest part is weights" in text and "It fits with --weight-dtype int4 (" in text
    assert "Plans that fit" in op_cost(*command, "--weight-dtype=int4")[1]


def test_fit_names_the_cause_of_an_impossible_search(op_cost, tmp_path):
    flags = "--hardware=l4", "--devices=1"
    assert "nearest that does is 8" in op_cost("fit", "gpt2", *flags, "--loss-chunks=7")[2]
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    assert "`op-cost report` can try" in op_cost("fit", tmp_path, *flags)[2]


def test_all_linear_is_the_default_of_lora_targets():
    report = trace_model("gpt2", mode="train", seq=8, lora=4, lora_targets="all-linear")
    assert report.trainable_params == 12 * 4 * (4 * 2 * 768 + 2 * (768 + 3072))


def best_plan(op_cost, *arguments):
    return json.loads(op_cost("fit", *arguments, "--mode=decode", "--format=json")[1])["plans"][0]


def test_fit_fills_the_cache_and_takes_a_quantised_checkpoint(op_cost, tmp_path):
    config = PRESETS["llama-3-70b"] | {"quantization_config": {"quant_method": "awq"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = best_plan(op_cost, tmp_path, "--hardware=h100", "--devices=1", "--seq=256")
    assert plan["batch"] > 480 and 0 <= plan["headroom"] < 0.02 * 80 * 2**30


@pytest.mark.slow
def test_fit_takes_tensor_parallelism_beyond_a_node(op_cost):
    plan = best_plan(op_cost, "llama-3.1-405b", "--hardware=h100", "--devices=16", "--seq=8k")
    assert plan["mesh"]["tp"] == 16 and plan["tokens_per_second"] > 800


def test_two_mi300x_have_one_link():
    mesh = mesh_of(i=2)
    report = trace(each_device(lambda x: jax.lax.psum(x, "i"), mesh))(on(mesh, (2, 2**28), "i"))
    assert 2**30 / report.predict("mi300x").seconds == pytest.approx(48e9, rel=0.01)


def test_usable_memory_and_the_default_pool():
    for name, size in {"b200": 178.35, "v4": 30.75}.items():
        assert Hardware.named(name).memory / 2**30 == pytest.approx(size, abs=0.01)
    notes = lambda gib, name: trace(lambda x: x.sum())(array(gib * 2**28)).predict(name).assumptions
    assert "XLA_PYTHON_CLIENT_MEM_FRACTION" in notes(70, "h100")[0]
    assert notes(79, "h100") == notes(50, "h100") == notes(30, "v6e") == []


@pytest.mark.slow
def test_peak_memory_of_published_runs():
    errors = [
        abs(trace_model(run.model, mode="train", **run.options).peak_memory / (run.gib * 2**30) - 1)
        for run in MEMORY_RUNS
    ]
    assert statistics.median(errors) <= 0.10
