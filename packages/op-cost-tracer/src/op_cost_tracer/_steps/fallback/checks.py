"""Families that only transformers knows: all that can be checked before torch's slow import."""

from __future__ import annotations

import difflib
import importlib.util
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from op_cost_tracer._models.families.registry import KNOWN_FAMILIES
from op_cost_tracer._options.model import Options
from op_cost_tracer._public.report import Report
from op_cost_tracer._steps.fallback.backbones import resolve_backbone

_SIZE = re.compile(
    r"(.*_)?(sizes?|dims?|layers?|heads?|experts|channels|depths?|blocks|labels|positions|buckets)|"
    r"d_(model|ff|kv|state|inner)|n_(embd|inner)|max_position_embeddings|num_experts_per_tok"
)
_POSITIVE = re.compile(
    r"(hidden|vocab|image|patch)_size|num_(hidden_|decoder_)?layers|num_(attention_)?heads|"
    r"num_key_value_heads|num_channels|d_(model|ff|kv)|n_(embd|layers?|heads?)|(en|de)coder_layers"
)
_LIMITS = {"layer": 1000, "depth": 1000, "blocks": 1000, "experts": 4096, "labels": 10**6}
_LIMIT = 2**24
# These would have transformers fetch code, kernels or other models.
_REMOTE = re.compile(r"auto_map|custom_pipelines|.*_implementation(_internal)?|quantization_config")
_BUILT_IN = f"The built-in families are {', '.join(KNOWN_FAMILIES)}."


def trace_with_transformers(name: str, config: Mapping[str, Any], options: Options) -> Report:
    family = config.get("model_type")
    if not isinstance(family, str):
        raise ValueError(f"{name} has no 'model_type'. Add the one that transformers uses for it.")
    where = f"{name}: the model family {family!r:.80}"
    known = _families()
    if known and family not in known:
        nearest = difflib.get_close_matches(family.lower(), known, n=1, cutoff=0.8)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else _BUILT_IN
        raise ValueError(
            f"{where} is neither built in nor in the installed transformers, and remote code is "
            f"never run. {hint} For another, upgrade transformers, or build the model yourself "
            "and pass it to op_cost_tracer.torch.trace."
        )
    missing = [module for module in ("torch", "transformers") if not _origin(module)]
    if missing:
        raise ImportError(
            f"{where} is not built in, and tracing it needs {' and '.join(missing)}. Install the "
            f"`torch` extra: uv pip install './packages/op-cost-tracer[torch]'. {_BUILT_IN}"
        )
    _check_options(where, options)
    checked = _checked(resolve_backbone(config, where), where)

    from op_cost_tracer._steps.fallback.reference_model import trace_config

    report = trace_config(name, where, checked, options)
    if config.get("quantization_config"):
        report.doubts.append(f"quantization_config is not applied: weights are {options.dtype}.")
    return report


def _origin(module: str) -> str | None:
    """The file of a module, if it is installed."""
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return None
    return spec.origin if spec else None


def _families() -> set[str]:
    """The model types of the installed transformers, read from its source, or an empty set."""
    if (origin := _origin("transformers")) is None:
        return set()
    folder = Path(origin).parent / "models" / "auto"
    files = [folder / "configuration_auto.py", folder / "auto_mappings.py"]
    text = "".join(file.read_text(encoding="utf-8") for file in files if file.exists())
    families = set(re.findall(r'\(\s*"([^"]+)",\s*"\w+Config",?\s*\)', text))
    return families if "bert" in families else set()


def _check_options(where: str, options: Options) -> None:
    refused = {
        "a mesh": options.mesh,
        "weight_dtype": options.weight_dtype,
        "cache_dtype": options.cache_dtype,
        "accumulate": options.accumulate > 1,
        "lora": options.lora,
        "kernels=fused": options.kernels == "fused",
        "zero": options.zero,
        "loss_chunks": options.loss_chunks > 1,
        "offload_optimizer": options.offload_optimizer,
        f"optimizer={options.optimizer}": options.optimizer != "adamw",
        f"remat={options.remat}": options.remat not in ("none", "full"),
        f"dtype={options.dtype}": options.dtype not in ("bfloat16", "float16", "float32"),
    }
    for option, given in refused.items():
        if given:
            raise ValueError(
                f"{where} is traced through transformers, which cannot honour {option}. "
                f"Leave it out. {_BUILT_IN}"
            )


def _checked(config: Mapping[str, Any], where: str) -> dict[str, Any]:
    """A copy that asks for nothing remote, and for no size that would take for ever to build."""
    copy = {}
    for key, value in config.items():
        if not isinstance(key, str):
            copy[key] = value
        elif key == "backbone" and isinstance(value, str):
            raise ValueError(
                f"{where} would fetch its backbone {value!r:.80}. Give backbone_config instead."
            )
        elif isinstance(value, Mapping):
            if not _REMOTE.fullmatch(key):
                copy[key] = _checked(value, where)
        elif not _REMOTE.fullmatch(key):
            copy[key] = _size(key, value, where) if _SIZE.fullmatch(key) else value
    return copy


def _size(key: str, value: Any, where: str) -> Any:
    if isinstance(value, list | tuple):
        return [_size(key, item, where) for item in value]
    if isinstance(value, float) and value.is_integer() and _POSITIVE.fullmatch(key):
        value = int(value)
    if _POSITIVE.fullmatch(key) and value is not None and (type(value) is not int or value < 1):
        raise ValueError(f"{where} has {key}={value!r:.40}. Give a whole number, 1 or more.")
    counts = (limit for word, limit in _LIMITS.items() if word in key.rpartition("_")[2])
    limit = _LIMIT if "_per_" in key else next(counts, _LIMIT)
    if isinstance(value, int | float) and not -1 <= value <= limit:
        raise ValueError(f"{where} has {key}={value:,}. Give a size up to the limit of {limit:,}.")
    return value
