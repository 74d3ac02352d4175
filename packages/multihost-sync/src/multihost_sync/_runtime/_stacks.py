"""Python stacks as plain data, which hosts can send to each other and compare."""

from __future__ import annotations

import itertools
import linecache
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

# Hosts that run the same statement can be anywhere inside these packages, as during a compile.
_FRAMEWORKS = {"jax", "jaxlib", "flax", "equinox", "optax", "orbax", "numpy", "multihost_sync"}
# JAX's functions in which a thread waits for a result that is on the devices.
_DEVICE_WAITS = {"block_until_ready", "try_to_block", "_value"}


class StackFrame(NamedTuple):
    package: str  # the top-level package of the frame's module
    file: str
    line: int
    function: str
    source: str


Stack = Sequence[StackFrame]  # outermost first
Place = tuple[tuple[str, int, str], ...]


def call_program(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call the program's own function. In a stack, this frame shows that the host is not waiting."""
    return fn(*args, **kwargs)


def capture(innermost: FrameType | None) -> list[StackFrame]:
    """The stack that ends in this frame, without the frames that only started the program."""
    stack = []
    for frame, line in traceback.walk_stack(innermost) if innermost else ():
        code, line = frame.f_code, line or 0
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if code.co_filename.endswith(os.path.join("_launch", "_boot.py")):
            package = "multihost_sync"  # it runs as `__main__`
        source = linecache.getline(code.co_filename, line).strip()[:200]
        stack.append(StackFrame(package, code.co_filename, line, code.co_name, source))
    stack.reverse()
    starters = ("multihost_sync", "runpy", "threading")
    start = next((i for i, frame in enumerate(stack) if frame.package not in starters), 0)
    return stack[start:]


def program_frames(stack: Stack) -> list[StackFrame]:
    """The program's own frames, down to its call into JAX or a library on top of JAX.

    They go on where this package calls the program back, and include the frame that does so.
    """
    own: list[StackFrame] = []
    in_framework = False
    for frame in stack:
        if _calls_program(frame):
            own.append(frame)
            in_framework = False
        elif frame.package in _FRAMEWORKS:
            in_framework = bool(own)
        elif not in_framework and frame.package not in sys.stdlib_module_names:
            own.append(frame)
    return own


def _calls_program(frame: StackFrame) -> bool:
    return (frame.package, frame.function) == ("multihost_sync", call_program.__name__)


def place(stack: Stack) -> Place:
    """Equal for two hosts that are at the same statement, wherever their code is installed."""
    return tuple(map(position, program_frames(stack)))


def position(frame: StackFrame) -> tuple[str, int, str]:
    return os.path.basename(frame.file), frame.line, frame.function


def waits_for_devices(stack: Stack) -> bool:
    return bool(stack) and stack[-1].package == "jax" and stack[-1].function in _DEVICE_WAITS


def waits_for_others(stack: Stack) -> bool:
    """Whether the thread is inside JAX or this package, where another host can hold it up."""
    start = max((i + 1 for i, frame in enumerate(stack) if _calls_program(frame)), default=0)
    return any(frame.package in ("jax", "multihost_sync") for frame in stack[start:])


def in_run_on_leader(stack: Stack) -> bool:
    return any((f.package, f.function) == ("multihost_sync", "run_on_leader") for f in stack)


def leads(stack: Stack) -> bool:
    """Whether the thread runs the function that was given to `run_on_leader`."""
    pairs = itertools.pairwise(stack)
    return any(in_run_on_leader([caller]) and _calls_program(frame) for caller, frame in pairs)


def shared_frames(stacks: Sequence[Stack]) -> Stack:
    """The outer frames that all these stacks have, wherever their code is installed."""
    for depth, frames in enumerate(itertools.zip_longest(*stacks)):
        if None in frames or len(set(map(position, frames))) > 1:
            return stacks[0][:depth]
    return stacks[0]


def format_stack(stack: Stack, most: int = 24) -> list[str]:
    """The lines of a traceback. Of a deep stack, the middle is left out."""
    entries = [
        f'  File "{frame.file}", line {frame.line}, in {frame.function}'
        + (f"\n    {frame.source}" if frame.source else "")
        for frame in stack
    ]
    if len(entries) > most:
        entries[most // 2 : -most // 2] = [f"  ... {len(entries) - most} more frames ..."]
    return entries
