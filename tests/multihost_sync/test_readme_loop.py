"""The README's training loop, on two hosts under `multihost-run`, with orbax."""

import itertools
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest

pytestmark = pytest.mark.slow

README = Path(__file__).parents[2] / "packages" / "multihost-sync" / "README.md"
COMMAND = Path(sys.executable).with_name("multihost-run")
DATA = """
import os, time
import numpy as np

def batches(host, start):
    for step in range(start, [60, 63][host]):
        if os.path.exists("slow"):
            print("loading", step)
            time.sleep(0.2)
        if os.path.exists("stuck") and (host, step) == (1, 50):
            time.sleep(1000)
        yield np.random.default_rng([step, host]).random((2, 4), "f4")
"""


def weights_after(steps):
    """The same training in NumPy."""
    w = np.zeros(4)
    for step in range(steps):
        x = np.vstack([np.random.default_rng([step, host]).random((2, 4), "f4") for host in (0, 1)])
        w -= 0.1 * 2 * x.T @ (x @ w - 1) / len(x)
    return w


def last_checkpoint(folder):
    step = max(int(path.name) for path in (folder / "checkpoints").iterdir() if path.name.isdigit())
    with ocp.StandardCheckpointer() as reader:
        state = reader.restore(folder / f"checkpoints/{step}/default", {"w": np.zeros(4, "f4")})
    return step, state["w"]


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_a_preemption_a_stuck_loader_and_uneven_data(tmp_path):
    (script,) = re.findall(r"```python\n(# train\.py.*?)```", README.read_text(), re.S)
    (tmp_path / "train.py").write_text(script.replace("stall_after=300", "stall_after=4"))
    (tmp_path / "data.py").write_text(DATA)
    options = {
        "cwd": tmp_path,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
    }
    line = [COMMAND, "--timeout", "120", "train.py"]

    (tmp_path / "slow").touch()
    with subprocess.Popen(line, **options) as launcher:
        output = "".join(itertools.takewhile("[host 0] loading 4\n".__ne__, launcher.stdout))
        launcher.send_signal(signal.SIGTERM)
        output += launcher.stdout.read()
    assert launcher.returncode == 0, output
    step, w = last_checkpoint(tmp_path)
    assert 3 <= step < 50
    np.testing.assert_allclose(w, weights_after(step), rtol=1e-4)

    (tmp_path / "slow").rename(tmp_path / "stuck")
    done = subprocess.run(line, **options)
    assert done.returncode == 1 and "host 1 is behind" in done.stdout, done.stdout
    assert "in batches" in done.stdout
    for host in (0, 1):
        rescued = np.load(tmp_path / f"rescue-{host}.npz")
        assert rescued["step"] == 49  # batch 50 is loaded before batch 49 is handed out
        np.testing.assert_allclose(rescued["w"], weights_after(49), rtol=1e-4)

    (tmp_path / "stuck").unlink()
    done = subprocess.run(line, **options)
    assert done.returncode == 0, done.stdout
    step, w = last_checkpoint(tmp_path)
    assert step == 60
    np.testing.assert_allclose(w, weights_after(60), rtol=1e-4)
