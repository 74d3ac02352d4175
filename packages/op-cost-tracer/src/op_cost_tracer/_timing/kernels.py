"""The time of a kernel, by the roofline model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from op_cost_tracer._analysis.rows import KernelRow
from op_cost_tracer._graph.work import HOST_COPIES
from op_cost_tracer._hardware.profile import Profile
from op_cost_tracer._util.dtypes import dtype_bits, peak_name

CAUSES = ("compute", "memory", "communication", "launch")
ASSUMED_HOST_BANDWIDTH = 32e9  # PCIe 4.0 x16, for a profile that gives none


class Times(NamedTuple):
    """Seconds by cause, from `Estimate.layers`.

    Attributes:
        compute: in kernels that are limited by arithmetic.
        memory: in kernels that are limited by memory bandwidth.
        communication: in communication that other work does not hide.
        launch: in launching kernels.
    """

    compute: float = 0.0
    memory: float = 0.0
    communication: float = 0.0
    launch: float = 0.0

    @property
    def seconds(self) -> float:
        """The sum of the four causes."""
        return sum(self)

    @property
    def bound(self) -> str:
        """The name of the largest cause."""
        return CAUSES[self.index(max(self))]


def peak(peaks: Mapping[str, float], precision: str) -> float:
    """FLOP/s at a precision, which is a dtype or, as in "bfloat16*3", some passes in a dtype."""
    passes = int(precision.partition("*")[2] or 1)
    return peaks[peak_dtype(peaks, precision)] / passes


def peak_dtype(peaks: Mapping[str, float], dtype: str) -> str:
    """The dtype whose peak applies: itself, else the narrowest wider float, else the slowest."""
    dtype = peak_name(dtype.partition("*")[0])
    if dtype in peaks:
        return dtype
    bits = dtype_bits(dtype) // (2 if dtype.startswith("complex") else 1)
    wider = [
        name for name in peaks if "float" in name and "_" not in name and dtype_bits(name) >= bits
    ]
    return min(wider, key=dtype_bits) if wider else min(peaks, key=peaks.__getitem__)


def kernel_times(kernel: KernelRow, hardware: Profile) -> Times:
    """The time of one run of a kernel: the longer of its compute and memory times."""
    efficiency = hardware.efficiency
    if kernel.kernel_class in HOST_COPIES:
        bandwidth = (hardware.host_bandwidth or ASSUMED_HOST_BANDWIDTH) * efficiency.links
        return Times(communication=kernel.bytes_moved / bandwidth + hardware.launch)
    compute = kernel.other_flops / (peak(hardware.vector, kernel.dtype) * efficiency.vector)
    if kernel.matmul_flops:
        rate = peak(hardware.matmul, kernel.precision) * _matmul_share(kernel, hardware)
        compute = max(compute, kernel.matmul_flops / rate)
    cached = min(1, hardware.cache / kernel.bytes_moved) ** 2 if kernel.bytes_moved else 0
    share = efficiency.memory * (efficiency.matmul_memory if kernel.kernel_class == "matmul" else 1)
    memory = (1 - cached) * kernel.bytes_moved / (hardware.memory_bandwidth * share)
    if cached:
        memory += cached * kernel.bytes_moved / hardware.cache_bandwidth
    seconds = max(compute, memory) + efficiency.ridge * min(compute, memory) * bool(
        kernel.matmul_flops
    )
    if compute >= memory:
        return Times(compute=seconds, launch=hardware.launch)
    return Times(memory=seconds, launch=hardware.launch)


def _matmul_share(kernel: KernelRow, hardware: Profile) -> float:
    efficiency = hardware.efficiency
    if kernel.kernel_class == "attention":
        # This share already allows for the softmax.
        return efficiency.attention * (
            efficiency.attention_backward if kernel.phase == "backward" else 1
        )
    if kernel.kernel_class == "scan":
        return efficiency.scan
    # Filling and draining the matrix units takes a fixed time, which short axes feel most.
    waste = sum(efficiency.half_size / max(size, 1) for size in kernel.dims)
    bits = dtype_bits(peak_dtype(hardware.matmul, kernel.precision))
    narrow = {8: efficiency.matmul_8bit, 4: efficiency.matmul_4bit}.get(bits, 1.0)
    grouped = efficiency.grouped if kernel.kernel_class == "grouped_matmul" else 1.0
    return min(1.0, efficiency.matmul * narrow) * grouped / (1 + waste)
