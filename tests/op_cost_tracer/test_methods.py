"""Ops whose time does not follow from their FLOPs and bytes: sorts, factorisations and float64."""

import jax
import jax.numpy as jnp
import pytest
from op_cost_tracer import trace


def estimate(fn, shape, dtype, hardware):
    with jax.enable_x64(True):
        return trace(fn)(jax.ShapeDtypeStruct(shape, dtype)).predict(hardware)


@pytest.mark.parametrize(
    ("hardware", "peak"), [("rtx-4090", 1.3e12), ("b300-sxm", 1.25e12), ("h100-sxm", 67e12)]
)
def test_float64_has_peaks_of_its_own(hardware, peak):
    found = estimate(lambda x: x @ x, (8192, 8192), "float64", hardware)
    assert 1 <= found.seconds / (2 * 8192**3 / peak) <= 2
    assert not found.doubts


def test_float64_is_doubted_on_a_chip_with_no_peak_for_it():
    assert "float64" in estimate(lambda x: x @ x, (512, 512), "float64", "tpu-v5e").doubts[0]
    assert not estimate(lambda x: x @ x, (512, 512), "float32", "tpu-v5e").doubts


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_an_svd_is_slow_and_doubted(dtype):
    found = estimate(jnp.linalg.svd, (400, 400), dtype, "a100-80gb")
    assert 20e-3 <= found.seconds <= 207e-3  # as reported in tensor4all/tenferro-rs#1849
    assert "singular value" in found.doubts[0]


@pytest.mark.parametrize("hardware", ["h100-sxm", "tpu-v5e"])
@pytest.mark.parametrize(
    "fn", [jnp.linalg.cholesky, jax.lax.linalg.lu, jnp.linalg.qr, jnp.linalg.eigh]
)
def test_a_factorisation_that_takes_most_of_a_step_is_doubted(fn, hardware):
    assert "is a guess" in estimate(fn, (1024, 1024), "float32", hardware).doubts[0]


def test_a_small_factorisation_in_a_large_step_is_not():
    def step(x):
        return x @ x, jnp.linalg.cholesky(x[:8, :8])

    assert not estimate(step, (8192, 8192), "float32", "h100-sxm").doubts


def test_a_sort_makes_several_passes():
    sort, add = (estimate(fn, (2**28,), "float32", "h100-sxm") for fn in (jnp.sort, jnp.negative))
    assert 4 <= sort.seconds / add.seconds <= 12
