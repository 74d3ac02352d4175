"""Hosts in network namespaces of their own, on a network that the test can break.

Each host has only loopback and one TUN device. A router in the test's process passes IP packets
between those devices and nowhere else, so nothing can leave. It applies the faults too, which needs
neither netem nor a firewall in the kernel. Run as a script, this file is one host.
"""

import contextlib
import fcntl
import heapq
import itertools
import json
import os
import random
import runpy
import select
import shutil
import socket
import struct
import subprocess
import sys
import time
import traceback

COORDINATOR_PORT, SYNC_PORT = 7000, 7001
UNSHARE = ["unshare", "--user", "--map-root-user", "--net", "--uts"]
RST, ACK = 0x04, 0x10


def ip_of(host):
    return f"10.77.0.{host + 1}"


def why_unavailable():
    if not (shutil.which("unshare") and shutil.which("ip")):
        return "needs `unshare` and `ip`, from util-linux and iproute2"
    trial = subprocess.run([*UNSHARE, "ip", "tuntap", "add", "mode", "tun"], capture_output=True)
    if trial.returncode:
        return f"network namespaces with TUN devices are not allowed: {trial.stderr.decode()}"
    return None


class Router:
    """Faults apply to connections to multihost-sync's ports, and never to the coordinator's.

    `faults` may hold "delay" (seconds, with as much jitter), "loss" and "reset" (a share of the
    packets), and "link": [from, to], to touch only the connections that `from` opens to `to`.
    "forget" drops, for ever, the packets of the connections that are open now. "spot" is no fault:
    it counts the packets, the coordinator's too, that hold any of these byte strings, in hex.
    """

    def __init__(self, devices):
        self.devices, self.faults, self.hits = devices, {}, 0
        self.random = random.Random(0)
        self.queue, self.order = [], itertools.count()
        self.connections, self.forgotten = set(), set()

    def set_faults(self, faults):
        """Returns how many packets the previous faults touched."""
        if faults.get("forget"):
            self.forgotten |= self.connections
        hits, self.hits, self.faults = self.hits, 0, faults
        return hits

    def route(self, packet):
        is_tcp = packet[0] == 0x45 and packet[9] == socket.IPPROTO_TCP
        source, target = packet[15] - 1, packet[19] - 1
        if not is_tcp or not 0 <= target < len(self.devices):
            return
        ports, delay = struct.unpack("!HH", packet[20:24]), 0
        self.hits += any(bytes.fromhex(text) in packet for text in self.faults.get("spot", ()))
        if SYNC_PORT in ports:
            link = [source, target] if ports[1] == SYNC_PORT else [target, source]
            self.connections.add(connection := (*link, sum(ports)))
            faults = self.faults if self.faults.get("link", link) == link else {}
            if connection in self.forgotten or self.random.random() < faults.get("loss", 0):
                self.hits += 1
                return
            if self.random.random() < faults.get("reset", 0) and not packet[33] & RST:
                self.hits += 1
                packet, target = reset_for(packet), source
            elif delay := faults.get("delay", 0) * self.random.uniform(1, 2):
                self.hits += 1
        heapq.heappush(self.queue, (time.monotonic() + delay, next(self.order), target, packet))

    def deliver(self):
        """Returns the seconds until the next packet is due."""
        while self.queue and self.queue[0][0] <= time.monotonic():
            _, _, target, packet = heapq.heappop(self.queue)
            with contextlib.suppress(OSError):
                os.write(self.devices[target], packet)
        return max(self.queue[0][0] - time.monotonic(), 0) if self.queue else 0.5


