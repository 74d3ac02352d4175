"""Name the layer of each op that no scope names, by following the parameters through the graph.

Linen puts layer paths in the name stack, equinox only class names, and nnx and plain dicts nothing.
All of them have paths in their parameter trees.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import jax
from jax.tree_util import KeyPath

from op_cost_tracer._analysis.roles import role_by_name
from op_cost_tracer._graph.nodes import Block, Graph, Op, Value
from op_cost_tracer._graph.work import Kind
from op_cost_tracer._jax.arguments import Leaf
from op_cost_tracer._util.dtypes import dtype_bits

Path = tuple[str, ...]

_WRAPPERS = ("params", "model", "batch_stats")  # keys that wrap a model and name no layer
_ARRAY_ATTRIBUTES = ("value", "raw_value", "_raw_value", "array")  # of nnx and haliax wrappers
_PARAMETER_NAMES = ("kernel", "weight", "bias", "scale", "embedding")
_COPIES = ("all_gather", "convert_element_type")
_FLOATS = ("float", "bfloat", "complex")


class _Owner(NamedTuple):
    """The layer that a parameter belongs to, and the length of the parameter's path."""

    layer: str
    depth: int


def _name(key: Any) -> str:
    if type(key) is jax.tree_util.DictKey:  # the usual case, for which `keystr` is slow
        return str(key.key)
    return jax.tree_util.keystr((key,), simple=True)


def _keys(path: KeyPath) -> Path:
    keys = [_name(key) for key in path if not isinstance(key, jax.tree_util.FlattenedIndexKey)]
    while (
        path
        and keys
        and keys[-1] in _ARRAY_ATTRIBUTES
        and not isinstance(path[-1], jax.tree_util.DictKey)
    ):
        keys.pop()
    return tuple(keys)


def is_narrow(dtype: str) -> bool:
    return "int" in dtype and dtype_bits(dtype) <= 8


def is_quantised(shape: Sequence[int], dtype: str) -> bool:
    """Whether an integer array is a weight, as a narrow matrix is and an index or a count is not."""
    return is_narrow(dtype) and len(shape) > 1


class Parameters:
    """Which inputs are parameters, or optimiser state that mirrors them, and of which layers."""

    def __init__(self, leaves: Sequence[Leaf], values: Sequence[Value]) -> None:
        self.owners: dict[Value, _Owner] = {}
        self._by_path: dict[tuple[Path, tuple[int, ...]], tuple[Path, _Owner]] = {}
        found = []
        for leaf, value in zip(leaves, values, strict=True):
            keys, root = _keys(leaf.path), (leaf.argument,)
            if leaf.argument == "self" and keys[:1] == ("0",):  # held by a partial
                keys = keys[1:]
            while len(keys) > 1 and keys[0] in _WRAPPERS:
                keys, root = keys[1:], (*root, keys[0])  # type: ignore[assignment]
            if keys:
                found.append((keys, root, leaf, value))

        ranks = defaultdict(set)
        for keys, root, _, value in found:
            ranks[root, keys[:-1]].add(len(value.type.shape))
        originals = []
        for keys, root, leaf, value in sorted(found, key=lambda entry: len(entry[0])):
            if mirrored := self.find(keys, value.type.shape, other_than=root):
                self.owners[value] = mirrored
                value.role = role_by_name(leaf.name) or "optimizer"
                continue
            bare = len(keys) == 1 and keys[0] in _PARAMETER_NAMES  # the model is one layer
            names = (leaf.argument, *keys) if keys[0].isdigit() or bare else keys
            # A list of matrices is a list of layers, but a (weight, bias) pair is one.
            listed = keys[-1].isdigit() and len(ranks[root, keys[:-1]]) == 1
            layer = "/".join(names if len(names) == 1 or listed else names[:-1])
            owner = _Owner(layer, len(keys))
            self._by_path[keys, value.type.shape] = root, owner
            originals.append((leaf.argument, value, owner))

        floats: Counter[str] = Counter()
        for name, value, owner in originals:
            if value.type.dtype.startswith(_FLOATS) or is_quantised(*value.type):
                # A flat tree of bytes is more often a batch of images than a model.
                floats[name] += owner.depth > 1 or value.type.dtype != "uint8"
        order = list(dict.fromkeys(leaf.argument for leaf in leaves))
        deep = Counter(
            name
            for name, value, owner in originals
            if owner.depth > 1 and not role_by_name(value.name)
        )
        # The model is the argument with the most layers in it; a batch is flat.
        self.model = max(floats, key=lambda n: (deep[n], floats[n], -order.index(n)), default=None)
        for name, value, owner in originals:
            is_weight = value.type.dtype.startswith(_FLOATS) or len(value.type.shape) > 1
            if is_weight and (name == self.model or owner.depth > 1):
                self.owners[value] = owner
                value.role = role_by_name(value.name) or "weights"
        # The model's own arrays, without the optimiser's state.
        self.of_model = {value for name, value, _ in originals if name == self.model}
        kept = set(self.owners.values())
        self._by_path = {key: entry for key, entry in self._by_path.items() if entry[1] in kept}

    def find(self, keys: Path, shape: tuple[int, ...], other_than: Path = ()) -> _Owner | None:
        """The owner of the parameter of this shape whose path is a suffix of `keys`, if there is one."""
        for start in range(len(keys)):
            root, owner = self._by_path.get((keys[start:], shape), (other_than, None))
            if root != other_than:
                return owner
        return None


