"""The result of `fit`, for the terminal, as JSON and as a page."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from op_cost_tracer._models.families.registry import read_architecture
from op_cost_tracer._models.options import Options
from op_cost_tracer._models.sources import find_config
from op_cost_tracer._planning.frameworks import (
    Translation,
    leading_dense_layers,
    maxtext_flags,
    megatron_flags,
)
from op_cost_tracer._planning.plans import Candidate, FitResult
from op_cost_tracer._render import blocks
from op_cost_tracer._render.flags import as_flags, command
from op_cost_tracer._render.page import page
from op_cost_tracer._render.summary import (
    ROLE_NAMES,
    doubts,
    memory_need,
    notes,
    run_facts,
    step_time,
)
from op_cost_tracer._render.text import commands_text, facts, plain, render, table
from op_cost_tracer._util.units import format_bytes, format_mesh, format_seconds

_HEADERS = ["plan", "batch", "tokens/s", "step", "MFU", "headroom", "bound"]
_PAGE_HEADERS = [*_HEADERS[:-2], "memory left a device", "limited by"]


@dataclasses.dataclass(frozen=True)
class PlanView:
    """The result of `fit` for a built-in model, with what only the command knows."""

    result: FitResult
    top: int  # how many plans to show
    hardware: str  # as the user wrote it
    advice: str = ""  # if no plan fits, what would make the nearest one fit

    def text(self, *, terminal: bool = False) -> str:
        result = self.result
        warnings = [
            plain(f"Uncertain: {reason}", "bold yellow")
            for reason in doubts(self._first.report)[:1]
        ]
        if not result.plans:
            return render(
                [*warnings, plain(self.verdict()), *map(plain, result.notes)], terminal=terminal
            )
        parts: list[Any] = [
            *warnings,
            plain(self.verdict(), "bold"),
            table(_HEADERS, self._rows()),
            facts([*self._facts(), *(("note", note) for note in self._notes())]),
        ]
        commands = self._commands(self._first)[::-1]  # the one to paste comes last
        return render(parts, terminal=terminal) + commands_text(commands, terminal=terminal)

    def _rows(self) -> list[list[str]]:
        return [
            [
                _describe(candidate),
                f"{candidate.plan.batch:,}"
                + f"/{candidate.plan.accumulate}" * (candidate.plan.accumulate > 1),
                f"{candidate.throughput:,.0f}",
                format_seconds(candidate.estimate.seconds),
                f"{candidate.estimate.mfu:.0%}",
                format_bytes(candidate.estimate.headroom),
                candidate.estimate.bound.replace("communication", "comm."),
            ]
            for candidate in self.result.plans[: self.top]
        ]

    def html(self, words: Sequence[str] = ()) -> str:
        """`words` are the command that makes this page."""
        first, shown = self._first, self.result.plans[: self.top]
        points = [
            blocks.Point(
                c.report.peak_memory,
                c.throughput,
                f"{_describe(c)}, {_batch(c)}",
                "other plans" if c is not first else "chosen plan" if shown else "nearest plan",
            )
            for c in shown or [first]
        ]
        capacity = first.report.peak_memory + first.estimate.headroom, "memory less the reserve"
        axes = "peak memory of the fullest device", "tokens/s, all devices"
        reasons, title = (
            doubts(first.report),
            f"Plans for {first.report.settings['model']}, {first.report.mode}",
        )
        tone = "uncertain" if reasons else "fits" if shown else "fails"
        verdict, facts_of_first = self.verdict(), []
        if shown:
            verdict = (
                f"The fastest plan found on {first.report.devices:,} × {first.estimate.hardware} is "
                f"{_describe(first)}, at {first.throughput:,.0f} tokens/s."
            )
            facts_of_first = [
                ("batch", _batch(first)),
                ("step time", step_time(first.estimate)),
                (
                    "peak memory",
                    f"{memory_need(first.report.peak_memory, first.estimate)} a device",
                ),
                *run_facts(first.report),
            ]
            if fewest := self.result.fewest_devices:
                facts_of_first.append(("fewest devices that fit", f"{fewest:,}"))
        if reasons:
            verdict = f"Uncertain: {reasons[0]} On that basis: {verdict}"
        return page(
            title,
            [
                blocks.summary(title, verdict, tone, facts_of_first, reasons),
                blocks.scatter(
                    "tradeoff",
                    "Throughput and memory",
                    *axes,
                    points,
                    x_kind="bytes",
                    limit=capacity,
                    from_zero=False,  # good plans are close together
                ),
                blocks.text_table(
                    "plans",
                    "Plans that fit, fastest first",
                    _PAGE_HEADERS,
                    self._rows(),
                    narrow=("batch", "tokens/s", "memory left a device"),
                )
                if shown
                else None,
                blocks.commands([*self._commands(first), ("To make this page again:", words)]),
                blocks.notes(self._notes()),
            ],
        )

    def json(self) -> str:
        def entry(candidate: Candidate) -> dict[str, Any]:
            names: tuple[str, ...] = (
                "seconds",
                "tokens_per_second",
                "mfu",
                "fits",
                "headroom",
                "reserved_bytes",
                "bound",
            )
            names += "seconds_range", "bubble_seconds", "days", "device_hours", "cost"
            return {
                **dataclasses.asdict(candidate.plan),
                **{name: getattr(candidate.estimate, name) for name in names},
                "peak_memory": candidate.report.peak_memory,
                "devices": candidate.report.devices,
                "command": " ".join(command("report", candidate.report.settings, self.hardware)),
            }

        result = self.result
        data = {
            "version": 1,
            "plans": [entry(candidate) for candidate in result.plans[: self.top]],
            "nearest": result.nearest and entry(result.nearest),
            "fewest_devices": result.fewest_devices,
            "doubts": doubts(self._first.report),
            "notes": result.notes,
            "frameworks": {
                name: found._asdict() for name, found in _translations(self._first).items()
            },
        }
        return json.dumps(data, indent=2) + "\n"

    @property
    def _first(self) -> Candidate:
        return self.result.nearest or self.result.plans[0]

    def _facts(self) -> list[tuple[str, str]]:
        estimate = self._first.estimate
        return [("first plan", step_time(estimate) + " a step"), *run_facts(self._first.report)]

    def _notes(self) -> list[str]:
        split = ["A batch of B/N is B sequences in N micro-batches."] * any(
            c.plan.accumulate > 1 for c in self.result.plans
        )
        return [*split, *self.result.notes, *notes(self._first.report)]

    def _commands(self, candidate: Candidate) -> list[tuple[str, list[str]]]:
        """Titled commands. The first reproduces the plan's report."""
        title = f"To see the {'first' if self.result.plans else 'nearest'} plan:"
        found = [(title, command("report", candidate.report.settings, self.hardware))]
        for name, (flags, gaps) in _translations(candidate).items():
            found.append(
                (
                    f"For {name}"
                    + ((gaps and f", which these flags leave without {' or '.join(gaps)}") or "")
                    + ":",
                    flags,
                )
            )
        return found

    def verdict(self) -> str:
        result, first = self.result, self._first
        machines = f"{first.report.devices:,} × {first.estimate.hardware}"
        if result.plans:
            fewest = f"The fewest devices that fit: {result.fewest_devices}. " * bool(
                result.fewest_devices
            )
            shown = f"{min(self.top, len(result.plans))} of {len(result.plans)}"
            reserve = f"{format_bytes(first.estimate.reserved_bytes)} reserved on each"
            return f"{fewest}Plans that fit on {machines} with {reserve}, fastest first ({shown})"
        remedy = (
            f"The fewest devices that fit: {result.fewest_devices}."
            if result.fewest_devices
            else "More devices would not help: shorten the sequence, or take a smaller batch."
        )
        roles = first.report.memory_by_role
        role = max(roles, key=roles.__getitem__)
        flags = as_flags({k: v for k, v in first.report.settings.items() if k != "model"})
        return (
            f"No plan fits on {machines}. The nearest ({' '.join(flags)}) needs "
            f"{memory_need(first.report.peak_memory, first.estimate)} a device, which is "
            f"{format_bytes(-first.estimate.headroom)} too much. {remedy} The largest part is "
            f"{ROLE_NAMES.get(role, role)}, at {format_bytes(roles[role])}. {self.advice}"
        ).strip()


