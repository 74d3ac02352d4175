"""Quantised checkpoints: their published sizes, and the less common ways to describe them."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from op_cost_tracer import trace_model
from op_cost_tracer._options.presets import PRESETS

CONFIGS = Path(__file__).parents[3] / "shared" / "configs"
GB, GIB = 1e9, 2**30
LLAMA, PARAMS = PRESETS["llama-3-8b"], 8_030_261_248
MLP_MATRIX, ATTENTION = 4096 * 14336, 4096 * (2 * 4096 + 2 * 1024)
PROJECTIONS = 32 * (3 * MLP_MATRIX + ATTENTION)


def decode(model, **flags):
    return trace_model(model, mode="decode", seq=8, **flags)


def weight_bytes(report):
    return sum(
        b.bytes for b in report.at_peak if b.kind == "argument" and b.name.startswith("params")
    )


def quantised(preset, **scheme):
    return PRESETS[preset] | {"quantization_config": scheme}


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


# Each entry is named after its checkpoint, and gives the model and its published size. A model that
# is a file's name is the publisher's own configuration. The others are written out from the scheme.
PUBLISHED = {
    # The tables of provided files on the two model cards. Both models are Llama 2 70B.
    "TheBloke/Synthia-70B-v1.2b-AWQ": (quantised("llama-2-70b", quant_method="awq", bits=4, group_size=128), 36.61 * GB),
    "TheBloke/StableBeluga2-70B-GPTQ": (quantised("llama-2-70b", quant_method="gptq", bits=4, group_size=128), 36.65 * GB),
    # OpenAI's gpt-oss model card, as fitmygpu.com/models/gpt-oss-120b quotes it.
    "openai/gpt-oss-120b": ("gpt-oss-120b", 60.8 * GIB),
    # The size of model.safetensors in public download logs.
    "unsloth/llama-3-8b-Instruct-bnb-4bit": (quantised("llama-3-8b", quant_method="bitsandbytes", load_in_4bit=True, bnb_4bit_use_double_quant=True), 5.70 * GB),
    # The rest are sizes on disk from users' public deployment notes, not from the publishers.
    "Qwen/Qwen3-32B-FP8": (quantised("qwen3-32b", quant_method="fp8", weight_block_size=[128, 128]), 34.32 * GB),
    "Qwen/Qwen3-235B-A22B-FP8": ("Qwen--Qwen3-235B-A22B-FP8.json", 222.6 * GIB),
    "RedHatAI/Llama-3.3-70B-Instruct-NVFP4": (quantised("llama-3-70b", **compressed(num_bits=4, type="float", group_size=16)), 43 * GB),
    # These two notes write "GB", which is read as the GiB that `du -h` prints. As 10**9 bytes,
    # neither could hold its weights.
    "Llama-3.1-70B-Instruct-FP8": (quantised("llama-3.1-70b", quant_algo="FP8"), 68 * GIB),
    "nvidia/Kimi-K2.5-NVFP4": ("nvidia--Kimi-K2.5-NVFP4.json", 551 * GIB),
}  # fmt: skip


@pytest.mark.parametrize("checkpoint", PUBLISHED)
def test_weight_bytes_are_within_2_percent_of_the_published_size(checkpoint):
    model, size = PUBLISHED[checkpoint]
    if str(model).endswith(".json") and not (model := CONFIGS / model).exists():
        pytest.skip("the published configs are absent")
    assert weight_bytes(decode(model)) == pytest.approx(size, rel=0.02)


def gptq_bytes(bits):
    """For each weight: itself, and for 128 of them, a 16-bit scale and a zero point."""
    return (bits + (16 + bits) / 128) / 8


@pytest.mark.parametrize(
    ("scheme", "saved"),
    [
        ({"quant_method": "gptq", "dynamic": {r"+:.*\.down_proj": {"bits": 8}}}, (2 - gptq_bytes(4)) * (PROJECTIONS - 32 * MLP_MATRIX) + (2 - gptq_bytes(8)) * 32 * MLP_MATRIX),
        ({"quant_method": "gptq", "modules_in_block_to_quantize": [["mlp.up_proj"], ["mlp.down_proj"]]}, (2 - gptq_bytes(4)) * 64 * MLP_MATRIX),
        ({"quant_method": "fp8", "modules_to_not_convert": "self_attn"}, 96 * MLP_MATRIX),
    ],
)  # fmt: skip
def test_settings_for_some_modules_only(scheme, saved):
    report = decode(LLAMA | {"quantization_config": scheme})
    assert weight_bytes(report) == pytest.approx(2 * PARAMS - saved, rel=1e-6)
    assert report.doubts == []


def test_mixtral_names_its_projections_by_number():
    plain, partly = (
        weight_bytes(decode(quantised("mixtral-8x7b", quant_method="fp8", ignore=names)))
        for names in ([], ["re:.*w2$"])
    )
    assert partly - plain == pytest.approx(32 * 8 * MLP_MATRIX, rel=1e-6)


@pytest.mark.parametrize(
    "scheme",
    [
        {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8, "type": "float"}},
        {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}},
    ],
)
def test_a_checkpoint_may_quantise_only_its_cache(scheme):
    report = decode(LLAMA | {"quantization_config": scheme})
    assert (weight_bytes(report), report.doubts) == (2 * PARAMS, [])
    assert report.memory_by_role["cache"] == 32 * 8 * 2 * 1024


@pytest.mark.parametrize(
    ("scheme", "words"),
    [
        ({"quant_method": "mxfp4"}, "matches none"),
        ({"quant_algo": "FP8", "kv_cache_quant_algo": "INT3"}, "INT3"),
        (compressed(num_bits=8) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
    ],
)  # fmt: skip
def test_what_is_not_applied_is_a_doubt(scheme, words):
    assert words in decode(LLAMA | {"quantization_config": scheme}).doubts[0]


def test_a_name_that_promises_a_scheme_is_a_doubt_without_one(tmp_path, op_cost):
    folder = tmp_path / "Llama-3-8B-NVFP4"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(LLAMA))
    for model in (folder, folder / "config.json"):
        assert "The name says NVFP4" in decode(model).doubts[0]
    assert decode(folder, weight_dtype="fp4").doubts == []
    search = "fit", folder, "--mode=decode", "--hardware=h100", "--devices=1", "--batch=1"
    assert "NVFP4" in json.loads(op_cost(*search, "--format=json")[1])["doubts"][0]
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert decode(folder).doubts == []


def test_a_hub_id_brings_its_quantisation_file(tmp_path, monkeypatch):
    files = {"config.json": LLAMA, "hf_quant_config.json": {"quantization": {"quant_algo": "FP8"}}}

    def download(repository, name):
        (tmp_path / name).write_text(json.dumps(files[name]))
        return tmp_path / name

    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(hf_hub_download=download))
    errors = SimpleNamespace(GatedRepoError=PermissionError)
    monkeypatch.setitem(sys.modules, "huggingface_hub.errors", errors)
    stored = weight_bytes(decode("nvidia/Llama-3-8B-FP8"))
    assert stored == pytest.approx(2 * PARAMS - PROJECTIONS, rel=1e-6)
