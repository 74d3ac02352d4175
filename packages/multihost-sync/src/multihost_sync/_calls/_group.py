"""`Group`, whose methods are the calls. The package's functions are those of the group `WORLD`."""

from __future__ import annotations

import operator
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from .._codec import Payload, PyTree, _exceptions, decode, encode, label
from .._errors import LeafError, name_hosts
from .._protocol._call import EVERYONE, BadArgument, Call, Messages
from .._protocol._node import Node
from .._protocol._tree import group_tree
from .._runtime._session import joined_node, process_count
from .._runtime._stacks import call_program
from .._settings import check_seconds
from . import _compare, _reduce

T = TypeVar("T")
_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Group:
    """The calls of this package, for one thread or for some of the hosts.

    Calls are numbered within their group, so groups never see each other's values. Two groups with
    the same name and hosts are the same group. Making one sends nothing.

    Every host of a group must make the same calls in the same order, outside `jit`. Hosts keep the
    index that `process_index()` gives them in the job.

    Args:
        name: any text. Give each thread that makes calls a group with a name of its own.
        hosts: the indices of the members. By default, all hosts. Only members may call the group.

    Raises:
        TypeError, ValueError: `name` is not a str, or `hosts` are not distinct indices.

    >>> Group("loader").all_gather({"step": 2**70})
    [{'step': 1180591620717411303424}]
    """

    def __init__(self, name: str, hosts: Iterable[int] | None = None) -> None:
        if not isinstance(name, str):
            raise TypeError(f"Group: name must be a str, got {name!r}. Try Group('a', [0, 1]).")
        self._name = name
        self._hosts: tuple[int, ...] | None = None
        if hosts is not None:
            try:
                self._hosts = tuple(sorted(map(operator.index, hosts)))
            except TypeError:
                raise TypeError(f"Group: hosts must be host indices, got {hosts!r}.") from None
            if not self._hosts or self._hosts[0] < 0 or len(set(self._hosts)) < len(self._hosts):
                raise ValueError(
                    f"Group: hosts must be one or more distinct indices from 0 up, got {hosts!r}."
                )

    @property
    def name(self) -> str:
        """The name that the group was given."""
        return self._name

    @property
    def hosts(self) -> tuple[int, ...]:
        """The members, in increasing order."""
        return self._hosts or tuple(range(process_count()))

    def __repr__(self) -> str:
        return f"Group({self._name!r}, hosts={self._hosts})"

    def barrier(self, name: str = "", *, timeout: float | None = None) -> None:
        """Wait until every host has reached the barrier of this name. It does not wait for devices.

        Args:
            name: a label that must be the same on every host. It appears in errors.
            timeout: seconds to wait, or `math.inf`. By default, the one from `configure`.

        Raises:
            CallMismatch: the hosts made different calls.
            HostFailure: a host raised, died, froze or is late, or a link is down.
        """
        with self._call("barrier", name, timeout) as call:
            call.exchange(dict)

    def broadcast(
        self,
        value: PyTree = None,
        *,
        source: int | None = None,
        like: PyTree = None,
        name: str = "",
        timeout: float | None = None,
    ) -> Any:
        """Send one host's value to all hosts, bit for bit.

        Args:
            value: any pytree of host values. It is ignored on all hosts but `source`.
            source: the host that sends. By default, the group's lowest.
            like: a template for the pytree nodes and closures that cannot be found by name.
            name: a label that must be the same on every host. It appears in errors.
            timeout: seconds to wait, or `math.inf`. By default, the one from `configure`.

        Returns:
            The source's value.

        Raises:
            ValueError: `source` is not a member of the group.
            ValueNotSent: a host could not send or rebuild a value.
            CallMismatch: the hosts made different calls.
            HostFailure: a host raised, died, froze or is late, or a link is down.
        """
        with self._call("broadcast", name, timeout, source=source) as call:

            def messages() -> Messages:
                return {EVERYONE: encode(value)} if _is_me(call, "source", source) else {}

            return _only(call.exchange(messages, lambda data: decode(data, like)), value)

    def all_gather(
        self, value: PyTree, *, like: PyTree = None, name: str = "", timeout: float | None = None
    ) -> list[Any]:
        """Give every host the values of all hosts.

        Args:
            value: any pytree of host values. The hosts' values need not be alike.
            like: a template for the pytree nodes and closures that cannot be found by name.
            name: a label that must be the same on every host. It appears in errors.
            timeout: seconds to wait, or `math.inf`. By default, the one from `configure`.

        Returns:
            A list of the values, in host order.

        Raises:
            ValueNotSent: a host could not send or rebuild a value.
            CallMismatch: the hosts made different calls.
            HostFailure: a host raised, died, froze or is late, or a link is down.
        """
        with self._call("all_gather", name, timeout) as call:
            got = call.exchange(lambda: {EVERYONE: encode(value)}, lambda data: decode(data, like))
            return [got.get(host, value) for host in call.group.hosts]

    def gather(
        self,
        value: PyTree,
        *,
        target: int | None = None,
        like: PyTree = None,
        name: str = "",
        timeout: float | None = None,
    ) -> list[Any] | None:
        """Give one host the values of all hosts.

        Args:
            value: any pytree of host values. The hosts' values need not be alike.
            target: the host that receives. By default, the group's lowest.
            like: a template for the pytree nodes and closures that cannot be found by name.
            name: a label that must be the same on every host. It appears in errors.
            timeout: seconds to wait, or `math.inf`. By default, the one from `configure`.

        Returns:
            On `target`, a list of the values in host order. None on the other hosts.

        Raises:
            ValueError: `target` is not a member of the group.
            ValueNotSent: a host could not send or rebuild a value.
            CallMismatch: the hosts made different calls.
            HostFailure: a host raised, died, froze or is late, or a link is down.
        """
        with self._call("gather", name, timeout, target=target) as call:
            got = call.exchange(
                lambda: {_member(call, "target", target): encode(value)},
                lambda data: decode(data, like),
            )
            if not _is_me(call, "target", target):
                return None
            return [got.get(host, value) for host in call.group.hosts]

    def scatter(
        self,
        values: Sequence[PyTree] | PyTree = None,
        *,
        source: int | None = None,
        like: PyTree = None,
        name: str = "",
        timeout: float | None = None,
    ) -> Any:
        """Give each host one item of a list that one host has.

        Args:
            values: on `source`, a list, tuple or array with an item for each host, in host order.
                It is ignored on the other hosts.
            source: the host that sends. By default, the group's lowest.
            like: a template for the pytree nodes and closures that cannot be found by name.
            name: a label that must be the same on every host. It appears in errors.
            timeout: seconds to wait, or `math.inf`. By default, the one from `configure`.

        Returns:
            This host's item.

        Raises:
            ValueError: `source` is not a member of the group, or `values` has the wrong length.
            ValueNotSent: a host could not send or rebuild a value.
            CallMismatch: the hosts made different calls.
            HostFailure: a host raised, died, froze or is late, or a link is down.
        """
        with self._call("scatter", name, timeout, source=source) as call:
            hosts = call.group.hosts

            def messages() -> Messages:
                if not _is_me(call, "source", source):
                    return {}
                sized = isinstance(values, list | tuple | range) or getattr(values, "ndim", 0) > 0
                if not sized or len(values) != len(hosts):
                    got = f"{len(values)} items" if sized else type(values).__name__
                    raise BadArgument(
                        f"values must be a list with one item for each of the {len(hosts)} hosts, "
                        f"got {got}."
                    )
                return {host: _encode_item(values, rank) for rank, host in enumerate(hosts)}

            got = call.exchange(messages, lambda data: decode(data, like))
            return _only(got, None) if got else values[call.group.rank]

    def all_reduce(
        self, value: PyTree, op: _reduce.Op = "sum", *, name: str = "", timeout: float | None = None
    ) -> Any:
        """Combine the hosts' trees leaf by leaf, in host order. Every host gets the same bits.

        Args:
            value: a pytree of numbers and arrays. An array must have one shape and dtype on all
                hosts. A scalar may be Python's on one host, and NumPy's or JAX's on another.
            op: "sum", "mean", "prod", "min", "max", "any", "all", or a function of two leaves.
            name: a label that must be the same on every host. It appears in errors.
            timeout: seconds to wait, or `math.inf`. By default, the one from `configure`.

        Returns:
            A tree with the structure of `value`.

        Raises:
            ValueError: `op` is none of those.
            OverflowError: a sum or product of integers does not fit in their dtype.
            ValuesDiffer: the hosts' trees do not fit together.
            ValueNotSent: a leaf is not numeric, or `op` raised.
            CallMismatch: the hosts made different calls.
            HostFailure: a host raised, died, froze or is late, or a link is down.

        >>> Group("metrics").all_reduce({"tokens": 1024, "loss": 0.5})
        {'loss': 0.5, 'tokens': 1024}
        """
        shown = label(op) if callable(op) else op
        with self._call("all_reduce", name, timeout, op=shown) as call:
            return _reduce.all_reduce(call, value, op)

    def assert_equal(self, tree: PyTree, name: str = "", *, timeout: float | None = None) -> None:
        """Check that all hosts have the same tree: the same structure, types, shapes and bits.

        Args:
            tree: any pytree of host values. For an array that is sharded over hosts, the copies of
                each shard are compared. A closure is compared by its code and what it holds.
            name: a label that must be the same on every host. It appears in errors.
            timeout: seconds to wait, or `math.inf`. By default, the one from `configure`.

        Raises:
            ValuesDiffer: on every host, naming the odd hosts, the path and the values.
            ValueNotSent: a leaf cannot be compared.
            CallMismatch: the hosts made different calls.
            HostFailure: a host raised, died, froze or is late, or a link is down.
        """
        with self._call("assert_equal", name, timeout) as call:
            _compare.assert_equal(call, tree)

    def assert_replicas_agree(
        self, tree: PyTree, name: str = "", *, timeout: float | None = None
    ) -> None:
        """Check that all copies of each shard have the same bits, on whichever devices they lie.

        Args:
            tree: a pytree. Only its JAX arrays are checked.
            name: a label that must be the same on every host. It appears in errors.
            timeout: seconds to wait, or `math.inf`. By default, the one from `configure`.

        Raises:
            ValuesDiffer: on every host, naming the odd hosts, the shard and the devices.
            ValueNotSent: an array is a tracer, or has been deleted.
            CallMismatch: the hosts made different calls.
            HostFailure: a host raised, died, froze or is late, or a link is down.
        """
        with self._call("assert_replicas_agree", name, timeout) as call:
            _compare.assert_replicas_agree(call, tree)

    def run_on_leader(
        self,
        fn: Callable[..., T],
        /,
        *args: Any,
        leader: int | None = None,
        like: PyTree = None,
        name: str = "",
        timeout: float | None = None,
        **kwargs: Any,
    ) -> T:
        """Once all hosts are here, run a function on one of them, and give all its outcome.

        Args:
            fn: the function. It is called as `fn(*args, **kwargs)`.
            *args: its positional arguments.
            leader: the host that runs it. By default, the group's lowest.
            like: a template for the pytree nodes and closures that cannot be found by name.
            name: a label that must be the same on every host. It appears in errors.
            timeout: seconds to wait for the hosts, and then again for `fn`, or `math.inf`. By
                default, the one from `configure`.
            **kwargs: its keyword arguments.

        Returns:
            The result of `fn`.

        Raises:
            Exception: whatever `fn` raised, on every host, with the leader's traceback as a note.
            ValueError: `fn` is not callable, or `leader` is not a member of the group.
            ValueNotSent: the result cannot be sent.
            CallMismatch: the hosts made different calls.
            HostFailure: a host raised, died, froze or is late, or a link is down.
        """
        with self._call("run_on_leader", name, timeout, leader=leader) as call:

            def check() -> Messages:
                if _is_me(call, "leader", leader) and not callable(fn):
                    raise BadArgument(f"fn must be a function, got {fn!r}. Pass it uncalled.")
                return {}

            call.exchange(check)
        # The result is a second call, so that a leader that takes too long is named as late.
        result: Any = None
        raised: BaseException | None = None
        if leads := _is_me(call, "leader", leader):
            try:
                result = call_program(fn, *args, **kwargs)
            except BaseException as error:
                raised = error
        with self._call("run_on_leader.result", name, timeout, leader=leader) as call:
            if isinstance(raised, KeyboardInterrupt):
                raise raised
            failure = _compare.share(
                call,
                lambda: None if raised is None else _exceptions.flatten(raised),
                [_member(call, "leader", leader)],
            )
            ((host, flat),) = failure.items()
            if flat is not None:
                raise call.shared(raised if raised is not None else _exceptions.rebuild(flat, host))
            got = call.exchange(
                lambda: {EVERYONE: encode(result)} if leads else {}, lambda data: decode(data, like)
            )
            return _only(got, result)

    def _node(self, timeout: float | None) -> Node:
        return joined_node(timeout)

    def _call(self, operation: str, name: str, timeout: float | None, **options: object) -> Call:
        """The group's next call. `options` are the arguments that all hosts must agree on."""
        if not isinstance(name, str):
            raise TypeError(f"{operation}: name must be a str, got {name!r}.")
        if timeout is not None:
            timeout = check_seconds("timeout", timeout)
        node = self._node(timeout)
        group = group_tree(self._name, self._hosts, node.host, node.size)
        shown = [repr(name)] if name else []
        for option, given in options.items():
            given = _index(group.hosts[0] if given is None and option != "op" else given)
            shown.append(f"{option}={given!r}")
        frame = sys._getframe(1)
        while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
            frame = frame.f_back
        line = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        signature = f"{operation}({', '.join(shown)})"
        return Call(node, group, signature, line, timeout or node.settings.timeout)


def _index(given: object) -> Any:
    """NumPy's and JAX's integers as Python's, so that they make the same signature."""
    try:
        return given if isinstance(given, bool) else operator.index(given)  # type: ignore[arg-type]
    except TypeError:
        return given


def _member(call: Call, option: str, given: int | None) -> int:
    """The host that the argument named `option` stands for."""
    host = call.group.hosts[0] if given is None else _index(given)
    if type(host) is not int or host not in call.group.ranks:
        raise BadArgument(
            f"{option} must be the index of a member ({name_hosts(call.group.hosts)}), "
            f"got {given!r}."
        )
    return host


def _is_me(call: Call, option: str, given: int | None) -> bool:
    return _member(call, option, given) == call.node.host


def _only(received: dict[int, Any], own: PyTree) -> PyTree:
    """The one value that was received, or `own` on the host that sent it."""
    return next(iter(received.values()), own)


def _encode_item(values: Sequence[PyTree], index: int) -> Payload:
    try:
        return encode(values[index])
    except LeafError as error:
        error.steps.append(f"s[{index}]")  # the path then reads "values[3]"
        raise


WORLD = Group("world")
