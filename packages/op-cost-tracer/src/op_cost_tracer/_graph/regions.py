"""Regions: blocks of a program that the user names, fuses or repeats."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

import jax

from op_cost_tracer._graph.nodes import RegionContext
from op_cost_tracer._graph.work import KERNEL_CLASSES, KernelRole
from op_cost_tracer._util.checks import check_choice, check_count

MARKER = "op_cost#"
REPEATS = "A repeated region multiplies its costs and saved activations, but not its parameters."
_entries = itertools.count()


class Region(NamedTuple):
    """The options of one `with region(...)` block. `entry` tells one use of it from the next.

    It is encoded as a scope in JAX's name stack, because that is the only label that follows an
    op through every transform and every cache.
    """

    entry: int
    fused: bool = False
    repeat: int = 1
    density: float = 1.0
    counted: bool = True
    kernel_class: str = ""
    role: str = ""  # the value of a KernelRole

    def encode(self) -> str:
        return MARKER + ";".join([*(str(+value) for value in self[:5]), *self[5:]])

    @classmethod
    def decode(cls, scope: str) -> Region:
        entry, fused, repeat, density, counted, *names = scope.removeprefix(MARKER).split(";")
        return cls(int(entry), fused == "1", int(repeat), float(density), counted == "1", *names)

    def within(self, outer: RegionContext, call: object) -> RegionContext:
        """Its options and those around it. Each `call` of a fused region is its own kernel."""
        return RegionContext(
            outer.fused or ((call, self.entry) if self.fused else None),
            outer.repeat * self.repeat,
            outer.density * self.density,
            outer.counted and self.counted,
            outer.kernel_class or self.kernel_class,
            KernelRole(self.role) if self.role else outer.role,
        )


# The torch front end has no name stack to read, so it sets this to hear of each region entered.
watcher: ContextVar[Callable[[str, Region], contextlib.AbstractContextManager[None]] | None] = (
    ContextVar("region_watcher", default=None)
)


@contextlib.contextmanager
def region(
    name: str,
    *,
    fused: bool = False,
    repeat: int = 1,
    density: float = 1.0,
    kind: str | None = None,
) -> Iterator[None]:
    """Name a block of code as a layer, in a `with` statement or as a decorator.

    The block's results do not change, so a region can stay in code that really runs.

    Args:
        name: the layer's name. The names of nested regions are joined with "/".
        fused: count the block as one kernel, which keeps its intermediate arrays on chip.
        repeat: count the block this many times, as if that many like it ran in a row.
        density: the share of its FLOPs that the kernel really runs, such as 0.5 for causal
            attention. It changes the time, not the counts.
        kind: the class of a fused kernel, which decides the share of the peak that it reaches:
            "matmul", "grouped_matmul", "attention", "scan" or "elementwise". By default it is
            a matmul if it holds one, and otherwise elementwise.

    Returns:
        A context manager, which is also a decorator.

    Raises:
        TypeError: `repeat` is not a whole number.
        ValueError: `name` is empty, `repeat` is below 1, `density` is not in (0, 1], or
            `kind` is unknown or is given without `fused`.

    >>> import jax, op_cost_tracer
    >>> def model(x):
    ...     with region("block", repeat=10):
    ...         return x @ x
    >>> x = jax.ShapeDtypeStruct((4, 4), "float32")
    >>> op_cost_tracer.trace(model)(x).by("layer")["block"].matmul_flops
    1280
    """
    if not isinstance(name, str) or not name:
        raise ValueError(f"region: name must be a non-empty string, got {name!r}.")
    repeat = check_count("region", "repeat", repeat)
    if not isinstance(density, int | float) or not 0 < density <= 1:
        raise ValueError(f"region: density must be above 0 and at most 1, got {density!r}.")
    if kind is not None:
        check_choice("region", "kind", kind, KERNEL_CLASSES)
        if not fused:
            raise ValueError(f"region: kind={kind!r} describes one kernel. Add fused=True.")
    marker = Region(next(_entries), bool(fused), repeat, density, True, kind or "")
    watch = watcher.get()
    watched = watch(name, marker) if watch else contextlib.nullcontext()
    with jax.named_scope(name), jax.named_scope(marker.encode()), watched:
        yield


@contextlib.contextmanager
def with_role(role: KernelRole, name: str = "") -> Iterator[None]:
    """Mark a block's kernels with their role. With a `name`, it is a region too."""
    marker = Region(next(_entries), role=role.value).encode()
    with region(name) if name else contextlib.nullcontext(), jax.named_scope(marker):
        yield


def kernel(kind: str = "", density: float = 1.0) -> contextlib.AbstractContextManager[None]:
    """A fused region with no name of its own."""
    return jax.named_scope(
        Region(next(_entries), True, density=density, kernel_class=kind).encode()
    )


def uncounted() -> contextlib.AbstractContextManager[None]:
    """Mark work that a kernel recomputes internally. It takes time, but adds to no FLOP count."""
    return jax.named_scope(Region(next(_entries), counted=False).encode())


def on_load() -> contextlib.AbstractContextManager[None]:
    """Mark work that a kernel hides in loading an operand. It takes no time and is not counted."""
    return jax.named_scope(Region(next(_entries), density=0.0, counted=False).encode())
