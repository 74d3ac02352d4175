"""A deployment as the flags of `vllm serve`. The names are those of vLLM's `engine/arg_utils.py`."""

from __future__ import annotations

from op_cost_tracer._options.mesh import Role, ways
from op_cost_tracer._options.model import Options
from op_cost_tracer._serving.server import Server


def vllm_flags(
    options: Options, server: Server, length: int, clients: int | None, has_experts: bool
) -> list[str]:
    mesh, engine, limits = options.mesh, server.engine, server.limits
    ranks, replicas = ways(mesh, Role.EXPERTS), ways(mesh, Role.REPLICAS)
    # vLLM spreads experts over all its data-parallel ranks, so such replicas are separate servers.
    data = ranks if has_experts else replicas
    # vLLM counts the requests of all a pipeline's stages together.
    running = server.max_running
    if clients:
        running = min(running, -(-clients // (ranks * replicas)))
    narrow = "float8_e4m3fn"
    flags = {
        "tensor-parallel-size": ways(mesh, Role.FEATURES),
        "pipeline-parallel-size": options.stages > 1 and options.stages,
        "data-parallel-size": data > 1 and data,
        "enable-expert-parallel": bool(options.expert_axes),
        "max-model-len": length,
        "max-num-seqs": min(running, limits.token_budget),
        "max-num-batched-tokens": limits.token_budget,
        "gpu-memory-utilization": min(engine.memory_share, engine.cache_share),
        "dtype": options.dtype in ("float16", "float32") and options.dtype,
        "quantization": narrow in (options.dtype, options.weight_dtype) and "fp8",
        "kv-cache-dtype": (options.cache_dtype or options.dtype) in (narrow, "float4_e2m1fn")
        and "fp8",
    }
    return [
        f"--{name}" + ("" if value is True else f" {value}")
        for name, value in flags.items()
        if value
    ]
