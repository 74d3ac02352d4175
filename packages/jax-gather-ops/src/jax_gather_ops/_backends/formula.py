"""Turn a `Rule` into a list of steps, which the one update kernel in `csrc/update.h` runs.

The kernel works on numbered blocks, each with one value for every element of some rows. Block 0
starts as the gradient. Then come the table, its slots and the factors. A value that is the same
along a row is repeated along it. The scalars have the numbers -1, -2 and so on.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.extend.core import ClosedJaxpr, Literal

from .. import _compat
from .._compat import Equation, Value
from .job import Inputs, Job, Rule

# In the order of `Operation` in `csrc/kernels.h`. A truth value is the float 0 or 1.
OPERATIONS = (
    *("add", "sub", "mul", "div", "max", "min", "gt", "eq", "neg", "abs", "sign", "sqrt", "rsqrt"),
    *("select_n", "mul_add", "row_sum"),
)
# The rule is traced on this many rows.
_ROWS = 2


class Formula(NamedTuple):
    """A rule as the kernel takes it.

    Attributes:
        steps: For each step, its operation, its result and three operands.
        results: The block to store in each array.
        num_values: The number of blocks.
        scalars: The value of each scalar.
    """

    steps: np.ndarray
    results: np.ndarray
    num_values: int
    scalars: Array


class Unsupported(Exception):
    """The rule needs an operation, a dtype or a shape that the kernel lacks."""


@dataclasses.dataclass(eq=False)
class _Node:
    """A block: an input, or an operation on other nodes and on scalars."""

    operation: str | None = None
    operands: tuple[Any, ...] = ()


def to_formula(job: Job, rule: Rule) -> Formula:
    """The formula for `rule` on arrays like those of `job`, or raise `Unsupported`."""
    dtype, row = job.rows.dtype, job.rows.shape[1:]
    if job.constants or any(x.size != 1 for x in job.shared):
        raise Unsupported
    like: Any = lambda x: ShapeDtypeStruct((_ROWS, *x.shape[1:]), dtype)
    columns = 0 if job.factors is None else job.factors.shape[1]
    types = Inputs(
        like(job.rows),
        [*map(like, job.arrays)],
        job.shared,
        [like(np.zeros(1))] * columns,
    )
    inputs = [_Node() for _ in range(1 + len(job.arrays) + columns)]
    first_factor = 1 + len(job.arrays)
    args = [*inputs[:first_factor], *(x.reshape(()) for x in job.shared), *inputs[first_factor:]]
    outs = _translate(jax.make_jaxpr(rule.apply)(types), args, row, dtype)
    # A result must be a block, so a scalar is spread over one.
    outs = [x if isinstance(x, _Node) else _Node("mul", (x, 1)) for x in outs]
    return _number(inputs, outs, dtype)


def _translate(
    closed: ClosedJaxpr, args: Sequence[Any], row: tuple[int, ...], dtype: np.dtype
) -> list[Any]:
    """Evaluate a jaxpr on nodes and scalars."""
    jaxpr, consts = _compat.open_jaxpr(closed)
    if any(np.ndim(const) for const in consts):
        raise Unsupported
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
    read = lambda atom: atom.val if isinstance(atom, Literal) else values[atom]
    for eqn in jaxpr.eqns:
        operands = [*map(read, eqn.invars)]
        if eqn.primitive.name == "jit":
            outs = _translate(_compat.called_jaxpr(eqn), operands, row, dtype)
        elif any(isinstance(x, _Node) for x in operands):
            _check_types(eqn, row, dtype)
            outs = [_on_blocks(eqn, operands, dtype)]
        else:
            outs = [_on_scalars(eqn, operands)]
        values.update(zip(eqn.outvars, outs, strict=True))
    return [*map(read, jaxpr.outvars)]


def _on_scalars(eqn: Equation, operands: list[Value]) -> Value:
    """An operation on values that are the same everywhere. JAX computes it, once."""
    name = eqn.primitive.name
    if name in ("broadcast_in_dim", "reshape"):
        return operands[0]
    if name == "convert_element_type":
        return jnp.asarray(operands[0]).astype(eqn.outvars[0].aval.dtype)
    if name not in _compat.ELEMENTWISE:
        raise Unsupported
    return _compat.bind(eqn, operands)[0]


def _check_types(eqn: Equation, row: tuple[int, ...], dtype: np.dtype) -> None:
    """Raise unless the result is a block: whole rows or one value a row, of floats or truths."""
    name, out = eqn.primitive.name, eqn.outvars[0].aval
    is_block = out.shape == (_ROWS, *row) or math.prod(out.shape[1:]) == 1
    if name == "reduce_sum":
        is_block = eqn.invars[0].aval.shape[1:] == row and math.prod(out.shape[1:]) == 1
    has_dtype = out.dtype == dtype or (out.dtype == np.bool_ and name != "convert_element_type")
    if not (is_block and has_dtype):
        raise Unsupported


def _on_blocks(eqn: Equation, operands: list[Any], dtype: np.dtype) -> _Node:
    """One equation in the kernel's operations."""
    name, first = eqn.primitive.name, operands[0]
    power = eqn.params["y"] if name == "integer_pow" else None
    if name in ("broadcast_in_dim", "reshape", "convert_element_type", "copy") or power == 1:
        return first
    if name == "square" or power == 2:
        return _Node("mul", (first, first))
    if name == "div" and not isinstance(operands[1], _Node):
        # Division is by far the slowest step, so a scalar divisor is inverted once, beforehand.
        return _Node("mul", (first, 1 / jnp.asarray(operands[1], dtype)))
    if name == "lt":
        return _Node("gt", (operands[1], first))
    if name == "ne":
        return _Node("sub", (1, _Node("eq", tuple(operands))))
    if name == "reduce_sum":
        return _Node("row_sum", (first,))
    if name not in OPERATIONS or len(operands) > 3 or eqn.invars[-1].aval.dtype != dtype:
        raise Unsupported
    return _Node(name, tuple(operands))