def _batch(candidate: Candidate) -> str:
    plan = candidate.plan
    parts = f" in {plan.accumulate:,} micro-batches" if plan.accumulate > 1 else ""
    return f"{plan.batch:,} sequence{'s' * (plan.batch > 1)}{parts}"


def _describe(candidate: Candidate) -> str:
    plan = candidate.plan
    words = [
        format_mesh(plan.mesh) or "one device",
        f"remat={plan.remat}" * (plan.remat != "none"),
        f"zero={plan.zero}" * (plan.zero > 0),
        plan.schedule * (plan.schedule != "1f1b"),
        f"interleave={plan.interleave}" * (plan.interleave > 1),
        f"experts-over={','.join(plan.experts_over)}" * bool(plan.experts_over),
    ]
    return " ".join(filter(None, words))


def _translations(candidate: Candidate) -> Mapping[str, Translation]:
    report, settings = candidate.report, dict(candidate.report.settings)
    if report.mode != "train" or report.hardware is None:
        return {}
    name, config = find_config(settings.pop("model"))
    arch, options = read_architecture(config, name), Options(**settings)
    sizes = len(arch.layers), options.length(arch.positions)
    dense = leading_dense_layers(arch)
    found = {"MaxText": maxtext_flags(options, *sizes, report.hardware, dense_layers=dense)}
    if report.hardware.platform != "tpu":
        found["Megatron-LM"] = megatron_flags(options, *sizes, has_experts=arch.has_experts)
    return found
