"""A `concurrent.futures.Executor` on the scheduler and workers of the maps.

Submitted tasks are the items of one unordered map, whose function calls each task. A thread runs that
map for as long as there are tasks. Then it ends, and its workers go back to the pool.
"""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
from pytree_types import ConfigVar

from ._backends import Finished
from ._call import Call
from ._checkpoint import Checkpoint, SaveError
from ._compat import config_key, thread_config
from ._errors import Failure
from ._map import backend_for
from ._options import Options
from ._reach import Guarded, Own, Repeats, generators_in
from ._run import Item, config_vars
from ._scheduler import Chunk, Scheduler
from ._shipping import portable_config
from ._snapshots import copy_if_small, is_immutable

_LINGER_SECONDS = 0.01  # for which the map waits for another task, as a new one takes 2 ms to start
_POLL_SECONDS = 0.002  # between looks for new tasks, while some workers are busy and some are not


class Executor(concurrent.futures.Executor):
    """Runs calls on the workers of `parallel_map`, and gives a future for each.

    It works wherever the standard executors do: with `as_completed`, `wait`, asyncio's
    `run_in_executor`, and as scipy's `workers=executor.map`.

    >>> with Executor(backend="threads") as executor:
    ...     print(executor.submit(pow, 2, 5).result(), list(executor.map(abs, [-1, -2])))
    32 [1, 2]

    Args:
        workers: the most tasks that run at once. By default, as many as there are cores.
        **options: those of `parallel_map`, but for `map_argnums` and the backends `"devices"` and
            `"hosts"`. A task's index, as for `key`, is the number of tasks submitted before it. A
            failed task's future raises what the task raised, or with `on_error="return"` has a
            `MapError` as its result.

    Raises:
        ValueError: an option is invalid, or the backend cannot honour it.
        TypeError: there is no such option.
    """

    def __init__(self, workers: int | None = None, **options: Any) -> None:
        self._options = Options.of({"progress": False, **options, "workers": workers}, "Executor")
        self._backend = backend_for(self._options)
        for name in ("map_argnums", "ordered"):
            if name in options:
                raise TypeError(f"Executor() got an unexpected keyword argument {name!r}")
        if self._options.backend in ("devices", "hosts"):
            raise ValueError(
                f"An Executor cannot use backend={self._options.backend!r}, which needs the whole "
                'map in advance. Use parallel_imap, or "processes", "threads", "serial" or "ray".'
            )
        self._queue = _Queue()
        self._lock = threading.RLock()  # for the fields below, and for adding to the queue
        self._thread: threading.Thread | None = None
        self._is_shut_down = False
        self._settings: _Settings | None = None  # of the last task

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Schedule `fn(*args, **kwargs)`, under the JAX options that hold now.

        Raises:
            RuntimeError: the executor has been shut down.
            TypeError: `fn` is not callable, or `key=` is given here and to the executor.
        """
        if not callable(fn):
            raise TypeError(f"fn must be callable, got {fn!r}. Write executor.submit(f, item).")
        if self._options.key is not None and "key" in kwargs:
            raise TypeError("key= is given both to the Executor and to submit. Drop one of them.")
        generators = {}
        if kwargs or not is_immutable(args):
            generators = generators_in([args, kwargs])
            if self._backend.copy_policy == "always" and not generators:
                args, kwargs = copy_if_small((args, kwargs))  # the caller may go on to change them
        future: Future[Any] = Future()
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError("Cannot submit to an Executor after its shutdown.")
            index = self._queue.submitted
            self._queue.submitted += 1
            if self._options.key is not None:
                kwargs["key"] = jax.random.fold_in(self._options.key, index)
            if self._settings is None or self._settings.key != _Settings.current_key():
                self._settings = _Settings.current()
            task = _Task(future, index, fn, args, kwargs, self._settings, generators)
            if self._thread is None:
                thread = threading.Thread(target=self._serve, name="parallel_dispatch.Executor")
                thread.start()
                self._thread = thread
            self._queue.waiting.append(task)
        if not self._queue.has_news.is_set():
            self._queue.has_news.set()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks. The workers are kept for later maps, until `shutdown()` ends them.

        Args:
            wait: whether to return only when all tasks have ended. Ctrl-C then stops them.
            cancel_futures: whether to cancel the tasks that have not started.
        """
        with self._lock:
            self._is_shut_down, thread = True, self._thread
        self._queue.has_news.set()
        if cancel_futures:
            self._queue.cancel_all()
        if wait and thread and thread is not threading.current_thread():
            try:
                thread.join()
            except KeyboardInterrupt:
                self._queue.interrupt()
                raise

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:  # type: ignore[override]
        is_interrupted = kind is not None and issubclass(kind, KeyboardInterrupt)
        if is_interrupted:
            self._queue.interrupt()
        self.shutdown(wait=not is_interrupted)

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not self._queue.waiting:
                    self._thread = None
                    return
            _TaskScheduler(self._queue, self._options).serve()


class _Settings(NamedTuple):
    """A thread's JAX options and `ConfigVar`s."""

    key: Hashable
    config: dict[str, Any]
    variables: dict[ConfigVar[Any], Any]

    @staticmethod
    def current_key() -> Hashable:
        return config_key(), tuple(ConfigVar.active().items())

    @classmethod
    def current(cls) -> _Settings:
        return cls(cls.current_key(), portable_config(), ConfigVar.active())


class _Task(NamedTuple):
    future: Future[Any]
    number: int
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    settings: _Settings
    generators: dict[int, object]  # the random generators in its arguments, by id


