"""When a step of a built-in model does not fit, find the cheapest flags that make it fit."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from op_cost_tracer._hardware.profile import Hardware
from op_cost_tracer._models.api import trace_architecture
from op_cost_tracer._models.families.registry import UnknownFamily, read_architecture
from op_cost_tracer._models.mesh import Role, batch_ways, ways, without
from op_cost_tracer._models.options import Options
from op_cost_tracer._models.sources import ModelLike, find_config
from op_cost_tracer._report import Report
from op_cost_tracer._timing.reserve import usable_bytes
from op_cost_tracer._util.dtypes import dtype_bits
from op_cost_tracer._util.units import format_bytes

Flags = dict[str, Any]
_MAX_TRACES = 5  # so that a report with advice still takes only seconds
_FIXED_ROLES = ("weights", "gradients", "optimizer")
_FIXED_IN_INFERENCE = ("weights", "cache")


def advise(model: ModelLike, flags: Flags, report: Report, hardware: Hardware) -> str:
    """A sentence for a report that does not fit. Whatever it advises has been traced, and fits."""
    try:
        advice = flags_that_fit(model, flags, report, hardware)
    except UnknownFamily:  # the transformers fallback takes no mesh and few of these flags
        return ""
    return advice or "Use more devices: `op-cost fit` finds how many, and how to shard it."


def flags_that_fit(model: ModelLike, flags: Flags, report: Report, hardware: Hardware) -> str:
    """A sentence that names the cheapest flags with which the step fits, or "" if none was found."""
    name, config = find_config(model)
    arch = read_architecture(config, name)

    def trace(changes: Flags) -> Report:
        return trace_architecture(name, arch, Options(**flags | changes))

    options, limit = Options(**flags), usable_bytes(hardware, report.devices)
    found = _cheapest(trace, options, report, limit, quantised=arch.quantization is not None)
    if found is None and options.mode != "train":
        found = _smaller_batch(trace, options, report, limit)
    if found is None:
        return ""
    words = (
        f"--{key.replace('_', '-')}" + ("" if value is True else f" {value}")
        for key, value in found.changes.items()
        if flags.get(key) != value
    )
    return f"It fits with {' '.join(words)} ({format_bytes(found.peak_memory)})."


class _Remedy(NamedTuple):
    changes: Flags
    peak_memory: int


def _cheapest(
    trace: Callable[[Flags], Report],
    options: Options,
    report: Report,
    limit: float,
    *,
    quantised: bool,
) -> _Remedy | None:
    """Try changes to the model's state in order, each with ever fewer activations.

    The size of the state can be worked out, so only changes that might be enough are traced.
    """
    training = options.mode == "train"
    fixed_roles = _FIXED_ROLES if training else _FIXED_IN_INFERENCE
    levels = _fewer_activations(options, report) if training else [{}]
    states = (
        _training_states(options, report, quantised)
        if training
        else _inference_states(options, report)
    )
    trials = [(state | more, size, n) for state, size in states for n, more in enumerate(levels)]

    def beside_state(report: Report) -> int:
        return report.peak_memory - sum(report.memory_by_role[role] for role in fixed_roles)

    rest = {0: beside_state(report)}  # as last measured at each level of activations
    traces = 0
    for number, (changes, size, level) in enumerate(trials, start=1):
        # The last trial saves the most, so it is made even when time has run out.
        out_of_time = traces >= _MAX_TRACES and number < len(trials)
        if not changes or out_of_time or size + rest.get(level, 0) > limit:
            continue
        traces += 1
        try:
            trial = trace(changes)
        except ValueError:  # such as micro-batches that the user's loss_chunks does not divide
            continue
        if trial.peak_memory <= limit:
            return _Remedy(changes, trial.peak_memory)
        rest[level] = beside_state(trial)
    return None


def _smaller_batch(
    trace: Callable[[Flags], Report], options: Options, report: Report, limit: float
) -> _Remedy | None:
    """About the largest batch that fits. All memory but the weights grows with the batch."""
    parts, weights = batch_ways(options.mesh) * options.accumulate, report.memory_by_role["weights"]
    size = int(options.batch // parts * (limit - weights) / max(report.peak_memory - weights, 1))
    for batch in (size * parts, size // 2 * parts):
        if batch > 0 and (peak := trace({"batch": batch}).peak_memory) <= limit:
            return _Remedy({"batch": batch}, peak)
    return None


def _fewer_activations(options: Options, report: Report) -> list[Flags]:
    """From the change that costs least time to the one that saves most memory."""
    per_device = options.batch // batch_ways(options.mesh)
    free: Flags = {"attention": "flash"} if options.attention != "flash" else {}
    if options.schedule == "gpipe":
        free["schedule"] = "1f1b"
    if per_device > options.accumulate:
        free["accumulate"] = per_device
    tokens = (
        (report.tokens or 0) // options.batch // ways(options.mesh, Role.FEATURES | Role.SEQUENCE)
    )
    chunks = {"loss_chunks": 8} if options.loss_chunks == 1 and tokens and tokens % 8 == 0 else {}
    remat = {} if options.remat in ("full", "offload") else {"remat": "full"}
    levels: list[Flags] = [{}, free, free | remat, free | remat | chunks]
    return [level for index, level in enumerate(levels) if level not in levels[:index]]


def _training_states(
    options: Options, report: Report, quantised: bool
) -> Iterator[tuple[Flags, float]]:
    """Flags, each with the bytes of state that it leaves. Those that change training least come first."""
    weights, gradients, optimizer = (report.memory_by_role[role] for role in _FIXED_ROLES)
    bits = dtype_bits(
        options.weight_dtype or ("bfloat16" if options.lora or options.zero else "float32")
    )
    # The gradients need not be there yet when activations peak, but they all are at the end.
    gradients = gradients if options.lora or options.zero else max(gradients, weights)
    yield {}, weights + gradients + optimizer
    if not options.lora:
        if (dp := ways(options.mesh, Role.REPLICAS)) > 1 and not options.zero:
            yield {"zero": 2}, weights / 2 + (weights + gradients + optimizer) / dp
        narrow = {"weight_dtype": "bf16"} if bits > 16 else {}
        scale = 16 / bits
        if narrow:
            yield narrow, scale * (weights + gradients + optimizer)
        if options.optimizer == "adamw":
            yield (
                narrow | {"optimizer": "adamw-8bit"},
                scale * (weights + gradients + optimizer / 2),
            )
        if not options.offload_optimizer:
            yield narrow | {"offload_optimizer": True}, scale * (weights + gradients)
        # Frozen weights keep a checkpoint's own scheme, which may be as narrow as 4 bits.
        frozen = 4 if quantised and not options.weight_dtype else 16
        yield (
            {"lora": 16} | ({"weight_dtype": "bf16"} if options.weight_dtype else {}),
            weights * frozen / bits,
        )
    if bits > 4:
        yield {"lora": options.lora or 16, "weight_dtype": "int4"}, weights * 4 / bits


def _inference_states(options: Options, report: Report) -> Iterator[tuple[Flags, float]]:
    """Flags, each with the bytes of weights and cache that it leaves, from the mildest on."""
    weights, cache = (report.memory_by_role[role] for role in _FIXED_IN_INFERENCE)
    if options.attention != "flash":
        yield {"attention": "flash"}, weights + cache
    wide_cache = cache > 0.05 * weights and dtype_bits(options.cache_dtype or options.dtype) > 8
    flags: Flags = {"cache_dtype": "fp8"} if wide_cache else {}
    cache //= 1 + wide_cache
    yield flags, weights + cache
    # The weights of a quantised checkpoint may be narrow already, which their size shows.
    held = report.params / math.prod(without(options.mesh, Role.REPLICAS).values())
    for dtype, bits in (("fp8", 8), ("int4", 4)):
        if held * bits / 8 < 0.8 * weights:
            yield flags | {"weight_dtype": dtype}, held * bits / 8 + cache
