"""Compare two reports."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from op_cost_tracer._graph.cost import Cost
from op_cost_tracer._hardware.profile import built_in
from op_cost_tracer._options.presets import PRESETS
from op_cost_tracer._render import blocks
from op_cost_tracer._render.blocks import Blocks
from op_cost_tracer._render.flags import as_flags
from op_cost_tracer._render.layer_tree import layer_tree
from op_cost_tracer._timing.estimate import TimedStep, estimate
from op_cost_tracer._util.units import format_bytes, format_count, format_seconds

_MAX_ROWS = 30


class Change(NamedTuple):
    """One figure of a step in two reports. `show` formats it."""

    name: str
    old: float
    new: float
    show: Callable[[float], str]

    @property
    def percent(self) -> float:
        return _percent(self.old, self.new)


def _percent(old: float, new: float) -> float:
    return 100 * (new - old) / old if old else math.inf if new else 0.0


def _signed(old: float, new: float) -> str:
    if old == new:
        return ""
    if not old:
        return "new"
    percent = _percent(old, new)
    return f"{percent:+,.1f}%" if abs(percent) >= 0.05 else f"{'+' if new > old else '-'}<0.1%"


def changes(old: TimedStep, new: TimedStep) -> list[Change]:
    """The figures of the whole step, on which a budget is set."""
    before, after = old.total, new.total
    found = [
        Change("FLOPs", before.flops, after.flops, format_count),
        Change("bytes moved", before.bytes_moved, after.bytes_moved, format_bytes),
        Change("bytes sent", before.comm_bytes, after.comm_bytes, format_bytes),
        Change("peak memory", old.peak_memory, new.peak_memory, format_bytes),
    ]
    assert old.estimate and new.estimate
    return [*found, Change("step time", old.estimate.seconds, new.estimate.seconds, format_seconds)]


def timed_alike(old: TimedStep, new: TimedStep) -> tuple[TimedStep, TimedStep]:
    """Both reports with new estimates, so that a newer time model or profile is no regression.

    Each is timed on its own hardware, or else on the other's, or else on an H100.
    """
    after = new.hardware or old.hardware or built_in("h100-sxm")
    before = old.hardware or after
    if old._built_in and new._built_in and before.name == after.name:
        before = after
    return (
        dataclasses.replace(old, hardware=before, estimate=estimate(old, before, None)),
        dataclasses.replace(new, hardware=after, estimate=estimate(new, after, None)),
    )


def failures(old: TimedStep, new: TimedStep, budget: float, *, on_a_device: bool) -> list[str]:
    """Why a budget of this percentage is not met. `on_a_device` is whether the user chose one."""
    found = [
        f"Over the budget of {budget:g}%: {c.name} went from {c.show(c.old)} to {c.show(c.new)}."
        for c in changes(old, new)
        if c.percent > budget
    ]
    assert old.estimate and new.estimate
    if on_a_device and old.estimate.fits and not new.estimate.fits:
        excess = format_bytes(-new.estimate.headroom)
        found.insert(0, f"The step no longer fits on {new.estimate.hardware}, by {excess}.")
    # A preset's doubts are about the model itself, which is then the same on both sides.
    same_preset = old.mode and old.settings.get("model") == new.settings.get("model") in PRESETS
    for doubt in dict.fromkeys([*old.doubts, *new.doubts]):
        if not (same_preset and doubt in old.doubts and doubt in new.doubts):
            found.append(f"A doubt could hide a change: {doubt}")
    return found


_METRICS = {"flops": "FLOPs", "bytes_moved": "moved", "comm_bytes": "sent"}


def _changed_layers(
    old: TimedStep, new: TimedStep, *, grouped: bool = False
) -> dict[str, list[list[int]]]:
    """The old and the new count of each metric, most changed first. A layer includes its children.

    Numbered layers are grouped only if there are too many changes to list.
    """
    before, after = (
        {n.path: n.cost for n in layer_tree(r, grouped=grouped).descendants()} for r in (old, new)
    )
    pairs = {
        layer: [
            [getattr(side.get(layer, Cost()), name) for side in (before, after)]
            for name in _METRICS
        ]
        for layer in before | after
    }
    scales = [max(1, getattr(old.total, name), getattr(new.total, name)) for name in _METRICS]

    def weight(layer: str) -> float:
        return sum(abs(b - a) / scale for (a, b), scale in zip(pairs[layer], scales, strict=True))

    changed = sorted(filter(weight, pairs), key=weight, reverse=True)
    # Work that only moved between numbered layers would vanish in their sum.
    too_many = len(changed) > _MAX_ROWS and not grouped
    sums = _changed_layers(old, new, grouped=True) if too_many else {}
    return sums or {layer: pairs[layer] for layer in changed}


def _sides(old: TimedStep, new: TimedStep) -> dict[str, str]:
    def describe(report: TimedStep) -> str:
        in_name = ("model", "mode", "batch", "seq")
        flags = as_flags({k: v for k, v in report.settings.items() if k not in in_name})
        assert report.estimate
        fit = "fits" if report.estimate.fits else "does not fit"
        name = f"{report.name}, with {' '.join(flags)}" if flags else report.name
        return f"{name}, on {report.estimate.hardware}, where it {fit}"

    doubts = " ".join(dict.fromkeys([*old.doubts, *new.doubts]))
    return {"old": describe(old), "new": describe(new), "doubt": doubts}


def diff_blocks(old: TimedStep, new: TimedStep, reasons: Sequence[str] = ()) -> Blocks:
    """The reports come from `timed_alike`. `reasons` says why a budget is not met."""
    sharded, totals = max(old.devices, new.devices) > 1, changes(old, new)
    whose = {"peak memory": ", one device", "step time": ""}
    step_rows = [
        [
            c.name + (whose.get(c.name, ", all devices") if sharded else ""),
            c.show(c.old),
            c.show(c.new),
            _signed(c.old, c.new),
        ]
        for c in totals
    ]
    rows = [
        [layer, *map(format_count, pairs[0]), *(_signed(*pair) for pair in pairs)]
        for layer, pairs in _changed_layers(old, new).items()
    ]
    hint = "A layer includes those under it." if rows else "No layer changed."
    if sharded and rows:
        hint += " FLOPs and bytes are totals over all devices."
    if len(rows) > _MAX_ROWS:
        hint += f" {len(rows) - _MAX_ROWS:,} more are not shown."
    largest = max(totals, key=lambda change: abs(change.percent))
    moved = "The step's totals are the same."
    if largest.percent:
        moved = f"The largest change is in {largest.name}: {_signed(largest.old, largest.new)}."
    tone = "fails" if reasons else ""
    step_headers = ["step", "old", "new", "change"]
    headers = ["layer", "old FLOPs", "new FLOPs", *_METRICS.values()]
    return [
        blocks.summary("What changed", " ".join(reasons) or moved, tone, _sides(old, new)),
        blocks.text_table("step", "The whole step", step_headers, step_rows, narrow=step_headers),
        blocks.text_table(
            "layers",
            "Layers, most changed first",
            headers,
            rows[:_MAX_ROWS],
            narrow=("FLOPs", "moved"),
            hint=hint,
        ),
    ]
