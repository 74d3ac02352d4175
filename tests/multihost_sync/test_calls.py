"""Every call, on four real hosts with different device counts, over both transports."""

import collections
import contextlib
import dataclasses
import datetime
import gc
import inspect
import operator
import struct
import threading
import time
import tracemalloc
import types
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import multihost_sync as ms
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from multihost_sync import _compat, compat
from multihost_sync._protocol._tree import group_tree
from multihost_sync._runtime import _progress, _session
from pytree_types import assert_tree_matches, tree_diff

Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture(scope="module", params=["zmq", pytest.param("kv", marks=pytest.mark.slow)])
def verify(request, run_checks):
    return run_checks(4, [1, 2, 1, 2], transport=request.param)


def test_on_four_hosts(verify, check):
    verify(check)


@jax.tree_util.register_pytree_node_class
class Box:
    def __init__(self, item, tag):
        self.item, self.tag = item, tag

    def tree_flatten(self):
        return [self.item], self.tag

    @classmethod
    def tree_unflatten(cls, tag, items):
        return cls(items[0], tag)


def noise(seed, size):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


def global_array(spec, shape, on_device):
    """An array on a 3 × 2 mesh of all devices, made without any check that its copies agree."""
    sharding = NamedSharding(Mesh(np.reshape(jax.devices(), (3, 2)), ("x", "y")), spec)
    shards = [
        jax.device_put(on_device(device)[index], device)
        for device, index in sharding.addressable_devices_indices_map(shape).items()
    ]
    return jax.make_array_from_single_device_arrays(shape, sharding, shards)


def check_numbers_keep_their_bits(me):
    floats = [1e300, -0.0, 5e-324, float("nan")]
    got = ms.broadcast([2**40 + 5, np.int64(2**40 + 5), *floats] if me == 2 else None, source=2)
    assert got[:2] == [2**40 + 5] * 2 and type(got[0]) is int and type(got[1]) is np.int64
    assert struct.pack("4d", *got[2:]) == struct.pack("4d", *floats)


def check_values_keep_their_types(me):
    plain = ["héllo", b"\0\xff", 2**70, None, Pair(1, (2,))]
    arrays = [jax.random.key(7), jnp.array([1.5], jnp.bfloat16), np.zeros((0, 3), np.int8)]
    got, (key, half, empty) = ms.broadcast((plain, arrays) if me == 0 else None)
    assert got == plain and list(map(type, got)) == list(map(type, plain))
    assert key.dtype == arrays[0].dtype and key == arrays[0]
    assert isinstance(half, jax.Array) and half.dtype == jnp.bfloat16 and half[0] == 1.5
    assert (empty.shape, empty.dtype) == ((0, 3), np.int8)


def check_a_model_arrives_as_itself(me):
    # Drawing real weights would cost each host a second of compiling.
    shapes = eqx.filter_eval_shape(eqx.nn.MLP, 2, 2, 3, 1, key=np.zeros(2, np.uint32))
    fill = lambda x: x if callable(x) else jax.device_put(np.arange(x.size).reshape(x.shape))
    model = jax.tree.map(fill, shapes)
    assert_tree_matches(ms.broadcast(model if me == 1 else None, source=1), model)


def check_receivers_value_is_ignored(me):
    mine = [np.arange(3), np.zeros(5, np.float16), {"a": object()}, "text"][me]
    assert ms.broadcast(mine).tolist() == [0, 1, 2]


def check_two_branches_make_one_call(me):
    if me == 0:  # noqa: SIM108
        got = ms.broadcast(7)
    else:
        got = ms.broadcast()
    assert got == 7


def check_large_values(me):
    for size in (70_000, 2**21 + 1, 5_000_003):
        sent = noise(size, size)
        got = ms.broadcast([sent[::-1], "end"] if me == 3 else None, source=3)
        assert np.array_equal(got[0], sent[::-1]) and got[1] == "end"
        assert got[0].flags.writeable
    sizes = [10, 100_000, 3_000_000, 0]
    everyones = [noise(host, size) for host, size in enumerate(sizes)]
    assert all(map(np.array_equal, ms.all_gather(everyones[me]), everyones))
    assert np.array_equal(ms.scatter(everyones if me == 1 else None, source=1), everyones[me])
    gathered = ms.gather(everyones[me], target=3)
    assert all(map(np.array_equal, gathered, everyones)) if me == 3 else gathered is None


