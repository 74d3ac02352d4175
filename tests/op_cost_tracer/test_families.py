"""Current model families: against transformers, against hand counts, and as real programs."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from op_cost.whole_step import build_step
from op_cost_tracer import trace_model
from op_cost_tracer._models.families.registry import UnknownFamily, read_architecture
from op_cost_tracer._options.model import Options
from op_cost_tracer._options.presets import PRESETS

CONFIGS = Path(__file__).parents[3] / "shared" / "configs"
needs_configs = pytest.mark.skipif(not CONFIGS.is_dir(), reason="the published configs are absent")


def pick(*choices):
    return st.sampled_from(choices)


BOOL, FEW = st.booleans(), pick(2, 4)
COMMON = {
    "vocab_size": pick(64, 97),
    "hidden_size": pick(32, 64),
    "intermediate_size": pick(24, 48),
    "num_hidden_layers": pick(2, 4, 5),
    "num_attention_heads": pick(4, 8),
    "num_key_value_heads": FEW,
    "tie_word_embeddings": BOOL,
}
WIDE = {"head_dim": pick(8, 16)}
BIASED = WIDE | {"attention_bias": BOOL}
ROUTED = {"num_experts_per_tok": pick(1, 2), "moe_intermediate_size": pick(8, 12)}
QWEN = ROUTED | {
    "num_experts": FEW,
    "decoder_sparse_step": pick(1, 2),
    "mlp_only_layers": pick([], [1]),
}
DEEPSEEK = ROUTED | {
    "n_routed_experts": FEW,
    "n_shared_experts": pick(1, 2),
    "first_k_dense_replace": pick(0, 1),
    "attention_bias": BOOL,
}
LATENT = DEEPSEEK | {
    "num_attention_heads": pick(4),
    "num_key_value_heads": pick(4),
    "q_lora_rank": pick(12, 20),
    "kv_lora_rank": pick(8, 16),
    "qk_rope_head_dim": pick(4, 8),
    "qk_nope_head_dim": pick(8, 12),
    "v_head_dim": pick(6, 16),
}
SPARSE = LATENT | {"index_topk": pick(3, 5), "index_head_dim": pick(8, 16), "index_n_heads": FEW}
HYBRID = BIASED | {
    "linear_conv_kernel_dim": FEW,
    "linear_key_head_dim": pick(4, 8),
    "linear_value_head_dim": pick(4, 6),
    "linear_num_key_heads": pick(2),
    "linear_num_value_heads": FEW,
    "full_attention_interval": FEW,
}
SHARED = {"shared_expert_intermediate_size": pick(10, 20)}
FAMILIES = {
    "deepseek_v2": LATENT | {"q_lora_rank": pick(12, None)},
    "deepseek_v3": LATENT | {"q_lora_rank": pick(12, None)},
    "deepseek_v32": SPARSE,
    "glm_moe_dsa": SPARSE | {"index_topk_freq": pick(1, 2)},
    "glm4_moe": DEEPSEEK | WIDE | {"use_qk_norm": BOOL},
    "qwen3_moe": QWEN | BIASED,
    "qwen3_next": QWEN | HYBRID | SHARED,
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | ROUTED | SHARED | {"num_experts": FEW},
    "gpt_oss": BIASED | {"num_local_experts": FEW, "num_experts_per_tok": pick(1, 2), "sliding_window": pick(4)},
    "llama4_text": BIASED | {"num_local_experts": FEW, "interleave_moe_layer_step": pick(1, 2), "intermediate_size_mlp": pick(40), "attention_chunk_size": pick(4)},
    "gemma4_text": BIASED | {
        "global_head_dim": pick(16, 32),
        "num_global_key_value_heads": pick(1, 2),
        "attention_k_eq_v": BOOL,
        "enable_moe_block": BOOL,
        "num_experts": FEW,
        "top_k_experts": pick(2),
        "moe_intermediate_size": pick(8),
        "hidden_size_per_layer_input": pick(4, 0),
        "vocab_size_per_layer_input": pick(100),
        "sliding_window": pick(4),
    },
    "minimax_m2": WIDE | {"num_local_experts": FEW, "num_experts_per_tok": pick(1, 2)},
    "mimo_v2_flash": ROUTED | {"head_dim": pick(12, 24), "v_head_dim": pick(8), "n_routed_experts": FEW, "num_key_value_heads": pick(2), "attention_bias": BOOL},
    "nemotron_h": ROUTED | WIDE | {
        "hybrid_override_pattern": pick("ME*-", "M-M*", "EMEM"),
        "num_hidden_layers": pick(4),
        "tie_word_embeddings": pick(False),
        "n_routed_experts": FEW,
        "moe_shared_expert_intermediate_size": pick(10, 20),
        "moe_latent_size": pick(16, None),
        "mamba_num_heads": pick(4, 8),
        "mamba_head_dim": pick(4, 8),
        "n_groups": pick(2),
        "ssm_state_size": pick(4, 8),
        "chunk_size": pick(3),
        "use_conv_bias": BOOL,
        "use_bias": BOOL,
        "mlp_bias": BOOL,
    },
    "phi": {"qk_layernorm": BOOL},
    "phi3": {},
}  # fmt: skip


def small(family):
    """The first choice of each setting."""
    config = {
        key: getattr(choice, "elements", [True])[0]
        for key, choice in (COMMON | FAMILIES[family]).items()
    }
    return config | {"model_type": family}


def reference_params(config, auto="AutoModelForCausalLM"):
    torch = pytest.importorskip("torch")
    import transformers

    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    made = transformers.AutoConfig.for_model(**config | tokens)
    with torch.device("meta"):
        return getattr(transformers, auto).from_config(made).num_parameters(), made


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=8)
@given(data=st.data())
def test_parameter_counts_are_those_of_transformers(family, data):
    config = data.draw(st.fixed_dictionaries(COMMON | FAMILIES[family])) | {"model_type": family}
    expected, made = reference_params(config)
    for form in (config, json.loads(made.to_json_string())):
        arch = read_architecture(form, family)
        assert (arch.count_params()[0], arch.doubts) == (expected, ())


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"deepseek_v2"}))
def test_absent_keys_take_the_defaults_of_transformers(family):
    config = {"model_type": family}
    assert read_architecture(config, family).count_params()[0] == reference_params(config)[0]


@pytest.mark.parametrize(
    ("head", "auto"),
    [
        ("ForSequenceClassification", "AutoModelForSequenceClassification"),
        ("ForTokenClassification", "AutoModelForTokenClassification"),
        ("ForQuestionAnswering", "AutoModelForQuestionAnswering"),
        ("Model", "AutoModel"),
    ],
)
def test_architectures_chooses_the_head(head, auto):
    config = small("qwen3_moe") | {"architectures": [f"Qwen3Moe{head}"], "num_labels": 5}
    report = trace_model(config, seq=8)
    assert (report.params, report.doubts) == (reference_params(config, auto)[0], [])


def test_a_key_that_changes_the_cost_is_honoured_or_named():
    llama = PRESETS["llama-3.2-1b"]
    core = lambda config: (
        trace_model(config, seq=8192).predict("h100").layers["layers/attention/core"]
    )
    for key, value in (("is_causal", False), ("use_bidirectional_attention", True)):
        assert core(llama | {key: value}).compute == pytest.approx(
            2 * core(llama).compute, rel=0.01
        )
    narrow = read_architecture(llama | {"per_layer_config": {"03": {"intermediate_size": 192}}}, "")
    assert narrow.count_params()[0] == 1_235_814_400 - 3 * 2048 * 8000
    for extra in ({"num_memory_slots": 64}, {"per_layer_config": {"1": {"num_memory_slots": 64}}}):
        assert "num_memory_slots" in trace_model(llama | extra, seq=8).predict("h100").doubts[0]
    with pytest.raises(ValueError, match="add_cross_attention"):
        trace_model(llama | {"add_cross_attention": True})


def test_an_unknown_model_type_goes_by_its_class():
    config = PRESETS["kimi-k2"] | {
        "model_type": "kimi_next",
        "architectures": ["DeepseekV3ForCausalLM"],
    }
    width, heads = 7168, 64
    attention = width * (1536 + 576 + heads * 128 + 2) + heads * (1536 * 192 + 512 * 256) + 2048
    experts = 385 * 3 * width * 2048 + 384 * width
    total = 61 * attention + 3 * width * 18432 + 60 * experts + (2 * 163840 + 1) * width
    assert read_architecture(config, "").count_params() == (
        total,
        total - 60 * 376 * 3 * width * 2048,
    )


def test_llama_4_runs_only_the_chosen_expert():
    tokens, width = 1024, 5120
    layer = 2 * width * (width + 1024) + 2 * 3 * width * 8192 + 16 * width
    expected = 2 * tokens * (48 * layer + 202048 * width) + 48 * 4 * tokens**2 * width
    assert trace_model("llama-4-scout", seq=tokens).total.matmul_flops == expected
    decode = trace_model("llama-4-scout", mode="decode", seq=2**15)
    assert decode.memory_by_role["cache"] == (36 * 8192 + 12 * 2**15) * 2 * 1024 * 2
    read = 2 * (decode.active_params - 202048 * width) + decode.memory_by_role["cache"]
    assert decode.total.bytes_moved == pytest.approx(read, rel=0.01)


@pytest.mark.parametrize("model", ["deepseek-v3", "deepseek-v3.2"])
def test_latent_attention_decodes_on_its_latents(model):
    context, width, heads, sparse = 8192, 7168, 128, model.endswith("2")
    attention = width * (1536 + 576 + heads * 128) + heads * (1536 * 192 + 512 * 256)
    attention += heads * (2048 if sparse else context) * (576 + 512)
    attention += sparse * (1536 * 64 * 128 + width * (128 + 64) + 64 * 128 * context)
    rest = 9 * width * 18432 + 58 * (27 * width * 2048 + 256 * width) + 129280 * width
    report = trace_model(model, mode="decode", seq=context)
    assert report.total.matmul_flops == 2 * (61 * attention + rest)
    assert report.memory_by_role["cache"] == 61 * context * (576 + 128 * sparse) * 2


def test_recurrent_layers_keep_a_state_of_fixed_size():
    qwen = trace_model("qwen3-next-80b-a3b", mode="decode", seq=4096)
    state = 32 * 128 * 128 * 4 + 3 * 8192 * 2
    assert qwen.memory_by_role["cache"] == 36 * state + 12 * 4096 * 2 * 512 * 2
    # For each chunk of 64, Mamba-2 has C·Bᵀ for each group, and three products for each head.
    mamba = trace_model(PRESETS["nemotron-3-nano-30b-a3b"] | {"chunk_size": 64}, seq=256).by(
        "layer"
    )
    chunk = 8 * 64 * 64 * 128 + 64 * (64 * 64 * 64 + 2 * 64 * 128 * 64)
    assert mamba["layers/mamba/core"].matmul_flops == 23 * 4 * 2 * chunk


def test_the_mistral_presets_say_which_has_a_window():
    old, new = (
        trace_model(name, mode="decode", seq=8192) for name in ("mistral-7b", "mistral-7b-v0.3")
    )
    assert "v0.1" in old.assumptions[0]
    assert new.memory_by_role["cache"] == 2 * old.memory_by_role["cache"]


def real(config, **choices):
    step = build_step(read_architecture(config, ""), Options(batch=2, dtype="f32", **choices))
    random = np.random.default_rng(0)
    params = jax.tree.map(lambda w: random.normal(0, 0.3, w.shape).astype(w.dtype), step.args[0])
    return jax.jit(step.fn), params, step.args


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["qwen3_next", "nemotron_h", "deepseek_v32", "gpt_oss", "gemma4_text"]
)
def test_decoding_token_by_token_equals_the_forward_pass(family):
    """So the absorbed form equals the expanded one, and the recurrence its chunked form."""
    config = small(family)
    forward, params, _ = real(config, seq=8)
    decode, _, args = real(config, seq=8, mode="decode")
    tokens = np.random.default_rng(1).integers(0, 64, (2, 8), dtype=np.int32)
    cache, logits = jax.tree.map(jnp.zeros_like, args[1]), []
    for position in range(8):
        step = decode(params, cache, tokens[:, position : position + 1], jnp.int32(position))
        cache = step["cache"]
        logits.append(step["logits"])
    np.testing.assert_allclose(np.concatenate(logits, 1), forward(params, tokens), atol=3e-4)
    if family != "gpt_oss":
        return
    step = real(config, seq=8, mode="prefill")[0](params, tokens)
    np.testing.assert_allclose(step["logits"], logits[-1], atol=3e-4)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=3e-4), step["cache"], cache)


def built_in():
    for path in sorted(CONFIGS.glob("*.json")):
        try:
            yield path, read_architecture(json.loads(path.read_text()), path.name)
        except UnknownFamily:
            continue


@needs_configs
def test_the_published_configs_are_read_without_a_doubt():
    found = list(built_in())
    assert len(found) >= 72
    assert {path.name: arch.doubts for path, arch in found if arch.doubts} == {}


@needs_configs
@pytest.mark.slow
def test_each_kind_of_published_config_traces_in_every_mode_on_a_mesh():
    def kind(arch):
        return frozenset((type(part), getattr(part, "gated", None)) for part in arch.parts)

    # One config for each set of parts, and a quantised one where there is any.
    found = sorted(built_in(), key=lambda entry: entry[1].quantization is not None)
    for path, arch in {kind(arch): (path, arch) for path, arch in found}.values():
        mesh = {"fsdp": 2, "tp": 2, "ep": 1 + arch.has_experts}
        for mode in ("prefill", "decode", "train"):
            lora = 8 if mode == "train" and arch.quantization else None
            report = trace_model(path, mode=mode, batch=4, seq=256, mesh=mesh, lora=lora)
            assert report.unknown_ops == [], path.name
            assert 0 < report.predict("h200").mfu < 1, path.name
            assert sum(report.memory_by_role.values()) == report.peak_memory


def test_a_recurrent_state_is_read_once_and_written_once_in_decoding():
    report = trace_model("qwen3-next-80b-a3b", mode="decode", batch=64, seq=16)
    state = 64 * 36 * 32 * 128 * 128 * 4  # sequences, layers, heads, a head's matrix, float32
    layers = report.by("layer")
    moved = sum(layers[f"layers/linear_attention/{name}"].bytes_moved for name in ("core", "cache"))
    assert moved == pytest.approx(2 * state, rel=0.05)
