"""Sets of moments."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np


class Intervals:
    """The union of some things that have a `start` and an `end`."""

    def __init__(self, spans: Iterable[Any]) -> None:
        pairs = np.array([(span.start, span.end) for span in spans], float).reshape(-1, 2)
        starts, ends = pairs[np.argsort(pairs[:, 0])].T
        ends = np.maximum.accumulate(ends)
        opens = np.flatnonzero(starts > np.append(-np.inf, ends)[:-1])
        self.starts, self.ends = starts[opens], np.append(ends[opens[1:] - 1], ends[-1:])
        self.seconds = float((self.ends - self.starts).sum())

    def within(self, starts: Any, ends: Any) -> Any:
        """The seconds of the set that lie between each start and its end."""
        if not len(self.starts):
            return np.zeros_like(starts, float)
        edges = np.column_stack([self.starts, self.ends]).ravel()
        totals = np.cumsum(self.ends - self.starts)
        before = np.column_stack([np.append(0.0, totals[:-1]), totals]).ravel()
        return np.interp(ends, edges, before) - np.interp(starts, edges, before)

    def shared_with(self, other: Intervals) -> float:
        return float(self.within(other.starts, other.ends).sum())
