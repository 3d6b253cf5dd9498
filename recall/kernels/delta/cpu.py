"""The delta rule on the CPU: buffers and autograd around the Numba kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from recall.kernels.blocks import noise_table, whole_lanes
from recall.kernels.delta.cpu_backward import backward
from recall.kernels.delta.cpu_forward import forward
from recall.kernels.interface import Inputs, Scanned
from recall.kernels.lanes import W
from recall.kernels.launch import launch
from recall.kernels.layout import SPAN, plan_of
from recall.kernels.storage import Storage
from recall.state.noise import Noise
from recall.state.packing import State


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, link: Tensor | None, noise: Tensor, storage: Storage, save: bool, *inputs: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, bool]:
        v, decay, _, write, _, _ = inputs
        (batch, T, H, P), (G, N) = v.shape, write.shape[2:]
        format, blocks = storage.state.format, batch * H * P // W
        plan = plan_of(format, H, storage.state.shape[3])
        ctx.sizes, ctx.phases = (plan.table, (batch, T, H, P, G, N), int(decay.ndim == 4)), storage.phases
        y, overlap, poison = torch.empty_like(v), v.new_empty(batch, T, G), v.new_empty(blocks)
        errors = v.new_empty(v.shape if save or format.window else 0)
        saved = v.new_empty(blocks * -(-T // SPAN) * plan.size if save else 0)
        launch(forward, *inputs, noise, *storage.arguments(N), y, overlap, errors, saved, poison, *ctx.sizes)
        ctx.save_for_backward(errors, *inputs[1:], overlap, noise, saved)
        ctx.mark_non_differentiable(errors)
        return y, v.new_zeros(()).expand(batch, H, plan.widest, P), errors, not poison.any()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, dlink: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        kept = ctx.saved_tensors
        gradients = [*map(torch.empty_like, kept[:3]), *map(torch.zeros_like, kept[3:6])]
        by_block = dlink.unflatten(3, (-1, W)).transpose(2, 3).clone(memory_format=torch.contiguous_format)
        launch(backward, *kept, ctx.phases, dy.contiguous(), by_block, *gradients, *ctx.sizes)
        first = by_block.transpose(2, 3).flatten(3) if ctx.needs_input_grad[0] else None
        return first, None, None, None, *gradients


def scan(inputs: Inputs, state: State, noise: Noise | None, link: Tensor | None) -> tuple[Scanned, Tensor]:
    """As `reference.scan`. Heads and keys are padded with zeros to a whole number of lanes."""
    _, T, _, P = inputs[0].shape
    padded, storage = [whole_lanes(x) if x.ndim == 4 else x.contiguous() for x in inputs], Storage(state, T)
    save = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    y, link, errors, finite = _Scan.apply(
        None if link is None else whole_lanes(link), noise_table(noise), storage, save, *padded
    )
    _, decay, beta, write, _, _ = padded
    new = storage.result(errors, beta, write, decay)
    return Scanned(y[..., :P] if P % W else y, new, finite), link[..., :P]