def check_a_sent_array_may_be_overwritten_at_once(me):
    for size in (1_000_000, 20_000_000):
        array = np.ones(size, np.uint8)
        got = ms.broadcast(array)
        array[:] = 2
        assert me == 0 or (got == 1).all()


def check_gather_and_scatter(me):
    assert ms.all_gather("x" * me) == ["", "x", "xx", "xxx"]
    assert ms.gather(me * me) == ([0, 1, 4, 9] if me == 0 else None)
    assert ms.scatter([None, "b", 2, ()] if me == 0 else None) == [None, "b", 2, ()][me]
    assert ms.scatter(np.eye(4), source=np.int64(2)).argmax() == me


def check_all_reduce(me):
    rows = np.random.default_rng(0).normal(size=(4, 50)).astype(np.float32) * 1e4
    got = ms.all_reduce({"x": rows[me], "n": 2**62, "j": jnp.int32(me), "b": np.bool_(me)})
    assert got["x"].tobytes() == (((rows[0] + rows[1]) + rows[2]) + rows[3]).tobytes()
    assert got["n"] == 2**64 and got["b"] == 3
    assert isinstance(got["j"], jax.Array) and int(got["j"]) == 6
    for op in ("mean", "prod", "min", "max", "any", "all"):
        expected = getattr(np, op)([0, 1, 2, 3])
        assert ms.all_reduce([me, np.int32(me)], op) == [expected] * 2
    assert np.isnan(ms.all_reduce([1.0, 2.0, np.nan, 3.0][me], "max"))
    assert ms.all_reduce(np.timedelta64(2 * me, "s"), "mean").item().total_seconds() == 3
    assert ms.all_reduce(str(me), lambda a, b: a + b) == "0123"
    assert float(ms.all_reduce(jnp.bfloat16([256, 1, 1, 2][me]))) == 260  # 258 if summed in bf16


def check_an_overflow_is_raised_on_every_host(me):
    with pytest.raises(OverflowError, match=r"value\['n'\] comes to 6000000000.*int32"):
        ms.all_reduce({"loss": 0.5, "n": jnp.int32(1_500_000_000)})
    with pytest.raises(OverflowError, match=r"value\[1\] comes to 256.*uint8"):
        ms.all_reduce(np.uint8([3, 4]), "prod")
    for value, op in [(np.timedelta64(2**62, "ns"), "mean"), (np.int8(64), operator.add)]:
        with pytest.raises(OverflowError):
            ms.all_reduce(value, op)
    assert ms.all_reduce(np.int8([100, 100, -100, 27][me])) == 127
    assert np.isnat(ms.all_reduce(np.timedelta64("NaT" if me else 5, "s")))
    assert ms.all_reduce(jnp.int32(2**30), lambda a, b: np.int64(a) + b) == 2**32


def check_closures_are_compared_by_what_they_hold(me):
    schedule = lambda rate: lambda step: rate
    ms.assert_equal({"schedule": schedule(0.1)})
    with pytest.raises(ms.ValuesDiffer, match=r"\['schedule'\].rate is 0.2 on host 2, but 0.1"):
        ms.assert_equal({"schedule": schedule(0.2 if me == 2 else 0.1)})
    with pytest.raises(ms.ValuesDiffer):
        compat.assert_equal([schedule(me)])
    with pytest.raises(ms.ValueNotSent, match=r"value\[0\].rate is a .*lock.*cannot be compared"):
        ms.assert_equal([schedule(threading.Lock())])
    sharded = global_array(P("x"), (3,), lambda _: np.zeros(3, np.int32))
    with pytest.raises(ms.ValueNotSent, match="sharded over several hosts"):
        ms.assert_equal(schedule(sharded))


def check_tree_diff_compares_arrays_that_span_hosts(me):
    zeros = global_array(P("x"), (3,), lambda _: np.zeros(3, np.float32))
    assert [d.max_error for d in tree_diff(zeros, np.float32([0, 0, 2]), atol=1)] == [2]


