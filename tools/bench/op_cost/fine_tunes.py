"""Fine-tuning under Hugging Face's trainer, with adapters of rank 16. These runs set no constant.

`fine_tunes.csv` has those of foundation-model-stack/fms-acceleration at 876e2ed6fc (Apache-2.0).
A run with no figures ran out of memory.
"""

import csv
from pathlib import Path
from typing import Any, NamedTuple

from op_cost_tracer import trace_model
from op_cost_tracer._options.kinds import parse_mesh

_METHODS = {
    "full": {"weight_dtype": "bf16"},
    "lora": {"lora": 16},
    "qlora": {"lora": 16, "weight_dtype": "int4"},
}


class FineTune(NamedTuple):
    source: str
    hardware: str
    model: str
    method: str
    options: dict[str, Any]
    peak_bytes: int | None
    seconds: float | None

    def trace(self, software="transformers"):
        return trace_model(self.model, mode="train", software=software, **self.options)


def _read(row):
    options = {"batch": int(row["batch"]), "seq": int(row["seq"]), "remat": row["remat"]}
    options |= {"mesh": parse_mesh(row["mesh"])} if row["mesh"] else {}
    options |= {"lora_targets": row["targets"]} if row["targets"] else {}
    figures = (int(row["peak_bytes"]), float(row["seconds"])) if row["seconds"] else (None, None)
    names = (row[key] for key in FineTune._fields[:4])
    return FineTune(*names, options | _METHODS[row["method"]], *figures)


with Path(__file__).with_name("fine_tunes.csv").open(newline="") as _file:
    FINE_TUNES = [_read(row) for row in csv.DictReader(_file)]
