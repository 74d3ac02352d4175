"""The launcher's side: start the hosts, relay their output, see how they end, and clean up."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import operator
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from .._runtime._ending import NOTICE_GAP
from .._runtime._progress import Snapshot
from .._system import _process
from ._signals import StopRequest
from ._timeout import explain_timeout

_GRACE = 2.0  # seconds for the survivors of a failure to report it, before they are killed

# A shell script that cleans up if the launcher is killed. It reads the hosts' process groups from
# its input. When that input closes, it kills them and removes the job's folder.
_REAPER = """
while read -r group; do groups="$groups -$group"; done
for group in $groups; do kill -s KILL -- "$group"; done 2>/dev/null
rm -rf -- "$1"
"""


@dataclasses.dataclass
class HostExit:
    """How one host ended."""

    host: int
    # "returned", "raised", "followed" (raised HostFailure), "dead", "frozen", "late", or
    # "signalled" (killed, since it did not end in time after the launcher's signal)
    how: str
    status: int
    data: bytes = b""  # the pickled result or exception
    output: str = ""  # the last lines of its stderr
    diagnosis: str = ""  # after a timeout, what held the job up

    @property
    def description(self) -> str:
        if self.how in ("late", "frozen"):
            return "did not finish in time" if self.how == "late" else "was stopped"
        if self.status < 0:
            with contextlib.suppress(ValueError):
                return f"was killed by {signal.Signals(-self.status).name}"
        return f"exited with status {self.status}"


def device_counts(hosts: int, devices: int | Sequence[int]) -> list[int]:
    """Check the arguments, and return the number of devices for each host."""
    try:
        count = operator.index(hosts)
        each = devices if isinstance(devices, Sequence) else [devices] * count
        counts = list(map(operator.index, each))
    except TypeError:
        raise TypeError(
            f"hosts and devices_per_host must be integers, got {hosts!r} and {devices!r}."
        ) from None
    if count < 1:
        raise ValueError(f"hosts must be at least 1, got {count}.")
    if len(counts) != count or min(counts) < 1:
        raise ValueError(
            f"devices_per_host must be a positive count, or {count} of them, got {devices!r}."
        )
    return counts


def first_cause(exits: list[HostExit]) -> HostExit | None:
    """The earliest failure, preferring one that is not just the report of another."""
    failures = [ended for ended in exits if ended.how != "returned"]
    return min(failures, key=lambda ended: ended.how == "followed", default=None)


def launch(
    task: dict[str, Any],
    devices: list[int],
    *,
    timeout: float | None,
    keep_going: bool,
    payload: bytes = b"",
    stop: StopRequest | None = None,
) -> list[HostExit]:
    """Run `task` on each host. Returns their exits, earliest first, less the hosts it killed."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="multihost-")))
        port = stack.enter_context(_reserved_port())
        task = {**task, "port": port, "devices": devices, "has_timeout": timeout is not None}
        (folder / "task.json").write_text(json.dumps(task))
        (folder / "payload").write_bytes(payload)
        reaper = subprocess.Popen(
            ["/bin/sh", "-c", _REAPER, "multihost-reaper", folder],
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        hosts: list[_Host] = []
        try:
            for index in range(len(devices)):
                hosts.append(_Host(index, folder))
                assert reaper.stdin is not None
                reaper.stdin.write(b"%d\n" % hosts[-1].process.pid)
            deadline = time.monotonic() + (timeout or math.inf)
            stop = stop or StopRequest(grace=0)
            exits = _supervise(hosts, folder, deadline, keep_going, stop)
            exits |= _await_processes(
                hosts, exits, folder, deadline, stop, is_script="argv" in task
            )
        finally:
            for host in reversed(hosts):  # host 0 last, or the others would report its loss
                host.kill()
            reaper.kill()
            reaper.communicate()
            for host in hosts:
                host.drain()
        for ended in exits.values():
            ended.output = "".join(hosts[ended.host].last_errors)
        return list(exits.values())


def _supervise(
    hosts: list[_Host], folder: Path, deadline: float, keep_going: bool, stop: StopRequest
) -> dict[int, HostExit]:
    """Wait until each host's task has ended, or the job is to be cut short."""
    exits: dict[int, HostExit] = {}
    cut_off = math.inf
    while running := [host for host in hosts if host.index not in exits]:
        now = time.monotonic()
        # Look in host order: host 0's death aborts the others, so it must be recorded first.
        for host in running:
            if ended := host.exit():
                exits[host.index] = ended
                if ended.how != "returned" and not host.started:
                    cut_off = now  # the others would wait for it for minutes
                elif ended.how != "returned" and not keep_going and not stop.number:
                    cut_off = min(cut_off, now + _GRACE + max(each.grace for each in hosts))
        running = [host for host in running if host.index not in exits]
        stopped = [host for host in running if host.is_stopped()]
        if exits and len(stopped) == len(running):
            cut_off = min(cut_off, now + _GRACE / 2)
        if _pass_on(stop, hosts):
            break
        if now > min(deadline, cut_off):
            for host in stopped:
                exits[host.index] = HostExit(host.index, "frozen", 1)
            if now > deadline:
                late = [host for host in running if host not in stopped]
                exits |= _time_out(hosts, late, folder)
            if now > deadline or first_cause(list(exits.values())):
                break
            cut_off = math.inf  # the stopped hosts have woken up
        time.sleep(0.01)
    return exits


def _await_processes(
    hosts: list[_Host],
    exits: dict[int, HostExit],
    folder: Path,
    deadline: float,
    stop: StopRequest,
    *,
    is_script: bool,
) -> dict[int, HostExit]:
    """Let the hosts finish what follows their tasks. Returns the exits that this changes.

    That is a script's threads and exit handlers or, after a failure, each host's `on_failure`.
    """
    failed = first_cause(list(exits.values())) is not None
    ended = [host for host in hosts if host.index in exits]
    waits_for_all = is_script and (not failed or bool(stop.number))
    if not waits_for_all:
        deadline = min(deadline, time.monotonic() + max(host.grace for host in hosts))
    while time.monotonic() < deadline and not _pass_on(stop, hosts):
        if not any(host.process.poll() is None if waits_for_all else host.grace for host in ended):
            break
        time.sleep(0.01)
    if failed or not is_script:
        return {}
    statuses = {host.index: host.process.poll() for host in hosts}
    changed = {i: HostExit(i, "dead", status) for i, status in statuses.items() if status}
    late = [host for host in hosts if statuses[host.index] is None]
    if late and stop.number:
        status = 128 + stop.number
        return changed | {host.index: HostExit(host.index, "signalled", status) for host in late}
    return changed | (_time_out(hosts, late, folder) if late else {})


def _pass_on(stop: StopRequest, hosts: list[_Host]) -> bool:
    """Give the hosts the launcher's signal, if one has come. Returns whether their time is up."""
    if number := stop.take():
        if not all(host.started for host in hosts):
            stop.hurry()  # they have no work to save, and may not listen yet
        for host in hosts:
            host.process.send_signal(number)
    return stop.is_overdue()


def _time_out(hosts: list[_Host], late: list[_Host], folder: Path) -> dict[int, HostExit]:
    """The exits of the hosts that are still running, with those that hold the job up first."""
    (folder / "timed-out").touch()
    alive = [host for host in hosts if host.process.poll() is None and not host.is_stopped()]
    end = time.monotonic() + _GRACE
    while time.monotonic() < end and not all(host.snapshot() for host in alive):
        time.sleep(0.02)
    snapshots = {
        host.index: found._replace(finished=host not in late)
        for host in alive
        if (found := host.snapshot())
    }
    suspects, diagnosis = explain_timeout(snapshots, [host.index for host in late])
    for host in late:
        host.show_stack()
    time.sleep(0.2)
    return {
        host.index: HostExit(host.index, "late", 124, diagnosis=diagnosis)
        for host in sorted(late, key=lambda host: host.index not in suspects)
    }


class _Host:
    """A host's process, in a process group of its own."""

    def __init__(self, index: int, folder: Path) -> None:
        self.index, self._folder = index, folder
        self.last_errors: list[str] = []
        environment = {
            **os.environ,
            "JAX_PLATFORMS": "cpu",
            "MULTIHOST_SYNC_ADDRESS": "127.0.0.1",
            "PYTHONUNBUFFERED": "1",
        }
        if environment.keys() & {"grpc_proxy", "https_proxy", "http_proxy"}:
            environment["no_grpc_proxy"] = "127.0.0.1"
        self.process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("_boot.py"), folder, str(index)],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self._identity = _process.identity(self.process.pid)
        self._relays = [
            threading.Thread(target=self._relay, args=pair, daemon=True)
            for pair in [(self.process.stdout, sys.stdout), (self.process.stderr, sys.stderr)]
        ]
        for relay in self._relays:
            relay.start()

    @property
    def started(self) -> bool:
        return (self._folder / f"started-{self.index}").exists()

    @property
    def grace(self) -> float:
        """The seconds that this host may still need after a failure, for its `on_failure`."""
        with contextlib.suppress(FileNotFoundError):
            if self.process.poll() is None and not self.is_stopped():
                return float((self._folder / f"grace-{self.index}").read_text()) + NOTICE_GAP
        return 0

    def exit(self) -> HostExit | None:
        status = self.process.poll()
        with contextlib.suppress(FileNotFoundError):
            head, _, data = (self._folder / f"exit-{self.index}").read_bytes().partition(b"\n")
            how, code = head.decode().split()
            return HostExit(self.index, how, int(code), data)
        return None if status is None else HostExit(self.index, "dead", status)

    def snapshot(self) -> Snapshot | None:
        with contextlib.suppress(FileNotFoundError):
            text = (self._folder / f"snapshot-{self.index}").read_text()
            return Snapshot.from_plain(json.loads(text))
        return None

    def is_stopped(self) -> bool:
        return _process.health(self._identity) == "silent"

    def show_stack(self) -> None:
        """Make the host print all its threads' stacks, which works even if its GIL is held."""
        self.process.send_signal(signal.SIGUSR2)

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def drain(self) -> None:
        for relay in self._relays:
            relay.join(_GRACE)

    def _relay(self, source: IO[bytes], sink: IO[str]) -> None:
        with source:
            for raw in source:
                line = raw.decode(errors="replace").removesuffix("\n") + "\n"
                if source is self.process.stderr:
                    self.last_errors = [*self.last_errors[-39:], line]
                # Keep reading after the sink has closed, or the host would block.
                with _printing, contextlib.suppress(OSError, ValueError):
                    sink.write(f"[host {self.index}] {line}")
                    sink.flush()


_printing = threading.Lock()


@contextlib.contextmanager
def _reserved_port() -> Iterator[int]:
    """A port that the coordinator can bind, and that the kernel gives to no one else meanwhile."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        yield holder.getsockname()[1]
