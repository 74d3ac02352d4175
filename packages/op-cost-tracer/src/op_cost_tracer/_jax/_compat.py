"""Every use of private JAX or equinox API, and of API that differs between JAX versions."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any, NoReturn

import jax
import jax.extend
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from jax.interpreters import mlir
from jaxlib import xla_client

# JAX exports no name for these, or none whose attributes are the same in both supported versions.
Aval = Any  # the type of a variable: a shaped array, a reference or a token
Atom = Any  # a variable or a literal of a jaxpr
NameStack = Any
Traceback = Any

HOST_MEMORY = ("pinned_host", "unpinned_host")  # the memory kinds that are off the device


def scan_split(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carries, _ = params["ft_in"].unpack()
    return len(consts), len(carries)


def open_jaxpr(jaxpr: Jaxpr | ClosedJaxpr) -> tuple[Any, list[Any]]:
    """A jaxpr and its constants, whether or not this version keeps them in one object."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", [])


def plain_jaxpr(traced: jax.stages.Traced) -> Any:
    """The jaxpr with high-level primitives, such as `searchsorted`'s, expanded."""
    return traced.lojax.jaxpr


def expanded(eqn: JaxprEqn) -> Any:
    """The body of a high-level primitive, which the expansion above misses inside a solver."""
    expand = functools.partial(eqn.primitive.to_lojax, **eqn.params)
    return plain_jaxpr(jax.jit(expand).trace(*(var.aval for var in eqn.invars)))


def with_eqns(jaxpr: Any, eqns: list[Any]) -> Any:
    inner, _ = open_jaxpr(jaxpr)
    changed = inner.replace(eqns=eqns)
    return changed if inner is jaxpr else jaxpr.replace(jaxpr=changed)


def is_plain_filter_jit(fn: object) -> bool:
    """Whether `fn` is `equinox.filter_jit` of something, with nothing donated."""
    donates = (getattr(fn, name, True) for name in ("donate_first", "donate_rest"))
    return type(fn).__module__ == "equinox._jit" and not any(donates)


def stack_entries(name_stack: NameStack) -> Iterator[tuple[str, bool]]:
    """Each name in a name stack, and whether it is a transform's rather than a scope's."""
    return ((entry.name, type(entry).__name__ == "Transform") for entry in name_stack.stack)


def runs_on_host(eqn: JaxprEqn) -> bool:
    """Whether an equation is under `compute_on("device_host")`, or is that call itself."""
    place = getattr(eqn.ctx, "compute_type", None) or eqn.params.get("compute_type")
    return place == "device_host"


def ref_window(
    params: Mapping[str, Any], indices: Sequence[np.ndarray], shape: Sequence[int]
) -> tuple[list[Any], list[int]]:
    """The start and size along each axis of what a `get` reads. Raises IndexError if no block."""
    transforms = jax.tree.unflatten(params["tree"], indices)
    if not transforms:
        return [0] * len(shape), list(shape)
    entries = getattr(transforms[0], "indices", None)
    if len(transforms) > 1 or entries is None or transforms[0].int_indexer_shape:
        raise IndexError
    if any(getattr(entry, "stride", 1) != 1 for entry in entries):
        raise IndexError
    sizes = [entry.size if hasattr(entry, "start") else 1 for entry in entries]
    return [getattr(entry, "start", entry) for entry in entries], sizes


def is_pmap(eqn: JaxprEqn) -> bool:
    """Whether a `shard_map` is the one that `jax.pmap` is made of."""
    source = eqn.params["jaxpr"].debug_info.func_filename or ""
    return source.replace("\\", "/").endswith("jax/_src/pmap.py")


def talks_to_other_devices(eqn: JaxprEqn) -> bool:
    """Whether a Pallas kernel makes remote copies, which give it an effect of their own."""
    return any("Comms" in type(effect).__name__ for effect in eqn.effects)


_probe_lock = threading.Lock()


@contextlib.contextmanager
def devices_assumed() -> Iterator[None]:
    """Let JAX's kernels be traced without their device, by answering their checks for one.

    cuDNN attention asks for the library's version and the GPU's generation, Mosaic GPU
    attention for CUDA's version, and ragged paged attention for the TPU's generation.
    The answers only pick block sizes and enable features. Outside a trace, the checks work as
    they always do.
    """
    cudnn = sys.modules.get("jax._src.cudnn.fused_attention_stablehlo")
    tuning = sys.modules.get(
        "jax.experimental.pallas.ops.tpu.ragged_paged_attention.tuned_block_sizes"
    )
    answers: list[tuple[Any, str, object]] = []
    if cudnn is not None and cudnn.cuda_versions is None:
        answers += [
            (cudnn, "check_cudnn_version", 91100),
            (cudnn, "check_compute_capability", True),
        ]
    if tuning is not None and jax.default_backend() != "tpu":
        answers += [(tuning, "get_tpu_version", 5), (tuning, "get_device_name", "TPU v5")]
    mosaic = sys.modules.get("jax.experimental.pallas.ops.gpu.attention_mgpu")
    tracing = _tracing.set(True)
    with _probe_lock:
        if mosaic is not None and mosaic.cuda_versions is None:
            version = _answering(_no_cuda, 13000)
            vars(mosaic)["cuda_versions"] = SimpleNamespace(cuda_runtime_get_version=version)
        for module, name, answer in answers:
            if not hasattr(probe := getattr(module, name), "op_cost_answer"):
                setattr(module, name, _answering(probe, answer))
    try:
        yield
    finally:
        _tracing.reset(tracing)


