"""The three kinds of load, each run against one replica: a closed loop, a Poisson rate and a log."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from op_cost_tracer._formats.serving_figures import LATENCIES
from op_cost_tracer._options.serving import PERCENTILES
from op_cost_tracer._serving.scheduler import Request, Scheduler
from op_cost_tracer._serving.server import Server

Lengths = Sequence[tuple[int, int]]  # of the input and the output; requests take them in turn
# A benchmark's clients start together and send ten requests each, so a tenth meet that burst.
ROUNDS = 10
_ENOUGH = 600  # requests; beyond this, later rounds are stood for by earlier ones
_SPREAD = 0.1  # by which outputs vary, or clients that start together would stay in step for ever
_IDLE_RATE = 1e-6  # slower arrivals change nothing, but would cost the clock its precision
_MOST_STEPS = 2 * 10**6


class Measured(NamedTuple):
    """What one replica did."""

    requests: list[Request]
    weights: list[float]  # how many requests each stands for
    tokens_per_second: float


def varied(input: int, output: int, longest: int) -> Lengths:
    """Outputs a little on either side of their mean, in an order that leaves no long gaps."""
    most = min(int(_SPREAD * output), longest - input - output)
    offsets = [round(most * (n * 0.618034 % 1)) for n in range(1, 129)]
    return [(input, output + sign * offset) for offset in offsets for sign in (1, -1)]


def _in_turn(scheduler: Scheduler, lengths: Lengths, clients: int) -> Iterator[Request]:
    """Requests as they finish, when each client sends its next on getting the last one's answer."""
    shapes = itertools.cycle(lengths)
    for _ in range(clients):
        scheduler.submit(Request(0.0, *next(shapes)))
    for request in scheduler.run():
        yield request
        scheduler.submit(Request(scheduler.now, *next(shapes)))


def closed_loop(
    server: Server, lengths: Lengths, clients: int, count: int | None, least: int = 0
) -> Measured:
    """Measure `count` requests, or by default some whole rounds of them, and at least `least`."""
    rounds = max(min(ROUNDS, max(3, _ENOUGH // clients)), math.ceil(least / clients))
    measured = max(count, clients) if count else clients * rounds
    _check_work(server, lengths, measured + clients)
    finished = _in_turn(Scheduler(server), lengths, clients)
    done = list(itertools.islice((r for r in finished if r.number < measured), measured))
    later = 1.0 if count else max(1.0, (ROUNDS - 1) / (rounds - 1))
    weights = [1.0 if request.number < clients else later for request in done]
    # By Little's law, which is free of the effects of where the run is cut off.
    tokens = np.dot(weights, [request.output for request in done])
    seconds = np.dot(weights, [request.end - request.arrival for request in done])
    return Measured(done, weights, float(clients * tokens / seconds))


def capacity(server: Server, lengths: Lengths, running: int, least: int = 0) -> float:
    """The output tokens a second with a queue that never empties, over at least `least` requests.

    `running` requests fit at once.
    """
    scheduler, burst, count = Scheduler(server), running + 8, max(3 * running, 64, least)
    _check_work(server, lengths, burst + count)
    # Count from the end of one step to that of another, once the first burst has passed.
    for number, _ in enumerate(_in_turn(scheduler, lengths, 2 * running + server.ranks), start=1):
        if number <= burst:
            start, tokens = scheduler.now, scheduler.tokens
        elif number >= burst + count and scheduler.now > start:
            break
    return (scheduler.tokens - tokens) / (scheduler.now - start)


def poisson(server: Server, lengths: Lengths, rate: float, count: int, seed: int) -> Measured:
    """Requests arrive at random, and `count` of them are measured.

    A quarter as many come before them to fill the server, and after them to keep it full.
    """
    margin = count // 4
    gaps = np.random.default_rng(seed).exponential(size=count + 2 * margin)
    # Scaled to the exact rate, since near capacity a small excess would make a long queue.
    times = np.cumsum(gaps / gaps.mean() / max(rate, _IDLE_RATE)).tolist()
    measured = (r for r in at_times(server, lengths, times) if 0 <= r.number - margin < count)
    tokens = rate * float(np.mean([output for _, output in lengths]))
    return Measured(list(itertools.islice(measured, count)), [1.0] * count, tokens)


def at_times(server: Server, lengths: Lengths, times: Sequence[float]) -> Iterator[Request]:
    """Requests as they finish, when they arrive at the given times."""
    scheduler = Scheduler(server)
    _check_work(server, lengths, len(times))
    for time, shape in zip(times, itertools.cycle(lengths)):
        scheduler.submit(Request(time, *shape))
    return scheduler.run()


def _check_work(server: Server, lengths: Lengths, count: int) -> None:
    """Refuse a run that would take hours. Each step with a prompt is simulated on its own."""
    prompt = float(np.mean([input for input, _ in lengths])) - server.prefix
    if (steps := count * prompt / (server.token_budget * server.ranks)) > _MOST_STEPS:
        raise ValueError(
            f"serve: {count:,} prompts of {prompt:,.0f} tokens take {steps:,.0f} steps, above the limit of "
            f"{_MOST_STEPS:,} that can be simulated. Use a larger token_budget, or fewer requests."
        )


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
