"""The delta rule on a GPU: buffers and autograd around the Triton kernels. Nothing here waits for the device."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from recall.kernels import tiles
from recall.kernels.delta import triton_kernels as kernels
from recall.kernels.interface import Inputs, Scanned
from recall.kernels.surrogate import shared_gradients
from recall.state.noise import Noise
from recall.state.packing import State


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, link: Tensor | None, noise: Tensor, old: State, new: State, save: bool, *inputs: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        v, decay, _, write, _, _ = inputs
        batch, T, H, P = v.shape
        ctx.constants = tiles.constants(old.format, H, P, *write.shape[2:]) | {"KDA": decay.ndim == 4}
        ctx.grid, live = (batch * H, triton.cdiv(P, ctx.constants["BP"])), ctx.constants["LIVE"]
        y, errors, poison = torch.empty_like(v), v.new_empty(v.shape if save else 0), v.new_empty(ctx.grid)
        saved = v.new_empty(batch, H, triton.cdiv(T, tiles.SPAN.value) if save else 0, live, P)
        outputs = (*new.tensors, y, errors, saved, poison)
        tiles.launch(kernels.forward, ctx, *inputs, noise, *old.tensors, *outputs, SAVE=save)
        ctx.save_for_backward(errors, *inputs[1:], noise, saved)
        return y, v.new_zeros(()).expand(batch, H, live, P), ~poison.any()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, dlink: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        errors, _, _, write, _, query, *_ = kept = ctx.saved_tensors
        (batch, T, H, _), (G, N) = errors.shape, write.shape[2:]
        live, kda, programs = ctx.constants["LIVE"], ctx.constants["KDA"], ctx.grid[1]
        scratch = dy.new_empty(*ctx.grid, tiles.SPAN.value, live, ctx.constants["BP"])
        dlink, dv = dlink.clone(memory_format=torch.contiguous_format), torch.empty_like(errors)
        of_heads = [dy.new_empty(batch, H, programs, T, *more) for more in ([live] if kda else [], [])]
        of_groups = [dy.new_empty(batch, G, H // G * programs, T, width) for width in (live, live, live, 1)]
        tiles.launch(kernels.backward, ctx, *kept, dy.contiguous(), scratch, dlink, dv, *of_heads, *of_groups)
        ddecay, dbeta, derase = (part.sum(2).transpose(1, 2) for part in (*of_heads, of_groups[0]))
        dwrite, dquery = shared_gradients(write, query, live, of_groups[1:])
        dropped = (0, N - live)
        gradients = (dv, F.pad(ddecay, dropped) if kda else ddecay, dbeta, dwrite, F.pad(derase, dropped), dquery)
        return dlink if ctx.needs_input_grad[0] else None, None, None, None, None, *gradients


def scan(inputs: Inputs, state: State, noise: Noise | None, link: Tensor | None) -> tuple[Scanned, Tensor]:
    """As `reference.scan`."""
    tiles.require_device(inputs[0], kernels.forward)
    new = State(
        state.format, torch.empty_like(state.int8), torch.empty_like(state.int4), torch.empty_like(state.floats)
    )
    save = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    table = tiles.noise_table(noise, inputs[0].device)
    y, link, finite = _Scan.apply(link, table, state, new, save, *(x.contiguous() for x in inputs))
    return Scanned(y, new, finite), link
