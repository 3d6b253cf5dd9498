"""The mixer's causal depthwise convolution and its SiLU: a reference, and a fused CPU kernel."""

from typing import Any

import torch
from numba import prange
from torch import Tensor
from torch.autograd.function import once_differentiable

from recall.kernels.cpu.activation import sigmoid
from recall.kernels.cpu.lanes import Lanes, W, load, multiply_add, splat, store, through_fp16
from recall.kernels.cpu.launch import Array, inner, launch, signed, threaded, untraced
from recall.kernels.linear import rowwise

_TILE = 64  # tokens that sum their weight gradient together


@untraced
def convolve(x: Tensor, history: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """x [batch, T, channels] follows history [batch, taps, channels]; weight is [taps, channels].

    x is first rounded to the history's type, or decoding from that history could not equal this.
    Returns the FP32 activations and the new history.
    """
    x = x.float()
    weight = weight.float()
    bias = weight.new_zeros(x.shape[-1]) if bias is None else bias.float()
    taps = len(weight)
    latest = torch.cat([history[:, x.shape[1] :], x.detach()[:, -taps:].to(history.dtype)], dim=1)
    if x.is_cpu and x.shape[-1] % W == 0:
        return _Convolve.apply(x.contiguous(), history, weight.contiguous(), bias), latest
    return reference(x, history, weight, bias), latest


def reference(x: Tensor, history: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    rounded = x.detach().to(history.dtype).float() + (x - x.detach())
    window = torch.cat([history[:, 1:].float(), rounded], dim=1)
    out = bias
    for tap, row in enumerate(weight):
        out = out + row * window[:, tap : tap + x.shape[1]]
    return rowwise.silu(out)


@inner
def _input(x: Array, history: Array, shape: tuple[int, int, int, int], b: int, t: int, c: int) -> Lanes:
    T, channels, taps, half = shape
    if t < 0:
        return load(history, (b * taps + taps + t) * channels + c)
    value = load(x, (b * T + t) * channels + c)
    return through_fp16(value) if half else value


@threaded
def _forward(
    x: Array, history: Array, weight: Array, bias: Array, out: Array, slope: Array, shape: tuple[int, ...]
) -> None:
    T, channels, taps, half = shape
    for item in prange(x.size // channels):
        row = signed(item)
        b = row // T
        t = row % T
        for c in range(0, channels, W):
            z = load(bias, c)
            for tap in range(taps):
                value = _input(x, history, (T, channels, taps, half), b, t - taps + 1 + tap, c)
                z = multiply_add(load(weight, tap * channels + c), value, z)
            store(out, row * channels + c, z)
        for at in range(row * channels, (row + 1) * channels, W):
            z = load(out, at)
            s = sigmoid(z)
            store(out, at, z * s)
            if slope.size:
                store(slope, at, s + z * s * (splat(1) - s))


@threaded
def _backward(
    x: Array,
    history: Array,
    weight: Array,
    slope: Array,
    dout: Array,
    dx: Array,
    dweight: Array,
    shape: tuple[int, ...],
) -> None:
    T, channels, taps, half = shape
    rows = x.size // channels
    for item in prange((rows + _TILE - 1) // _TILE):
        tile = signed(item)
        for row in range(tile * _TILE, min((tile + 1) * _TILE, rows)):
            b = row // T
            t = row % T
            for c in range(0, channels, W):
                back = splat(0)
                for ahead in range(min(taps, T - t)):
                    later = load(slope, (row + ahead) * channels + c) * load(dout, (row + ahead) * channels + c)
                    back = multiply_add(load(weight, (taps - 1 - ahead) * channels + c), later, back)
                store(dx, row * channels + c, back)
                if dweight.size:
                    here = load(slope, row * channels + c) * load(dout, row * channels + c)
                    for tap in range(taps):
                        value = _input(x, history, (T, channels, taps, half), b, t - taps + 1 + tap, c)
                        at = (tile * taps + tap) * channels + c
                        store(dweight, at, multiply_add(here, value, load(dweight, at)))


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, history: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.shape = (x.shape[1], x.shape[2], len(weight), int(history.dtype == torch.float16))
        history = history.float()
        out = torch.empty_like(x)
        slope = x.new_empty(x.shape if any(ctx.needs_input_grad) else 0)
        launch(_forward, x, history, weight, bias, out, slope, ctx.shape)
        ctx.save_for_backward(x, history, weight, slope)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        x, history, weight, slope = ctx.saved_tensors
        tiles = -(-x.shape[0] * x.shape[1] // _TILE) if ctx.needs_input_grad[2] else 0
        dx = torch.empty_like(x)
        dweight = x.new_zeros(tiles, *weight.shape)
        launch(_backward, x, history, weight, slope, dout.contiguous(), dx, dweight, ctx.shape)
        return dx, None, dweight.sum(0), (slope * dout).sum((0, 1)) if ctx.needs_input_grad[3] else None
