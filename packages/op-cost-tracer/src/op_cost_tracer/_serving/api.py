"""`serve`: one deployment under one load."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from op_cost_tracer._hardware.profile import HardwareLike, resolve
from op_cost_tracer._models.mesh import Role, ways, without
from op_cost_tracer._models.sources import ModelLike
from op_cost_tracer._serving.deployment import MOST_CLIENTS, Deployment, Service
from op_cost_tracer._serving.result import Serving
from op_cost_tracer._util.checks import check_count, check_number
from op_cost_tracer._util.files import PathLike


def serve(
    model: ModelLike,
    hardware: HardwareLike,
    *,
    input: int | None = None,
    output: int | None = None,
    mesh: Mapping[str, int] | None = None,
    concurrency: int | None = None,
    rate: float | None = None,
    engine: str = "vllm",
    log: PathLike | None = None,
    log_time: str | None = None,
    prefix: int = 0,
    dtype: str | None = None,
    weight_dtype: str | None = None,
    cache_dtype: str | None = None,
    experts_over: Sequence[str] | str = (),
    token_budget: int | None = None,
    max_running: int | None = None,
    memory_share: float | None = None,
    price: float | None = None,
    requests: int | None = None,
    seed: int = 0,
) -> Serving:
    """Simulate a model that is served with continuous batching. This is `op-cost serve` in Python.

    The load is a `concurrency`, a `rate`, or the arrival times in a `log`. With none of them, it is
    as many clients as can run at once.

    Args:
        model: a built-in model, as `trace_model` takes it.
        hardware: a `Hardware`, the name of a built-in profile, or the path of a TOML one.
        input: the tokens in each prompt.
        output: the tokens in each answer.
        mesh: the sizes of "tp", "pp" and "ep", and "dp" for replicas. Their product is the number
            of devices. Each rank of "ep" attends to its own requests (data-parallel attention).
        concurrency: clients in a closed loop, each of which sends a request when its last is done.
        rate: requests a second, which arrive at random (a Poisson process).
        engine: "vllm", "sglang" or "trtllm", for the scheduler's defaults and its overheads.
        log: a CSV or JSON Lines file with `input_tokens` and `output_tokens` for each request, and
            perhaps a `timestamp`. It replaces `input` and `output`.
        log_time: the log's column of arrival times, perhaps with a unit, as in "ts:ms". The units
            are s, ms, us, ns and days, and dmy or mdy for dates. "none" uses only the lengths.
        prefix: how many of each prompt's first tokens are the same for all, and cached.
        dtype: as for `trace_model`.
        weight_dtype: as for `trace_model`.
        cache_dtype: as for `trace_model`.
        experts_over: "tp" deals whole experts out over that axis, where the default slices each.
        token_budget: the most tokens in a step, in place of the engine's default.
        max_running: the most requests in a step, in place of the engine's default.
        memory_share: the share of a device's memory that the engine takes, in place of its default.
        price: that of one device for an hour, for `cost_per_million_tokens`.
        requests: how many to measure. The default is enough for steady means.
        seed: of the random arrivals, and of the order of a log's lengths. Equal arguments give equal results.

    Returns:
        The latencies, the throughput and the capacity.

    Raises:
        FileNotFoundError: there is no such model or log.
        TypeError: a count is not a whole number.
        ValueError: an argument or a row of the log is invalid, the model or a request does not fit,
            or the server is overloaded, so that its latency has no finite value.

    >>> serving = serve("llama-3.2-1b", "h100-sxm", input=512, output=64, concurrency=8)
    >>> serving.time_per_token < serving.time_to_first_token, serving.limited_by
    (True, "the engine's limit on requests")
    """
    if concurrency is not None and rate is not None:
        raise ValueError("serve: give concurrency or rate, but not both.")
    clients = None if concurrency is None else check_count("serve", "concurrency", concurrency)
    rate = None if rate is None else check_number("serve", "rate", rate, most=1e9, least=1e-6)
    settings = {
        "input": input,
        "output": output,
        "log": log,
        "log_time": log_time,
        "prefix": prefix or None,
        "engine": None if engine == "vllm" else engine,
        "dtype": dtype,
        "weight_dtype": weight_dtype,
        "cache_dtype": cache_dtype,
        "token_budget": token_budget,
        "max_running": max_running,
        "memory_share": memory_share,
        "price": price,
        "requests": requests,
        "seed": seed or None,
    }
    service = Service(model, resolve(hardware), settings)
    whole = service.options(mesh or {}, experts_over)
    replicas = ways(whole.mesh, Role.REPLICAS)
    deployment = Deployment(
        service, service.options(without(whole.mesh, Role.REPLICAS), experts_over)
    )
    if rate is not None:
        return deployment.poisson(replicas, rate)
    if clients is None and service.log.times is not None:
        return deployment.replay(replicas)
    return deployment.closed_loop(
        replicas, clients or min(deployment.max_concurrency, MOST_CLIENTS) * replicas
    )