def _in_order(outs: Sequence[_Node]) -> list[_Node]:
    """The operations that `outs` need, each after its operands."""
    order: dict[_Node, None] = {}

    def visit(node: Any) -> None:
        if isinstance(node, _Node) and node.operation and node not in order:
            for operand in node.operands:
                visit(operand)
            order[node] = None

    for out in outs:
        visit(out)
    return [*order]


def _uses(outs: Sequence[_Node]) -> collections.Counter[_Node]:
    operands = [x for node in _in_order(outs) for x in node.operands if isinstance(x, _Node)]
    return collections.Counter([*operands, *outs])


def _fuse_products(outs: Sequence[_Node]) -> None:
    """Make one step of each sum and a product that nothing else needs."""
    uses = _uses(outs)
    for node in _in_order(outs):
        if node.operation != "add":
            continue
        for term, other in (node.operands, node.operands[::-1]):
            if isinstance(term, _Node) and term.operation == "mul" and uses[term] == 1:
                node.operation, node.operands = "mul_add", (*term.operands, other)
                break


def _number(inputs: Sequence[_Node], outs: Sequence[_Node], dtype: np.dtype) -> Formula:
    """Give each node a block. One that is no longer needed is used again, to stay in the cache."""
    _fuse_products(outs)
    uses = _uses(outs)
    blocks = {node: i for i, node in enumerate(inputs)}
    num_values = len(inputs)
    free: list[int] = []
    scalars: list[Array] = []
    steps = []
    for node in _in_order(outs):
        operands = [0, 0, 0]
        for i, operand in enumerate(node.operands):
            if isinstance(operand, _Node):
                operands[i] = blocks[operand]
                uses[operand] -= 1
                if not uses[operand]:
                    free.append(blocks[operand])
            else:
                scalars.append(jnp.asarray(operand).astype(dtype))
                operands[i] = -len(scalars)
        if not free:
            free.append(num_values)
            num_values += 1
        blocks[node] = free.pop()
        steps.append([OPERATIONS.index(node.operation), blocks[node], *operands])
    return Formula(
        np.array(steps, np.int32).ravel(),
        np.array([blocks[out] for out in outs], np.int32),
        num_values,
        jnp.stack(scalars) if scalars else jnp.zeros(0, dtype),
    )
