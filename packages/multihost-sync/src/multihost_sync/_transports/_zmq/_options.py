"""The socket options that both ends of a connection share: credentials and TCP keepalive."""

from __future__ import annotations

import contextlib
import functools
import hmac

import zmq
from zmq.utils import z85

from ..._system._sockets import is_loopback

# As plain ints, because pyzmq's enums cost more time than sending a small message does.
MORE, NO_WAIT = int(zmq.SNDMORE), int(zmq.DONTWAIT)
_EVENTS, _READABLE, _HAS_MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.RCVMORE)


def has_more(socket: zmq.Socket) -> bool:
    """Whether the message that is being read has another part."""
    return bool(socket.get(_HAS_MORE))


def is_readable(socket: zmq.Socket) -> bool:
    return bool(socket.get(_EVENTS) & _READABLE)  # type: ignore[operator]


def new_socket(context: zmq.Context, kind: int) -> zmq.Socket:
    """A socket that never drops or blocks on a full queue, and whose kernel keeps it alive."""
    socket = context.socket(kind)
    socket.sndhwm = socket.rcvhwm = 0
    socket.tcp_keepalive, socket.tcp_keepalive_idle, socket.tcp_keepalive_intvl = 1, 10, 5
    return socket


class Credentials:
    """What a connection must show to be let in. Every host derives it from the job's key.

    Both ends decide whether to encrypt from the IP that the server listens on. An encrypted
    connection uses CURVE, which sends no password, and has session keys of its own.
    """

    def __init__(self, key: bytes, encrypt: bool | None) -> None:
        self._encrypt = encrypt
        self._password = hmac.digest(key, b"password", "sha256")
        self._private_key = z85.encode(hmac.digest(key, b"curve", "sha256"))

    @functools.cached_property
    def public_key(self) -> bytes:
        return zmq.curve_public(self._private_key)

    def require_on(self, server: zmq.Socket, ip: str) -> None:
        server.zap_domain = b"multihost-sync"
        if self._encrypts(ip):
            if not zmq.has("curve"):
                raise ValueError(
                    f"Traffic to {ip} must be encrypted, but this libzmq was built without CURVE. "
                    "Install pyzmq's wheel, or send values in clear with configure(encrypt=False)."
                )
            server.curve_secretkey, server.curve_server = self._private_key, True
        else:
            server.plain_server = True

    def present_on(self, client: zmq.Socket, ip: str) -> None:
        if self._encrypts(ip):
            client.curve_serverkey = client.curve_publickey = self.public_key
            client.curve_secretkey = self._private_key
        else:
            client.plain_username, client.plain_password = b"host", self._password

    def authenticate(self, requests: zmq.Socket) -> None:
        """Tell libzmq whether to accept each new connection (ZAP, RFC 27), until it terminates."""
        with requests, contextlib.suppress(zmq.ContextTerminated):
            while True:
                version, request, _, _, _, mechanism, *_, credential = requests.recv_multipart()
                proof = z85.decode(self.public_key) if mechanism == b"CURVE" else self._password
                status = b"200" if hmac.compare_digest(credential, proof) else b"400"
                requests.send_multipart([version, request, status, b"", b"", b""])

    def _encrypts(self, ip: str) -> bool:
        return not is_loopback(ip) if self._encrypt is None else self._encrypt
