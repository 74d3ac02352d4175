"""Kept worker processes on this machine."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pickle
import signal
import sys
import threading
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .._call import Call
from .._compat import Launcher
from .._shipping import LARGE, Job, Parcel, Runner, choose_platform, in_worker
from ._hardware import cpu_count, visible_gpus
from ._memory import LastArrays, Segment
from ._pool import Pool, Worker, WorkerLost
from ._remote import Remote

if TYPE_CHECKING:
    from multiprocess.connection import Connection

START_METHOD = "forkserver" if sys.platform == "linux" else "spawn"
_BLAS_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_BEGIN, _RUN, _END = b"b", b"r", b"e"


class Processes(Remote):
    honours = ("on_error", "timeout", "gpu_per_worker")
    mapped_arrays = "map"
    launcher: Launcher | None = None
    last_arrays = LastArrays()

    def __init__(self, call: Call) -> None:
        if os.name != "posix":
            raise RuntimeError('backend="processes" needs Linux, macOS or WSL. Use "threads".')
        options = call.options
        cores = 1 if in_worker() else cpu_count()
        self.gpus = visible_gpus() if options.gpu_per_worker else []
        self.slots = options.workers or len(self.gpus) or cores
        if options.gpu_per_worker and self.slots > len(self.gpus):
            raise ValueError(
                f"gpu_per_worker=True needs {self.slots} GPU(s), but {len(self.gpus)} are visible. "
                "Lower workers=, or list the GPUs in CUDA_VISIBLE_DEVICES."
            )
        defaults = dict.fromkeys(_BLAS_THREADS, "1")
        defaults["PJRT_NPROC"] = str(max(1, cores // self.slots))
        defaults["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        self._defaults = defaults
        super().__init__(call)

    def prepare(self, job: Job, arrays: list[jax.Array]) -> _Message:
        self.environ = self._defaults | dict(os.environ)
        if job.arrays.buffers:
            large = [x for x in arrays if x.nbytes >= LARGE]
            job.arrays = Parcel(
                job.arrays.payload, self.last_arrays.segment(large, list(job.arrays.buffers))
            )
        job.shared, job.config_vars = _in_memory(job.shared), _in_memory(job.config_vars)
        job.state = job.state._replace(values=_in_memory(job.state.values))
        job.code[job.function] = _in_memory(job.code[job.function])
        return _Message(job, self.environ, os.getcwd())

    def kind(self, slot: int) -> Hashable:
        read_once = sorted(x for x in self.environ.items() if x[0].startswith(("XLA_", "PJRT_")))
        gpu = self.gpus[slot] if self.gpus else ""
        return gpu, tuple(read_once), jax.config.values["jax_num_cpu_devices"]

    def start(self, slot: int) -> Worker:
        if Processes.launcher is None:
            from multiprocess.util import Finalize

            Processes.launcher = Launcher(START_METHOD, f"{__package__}._fork_server")
            # This runs before multiprocess waits for its children at exit.
            Finalize(None, lambda: Processes.pool.shutdown(force=True), exitpriority=10)
        # BLAS reads these as NumPy is imported, before a worker runs any code of ours.
        added = [name for name in _BLAS_THREADS if name not in os.environ]
        os.environ.update(dict.fromkeys(added, "1"))
        try:
            Processes.launcher.start_server()
        finally:
            for name in added:
                os.environ.pop(name, None)
        return _Process(self.kind(slot), Processes.launcher, self.gpus[slot] if self.gpus else "")

    def ready(self, workers: list[_Process], seconds: float) -> list[_Process]:
        from multiprocess.connection import wait

        owners = {x: worker for worker in workers for x in (worker.pipe, worker.process.sentinel)}
        return list(dict.fromkeys(owners[x] for x in wait(list(owners), seconds)))

    def close(self) -> None:
        super().close()
        # A map in an exit handler may run after the handler that ends the workers, and Python would
        # then wait for them for ever.
        main = threading.main_thread()
        if threading.current_thread() is main and not (main.is_alive() or sys.is_finalizing()):
            self.shutdown()

    @classmethod
    def shutdown(cls) -> None:
        cls.last_arrays.clear()
        super().shutdown()


def _stop_server() -> None:
    if Processes.launcher:
        Processes.launcher.stop_server()


def _new_pool() -> None:
    Processes.launcher = None
    Processes.pool = Pool(on_empty=_stop_server)


_new_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_pool)  # a forked caller must not share workers


def _in_memory(parcel: Parcel) -> Parcel:
    """The parcel, with its large arrays moved to shared memory."""
    return Parcel(parcel.payload, Segment(list(parcel.buffers))) if parcel.buffers else parcel


@dataclasses.dataclass
class _Message:
    """A job, with the parts of the caller's state that only a worker on this machine gets."""

    job: Job
    environ: dict[str, str]
    directory: str

    def segments(self) -> list[Segment]:
        job = self.job
        parcels = job.arrays, job.shared, job.state.values, job.config_vars, job.code[job.function]
        return [parcel.buffers for parcel in parcels if isinstance(parcel.buffers, Segment)]


