"""Finds the other hosts, and keeps a listener and the links working in the background."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Container, Hashable, Sequence
from typing import NamedTuple

import zmq

from ..._system import _threads
from ..._system._process import Health
from ..._system._sockets import is_loopback, probe_ports, route, split_address
from .._base import Outage, Transport, TransportConfig
from .._frames import Frame, Received
from ._link import Link
from ._listener import Listener
from ._options import Credentials

_SPIN_SECONDS = 0.0005
# Seconds between two rounds of maintenance: while frames are in flight, and otherwise.
_BUSY_INTERVAL, _IDLE_INTERVAL = 0.025, 0.1
_TERM_SECONDS = 0.5  # for libzmq to stop, once it has delivered what is queued
_OUTAGE_AFTER = 0.3  # seconds without a reply, after which a link counts as down


class _Address(NamedTuple):
    """Where a host listens, as it publishes it in the store."""

    ip: str
    port: int
    local_only: bool  # loopback, until a host on another machine asks for more


class ZmqTransport(Transport):
    encrypts = True

    def __init__(self, config: TransportConfig) -> None:
        self._host, self._store, self._coordinator = config.host, config.store, config.coordinator
        self._credentials = Credentials(config.key, config.encrypt)
        self._lock = threading.Lock()  # guards the links
        self._links: dict[int, Link] = {}
        self._addresses: dict[int, _Address] = {}
        self._closed = threading.Event()

        given = config.address
        ip, port = split_address(given) if given else (route(config.coordinator)[0], 0)
        on_loopback = is_loopback(ip)
        # A machine's own name often resolves to loopback there, though other machines reach it.
        self._local_only = on_loopback and not given
        # With more hosts than cores, spinning would take the CPU from the host that must reply.
        crowded = on_loopback and config.size > (os.cpu_count() or 1)
        self._context = zmq.Context()
        self._context.max_sockets = self._context.get(zmq.SOCKET_LIMIT)
        self._listener = Listener(
            config.host, self._context, self._credentials, 0 if crowded else _SPIN_SECONDS
        )
        requests = self._context.socket(zmq.REP)
        requests.bind("inproc://zeromq.zap.01")
        try:
            self._listen(ip, port, self._local_only)
        except BaseException:
            self._context.destroy(linger=0)
            raise
        threading.Thread(
            target=self._credentials.authenticate,
            args=[requests],
            name="multihost-sync",
            daemon=True,
        ).start()
        self._maintenance_ended = self._store.spawn(self._maintain)
        if self._local_only:
            self._store.spawn(self._listen_for_other_machines)

    def send(self, host: int, frame: Frame, tag: Hashable = None) -> None:
        with self._lock:
            if not self._closed.is_set():
                self._link_to(host).send(frame, tag)

    def prepare(self, host: int) -> None:
        with self._lock:
            if not self._closed.is_set():
                self._link_to(host)

    def cancel(self, tags: Container[Hashable]) -> None:
        with self._lock:
            for link in self._links.values():
                link.queue.cancel(tags)

    def receive(self, wait: bool) -> Received | None:
        return self._listener.receive(wait)

    def undelivered(self) -> list[int]:
        with self._lock:
            return [
                host
                for host, link in self._links.items()
                if link.queue and link.receiver_has_joined
            ]

    def probe(self, hosts: Sequence[int], timeout: float) -> dict[int, Health]:
        """Connect to each host's port.

        libzmq greets a new connection from its own thread, so a host answers even while something
        holds its GIL.
        """
        if not self._addresses.keys() >= set(hosts):
            listed = {host: _Address(*at) for host, at in self._store.by_host("address").items()}
            self._addresses = {host: at for host, at in listed.items() if self._can_reach(at)}
        known = self._addresses
        return probe_ports({host: known[host][:2] for host in hosts if host in known}, timeout)

    def close(self, timeout: float) -> None:
        self._closed.set()
        self._maintenance_ended.wait()
        with self._lock:
            for link in self._links.values():
                link.close(timeout)
        self._listener.close()
        # If a peer goes away while a link lingers, libzmq 4.3.5 now and then never finishes this,
        # however short the linger. So it runs on a thread that can be left behind.
        _threads.start(self._context.term).wait(timeout + _TERM_SECONDS)

    def _link_to(self, host: int) -> Link:
        if (link := self._links.get(host)) is None:
            link = self._links[host] = Link(self._host, self._context, self._credentials)
            self._store.spawn(self._connect, host, link)
        return link

    def _maintain(self) -> None:
        """Acknowledge and resend frames, whatever the program's own threads are doing."""
        busy = True
        while not self._closed.wait(_BUSY_INTERVAL if busy else _IDLE_INTERVAL):
            self._listener.drain()
            busy, outages = False, {}
            with self._lock:
                now = time.monotonic()
                for host, link in self._links.items():
                    if (silence := link.maintain(now)) > _OUTAGE_AFTER:
                        outages[host] = Outage(silence, link.address)
                    elif link.queue and link.address:
                        busy = True
            self.outages = outages

    def _listen(self, ip: str, port: int, local_only: bool) -> None:
        bound = self._listener.bind(ip, port)
        self.listening = [*self.listening, bound]
        self._store.put(f"address/{self._host}", _Address(*bound, local_only))

    def _can_reach(self, address: _Address) -> bool:
        return self._local_only or not address.local_only

    def _listen_for_other_machines(self) -> None:
        """Wait until a host on another machine says which IP it uses for this machine."""
        if self._store.wait_for(f"outside/{self._host}"):
            self._listen(self._store.get(f"outside/{self._host}"), 0, False)

    def _connect(self, host: int, link: Link) -> None:
        """Wait until `host` has published an address that this host can reach, and connect."""
        key = f"address/{host}"
        while True:
            # A request that waits is dropped at its deadline even if the key is set. On its own it
            # would never succeed while a busy coordinator takes longer than that to answer.
            published = self._store.get(key) or self._store.get(key, wait=0.25)
            link.receiver_has_joined = bool(published)
            if published and self._can_reach(address := _Address(*published)):
                break
            if published:  # it shares the coordinator's machine, so ask it to listen on that IP
                self._store.put(f"outside/{host}", route(self._coordinator)[1])
            if self._store.closing.wait(0.05 if published else 0):
                return
        with self._lock:
            if not self._closed.is_set():
                link.connect(address.ip, address.port)
