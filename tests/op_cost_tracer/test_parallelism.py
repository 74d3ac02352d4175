"""Context parallelism, experts over other axes, overlap, and narrow training: counted by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from op_cost_tracer import trace_model
from op_cost_tracer._models import narrow
from op_cost_tracer._options.presets import PRESETS

LLAMA = PRESETS["llama-3-8b"] | {"num_hidden_layers": 2}
MIXTRAL = PRESETS["mixtral-8x7b"] | {"num_hidden_layers": 2}


def sent(report, op, axis):
    return sum(row.bytes for row in report.collectives if row.op == op and axis in row.axes)


def test_a_ring_splits_the_work_and_passes_keys_and_values():
    seq, ring = 65536, 4
    alone, split = (trace_model(LLAMA, mode="train", seq=seq, mesh=m) for m in ({}, {"cp": ring}))
    assert split.total.matmul_flops == alone.total.matmul_flops
    # Keys and values make three hops forward and three backward, and their gradients four.
    block = seq // ring * 1024 * 2
    assert sent(split, "permute", "cp") == 2 * 2 * block * (3 + 3 + 4)
    assert split.memory_by_role["activations"] == pytest.approx(
        alone.memory_by_role["activations"] / ring, rel=0.05
    )
    # The causal work is shared evenly, and the transfers hide behind it.
    one, four = (r.predict("h100").layers["layers/attention/core"] for r in (alone, split))
    assert four.seconds == pytest.approx(one.seconds / ring, rel=0.05)


@pytest.mark.parametrize(
    ("model", "cause"), [("qwen3-next-80b-a3b", "linear attention"), ("deepseek-v3.2", "sparse")]
)
def test_a_ring_is_refused_for_layers_that_cannot_use_it(model, cause):
    with pytest.raises(ValueError, match=f"{cause}.* Meshes of 2 that do"):
        trace_model(model, batch=2, mesh={"cp": 2})


def test_experts_spread_over_the_devices_of_tp_and_cp():
    options = {"seq": 4096, "batch": 2, "mesh": {"ep": 2, "cp": 2, "tp": 2}, "dp_attention": True}
    sliced, spread = (trace_model(MIXTRAL, experts_over=over, **options) for over in ((), "tp,cp"))
    experts = 2 * 8 * 3 * 4096 * 14336 * 2
    held = [
        sum(b.bytes for b in r.at_peak if b.kind == "argument" and len(b.shape) == 4)
        for r in (sliced, spread)
    ]
    assert held == [experts // 4, experts // 8]
    # A device sends each of its 1,024 tokens to two experts, and gets the results back.
    rows = 2 * 1024 * 2 * 7 // 8
    assert sent(spread, "all_to_all", "tp") == rows * (2 * 4096 * 2 + 4)
    assert not any(
        row.layer.startswith("layers/mlp") for row in spread.collectives if row.axes == ("tp",)
    )


def test_zero_shares_the_state_over_every_axis_that_holds_copies():
    report = trace_model(LLAMA, mode="train", batch=3, mesh={"dp": 3, "cp": 2}, zero=1)
    assert report.memory_by_role["optimizer"] == pytest.approx(12 * report.params / 6, rel=0.002)
    assert report.memory_by_role["weights"] == pytest.approx(2 * report.params, rel=0.001)


def test_overlap_hides_tensor_parallelism_and_changes_no_count():
    options = {"mode": "train", "seq": 8192, "mesh": {"tp": 4}}
    plain, overlapped = (trace_model(LLAMA, tp_overlap=flag, **options) for flag in (False, True))
    assert (overlapped.total, overlapped.peak_memory) == (plain.total, plain.peak_memory)
    before, after = plain.predict("h100"), overlapped.predict("h100")
    assert after.compute_seconds == before.compute_seconds
    assert 0 < after.communication_seconds < 0.7 * before.communication_seconds


@pytest.mark.parametrize(("dtype", "size"), [("fp8", 1), ("fp4", 0.5)])
def test_narrow_training_casts_and_gathers_a_narrow_copy(dtype, size):
    options = {"mode": "train", "batch": 2, "seq": 4096, "mesh": {"fsdp": 2}}
    report = trace_model(LLAMA, dtype=dtype, **options)
    gathers = [r for r in report.collectives if r.op == "all_gather" and r.layer == "layers/mlp/up"]
    assert sum(row.bytes for row in gathers) == 2 * 2 * 4096 * 14336 * size / 2
    # The input of this projection, and the gradient of its output, are each read and cast twice over.
    cast = report.by("layer")["layers/mlp/down/cast"].bytes_moved
    assert cast == pytest.approx(2 * 2 * 4096 * (14336 + 4096) * (2 + 2 * size), rel=0.01)
    assert "optimizer/cast" in report.by("layer")


@pytest.mark.parametrize(("dtype", "error"), [("float8_e4m3fn", 0.06), ("int8", 0.02)])
def test_scaled_matmuls_and_their_gradients_are_near_the_exact_ones(dtype, error):
    random = np.random.default_rng(0)
    # Sizes far outside a narrow dtype's range, so that nothing works without its scale.
    x, w, ct = (
        random.normal(size=s).astype("f4") * k
        for s, k in (((16, 32), 1e4), ((32, 8), 1e-5), ((16, 8), 1e3))
    )

    @jax.jit
    def run(x, w, ct):
        casts = narrow.cast(x, dtype), narrow.scaled(w, jnp.abs(w).max(), dtype)
        y, pull_back = jax.vjp(lambda x, w: narrow.matmul(x, w, *casts, None), x, w)
        return y, *pull_back(ct)

    for found, exact in zip(run(x, w, ct), (x @ w, ct @ w.T, x.T @ ct), strict=True):
        assert np.linalg.norm(found - exact) < error * np.linalg.norm(exact)
