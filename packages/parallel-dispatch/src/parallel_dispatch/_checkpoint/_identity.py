"""Which sweep a call is, which trial an item is, and which version of the program runs it.

Another sweep is refused. Another version is the same sweep after an edit, and `on_change` decides.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import os
import re
from collections.abc import Hashable, Mapping, Set
from typing import Any, NamedTuple

import jax
import numpy as np
from pytree_types import ConfigVar

from .._call import Call
from .._memmap import mapped_file
from .._reach import ATOMS, Contents, Part, Piece, Unreadable, Walk, encode, qualified_name
from .._run import Item
from ._records import Refusal

_LARGEST_FILE = 1 << 30  # bytes of a captured memmap that are read
_READS_ENVIRONMENT = {"environ", "environb", "getenv", "getenvb", "expandvars"}
# JAX options that say where and how fast results are computed, or what is checked and logged.
_NOT_FOR_RESULTS = re.compile(
    "platform|device|mock_|cross_host|backend|cache|log|debug|dump|traceback|check|explain|pprint"
    "|profil|pgle|guard|jax_cpu_|distributed|between_hosts|recoverab|location|source_file|warn"
)


def bound_inputs(f: object) -> Any:
    """The values that a partial, a bound method or a callable object adds to each call."""
    if isinstance(f, functools.partial):
        return bound_inputs(f.func), f.args, f.keywords
    wrapped = getattr(f, "__wrapped__", None)
    if wrapped is not None and not inspect.ismethod(f):  # as in jax.jit(functools.partial(...))
        return bound_inputs(wrapped)
    return getattr(f, "__self__", None) if hasattr(f, "__name__") else f


def identify_sweep(call: Call) -> dict[str, str]:
    """The function's name, and digests of the call's data. Code in those counts only by name."""
    walk = Walk()
    digests = [walk.digest((sorted(call.argnums), call.options.key), as_argument=True)]
    for position, value in [*call.unmapped(), (None, bound_inputs(call.f))]:
        digests.append(_as_argument(walk, call, position, value, whole=False).digest)
    return {
        "function": qualified_name(call.f),
        "inputs": hashlib.sha256(b"".join(sorted(digests))).hexdigest(),
        "checkpoint_version": walk.digest(call.options.checkpoint_version, as_argument=True).hex(),
    }


def check_sweep(saved: Mapping[str, str], sweep: Mapping[str, str], advice: str = "") -> None:
    """Refuse another sweep. What was damaged can be done without, as each trial's id covers it."""
    if changed := [name for name in sweep if saved.get(name, sweep[name]) != sweep[name]]:
        was = f" (it was {saved['function']})" if "function" in changed else ""
        advice = advice if changed == ["inputs"] else ""
        raise Refusal(f"holds another sweep: it differs in {' and '.join(changed)}{was}{advice}")


def _as_argument(
    walk: Walk, call: Call, position: int | str | None, value: Any, whole: bool
) -> Part:
    try:
        return walk.of((position, value), whole=whole, as_argument=True)
    except Unreadable as error:
        name = "the values bound to the function" if position is None else call.name(position)
        raise TypeError(
            f"checkpoint= cannot take a digest of {name}: {error}.\n"
            "Pass plain data, or let the function close over this value."
        ) from error


class Version(NamedTuple):
    """A digest of each thing that a result rests on, by name."""

    id: bytes
    digests: dict[str, bytes]
    pieces: dict[str, Piece]  # the values behind them, which are never stored


def differences(
    digests: Mapping[str, bytes], saved: Mapping[str, bytes], ignored: Set[str]
) -> list[str]:
    """The names whose digests differ between two versions.

    A name that only one side has is left out. Whatever leads to it has changed too, and is named
    unless the sweep itself changed it, as when it fills a cache.
    """
    return [name for name, x in digests.items() if saved.get(name, x) != x and name not in ignored]


def summarise(names: list[str]) -> str:
    """A few of the names of changed pieces, for a message."""
    shown = list(dict.fromkeys(re.sub(r"\[#\w+\]", "[...]", name) for name in names))
    return ", ".join(shown[:5]) + (f" and {len(shown) - 5} more" if len(shown) > 5 else "")


