"""One map over cores, devices, hosts or a Ray cluster, which returns what the plain loop returns."""

from ._checkpoint import read_checkpoint
from ._errors import MapError, StaleCheckpointWarning
from ._executor import Executor
from ._map import parallel_imap, parallel_map, shutdown

__all__ = [
    "parallel_map",
    "parallel_imap",
    "Executor",
    "read_checkpoint",
    "shutdown",
    "MapError",
    "StaleCheckpointWarning",
]
