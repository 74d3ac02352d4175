"""`trace`, for torch."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules import module as module_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from op_cost_tracer._analysis.attribution import analyse
from op_cost_tracer._graph.nodes import Graph
from op_cost_tracer._graph.program import Program
from op_cost_tracer._graph.regions import watcher
from op_cost_tracer._graph.registry import RuleSet, declare_built_in
from op_cost_tracer._public.report import Report, as_report
from op_cost_tracer._software.software import SoftwareLike, resolve_software
from op_cost_tracer._util.garbage import gc_paused
from op_cost_tracer.torch import _compat
from op_cost_tracer.torch._abstract import tensors_in
from op_cost_tracer.torch._dispatch_mode import Recorder
from op_cost_tracer.torch._function_mode import FunctionMode
from op_cost_tracer.torch._order import in_device_order
from op_cost_tracer.torch._state import ReachableObjects
from op_cost_tracer.torch._tape import CallScope, Tape
from op_cost_tracer.torch._user_tensors import UserTensors, is_traced
from op_cost_tracer.torch.distributed import fsdp
from op_cost_tracer.torch.distributed.ddp import TracedReducer
from op_cost_tracer.torch.inductor.kernels import fuse_compiled
from op_cost_tracer.torch.replay.blocks import Replay, check_repeat
from op_cost_tracer.torch.replay.regions import Regions
from op_cost_tracer.torch.rules.collectives import world_size
from op_cost_tracer.torch.rules.products import RULES

declare_built_in([f"aten.{name}{suffix}" for name in RULES for suffix in ("", "_")])

EAGER = "PyTorch runs op by op: only fused regions keep their intermediates on chip."
COMPILED = (
    "Compiled code is fused, and saves for its backward pass, by Inductor's rules. It is taken to "
    "have no graph breaks but those at FSDP's hooks and at torch.compiler.disable."
)
OFFLOAD = (
    "FSDP's CPUOffloadPolicy is not followed: the shards and their update count as on the device, "
    "and the copies to the host take no time."
)
FIRST_STEP = (
    "The optimiser made its state in this step. In later ones that state is in memory from the "
    "start: trace a function that takes two steps to see their peak."
)


def trace(
    module_or_fn: Callable[..., Any],
    *,
    repeat: Any = None,
    strict: bool = False,
    software: SoftwareLike = "torch-eager",
) -> Callable[..., Report]:
    """Find what a call of a module or function would cost, without running it.

    Tensors and modules may be real, meta or fake, and passed or closed over. The call may include
    `backward()` and an optimiser's step. All of them are afterwards as they were.

    Args:
        module_or_fn: A module, or a function of tensors.
        repeat: The blocks to replay rather than trace one by one: their class, the `ModuleList`
            or `Sequential` that holds them, a list of those, or True for all such lists.
        strict: Raise `UnknownOpError` for an op with no rule, where the default is to warn.
        software: What runs it: a `Software`, a preset's name, or the path of a TOML file.

    Returns:
        A function of the same arguments that returns a `Report`. It raises `DataDependentError`
        if a branch or a shape depends on the values in a tensor.

    Raises:
        TypeError: `module_or_fn` is not callable, or `repeat` is none of the above.

    >>> layer = torch.nn.Linear(128, 128, bias=False, device="meta")
    >>> x = torch.empty(128, 128, device="meta")
    >>> trace(layer)(x).total.matmul_flops
    4194304
    >>> trace(lambda x: layer(x).sum().backward())(x).by("phase")["backward"].matmul_flops
    4194304
    """
    if not callable(module_or_fn) or isinstance(module_or_fn, type):
        raise TypeError(
            f"trace: expected a module or a function, got {module_or_fn!r:.60}. "
            "Write trace(model)(*args)."
        )
    blocks, chosen = check_repeat(repeat), resolve_software(software)

    def traced(*args: Any, **kwargs: Any) -> Report:
        rules = RuleSet(strict=strict)
        report = TracedCall(rules, blocks, chosen).report(module_or_fn, args, kwargs)
        rules.warn()
        return report

    return traced


class _WatchedForward(functools.partial[Any]):
    """Wraps a `forward` that was set on one module. A deep copy leaves the wrapper behind."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        _, forward = self.args
        return copy.deepcopy(forward, memo)


