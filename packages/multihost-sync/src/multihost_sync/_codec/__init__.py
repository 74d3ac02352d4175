"""Trees of host values to bytes and back, bit for bit and without pickle."""

from ._decode import decode, to_device, to_keys
from ._encode import check_readable, check_whole, encode, is_key
from ._fingerprint import fingerprint
from ._format import Payload, PyTree
from ._names import classes, label, namespace_of, public_name
from ._outline import Entry, jax_arrays, outline

__all__ = [
    "Entry",
    "Payload",
    "PyTree",
    "check_readable",
    "check_whole",
    "classes",
    "decode",
    "encode",
    "fingerprint",
    "is_key",
    "jax_arrays",
    "label",
    "namespace_of",
    "public_name",
    "outline",
    "to_device",
    "to_keys",
]
