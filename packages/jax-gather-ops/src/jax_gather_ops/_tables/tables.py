"""The public `Tables`."""

from __future__ import annotations

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._ops.ids import Mode, check_policy
from .._primitives.gather import gather
from .._primitives.update import set_rows
from .._types import axis_names
from .reading import read_stack
from .requests import Input, make_requests
from .specs import Feature, TableSpec, check_positive
from .stacks import MAX_STRIPES, Stack, plan_stacks

_SHARD_ABOVE = 2**20
_STRIPES = 3840


class _Layout(NamedTuple):
    """The static part of a `Tables`. Pickles hold it, so a new field needs a default."""

    stacks: tuple[Stack, ...]
    features: tuple[tuple[str, Feature], ...]
    mode: Mode
    # What `resize` needs to plan the stacks again. `sharded` has the specs that set that option.
    sharded: tuple[tuple[str, bool], ...] = ()
    shard_above: int = _SHARD_ABOVE
    stripes: int = _STRIPES

    def specs(self) -> dict[str, TableSpec]:
        """The specs that the stacks were planned from, without their `init`."""
        sharded = dict(self.sharded)
        return {
            name: TableSpec(
                rows,
                stack.width,
                optimizer=stack.optimizer,
                dtype=stack.dtype,
                sharded=sharded.get(name),
            )
            for stack in self.stacks
            for name, rows in stack.tables
        }