class _VersionWalk(Walk):
    imports_modules = True

    def take_apart(self, value: Any) -> Contents:
        is_huge = isinstance(value, np.ndarray) and value.nbytes > _LARGEST_FILE
        file = mapped_file(value) if is_huge else None
        if file is not None and os.path.exists(path := str(file.filename)):
            start = file.offset + value.ctypes.data - file.ctypes.data
            layout = start, value.shape, value.strides, value.dtype
            return Contents("mapped file", [path, os.stat(path).st_mtime_ns, layout])
        return super().take_apart(value)


class Program:
    """A call's function and shared arguments as they are now, with what its items reach."""

    def __init__(self, call: Call) -> None:
        self._call, self._walk = call, _VersionWalk()
        function, shared = self._walk.of(call.f), self._walk.of(call.shared[:2])
        self._roots = [function, shared]
        self._environment = dict(os.environ)
        config = jax.config.values
        settings = {name: config[name] for name in config if not _NOT_FOR_RESULTS.search(name)}
        settings["the ConfigVar settings"] = sorted(ConfigVar.active(), key=lambda x: x.name)
        self._digests = {name: self._walk.digest(x) for name, x in settings.items()}
        self._digests["what wraps the function"] = function.digest
        # Their data identify the sweep. A function can also tell what that comparison leaves out.
        self._digests["the order or types in the shared arguments"] = shared.digest
        self._versions: dict[Hashable, Version] = {}
        self.version = self._version_with([])

    def identify(self, item: Item) -> tuple[bytes, Version]:
        """Bytes that tell an item from others, and the version with what that item reaches."""
        if len(item) == 1 and type(item[0]) in ATOMS:
            return encode(item[0]), self.version
        parts = []
        for position, value in zip(self._call.argnums, item, strict=True):
            unread = len(self._walk.unread)
            parts.append(self._walk.of((position, value), whole=True))
            if len(self._walk.unread) > unread:  # an error, unless its pickle does without that
                del self._walk.unread[unread:]
                parts.append(_as_argument(self._walk, self._call, position, value, whole=True))
        return b"#" + b"".join(sorted(part.digest for part in parts)), self._version_with(parts)

    def changed(self) -> set[str]:
        """The names of the values that have changed since they were read."""
        return self._walk.changed()

    def _version_with(self, items: list[Part]) -> Version:
        needs = tuple(dict.fromkeys(needed for item in items for needed in item.needs))
        key = needs, frozenset(self._about_environment(items))
        if key not in self._versions:
            parts = self._walk.reach([*(x for root in self._roots for x in root.needs), *needs])
            pieces = {name: piece for part in parts for name, piece in part.pieces.items()}
            digests = {name: piece.digest for name, piece in pieces.items()} | self._digests
            words = self._about_environment([*self._roots, *items, *parts])
            names = (
                [] if words.isdisjoint(_READS_ENVIRONMENT) else sorted(words - _READS_ENVIRONMENT)
            )
            for name in names:
                digests[f"${name}"] = self._walk.digest(self._environment[name])
            digests["which environment variables are set"] = self._walk.digest(names)
            version_id = hashlib.sha256(encode(sorted(digests.items()))).digest()[:16]
            self._versions[key] = Version(version_id, digests, pieces)
        return self._versions[key]

    def _about_environment(self, parts: list[Part]) -> set[str]:
        """The words in these parts that name an environment variable, or a way to read one."""
        words = [word for part in parts for word in part.words]
        words += [name for word in words if "$" in word for name in re.findall(r"\$\{?(\w+)", word)]
        return {word for word in words if word in self._environment or word in _READS_ENVIRONMENT}


class TrialIds:
    """Gives each item of one call its id. It must see all the items, in order."""

    def __init__(self, call: Call, sweep: Mapping[str, str]) -> None:
        self._has_key = call.options.key is not None
        self._sweep = hashlib.sha256(encode(sorted(sweep.items()))).digest()[:8]
        self._counts: dict[bytes, int] = {}

    def next(self, index: int, content: bytes) -> bytes:
        """The sweep, the item's content or a digest of that, and eight bytes of a number."""
        if len(content) >= 32:
            content = hashlib.sha256(content).digest()
        if self._has_key:
            number = index  # with the sweep's key, this determines the item's random key
        else:  # equal items are separate trials
            number = self._counts.get(content, 0)
            self._counts[content] = number + 1
        return self._sweep + content + number.to_bytes(8)
