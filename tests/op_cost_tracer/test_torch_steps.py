"""Whole torch steps: memory, names, replay, and leaving the user's objects alone."""

import contextlib
import copy
import functools
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from op_cost_tracer import Report, region

torch = pytest.importorskip("torch", reason="needs the torch extra")

from op_cost_tracer.torch import trace  # noqa: E402
from torch import nn  # noqa: E402
from torch._subclasses.fake_tensor import FakeTensorMode  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.utils.checkpoint import checkpoint, checkpoint_sequential  # noqa: E402

MIB = 2**20


class Block(nn.Module):
    def __init__(self, width=32, hidden=64):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Stack(nn.Module):
    def __init__(self, make=Block, depth=8, call=lambda block, x: block(x)):
        super().__init__()
        self.blocks, self.call = nn.ModuleList(make() for _ in range(depth)), call
        self.head = nn.Linear(32, 4)

    def forward(self, x):
        for block in self.blocks:
            x = self.call(block, x)
        return self.head(x)


def train(model, x, optimizer=None):
    loss = model(x).square().mean()
    loss.backward()
    if optimizer is not None:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def figures(report):
    return report.total, report.peak_memory, report.params


def matmuls(report, label):
    return {key: cost.matmul_flops for key, cost in report.by(label).items() if cost.matmul_flops}


@pytest.mark.parametrize(
    ("fn", "mebibytes"),
    [
        (lambda x: x + 1, 8),
        (lambda x: x.add_(1), 4),
        (lambda x: [x.view(-1, 4), x[5:], x.detach()], 4),
        (lambda x: x.sin().cos().tan().exp(), 12),
        (lambda x: [(x + 1)[:1], (x + 2)[:1], (x + 3)[:1]], 16),  # a view holds all its base
        (lambda x: (x + 1).view(2, -1).t_().unsqueeze_(0).expand(3, 2**19, 2), 8),
    ],
)
def test_the_peak_follows_storage(fn, mebibytes):
    report = trace(fn)(torch.empty(MIB))
    assert report.peak_memory == sum(row.bytes for row in report.at_peak) == mebibytes * MIB


def test_the_peak_is_what_the_allocator_sees():
    model, x = Stack(depth=3), torch.zeros(512, 32)
    report = trace(train)(model, x)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        train(model, x)
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())])
    held = x.nbytes + sum(parameter.nbytes for parameter in model.parameters())
    assert report.peak_memory == pytest.approx(held + int(changes.cumsum(0).max()), rel=0.02)


@pytest.mark.parametrize("passed", [True, False])
def test_real_meta_and_fake_agree(passed, tmp_path):
    reports = []
    for place in (contextlib.nullcontext(), torch.device("meta"), FakeTensorMode()):
        with place:
            model, x = Stack(depth=2), torch.zeros(8, 32)
            optimizer = torch.optim.AdamW(model.parameters())
            reports.append(trace(train, strict=True)(model, x, optimizer))
        if not passed:
            reports.append(trace(lambda: train(model, x, optimizer))())  # noqa: B023
        reports.append(trace(train)(model, torch.zeros(8, 32), optimizer))
    assert len({figures(report) for report in reports}) == 1
    assert reports[0].params == sum(parameter.numel() for parameter in model.parameters())
    assert set(reports[0].by("phase")) == {"forward", "backward", "other"}
    reports[0].save(tmp_path / "report.json")
    assert figures(Report.load(tmp_path / "report.json")) == figures(reports[0])


