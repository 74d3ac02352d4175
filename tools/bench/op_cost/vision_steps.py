"""Whole steps of vision models on GeForce cards, under autocast to float16.

The times in `vision_steps.csv` are of timm's models, from the folder `results` of
huggingface/pytorch-image-models at aa4b5850 (Apache-2.0). We trace transformers' nearest ones.
"""

import csv
import functools
import re
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from op_cost_tracer.torch import trace

_RESNET_DEPTHS = {18: [2] * 4, 34: [3, 4, 6, 3], 50: [3, 4, 6, 3], 101: [3, 4, 23, 3]}
_RESNET_DEPTHS[152] = [3, 8, 36, 3]
_VIT_WIDTHS = {"tiny": 192, "small": 384, "base": 768, "large": 1024}
_CONVNEXT_WIDTHS = {"tiny": 96, "small": 96, "base": 128, "large": 192}


class VisionStep(NamedTuple):
    model: str
    hardware: str
    torch: str
    mode: str
    layout: str
    compiled: bool
    batch: int
    image_size: int
    seconds: float

    @property
    def family(self):
        return re.match("[a-z]+", self.model)[0]

    def trace(self):
        return _traced(self.model, *self[3:-1])


def _config(name, side):
    words = name.split("_")
    if name.startswith("resnet"):
        layers = int(name.removeprefix("resnet"))
        kind, width = ("basic", 64) if layers < 50 else ("bottleneck", 256)
        widths = [width << stage for stage in range(4)]
        depths = _RESNET_DEPTHS[layers]
        return transformers.ResNetConfig(depths=depths, layer_type=kind, hidden_sizes=widths)
    if name.startswith("vit"):
        width = _VIT_WIDTHS[words[1]]
        return transformers.ViTConfig(
            hidden_size=width,
            num_hidden_layers=24 if words[1] == "large" else 12,
            num_attention_heads=width // 64,
            intermediate_size=4 * width,
            patch_size=int(words[2].removeprefix("patch")),
            image_size=side,
        )
    if name.startswith("convnext"):
        widths = [_CONVNEXT_WIDTHS[words[1]] << stage for stage in range(4)]
        depths = [3, 3, 9 if words[1] == "tiny" else 27, 3]
        return transformers.ConvNextConfig(hidden_sizes=widths, depths=depths)
    return transformers.MobileNetV2Config(depth_multiplier=int(words[1]) / 100, tf_padding=False)


@functools.cache
def _traced(name, mode, layout, compiled, batch, side):
    config = _config(name, side)
    config.num_labels = 1000
    memory_format = torch.channels_last if layout == "nhwc" else torch.contiguous_format
    with torch.device("meta"):
        model = transformers.AutoModelForImageClassification.from_config(config)
        model.to(memory_format=memory_format)
    # Autocast does not act on meta tensors. This memory is never touched.
    model.to_empty(device="cpu")
    images = torch.empty(batch, 3, side, side, memory_format=memory_format)
    labels = torch.zeros(batch, dtype=torch.long)
    model.train(mode == "train")
    optimiser = torch.optim.SGD(model.parameters(), momentum=0.9)

    def step():
        with torch.set_grad_enabled(mode == "train"), torch.autocast("cpu", torch.float16):
            loss = model(images, labels=labels if mode == "train" else None).loss
        if mode == "train":
            loss.backward()
            optimiser.step()

    return trace(step, software="torch-compile" if compiled else "torch-eager")()


def _read(row):
    words = [row[key] for key in VisionStep._fields[:5]]
    sizes = int(row["batch"]), int(row["image_size"])
    return VisionStep(*words, bool(row["compiled"]), *sizes, float(row["step_ms"]) / 1e3)


with Path(__file__).with_name("vision_steps.csv").open(newline="") as _file:
    VISION_STEPS = [_read(row) for row in csv.DictReader(_file)]
