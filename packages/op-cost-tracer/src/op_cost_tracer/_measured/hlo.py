"""The name and the work of each instruction of a compiled program, which an xplane file embeds."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from op_cost_tracer._analysis.rows import KernelRow
from op_cost_tracer._graph.formulas import matmul
from op_cost_tracer._graph.methods import Method
from op_cost_tracer._graph.op import TensorInfo
from op_cost_tracer._graph.work import Work
from op_cost_tracer._measured.messages import parse
from op_cost_tracer._timing.timeline import MMAP_THRESHOLD

_DTYPES = {
    1: "bool",
    2: "int8",
    3: "int16",
    4: "int32",
    5: "int64",
    6: "uint8",
    7: "uint16",
    8: "uint32",
    9: "uint64",
    10: "float16",
    11: "float32",
    12: "float64",
    15: "complex64",
    16: "bfloat16",
    18: "complex128",
    21: "int4",
    22: "uint4",
    **dict.fromkeys((19, 20, 23, 24, 25), "float8_e4m3fn"),
}
_PARTIAL_READS = {"slice", "dynamic-slice", "gather"}
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}  # the position of what they write
_REARRANGING = {"parameter", "bitcast", "reshape", "transpose", "copy", "tuple"}
_FREE = {*_REARRANGING, *_PARTIAL_READS, *_UPDATES, "constant", "broadcast", "get-tuple-element"}
_NO_RULE = ("-start", "-done", "custom-call", "sort", "fft", "cholesky", "triangular-solve")
_HOLDERS = ("fusion", "call", "while")
_NUMBERED = "op_cost_tag_"
_FARTHEST = 4  # an instruction that the compiler added takes the name of one this near

Instruction = Any


class Described(NamedTuple):
    opcode: str
    op_name: str  # JAX's scopes and primitive
    work: KernelRow | None


class CompiledProgram:
    def __init__(self, data: bytes) -> None:
        hlo = parse("Hlo", data)
        # On a CPU, each run gets its large results and a large heap anew from the system.
        self.fresh_bytes = sum(
            block.size
            for block in hlo.buffers.allocations
            if block.size >= MMAP_THRESHOLD and not (block.is_argument or block.is_constant)
        )
        self._computations = {c.id: c for c in hlo.module.computations}
        # What the name of an op of the user's own holds. `measure` gives each a numbered scope.
        self._mark = _NUMBERED if _NUMBERED.encode() in data else "/"
        self._named: dict[str, tuple[int, Instruction]] = {}
        self._by_id: dict[tuple[int, int], Instruction] = {}
        self._users: dict[tuple[int, int], list[Instruction]] = defaultdict(list)
        for home, computation in self._computations.items():
            for instruction in computation.instructions:
                self._named[instruction.name] = home, instruction
                self._by_id[home, instruction.id] = instruction
                for operand in instruction.operands:
                    self._users[home, operand].append(instruction)

    def describe(self, name: str) -> Described | None:
        if name not in self._named:
            return None
        home, instruction = self._named[name]
        try:
            work = self._work(home, instruction)
        except (LookupError, ValueError, TypeError, ArithmeticError):  # a form that we do not know
            work = None
        return Described(instruction.opcode, self._nearest_name(home, instruction), work)

    def _operands(self, home: int, instruction: Instruction) -> list[Instruction]:
        keys = ((home, operand) for operand in instruction.operands)
        return [self._by_id[key] for key in keys if key in self._by_id]

    def _body(self, home: int, instruction: Instruction, depth: int = 0) -> list[tuple[int, Any]]:
        """What runs in a fusion, a call or a loop, or else the instruction itself."""
        inner = instruction.called[0] if instruction.called else -1
        if instruction.opcode not in _HOLDERS or inner not in self._computations or depth > 2:
            return [(home, instruction)]
        parts = self._computations[inner].instructions
        return [found for part in parts for found in self._body(inner, part, depth + 1)]

    def _own_name(self, home: int, instruction: Instruction, mark: str) -> str:
        """A fusion is named after its matmul, or else its last op, as in our own reports."""
        body = [part for _, part in self._body(home, instruction)]
        products = [part for part in body if part.opcode in ("dot", "convolution")]
        names = (part.metadata.op_name for part in (*products, instruction, *body[::-1]))
        return next((name for name in names if isinstance(name, str) and mark in name), "")

    def _nearest_name(self, home: int, instruction: Instruction) -> str:
        """An instruction that the compiler or a loop added gets the scopes of one that it serves."""
        own, ring = self._own_name(home, instruction, "/"), [instruction]
        for _ in range(_FARTHEST):
            for near in ring:
                if name := self._own_name(home, near, self._mark):
                    primitive = (name if near is instruction else own).rpartition("/")[2]
                    return f"{name.rpartition('/')[0]}/{primitive}"
            users = [user for near in ring for user in self._users[home, near.id]]
            operands = [x for near in ring for x in self._operands(home, near)]
            ring = [near for near in (*users, *operands) if near.opcode != "tuple"][:16]
        return own

    def _work(self, home: int, instruction: Instruction) -> KernelRow | None:
        if instruction.opcode in ("call", "while"):  # the trips are not known
            return None
        body = self._body(home, instruction)
        found = (_product(part, self._operands(at, part)) for at, part in body)
        products = [work for work in found if work is not None]
        if not products and instruction.opcode.endswith(_NO_RULE):
            return None
        other = sum(
            max(_array(x).size for x in (part, *self._operands(at, part)))
            for at, part in body
            if part.opcode not in _FREE and not products
        )
        largest = max(products, key=lambda work: work.matmul_flops, default=None)
        return kernel_row(
            name=instruction.name,
            dtype=largest.dtype if largest else _array(instruction).dtype,
            matmul_flops=sum(work.matmul_flops for work in products),
            other_flops=other,
            moved=self._bytes(home, instruction, body),
            dims=(largest and largest.dims) or (),
        )._replace(method=self._method(body))

    def _bytes(self, home: int, instruction: Instruction, body: list[tuple[int, Any]]) -> int:
        """Its results and operands, but of an array that is sliced or updated, only that part."""
        results = list(_arrays(instruction.shape))
        if instruction.opcode == "custom-call":  # the others are scratch space
            results = results[:1]
        moved = sum(array.bytes for array in results)
        moved += sum(_array(x).bytes for x in self._operands(home, instruction))
        skipped = {}
        for at, part in body:
            operands = self._operands(at, part)
            if part.opcode in _PARTIAL_READS:
                skipped[operands[0].name] = _array(operands[0]).bytes - _array(part).bytes
            elif part.opcode in _UPDATES:
                update = _array(operands[_UPDATES[part.opcode]])
                skipped[operands[0].name] = 2 * _array(part).bytes - update.bytes
        return max(0, moved - sum(skipped.values()))

    def _method(self, body: list[tuple[int, Any]]) -> Method | None:
        rearranges = all(part.opcode in _REARRANGING for _, part in body)
        for at, part in body:
            operands = self._operands(at, part)
            if rearranges and part.opcode in ("transpose", "copy"):
                if part.opcode == "transpose" or _order(part) != _order(operands[0]):
                    return Method("transposing")
            elif _summed_axes(part) and any(_row_bytes(x) % 16 for x in (part, *operands[:2])):
                return Method("unaligned")
        return None


def kernel_row(
    name: str, dtype: str, matmul_flops: int, other_flops: int, moved: int, dims: Sequence[int] = ()
) -> KernelRow:
    return KernelRow(
        name=name,
        layer="",
        phase="forward",
        dtype=dtype,
        runs=1,
        matmul_flops=matmul_flops,
        other_flops=other_flops,
        bytes_moved=moved,
        dims=tuple(dims),
        kernel_class="matmul" if matmul_flops else "elementwise",
        live_bytes=0,
        precision=dtype,
        path_runs=1,
    )


def _arrays(shape: Any) -> Iterator[TensorInfo]:
    if not shape.parts:
        yield TensorInfo(tuple(abs(size) for size in shape.sizes), _DTYPES.get(shape.type, "int8"))
    for part in shape.parts:
        yield from _arrays(part)


def _array(instruction: Instruction) -> TensorInfo:
    return next(_arrays(instruction.shape))


def _order(instruction: Instruction) -> list[int]:
    shape = instruction.shape.parts[0] if instruction.shape.parts else instruction.shape
    return [axis for axis in shape.layout.minor_to_major if shape.sizes[axis] > 1]


def _row_bytes(instruction: Instruction) -> int:
    """The length of a matrix's rows in memory. A vector has none."""
    array, order = _array(instruction), _order(instruction)
    return TensorInfo((array.shape[order[0]],), array.dtype).bytes if len(order) > 1 else 0


