"""Every use of torch's private API, and every look at another library's place on the call stack.

torch offers no public way to do these things. They are why the `torch` extra has an upper bound,
so check this file first when raising it.
"""

from __future__ import annotations

import contextlib
import enum
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type

__all__ = ["FakeTensorMode", "is_traceable_wrapper_subclass_type", "unset_fake_temporarily"]

# Operators and dispatch

OpOverload: TypeAlias = torch._ops.OpOverload
HigherOrderOperator = torch._ops.HigherOrderOperator
no_dispatch_mode = torch._C._DisableTorchDispatch
no_function_mode = torch._C.DisableTorchFunction
no_torch_function = torch._C._disabled_torch_function_impl
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_in_function_transform = torch._C._are_functorch_transforms_active
pack_padded_sequence = torch._pack_padded_sequence
pad_packed_sequence = torch._pad_packed_sequence
is_mask_left_aligned = torch._nested_tensor_from_mask_left_aligned
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class DispatchMode(TorchDispatchMode):
    """A dispatch mode whose first op does not import dynamo, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def schema(func: OpOverload) -> torch.FunctionSchema:
    return func._schema


def is_composite(func: OpOverload) -> bool:
    """Whether torch defines this op in terms of others."""
    return bool(
        torch._C._dispatch_has_kernel(func.name())
        and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE)
    )


def call_composite(func: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return func._op_dk(_COMPOSITE, *args, **kwargs)


def call_cpu_kernel(func: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """FSDP's own ops have kernels in Python, which are the same for all devices."""
    return func._op_dk(torch._C.DispatchKey.CPU, *args, **kwargs)


def fused_rms_norm(input: Tensor, shape: Sequence[int], weight: Any, eps: float | None) -> Any:
    """Record the op as one node of autograd, which torch does only on a device with its kernel."""
    op = torch.ops.aten._fused_rms_norm.default
    return op._op_dk(torch._C.DispatchKey.Autograd, input, shape, weight, eps)[0]


def decomposition(func: OpOverload) -> Callable[..., Any] | None:
    found: Callable[..., Any] | None = torch._decomp.decomposition_table.get(func)
    return found


@contextlib.contextmanager
def dispatch_enabled() -> Iterator[None]:
    """Undo `no_dispatch_mode` for a block."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Python, False):
        yield


@contextlib.contextmanager
def no_mkldnn() -> Iterator[None]:
    """`torch.backends.mkldnn.flags` would reset the other flags too."""
    enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(enabled)


@contextlib.contextmanager
def optimizers_as_on_a_gpu() -> Iterator[None]:
    """Let an optimiser take meta parameters with `fused=True`, and default to `foreach` anywhere."""
    names = vars(sys.modules["torch.optim.optimizer"])
    keys = "_get_fused_kernels_supported_devices", "_get_foreach_kernels_supported_devices"
    original = {key: names[key] for key in keys}
    names.update({key: lambda own=own: [*own(), "meta", "cpu"] for key, own in original.items()})
    tensor_types = names["_foreach_supported_types"]
    tensor_types.append(FakeTensor)
    try:
        yield
    finally:
        tensor_types.remove(FakeTensor)
        names.update(original)


# Tensors and modules

TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
HookTable = type(Module()._forward_hooks)
make_subclass = Tensor._make_subclass
make_wrapper_subclass = Tensor._make_wrapper_subclass


def storage_id(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def is_view(tensor: Tensor) -> bool:
    return bool(tensor._is_view())


def version(tensor: Tensor) -> int:
    """The count of in-place changes, by which autograd detects a stale saved tensor."""
    return int(tensor._version)


def set_version(tensor: Tensor, count: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (count,))


def set_geometry(tensor: Tensor, shape: Sequence[int], stride: Sequence[int], offset: int) -> None:
    """Reshape a tensor that has no data. Only the meta kernel leaves the data alone."""
    with no_dispatch_mode(), torch._C._PreserveDispatchKeyGuard():
        torch._C._set_meta_in_tls_dispatch_include(True)
        storage = tensor.untyped_storage()
        torch.ops.aten.set_.source_Storage_storage_offset(tensor, storage, offset, shape, stride)


def restride(tensor: Tensor, shape: Sequence[int], stride: Sequence[int], offset: int) -> None:
    """Reshape a real tensor in place, unseen by autograd."""
    with no_dispatch_mode(), torch._C._AutoDispatchBelowADInplaceOrView():
        tensor.as_strided_(shape, stride, offset)


def fake_on_cpu(mode: FakeTensorMode, meta: Tensor, *, parameter: bool = False) -> Tensor:
    """A fake CPU tensor with the shape and dtype of a meta one."""
    fake: Any = FakeTensor(mode, meta.detach(), torch.device("cpu"))
    fake._is_param = parameter
    return fake


def tensor_tables(module: Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """A module's own parameters and buffers. The public iterators skip shared ones."""
    return module._parameters, module._buffers


