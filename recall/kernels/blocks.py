"""A block of the state in the CPU kernels: its layout, its rounding, and how it is unpacked and packed.

A block is 16 channels of one head, one to a lane, so a row's absmax needs no shuffle and the block stays in L1.
Its array `h` holds the live coordinates *before* rounding, then the divisor and stored scale of each tier.

`shape` is (batch, T, H, P, G, N) with P a multiple of 16; `layout` is (kind, int8, live, stored_scale);
`noise` is [batch, T, H + live + P].
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from recall.kernels.lanes import (
    Lanes,
    W,
    floor,
    fused,
    larger,
    load,
    off_the_tie,
    round_half_away,
    smaller,
    splat,
    splat_at,
    store,
    through_fp16,
    total,
)
from recall.kernels.launch import Array, inner
from recall.state.formats import INT4_MAX, INT8_MAX, MIN_STEP, StateFormat
from recall.state.noise import Noise
from recall.state.packing import State

FP32, FP16, TIERED, CLAMPED, NOISY = range(5)  # the last three are tiered
_WHOLE = 1.5 * 2**23  # adding it rounds to a whole number
SCALE_ROWS = 4
SPAN = 32  # tokens between two saved blocks; backward recomputes the carries in between

Shape = tuple[int, int, int, int, int, int]
Layout = tuple[int, int, int, int]
Place = tuple[int, int, int]  # sequence, head, first channel
Tier = tuple[int, int, int, int]  # first coordinate, end, largest code, and where the block holds its divisor


def layout_of(format: StateFormat, N: int) -> Layout:
    if format.tiered:
        kind = NOISY if format.noisy else CLAMPED if format.stored_scale else TIERED
    else:
        kind = FP32 if format.dense == "fp32" else FP16
    return kind, format.int8, format.live(N), int(format.stored_scale)


def whole_lanes(x: Tensor) -> Tensor:
    """Returns `x`, contiguous, with its last axis padded by zeros to a multiple of 16."""
    return (F.pad(x, (0, -x.shape[-1] % W)) if x.shape[-1] % W else x).contiguous()


def with_channels(state: State, P: int) -> State:
    """Returns the state with idle channels added to each head, or taken off again."""
    extra = P - state.shape[2]
    return State(state.format, *(F.pad(x, (0, extra)) for x in state.tensors)) if extra else state


def noise_table(noise: Noise | None) -> Tensor:
    if noise is None:
        return torch.empty(0, dtype=torch.float32)
    return torch.cat([noise.heads, noise.coordinates, whole_lanes(noise.channels)], dim=2)


@inner
def tier_of(layout: Layout, index: int) -> Tier:
    """Tier 0 is INT8 and tier 1 is INT4. A dense row is all in tier 1."""
    _, int8, live, _ = layout
    return (0, int8, INT8_MAX, live * W) if index == 0 else (int8, live, INT4_MAX, (live + 2) * W)


@inner
def rescale(h: Array, tier: Tier, absmax: Lanes, layout: Layout) -> Lanes:
    """Sets the tier's divisor and stored scale, and returns the scale."""
    _, _, qmax, at = tier
    step = larger(absmax / splat(qmax), splat(MIN_STEP))
    scale = through_fp16(step)
    store(h, at, larger(scale, splat(MIN_STEP)) if layout[3] else step)
    store(h, at + W, scale)
    return scale


@inner
def code(value: Lanes, divisor: Lanes, qmax: int, kind: int, offset: Lanes, noise: Array, at: int) -> Lanes:
    """The row's share of the noise is `offset`, and the coordinate's is `noise[at]`."""
    z = value / divisor
    if kind == TIERED:  # no clamp: the step is at least absmax / qmax, so no code can pass qmax
        return round_half_away(z)
    if kind == NOISY:
        both = offset + splat_at(noise, at)
        z = floor(z + (both - floor(both)))
    else:
        z = round_half_away(z)
    return larger(smaller(z, splat(qmax)), splat(-qmax))


@inner
def prepared(divisor: Lanes, scale: Lanes) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    return divisor * splat(-1), splat(1) / divisor, scale, scale * splat(-_WHOLE)  # exact: a scale has 11 bits


