"""The rates of eager kernels, and the shares of some chips, fitted to single ops and whole steps."""

import collections
import dataclasses
import math
from typing import NamedTuple

import numpy as np
from op_cost_tracer import Hardware, Software
from op_cost_tracer._software.software import Rates
from op_cost_tracer._timing.kernels import kernel_times
from scipy.optimize import least_squares

from .eager_kernels import timed_ops
from .vision_steps import VISION_STEPS

# The chips that have no kernel tables of their own, and that these measurements cover.
FAMILIES = {"geforce": ("rtx-3090", "rtx-4090", "rtx-5090"), "instinct": ("mi300x",)}
# Each fitted number with its first guess: a method's rate, or a share of a family of chips.
GUESSES = {
    ("strided", "instructions"): 50.0,
    ("transposing", "instructions"): 100.0,
    ("pooling", "instructions"): 200.0,
    ("reduction", "instructions"): 12.0,
    ("reduction", "startup"): 2.0,
    ("small_attention", "instructions"): 0.1,
    ("small_attention", "startup"): 2.0,
    ("rows", "instructions"): 50.0,
    ("batch_norm", "instructions"): 50.0,
    ("unaligned", "instructions"): 20.0,
    ("convolution", "instructions"): 20.0,
    ("convolution", "arithmetic"): 0.8,
    ("depthwise", "instructions"): 2.0,
    ("planar_depthwise", "instructions"): 6.0,
    ("geforce", "matmul"): 0.9,
    ("geforce", "attention"): 0.7,
    ("geforce", "memory"): 0.9,
    ("geforce", "half_size"): 10.0,
    ("geforce", "ridge"): 0.2,
    ("instinct", "matmul"): 0.5,
    ("instinct", "half_size"): 30.0,
    ("instinct", "vector"): 0.5,
    ("instinct", "portable"): 0.7,
}
_PULL = 0.1  # doubling a number costs as much as an error of 7% on one measurement


class Sample(NamedTuple):
    """A measurement. Those of one `group` are left out together."""

    group: str
    kind: str  # an op's name, or how a whole step ran
    hardware: str
    seconds: float
    kernels: collections.Counter


def _distinct(kernels):
    counts = collections.Counter()
    for row in kernels:
        counts[row._replace(layer="", live_bytes=0)] += row.runs
    return counts


def op_samples():
    ops, _ = timed_ops()
    return [Sample(op.source, op.op, op.hardware, op.seconds, _distinct(op.kernels)) for op in ops]


def step_samples():
    return [
        Sample(
            step.family,
            "compiled" if step.compiled else f"eager {step.mode}",
            step.hardware,
            step.seconds,
            _distinct(step.trace()._step.routine.kernels),
        )
        for step in VISION_STEPS
    ]


def tables_of(values):
    """The fitted numbers by method or family."""
    tables = collections.defaultdict(dict)
    for (table, field), value in zip(GUESSES, values, strict=True):
        tables[table][field] = float(value)
    return tables


class Timer:
    """Times samples by their kernels alone, as the host keeps ahead of all of these."""

    def __init__(self) -> None:
        self.profiles = {name: Hardware.named(name) for name in Hardware.names()}
        self.methods = Software.named("torch-eager").gpu.methods

    def log_errors(self, samples, values):
        tables, profiles, methods = tables_of(values), dict(self.profiles), dict(self.methods)
        for family, names in FAMILIES.items():
            shares = tables.pop(family)
            for name in names:
                efficiency = dataclasses.replace(profiles[name].efficiency, **shares)
                profiles[name] = dataclasses.replace(profiles[name], efficiency=efficiency)
        for name, rates in tables.items():
            methods[name] = dataclasses.replace(methods.get(name, Rates()), **rates)
        return _log_errors(samples, profiles, methods)

    def roofline_errors(self, samples):
        """The baseline: every kernel at the peak rates."""
        shares = dict.fromkeys(("matmul", "attention", "vector", "memory", "matmul_memory"), 1.0)
        shares |= {"half_size": 0.0, "ridge": 0.0}
        profiles = {
            name: dataclasses.replace(own, efficiency=dataclasses.replace(own.efficiency, **shares))
            for name, own in self.profiles.items()
        }
        return _log_errors(samples, profiles, {})

    def fit(self, samples):
        # Rows repeat each other, so n of one kind from one source have the weight of only √n.
        sizes = collections.Counter(sample[:3] for sample in samples)
        weights = np.array([sizes[sample[:3]] ** -0.25 for sample in samples])
        guesses = np.array(list(GUESSES.values()))

        def residuals(logs):
            errors = self.log_errors(samples, guesses * np.exp(logs))
            robust = errors / (1 + (errors / 0.1) ** 2) ** 0.25
            return np.concatenate([weights * robust, _PULL * logs])

        highest = [
            -math.log(guess) if guess < 1 else 3 for guess in guesses
        ]  # a share is at most 1
        found = least_squares(residuals, 0 * guesses, bounds=(-3, highest), ftol=2e-3, max_nfev=12)
        return guesses * np.exp(found.x)

    def left_out(self, samples, groups=None):
        """Each sample's log error, with numbers that were fitted without its group."""
        errors = np.zeros(len(samples))
        for group in groups or {sample.group for sample in samples}:
            own = [n for n, sample in enumerate(samples) if sample.group == group]
            values = self.fit([sample for sample in samples if sample.group != group])
            errors[own] = self.log_errors([samples[n] for n in own], values)
        return errors


def _log_errors(samples, profiles, methods):
    def seconds(sample):
        hardware = profiles[sample.hardware]
        return sum(
            n * kernel_times(k, hardware, methods).seconds for k, n in sample.kernels.items()
        )

    return np.log([seconds(sample) / sample.seconds for sample in samples])
