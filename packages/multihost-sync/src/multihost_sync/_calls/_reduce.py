"""`all_reduce`: one host folds the values in host order, so all get the same bits."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._codec import PyTree, check_whole, decode, encode, is_key, to_device
from .._errors import LeafError, ValuesDiffer
from .._protocol._call import EVERYONE, BadArgument, Call, Messages
from ._compare import find_layout_mismatch
from ._scalars import PYTHON_NUMBERS, common_dtype, is_numeric, is_scalar, to_python

Op = str | Callable[[Any, Any], Any]

_ON_ARRAYS: dict[str, Any] = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "any": np.logical_or,
    "all": np.logical_and,
}
# Python's own arithmetic, in which ints are exact. Like NumPy's, min and max keep a NaN.
_ON_NUMBERS: dict[str, Any] = {
    "sum": operator.add,
    "mean": operator.add,
    "prod": operator.mul,
    "min": lambda a, b: b if b < a or b != b else a,
    "max": lambda a, b: b if b > a or b != b else a,
    "any": operator.or_,
    "all": operator.and_,
}
_MAY_WRAP: dict[Any, tuple[Op, ...]] = {
    np.add: ("sum", "mean", operator.add, np.add, jnp.add),
    np.multiply: ("prod", operator.mul, np.multiply, jnp.multiply),
}


def all_reduce(call: Call, value: PyTree, op: Op) -> Any:
    root, me = call.group.hosts[0], call.node.host
    pairs: list[Any] = []
    treedef: Any = None
    mine: dict[str, Any] = {}
    outcome: list[Any] = []

    def offer() -> Messages:
        nonlocal pairs, treedef
        if not callable(op) and not (isinstance(op, str) and op in _ON_ARRAYS):
            raise BadArgument(
                f"op must be one of {', '.join(map(repr, _ON_ARRAYS))} or a function of two "
                f"leaves, got {op!r}."
            )
        if (getattr(op, "__module__", None) or "").partition(".")[0] == "jax":
            jax.devices()  # only the root calls `op`, but a backend starts on all hosts or none
        pairs, treedef = jax.tree.flatten_with_path(value)
        for path, leaf in pairs:
            name = jax.tree_util.keystr(path)
            mine[name] = _on_host(leaf, name, numeric=not callable(op))
        return {} if me == root else {root: encode(mine)}

    def fold() -> Messages:
        if me != root:
            return {}
        try:
            outcome.extend(_fold({**offers, me: mine}, op))
        except OverflowError as error:  # ours, or NumPy's or Python's own
            outcome.extend([[], str(error), []])
        return {EVERYONE: encode(outcome)}

    offers = call.exchange(offer, decode)
    odd, result, mixed = call.exchange(fold, decode).get(root, outcome)
    if odd:
        raise call.shared(ValuesDiffer(odd, f"{call.signature}: {result}"))
    if isinstance(result, str):
        raise call.shared(OverflowError(f"{call.signature}: {result}"))
    leaves = []
    for (_, old), name in zip(pairs, mine, strict=True):
        new = result[name]
        if isinstance(old, jax.Array) and _is_array(new):
            # A scalar that had to be widened stays NumPy's, so that all hosts keep the same bits.
            new = to_device(np.asarray(new)) if name in mixed else _to_jax(new)
        leaves.append(new)
    return treedef.unflatten(leaves)


def _to_jax(array: np.ndarray | np.generic) -> Any:
    """Floats may round to JAX's dtype. Integers that would wrap in it stay NumPy's."""
    narrow = np.asarray(array).astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    wraps = array.dtype.kind in "iu" and not np.array_equal(narrow, array)
    return array if wraps else to_device(narrow)


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray | np.generic)


def _on_host(leaf: PyTree, name: str, *, numeric: bool) -> Any:
    if isinstance(leaf, jax.Array):
        check_whole(leaf, name)
        if not is_key(leaf):
            leaf = np.asarray(leaf)
    if isinstance(leaf, np.ndarray) and hasattr(leaf, "mask"):  # the root would ignore its own mask
        raise LeafError("is a masked array, which cannot be combined. Use its filled().", name)
    if numeric and not is_numeric(leaf):
        raise LeafError(f"is {_kind(leaf)}, not a number or a numeric array.", name)
    return leaf


def _kind(leaf: PyTree) -> str:
    if _is_array(leaf):
        return f"{leaf.dtype}{list(leaf.shape)}"
    return "a Python number" if type(leaf) in PYTHON_NUMBERS else f"a {type(leaf).__name__}"


def _fold(offers: dict[int, dict[str, Any]], op: Op) -> tuple[list[int], Any, list[str]]:
    """Returns ([], the results by path, the paths of the scalars whose types were mixed).

    If the trees do not fit together, it returns (the odd hosts, the reason, []).
    """
    hosts = sorted(offers)
    kinds = {
        host: {name: "a leaf" if callable(op) else _kind(leaf) for name, leaf in offer.items()}
        for host, offer in offers.items()
    }
    mixed = [
        name
        for name, kind in kinds[hosts[0]].items()
        if any(kinds[host].get(name) != kind for host in hosts)
        and all(is_scalar(offers[host].get(name)) for host in hosts)
    ]
    for host in hosts:
        kinds[host].update(dict.fromkeys(mixed, "a scalar"))
    if mismatch := find_layout_mismatch(kinds):
        return *mismatch, []
    results = {}
    for name in offers[hosts[0]]:
        leaves = [offers[host][name] for host in hosts]
        if name in mixed:
            results[name] = _combine_mixed(leaves, op)
        else:
            results[name] = _combine(leaves, op)
            _check_overflow(name, leaves, results[name], op)
    return [], results, mixed


def _wrapping_ufunc(op: Op) -> Any:
    return next((ufunc for ufunc, ops in _MAY_WRAP.items() if op in ops), None)


def _check_overflow(name: str, leaves: list[Any], result: Any, op: Op) -> None:
    """Raise if an integer sum or product has wrapped.

    Wrapping arithmetic gives the true result whenever that fits, whatever happens on the way. If it
    does not fit, the two differ by a multiple of the dtype's range, which an estimate in floats
    shows plainly.
    """
    arithmetic = _wrapping_ufunc(op)
    dtype: Any = getattr(result, "dtype", None)
    if arithmetic is None or dtype is None or not jnp.issubdtype(dtype, np.integer):
        return
    leaves = list(map(np.asarray, leaves))  # a function as `op` may get leaves of several types
    with np.errstate(all="ignore"):
        estimate = functools.reduce(arithmetic, (leaf.astype(np.float64) for leaf in leaves))
        if op == "mean":  # of a timedelta64, which is summed as an integer
            result = functools.reduce(np.add, leaves)
        bits = 64 if dtype.kind == "m" else jnp.iinfo(dtype).bits
        wrapped = np.abs(estimate - np.asarray(result).astype(np.float64)) > 2.0 ** (bits - 1)
    for leaf in leaves:
        if leaf.dtype.kind == "m":
            wrapped &= ~np.isnat(leaf)
    if wrapped.any():
        index = np.unravel_index(np.argmax(wrapped), np.shape(wrapped))
        place = str(list(map(int, index))) if index else ""
        raise OverflowError(
            f"value{name}{place} comes to {estimate[index]:.12g}, which does not fit in {dtype}. "
            "Pass a Python int, which is exact, or a NumPy array of a wider dtype."
        )


def _combine_mixed(leaves: list[Any], op: Op) -> Any:
    """Combine scalars of different types in Python's arithmetic, and round once at the end."""
    total = _combine(list(map(to_python, leaves)), op)
    dtype = np.dtype(bool) if op in ("any", "all") else common_dtype(leaves, [total])
    return np.asarray(total, dtype)[()]


