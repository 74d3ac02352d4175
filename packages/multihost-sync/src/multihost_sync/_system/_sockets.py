"""Network addresses, and the little that is done with plain sockets."""

from __future__ import annotations

import contextlib
import errno
import os
import selectors
import socket
import stat
import struct
import time
from collections.abc import Callable, Mapping

from ._process import Health


def split_address(address: str) -> tuple[str, int]:
    """The IP or name in `address`, and its port, which is 0 if there is none.

    >>> [split_address(each) for each in ("10.0.0.5", "10.0.0.5:70", "::1", "dns:///[::1]:70")]
    [('10.0.0.5', 0), ('10.0.0.5', 70), ('::1', 0), ('::1', 70)]
    """
    address = address.rpartition("/")[2]
    ip, _, port = address.rpartition(":")
    if ip and port.isdigit() and (":" not in ip or ip.endswith("]")):
        return ip.strip("[]"), int(port)
    return address.strip("[]"), 0


def join_address(ip: str, port: int | str) -> str:
    return f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"


def is_loopback(ip: str) -> bool:
    return ip.startswith("127.") or ip in ("::1", "lo")


def route(coordinator: str) -> tuple[str, str]:
    """This machine's IP on the interface that reaches the coordinator, and the coordinator's IP."""
    with contextlib.suppress(OSError):
        choices = socket.getaddrinfo(*split_address(coordinator), type=socket.SOCK_DGRAM)
        for family, kind, _, _, destination in sorted(choices):
            with contextlib.suppress(OSError), socket.socket(family, kind) as unused:
                unused.connect(destination)  # for UDP, this picks a route and sends nothing
                return unused.getsockname()[0], unused.getpeername()[0]
    raise ValueError(
        f"Found no interface that reaches the coordinator at {coordinator!r}. Give this "
        "machine's IP address, as configure(address='10.0.0.5')."
    )


def probe_ports(
    addresses: Mapping[int, tuple[str, int]], timeout: float, *, retry: bool = True
) -> dict[int, Health]:
    """Connect to the hosts' ports, all at once, and wait for each server's first byte.

    The kernel accepts a connection for a stopped process, which is then "silent". It refuses one
    for a process that is "dead".
    """
    found: dict[int, Health] = dict.fromkeys(addresses, "silent")
    end = time.monotonic() + timeout
    with selectors.DefaultSelector() as selector, contextlib.ExitStack() as stack:
        for host, (ip, port) in addresses.items():
            probe = socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET)
            stack.enter_context(probe)
            probe.setblocking(False)
            # Close with a reset, so that probes do not pile up in TIME_WAIT.
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            code = probe.connect_ex((ip, port))
            if code in (0, errno.EINPROGRESS):
                selector.register(probe, selectors.EVENT_READ, (host, probe))
            elif code == errno.ECONNREFUSED:
                found[host] = "dead"
        while selector.get_map() and (ready := selector.select(end - time.monotonic())):
            for key, _ in ready:
                host, probe = key.data
                selector.unregister(probe)
                try:
                    found[host] = "alive" if probe.recv(1) else "silent"
                except OSError as error:
                    found[host] = "dead" if error.errno == errno.ECONNREFUSED else "silent"
    # A connection that broke early says little: its host may have been dying just then.
    broke = {host: addresses[host] for host, state in found.items() if state == "silent"}
    if retry and broke and (left := end - time.monotonic()) > 0.02:
        time.sleep(0.02)
        found |= probe_ports(broke, left, retry=False)
    return found


def wait_until_refused(address: str, give_up: Callable[[], bool]) -> bool:
    """Hold an idle connection to a server, and return True as soon as the server has gone.

    Returns False once `give_up()` is true, or if the network makes it impossible to tell.
    """
    drops = 0
    while not give_up():
        try:
            connection = socket.create_connection(split_address(address), timeout=1)
        except ConnectionRefusedError:
            return drops > 0 and not give_up()
        except ConnectionResetError:
            continue
        except OSError:
            return False
        opened = time.monotonic()
        with connection:
            connection.settimeout(0.1)
            while not give_up():
                try:
                    if not connection.recv(4096):
                        break
                except TimeoutError:
                    continue
                except OSError:
                    break
        # A server drops an idle connection now and then, which is harmless. A proxy may drop every
        # one at once, and then there is no point in going on.
        drops = drops + 1 if time.monotonic() - opened < 1 else 1
        if drops > 5:
            break
    return False


def release_inherited_sockets(is_parents: Callable[[str, int], bool]) -> None:
    """In a forked child, let go of the TCP sockets whose local IP and port `is_parents` accepts.

    Each descriptor is pointed at /dev/null and not closed, so that its number is not used again
    while a library in the child still believes that it owns it.
    """
    # Under a default timeout, wrapping a descriptor would make it non-blocking in the parent too.
    default_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(None)
    try:
        with open(os.devnull, "rb") as null:
            for descriptor in map(int, os.listdir("/dev/fd")):
                with contextlib.suppress(OSError):
                    if (address := _tcp_address(descriptor)) and is_parents(*address):
                        os.dup2(null.fileno(), descriptor, inheritable=False)
    finally:
        socket.setdefaulttimeout(default_timeout)


def _tcp_address(descriptor: int) -> tuple[str, int] | None:
    if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
        return None
    with socket.socket(fileno=os.dup(descriptor)) as copy:
        is_tcp = (
            copy.family in (socket.AF_INET, socket.AF_INET6) and copy.type == socket.SOCK_STREAM
        )
        return copy.getsockname()[:2] if is_tcp else None
