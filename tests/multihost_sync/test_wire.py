"""Deep trees, traffic and strangers: real sockets and a real coordinator, with threads as hosts."""

import contextlib
import itertools
import os
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import multihost_sync as ms
import numpy as np
import psutil
import pytest
import zmq
from multihost_sync import _compat
from multihost_sync._protocol import _call, _detector
from multihost_sync._protocol._node import Node
from multihost_sync._protocol._tree import group_tree
from multihost_sync._settings import Settings
from multihost_sync._system._store import Store
from multihost_sync._transports import pack_frame
from multihost_sync._transports._delivery import SendQueue
from multihost_sync._transports._zmq import _link, _options


@pytest.fixture(scope="module")
def verify(run_checks):
    return run_checks(1)


@pytest.mark.one_version
def test_with_simulated_hosts(verify, check):
    verify(check)


class JobClient:
    """Keeps each job's keys apart, since a closed job's threads may still write on a busy machine."""

    numbers = itertools.count()

    def __init__(self):
        self.prefix = f"job {next(self.numbers)}/"

    def __getattr__(self, name):
        return lambda key, *args: getattr(_compat.client(), name)(self.prefix + key, *args)

    def key_value_dir_get_bytes(self, folder):
        entries = _compat.client().key_value_dir_get_bytes(self.prefix + folder)
        return [(key.removeprefix(self.prefix), value) for key, value in entries]


class Host(ms.Group):
    def __init__(self, client, host, size, coordinator=None, **settings):
        super().__init__("world")
        self.node = Node(host, size, Store(lambda: client), Settings(timeout=30, **settings))
        self.node.join(coordinator or _compat.membership()[2])
        self.sent = []
        self.send = self.node.transport.send
        self.node.transport.send = self.record

    def record(self, host, frame, tag=None):
        self.sent.append(b"".join(map(bytes, frame)))
        self.send(host, frame, tag)

    def _node(self, timeout):
        return self.node


