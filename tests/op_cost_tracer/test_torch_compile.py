"""`torch.compile`: its kernels against counts by hand, and what it saves against torch's partitioner."""

import dataclasses
import subprocess
import sys

import pytest
from op_cost_tracer import Report, Software, region

torch = pytest.importorskip("torch", reason="needs the torch extra")

from op_cost_tracer.torch import trace  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
X = torch.empty(1024, 256, device="meta")
SIZE = X.nbytes
COMPILES = dataclasses.replace(Software.named("torch-eager"), compiles=True)


def norm(x):
    return (x.double() * torch.rsqrt(x.double().pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def launchers(report):
    return [row.launcher for row in report._step.routine.kernels]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(64), nn.Dropout(0.1)
        self.gate, self.up, self.down = nn.Linear(64, 256), nn.Linear(64, 256), nn.Linear(256, 64)

    def forward(self, x):
        h = self.norm(x)
        return x + self.drop(self.down(F.silu(self.gate(h)) * self.up(h)))


def stack(depth=6):
    return nn.Sequential(*(Block() for _ in range(depth)))


def train(model, x):
    model(x).square().mean().backward()


@pytest.mark.parametrize(
    ("fn", "launches", "arrays"),
    [
        (norm, 1, 2),
        (lambda x: (x.sin() + x).softmax(-1) * 2, 1, 2),
        (lambda x: (x.sin(), x.cos()), 1, 3),  # one read for both
        (lambda x: x.sin().exp_().mul_(2), 1, 2),
        (lambda x: x.mul_(2).add_(1), 1, 2),
        (lambda x: torch.cat([-x[:, 128:], x[:, :128]], -1) * x.exp(), 1, 2),
        (lambda x: x.exp() - x.exp().mean(0), 2, 3),  # a column's mean needs a pass of its own
        (lambda x: x / x.sum(), 2, 3),
        (lambda x: x.sin().cumsum(0).cos().exp(), 3, 6),
        (lambda x: (x.sin()[:512] + 1).sum(-1), 1, 0.5),
    ],
)
def test_a_kernel_moves_only_its_operands_and_results(fn, launches, arrays):
    eager, report = trace(fn)(X), trace(torch.compile(fn), strict=True)(X)
    assert report.total.launches == launches
    assert report.total.bytes_moved == pytest.approx(arrays * SIZE, rel=0.01)
    assert report.total.flops == eager.total.flops
    assert trace(fn, software=COMPILES)(X).total == report.total


def test_fused_results_take_no_memory_and_a_cache_is_written_in_part():
    assert trace(torch.compile(norm))(X).peak_memory == 2 * SIZE

    def append(cache, x):
        cache[:4] = x[:4].exp()

    assert trace(torch.compile(append))(X, X.clone()).total.bytes_moved <= 4 * X[:4].nbytes


def test_only_compiled_code_is_fused(tmp_path):
    plain = torch.compiler.disable(lambda x: x.sin().cos())
    inner = torch.compile(lambda x: plain(x.exp() + 1).exp() + 1)
    report = trace(lambda x: inner(x.abs()).abs())(X)
    assert launchers(report) == ["eager", "compiled", "eager", "eager", "compiled", "eager"]
    report.save(tmp_path / "report.json")
    assert launchers(Report.load(tmp_path / "report.json")) == launchers(report)
    assert launchers(trace(torch.compile(norm, mode="reduce-overhead"))(X)) == ["graph"]
    assert trace(torch.compile(norm, backend="aot_eager"))(X).total == trace(norm)(X).total
    layers = torch.compiler.disable(nn.Sequential(nn.ReLU(), nn.Tanh()))
    assert launchers(trace(layers, software=COMPILES)(X)) == ["eager", "eager"]
    twice = torch.compile(torch.sin)
    assert trace(lambda x: twice(twice(x)))(X).total.launches == 2


@pytest.mark.parametrize("form", ["model", "method", "each block", "step", "software"])
def test_each_way_to_compile_keeps_the_flops_and_the_layers(form):
    model, x, step, options = stack(), torch.empty(512, 64), train, {}
    eager = trace(train)(model, x)
    if form == "model":
        model = torch.compile(model)
    elif form == "method":
        model.compile()
    elif form == "each block":
        model = nn.Sequential(*(torch.compile(block, fullgraph=True) for block in model))
    elif form == "step":
        step = torch.compile(train)
    else:
        options = {"software": COMPILES}
    report = trace(step, strict=True, **options)(model, x)
    assert (report.total.flops, report.params) == (eager.total.flops, eager.params)
    for label, key in (("layer", "3/up"), ("phase", "backward")):
        assert report.by(label)[key].matmul_flops == eager.by(label)[key].matmul_flops
    assert report.total.bytes_moved < 0.85 * eager.total.bytes_moved
    assert report.peak_memory < 0.85 * eager.peak_memory
    replayed = trace(step, repeat=True, **options)(model, x)
    assert replayed.total.flops == report.total.flops
    assert replayed.total.bytes_moved == pytest.approx(report.total.bytes_moved, rel=0.02)
    assert replayed.peak_memory == pytest.approx(report.peak_memory, rel=0.03)


def test_a_compiled_optimiser_makes_one_pass_over_each_array():
    for foreach in (False, True):
        weight = nn.Parameter(torch.zeros(1024, 256))
        weight.grad, optimizer = torch.ones(1024, 256), torch.optim.AdamW([weight], foreach=foreach)
        optimizer.step()
        moved = trace(torch.compile(optimizer.step))().total.bytes_moved
        assert moved == pytest.approx((4 + 3) * SIZE, rel=0.01)


@pytest.mark.parametrize("inside", [True, False])
def test_a_checkpoint_saves_only_its_input(inside):
    def run(blocks, x):
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=False)
        x.sum().backward()

    def peak(depth):
        blocks, x = stack(depth), torch.empty(2**14, 64)
        if inside:
            return trace(torch.compile(run))(blocks, x).peak_memory
        return trace(run)(nn.ModuleList(map(torch.compile, blocks)), x).peak_memory

    weights = sum(parameter.nbytes for parameter in Block().parameters())
    assert peak(5) - peak(4) == pytest.approx(2**14 * 64 * 4 + weights, rel=0.06)


def test_regions_keep_their_meaning():
    def fn(x):
        with region("attention", fused=True):
            x = (x @ x.T).softmax(-1) @ x
        with region("block", repeat=5):
            return norm(x)

    report = trace(torch.compile(fn))(X)
    assert (report.total.launches, report.total.bytes_moved) == (6, 6 * 2 * SIZE)


def loss_of_logits():
    head, x = nn.Linear(32, 2000).bfloat16(), torch.zeros(512, 32, dtype=torch.bfloat16)
    return head, lambda: F.cross_entropy(head(x).float(), torch.zeros(512, dtype=torch.long))


def blocks():
    model, x = stack(3), torch.zeros(512, 64)
    return model, lambda: model(x).square().mean()


def convolutions():
    layers = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(3)]
    model, x = nn.Sequential(*sum(layers, ())), torch.zeros(4, 8, 32, 32)
    return model, lambda: model(x).square().mean()


@pytest.mark.slow
@pytest.mark.parametrize("build", [loss_of_logits, blocks, convolutions])
def test_what_is_saved_is_what_torchs_partitioner_saves(build):
    model, loss = build()
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        torch.compile(loss, backend="aot_eager_decomp_partition")()
    saved |= {p.untyped_storage().data_ptr(): p.nbytes for p in model.parameters()}
    compiled = torch.compile(loss)
    kernels = trace(lambda: compiled().backward())()._step.routine.kernels
    turn = next(row for row in kernels if row.phase == "backward")
    assert turn.live_bytes == pytest.approx(sum(saved.values()), rel=0.1)


@pytest.mark.slow
def test_the_first_call_of_compile_may_be_inside_the_trace():
    script = (
        "import torch; from op_cost_tracer.torch import trace\n"
        "report = trace(lambda x: torch.compile(lambda x: x.sin().cos())(x))(torch.empty(256))\n"
        "assert (report.total.launches, report.total.bytes_moved) == (1, 2048), report.total"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