@jax.tree_util.register_pytree_with_keys_class
class Tables:
    """Many named embedding tables, and the features that read them, as one pytree.

    Tables with one width, dtype and optimiser are stacked in one array, which is read with one
    gather and updated with one kernel. On a mesh, large tables are sharded by rows and small ones
    are replicated. The arrays do not depend on the mesh, so a checkpoint loads on any other.

    Args:
        tables: A `TableSpec` for each name.
        features: A `Feature`, or just a table's name, for each input. By default each table has one
            feature of its own name.
        key: The random key that initialises the tables.
        mesh: Where to put them; by default the mesh of `jax.set_mesh`, if any. The all-to-all
            exchange needs its axes to be explicit.
        axis: The mesh axis or axes to shard rows over; by default all.
        mode: What an id outside its table gets, as in `lookup`.
        shard_above: Tables of more bytes than this are sharded, unless their spec says otherwise.
        stripes: A multiple of every number of devices that the tables will be sharded over. The
            default covers the powers of two up to 256, and those times 3, 5 or 15.

    Raises:
        TypeError: If a table is not a `TableSpec`, or a feature is not a `Feature` or a name.
        ValueError: If a feature names no table, or the mesh does not fit `axis` and `stripes`.

    >>> tables = Tables(
    ...     {"items": TableSpec(1000, 8), "country": TableSpec(50, 8)},
    ...     {"item": "items", "seen": Feature("items", combiner="mean"), "country": "country"},
    ...     key=jax.random.key(0),
    ... )
    >>> ids = {"item": [4, 7], "seen": [1, 2, 3], "country": [0, 49]}
    >>> jax.tree.map(jnp.shape, tables(ids, lengths={"seen": [1, 2]}))
    {'country': (2, 8), 'item': (2, 8), 'seen': (2, 8)}
    """

    __slots__ = ("_layout", "_stacks")

    def __init__(
        self,
        tables: Mapping[str, TableSpec],
        features: Mapping[str, Feature | str] | None = None,
        *,
        key: PRNGKeyArray,
        mesh: Mesh | None = None,
        axis: Hashable | tuple[Hashable, ...] = None,
        mode: Mode = "nan",
        shard_above: int = _SHARD_ABOVE,
        stripes: int = _STRIPES,
    ) -> None:
        check_policy("Tables", mode, None)
        check_positive("Tables", "stripes", stripes)
        if stripes > MAX_STRIPES:
            raise ValueError(f"Tables: stripes must be at most {MAX_STRIPES}, but is {stripes}.")
        inputs = _checked_features(tables, features)
        stacks = plan_stacks(tables, shard_above, int(stripes))
        sharded = tuple(
            (name, spec.sharded)
            for name, spec in sorted(tables.items())
            if spec.sharded is not None
        )
        self._layout = _Layout(stacks, inputs, mode, sharded, shard_above, int(stripes))
        self._stacks: dict[str, Any] = {}
        for i, stack in enumerate(self._layout.stacks):
            sharding = _sharding(stack, mesh or jax.sharding.get_abstract_mesh(), axis)
            specs = {name: tables[name] for name, _ in stack.tables}
            # The current mesh is known only abstractly, and jit takes a bare spec for it.
            placement = sharding if mesh or sharding is None else sharding.spec
            make = jax.jit(
                functools.partial(_initial, stack, specs, sharding), out_shardings=placement
            )
            self._stacks[stack.name] = make(jax.random.fold_in(key, i))

    @property
    def stacks(self) -> dict[str, Array]:
        """The stacked arrays, which are the pytree's leaves."""
        return dict(self._stacks)

    def __call__(
        self,
        ids: Mapping[str, ArrayLike],
        *,
        lengths: Mapping[str, ArrayLike] | None = None,
        weights: Mapping[str, ArrayLike] | None = None,
    ) -> dict[str, Array]:
        """Look features up, and pool each with its combiner.

        Args:
            ids: Integers for any of the features: `(batch,)` for one id an example, or
                `(batch, length)` for bags of one length.
            lengths: For each ragged feature, the number of ids in each bag, as in `bag`. Its ids
                are then one list. On a mesh, give each device its own list: ids of shape
                `(devices, capacity)` and lengths of shape `(devices, batch // devices)`.
            weights: For each weighted feature, a factor for each id.

        Returns:
            For each feature in `ids`, an array of shape `(batch, width)` in its table's dtype. With
            no combiner, the shape is `(*ids.shape, width)`.

        Raises:
            TypeError: If ids are not integers.
            ValueError: If a feature is unknown, or its shapes or lengths do not fit together.
                Traced lengths that do not fit read as NaN, unless the mode is `"error"`.
        """
        features, mode = dict(self._layout.features), self._layout.mode
        lengths, weights = lengths or {}, weights or {}
        _check_names("ids", ids, features, "the features")
        _check_names("lengths", lengths, ids, "the features in ids")
        _check_names("weights", weights, ids, "the features in ids")
        outs: dict[str, Array] = {}
        for stack in self._layout.stacks:
            tables = dict(stack.tables)
            inputs = [
                Input(name, feature, ids[name], lengths.get(name), weights.get(name))
                for name, feature in features.items()
                if name in ids and feature.table in tables
            ]
            outs |= read_stack(stack, self._array(stack), make_requests(inputs, stack, mode), mode)
        return {name: outs[name] for name in ids}

    def labels(self) -> Tables:
        """Label each stack with its tables' `optimizer`.

        Returns:
            A tree of this structure with strings for leaves, for `optim.partition`.
        """
        return self._replace({stack.name: stack.optimizer for stack in self._layout.stacks})

    def table(self, name: str) -> Float[Array, "rows width"]:
        """Copy one table out of its stack, for example to `quantize` it.

        Args:
            name: The table's name.

        Returns:
            Its rows, in the order of their ids. On a mesh, every device gets all of them.

        Raises:
            ValueError: If there is no such table.
        """
        stack = self._stack_of(name)
        return gather(self._array(stack), _positions(stack, name))

    def with_table(self, name: str, values: Float[ArrayLike, "rows width"]) -> Tables:
        """Replace one table, for example with pretrained rows.

        Args:
            name: The table's name.
            values: Its new rows, which are cast to its dtype.

        Returns:
            A new `Tables`. This one is not changed.

        Raises:
            ValueError: If there is no such table, or `values` has another shape.
        """
        stack = self._stack_of(name)
        return self._replace(
            self._stacks | {stack.name: _put(stack, self._array(stack), name, values)}
        )

    def resize(
        self,
        name: str,
        rows: int,
        *,
        key: PRNGKeyArray | None = None,
        init: Callable[..., Array] | None = None,
    ) -> Tables:
        """Give one table more rows. `Optimizer.resize` does the same for an optimiser's state.

        Args:
            name: The table's name.
            rows: Its new number of rows.
            key: The random key for the new rows. By default it follows from `name` and `rows`.
            init: Their initialiser, as in `TableSpec`, and with the same default.

        Returns:
            A new `Tables`, laid out as one that is built with the larger size. Every old id reads
            what it did.

        Raises:
            ValueError: If there is no such table, or it has more rows than `rows`.
        """
        layout, (_, before) = self._layout, self._stack_of(name).span(name)
        specs = layout.specs()
        specs[name] = dataclasses.replace(specs[name], rows=rows, init=init)
        if rows < before:
            raise ValueError(
                f"Tables: the table {name!r} has {before:,} rows, and cannot shrink to {rows:,}. "
                "Build new Tables, and move the rows to keep with table and with_table."
            )
        if key is None:
            key = jax.random.key(zlib.crc32(f"{name} {rows}".encode()) >> 1)
        mesh, axis = self._placement()
        larger = Tables(
            specs,
            dict(layout.features),
            key=key,
            mesh=mesh,
            axis=axis,
            mode=layout.mode,
            shard_above=layout.shard_above,
            stripes=next((s.stripes for s in layout.stacks if s.stripes), layout.stripes),
        )
        return with_rows_of(larger, self)

    def __repr__(self) -> str:
        tables = {stack.name: [name for name, _ in stack.tables] for stack in self._layout.stacks}
        return f"Tables({tables}, features={[name for name, _ in self._layout.features]})"

    def tree_flatten_with_keys(self) -> tuple[Any, _Layout]:
        """JAX's pytree protocol: returns the named leaves and the static data."""
        return [(jax.tree_util.GetAttrKey("stacks"), self._stacks)], self._layout

    @classmethod
    def tree_unflatten(cls, static: _Layout, children: Sequence[dict[str, Any]]) -> Tables:
        """JAX's pytree protocol: returns the `Tables` with these `static` data and `children`."""
        tables = object.__new__(cls)
        tables._layout, (tables._stacks,) = static, children
        return tables

    def _replace(self, stacks: dict[str, Any]) -> Tables:
        return self.tree_unflatten(self._layout, [stacks])

    def _placement(self) -> tuple[Any, Hashable]:
        """The mesh that the stacks are on, and the axes that split the rows of the sharded ones."""
        shardings = [getattr(array, "sharding", None) for array in self._stacks.values()]
        named = [sharding for sharding in shardings if isinstance(sharding, NamedSharding)]
        axes = [sharding.spec[0] for sharding in named if any(sharding.spec[:1])]
        return named[0].mesh if named else None, axes[0] if axes else None

    def _array(self, stack: Stack) -> Array:
        return jnp.asarray(self._stacks[stack.name])

    def _stack_of(self, table: str) -> Stack:
        stacks = {name: stack for stack in self._layout.stacks for name, _ in stack.tables}
        if table not in stacks:
            raise ValueError(
                f"Tables: there is no table {table!r}. The tables are {sorted(stacks)}."
            )
        return stacks[table]


