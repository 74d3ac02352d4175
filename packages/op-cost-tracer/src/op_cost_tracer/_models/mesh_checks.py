"""Whether a model can be split over a mesh, and what to suggest if it cannot."""

from __future__ import annotations

import math
from collections.abc import Mapping

from op_cost_tracer._models.architecture import Architecture
from op_cost_tracer._models.parts import Split
from op_cost_tracer._options.mesh import AXES, ROLES, Role, axes_with, batch_ways, meshes, ways
from op_cost_tracer._options.model import Options
from op_cost_tracer._util.numbers import divisors
from op_cost_tracer._util.units import format_mesh


def mesh_fault(
    arch: Architecture, options: Options, mesh: Mapping[str, int], batch: int | None
) -> str | None:
    """Why a mesh, in place of that of `options`, cannot split this model and batch, or None."""
    tp, cp = ways(mesh, Role.FEATURES), ways(mesh, Role.SEQUENCE)
    joined = {axis: mesh.get(axis, 1) for axis in options.experts_over}
    experts = ways(mesh, Role.EXPERTS) * math.prod(joined.values())
    split = Split(tp, cp, experts, tp // ways(joined, Role.FEATURES))
    for part in arch.parts:
        if fault := part.mesh_fault(split):
            return fault + (
                f" (with {format_mesh(joined)} as part of it)" * ("ep=" in fault and bool(joined))
            )
    if experts > 1 and not arch.has_experts:
        name = f"experts_over={','.join(joined)}" if joined else f"ep={experts}"
        return f"{name} splits experts, and this model has none"
    if cp > 1 and (seq := options.length(arch.positions)) % (2 * cp):
        return (
            f"cp={cp} cuts a sequence into {2 * cp} pieces, which do not divide its {seq:,} tokens"
        )
    if (stages := ways(mesh, Role.LAYERS)) > len(arch.layers):
        return f"pp={stages} has more stages than the model's {len(arch.layers)} layers"
    if batch is not None and batch % batch_ways(mesh):
        axes = " × ".join(axes_with(dict.fromkeys(AXES, 1), Role.BATCH))
        return f"{axes} is {batch_ways(mesh)}, which does not divide the batch of {batch}"
    return None


def most_interleave(layers: int, stages: int) -> int:
    """The embedding and the head may each have a chunk of the pipeline to themselves."""
    return max(1, (layers + 2) // stages)


def check_mesh(arch: Architecture, options: Options) -> None:
    """Raise an error that lists some meshes that work, if the chosen one does not."""
    batch, left = divmod(options.batch, options.accumulate)
    if left:
        nearest = min(divisors(options.batch), key=lambda count: abs(count - options.accumulate))
        raise ValueError(
            f"accumulate={options.accumulate} does not divide the batch of {options.batch}. "
            f"Use accumulate={nearest}, or a batch of {(batch + 1) * options.accumulate}."
        )
    fault = mesh_fault(arch, options, options.mesh, batch)
    if fault is None:
        _check_interleave(len(arch.layers), options)
        return
    wanted = math.prod(options.mesh.values())
    # Offers use a pipeline or a ring only if the user asked for one.
    rare = Role.LAYERS | Role.SEQUENCE
    axes = [axis for axis in AXES if axis in options.mesh or not ROLES[axis] & rare]
    # If no mesh of this size will do, offer those of the nearest power of two that has some.
    for devices in (wanted, *(2**power for power in range(wanted.bit_length() - 1, -1, -1))):
        good = [m for m in meshes(devices, axes) if mesh_fault(arch, options, m, batch) is None]
        if good:
            break
    asked = axes_with(options.mesh, rare)
    good.sort(key=lambda mesh: (sum(axis not in mesh for axis in asked), len(mesh)))
    offers = "; ".join(format_mesh(mesh) or "dp=1" for mesh in good[:6])
    note = ""
    if mesh_fault(arch, options, options.mesh, None) is None:  # only the batch is at fault
        offers += (
            f". Or make the batch a multiple of {batch_ways(options.mesh) * options.accumulate}"
        )
        if options.accumulate > 1:
            note = f" (with {options.accumulate} steps of accumulation)"
    raise ValueError(
        f"The mesh does not fit: {fault}{note}. Meshes of {devices} that do: {offers}."
    )


def _check_interleave(layers: int, options: Options) -> None:
    stages, interleave = options.stages, options.interleave
    if interleave > (most := most_interleave(layers, stages)):
        raise ValueError(
            f"interleave={interleave} with pp={stages} makes {interleave * stages} chunks of a model "
            f"with {layers} layers. Use interleave={most} or less, or fewer stages."
        )
    if interleave > 1 and options.accumulate % stages:
        counts = [n for n in divisors(options.batch // batch_ways(options.mesh)) if n % stages == 0]
        fix = (
            "accumulate=" + " or ".join(map(str, counts[:3]))
            if counts
            else f"accumulate={stages} with a batch that is a multiple of {stages * batch_ways(options.mesh)}"
        )
        raise ValueError(
            f"An interleaved pipeline takes micro-batches {stages} at a time, but accumulate is "
            f"{options.accumulate}. Use {fix}, or interleave=1."
        )
