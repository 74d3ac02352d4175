"""Three hosts in network namespaces, under resets, loss, delay and one-way partitions."""

import contextlib
import runpy
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import multihost_sync as ms
import numpy as np
import pytest
from multihost_sync import _compat
from multihost_sync._runtime import _session
from multihost_sync._transports import KeyValueTransport, TransportConfig

pytestmark = [pytest.mark.slow, pytest.mark.one_version]


@pytest.fixture(scope="module")
def outcomes():
    namespaces = runpy.run_path(Path(__file__).with_name("namespaces.py"))
    if reason := namespaces["why_unavailable"]():
        pytest.skip(reason)
    return namespaces["run"](__file__, hosts=3, timeout=280)


def test_in_namespaces(outcomes, check):
    failures = [outcome.get(check, "not run, after an earlier failure") for outcome in outcomes]
    assert not any(failures), "\n".join(filter(None, failures))


def mixed_calls(me, steps, sizes=(10, 100_000, 2_500_000)):
    for step in range(steps):
        value = np.random.default_rng(step).integers(0, 256, sizes[step % len(sizes)], np.uint8)
        source = step // len(sizes) % 3
        assert np.array_equal(ms.broadcast(value if me == source else None, source=source), value)
        assert ms.all_gather((step, me)) == [(step, 0), (step, 1), (step, 2)]
        assert ms.all_reduce(step + me) == 3 * step + 3


def check_nothing_crosses_the_network_in_clear(me, network):
    """This comes first, so that it sees the connections being made."""
    node = _session.joined_node()
    secrets = [b"needle", b"PLAIN", node.transport._credentials._password]
    network(spot=[secret.hex() for secret in secrets])
    for value in ("needle", b"needle" * 20_000, b"needle" * 500_000):
        assert ms.all_gather(value) == [value] * 3
    assert network(spot=[b"needle".hex()]) == 0
    node.store.put(f"test/{me}", "needle")  # the coordinator's traffic shows that the tap works
    assert network() >= 2


def check_the_store_carries_values_to_another_machine_only_if_allowed(me, network):
    store, coordinator = mock.Mock(), _compat.membership()[2]
    KeyValueTransport(TransportConfig(me, 3, store, coordinator, b"", encrypt=False))
    refusal = pytest.raises(ValueError, match=r"cannot encrypt.*10\.77\.0\.1.*encrypt=False")
    with refusal if me else contextlib.nullcontext():
        KeyValueTransport(TransportConfig(me, 3, store, coordinator, b""))


def check_resets(me, network):
    ms.watch()  # its probes meet the faults too, and would end the job if they blamed a host
    network(reset=0.01)
    mixed_calls(me, 18)
    assert network() >= 5


def check_loss(me, network):
    network(loss=0.03)
    mixed_calls(me, 6)
    assert network() >= 3


def check_delay(me, network):
    network(delay=0.02)
    mixed_calls(me, 3, sizes=(10, 100_000))
    assert network() >= 10


def check_connections_that_a_firewall_forgot(me, network):
    network(forget=True)
    mixed_calls(me, 2)
    assert network() >= 1


def check_faults_that_pass(me, network):
    """While a port rejects connections it looks like a dead host's, and while it drops, frozen."""
    ms.configure(frozen_after=20)
    for fault in ({"reset": 1}, {"loss": 1, "link": [0, 1]}):
        network(**fault)
        with ThreadPoolExecutor(1) as pool:
            calls = pool.submit(mixed_calls, me, 2)
            time.sleep(1.5)
            assert not calls.done() and network() >= 1
            calls.result()


def link_failure(call, sender, receiver):
    with pytest.raises(ms.HostFailure) as caught:
        call()
    error = caught.value
    assert (error.reason, error.hosts) == ("unreachable", tuple(sorted([sender, receiver]))), error
    assert f"the link from host {sender} to host {receiver} (10.77.0.{receiver + 1}:" in str(error)
    return str(error)


def check_a_link_that_stays_down_is_named_before_the_deadline(me, network):
    network(loss=1, link=[2, 0])
    ms.configure(frozen_after=2)
    start = time.monotonic()
    text = link_failure(ms.barrier, 2, 0)
    assert time.monotonic() - start < 30
    ms.configure(frozen_after=30)
    network()
    assert ms.all_gather(text) == [text] * 3


def check_a_link_that_fails_as_a_call_ends(me, network):
    """Hosts 0 and 2 cannot know that the result was lost. Their next call fails."""
    network(reset=1, link=[0, 1])
    if me == 1:
        link_failure(lambda: ms.barrier(timeout=2), 0, 1)
    else:
        with contextlib.suppress(ms.HostFailure):  # unless a keepalive has just shown host 0
            ms.barrier()
    network(reset=1, link=[0, 1])
    link_failure(lambda: ms.barrier(timeout=2), 0, 1)
    network()
    mixed_calls(me, 2)


def check_a_late_host_is_still_late_on_a_bad_network(me, network):
    network(loss=1, link=[0, 2])
    if me != 2:
        with pytest.raises(ms.HostFailure) as caught:
            ms.Group("late").barrier(timeout=1)
        assert (caught.value.reason, caught.value.hosts) == ("late", (2,))
    network()


def check_a_host_that_exits_first_delivers_its_last_frames(me, network):
    """This comes last, because host 1 leaves the job."""
    pair = ms.Group("pair", [1, 2])
    network(loss=1, link=[1, 2])
    with ThreadPoolExecutor(1) as pool:
        healed = pool.submit(lambda: (time.sleep(2.5), network()))
        if me:
            assert pair.broadcast("last" if me == 1 else None) == "last"
        if me == 1:
            _session.leave(None)
        healed.result()
