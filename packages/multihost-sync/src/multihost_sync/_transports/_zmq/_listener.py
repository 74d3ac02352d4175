"""The receiving end of every connection to this host."""

from __future__ import annotations

import collections
import os
import threading
import time

import zmq

from ..._system._sockets import join_address, split_address
from ..._system._threads import in_background
from .._base import RECEIVE_TIMEOUT
from .._delivery import ENVELOPE_BYTES, ReceiveLog, unpack_envelope
from .._frames import Received, unpack_frame
from ._options import MORE, Credentials, has_more, is_readable, new_socket

_REPLY_INTERVAL = 0.008  # seconds between acknowledgements while chunks stream in


class Listener:
    """Accepts each sender's frames once and in order, and acknowledges them.

    A thread that waits in a call reads the socket itself, which saves a wake-up on every hop.
    Between calls, the transport's background thread reads it through `drain`.
    """

    def __init__(
        self, host: int, context: zmq.Context, credentials: Credentials, spin_seconds: float
    ) -> None:
        self._socket = new_socket(context, zmq.ROUTER)
        self._socket.rcvtimeo = int(RECEIVE_TIMEOUT * 1000)
        self._credentials = credentials
        self._lock = threading.Lock()
        self._log = ReceiveLog(host)
        self._connections: dict[int, bytes] = {}  # ZeroMQ's id of each sender's latest connection
        self._replied_at: dict[int, float] = {}
        self._drained: collections.deque[Received] = collections.deque()
        self._spin_seconds = spin_seconds
        self._may_spin = True  # False during a long wait, which should cost no CPU

    def bind(self, ip: str, port: int) -> tuple[str, int]:
        """Listen on `ip`, at any free port if `port` is 0. Returns the address that was bound."""
        endpoint = f"tcp://{join_address(ip, port or '*')}"
        with self._lock:
            # An endpoint keeps the options that the socket had when it was bound.
            self._socket.ipv6 = ":" in ip
            self._credentials.require_on(self._socket, ip)
            try:
                if ip in ("0.0.0.0", "::", "*"):
                    raise zmq.ZMQError(msg="the other hosts could not connect to it")
                self._socket.bind(endpoint)
            except zmq.ZMQError as error:
                raise ValueError(
                    f"Cannot listen on {endpoint}: {error}. Give an IP address of this machine, "
                    "as configure(address='10.0.0.5') or '10.0.0.5:7000'."
                ) from None
            return split_address(self._socket.get_string(zmq.LAST_ENDPOINT))

    def receive(self, wait: bool) -> Received | None:
        with self._lock:
            if self._drained:
                return self._drained.popleft()
            if not wait:
                while is_readable(self._socket):
                    if received := self._read():
                        return received
                return None
            if self._spin_seconds and self._may_spin and not in_background():
                # A prompt reply comes sooner than a sleeping thread wakes, so look for one first.
                # In the background, that would only take the CPU from the program.
                end = time.monotonic() + self._spin_seconds
                while not is_readable(self._socket) and time.monotonic() < end:
                    os.sched_yield()
            received = self._read()
            self._may_spin = received is not None
            return received

    def drain(self) -> None:
        """Read and acknowledge whatever has come, unless another thread is reading already."""
        if self._lock.acquire(blocking=False):
            try:
                while is_readable(self._socket):
                    if received := self._read():
                        self._drained.append(received)
            finally:
                self._lock.release()

    def close(self) -> None:
        """Acknowledge everything one last time, so that no sender keeps trying."""
        self.drain()
        with self._lock:
            for sender in self._connections:
                self._reply(sender, gap=False)
            self._socket.close(linger=100)

    def _read(self) -> Received | None:
        """Handle one message, and return its frame if that is new and intact."""
        socket = self._socket
        try:
            connection, head = socket.recv(), socket.recv()
        except zmq.Again:
            return None
        body = []
        while has_more(socket):
            body.append(socket.recv(copy=False).buffer)
        if (envelope := unpack_envelope(head)) is None:
            return None  # the sender's next poll will reveal the gap
        sender, number, previous = envelope
        self._connections[sender] = connection
        kind = self._log.classify(sender, number, previous)
        if kind != "next" or (received := unpack_frame([head[ENVELOPE_BYTES:], *body])) is None:
            self._reply(sender, gap=kind != "known")
            return None
        self._log.accept(sender, number)
        # Frames are acknowledged in bulk, when their sender polls. But its poll may be queued behind
        # a long run of chunks, and it must not take the link for down meanwhile.
        if body and time.monotonic() > self._replied_at.get(sender, 0) + _REPLY_INTERVAL:
            self._reply(sender, gap=False)
        return received

    def _reply(self, sender: int, *, gap: bool) -> None:
        reply = self._log.reply(sender, gap=gap)
        self._replied_at[sender] = time.monotonic()
        try:
            self._socket.send(self._connections[sender], MORE)
        finally:  # Ctrl-C must not leave half a message
            self._socket.send(reply)
