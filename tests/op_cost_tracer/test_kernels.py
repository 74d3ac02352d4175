"""JAX's own Pallas and cuDNN kernels, traced without their devices."""

import functools
import importlib
import runpy
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
from jax import P
from jax.experimental import pallas as pl
from jax.experimental.custom_partitioning import custom_partitioning
from op_cost_tracer import UncertainCostError, trace
from toys import FLOPS, PURE, array, each_device, mesh_of, on

pytestmark = pytest.mark.usefixtures("standard_promotion")
bf16, ints = functools.partial(array, dtype="bfloat16"), functools.partial(array, dtype="int32")
BATCH, HEADS, LENGTH, WIDTH = 2, 4, 1024, 128
SQUARE = 4 * BATCH * HEADS * LENGTH**2 * WIDTH
DELTA = 2 * BATCH * HEADS * LENGTH * WIDTH  # splash multiplies its output by its cotangent first
CAUSAL = 36 / 64  # of 8 × 8 blocks, those on or below the diagonal


def kernels(name):
    try:
        return importlib.import_module(f"jax.experimental.pallas.ops.{name}")
    except ModuleNotFoundError:
        pytest.skip(f"this version of JAX has no {name}")


def gradient(fn):
    return jax.grad(lambda *args: fn(*args).astype("float32").sum(), (0, 1, 2))


def check(fn, args, counted, run, kind="attention"):
    """The FLOPs that count, and those that take time."""
    report = trace(fn, strict=True)(*args)
    assert report.total.matmul_flops == counted
    assert report.predict(PURE).seconds == pytest.approx(run / FLOPS)
    assert {
        row.kernel_class for row in report._step.routine.kernels if row.matmul_flops > DELTA
    } == {kind}
    assert report.predict(PURE).mfu <= 1 + 1e-9
    return report


def splash(mask, **blocks):
    library = kernels("tpu.splash_attention")
    masks = {
        "full": library.FullMask((LENGTH, LENGTH)),
        "causal": library.CausalMask((LENGTH, LENGTH)),
        "window": library.LocalMask((LENGTH, LENGTH), (127, 0), 0),
    }
    return library.make_splash_mha_single_device(
        library.MultiHeadMask([masks[mask]] * HEADS),
        block_sizes=library.BlockSizes(128, 128, **blocks) if blocks else None,
    )


@pytest.mark.parametrize(("mask", "share"), [("full", 1), ("causal", CAUSAL), ("window", 15 / 64)])
def test_splash_runs_only_the_blocks_of_its_mask(mask, share):
    args = bf16(BATCH, HEADS, LENGTH, WIDTH), *[bf16(BATCH, 2, LENGTH, WIDTH)] * 2
    check(jax.vmap(splash(mask)), args, SQUARE, share * SQUARE)
    # Two products forward, four in the kernel for dK and dV, and three in that for dQ.
    check(
        gradient(jax.vmap(splash(mask))), args, 3 * SQUARE + DELTA, share * SQUARE * 9 / 2 + DELTA
    )


def test_splash_with_one_backward_kernel():
    kernel = splash("causal", block_q_dkv=128, block_kv_dkv=128, use_fused_bwd_kernel=True)
    args = [bf16(BATCH, HEADS, LENGTH, WIDTH)] * 3
    check(gradient(jax.vmap(kernel)), args, 3 * SQUARE + DELTA, CAUSAL * SQUARE * 7 / 2 + DELTA)