def test_a_terabyte_model_allocates_nothing():
    layer = nn.Linear(2**19, 2**19, bias=False, device="meta")
    step = trace(lambda: train(layer, torch.randn(2**19, 2**19), torch.optim.Adam([layer.weight])))
    assert step().peak_memory >= 5 * 2**40


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
        lambda p: torch.optim.Adam(p, foreach=True),
        lambda p: torch.optim.AdamW(p, fused=True),
        lambda p: torch.optim.RMSprop(p),
        lambda p: torch.optim.NAdam(p),
    ],
)
def test_training_goes_on_as_if_there_had_been_no_trace(make, fails):
    class Counting(nn.Linear):
        def forward(self, x):
            self.seen += x.mean()
            self.last = x
            return super().forward(x)

    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), Counting(4, 2))
        model[3].register_buffer("seen", torch.zeros(()))
        optimizer = make(model.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

        def step(x):
            optimizer.zero_grad()
            model.train()
            model(x).sum().backward()
            optimizer.step()
            schedule.step()
            model[3].seen.detach_()

        return model, optimizer, step

    def run(traces):
        model, optimizer, step = build()

        def meddle(x):
            step(x)
            model[0].register_forward_hook(lambda *_: 1 / 0)
            model[0].weight.register_hook(lambda _: 1 / 0)
            model[0].bias.requires_grad_(False)
            model[0].weight.data = model[0].weight.data * 2
            model[3].seen += model[3].weight.sum()
            assert not fails

        for _ in range(2):
            model.eval()
            pending = model[0](torch.ones(4, requires_grad=True)).sum()
            grads = [parameter.grad for parameter in model.parameters()]
            if traces:
                with pytest.raises(AssertionError) if fails else contextlib.nullcontext():
                    trace(meddle, strict=True)(torch.ones(8, 4))
            assert not model.training and model[3].seen.is_leaf
            assert all(p.grad is grad for p, grad in zip(model.parameters(), grads, strict=True))
            pending.backward()
            step(torch.randn(8, 4))
        return model.state_dict(), optimizer.state_dict()["state"], model[3].last

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)
    assert not nn.modules.module._global_forward_hooks


def test_inputs_keep_their_values_shapes_and_graphs():
    w = torch.ones(2, 3, requires_grad=True)
    x, y, held = w.exp(), torch.ones(2, 3), {"w": w}

    def step(x, y):
        y.t_().mul_(2)
        (x @ y).sum().backward()
        held["w"] = held["w"] - 1

    assert trace(step)(x, y).total.matmul_flops == 2 * 24
    assert held["w"] is w and w.grad is None and torch.equal(y, torch.ones(2, 3))
    x.sum().backward()
    assert torch.equal(w.grad, x)


def test_other_threads_run_for_real():
    layer, results = nn.Linear(2, 2), []

    def step(x):
        thread = threading.Thread(target=lambda: results.append(layer(torch.ones(2)).tolist()))
        thread.start()
        thread.join()
        return x @ x

    assert trace(step)(torch.ones(2, 2)).total.matmul_flops == 16
    assert results == [layer(torch.ones(2)).tolist()]


def test_autocast_narrows_matmuls_or_says_that_it_cannot():
    step = trace(torch.autocast("cpu", torch.bfloat16)(lambda model, x: model(x)))
    assert set(matmuls(step(Block(), torch.ones(4, 32)), "dtype")) == {"bfloat16"}
    with torch.device("meta"):
        assert any("autocast" in line for line in step(Block(), torch.ones(4, 32)).assumptions)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_layers_phases_and_lines_in_both_passes(reentrant):
    def call(block, x):
        return block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)

    model, x = Stack(depth=2, call=call), torch.zeros(8, 32, requires_grad=True)
    report, one = trace(train)(model, x, torch.optim.SGD(model.parameters())), 2 * 8 * 32 * 64
    # A checkpoint that is not reentrant stops once it has the inputs of the last matmul.
    up, down = {None: (3, 3), False: (4, 3), True: (4, 4)}[reentrant]
    assert matmuls(report, "layer") == {
        **{f"blocks/{i}/up": up * one for i in range(2)},
        **{f"blocks/{i}/down": down * one for i in range(2)},
        "head": 3 * 2 * 8 * 32 * 4,
    }
    assert matmuls(report, "phase").get("recompute", 0) == 2 * (up + down - 6) * one
    assert report.by("layer")["optimizer"].bytes_updated == 4 * report.params
    assert f"test_torch_steps.py:{Block.forward.__code__.co_firstlineno + 1}" in matmuls(
        report, "line"
    )


def test_several_models_are_named_by_their_variables():
    student, teacher, criterion = Block(), Block(), nn.MSELoss()
    report = trace(lambda x: criterion(student(x), teacher.down(teacher.up(x))))(torch.ones(32))
    assert set(matmuls(report, "layer")) == {
        "student/up",
        "student/down",
        "teacher/up",
        "teacher/down",
    }


