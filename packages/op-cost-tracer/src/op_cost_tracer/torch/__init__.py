"""The PyTorch front end: the same `Report`, for a module or a function of tensors."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "op_cost_tracer.torch needs PyTorch. Install op-cost-tracer with its `torch` extra: "
        "uv pip install './packages/op-cost-tracer[torch]'",
        name="torch",
    ) from None

from op_cost_tracer.torch._abstract import DataDependentError
from op_cost_tracer.torch._measure import measure
from op_cost_tracer.torch._trace import trace

__all__ = ["trace", "measure", "DataDependentError"]
