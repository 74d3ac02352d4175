"""FSDP2, DDP and DTensor, against counts by hand and against real steps."""

import collections
import contextlib
import copy
import dataclasses
import gc
import subprocess
import sys

import pytest
from op_cost_tracer import Hardware

torch = pytest.importorskip("torch", reason="needs the torch extra")

from op_cost_tracer.torch import _compat, trace  # noqa: E402
from torch import distributed as dist  # noqa: E402
from torch import nn  # noqa: E402
from torch._subclasses.fake_tensor import FakeTensorMode  # noqa: E402
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook  # noqa: E402
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard  # noqa: E402
from torch.distributed.tensor import DTensor, Shard, distribute_module  # noqa: E402
from torch.distributed.tensor import init_device_mesh as device_mesh  # noqa: E402
from torch.distributed.tensor import parallel as tp  # noqa: E402
from torch.nn.parallel import DistributedDataParallel as DDP  # noqa: E402
from torch.testing._internal.distributed.fake_pg import FakeStore  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

WIDTH, DEPTH, ROWS = 128, 6, 64
BLOCK = 8 * WIDTH**2  # parameters
MIXED = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Model(nn.Module):
    def __init__(self, width=WIDTH, remat=False):
        super().__init__()
        self.blocks, self.remat = nn.ModuleList(Block(width) for _ in range(DEPTH)), remat
        self.head = nn.Linear(width, 8, bias=False)

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.remat else block(x)
        return self.head(x).float().square().mean()


@contextlib.contextmanager
def process_group(backend, size, store):
    hook = sys.excepthook
    dist.init_process_group(backend, rank=0, world_size=size, store=store)
    try:
        yield
    finally:
        gc.collect()  # DDP's reducer holds the group
        dist.destroy_process_group()
        sys.excepthook = hook


@pytest.fixture
def mesh():
    with process_group("fake", 8, FakeStore()):
        yield device_mesh("cpu", (4, 2), mesh_dim_names=("dp", "tp"))


