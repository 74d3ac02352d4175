"""Ray actors, on a cluster that is already running."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
import threading
import time
from collections.abc import Hashable, Mapping, Sequence
from types import ModuleType
from typing import Any

import jax

from .._call import Call
from .._compat import ray_node_types
from .._errors import describe
from .._run import Item
from .._shipping import Job, Runner
from ._pool import Pool, Worker, WorkerLost
from ._remote import Remote

_LINGER = 10.0  # seconds for which idle actors hold the cluster's resources
_START_SECONDS, _SCALE_UP_SECONDS = 60.0, 900.0  # the defaults of start_timeout
_MOST_ON_NEW_NODES = 256  # actors to ask an autoscaler for, unless workers= is given
_ACCELERATORS = ("GPU", "TPU", "NPU", "HPU", "NEURON_CORES")
_MEMORY_FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_joining = threading.Lock()

Resources = Mapping[str, float]


class Ray(Remote):
    honours = ("on_error", "timeout", "gpu_per_worker", "resources", "start_timeout")
    pool = Pool(linger=_LINGER)
    mapped_arrays = "read-only"  # another node has other files

    def __init__(self, call: Call) -> None:
        self.ray, options = _join(), call.options
        self.session = _session()
        self.resources = {"CPU": 1, "GPU": int(options.gpu_per_worker), **(options.resources or {})}
        self._needs = {name: amount for name, amount in self.resources.items() if amount}
        nodes = [node["Resources"] for node in self.ray.nodes() if node["Alive"]]
        room = sum(_actors_that_fit(node, self._needs) for node in nodes)
        self.slots = options.workers or room or self._room_on_new_nodes()
        if not (room or self._room_on_new_nodes()):
            raise ValueError(
                f"No node of the Ray cluster has resources={self._needs} for a worker, and it "
                f"cannot add one that has. The cluster has {self.ray.cluster_resources()}."
            )
        default_timeout = _START_SECONDS if room else _SCALE_UP_SECONDS
        self._start_timeout = options.start_timeout or default_timeout
        self._last_alive = time.monotonic()
        if options.retries == 0:  # which item killed an actor is known only if it ran alone
            self.max_chunk = 1
        super().__init__(call)

    def prepare(self, job: Job, arrays: list[jax.Array]) -> Any:
        return self.ray.put(job)

    def _room_on_new_nodes(self) -> int:
        """How many actors to ask for, so that an autoscaler sees the demand and adds nodes."""
        node_types = ray_node_types()
        if node_types is None:  # not every autoscaler says, but a cluster with no CPU needs one
            return 0 if self.ray.cluster_resources().get("CPU") else _MOST_ON_NEW_NODES
        room = sum(
            _actors_that_fit(node, self._needs) * (count if count >= 0 else _MOST_ON_NEW_NODES)
            for node, count in node_types
        )
        return min(room, _MOST_ON_NEW_NODES)

    def kind(self, slot: int) -> Hashable:
        fixed = os.environ.get("XLA_FLAGS"), jax.config.values["jax_num_cpu_devices"]
        return self.session, tuple(sorted(self.resources.items())), fixed

    def start(self, slot: int) -> Worker:
        self._check_session()
        custom = dict(self.resources)
        cpus, gpus, memory = custom.pop("CPU"), custom.pop("GPU"), custom.pop("memory", None)
        environ = {"PJRT_NPROC": str(max(1, int(cpus)))}
        if flags := os.environ.get("XLA_FLAGS"):
            environ["XLA_FLAGS"] = flags
        options = {"num_cpus": cpus, "num_gpus": gpus, "memory": memory, "resources": custom}

        class ParallelDispatchWorker(_ActorRunner):  # Ray modifies the class that it is given
            pass

        handle = self.ray.remote(**options)(ParallelDispatchWorker).remote(environ, self._needs)
        return _Actor(self.kind(slot), handle, self.session)

    def ready(self, workers: list[_Actor], seconds: float) -> list[_Actor]:
        self._check_session()
        owners = {worker.reply: worker for worker in workers if worker.reply is not None}
        replies = list(owners)
        if not self.ray.wait(replies, timeout=seconds)[0]:
            return []
        return [owners[x] for x in self.ray.wait(replies, num_returns=len(replies), timeout=0)[0]]

    def submit(self, slot: int, indices: Sequence[int], items: Sequence[Item]) -> None:
        self._check_session()
        super().submit(slot, indices, items)

    def check_waiting(self, workers: list[_Actor]) -> None:
        """Ray waits for ever for an actor that it cannot place or whose process keeps failing."""
        others: list[Any] = [x for x in self.pool.leased() if x.kind[0] == self.session]  # type: ignore[index]
        # Another map of this program gives its actors back when it ends, so that is worth the wait.
        if any(x.has_started() for x in workers) or any(x.is_working() for x in others):
            self._last_alive = time.monotonic()
        elif time.monotonic() > self._last_alive + self._start_timeout:
            raise RuntimeError(
                f"No Ray actor has started in {self._start_timeout:g} s. Each needs "
                f"resources={self._needs}, and the cluster has {self.ray.available_resources()} "
                "free.\nIf the cluster is busy or slow to grow, raise start_timeout=. Otherwise "
                "look in Ray's logs for why its workers fail. Under `uv run`, Ray builds a new "
                "environment for them, which needs the network: RAY_ENABLE_UV_RUN_RUNTIME_ENV=0 "
                "turns that off."
            )

    def _check_session(self) -> None:
        if _session() != self.session:  # any call to Ray would now start a cluster
            raise RuntimeError("Ray was shut down while a map was running on it.")


def _actors_that_fit(node: Resources, needs: Resources) -> int:
    # The small term keeps 0.3 / 0.1 from rounding down to 2.
    return int(min((node.get(name, 0) / n for name, n in needs.items()), default=1) + 1e-9)


def _session() -> str | None:
    """Identifies the current connection to Ray, if there is one."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return f"{context.get_node_id()} {context.get_job_id()}"


