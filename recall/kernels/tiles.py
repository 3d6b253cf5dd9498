"""The state in the Triton kernels: its tiles, their rounding, and how they are unpacked and packed.

A program owns `BP` channels of one head, and keeps their state in registers as two tiles. `wide` holds the INT8
tier, or a whole dense row, and `narrow` the INT4 tier. Their rows are numbered by `w` and `k`, and channels by `p`.

Codes equal the reference's because division is correctly rounded and the launch forbids fused multiply-adds.
The kernels' loops are `while` loops, which Triton's interpreter also runs under NumPy 2.4.
"""

from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from recall.errors import InputError
from recall.state import formats
from recall.state.formats import StateFormat
from recall.state.noise import Noise

FP32, FP16, TIERED = (tl.constexpr(kind) for kind in range(3))
SPAN = tl.constexpr(32)  # tokens between two saved states; backward recomputes the carries in between
_MIN_STEP = tl.constexpr(formats.MIN_STEP)
INT8_MAX, INT4_MAX = tl.constexpr(formats.INT8_MAX), tl.constexpr(formats.INT4_MAX)

Value: TypeAlias = tl.tensor  # a pointer, a size or a tile

# Tiles and warps fix the order of every sum, so they follow from the shape alone and are never autotuned.
OPTIONS = {"enable_fp_fusion": False, "num_warps": 2}
_CHANNELS = 16


def constants(format: StateFormat, H: int, P: int, G: int, N: int) -> dict[str, Any]:
    """Returns the sizes and options that a kernel is compiled for."""
    for name, used in {
        "tiers by head": format.by_head,
        "bf16": format.dense == "bf16",
        "a window": format.window,
        "refit": format.refit,
    }.items():
        if used:
            raise InputError(f"the triton backend cannot run a state with {name}")
    live = format.live(N)
    wide = format.int8 if format.tiered else N
    tiles = {"BW": wide, "BN": live - wide, "BD": N - live, "BP": min(P, _CHANNELS)}
    return {
        **{"H": H, "P": P, "G": G, "N": N, "WIDE": wide, "LIVE": live},
        **{name: triton.next_power_of_2(max(size, 2)) for name, size in tiles.items()},
        "KIND": {"fp32": FP32, "fp16": FP16, None: TIERED}[format.dense].value,
        "STORED": format.stored_scale,
        "NOISY": format.noisy,
    }


def launch(kernel: Any, ctx: Any, *tensors: Tensor, **more: Any) -> None:
    """Runs `kernel` with the grid and constants that `ctx` holds. The first tensor is [batch, T, ...]."""
    with torch.cuda.device_of(tensors[0]):
        kernel[ctx.grid](*tensors, tensors[0].shape[1], **ctx.constants, **more, **OPTIONS)


def require_device(x: Tensor, kernel: Any) -> None:
    if not x.is_cuda and isinstance(kernel, triton.JITFunction):
        raise InputError(f"the triton backend cannot run tensors on {x.device}, unless TRITON_INTERPRET=1 is set")


def noise_table(noise: Noise | None, device: torch.device) -> Tensor:
    """Returns [batch, T, H + live + P], or nothing."""
    return torch.empty(0, dtype=torch.float32, device=device) if noise is None else torch.cat(noise, dim=2)


@triton.jit
def noise_of(noise: Value, sizes: Value, place: Value, t: Value, NOISY: tl.constexpr) -> Value:
    """Returns the channels' share of the noise after token `t`, and where the coordinates' share starts."""
    T, H, P, live = sizes
    b, head, p = place
    noise += (b * T + t) * (H + live + P)
    offset = tl.zeros(p.shape, tl.float32)
    if NOISY:
        offset = tl.load(noise + head) + tl.load(noise + H + live + p, p < P, 0.0)
    return offset, noise + H


@triton.jit
def _rounded(h: Value, noise: Value, QMAX: tl.constexpr, STORED: tl.constexpr, NOISY: tl.constexpr) -> Value:
    """Codes [n, BP], and the stored scale [BP]. Rows past the tier's end are zero, and stay so."""
    absmax = tl.max(tl.abs(h), axis=0)
    step = tl.maximum(tl.div_rn(absmax, tl.full(absmax.shape, QMAX, tl.float32)), _MIN_STEP)
    scale = step.to(tl.float16).to(tl.float32)
    if STORED:
        step = tl.maximum(scale, _MIN_STEP)
    z = tl.div_rn(h, tl.broadcast_to(step[None, :], h.shape))
    if NOISY:
        codes = tl.floor(z + (noise - tl.floor(noise)))
    else:
        whole = tl.floor(tl.abs(z))
        whole += (tl.abs(z) - whole >= 0.5).to(tl.float32)
        codes = tl.where(z < 0, -whole, whole)
    return tl.minimum(tl.maximum(codes, -QMAX), QMAX), scale


