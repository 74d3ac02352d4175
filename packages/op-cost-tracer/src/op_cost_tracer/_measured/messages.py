"""The few fields that we read of XLA's protocol buffers. The library skips all the others.

Their numbers are those of `xplane.proto`, `hlo.proto` and `xla_data.proto` in openxla/xla.
"""

from __future__ import annotations

import functools
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# A type that ends in "*" is repeated. A map is a repeated message of a key and a value.
_MESSAGES: dict[str, dict[str, tuple[int, str]]] = {
    "Space": {"planes": (1, "Plane*")},
    "Plane": {
        "name": (2, "string"),
        "lines": (3, "Line*"),
        "kinds": (4, "KindEntry*"),
        "stat_names": (5, "KindEntry*"),
        "stats": (6, "Stat*"),
    },
    "Line": {"name": (2, "string"), "start_ns": (3, "int64"), "events": (4, "Event*")},
    "Event": {
        "kind": (1, "int64"),
        "offset_ps": (2, "int64"),
        "duration_ps": (3, "int64"),
        "stats": (4, "Stat*"),
    },
    "KindEntry": {"key": (1, "int64"), "value": (2, "Kind")},
    "Kind": {"name": (2, "string"), "display_name": (4, "string"), "stats": (5, "Stat*")},
    "Stat": {
        "key": (1, "int64"),
        "real": (2, "double"),
        "unsigned": (3, "uint64"),
        "signed": (4, "int64"),
        "text": (5, "string"),
        "data": (6, "bytes"),
        "reference": (7, "uint64"),
    },
    "Hlo": {"module": (1, "Module"), "buffers": (3, "Buffers")},
    "Buffers": {"allocations": (3, "Allocation*")},
    "Allocation": {"size": (2, "int64"), "is_argument": (5, "bool"), "is_constant": (12, "bool")},
    "Module": {"computations": (3, "Computation*")},
    "Computation": {"instructions": (2, "Instruction*"), "id": (5, "int64")},
    "Instruction": {
        "name": (1, "string"),
        "opcode": (2, "string"),
        "shape": (3, "Shape"),
        "metadata": (7, "Metadata"),
        "convolution": (16, "ConvolutionAxes"),
        "target": (28, "string"),
        "dot": (30, "DotAxes"),
        "id": (35, "int64"),
        "operands": (36, "int64*"),
        "called": (38, "int64*"),
        "config": (43, "bytes"),
    },
    "Shape": {
        "type": (2, "int32"),
        "sizes": (3, "int64*"),
        "parts": (4, "Shape*"),
        "layout": (5, "Layout"),
    },
    "Layout": {"minor_to_major": (1, "int64*")},
    "Metadata": {"op_name": (2, "string")},
    "DotAxes": {"summed": (1, "int64*"), "batch": (3, "int64*")},
    "ConvolutionAxes": {"kernel_outputs": (4, "int64")},
}


def parse(name: str, data: bytes | bytearray) -> Any:
    return _classes()[f"op_cost.{name}"].FromString(bytes(data))


@functools.cache
def _classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="op_cost.proto", package="op_cost")
    kinds = descriptor_pb2.FieldDescriptorProto
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for key, (number, written) in fields.items():
            label = kinds.LABEL_REPEATED if written.endswith("*") else kinds.LABEL_OPTIONAL
            field = message.field.add(name=key, number=number, label=label)
            kind = written.removesuffix("*")
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".op_cost.{kind}"
            else:
                field.type = getattr(kinds, f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