_tracing = ContextVar("tracing", default=False)


def _answering(probe: Callable[..., object], answer: object) -> Callable[..., object]:
    """`probe`, which is as it was except within `devices_assumed`."""

    @functools.wraps(probe)
    def wrapper(*args: object, **kwargs: object) -> object:
        return answer if _tracing.get() else probe(*args, **kwargs)

    wrapper.op_cost_answer = answer  # type: ignore[attr-defined]
    return wrapper


def _no_cuda() -> NoReturn:
    raise RuntimeError("CUDA is not detected.")


def frames(traceback: Traceback) -> Iterator[tuple[CodeType, int]]:
    """The code and instruction of each frame, innermost first."""
    return zip(*traceback.raw_frames(), strict=True) if traceback else iter(())


def line_number(code: CodeType, instruction: int) -> int:
    return int(xla_client.Traceback.code_addr2line(code, instruction))


@functools.lru_cache(maxsize=2)
def _simulated_client(devices: int) -> Any:
    # JAX's own CPU client has a fixed number of devices once it has started.
    return xla_client.make_cpu_client(num_devices=devices)


def partition(lowered: jax.stages.Lowered, devices: int) -> tuple[str, str]:
    """The HLO just before and just after XLA's partitioner.

    The final program would not do: the CPU compiler widens 16-bit collectives to 32 bits.
    """
    client = _simulated_client(devices)
    with tempfile.TemporaryDirectory() as folder:
        flags: dict[str, Any] = {
            "xla_dump_to": folder,
            "xla_dump_hlo_pass_re": "spmd-partitioning",
            "xla_dump_hlo_as_text": True,
            "xla_backend_optimization_level": 0,
            # The rest undo whatever the user's XLA_FLAGS say about dumps and passes.
            "xla_dump_hlo_module_re": ".*",
            "xla_dump_hlo_pipeline_re": ".*",
            "xla_dump_max_hlo_modules": -1,
            "xla_dump_disable_metadata": False,
            "xla_dump_hlo_as_long_text": True,
            "xla_dump_hlo_as_proto": False,
            "xla_dump_hlo_as_html": False,
            "xla_dump_hlo_as_dot": False,
            "xla_dump_hlo_as_url": False,
            "xla_dump_large_constants": False,
            "xla_syntax_sugar_async_ops": False,
            "xla_disable_all_hlo_passes": False,
        }
        options = jax.extend.backend.get_compile_options(
            1, devices, np.arange(devices)[None], env_options_overrides=flags
        )
        if "xla_disable_hlo_passes" in os.environ.get("XLA_FLAGS", ""):
            # An override would only add to this list.
            options.executable_build_options.debug_options.xla_disable_hlo_passes = ""
        everyone = xla_client.DeviceList(tuple(client.devices()))
        failure = None
        try:
            client.compile_and_load(lowered.compiler_ir(), everyone, options)
        except jax.errors.JaxRuntimeError as error:
            failure = error  # harmless if it came after partitioning, as for a GPU custom call
        dumps = [
            next(Path(folder).glob(f"*.{when}_spmd-partitioning*.txt"), None)
            for when in ("before", "after")
        ]
        if dumps[0] is None or dumps[1] is None:
            raise failure or RuntimeError("XLA did not run its partitioner")
        return dumps[0].read_text(errors="replace"), dumps[1].read_text(errors="replace")


def portable_module(lowered: jax.stages.Lowered) -> tuple[bytes, int]:
    """A program in a form that another process can compile, and its number of devices."""
    module: Any = lowered.compiler_ir()
    devices = module.operation.attributes["mhlo.num_partitions"].value
    return mlir.module_to_bytecode(module), devices


def compile_module(module: bytes, devices: Sequence[Any]) -> Any:
    """Compile for devices that are only described. As in `jax.jit`, XLA picks unstated shardings."""
    count = len(devices)
    options = jax.extend.backend.get_compile_options(1, count, np.arange(count)[None])
    options.executable_build_options.allow_spmd_sharding_propagation_to_parameters = [True]
    options.executable_build_options.allow_spmd_sharding_propagation_to_output = [True]
    with mlir.make_ir_context():
        parsed = mlir.ir.Module.parse(module)
        return devices[0].client.compile(parsed, xla_client.DeviceList(tuple(devices)), options)
