"""Work out what a step does to a row whose gradient is zero, in a form that adds up over steps.

Most rules are then linear: each slot decays, and the weights decay and move by a multiple of the
momentum. Such a step is a small matrix of scalars, and many steps are the product of theirs.

Two other moves become linear if they are counted as terms of their own, because the slots that they
read only decay. One is Lion's `sign(m)`. The other is Adam's `m / (sqrt(v + r) + e)`. Its sum over
steps has no closed form, but its two limits do: a multiple of `m / sqrt(v)` where `v` is large, and
a multiple of `m` where it is small. Both are tracked, and one quotient is fitted to them.

The matrix is found by running the rule's equations on symbols.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from .. import _compat
from .._compat import Equation
from .row_program import PLACEMENTS, Atom, RowProgram

# A Python float if it is known when the update is traced, and else a scalar array.
Scalar: TypeAlias = Any

# Stands in for an `eps` of zero, by which the limit for a small `v` would divide.
_LEAST_OFFSET = 1e-18
# Stands in for a decay of zero under a root, at which a schedule for Adam's `b2` may start.
_LEAST_DECAY = 1e-12
_UNCHANGED = (*PLACEMENTS, "copy", "stop_gradient", "convert_element_type")
_KEEP_ZERO = ("abs", "square", "sqrt", "sign", "tanh", "real", "conj", "reduce_sum", "reduce_max")


class Term(NamedTuple):
    """A function of a row. The table is array 0, and its slots follow.

    Attributes:
        kind: `"one"`; `"array"`; its `"sign"`; or a part of its quotient by the root of another
            array: the limit for a `"large"` root, that for a `"small"` one, or the `"inner"` share
            of the latter, which is due to an offset under the root.
        array: The array.
        root: In a quotient, the array under the root.
    """

    kind: Literal["one", "array", "sign", "large", "small", "inner"]
    array: int = 0
    root: int = 0


ONE = Term("one")

# A weighted sum of terms. The empty one is zero.
Sum: TypeAlias = dict[Term, Scalar]


class _Root(NamedTuple):
    """`scale * sqrt(array + inner) + outer`."""

    array: int
    scale: Scalar
    inner: Scalar
    outer: Scalar


# None is a value of no known form. It does no harm if it is multiplied by zero.
Symbol: TypeAlias = Sum | _Root | None


def idle_step(program: RowProgram, read: Callable[[Atom], Scalar | None]) -> dict[Term, Sum] | None:
    """Each array and term after a step with no gradient, or None if the step has no such form.

    Args:
        program: The update of one table.
        read: Gives a scalar that the program takes, or None for any other value.
    """
    symbols: dict[int, Symbol] = {id(program.grad): {}}
    symbols |= {id(var): {Term("array", k): 1.0} for k, var in enumerate(program.arrays)}

    def symbol(atom: Atom) -> Symbol:
        if id(atom) in symbols:
            return symbols[id(atom)]
        value = read(atom)
        return None if value is None else _scaled({ONE: 1.0}, value)

    for eqn in program.part(program.results).eqns:
        symbols[id(eqn.outvars[0])] = _apply(eqn, [*map(symbol, eqn.invars)])
    update, *slots = map(symbol, program.results)

    step: dict[Term, Sum] = {}
    for k, new in enumerate([_add(update, {Term("array"): 1.0}), *slots]):
        if not isinstance(new, dict):
            return None
        step[Term("array", k)] = new
    for term in {term for new in step.values() for term in new} - set(step):
        factor = _decay(term, step)
        if factor is None:
            return None
        step[term] = {term: factor}
    return step


def is_identity(step: dict[Term, Sum]) -> bool:
    """Whether the step leaves a row with no gradient as it is."""
    return all([*new] == [term] and _is(new[term], 1) for term, new in step.items())


def _decay(term: Term, step: dict[Term, Sum]) -> Scalar | None:
    """The factor by which the step changes a term, or None if it does more than that."""
    if term == ONE:
        return 1.0
    factors = []
    for k in (term.array,) if term.kind == "sign" else (term.array, term.root):
        array = Term("array", k)
        if set(step[array]) != {array}:
            return None
        factors.append(step[array][array])
    if term.kind == "sign":
        return _sign(factors[0])
    if term.kind != "large":
        return factors[0]
    of_array, of_root = factors
    if isinstance(of_array * of_root, float) and of_array**2 >= of_root:
        return None  # The quotient would grow, until its offset stops it.
    return of_array / _nonzero(of_root) ** 0.5


def _nonzero(decay: Scalar) -> Scalar:
    """A decay that can be divided by. One that is known to be zero has been dropped from its sum."""
    return decay if isinstance(decay, float) else jnp.where(decay == 0, _LEAST_DECAY, decay)


def _apply(eqn: Equation, operands: list[Symbol]) -> Symbol:
    """One equation on symbols."""
    name, first = eqn.primitive.name, operands[0]
    is_cast_to_a_whole_number = name == "convert_element_type" and (
        eqn.outvars[0].aval.dtype.kind in "biu"
    )
    if name in _UNCHANGED and not is_cast_to_a_whole_number:
        return first
    if name == "broadcast_in_dim":
        same_size = eqn.invars[0].aval.shape == eqn.outvars[0].aval.shape
        return first if same_size or _scalar(first) is not None else None
    if _is_zero(first) and (name in _KEEP_ZERO or _power(eqn) > 0):
        return {}
    if _power(eqn) == 1:
        return first
    if name == "ne" and eqn.invars[0] is eqn.invars[1]:
        return {}  # A test for NaN. A row that has one is past catching up.
    if name in _RULES:
        return _RULES[name](*operands)
    return _of_scalars(eqn, operands)


def _power(eqn: Equation) -> int:
    return eqn.params["y"] if eqn.primitive.name == "integer_pow" else 0


def _of_scalars(eqn: Equation, operands: Sequence[Symbol]) -> Symbol:
    """Any elementwise equation, if its operands are the same for all rows."""
    name = eqn.primitive.name
    scalars: list[Scalar] = [*map(_scalar, operands)]
    if any(x is None for x in scalars) or name not in _compat.ELEMENTWISE:
        return None
    if name in ("max", "min") and all(isinstance(x, float) for x in scalars):
        return _scaled({ONE: 1.0}, (max if name == "max" else min)(scalars))
    typed = [jnp.asarray(x).astype(v.aval.dtype) for x, v in zip(scalars, eqn.invars, strict=True)]
    if name == "convert_element_type":
        return {ONE: typed[0].astype(eqn.outvars[0].aval.dtype).astype(float)}
    return {ONE: _compat.bind(eqn, typed)[0].astype(float)}


def _is(value: Scalar, number: float) -> bool:
    return isinstance(value, float) and value == number


def _is_zero(x: Symbol) -> bool:
    return isinstance(x, dict) and not x


def _scalar(x: Symbol) -> Scalar | None:
    """The value of a symbol that is the same for all rows."""
    return x.get(ONE, 0.0) if isinstance(x, dict) and set(x) <= {ONE} else None


def _one_array(x: Symbol) -> tuple[int, Scalar] | None:
    """The array and the factor of a symbol that is a multiple of one array."""
    if not isinstance(x, dict) or [term.kind for term in x] != ["array"]:
        return None
    ((term, factor),) = x.items()
    return term.array, factor


def _sign(value: Scalar) -> Scalar:
    return float(np.sign(value)) if isinstance(value, float) else jnp.sign(value)


def _scaled(x: Symbol, factor: Scalar) -> Symbol:
    if _is(factor, 0):
        return {}
    if isinstance(x, _Root):
        return x._replace(scale=x.scale * factor, outer=x.outer * factor)
    return None if x is None else {term: weight * factor for term, weight in x.items()}


def _add(x: Symbol, y: Symbol) -> Symbol:
    if isinstance(x, dict) and isinstance(y, dict):
        return x | y | {term: x[term] + y[term] for term in x if term in y}
    for root, other in ((x, y), (y, x)):
        if isinstance(root, _Root) and (offset := _scalar(other)) is not None:
            return root._replace(outer=root.outer + offset)
    return None


def _multiply(x: Symbol, y: Symbol) -> Symbol:
    if _is_zero(x) or _is_zero(y):
        return {}
    for one, other in ((x, y), (y, x)):
        if (factor := _scalar(one)) is not None:
            return _scaled(other, factor)
    return None


def _divide(x: Symbol, y: Symbol) -> Symbol:
    if _is_zero(x):
        return {}
    divisor, numerator = _scalar(y), _one_array(x)
    if divisor is not None and not _is(divisor, 0):
        return _scaled(x, 1 / divisor)
    if numerator is None or not isinstance(y, _Root):
        return None
    array, factor = numerator
    large = factor / y.scale
    offset = jnp.maximum(y.inner**0.5 + y.outer / y.scale, _LEAST_OFFSET)
    quotient = {Term("large", array, y.array): large, Term("small", array, y.array): large / offset}
    if not _is(y.inner, 0):
        quotient[Term("inner", array, y.array)] = large / offset * (y.inner**0.5 / offset)
    return quotient


def _root(x: Symbol) -> Symbol:
    if not isinstance(x, dict):
        return None
    found = _one_array({term: weight for term, weight in x.items() if term != ONE})
    if found is None:
        return None
    array, factor = found[0], _nonzero(found[1])
    return _Root(array, factor**0.5, x[ONE] / factor if ONE in x else 0.0, 0.0)


def _sign_of(x: Symbol) -> Symbol:
    found = _one_array(x)
    return None if found is None else {Term("sign", found[0]): _sign(found[1])}


def _select(which: Symbol, *cases: Any) -> Symbol:
    index = _scalar(which)
    if isinstance(index, float):
        return cases[int(index)]
    if not all(isinstance(case, dict) for case in cases):
        return None
    chosen: Sum = {}
    for term in sorted({term for case in cases for term in case}):
        first, *others = (case.get(term, 0.0) for case in cases)
        chosen[term] = first
        if isinstance(first, float) and all(_is(weight, first) for weight in others):
            continue
        if index is None:
            return None
        for i, weight in enumerate(others, 1):
            chosen[term] = jnp.where(index == i, weight, chosen[term])
    return chosen


_RULES: dict[str, Callable[..., Symbol]] = {
    "add": _add,
    "add_any": _add,
    "sub": lambda x, y: _add(x, _scaled(y, -1.0)),
    "neg": lambda x: _scaled(x, -1.0),
    "mul": _multiply,
    "div": _divide,
    "sqrt": _root,
    "sign": _sign_of,
    "select_n": _select,
}
