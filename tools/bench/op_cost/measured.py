"""Predicted steps against measured ones on the local device, and the speed of reading a trace."""

import functools
import gzip
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from harness import Row, race
from op_cost import programs
from op_cost_tracer import measure, read_trace, trace

# Each model, with the size that a profile is fitted to and then two others: for a CPU, and otherwise.
_MODELS = {
    "MLP": (
        functools.partial(programs.mlp, "unrolled", depth=4),
        ("batch", "width"),
        [(1024, 512), (2048, 512), (512, 768)],
        [(16384, 4096), (32768, 4096), (8192, 6144)],
    ),
    "CNN": (
        functools.partial(programs.cnn, "unrolled", depth=3),
        ("batch", "side", "channels"),
        [(16, 32, 32), (32, 32, 32), (8, 32, 48)],
        [(128, 64, 128), (256, 64, 128), (64, 64, 192)],
    ),
    "transformer": (
        functools.partial(programs.transformer, "scanned", depth=2),
        ("batch", "seq", "width"),
        [(4, 128, 256), (8, 128, 256), (2, 192, 384)],
        [(16, 1024, 2048), (32, 1024, 2048), (8, 1536, 3072)],
    ),
}


def _jax_step(model, names, sizes):
    step, specs = programs.train_step(*model(**dict(zip(names, sizes, strict=True))))
    random = np.random.default_rng(0)
    args = jax.tree.map(lambda s: jnp.asarray(random.random(s.shape) / 4096, s.dtype), specs)
    jitted = jax.jit(step, donate_argnums=(0, 1))
    return measure(jitted)(*args), trace(jitted)(*args)


def _torch_step(batch, seq, width):
    import torch
    from op_cost_tracer.torch import measure, trace

    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        layer = torch.nn.TransformerEncoderLayer(width, 8, 4 * width, 0.0, batch_first=True)
        model, x = torch.nn.TransformerEncoder(layer, 2), torch.randn(batch, seq, width)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return measure(step)(x), trace(step)(x)


def _cases():
    small = jax.default_backend() == "cpu"
    for name, (model, names, for_cpu, for_others) in _MODELS.items():
        yield name, functools.partial(_jax_step, model, names), for_cpu if small else for_others
    try:
        import torch
    except ImportError:
        return
    sizes = _MODELS["transformer"][3 if torch.cuda.is_available() else 2]
    yield "torch transformer", lambda size: _torch_step(*size), sizes


def local_steps():
    """The fitted profile's baseline is the one that `adjusted` makes from the same step."""
    plain, fitted, scaled, unmatched = [], [], [], []
    for name, run, sizes in _cases():
        (first, first_report), *others = results = [run(size) for size in sizes]
        by_class = first.calibrated()
        by_one_factor = _adjusted(first, first_report)
        for size, (result, _) in zip(sizes, results, strict=True):
            plain.append(abs(result.predicted_seconds / result.step_seconds - 1))
            rows = result.by("layer")
            nowhere = sum(rows[name].measured for name in ("(top)", "(unmatched)") if name in rows)
            unmatched.append(nowhere / result.measured_seconds)
            yield Row(f"{name} {size}", result.predicted_seconds, "measured", result.step_seconds)
        for result, report in others:
            for errors, hardware in ((fitted, by_class), (scaled, by_one_factor)):
                errors.append(abs(report.predict(hardware).seconds / result.step_seconds - 1))
    plain, fitted, scaled = (100 * statistics.median(own) for own in (plain, fitted, scaled))
    yield Row("median error, with no fit", plain, unit="%")
    yield Row("median error at other sizes, fitted", fitted, "one factor", scaled, "%", under=10)
    yield Row("time on no layer, at worst", 100 * max(unmatched), unit="%", under=10)


def _adjusted(result, report):
    hardware = result._joined.hardware
    try:
        return hardware.adjusted(report, result.step_seconds)
    except ValueError:  # the step beat the profile's peaks, which one factor cannot raise
        return hardware


def _kineto_trace(path, ops):
    events = []
    for n in range(ops):
        shapes = {"Input Dims": [[64, 64 + n % 100], [64 + n % 100, 64]]}
        common = {"ph": "X", "pid": 1, "tid": 1, "args": {"correlation": n}}
        events += [
            common | {"cat": "cpu_op", "name": "aten::mm", "ts": 20 * n, "dur": 9, "args": shapes},
            common | {"cat": "cuda_runtime", "name": "launch", "ts": 20 * n + 1, "dur": 2},
            common | {"cat": "kernel", "name": "gemm", "ts": 20 * n + 5, "dur": 12},
        ]
    path.write_bytes(gzip.compress(json.dumps({"traceEvents": events}).encode()))
    return path


def _summarise(path):
    timeline = read_trace(path)
    return timeline.steps, timeline.by("op")


_TIMED = """
import os, sys, time
{setup}
start = time.perf_counter()
{work}
seconds = time.perf_counter() - start
# Unlike getrusage's peak, this does not start from that of the parent process.
print(seconds, 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
"""
_OURS = _TIMED.format(
    setup="from op_cost_tracer import read_trace",
    work="t = read_trace(sys.argv[1]); t.steps, t.by('op'), t.by('kernel')",
)
_HTA = _TIMED.format(
    setup="from hta.trace_analysis import TraceAnalysis",
    work="t = TraceAnalysis({0: sys.argv[1]}, os.path.dirname(sys.argv[1]))\n"
    "t.get_temporal_breakdown(visualize=False), t.get_gpu_kernel_breakdown(visualize=False)",
)


def trace_reading():
    """For the peer, set KINETO_TRACE to a trace, and HTA_PYTHON to a Python that has the peer."""
    with tempfile.TemporaryDirectory() as folder:
        paths = {ops: _kineto_trace(Path(folder, f"{ops}.gz"), ops) for ops in (10**4, 10**5)}
        calls = {ops: functools.partial(_summarise, path) for ops, path in paths.items()}
        few, many = race(calls, rounds=3).values()
    yield Row("read 300,000 events", many, "30,000", few, at_most=13)
    if not {"KINETO_TRACE", "HTA_PYTHON"} <= os.environ.keys():
        return
    figures = []
    for python, script in ((sys.executable, _OURS), (os.environ["HTA_PYTHON"], _HTA)):
        command = [python, "-c", script, os.path.abspath(os.environ["KINETO_TRACE"])]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        figures.append([float(word) for word in printed.split()[-2:]])
    (seconds, memory), (peer_seconds, peer_memory) = figures
    yield Row("read and summarise a trace", seconds, "HTA", peer_seconds, at_least=2)
    yield Row("its peak memory", memory, "HTA", peer_memory, unit="B", at_least=1)
