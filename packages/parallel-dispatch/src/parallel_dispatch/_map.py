"""The entry points, and the choice of a backend."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Literal

import jax

from ._backends import Backend, Devices, Processes, Ray, Serial, Threads
from ._call import Call
from ._hosts import Hosts, in_hosts_item, run_on_hosts
from ._options import Options
from ._scheduler import Batches, Scheduler
from ._shipping import in_worker

BackendName = Literal["serial", "threads", "processes", "devices", "ray", "hosts"]
BACKENDS: dict[str, type[Backend]] = {
    "serial": Serial,
    "threads": Threads,
    "processes": Processes,
    "devices": Devices,
    "ray": Ray,
    "hosts": Hosts,
}


def parallel_map(
    f: Callable[..., Any],
    *,
    map_argnums: int | Sequence[int] = 0,
    backend: BackendName = "processes",
    workers: int | None = None,
    key: jax.Array | None = None,
    retries: int = 1,
    timeout: float | None = None,
    on_error: Literal["raise", "return"] = "raise",
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_version: object = None,
    on_change: Literal["rerun", "keep", "raise"] = "rerun",
    progress: bool | None = None,
    gpu_per_worker: bool = False,
    device_per_worker: bool = False,
    resources: Mapping[str, float] | None = None,
    start_timeout: float | None = None,
    platform: str | None = None,
    vectorize: bool | int = False,
) -> Callable[..., Any]:
    """Make a function that calls `f` on each item in parallel, and returns the results in order.

    >>> parallel_map(pow, backend="threads")([1, 2, 3], 2)
    [1, 4, 9]

    Args:
        f: the function of one item.
        map_argnums: the positions of the mapped arguments. Every item gets the others whole.
        backend: where the items run. `"processes"` and `"threads"` use this machine's cores,
            `"serial"` the calling thread, `"devices"` one compiled program over the local devices,
            `"ray"` a Ray cluster, and `"hosts"` the processes of a `jax.distributed` job, which
            must all make the same call.
        workers: the most workers or devices to use. By default, all that are available. On
            `"hosts"` it is the number of threads on each host, and one by default.
        key: item `i` is called with `key=jax.random.fold_in(key, i)`.
        retries: how often an item runs again after its worker dies. Exceptions are not retried.
        timeout: seconds for each item, after which its worker is killed and the item fails.
        on_error: `"raise"` raises a `MapError` for the first item that fails. `"return"` puts the
            `MapError` in that item's place, and always gives a list.
        checkpoint: a file in which results are saved as they finish. A later call with the same
            function and shared arguments runs only the items that the file lacks.
        checkpoint_version: any value. A checkpoint that was saved under another is refused.
        on_change: what to do with results that were saved under other code or captured values.
            `"rerun"` runs their items again, `"keep"` uses them with a `StaleCheckpointWarning`,
            and `"raise"` is a `ValueError`. They stay in the file in each case.
        progress: whether to show a bar. By default, on long runs in a terminal or a notebook.
        gpu_per_worker: gives each process or Ray actor one GPU. Otherwise they use the CPU.
        device_per_worker: on `"threads"` and `"hosts"`, gives each worker one local device as its
            default. This suits functions that cannot be traced.
        resources: what each Ray actor reserves, such as `{"CPU": 4}` or `{"TPU": 4}`.
        start_timeout: seconds to wait while no Ray actor has started. By default 60, or 900 if the
            cluster must first add a node. `math.inf` waits for ever.
        platform: whose devices to use, such as `"gpu"`, on `"devices"` or with `device_per_worker`.
        vectorize: has each device `vmap` its items: all at once, or in batches of this size.

    Returns:
        A function of `f`'s arguments. A mapped list, tuple, range or iterator is a sequence of
        items, and gives a list. An array or any other pytree is mapped over its leading axis, and
        gives stacked results. The first mapped argument decides which.

    Raises:
        ValueError: an option is invalid, or the backend cannot honour it. From the returned
            function: the mapped lengths differ, the checkpoint holds another sweep, or the items
            share state that workers cannot, such as one random generator.
        TypeError: `f` is not callable. From the returned function: an argument cannot be mapped
            over or sent to the workers.
        MapError: from the returned function, when an item fails.
    """
    options = dict(locals())
    del options["f"]
    return _mapped(f, Options(**options), lazy=False)


def parallel_imap(
    f: Callable[..., Any], *, ordered: bool = True, **options: Any
) -> Callable[..., Generator[Any, None, None]]:
    """Make a lazy `parallel_map`, which reads items and yields results as it goes.

    >>> import itertools
    >>> next(parallel_imap(str, backend="threads")(itertools.count(5)))
    '5'

    Args:
        f: the function of one item.
        ordered: if false, the iterator yields `(index, result)` pairs as the items finish.
        **options: those of `parallel_map`.

    Returns:
        A function of `f`'s arguments that gives an iterator over the results. It reads a
        bounded distance ahead, so the input may be endless. Closing the iterator, or dropping it,
        stops the work.

    Raises:
        ValueError, TypeError: as for `parallel_map`.
        MapError: from the iterator, once it has yielded the results before the failed item.
    """
    return _mapped(f, Options.of({**options, "ordered": ordered}, "parallel_imap"), lazy=True)


def shutdown() -> None:
    """End the kept worker processes and Ray actors. The next map starts new ones.

    A map that is still running keeps its workers until it ends.
    """
    for backend in BACKENDS.values():
        backend.shutdown()


def _mapped(f: Callable[..., Any], options: Options, lazy: bool) -> Callable[..., Any]:
    if not callable(f):
        raise TypeError(f"f must be callable, got {f!r}. Write parallel_map(f)(items).")
    chosen = backend_for(options)
    warned = set()

    @functools.wraps(f, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        # Only one host reaches a map inside an item, so it must not wait for the others.
        backend = Serial if chosen is Hosts and in_hosts_item() else chosen
        call = Call(f, args, kwargs, options, lazy, backend.copy_policy)
        for message in call.likely_mistakes():
            if message not in warned:
                warnings.warn(message, stacklevel=2)
                warned.add(message)
        batches = run_on_hosts(call) if backend is Hosts else Scheduler(call, backend).run()
        if lazy:
            return _one_by_one(batches, options.ordered)
        if call.length == 0 and backend is not Hosts:
            return call.collect([])
        if (whole := backend.run_whole(call)) is not NotImplemented:
            return whole
        (results,) = batches
        return call.collect(list(results.values()))

    return mapped


def _one_by_one(batches: Batches, ordered: bool) -> Generator[Any, None, None]:
    with contextlib.closing(batches):
        for batch in batches:
            yield from batch.values() if ordered else batch.items()


def backend_for(options: Options) -> type[Backend]:
    backend = BACKENDS.get(options.backend) if isinstance(options.backend, str) else None
    if backend is None:
        raise ValueError(f"backend must be one of {list(BACKENDS)}, got {options.backend!r}.")
    for name in sorted({name for other in BACKENDS.values() for name in other.honours}):
        if options.is_set(name) and name not in backend.honours:
            able = " or ".join(
                repr(key) for key, other in BACKENDS.items() if name in other.honours
            )
            raise ValueError(
                f"backend={options.backend!r} cannot honour {name}={getattr(options, name)!r}. "
                f"Leave it out, or use backend={able}."
            )
    if options.platform is not None and not (backend is Devices or options.device_per_worker):
        raise ValueError(
            f"backend={options.backend!r} cannot honour platform={options.platform!r} without "
            "device_per_worker=True. Add that, or leave platform out."
        )
    if in_worker() and backend in (Processes, Ray):
        # The outer map already fills the machine, and holds what new actors would wait for.
        return Serial if options.timeout is None else Processes
    return backend
