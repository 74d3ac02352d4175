"""multihost-sync against `jax.experimental.multihost_utils` and torch's gloo, all on loopback."""

import importlib.util
import json
import logging
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import multihost_sync as ms
import numpy as np
from harness import Row, main, race
from jax.experimental import multihost_utils as peer
from multihost_sync import _compat
from multihost_sync._protocol._node import Node
from multihost_sync._runtime._session import session
from multihost_sync._settings import Settings
from multihost_sync._system import _process
from multihost_sync._system._store import Store
from multihost_sync._transports._zmq import _link, _listener, _transport
from multihost_sync.testing import run_hosts

PEER = "multihost_utils"


def slowest(calls, repeats, rounds=5):
    """Seconds a call. A batch ends when every host has finished it."""

    def batch(call):
        for _ in range(repeats):
            call()
        ms.barrier()

    seconds = race({name: partial(batch, call) for name, call in calls.items()}, rounds=rounds)
    return {name: total / repeats for name, total in seconds.items()}


def workloads():
    """name -> (value, repeats, target)."""
    rng = np.random.default_rng(0)
    leaves = {f"leaf{i}": rng.random(16, np.float32) for i in range(1000)}
    return {
        "barrier": (None, 100, 4),
        "broadcast a scalar": (np.float32(1), 100, 4),
        "broadcast 1 MB": (rng.random(250_000, np.float32), 20, 3),
        "broadcast 64 MB": (rng.random(16_000_000, np.float32), 1, 2.5),
        "broadcast 1,000 small leaves": (leaves, 1, 50),
        "`assert_equal`, 1,000 leaves": (leaves, 1, 100),
    }


def ours(work, value):
    if work == "barrier":
        return partial(ms.barrier, "b")
    return partial(ms.assert_equal if "assert" in work else ms.broadcast, value)


def race_with_jax(work, value, repeats, rounds):
    if work == "barrier":
        theirs = partial(peer.sync_global_devices, "b")
    else:
        theirs = partial(
            peer.assert_equal if "assert" in work else peer.broadcast_one_to_all, value
        )
    return slowest({"ours": ours(work, value), PEER: theirs}, repeats, rounds)


def against_jax(hosts, *, leaves):
    def on_host():
        found = {}
        for work, (value, repeats, target) in workloads().items():
            if ("leaves" in work) != leaves:
                continue
            found[work] = race_with_jax(work, value, repeats, rounds=3 if leaves else 7), target
        return found

    for work, (seconds, target) in run_hosts(on_host, hosts, timeout=600)[0].items():
        yield Row(f"{work}, {hosts} hosts", seconds["ours"], PEER, seconds[PEER], at_least=target)


def two_hosts():
    yield from against_jax(2, leaves=False)
    yield from against_jax(2, leaves=True)


def four_hosts():
    yield from against_jax(4, leaves=False)


def four_hosts_leaves():
    """Apart, because the peer takes over a minute."""
    yield from against_jax(4, leaves=True)


def first_call():
    """Ours includes the rendezvous and the connections; the peer's, its compile and gloo's."""

    def on_host():
        seconds = []
        for name, call in (("ours", ms.broadcast), (PEER, peer.broadcast_one_to_all)):
            _compat.client().wait_at_barrier(name, 60_000)
            start = time.perf_counter()
            call(np.float32(1))
            seconds.append(time.perf_counter() - start)
        return seconds

    for hosts in (2, 4):
        mine, theirs = np.median([np.max(run_hosts(on_host, hosts), 0) for _ in range(3)], 0)
        yield Row(f"first call, {hosts} hosts", mine, PEER, theirs, at_least=5)


def faults():
    """From the fault until the last survivor has the verdict."""

    def on_host(how, stamp):
        ms.barrier()
        if ms.process_index() == 1:
            time.sleep(0.5)
            stamp.write_text(repr(time.time()))
            if how == "raised":
                raise RuntimeError("on purpose")
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            ms.barrier()
        except ms.HostFailure as failure:
            assert failure.hosts == (1,)
            return time.time() - float(stamp.read_text())

    with tempfile.TemporaryDirectory() as folder:
        for how in ("raised", "killed"):
            for hosts in (2, 4):
                ends = run_hosts(partial(on_host, how, Path(folder, "at")), hosts, check=False)
                yield Row(f"{how} host named, {hosts} hosts", max(ends[:1] + ends[2:]), under=1)


