"""The operations of `linear.rowwise` in Recall's own order of sums, for FP32 activations on a CPU.

They are built from the same lanes as the fused decoding step, which therefore gives the bits that training gives.
"""

from typing import Any

import torch
import torch.nn.functional as F
from numba import prange
from torch import Tensor
from torch.autograd.function import once_differentiable

from recall.kernels.cpu import activation
from recall.kernels.cpu.lanes import Lanes, W, load, multiply_add, splat, splat_at, store
from recall.kernels.cpu.launch import Array, Kernel, inner, launch, signed, threaded, untraced
from recall.kernels.linear.packed_products import multiply_packed
from recall.kernels.linear.products import WIDE, multiply

_SIGMOID, _SOFTPLUS, _EXP = range(3)
_PACKED_ROWS = 32  # from so many rows on, the tiles win back the time that packing takes
_SLAB = 2**22  # elements of a weight that backward copies at a time


def takes(x: Tensor) -> bool:
    """Returns whether these operations apply to the activations `x`. Under autocast they are torch's."""
    return x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def product_kernel(M: int, N: int) -> Kernel:
    """Returns the faster kernel for M by N outputs. Both take the same arguments, and give the same bits."""
    return multiply_packed if not WIDE and M >= _PACKED_ROWS and N >= 2 * W else multiply


def _product(rows: Tensor, weight: Tensor) -> Tensor:
    N, K = weight.shape
    out = rows.new_empty(len(rows), N)
    launch(product_kernel(len(rows), N), rows, weight, out, K, torch.get_num_threads())
    return out


def _back(dout: Tensor, weight: Tensor) -> Tensor:
    """Returns `dout @ weight`. No FP32 copy of a whole 16-bit weight is made."""
    # Recall's product beats torch's only with wide vectors, and on enough rows to pay for transposing.
    if WIDE and len(dout) >= 128 and len(weight) % W == 0 and weight.numel() <= _SLAB:
        return _product(dout.contiguous(), weight.T.contiguous())
    dx = dout.new_zeros(len(dout), weight.shape[1])
    count = _SLAB // weight.shape[1]
    for columns, slab in zip(dout.split(count, dim=1), weight.split(count), strict=True):
        dx.addmm_(columns, slab.float())
    return dx


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return _product(rows, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        drows = _back(dout, weight) if ctx.needs_input_grad[0] else None
        dweight = None if rows is None else dout.T @ rows
        return drows, dweight


@untraced
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `F.linear`. The weight is FP32, FP16 or BF16, and its rows are a multiple of 16 long."""
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    out = _Linear.apply(rows, weight.contiguous()).view(*x.shape[:-1], len(weight))
    return out if bias is None else out + bias


@threaded
def _apply(x: Array, function: int) -> None:
    for item in prange(x.size // W):
        at = signed(item) * W
        if function == _SIGMOID:
            store(x, at, activation.sigmoid(load(x, at)))
        elif function == _SOFTPLUS:
            store(x, at, activation.softplus(load(x, at)))
        else:
            store(x, at, activation.exp(load(x, at)))


class _Elementwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: int) -> Tensor:
        padded = F.pad(x.flatten(), (0, W - x.numel() % W))
        launch(_apply, padded, function)
        out = padded[: x.numel()].view(x.shape)
        ctx.function = function
        ctx.save_for_backward(x if function == _SOFTPLUS else out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, None]:
        (kept,) = ctx.saved_tensors
        if ctx.function == _EXP:
            return dout * kept, None
        if ctx.function == _SOFTPLUS:
            return dout * kept.sigmoid(), None
        return dout * (kept * (1 - kept)), None


@untraced
def sigmoid(x: Tensor) -> Tensor:
    return _Elementwise.apply(x, _SIGMOID)


@untraced
def softplus(x: Tensor) -> Tensor:
    return _Elementwise.apply(x, _SOFTPLUS)


@untraced
def exp(x: Tensor) -> Tensor:
    """x is at most 0."""
    return _Elementwise.apply(x, _EXP)


@inner
def mixture(y: Array, at: int, matrix: Array, head: int, H: int, P: int) -> Lanes:
    """Returns the sum of 16 channels over all heads, weighted by a row of `matrix`. The first head's are at `at`."""
    out = splat(0)
    for other in range(H):
        out = multiply_add(splat_at(matrix, head * H + other), load(y, at + other * P), out)
    return out


@threaded
def _mix(y: Array, matrix: Array, out: Array, H: int, P: int) -> None:
    for item in prange(y.size // (H * P)):
        first = signed(item) * H * P
        for head in range(H):
            for p in range(0, P, W):
                store(out, first + head * P + p, mixture(y, first + p, matrix, head, H, P))


def _mixed(y: Tensor, matrix: Tensor) -> Tensor:
    out = y.new_empty(y.shape)
    launch(_mix, y.contiguous(), matrix.contiguous(), out, *y.shape[2:])
    return out


class _AcrossHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, matrix: Tensor) -> Tensor:
        ctx.save_for_backward(y, matrix)
        return _mixed(y, matrix)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        y, matrix = ctx.saved_tensors
        for_y, for_matrix = ctx.needs_input_grad
        by_head = (x.movedim(2, 0).flatten(1).contiguous() for x in (dout, y))
        dy = _mixed(dout, matrix.T) if for_y else None
        dmatrix = _product(*by_head) if for_matrix else None
        return dy, dmatrix


@untraced
def across_heads(y: Tensor, matrix: Tensor) -> Tensor:
    return _AcrossHeads.apply(y, matrix)
