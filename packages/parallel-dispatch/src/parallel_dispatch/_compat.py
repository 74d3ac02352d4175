"""Every use of an interface that Python, JAX, Ray or multiprocess does not promise to keep."""

from __future__ import annotations

import contextlib
import dis
import importlib
import os
import signal
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np


def weakly_typed(value: np.ndarray) -> jax.Array:
    """A host array as a weakly typed JAX array."""
    from jax._src.lax import lax

    return lax._convert_element_type(jax.device_put(value), value.dtype, weak_type=True)


def exception_handlers(code: types.CodeType) -> list[tuple[int, int, int]]:
    """The offsets at which each protected stretch of code starts and ends, and of its handler."""
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    return [(entry.start, entry.end, entry.target) for entry in entries]


def config_key() -> Hashable:
    """Changes with this thread's JAX options, and takes far less time than reading them all."""
    from jax._src import config

    return config.trace_context()


def jax_has_started() -> bool:
    """Whether JAX has chosen its backends. Asking it which they are would make it choose."""
    from jax._src import xla_bridge

    return xla_bridge.backends_are_initialized()


def ray_node_types() -> list[tuple[dict[str, float], int]] | None:
    """The resources of each kind of node that Ray's autoscaler may add, and how many it may add.

    The count is -1 if it has no limit. Gives None if the cluster does not say.
    """
    try:
        from ray._private.state import state

        groups = state.get_cluster_config().node_group_configs
    except (ImportError, AttributeError):
        return None
    return [(dict(group.resources), group.max_count) for group in groups] or None


@contextlib.contextmanager
def thread_config(values: dict[str, Any]) -> Iterator[None]:
    """Give this thread the JAX options that another has set with context managers."""
    with contextlib.ExitStack() as stack:
        for name, value in jax.config.values.items():
            holder = jax.config._value_holders[name]
            if values.get(name, value) != value and callable(holder):
                stack.enter_context(holder(values[name]))
        yield


class Launcher:
    """Starts `multiprocess` processes that do not run the caller's `__main__` again.

    Its fork server is its own, so what it preloads and when it stops affect nobody else.
    """

    def __init__(self, method: str, preload: str) -> None:
        from multiprocess import forkserver, get_context, spawn

        def without_main(name: str) -> dict[str, Any]:
            data = spawn.get_preparation_data(name)
            return {key: value for key, value in data.items() if not key.startswith("init_main")}

        self._server = forkserver.ForkServer()
        self._server.set_forkserver_preload([preload])
        self._method = method
        self._process = get_context(method).Process
        popen = importlib.import_module(
            "multiprocess.popen_" + {"spawn": "spawn_posix"}.get(method, method)
        )
        # The library's own launch code, with two of the names that it looks up replaced.
        scope = vars(popen) | {
            "spawn": _changed(spawn, get_preparation_data=without_main),
            "forkserver": _changed(
                forkserver, connect_to_new_process=self._server.connect_to_new_process
            ),
        }
        launch = types.FunctionType(popen.Popen._launch.__code__, scope)
        self._popen = type("Popen", (popen.Popen,), {"_launch": launch})

    def start_server(self) -> None:
        from multiprocess import resource_tracker

        if self._method != "forkserver":
            return
        resource_tracker.ensure_running()  # first, since starting it resets the signal mask
        # The server inherits the mask. A terminal's Ctrl-C would kill it while it imports JAX.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            self._server.ensure_running()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def start(self, target: Callable[..., None], *args: object) -> Any:
        def popen(process: Any) -> Any:
            del process._Popen  # the process is about to be pickled
            return self._popen(process)

        process = self._process(target=target, args=args)
        process._Popen = popen
        process.start()
        return process

    def stop_server(self) -> None:
        if self._server._forkserver_pid is not None:
            with contextlib.suppress(OSError):
                os.kill(self._server._forkserver_pid, signal.SIGKILL)
                self._server._stop()


def _changed(module: types.ModuleType, **names: object) -> types.SimpleNamespace:
    """A stand-in for a module, with some of its names replaced."""
    return types.SimpleNamespace(**vars(module) | names)


def fork_server_socket() -> str | None:
    """Inside a fork server, the path on which it listens."""
    from multiprocess import forkserver

    return forkserver._forkserver._forkserver_address