@pytest.fixture
def gloo(monkeypatch):
    """A real group of one rank. DDP's own backward pass cannot run on the fake backend."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    return lambda: process_group("gloo", 1, dist.HashStore())


def split(model, mesh):
    for block in model.blocks:
        plan = {"up": tp.ColwiseParallel(), "down": tp.RowwiseParallel()}
        tp.parallelize_module(block, mesh, plan)
    return model


def shard(model, mesh, **options):
    for block in model.blocks:
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def step_of(model, width=WIDTH, rows=ROWS):
    x, optimizer = torch.ones(rows, width), torch.optim.AdamW(model.parameters(), foreach=False)

    def step():
        model(x).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def sent(report):
    totals = collections.Counter()
    for row in report.collectives:
        totals[row.op, row.axes[0]] += row.bytes
    return dict(totals)


def really(step):
    """The most bytes that a real step allocates, and how many collectives it starts."""
    gc.collect()
    profile = torch.profiler.profile(profile_memory=True, acc_events=True)
    with profile, _compat.no_mkldnn():  # whose matmuls take a workspace
        step()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda e: e.start_ns())
    changes = torch.tensor([e.nbytes() for e in events if e.name() == "[memory]"])
    return int(changes.cumsum(0).max()), sum(e.name().startswith("c10d::") for e in events)


def assert_like_a_real_step(step):
    report = trace(step, strict=True)()
    allocated = sum(row.bytes for row in report.at_peak if row.kind != "argument")
    peak, collectives = really(step)
    assert allocated == pytest.approx(peak, rel=0.01)
    assert sum(row.runs for row in report.collectives) == collectives
    return report


@pytest.mark.parametrize(
    "place", [contextlib.nullcontext, FakeTensorMode, lambda: torch.device("meta")]
)
def test_fsdp_gathers_twice_and_scatters_once(mesh, place):
    ranks = mesh["dp"]
    with place():
        step = step_of(shard(Model(), ranks, mp_policy=MIXED))
    report, head = trace(step, strict=True)(), 8 * WIDTH
    assert sent(report) == {  # the root stays gathered for its backward pass
        ("all_gather", "dp"): 2 * (2 * DEPTH * BLOCK + head) * 3 // 4,
        ("reduce_scatter", "dp"): 4 * (DEPTH * BLOCK + head) * 3 // 4,
    }
    assert (report.params, report.devices) == (DEPTH * BLOCK + head, 8)


LAYOUTS = {
    "fsdp": lambda mesh: shard(Model(), mesh["dp"]),
    "mixed": lambda mesh: shard(Model(), mesh["dp"], mp_policy=MIXED),
    "kept": lambda mesh: shard(Model(), mesh["dp"], reshard_after_forward=False),
    "hybrid": lambda mesh: shard(Model(), mesh),
    "remat": lambda mesh: shard(Model(remat=True), mesh["dp"]),
    "tp": lambda mesh: split(Model(), mesh["tp"]),
    "fsdp and tp": lambda mesh: shard(split(Model(), mesh["tp"]), mesh["dp"]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_memory_and_collectives_are_those_of_a_real_step(mesh, layout):
    step = step_of(LAYOUTS[layout](mesh))
    first = trace(step)()
    step()
    later = assert_like_a_real_step(step)
    assert (sent(later), later.params) == (sent(first), first.params)


def test_fsdp_holds_its_shards_and_accumulates_without_sending(mesh):
    model, x = shard(Model(), mesh["dp"]), torch.ones(ROWS, WIDTH)

    def step():
        for last in (False, True):
            model.set_requires_gradient_sync(last)
            model(x).backward()
        model.zero_grad()

    report = assert_like_a_real_step(step)
    assert sent(report)["reduce_scatter", "dp"] == 4 * report.params * 3 // 4
    assert sum(b.bytes for b in report.at_peak if b.kind == "argument") == report.params + x.nbytes


@pytest.mark.parametrize("repeat", [None, True])
def test_fsdp_waits_only_for_its_first_gather_and_its_last_scatter(mesh, repeat):
    # The scattered gradients are cast back to float32, which must not hold up the next block.
    policy = MixedPrecisionPolicy(torch.bfloat16)
    with torch.device("meta"):
        model, x = shard(Model(4096), mesh["tp"], mp_policy=policy), torch.ones(2**14, 4096)
    report = trace(lambda: model(x).backward(), repeat=repeat)()
    h100 = Hardware.named("h100-sxm")

    def waited(overlap):
        efficiency = dataclasses.replace(h100.efficiency, overlap=overlap)
        return report.predict(
            dataclasses.replace(h100, efficiency=efficiency)
        ).communication_seconds

    assert waited(1.0) / waited(0.0) <= 3 / (3 * DEPTH) * 1.05  # and the first in the backward pass


@pytest.mark.parametrize("form", ["model", "inside", "outside"])
def test_fsdp_runs_eagerly_around_compiled_blocks(mesh, form):
    eager, model = trace(step_of(shard(Model(), mesh["dp"])))(), Model()
    if form == "inside":
        model.blocks = nn.ModuleList(torch.compile(b, fullgraph=True) for b in model.blocks)
    shard(model, mesh["dp"])
    for block in model.blocks if form == "outside" else ():
        block.compile()
    report = trace(step_of(torch.compile(model) if form == "model" else model))()
    assert (sent(report), report.total.flops) == (sent(eager), eager.total.flops)
    launchers = {(row.name, row.launcher) for row in report._step.routine.kernels}
    assert ("aten.relu", "compiled") in launchers and ("aten.relu", "eager") not in launchers
    assert {kind for name, kind in launchers if "chunk_cat" in name or "split" in name} == {"eager"}


def test_a_fused_optimiser_takes_meta_shards(mesh):
    with torch.device("meta"):
        model, x = shard(Model(), mesh["dp"]), torch.ones(ROWS, WIDTH)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    report = trace(lambda: (model(x).backward(), optimizer.step()), strict=True)()
    assert report.by("op")["aten._fused_adamw_"].other_flops == 8 * 14 * report.params // 4


def test_ddp_must_be_made_before_the_trace(mesh):
    with pytest.raises(ValueError, match="Wrap the model before"):
        trace(lambda model: DDP(model))(Model())


def test_offloading_is_a_doubt(mesh):
    model = shard(Model(), mesh["dp"], offload_policy=CPUOffloadPolicy(pin_memory=False))
    assert "CPUOffloadPolicy" in trace(step_of(model))().doubts[0]


def distinct_flops(report):
    """The FLOPs that the MFU stands for, at the H100's peak in bfloat16."""
    estimate = report.predict("h100-sxm")
    return estimate.mfu * estimate.seconds * 989e12 * report.devices


