"""What the hosts say to each other, and how values and errors are put into those messages."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Sequence, Sized
from typing import Any, NamedTuple

from .._call import Call
from .._errors import Failure, MapError
from .._reach import Skim, Walk, qualified_name
from .._shipping import (
    Pickled,
    PickledFailure,
    dumps_portable,
    load_outcome,
    loads_portable,
    pickle_failure,
    pickle_result,
)
from .._snapshots import is_passive

# Held from a call's `Hello` to its `Start`, which all calls exchange in the same groups.
GREETING = threading.Lock()
GOODBYE_SECONDS = 2.0  # for which a host that stops early waits to be heard


class Hello(NamedTuple):
    """To host 0, at the start of a call."""

    call: dict[str, object]  # from `describe_call`
    slots: int
    error: PickledFailure | None = None  # why this host cannot take part


class Start(NamedTuple):
    """From host 0: the name of the call's link, or why the call cannot go ahead."""

    link: str
    error: PickledFailure | None = None


class RunChunk(NamedTuple):
    """From host 0: items for one of this host's slots."""

    slot: int
    indices: Sequence[int]
    items: list[bytes | str]  # a pickle, or why there is none


class Recall(NamedTuple):
    """From host 0: give back this slot's waiting chunk. It is echoed if that had not started."""

    slot: int


class Progress(NamedTuple):
    """From host 0: this many more items have finished."""

    finished: int


class Results(NamedTuple):
    """From host 0: the next results, by index."""

    values: dict[int, Any]  # from `Codec.pack`


class End(NamedTuple):
    """From host 0: the call is over, with this error or with none."""

    error: PickledMapError | PickledFailure | None


class PickledMapError(NamedTuple):
    message: str
    position: int
    results: dict[int, Pickled]
    traceback: str
    cause: PickledFailure | None


def describe_call(call: Call) -> dict[str, object]:
    """What must be equal on all hosts, under names for a message."""
    options = call.options
    parts: dict[str, object] = {"key": options.key, **{call.name(i): x for i, x in call.unmapped()}}
    for position, value, by_axis in zip(call.argnums, call.mapped, call.by_axis, strict=True):
        # Reading another iterable would use it up, or run the user's code.
        if by_axis or (is_passive(value) and isinstance(value, Sized)):
            as_it_is = by_axis or isinstance(value, (set, frozenset))  # a set's order may differ
            parts[call.name(position)] = value if as_it_is else list(value)
    described: dict[str, object] = {
        "the function": qualified_name(call.f),
        "the number of items": call.length,
        "the positions of the arguments": (
            call.argnums,
            len(call.shared.args),
            sorted(call.shared.kwargs),
        ),
        "on_error": options.on_error,
        "whether it is parallel_imap": call.lazy,
    }
    for name, value in parts.items():
        with contextlib.suppress(Exception):  # an open file or a lock, which no host can compare
            described[name] = Walk().digest(value, as_argument=True)
    return described


class Codec:
    """Pickles one call's values for the other hosts, which run the same program."""

    def __init__(self, call: Call) -> None:
        # Each host defines its own copy of a class inside a function. Its instances must arrive as
        # instances of the receiver's copy, or results could not be compared or stacked.
        values = [call.f, *call.shared.args, *call.shared.kwargs.values()]
        values += [x[0] if isinstance(x, (list, tuple)) and x else x for x in call.mapped]
        skim = Skim()
        definitions = [part.read() for part in skim.reach([skim.of(values)]) if not part.place]
        named = [((x.__module__, x.__qualname__), x) for x in definitions if isinstance(x, type)]
        counts = collections.Counter(name for name, _ in named)
        self._local_code = {name: x for name, x in named if counts[name] == 1}

    def dumps(self, value: object) -> bytes:
        return dumps_portable(value, self._local_code)

    def loads(self, payload: bytes) -> Any:
        return loads_portable(payload, self._local_code)

    def pack(self, value: object) -> Pickled | PickledFailure | PickledMapError:
        """An item's result, its `Failure`, or the `MapError` that stands in its place."""
        if isinstance(value, Failure):
            return pickle_failure(value, self.dumps, self.loads)
        if type(value) is MapError:
            results = {i: pickle_result(x, self.dumps) for i, x in value.results.items()}
            cause = None if value.__cause__ is None else self.pack_exception(value.__cause__)
            return PickledMapError(str(value), value.index, results, value.traceback, cause)
        return pickle_result(value, self.dumps)

    def pack_exception(self, error: BaseException) -> PickledFailure:
        return pickle_failure(Failure.raised(error), self.dumps, self.loads)

    def unpack(self, packed: Pickled | PickledFailure | PickledMapError) -> Any:
        """The inverse of `pack`. A result that cannot be unpickled becomes a `Failure`."""
        if not isinstance(packed, PickledMapError):
            return load_outcome(packed, self.loads)
        results = {i: self.loads(x.payload) for i, x in packed.results.items()}
        error = MapError(packed.message, packed.position, results, packed.traceback)
        error.__cause__ = packed.cause and self.unpack_exception(packed.cause)
        return error

    def unpack_exception(self, packed: PickledFailure | PickledMapError) -> BaseException:
        value = self.unpack(packed)
        return value.error if isinstance(value, Failure) else value
