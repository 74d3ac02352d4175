"""The schema of a saved report.

These classes describe the file, and are kept apart from the classes in memory so that those can
change freely. To change the file, raise `VERSION`, add a migration, and keep a sample of the new
version in tests/op_cost_tracer/samples.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct

from op_cost_tracer._graph.work import KernelRole

VERSION = 3

Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**62)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e60)]


class StoredCost(Struct, omit_defaults=True):
    matmul_flops: Count = 0
    other_flops: Count = 0
    bytes_read: Count = 0
    bytes_written: Count = 0
    bytes_updated: Count = 0
    comm_bytes: Count = 0
    launches: Count = 0


class StoredOp(Struct, omit_defaults=True):
    layer: str
    op: str
    line: str
    phase: str
    dtype: str
    cost: StoredCost
    total: StoredCost | None = None


class StoredKernel(Struct, omit_defaults=True):
    name: str
    layer: str
    phase: str
    dtype: str
    runs: Count
    matmul_flops: Count
    other_flops: Count
    bytes_moved: Count
    dims: tuple[int, ...]
    kernel_class: str
    live_bytes: Count
    precision: Annotated[str, msgspec.Meta(pattern=r"^[^*]*(\*[1-9])?$")]
    path_runs: Count
    role: KernelRole | None = None


class StoredTask(Struct, array_like=True):
    kind: Literal["kernel", "collective", "loop"]
    number: Count
    needs: tuple[Count, ...]
    needs_previous: tuple[Count, ...]
    body: tuple[StoredTask, ...]
    reads_input: bool = False


class StoredCollective(Struct, omit_defaults=True):
    op: str
    axes: tuple[str, ...]
    layer: str
    phase: str
    runs: Count
    bytes: Count
    group: Positive
    stride: Positive
    blocking: bool
    sliced: bool
    position: Count
    role: KernelRole | None = None


class StoredBuffer(Struct):
    name: str
    kind: str
    layer: str
    shape: tuple[int, ...]
    dtype: str
    bytes: Count
    role: str
    saved: bool
    reader: str


class StoredTimes(Struct):
    compute: Seconds
    memory: Seconds
    communication: Seconds
    launch: Seconds


class StoredEstimate(Struct):
    hardware: str
    seconds: Seconds
    compute_seconds: Seconds
    memory_seconds: Seconds
    communication_seconds: Seconds
    launch_seconds: Seconds
    bound: str
    mfu: Seconds
    fits: bool
    headroom: int
    tokens_per_second: float | None
    time_to_first_token: float | None
    time_per_token: float | None
    layers: dict[str, StoredTimes]
    assumptions: list[str]
    reserved_bytes: Count
    bubble_seconds: Seconds
    doubts: list[str]
    seconds_range: tuple[float, float] | None = None
    days: float | None = None
    device_hours: float | None = None
    cost: float | None = None


class StoredRoutine(Struct):
    kernels: list[StoredKernel]
    collectives: list[StoredCollective]
    tasks: list[StoredTask]


class StoredPipeline(Struct):
    schedule: Literal["", "1f1b", "gpipe", "zero-bubble"]
    stages: Annotated[int, msgspec.Meta(ge=2, le=2**20)]
    micro_batches: Annotated[int, msgspec.Meta(ge=1, le=2**16)]
    pieces: list[tuple[StoredRoutine, StoredRoutine, StoredRoutine, StoredRoutine]]
    chunks: tuple[tuple[tuple[Count, Positive], ...], ...]
    send: StoredCollective


class StoredReport(Struct, kw_only=True, omit_defaults=True):
    version: int
    # These two repeat the sum of `ops`, for scripts that read the file.
    total: dict[str, Count]
    per_device: dict[str, Count]
    name: str
    params: Count
    mesh: dict[str, Positive]
    devices: Positive
    peak_memory: Count
    at_peak: list[StoredBuffer]
    collectives: list[StoredCollective]
    unknown_ops: list[str]
    assumptions: list[str]
    doubts: list[str]
    active_params: Count
    trainable_params: Count
    memory_by_role: dict[str, Count]
    tokens: Positive | None = None
    mode: str | None = None
    settings: dict[str, str | bool | Positive | float | list[str] | dict[str, Positive]] = {}
    # Each of these two is stored as in its own file, with its own version.
    software: dict[str, Any]
    hardware: dict[str, Any] | None = None
    estimate: StoredEstimate | None = None
    ops: list[StoredOp]
    kernels: list[StoredKernel]
    tasks: list[StoredTask]
    useful_flops: dict[str, Count]
    pipeline: StoredPipeline | None = None
