"""Read JAX's traces. An xplane file and its JSON form both become planes of lines of events."""

from __future__ import annotations

import bisect
import functools
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from op_cost_tracer._measured.chrome import JsonTrace, arguments, number
from op_cost_tracer._measured.events import (
    COMMUNICATION,
    COMPUTE,
    COPY,
    LOOP,
    SHORTEST_SPAN,
    KernelRun,
    NotATrace,
    OpRun,
    Recording,
    Span,
    chip_named,
    is_collective,
)
from op_cost_tracer._measured.hlo import CompiledProgram, Described, kernel_row
from op_cost_tracer._measured.messages import parse

_DEVICE = re.compile(r"/device:([GT]PU):(\d+)(?!.*SparseCore)")
_COMPILING = ("backend_compile", "lower_sharding_computation", "trace_to_jaxpr")
_CONTROL_FLOW = ("while", "conditional", "call")
_PHASES = {"rematted_computation": "recompute", "transpose(": "backward", "jvp(": "forward"}
_AT_ONCE = 50e-6  # the end of an op that does not run in the background is noted this soon
# A GPU's plane may give no name, but it gives its generation, its cores and its memory.
# The last figure here is whether that is over 120 GB.
_GPUS = {
    (8, 0, 108, False): "A100",
    (8, 6, 80, False): "A10G",
    (8, 6, 82, False): "RTX 3090",
    (8, 9, 58, False): "L4",
    (8, 9, 128, False): "RTX 4090",
    (8, 9, 142, False): "L40S",
    (9, 0, 132, False): "H100",
    (9, 0, 132, True): "H200",
    (9, 4, 304, True): "MI300X",
    (10, 0, 148, True): "B200",
    (12, 0, 170, False): "RTX 5090",
}


class _Event(NamedTuple):
    start: float
    end: float
    name: str
    stats: dict[str, Any]


class _Plane(NamedTuple):
    name: str
    stats: dict[str, Any]
    lines: list[tuple[str, list[_Event]]]


def read_xplane(data: bytes | bytearray) -> list[Recording]:
    space = parse("Space", data)
    if not any(str(plane.name).startswith(("/host:", "/device:")) for plane in space.planes):
        raise NotATrace("is not a profiler's trace.")
    origin = min((line.start_ns for plane in space.planes for line in plane.lines), default=0)
    programs: dict[str, bytes] = {}
    planes = [_plane(plane, origin, programs) for plane in space.planes]
    return _Reader(planes, programs).recordings()


def _plane(plane: Any, origin: int, programs: dict[str, bytes]) -> _Plane:
    names = {entry.key: str(entry.value.name) for entry in plane.stat_names}

    def values(stats: Any) -> dict[str, Any]:
        found = {}
        for stat in stats:
            value = stat.text or stat.signed or stat.unsigned or stat.real or stat.data or 0
            found[names.get(stat.key, "")] = names.get(stat.reference) if stat.reference else value
        return found

    kinds = {}
    for entry in plane.kinds:
        name, stats = str(entry.value.name), values(entry.value.stats)
        kinds[entry.key] = str(entry.value.display_name or name), stats
        if isinstance(stats.get("Hlo Proto"), bytes):  # its name is like "jit_step(12)"
            programs[name.rpartition("(")[2].rstrip(")")] = stats["Hlo Proto"]
    lines = []
    for line in plane.lines:
        events, begins = [], (line.start_ns - origin) / 1e9
        for event in line.events:
            name, stats = kinds.get(event.kind, ("", {}))
            start = begins + event.offset_ps / 1e12
            stats = stats | values(event.stats) if event.stats else stats
            events.append(_Event(start, start + max(0, event.duration_ps) / 1e12, name, stats))
        lines.append((str(line.name), events))
    return _Plane(str(plane.name), values(plane.stats), lines)


def read_trace_json(trace: JsonTrace) -> list[Recording]:
    names: dict[Any, str] = {}
    found: dict[Any, dict[Any, list[_Event]]] = defaultdict(lambda: defaultdict(list))
    for event in trace.events or ():
        if event.ph == "X":
            start, end = event.ts / 1e6, (event.ts + event.dur) / 1e6
            found[event.pid][event.tid].append(_Event(start, end, event.name, arguments(event)))
        elif event.name in ("process_name", "thread_name"):
            key = event.pid if event.name == "process_name" else (event.pid, event.tid)
            names[key] = str(arguments(event).get("name"))
    planes = [
        _Plane(names.get(pid, ""), {}, [(names.get((pid, tid), ""), lines[tid]) for tid in lines])
        for pid, lines in found.items()
    ]
    if not any("/host:" in plane.name or "/device:" in plane.name for plane in planes):
        raise NotATrace("has no events of JAX's or PyTorch's profiler.")
    return _Reader(planes, {}).recordings()