def inner_tensors(tensor: Tensor) -> dict[str, Tensor]:
    """The attributes that hold the data of a wrapper subclass, such as a `DTensor`."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return {name: part for name in names if torch.is_tensor(part := getattr(tensor, name))}


def plain_tensors(tensor: Tensor) -> list[Tensor]:
    """A tensor, or else those inside it."""
    parts = inner_tensors(tensor).values()
    return [plain for part in parts for plain in plain_tensors(part)] if parts else [tensor]


def own_tensors(module: Module) -> list[tuple[str, Any]]:
    return [*module._parameters.items(), *module._buffers.items()]


def children(module: Module) -> list[Any]:
    """Unlike `module.children()`, this lists a child as often as it occurs."""
    return list(module._modules.values())


# Autograd

next_node = torch.autograd._get_sequence_nr  # the number that autograd gives its next node
running_node = torch._C._current_autograd_node
_checkpoints = itertools.count(1)


def node_number(node: torch.autograd.graph.Node) -> int:
    return int(node._sequence_nr())


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def checkpoint_id() -> int:
    """A number for the checkpoint that the code is in, or 0 outside any."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if not hooks or getattr(hooks[0], "__module__", "") != "torch.utils.checkpoint":
        return 0
    # The hook's id would not do, as Python reuses ids.
    return int(vars(hooks[0]).setdefault("number", next(_checkpoints)))


# torch.distributed


def process_group(group: str | torch.ScriptObject | torch.distributed.ProcessGroup) -> Any:
    c10d = torch.distributed.distributed_c10d
    if isinstance(group, str):
        return c10d._resolve_process_group(group)
    return c10d.ProcessGroup.unbox(group) if isinstance(group, torch.ScriptObject) else group


def finished_work() -> torch.ScriptObject:
    """The handle of a collective that need not be waited for."""
    return torch._C._distributed_c10d.FakeWork().boxed()


def is_wrapper_state(item: object) -> bool:
    """Whether FSDP or a similar wrapper keeps this object for a module, and changes it in a step."""
    return type(item).__module__.startswith(("torch.distributed.fsdp", "torch.distributed._comp"))


def fsdp_groups(module: Module) -> list[Any]:
    """The groups of parameters that `fully_shard` has made for this module."""
    state = module._get_fsdp_state() if hasattr(type(module), "_get_fsdp_state") else None
    return list(state._fsdp_param_groups) if state else []


def allow_meta(group: Any) -> None:
    """Let an FSDP group run on meta tensors, until its attributes are restored."""
    group._validate_no_meta_params = lambda: None


def offloads(group: Any) -> bool:
    return any(parameter.offload_to_cpu for parameter in group.fsdp_params)


def sharded_parameters(group: Any) -> list[tuple[Tensor, Tensor | None]]:
    """Each parameter of an FSDP group, with its gathered form if a step has made one."""
    return [(p.sharded_param, getattr(p, "_unsharded_param", None)) for p in group.fsdp_params]


def reduced_parameters(ddp: Any) -> list[Tensor]:
    return list(ddp._build_params_for_reducer()[0])


def communication_hook(ddp: Any) -> str:
    return str(ddp._get_ddp_logging_data().get("comm_hook", ""))


def bucket_limits(ddp: Any) -> list[int]:
    """The bytes at which each of DDP's buckets is full. The last holds for all later ones."""
    config = ddp._bucket_config
    return [*config.per_bucket_bytes_caps] or [config.first_bucket_bytes_cap, ddp.bucket_bytes_cap]


def initial_buckets(ddp: Any, parameters: list[Tensor]) -> list[list[Tensor]]:
    assign = torch.distributed._compute_bucket_assignment_by_size
    return [[parameters[n] for n in bucket] for bucket in assign(parameters, bucket_limits(ddp))[0]]