class TracedCall:
    """One call of a traced function."""

    def __init__(
        self, rules: RuleSet, repeat: tuple[Any, ...], software: SoftwareLike = "torch-eager"
    ) -> None:
        self.software = resolve_software(software)
        self.tape, self.state = Tape(compiled=self.software.compiles), ReachableObjects()
        self.user_tensors = UserTensors(self.tape)
        self.recorder = Recorder(self.tape, self.user_tensors, rules)
        self.function_mode = FunctionMode(self.recorder)
        self.regions = Regions(self.function_mode, self.state)
        self.replay = Replay(self.recorder, self.state, repeat)
        self.user_tensors.arguments = self.state.arguments
        self._thread = threading.get_ident()
        self._entered = self.regions.modules
        self._had_state = False
        self._called: set[int] = set()
        self._fsdp_groups: list[Any] = []

    def report(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Report:
        with gc_paused(), _compat.unset_fake_temporarily():
            return as_report(analyse(self._program(fn, args, kwargs)), self.software)

    def _program(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Program:
        tape, state = self.tape, self.state
        try:
            for name, argument in (*zip(_argument_names(fn), args, strict=False), *kwargs.items()):
                state.explore(name, argument, argument=True)
            state.explore("model" if isinstance(fn, Module) else "fn", fn)
            self._register_new_objects()
            for key in state.arguments:
                self._hold(state.tensors[key][1])
            with self._watching():
                result = fn(*args, **kwargs)
                tape.open = False
            del result
        except RuntimeError as error:
            if not _compat.came_from_constructing_ddp(error):
                raise
            raise ValueError(
                "trace: the traced call constructs a DistributedDataParallel. Wrap the model before "
                "the trace. If it uses replicate(), also call it once, under torch.no_grad()."
            ) from None
        finally:
            tape.open = False
            state.restore()
            self.user_tensors.restore()
        return self._finish(fn)

    def _register_new_objects(self) -> None:
        """Name and save the modules and tensors that have been found since the last call."""
        state, user_tensors = self.state, self.user_tensors
        roots = [root for _, root in state.name_modules()]
        for root in roots:
            for module in root.modules():
                for _, tensor in _compat.own_tensors(module):
                    self.tape.owners.setdefault(id(tensor), state.paths[id(module)])
        for key, (name, tensor) in state.tensors.items():
            if key not in user_tensors.names and not is_traced(tensor):
                self._name(tensor, name)
                user_tensors.remember(tensor)
                if not tensor.is_leaf:  # a backward pass would use up the user's graph
                    user_tensors.replaced[key] = None
                elif tensor.grad is not None:
                    self._name(tensor.grad, f"{name}.grad")
        self.replay.attach(roots)
        for root in roots:
            for module in root.modules():
                self._watch_forward(module)
                self._adapt_wrapper(module)

    def _adapt_wrapper(self, module: Module) -> None:
        if isinstance(module, DistributedDataParallel) and hasattr(module, "reducer"):
            TracedReducer(module, self.recorder)
        for group in _compat.fsdp_groups(module):
            self._fsdp_groups.append(group)
            if _compat.offloads(group):
                self.recorder.rules.doubt(OFFLOAD)
            if any(sharded.is_meta for sharded, _ in _compat.sharded_parameters(group)):
                _compat.allow_meta(group)
                self.function_mode.fsdp_on_meta = True

    def _name(self, tensor: torch.Tensor, name: str) -> None:
        for part in (tensor, *_compat.plain_tensors(tensor)):
            self.user_tensors.names[id(part)] = name

    def _watch_forward(self, module: Module) -> None:
        """Name the layer even if `forward` is called directly, which skips a module's hooks.

        Restoring the module takes the wrapper off again.
        """
        own, inherited = (
            vars(module).get("forward"),
            inspect.getattr_static(type(module), "forward"),
        )
        if own is not None:
            if callable(own):
                wrapper = _WatchedForward(self._in_layer, module, own)
                vars(module)["forward"] = functools.update_wrapper(wrapper, own, updated=())
        elif inspect.isfunction(inherited):
            # A bound method follows the module into a deep copy, where a closure would not.
            @functools.wraps(inherited)
            def forward(this: Module, /, *args: Any, **kwargs: Any) -> Any:
                return self._in_layer(this, types.MethodType(inherited, this), *args, **kwargs)

            vars(module)["forward"] = types.MethodType(forward, module)

    def _in_layer(
        self, module: Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if not self.tape.open or (self._entered and self._entered[-1] is module):
            return forward(*args, **kwargs)
        self._enter(module, args)
        try:
            return forward(*args, **kwargs)
        finally:
            self._leave(module)

    def _mark_roles(self, tensors: list[Any], role: str) -> None:
        for tensor in tensors:
            for plain in _compat.plain_tensors(tensor):
                self.user_tensors.abstract(plain).buffer.allocation.value.role = role

    def _hold(self, tensor: torch.Tensor) -> None:
        """Count a tensor, with its gradient, as in memory whether or not an op reads it."""
        for plain in _compat.plain_tensors(tensor):
            self.user_tensors.abstract(plain)
        if tensor.is_leaf and tensor.grad is not None:
            self._hold(tensor.grad)

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for handle in (
                module_hooks.register_module_forward_pre_hook(self._enter),
                module_hooks.register_module_forward_hook(self._leave, always_call=True),
                register_optimizer_step_pre_hook(self._start_step),
                register_optimizer_step_post_hook(self._end_step),
            ):
                stack.enter_context(handle)
            stack.callback(watcher.reset, watcher.set(self.regions.enter))
            stack.enter_context(_compat.optimizers_as_on_a_gpu())
            _keep_compiler_off(stack)
            # Autograd would run a GPU's backward pass on another thread, which is not traced.
            with (
                torch.autograd.set_multithreading_enabled(False),
                self.function_mode,
                self.recorder,
            ):
                yield

    def _enter(self, module: Module, _: Any) -> None:
        if threading.get_ident() != self._thread:
            return
        if id(module) not in self.state.paths:
            with _compat.no_function_mode():
                self.state.explore(type(module).__name__, module)
                self._register_new_objects()
        self._called.add(id(module))
        for span in self.regions.open:
            if span.depth == len(self._entered):
                span.blocks.append(module)
        parent = self.tape.here().scope
        path = self.state.paths.get(id(module), type(module).__name__)
        if parent.module is None or f"{path}/".startswith(f"{parent.module}/".lstrip("/")):
            layer = f"{parent.layer}/{path[len(parent.module or '') :].lstrip('/')}".strip("/")
        else:
            layer = path or parent.layer
        self.tape.push(CallScope(parent, layer, path))
        self._entered.append(module)

    def _leave(self, module: Module, *_: Any) -> None:
        if threading.get_ident() == self._thread and self._entered and self._entered[-1] is module:
            self._entered.pop()
            self.tape.pop()

    def _start_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if threading.get_ident() != self._thread:
            return
        with _compat.no_function_mode():
            self.state.explore("optimizer", optimizer)
            self._register_new_objects()
            for tensor in _state_tensors(optimizer):
                self._hold(tensor)
        self._had_state = bool(optimizer.state)
        parent = self.tape.here().scope
        self.tape.push(CallScope(parent, parent.layer or "optimizer"))
        self.tape.optimizers.append(optimizer)

    def _end_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if threading.get_ident() == self._thread:
            self.tape.pop()
            self.tape.optimizers.pop()
            self._mark_roles(_state_tensors(optimizer), "optimizer")
            if self._had_state:
                self.tape.assumptions.pop(FIRST_STEP, None)
            elif any(optimizer.state.values()):
                self.tape.assume(FIRST_STEP)

    def _finish(self, fn: Any) -> Program:
        tape = self.tape
        parameters = self._used_parameters()
        self._mark_roles(parameters, "weights")
        fsdp.mark_roles(tape)
        copies = self.recorder.copies
        devices = world_size() if self.recorder.distributed or copies.model_axes else 1
        for op in tape.ops:
            op.region = op.scope.region()
            if op.graph is not None:
                op.region = op.region._replace(launcher=op.graph.launcher)
            op.shards = copies.shards(op, devices) if op.work.matmul_flops else 1
        # This changes lifetimes, which the blocks that did not run then copy.
        kernels = fuse_compiled(tape) if any(op.graph for op in tape.ops) else None
        names = self.replay.finish()
        self.regions.finish()
        for op in tape.ops if names else ():
            for old, new in names.items():
                if op.layer == old or op.layer.startswith(old + "/"):
                    op.layer = new + op.layer[len(old) :]
        fn = fn.func if isinstance(fn, functools.partial) else fn
        return Program(
            name=str(getattr(fn, "__name__", type(fn).__name__)),
            graph=Graph(nodes=list(in_device_order(tape, kernels))),
            mesh={"world": devices} if devices > 1 else {},
            params=sum(parameter.numel() for parameter in parameters),
            unknown_ops=self.recorder.rules.unknown,
            assumptions=[COMPILED if kernels else EAGER, *tape.assumptions],
            doubts=self.recorder.rules.doubts,
            lifetimes=list(tape.allocations),
        )

    def _used_parameters(self) -> list[Any]:
        """The parameters of each model that the call used. All of such a model is in memory."""
        used = self.user_tensors.used
        found = {key: t for key, (t, _) in used.items() if isinstance(t, torch.nn.Parameter)}
        for _, root in self.state.roots:
            own = {id(parameter): parameter for parameter in root.parameters()}
            if any(key in used for key in own) or not self._called.isdisjoint(
                map(id, root.modules())
            ):
                found |= own
                for tensor in (*own.values(), *root.buffers()):
                    self._hold(tensor)
        for group in self._fsdp_groups:
            for sharded, gathered in _compat.sharded_parameters(group):
                if found.pop(id(gathered), None) is not None:
                    found[id(sharded)] = sharded
                    self._hold(sharded)
        return list(found.values())


def _keep_compiler_off(stack: contextlib.ExitStack) -> None:
    """Until the stack closes, compiled code runs op by op, for the trace to fuse afterwards."""
    stack.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
    if "torch._dynamo" in sys.modules:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        return
    # Setting the stance imports the compiler, which takes seconds. So that waits for its first use.
    original = torch.compile

    def compile_lazily(*args: Any, **kwargs: Any) -> Any:
        if torch.compile is compile_lazily:
            torch.compile = original
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        return original(*args, **kwargs)

    torch.compile = compile_lazily
    stack.callback(setattr, torch, "compile", original)


def _state_tensors(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return tensors_in([dict(state) for state in optimizer.state.values()])


def _argument_names(fn: Any) -> Iterator[str]:
    try:
        parameters = inspect.signature(fn.forward if isinstance(fn, Module) else fn).parameters
    except (TypeError, ValueError):
        parameters = {}  # type: ignore[assignment]
    names = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    yield from names
    yield from (f"args[{index}]" for index in range(len(names), sys.maxsize))