def stalls():
    """The cost of a tick, and how long after the limit the last host has named a stuck one."""
    limit = 2

    def on_host():
        named = threading.Event()
        handler = logging.Handler()
        handler.emit = lambda record: "host 1 is behind" in record.getMessage() and named.set()
        logging.getLogger("multihost_sync").addHandler(handler)
        ms.watch(stall_after=limit)
        tick_seconds = min(timeit.repeat(ms.tick, number=20_000, repeat=5)) / 20_000
        ms.barrier()
        start = time.perf_counter()
        if ms.process_index() != 1:
            ms.tick()
        assert named.wait(30)
        delay = time.perf_counter() - start - limit
        ms.barrier()
        return tick_seconds, delay

    tick_seconds, delay = np.max(run_hosts(on_host, 4), 0)
    yield Row("`tick()`", tick_seconds, under=5e-6)
    yield Row("stuck host named after the limit, 4 hosts", delay, under=2)


CUTS = 1000


def calls_under_cuts():
    """Mixed calls, each checked, while host 0 has the kernel reset the hosts' connections."""
    ms.watch()
    me, count = ms.process_index(), ms.process_count()
    _process.health = lambda process: None  # as between machines, only the network shows health
    ports = ms.all_gather(session().node.transport.listening[0][1])
    cuts = 0

    def cut():
        nonlocal cuts
        choices = random.Random(0)
        while cuts < CUTS:
            time.sleep(choices.uniform(0, 0.08))
            port = f":{choices.choice(ports)}"
            command = ["ss", "-HKt", "state", "established", "dst", "127.0.0.1", "dport", "=", port]
            cuts += bool(subprocess.run(command, capture_output=True, check=True).stdout.strip())

    if me == 0:
        threading.Thread(target=cut, daemon=True).start()
    wrong = step = 0
    seconds, end = [], time.monotonic() + 600
    while not ms.all_reduce(cuts >= CUTS or time.monotonic() > end, "any"):
        start, source = time.perf_counter(), step % count
        value = np.random.default_rng(step).bytes([10, 1000, 100_000, 3_000_000, 50][step % 5])
        wrong += ms.broadcast(value if me == source else None, source=source) != value
        wrong += ms.all_gather((step, me)) != [(step, host) for host in range(count)]
        wrong += ms.scatter([(step, host) for host in range(count)], source=source) != (step, me)
        wrong += ms.all_reduce(step + me) != count * step + count * (count - 1) // 2
        ms.barrier(str(step))
        seconds.append(time.perf_counter() - start)
        step += 1
    return cuts, 6 * step, wrong, max(seconds)


def cuts():
    """In a network namespace that has only loopback. A blamed host would end it with an error."""
    script = 'ip link set lo up && exec "$0" "$1" --in-namespace'
    unshare = ["unshare", "--user", "--map-root-user", "--net"]
    if subprocess.run([*unshare, "true"]).returncode:
        print("Skipping `cuts`: network namespaces are not allowed here.", file=sys.stderr)
        return
    command = [*unshare, "sh", "-c", script, sys.executable, __file__]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    made, calls, wrong, longest = zip(*json.loads(output.splitlines()[-1]), strict=True)
    work = f"wrong values in {calls[0]:,} calls under {made[0]:,} cuts, 4 hosts"
    yield Row(work, sum(wrong), unit="", under=1)
    yield Row("… the longest run of five calls", max(longest))


def gloo():
    """torch's tensor calls need the shape and dtype on every host; its object call pickles."""
    if importlib.util.find_spec("torch") is None:
        return

    def on_host(rendezvous):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        import torch
        import torch.distributed as dist

        dist.init_process_group(
            "gloo", f"file://{rendezvous}", rank=ms.process_index(), world_size=ms.process_count()
        )
        found = {}
        for work, (value, repeats, _) in workloads().items():
            if work == "barrier":
                theirs = dist.barrier
            elif "assert" in work:
                continue
            elif "leaves" in work:
                theirs = partial(dist.broadcast_object_list, [value], 0)
            else:
                theirs = partial(dist.broadcast, torch.tensor(value), 0)
            found[work] = slowest({"ours": ours(work, value), "gloo": theirs}, repeats)
        return found

    with tempfile.TemporaryDirectory() as folder:
        for hosts in (2, 4):
            found = run_hosts(partial(on_host, f"{folder}/{hosts}"), hosts, timeout=300)[0]
            for work, seconds in found.items():
                yield Row(f"{work}, {hosts} hosts", seconds["ours"], "gloo", seconds["gloo"])


def encryption():
    """On loopback, where `encrypt=True` does what the default does between machines."""
    targets = {"barrier": 4, "broadcast 1 MB": None, "broadcast 64 MB": 1}

    def on_host(encrypt):
        ms.configure(encrypt=encrypt)
        works = workloads()
        return {work: race_with_jax(work, *works[work][:2], rounds=7) for work in targets}

    for name, encrypt in {"in clear": False, "encrypted": True}.items():
        for work, seconds in run_hosts(partial(on_host, encrypt), timeout=300)[0].items():
            target = targets[work] if encrypt else None
            yield Row(
                f"{work}, 2 hosts, {name}", seconds["ours"], PEER, seconds[PEER], at_least=target
            )