@pytest.mark.parametrize("layout", ["tp", "fsdp and tp", "ddp and tp", "fsdp", "ddp", "batch"])
def test_mfu_counts_what_ranks_duplicate_once(mesh, layout):
    model, x = Model().bfloat16(), torch.ones(ROWS, WIDTH, dtype=torch.bfloat16)
    one_copy = trace(lambda: model(x).backward())().total.matmul_flops
    if "tp" in layout:  # which leaves the head whole on both of its ranks
        split(model, mesh["tp"])
    if "fsdp" in layout:
        shard(model, mesh["dp"])
    elif "ddp" in layout:
        model = DDP(model, device_mesh=mesh["dp"]) if "tp" in layout else DDP(model)
    elif layout == "batch":
        distribute_module(model, mesh["dp"])
        x = DTensor.from_local(x, mesh["dp"], [Shard(0)])
    report = trace(lambda: model(x).backward())()
    assert distinct_flops(report) == pytest.approx(one_copy * (4 if "tp" in layout else 8))


def test_sequence_parallelism_gathers_and_scatters_activations(mesh):
    plan = {
        "0": tp.SequenceParallel(sequence_dim=0),
        "1": tp.ColwiseParallel(input_layouts=Shard(0)),
        "2": tp.RowwiseParallel(output_layouts=Shard(0)),
    }
    model = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 64), nn.Linear(64, 16)).bfloat16()
    tp.parallelize_module(model, mesh["tp"], plan)
    report = trace(model, strict=True)(torch.ones(5, 16, dtype=torch.bfloat16))
    assert sent(report) == {("all_gather", "tp"): 2 * 5 * 16, ("reduce_scatter", "tp"): 2 * 5 * 16}
    assert distinct_flops(report) == pytest.approx(4 * 2 * 2 * 10 * 16 * 64)


DDP_OPTIONS = [
    {},
    {"bucket_cap_mb": 0.6},
    {"bucket_cap_mb": 0.6, "gradient_as_bucket_view": True},
    {"bucket_cap_mb": 0.6, "find_unused_parameters": True},
    {"bucket_cap_mb": 0.6, "static_graph": True},
]


@pytest.mark.parametrize("options", DDP_OPTIONS, ids=str)
def test_ddp_has_the_buckets_and_the_memory_of_a_real_step(gloo, options):
    def wrapped():
        model = Model()
        if options.get("find_unused_parameters"):
            model.unused = nn.Linear(WIDTH, WIDTH)
        return DDP(model, **options)

    with gloo():
        step = step_of(model := wrapped())
        for _ in range(3):
            step()
        assert_like_a_real_step(step)
        log = model._get_ddp_logging_data()
        buckets = [int(n) for n in log.get("rebuilt_bucket_sizes", log["bucket_sizes"]).split(",")]
    with process_group("fake", 2, FakeStore()):  # where an all-reduce sends its size
        report = trace(step_of(wrapped()), repeat=True)()
    assert sorted(row.bytes for row in report.collectives[: len(buckets)]) == sorted(buckets)
    assert sum(b.bytes for b in report.at_peak if b.name == "DDP's buckets") == sum(buckets)


