"""Results in a file, saved as they finish."""

from ._reader import read_checkpoint
from ._sweep import Checkpoint, SaveError

__all__ = ["Checkpoint", "SaveError", "read_checkpoint"]
