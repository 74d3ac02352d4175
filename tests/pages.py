"""Find and run the examples in a page of a manual. test_examples.py says how they are marked."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
_BLOCK = re.compile(r"^(<!-- not run: .+? -->\n)?```([^\n]*)\n(.*?)^```$", re.M | re.S)
_COMMAND = re.compile(
    r"^(?:uv run )?op-cost ((?:report|fit|serve|diff|hardware|models|calibrate --report).*)$", re.M
)


def blocks(text, kind):
    return [body for left_out, info, body in _BLOCK.findall(text) if info == kind and not left_out]


def commands(text):
    """The arguments of each `op-cost` command, but for those that measure the local device."""
    return _COMMAND.findall(text)


def skip_unless_installed(text):
    for module in re.findall(r"<!-- needs: (\w+) -->", text):
        if importlib.util.find_spec(module) is None:
            pytest.skip(f"{module} is not installed")


def run_script(text, folder):
    """What the page's Python prints."""
    script = folder / "example.py"
    script.write_text("\n".join(blocks(text, "python")), encoding="utf-8")
    done = subprocess.run(
        [sys.executable, script],
        cwd=folder,
        env={**os.environ, "JAX_NUM_CPU_DEVICES": "8"},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
