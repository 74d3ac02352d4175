"""Estimates under PyTorch against measurements, each beside a trivial baseline."""

import collections
import statistics

import numpy as np
from harness import Row
from op_cost_tracer import Hardware

from .fine_tunes import FINE_TUNES
from .validation import percent

# The classes of op that an error is shown for. Any other op is elementwise.
_CLASSES = {
    "matmuls": ("mm",),
    "convolutions": ("convolution",),
    "attention": ("attention",),
    "norms and softmax": ("batch_norm", "layer_norm", "group_norm", "rms_norm", "softmax"),
    "reductions": ("sum", "mean", "vector_norm", "argmax"),
    "copies": ("copy", "cat"),
    "gathers and pooling": ("gather", "index", "upsample", "pool"),
}


def _class_of(op):
    matching = (name for name, words in _CLASSES.items() if any(word in op for word in words))
    return next(matching, "elementwise")


def eager():
    """Single kernels and whole vision models, each without its own source or family of models."""
    from .eager_constants import Timer, op_samples, step_samples  # these need torch

    timer, ops, steps = Timer(), op_samples(), step_samples()
    samples = ops + steps
    ours, roofline = timer.left_out(samples), timer.roofline_errors(samples)
    groups = collections.defaultdict(list)
    for number, sample in enumerate(samples):
        if number < len(ops):
            names = "kernels", f"kernels, {_class_of(sample.kind)}"
        else:
            names = "vision models", f"vision models, {sample.kind}"
        for name in names:
            groups[name].append(number)
    for name, which in sorted(groups.items()):
        work = f"{name}, median of {len(which)}, bias {np.expm1(np.median(ours[which])):+.0%}"
        errors = percent(ours[which]), "roofline", percent(roofline[which])
        yield Row(work, *errors, unit="%", under=None if "kernels," in name else 15)


def fine_tuning():
    """The baseline is the same step under a compiler. For time, it is 50% of the chip's peak."""
    errors = collections.defaultdict(list)
    for run in FINE_TUNES:
        report = run.trace()
        estimate = report.predict(run.hardware)
        if run.seconds is None:
            errors["failed"].append(estimate.fits)
            continue
        peak = Hardware.named(run.hardware).matmul["bfloat16"] * report.devices
        flat = report.total.matmul_flops / (0.5 * peak)
        sizes = report.peak_memory, run.trace("xla").peak_memory
        for name in ("all", f"{run.model}, {run.method}"):
            errors[name, "peak memory"].append([size / run.peak_bytes - 1 for size in sizes])
            errors[name, "tokens a second"].append(
                [run.seconds / s - 1 for s in (estimate.seconds, flat)]
            )
    failed = errors.pop("failed")
    for (name, measure), pairs in errors.items():
        ours, trivial = (statistics.median(own) for own in 100 * np.abs(np.transpose(pairs)))
        target = 8 if measure == "peak memory" else 15
        yield Row(
            f"{name}, {measure}, {len(pairs)} runs", ours, "baseline", trivial, "%", under=target
        )
    yield Row(f"of {len(failed)} runs that failed, said to fit", sum(failed), unit="", under=1)
