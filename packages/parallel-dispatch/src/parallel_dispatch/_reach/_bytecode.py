"""What a function's compiled code does and refers to. Its source may have changed, or be gone."""

from __future__ import annotations

import bisect
import dis
import functools
import hashlib
import inspect
import itertools
import marshal
import types
from typing import Any, NamedTuple

from .._compat import exception_handlers

Chain = tuple[str, ...]  # a name, and the attributes that are read from it in turn

_LAYOUT = ("NOP", "EXTENDED_ARG")  # whether these appear depends on line breaks and docstrings
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_SIGNATURE_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_COROUTINE


class Reading(NamedTuple):
    """Facts about some code, and about the functions and classes that it defines."""

    digest: bytes  # the same whatever the comments, docstrings, line numbers and file name
    globals: list[Chain]
    locals: list[Chain]  # the closure's variables are among them
    imports: list[tuple[str, Chain]]  # a local name; the module, and the attributes it is bound to
    assigned: set[str]  # globals
    words: set[str]  # names and string constants


@functools.lru_cache(maxsize=8192)
def read_code(code: types.CodeType) -> Reading:
    ops = [op for op in dis.get_instructions(code) if op.opname not in _LAYOUT]
    reading = Reading(_digest(code, ops), [], [], _imports(ops), set(), set(code.co_names))
    for i, op in enumerate(ops):
        if op.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            reading.globals.append((op.argval, *_attributes_after(ops, i)))
        elif op.opname.startswith("LOAD_FAST") or op.opname.endswith("DEREF"):
            # From Python 3.13, one instruction may load two variables.
            *others, name = op.argval if isinstance(op.argval, tuple) else [op.argval]
            if not op.opname.startswith("STORE"):
                reading.locals.extend([*zip(others), (name, *_attributes_after(ops, i))])
        elif op.opname == "STORE_GLOBAL":
            reading.assigned.add(op.argval)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = read_code(constant)
            reading.globals.extend(inner.globals)
            reading.locals.extend(inner.locals)
            reading.imports.extend(inner.imports)
            reading.assigned.update(inner.assigned)
            reading.words.update(inner.words)
        else:
            members = constant if isinstance(constant, (tuple, frozenset)) else [constant]
            reading.words.update(x for x in members if isinstance(x, str))
    return reading._replace(
        globals=sorted(set(reading.globals)), locals=sorted(set(reading.locals))
    )


def _attributes_after(ops: list[dis.Instruction], position: int) -> list[str]:
    following = (ops[i] for i in range(position + 1, len(ops)))
    return [op.argval for op in itertools.takewhile(lambda op: op.opname in _ATTRIBUTES, following)]


def _imports(ops: list[dis.Instruction]) -> list[tuple[str, Chain]]:
    """What each `import` statement binds. A relative module's name starts with its dots."""
    found: list[tuple[str, Chain]] = []
    for i, op in enumerate(ops):
        if op.opname != "IMPORT_NAME":
            continue
        level, names = ops[i - 2].argval, ops[i - 1].argval
        module = "." * level + op.argval
        sources = [(module, name) for name in names] if names else [(module,)]
        stores = (x.argval for x in ops[i:] if x.opname.startswith("STORE_"))
        targets = (x[0] if isinstance(x, tuple) else x for x in stores)
        found += zip(targets, sources, strict=False)
    return found


def _digest(code: types.CodeType, ops: list[dis.Instruction]) -> bytes:
    position_of = functools.partial(bisect.bisect_left, [op.offset for op in ops])

    def argument(op: dis.Instruction) -> Any:
        if op.opcode in dis.hasjrel:
            return position_of(op.argval)
        if op.opcode in dis.hasconst:
            constant = code.co_consts[op.arg or 0]
            if isinstance(constant, types.CodeType):
                return read_code(constant).digest
            return [repr(constant)] if isinstance(constant, slice) else constant
        return op.argval if op.opcode in dis.hasname else op.arg

    steps = [(op.opname, argument(op)) for op in ops]
    handlers = [tuple(map(position_of, offsets)) for offsets in exception_handlers(code)]
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    signature = counts, parameters, code.co_freevars, code.co_flags & _SIGNATURE_FLAGS
    return hashlib.sha256(marshal.dumps((signature, steps, handlers), 2)).digest()