def reset_for(packet):
    """The TCP reset with which a firewall would reject this packet."""
    source_port, target_port, sequence, acknowledged = struct.unpack("!HHII", packet[20:32])
    numbers = (
        (acknowledged, 0, RST) if packet[33] & ACK else (0, sequence + 1 & 0xFFFFFFFF, RST | ACK)
    )
    addresses = packet[16:20] + packet[12:16]
    tcp = struct.pack("!HHIIBBH", target_port, source_port, *numbers[:2], 0x50, numbers[2], 0)
    tcp += checksum(addresses + struct.pack("!HH", 6, 20) + tcp) + bytes(2)
    ip = struct.pack("!BBHHHBB", 0x45, 0, 40, 0, 0, 64, 6)
    return ip + checksum(ip + addresses) + addresses + tcp


def checksum(data):
    return (0xFFFF - int.from_bytes(data) % 0xFFFF).to_bytes(2)


def run(file, hosts, timeout):
    """Run the `check_*` functions of `file` on every host. Returns each host's failures by name."""
    with contextlib.ExitStack() as stack:
        channels, devices = [], []
        for host in range(hosts):
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            channels.append(stack.enter_context(ours))
            with theirs:
                command = [
                    sys.executable,
                    __file__,
                    file,
                    *map(str, (host, hosts, theirs.fileno())),
                ]
                process = subprocess.Popen(
                    [*UNSHARE, *command],
                    pass_fds=[theirs.fileno()],
                    env={**os.environ, "JAX_PLATFORMS": "cpu", "no_grpc_proxy": ip_of(0)},
                )
            stack.enter_context(process)
            stack.callback(process.kill)
            devices += socket.recv_fds(ours, 1, 1)[1]
            stack.callback(os.close, devices[host])
        router, results, end = Router(devices), {}, time.monotonic() + timeout
        running = list(channels)
        while running:
            assert time.monotonic() < end, "the hosts did not finish in time"
            for ready in select.select([*devices, *running], [], [], router.deliver())[0]:
                if ready in devices:
                    router.route(os.read(ready, 65536))
                elif not (message := ready.recv(1 << 20)):
                    running.remove(ready)
                elif "failures" in (request := json.loads(message)):
                    results[channels.index(ready)] = request["failures"]
                else:
                    ready.send(b"%d" % router.set_faults(request))
        assert len(results) == hosts, "a host crashed"
        return [results[host] for host in range(hosts)]


def host_main(file, me, hosts, channel):
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(
        device, 0x400454CA, struct.pack("16sH", b"net0", 0x1001)
    )  # a TUN, with bare packets
    setup = f"link set lo up\naddr add {ip_of(me)}/24 dev net0\nlink set net0 mtu 30000 up\n"
    subprocess.run(["ip", "-batch", "-"], input=setup, text=True, check=True)
    socket.sethostname(f"machine-{me}")  # so that the hosts do not look in each other's /proc
    socket.send_fds(channel, [b"."], [device])

    import jax
    import multihost_sync as ms

    coordinator = f"{ip_of(0)}:{COORDINATOR_PORT}"
    jax.distributed.initialize(
        coordinator,
        hosts,
        me,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
    )
    ms.configure(address=f"{ip_of(me)}:{SYNC_PORT}", timeout=60)
    meetings = itertools.count()

    def network(**faults):
        """All hosts call this together. It returns how many packets the last faults touched."""
        client = jax._src.distributed.global_state.client
        client.wait_at_barrier(f"before-{(number := next(meetings))}", 120_000)
        if me == 0:
            channel.send(json.dumps(faults).encode())
            hits = int(channel.recv(100))
            client.key_value_set(f"hits-{number}", str(hits))
        return int(client.blocking_key_value_get(f"hits-{number}", 120_000))

    failures = {}
    for name, check in runpy.run_path(file).items():
        if name.startswith("check_"):
            try:
                check(me, network)
            except BaseException:
                failures[name] = traceback.format_exc()
                break  # the hosts may be out of step now
            failures[name] = None
    channel.send(json.dumps({"failures": failures}).encode())
    if any(failures.values()):
        os._exit(1)


if __name__ == "__main__":
    path, index, count, descriptor = sys.argv[1], *map(int, sys.argv[2:])
    host_main(path, index, count, socket.socket(fileno=descriptor))
