"""A report as blocks."""

from __future__ import annotations

from collections import Counter, defaultdict
from heapq import nlargest
from typing import Any

from op_cost_tracer._render import blocks
from op_cost_tracer._render.blocks import Block, Blocks, Column
from op_cost_tracer._render.flags import command
from op_cost_tracer._render.layer_tree import LayerNode, explain_tree, layer_tree
from op_cost_tracer._render.memory_block import buffers_block, memory_block
from op_cost_tracer._render.schedule_block import schedule_block
from op_cost_tracer._render.summary import doubts, headline, notes, verdict
from op_cost_tracer._timing.estimate import TimedStep
from op_cost_tracer._timing.kernels import Times, peak
from op_cost_tracer._timing.timeline import PredictedTimeline
from op_cost_tracer._util.units import format_bytes, format_count, format_seconds

_MAX_DOTS, _MAX_ROWS = 300, 24


def table_blocks(report: TimedStep, by: str = "layer") -> Blocks:
    """For the terminal, which shows the largest rows by one label in place of the charts."""
    return [
        _summary(report, ""),
        _largest_rows(report, by),
        _collectives(report, _timeline(report)),
        blocks.notes(notes(report)),
    ]


def page_blocks(report: TimedStep) -> Blocks:
    hardware, root = report.hardware, layer_tree(report)
    timeline = _timeline(report)
    memory = [memory_block(report), buffers_block(report)] if report.peak_memory else []
    time = [
        _layers(report, root) if report._ops else None,
        schedule_block(timeline, report._step.micro_batches) if timeline else None,
        _roofline(report, timeline, root),
        _collectives(report, timeline),
    ]
    words = command("report", report.settings, hardware.name if hardware else None)
    return [
        _summary(report, "Name the hardware to see the time, and whether the step fits."),
        # Whichever explains the verdict comes first.
        *([*memory, *time] if report.estimate and not report.estimate.fits else [*time, *memory]),
        blocks.notes(notes(report)),
        blocks.commands([("To make this page again:", words and [*words, "-o report.html"])]),
    ]


def _timeline(report: TimedStep) -> PredictedTimeline | None:
    return PredictedTimeline(report, report.hardware, report.software) if report.hardware else None


def _summary(report: TimedStep, with_no_verdict: str) -> Block:
    tone = ("fits" if report.estimate.fits else "fails") if report.estimate else ""
    sentence = verdict(report) or with_no_verdict
    return blocks.summary(report.name, sentence, tone, headline(report), doubts(report))


def _largest_rows(report: TimedStep, by: str) -> Block:
    """By layer, a row includes those whose names continue its own."""
    total, timed = report.total, report.estimate is not None and by == "layer"
    if by == "layer":
        whole = layer_tree(report)
        nodes = list(whole.descendants())
    else:
        whole = LayerNode("", "", total)
        nodes = [LayerNode(key, key, cost) for key, cost in report.by(by).items()]

    def weight(node: LayerNode) -> float:
        flops, moved = node.cost.flops / max(total.flops, 1), node.cost.bytes_moved
        return node.times.seconds if timed else flops + moved / max(total.bytes_moved, 1)

    def cells(name: str, node: LayerNode) -> dict[str, str]:
        cost, times = node.cost, node.times
        row = {by: name, "FLOPs": format_count(cost.flops)}
        row["share"] = f"{cost.flops / max(total.flops, 1):.1%}"
        row["moved"] = format_bytes(cost.bytes_moved)
        if total.comm_bytes:
            row["sent"] = format_bytes(cost.comm_bytes) if cost.comm_bytes else ""
        if timed:
            row["time"] = format_seconds(times.seconds)
            row["bound"] = times.bound.replace("communication", "comm.") if times.seconds else ""
        return row

    # A parent weighs at least as much as its child and comes before it, so it is always kept too.
    shown = {id(node) for node in nlargest(_MAX_ROWS, nodes, weight)}
    rows = [cells(node.path, node) for node in nodes if id(node) in shown] + [cells("total", whole)]
    hints = [explain_tree(report, whole)] if by == "layer" else []
    if report.devices > 1:
        hints.append(f"FLOPs and bytes are totals over all {report.devices:,} devices.")
    if len(nodes) > _MAX_ROWS:
        hints.append(f"{len(nodes) - _MAX_ROWS:,} smaller rows are not shown.")
    values = [list(row.values()) for row in rows]
    return blocks.text_table(by, "", list(rows[0]), values, hint=" ".join(hints).strip())


def _label(node: LayerNode) -> str:
    if node.repeats == 1:
        return node.name
    return f"all {node.repeats:,}" if node.name == "*" else f"{node.name} (all {node.repeats:,})"


