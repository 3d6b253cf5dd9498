"""Mamba-2's scan on a GPU: buffers and autograd around the Triton kernels. Nothing here waits for the device."""

from typing import Any

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from recall.kernels import tiles
from recall.kernels.interface import Scanned
from recall.kernels.mamba2 import triton_kernels as kernels
from recall.kernels.surrogate import shared_gradients
from recall.state.noise import Noise
from recall.state.packing import State


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, u: Tensor, decay: Tensor, B: Tensor, C: Tensor, noise: Tensor, old: State, new: State, save: bool
    ) -> tuple[Tensor, Tensor]:
        batch, T, H, P = u.shape
        ctx.constants = tiles.constants(old.format, H, P, *B.shape[2:])
        ctx.grid = (batch * H, triton.cdiv(P, ctx.constants["BP"]))
        y, poison = torch.empty_like(u), u.new_empty(ctx.grid)
        saved = u.new_empty(batch, H, triton.cdiv(T, tiles.SPAN.value) if save else 0, ctx.constants["LIVE"], P)
        tiles.launch(
            kernels.forward, ctx, u, decay, B, C, noise, *old.tensors, *new.tensors, y, saved, poison, SAVE=save
        )
        ctx.save_for_backward(u, decay, B, C, noise, saved)
        return y, ~poison.any()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        u, _, B, C, *_ = kept = ctx.saved_tensors
        (batch, T, H, _), G, live = u.shape, B.shape[2], ctx.constants["LIVE"]
        teams = (batch, G, H // G * ctx.grid[1], T)
        scratch = u.new_empty(*ctx.grid, tiles.SPAN.value, live, ctx.constants["BP"])
        du, ddecay = torch.empty_like(u), u.new_empty(batch, H, ctx.grid[1], T)
        sums = [u.new_empty(*teams, width) for width in (live, live, 1)]
        tiles.launch(kernels.backward, ctx, *kept, dy.contiguous(), scratch, du, ddecay, *sums)
        return du, ddecay.sum(2).transpose(1, 2), *shared_gradients(B, C, live, sums), None, None, None, None


def scan(u: Tensor, decay: Tensor, B: Tensor, C: Tensor, state: State, noise: Noise | None) -> Scanned:
    """As `reference.scan`."""
    tiles.require_device(u, kernels.forward)
    new = State(
        state.format, torch.empty_like(state.int8), torch.empty_like(state.int4), torch.empty_like(state.floats)
    )
    inputs = [x.contiguous() for x in (u, decay, B, C)]
    save = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    y, finite = _Scan.apply(*inputs, tiles.noise_table(noise, u.device), state, new, save)
    return Scanned(y, new, finite)