class Job:
    def __init__(self, size, **settings):
        self.client = JobClient()
        self.hosts = [Host(self.client, host, size, **settings) for host in range(size)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.all(lambda host, _: host.node.close())

    def all(self, work):
        with ThreadPoolExecutor(len(self.hosts)) as pool:
            return list(pool.map(work, self.hosts, range(len(self.hosts))))

    def address(self, host):
        return tuple(self.hosts[0].node.store.get(f"address/{host}")[:2])


def check_a_tree_three_levels_deep(_):
    size, big = 23, np.arange(400_000)

    def work(host, me):
        assert host.all_gather(me) == list(range(size))
        assert host.scatter(list(range(size)), source=22) == me
        assert host.gather(me, target=21) == (list(range(size)) if me == 21 else None)
        assert host.all_reduce(me) == 253
        host.sent.clear()
        assert np.array_equal(host.broadcast(big if me == 17 else None, source=17), big)
        return sum(map(len, host.sent)) / big.nbytes

    def late(host, me):
        if me not in (1, 22):  # an inner host, whose subtree is cut off, and a leaf
            with pytest.raises(ms.HostFailure) as caught:
                host.barrier(timeout=1.5)
            return caught.value.hosts, caught.value.reason

    with Job(size) as job:
        copies = job.all(work)
        assert max(copies) < 2.01 and sum(copies) == pytest.approx(size - 1, abs=0.1)
        assert set(job.all(late)) == {None, ((1, 22), "late")}


def check_a_host_has_few_links_and_frames_in_a_job_of_any_size(_):
    def work(host, _):
        host.barrier()
        host.all_gather(1)
        return len(host.node.transport._links), len(host.sent)

    for size in (9, 30):
        with Job(size) as job:
            links, frames = zip(*job.all(work), strict=True)
        # A parent and four children, and one frame to each of them in each call.
        assert (max(links), max(frames), sum(links)) == (5, 10, 2 * (size - 1))


def check_hosts_connect_though_the_coordinator_is_too_slow_for_short_waits(_):
    get = Store.get

    def slow_get(store, key, wait=0):
        return time.sleep(wait) if 0 < wait < 1 else get(store, key, wait)

    with mock.patch.object(Store, "get", slow_get), Job(2) as job:
        assert job.all(lambda host, me: host.all_gather(me, timeout=10)) == [[0, 1]] * 2


def check_waiting_hosts_ask_about_links_less_often_in_a_large_job(_):
    def questions(size):
        share = _detector._LINK_CHECKS_PER_SECOND * 2 / size  # of two hosts in a job of that size
        with (
            mock.patch.object(_detector, "_LINK_CHECKS_PER_SECOND", share),
            Job(2, frozen_after=0.2) as job,
        ):
            node = job.hosts[0].node
            node.probe = mock.Mock(return_value={1: "alive"})  # called once in each poll
            node.status.ask = mock.Mock(return_value={})

            def work(host, me):
                end = time.monotonic() + 20
                while me and node.probe.call_count < 5:
                    assert time.monotonic() < end
                    time.sleep(0.01)
                host.barrier()

            job.all(work)
            return node.status.ask.call_count

    assert questions(2) > questions(1000) == 0


def check_polls_of_a_silent_receiver_thin_out(_):
    with mock.patch.object(_link, "new_socket") as new_socket:
        new_socket().get.return_value = 0  # there is never a reply to read
        link = _link.Link(0, None, mock.Mock())
        link.connect("127.0.0.1", 1)
        link.send([b"frame"], None)
        link.queue.poll = mock.Mock()
        start = time.monotonic()
        for step in range(400):  # ten seconds of maintenance
            link.maintain(start + step * 0.025)
    assert 20 <= link.queue.poll.call_count <= 30


def check_a_host_relays_chunks_before_it_has_them_all(_):
    """The source holds back its last chunk until host 1 has passed one on to host 3."""
    value, relayed_one = np.ones(5_000_000, np.uint8), threading.Event()

    def from_source(host, frame, tag=None):
        if len(frame) > 1 and len(frame[1]) == value.size % _call.CHUNK_BYTES:
            assert relayed_one.wait(20)
        job.hosts[0].send(host, frame, tag)

    def from_relay(host, frame, tag=None):
        if host == 3:
            relayed_one.set()
        job.hosts[1].send(host, frame, tag)

    with Job(4) as job:
        job.hosts[0].node.transport.send, job.hosts[1].node.transport.send = from_source, from_relay
        assert job.all(lambda host, _: host.broadcast(value).sum()) == [value.size] * 4


def check_strangers_change_nothing(_):
    for encrypt in (False, True):
        with Job(2, encrypt=encrypt) as job, zmq.Context() as context:
            job.all(lambda host, _: host.barrier())
            key, (ip, port) = group_tree("world", None, 1, 2).key, job.address(1)
            forged = pack_frame(key, 1, "verdict", 0, [[0], "dead", "forged"])
            for password in (None, b"wrong", "curve"):
                with context.socket(zmq.DEALER) as stranger:
                    stranger.linger = 0
                    stranger.sndtimeo = 200
                    if password == "curve" and encrypt:
                        stranger.curve_serverkey = job.hosts[
                            1
                        ].node.transport._credentials.public_key
                        stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
                    elif password == b"wrong":
                        stranger.plain_username, stranger.plain_password = b"host", password
                    stranger.connect(f"tcp://{ip}:{port}")
                    with contextlib.suppress(zmq.Again):
                        stranger.send(SendQueue(7).add(forged, None) + forged[0])
                    time.sleep(0.1)
            with socket.create_connection((ip, port)) as raw:
                raw.sendall(os.urandom(1000))
            assert job.all(lambda host, me: host.broadcast(me + 5)) == [5, 5]
            # From a member the same frame does count, so it was the gate that kept it out.
            job.hosts[0].send(1, pack_frame(key, 2, "verdict", 0, [[0], "dead", "x"]))
            with pytest.raises(ms.HostFailure, match="failed: x"):
                job.hosts[1].barrier()


@contextlib.contextmanager
def relayed(job, alter):
    """Host 0 reaches host 1 through a relay, which passes on `alter(data)`, or resets on None."""
    real, stop = job.address(1), threading.Event()

    def serve():
        pairs = {}
        while not stop.is_set():
            for side in select.select([server, *pairs], [], [], 0.02)[0]:
                if side is server:
                    try:
                        near = server.accept()[0]
                    except OSError:  # it was reset before its turn
                        continue
                    near.settimeout(20)
                    far = socket.create_connection(real, timeout=20)
                    pairs |= {near: (far, alter), far: (near, bytes)}
                elif side in pairs:
                    other, change = pairs[side]
                    with contextlib.suppress(OSError):
                        if (data := side.recv(1 << 18)) and (data := change(data)) is not None:
                            other.sendall(data)
                            continue
                    pairs.pop(side)[0].close()
                    pairs.pop(other)[0].close()
        for side in pairs:
            side.close()

    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as pool:
        server.setblocking(False)
        job.hosts[0].node.store.put("address/1", [*server.getsockname(), False])
        serving = pool.submit(serve)
        try:
            yield
        finally:
            stop.set()
            serving.result()


def check_frames_that_are_cut_or_damaged_on_the_way_are_sent_again(_):
    faults = []

    def alter(data):
        if faults and (at := data.find(b"needle")) >= 0:
            if faults.pop() == "cut":
                return None
            return data[:at] + b"N" + data[at + 1 :]
        return data

    with Job(2) as job, relayed(job, alter):
        for value in ("needle", [b"needle", bytes(100_000)], [bytes(3_000_000), b"needle"]):
            faults += ["cut", "damage", "cut"]
            assert job.all(lambda host, _, value=value: host.broadcast(value)) == [value] * 2
            assert not faults


def check_a_sender_keeps_nothing_of_calls_that_ended(_):
    def held(host):
        links = host.node.transport._links.values()
        return sum(len(part) for link in links for _, f in link.queue.replay() for part in f)

    value = np.zeros(5_000_000, np.uint8)
    with Job(2) as job:
        job.all(lambda host, _: host.broadcast(value))
        end = time.monotonic() + 20
        while held(job.hosts[0]) and time.monotonic() < end:
            time.sleep(0.02)
        assert held(job.hosts[0]) == 0
    with Job(2) as job, relayed(job, lambda data: None):  # nothing is ever acknowledged
        with pytest.raises(ms.HostFailure):  # a value of this size leaves before the round
            job.hosts[0].broadcast(value[:2_000_000], timeout=0.1)
        assert held(job.hosts[0]) < 1000


def check_an_idle_link_is_kept_alive(_):
    polled = threading.Event()
    with Job(2) as job, relayed(job, lambda data: polled.set() or data):
        job.all(lambda host, _: host.barrier())
        end = time.monotonic() + 20
        while job.hosts[0].node.transport.undelivered():
            assert time.monotonic() < end
            time.sleep(0.02)
        with mock.patch.object(_link, "KEEPALIVE_INTERVAL", 0.1):
            for _ in range(3):
                polled.clear()
                assert polled.wait(20)


def check_hosts_that_cannot_reach_each_other_time_out(_):
    def work(host, _):
        with pytest.raises(ms.HostFailure, match=r"every host arrived.*transport='kv'") as caught:
            host.barrier(timeout=0.5)
        return str(caught.value)

    with Job(2) as job:
        job.hosts[1].node.transport.send = lambda *_: None
        assert len(set(job.all(work))) == 1


def check_a_host_leaves_even_if_libzmq_never_terminates(_):
    released, terminate = threading.Event(), zmq.Context.term
    ended = []

    def hang(context):
        released.wait(20)
        ended.append(terminate(context))

    with mock.patch.object(zmq.Context, "term", hang):
        Host(JobClient(), 0, 2).node.close()
    assert not ended
    released.set()


def listening():
    return {tuple(c.laddr) for c in psutil.Process().net_connections() if c.status == "LISTEN"}


def check_what_is_bound(_):
    for settings, ips in [
        ({}, ["127.0.0.1"]),  # the interface that reaches the coordinator
        ({"address": "127.0.0.2"}, ["127.0.0.2"]),
        ({"transport": "kv"}, []),
    ]:
        before = listening()
        with Job(2, **settings) as job:
            assert job.all(lambda host, me: host.all_reduce(me)) == [1, 1]
            assert [ip for ip, _ in listening() - before] == ips * 2
    with pytest.raises(ValueError, match=r"Cannot listen on tcp://127\.0\.0\.1:"):
        Host(JobClient(), 0, 2, address=_compat.membership()[2])  # the coordinator has that port


def check_a_coordinator_that_knows_itself_as_loopback(_):
    """To host 1, on "another machine", the coordinator's machine is 127.0.0.3."""
    before = listening()
    with Job(0) as job:
        job.hosts = [
            Host(job.client, 0, 2),
            Host(job.client, 1, 2, "127.0.0.3:1", address="127.0.0.2"),
        ]
        assert job.all(lambda host, me: host.all_gather(me)) == [[0, 1]] * 2
        assert {ip for ip, _ in listening() - before} == {"127.0.0.1", "127.0.0.2", "127.0.0.3"}


def check_one_host_may_have_links_of_both_kinds(_):
    """127.0.0.2 and 127.0.0.3 stand for addresses between machines."""
    with mock.patch.object(_options, "is_loopback", "127.0.0.1".__eq__), Job(0) as job:
        job.hosts = [Host(job.client, 0, 3), Host(job.client, 1, 3)]
        job.hosts[1].send(0, pack_frame("0" * 16, 0, "hello", 1, None))
        while job.hosts[1].node.transport.undelivered():  # connected on loopback, in clear
            time.sleep(0.02)
        job.hosts.append(Host(job.client, 2, 3, "127.0.0.3:1", address="127.0.0.2"))
        assert job.all(lambda host, me: host.all_gather(me)) == [[0, 1, 2]] * 3
        links = [job.hosts[host].node.transport._links[0] for host in (1, 2)]
        assert [link._socket.mechanism for link in links] == [zmq.PLAIN, zmq.CURVE]
        links[0]._reconnect()  # the first endpoint still takes its own kind
        assert job.all(lambda host, me: host.all_gather(me)) == [[0, 1, 2]] * 3


def check_encryption_hides_the_values(_):
    for encrypt in (None, False, True):  # by default, loopback is in clear
        seen = bytearray()
        with Job(2, encrypt=encrypt) as job, relayed(job, lambda d, seen=seen: seen.extend(d) or d):
            assert job.all(lambda host, _: host.broadcast("needle")) == ["needle"] * 2
        assert (b"needle" in seen) != bool(encrypt)
