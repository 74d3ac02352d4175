"""Read PyTorch's traces. A kernel belongs to the innermost op that holds its launch."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from op_cost_tracer._measured.chrome import JsonEvent, JsonTrace, number
from op_cost_tracer._measured.events import (
    COMMUNICATION,
    COMPUTE,
    COPY,
    LAYER_MARK,
    SHORTEST_SPAN,
    KernelRun,
    Operands,
    OpRun,
    Recording,
    Span,
    chip_named,
    is_collective,
)

# Categories, with the names that they had before torch 1.13.
_KERNELS = {"kernel", "Kernel"}
_COPIES = {"gpu_memcpy", "gpu_memset", "Memcpy", "Memset"}
_LAUNCHES = {"cuda_runtime", "cuda_driver", "Runtime"}
_OPS = {"cpu_op", "Operator"}
_NOTES = {"user_annotation", "python_function"}
CATEGORIES = _KERNELS | _COPIES | _LAUNCHES | _OPS | _NOTES

_MODULE, _BACKWARD = "nn.Module: ", "autograd::engine::evaluate_function"
_COMPILING = re.compile(r"_compile\.compile_inner|.*\(dynamo_timed\)|entire_frame_compile")
# Ops that only call others, and what is no op at all.
_WRAPPER = re.compile(
    r"aten::(linear|matmul|einsum|tensordot|conv\dd|conv_transpose\dd|(layer|batch|group|instance"
    r"|rms)_norm|_batch_norm_impl_index|(log_)?softmax|cross_entropy_loss|nll_loss(_nd)?|dropout"
    r"|scaled_dot_product_attention|_scaled_dot_product_attention_math|to|type_as|contiguous"
    r"|reshape|flatten|max_pool\dd|adaptive_avg_pool\dd|embedding_backward|square|pad|lstm|gru"
    r"|(lstm|gru)_cell|zeros|ones|(zeros|ones)_like)$|(autograd|torch)::|(?!\w+::)"
)


class _Arguments(msgspec.Struct, gc=False):
    correlation: int | None = None
    device: int | None = None
    sequence: int | None = msgspec.field(default=None, name="Sequence number")
    shapes: Raw = msgspec.field(default=Raw(), name="Input Dims")
    old_shapes: Raw = msgspec.field(default=Raw(), name="Input dims")
    dtypes: Raw = msgspec.field(default=Raw(), name="Input type")
    strides: Raw = msgspec.field(default=Raw(), name="Input Strides")
    scalars: Raw = msgspec.field(default=Raw(), name="Concrete Inputs")


_decode = msgspec.json.Decoder(_Arguments | None, strict=False).decode


def _arguments(event: JsonEvent) -> _Arguments:
    return _decode(event.args) or _Arguments()


class _Place(NamedTuple):
    """What encloses a moment on one of the host's threads."""

    end: float
    scope: str = ""
    phase: str = "forward"
    call: OpRun | None = None
    outer: OpRun | None = None
    origin: OpRun | None = None


def read_kineto(trace: JsonTrace) -> list[Recording]:
    events = [event for event in trace.events or () if event.ph == "X" and event.cat in CATEGORIES]
    on_device = [event for event in events if event.cat in _KERNELS or event.cat in _COPIES]
    if not on_device and any(
        e.name.startswith(("nccl:", "cudaLaunch", "hipLaunch")) for e in events
    ):
        raise ValueError(
            "has no device events, though the program used a GPU. "
            "Profile with activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]."
        )
    host = _Host(min((event.ts for event in events), default=0.0), on_cpu=not on_device)
    host.walk(events)

    by_device: dict[int, list[KernelRun]] = defaultdict(list)
    collective = functools.cache(is_collective)
    first_launch = min(filter(None, host.launches), default=0)
    for event in on_device:
        given, (start, end, name) = _arguments(event), host.span(event)
        # A trace can begin with kernels that were launched before it.
        earlier = given.correlation is not None and given.correlation < first_launch
        launched, call = host.launches.get(given.correlation, (-1.0 if earlier else start, None))
        kind = COMMUNICATION if collective(name) else COMPUTE
        if event.cat in _COPIES:
            kind = COPY
        device = int(number(event.pid)) if given.device is None else given.device
        by_device[device].append(KernelRun(start, end, name, kind, launched, call))
    if host.kernels:
        by_device[0] = host.kernels

    chips = {device.id: chip_named(device.name, device.memory) for device in trace.devices}
    first_chip = next(iter(chips.values()), None)
    return [
        Recording(
            kernels=kernels,
            framework="torch",
            on_cpu=host.on_cpu,
            chip=None if host.on_cpu else chips.get(device, first_chip),
            markers=host.markers,
            compilations=host.compilations,
            host=[span for thread in host.working for span in host.spans[thread]],
            rank=trace.job.rank if trace.job else 0,
        )
        for device, kernels in sorted(by_device.items())
    ]


