"""The delta rule on the CPU: buffers and autograd around the Numba kernels."""

from typing import Any

import numpy as np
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


class _Gradient(torch.autograd.Function):
    """Joins the outputs of a forward kernel that has run to its inputs. A call without gradients is spared this."""

    @staticmethod
    def forward(
        ctx: Any, link: Tensor | None, made: tuple[Tensor, ...], sizes: tuple[Any, ...], *inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        y, last, errors, *kept = made
        ctx.phases, *ctx.sizes = sizes
        ctx.save_for_backward(errors, *inputs[1:], *kept)
        return y, last

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, dlink: Tensor) -> tuple[Tensor | None, ...]:
        kept = ctx.saved_tensors
        gradients = [*map(torch.empty_like, kept[:3]), *map(torch.zeros_like, kept[3:6])]
        by_block = dlink.unflatten(3, (-1, W)).transpose(2, 3).clone(memory_format=torch.contiguous_format)
        launch(backward, *kept, ctx.phases, dy.contiguous(), by_block, *gradients, *ctx.sizes)
        first = by_block.transpose(2, 3).flatten(3) if ctx.needs_input_grad[0] else None
        return first, None, None, *gradients


def scan(inputs: Inputs, state: State, noise: Noise | None, link: Tensor | None) -> tuple[Scanned, Tensor]:
    """As `reference.scan`. Heads and keys are padded with zeros to a whole number of lanes."""
    channels, storage, drawn = inputs[0].shape[3], Storage(state, inputs[0].shape[1]), noise_table(noise)
    v, decay, beta, write, _, _ = padded = [whole_lanes(x) if x.ndim == 4 else x.contiguous() for x in inputs]
    save = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    batch, T, H, P, G, N = shape = (*v.shape, *write.shape[2:])
    plan, blocks = plan_of(state.format, H, inputs[3].shape[3]), batch * H * P // W
    y, overlap, poison = torch.empty_like(v), v.new_empty(batch, T, G), np.empty(blocks, np.float32)
    errors = v.new_empty(v.shape if save or state.format.window else 0)  # a window takes u from them
    saved = v.new_empty(blocks * -(-T // SPAN) * plan.size if save else 0)
    sizes = (plan.table, shape, int(decay.ndim == 4))
    launch(forward, *padded, drawn, *storage.arguments(N), y, overlap, errors, saved, poison, *sizes)
    last = v.new_zeros(()).expand(batch, H, plan.widest, P)
    if save:
        first = None if link is None else whole_lanes(link)
        y, last = _Gradient.apply(first, (y, last, errors, overlap, drawn, saved), (storage.phases, *sizes), *padded)
    new = storage.result(errors, beta, write, decay)
    return Scanned(y[..., :channels] if channels % W else y, new, not poison.any()), last[..., :channels]