def key_value():
    def on_host():
        ms.configure(transport="kv")
        return {
            work: slowest({"ours": ours(work, value)}, min(repeats, 20), 3)["ours"]
            for work, (value, repeats, _) in workloads().items()
            if work in ("barrier", "broadcast 1 MB", "broadcast 64 MB")
        }

    for work, seconds in run_hosts(on_host, timeout=300)[0].items():
        yield Row(f"{work}, 2 hosts, kv", seconds)


def loop():
    """The time added to each step of a bare loop, when the batches are ready."""

    def blocking(batches):
        for batch in batches:
            if ms.all_reduce(True, "all"):
                yield batch

    def seconds_a_step(wrap, step):
        ms.barrier()
        starts = []
        for _ in wrap(range(50)):
            starts.append(time.perf_counter())
            step()
        return (starts[-1] - starts[1]) / (len(starts) - 2)

    def on_host():
        x, compute = jax.numpy.ones((256, 512)), jax.jit(lambda x: jax.numpy.tanh(x @ x.T).sum())
        steps = {
            "a step that waits 1 ms": partial(time.sleep, 0.001),
            "a step that waits 5 ms": partial(time.sleep, 0.005),
            "a step that keeps all cores busy": lambda: compute(x).block_until_ready(),
            "an empty step": lambda: None,
        }
        added = {}
        for work, step in steps.items():
            runs = [
                [seconds_a_step(w, step) for w in (iter, ms.iterate, blocking)] for _ in range(7)
            ]
            bare, *others = np.median(runs, axis=0)
            added[work] = [seconds - bare for seconds in others]
        return added

    found = run_hosts(on_host, timeout=200)
    for work in found[0]:
        mine, theirs = np.max([host[work] for host in found], axis=0)
        yield Row(f"`iterate` adds to {work}", mine, "all_reduce", theirs, under=50e-6)


class SimulatedHost(ms.Group):
    """The real protocol, sockets and coordinator, with a thread in place of a process."""

    def __init__(self, host, size):
        super().__init__("world")
        self.node = Node(host, size, Store(_compat.client), Settings())
        self.node.join(_compat.membership()[2])
        self.sent = 0
        send = self.node.transport.send

        def counting(host, frame, tag=None):
            self.sent += sum(map(len, frame))
            send(host, frame, tag)

        self.node.transport.send = counting

    def _node(self, timeout):
        return self.node


def share_one_gil(size):
    """Keep the hosts' idle timers from using up the one GIL that they share only here.

    A host wakes 60 to 90 times a second in a job of any size. That is nothing for a process, but 256
    hosts would need more thread switches than one GIL can make, and no call would get a turn.
    """
    if size <= 64:
        return
    sys.setswitchinterval(1)  # or each thread that waits for the GIL wakes 200 times a second too
    for module, names in (
        (_listener, ["RECEIVE_TIMEOUT"]),
        (_transport, ["_BUSY_INTERVAL", "_IDLE_INTERVAL", "_OUTAGE_AFTER"]),
        (_link, ["_FIRST_RETRY"]),
    ):
        for name in names:
            setattr(module, name, getattr(module, name) * size / 16)


def simulate(size):
    share_one_gil(size)
    megabyte = np.ones(250_000, np.float32)
    works = {
        "barrier": lambda group: group.barrier(),
        "`all_gather` of an int": lambda group: group.all_gather(group.node.host),
        "broadcast 1 MB": lambda group: group.broadcast(megabyte).nbytes,
    }
    expected = dict(zip(works, [None, list(range(size)), 1_000_000], strict=True))
    groups = [SimulatedHost(host, size) for host in range(size)]
    together = threading.Barrier(size)

    def play(work, group):
        together.wait()
        start, group.sent = time.perf_counter(), 0
        for _ in range(3):
            assert works[work](group) == expected[work]
        return (time.perf_counter() - start) / 3

    rows = []
    with ThreadPoolExecutor(size) as pool:
        for work in works:
            runs = [max(pool.map(partial(play, work), groups)) for _ in range(4)]
            rows.append((f"{work}, {size} simulated hosts", statistics.median(runs[1:]), "s"))
            rows.append(("… sent by the busiest host", max(g.sent for g in groups) / 3, "B"))
    links = max(len(group.node.transport._links) for group in groups)
    rows.append((f"links of the busiest of {size} simulated hosts", links, ""))
    return rows


def scale():
    for size in (4, 16, 64, 256):
        for work, amount, unit in run_hosts(partial(simulate, size), 1, timeout=600)[0]:
            yield Row(work, amount, unit=unit)


if __name__ == "__main__":
    if sys.argv[1:] == ["--in-namespace"]:
        print(json.dumps(run_hosts(calls_under_cuts, 4, timeout=700)))
    else:
        speed = two_hosts, four_hosts, four_hosts_leaves, first_call
        main(*speed, faults, stalls, loop, cuts, gloo, encryption, key_value, scale)