# The call stack. None of these callers offers a hook.


class Wrapper(enum.Enum):
    """Code of FSDP or DDP, which runs between a model's own ops and is never compiled."""

    GATHERING = enum.auto()
    REDUCING = enum.auto()
    OTHER = enum.auto()


_FSDP_STEPS = {"foreach_all_gather": Wrapper.GATHERING, "foreach_reduce": Wrapper.REDUCING}
_owners: dict[str, str] = {}  # by file; a plain dict, since each op looks at every frame


def _owner_of_file(path: str) -> str:
    is_torchs = path.startswith(torch.__path__[0] + os.sep)
    path = path.replace(os.sep, "/")
    if path.endswith("torch/_dynamo/eval_frame.py"):
        return "dynamo"
    if "torch/distributed/fsdp/" in path or path.endswith("tracer/torch/distributed/ddp.py"):
        return "wrapper"
    if path.endswith("torch/autograd/graph.py"):
        return "autograd"
    return "torch" if is_torchs and not path.endswith("nn/modules/module.py") else "user"


def read_callers() -> tuple[Wrapper | None, bool, dict[str, Any] | None]:
    """What lies between the running op and the start of its pass.

    That is any wrapper that runs the op, whether the user has disabled compiling there, and the
    variables of the outermost call of a compiled function. Those last as long as that call.
    """
    wrapper, disabled, compiled, callee = None, False, None, ""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        path = code.co_filename
        owner = _owners.get(path) or _owners.setdefault(path, _owner_of_file(path))
        if owner == "wrapper":
            wrapper = _FSDP_STEPS.get(code.co_name, wrapper or Wrapper.OTHER)
        elif owner == "dynamo":
            if code.co_name == "compile_wrapper" and inductor_options(frame.f_locals) is not None:
                compiled = frame.f_locals
            # torch also disables code of its own, which it then compiles by other means.
            elif code.co_name == "_fn" and callee == "user" and compiled is None:
                disabled = True
        elif owner == "autograd" and starts_backward(code):
            break
        frame, callee = frame.f_back, owner
    return wrapper, disabled, compiled


def inductor_options(variables: dict[str, Any]) -> dict[str, Any] | None:
    """The options of a call of a compiled function. With another backend, it has none."""
    backend = torch._dynamo.eval_frame.innermost_backend(variables["callback"])
    return backend.config if isinstance(backend, torch._TorchCompileInductorWrapper) else None


def starts_backward(code: CodeType) -> bool:
    return code.co_name == "_engine_run_backward"


def starts_recomputation(code: CodeType) -> bool:
    names = ("recompute_fn", "backward")
    return code.co_name in names and code.co_filename.endswith("checkpoint.py")


def is_inferring_dtensor_shape() -> bool:
    """DTensor runs each op once on fake tensors of the global shape, to find that of the result."""
    fake = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return fake is not None and _called_from("_sharding_prop.py")


def is_resizing_for_fsdp() -> bool:
    return _called_from("alloc_storage", "free_storage")


def is_allocating_for_fsdp() -> bool:
    return _called_from("_fsdp_collectives.py", "_fsdp_param.py")


def came_from_constructing_ddp(error: Exception) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(f.f_code.co_name == "_verify_param_shape_across_processes" for f, _ in frames)


def is_making_causal_bias() -> bool:
    return _called_from("causal_lower_right", "causal_upper_left")


def is_testing_for_special_mask() -> bool:
    """These callers ask whether a mask allows a shortcut. The answer no is always safe."""
    return _called_from(
        "_detect_is_causal_mask", "masking_utils.py", "warn_if_padding_and_no_attention_mask"
    )


def is_testing_for_end_token() -> bool:
    """Whether transformers' `generate` is asking if a sequence has ended."""
    return _called_from("stopping_criteria.py")


def beam_search_caller() -> str:
    """The part of transformers' beam search that calls a torch function itself, if one does."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "__torch_function__":
        frame = frame.f_back
    name = frame.f_back.f_code.co_name if frame is not None and frame.f_back else ""
    return name if name.startswith("_beam_search") else ""


def _called_from(*places: str) -> bool:
    """Whether a function with one of these names, or in a file that ends so, is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if code.co_name in places or code.co_filename.endswith(places):
            return True
        frame = frame.f_back
    return False
