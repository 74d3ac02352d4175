"""The sending end of the connection to one host."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Hashable

import zmq

from ..._system._sockets import join_address, split_address
from .._delivery import SendQueue, unpack_envelope
from .._frames import Frame
from ._options import MORE, NO_WAIT, Credentials, is_readable, new_socket

KEEPALIVE_INTERVAL = 5.0  # seconds between the polls of an idle link
# A connection that brings no reply is replaced after the first of these times. The time then
# doubles up to the second, so that a very slow link can still finish a frame.
_FIRST_RETRY, _LAST_RETRY = 2.0, 32.0
_LONGEST_POLL_GAP = 0.5  # seconds between the polls of a receiver that does not reply


class Link:
    """Writes frames to one host, and writes them again on a new connection if any was lost.

    It is not thread-safe: the transport holds a lock around every use.
    """

    def __init__(self, sender: int, context: zmq.Context, credentials: Credentials) -> None:
        self._context, self._credentials = context, credentials
        self.queue = SendQueue(sender)
        self.address = ""  # empty until the receiver's address has been looked up
        self.receiver_has_joined = True  # as far as is known
        self._socket: zmq.Socket | None = None
        # A connection that fell silent may be healthy, with a receiver that is stopped or holds its
        # GIL. That receiver will read it before it lets a new one in. So it is kept, and carries
        # the notices that a call has failed, or the receiver would complete that call alone.
        self._silent_socket: zmq.Socket | None = None
        self._unanswered_since: float | None = None  # the time of the oldest poll with no reply
        self._connected_at = self._answered_at = self._next_poll_at = 0.0
        self._retry_after = _FIRST_RETRY
        self._sent_lately = False  # since the last `maintain`

    def connect(self, ip: str, port: int) -> None:
        self.address = join_address(ip, port)
        self._answered_at = time.monotonic()
        self._reconnect()

    def send(self, frame: Frame, tag: Hashable) -> None:
        self._sent_lately = True
        envelope = self.queue.add(frame, tag)
        self._write(envelope, frame)
        if self._silent_socket is not None and tag is None and len(frame) == 1:  # a notice
            with contextlib.suppress(zmq.Again):
                self._silent_socket.send(envelope + frame[0], NO_WAIT)
        # Release chunks as they are acknowledged, so that a relaying host can reuse their memory.
        if len(frame) > 1 and self._read_replies(time.monotonic()):
            self._reconnect()

    def maintain(self, now: float) -> float:
        """Read the replies, resend what was lost, and poll. Returns the seconds with no reply."""
        if self._socket is None:
            return 0.0
        lost = self._read_replies(now)
        if self._unanswered_since is not None:
            # A firewall that has forgotten a connection drops its packets without a reset.
            if now - max(self._unanswered_since, self._connected_at) > self._retry_after:
                self._retry_after = min(2 * self._retry_after, _LAST_RETRY)
                lost = True
                if self._silent_socket is None:
                    self._silent_socket, self._socket = self._socket, None
        elif now - self._answered_at >= self._poll_after():
            self._unanswered_since = self._next_poll_at = now
        self._sent_lately = False
        if lost:
            self._reconnect()
        if self._unanswered_since is None or self._socket is None:
            return 0.0
        silence = now - self._unanswered_since
        if lost or now >= self._next_poll_at:
            # Ever more rarely: a receiver that is only busy must answer every one of them later.
            self._next_poll_at = now + min(silence, _LONGEST_POLL_GAP)
            with contextlib.suppress(zmq.Again):
                self._socket.send(self.queue.poll(), NO_WAIT)
        return silence

    def close(self, timeout: float) -> None:
        for socket in (self._socket, self._silent_socket):
            if socket is not None:
                socket.close(linger=int(timeout * 1000) if self.queue else 0)
        self._socket = self._silent_socket = None

    def _read_replies(self, now: float) -> bool:
        """Release the frames that have been acknowledged. Returns whether any was lost."""
        lost = False
        while self._socket is not None and is_readable(self._socket):
            if reply := unpack_envelope(self._socket.recv()):
                self.queue.acknowledge(reply[1])
                lost = lost or bool(reply[2])
                self._answered_at, self._unanswered_since = now, None
                self._retry_after = _FIRST_RETRY
                if self._silent_socket is not None:
                    self._silent_socket.close(linger=0)
                    self._silent_socket = None
        return lost

    def _poll_after(self) -> float:
        """Seconds from the last reply to the next poll."""
        if not self.queue:
            return KEEPALIVE_INTERVAL
        # While frames keep flowing, each reveals the loss of the one before it. A poll is then
        # needed only to release them.
        return 0.25 if self._sent_lately else 0

    def _reconnect(self) -> None:
        """Start afresh. libzmq reconnects by itself, but would first send its stale queue."""
        if self._socket is not None:
            self._socket.close(linger=0)
        socket = new_socket(self._context, zmq.DEALER)
        socket.ipv6 = self.address.startswith("[")
        socket.handshake_ivl = 0  # a host whose GIL is held may take any time to let us in
        socket.reconnect_ivl, socket.reconnect_ivl_max = 5, 250
        socket.connect_timeout = 1500  # or the kernel's retries would grow minutes apart
        self._credentials.present_on(socket, split_address(self.address)[0])
        socket.connect(f"tcp://{self.address}")
        self._socket, self._connected_at = socket, time.monotonic()
        for envelope, frame in self.queue.replay():
            self._write(envelope, frame)

    def _write(self, envelope: bytes, frame: Frame) -> None:
        if (socket := self._socket) is None:
            return
        try:
            if len(frame) == 1:
                socket.send(envelope + frame[0], NO_WAIT)
                return
            try:
                socket.send(envelope + frame[0], MORE | NO_WAIT)
            finally:  # Ctrl-C must not leave half a message, to which the next would be joined
                socket.send(frame[1], NO_WAIT, copy=False)
        except zmq.Again:
            pass  # libzmq has given up on this connection; `maintain` will replace it
