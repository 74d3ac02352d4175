"""`trace_model`: the report of a model that is given by name or by configuration."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import jax

from op_cost_tracer._models.architecture import Architecture
from op_cost_tracer._models.fallback.checks import trace_with_transformers
from op_cost_tracer._models.families.registry import UnknownFamily, read_architecture
from op_cost_tracer._models.mesh import Role, ways, without
from op_cost_tracer._models.mesh_checks import check_mesh
from op_cost_tracer._models.options import Options
from op_cost_tracer._models.sources import ModelLike, find_config, scheme_in_name
from op_cost_tracer._models.stages import Stages
from op_cost_tracer._models.steps import build_step, trace_step
from op_cost_tracer._models.storage import Storage
from op_cost_tracer._report import Report, as_report
from op_cost_tracer._util.dtypes import dtype_bits
from op_cost_tracer._util.presets import PRESET_NOTES

_MAX_UNROLLED_LAYERS = 1000


def trace_model(
    model: ModelLike,
    *,
    mode: str = "forward",
    batch: int = 1,
    seq: int | None = None,
    dtype: str = "bfloat16",
    weight_dtype: str | None = None,
    cache_dtype: str | None = None,
    mesh: Mapping[str, int] | None = None,
    remat: str = "none",
    attention: str = "flash",
    accumulate: int = 1,
    unroll: bool = False,
    optimizer: str = "adamw",
    offload_optimizer: bool = False,
    zero: int = 0,
    lora: int | None = None,
    lora_targets: Sequence[str] | str | None = None,
    loss_chunks: int = 1,
    schedule: str = "1f1b",
    interleave: int = 1,
    tp_overlap: bool = False,
    experts_over: Sequence[str] | str = (),
    dp_attention: bool = False,
    tokens: float | str | None = None,
    price: float | None = None,
) -> Report:
    """Find what one step of a language model costs. This is `op-cost report` in Python.

    Args:
        model: a preset's name, a Hugging Face `config.json`, its folder, a hub id, or a dict. A
            family that is not built in is traced through transformers, on one device.
        mode: "forward", "train", "prefill" or "decode".
        batch: the sequences in a step, over all devices.
        seq: the tokens in a sequence, or in the KV cache. The default is 2048.
        dtype: the dtype of computation, such as "bf16" or "fp8".
        weight_dtype: the dtype of stored weights, such as "int4", in place of the configuration's
            `quantization_config`. In training, "bf16" keeps no float32 copy. With `lora`, it is
            the dtype of the frozen weights.
        cache_dtype: the dtype of the KV cache.
        mesh: the sizes of the axes "pp", "dp", "fsdp", "ep", "cp" and "tp".
        remat: the activation checkpointing policy: "none", "attention", "dots",
            "projections", "qkv", "full" or "offload".
        attention: "flash", or "naive", which stores the attention scores.
        accumulate: the number of micro-batches in a training step, or in a pipeline.
        unroll: trace each layer by itself, where the default is a scan.
        optimizer: "adamw", "adamw-8bit", "adafactor", "sgd" or "muon".
        offload_optimizer: keep the optimiser's state in host memory.
        zero: what the "dp" axis also shards: nothing (0), the optimiser's state (1), or that and
            the gradients (2).
        lora: freeze the weights, and train LoRA adapters of this rank.
        lora_targets: the projections to adapt, such as "q,v". The default is all in the layers.
        loss_chunks: compute the logits and the loss in this many parts.
        schedule: the order of a pipeline's passes: "1f1b", "gpipe" or "zero-bubble".
        interleave: how many chunks of layers, or virtual stages, each pipeline stage has.
        tp_overlap: run the gathers and scatters of tensor parallelism beside their matmuls.
        experts_over: "tp", "cp" or both. Whole experts are dealt out over these axes too.
        dp_attention: the "ep" axis holds copies of all weights but the experts', as serving
            engines do, where the default is to shard and gather them. `zero` implies it.
        tokens: the tokens of a whole run, such as 15e12 or "15T", for the estimate's `days` and
            `device_hours`.
        price: that of one device for an hour, for the estimate's `cost`.

    Returns:
        The report of one step.

    Raises:
        FileNotFoundError: there is no such file, folder or hub id.
        PermissionError: the hub's model is gated, and you have no access to it.
        ImportError: the model needs the `torch` or `hub` extra.
        ValueError: the configuration or an option is invalid, or the mesh does not divide the model.

    >>> report = trace_model("gpt2", seq=1024)
    >>> report.params, report.total.matmul_flops
    (124439808, 291648307200)
    """
    options = Options(
        mode=mode,
        batch=batch,
        seq=seq,
        dtype=dtype,
        weight_dtype=weight_dtype,
        cache_dtype=cache_dtype,
        mesh=mesh or {},
        remat=remat,
        attention=attention,
        accumulate=accumulate,
        unroll=unroll,
        optimizer=optimizer,
        offload_optimizer=offload_optimizer,
        zero=zero,
        lora=lora,
        lora_targets=lora_targets,
        loss_chunks=loss_chunks,
        schedule=schedule,
        interleave=interleave,
        tp_overlap=tp_overlap,
        experts_over=experts_over,
        dp_attention=dp_attention,
        tokens=tokens,
        price=price,
    )
    name, config = find_config(model)
    try:
        arch = read_architecture(config, name)
    except UnknownFamily:
        arch = None
    if arch is None:
        report = trace_with_transformers(name, config, options)
        return dataclasses.replace(report, settings={"model": name, **options.chosen()})
    return trace_architecture(name, arch, options)


def trace_architecture(
    name: str, arch: Architecture, options: Options, stages: Stages | None = None
) -> Report:
    """The report of a built-in model. `stages` may hold pieces of it that are traced already."""
    if options.unroll and len(arch.layers) > _MAX_UNROLLED_LAYERS:
        raise ValueError(
            f"{len(arch.layers):,} layers is above the limit of {_MAX_UNROLLED_LAYERS:,} for unroll."
        )
    if options.stages == 1:
        report = trace_step(build_step(arch, options), options)
    else:
        check_mesh(arch, options)
        report = as_report((stages or Stages(arch)).costs(options))
    weights = jax.tree.leaves(Storage(arch, options).weights)
    doubts, assumptions = model_notes(name, arch, options)
    params, active = arch.count_params()
    return dataclasses.replace(
        report,
        name=f"{name}, {options.mode}, batch {options.batch} × {options.length(arch.positions)} tokens",
        params=params,
        active_params=active,
        trainable_params=sum(weight.size for weight in weights if weight.trainable),
        tokens=options.batch * (1 if options.mode == "decode" else options.length(arch.positions)),
        mode=options.mode,
        settings={"model": name, **options.chosen()},
        assumptions=[*report.assumptions, *assumptions, *doubts],
        doubts=[*report.doubts, *doubts],
    )


def model_notes(name: str, arch: Architecture, options: Options) -> tuple[list[str], list[str]]:
    """The doubts and the assumptions that come from a model's configuration and options."""
    weights = jax.tree.leaves(Storage(arch, options).weights)
    doubts, assumptions = list(arch.doubts), [*arch.assumptions, *_assumptions(arch, options)]
    full_training = options.mode == "train" and not options.lora
    if not (any(weight.scheme for weight in weights) or options.weight_dtype or full_training):
        doubts += _missing_quantization(name, arch, options)
    if arch.draft_layers:
        text = (
            "The layers for multi-token prediction (num_nextn_predict_layers or the like) are not "
            "counted. They matter only if they are trained, or used for speculative decoding."
        )
        (doubts if full_training else assumptions).append(text)
    return doubts, [*PRESET_NOTES.get(name, ()), *assumptions]


