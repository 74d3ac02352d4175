"""Chunks of items on their way to a worker, and the replies on their way back."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from .._call import Call
from .._errors import Failure, describe
from .._run import Item
from ._code import Packer, originals, unpacker
from ._columns import PLAIN, pack_column
from ._job import unpicklable
from ._pickler import Parcel
from ._reporting import Report
from ._state import Place, State, assign


class Pickled(NamedTuple):
    """A result that is not simple. It has a pickle of its own, so that it can fail alone."""

    payload: bytes


class PickledFailure(NamedTuple):
    payload: bytes  # the exception, or empty if it cannot be pickled
    summary: str
    traceback: str


class Reply(NamedTuple):
    """A worker's message. It answers a request, unless it only carries reports."""

    values: Any = ()  # a list of simple values, `Pickled` and `PickledFailure`; or a packed column
    durations: Sequence[float] = ()
    seconds: float = 0.0
    reports: Sequence[Report] = ()
    is_answer: bool = True
    wastes_accelerator: bool = False
    has_unpacked: bool = True  # its chunk, with any state
    lacks: Sequence[Place] = ()  # so the request must be made again, with their values


def pack_chunk(call: Call, indices: Sequence[int], items: Sequence[Item], packer: Packer) -> bytes:
    """A chunk by columns if it can go so, or else a pickle or an error's text for each item."""

    def pack(item: Item) -> bytes | str:
        try:
            return packer.pack_data(item).payload
        except Exception as error:
            suspects = [(call.name(i), x) for i, x in zip(call.argnums, item, strict=True)]
            return unpicklable(suspects, "this item", error)

    def column(values: list[Any]) -> Iterable[Any] | None:
        if callable(values[0]) and all(x is values[0] for x in values):
            return _Repeated(packer.pack_data(values[0]), len(values))
        return pack_column(values)

    try:
        columns = [column([item[i] for item in items]) for i in range(len(call.argnums))]
    except Exception:  # a deleted JAX array, for instance, which should fail only its own item
        columns = [None]
    if all(x is not None for x in columns):
        return pickle.dumps((indices, columns, None, packer.code), 5)
    return pickle.dumps((indices, None, list(map(pack, items)), packer.code), 5)


@dataclasses.dataclass
class _Repeated:
    """A column of one function, as the tasks of an `Executor` often have."""

    parcel: Parcel
    count: int

    def __iter__(self) -> Iterator[Any]:
        return itertools.repeat(self.parcel.load(), self.count)


class _WithState(NamedTuple):
    chunk: bytes
    state: State
    code: dict[bytes, Parcel]


def with_state(chunk: bytes, state: State, packer: Packer) -> bytes:
    """A chunk, with variables that its items reach and that the job did not bring."""
    return pickle.dumps(_WithState(chunk, state, packer.code), 5)


def unpack_chunk(
    chunk: bytes, undo: contextlib.ExitStack
) -> tuple[Sequence[int], list[Item | bytes | str]]:
    """The indices and the items of a chunk. Its code goes to the unpacker, and its state is assigned."""
    message, extra = pickle.loads(chunk), None
    if isinstance(message, _WithState):
        message, extra = pickle.loads(message.chunk), message
    indices, columns, items, unpacker.parcels.maps[0] = message
    if extra:
        unpacker.parcels.maps[0].update(extra.code)
        assign(extra.state, undo)
    return indices, items if columns is None else list(zip(*columns, strict=True))


def unpack_reply(message: bytes, sent: Mapping[bytes, Any]) -> Reply:
    """A reply with a list of results and `Failure`s as its values. Delivers its reports too."""
    reply = pickle.loads(message)
    values = list(reply.values)
    if reply.reports or not PLAIN.issuperset(map(type, values)):
        with originals(sent):
            for report in reply.reports:
                report.deliver()
            values = list(map(_unpack_value, values))
    return reply._replace(values=values)


def _unpack_value(value: object) -> Any:
    if isinstance(value, Pickled | PickledFailure):
        return load_outcome(value, pickle.loads)
    return value


def load_outcome(packed: Pickled | PickledFailure, loads: Callable[[bytes], Any]) -> Any:
    """A result, or a `Failure` if the item failed or its result cannot be unpickled."""
    try:
        value = loads(packed.payload)
    except Exception as error:
        if isinstance(packed, Pickled):
            return Failure(error, f"has a result that cannot be unpickled: {describe(error)}")
        value = RuntimeError(packed.summary.removeprefix("raised "))
    return value if isinstance(packed, Pickled) else Failure(value, *packed[1:])


def pickle_result(result: object, dumps: Callable[[object], bytes]) -> Pickled:
    try:
        return Pickled(dumps(result))
    except jax.errors.JaxRuntimeError:  # the computation failed, and was only now waited for
        raise
    except Exception as error:
        raise TypeError(
            f"Cannot pickle the result, a {type(result).__name__} ({describe(error)}).\n"
            'Return plain data, or use backend="threads".'
        ) from error


def pickle_failure(
    failure: Failure, dumps: Callable[[object], bytes], loads: Callable[[bytes], Any]
) -> PickledFailure:
    error = failure.error
    # Pickle calls an exception's class with its `args`, which many `__init__`s do not accept.
    for candidate in (error, _WithoutInit(error)):
        with contextlib.suppress(Exception):
            payload = dumps(candidate)
            if describe(loads(payload)) == describe(error):
                return PickledFailure(payload, failure.summary, failure.traceback)
    return PickledFailure(b"", failure.summary, failure.traceback)


@dataclasses.dataclass
class _WithoutInit:
    """Unpickles as a copy of an exception, made without calling its `__init__`."""

    error: BaseException

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_exception, (type(self.error), self.error.args), vars(self.error)


def _new_exception(cls: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = cls.__new__(cls)
    error.args = args
    return error