def check_iterate_ends_with_the_shortest_host_or_fills(me):
    lengths, before = [3, 5, 2, 4], _progress.snapshot().ticks
    batches = iter(range(lengths[me]))
    for step, batch in enumerate(ms.iterate(batches)):
        assert ms.all_gather(batch) == [step] * 4
    assert step == 1 and list(batches) == list(range(3, lengths[me]))  # one was read ahead
    assert _progress.snapshot().ticks == before + 2
    filled = [*range(lengths[me]), *[None] * (5 - lengths[me])]
    assert list(ms.iterate(range(lengths[me]), fill=None)) == filled
    assert list(ms.iterate(range(me))) == list(ms.iterate([], fill=0)) == []
    nested = [(i, j) for i in ms.iterate(range(2 + me)) for j in ms.iterate("abcde"[: 5 - me])]
    assert nested == [(0, "a"), (0, "b"), (1, "a"), (1, "b")]


def check_a_loader_that_raises_is_named_on_every_host(me):
    def load():
        yield from range(3 if me else 1)
        if me == 3:
            raise OSError("bad shard")
        yield 3

    seen = []
    with pytest.raises(OSError if me == 3 else ms.HostFailure, match="bad shard") as caught:
        seen.extend(ms.iterate(load(), fill=-1))
    assert len(seen) == 3
    if me != 3:
        assert (caught.value.hosts, caught.value.reason) == ((3,), "raised")
        assert "batch 3" in str(caught.value) and "in load" in str(caught.value)
    with pytest.raises(TypeError if me == 1 else ms.HostFailure, match="not iterable"):
        list(ms.iterate(None if me == 1 else [1]))
    with pytest.raises(ms.CallMismatch, match=r"host 0: iterate\(\)"):
        list(ms.iterate([1], fill=0) if me else ms.iterate([1]))


def check_hosts_may_leave_a_loop_together_but_not_alone(me):
    for step in ms.iterate(range(100)):
        if step == 2:
            break
    assert list(ms.iterate("ab")) == ["a", "b"]
    alone = pytest.raises(ms.CallMismatch, match="host 2 left the loop early")
    with contextlib.nullcontext() if me == 2 else alone:
        for _ in ms.iterate(range(100)):
            if me == 2:
                break
    assert ms.all_gather(me) == [0, 1, 2, 3]


def check_scalars_of_mixed_types(me):
    cases = [  # each host's scalar, the sum, and its dtype
        ([0.0, jnp.float32(2.5), 0, np.float32(1)], 3.5, "float32"),
        ([1.0, np.float64(0.25), np.float32(2), np.array(1.0)], 4.25, "float64"),
        ([0.5, jnp.int32(1), np.int32(2), 3], 6.5, "float64"),
        ([2**31 - 1, jnp.int32(1), 0, 0], 2**31, "int64"),
        ([True, np.True_, jnp.bool_(False), True], 3, "int64"),
        ([1e300, jnp.bfloat16(0), 0, 0], 1e300, "float64"),
    ]
    for scalars, total, dtype in cases:
        got = ms.all_reduce({"m": scalars[me]})["m"]
        assert (got.item(), got.dtype) == (total, dtype), scalars
        gathered = compat.process_allgather(scalars[me])
        assert gathered.tolist() == [np.asarray(each).item() for each in scalars]
    assert ms.all_reduce([2**70, np.int8(1), 0, 0][me]) == 2**70 + 1
    assert float(ms.all_reduce([0, np.int32(1), 2, 3][me], "mean")) == 1.5
    assert ms.all_reduce([0.0, np.float32(1), 0, False][me], "any") is np.True_
    with pytest.raises(ms.ValuesDiffer, match="a Python number on host 0"):
        ms.all_reduce(np.zeros(2) if me else 0.0)


def check_holders_of_the_standard_library(me):
    batch = ms.broadcast(collections.defaultdict(list, tokens=[4, 5]) if me == 0 else None)
    assert batch == {"tokens": [4, 5]} and batch["new"] == []
    assert ms.all_reduce(collections.defaultdict(int, n=me)) == {"n": 6}
    assert ms.all_reduce(collections.Counter("abbc"[me]), operator.add) == {"a": 1, "b": 2, "c": 1}


def check_all_reduce_refuses_unlike_trees(me):
    with pytest.raises(ms.ValuesDiffer, match=r"\['x'\] is float64\[1\] on host 2") as caught:
        ms.all_reduce({"x": np.zeros(1 if me == 2 else 3)})
    assert caught.value.hosts == (2,)
    with pytest.raises(ms.ValueNotSent, match=r"value\[0\] is a str"):
        ms.all_reduce(["a"])
    with pytest.raises(ms.ValueNotSent, match="host 0 cannot send: value is a masked array"):
        ms.all_reduce(np.ones(2) if me else np.ma.array([1.0, 2.0], mask=[0, 1]))


