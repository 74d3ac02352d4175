"""Write a report as JSON, and read it back."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Sequence
from typing import Any

import msgspec

from op_cost_tracer._analysis.rows import Buffer, Collective, KernelRow, OpRow, Routine, Task
from op_cost_tracer._analysis.step import Piece, Step
from op_cost_tracer._formats.migrations import migrate
from op_cost_tracer._formats.schema import (
    VERSION,
    StoredOp,
    StoredPipeline,
    StoredReport,
    StoredRoutine,
    StoredTask,
)
from op_cost_tracer._graph.cost import COUNTS, METRICS, Cost
from op_cost_tracer._hardware.profile import from_stored, to_stored
from op_cost_tracer._software.software import software_from_stored, software_to_stored
from op_cost_tracer._timing.estimate import Estimate, TimedStep
from op_cost_tracer._timing.kernels import Times
from op_cost_tracer._util.files import PathLike, read_json, refuse_newer


def to_json(step: TimedStep) -> str:
    # One row to a line keeps the file short, and its diffs readable.
    entries = [
        f"  {json.dumps(key)}: "
        + (
            "[\n    " + ",\n    ".join(map(json.dumps, value)) + "\n  ]"
            if isinstance(value, list) and value
            else json.dumps(value)
        )
        for key, value in msgspec.to_builtins(_to_stored(step)).items()
    ]
    return "{\n" + ",\n".join(entries) + "\n}\n"


def load_report(path: PathLike) -> TimedStep:
    data = read_json(path, limit=10**9)
    version = data.get("version")
    if type(version) is not int or version < 1 or ("total" not in data and version <= VERSION):
        raise ValueError(
            f"{path} is not a cost report. Make one with Report.save or --format json."
        )
    refuse_newer(path, version, VERSION)
    try:
        _check_sizes(data)
        stored = msgspec.convert(migrate(data), StoredReport)
        step = _from_stored(stored, os.fspath(path))
        if any(stored.total.get(name, 0) != getattr(step.total, name) for name in COUNTS):
            raise ValueError("total is not the sum of its ops")
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        cause = re.sub(r"Object missing required field `(.*?)`", r"\1 is missing", str(error))
        cause = cause.replace(f"{path}: ", "in its hardware or software, ", 1)
        raise ValueError(
            f"{path} is damaged: {cause.rstrip('.')}. Save the report again."
        ) from None
    return step


def _check_sizes(value: object) -> None:
    """Counts may be too large for 64 bits, but not for a float, in which they are compared and shown."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            if not isinstance(item, str):
                _check_sizes(item)
    elif isinstance(value, int | float) and not abs(value) < 1e60:
        raise ValueError("a number in it is absurdly large, or is not a number")


def _to_stored(step: TimedStep) -> StoredReport:
    fields = {
        entry.name.lstrip("_"): getattr(step, entry.name) for entry in dataclasses.fields(step)
    }
    fields |= {
        "version": VERSION,
        "total": {name: getattr(step.total, name) for name in METRICS},
        "per_device": {name: getattr(step.per_device, name) for name in METRICS},
        "hardware": step.hardware and to_stored(step.hardware),
        "at_peak": [row._asdict() for row in step.at_peak],
        "collectives": [row._asdict() for row in step.collectives],
        "ops": [row._asdict() for row in step._ops],
        "kernels": [row._asdict() for row in step._step.rows()[0]],
        "software": software_to_stored(step.software),
    }
    pipeline = step._step
    fields["tasks"] = () if pipeline.send else pipeline.routine.tasks
    if pipeline.send:
        pieces = [[_write_routine(routine) for routine in piece] for piece in pipeline.pieces]
        fields["pipeline"] = pipeline._asdict() | {
            "pieces": pieces,
            "send": pipeline.send._asdict(),
        }
    if step.estimate is not None:
        layers = {layer: times._asdict() for layer, times in step.estimate.layers.items()}
        fields["estimate"] = vars(step.estimate) | {"layers": layers}
    # The schema picks the fields that it knows, and checks them, so what is saved can be loaded.
    return msgspec.convert(fields, StoredReport, from_attributes=True)