def with_rows_of(larger: Tables, smaller: Tables) -> Tables:
    """`larger` with the rows of `smaller` at the start of each table. Both may be slots of a state."""
    stacks = larger.stacks
    for stack in larger._layout.stacks:
        if stack in smaller._layout.stacks:
            stacks[stack.name] = smaller._stacks[stack.name]
        # A state has no rows for a stack that its optimiser does not train.
        elif getattr(stacks[stack.name], "shape", ())[:1] == (stack.num_rows,):
            for name, _ in stack.tables:
                rows = smaller.table(name)
                ids = _positions(stack, name)[: len(rows)]
                stacks[stack.name] = set_rows(stacks[stack.name], ids, rows)
    return larger._replace(stacks)


def _checked_features(
    tables: Mapping[str, TableSpec], features: Mapping[str, Feature | str] | None
) -> tuple[tuple[str, Feature], ...]:
    if not isinstance(tables, Mapping):
        raise TypeError(
            f"Tables: tables must be a dict from names to TableSpecs, but is {tables!r}."
        )
    for name, spec in tables.items():
        if not isinstance(name, str) or not isinstance(spec, TableSpec):
            raise TypeError(
                f"Tables: tables[{name!r}] is {spec!r}. Give each table a string for a name, and a "
                "TableSpec(rows, width)."
            )
    checked = {}
    for name, given in ({name: name for name in tables} if features is None else features).items():
        checked[name] = feature = Feature(given) if isinstance(given, str) else given
        if not isinstance(feature, Feature):
            raise TypeError(
                f"Tables: features[{name!r}] must be a Feature or a table's name, but is {given!r}."
            )
        if feature.table not in tables:
            raise ValueError(
                f"Tables: features[{name!r}] reads the table {feature.table!r}, but the tables are "
                f"{sorted(tables)}. Add that table, or correct the name."
            )
    return tuple(sorted(checked.items()))


