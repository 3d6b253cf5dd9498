"""Mamba-2's scan on the CPU: buffers and autograd around the Numba kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from recall.kernels.blocks import noise_table, whole_lanes
from recall.kernels.interface import Scanned
from recall.kernels.lanes import W
from recall.kernels.launch import launch
from recall.kernels.layout import SPAN, plan_of
from recall.kernels.mamba2.cpu_backward import backward
from recall.kernels.mamba2.cpu_forward import forward
from recall.kernels.storage import Storage
from recall.kernels.surrogate import beyond_live, shared_gradients
from recall.state.noise import Noise
from recall.state.packing import State

_TEAM_CHANNELS = 64  # larger teams need less memory for their sums; smaller ones feed more threads


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, u: Tensor, decay: Tensor, B: Tensor, C: Tensor, noise: Tensor, storage: Storage, save: bool
    ) -> tuple[Tensor, bool]:
        batch, T, H, P = u.shape
        G, N = B.shape[2:]
        ctx.shape, ctx.format, ctx.phases = (batch, T, H, P, G, N), storage.state.format, storage.phases
        plan, blocks = plan_of(ctx.format, H, N), batch * H * P // W
        y, passing, poison = torch.empty_like(u), u.new_empty(batch, T, G, len(plan.cuts)), u.new_empty(blocks)
        saved = u.new_empty(blocks * -(-T // SPAN) * plan.size if save else 0)
        outputs = (y, passing, saved, poison)
        launch(forward, u, decay, B, C, noise, *storage.arguments(N), *outputs, plan.cuts, plan.table, ctx.shape)
        ctx.save_for_backward(u, decay, B, C, passing, noise, saved)
        return y, not poison.any()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, _: None) -> tuple[Tensor | None, ...]:
        u, _, B, C, *_ = kept = ctx.saved_tensors
        batch, T, H, P, G, N = ctx.shape
        table, cuts, live = plan_of(ctx.format, H, N)[:3]
        team_size = max(k for k in range(1, max(1, _TEAM_CHANNELS // P) + 1) if H // G % k == 0)
        teams = (batch, G, H // G // team_size, T)
        du, ddecay, direct = torch.empty_like(u), u.new_zeros(batch, H, T), u.new_zeros(batch, H, T * (len(cuts) > 1))
        sums = [u.new_zeros(*teams, width) for width in (live + -live % W, live + -live % W, 1)]
        launch(backward, *kept, ctx.phases, dy.contiguous(), du, ddecay, direct, *sums, table, ctx.shape, team_size)
        dB, dC = shared_gradients(B, C, live, sums)
        if direct.numel():
            dB[..., :live] += beyond_live(direct, C, ctx.format.live_mask(H, N, u.device)[:, :live])
        return du, ddecay.transpose(1, 2), dB, dC, None, None, None


def scan(u: Tensor, decay: Tensor, B: Tensor, C: Tensor, state: State, noise: Noise | None) -> Scanned:
    """As `reference.scan`. Heads are padded with idle channels to a whole number of lanes."""
    P, storage = u.shape[-1], Storage(state, u.shape[1])
    inputs = [whole_lanes(u), *(x.contiguous() for x in (decay, B, C))]
    save = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    y, finite = _Scan.apply(*inputs, noise_table(noise), storage, save)
    return Scanned(y[..., :P] if P % W else y, storage.result(inputs[0], None, inputs[2], inputs[1]), finite)