def test_ddp_broadcasts_buffers_and_sends_nothing_under_no_sync(mesh):
    model, x = DDP(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))), torch.ones(4, 8)

    def step():
        with model.no_sync():
            model(x).sum().backward()
        model(x).sum().backward()

    assert sent(trace(step, strict=True)()) == {
        ("broadcast", "world"): 2 * 8 * 4 + 8,
        ("all_reduce", "world"): 2 * 4 * (64 + 3 * 8) * 7 // 8,
    }


def test_ddp_follows_a_hook_that_compresses_and_doubts_others(mesh):
    with torch.device("meta"):
        half, other = (DDP(Model(), init_sync=False) for _ in range(2))
        half.register_comm_hook(None, default_hooks.fp16_compress_hook)
        other.register_comm_hook(powerSGD_hook.PowerSGDState(None), powerSGD_hook.powerSGD_hook)
        steps = step_of(half), step_of(other)
    report = trace(steps[0], strict=True)()
    assert report.per_device.comm_bytes == 2 * 2 * report.params * 7 // 8
    assert "powerSGD_hook" in trace(steps[1])().doubts[0]


WRAPPERS = {
    "fsdp": lambda model: shard(model, device_mesh("cpu", (dist.get_world_size(),))),
    "tp": lambda model: split(model, device_mesh("cpu", (dist.get_world_size(),))),
    "ddp": DDP,
    "static ddp": lambda model: DDP(model, static_graph=True, gradient_as_bucket_view=True),
}


def assert_traces_change_nothing(wrapper, *, traces=True):
    """Train two copies. One is traced before each step, and some of its traces fail."""
    torch.manual_seed(0)
    models = [Model(16)]
    models.append(copy.deepcopy(models[0]))
    failing = set()

    def fail_in(place):
        def hook(*_):
            if place in failing:
                raise KeyError(place)

        return hook

    def watch_backward(module, args, out):
        if out.requires_grad:
            out.register_hook(fail_in("backward"))

    models[0].blocks[3].up.register_forward_hook(fail_in("forward"))
    models[0].blocks[2].up.register_forward_hook(watch_backward)
    traced, control = models = [WRAPPERS[wrapper](model) for model in models]
    steps = [step_of(model, 16) for model in models]
    for _ in range(3):
        for place in ("forward", "backward") if traces else ():
            failing.add(place)
            with pytest.raises(KeyError, match=place):
                trace(steps[0])()
            failing.clear()
            assert trace(steps[0])().total.matmul_flops
        for model, step in zip(models, steps, strict=True):
            step()
            with torch.no_grad():  # which leaves FSDP's root gathered
                model(torch.ones(2, 16))
    torch.testing.assert_close(traced.state_dict(), control.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_trace_that_fails_leaves_the_model_as_it_was(gloo, wrapper):
    with gloo():
        assert_traces_change_nothing(wrapper)


def test_ddp_is_traced_between_a_real_forward_pass_and_its_backward_pass(gloo):
    with gloo():
        model = DDP(nn.Linear(4, 1, bias=False))
        loss = model(torch.ones(3, 4)).sum()
        trace(lambda: model(torch.ones(5, 4)).sum().backward())()
        loss.backward()
        assert model.module.weight.grad.tolist() == [[3.0] * 4]


@pytest.mark.slow
def test_one_of_two_real_ranks_may_trace_alone(gloo, tmp_path):
    command = [sys.executable, __file__, str(tmp_path / "store")]
    with subprocess.Popen([*command, "1"]) as other:
        try:
            subprocess.run([*command, "0"], check=True, timeout=120)
            assert other.wait(30) == 0
        finally:
            other.kill()


if __name__ == "__main__":
    store, rank = dist.FileStore(sys.argv[1], 2), int(sys.argv[2])
    dist.init_process_group("gloo", rank=rank, world_size=2, store=store)
    for name in WRAPPERS:
        assert_traces_change_nothing(name, traces=rank == 0)
    dist.barrier()
    dist.destroy_process_group()