def check_templates(me):
    with pytest.raises(ms.ValueNotSent, match=r"hosts 1, 2, 3 .*value\['b'\] is a .*Box.*like="):
        ms.broadcast({"b": Box(1, "t")})
    assert ms.broadcast({"b": Box(me + 5, "t")}, like={"b": Box(0, "t")})["b"].item == 5
    assert [box.item for box in ms.all_gather(Box(me, "t"), like=Box(0, "t"))] == [0, 1, 2, 3]


def check_a_class_that_one_host_lacks_fails_on_all(me):
    cls = dataclasses.make_dataclass("Rare", ["x"]) if me != 3 else None
    with pytest.raises(ms.ValueNotSent, match=r"host 3 .*value\[0\] is a .*Rare.* not loaded"):
        ms.broadcast(cls and [cls(1)])


def check_a_value_that_cannot_be_sent_fails_on_all(me):
    with pytest.raises(ms.ValueNotSent, match=r"host 2 cannot send: value\['a'\]\[1\] is a object"):
        ms.all_gather({"a": [0, object() if me == 2 else 1]})
    with pytest.raises(ms.ValueNotSent, match=r"values\[3\]\[0\]"):
        ms.scatter([0, 1, 2, [threading.Lock()]])
    sharded = global_array(P("x"), (3,), lambda _: np.zeros(3, np.int32))
    with pytest.raises(ms.ValueNotSent, match="sharded over several hosts"):
        ms.broadcast(sharded)
    with pytest.raises(ValueError, match="each of the 4 hosts, got 2 items"):
        ms.scatter([1, 2])
    with pytest.raises(ValueError, match=r"source must be .*hosts 0-3.*got 7"):
        ms.broadcast(1, source=7)


