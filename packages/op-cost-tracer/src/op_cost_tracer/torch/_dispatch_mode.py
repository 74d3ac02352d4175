"""The dispatch mode, which records each op in place of running it and returns abstract tensors.

Meta kernels are slow, and a model repeats itself. So all that follows from an op and the geometry
of its operands is worked out once, as an `Effect`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from op_cost_tracer._graph.nodes import Op
from op_cost_tracer._graph.op import OpInfo
from op_cost_tracer._graph.registry import RuleSet
from op_cost_tracer._graph.work import Kind, Work
from op_cost_tracer.torch import _compat, _values
from op_cost_tracer.torch._abstract import (
    CPU,
    META,
    AbstractStorage,
    AbstractTensor,
    DataDependentError,
    Geometry,
    Known,
    dtype_name,
    make_abstract,
    map_tensors,
    reshape_in_place,
    tensors_in,
)
from op_cost_tracer.torch._copies import Copies
from op_cost_tracer.torch._effect import Effect, OpResult
from op_cost_tracer.torch._tape import Tape, TracedOp
from op_cost_tracer.torch._user_tensors import UserTensors
from op_cost_tracer.torch.rules import collectives
from op_cost_tracer.torch.rules.arithmetic import OpCall, info, rule_by_kind
from op_cost_tracer.torch.rules.loops import loop_of
from op_cost_tracer.torch.rules.methods import eager_method
from op_cost_tracer.torch.rules.products import RULES, allows_tf32
from op_cost_tracer.torch.rules.traffic import ALIASES, FREE, mutated_names, traffic

aten = torch.ops.aten
NO_OVERFLOW = "A GradScaler is taken to find no overflow, so the optimiser takes its step."


class Recorder(_compat.DispatchMode):
    def __init__(self, tape: Tape, user_tensors: UserTensors, rules: RuleSet) -> None:
        super().__init__()
        self.tape, self.user_tensors, self.rules = tape, user_tensors, rules
        self.distributed, self.copies = False, Copies(user_tensors)
        self._budget = _values.BUDGET
        self._effects: dict[Any, Effect] = {}
        self._full_precision: dict[Work, Work] = {}
        self._composite: dict[Any, bool] = {}

    def __torch_dispatch__(
        self, func: _compat.OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return args[0].fake_device
        if _compat.is_inferring_dtensor_shape():
            return func(*args, **kwargs)
        if func is aten.empty.memory_format and _compat.is_making_causal_bias():
            # Its constructor accepts only a plain tensor.
            from torch.nn.attention.bias import CausalBias

            return _compat.make_subclass(CausalBias, func(*args, device=META))
        for kind in types:
            if kind is not AbstractTensor and _compat.is_traceable_wrapper_subclass_type(kind):
                with _compat.no_function_mode():
                    updating = bool(self.tape.optimizers)
                    self.copies.read_placements(_names(func)[1], args, in_optimizer=updating)
                return NotImplemented  # a DTensor, say, which comes back as ops on plain tensors
        with _compat.no_function_mode():
            if self._is_composite(func):
                with self:
                    return _compat.call_composite(func, *args, **kwargs)
            if func.namespace == "fsdp":
                with self:
                    return _compat.call_cpu_kernel(func, *args, **kwargs)
            if func is aten.convolution_backward.default and self._needs_two_kernels(args[-1]):
                rest = self._run(func, (*args[:-1], [False, *args[-1][1:]]), kwargs)
                return self._run(func, (*args[:-1], [True, False, False]), kwargs)[0], *rest[1:]
            if func is aten.lift_fresh.default:
                return self.user_tensors.adopt(args[0])
            return self._run(func, args, kwargs)

    def _is_composite(self, func: _compat.OpOverload) -> bool:
        """Whether to trace the parts of an op. Autograd does so itself, except in inference mode."""
        known = self._composite.get(func)
        if known is None:
            known = self._composite[func] = (
                _compat.is_composite(func)
                and _names(func)[1] not in RULES
                and _names(func)[0] not in self.rules.user_rules
            )
        return known

    def _needs_two_kernels(self, mask: list[bool]) -> bool:
        """The gradients of a convolution's input and of its weights are two kernels."""
        replaced = "aten.convolution_backward" in self.rules.user_rules
        return mask[0] and any(mask[1:]) and not replaced

    def refuse(self, what: str) -> NoReturn:
        raise DataDependentError(
            f"trace: {self.tape.here().line} needs the values in a tensor ({what}), but a trace has "
            "only shapes. Use torch.where or a mask in place of the branch or the selection, or "
            "give the size as a Python number."
        ) from None

    def _cache_key(
        self, items: Any, tensors: list[Any], abstracts: list[AbstractTensor]
    ) -> tuple[Any, ...]:
        key: list[Any] = []
        for item in items:
            kind = type(item)
            if kind is int or item is None:
                key.append(item)
            elif kind is list or kind is tuple:
                key.append(self._cache_key(item, tensors, abstracts))
            elif isinstance(item, torch.Tensor):
                abstract = item if kind is AbstractTensor else self.user_tensors.stand_in(item)
                tensors.append(item)
                abstracts.append(abstract)
                key.append(abstract.geometry)
            elif isinstance(item, float):
                key.append((float, float.__float__(item)))
            else:
                key.append((kind, id(item) if kind is torch.ScriptObject else item))
        return tuple(key)

    def _run(self, func: _compat.OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tensors: list[Any] = []
        abstracts: list[AbstractTensor] = []
        key: Any = func, self._cache_key(args, tensors, abstracts)
        if kwargs:
            key = *key, tuple(kwargs), self._cache_key(kwargs.values(), tensors, abstracts)
        if len(abstracts) > 1:  # an operand that is given twice is read once
            places = [(id(abstract.buffer), id(abstract.geometry)) for abstract in abstracts]
            if len(set(places)) < len(places):
                first = {place: i for i, place in reversed(list(enumerate(places)))}
                key = *key, tuple(first[place] for place in places)
        effect = self._effects.get(key)
        if effect is None:
            if func.namespace == "profiler":
                return func(*args, **kwargs)
            with _compat.no_dispatch_mode():
                effect, reusable = self._find_effect(func, args, kwargs, abstracts)
            if reusable:
                self._effects[key] = effect

        tape = self.tape
        scope, phase, line, graph, wrapper = tape.here()
        work = effect.work or _NO_WORK
        if work.matmul_flops and work.dtype == "float32" and not allows_tf32(effect.name):
            work = self._without_tf32(work)
        labels = scope.layer, phase, line
        op = TracedOp(
            effect.name,
            work,
            [],
            [],
            *labels,
            scope=scope,
            graph=graph,
            wrapper=wrapper,
            loop=effect.loop,
        )
        result = self._make_results(effect.results, op, tensors, abstracts)
        if effect.work is not None and scope is not tape.silent:
            op.inputs = [abstracts[index].buffer.allocation.value for index in effect.read]
            op.outputs += [abstracts[index].buffer.allocation.value for index in effect.mutated]
            tape.ops.append(op)
            if self.copies.axes:
                changed = [abstracts[index] for index in effect.mutated]
                made = [t for t in tensors_in(result) if type(t) is AbstractTensor]
                self.copies.follow(op, abstracts, changed + made)
        if func is aten._amp_foreach_non_finite_check_and_unscale_.default:
            tape.assume(NO_OVERFLOW)  # the op's `found_inf` flag stays a known zero
        elif effect.small or effect.mutated:
            self._budget -= _values.propagate(
                func, args, kwargs, abstracts, effect, result, self._budget
            )
        return result

    def _without_tf32(self, work: Work) -> Work:
        if work not in self._full_precision:
            self._full_precision[work] = dataclasses.replace(work, precision="float32_highest")
        return self._full_precision[work]

    def _make_results(
        self, result: Any, op: Op, tensors: list[Any], abstracts: list[AbstractTensor]
    ) -> Any:
        kind = type(result)
        if kind is not OpResult:
            if kind is tuple or kind is list:
                return kind([self._make_results(item, op, tensors, abstracts) for item in result])
            return result
        geometry, operand, same, size = result
        if operand < 0:
            allocation = self.tape.allocate(geometry.type, size, op)
            op.outputs.append(allocation.value)
            return make_abstract(geometry, AbstractStorage(self.tape, allocation))
        tensor, abstract = tensors[operand], abstracts[operand]
        if not same:
            if torch.is_inference_mode_enabled() and not tensor.is_inference():
                with torch.inference_mode(False):  # a view shares its base's version counter
                    return make_abstract(geometry, abstract.buffer)
            return make_abstract(geometry, abstract.buffer)
        if geometry is not abstract.geometry:
            if size > abstract.buffer.allocation.bytes:
                abstract.buffer = AbstractStorage(
                    self.tape, self.tape.allocate(geometry.type, size, op)
                )
            reshape_in_place(abstract, geometry)
            if tensor is not abstract:
                self.user_tensors.reshape(tensor, abstract)
        return tensor

    def _find_effect(
        self,
        func: _compat.OpOverload,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        abstracts: list[AbstractTensor],
    ) -> tuple[Effect, bool]:
        """The effect of an op, and whether it holds for all operands of the same geometry."""
        full_name, name = _names(func)
        places = [(id(abstract.buffer), id(abstract.geometry)) for abstract in abstracts]
        made = {
            place: abstract.geometry.meta()
            for place, abstract in zip(places, abstracts, strict=True)
        }
        metas = [made[place] for place in places]
        supply = iter(metas)
        meta_args, meta_kwargs = map_tensors(lambda _: next(supply), (args, kwargs))
        schema = _compat.schema(func)
        named = {arg.name: arg.default_value for arg in schema.arguments}
        named.update(zip(named, meta_args, strict=False), **meta_kwargs)
        device = _device(named.get("device"), abstracts)
        if any(arg.name == "device" and arg.kwarg_only for arg in schema.arguments):
            meta_kwargs = {**meta_kwargs, "device": META}
            meta_kwargs.pop("pin_memory", None)

        reusable = func.namespace != "c10d"
        if name in ("wait_tensor", "_wrap_tensor_autograd"):
            returned = meta_args[0]
        elif not reusable:
            returned = collectives.finished(schema, meta_args)
        else:
            try:
                returned = _values.run_on_meta(func, meta_args, meta_kwargs)
            except (RuntimeError, ValueError) as error:
                if not _values.needs_values(func, error):
                    raise self._explain(full_name, error) from None
                returned, reusable = (
                    _values.run_on_values(self.values_of, func, args, kwargs, abstracts),
                    False,
                )

        mutated_tensors = tensors_in(
            [named[key] for key in mutated_names(schema, OpCall(name, named, []))]
        )
        if func.namespace == "c10d":
            mutated_tensors = tensors_in(meta_args[0])
        positions = {id(meta): index for index, meta in reversed(list(enumerate(metas)))}
        storages = {
            _compat.storage_id(meta.untyped_storage()): positions[id(meta)] for meta in metas
        }
        aliases = func.is_view or name in ALIASES
        fresh = []

        def describe(tensor: torch.Tensor) -> OpResult:
            self.user_tensors.check_dense(tensor)
            same = id(tensor) in positions and not aliases
            storage = tensor.untyped_storage()
            operand = (
                positions[id(tensor)] if same else storages.get(_compat.storage_id(storage), -1)
            )
            operand = 0 if aliases else operand
            if operand < 0:
                fresh.append(tensor)
            place = device if operand < 0 else abstracts[operand].geometry.device
            return OpResult(
                self.user_tensors.geometry_of(tensor, place), operand, same, storage.nbytes()
            )

        results = map_tensors(describe, returned)
        call = OpCall(name, named, tensors_in(returned) or mutated_tensors)
        mutated = tuple(dict.fromkeys(positions[id(tensor)] for tensor in mutated_tensors))
        small = _values.is_small(func, name, call.outputs)
        free = name in FREE or torch.Tag.inplace_view in func.tags
        free = free or (name == "copy" and metas[0] is metas[1])
        free = func.namespace == "aten" and (free or not (fresh or mutated))
        if (free or aliases) and full_name not in self.rules.user_rules:
            return Effect(full_name, None, results, (), mutated, small), reusable

        geometries = {
            id(meta): abstract.geometry for meta, abstract in zip(metas, abstracts, strict=True)
        }
        reads, moved = traffic(schema, call, geometries, fresh)
        work = self._work(func, full_name, call, args, kwargs)
        # What is updated in place is an operand too, though its bytes are counted as updated.
        reads = {id(metas[index]): 0 for index in mutated} | reads
        work = dataclasses.replace(work, reads=tuple(reads.values()), traffic=work.traffic or moved)
        read = tuple(positions[key] for key in reads)
        is_torchs = func.namespace == "aten" and full_name not in self.rules.user_rules
        loop = loop_of(call, func.tags) if is_torchs else None
        return Effect(full_name, work, results, read, mutated, small, loop), reusable

    def _explain(self, name: str, error: Exception) -> Exception:
        text = str(error)
        if "fake impl" in text or ("Meta" in text and isinstance(error, NotImplementedError)):
            return NotImplementedError(
                f"trace: {name}, at {self.tape.here().line}, has no meta kernel to give the shapes "
                "of its results. Add one with torch.library.register_fake."
            )
        return error

    def _work(
        self,
        func: _compat.OpOverload,
        name: str,
        call: OpCall,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Work:
        if name in self.rules.user_rules:
            return self.rules.user_work(_op_info(name, func, call))
        if func.namespace in collectives.NAMESPACES:
            self.distributed = True
            if known := collectives.collective_work(call):
                return known
        elif func.namespace in ("aten", "prims"):
            if found := RULES.get(call.name) or rule_by_kind(call.name, func.tags):
                work = found(call)
                return dataclasses.replace(work, method=eager_method(call, work, func.tags))
            if parts := self._decomposed(func, call, args, kwargs):
                return parts
        return self.rules.unknown_work(_op_info(name, func, call), self.tape.here().line)

    def _decomposed(
        self, func: _compat.OpOverload, call: OpCall, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Work | None:
        """One kernel with the arithmetic of the simpler ops that torch can write it as."""
        decomposition = _compat.decomposition(func)
        if decomposition is None:
            return None
        tape = Tape()
        inner = Recorder(tape, UserTensors(tape), RuleSet(strict=False))
        args, kwargs = map_tensors(self.user_tensors.blank, (args, kwargs))
        try:
            with _compat.dispatch_enabled(), inner:
                decomposition(*args, **kwargs)
        except (RuntimeError, ValueError, TypeError, AssertionError):
            return None
        if inner.rules.unknown:
            return None
        products = sum(op.work.matmul_flops for op in tape.ops)
        return Work(Kind.KERNEL, call.dtype, products, sum(op.work.other_flops for op in tape.ops))

    def blanks(self, geometries: list[Geometry], name: str) -> list[AbstractTensor]:
        """New tensors that no recorded op writes."""
        tape, producer = self.tape, self.tape.label(name)
        return [
            make_abstract(
                f, AbstractStorage(tape, tape.allocate(f.type, f.span * f.dtype.itemsize, producer))
            )
            for f in geometries
        ]

    def values_of(self, tensor: torch.Tensor, what: str) -> Any:
        """The real tensor with the values of this one, if those are known."""
        abstract = self.user_tensors.abstract(tensor)
        if not abstract.buffer.known or abstract.values is None:
            self.refuse(what)
        if abstract.buffer.known is Known.FROM_DATA:
            self.tape.assume(
                f"{self.tape.here().line} depends on values, and followed those given."
            )
        return abstract.values


_NO_WORK = Work(Kind.VIEW, "")


def _names(func: _compat.OpOverload) -> tuple[str, str]:
    """The name that users see, and the key in the rule tables, which an in-place form shares."""
    name = _compat.schema(func).name.replace("::", ".")
    short = name.partition(".")[2]
    return name, short if short.endswith("__") else short.removesuffix("_")


def _device(asked: Any, abstracts: list[AbstractTensor]) -> Any:
    if asked is not None:
        return torch.device(asked)
    return next(
        (abstract.geometry.device for abstract in abstracts if abstract.geometry.device != CPU), CPU
    )


def _op_info(name: str, func: _compat.OpOverload, call: OpCall) -> OpInfo:
    outs = {arg.name for arg in _compat.schema(func).arguments if arg.is_out}
    args = {key: arg for key, arg in call.args.items() if key not in outs}
    params = {key: _plain(arg) for key, arg in args.items() if not tensors_in(arg)}
    return OpInfo(name, tuple(map(info, tensors_in(args))), tuple(map(info, call.outputs)), params)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value if value is None or isinstance(value, int | float | str) else dtype_name(value)