def _layers(report: TimedStep, root: LayerNode) -> Block:
    def data(node: LayerNode) -> dict[str, Any]:
        return {
            "label": _label(node),
            "name": node.path,
            "flops": node.cost.flops,
            "bytes": node.cost.bytes_moved,
            "sent": node.cost.comm_bytes,
            "time": node.times.seconds,
            "bound": node.times.bound if node.times.seconds else "",
            "children": list(map(data, node.children.values())),
        }

    timed, whose = report.estimate is not None, ", all devices" if report.devices > 1 else ""
    columns = [Column("name", "layer")]
    metrics = {"flops": f"FLOPs{whose}", "bytes": f"Bytes moved{whose}"}
    if timed:
        metrics = {"time": "Time", **metrics}
        columns += [Column("time", "time", "time"), Column("share", "of the step", "share", False)]
    columns.append(Column("flops", f"FLOPs{whose}", "flops", narrow=not timed))
    columns.append(Column("bytes", f"bytes moved{whose}", "bytes"))
    if report.collectives:
        columns.append(Column("sent", f"bytes sent{whose}", "bytes", narrow=False))
    if timed:
        columns.append(Column("bound", "limited by", narrow=False))
    columns_data = [column._asdict() for column in columns]
    return {
        "type": "layers",
        "root": data(root),
        "metrics": metrics,
        "columns": columns_data,
        "hint": explain_tree(report, root),
    }


def _roofline(report: TimedStep, timeline: PredictedTimeline | None, root: LayerNode) -> Block:
    """One dot for all the kernels that do the same work, with the time of each of their layers."""
    paths = {layer: node.path for node in root.descendants() for layer in node.layers}
    layer_seconds = {node.path: node.times.seconds for node in root.descendants()}
    dots: dict[tuple[Any, ...], dict[str, Any]] = {}
    kernels = timeline.kernels if timeline else [(row, Times()) for row in report._step.rows()[0]]
    for row, times in kernels:
        if (flops := row.matmul_flops + row.other_flops) and row.bytes_moved and row.runs:
            sizes = {"flops": flops, "bytes": row.bytes_moved, "matmul": bool(row.matmul_flops)}
            dot = dots.setdefault(
                tuple(sizes.values()), sizes | {"runs": 0, "time": 0.0, "layers": Counter()}
            )
            dot["runs"] += row.runs
            dot["time"] += times.seconds - times.communication
            dot["layers"][paths.get(row.layer, row.layer)] += times.seconds - times.communication
    largest = nlargest(_MAX_DOTS, dots.values(), lambda d: (d["time"], d["runs"] * d["flops"]))
    roof = None
    if (hardware := report.hardware) is not None:
        dtype = max(report._useful_flops, key=report._useful_flops.__getitem__, default="float32")
        roof = {
            "dtype": dtype,
            "flops": peak(hardware.matmul, dtype),
            "bytes": hardware.memory_bandwidth,
        }
    for dot in largest:
        dot["layers"] = [
            (path, seconds, layer_seconds.get(path, seconds))
            for path, seconds in dot["layers"].most_common()
        ]
    hint = "A dot is all the kernels of one size."
    if roof:
        hint += " Under the slope, memory limits them; under the flat part, compute does."
        hint += " The rest of a layer's share is its other kernels, and its waits for transfers."
    return {
        "type": "roofline",
        "hint": hint,
        "dots": largest,
        "roof": roof,
        "seconds": timeline.seconds if timeline else 0.0,
        "half": bool(report.collectives),
    }


def _collectives(report: TimedStep, timeline: PredictedTimeline | None) -> Block | None:
    rows = timeline.collectives if timeline else [(row, 0.0, 0.0) for row in report.collectives]
    groups: dict[tuple[str, str], list[Any]] = defaultdict(list)
    for row, seconds, exposed in rows:
        is_send = row.layer == "pipeline" and report._step.send
        name = "sends between stages, and the bubble" if is_send else row.op
        groups[name, ",".join(row.axes)].append((row.runs, row.bytes, seconds, exposed))
    headers = ["collective", "axes", "runs", "sent by each"]
    headers += ["on the links", "waited for"] if timeline else []
    cells = []
    for key, entries in groups.items():
        runs, size, *times = map(sum, zip(*entries, strict=True))
        cells.append(
            [*key, f"{runs:,}", format_bytes(size), *map(format_seconds, times)][: len(headers)]
        )
    narrow = ("axes", "sent by each", "waited for")
    table = blocks.text_table(
        "collectives", "Communication", headers, cells, narrow=narrow, half=True
    )
    return table if cells else None
