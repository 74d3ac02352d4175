"""The results of `serve` and `plan_serving`, for the terminal and as pages."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from op_cost_tracer._render import blocks
from op_cost_tracer._render.flags import command, quoted
from op_cost_tracer._render.page import page
from op_cost_tracer._render.text import commands_text, facts, plain, render, table
from op_cost_tracer._serving.figures import LATENCIES, PERCENTILES, Figures
from op_cost_tracer._util.units import format_amount, format_bytes, format_mesh, format_seconds

_MOST_ROWS = 10


def _title(figures: Figures) -> str:
    given = figures.settings
    lengths = (
        f"{given['input']:,} tokens in and {given['output']:,} out"
        if "input" in given
        else "requests from a log"
    )
    return f"{given['model']} on {figures.hardware} under {given.get('engine', 'vllm')}, {lengths}"


def _mesh(figures: Figures) -> str:
    return (format_mesh(figures.mesh) or "one device") + " (whole experts)" * (
        "experts_over" in figures.settings
    )


def _verdict(figures: Figures) -> str:
    warning = f"Uncertain: {figures.doubts[0]} On that basis: " if figures.doubts else ""
    then = f", then one every {format_seconds(figures.time_per_token)}" * bool(
        figures.time_per_token
    )
    return (
        f"{warning}The first token comes after {format_seconds(figures.time_to_first_token)}{then}, "
        f"at {format_amount(figures.tokens_per_second)} tokens/s in all."
    )


def _facts(figures: Figures) -> list[tuple[str, str]]:
    each, cost = (
        format_amount(figures.tokens_per_second / figures.devices),
        figures.cost_per_million_tokens,
    )
    pairs = [
        ("devices", f"{figures.devices:,} ({_mesh(figures)})" if figures.devices > 1 else "1"),
        ("output tokens/s", f"{format_amount(figures.tokens_per_second)} ({each} a device)"),
        (
            "requests/s",
            f"{format_amount(figures.requests_per_second)}, with {format_amount(figures.concurrency)} in the server",
        ),
        ("most requests", f"{figures.max_concurrency:,} at once, limited by {figures.limited_by}"),
        (
            "memory a device",
            f"weights {format_bytes(figures.weight_bytes)}, room for KV cache {format_bytes(figures.cache_bytes)}"
            + (
                f", reserved {format_bytes(figures.reserved_bytes)}"
                if figures.reserved_bytes
                else ""
            ),
        ),
        ("preemptions", f"{figures.preemptions:.2g} a request" if figures.preemptions else ""),
        ("cost", f"{format_amount(cost)} a million output tokens" if cost else ""),
    ]
    return [(name, value) for name, value in pairs if value]


_LATENCY_HEADERS = ["latency", "mean", *(f"p{rank}" for rank in PERCENTILES)]


def _latency_rows(figures: Figures) -> list[list[str]]:
    return [
        [title, *map(format_seconds, [getattr(figures, name), *figures.percentiles[name].values()])]
        for name, title in LATENCIES.items()
    ]


def _commands(figures: Figures) -> list[tuple[str, list[str]]]:
    replicas = figures.mesh.get("dp", 1)
    separate = replicas > 1 and f"--data-parallel-size {replicas}" not in figures.vllm_flags
    separate |= replicas > 1 and "ep" in figures.mesh
    return [
        (
            f"To run it with vLLM, start {replicas:,} of these:"
            if separate
            else "To run it with vLLM:",
            [f"vllm serve {quoted(figures.settings['model'])}", *figures.vllm_flags],
        ),
        ("To see these figures:", command("serve", figures.settings, figures.hardware)),
    ]


def _notes(figures: Figures) -> list[str]:
    return [*figures.doubts, *figures.assumptions]


def serving_text(figures: Figures, *, terminal: bool = False) -> str:
    heading = [
        plain(_title(figures), "bold"),
        plain(_verdict(figures), "bold yellow" if figures.doubts else "bold green"),
    ]
    parts: list[Any] = [
        *(heading[::-1] if figures.doubts else heading),
        table(_LATENCY_HEADERS, _latency_rows(figures)),
        facts([*_facts(figures), *(("note", note) for note in _notes(figures))]),
    ]
    return render(parts, terminal=terminal) + commands_text(
        _commands(figures)[:1], terminal=terminal
    )


def _details(figures: Figures) -> list[blocks.Block | None]:
    return [
        blocks.text_table(
            "latency",
            "Latency",
            _LATENCY_HEADERS,
            _latency_rows(figures),
            narrow=("mean", "p90", "p99"),
        ),
        blocks.commands(_commands(figures)),
    ]


def serving_page(figures: Figures) -> str:
    summary = blocks.summary(
        _title(figures),
        _verdict(figures),
        "uncertain" if figures.doubts else "fits",
        _facts(figures),
        figures.doubts,
    )
    return page(_title(figures), [summary, *_details(figures), blocks.notes(figures.assumptions)])


_PLAN_HEADERS = ["mesh", "devices", "requests", "TTFT", "TPOT", "tokens/s/device"]


def _plan_table(plans: Sequence[Figures]) -> tuple[list[str], list[list[str]]]:
    rows = [
        [
            _mesh(plan),
            f"{plan.devices:,}",
            format_amount(plan.concurrency),
            format_seconds(plan.time_to_first_token),
            format_seconds(plan.time_per_token),
            format_amount(plan.tokens_per_second / plan.devices),
            *(
                [format_amount(plan.cost_per_million_tokens)]
                if plan.cost_per_million_tokens
                else []
            ),
        ]
        for plan in plans
    ]
    return [*_PLAN_HEADERS, "cost/M"][: len(rows[0])], rows


def _plan_verdict(best: Figures) -> str:
    warning = f"Uncertain: {best.doubts[0]} On that basis: " if best.doubts else ""
    if rate := best.settings.get("rate"):
        return f"{warning}{rate:g} requests a second need {best.devices:,} × {best.hardware}, as {_mesh(best)}."
    if "concurrency" not in best.settings:
        return (
            f"{warning}The log is served by {best.devices:,} × {best.hardware}, as {_mesh(best)}."
        )
    return (
        f"{warning}The best is {_mesh(best)} with {best.settings['concurrency']:,} requests at once: "
        f"{format_amount(best.tokens_per_second)} tokens/s, or {format_amount(best.requests_per_second)} requests/s."
    )


def plans_text(
    plans: Sequence[Figures], failure: str | None, notes: Sequence[str], *, terminal: bool = False
) -> str:
    if not plans:
        return render(
            [plain(failure or "", "bold red"), facts(("note", note) for note in notes)],
            terminal=terminal,
        )
    best = plans[0]
    parts: list[Any] = [
        plain(_plan_verdict(best), "bold"),
        table(*_plan_table(plans[:_MOST_ROWS])),
        facts(("note", note) for note in (*notes, *_notes(best))),
    ]
    return render(parts, terminal=terminal) + commands_text(_commands(best), terminal=terminal)


def frontier(points: Sequence[tuple[float, float]]) -> set[int]:
    """The positions of the points that no other beats on both axes."""
    found, highest = set(), -math.inf
    for index in sorted(range(len(points)), key=points.__getitem__, reverse=True):
        if points[index][1] > highest:
            found.add(index)
            highest = points[index][1]
    return found


def plans_page(
    plans: Sequence[Figures], tried: Sequence[Figures], failure: str | None, notes: Sequence[str]
) -> str:
    # With one token an answer, a user's speed is that of the first.
    places = [
        (1 / (f.time_per_token or f.time_to_first_token), f.tokens_per_second / f.devices)
        for f in tried
    ]
    best = frontier(places)
    points = [
        blocks.Point(
            *place,
            label=f"{_mesh(f)}, {format_amount(f.concurrency)} requests at once: TTFT {format_seconds(f.time_to_first_token)}, TPOT {format_seconds(f.time_per_token)}",
            group="chosen plan"
            if plans and f is plans[0]
            else "frontier"
            if number in best
            else "other loads",
            on_line=number in best,
        )
        for number, (f, place) in enumerate(zip(tried, places, strict=True))
    ]
    chart = blocks.scatter(
        "frontier",
        "Throughput against each user's speed",
        "tokens/s for each user",
        "tokens/s for each device",
        points,
    )
    title = _title(tried[0])
    if not plans:
        return page(
            title, [blocks.summary(title, failure, "fails", [], []), chart, blocks.notes(notes)]
        )
    first = plans[0]
    summary = blocks.summary(
        title,
        _plan_verdict(first),
        "uncertain" if first.doubts else "fits",
        _facts(first),
        first.doubts,
    )
    ranked = blocks.text_table(
        "plans",
        "Plans that meet the limits",
        *_plan_table(plans),
        narrow=("TPOT", "tokens/s/device"),
    )
    return page(
        title,
        [summary, chart, ranked, *_details(first), blocks.notes([*notes, *first.assumptions])],
    )
