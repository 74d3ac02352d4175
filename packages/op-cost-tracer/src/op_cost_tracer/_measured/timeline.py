"""A measured run, in the form in which a predicted one is drawn."""

from __future__ import annotations

import functools
import re
from collections import defaultdict

import numpy as np

from op_cost_tracer._measured.events import COMMUNICATION, COMPUTE, LOOP, KernelRun, Recording
from op_cost_tracer._measured.intervals import Intervals
from op_cost_tracer._measured.steps import StepRun, find_steps, steady
from op_cost_tracer._timing.timeline import TRANSFER, Event, Tracks
from op_cost_tracer._util.checks import check_choice
from op_cost_tracer._util.units import format_seconds

UNMATCHED = "(unmatched)"
# What JAX itself puts among the scopes of an op's name.
_JAX_SCOPES = re.compile(
    r"\b(p?jit|pmap)\([^()]*\)|\w+\(|\)|\b(while|body|cond|branch_\d+_fun|checkpoint|closed_call"
    r"|rematted_computation|shard_map|custom_[jv][vj]p_call\w*)(?![^/])"
)


class Timeline:
    """What one device did, as a profiler saw it. Get one from `read_trace`.

    Attributes:
        seconds: from the first kernel's start to the last one's end.
        busy_seconds: the time in which any kernel or copy ran.
        exposed_communication_seconds: the time in which a collective ran, and no other kernel.
        hardware: the name of the built-in profile for its chip, or None.
    """

    def __init__(self, recording: Recording, kernels: list[KernelRun] | None = None) -> None:
        if kernels is None:
            kernels = recording.kernels
            _set_seconds(recording)
        self._recording, self._kernels = recording, kernels
        self._devices: list[Timeline] = [self]  # all those of the trace
        self.hardware = recording.chip
        busy = Intervals(kernels)
        self.seconds, self.busy_seconds = float(busy.ends[-1] - busy.starts[0]), busy.seconds
        sending, computing = self._running(COMMUNICATION), self._running(COMPUTE)
        self.exposed_communication_seconds = max(
            0, sending.seconds - sending.shared_with(computing)
        )

    @functools.cached_property
    def steps(self) -> list[Timeline]:
        """A timeline for each step, without those that warm up or compile."""
        return [Timeline(self._recording, step.kernels) for step in self._steady]

    def by(self, key: str) -> dict[str, float]:
        """Add up the kernels' seconds.

        Args:
            key: "kernel", "op", "layer" or "phase". Layers are named as in the trace.

        Returns:
            The seconds for each name, largest first. Kernels that have none are in "(unmatched)".

        Raises:
            ValueError: there is no such key.
        """
        check_choice("Timeline.by", "key", key, ("kernel", "op", "layer", "phase"))
        sums: dict[str, float] = defaultdict(float)
        for kernel in self._kernels:
            if kernel.kind != LOOP:
                sums[self._label(kernel, key)] += kernel.seconds
        return dict(sorted(sums.items(), key=lambda item: -item[1]))

    def _label(self, kernel: KernelRun, key: str) -> str:
        call = kernel.call
        if key == "kernel" or call is None:
            return kernel.name if key == "kernel" else UNMATCHED
        if key == "layer":
            is_jax = self._recording.framework == "jax"
            return (named_scopes(call.scope) if is_jax else call.scope) or UNMATCHED
        if key == "phase":
            return call.phase or ("other" if self._trains else "forward")
        return call.op

    def _tracks(self, step: StepRun) -> Tracks:
        tracks: dict[str, list[Event]] = defaultdict(list)
        for kernel in step.kernels:
            if kernel.kind != LOOP:
                kind = (
                    drawn_as(self._label(kernel, "phase")) if kernel.kind == COMPUTE else TRANSFER
                )
                name = kernel.call.op if kernel.call else kernel.name[:60]
                start, seconds = max(0.0, kernel.start - step.start), kernel.end - kernel.start
                tracks[kernel.kind].append(Event(start, seconds, kind, name))
        return Tracks(dict(sorted(tracks.items(), key=lambda item: item[0] != COMPUTE)), 1)

    def _running(self, *kinds: str) -> Intervals:
        return Intervals(kernel for kernel in self._kernels if kernel.kind in kinds)

    @functools.cached_property
    def _trains(self) -> bool:
        return any(kernel.call and kernel.call.phase == "backward" for kernel in self._kernels)

    @functools.cached_property
    def _all_steps(self) -> list[StepRun]:
        if self._kernels is not self._recording.kernels:  # it is one step itself
            busy = Intervals(self._kernels)
            return [StepRun(busy.starts[0], busy.ends[-1], self._kernels)]
        return find_steps(self._recording)

    @functools.cached_property
    def _steady(self) -> list[StepRun]:
        return steady(self._all_steps, self._recording)

    def __repr__(self) -> str:
        busy, whole = format_seconds(self.busy_seconds), format_seconds(self.seconds)
        return f"<Timeline of {len(self._kernels):,} kernels: busy for {busy} of {whole}>"


def drawn_as(phase: str) -> str:
    """The page has a colour for each phase, and none for time that has no phase."""
    return "other" if phase == UNMATCHED else phase


@functools.lru_cache(maxsize=2**14)
def named_scopes(scope: str) -> str:
    """The user's scopes: `Model/up`, of `jit(step)/transpose(jvp(Model))/while/body/up`."""
    return "/".join(filter(None, _JAX_SCOPES.sub("", scope).split("/")))


def _set_seconds(recording: Recording) -> None:
    """Ops that run at once on a CPU share its cores, so they share the time too."""
    kernels = [kernel for kernel in recording.kernels if kernel.kind != LOOP]
    for kernel in kernels:
        kernel.seconds = kernel.end - kernel.start
    sharing = [kernel for kernel in kernels if kernel.kind == COMPUTE]
    if not recording.on_cpu or not sharing:
        return
    starts, ends = np.array([(kernel.start, kernel.end) for kernel in sharing]).T
    edges = np.unique(np.concatenate([starts, ends]))
    begun, ended = (np.searchsorted(np.sort(x), edges[:-1], "right") for x in (starts, ends))
    clock = np.append(0.0, np.cumsum(np.diff(edges) / np.maximum(begun - ended, 1)))
    shares = np.interp(ends, edges, clock) - np.interp(starts, edges, clock)
    for kernel, share in zip(sharing, shares.tolist(), strict=True):
        kernel.seconds = share
