"""A signal that asks `multihost-run` to stop."""

from __future__ import annotations

import math
import signal
import time

_SAME_KEYSTROKE = 0.5  # seconds; a wrapper such as `uv run` may repeat the terminal's signal


class StopRequest:
    """The first signal that has come, and the time that the hosts have to act on it."""

    def __init__(self, grace: float) -> None:
        self._grace = grace
        self.number = 0
        self._came_at = self._deadline = math.inf
        self._taken = False

    def listen(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._receive)
        if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # under nohup it stays ignored
            signal.signal(signal.SIGHUP, self._receive)

    def take(self) -> int:
        """The signal to pass on, once. Otherwise 0."""
        if self._taken or not self.number:
            return 0
        self._taken = True
        # Programs save on SIGTERM, and would just die of a closed terminal's SIGHUP.
        return signal.SIGTERM if self.number == signal.SIGHUP else self.number

    def hurry(self) -> None:
        self._deadline = -math.inf

    def is_overdue(self) -> bool:
        return time.monotonic() > self._deadline

    def _receive(self, number: int, _: object) -> None:
        now = time.monotonic()
        if not self.number:
            self.number, self._came_at, self._deadline = number, now, now + self._grace
        elif number == signal.SIGINT and now > self._came_at + _SAME_KEYSTROKE:
            self.hurry()
