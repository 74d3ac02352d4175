"""What a function depends on. One walk tells what workers need, and what a saved result rests on."""

from ._contents import ATOMS, Contents, Unreadable, closure_of, encode
from ._generators import Guarded, Own, Repeats, generators_in, share_generators
from ._modules import is_importable, is_users, is_users_file, lookup, name_of, qualified_name
from ._walk import Part, Piece, Skim, Walk, key_token

__all__ = [
    "ATOMS",
    "Contents",
    "Guarded",
    "Own",
    "Part",
    "Piece",
    "Repeats",
    "Skim",
    "Unreadable",
    "Walk",
    "closure_of",
    "encode",
    "generators_in",
    "is_importable",
    "is_users",
    "is_users_file",
    "key_token",
    "lookup",
    "name_of",
    "qualified_name",
    "share_generators",
]