class _Queue:
    """What an executor keeps from one run of the scheduler to the next."""

    def __init__(self) -> None:
        self.waiting: collections.deque[_Task] = collections.deque()
        self.has_news = threading.Event()  # a task has come, or none will
        self.submitted = 0
        self.read = 0  # tasks that have been taken
        self.is_interrupted = False
        self.checkpoint: Checkpoint | None = None
        self.repeats = Repeats()

    def take(self) -> _Task | None:
        """The next task that is not cancelled. From now on, it cannot be."""
        with contextlib.suppress(IndexError):
            while True:
                task = self.waiting.popleft()
                if task.future.set_running_or_notify_cancel():
                    return task
        return None

    def next_kind(self) -> object:
        try:
            return _kind_of(self.waiting[0].fn)
        except IndexError:
            return None

    def cancel_all(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                future = self.waiting.popleft().future
                future.cancel()
                future.set_running_or_notify_cancel()

    def interrupt(self) -> None:
        self.is_interrupted = True
        self.cancel_all()


def _kind_of(fn: object) -> object:
    """What tasks that take a similar time are likely to share."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(fn, "__code__", fn)


def run_task(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The function of an executor's map. Checkpoints store its name."""
    return fn(*args, **kwargs)


def _run_under(
    config: dict[str, Any], variables: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with thread_config(config), config_vars(dict(variables)):
        return fn(*args, **kwargs)


class _TaskScheduler(Scheduler):
    """Takes its items from a queue that is still growing, and gives their outcomes to futures."""

    def __init__(self, queue: _Queue, options: Options) -> None:
        self._queue, self._given = queue, options
        self._tasks: dict[int, _Task] = {}  # by this scheduler's index, until they end
        self._own_settings = _Settings.current()
        self._timed_kind: object = None  # of the tasks by which the size of chunks was set
        self._last_fn: object = None
        self._reaches_generator = False
        backend = backend_for(options)
        options = dataclasses.replace(
            options, map_argnums=(0, 1, 2), key=None, on_error="return", ordered=False
        )
        call = Call(run_task, [iter(())] * 3, {}, options, True, backend.copy_policy)
        call.is_live = True
        super().__init__(call, backend)
        self.checkpoint, self.read = queue.checkpoint, queue.read

    def serve(self) -> None:
        """Run tasks until there are none."""
        try:
            for batch in self.run():
                for index, value in batch.items():
                    self._settle(self._tasks.pop(index), value)
        except BaseException as error:  # no task's own: the workers cannot start, for instance
            for index, value in self.done.items():
                self._settle(self._tasks.pop(index), value)
            for task in [*self._tasks.values(), *iter(self._queue.take, None)]:
                task.future.set_exception(error)
        self._queue.checkpoint, self._queue.read = self.checkpoint, self.read

    def _settle(self, task: _Task, value: Any) -> None:
        if type(value) is not Failure:
            task.future.set_result(value)
        elif self._given.on_error == "return":
            task.future.set_result(value.as_error(task.number))
        else:
            if value.traceback and value.error.__traceback__ is None:  # pickling dropped it
                value.error.add_note(f"In the worker:\n{value.traceback.rstrip()}")
            task.future.set_exception(value.error)

    def _failed(self, index: int, failure: Failure) -> None:
        self.done[index] = failure

    def _not_saved(self, error: SaveError) -> None:
        if isinstance(error.__cause__, OSError):  # it would fail every other task too
            super()._not_saved(error)
        self.done[error.index] = Failure(TypeError(f"The task {error}"), str(error))

    def _window(self) -> float:
        return math.inf

    def _unread(self) -> float:
        return len(self._queue.waiting)

    def _longest_wait(self) -> float:
        if self._queue.is_interrupted:
            raise concurrent.futures.CancelledError("The Executor was interrupted.")
        has_free_slot = len(self.running) < self.backend.slots
        return _POLL_SECONDS if has_free_slot else super()._longest_wait()

    def _next_items(self, size: int) -> list[Item]:
        self._queue.has_news.clear()
        if not (self._tasks or self._queue.waiting):
            self._queue.has_news.wait(_LINGER_SECONDS)
            self.size = size = 1  # new work may be much slower than the last
        items: list[Item] = []
        while len(items) < size:
            is_known_to_be_quick = self._queue.next_kind() is self._timed_kind
            if (items and not is_known_to_be_quick) or not (task := self._queue.take()):
                break
            self._tasks[self.read + len(items)] = task
            if task.number >= self.call.revision:  # it came after the caller's state was last read
                self.call.revision = self._queue.submitted
            if task.fn is not self._last_fn:
                self._last_fn, self._reaches_generator = task.fn, bool(generators_in(task.fn))
            items.append((self._function_of(task), task.args, task.kwargs))
            if not is_known_to_be_quick:
                break
        return items

    def _finished(self, chunk: Chunk, event: Finished) -> None:
        self._timed_kind = _kind_of(self._tasks[chunk.indices[0]].fn)
        super()._finished(chunk, event)

    def _function_of(self, task: _Task) -> Callable[..., Any]:
        """The task's function, under its settings, and kept from generators that tasks share."""
        fn = task.fn
        if not self.call.may_share_generators:
            if task.generators and self._queue.repeats.add(task.generators):
                fn = Guarded(fn, Own())
            elif self._reaches_generator:
                fn = Guarded(fn, Own([*range(len(task.args)), *task.kwargs]))
        if task.settings.key != self._own_settings.key:
            variables = list(task.settings.variables.items())
            fn = functools.partial(_run_under, task.settings.config, variables, fn)
        return fn
