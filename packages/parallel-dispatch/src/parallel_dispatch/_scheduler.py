"""The one scheduler: chunks, order, retries, timeouts, checkpoints and progress."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Generator, Sequence
from typing import Any

from ._backends import Backend, Died, Finished, Started
from ._call import Call
from ._checkpoint import Checkpoint, SaveError
from ._errors import Failure, SharedStateError
from ._progress import progress_bar
from ._reuse import Rounds
from ._run import CHUNK_SECONDS, Item

_TICK = 0.2  # the longest wait, so that the progress bar's clock moves

Batches = Generator[dict[int, Any], None, None]  # of results by index


@dataclasses.dataclass
class Chunk:
    indices: Sequence[int]
    items: list[Item]
    overhead: float = 0.0  # seconds spent reading and sending it
    deadline: float = math.inf


class Scheduler:
    """Runs one call. Each of the backend's slots holds at most one chunk."""

    def __init__(self, call: Call, make_backend: Callable[[Call], Backend]) -> None:
        self.call, self.options = call, call.options
        self.make_backend = make_backend
        self.checkpoint: Checkpoint | None = None
        self.rounds: Rounds | None = None
        self.exhausted = False
        self.source_error: Exception | None = None
        self.read = 0  # items taken from the source
        self.delivered = 0  # results given to the caller
        self.returned: dict[int, Item] = {}  # items to send again, by index
        self.running: dict[int, Chunk] = {}  # by slot
        self.done: dict[int, Any] = {}  # results not yet delivered, by index
        self.failure: tuple[int, Failure] | None = None  # the earliest, if it ends the map
        self.suspects: set[int] = set()  # items that run alone, so that a death has one cause
        self.deaths: collections.Counter[int] = collections.Counter()
        self.size = 1  # how many items take about CHUNK_SECONDS

    def run(self) -> Batches:
        """The results: in batches if the call is lazy, and otherwise in one."""
        with contextlib.ExitStack() as stack:
            self.backend = stack.enter_context(contextlib.closing(self.make_backend(self.call)))
            if self.options.checkpoint is not None:
                self.checkpoint = self.checkpoint or Checkpoint(self.call, self.backend.warn)
                stack.callback(self.checkpoint.close)
            self.source = self.call.items()
            if columns := self.call.lent_columns():
                self.rounds = Rounds(self.source, columns, self.backend.slots)
            self.bar = stack.enter_context(progress_bar(self.call))
            # Without copies, a result may be a view of a buffer that the next read refills.
            may_read_ahead = self.call.copy_policy != "never"
            while True:
                if may_read_ahead or not self._can_yield():
                    self._fill()
                if self._can_yield():
                    if self.checkpoint:
                        self.checkpoint.stop_watching()
                    yield self._take_ready()
                elif self._is_waiting():
                    self._wait()
                else:
                    break
        if self.failure:
            index, failure = self.failure
            raise failure.as_error(index, dict(sorted(self.done.items())))
        if self.source_error:
            raise self.source_error
        yield self._take_ready()

    def _can_yield(self) -> bool:
        if not self.options.ordered:
            return bool(self.done)
        return self.call.lazy and self.delivered in self.done

    def _take_ready(self) -> dict[int, Any]:
        if self.options.ordered:
            ready = itertools.takewhile(self.done.__contains__, itertools.count(self.delivered))
            batch = {index: self.done.pop(index) for index in ready}
        else:
            batch, self.done = self.done, {}
        self.delivered += len(batch)
        return batch

    def _is_waiting(self) -> bool:
        # Items before a failure still finish, so the error is the one that the plain loop raises.
        end = self.failure[0] if self.failure else math.inf
        return any(chunk.indices[0] < end for chunk in self.running.values())

    def _fill(self) -> None:
        """Give a chunk to each free slot."""
        for slot in self.backend.usable_slots():
            if slot not in self.running:
                start = time.perf_counter()
                chunk = self._resend() or self._read()
                if chunk is None:
                    return
                self.backend.submit(slot, chunk.indices, chunk.items)
                chunk.overhead = time.perf_counter() - start
                self.running[slot] = chunk

    def _window(self) -> float:
        """How far a lazy map may read ahead of what it has yielded. It opens gradually."""
        if not self.call.lazy:
            return math.inf
        ahead = min(max(4 * self.size, 16), 4 + self.delivered)
        return self.backend.slots * max(ahead, 2 * self.backend.min_chunk)

    def _chunk_size(self) -> int:
        if self.options.timeout is not None:
            return 1
        size = min(self.size, self._window() / (2 * self.backend.slots))
        # Smaller towards the end, so that workers end together.
        size = min(size, (self._unread() + len(self.returned)) / (2 * self.backend.slots))
        return max(int(size), self.backend.min_chunk)

    def _unread(self) -> float:
        return math.inf if self.call.length is None else self.call.length - self.read

    def _resend(self) -> Chunk | None:
        """A chunk of the items that a worker handed back or lost."""
        end = self.failure[0] if self.failure else math.inf
        indices = sorted(index for index in self.returned if index < end)[: self._chunk_size()]
        if not indices:
            return None
        indices = [*itertools.takewhile(lambda i: i not in self.suspects, indices)] or indices[:1]
        return Chunk(indices, [self.returned.pop(index) for index in indices])

    def _read(self) -> Chunk | None:
        """A chunk of new items, leaving out those that the checkpoint has."""
        while not (self.exhausted or self.failure):
            size = self._chunk_size()
            if self.read + size - self.delivered > self._window():
                return None
            if not (items := self._next_items(size)):
                return None
            start, self.read = self.read, self.read + len(items)
            indices: Sequence[int] = range(start, self.read)
            if self.checkpoint and (saved := self.checkpoint.find(indices, items)):
                self.done.update(saved)
                self._advance(len(saved))
                indices = [index for index in indices if index not in saved]
                items = [items[index - start] for index in indices]
            if items:
                return Chunk(indices, items)
        return None

    def _next_items(self, size: int) -> list[Item]:
        """Up to `size` items. An error is raised after the items before it, as in the plain loop."""
        if rounds := self.rounds:
            round_size = min(self._window(), self.backend.slots * max(8 * self.size, 64))
            items = rounds.take(size, int(round_size), self._first_in_use())
            self.exhausted, self.source_error = rounds.is_exhausted, rounds.error
            return items
        items = []
        try:
            items.extend(itertools.islice(self.source, size))
        except Exception as error:
            self.source_error = error
        self.exhausted = len(items) < size
        return items

    def _first_in_use(self) -> int:
        """The index of the first item that the plain loop would not yet be done with."""
        in_use = [self.read, *self.returned, *(x.indices[0] for x in self.running.values())]
        if self.call.lazy:  # a result may be a view of its item, which the caller has yet to read
            in_use += self.done
        return min(in_use)

    def _longest_wait(self) -> float:
        return _TICK

    def _wait(self) -> None:
        deadline = min(chunk.deadline for chunk in self.running.values())
        before = time.monotonic()
        for event in self.backend.wait(max(0.0, min(self._longest_wait(), deadline - before))):
            match event:
                case Started(slot) if self.options.timeout is not None:
                    self.running[slot].deadline = time.monotonic() + self.options.timeout
                case Finished(slot):
                    self._finished(self.running.pop(slot), event)
                case Died(slot, reason, index):
                    self._died(self.running.pop(slot), reason, index)
        for slot, chunk in list(self.running.items()):
            # Only an item that was overdue before the wait has had its chance to report.
            if chunk.deadline <= before:
                self.backend.kill(slot)
                del self.running[slot]
                summary = f"timed out after {self.options.timeout:g} s, and its worker was killed."
                failure = Failure(TimeoutError(f"It {summary}"), summary)
                self._record(chunk.indices, [failure], [self.options.timeout])
        self._advance(0)

    def _finished(self, chunk: Chunk, event: Finished) -> None:
        count = len(event.values)
        self.returned.update(zip(chunk.indices[count:], chunk.items[count:], strict=True))
        fitting = int(count * CHUNK_SECONDS / max(event.seconds + chunk.overhead, 1e-9))
        self.size = max(1, min(fitting, 4 * count, self.backend.max_chunk))
        self._record(chunk.indices[:count], event.values, event.durations)

    def _died(self, chunk: Chunk, reason: str, culprit: int | None) -> None:
        self.returned.update(zip(chunk.indices, chunk.items, strict=True))
        if len(chunk.indices) == 1:
            culprit = chunk.indices[0]
        if culprit is None or culprit not in chunk.indices:
            self.suspects.update(chunk.indices)
            return
        self.suspects.add(culprit)
        self.deaths[culprit] += 1
        if (tries := self.deaths[culprit]) > self.options.retries:
            del self.returned[culprit]
            summary = (
                f"lost its worker on {'its one try' if tries == 1 else f'each of {tries} tries'}: "
                f"{reason}.\nIf it ran out of memory, use fewer workers. If it crashed, "
                'backend="serial" runs it in this process.'
            )
            failure = Failure(ChildProcessError(f"The worker died: {reason}."), summary)
            self._record([culprit], [failure], [None])

    def _record(
        self, indices: Sequence[int], values: list[Any], durations: Sequence[float | None]
    ) -> None:
        """Take in the final outcomes of some items: a result or a `Failure` for each."""
        results = dict(zip(indices, values, strict=True))
        if Failure in set(map(type, values)):
            for index in [index for index, value in results.items() if type(value) is Failure]:
                self._failed(index, results.pop(index))
        self.done.update(results)
        if self.checkpoint:
            try:
                self.checkpoint.save(indices, values, durations)
            except SaveError as error:
                self._not_saved(error)
        self._advance(len(values))

    def _not_saved(self, error: SaveError) -> None:
        failure = Failure(error.__cause__ or error, str(error))
        raise failure.as_error(error.index, self.done) from failure.error

    def _failed(self, index: int, failure: Failure) -> None:
        if isinstance(failure.error, SharedStateError):
            raise failure.error
        if self.options.on_error == "return":
            self.done[index] = failure.as_error(index)
        elif self.failure is None or index < self.failure[0]:
            self.failure = index, failure

    def _advance(self, count: int) -> None:
        self.bar(count)
        self.backend.note_progress(count)
