"""The choices that make a step of a model."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from op_cost_tracer._models.mesh import AXES, MAX_DEVICES, ROLES, Role, axes_with, ways
from op_cost_tracer._util.checks import check_choice, check_count, check_number
from op_cost_tracer._util.choices import ATTENTIONS, MODES, OPTIMIZERS, REMATS, SCHEDULES
from op_cost_tracer._util.dtypes import DTYPE_ALIASES, dtype_bits
from op_cost_tracer._util.units import parse_amount

COMPUTE_DTYPES = ("bfloat16", "float16", "float32", "float8_e4m3fn", "int8", "float4_e2m1fn")
STORAGE_DTYPES = (*COMPUTE_DTYPES, "int4")
_DTYPES_OF_SCHEMES = {"nf4": "int4", "awq": "int4", "gptq": "int4", "mxfp4": "fp4", "nvfp4": "fp4"}
_LIMITS = {
    "batch": 2**24,
    "seq": 2**24,
    "accumulate": 2**16,
    "lora": 2**12,
    "loss_chunks": 2**12,
    "interleave": 2**10,
}
_TRAINING_ONLY = {
    "schedule": "1f1b",
    "interleave": 1,
    "optimizer": "adamw",
    "offload_optimizer": False,
    "zero": 0,
    "lora": None,
    "loss_chunks": 1,
}
# What PEFT and other libraries call the projections.
_TARGET_ALIASES = {
    "o": "out",
    "dense": "out",
    "output": "out",
    "q_a": "q_down",
    "q_b": "q",
    "kv_a": "kv_down",
    "kv_b": "kv_up",
}
MAX_TOKENS = 2**30
_EXPERTS_CAN_JOIN = [axis for axis, role in ROLES.items() if role & (Role.SEQUENCE | Role.FEATURES)]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `trace_model`, checked, and with dtypes under their full names."""

    mode: str = "forward"
    batch: int = 1
    seq: int | None = None
    dtype: str = "bfloat16"
    weight_dtype: str | None = None
    cache_dtype: str | None = None
    mesh: Mapping[str, int] = field(default_factory=dict)
    remat: str = "none"
    attention: str = "flash"
    accumulate: int = 1
    unroll: bool = False
    optimizer: str = "adamw"
    offload_optimizer: bool = False
    zero: int = 0
    lora: int | None = None
    lora_targets: Sequence[str] | None = None
    loss_chunks: int = 1
    schedule: str = "1f1b"
    interleave: int = 1
    tp_overlap: bool = False
    experts_over: Sequence[str] = ()
    dp_attention: bool = False
    tokens: Any = None  # of a whole run; a whole number once it is checked
    price: float | None = None

    def __post_init__(self) -> None:
        where = "model options"
        for name, choices in (
            ("mode", MODES),
            ("remat", REMATS),
            ("attention", ATTENTIONS),
            ("optimizer", OPTIMIZERS),
            ("schedule", SCHEDULES),
        ):
            check_choice(where, name, getattr(self, name), choices)
        for name in ("dtype", "weight_dtype", "cache_dtype"):
            if (value := getattr(self, name)) is not None:
                value = DTYPE_ALIASES.get(str(value).lower(), str(value).lower())
                if name == "weight_dtype" and value in _DTYPES_OF_SCHEMES:
                    raise ValueError(
                        f"weight_dtype is {value!r}, which is a quantisation scheme and not a dtype. "
                        f"Use {_DTYPES_OF_SCHEMES[value]!r}, or to count its scales too, give a "
                        "config.json that has a quantization_config."
                    )
                check_choice(
                    where, name, value, COMPUTE_DTYPES if name == "dtype" else STORAGE_DTYPES
                )
                object.__setattr__(self, name, value)
        for name, limit in _LIMITS.items():
            if (value := getattr(self, name)) is not None and check_count(
                where, name, value
            ) > limit:
                raise ValueError(f"{name} is {value:,}, above the limit of {limit:,}.")
        for name in _LIMITS:  # NumPy's integers could not be saved
            object.__setattr__(self, name, (value := getattr(self, name)) and int(value))
        for axis, size in self.mesh.items():
            check_choice(where, "a mesh axis", axis, AXES)
            check_count(where, f"the mesh axis {axis}", size)
        object.__setattr__(
            self, "mesh", {a: int(self.mesh[a]) for a in AXES if self.mesh.get(a, 1) > 1}
        )
        if (devices := math.prod(self.mesh.values())) > MAX_DEVICES:
            raise ValueError(
                f"The mesh has {devices:,} devices, above the limit of {MAX_DEVICES:,}."
            )
        self._check_training()
        self._check_parallelism()
        self._check_run()

    def chosen(self) -> dict[str, Any]:
        """The options that differ from their defaults, as plain data."""
        values = {
            name: value for name, value in vars(self).items() if value != getattr(_DEFAULTS, name)
        }
        return {name: list(v) if isinstance(v, tuple) else v for name, v in values.items()}

    def _check_run(self) -> None:
        if self.tokens is not None:
            object.__setattr__(self, "tokens", parse_amount("tokens", self.tokens))
        if self.price is not None:
            object.__setattr__(self, "price", check_number("model options", "price", self.price))
            if self.tokens is None:
                raise ValueError(
                    "price needs the length of the run. Add tokens, such as tokens='15T'."
                )

    def _check_parallelism(self) -> None:
        over = self.experts_over or ()
        over = [str(axis).strip() for axis in (over.split(",") if isinstance(over, str) else over)]
        for axis in over:
            check_choice("model options", "experts_over", axis, _EXPERTS_CAN_JOIN)
        object.__setattr__(self, "experts_over", tuple(a for a in self.mesh if a in over))
        if self.stages > 1 and self.unroll:
            raise ValueError("unroll does not work with pp, whose stages are scans. Leave it out.")
        if self.stages == 1 and (self.interleave > 1 or self.schedule != "1f1b"):
            name = "interleave" if self.interleave > 1 else "schedule"
            raise ValueError(
                f"{name}={getattr(self, name)} is for a pipeline, but the mesh has no pp axis. "
                "Add one, such as pp=4, or leave it out."
            )
        if self.accumulate > 1 and self.mode != "train" and self.stages == 1:
            raise ValueError(
                f"accumulate is for training or a pipeline, but mode is {self.mode!r}. "
                "Leave it out, or use mode='train'."
            )
        if ways(self.mesh, Role.SEQUENCE) > 1:
            if self.mode == "decode":
                raise ValueError(
                    "cp splits a sequence, and a decode step has one token. Use dp or tp in its place."
                )
            if self.attention != "flash":
                raise ValueError(
                    "cp runs flash attention round a ring. Leave attention='naive' out."
                )

    def _check_training(self) -> None:
        if check_count("model options", "zero", self.zero, least=0) > 2:
            raise ValueError(
                f"zero is {self.zero}, but must be 0, 1 or 2. For stage 3, use the fsdp axis."
            )
        if self.lora and self.lora_targets == "all-linear":  # PEFT's name for the default
            object.__setattr__(self, "lora_targets", None)
        if (targets := self.lora_targets) is not None:
            if not self.lora:
                raise ValueError("lora_targets needs a rank. Add lora=16, or leave it out.")
            names = targets.split(",") if isinstance(targets, str) else targets
            stems = [re.sub("_proj.*", "", str(name).strip()) for name in names] or [""]
            object.__setattr__(
                self, "lora_targets", tuple(_TARGET_ALIASES.get(s, s) for s in stems)
            )
        if self.mode != "train":
            for name, default in _TRAINING_ONLY.items():
                if getattr(self, name) != default:
                    raise ValueError(
                        f"{name} is for training, but mode is {self.mode!r}. Leave it out, or use mode='train'."
                    )
        elif self.cache_dtype:
            raise ValueError(
                "cache_dtype is for inference, as training keeps no cache. Leave it out."
            )
        elif self.weight_dtype and dtype_bits(self.weight_dtype) < 16 and not self.lora:
            raise ValueError(
                f"Weights in {self.weight_dtype} cannot be trained. Add lora=16 to train adapters on "
                "them, or use weight_dtype='bf16'."
            )

    @property
    def stages(self) -> int:
        return ways(self.mesh, Role.LAYERS)

    @property
    def expert_axes(self) -> tuple[str, ...]:
        """The axes that whole experts are dealt out over."""
        return (*axes_with(self.mesh, Role.EXPERTS), *self.experts_over)

    @property
    def activation_dtype(self) -> str:
        """With a `dtype` of 8 or 4 bits, only the projections are narrow."""
        return "bfloat16" if dtype_bits(self.dtype) <= 8 else self.dtype

    @property
    def quantises_on_load(self) -> bool:
        """Whether this is QLoRA on a wide checkpoint, which bitsandbytes makes narrow."""
        return bool(self.lora) and self.weight_dtype in ("int8", "int4", "float4_e2m1fn")

    @property
    def has_master_copy(self) -> bool:
        """Under ZeRO, devices hold narrow weights, and each holds its share of the float32 ones."""
        return self.zero > 0 and not self.weight_dtype and not self.lora

    def length(self, positions: int = 0) -> int:
        """Tokens in a sequence: as given, or 2048 if the model has that many positions."""
        seq = self.seq or min(2048, positions or 2048)
        if positions and seq > positions:
            raise ValueError(
                f"seq is {seq:,}, above this model's limit of {positions:,} positions."
            )
        if self.mode != "decode" and self.batch * seq > MAX_TOKENS:
            raise ValueError(
                f"batch × seq is {self.batch * seq:,} tokens, above the limit of {MAX_TOKENS:,}."
            )
        return seq


_DEFAULTS = Options()