def test_a_mask_that_is_passed_in_is_read_if_it_is_concrete():
    kernel, args = splash("causal"), [bf16(HEADS, LENGTH, WIDTH)] * 3
    apply = lambda kernel, *args: kernel(*args)
    check(apply, (kernel, *args), SQUARE // BATCH, CAUSAL * SQUARE / BATCH)
    with pytest.raises(UncertainCostError, match="mask"):
        trace(apply, strict=True)(jax.eval_shape(lambda: kernel), *args)


def test_tpu_flash_attention():
    flash = functools.partial(kernels("tpu.flash_attention").flash_attention, causal=True)
    args = [bf16(BATCH, HEADS, LENGTH, WIDTH)] * 3
    check(flash, args, SQUARE, CAUSAL * SQUARE)
    check(gradient(flash), args, 3 * SQUARE, CAUSAL * SQUARE * 9 / 2)


def test_gpu_flash_attention():
    mha = functools.partial(kernels("gpu.attention").mha, segment_ids=None)
    args = [bf16(BATCH, LENGTH, HEADS, WIDTH)] * 3
    check(mha, args, SQUARE, SQUARE)
    report = check(functools.partial(mha, causal=True), args, SQUARE, CAUSAL * SQUARE)
    assert report.total.bytes_read == 3 * 2 * BATCH * LENGTH * HEADS * WIDTH
    check(gradient(mha), args, 3 * SQUARE, SQUARE * 9 / 2)


def test_mosaic_gpu_kernels():
    library = kernels("gpu.ragged_dot_mgpu")
    blocks = {"block_m": 64, "block_n": 64, "block_k": 64, "grid_block_n": 1}
    ragged = lambda x, w, sizes: library.ragged_dot(
        x, w, group_sizes=sizes, max_concurrent_steps=2, **blocks
    )
    flops = 2 * 1024 * 256 * 512
    check(ragged, (bf16(1024, 256), bf16(8, 256, 512), ints(8)), flops, flops, "grouped_matmul")


def test_mosaic_gpu_attention():
    library = kernels("gpu.attention_mgpu")
    backward = {f"block_{a}_{b}": 64 for a in ("q", "kv") for b in ("dkv", "dq")}
    config = functools.partial(library.TuningConfig, 64, 64, 2, compute_wgs_bwd=2, **backward)
    full, causal = (
        functools.partial(library.attention, config=config(causal=causal))
        for causal in (False, True)
    )
    args = [array(BATCH, LENGTH, HEADS, WIDTH, dtype="float16")] * 3
    assert trace(full)(*args).total.matmul_flops == SQUARE
    assert trace(gradient(full))(*args).total.matmul_flops == 3 * SQUARE + DELTA
    check(full, args, SQUARE, SQUARE)
    check(causal, args, SQUARE, SQUARE * (LENGTH + 1) / (2 * LENGTH))


PAGES = bf16(2, 512, 16, WIDTH)  # a pool twice as large as the four sequences need
DECODE = 4 * 4 * 32 * LENGTH * WIDTH
CACHE_BYTES = 2 * 4 * 2 * LENGTH * WIDTH * 2


@pytest.mark.parametrize(
    ("module", "name", "options", "args"),
    [
        ("tpu.paged_attention", "paged_attention", {"pages_per_compute_block": 4}, (PAGES, PAGES, ints(4), ints(4, 64))),
        ("tpu.ragged_paged_attention", "ragged_paged_attention", {}, (bf16(512, 16, 4, WIDTH), ints(4), ints(4, 64), ints(5), ints(1))),
        ("gpu.paged_attention", "paged_attention", {"k_splits": 4}, (PAGES, PAGES, ints(4, 64), ints(4))),
        ("gpu.decode_attention", "gqa", {}, (bf16(4, LENGTH, 2, WIDTH),) * 2),
    ],
)  # fmt: skip
def test_decode_attention_reads_every_page(module, name, options, args):
    fn = functools.partial(getattr(kernels(module), name), **options)
    report = check(fn, (bf16(4, 32, WIDTH), *args), DECODE, DECODE)
    (kernel,) = (row for row in report._step.routine.kernels if row.matmul_flops)
    assert CACHE_BYTES <= kernel.bytes_moved <= 1.15 * CACHE_BYTES


def test_megablox_goes_by_its_cost_estimate():
    gmm, flops = kernels("tpu.megablox").gmm, 2 * 1024 * 256 * 512
    args = bf16(1024, 256), bf16(8, 256, 512), ints(8)
    report = trace(jax.value_and_grad(lambda *a: gmm(*a).sum(), (0, 1)), strict=True)(*args)
    assert report.total.matmul_flops == 3 * flops
    assert [
        row.dims for row in report._step.routine.kernels if row.kernel_class == "grouped_matmul"
    ] == [
        (128, 512, 256),
        (128, 256, 512),
        (256, 512, 128),
    ]


def copy_of(name, folder):
    original = Path(kernels(name).__file__)
    (folder / "backend.py").write_text(original.read_text())
    return SimpleNamespace(**runpy.run_path(str(folder / "backend.py")))


def test_a_copy_of_megablox_is_a_grouped_matmul(tmp_path):
    library, flops = copy_of("tpu.megablox.gmm", tmp_path), 2 * 1024 * 256 * 512
    for fn, shapes in (
        (library.gmm, [(1024, 256), (8, 256, 512)]),
        (library.tgmm, [(256, 1024), (1024, 512)]),
    ):
        check(fn, (*(bf16(*shape) for shape in shapes), ints(8)), flops, flops, "grouped_matmul")


def test_a_copy_of_flash_attention_is_attention(tmp_path):
    attend = copy_of("tpu.flash_attention", tmp_path).flash_attention
    args = [bf16(BATCH, HEADS, LENGTH, WIDTH)] * 3
    check(functools.partial(attend, causal=True), args, SQUARE, CAUSAL * SQUARE)


def test_megablox_reads_only_the_experts_that_its_rows_can_reach():
    gmm = functools.partial(kernels("tpu.megablox").gmm, tiling=(8, 512, 512))
    report = trace(gmm)(bf16(8, 512), bf16(256, 512, 512), ints(256))
    (kernel,) = [row for row in report._step.routine.kernels if row.matmul_flops]
    assert kernel.bytes_moved == pytest.approx(8 * 512 * 512 * 2, rel=0.05)


def picks_blocks(steps, finish=lambda scores: scores):
    """A kernel that multiplies by the blocks of `w` that `ids` names."""
    from jax.experimental.pallas import tpu as pltpu

    def kernel(ids, x, w, out):
        out[...] = finish(x[...] @ w[...])

    whole = pl.BlockSpec((8, 128), lambda i, ids: (0, 0))
    picked = pl.BlockSpec((None, 128, 128), lambda i, ids: (ids[i], 0, 0))
    spec = pltpu.PrefetchScalarGridSpec(1, (steps,), [whole, picked], whole)
    call = pl.pallas_call(kernel, bf16(8, 128), grid_spec=spec)
    return lambda ids: trace(call, strict=True)(ids, bf16(8, 128), bf16(64, 128, 128))


def test_a_kernel_that_may_skip_experts_is_a_doubt():
    with pytest.raises(UncertainCostError, match="picks its blocks by data"):
        picks_blocks(64)(ints(64))
    expert = 2 * 128 * 128
    for report in (picks_blocks(4)(ints(4)), picks_blocks(64)(jnp.arange(64) // 16)):
        assert report.total.bytes_read // expert == 4
    assert "whole cache" in picks_blocks(64, jax.nn.softmax)(ints(64)).assumptions[0]


def cudnn(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")


def test_cudnn_attention_needs_no_cuda():
    args = bf16(BATCH, LENGTH, HEADS, WIDTH), *[bf16(BATCH, LENGTH, 2, WIDTH)] * 2
    share = (LENGTH + 1) / (2 * LENGTH)
    check(cudnn, args, SQUARE, share * SQUARE)
    check(gradient(cudnn), args, 3 * SQUARE, share * SQUARE * 7 / 2)
    if jax.default_backend() == "cpu":  # outside a trace, JAX's own check is as it was
        with pytest.raises(RuntimeError, match="cuDNN is not detected"):
            jax.eval_shape(cudnn, *[bf16(1, 128, 2, 64)] * 3)


def test_paged_cudnn_attention_covers_the_whole_context():
    paged = importlib.import_module("jax._src.cudnn.fused_attention_stablehlo").paged_attention
    pool, table = bf16(256, 16, 2, WIDTH), ints(4, 1, 64, 1)
    args = bf16(4, 1, 32, WIDTH), pool, pool, ints(4), ints(4), table, table
    assert check(paged, args, DECODE, DECODE).total.bytes_read >= CACHE_BYTES


def doubled(x):
    def body(source, target):
        target[...] = 2 * source[...]

    return pl.pallas_call(body, out_shape=array(*x.shape, dtype=x.dtype))(x)


def test_a_kernel_on_an_automatic_mesh_leaves_the_rest_sharded():
    mesh = mesh_of("auto", d=8)
    args = on(mesh, (8192, 1024), "d"), on(mesh, (1024, 1024), "d")
    report = trace(lambda x, w: each_device(doubled, mesh)(x) @ w, strict=True)(*args)
    assert report.per_device.matmul_flops == 2 * 1024**3
    assert report.per_device.comm_bytes == 4 * 1024**2 * 7 // 8


def test_cudnn_attention_is_split_by_batch_and_head_on_an_automatic_mesh():
    mesh = mesh_of("auto", b=2, h=2)
    x = on(mesh, (BATCH, LENGTH, HEADS, WIDTH), "b", None, "h", dtype="bfloat16")
    report = trace(gradient(cudnn), strict=True)(x, x, x)
    assert (report.per_device.matmul_flops, report.total.comm_bytes) == (3 * SQUARE // 4, 0)


def test_cudnn_attention_is_split_on_an_explicit_mesh_too():
    mesh = mesh_of(b=2, h=2)
    x = on(mesh, (BATCH, LENGTH, HEADS, WIDTH), "b", None, "h", dtype="bfloat16")
    assert trace(gradient(cudnn), strict=True)(x, x, x).per_device.matmul_flops == 3 * SQUARE // 4


def gpu_only(x):
    primitive = jax.extend.core.Primitive("gpu_only")
    primitive.def_abstract_eval(lambda x: x)
    return primitive.bind(x)


def partitioned(body):
    fn = custom_partitioning(lambda x: body(x))
    fn.def_partition(lambda mesh, _, out: None, sharding_rule="i j -> i j")
    return fn


@pytest.mark.filterwarnings("ignore::op_cost_tracer.UnknownOpWarning")
@pytest.mark.parametrize(
    "first",
    [
        each_device(gpu_only, mesh_of("auto", d=8)),
        each_device(lambda x: jax.pure_callback(abs, array(64, 64), x), mesh_of("auto", d=8)),
        partitioned(jnp.tanh),
        lambda x: x,
    ],
    ids=["a library's primitive", "a callback", "custom_partitioning", "a dot algorithm alone"],
)
def test_what_the_cpu_cannot_lower_leaves_the_rest_sharded(first):
    mesh = mesh_of("auto", d=8)
    step = lambda x, w: jnp.dot(first(x), w, precision="TF32_TF32_F32_X3")
    report = trace(step)(on(mesh, (512, 64), "d"), on(mesh, (64, 64), "d"))
    assert report.per_device.matmul_flops == 2 * 64**3
    assert report.per_device.comm_bytes == 4 * 64**2 * 7 // 8


@pytest.mark.filterwarnings("ignore::op_cost_tracer.UnknownOpWarning")
def test_a_kernel_whose_partitioning_rule_cannot_run_is_a_doubt():
    report = trace(partitioned(gpu_only))(on(mesh_of("auto", d=8), (512, 64), "d"))
    assert "custom_partitioning" in report.doubts[0]


def test_a_train_step_with_splash_fsdp_and_offloading():
    """The structure of MaxText's step: a scan of checkpointed layers on an automatic mesh."""
    mesh, kernel, width = mesh_of("auto", fsdp=8), splash("causal"), HEADS * WIDTH
    rows = jax.NamedSharding(mesh, P("fsdp"))
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["q"],
        offload_src="device",
        offload_dst="pinned_host",
    )

    @functools.partial(jax.checkpoint, policy=policy)
    def layer(x, w):
        q = jax.ad_checkpoint.checkpoint_name(jax.lax.with_sharding_constraint(x @ w, rows), "q")
        q = q.reshape(-1, LENGTH, HEADS, WIDTH).swapaxes(1, 2)
        return each_device(jax.vmap(kernel), mesh)(q, q, q).swapaxes(1, 2).reshape(x.shape), None

    step = jax.value_and_grad(lambda ws, x: jax.lax.scan(layer, x, ws)[0].astype("float32").sum())
    ws = on(mesh, (6, width, width), None, "fsdp", dtype="bfloat16")
    report = trace(step, strict=True)(
        ws, on(mesh, (8 * BATCH, LENGTH, width), "fsdp", dtype="bfloat16")
    )
    # The projection is offloaded and attention is recomputed, so they run three and four times.
    assert report.per_device.matmul_flops == 6 * (
        3 * 2 * BATCH * LENGTH * width**2 + 4 * SQUARE + DELTA
    )
    assert {row.op for row in report.collectives} == {"all_gather", "all_reduce"}
    assert "copies to host" in report.to_chrome_trace(hardware="tpu-v6e")


def test_a_kernel_skips_the_blocks_that_its_grid_position_rules_out():
    def body(x, out):
        @pl.when(pl.program_id(1) <= pl.program_id(0))
        def _():
            out[...] = x[...] @ x[...]

    block = pl.BlockSpec((128, 128), lambda i, j: (i, jnp.minimum(i, j)))
    call = pl.pallas_call(body, array(512, 512), grid=(4, 4), in_specs=[block], out_specs=block)
    cost = trace(call, strict=True)(array(512, 512)).total
    assert (cost.matmul_flops, cost.bytes_read) == (10 * 2 * 128**3, 10 * 4 * 128**2)
