"""Which kernel eager torch picks, by the names in real profiles, and how long that takes."""

import statistics

import pytest
from op_cost_tracer import Hardware, Software
from op_cost_tracer._timing.kernels import kernel_times

torch = pytest.importorskip("torch", reason="needs the torch extra")

from op_cost import eager_kernels, vision_steps  # noqa: E402
from op_cost_tracer.torch import trace  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn import functional as F  # noqa: E402


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def methods(fn, *args, **options):
    kernels = trace(fn, **options)(*args)._step.routine.kernels
    return [row.method and row.method.name for row in kernels]


X, WIDE = empty(64, 128), empty(64, 128, dtype=torch.float32)
IMAGES = empty(8, 16, 32, 32)


@pytest.mark.parametrize(
    ("fn", "args", "method"),
    [
        (torch.add, (X, X), None),
        (torch.add, (X.T, X.T), None),
        (torch.mul, (X, 2.0), None),
        (torch.gt, (X, 0), None),
        (torch.Tensor.bfloat16, (WIDE,), None),
        (torch.Tensor.float, (X,), "strided"),
        (torch.add, (X, WIDE), "strided"),
        (torch.add, (X, empty(128)), "strided"),
        (torch.neg, (X[:, :64],), "strided"),
        (torch.Tensor.contiguous, (IMAGES.transpose(1, 2),), "strided"),
        (torch.Tensor.contiguous, (X.T,), "transposing"),
        (torch.mm, (X, X.T), None),
        (torch.mm, (empty(7, 128), X.T), None),
        (torch.mm, (X, empty(128, 50257)), "unaligned"),
        (torch.bmm, (empty(4, 197, 197), empty(4, 197, 64)), "unaligned"),
        (F.conv2d, (IMAGES, empty(32, 16, 3, 3)), "convolution"),
        (
            lambda *args: F.conv2d(*args, groups=16),
            (IMAGES, empty(16, 1, 3, 3)),
            "planar_depthwise",
        ),
        (F.scaled_dot_product_attention, (empty(8, 16, 512, 64),) * 3, None),
        (F.scaled_dot_product_attention, (empty(1, 1, 1024, 64),) * 3, "small_attention"),
        (torch.sort, (X,), "sort"),
        (torch.linalg.svd, (WIDE,), "svd"),
    ],
)
def test_an_op_gets_the_method_of_its_kernel(fn, args, method):
    assert methods(fn, *args) == [method]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[:0] + 1,
        lambda x: x[0, 0].softmax(-1),
        lambda x: x[:0].sum(0),
        lambda x: x[:1, :1].T.contiguous() * x[0, 0],
        lambda x: F.layer_norm(x[:0], (128,)),
        lambda x: x[:, :0] @ x[:0],
        lambda x: torch.add(x, 1, out=x[:0].clone()),
    ],
)
def test_empty_and_scalar_operands_take_a_finite_time(fn):
    assert 0 <= trace(fn)(X).predict("h100-sxm").seconds < 1e-3


def test_compiled_code_pads_its_matmuls_and_reads_any_strides():
    def step(x, w):
        return (x.float() + w[:, 0]).bfloat16() @ w

    assert methods(step, X, empty(128, 50257), software="torch-compile") == [None, None]


def test_a_convolution_keeps_the_channels_last_as_a_real_one_does():
    layer = nn.Conv2d(16, 32, 3, bias=False).to(memory_format=torch.channels_last)
    images, strides = torch.zeros(2, 16, 8, 8), []
    trace(lambda: strides.append(layer(images).stride()))()
    assert strides == [layer(images).stride()]


def test_a_convolution_pays_for_changing_its_layout():
    images, weights = empty(256, 64, 56, 56), empty(64, 64, 3, 3)
    planar, last = (
        trace(F.conv2d)(x, weights).predict("h100-sxm").seconds
        for x in (images, images.to(memory_format=torch.channels_last))
    )
    there_and_back = 4 * images.nbytes / 3.35e12
    assert 0.9 <= (planar - last) / there_and_back <= 1.3


def test_an_optimiser_and_dropout_launch_what_they_would_on_a_gpu():
    def launches(layers):
        model = nn.Sequential(*(nn.Linear(8, 8, device="meta") for _ in range(layers)))
        optimiser = torch.optim.SGD(model.parameters())

        def step(x):
            model(x).sum().backward()
            optimiser.step()

        return trace(step)(empty(4, 8, dtype=torch.float32)).by("layer")["optimizer"].launches

    assert launches(2) == launches(20) == 1
    dropped = trace(F.dropout)(X).total
    assert (dropped.launches, dropped.bytes_written) == (1, 3 * X.numel())


def test_rms_norm_is_one_kernel_each_way_unless_its_dtypes_differ():
    norm = nn.RMSNorm(512, device="meta", dtype=torch.bfloat16)
    x = empty(64, 512).bfloat16().requires_grad_()

    def step(x):
        norm(x).backward(x.detach())

    phases = trace(step)(x).by("phase")
    assert (phases["forward"].launches, phases["backward"].launches) == (1, 1)
    assert phases["forward"].bytes_written == x.nbytes + 4 * 64  # with a float32 for each row
    assert trace(torch.vmap(norm))(x).total.launches >= 1
    with pytest.warns(UserWarning, match="Cannot dispatch to fused"):
        assert trace(norm)(x.float()).total.launches > 4


def test_a_softmax_over_the_first_axis_has_rows_along_that_axis():
    def seconds(x, axis):
        return trace(torch.softmax)(x, axis).predict("h100-sxm").seconds

    x = empty(2**17, 512)
    assert seconds(x, 0) == seconds(x, -2) > seconds(x, 1)


@pytest.mark.parametrize("norm", [nn.LayerNorm(8), nn.GroupNorm(2, 4), nn.RMSNorm(8)])
def test_a_norm_trains_on_an_empty_batch(norm):
    report = trace(lambda x: norm(x).sum().backward())(torch.empty(0, 4, 8))
    assert 0 < report.predict("h100-sxm").seconds < 1e-3


def test_measured_kernels():
    """These had a part in the fit, so this is a guard and no measure of accuracy."""
    (ops, rows), rates = eager_kernels.timed_ops(), Software.named("torch-eager").gpu.methods
    profiles = {name: Hardware.named(name) for name in {op.hardware for op in ops}}
    ratios = [
        sum(kernel_times(row, profiles[op.hardware], rates).seconds for row in op.kernels)
        / op.seconds
        for op in ops
    ]
    assert len(ops) > 0.98 * rows
    assert statistics.median(abs(ratio - 1) for ratio in ratios) <= 0.15


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_measured_vision_models():
    steps = vision_steps.VISION_STEPS[::23]
    ratios = [step.trace().predict(step.hardware).seconds / step.seconds for step in steps]
    assert len({step.family for step in steps}) >= 3
    assert statistics.median(abs(ratio - 1) for ratio in ratios) <= 0.15
