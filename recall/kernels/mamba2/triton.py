"""The scan on a GPU: buffers and autograd around the Triton kernels. Nothing here waits for the device."""

from typing import Any

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from recall.errors import InputError
from recall.kernels.interface import Scanned
from recall.kernels.mamba2 import triton_kernels as kernels
from recall.kernels.mamba2.surrogate import shared_gradients
from recall.state.formats import StateFormat
from recall.state.noise import Noise
from recall.state.packing import State

# Tiles and warps fix the order of every sum, so they follow from the shape alone and are never autotuned.
OPTIONS = {"enable_fp_fusion": False, "num_warps": 2}
_CHANNELS = 16


def constants(format: StateFormat, H: int, P: int, G: int, N: int) -> dict[str, Any]:
    """What the kernels are compiled for."""
    live = format.live(N)
    wide = format.int8 if format.tiered else N
    tiles = {"BW": wide, "BN": live - wide, "BD": N - live, "BP": min(P, _CHANNELS)}
    return {
        **{"H": H, "P": P, "G": G, "N": N, "WIDE": wide, "LIVE": live},
        **{name: triton.next_power_of_2(max(size, 2)) for name, size in tiles.items()},
        "KIND": {"fp32": kernels.FP32, "fp16": kernels.FP16, None: kernels.TIERED}[format.dense].value,
        "STORED": format.stored_scale,
        "NOISY": format.noisy,
    }


def _launch(kernel: Any, ctx: Any, *tensors: Tensor, **more: Any) -> None:
    with torch.cuda.device_of(tensors[0]):
        kernel[ctx.grid](*tensors, tensors[0].shape[1], **ctx.constants, **more, **OPTIONS)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, u: Tensor, decay: Tensor, B: Tensor, C: Tensor, noise: Tensor, old: State, new: State, save: bool
    ) -> tuple[Tensor, Tensor]:
        batch, T, H, P = u.shape
        ctx.constants = constants(old.format, H, P, *B.shape[2:])
        ctx.grid = (batch * H, triton.cdiv(P, ctx.constants["BP"]))
        y, poison = torch.empty_like(u), u.new_empty(ctx.grid)
        saved = u.new_empty(batch, H, triton.cdiv(T, kernels.SPAN.value) if save else 0, ctx.constants["LIVE"], P)
        _launch(kernels.forward, ctx, u, decay, B, C, noise, *old.tensors, *new.tensors, y, saved, poison, SAVE=save)
        ctx.save_for_backward(u, decay, B, C, noise, saved)
        return y, ~poison.any()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        u, _, B, C, *_ = kept = ctx.saved_tensors
        (batch, T, H, _), G, live = u.shape, B.shape[2], ctx.constants["LIVE"]
        teams = (batch, G, H // G * ctx.grid[1], T)
        scratch = u.new_empty(*ctx.grid, kernels.SPAN.value, live, ctx.constants["BP"])
        du, ddecay = torch.empty_like(u), u.new_empty(batch, H, ctx.grid[1], T)
        sums = [u.new_empty(*teams, width) for width in (live, live, 1)]
        _launch(kernels.backward, ctx, *kept, dy.contiguous(), scratch, du, ddecay, *sums)
        return du, ddecay.sum(2).transpose(1, 2), *shared_gradients(B, C, live, sums), None, None, None, None


def scan(u: Tensor, decay: Tensor, B: Tensor, C: Tensor, state: State, noise: Noise | None) -> Scanned:
    """As `reference.scan`."""
    if not u.is_cuda and isinstance(kernels.forward, triton.JITFunction):
        raise InputError(f"the triton backend cannot run tensors on {u.device}, unless TRITON_INTERPRET=1 is set")
    new = State(state.format, *map(torch.empty_like, state.tensors))
    inputs = [x.contiguous() for x in (u, decay, B, C)]
    save = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    y, finite = _Scan.apply(*inputs, u.new_empty(0) if noise is None else torch.cat(noise, dim=2), state, new, save)
    return Scanned(y, new, finite)
