"""Decide, from a transformation's traced update, how each parameter can take a `RowGrad`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from .._compat import Value
from .idle_step import Scalar, Sum, Term, idle_step, is_identity
from .missed_steps import CatchUp
from .row_program import Atom, RowProgram
from .traced_update import NotByRows, TracedUpdate

# States of wrappers that hold an update back for a later step, which may touch other rows.
_DEFERRING = ("MultiStepsState", "ApplyEvery")


class Transformation(Protocol):
    """An `optax.GradientTransformation`. optax is an extra, so it is not imported."""

    @property
    def init(self) -> Any: ...

    @property
    def update(self) -> Any: ...


class Plan(NamedTuple):
    """How one parameter is updated if its gradient is a `RowGrad`. A scalar's plan is empty.

    Attributes:
        program: Its update row by row, if it has that form.
        catch_up: How a row gets the steps that it missed, if it needs them and can.
        obstacle: Why it needs the dense update, if it does.
    """

    program: RowProgram | None = None
    catch_up: CatchUp | None = None
    obstacle: str | None = None

    @property
    def slots(self) -> Sequence[int]:
        """Where the arrays that follow its rows are among the leaves of the state."""
        return self.program.slots if self.program else ()


def flat_update(
    transformation: Transformation, params: PyTree, state: PyTree, extra: dict[str, PyTree]
) -> Callable[..., list[Array]]:
    """The update, from the leaves of (grads, params, state) to those of (updates, state)."""
    structure = jax.tree.structure((params, params, state))

    def update(*leaves: Value) -> list[Array]:
        grads, params, state = jax.tree.unflatten(structure, leaves)
        # optax relies on JAX's default promotion rules.
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return jax.tree.leaves(transformation.update(grads, state, params, **extra))

    return update


def make_plans(
    update: Callable[..., list[Array]], params: Sequence[Value], state: PyTree, lazy: bool
) -> tuple[TracedUpdate, list[Plan]]:
    """Trace a `flat_update` on parameters of these types, and plan for each."""
    traced = TracedUpdate(update, params, jax.tree.leaves(state))
    is_deferring = lambda node: type(node).__name__ in _DEFERRING
    defers = any(map(is_deferring, jax.tree.leaves(state, is_leaf=is_deferring)))

    def plan(leaf: int) -> Plan:
        if not params[leaf].shape:
            return Plan()
        try:
            program = traced.by_rows(leaf)
        except NotByRows as error:
            return Plan(obstacle=str(error))
        if lazy:
            return Plan(
                program, obstacle="it gathers updates over several steps" if defers else None
            )
        # Only the form of the idle step matters here, so any value will do for the scalars.
        step = idle_step_of(traced, Plan(program), lambda atom: jnp.ones(()))
        if step is not None and is_identity(step):
            return Plan(program)
        if step is None or jnp.iscomplexobj(params[leaf]):
            obstacle = "it moves rows that have no gradient, in a way that cannot be made up later"
            return Plan(program, obstacle=obstacle)
        return Plan(program, CatchUp.of(step))

    plans: list[Plan] = []
    jax.eval_shape(lambda: plans.extend(map(plan, range(len(params)))))
    return traced, plans


def idle_step_of(
    traced: TracedUpdate, plan: Any, read: Callable[[Atom], Value]
) -> dict[Term, Sum] | None:
    """`idle_step` of a plan's program, given the values of the traced update."""

    def scalar(atom: Atom) -> Scalar | None:
        if atom.aval.shape or atom.aval.dtype.kind == "c":
            return None
        known = traced.constant(atom)
        return jnp.asarray(read(atom)).astype(float) if known is None else known

    return idle_step(plan.program, scalar)