def check_mismatched_calls(me):
    with pytest.raises(ms.CallMismatch) as caught:
        line = inspect.currentframe().f_lineno + 1
        ms.barrier("eval" if me == 2 else "save")
    assert f"hosts 0, 1, 3: barrier('save') at {__file__}:{line}" in str(caught.value)
    assert f"host 2: barrier('eval') at {__file__}:{line}" in str(caught.value)
    with pytest.raises(ms.CallMismatch, match=r"host 3: all_gather\(\)"):
        ms.all_gather(noise(0, 3_000_000)) if me == 3 else ms.broadcast(1)
    with pytest.raises(ms.CallMismatch, match=r"hosts 2, 3: broadcast\(source=1\)"):
        ms.broadcast(7, source=me // 2)
    with pytest.raises(ms.CallMismatch, match="op='max'"):
        ms.all_reduce(1, "max" if me else "sum")
    assert ms.all_gather(me) == [0, 1, 2, 3]


def check_equal_values_pass(me):
    ms.assert_equal([0.1, float("nan"), np.int64(2**62 + 1), np.array([np.nan]), "s", None])
    ms.assert_equal({"a": 1, "b": {3, "x"}} if me else {"b": {"x", 3}, "a": 1})
    ms.assert_equal(jnp.arange(3) if me else np.arange(3, dtype=np.int32))


def check_unequal_values_are_named(me):
    array = np.arange(6.0).reshape(2, 3)
    cases = [
        ({"a": 1}, {"b": 1}, "value['b'] is 1 on host 1, but absent on hosts 0, 2, 3"),
        (array, array.reshape(3, 2), "float64[3, 2] on host 1, but float64[2, 3] on"),
        (Pair(0, array), Pair(0, np.where(array == 5, 7, array)), ".right[1, 2] is 7.0 on host 1"),
        ([2**40], [2**40 + 2**32], f"value[0] is {2**40 + 2**32} on host 1, but {2**40} on"),
        (1, 1.0, "1.0 on host 1, but 1 on"),
        (np.zeros(1), -np.zeros(1), "not in their bits"),
        (collections.Counter(a=1), collections.Counter(a=2), "value['a'] is 2 on host 1"),
        (collections.deque([1]), collections.UserList([1]), "a UserList on host 1, but a deque"),
        (
            datetime.date(2024, 1, 1),
            datetime.date(2024, 1, 2),
            "value is datetime.date(2024, 1, 2)",
        ),
        ({1, 2}, {1, 3}, "value is {1, 3} on host 1, but {1, 2} on"),
        ([1], (1,), "a tuple on host 1, but a list on"),
        (Box(1, "a"), Box(1, "b"), "a Box with static data"),
        (jax.random.key(0), jax.random.key(1), "value[1] is 1 on host 1, but 0 on"),
        ({1: jnp.tanh}, {1: jnp.sin}, "value[1] is jax.numpy:sin on host 1"),
    ]
    for usual, odd, words in cases:
        with pytest.raises(AssertionError) as caught:
            ms.assert_equal(odd if me == 1 else usual)
        assert caught.value.hosts == (1,)
        assert words in str(caught.value), caught.value


def check_the_odd_hosts_are_the_minority(me):
    for values, odd in [("abbb", (0,)), ("abab", (1, 3)), ("abcc", (0, 1)), ("abcd", (1, 2, 3))]:
        with pytest.raises(ms.ValuesDiffer) as caught:
            ms.assert_equal(values[me])
        assert caught.value.hosts == odd


def check_replicas(me):
    base = np.arange(6, dtype=np.float32)
    good = {spec: global_array(spec, (6,), lambda _: base) for spec in (P(), P("x"), P("y"))}
    ms.assert_replicas_agree([*good.values(), jnp.int32(me), np.int32(me)])
    ms.assert_equal(list(good.values()))
    assert ms.broadcast(good[P()]).tolist() == base.tolist()
    for spec, place in [(P(), "['w'][4]"), (P("y"), "['w'][3:6][1]")]:
        bad = global_array(
            spec, (6,), lambda d: np.where(base == 4, 4 + (d.process_index == 2), base)
        )
        for call in (ms.assert_replicas_agree, ms.assert_equal):
            with pytest.raises(ms.ValuesDiffer) as caught:
                call({"ok": good[P("x")], "w": bad})
            assert caught.value.hosts == (2,)
            assert f"{place} is 5.0 on host 2, but 4.0" in str(caught.value), caught.value
    second = global_array(P(), (6,), lambda device: base + (device == jax.devices()[2]))
    with pytest.raises(ms.ValuesDiffer, match="differ on host 1"):
        ms.assert_replicas_agree(second)
    with pytest.raises(ms.ValuesDiffer, match=r"value\.state\[0\]\[0\] is 1.0 on host 1"):
        ms.assert_replicas_agree(types.SimpleNamespace(state=collections.deque([second])))
    tangled = types.SimpleNamespace(state={1: 0, "a": second})  # keys that JAX cannot sort
    tangled.itself = tangled
    with pytest.raises(ms.ValuesDiffer, match=r"value\.state\['a'\]\[0\] is 1.0 on host 1"):
        ms.assert_replicas_agree(tangled)
    with pytest.raises(ms.ValuesDiffer, match=r"value\['b'\] is .* on host 3, but absent"):
        ms.assert_replicas_agree({"b" if me == 3 else "a": good[P()]})


def check_a_mesh_that_is_set_changes_nothing(me):
    key = jax.random.key(3)
    value = [jnp.arange(3), key]
    with jax.set_mesh(Mesh(np.array(jax.devices())[[5, 0, 3, 1, 4, 2]], ("x",))):
        got = ms.broadcast(value)
        gathered = compat.process_allgather({"i": me, "k": key})
        ms.assert_equal(value)
    assert got[0].is_fully_addressable and got[0].tolist() == [0, 1, 2] and got[1] == key
    assert gathered["i"].tolist() == [0, 1, 2, 3] and gathered["k"][3] == key


class Picky(Exception):
    def __init__(self, what, code):
        super().__init__(f"{what} gave {code}")
        self.code, self.lock = code, threading.Lock()


def check_run_on_leader(me):
    ran = []
    assert ms.run_on_leader(lambda a, b: ran.append(me) or (me, a, b), 1, b=2, leader=2) == (
        2,
        1,
        2,
    )
    assert ran == [2] * (me == 2)
    with pytest.raises(FileNotFoundError, match="no-such-file") as missing:
        ms.run_on_leader(open, "/no-such-file")
    assert (missing.value.errno, missing.value.filename) == (2, "/no-such-file")

    def fail():
        raise Picky("disk", 28)

    with pytest.raises(Picky, match="disk gave 28") as caught:
        ms.run_on_leader(fail)
    assert caught.value.code == 28
    assert me == 0 or "in fail" in caught.value.__notes__[0]
    with pytest.raises(ms.ValueNotSent):
        ms.run_on_leader(object)


def check_threads_with_their_own_groups(me):
    def work(name):
        group = ms.Group(name)
        for step in range(15):
            assert group.all_gather((name, step, me)) == [(name, step, host) for host in range(4)]

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, "abc"))