def _check_names(
    argument: str, given: Mapping[str, Any], known: Collection[str], what: str
) -> None:
    if not isinstance(given, Mapping):
        raise TypeError(
            f"Tables: {argument} must be a dict by feature name, but is a {type(given).__name__}."
        )
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"Tables: {argument} has {unknown[0]!r}, but {what} are {sorted(known)}.")


def _sharding(stack: Stack, mesh: Mesh | AbstractMesh, axis: Hashable) -> NamedSharding | None:
    axes = mesh.axis_names if axis is None else axis_names(axis)
    if not set(axes) <= set(mesh.axis_names):
        raise ValueError(
            f"Tables: axis is {axis!r}, but the mesh has the axes {mesh.axis_names}. "
            "Pass mesh=, or call jax.set_mesh first."
        )
    if mesh.empty:
        return None
    devices = math.prod(mesh.shape[name] for name in axes)
    if stack.stripes and stack.stripes % devices:
        raise ValueError(
            f"Tables: stripes is {stack.stripes}, which {devices} devices cannot share evenly. "
            f"Pass a multiple of {devices}, and the same one whenever you load their checkpoint."
        )
    return NamedSharding(mesh, PartitionSpec(axes) if stack.stripes else PartitionSpec())


def _initial(
    stack: Stack, specs: Mapping[str, TableSpec], sharding: NamedSharding | None, key: PRNGKeyArray
) -> Array:
    """The stack's first values. They are the same on any mesh, and each device draws its own."""
    first, *keys = jax.random.split(key, 1 + len(specs))
    typed = None
    if sharding is not None and sharding.mesh.are_all_axes_explicit:
        typed = NamedSharding(sharding.mesh.abstract_mesh, sharding.spec)
    shape = stack.num_rows, stack.width
    array = jax.random.normal(first, shape, stack.dtype, out_sharding=typed) * stack.width**-0.5
    for (name, spec), key in zip(specs.items(), keys, strict=True):
        if spec.init is not None:
            array = _put(stack, array, name, spec.init(key, (spec.rows, spec.width), array.dtype))
    return array


def _positions(stack: Stack, table: str) -> Array:
    first, rows = stack.span(table)
    return stack.position(jnp.arange(first, first + rows, dtype=jnp.int32))


def _put(stack: Stack, array: Array, table: str, values: ArrayLike) -> Array:
    values, shape = jnp.asarray(values), (stack.span(table)[1], *array.shape[1:])
    if values.shape != shape:
        raise ValueError(
            f"Tables: the table {table!r} has shape {shape}, but its values have {values.shape}. "
            "Pass one row for each id."
        )
    return set_rows(array, _positions(stack, table), values)
