"""Checkpoints of formats 1 and 2: reading them, and converting them to format 3."""

from ._convert import VERSION, convert, read_trials, settle_version
from ._database import is_old
from ._identity import old_ids

__all__ = ["VERSION", "convert", "is_old", "old_ids", "read_trials", "settle_version"]