def test_a_fused_region_keeps_its_intermediates_on_chip():
    def fn(x):
        with region("chain", fused=True):
            return x.sin().cos().exp()

    report = trace(fn)(torch.empty(MIB))
    chain = report.by("layer")["chain"]
    assert (chain.flops, chain.bytes_moved, chain.launches) == (3 * MIB, 8 * MIB, 1)
    assert report.peak_memory == 8 * MIB


BLOCKS = [
    Block,
    lambda: nn.Linear(32, 32),
    lambda: nn.Sequential(nn.Linear(32, 32), nn.ReLU()),
    lambda: nn.TransformerEncoderLayer(32, 2, 64),
]
CALLS = [
    lambda block, x: block(x),
    lambda block, x: x + block(x),
    lambda block, x: checkpoint(block, x, use_reentrant=False),
    lambda block, x: checkpoint(block, x.requires_grad_(), use_reentrant=True),
]
STEPS = [
    lambda model, x: model(x),
    torch.no_grad()(lambda model, x: model(x)),
    train,
    lambda model, x: (train(model, x), train(model, x, torch.optim.Adam(model.parameters()))),
]
ROWS = st.sampled_from([2, 512])  # the weights or the activations take most of the memory


@given(*map(st.sampled_from, (BLOCKS, CALLS, STEPS)), ROWS, st.integers(5, 8))
def test_replay_equals_the_full_trace(make, call, step, rows, depth):
    model, x = Stack(make, depth, call), torch.zeros(rows, 32)
    replayed = trace(step, repeat=model.blocks)(model, x)
    assert figures(replayed) == figures(trace(step)(model, x))
    assert any(layer.startswith(f"blocks/1 ×{depth - 3}") for layer in replayed.by("layer"))


def test_replay_runs_four_of_each_kind_of_block():
    blocks = [Block(hidden=64 if index % 2 else 16) for index in range(40)]
    model, x, ran = nn.Sequential(*blocks), torch.zeros(64, 32), []
    for block in blocks:
        block.up.register_forward_hook(lambda *_: ran.append(1))
    full = trace(train)(model, x)
    for repeat in (Block, model, True, [Block]):
        ran.clear()
        assert figures(trace(train, repeat=repeat)(model, x)) == figures(full)
        assert len(ran) == 8 and "forward" not in vars(blocks[5])


def test_replay_is_right_where_it_must_stand_back():
    model, x = nn.Sequential(*(Block() for _ in range(9))), torch.zeros(64, 32)

    def step(model, x):
        checkpoint_sequential(model, 3, x, use_reentrant=False).sum().backward()

    assert figures(trace(step, repeat=Block)(model, x)) == figures(trace(step)(model, x))
    model[4].requires_grad_(False)
    assert figures(trace(train, repeat=Block)(model, x)) == figures(trace(train)(model, x))


@pytest.mark.parametrize("rows", [2, 512])
@pytest.mark.parametrize("step", STEPS[:3])
@pytest.mark.parametrize("make", BLOCKS[:3])
def test_a_repeated_region_equals_the_blocks_in_a_row(make, step, rows):
    full, x = Stack(make, 6), torch.zeros(rows, 32)
    short = copy.deepcopy(full)

    def forward(x):
        with region("block", repeat=6):
            x = short.blocks[0](x)
        return short.head(x)

    short.forward = forward
    expected, report = trace(step)(full, x), trace(step)(short, x)
    assert report.total.matmul_flops == expected.total.matmul_flops
    # With no gradient to pass on, the first block frees the one it gets a little sooner.
    assert 0 <= report.peak_memory - expected.peak_memory <= (x.nbytes if make is Block else 0)
    x.requires_grad_()
    assert figures(trace(step)(short, x)) == figures(trace(step)(full, x))


def test_nested_regions_multiply_and_say_what_they_leave_out():
    def fn(x, w):
        with region("outer", repeat=10**6), region("inner", repeat=3):
            x = (x @ w).tanh()
        x.sum().backward()

    report = trace(fn)(torch.zeros(4, 4), torch.zeros(4, 4, requires_grad=True))
    assert matmuls(report, "layer") == {"outer/inner": 128 * (9 * 10**6 - 1)}
    assert report.peak_memory == pytest.approx(64 * 3 * 10**6, rel=1e-3)
    assert any("not its parameters" in line for line in report.assumptions)


