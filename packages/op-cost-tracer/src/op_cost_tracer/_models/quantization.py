"""Read a `quantization_config` in each of the forms that publishers write."""

from __future__ import annotations

import dataclasses
import fnmatch
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from op_cost_tracer._models.weights import ROUTER, Scheme

FP8, FP4 = "float8_e4m3fn", "float4_e2m1fn"
_MXFP4 = Scheme(FP4, (32, 1), "float8_e8m0fnu")
_NVFP4 = Scheme(FP4, (16, 1), FP8, activations=FP4)
_MODELOPT = {
    "FP8": Scheme(FP8, (0, 0), "float32", activations=FP8),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(FP8, (0, 1), "float32", activations=FP8),
    "FP8_PB_WO": Scheme(FP8, (128, 128), "float32"),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": dataclasses.replace(_NVFP4, activations=None),
    "W4A16_AWQ": Scheme("int4", (128, 1), "float16"),
    "W4A8_AWQ": Scheme("int4", (128, 1), "float16", activations=FP8),
    "MXFP4": _MXFP4,
}
# Families name the same modules differently. Patterns are rewritten to the names of `Weight.module`.
_SYNONYMS = {
    r"^((model|language_model|backbone|transformer)\\?\.)+": "",
    r"^h\.": "layers.",
    r"\b(feed_forward|block_sparse_moe|ffn)\b": "mlp",
    r"\bshared_expert\b": "shared_experts",
    r"\bexperts\.\d+": "experts",
    r"\bw1\b": "gate_proj",
    r"\bw2\b": "down_proj",
    r"\bw3\b": "up_proj",
    r"\b(in_proj_qkvz)\b": "in_proj_qkv",
    r"\b(in_proj_ba)\b": "in_proj_a",
    r"\bindexers_proj\b": "indexer.weights_proj",
    r"\.weight$": "",
}


