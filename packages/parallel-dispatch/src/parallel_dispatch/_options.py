"""The options of a map, checked once."""

from __future__ import annotations

import dataclasses
import math
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np


@dataclasses.dataclass(frozen=True)
class Options:
    """The keyword arguments of `parallel_map`, which describes them."""

    map_argnums: int | Sequence[int] = 0
    backend: str = "processes"
    workers: int | None = None
    key: jax.Array | None = None
    retries: int = 1
    timeout: float | None = None
    on_error: str = "raise"
    checkpoint: str | os.PathLike[str] | None = None
    checkpoint_version: object = None
    on_change: str = "rerun"
    progress: bool | None = None
    gpu_per_worker: bool = False
    device_per_worker: bool = False
    resources: Mapping[str, float] | None = None
    start_timeout: float | None = None
    platform: str | None = None
    vectorize: bool | int = False
    ordered: bool = True  # only `parallel_imap` has it

    def __post_init__(self) -> None:
        argnums, resources = self.argnums, self.resources
        rules = {
            "map_argnums": (
                len(argnums) > 0 and all(map(_is_int, argnums)),
                "an int or a non-empty sequence of ints",
            ),
            "workers": (
                self.workers is None or (_is_int(self.workers) and self.workers >= 1),
                "at least 1, or None for all that are available",
            ),
            "key": (
                self.key is None or _is_one_key(self.key),
                "one random key, such as jax.random.key(0)",
            ),
            "retries": (_is_int(self.retries) and self.retries >= 0, "an int, 0 or more"),
            "timeout": (
                self.timeout is None or (_is_amount(self.timeout) and self.timeout > 0),
                "a positive number of seconds, or None",
            ),
            "on_error": (self.on_error in ("raise", "return"), '"raise" or "return"'),
            "checkpoint": (
                self.checkpoint is None
                or (isinstance(self.checkpoint, (str, os.PathLike)) and self.checkpoint != ""),
                "the path of a file, or None",
            ),
            "checkpoint_version": (
                self.checkpoint_version is None or self.checkpoint is not None,
                "None when there is no checkpoint",
            ),
            "on_change": (
                self.on_change in ("rerun", "keep", "raise"),
                '"rerun", "keep" or "raise"',
            ),
            "ordered": (self.ordered in (True, False), "True or False"),
            "progress": (self.progress in (None, True, False), "True, False or None"),
            "gpu_per_worker": (self.gpu_per_worker in (True, False), "True or False"),
            "device_per_worker": (self.device_per_worker in (True, False), "True or False"),
            "start_timeout": (
                self.start_timeout is None
                or (_is_amount(self.start_timeout) and self.start_timeout > 0),
                "a positive number of seconds, or None",
            ),
            "resources": (
                resources is None
                or (isinstance(resources, Mapping) and all(map(_is_amount, resources.values()))),
                'amounts by name, such as {"CPU": 2}',
            ),
            "vectorize": (
                isinstance(self.vectorize, bool)
                or (_is_int(self.vectorize) and self.vectorize > 0),
                "True, False or a batch size",
            ),
        }
        for name, (valid, expected) in rules.items():
            if not valid:
                raise ValueError(f"{name} must be {expected}, got {getattr(self, name)!r}.")

    @classmethod
    def of(cls, given: Mapping[str, Any], caller: str) -> Options:
        """The options from a `**options`, with Python's own error for a name that is not one."""
        if unknown := given.keys() - cls.__dataclass_fields__.keys():
            raise TypeError(f"{caller}() got an unexpected keyword argument {min(unknown)!r}")
        return cls(**given)

    @property
    def argnums(self) -> tuple[int, ...]:
        given = self.map_argnums
        return tuple(given) if isinstance(given, Sequence) else (given,)

    def is_set(self, name: str) -> bool:
        """Whether an option differs from its default."""
        return getattr(self, name) != getattr(Options, name)


def _is_int(x: object) -> bool:
    return isinstance(x, numbers.Integral) and not isinstance(x, bool)


def _is_amount(x: object) -> bool:
    return isinstance(x, numbers.Real) and 0 <= float(x) <= math.inf


def _is_one_key(x: object) -> bool:
    if not isinstance(x, (jax.Array, np.ndarray)):
        return False
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        return x.ndim == 0
    return x.ndim == 1 and x.dtype == np.uint32
