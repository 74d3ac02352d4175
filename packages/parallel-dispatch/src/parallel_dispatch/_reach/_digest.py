"""The digest of a value that may be deep, may share its parts, and may hold itself."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ._contents import ATOMS, Contents, encode

# By id, each value that was met, which keeps the id in use, and its digest.
Seen = dict[int, tuple[object, bytes]]

_DEEPEST = 1_000_000  # only a value that makes up new members as it is read gets this far


class _Open(NamedTuple):
    """A value whose members are being read."""

    value: object
    contents: Contents
    members: Iterator[Any]
    digests: list[bytes]


def fold(root: object, take_apart: Callable[[Any], Contents], seen: Seen, words: set[str]) -> bytes:
    """Hash each value from the digests of its members. The strings on the way go to `words`."""
    stack = [_Open(None, Contents("root"), iter([root]), [])]
    while len(stack) < _DEEPEST:
        top = stack[-1]
        for value in top.members:
            if type(value) in ATOMS:
                top.digests.append(encode(value))
                if type(value) is str:
                    words.add(value)
            elif id(value) in seen:
                top.digests.append(seen[id(value)][1])
            else:
                seen[id(value)] = value, encode(("itself", len(stack)))
                contents = take_apart(value)
                stack.append(_Open(value, contents, iter(contents.members), []))
                break
        else:
            stack.pop()
            digests = top.digests if top.contents.is_ordered else sorted(top.digests)
            digest = b"#" + hashlib.sha256(b"".join([encode(top.contents.kind), *digests])).digest()
            if not stack:
                return digest[1:17]
            seen[id(top.value)] = top.value, digest
            stack[-1].digests.append(digest)
    raise ValueError(f"A {type(root).__name__} is nested more than {_DEEPEST:,} levels deep.")
