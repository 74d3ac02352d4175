"""One host's part in the job: its transport, its call counts, and what it knows of the others."""

from __future__ import annotations

import hmac
import math
import os
import secrets
import time
import traceback
from collections.abc import Sequence
from typing import Any

from .._errors import HostFailure
from .._settings import Settings
from .._system import _process
from .._system._process import Health
from .._system._store import Store
from .._transports import TRANSPORTS, Transport, TransportConfig
from ._counts import CallCounts
from ._inbox import Inbox
from ._status import StatusService

VERSION = 3  # of the frames, the keys and the encoding of values
REPLY_TIMEOUT = 1.0  # seconds that a live host may take to answer
_CONFIRM_DEATH = 0.75  # seconds for a host whose port refuses connections to show that it lives


class Node:
    """The state that all calls of one host share. A single process never joins.

    When a host leaves, dies or freezes, a record appears in the store under `gone/<host>`. Its
    "how" is one of the keys of the fault table in `_verdict.py`.
    """

    transport: Transport
    inbox: Inbox

    def __init__(self, host: int, size: int, store: Store, settings: Settings) -> None:
        self.host, self.size, self.store, self.settings = host, size, store, settings
        self.status = StatusService(host, store)
        self.finished = CallCounts()
        self.running: dict[str, object] = {}  # the call in progress, by group key
        self.awaited: dict[str, Sequence[int]] = {}  # whom each slow call waits for, by its folder
        self.failed_folders: dict[str, list[str]] = {}  # verdicts that a late host may still need
        self.joined = False
        self.watching = False
        self.absent: set[int] = set()  # hosts that will not come to JAX's exit barrier
        # The coordinator serves every waiting host, so larger jobs ask it less often.
        self.poll_interval = 0.04 + size * 0.004
        self._processes: dict[int, Any] = {}
        self._final_counts: dict[int, CallCounts] = {}

    def join(self, coordinator: str) -> None:
        """Agree on the options and the job's key with the first host, and start to listen."""
        settings = self.settings

        def key_and_options(nonce: bytes) -> tuple[bytes, dict[str, Any]]:
            key = hmac.digest(settings.secret.encode(), nonce, "sha256")
            return key, {
                "version": VERSION,
                "transport": settings.transport,
                "encrypt": settings.encrypt,
                "secret": hmac.digest(key, b"check", "sha256").hex()[:8],
            }

        nonce = secrets.token_bytes(32)
        first, nonce, agreed = self.store.claim(
            "job", [self.host, nonce, key_and_options(nonce)[1]]
        )
        key, mine = key_and_options(nonce)
        for name, value in mine.items():
            if agreed.get(name) != value:
                raise ValueError(
                    f"Host {self.host} and host {first} differ in their multihost-sync {name}: "
                    f"{value!r} and {agreed.get(name)!r}. It must be the same on every host."
                )
        self.transport = TRANSPORTS[settings.transport](
            TransportConfig(
                self.host,
                self.size,
                self.store,
                coordinator,
                key,
                settings.address,
                settings.encrypt,
            )
        )
        self.inbox = Inbox(self.transport, self.finished)
        self.status.topics["links"] = lambda: {
            "outages": dict(self.transport.outages),
            "awaited": dict(self.awaited),
        }
        self.store.spawn(self.status.serve)
        self.joined = True

    def announce_process(self) -> None:
        """Publish this process's id, so that hosts on the same machine can see how it is."""
        if process := _process.identity(os.getpid()):
            self.store.put(f"process/{self.host}", process)

    def probe(self, hosts: Sequence[int], timeout: float) -> dict[int, Health]:
        """How these hosts are, leaving out those that cannot be seen. Records the dead as gone."""
        if not self._processes.keys() >= set(hosts):
            self._processes = self.store.by_host("process")
        found = {h: state for h in hosts if (state := _process.health(self._processes.get(h)))}
        if remote := [host for host in hosts if host not in found]:
            found |= self._probe_remote(remote, timeout)
        for host, state in found.items():
            if state == "dead":
                self.store.claim(f"gone/{host}", {"how": "killed"})
        return found

    def _probe_remote(self, hosts: list[int], timeout: float) -> dict[int, Health]:
        """A port that is silent or refuses may be the network's fault, so ask the host as well."""
        found = self.transport.probe(hosts, timeout)
        suspects = {host for host, state in found.items() if state != "alive"}
        gone = suspects & self.store.by_host("gone").keys() if suspects else set()
        found |= dict.fromkeys(gone, "dead")  # a host that has left is not frozen
        if suspects := suspects - gone:
            if any(found[host] == "dead" for host in suspects):
                timeout = _CONFIRM_DEATH
            found |= dict.fromkeys(self.status.ask(suspects, "alive", timeout), "alive")
        return found

    def calls_finished_by(self, host: int, group_key: str) -> int:
        """How many calls of a group a host that is gone had finished: 0 if it could not say."""
        if host not in self._final_counts:
            self._final_counts[host] = CallCounts(self.store.get(f"counts/{host}") or b"")
        return self._final_counts[host].get(group_key)

    def announce_exit(self, error: BaseException | None) -> None:
        """Tell the others that this host will make no more calls, and why."""
        record: dict[str, Any] = {"how": "exited"}
        if error is not None:
            how = "followed" if isinstance(error, HostFailure) else "raised"
            record = {"how": how, "error": describe(error)}
        if isinstance(error, KeyboardInterrupt):
            record["hurried"] = True  # it will not wait long in JAX's exit barrier
        if isinstance(error, HostFailure) and error.reason in ("frozen", "late"):
            self.absent |= set(error.hosts)
        self.store.put(f"counts/{self.host}", self.finished.pack())
        self.store.claim(f"gone/{self.host}", record)
        gone = self.store.by_host("gone")
        self.absent |= {h for h, r in gone.items() if r["how"] == "killed" or "hurried" in r}

    def flush(self, timeout: float) -> None:
        """Before leaving, wait until the hosts that remain have every frame that was sent to them.

        This host's last call may be over here while its last frames still need to be resent.
        """
        end = time.monotonic() + timeout
        while waiting := set(self.transport.undelivered()) - self.absent:
            if not (waiting := waiting - self.store.by_host("gone").keys()):
                return
            outages = self.transport.outages
            self.probe([host for host in waiting if host in outages], REPLY_TIMEOUT / 2)
            if self.store.closing.wait(0.02) or time.monotonic() > end:
                for_ever = {host: (math.inf, outage.address) for host, outage in outages.items()}
                self.status.leave_answer("links", {"outages": for_ever, "awaited": {}})
                return

    def close(self) -> None:
        self.store.closing.set()
        if self.joined:
            self.joined = False
            self.inbox.close()
            self.store.wake_waiters()
            self.transport.close(REPLY_TIMEOUT)
        self.store.close(REPLY_TIMEOUT)


def describe(error: BaseException) -> str:
    """An exception's own line and then its traceback, cut to a size that suits the store."""
    summary = traceback.format_exception_only(error)[0].strip()[:2000]
    frames = "".join(traceback.format_tb(error.__traceback__, limit=-10))[-6000:]
    return f"{summary}\n{frames}".rstrip()
