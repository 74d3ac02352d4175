"""The figures of `serve` as plain data, and how they follow from the simulated requests."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from op_cost_tracer._serving.loads import Measured

PERCENTILES = (50, 90, 95, 99)
LATENCIES = {
    "time_to_first_token": "time to first token (TTFT)",
    "time_per_token": "time per token (TPOT)",
}


@dataclass(frozen=True, kw_only=True, repr=False)
class Figures:
    """The fields of a `Serving`, which documents them. They are its stored form, so a new one needs a default."""

    time_to_first_token: float
    time_per_token: float
    percentiles: dict[str, dict[int, float]]
    tokens_per_second: float
    requests_per_second: float
    concurrency: float
    max_concurrency: int
    limited_by: str
    preemptions: float
    cost_per_million_tokens: float | None
    mesh: dict[str, int]
    devices: int
    weight_bytes: int
    cache_bytes: int
    hardware: str
    settings: dict[str, Any]
    vllm_flags: list[str]
    reserved_bytes: int = 0
    assumptions: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)


def summarise(runs: Sequence[tuple[Measured, int]]) -> dict[str, Any]:
    """The figures that depend on the load. Each run comes with the number of replicas that it stands for."""
    rows = np.array(
        [
            (r.arrival, r.first_token, r.end, r.output, r.preemptions)
            for run, _ in runs
            for r in run.requests
        ]
    )
    arrival, first, end, output, preemptions = rows.T
    weights = np.concatenate([np.multiply(run.weights, count) for run, count in runs])
    several = output > 1
    samples = (
        (first - arrival, weights),
        ((end - first)[several] / (output[several] - 1), weights[several]),
    )
    found: dict[str, Any] = {"percentiles": {}}
    for name, (times, shares) in zip(LATENCIES, samples, strict=True):
        times, shares = (times, shares) if len(times) else (np.zeros(1), np.ones(1))
        found[name] = float(np.average(times, weights=shares))
        points = np.percentile(times, PERCENTILES, weights=shares, method="inverted_cdf")
        found["percentiles"][name] = dict(zip(PERCENTILES, points.tolist(), strict=True))
    tokens = sum(run.tokens_per_second * count for run, count in runs)
    requests = tokens / float(np.average(output, weights=weights))
    return found | {
        "tokens_per_second": tokens,
        "requests_per_second": requests,
        "concurrency": round(requests * float(np.average(end - arrival, weights=weights)), 6),
        "preemptions": float(np.average(preemptions, weights=weights)),
    }
