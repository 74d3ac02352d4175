"""The result of `fit` for a built-in model, as blocks and as JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from op_cost_tracer._options.declare import defaults_of
from op_cost_tracer._options.model import Options
from op_cost_tracer._render import blocks, summary
from op_cost_tracer._render.blocks import Blocks
from op_cost_tracer._render.flags import as_flags, command
from op_cost_tracer._timing.estimate import Estimate, TimedStep
from op_cost_tracer._util.units import format_bytes, format_mesh, format_seconds

_HEADERS = ["plan", "batch", "tokens/s", "step", "MFU", "headroom", "bound"]
_IN_JSON = ["seconds", "tokens_per_second", "mfu", "fits", "headroom", "reserved_bytes", "bound"]
_IN_JSON += ["seconds_range", "bubble_seconds", "days", "device_hours", "cost"]


@dataclass(frozen=True, kw_only=True)
class PlanView:
    """A `FitResult`, with what only the command knows."""

    # Those that are shown, or else the nearest, each with its `Plan` as a dict.
    candidates: Sequence[tuple[dict[str, Any], TimedStep, Estimate]]
    count: int  # of all the plans that fit
    fewest_devices: int | None
    notes: Sequence[str]
    hardware: str  # as the user wrote it
    frameworks: Mapping[str, tuple[list[str], list[str]]]  # the first's flags, and what they lack
    advice: str = ""  # if no plan fits, what would make the nearest one fit

    def verdict(self) -> str:
        plan, report, estimate = self.candidates[0]
        machines = f"{report.devices:,} × {estimate.hardware}"
        need = summary.memory_need(report.peak_memory, estimate)
        fewest = (
            f" The fewest devices that fit: {self.fewest_devices}." if self.fewest_devices else ""
        )
        if self.count:
            return (
                f"The fastest plan found on {machines} is {_describe(plan)}, at "
                f"{estimate.tokens_per_second:,.0f} tokens/s under {report.software.name}, in {need}.{fewest}"
            )
        flags = as_flags({k: v for k, v in report.settings.items() if k != "model"})
        remedy = (
            fewest or " More devices would not help: shorten the sequence, or take a smaller batch."
        )
        return (
            f"No plan fits on {machines}. The nearest ({' '.join(flags)}) needs {need} a device, "
            f"which is {format_bytes(-estimate.headroom)} too much.{remedy} {summary.largest_part(report)} {self.advice}"
        ).strip()

    def blocks(self) -> Blocks:
        first, report, estimate = self.candidates[0]
        facts = {
            "batch": _batch(first),
            "step time": summary.step_time(estimate),
            **summary.run_facts(report),
        }
        heading = blocks.summary(
            f"Plans for {report.settings['model']}, {report.mode}",
            blocks.uncertain(self.verdict(), summary.doubts(report)),
            "fits" if self.count else "fails",
            facts if self.count else {},
            summary.doubts(report),
        )
        chosen = "chosen plan" if self.count else "nearest plan"
        points = [
            blocks.Point(
                own.peak_memory,
                timed.tokens_per_second or 0.0,
                f"{_describe(plan)}, {_batch(plan)}",
                chosen if plan is first else "other plans",
            )
            for plan, own, timed in self.candidates
        ]
        chart = blocks.scatter(
            "tradeoff",
            "Throughput and memory",
            "peak memory of the fullest device",
            "tokens/s, all devices",
            points,
            x_kind="bytes",
            limit=(report.peak_memory + estimate.headroom, "memory less the reserve"),
            from_zero=False,  # good plans are close together
        )
        split = any(plan["accumulate"] > 1 for plan, _, _ in self.candidates)
        table = blocks.text_table(
            "plans",
            f"Plans that fit on {report.devices:,} × {estimate.hardware}, fastest first "
            f"({len(self.candidates)} of {self.count})",
            _HEADERS,
            [_row(plan, timed) for plan, _, timed in self.candidates],
            narrow=("batch", "tokens/s", "headroom"),
            hint="A batch of B/N is B sequences in N micro-batches." if split else "",
            caption=True,
        )
        ending = (
            blocks.notes([*self.notes, *summary.notes(report)]),
            blocks.commands(self._commands()),
        )
        return [heading, chart, table if self.count else None, *ending]

    def _commands(self) -> list[tuple[str, list[str]]]:
        """The one to paste comes last."""
        found = []
        for name, (flags, gaps) in self.frameworks.items() if self.count else ():
            without = f", which these flags leave without {' or '.join(gaps)}" if gaps else ""
            found.append((f"For {name}{without}:", flags))
        words = command("report", self.candidates[0][1].settings, self.hardware)
        return [*found, (f"To see the {'first' if self.count else 'nearest'} plan:", words)]

    def json(self) -> str:
        entries = [
            {
                **plan,
                **{name: getattr(estimate, name) for name in _IN_JSON},
                "peak_memory": report.peak_memory,
                "devices": report.devices,
                "command": " ".join(command("report", report.settings, self.hardware)),
            }
            for plan, report, estimate in self.candidates
        ]
        data = {
            "version": 1,
            "plans": entries if self.count else [],
            "nearest": None if self.count else entries[0],
            "fewest_devices": self.fewest_devices,
            "doubts": summary.doubts(self.candidates[0][1]),
            "notes": self.notes,
            "frameworks": {
                name: {"flags": flags, "gaps": gaps}
                for name, (flags, gaps) in self.frameworks.items()
            },
        }
        return json.dumps(data, indent=2) + "\n"


def _row(plan: dict[str, Any], estimate: Estimate) -> list[str]:
    return [
        _describe(plan),
        f"{plan['batch']:,}" + (f"/{plan['accumulate']}" if plan["accumulate"] > 1 else ""),
        f"{estimate.tokens_per_second:,.0f}",
        format_seconds(estimate.seconds),
        f"{estimate.mfu:.0%}",
        format_bytes(estimate.headroom),
        estimate.bound.replace("communication", "comm."),
    ]


def _batch(plan: dict[str, Any]) -> str:
    parts = f" in {plan['accumulate']:,} micro-batches" if plan["accumulate"] > 1 else ""
    return f"{plan['batch']:,} {'sequences' if plan['batch'] > 1 else 'sequence'}{parts}"


def _describe(plan: dict[str, Any]) -> str:
    """Such as "pp=2,dp=4 zero=1 interleave=8"."""
    names = ("remat", "zero", "schedule", "interleave", "experts_over")
    flags = as_flags(
        {name: plan[name] for name in names if plan[name] != defaults_of(Options)[name]}
    )
    words = (flag[2:].replace(" ", "=").removeprefix("schedule=") for flag in flags)
    return " ".join([format_mesh(plan["mesh"]) or "one device", *words])
