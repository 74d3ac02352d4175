"""The figures of `compare` as plain data, and as JSON."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

import msgspec

from op_cost_tracer._util.files import PathLike, read_json, refuse_newer

VERSION = 1
_FORMAT = "op-cost comparison"
Drawn = list[tuple[str, list[tuple[float, float, str, str, float]]]]  # each track's bars


@dataclass(frozen=True)
class ComparedRow:
    """The time of one layer, op or phase in a step, from `Comparison.by`.

    Attributes:
        measured: the seconds of its kernels.
        predicted: what they should take, or None if that is not known.
        flops: those of the ops whose shapes the trace gives.
        bytes_moved: by the same ops.
    """

    measured: float
    predicted: float | None = None
    flops: int = 0
    bytes_moved: int = 0

    @property
    def excess(self) -> float:
        """The seconds beyond the prediction, or 0 without one."""
        return 0.0 if self.predicted is None else self.measured - self.predicted


@dataclass(frozen=True)
class Finding:
    """Something that costs more than it should, from `Comparison.findings`.

    Attributes:
        cause: "waiting for the host", "waiting for data", "recompilation", "slow rank",
            "exposed communication", "exposed copies", "layout copy", "unaligned matmul" or
            "slow kernels".
        where: the layer, op, function or rank, if the trace shows it.
        seconds: what it costs in a step, beyond the prediction.
    """

    cause: str
    where: str
    seconds: float


@dataclass(frozen=True, kw_only=True, repr=False)
class ComparisonFigures:
    """The fields of a `Comparison`, which documents them. A new one needs a default."""

    name: str
    against: str
    key: str
    steps: int
    step_seconds: float
    kernel_seconds: float
    exposed_communication_seconds: float
    idle_seconds: float
    measured_seconds: float
    unmatched_seconds: float
    predicted_seconds: float | None
    findings: list[Finding]
    notes: list[str]
    rows: dict[str, dict[str, ComparedRow]]
    timelines: dict[str, Drawn]


def fields_of(figures: ComparisonFigures) -> dict[str, Any]:
    return {f.name: getattr(figures, f.name) for f in dataclasses.fields(ComparisonFigures)}


def to_json(figures: ComparisonFigures) -> str:
    stored = {"format": _FORMAT, "version": VERSION, **msgspec.to_builtins(fields_of(figures))}
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in stored.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def load_comparison(path: PathLike) -> ComparisonFigures:
    data = read_json(path, limit=10**8)
    if data.get("format") != _FORMAT or type(data.get("version")) is not int:
        raise ValueError(f"{path} is not a saved comparison. Make one with Comparison.save.")
    refuse_newer(path, data["version"], VERSION)
    try:
        return msgspec.convert(data, ComparisonFigures)
    except msgspec.ValidationError as error:
        raise ValueError(f"{path} is damaged: {error}. Save the comparison again.") from None
