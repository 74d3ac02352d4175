"""Turn a vision backbone's name into a configuration, so that transformers fetches nothing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from op_cost_tracer._models.sources import find_config

# timm's names for the ResNets that transformers can build itself: the block, and the blocks of
# each stage (He et al., 2015, table 1).
_RESNETS = {
    "resnet18": ("basic", [2, 2, 2, 2]),
    "resnet34": ("basic", [3, 4, 6, 3]),
    "resnet50": ("bottleneck", [3, 4, 6, 3]),
    "resnet101": ("bottleneck", [3, 4, 23, 3]),
    "resnet152": ("bottleneck", [3, 8, 36, 3]),
}


def resolve_backbone(config: Mapping[str, Any], where: str) -> Mapping[str, Any]:
    """The configuration with `backbone_config` in place of a backbone's name."""
    name = config.get("backbone")
    if not isinstance(name, str):
        return config
    if config.get("backbone_config"):
        return {**config, "backbone": None}
    rest = {**config, "backbone": None, "backbone_kwargs": None, "use_timm_backbone": False}
    options = config.get("backbone_kwargs")
    options = dict(options) if isinstance(options, Mapping) else {}
    cause = "only transformers' own models and plain ResNets are known"
    if name in _RESNETS and not (config.get("dilation") or "output_stride" in options):
        block, depths = _RESNETS[name]
        widths = [width * (4 if block == "bottleneck" else 1) for width in (64, 128, 256, 512)]
        backbone = {
            "model_type": "resnet",
            "layer_type": block,
            "depths": depths,
            "hidden_sizes": widths,
            "out_indices": options.get("out_indices", [1, 2, 3, 4]),
        }
        return {**rest, "backbone_config": backbone}
    if "/" in name:
        try:
            return {**rest, "backbone_config": {**find_config(name)[1], **options}}
        except (OSError, ImportError) as error:
            cause = str(error).rstrip(".")
    raise ValueError(
        f"{where} names the backbone {name!r:.80}, which cannot be built ({cause}). "
        "Give backbone_config instead."
    )