def _write(pipe: Connection, message: bytes) -> None:
    parts = [memoryview(len(message).to_bytes(8)), memoryview(message)]
    while any(parts):
        written = os.writev(pipe.fileno(), parts)
        parts = [parts[0][written:], parts[1][max(0, written - len(parts[0])) :]]


def _read(pipe: Connection) -> Any:
    """One message. The pipe's own `recv_bytes` allocates the whole of it again for each read."""

    def exactly(size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if not (count := os.readv(pipe.fileno(), [rest])):
                raise EOFError
            rest = rest[count:]
        return data

    return exactly(int.from_bytes(exactly(8)))


class _Process(Worker):
    """The caller's handle on a worker process."""

    def __init__(self, kind: Hashable, launcher: Launcher, gpu: str) -> None:
        from multiprocess import Pipe

        super().__init__(kind)
        self.pipe, theirs = Pipe()
        try:
            with theirs:
                self.process = launcher.start(_serve, theirs, gpu)
        except BaseException:
            self.pipe.close()  # which ends the worker, should it start after all
            raise
        cursor = Segment([np.full(8, 0xFF, np.uint8)])
        self._cursor = cursor.as_integers()
        self._send(pickle.dumps(cursor), segments=[cursor])

    def _send(self, *messages: bytes, segments: list[Segment] | None = None) -> None:
        from multiprocess.reduction import send_handle

        with contextlib.suppress(ConnectionError):
            for message in messages:
                _write(self.pipe, message)
            for segment in segments or ():
                send_handle(self.pipe, segment.fd, self.process.pid)

    def begin(self, job: _Message) -> None:
        self._send(_BEGIN, pickle.dumps(job, 5), segments=job.segments())

    def run(self, chunk: bytes) -> None:
        self._send(_RUN, chunk)

    def end(self) -> None:
        self._send(_END)

    def receive(self) -> bytes:
        with contextlib.suppress(EOFError, OSError):
            if self.pipe.poll():
                return _read(self.pipe)
        self.process.join(1)
        code = self.process.exitcode
        if code is None or code >= 0:
            reason = f"it exited with code {code}"
        else:
            names = {number.value: number.name for number in signal.Signals}
            reason = f"it was killed by {names.get(-code, f'signal {-code}')}"
        raise WorkerLost(reason, self._cursor[0])

    def kill(self) -> None:
        is_alive = self.process.is_alive()
        # A dead worker's subprocesses are still in its group. But if some process has its id, the
        # group is empty and the id has been reused.
        if is_alive or not _exists(self.process.pid):
            with contextlib.suppress(OSError):  # the group is empty, or has yet to be made
                os.killpg(self.process.pid, signal.SIGKILL)
        if is_alive:
            self.process.kill()
        self.process.join(5)
        self.pipe.close()


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def _serve(pipe: Connection, gpu: str) -> None:
    """A worker's main loop, which ends when the caller closes the pipe."""
    from multiprocess.reduction import recv_handle

    # In a group of its own, it misses the terminal's Ctrl-C, and its children die with it.
    os.setpgid(0, 0)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    np.random.seed()  # or every worker would have the fork server's random state

    writing = threading.RLock()  # an item's threads may log at any time

    def send(message: bytes) -> None:
        with writing:
            _write(pipe, message)

    def begin() -> bytes:
        message = pickle.loads(_read(pipe))
        for segment in message.segments():
            segment.attach(recv_handle(pipe))
        environ = message.environ | {"CUDA_VISIBLE_DEVICES": gpu}
        choose_platform(environ, bool(gpu))
        for name in os.environ.keys() - environ.keys():
            del os.environ[name]
        os.environ.update(environ)
        os.chdir(message.directory)
        return runner.begin(message.job)

    with contextlib.suppress(EOFError, ConnectionError):
        cursor = pickle.loads(_read(pipe))
        cursor.attach(recv_handle(pipe))
        _die_with_caller()
        runner = Runner(cursor.as_integers(), bool(gpu), send)
        while True:
            command = _read(pipe)
            if command == _END:
                runner.end()
            else:
                send(begin() if command == _BEGIN else runner.run(_read(pipe)))
    os.killpg(0, signal.SIGKILL)


def _die_with_caller() -> None:
    import fcntl

    from multiprocess import parent_process

    caller = parent_process()
    if sys.platform == "linux":
        # The kernel sends the signal as the caller's end closes, even if an item holds the GIL.
        with contextlib.suppress(OSError):
            fcntl.fcntl(caller.sentinel, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(caller.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(caller.sentinel, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        caller.join()
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
