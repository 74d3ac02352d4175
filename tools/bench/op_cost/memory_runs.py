"""Published peak memory of training runs, as `trace_model` options. None set a constant.

These are the fine-tuning and torchtitan runs. SimuMax's are in `runs.csv`.
"""

import dataclasses
from typing import Any, NamedTuple

from op_cost_tracer import Software

SOURCES = {
    "torchtune": "pytorch/torchtune at bd2a0fc7c3, `README.md`",
    "torchtitan": "pytorch/torchtitan at b5bcd76c66, `benchmarks/llama3_h100_202412_torchtitan.md`",
}


class MemoryRun(NamedTuple):
    source: str
    name: str
    model: Any
    options: dict[str, Any]
    gib: float


def _torchtune(gib, software="torch-compile", **options):
    # Its recipes use the fused AdamW.
    own = dataclasses.replace(Software.named(software), fused_optimizer=True)
    options = {"batch": 2, "seq": 4096, "weight_dtype": "bf16", "software": own, **options}
    return MemoryRun("torchtune", "Llama 3.2 3B", "llama-3.2-3b", options, gib)


def _torchtitan(model, mesh, batch, seq, remat, software, gib):
    options = {"mesh": mesh, "batch": batch, "seq": seq, "remat": remat, "software": software}
    return MemoryRun("torchtitan", model, model, options, gib)


MEMORY_RUNS = [
    _torchtune(60.0, "torch-eager"),
    _torchtune(51.0),
    _torchtune(42.9, loss_chunks=8),
    _torchtune(24.9, loss_chunks=8, remat="full"),
    _torchtune(8.5, loss_chunks=8, remat="offload", lora=64),
    _torchtune(4.6, loss_chunks=8, remat="offload", lora=64, weight_dtype="int4"),
    _torchtitan("llama-3.1-8b", {"fsdp": 8}, 16, 8192, "dots", "torch-compile", 77.0),
    _torchtitan("llama-3.1-8b", {"fsdp": 128}, 256, 8192, "dots", "torch-compile", 62.0),
    _torchtitan("llama-3.1-70b", {"fsdp": 32, "tp": 8}, 512, 8192, "full", "torch-compile", 71.9),
]
