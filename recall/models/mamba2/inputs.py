"""What lies around Mamba-2's scan, in Recall's own model and in transformers' alike."""

from functools import partial

import torch
from torch import Tensor

from recall.kernels.cpu.launch import untraced
from recall.kernels.interface import Inputs
from recall.kernels.linear import rowwise
from recall.kernels.scan import on_triton
from recall.models.variant import Variant

Limits = tuple[float, float]  # of dt

_NO_LIMITS = (0, float("inf"))


def scan_inputs(variant: Variant, index: int, limits: Limits, tensors: Inputs) -> Inputs:
    """Returns the tensors of `scan` in layer `index`.

    `tensors` are x [batch, T, H, P], dt [batch, T, H] before its bias, B and C [batch, T, G, N], that bias, and A.
    """
    reference = partial(_in_torch, variant, index, limits)
    if not on_triton(tensors[0]):
        return reference(*tensors)
    from recall.kernels.mamba2 import triton_inputs  # Triton is optional

    table = None if variant.tables is None else variant.tables[index]
    return untraced(triton_inputs.scan_inputs)(reference, table, limits, tensors)


def _in_torch(variant: Variant, index: int, limits: Limits, *tensors: Tensor) -> Inputs:
    x, dt, B, C, bias, rates = (tensor.float() for tensor in tensors)
    dt = rowwise.softplus(dt + bias)
    if limits != _NO_LIMITS:
        dt = dt.clamp(*limits)
    B, C = variant.arrange(index, B, C)
    return dt[..., None] * x, (dt * rates).exp(), B, C


def with_skip(y: Tensor, D: Tensor, x: Tensor) -> Tensor:
    """Returns y + D x in FP32. On a GPU that is one launch; a CPU's would round a tensor's tail otherwise."""
    return torch.addcmul(y, D[:, None], x) if on_triton(x) else y + D.float()[:, None] * x
