"""What XLA makes of a step for an H100: its memory, kernels and collectives. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parents[2]
# A row for each of the 8192 x 32 ids takes this much.
ALL_ROWS = 8192 * 32 * 128 * 4


@pytest.fixture(scope="module")
def figures():
    if not (ROOT / ".venv-h100").exists() or jax.__version__ != "0.10.2":
        pytest.skip("needs JAX 0.10.2, and the CUDA plugin that .ci/run installs in .venv-h100")
    command = [sys.executable, ROOT / "tools/bench/h100_jax_gather_ops.py"]
    return json.loads(subprocess.check_output(command))


@pytest.mark.slow
@pytest.mark.one_version
class TestCompiled:
    def test_a_step_holds_no_row_for_each_id(self, figures):
        found = figures["steps"] | figures["variants"]
        assert found.pop("dense Adam")["temporaries"] > 500e6
        more_ids = found.pop("Adam, ten times the ids")["temporaries"]
        assert len(found) == 7
        for name, costs in found.items():
            assert costs["temporaries"] < 50e6, name
        # Each further id may add eight integers, where its row has 128 floats.
        assert more_ids - found["Adam"]["temporaries"] < 9 * 8192 * 32 * 8 * 4

    def test_a_step_copies_no_table(self, figures):
        for name, costs in figures["steps"].items():
            assert costs["needed"] <= costs["moved"] < 6 * costs["needed"], name

    def test_a_bag_costs_what_plain_indexing_does(self, figures):
        ours, plain = figures["forward"].values()
        assert ours["moved"] <= plain["moved"] + 8  # the two floats that mark a bad id
        assert (ours["launches"], ours["temporaries"]) == (1, 0)
        assert ours["moved"] == pytest.approx(ALL_ROWS, rel=0.05)

    def test_the_backward_exchange_of_long_bags_is_about_the_forward_one(self, figures):
        sent = figures["exchange"]
        assert 0 < sent["backward"] < 1.5 * sent["forward"] < 55e6


@pytest.mark.gpu
def test_a_step_repeats_bit_for_bit_in_deterministic_mode():
    script = """
import hashlib, jax, jax_gather_ops as jgo, numpy as np
table = jax.random.normal(jax.random.key(0), (5000, 128))
ids, opt = np.random.default_rng(0).zipf(1.1, (8192, 32)) % 5000, jgo.optim.adam(0.1, clip_norm=1.0)
grad = jgo.sparse_grad(lambda t: (jgo.bag(t, ids) ** 2).sum())
step = jax.jit(lambda t: opt.step(t, grad(t), opt.init(t))[1].slots[0])
print(len({hashlib.sha256(np.asarray(step(table))).digest() for _ in range(5)}))
"""
    env = os.environ | {"XLA_FLAGS": "--xla_gpu_deterministic_ops=true"}
    assert subprocess.check_output([sys.executable, "-c", script], env=env, text=True) == "1\n"
