"""Find the C++ kernels, check that this jaxlib can run them, and choose between the two paths."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import os
import re
import sys
from pathlib import Path

import jax

_TARGETS = ("jgo_gather", "jgo_bag", "jgo_merge", "jgo_update")
_LIBRARY = "libjgo_kernels.so"

# Part of jit's cache key, so that a function traced on one path is not reused on the other.
_wanted = jax.make_user_context(os.environ.get("JAX_GATHER_OPS_KERNELS") != "0")


@dataclasses.dataclass(frozen=True)
class KernelInfo:
    """Whether the C++ kernels are in use on CPU.

    Attributes:
        active: True if they are.
        instructions: If so, the vector instructions they use: "avx512", "avx2" or "baseline".
        reason: If not, why not.
    """

    active: bool
    instructions: str | None = None
    reason: str | None = None

    def __str__(self) -> str:
        if self.active:
            return f"C++ kernels ({self.instructions})"
        return f"portable JAX: {self.reason}"


def kernel_info() -> KernelInfo:
    """Say which path a CPU program traced now would take. This starts JAX's CPU backend.

    Returns:
        A `KernelInfo`, which prints as one line.
    """
    if not wanted():
        reason = "the kernels are switched off, by use_kernels(False) or JAX_GATHER_OPS_KERNELS=0"
        return KernelInfo(False, reason=reason)
    return load()


def use_kernels(enabled: bool) -> contextlib.AbstractContextManager[None]:
    """Switch the C++ kernels on or off for what this thread traces inside a `with` block.

    Args:
        enabled: False takes the portable JAX path on CPU too.

    Returns:
        A context manager.
    """
    return _wanted(bool(enabled))


def wanted() -> bool:
    """Whether the user has left the kernels on."""
    return _wanted.value


@functools.cache
def load() -> KernelInfo:
    """Load the kernels and register them with XLA, once."""
    # An editable install keeps the sources and the library in different folders.
    folders = sys.modules[__name__.partition(".")[0]].__path__
    paths = [path for folder in folders if (path := Path(folder, _LIBRARY)).exists()]
    if not paths:
        return KernelInfo(
            False,
            reason="the package was installed without its kernels. "
            "Reinstall it with a C++17 compiler (GCC or Clang) on the PATH",
        )
    try:
        library = ctypes.CDLL(str(paths[0]))
        built, running = divmod(library.jgo_ffi_version(), 1000), _jaxlib_ffi_version()
        if built[0] != running[0] or built > running:
            return KernelInfo(
                False,
                reason=f"the kernels need XLA FFI {built[0]}.{built[1]}, but this jaxlib has "
                f"{running[0]}.{running[1]}. Reinstall the package with build isolation",
            )
        # Before the backend starts, registrations queue up, and a refused one stops the backend.
        jax.devices("cpu")
        for name in _TARGETS:
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
    except (OSError, RuntimeError) as error:
        return KernelInfo(False, reason=f"the kernels did not load: {error}")
    library.jgo_instructions.restype = ctypes.c_char_p
    return KernelInfo(True, instructions=library.jgo_instructions().decode())


def _jaxlib_ffi_version() -> tuple[int, ...]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    found = re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)
    if len(found) != 2:
        raise RuntimeError("jaxlib's headers give no FFI version")
    return tuple(map(int, found))
