"""Read torch tensors as NumPy arrays. A program that has one has imported torch already."""

from __future__ import annotations

import sys
from typing import Any

import jax.numpy as jnp
import numpy as np


def is_tensor(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def tensor_dtype(tensor: Any) -> np.dtype:
    """NumPy's dtype of the same name. A quantized tensor stands for its float32 values."""
    name = "float32" if tensor.is_quantized else str(tensor.dtype).removeprefix("torch.")
    try:
        return jnp.dtype(name)
    except TypeError:
        raise ValueError(
            f"JAX has no dtype like {tensor.dtype}. Convert the tensor with its to() or view()."
        ) from None


def tensor_values(tensor: Any) -> np.ndarray:
    """The tensor as an array, which is a view of it if it is dense and on the CPU."""
    torch, dtype = sys.modules["torch"], tensor_dtype(tensor)
    tensor = tensor.detach()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    tensor = tensor.to_dense()
    if dtype.type.__module__ != "numpy":  # torch will not export bfloat16 or float8, but their bits
        tensor = tensor.resolve_neg().view(torch.int16 if dtype.itemsize == 2 else torch.int8)
    return tensor.numpy(force=True).view(dtype)
