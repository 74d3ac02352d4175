"""`Rows`: a table's gradient as the primitives hold it."""

from __future__ import annotations

from typing import Any, NamedTuple

from jax import Array

from .._types import trailing
from .portable import take


class Rows(NamedTuple):
    """A table of zeros with a row added at each id. An id outside the table counts for nothing.

    A plain list has one row for each id. The gradient of bags is factored: it has one row for each
    bag, which all its ids share. Either may have leading axes, and each line of a factored list
    then has its own rows. In both kinds, the axes of a row start at `ids.ndim`.

    Attributes:
        ids: int32, of shape `(*lines,)`, or `(*lines, count)` if the list is factored.
        rows: Of shape `(*lines, *row)`, or `(*lines, bags, *row)` if it is factored.
        sources: If the list is factored, which of its line's rows each id gets.
        weights: In a factored list, a factor for each id, or None.
    """

    ids: Array
    rows: Array
    sources: Any = None
    weights: Any = None

    @property
    def line_axes(self) -> int:
        """The number of leading axes that all the arrays share."""
        return self.ids.ndim - (self.sources is not None)

    def at(self, positions: Array) -> Array:
        """For a list whose ids have one axis, the rows of the ids at `positions`."""
        rows = take(self.rows, positions if self.sources is None else take(self.sources, positions))
        if self.weights is None:
            return rows
        return rows * trailing(take(self.weights, positions), rows.ndim)
