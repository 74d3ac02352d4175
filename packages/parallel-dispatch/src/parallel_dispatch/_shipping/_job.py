"""The job: all that a worker needs before it can run a call's items."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import sys
from typing import Any

import jax
import numpy as np
from pytree_types import ConfigVar

from .._call import Call
from .._errors import describe
from .._reach import Own, Skim, is_importable, is_users
from ._code import Packer
from ._pickler import Parcel
from ._reporting import ReportSettings
from ._state import State, Variables

# JAX options that say where the caller's own arrays live.
_NOT_FOR_WORKERS = re.compile(
    "platform|default_device|visible_devices|mock_|cross_host|xla_backend|backend_target"
)


@dataclasses.dataclass
class Job:
    """All that a worker needs for one call. Unpickling it runs none of the user's code."""

    jax_config: dict[str, Any]
    numpy_errors: dict[str, Any]
    reporting: ReportSettings
    sys_path: list[str]
    function: bytes  # its digest in `code`
    code: dict[bytes, Parcel]
    arrays: Parcel
    shared: Parcel
    state: State
    config_vars: Parcel
    argnums: tuple[int, ...]
    own_generators: Own | None
    keep_going: bool  # after an item fails
    is_timed: bool  # whether the caller wants each item's time
    takes_only_items: bool  # so the function can be called with no shared arguments to merge in


def portable_config() -> dict[str, Any]:
    """This thread's JAX options, but for those that mean nothing in another process."""
    return {name: x for name, x in jax.config.values.items() if not _NOT_FOR_WORKERS.search(name)}


def pack_job(call: Call, variables: Variables) -> tuple[Job, Packer, dict[str, float]]:
    """The job, what it refers to, and when each of its source files last changed."""
    packer = Packer(variables.mapped)
    try:
        function = packer.pack_code(call.f, share=True)
    except Exception as error:
        skim = Skim()
        used = [part for part in skim.reach([skim.of(call.f)]) if part.place]
        suspects = [(f"{x.label!r}, which the function uses,", x.read()) for x in used]
        raise TypeError(unpicklable(suspects[::-1], "the function", error)) from error
    try:
        shared = packer.pack_data(call.shared, share=True)
    except Exception as error:
        suspects = [(call.name(position), value) for position, value in call.unmapped()]
        raise TypeError(unpicklable(suspects, "an argument", error)) from error

    try:
        config_vars = packer.pack_data(list(ConfigVar.active().items()), share=True)
        variables.add(packer.callables)
        state = variables.pack(variables.digests, packer, share=True)
        arrays = packer.pack_arrays()
    except Exception as error:
        suspects = [(call.name(position), value) for position, value in call.unmapped()]
        raise TypeError(unpicklable(suspects, "a ConfigVar's value", error)) from error
    modules = {place.module for place in variables.digests}
    modules |= {getattr(x, "__module__", "") for x in packer.callables}
    stamps = {}
    for module in filter(is_users, modules):
        if module and is_importable(module):
            with contextlib.suppress(OSError):
                stamps[module] = os.path.getmtime(str(sys.modules[module].__file__))

    job = Job(
        portable_config(),
        {kind: how for kind, how in np.geterr().items() if how not in ("call", "log")},
        ReportSettings.current(),
        [os.path.abspath(entry) for entry in sys.path],
        function,
        packer.code,
        arrays,
        shared,
        state,
        config_vars,
        call.argnums,
        call.own_generators,
        call.options.on_error == "return",
        call.options.checkpoint is not None,
        not call.has_shared and call.argnums == tuple(sorted(call.argnums)),
    )
    return job, packer, stamps


def unpicklable(suspects: list[tuple[str, Any]], otherwise: str, error: Exception) -> str:
    """A message that names the first of the suspects that cannot be pickled."""

    def fails(value: object) -> bool:
        try:
            Packer().pack_code(value, share=True)
        except Exception:
            return True
        return False

    name = next((name for name, value in suspects if fails(value)), otherwise)
    return (
        f"Cannot pickle {name} for the workers ({describe(error)}).\n"
        'Create it inside the function, or use backend="threads".'
    )
