"""The one search: over a space of points, each with a costly evaluation, towards an objective.

`fit`, its advice and `plan_serving` differ only in those three. A space is given by a start and the
neighbours of each point, or as a row of points that pass up to some boundary and fail beyond it.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, TypeVar

P = TypeVar("P", bound=Hashable)
R = TypeVar("R")
_LEAST_GAIN = 0.002  # of a move that is worth making


class Search(Generic[P, R]):
    """Evaluates each point at most once.

    `evaluate` gives None for a point that has no result. `objective` is to be made small, and is
    infinite for a result that fails, such as a plan that does not fit.
    """

    def __init__(self, evaluate: Callable[[P], R | None], objective: Callable[[R], float]) -> None:
        self._evaluate, self._objective = evaluate, objective
        self.results: dict[P, R | None] = {}

    def result(self, point: P) -> R | None:
        if point not in self.results:
            self.results[point] = self._evaluate(point)
        return self.results[point]

    def cost(self, point: P) -> float:
        result = self.result(point)
        return math.inf if result is None else self._objective(result)

    def passes(self, point: P) -> bool:
        return self.cost(point) < math.inf

    def ranked(self) -> list[R]:
        """The results so far that pass, best first."""
        points = sorted(filter(self.passes, self.results), key=self.cost)
        return [result for point in points if (result := self.results[point]) is not None]

    def climb(self, point: P, neighbours: Callable[[P], Iterable[P]]) -> P:
        """Move to the first neighbour that is better, until there is none."""
        while True:
            goal = (1 - _LEAST_GAIN) * self.cost(point)
            better = next((other for other in neighbours(point) if self.cost(other) < goal), None)
            if better is None:
                return point
            point = better

    def last_passing(self, points: Sequence[P], guess: int | None = None) -> P | None:
        """The last point that passes, of a row in which all those before it do too.

        With a `guess` at its position, the search starts there, and takes ever longer strides.
        """
        low, high, stride = 0, len(points), 1  # those before `low` pass, and those from `high` fail
        while guess is not None and low <= guess < high:
            if self.passes(points[guess]):
                low, guess = guess + 1, min(guess + stride, high - 1)
            else:
                high, guess = guess, max(guess - stride, low)
            stride *= 2
            if low > 0 and high < len(points):
                break
        count = bisect.bisect(points, False, low, high, key=lambda point: not self.passes(point))
        return points[count - 1] if count else None
