"""Continuous batching, step by step: chunked prefill, a token budget, a paged cache and preemption.

While nothing starts or ends, every step of decoding is like the one before but for its length. So
a run of them is timed at its middle, and the simulation costs a few steps for each request.
"""

from __future__ import annotations

import bisect
import heapq
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from op_cost_tracer._serving.piece_time import Batch
from op_cost_tracer._serving.server import Server


@dataclass(slots=True, eq=False)
class Request:
    arrival: float
    input: int
    output: int
    number: int = 0  # in order of arrival
    rank: int = 0
    computed: int = 0  # tokens of its prompt that are in the cache
    generated: int = 0  # as of its last start; a preempted request computes these again
    preemptions: int = 0
    first_token: float = math.nan
    end: float = math.nan


class Scheduler:
    """One replica at work. Give it requests with `submit`, and advance it with `run`."""

    def __init__(self, server: Server) -> None:
        self._server, self._engine = server, server.engine
        self.now, self.tokens = 0.0, 0
        self._arriving: list[tuple[float, int, Request]] = []
        self._waiting: list[deque[Request]] = [deque() for _ in range(server.ranks)]
        self._prompts: list[list[Request]] = [[] for _ in range(server.ranks)]  # partly computed
        self._load = [0] * server.ranks  # requests, whether waiting or running
        self._submitted = 0
        # The requests that are decoding, oldest first, and for each its rank, its tokens and their limit.
        self._running: list[Request] = []
        self._state = np.zeros((3, 0), np.int64)

    def submit(self, request: Request) -> None:
        request.number, self._submitted = self._submitted, self._submitted + 1
        ready = request.arrival + self._engine.overheads.request
        heapq.heappush(self._arriving, (ready, request.number, request))

    def run(self) -> Iterator[Request]:
        """Yield each request as it finishes, until none is left. More may be submitted meanwhile."""
        while self._arriving or any(self._load):
            if not any(self._load):
                self.now = max(self.now, self._arriving[0][0])
            while self._arriving and self._arriving[0][0] <= self.now:
                request = heapq.heappop(self._arriving)[2]
                request.rank = self._load.index(min(self._load))
                self._load[request.rank] += 1
                self._waiting[request.rank].append(request)
            for request in self._step():
                request.end = self.now
                self._load[request.rank] -= 1
                yield request

    def _step(self) -> list[Request]:
        """Run one step with prompts, or some steps without. Return the requests that finish."""
        used = self._make_room()
        decodes = np.bincount(self._state[0], minlength=self._server.ranks).tolist()
        chunks = [
            self._take_prompts(rank, decodes[rank], used[rank]) for rank in range(len(decodes))
        ]
        if not any(chunks):
            return self._decode(decodes)
        mixes = self._engine.mixes
        batches = self._batches(decodes, 0) if mixes else [Batch(0, {})] * len(chunks)
        batches = [
            batch._replace(chunks=[(r.computed, n) for r, n in own])
            for batch, own in zip(batches, chunks, strict=True)
        ]
        drains = not any(self._waiting) and all(
            r.computed + n == r.input + r.generated for own in chunks for r, n in own
        )
        self.now += self._server.step_seconds(batches, drains)
        finished = self._advance(1) if mixes else []
        started: list[Request] = []
        for request, length in (entry for own in chunks for entry in own):
            request.computed += length
            if request.computed == request.input + request.generated:
                self._prompts[request.rank].remove(request)
                request.first_token = request.first_token if request.generated else self.now
                request.generated, self.tokens = request.generated + 1, self.tokens + 1
                (finished if request.generated == request.output else started).append(request)
        if started:
            rows = [(r.rank, r.input + r.generated, r.input + r.output) for r in started]
            self._running += started
            self._state = np.concatenate([self._state, np.transpose(rows)], axis=1)
        return finished

    def _used(self, ahead: int) -> list[float]:
        """The cache's bytes on each rank, `ahead` steps of decoding after the next."""
        ranks, lengths, limits = self._state
        held = self._server.held(limits if self._engine.reserves else lengths + ahead)
        used = np.bincount(ranks, held, self._server.ranks).tolist()
        return [
            size + sum(map(self._needs, prompts))
            for size, prompts in zip(used, self._prompts, strict=True)
        ]

    def _needs(self, request: Request) -> float:
        """The cache's bytes that must be free for a request to start."""
        last = request.output if self._engine.reserves else request.generated + 1
        return float(self._server.held(request.input + last))

    def _make_room(self) -> list[float]:
        """Preempt the newest requests until the next step fits. They go back to the head of the queue."""
        while (most := max(used := self._used(0))) > self._server.pool:
            rank = used.index(most)
            if self._prompts[rank]:
                request = self._prompts[rank].pop()
            else:
                index = int(np.flatnonzero(self._state[0] == rank)[-1])
                request = self._running.pop(index)
                request.generated = int(self._state[1, index]) - request.input
                self._state = np.delete(self._state, index, axis=1)
            self._waiting[rank].appendleft(request)
            request.preemptions += 1
        return used

    def _take_prompts(self, rank: int, decodes: int, used: float) -> list[tuple[Request, int]]:
        """Fill a rank's token budget: first with prompts that have begun, then from its queue."""
        server, prompts, waiting = self._server, self._prompts[rank], self._waiting[rank]
        budget = server.token_budget - decodes * self._engine.mixes
        chunks: list[tuple[Request, int]] = []
        while budget > 0:
            if len(chunks) == len(prompts):
                if not waiting or decodes + len(prompts) >= server.max_running:
                    break
                if (used := used + self._needs(waiting[0])) > server.pool:
                    break
                prompts.append(request := waiting.popleft())
                request.computed = min(server.prefix, request.input - 1)
            request = prompts[len(chunks)]
            length = min(budget, request.input + request.generated - request.computed)
            chunks.append((request, length))
            budget -= length
        return chunks

    def _batches(self, decodes: list[int], ahead: float) -> list[Batch]:
        ranks, lengths, _ = self._state
        keys = {
            most: np.bincount(ranks, np.minimum(lengths + ahead, most), len(decodes))
            for most in self._server.reaches
        }
        return [
            Batch(count, {most: float(sums[rank]) for most, sums in keys.items()})
            for rank, count in enumerate(decodes)
        ]

    def _decode(self, decodes: list[int]) -> list[Request]:
        """Decode until a request ends or arrives, or the cache is full."""
        server, (_, lengths, limits) = self._server, self._state
        # Time is linear in length only within a window and on one side of the roofline.
        steps = int(min((limits - lengths).min(), 64 + lengths.max() // 2))
        if steps > 1 and max(self._used(steps - 1)) > server.pool:
            steps = bisect.bisect(
                range(steps), False, key=lambda n: max(self._used(n)) > server.pool
            )
        seconds = server.step_seconds(self._batches(decodes, (steps - 1) / 2))
        until = math.ceil((self._arriving[0][0] - self.now) / seconds) if self._arriving else steps
        if until < steps:
            steps = max(1, until)
            seconds = server.step_seconds(self._batches(decodes, (steps - 1) / 2))
        self.now += steps * seconds
        return self._advance(steps)

    def _advance(self, steps: int) -> list[Request]:
        """Give each decoding request this many tokens, and return those that are then done."""
        self._state[1] += steps
        self.tokens += steps * len(self._running)
        going = self._state[1] < self._state[2]
        if going.all():
            return []
        finished = [self._running.pop(index) for index in np.flatnonzero(~going)[::-1].tolist()]
        self._state = self._state[:, going]
        return finished[::-1]
