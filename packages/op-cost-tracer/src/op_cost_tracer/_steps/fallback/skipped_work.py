"""Where transformers' reference code does work that a real kernel skips, so a cost is too high."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from op_cost_tracer._public.report import Report

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_RECURRENT = ("state_size", "ssm_state_size", "mamba_d_state", "linear_key_head_dim")
_WINDOWS = ("sliding_window", "attention_chunk_size", "attention_window_size", "local_attention")


def skipped_work(config: Mapping[str, Any], report: Report, mode: str, seq: int) -> Iterator[str]:
    """A doubt for each kind of such work in a step over `seq` tokens."""
    config = {**config, **(config.get("ffn_config") or {})}  # DBRX keeps its expert count there

    def above(limit: int, *keys: str) -> bool:
        return any(type(config.get(key)) is int and config[key] > limit for key in keys)

    def shorter_than_input(*keys: str) -> bool:
        return any(above(0, key) and config[key] < seq for key in keys)

    code, decodes = "transformers' reference code", mode == "decode"
    if above(1, *_EXPERT_COUNTS) and not any("grouped_mm" in op for op in report.by("op")):
        yield f"{code} may run every expert on every token, where a kernel runs the chosen ones."
    if decodes and above(0, "kv_lora_rank"):
        yield f"{code} expands the latent cache for each token, where a kernel attends to latents."
    all_full = set(config.get("layer_types") or ()) == {"full_attention"}
    windowed = config.get("use_sliding_window", True) and shorter_than_input(*_WINDOWS)
    if "local" in (config.get("attention_layers") or ()):  # GPT-Neo
        windowed = shorter_than_input("window_size")
    if (windowed and not all_full and not decodes) or shorter_than_input("index_topk"):
        yield f"{code} computes all attention scores and masks them, where a kernel skips those."
    if above(0, *_RECURRENT):
        yield f"{code} stores every step of its recurrent layers, where a kernel keeps them on chip."
