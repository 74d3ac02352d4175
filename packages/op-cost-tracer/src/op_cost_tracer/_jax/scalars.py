"""Arithmetic on numbers that are known while tracing, and from it how often a while loop runs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from op_cost_tracer._jax._compat import Atom, Aval, open_jaxpr
from op_cost_tracer._jax.rules.primitives import IDENTITIES

Scalar = bool | int | float | None  # None is a value that depends on data
Cases = Any  # a scalar, or an array of its values on several devices or trips, or None

_SIMULATED_TRIPS = 2048  # beyond these, only counters that move by a fixed step are followed
_TRIP_BITS = 40


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype.kind not in "iu":
        return a / b
    return (a - np.fmod(a, b)) // b  # lax.div rounds towards zero


def select(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    return np.choose(which.astype(int), cases, mode="clip")


ELEMENTWISE: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    **{name: getattr(np, name) for name in ("sign", "floor", "ceil", "square")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "min": np.minimum,
    "max": np.maximum,
    "div": _divide,
    "rem": np.fmod,
    "shift_left": np.left_shift,
    "shift_right_arithmetic": np.right_shift,
    "shift_right_logical": lambda a, b: a.astype(f"u{a.itemsize}") >> b.astype(f"u{a.itemsize}"),
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "select_n": select,
    **dict.fromkeys(("convert_element_type", "copy", *IDENTITIES), lambda x, *_: x),
}


def scalar_of(value: Any) -> Scalar:
    """The Python number in a concrete scalar."""
    try:
        number = np.asarray(value).item() if np.shape(value) == () else None
    except (TypeError, ValueError):  # a key or a tracer
        return None
    return number if isinstance(number, bool | int | float) else None


def evaluate(eqn: JaxprEqn, operands: Sequence[Cases]) -> Cases:
    """The result of an elementwise equation, in the dtypes that the device would use."""
    function = ELEMENTWISE.get(eqn.primitive.name)
    if function is None or not operands or any(operand is None for operand in operands):
        return None
    try:
        with np.errstate(all="ignore"):
            return _as_type(function(*map(_as_type, operands, eqn.invars)), eqn.outvars[0])
    except (TypeError, ValueError):  # NumPy lacks it for this dtype, or for so many cases
        return None


def _as_type(cases: Cases, var: Atom) -> np.ndarray:
    return np.asarray(cases).astype(var.aval.dtype, copy=False)


def _run(closed: ClosedJaxpr, arguments: Sequence[Cases]) -> list[Cases]:
    """The results of a jaxpr that follow from its known scalars."""
    jaxpr, consts = open_jaxpr(closed)
    known = dict(zip(jaxpr.constvars, map(scalar_of, consts), strict=False))
    known.update(zip(jaxpr.invars, arguments, strict=True))

    def read(var: Atom) -> Cases:
        return scalar_of(var.val) if isinstance(var, Literal) else known.get(var)

    for eqn in jaxpr.eqns:
        if any(getattr(var.aval, "shape", None) == () for var in eqn.outvars):
            operands = [read(var) for var in eqn.invars]
            if eqn.primitive.name == "jit":
                known.update(zip(eqn.outvars, _run(eqn.params["jaxpr"], operands), strict=True))
            elif not cast(Aval, eqn.outvars[0].aval).shape:
                known[eqn.outvars[0]] = evaluate(eqn, operands)
    return [read(var) for var in jaxpr.outvars]


def count_trips(params: Mapping[str, Any], operands: Sequence[Cases]) -> np.ndarray | None:
    """How often a while loop runs in each case, unless that depends on data.

    The loop is run on its scalars alone. If that does not end soon, the last trip is found by
    bisection, from the counters that have moved by a fixed step.
    """
    tested, consts = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def goes_on(state: Sequence[Cases]) -> Cases:
        return _run(params["cond_jaxpr"], [*operands[:tested], *state])[0]

    def advance(state: Sequence[Cases]) -> list[Cases]:
        return _run(params["body_jaxpr"], [*operands[tested:consts], *state])

    first = state = list(operands[consts:])
    trips, running = np.array(0), np.array(True)
    for _ in range(_SIMULATED_TRIPS):
        if (verdict := goes_on(state)) is None:
            return None
        running = running & verdict
        trips = trips + running
        if not running.any():
            return trips
        state = advance(state)

    counters = list(map(_counter, first, advance(first), state))
    for bit in reversed(range(_TRIP_BITS)):
        verdict = goes_on([counter(trips + 2**bit - 1) for counter in counters])
        if verdict is None:
            return None
        trips = trips + 2**bit * (running & verdict)
    return trips if trips.max() < 2**_TRIP_BITS else None


def _counter(first: Cases, second: Cases, last: Cases) -> Callable[[np.ndarray], Cases]:
    """A carry's value after any number of trips, if it kept to its first step until `last`."""
    if first is None or second is None or last is None:
        return lambda trips: None
    step, dtype = np.float64(second) - first, np.asarray(second).dtype
    if np.any(first + _SIMULATED_TRIPS * step != last):
        return lambda trips: None
    limits = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (-np.inf, np.inf)
    return lambda trips: np.clip(first + trips * step, *limits)