def check_subsets(me):
    group = ms.Group("half", [3, 1] if me % 2 else [0, 2])
    assert group.all_gather(me) == [me % 2, me % 2 + 2]
    assert group.broadcast(me) == me % 2
    assert group.broadcast(me, source=me % 2 + 2) == me % 2 + 2
    assert group.scatter(["a", "b"]) == "ab"[me // 2]
    with pytest.raises(ValueError, match=f"Host {me} is not in group"):
        ms.Group("others", [(me + 1) % 4]).barrier()


def check_compat_sources(me):
    assert compat.broadcast_one_to_all(2**40 + me, is_source=me == 3) == 2**40 + 3
    for is_source, who in [(False, "no host"), (me < 2, "hosts 0, 1")]:
        with pytest.raises(ms.CallMismatch, match=f"true on {who}"):
            compat.broadcast_one_to_all(7, is_source)
    with pytest.raises(AssertionError, match=r"(?s)'a'.*'b'"):
        compat.sync_global_devices("b" if me else "a")
    with pytest.raises(AssertionError, match=r"^diverged\. "):
        compat.assert_equal({"step": me}, "diverged")
    with pytest.raises(ms.ValuesDiffer, match=r"float64\[2\] on host 3"):
        compat.process_allgather(np.zeros(2 if me == 3 else 1))


def check_compat_assembles_global_arrays(me):
    whole = np.arange(24, dtype=np.int32).reshape(6, 4)
    for spec in (P(), P("x"), P("y", None), P("x", "y")):
        array = global_array(spec, whole.shape, lambda _: whole)
        assert np.array_equal(compat.process_allgather(array, tiled=True), whole)
    with pytest.raises(ValueError, match="tiled=True"):
        compat.process_allgather(array)


def check_jax_own_tools_work_beside(me):
    mesh = Mesh(np.array([jax.local_devices(host)[0] for host in range(4)]), ("x",))
    rows = np.full(2, ms.scatter([1, 2, 3, 4]), np.int32)
    array = jax.make_array_from_process_local_data(NamedSharding(mesh, P("x")), rows)
    assert int(jax.jit(jnp.sum)(array)) == ms.all_reduce(int(rows.sum())) == 20
    assert not multihost_utils.reached_preemption_sync_point(0)


@pytest.mark.slow
@pytest.mark.one_version
def check_dropped_groups_are_freed_and_keep_their_count(me):
    if me >= 2 or _session.session().node.settings.transport != "zmq":
        return
    kept = ms.Group("step0", [0, 1]) if me else None  # the hosts free their objects differently

    def use_groups(start, stop):
        for step in range(start, stop):
            ms.Group(f"step{step}", [0, 1]).barrier()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    before, after = use_groups(0, 514), use_groups(514, 2570)
    tracemalloc.stop()
    assert after - before < 2056 * 100
    with pytest.raises(ms.CallMismatch, match="call 1 of group 'step0'"):
        (kept or ms.Group("step0", [0, 1])).barrier(str(me))


@pytest.mark.slow
@pytest.mark.one_version
def check_many_calls_leave_memory_and_keys_flat(me):
    node = _session.session().node
    calls = 10_000 if node.settings.transport == "zmq" else 200
    pair, group_key = ms.Group("flat", [0, 1]), group_tree("flat", (0, 1), 0, 4).key

    def measure(count):
        for step in range(count):
            pair.broadcast(step, source=step % 2)
        time.sleep(0.5)  # keys are deleted in the background
        gc.collect()
        keys = _compat.client().key_value_dir_get_bytes("multihost_sync/")
        mine = [key for key, _ in keys if group_key in key or "mail/" in key]
        return tracemalloc.get_traced_memory()[0], len(mine), len(keys)

    if me < 2:
        tracemalloc.start()
        before, after = measure(50), measure(calls)
        tracemalloc.stop()
        assert after[0] - before[0] < 50_000, (before, after)
        assert after[1] <= 2 and after[2] <= before[2] + 8, (before, after)
