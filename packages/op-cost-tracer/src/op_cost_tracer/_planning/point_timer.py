"""Time the best plan at a point of the training space, with as few traces as can be.

The trace of a layer serves every number of stages and micro-batches, and every schedule, so all of
those are tried for the price of one. Memory is predicted first, so that few traces are spent on
plans that cannot fit.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from op_cost_tracer._analysis.stage_memory import distinct_stages, stage_peak
from op_cost_tracer._hardware.profile import Hardware
from op_cost_tracer._models.architecture import Architecture
from op_cost_tracer._models.options import Options
from op_cost_tracer._models.stages import Assembled, Stages
from op_cost_tracer._planning.training_space import SearchPoint, TrainingSpace
from op_cost_tracer._timing.pipeline import PipelineClock, step_seconds
from op_cost_tracer._timing.reserve import usable_bytes

MOST_POINTS = 36  # that are traced for one number of devices
NEAR = 1.03  # a plan that is this much slower than the best is still worth timing in full


class MemoryFloor:
    """Predicts a device's memory with no trace, a little too low. It learns from each trace."""

    def __init__(self, arch: Architecture, stages: Stages, seq: int) -> None:
        self._stages = stages
        # Until a policy has been traced, all that is known is that each layer keeps its input.
        self._inputs = 2 * seq * arch.width * len(arch.layers)
        self._kept: dict[str, float] = {}  # by policy: the bytes that all layers keep of a sequence

    def predict(self, point: SearchPoint, step: Options) -> float:
        kept = self._kept.get(point.remat, self._inputs)
        # The first stage has a share of the layers, but a micro-batch in flight for each stage.
        in_flight = min(1, step.accumulate / step.stages)
        return self._stages.least_state(step) + kept * in_flight * point.sequences_per_device

    def learn(self, point: SearchPoint, traced: Assembled) -> None:
        pipeline, memory = traced
        counts = sum(map(pipeline.held_by, range(pipeline.stages)), Counter())
        layers = range(1, len(memory) - 1)  # the pieces between the embedding and the head
        kept = sum(counts[piece] * memory[piece].kept.bytes for piece in layers)
        known = self._kept.get(point.remat, math.inf)
        self._kept[point.remat] = min(known, kept / point.sequences_per_device)


class _Timed(NamedTuple):
    seconds: float
    options: Options


class PointTimer:
    """Times points on one cluster, and keeps the plans that it meets.

    Attributes:
        seconds: for each point that was traced, its best plan's time. Infinity if none fits.
        least_work: the seconds of a step with no bubble, at the point that is best for that.
    """

    def __init__(
        self,
        space: TrainingSpace,
        hardware: Hardware,
        stages: Stages,
        floor: MemoryFloor,
        tick: Callable[[], None],
    ) -> None:
        self._space, self._stages, self._floor, self._tick = space, stages, floor, tick
        self._memory = usable_bytes(hardware, space.devices)
        self._clock = PipelineClock(hardware, space.devices)
        self._plans: list[_Timed] = []
        self._slower: list[_Timed] = []
        self._fitting: dict[SearchPoint, list[Options]] = {}
        self.seconds: dict[SearchPoint, float] = {}
        self.least_work = math.inf

    @property
    def traced(self) -> int:
        return len(self.seconds)

    def ranked_plans(self) -> list[Options]:
        """The plans that were timed in full and seem to fit, fastest first."""
        return [plan.options for plan in sorted(self._plans, key=lambda plan: plan.seconds)]

    def slower_plans(self) -> list[Options]:
        """Those that were too slow to be timed in full, fastest first."""
        return [plan.options for plan in sorted(self._slower, key=lambda plan: plan.seconds)]

    def feasible(self, point: SearchPoint) -> list[Options]:
        """The steps at a point that are predicted to fit. This needs no trace."""
        steps = self._space.steps(point)
        return [step for step in steps if self._floor.predict(point, step) <= self._memory]

    def fitting(self, point: SearchPoint) -> list[Options]:
        """The plans at a traced point that were not seen to overflow."""
        return self._fitting.get(point, [])

    def time(self, point: SearchPoint) -> float:
        """The seconds of the best plan at a point. Far from the best so far, a lower bound."""
        if point not in self.seconds:
            if self.traced >= MOST_POINTS:
                return math.inf
            self._tick()
            self.seconds[point] = self._best_at(point)
        return self.seconds[point]

    def _best_at(self, point: SearchPoint) -> float:
        bounds = sorted(self._lower_bounds(point), key=lambda bound: bound.seconds)
        self._fitting[point] = [bound.options for bound in bounds]
        best = math.inf
        for bound, options in bounds:
            if bound >= best:
                break
            too_slow = min([best, *(NEAR * plan.seconds for plan in self._plans)])
            seconds = self._simulate(options, too_slow)
            if seconds == math.inf:
                self._fitting[point].remove(options)
            best = min(best, seconds)
        return best

    def _lower_bounds(self, point: SearchPoint) -> list[_Timed]:
        """Each plan at a point, with the time to fill its pipeline and run its busiest stage."""
        bounds = []
        for step in self.feasible(point):
            traced = self._stages.assemble(step, updates=False)
            self._floor.learn(point, traced)
            _, *layers, head = (
                sum(row.matmul_flops for row in piece.forward.kernels)
                for piece in traced.pipeline.pieces
            )
            for options in self._space.schedules(step, head / max(layers)):
                pipeline = self._stages.assemble(options, updates=False).pipeline
                durations = self._clock.durations(pipeline)
                work = [step.accumulate * durations.load(stage) for stage in range(step.stages)]
                self.least_work = min(self.least_work, sum(work) / len(work))
                filling = sum(forward for forward, *_ in durations.passes[: step.stages - 1])
                bounds.append(_Timed(max(work) + filling, options))
        return bounds

    def _simulate(self, options: Options, too_slow: float) -> float:
        """A plan's seconds, or infinity if it does not fit.

        The update needs traces of its own, which are spared if the plan is too slow without it.
        """
        seconds = self._seconds_if_fits(options, updates=False)
        if seconds < too_slow:
            seconds = self._seconds_if_fits(options, updates=True)
            if seconds < math.inf:
                self._plans.append(_Timed(seconds, options))
        elif seconds < math.inf:
            self._slower.append(_Timed(seconds, options))
        return seconds

    def _seconds_if_fits(self, options: Options, *, updates: bool) -> float:
        pipeline, memory = self._stages.assemble(options, updates=updates)
        peak = max(stage_peak(pipeline, memory, stage).bytes for stage in distinct_stages(pipeline))
        if peak + (0 if updates else self._stages.least_state(options)) > self._memory:
            return math.inf
        return step_seconds(pipeline, self._clock.durations(pipeline), most_jobs=0)