@inner
def carried(value: Lanes, held: tuple[Lanes, Lanes, Lanes, Lanes]) -> Lanes:
    """`round_half_away(value / divisor) * scale` to the bit, without a division.

    A product with the rounded inverse, corrected once by its exact remainder, is the rounded quotient.
    """
    minus_divisor, inverse, scale, shift = held
    z = value * inverse
    z = fused(fused(z, minus_divisor, value), inverse, z)
    return fused(off_the_tie(z) + splat(_WHOLE), scale, shift)


@inner
def noise_of(noise: Array, shape: Shape, layout: Layout, place: Place, t: int) -> tuple[Lanes, int]:
    """`offset`, and where the coordinates' noise starts, for the rounding after token `t`."""
    _, T, H, P, _, _ = shape
    b, head, p = place
    if layout[0] != NOISY:
        return splat(0), 0
    at = (b * T + t) * (H + layout[2] + P)
    return splat_at(noise, at + head) + load(noise, at + H + layout[2] + p), at + H


@inner
def unpack(h: Array, state: tuple[Array, Array, Array], layout: Layout, head: int, P: int, p: int) -> None:
    """Codes enter as values with a divisor of 1, which the first update rounds to themselves under any noise."""
    codes8, codes4, floats = state
    kind, int8, live, _ = layout
    if kind < TIERED:
        for n in range(live):
            store(h, n * W, load(floats, (head * live + n) * P + p))
        return
    pairs, tiers = (live - int8 + 1) // 2, (int8 > 0) + (live > int8)
    for n in range(int8):
        store(h, n * W, load(codes8, (head * int8 + n) * P + p))
    for pair in range(pairs):  # an odd tier's spare code lands on a row that is set below
        both = load(codes4, (head * pairs + pair) * P + p)
        odd = round_half_away(both * splat(1 / 16))
        store(h, (int8 + 2 * pair) * W, both - odd * splat(16))
        store(h, (int8 + 2 * pair + 1) * W, odd)
    store(h, live * W, splat(1))
    store(h, (live + 2) * W, splat(1))
    if int8 > 0:
        store(h, (live + 1) * W, load(floats, head * tiers * P + p))
    if live > int8:
        store(h, (live + 3) * W, load(floats, (head * tiers + tiers - 1) * P + p))


@inner
def pack(
    h: Array, state: tuple[Array, Array, Array], noise: Array, shape: Shape, layout: Layout, place: Place
) -> float:
    """Round the last token's state and store it. Returns NaN if a dense row overflowed."""
    codes8, codes4, floats = state
    kind, int8, live, _ = layout
    head, P, p = place[0] * shape[2] + place[1], shape[3], place[2]
    if kind < TIERED:
        poison = splat(0)
        for n in range(live):
            store(floats, (head * live + n) * P + p, load(h, n * W))
            poison = poison + load(floats, (head * live + n) * P + p) * splat(0)
        return total(poison)
    pairs, tiers = (live - int8 + 1) // 2, (int8 > 0) + (live > int8)
    offset, at = noise_of(noise, shape, layout, place, shape[1] - 1)
    divisor = load(h, live * W)
    for n in range(int8):
        store(codes8, (head * int8 + n) * P + p, code(load(h, n * W), divisor, INT8_MAX, kind, offset, noise, at + n))
    divisor = load(h, (live + 2) * W)
    for pair in range(pairs):
        n = int8 + 2 * pair
        both = code(load(h, n * W), divisor, INT4_MAX, kind, offset, noise, at + n)
        if n + 1 < live:
            both = both + code(load(h, (n + 1) * W), divisor, INT4_MAX, kind, offset, noise, at + n + 1) * splat(16)
        store(codes4, (head * pairs + pair) * P + p, both)
    if int8 > 0:
        store(floats, head * tiers * P + p, load(h, (live + 1) * W))
    if live > int8:
        store(floats, (head * tiers + tiers - 1) * P + p, load(h, (live + 3) * W))
    return 0.0


@inner
def copy_block(source: Array, source_at: int, target: Array, target_at: int, size: int) -> None:
    for i in range(0, size, W):
        store(target, target_at + i, load(source, source_at + i))
