"""Reading a checkpoint from outside its sweep."""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

from .._errors import describe, warn_caller
from .._shipping import loads_portable
from . import _old
from ._records import Index, Refusal, Trial


def read_checkpoint(path: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """Read the trials that a checkpoint holds so far. Its sweep may still be running.

    It never writes. Results are pickles, so read only files that you trust. An instance of a class that
    this program lacks, such as one from the sweep's script, becomes a namespace with the same
    attributes.

    >>> import tempfile
    >>> from parallel_dispatch import parallel_map
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = f"{folder}/sweep.db"
    ...     _ = parallel_map(abs, backend="serial", checkpoint=path)([-1, -2])
    ...     [(row["item"], row["result"], row["error"]) for row in read_checkpoint(path)]
    [(-1, 1, None), (-2, 2, None)]

    Args:
        path: the file that was given as `checkpoint=`.

    Returns:
        One dict for each trial and version, ordered by index, which `pandas.DataFrame` takes as it
        is. Its keys:

        - `index`: the item's position in the call that ran it.
        - `item`: the item, or a tuple if several arguments are mapped. An item of over 16 kB is
          given as a short text.
        - `result`: what the function returned, or None if it failed.
        - `seconds`: how long the item took, or None if its worker died.
        - `finished`: when it ended, as a `datetime` in UTC.
        - `error`, `traceback`: the texts of its failure, or None.
        - `version`: which state of the code and its captured values made it. They count from 1, in
          the order in which they first saved a trial.

        A file of format 1 has only `index`, `result` and `version`, and None for the rest.

    Raises:
        FileNotFoundError: there is no such file.
        ValueError: the file is not a checkpoint, or a later release wrote it.
    """
    path = os.path.abspath(os.path.expanduser(path))
    if not os.path.isfile(path):
        raise FileNotFoundError(f"read_checkpoint: there is no file at path={path!r}.")
    rows, numbers, is_damaged = [], dict[bytes, int](), False
    try:
        for found in _old.read_trials(path) if _old.is_old(path) else _read_trials(path):
            if found is None:
                is_damaged = True
                continue
            trial, load = found
            version = numbers.setdefault(trial.version, len(numbers) + 1)
            rows.append(_row(trial, load) | {"version": version})
    except Refusal as error:
        raise ValueError(
            f"read_checkpoint: path={path!r} cannot be read as a checkpoint: it {error}."
        ) from error.__cause__
    if is_damaged:
        warn_caller(RuntimeWarning(f"{path!r} is damaged. Only its sound rows are given."))
    return sorted(rows, key=lambda row: row["index"])


def _read_trials(path: str) -> Iterator[tuple[Trial, Callable[[], object]] | None]:
    """Each trial, oldest first, with a function that loads its result. None stands for damage."""
    with open(path, "rb") as file:
        index = Index.read(file)
        if not all(gap.is_last for gap in index.gaps.values()):
            yield None
        trials = [saved for versions in index.trials.values() for saved in versions]
        for saved in sorted(trials, key=lambda saved: saved.offset):
            yield saved.trial, functools.partial(loads_portable, saved.read(file), stand_ins=True)


def _row(trial: Trial, load: Callable[[], object]) -> dict[str, Any]:
    item, result, error = trial.label or None, None, trial.error
    with contextlib.suppress(Exception):
        item = loads_portable(trial.item, stand_ins=True)
    if error is None:
        try:
            result = load()
        except Exception as cause:
            error = f"The result is saved, but cannot be loaded here: {describe(cause)}"
    finished = trial.finished and datetime.datetime.fromtimestamp(trial.finished, datetime.UTC)
    return {
        "index": trial.position,
        "item": item,
        "result": result,
        "seconds": trial.seconds,
        "finished": finished,
        "error": error,
        "traceback": trial.traceback or None,
    }
