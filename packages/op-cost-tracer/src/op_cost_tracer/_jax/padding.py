"""How many rows of a grouped matmul lie in its groups. The others are padding, and cost nothing.

Expert parallelism receives its tokens in a buffer that is sized for the worst case. The sizes of the
groups then depend on data, but the op that made the buffer shows how much it put in. A buffer is
sorted and cast on its way to the matmuls, so it is recognised by its number of rows, in a matmul that
depends on it. The backward pass reads saved copies, and is taken to be like the forward pass.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

from jax.extend.core import JaxprEqn

from op_cost_tracer._graph.nodes import Value
from op_cost_tracer._graph.tables import Table
from op_cost_tracer._jax._compat import Aval

PADDERS = ("ragged_all_to_all", "all_to_all", "pad")


class Padding:
    def __init__(self, assume: Callable[[str], None], doubt: Callable[[str], None]) -> None:
        self._assume, self._doubt = assume, doubt
        self._filled: dict[int, int | None] = {}  # by a buffer's rows; None if it is not known
        # The rows of the buffers that a value depends on, and that the current equation does.
        self._behind: dict[Value, frozenset[int]] = {}
        self._current: frozenset[int] = frozenset()
        self._multiplied: set[int] = set()

    def enter(self, operands: Sequence[Value]) -> frozenset[int]:
        """Start on an equation. The result is for `leave`."""
        outer = self._current
        if self._behind:
            self._current = outer.union(*(self._behind.get(value, ()) for value in operands))
        return outer

    def leave(self, outer: frozenset[int], outputs: Sequence[Value]) -> None:
        for value in outputs if self._current else ():
            self._behind[value] = self._current.union(self._behind.get(value, ()))
        self._current = outer

    def note(self, eqn: JaxprEqn) -> None:
        """Record the buffer that one of `PADDERS` makes."""
        old, new = (cast(Aval, var.aval) for var in (eqn.invars[0], eqn.outvars[0]))
        if len(new.shape) < 2 or "float" not in new.dtype.name:
            return
        sent, rows = math.prod(old.shape[:-1]), math.prod(new.shape[:-1])
        if eqn.primitive.name == "all_to_all":  # of equal parts, which only padding can make equal
            self._filled.setdefault(rows, None)
        elif rows > sent and old.shape[1:] == new.shape[1:]:
            self._filled[rows] = self._filled.get(sent, sent)
        else:
            return
        self._current |= {rows}

    def filled(self, rows: int) -> int:
        """The rows of a buffer that hold something, if it is known to be padded, or else all."""
        return self._filled.get(rows) or rows

    def rows_in_groups(self, rows: int, known: Table | None, line: str) -> int:
        """On the busiest device, and the mean trip. `known` has them if they are constants."""
        if known is not None:
            counts: Any = known.values
            trips = tuple(at for at, dim in enumerate(known.dims) if dim.mesh_axis is None)
            return max(1, min(rows, round(counts.mean(trips).max())))
        if rows not in self._current and rows not in self._multiplied:
            return rows
        self._multiplied.add(rows)
        text = f"The grouped matmul at {line} has a buffer of {rows:,} rows"
        if self._filled[rows] is None:
            self._doubt(
                f"{text} from an all-to-all, which all count, though some may be padding. Give "
                "the share that is in use with region(name, density=...)."
            )
        else:
            self._assume(f"{text}. With even routing, {self.filled(rows):,} are in its groups.")
        return self.filled(rows)