def _join() -> ModuleType:
    with _joining:
        if _session() is None:
            if importlib.util.find_spec("ray") is None:
                raise ImportError(
                    'backend="ray" needs Ray: install parallel-dispatch\'s ray extra.'
                )
            address = os.environ.get("RAY_ADDRESS")
            if not address or address == "local":
                raise RuntimeError(
                    'backend="ray" joins a cluster, and never starts one. Call ray.init() first, '
                    "or set RAY_ADDRESS to a running cluster.\n"
                    'For one machine, backend="processes" needs neither.'
                )
            importlib.import_module("ray").init(address=address)
    return sys.modules["ray"]


class _ActorRunner(Runner):
    """The body of an actor."""

    def __init__(self, environ: dict[str, str], resources: Resources) -> None:
        os.environ.update(environ)
        if 0 < (share := resources.get("GPU", 0)) < 1:
            # Ray only counts GPU shares. Left alone, each actor's JAX would take 75% of the memory.
            name = next(filter(os.environ.get, _MEMORY_FRACTIONS), _MEMORY_FRACTIONS[-1])
            os.environ[name] = f"{share * float(os.environ.get(name) or 0.75):.4g}"
        self._watchdog = _end_subprocesses_on_exit()
        super().__init__([-1], any(name.upper().startswith(_ACCELERATORS) for name in resources))

    def ping(self) -> None:
        """Answers as soon as the actor has started."""


def _end_subprocesses_on_exit() -> subprocess.Popen[bytes] | None:
    """Start a shell that kills this process's group once this process is gone, however it ends."""
    if os.name != "posix":
        return None
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    return subprocess.Popen(["/bin/sh", "-c", "read line; kill -9 0"], stdin=subprocess.PIPE)


class _Actor(Worker):
    """The caller's handle on an actor."""

    def __init__(self, kind: Hashable, handle: Any, session: str | None) -> None:
        super().__init__(kind)
        self._handle, self._session = handle, session
        self._ping = handle.ping.remote()
        self.reply: Any = None  # a reference to the answer that is due

    def has_started(self) -> bool:
        return self.has_worked or _is_ready(self._ping)

    def is_working(self) -> bool:
        reply = self.reply
        return self.has_worked and reply is not None and not _is_ready(reply)

    def begin(self, job: object) -> None:
        self.reply = self._handle.begin.remote(job)

    def run(self, chunk: bytes) -> None:
        self.reply = self._handle.run.remote(chunk)

    def receive(self) -> bytes:
        ray = sys.modules["ray"]
        reply, self.reply = self.reply, None
        try:
            return ray.get(reply)
        except ray.exceptions.RayError as error:
            raise WorkerLost(describe(error).rstrip(". \n")) from error

    def end(self) -> None:
        if _session() == self._session:
            self._handle.end.remote()

    def kill(self) -> None:
        if _session() == self._session:
            sys.modules["ray"].kill(self._handle)


def _is_ready(reference: object) -> bool:
    return bool(sys.modules["ray"].wait([reference], timeout=0)[0])