def _write_routine(routine: Routine) -> dict[str, Any]:
    return {
        "kernels": [row._asdict() for row in routine.kernels],
        "collectives": [row._asdict() for row in routine.collectives],
        "tasks": routine.tasks,
    }


def _read_routine(stored: StoredRoutine | StoredReport) -> Routine:
    return Routine(
        tuple(KernelRow(**_fields(row)) for row in stored.kernels),
        tuple(Collective(**_fields(row)) for row in stored.collectives),
        _read_tasks(stored.tasks, stored),
    )


def _read_pipeline(stored: StoredPipeline) -> Step:
    depth, left = divmod(len(stored.chunks), stored.stages)
    known = all(piece < len(stored.pieces) for chunk in stored.chunks for piece, _ in chunk)
    if left or not depth or not known or (depth > 1 and stored.micro_batches % stored.stages):
        raise ValueError("the pipeline's chunks do not agree with its stages and pieces")
    pieces = tuple(Piece(*map(_read_routine, piece)) for piece in stored.pieces)
    return Step(**_fields(stored, pieces=pieces, send=Collective(**_fields(stored.send))))


def _from_stored(stored: StoredReport, source: str) -> TimedStep:
    estimate = None
    if stored.estimate is not None:
        layers = {layer: Times(**_fields(times)) for layer, times in stored.estimate.layers.items()}
        estimate = Estimate(**_fields(stored.estimate, layers=layers))
    if not all(isinstance(stored.settings.get(key, 1), int | float) for key in ("tokens", "price")):
        raise ValueError("settings has tokens or a price that is not a number")
    for result, setting in (("days", "tokens"), ("cost", "price")):
        if getattr(estimate, result, None) and setting not in stored.settings:
            raise ValueError(f"the estimate has {result}, but settings has no {setting}")
    routine = _read_routine(stored)
    return TimedStep(
        settings=stored.settings,
        software=software_from_stored(stored.software, source),
        _step=Step.of(routine) if stored.pipeline is None else _read_pipeline(stored.pipeline),
        name=stored.name,
        params=stored.params,
        mesh=stored.mesh,
        devices=stored.devices,
        peak_memory=stored.peak_memory,
        at_peak=[Buffer(**_fields(row)) for row in stored.at_peak],
        collectives=list(routine.collectives),
        unknown_ops=stored.unknown_ops,
        assumptions=stored.assumptions,
        doubts=stored.doubts,
        active_params=stored.active_params,
        trainable_params=stored.trainable_params,
        memory_by_role=stored.memory_by_role,
        tokens=stored.tokens,
        mode=stored.mode,
        hardware=None if stored.hardware is None else from_stored(stored.hardware, source),
        estimate=estimate,
        _ops=[_read_op(row) for row in stored.ops],
        _useful_flops=stored.useful_flops,
    )


def _fields(stored: msgspec.Struct, **replaced: object) -> dict[str, Any]:
    return msgspec.structs.asdict(stored) | replaced


def _read_op(row: StoredOp) -> OpRow:
    cost, total = (cost and Cost(**_fields(cost)) for cost in (row.cost, row.total))
    return OpRow(**_fields(row, cost=cost, total=total))


def _read_tasks(
    tasks: Sequence[StoredTask], report: StoredRoutine | StoredReport
) -> tuple[Task, ...]:
    """The tasks, checked so that they can be scheduled."""
    rows = {"kernel": len(report.kernels), "collective": len(report.collectives)}
    for index, task in enumerate(tasks):
        numbered = task.number > 0 if task.kind == "loop" else task.number < rows[task.kind]
        in_order = all(other < index for other in task.needs)
        if not (numbered and in_order and all(other < len(tasks) for other in task.needs_previous)):
            raise ValueError(f"task {index} refers to a row or a task that does not come before it")
    return tuple(Task(**_fields(task, body=_read_tasks(task.body, report))) for task in tasks)