def name_layers(graph: Graph, parameters: Parameters, output_paths: Sequence[KeyPath]) -> None:
    """Set the layer of every op that no scope has named."""
    namer = _LayerNamer(dict(parameters.owners))
    namer.follow_parameters(graph)
    for path, value in zip(output_paths, graph.outputs, strict=True):
        value.role = value.role or role_by_name(jax.tree_util.keystr(path))
        if owner := parameters.find(_keys(path), value.type.shape):
            namer.gradients[value] = owner
    namer.follow_gradients(graph)
    namer.inherit(graph)


class _LayerNamer:
    def __init__(self, owners: dict[Value, _Owner]) -> None:
        self.owners = owners  # parameters, and what is computed from them alone
        self.gradients: dict[Value, _Owner] = {}
        self.scopes: dict[str, str] = {}  # the scope in which a parameter is first used
        self.claims: dict[Op, _Owner] = {}
        self.origins: dict[Value, tuple[int, str, bool]] = {}  # order, layer, made going forward
        self.views: dict[Value, Value] = {}
        self.products: dict[Value, str] = {}  # the layer of the forward matmul that read a value

    def follow_parameters(self, graph: Graph) -> None:
        """Give each op that reads a parameter to that parameter's layer."""
        owners = self.owners
        for node in graph.nodes:
            if isinstance(node, Block):
                for body in node.bodies:
                    _copy(owners, node.inputs, body.inputs)
                    for outer, inner in zip(node.inputs, body.inputs, strict=True):
                        inner.role = outer.role
                    self.follow_parameters(body)
                continue
            owner, derived = None, True
            for value in node.inputs:
                other = owners.get(value)
                if other is None:
                    derived = derived and value.size <= 1
                elif owner is None or other.depth > owner.depth:
                    owner = other
            if owner is None:
                continue
            self.claims[node] = owner
            if node.layer:
                self.scopes.setdefault(owner.layer, node.layer)
            if derived and not node.work.matmul_flops:
                for value in node.outputs:
                    if value.size > 1:
                        owners[value] = owner
                        if node.phase != "backward" or node.name in _COPIES:  # not a gradient
                            value.role = next(x.role for x in node.inputs if x in owners)

    def follow_gradients(self, graph: Graph) -> None:
        """Give the ops that make a weight's gradient to its layer, working back from the results."""
        gradients = self.gradients
        for node in reversed(graph.nodes):
            if node.phase == "forward" or node.phase == "recompute":
                continue
            if isinstance(node, Block):
                for body in node.bodies:
                    _copy(gradients, node.outputs, body.outputs)
                    self.follow_gradients(body)
                continue
            if not node.outputs:
                continue
            result = node.outputs[0]
            owner = gradients.get(result)
            if owner is not None:
                self.claims.setdefault(node, owner)
            elif node.phase == "other":
                owner = self.claims.get(node)
            if owner is None or node.work.kind is Kind.KERNEL or node.work.kind is Kind.REDUCE:
                continue
            for value in node.inputs:
                if value.size >= result.size and (value.size > 1 or len(node.inputs) == 1):
                    gradients.setdefault(value, owner)

    def inherit(self, graph: Graph) -> None:
        """An op with no parameter joins the layer that made its input."""
        origins, view = self.origins, Kind.VIEW
        for node in graph.nodes:
            if isinstance(node, Block):
                for body in node.bodies:
                    _copy(origins, node.inputs, body.inputs)
                    self.inherit(body)
                    _copy(origins, body.outputs, node.outputs)
                continue
            forward = node.phase != "backward"
            if not node.layer:
                owner = self.claims.get(node)
                layer = owner.layer if owner else self._nearest(node, forward)
                node.layer = self.scopes.get(layer, layer)
                if layer and node.outputs and node.outputs[0] not in self.owners:
                    origin = len(origins), layer, forward
                    for value in node.outputs:
                        origins[value] = origin
                if node.work.matmul_flops and forward:
                    for value in node.inputs:
                        self.products[self.views.get(value, value)] = layer
            if node.work.kind is view:
                self.views[node.outputs[0]] = self.views.get(node.inputs[0], node.inputs[0])

    def _nearest(self, op: Op, forward: bool) -> str:
        if len(op.inputs) == 1 and not op.work.matmul_flops:
            origin = self.origins.get(op.inputs[0])
            return origin[1] if origin else ""
        origins = list(filter(None, map(self.origins.get, op.inputs)))
        if op.work.matmul_flops and forward:
            # Queries and keys meet in the layer that holds both projections.
            paths = [layer.split("/") for _, layer, _ in origins if len(origins) == len(op.inputs)]
            levels = takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
            return "/".join(names[0] for names in levels)
        if op.work.matmul_flops:
            for value in op.inputs:
                if (layer := self.products.get(self.views.get(value, value))) is not None:
                    return layer
        if not forward and len(origins) > 1:
            origins = [origin for origin in origins if origin[2]] or origins
        return max(origins)[1] if origins else ""


def _copy(labels: dict, sources: Sequence[Value], targets: Sequence[Value]) -> None:
    for source, target in zip(sources, targets, strict=True):
        if source in labels:
            labels[target] = labels[source]
