"""What the protocol needs from a transport."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import ClassVar, NamedTuple

from .._system._process import Health
from .._system._store import Store
from ._frames import Frame, Received

RECEIVE_TIMEOUT = 0.02  # the longest that `receive` blocks, in seconds


@dataclasses.dataclass(frozen=True)
class TransportConfig:
    host: int
    size: int  # the number of hosts in the job
    store: Store
    coordinator: str
    key: bytes = dataclasses.field(repr=False)  # the job's secret
    address: str = ""
    encrypt: bool | None = None  # None means that nothing may leave this machine in clear


class Outage(NamedTuple):
    """A link from this host on which nothing has been acknowledged for a while."""

    seconds: float
    address: str  # of the receiver


class Transport(abc.ABC):
    """Moves frames between hosts. It is built on a background thread, and may use the store then.

    Attributes:
        outages: the links from this host that are down now, by receiver.
        listening: the (ip, port) pairs on which this host accepts connections.
    """

    encrypts: ClassVar[bool] = False
    outages: Mapping[int, Outage] = {}
    listening: Sequence[tuple[str, int]] = ()

    @abc.abstractmethod
    def __init__(self, config: TransportConfig) -> None: ...

    @abc.abstractmethod
    def send(self, host: int, frame: Frame, tag: Hashable = None) -> None:
        """Queue a frame, to be delivered exactly once unless `cancel` names its `tag` first.

        This never blocks, even if `host` has not joined. Any thread may call it.
        """

    def prepare(self, host: int) -> None:  # noqa: B027
        """Learn that a frame for `host` is coming, in time to connect. This never blocks."""

    @abc.abstractmethod
    def cancel(self, tags: Container[Hashable]) -> None:
        """Stop holding the undelivered frames with these tags. They may still arrive."""

    @abc.abstractmethod
    def receive(self, wait: bool) -> Received | None:
        """The next intact frame, waiting up to `RECEIVE_TIMEOUT` if `wait`.

        One thread calls this at a time.
        """

    @abc.abstractmethod
    def undelivered(self) -> list[int]:
        """The hosts that have joined, and may still lack a frame that only this host holds."""

    @abc.abstractmethod
    def probe(self, hosts: Sequence[int], timeout: float) -> dict[int, Health]:
        """How these hosts seem to be, leaving out those that have not joined. May use the store."""

    @abc.abstractmethod
    def close(self, timeout: float) -> None:
        """Deliver what is queued, for at most `timeout` seconds, and release everything."""
