"""Carry an optimiser's state over to tables that have grown."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from .._primitives.update import set_rows
from .._tables.tables import Tables, with_rows_of
from .record import attach, detach, has_record


def carry_over(fresh: PyTree, old: PyTree) -> PyTree:
    """The state `fresh`, of the larger tables, with all that the state `old` holds."""
    is_unit = lambda node: has_record(node) or isinstance(node, Tables)

    def one(path: KeyPath, new: PyTree, old: PyTree) -> PyTree:
        if has_record(new):
            (new, record), (old, old_record) = detach(new), detach(old)
            if record and old_record:
                _check_flushed(old_record.v1)
                record = record._replace(steps=old_record.steps)
            return attach(carry_over(new, old), record)
        if isinstance(new, Tables):
            return with_rows_of(new, old)
        if new.shape == np.shape(old):
            return old
        if new.shape[1:] != np.shape(old)[1:] or new.shape < np.shape(old):
            raise ValueError(
                f"resize: state{jax.tree_util.keystr(path)} has shape {np.shape(old)}, but these "
                f"params need {new.shape}. A table can only gain rows."
            )
        ids = jnp.arange(len(old), dtype=jnp.int32)
        return set_rows(new, ids, old) if new.dtype.kind not in "biu" else new.at[ids].set(old)

    return jax.tree.map_with_path(one, fresh, old, is_leaf=is_unit)


def _check_flushed(backlogs: PyTree) -> None:
    if any((backlog.stamps != backlog.now).any() for backlog in backlogs.values()):
        raise ValueError(
            "resize: some rows have missed steps, which would be lost. Call "
            "`params, state = opt.flush(params, state)` before you grow the tables."
        )