def test_bad_arguments_say_what_to_write():
    with pytest.raises(TypeError, match=r"trace\(model\)"):
        trace(nn.Linear)
    with pytest.raises(TypeError, match=r"region\(name, repeat"):
        trace(Block(), repeat=80)
    with pytest.raises(ValueError, match="repeat names Conv2d"):
        trace(Block(), repeat=nn.Conv2d)(torch.ones(32))
    with pytest.raises(ValueError, match="lazy module"):
        trace(nn.LazyLinear(4))(torch.ones(32))
    with pytest.raises(NotImplementedError, match="sparse"):
        trace(torch.mm)(torch.eye(2).to_sparse(), torch.eye(2))


def test_replay_refuses_blocks_that_only_look_alike():
    class Alternating(Block):
        def forward(self, x):
            return super().forward(x) if self.index % 2 else x + 1

    model = Stack(Alternating)
    for index, block in enumerate(model.blocks):
        block.index = index
    with pytest.raises(ValueError, match="blocks/1 and blocks/6 are built alike"):
        trace(model, repeat=True)(torch.ones(32, requires_grad=True))


def test_a_direct_call_of_forward_names_its_layer():
    model = nn.Sequential(*(Block() for _ in range(6)))

    def run(x):
        for block in model:
            x = block.forward(x)

    x = torch.ones(8, 32)
    assert trace(run)(x).by("layer") == trace(model)(x).by("layer")
    assert trace(run, repeat=Block)(x).total == trace(model)(x).total
    assert not any("forward" in vars(module) for module in model.modules())


def test_the_tf32_switch_chooses_the_peak():
    x = torch.empty(8192, 8192, device="meta")
    seconds = lambda: trace(torch.mm)(x, x).predict("h100-sxm").seconds
    without_tensor_cores = 2 * 8192**3 / 67e12
    assert seconds() >= without_tensor_cores
    torch.set_float32_matmul_precision("high")
    try:
        assert seconds() < without_tensor_cores / 3
    finally:
        torch.set_float32_matmul_precision("highest")


def test_memory_is_split_by_role():
    model = nn.Linear(512, 512, bias=False, device="meta")
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)

    def step(x):
        model(x).sum().backward()
        optimizer.step()

    roles = trace(step)(torch.empty(1, 512, device="meta")).memory_by_role
    assert [roles[role] for role in ("weights", "gradients", "optimizer")] == [MIB] * 3


def test_a_gradient_scaler_finds_no_overflow():
    model = nn.Linear(8, 8)
    optimizer, scaler = torch.optim.Adafactor(model.parameters()), torch.amp.GradScaler("cpu")

    def step(x):
        scaler.scale(model(x).sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    assert trace(step)(torch.ones(2, 8)).by("layer")["optimizer"].bytes_updated > 0


def test_isin_writes_to_a_tensor_of_the_users():
    ids, out = torch.arange(8), torch.zeros(8, dtype=torch.bool)
    report = trace(lambda: torch.isin(ids, ids[:2], out=out))()
    assert report.total.bytes_written == 8
    assert not out.any()


def test_a_module_with_a_forward_of_its_own_can_be_copied_in_a_trace():
    layer = torch.nn.Linear(4, 4, bias=False)
    layer.forward = own = functools.partial(torch.nn.Linear.forward, layer)
    report = trace(lambda x: copy.deepcopy(layer)(x))(torch.ones(2, 4))
    assert report.total.matmul_flops == 2 * 2 * 4 * 4
    assert layer.forward is own


@pytest.mark.parametrize(
    ("config", "doubts"),
    [
        ({"ffn_config": {"moe_num_experts": 16}}, 1),
        ({"local_attention": 128}, 1),
        ({"attention_window_size": 128}, 1),
        ({"attention_layers": ["global", "local"], "window_size": 128}, 1),
        ({"sliding_window": 128, "layer_types": ["full_attention"] * 2}, 0),
    ],
)
def test_skipped_work_is_found_under_each_familys_keys(config, doubts):
    from op_cost_tracer._steps.fallback.skipped_work import skipped_work

    report = trace(torch.neg)(torch.ones(1))
    assert len(list(skipped_work(config, report, "forward", 512))) == doubts