class _Reader:
    def __init__(self, planes: list[_Plane], programs: dict[str, bytes]) -> None:
        self._planes = planes
        self._threads = [line for p in planes if "/host:" in p.name for _, line in p.lines]
        self._program: Callable[[str], CompiledProgram | None] = functools.cache(
            lambda key: CompiledProgram(programs[key]) if key in programs else None
        )
        self._described: dict[tuple[str, str, str], tuple[str, OpRun | None]] = {}

    def recordings(self) -> list[Recording]:
        markers, compilations, host, launches = [], [], [], {}
        for events in self._threads:
            calls_jax = any(event.name.startswith("PjitFunction") for event in events)
            for start, end, name, stats in events:
                if "correlation_id" in stats:
                    launches[str(stats["correlation_id"])] = start
                elif "step_num" in stats:
                    markers.append(Span(start, end, name))
                elif name.startswith(_COMPILING):
                    compilations.append(Span(start, end, name))
                elif calls_jax and end - start >= SHORTEST_SPAN and "hlo_op" not in stats:
                    host.append(Span(start, end, name.lstrip("$")))

        devices = []
        for plane in self._planes:
            if match := _DEVICE.search(plane.name):
                kernels = self._tpu(plane) if match[1] == "TPU" else self._gpu(plane, launches)
                devices.append((int(match[2]), list(kernels), _chip(plane.stats)))
        on_cpu = not any(kernels for _, kernels, _ in devices)
        if on_cpu:
            devices = [(ordinal, kernels, None) for ordinal, kernels in self._cpu().items()]
        return [
            Recording(kernels, "jax", on_cpu, chip, markers, compilations, host)
            for _, kernels, chip in sorted(devices, key=lambda device: device[0])
            if kernels
        ]

    def _gpu(self, plane: _Plane, launches: dict[str, float]) -> Iterator[KernelRun]:
        """The trace says neither where a run of a program begins, nor where a run of an op does.

        One op's kernels follow each other, and differ. A program runs again when one of its ops
        does, unless that is in a loop.
        """
        streams = [line for name, line in plane.lines if name.startswith("Stream")]
        events = [event for line in streams for event in line]
        runs, program, seen = 0, None, set[str]()
        last_op, call, its_kernels = "", None, set[str]()
        for event in sorted(events, key=lambda event: event.start):
            module, op = str(event.stats.get("hlo_module", "")), str(event.stats.get("hlo_op", ""))
            kernel = self._kernel(event, op)
            kernel.launched = launches.get(str(event.stats.get("correlation_id")), event.start)
            if event.name.lower().startswith(("memcpy", "memset")):
                kernel.kind = COPY
            if kernel.call is not None:
                own = module, event.stats.get("program_id")
                if (own, op) != (program, last_op) or event.name in its_kernels:
                    looping = "while" in kernel.call.scope.split("/") or not kernel.call.scope
                    if own != program or (op in seen and not looping):
                        runs, program, seen = runs + 1, own, set()
                    last_op, call, its_kernels = op, kernel.call, set()
                seen.add(op)
                its_kernels.add(event.name)
                kernel.call, kernel.run = call, (module, runs)
            yield kernel

    def _tpu(self, plane: _Plane) -> Iterator[KernelRun]:
        lines = dict(plane.lines)
        modules = sorted(lines.get("XLA Modules", []), key=lambda event: event.start)
        starts = [module.start for module in modules]
        for event in lines.get("XLA Ops", []):
            kernel = self._kernel(event, event.name)
            if index := bisect.bisect(starts, event.start):
                kernel.run = modules[index - 1].name.partition("(")[0], index
                kernel.launched = starts[index - 1]
            yield kernel

    def _cpu(self) -> dict[int, list[KernelRun]]:
        """An op that goes on in the background has a second event, at its end."""
        devices: dict[int, list[KernelRun]] = defaultdict(list)
        unfinished, late_ends = [], []
        for events in self._threads:
            running: dict[str, KernelRun] = {}
            for event in sorted(events, key=lambda event: event.start):
                if "hlo_op" in event.stats:
                    kernel = self._kernel(event, event.name)
                    run = int(number(event.stats.get("run_id")))
                    kernel.run = str(event.stats.get("hlo_module")), run
                    if program := self._program(str(event.stats.get("program_id"))):
                        kernel.fresh_bytes = program.fresh_bytes
                    devices[int(number(event.stats.get("device_ordinal")))].append(kernel)
                    if event.name in running:
                        unfinished.append(running[event.name])
                    running[event.name] = kernel
                elif event.name.startswith("end: "):
                    name = event.name.removeprefix("end: ")
                    if name in running and event.start <= running[name].end + _AT_ONCE:
                        del running[name]
                    else:
                        late_ends.append((event.start, name))
            unfinished += running.values()
        waiting: dict[str, deque[KernelRun]] = defaultdict(deque)
        for kernel in sorted(unfinished, key=lambda kernel: kernel.start):
            waiting[kernel.name].append(kernel)
        for end, name in sorted(late_ends):
            if waiting[name] and waiting[name][0].start <= end:
                kernel = waiting[name].popleft()
                kernel.end = max(kernel.end, end)
        for kernels in devices.values():
            began: dict[Any, float] = {}
            for kernel in sorted(kernels, key=lambda kernel: kernel.start):
                kernel.launched = began.setdefault(kernel.run, kernel.start)
        return devices

    def _kernel(self, event: _Event, op: str) -> KernelRun:
        key = str(event.stats.get("program_id")), str(event.stats.get("hlo_module")), op
        if key not in self._described:
            self._described[key] = self._describe(key[0], op, event.stats)
        kind, like = self._described[key]
        kind = COMMUNICATION if is_collective(event.name) else kind
        call = like and OpRun(like.op, like.scope, like.phase, like.work)
        return KernelRun(event.start, event.end, event.name, kind, event.start, call)

    def _describe(
        self, program_id: str, op: str, stats: dict[str, Any]
    ) -> tuple[str, OpRun | None]:
        if not op:
            return COMPUTE, None
        program = self._program(program_id)
        opcode, op_name, work = (program and program.describe(op)) or _from_stats(op, stats)
        # A CPU compiles a small loop as one call, whose ops have no events of their own.
        if opcode in _CONTROL_FLOW and not (opcode == "call" and "device_ordinal" in stats):
            return LOOP, None
        scope, _, primitive = op_name.rpartition("/")
        phase = next((phase for mark, phase in _PHASES.items() if mark in scope), "")
        name = primitive.partition("[")[0]
        if not name.isidentifier():
            name = opcode
        if name == "transpose" and work and work.matmul_flops:  # XLA folded it into a product
            name = "dot_general"
        if is_collective(opcode):
            return COMMUNICATION, OpRun(opcode, scope, phase)
        return COPY if opcode == "copy-done" else COMPUTE, OpRun(name, scope, phase, work)


def _from_stats(op: str, stats: dict[str, Any]) -> Described:
    """Without the program, there is only what the profiler noted. On a TPU that has the work."""
    names = (str(stats.get(key, "")).rstrip(":") for key in ("name", "tf_op"))
    opcode, work = re.sub(r"\.\d+$", "", op), None
    moved = int(number(stats.get("bytes_accessed")))
    flops = int(number(stats.get("model_flops") or stats.get("flops")))
    if moved > 0 and flops >= 0 and not opcode.endswith(("-start", "-done")):
        multiplies = "convolution" in str(stats.get("hlo_category"))
        counts = (flops, 0) if multiplies else (0, flops)
        work = kernel_row(op, "bfloat16", *counts, moved)
    return Described(opcode, next((name for name in names if "/" in name), ""), work)


def _chip(stats: dict[str, Any]) -> str | None:
    memory = number(stats.get("memory_size"))
    figures = (
        number(stats.get(key)) for key in ("compute_cap_major", "compute_cap_minor", "core_count")
    )
    major, minor, cores = map(int, figures)
    known = _GPUS.get((major, minor, cores, memory > 120e9), "")
    return chip_named(
        str(stats.get("device_type_string") or stats.get("gpu_device_name") or known), memory
    )
