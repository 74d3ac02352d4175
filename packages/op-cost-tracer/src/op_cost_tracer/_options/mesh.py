"""The mesh axes of the built-in models, and the role of each."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Iterator, Mapping, Sequence

from op_cost_tracer._util.numbers import divisors


class Role(enum.Flag):
    """What a mesh axis does. Code asks for a role, and never tests an axis's name."""

    LAYERS = enum.auto()  # splits the layers into the stages of a pipeline
    BATCH = enum.auto()  # splits the sequences of a batch
    SEQUENCE = enum.auto()  # splits each sequence, whose keys then pass round a ring
    FEATURES = enum.auto()  # splits heads, hidden units and the vocabulary
    EXPERTS = enum.auto()  # splits the experts
    REPLICAS = enum.auto()  # always holds whole copies of the weights
    WEIGHTS = enum.auto()  # stores weights in shards, which are gathered for use
    DATA = BATCH | SEQUENCE  # its devices see different tokens


# In device order, so that `tp` groups are neighbours and pipeline stages are furthest apart.
ROLES = {
    "pp": Role.LAYERS,
    "dp": Role.BATCH | Role.REPLICAS,
    "fsdp": Role.BATCH | Role.WEIGHTS,
    "ep": Role.BATCH | Role.EXPERTS,
    "cp": Role.SEQUENCE,
    "tp": Role.FEATURES,
}
AXES = tuple(ROLES)
MAX_DEVICES = 2**20


@functools.cache
def _having(role: Role) -> frozenset[str]:
    return frozenset(axis for axis, roles in ROLES.items() if roles & role)


def axes_with(mesh: Mapping[str, int], role: Role) -> tuple[str, ...]:
    """The axes of a mesh that have any of these roles."""
    return tuple(axis for axis in mesh if axis in _having(role))


def ways(mesh: Mapping[str, int], role: Role) -> int:
    """Into how many parts the axes with any of these roles split."""
    return math.prod(mesh[axis] for axis in axes_with(mesh, role))


def without(mesh: Mapping[str, int], role: Role) -> dict[str, int]:
    return {axis: size for axis, size in mesh.items() if axis not in _having(role)}


def batch_ways(mesh: Mapping[str, int]) -> int:
    return ways(mesh, Role.BATCH)


def meshes(devices: int, axes: Sequence[str]) -> Iterator[dict[str, int]]:
    """Every way to lay `devices` out on some axes. The least `tp` comes first, and the most `fsdp`."""
    order = [axis for axis in reversed(AXES) if axis in axes]
    order.sort(
        key=lambda axis: (bool(ROLES[axis] & Role.WEIGHTS), bool(ROLES[axis] & Role.REPLICAS))
    )

    def sizes(left: int, count: int) -> Iterator[tuple[int, ...]]:
        if count == 1:
            yield (left,)
            return
        for size in divisors(left):
            yield from ((size, *rest) for rest in sizes(left // size, count - 1))

    for chosen in sizes(devices, len(order)):
        mesh = dict(zip(order, chosen, strict=True))
        yield {axis: mesh[axis] for axis in AXES if mesh.get(axis, 1) > 1}
