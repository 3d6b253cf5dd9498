"""The operations of `linear.rowwise` in Recall's own order of sums, for FP32 activations on a CPU.

They are built from the same lanes as the fused decoding step, which therefore gives the bits that training gives.
"""

from typing import Any

import torch
from numba import prange
from torch import Tensor
from torch.autograd.function import once_differentiable

from recall.kernels.cpu.activation import sigmoid
from recall.kernels.cpu.lanes import Lanes, W, load, multiply_add, splat, splat_at, store, total
from recall.kernels.cpu.launch import Array, Kernel, inner, launch, signed, threaded, untraced
from recall.kernels.linear.packed_products import multiply_packed
from recall.kernels.linear.products import WIDE, multiply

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
    if weight.dtype == dout.dtype:
        return dout @ weight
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


@inner
def _mixture(y: Array, at: int, matrix: Array, head: int, H: int, P: int) -> Lanes:
    """Returns the sum of 16 channels over all heads, weighted by a row of `matrix`. The first head's are at `at`."""
    out = splat(0)
    for other in range(H):
        out = multiply_add(splat_at(matrix, head * H + other), load(y, at + other * P), out)
    return out


@inner
def adapt_token(y: Array, first: int, matrix: Array, gains: Array, logit: Lanes, out: Array, P: int) -> None:
    """Is `adapted` for the token at `first`."""
    gate = sigmoid(logit)
    for head in range(gains.size):
        for p in range(0, P, W):
            change = gate * splat_at(gains, head) * _mixture(y, first + p, matrix, head, gains.size, P)
            store(out, first + head * P + p, load(y, first + head * P + p) + change)


@threaded
def _adapt(y: Array, matrix: Array, gains: Array, logits: Array, out: Array) -> None:
    width = y.size // logits.size
    for item in prange(logits.size):
        adapt_token(y, signed(item) * width, matrix, gains, splat_at(logits, signed(item)), out, width // gains.size)


@threaded
def _adapt_back(
    y: Array, back: Array, logits: Array, dout: Array, dy: Array, dlogits: Array, by_head: Array, H: int
) -> None:
    """`back` is the transposed matrix with its gains. `by_head` [2, H, tokens, P] gets the gated dout, and y."""
    tokens = logits.size
    P = y.size // (tokens * H)
    for item in prange(tokens):
        token = signed(item)
        gate = sigmoid(splat_at(logits, token))
        along = splat(0)
        for head in range(H):
            for p in range(0, P, W):
                at = (token * H + head) * P + p
                mixed = _mixture(dout, token * H * P + p, back, head, H, P)
                store(dy, at, multiply_add(gate, mixed, load(dout, at)))
                along = multiply_add(mixed, load(y, at), along)
                store(by_head, (head * tokens + token) * P + p, gate * load(dout, at))
                store(by_head, ((H + head) * tokens + token) * P + p, load(y, at))
        dlogits[token] = total(along * gate * (splat(1) - gate))


class _Adapted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        out = torch.empty_like(inputs[0])
        launch(_adapt, *inputs, out)
        ctx.save_for_backward(*inputs)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        y, matrix, gains, logits = ctx.saved_tensors
        H = len(gains)
        dy, dlogits, by_head = torch.empty_like(y), torch.empty_like(logits), y.new_empty(2, H, y.numel() // H)
        back = (gains[:, None] * matrix).T.contiguous()
        launch(_adapt_back, y, back, logits, dout.contiguous(), dy, dlogits, by_head, H)
        of_both = _product(*by_head)  # the gradient to the matrix times its gains
        return dy, gains[:, None] * of_both, (matrix * of_both).sum(1), dlogits


@untraced
def adapted(y: Tensor, matrix: Tensor, gains: Tensor, logits: Tensor) -> Tensor:
    return _Adapted.apply(*(x.contiguous() for x in (y, matrix, gains, logits)))
