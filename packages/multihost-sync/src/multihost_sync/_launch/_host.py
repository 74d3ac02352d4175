"""A launched host's side: join the job, run the task, and report how it ended."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import json
import pickle
import runpy
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from .. import _compat
from .._codec._exceptions import flatten
from .._errors import HostFailure
from .._runtime._ending import grace_listeners
from .._runtime._progress import snapshot_with_stacks
from .._runtime._session import leave, session, tend_forked_children
from ._pickling import dumps, loads


def main(task: dict[str, Any], folder: Path, host: int) -> None:
    """Run as host `host`. The launcher and its hosts talk through the files in `folder`."""

    def report(error: BaseException | None, status: int, data: bytes = b"") -> None:
        how = "returned" if error is None else "raised"
        how = "followed" if isinstance(error, HostFailure) else how
        sys.stdout.flush()
        sys.stderr.flush()
        _write(folder / f"exit-{host}", f"{how} {status}\n".encode() + data)

    def start_together() -> None:
        """Wait for all hosts, so that they are ready to see a fault in the task's first line."""
        (folder / f"started-{host}").touch()
        while len(list(folder.glob("started-*"))) < len(task["devices"]):
            time.sleep(0.005)

    if task["has_timeout"]:
        threading.Thread(
            target=_answer_at_timeout, args=[folder, host], name="multihost-sync", daemon=True
        ).start()
    grace_file = folder / f"grace-{host}"
    grace_listeners.append(lambda seconds: _write(grace_file, str(seconds).encode()))
    _initialize(task, host)
    if "argv" in task:
        start_together()
        _run_script(task, report)
        return
    sys.meta_path.insert(0, _CallersModules(task["modules"]))
    # Starting the backend needs every host, and the task might use JAX on only some of them.
    jax.devices()
    try:
        fn = loads((folder / "payload").read_bytes(), on_host=True)
        start_together()
        report(None, 0, _dump_result(fn()))
        leave(None)
    except BaseException as error:
        report(error, 1, _dump_error(error))
        leave(error)
    grace_file.unlink(missing_ok=True)
    threading.Event().wait()  # the others may still need this host's coordinator or devices


def _answer_at_timeout(folder: Path, host: int) -> None:
    """When the job runs out of time, give the launcher this host's ticks and stacks."""
    while not (folder / "timed-out").exists():
        time.sleep(0.1)
    _write(folder / f"snapshot-{host}", json.dumps(snapshot_with_stacks()).encode())


def _write(path: Path, data: bytes) -> None:
    """Write a file so that the launcher never sees a part of it."""
    draft = path.with_suffix(".draft")
    draft.write_bytes(data)
    draft.rename(path)


def _initialize(task: dict[str, Any], host: int) -> None:
    jax.config.update("jax_num_cpu_devices", task["devices"][host])
    for name, value in task.get("config", {}).items():
        jax.config.update(name, value)
    _compat.keep_gloo_on_loopback()
    address = f"127.0.0.1:{task['port']}"
    if host:
        _await_listener(task["port"])
    jax.distributed.initialize(
        address,
        len(task["devices"]),
        host,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    # A program written for a cluster makes this call itself, and would look for that cluster.
    jax.distributed.initialize = lambda *args, **kwargs: None
    session().node.announce_process()
    tend_forked_children()


def _await_listener(port: int) -> None:
    """Wait for the coordinator's port. After a refusal, JAX would sleep for a whole second."""
    while True:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.02)


def _run_script(task: dict[str, Any], report: Callable[[BaseException | None, int], None]) -> None:
    sys.argv = task["argv"]
    try:
        if task["module"]:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as error:
        if error.code not in (None, 0):
            if not isinstance(error.code, int):
                print(error.code, file=sys.stderr)
            status = error.code if isinstance(error.code, int) else 1
            report(error, status)
            sys.exit(status)
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(error.with_traceback(frames))
        status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        report(error, status)
        leave(error)
        sys.exit(status)
    report(None, 0)


def _dump_result(result: object) -> bytes:
    try:
        return dumps(result)
    except Exception as error:
        raise TypeError(f"run_hosts: fn's result cannot be pickled: {error}") from error


def _dump_error(error: BaseException) -> bytes:
    try:
        pickled = dumps(error)
    except Exception:
        pickled = b""
    return pickle.dumps((pickled, flatten(error)))


class _CallersModules:
    """Finds the modules that the caller loaded by file name, as pytest does with test files."""

    def __init__(self, modules: dict[str, list[Any]]) -> None:
        self._modules = modules

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name not in self._modules:
            return None
        file, folders = self._modules[name]
        if file is not None:
            return importlib.util.spec_from_file_location(
                name, file, submodule_search_locations=folders
            )
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = folders or []
        return spec
