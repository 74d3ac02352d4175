"""The `multihost-run` command."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from pathlib import Path

from .._errors import name_hosts
from .._runtime._ending import DEFAULT_GRACE
from .._settings import check_seconds
from ._job import device_counts, first_cause, launch
from ._signals import StopRequest


def main() -> int:
    """Run the command, and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="multihost-run",
        description="Run a Python script as several JAX hosts on this machine, with simulated "
        "devices. jax.distributed is initialized before the script starts.",
        allow_abbrev=False,
    )
    parser.add_argument("-n", "--hosts", type=int, default=2, help="processes (default 2)")
    parser.add_argument(
        "-d", "--devices-per-host", type=int, default=1, metavar="N", help="(default 1)"
    )
    parser.add_argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="after this time, say which hosts hold the job up and end it with status 124",
    )
    parser.add_argument(
        "--keep-going", action="store_true", help="let the other hosts finish when one fails"
    )
    parser.add_argument(
        "--grace",
        type=float,
        default=DEFAULT_GRACE,
        metavar="SECONDS",
        help="time for the hosts to finish after SIGTERM or Ctrl-C (default %(default)g)",
    )
    parser.add_argument("-m", dest="module", action="store_true", help="the script is a module")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="script [argument ...]")
    args = parser.parse_args()
    argv = args.command[args.command[:1] == ["--"] :]
    if not argv:
        parser.error("give a script to run, as in: multihost-run -n 4 train.py")
    if not args.module and not os.path.exists(argv[0]):
        parser.error(f"there is no script {argv[0]!r}")
    try:
        devices = device_counts(args.hosts, args.devices_per_host)
        check_seconds("--grace", args.grace)
        if args.timeout is not None:
            check_seconds("--timeout", args.timeout)
    except ValueError as error:
        parser.error(str(error))

    stop = StopRequest(args.grace)
    stop.listen()
    home = Path.cwd() if args.module else Path(argv[0]).resolve().parent
    task = {"argv": argv, "module": args.module, "path": [str(home), *sys.path]}
    exits = launch(task, devices, timeout=args.timeout, keep_going=args.keep_going, stop=stop)
    if (cause := first_cause(exits)) is None:
        return 0
    if cause.how == "late":
        message = f"the job did not finish in {args.timeout:g} s. {cause.diagnosis}".rstrip()
    elif cause.how == "signalled":
        killed = name_hosts(ended.host for ended in exits if ended.how == "signalled")
        message = f"killed {killed} after {signal.Signals(stop.number).name}. To allow more time, raise --grace."
    else:
        message = f"host {cause.host} {cause.description}."
    print(f"multihost-run: {message}", file=sys.stderr)
    return 128 - cause.status if cause.status < 0 else cause.status