def _combine(leaves: list[Any], op: Op) -> Any:
    if callable(op):
        with np.errstate(over="ignore" if _wrapping_ufunc(op) else None):  # it is checked later
            return functools.reduce(op, leaves)
    if not _is_array(leaves[0]):
        if op in ("any", "all"):
            leaves = list(map(bool, leaves))
        elif op in ("sum", "prod"):
            leaves = [int(leaf) if type(leaf) is bool else leaf for leaf in leaves]
        total = functools.reduce(_ON_NUMBERS[op], leaves)
        return total / len(leaves) if op == "mean" else total
    working, final = _dtypes(leaves[0].dtype, op)
    total = np.array(leaves[0], working)
    with np.errstate(all="ignore"):  # a warning would appear on one host only
        for leaf in leaves[1:]:
            _ON_ARRAYS[op](total, leaf.astype(working, copy=False), out=total)
        if op == "mean":
            total /= len(leaves)
        total = total.astype(final, copy=False)
    return total if isinstance(leaves[0], np.ndarray) else total[()]


def _dtypes(dtype: np.dtype, op: str) -> tuple[Any, Any]:
    """The dtype to accumulate in, and that of the result."""
    if op in ("any", "all"):
        return bool, bool
    if jnp.issubdtype(dtype, np.inexact):
        return (np.float32 if dtype.itemsize < 4 else dtype), dtype
    if op == "mean" and dtype.kind != "m":  # a timedelta64 keeps its unit
        return np.float64, np.float64
    return (np.int64, np.int64) if op == "sum" and dtype.kind == "b" else (dtype, dtype)