class Modules:
    """A list of modules, given by name, by a part of a name, by a glob, or by "re:" and a regex."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._names: set[str] = set()
        expressions = []
        for given in patterns:
            pattern = given.removeprefix("re:")
            for old, new in _SYNONYMS.items():
                pattern = re.sub(old, new, pattern)
            if given.startswith("re:"):
                expressions.append(f"(?:{pattern})")
            elif "*" in pattern:
                expressions += [fnmatch.translate(pattern), fnmatch.translate(pattern + ".*")]
            else:
                self._names.add(pattern)
        self._expression = re.compile("|".join(dict.fromkeys(expressions)) or "(?!)")

    def __contains__(self, module: str) -> bool:
        # Nemotron-H calls every part of a layer its mixer.
        for name in {module, re.sub(r"\.(self_attn|mlp)\.", ".mixer.", module)}:
            words = name.split(".")
            runs = (
                ".".join(words[a:b]) for a, b in itertools.combinations(range(len(words) + 1), 2)
            )
            if not self._names.isdisjoint(runs) or any(
                map(self._expression.match, (name, f"model.{name}"))
            ):
                return True
        return False


@dataclass(frozen=True, eq=False)
class Quantization:
    """Which scheme each module of a checkpoint has."""

    name: str
    rules: Sequence[tuple[Modules | None, Scheme]]  # the first that matches; None matches any
    excluded: Modules
    quantises_head: bool = False
    cache_dtype: str | None = None
    ignored_keys: tuple[str, ...] = ()  # those that change the size, and are not honoured

    def scheme_of(self, module: str) -> Scheme | None:
        """The scheme of a module such as "layers.3.mlp.up_proj", or None if it stays wide."""
        if module.endswith(ROUTER) or module in self.excluded:
            return None
        by_default = self.quantises_head or module != "lm_head"
        matches = (
            s for modules, s in self.rules if (by_default if modules is None else module in modules)
        )
        return next(matches, None)


class UnknownScheme(ValueError):
    """A `quantization_config` that cannot be honoured. The message says which part."""


def read_quantization(config: object, expert_dtype: object = None) -> Quantization:
    """Read `quantization_config` and the `expert_dtype` beside it, or raise `UnknownScheme`."""
    try:
        return _read(cast(Mapping[str, Any], config), expert_dtype)
    except (AttributeError, KeyError, TypeError, IndexError, re.error) as error:
        raise UnknownScheme(f"it is not in a known form ({error!r:.80})") from None


def _read(config: Mapping[str, Any], expert_dtype: object) -> Quantization:
    config = config.get("quantization", config)  # as in ModelOpt's hf_quant_config.json
    method = str(config.get("quant_method") or config.get("quant_algo") or "").lower()
    lists = (
        "modules_to_not_convert",
        "ignore",
        "ignored_layers",
        "exclude_modules",
        "llm_int8_skip_modules",
    )
    excluded = [name for key in lists for name in _as_list(config.get(key))]
    # GPTQModel's `dynamic` maps a regex to other settings, or with "-:" before it, to none.
    dynamic = config.get("dynamic") or {}
    excluded += [f"re:{key[2:]}" for key in dynamic if key.startswith("-:")]
    cache = config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo")
    head = bool(config.get("lm_head"))
    rules: list[tuple[Modules | None, Scheme]]
    if layers := config.get("quantized_layers"):
        names = defaultdict(list)
        for name, entry in layers.items():
            names[entry["quant_algo"]].append(name)
        rules = [(Modules(modules), _modelopt(algorithm)) for algorithm, modules in names.items()]
    elif groups := config.get("config_groups"):
        weighted = [group for group in groups.values() if group["weights"]]
        rules = [(_targets(group), _group_scheme(group)) for group in weighted]
        rules.sort(key=lambda rule: rule[0] is None)
        head = True  # these list the head under `ignore` if it stays wide
    elif config.get("quant_algo"):
        rules = [(None, _modelopt(config["quant_algo"]))]
    elif method == "mxfp4":
        rules = [(Modules(["experts"]), _MXFP4)]
    elif cache and method in ("", "compressed-tensors", "modelopt"):  # only the cache is narrow
        rules, method = [], method or "modelopt"
    else:
        rules = [
            (Modules([f"re:{key.removeprefix('+:')}"]), _plain_scheme(method, {**config, **own}))
            for key, own in dynamic.items()
            if not key.startswith("-:")
        ]
        listed = [n for step in config.get("modules_in_block_to_quantize") or () for n in step]
        rules.append((Modules(listed) if listed else None, _plain_scheme(method, config)))
    if method == "fp8" and (config.get("expert_dtype") or expert_dtype) == "fp4":
        rules.insert(0, (Modules(["experts"]), dataclasses.replace(_MXFP4, activations=FP8)))
    if any(config.get(f"{hidden}load_in_{bits}bit") for hidden in ("", "_") for bits in (4, 8)):
        excluded.append("experts")  # transformers gives only linear layers to bitsandbytes
    # Sparse weights take less room only if they are stored in a sparse format.
    sparse = (config.get("sparsity_config") or {}).get("format", "dense") != "dense"
    return Quantization(
        name=method or "bitsandbytes",
        rules=rules,
        excluded=Modules(excluded),
        quantises_head=head,
        cache_dtype=_cache_dtype(cache),
        ignored_keys=("sparsity_config",) if sparse else (),
    )


def _as_list(names: str | Iterable[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _modelopt(algorithm: str) -> Scheme:
    if algorithm not in _MODELOPT:
        raise UnknownScheme(f"quant_algo {algorithm!r:.40} is not known")
    return _MODELOPT[algorithm]


def _plain_scheme(method: str, config: Mapping[str, Any]) -> Scheme:
    """The scheme of a method that treats every projection alike: fp8, AWQ, GPTQ or bitsandbytes."""
    if method in ("fp8", "fbgemm_fp8"):
        outputs, inputs = config.get("weight_block_size") or (int(method == "fbgemm_fp8"), 0)
        return Scheme(FP8, (_group(inputs), _group(outputs)), "float32", activations=FP8)
    if method in ("awq", "gptq"):
        dtype = _integer(config.get("bits", config.get("w_bit", 4)))
        group = _group(config.get("group_size", config.get("q_group_size", 128)))
        # GPTQ stores zero points even when it is symmetric.
        return Scheme(
            dtype, (group, 1), "float16", method == "gptq" or config.get("zero_point", True)
        )
    if config.get("load_in_4bit") or config.get("_load_in_4bit"):
        return Scheme(
            "int4", (64, 1), "uint8" if config.get("bnb_4bit_use_double_quant") else "float32"
        )
    if config.get("load_in_8bit") or config.get("_load_in_8bit"):
        return Scheme("int8", (0, 1), "float32", activations="int8")
    raise UnknownScheme(f"quant_method {method!r:.40} is not known")


def _targets(group: Mapping[str, Any]) -> Modules | None:
    """The modules that a group applies to, or None for every projection."""
    targets = _as_list(group.get("targets")) or ["Linear"]
    return None if "Linear" in targets else Modules(targets)


def _group_scheme(group: Mapping[str, Any]) -> Scheme:
    """One entry of `config_groups`, as compressed-tensors and ModelOpt write it."""
    weights, activations = group["weights"], group.get("input_activations")
    dtype, size = _dtype(weights), _group(weights.get("group_size"))
    block, scales = (size, int(bool(size) or weights.get("strategy") == "channel")), "bfloat16"
    if weights.get("block_structure"):
        block = _group(weights["block_structure"][1]), _group(weights["block_structure"][0])
    if dtype == FP4:
        scales = FP8 if size == 16 else "float8_e8m0fnu"
    zero_points = weights.get("symmetric") is False
    return Scheme(dtype, block, scales, zero_points, _dtype(activations) if activations else None)


def _dtype(entry: Mapping[str, Any]) -> str:
    bits = entry.get("num_bits", 8)
    return {8: FP8, 4: FP4}[bits] if entry.get("type") == "float" else _integer(bits)


def _integer(bits: object) -> str:
    if bits not in (2, 4, 8):
        raise UnknownScheme(f"there is no dtype for weights of {bits!r:.20} bits")
    return f"int{bits}"


def _group(size: object) -> int:
    """How many weights share a scale. Publishers write -1 or null for all, which is 0 here."""
    if size is not None and type(size) is not int:
        raise UnknownScheme(f"the group size {size!r:.20} is not a whole number")
    return max(size or 0, 0)


def _cache_dtype(scheme: object) -> str | None:
    if isinstance(scheme, Mapping):
        return _dtype(scheme)
    dtypes = {"FP8": FP8, "NVFP4": FP4, "INT8": "int8", "NONE": None}
    if (name := str(scheme or None).upper()) not in dtypes:
        raise UnknownScheme(f"the KV cache's scheme {scheme!r:.40} is not known")
    return dtypes[name]
