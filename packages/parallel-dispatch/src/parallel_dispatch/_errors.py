"""How an item fails, and the warnings of a map."""

from __future__ import annotations

import dataclasses
import os
import sys
import traceback
import warnings
from typing import Any


class MapError(RuntimeError):
    """An item of a map failed. `__cause__` is what it raised.

    Args:
        message: what went wrong.
        index: the item's position.
        results: the finished results by index. From `parallel_imap`, those not yet yielded.
        traceback: the item's traceback as text, or "" if it timed out or its worker died.

    The last three are also attributes.
    """

    __module__ = "parallel_dispatch"

    def __init__(
        self, message: str, index: int, results: dict[int, Any] | None = None, traceback: str = ""
    ) -> None:
        super().__init__(message)
        self.index = index
        self.results = results or {}
        self.traceback = traceback

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = (*self.args, self.index, self.results, self.traceback)
        return type(self), arguments, {"__cause__": self.__cause__}


class StaleCheckpointWarning(UserWarning):
    """With `on_change="keep"`, results are used that were saved under other code or values.

    The message names what has changed.
    """

    __module__ = "parallel_dispatch"


class SharedStateError(ValueError):
    """Items cannot share some state as they do in the loop. It is no one item's failure."""


@dataclasses.dataclass(frozen=True)
class Failure:
    """Stands in place of an item's result."""

    error: BaseException
    summary: str  # completes the sentence "Item 3 ..."
    traceback: str = ""

    @classmethod
    def raised(cls, error: BaseException) -> Failure:
        return cls(error, f"raised {describe(error)}", "".join(traceback.format_exception(error)))

    def as_error(self, index: int, results: dict[int, Any] | None = None) -> MapError:
        message = f"Item {index} {self.summary}"
        if self.traceback and self.error.__traceback__ is None:  # pickling dropped it
            message += f"\n\nIn the worker:\n{self.traceback.rstrip()}"
        error = MapError(message, index, results, self.traceback)
        error.__cause__ = self.error
        return error


def describe(error: BaseException) -> str:
    """An exception's class and text, even if its `__str__` fails."""
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__


def warn_caller(warning: Warning) -> None:
    """Issue a warning from the line that called into this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(os.path.dirname(__file__) + os.sep):
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)