class _Host:
    """Follows the nested events of the host's threads, in order of time."""

    def __init__(self, origin: float, *, on_cpu: bool) -> None:
        self.origin, self.on_cpu = origin, on_cpu
        self.launches: dict[int | None, tuple[float, OpRun | None]] = {}  # by correlation
        self.kernels: list[KernelRun] = []  # on a CPU, the ops themselves
        self.markers: list[Span] = []
        self.compilations: list[Span] = []
        self.spans: dict[Any, list[Span]] = defaultdict(list)
        self.working: set[Any] = set()  # the threads that compute or launch
        self._forward: dict[int | None, OpRun] = {}  # by autograd's sequence number
        self._is_wrapper = functools.cache(_WRAPPER.match)
        self._is_compiling = functools.cache(_COMPILING.match)

    def span(self, event: JsonEvent) -> Span:
        start = event.ts - self.origin
        return Span(start / 1e6, (start + event.dur) / 1e6, event.name)

    def walk(self, events: list[JsonEvent]) -> None:
        nested = []
        for event in events:
            if event.cat == "python_function" and not event.name.startswith(_MODULE):
                self._note(event)
            elif event.cat not in _KERNELS and event.cat not in _COPIES:
                nested.append(event)
        nested.sort(key=lambda event: (event.ts, -event.dur, event.cat in _LAUNCHES))
        stacks: dict[Any, list[_Place]] = defaultdict(lambda: [_Place(float("inf"))])
        for event in nested:
            stack = stacks[event.pid, event.tid]
            # Old traces have whole microseconds, so a launch may begin as its op ends.
            while stack[-1].end < event.ts or (stack[-1].end == event.ts and event.dur):
                stack.pop()
            if event.cat in _LAUNCHES:
                launch = self.span(event).start, stack[-1].call
                self.launches[_arguments(event).correlation] = launch
                if "Launch" in event.name:
                    self.working.add((event.pid, event.tid))
            else:
                stack.append(self._enter(event, stack[-1]))
        self.launches.pop(None, None)

    def _note(self, event: JsonEvent) -> None:
        if event.dur >= SHORTEST_SPAN * 1e6:
            self.spans[event.pid, event.tid].append(self.span(event))

    def _enter(self, event: JsonEvent, around: _Place) -> _Place:
        name, (_, scope, phase, call, outer, origin) = event.name, around
        if name.startswith("ProfilerStep#"):
            self.markers.append(self.span(event))
        elif name.startswith(_MODULE):
            scope = f"{scope}/{name.removeprefix(_MODULE)}".lstrip("/")
        elif name.startswith(LAYER_MARK):
            scope = name.removeprefix(LAYER_MARK)
        elif name.startswith("Optimizer."):
            scope, phase = "optimizer", "other"
        elif self._is_compiling(name):
            self.compilations.append(self.span(event))
        elif self.on_cpu and name.startswith("gloo:"):
            self._run(event, COMMUNICATION, OpRun(name, phase="other"))
        elif event.cat not in _OPS or name.startswith("enumerate(DataLoader)"):
            self._note(event)
        else:
            given = _arguments(event)
            if name.startswith(_BACKWARD):
                origin = self._forward.get(given.sequence)
                scope, phase = origin.scope if origin else "", "backward"
            call = OpRun(name, scope, phase, _operands(name, given), outer, origin)
            if phase == "forward" and given.sequence is not None:
                self._forward[given.sequence] = call
            if outer is None and not self._is_wrapper(name):
                outer = call
                if self.on_cpu:
                    self.working.add((event.pid, event.tid))
                    self._run(event, COMPUTE, call)
        return _Place(event.ts + event.dur, scope, phase, call, outer, origin)

    def _run(self, event: JsonEvent, kind: str, call: OpRun) -> None:
        start, end, name = self.span(event)
        self.kernels.append(KernelRun(start, end, name, kind, start, call))


def _operands(name: str, given: _Arguments) -> Operands | None:
    if not (shapes := given.shapes or given.old_shapes):
        return None
    parts = shapes, given.dtypes, given.strides, given.scalars
    return Operands(name, *[str(part, "utf-8") for part in parts])