def _summed_axes(instruction: Instruction) -> tuple[list[int], list[int]] | None:
    """The summed and the batch axes of a product's first operand, also if a library runs it."""
    if instruction.opcode == "dot":
        return list(instruction.dot.summed), list(instruction.dot.batch)
    if instruction.opcode == "custom-call" and b"dot_dimension_numbers" in instruction.config:
        config = json.loads(instruction.config)["gemm_backend_config"]["dot_dimension_numbers"]
        summed, batch = config["lhs_contracting_dimensions"], config["lhs_batch_dimensions"]
        return list(map(int, summed)), list(map(int, batch))
    return None


def _product(instruction: Instruction, operands: list[Instruction]) -> Work | None:
    result, arrays = _array(instruction), [_array(operand) for operand in operands[:2]]
    if axes := _summed_axes(instruction):
        lhs, rhs = arrays
        k, batch = (math.prod(lhs.shape[axis] for axis in group) for group in axes)
        m = lhs.size // (k * batch)
        return matmul(lhs, rhs, batch, m, result.size // (m * batch), k)
    if instruction.opcode == "convolution" or "$conv" in instruction.target:
        # A library's backward passes do the products of the forward one, on the same three arrays.
        image, window = arrays
        if "BackwardInput" in instruction.target:
            image, result = result, image
        elif "BackwardFilter" in instruction.target:
            window, result = result, window
        n = window.shape[instruction.convolution.kernel_outputs]
        return matmul(image, window, 1, result.size // n, n, window.size // n)
    return None
