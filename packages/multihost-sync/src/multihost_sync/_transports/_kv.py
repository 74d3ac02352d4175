"""Frames through the coordinator's key-value store, for sites that allow no more ports."""

from __future__ import annotations

import itertools
import queue
import time
from collections.abc import Container, Hashable, Sequence

from .._system._process import Health
from .._system._sockets import is_loopback, route
from ._base import RECEIVE_TIMEOUT, Transport, TransportConfig
from ._frames import Frame, Received, unpack_frame

_HEARTBEAT_INTERVAL = 0.25


class KeyValueTransport(Transport):
    """A sender writes each frame into the receiver's folder, and then sets its signal key.

    The signal key is needed because the store can wait for one key, but not for a folder.
    """

    def __init__(self, config: TransportConfig) -> None:
        if config.encrypt is None:
            own_ip, coordinator_ip = route(config.coordinator)
            if own_ip != coordinator_ip and not is_loopback(own_ip):
                raise ValueError(
                    f"transport='kv' cannot encrypt, and host {config.host} would send its values to "
                    f"another machine ({coordinator_ip}). Use transport='zmq', or allow that with "
                    "configure(encrypt=False) on every host."
                )
        self._host, self._store = config.host, config.store
        self._incoming: queue.SimpleQueue[Received] = queue.SimpleQueue()
        self._outgoing: queue.SimpleQueue[tuple[int, Frame] | None] = queue.SimpleQueue()
        self._writer_ended = self._store.spawn(self._write_frames)
        self._store.spawn(self._read_frames)
        self._store.spawn(self._send_heartbeats)

    def send(self, host: int, frame: Frame, tag: Hashable = None) -> None:
        self._outgoing.put((host, frame))

    def cancel(self, tags: Container[Hashable]) -> None:
        """There is nothing to release: the store holds each frame, whatever its receiver does."""

    def receive(self, wait: bool) -> Received | None:
        try:
            return self._incoming.get(wait, RECEIVE_TIMEOUT)
        except queue.Empty:
            return None

    def undelivered(self) -> list[int]:
        return []

    def probe(self, hosts: Sequence[int], timeout: float) -> dict[int, Health]:
        before = now = self._store.by_host("heartbeat")
        joined = [host for host in hosts if host in before]
        end = time.monotonic() + timeout
        while time.monotonic() < end and any(now[host] == before[host] for host in joined):
            time.sleep(_HEARTBEAT_INTERVAL / 2)
            now = self._store.by_host("heartbeat")
        return {host: "silent" if now[host] == before[host] else "alive" for host in joined}

    def close(self, timeout: float) -> None:
        self._outgoing.put(None)
        self._writer_ended.wait(timeout)

    def _write_frames(self) -> None:
        for number, (host, (head, *body)) in enumerate(iter(self._outgoing.get, None)):
            name = f"{number:016x}-{self._host}"
            if body:  # under a key of its own, so that listing the folder stays a small request
                self._store.put(f"body/{host}/{name}", body[0])
            self._store.put(f"mail/{host}/{name}", [head, bool(body)])
            self._store.put(f"mail-signal/{host}", True)

    def _read_frames(self) -> None:
        store, host = self._store, self._host
        while store.wait_for(f"mail-signal/{host}"):
            store.delete(f"mail-signal/{host}")
            entries = store.listing(f"mail/{host}")
            # Newest first, so that a host that joins late learns that a call was given up before
            # it sees the frames that would complete it.
            for name in sorted(entries, reverse=True):
                head, has_body = entries[name]
                frame = [head, store.get(f"body/{host}/{name}")] if has_body else [head]
                if received := unpack_frame(frame):
                    self._incoming.put(received)
                if has_body:
                    store.delete(f"body/{host}/{name}")
                store.delete(f"mail/{host}/{name}")

    def _send_heartbeats(self) -> None:
        for count in itertools.count():
            self._store.put(f"heartbeat/{self._host}", count)
            if self._store.closing.wait(_HEARTBEAT_INTERVAL):
                return
