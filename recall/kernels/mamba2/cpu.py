"""Mamba-2's scan on the CPU: buffers and autograd around the Numba kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from recall.kernels.blocks import SCALE_ROWS, SPAN, layout_of, noise_table, whole_lanes, with_channels
from recall.kernels.interface import Scanned
from recall.kernels.lanes import W
from recall.kernels.launch import launch
from recall.kernels.mamba2.cpu_backward import backward
from recall.kernels.mamba2.cpu_forward import forward
from recall.kernels.surrogate import shared_gradients
from recall.state.noise import Noise
from recall.state.packing import State

_TEAM_CHANNELS = 64  # larger teams need less memory for their sums; smaller ones feed more threads


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, u: Tensor, decay: Tensor, B: Tensor, C: Tensor, noise: Tensor, old: State, new: State, save: bool
    ) -> tuple[Tensor, bool]:
        batch, T, H, P = u.shape
        G, N = B.shape[2:]
        live, blocks = old.format.live(N), batch * H * P // W
        ctx.shape = (batch, T, H, P, G, N)
        ctx.layout = layout_of(old.format, N)
        y, passing, poison = torch.empty_like(u), u.new_empty(batch, T, G), u.new_empty(blocks)
        saved = u.new_empty(blocks * -(-T // SPAN) * (live + SCALE_ROWS) * W if save else 0)
        outputs = (*new.tensors, y, passing, saved, poison)
        launch(forward, u, decay, B, C, noise, *old.tensors, *outputs, ctx.shape, ctx.layout)
        ctx.save_for_backward(u, decay, B, C, passing, noise, saved)
        return y, not poison.any()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, _: None) -> tuple[Tensor | None, ...]:
        u, _, B, C, *_ = kept = ctx.saved_tensors
        batch, T, H, P, G, _ = ctx.shape
        live = ctx.layout[2]
        team_size = max(k for k in range(1, max(1, _TEAM_CHANNELS // P) + 1) if H // G % k == 0)
        teams = (batch, G, H // G // team_size, T)
        du, ddecay = torch.empty_like(u), u.new_zeros(batch, H, T)
        sums = [u.new_zeros(*teams, width) for width in (live + -live % W, live + -live % W, 1)]
        launch(backward, *kept, dy.contiguous(), du, ddecay, *sums, ctx.shape, ctx.layout, team_size)
        return du, ddecay.transpose(1, 2), *shared_gradients(B, C, live, sums), None, None, None, None


def scan(u: Tensor, decay: Tensor, B: Tensor, C: Tensor, state: State, noise: Noise | None) -> Scanned:
    """As `reference.scan`. Heads are padded with idle channels to a whole number of lanes."""
    P = u.shape[-1]
    inputs = [whole_lanes(u), *(x.contiguous() for x in (decay, B, C))]
    old = with_channels(state, inputs[0].shape[-1])
    new = State(state.format, *map(torch.empty_like, old.tensors))
    save = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    y, finite = _Scan.apply(*inputs, noise_table(noise), old, new, save)
    return Scanned(y[..., :P] if P % W else y, with_channels(new, P), finite)