def _missing_quantization(name: str, arch: Architecture, options: Options) -> Iterator[str]:
    """Doubts for a model whose weights all came out wide, though they were meant to be narrow."""
    if arch.quantization is not None:
        if arch.quantization.rules:
            yield "quantization_config matches none of this model's modules, so all stay wide."
    elif (scheme := scheme_in_name(name)) and dtype_bits(options.dtype) > 8:
        yield (
            f"The name says {scheme}, but no quantization_config applies, so weights are counted "
            f"in {options.dtype}. Give the folder that holds config.json and hf_quant_config.json, "
            "or set --weight-dtype."
        )


def _assumptions(arch: Architecture, options: Options) -> Iterator[str]:
    training = options.mode == "train"
    if 0 < arch.context < (seq := options.length(arch.positions)):
        yield (
            f"A sequence of {seq:,} tokens is beyond this model's context of {arch.context:,}, so "
            "it needs rope_scaling. Serving engines refuse it otherwise."
        )
    if options.quantises_on_load and arch.has_experts:
        yield "The experts stay 16-bit, as transformers quantises only linear layers for QLoRA."
    if options.expert_axes:
        yield "The router spreads tokens evenly over the devices."
    if options.tp_overlap and ways(options.mesh, Role.FEATURES) == 1:
        yield "tp_overlap changes nothing, as the mesh has no tp axis."
    if options.remat != "none" and not training:
        yield f"remat changes nothing in {options.mode} mode, which has no backward pass."
    if options.optimizer == "muon" and without(options.mesh, Role.REPLICAS | Role.LAYERS):
        yield "Muon orthogonalises each device's shard by itself, and sends nothing."
    if arch.quantization is None:
        return
    if options.weight_dtype:
        yield f"weight_dtype={options.weight_dtype} replaces the configuration's quantization_config."
    elif training and not options.lora:
        yield "quantization_config is not applied, as quantised weights cannot be trained."
    elif arch.quantization.rules:
        yield f"Weights are quantised as quantization_config says ({arch.quantization.name:.40})."
