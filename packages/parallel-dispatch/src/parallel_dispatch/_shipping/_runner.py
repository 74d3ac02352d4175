"""A worker's side: load a job, and run its chunks."""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import sys
import time
from collections.abc import Callable, MutableMapping, MutableSequence
from typing import Any

import jax
import numpy as np

from .._compat import jax_has_started
from .._errors import Failure
from .._reach import Guarded
from .._run import ItemFunction, bind, config_vars, run_chunk
from ._code import unpacker
from ._columns import PLAIN, pack_column, quick_copy
from ._job import Job
from ._messages import (
    Reply,
    pickle_failure,
    pickle_result,
    unpack_chunk,
)
from ._pickler import Parcel
from ._reporting import Report, reporting_to_caller
from ._state import Lacking, assign

_PLATFORM_OPTIONS = ("jax_platforms", "jax_platform_name", "jax_default_device")
_serving = False


def in_worker() -> bool:
    """Whether this process is a worker process or a Ray actor of a map."""
    return _serving


def choose_platform(environ: MutableMapping[str, str], has_accelerator: bool) -> None:
    """Set a worker's variables so that JAX uses its accelerator, or else leaves them all alone.

    A caller often keeps itself on the CPU precisely to leave the accelerators to the workers.
    """
    if not has_accelerator:
        environ["JAX_PLATFORMS"] = "cpu"
        return
    for name in map(str.upper, _PLATFORM_OPTIONS):
        if environ.get(name, "").startswith("cpu"):
            del environ[name]


class Runner:
    """Serves one caller's jobs, one after another.

    Args:
        cursor: its first entry is kept at the index of the running item, or at -1.
        has_accelerator: whether this worker holds a GPU or a TPU.
        send: sends a message to the caller at once. Without it, reports wait for the next reply.
    """

    def __init__(
        self,
        cursor: MutableSequence[int] | memoryview,
        has_accelerator: bool,
        send: Callable[[bytes], None] | None = None,
    ) -> None:
        global _serving
        _serving = True
        self._cursor, self._has_accelerator, self._send = cursor, has_accelerator, send
        self._call: ItemFunction | None = None
        self._scope = contextlib.ExitStack()
        self._reports: list[Report] = []
        # JAX has read its variables already, so the options must change too.
        choose_platform(os.environ, has_accelerator)
        if has_accelerator:
            for name in _PLATFORM_OPTIONS:
                if str(jax.config.values[name]).startswith("cpu"):
                    jax.config.update(name, "" if name == "jax_platform_name" else None)
        else:
            jax.config.update("jax_platforms", "cpu")
            jax.config.update("jax_platform_name", "")

    def begin(self, job: Job) -> bytes:
        """Load a job. The reply's values hold one failure, or nothing."""
        self.end()
        try:
            sys.path[:] = dict.fromkeys([*job.sys_path, *sys.path])
            importlib.invalidate_caches()
            _configure(job.jax_config)
            unpacker.begin(job.code, job.arrays)
            assign(job.state, self._scope)
            f = unpacker.code(job.function, comes_back=False)
            job.shared.load()  # so that a failure shows once, and not for each item
            self._scope.enter_context(np.errstate(**job.numpy_errors))
            _configure(job.jax_config)  # imports may have defined options, or changed them
            self._scope.enter_context(config_vars(dict(job.config_vars.load())))
            self._scope.enter_context(reporting_to_caller(job.reporting, self._report))
        except Lacking as lacking:
            return pickle.dumps(Reply(lacks=lacking.places))
        except BaseException as error:
            return pickle.dumps(Reply([_pickled(Failure.raised(error))]))
        if job.own_generators is not None:
            f = Guarded(f, job.own_generators)
        if job.takes_only_items:
            self._call = lambda index, item: f(*item)
        else:  # each item loads its own copy, so that none sees another's changes
            self._call = bind(f, job.argnums, job.shared.load)
        self._keep_going, self._is_timed = job.keep_going, job.is_timed
        return pickle.dumps(Reply())

    def run(self, chunk: bytes) -> bytes:
        """Run a chunk of the current job, and give the reply."""
        start = time.perf_counter()
        try:
            indices, items = unpack_chunk(chunk, self._scope)
        except Lacking as lacking:
            return pickle.dumps(Reply(has_unpacked=False, lacks=lacking.places))
        except Exception as error:  # it fails the first item, and the others are sent again
            return pickle.dumps(Reply([_pickled(Failure.raised(error))], [0.0], has_unpacked=False))
        values, durations = run_chunk(self._run_item, indices, items, self._keep_going)
        self._cursor[0] = -1
        values = [_pickled(x) if type(x) is Failure else x for x in values]
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        reports, self._reports = self._reports, []
        is_on_cpu = self._has_accelerator and jax_has_started() and jax.default_backend() == "cpu"
        column = pack_column(values)
        reply = Reply(
            values=values if column is None else column,
            durations=durations if self._is_timed else (),
            seconds=time.perf_counter() - start,
            reports=reports,
            wastes_accelerator=is_on_cpu,
        )
        return pickle.dumps(reply, 5)

    def end(self) -> None:
        """Undo the job's settings, and let go of its memory."""
        self._call = None
        self._scope.close()
        unpacker.begin({}, Parcel(b""))

    def _run_item(self, index: int, item: Any) -> Any:
        self._cursor[0] = index
        if type(item) is not tuple:
            if isinstance(item, str):  # why the caller could not pickle it
                raise TypeError(item)
            item = pickle.loads(item)
        assert self._call is not None
        result = self._call(index, item)
        if type(result) in PLAIN:
            return result
        copy = quick_copy(result)  # now, since the next item may refill it
        return pickle_result(result, unpacker.dumps) if copy is NotImplemented else copy

    def _report(self, report: Report) -> None:
        if self._send is None:
            self._reports.append(report)
        else:
            self._send(pickle.dumps(Reply(reports=[report], is_answer=False)))


def _pickled(failure: Failure) -> tuple[bytes, str, str]:
    return pickle_failure(failure, unpacker.dumps, pickle.loads)


def _configure(config: dict[str, Any]) -> None:
    current = jax.config.values
    for name, value in config.items():
        if current.get(name, value) != value:
            jax.config.update(name, value)
