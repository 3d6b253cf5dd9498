"""Mamba-2's scan on the CPU: buffers and autograd around the Numba kernels."""

from typing import Any

import numpy as np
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


class _Gradient(torch.autograd.Function):
    """Joins the output of a forward kernel that has run to its inputs. A call without gradients is spared this."""

    @staticmethod
    def forward(ctx: Any, made: tuple[Tensor, ...], storage: Storage, *inputs: Tensor) -> Tensor:
        y, *kept = made
        ctx.shape, ctx.format, ctx.phases = (*y.shape, *inputs[2].shape[2:]), storage.state.format, storage.phases
        ctx.save_for_backward(*inputs, *kept)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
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
        return None, None, du, ddecay.transpose(1, 2), dB, dC


def scan(u: Tensor, decay: Tensor, B: Tensor, C: Tensor, state: State, noise: Noise | None) -> Scanned:
    """As `reference.scan`. Heads are padded with idle channels to a whole number of lanes."""
    channels, storage, drawn = u.shape[3], Storage(state, u.shape[1]), noise_table(noise)
    u, decay, B, C = inputs = whole_lanes(u), decay.contiguous(), B.contiguous(), C.contiguous()
    save = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    batch, T, H, P, G, N = shape = (*u.shape, *B.shape[2:])
    plan, blocks = plan_of(state.format, H, N), batch * H * P // W
    y, passing, poison = torch.empty_like(u), u.new_empty(batch, T, G, len(plan.cuts)), np.empty(blocks, np.float32)
    saved = u.new_empty(blocks * -(-T // SPAN) * plan.size if save else 0)
    launch(forward, *inputs, drawn, *storage.arguments(N), y, passing, saved, poison, plan.cuts, plan.table, shape)
    if save:
        y = _Gradient.apply((y, passing, drawn, saved), storage, *inputs)
    return Scanned(y[..., :channels] if channels % W else y, storage.result(u, None, B, decay), not poison.any())
