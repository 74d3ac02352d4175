"""Sending functions, arguments and results between processes."""

from ._code import Packer
from ._job import Job, pack_job, portable_config
from ._messages import (
    Pickled,
    PickledFailure,
    Reply,
    load_outcome,
    pack_chunk,
    pickle_failure,
    pickle_result,
    unpack_reply,
    with_state,
)
from ._pickler import LARGE, MappedArrays, Parcel, cached_function, jax_array, random_key
from ._portable import LocalCode, dump_without_code, dumps_portable, loads_portable
from ._runner import Runner, choose_platform, in_worker
from ._state import Place, Variables

__all__ = [
    # The caller's side of a worker
    "Job",
    "LARGE",
    "MappedArrays",
    "Packer",
    "Parcel",
    "Place",
    "Reply",
    "Variables",
    "pack_chunk",
    "pack_job",
    "portable_config",
    "with_state",
    "unpack_reply",
    # The worker's side
    "Runner",
    "choose_platform",
    "in_worker",
    # Values for another run of the same program
    "LocalCode",
    "Pickled",
    "PickledFailure",
    "dump_without_code",
    "dumps_portable",
    "load_outcome",
    "loads_portable",
    "pickle_failure",
    "pickle_result",
    # Constructors that old checkpoints call
    "cached_function",
    "jax_array",
    "random_key",
]