@triton.jit
def encoded(
    h: Value,
    drawn: Value,
    n: Value,
    held: Value,
    QMAX: tl.constexpr,
    KIND: tl.constexpr,
    STORED: tl.constexpr,
    NOISY: tl.constexpr,
) -> Value:
    """Returns the codes and scale of a tile whose coordinates are `n` where `held`. `drawn` comes from `noise_of`."""
    offset, noise = drawn
    if KIND == TIERED:
        added = h
        if NOISY:
            added = offset[None, :] + tl.load(noise + n, held, 0.0)[:, None]
        codes, scale = _rounded(h, added, QMAX, STORED, NOISY)
    else:
        codes, scale = h, tl.full(offset.shape, 1.0, tl.float32)
        if KIND == FP16:
            codes = h.to(tl.float16).to(tl.float32)
    return codes, scale


@triton.jit
def _places(slot: Value, w: Value, p: Value, P: tl.constexpr, WIDE: tl.constexpr, LIVE: tl.constexpr) -> Value:
    """Returns where the packed state holds the wide tile, its scale and the narrow tile's scale, and their masks."""
    TIERS: tl.constexpr = (WIDE > 0) + (LIVE > WIDE)
    at = ((slot * WIDE + w[:, None]) * P + p[None, :], slot * TIERS * P + p, (slot * TIERS + TIERS - 1) * P + p)
    return at, ((w < WIDE)[:, None] & (p < P)[None, :], (p < P) & (WIDE > 0), (p < P) & (LIVE > WIDE))


@triton.jit
def unpack(
    state: Value,
    slot: Value,
    w: Value,
    k: Value,
    p: Value,
    P: tl.constexpr,
    WIDE: tl.constexpr,
    LIVE: tl.constexpr,
    KIND: tl.constexpr,
) -> Value:
    """Returns the wide tile's codes and scale, then the narrow tile's. `slot` counts the heads of all sequences."""
    codes8, codes4, floats = state
    at, inside = _places(slot, w, p, P, WIDE, LIVE)
    if KIND == TIERED:
        wide = tl.load(codes8 + at[0], inside[0], 0).to(tl.float32)
        wide_scale = tl.load(floats + at[1], inside[1], 0.0).to(tl.float32)
    else:
        wide, wide_scale = tl.load(floats + at[0], inside[0], 0.0).to(tl.float32), tl.full(p.shape, 1.0, tl.float32)
    pair_at = (slot * ((LIVE - WIDE + 1) // 2) + k[:, None] // 2) * P + p[None, :]
    both = tl.load(codes4 + pair_at, (k < LIVE - WIDE)[:, None] & (p < P)[None, :], 0).to(tl.int32)
    odd = (both + 8) >> 4
    narrow = tl.where(k[:, None] % 2 == 1, odd, both - 16 * odd).to(tl.float32)
    return wide, wide_scale, narrow, tl.load(floats + at[2], inside[2], 0.0).to(tl.float32)


@triton.jit
def pair_sums(x: Value) -> Value:
    """Adds each even row of a tile to the next."""
    return tl.sum(tl.reshape(x, [x.shape[0] // 2, 2, x.shape[1]]), axis=1)


@triton.jit
def pack(
    state: Value,
    tiers: Value,
    slot: Value,
    w: Value,
    k: Value,
    p: Value,
    P: tl.constexpr,
    WIDE: tl.constexpr,
    LIVE: tl.constexpr,
    KIND: tl.constexpr,
) -> Value:
    """Stores what `unpack` returns. Returns zeros, or NaN for a channel whose row overflowed."""
    codes8, codes4, floats = state
    wide, wide_scale, narrow, narrow_scale = tiers
    at, inside = _places(slot, w, p, P, WIDE, LIVE)
    if KIND == TIERED:
        tl.store(codes8 + at[0], wide.to(tl.int8), inside[0])
        tl.store(floats + at[1], wide_scale.to(tl.float16), inside[1])
        tl.store(floats + at[2], narrow_scale.to(tl.float16), inside[2])
        PAIRS: tl.constexpr = (LIVE - WIDE + 1) // 2
        pair = tl.arange(0, k.shape[0] // 2)[:, None]
        packed = pair_sums(tl.where(k[:, None] % 2 == 1, 16 * narrow, narrow)).to(tl.int8)
        tl.store(codes4 + (slot * PAIRS + pair) * P + p[None, :], packed, (pair < PAIRS) & (p < P)[None, :])
    else:
        tl.store(floats + at[0], wide.to(floats.dtype.element_ty), inside[0])
    return tl.sum(wide * 0.0, axis=0)
