"""Find the layer and the phase that a report gives to each op of a trace."""

from __future__ import annotations

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from op_cost_tracer._analysis.rows import KernelRow
from op_cost_tracer._graph.nodes import TOP, Graph, Op, Value, every_node
from op_cost_tracer._measured.events import OpRun
from op_cost_tracer._measured.timeline import named_scopes

Label = tuple[str, str]  # a layer, and a phase or ""
_DEEPEST = 8  # how often the gaps between matched ops are matched again
# Ops that a profiler and our trace know by different names.
_SAME_OP = {
    "attention": re.compile(r"attention"),
    "convolution": re.compile(r"convolution"),
    "batch_norm": re.compile(r"batch_norm"),
    "copy": re.compile(r"^(clone|to_copy|copy|contiguous)$"),
}


def give_every_op_a_layer(graph: Graph) -> None:
    """A loss, a residual sum or the norm of the gradients lies outside all of a model's layers.

    Such an op joins the layer that made its largest input. One that makes something anew, such as
    a mask, joins the layer that ran before it. A matmul of the step's own inputs joins none.
    """
    ops = [node for node in every_node(graph) if isinstance(node, Op) and node.layer != "optimizer"]
    previous = next((op.layer for op in ops if op.layer), "")
    makers: dict[Value, str] = {}
    for op in ops:
        made = [value for value in op.inputs if value in makers]
        if not op.layer and made:
            op.layer = makers[max(made, key=lambda value: value.bytes)]
        elif not op.layer and not op.work.matmul_flops:
            op.layer = previous
        previous = op.layer
        makers.update(dict.fromkeys(op.outputs, op.layer))


def by_scope(
    calls: Collection[OpRun], layers: Collection[str], tags: Mapping[str, Label]
) -> dict[OpRun, Label]:
    """In JAX, an op's name holds its scopes: the program's own, or those that `measure` added."""
    # A layer's name may hold what looks like a scope of JAX's own, such as "body".
    longest_first = sorted(layers, key=len, reverse=True)
    paths = {tuple(named_scopes(layer).split("/")): layer for layer in longest_first}
    paths.pop(("",), None)
    deepest = max(map(len, paths), default=0)
    only_layer = (TOP, "") if set(layers) == {TOP} else None

    @functools.cache
    def label(scope: str) -> Label | None:
        names = tuple(named_scopes(scope).split("/"))
        if tags and ":" in scope and sum(tag in tags for tag in re.findall(r"\w+", scope)) > 1:
            return TOP, ""  # XLA merged the collectives of several layers into one
        if tags:
            return next((tags[name] for name in names[::-1] if name in tags), only_layer)
        # The layer is the longest run of the scopes, and of those the innermost.
        for size in range(min(deepest, len(names)), 0, -1):
            for start in range(len(names) - size, -1, -1):
                if layer := paths.get(names[start : start + size]):
                    return layer, ""
        return only_layer if scope else None

    return {call: found for call in calls if (found := label(call.scope))}


def by_order(calls: Sequence[OpRun], kernels: Sequence[KernelRow]) -> dict[OpRun, Label]:
    """In torch, one step's ops run in the report's order.

    If an op occurs equally often in both, its occurrences are paired in turn. The stretches between
    those pairs are matched in the same way. An op that is left joins a layer only if the matched
    ops on both its sides belong to that layer.
    """
    measured = [(_plain(call.op), call.phase == "backward") for call in calls]
    predicted = [(_plain(row.name), row.phase in ("backward", "recompute")) for row in kernels]
    pairs: dict[int, int] = {}

    def match(here: range, there: range, depth: int) -> None:
        places: dict[tuple[str, bool], tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for index in here:
            places[measured[index]][0].append(index)
        for index in there:
            places[predicted[index]][1].append(index)
        equal = (zip(a, b, strict=True) for a, b in places.values() if len(a) == len(b))
        found = sorted(pair for group in equal for pair in group)
        pairs.update(found)
        if found and depth < _DEEPEST:
            edges = [(here.start - 1, there.start - 1), *found, (here.stop, there.stop)]
            for (a, b), (next_a, next_b) in itertools.pairwise(edges):
                if next_a > a + 1 and next_b > b + 1:
                    match(range(a + 1, next_a), range(b + 1, next_b), depth + 1)

    match(range(len(calls)), range(len(kernels)), 0)
    labels = {index: (kernels[row].layer, kernels[row].phase) for index, row in pairs.items()}
    for before, after in itertools.pairwise(sorted(labels)):
        if labels[before] == labels[after]:
            labels |= dict.fromkeys(range(before + 1, after), labels[before])
    return {calls[index]: label for index, label in labels.items()}


def by_modules(
    calls: Collection[OpRun], ordered: Mapping[OpRun, Label], tags: Mapping[str, Label]
) -> dict[OpRun, Label]:
    """Complete a match by order with what torch itself says of each op.

    That is its module, if `tags` knows it, or else the forward op that it differentiates.
    """
    labels = dict(ordered)
    for call in calls:
        origin = call.origin and ordered.get(call.origin.outer or call.origin)
        if call.scope in tags:
            if call not in ordered or not _is_within(ordered[call][0], call.scope):
                labels[call] = tags[call.scope]
        elif origin and call not in ordered:
            labels[call] = origin[0], ""
    return labels


def _is_within(layer: str, module: str) -> bool:
    return not module or f"{layer}/".startswith(f"{module}/")


@functools.cache
def _plain(op: str) -> str:
    name = re.split(r"::|\.", op)[-1].strip("_")
    return next((same for same, pattern in _SAME_OP.items() if pattern.search(name)), name)
