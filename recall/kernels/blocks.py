"""A block of the state in the CPU kernels, and its rounding.

A block is 16 channels of one head, one to a lane, so a row's absmax needs no shuffle and the block stays in L1.
Its array `h` holds the live coordinates *before* rounding, then the divisor and stored scale of each tier.
Refitting a scale needs the codes, so such a tier holds those from then on, until the next token is written.

`noise` is [batch, T, H + widest + P]. `Factors` is (decay, at, stride): coordinate n decays by
`decay[at + stride * n]`, so the stride is 1 for KDA and otherwise 0.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from recall.kernels.lanes import (
    Lanes,
    W,
    absolute,
    bits_and,
    floor,
    fused,
    larger,
    largest,
    load,
    multiply_add,
    off_the_tie,
    pointer,
    round_half_away,
    round_half_even,
    smaller,
    splat,
    splat_at,
    store,
    through_bf16,
    through_fp16,
)
from recall.kernels.launch import Array, cpu_features, inner
from recall.kernels.layout import BF16, CLAMPED, FP16, FP32, NOISY, REFIT, TIERED, Layout, Place, Shape, Tier, tier_of
from recall.state.formats import MIN_STEP
from recall.state.noise import Noise
from recall.state.packing import RESIDUAL_RANGE
from recall.state.window import EXPONENT_BITS, MIN_UNIT

_WHOLE = 1.5 * 2**23  # adding it rounds to a whole number
_FMA = "+fma" in cpu_features()  # without it `carried` would call a library

Factors = tuple[Array, int, int]
Drawn = tuple[Lanes, Array, int]  # the row's share of the noise, the table, and where the coordinates' shares start


def whole_lanes(x: Tensor) -> Tensor:
    """Returns `x`, contiguous, with its last axis padded by zeros to a multiple of 16."""
    return (F.pad(x, (0, -x.shape[-1] % W)) if x.shape[-1] % W else x).contiguous()


def noise_table(noise: Noise | None) -> Tensor:
    if noise is None:
        return torch.empty(0, dtype=torch.float32)
    return torch.cat([noise.heads, noise.coordinates, whole_lanes(noise.channels)], dim=2)


@inner
def _refit(h: Array, tier: Tier, absmax: Lanes) -> Lanes:
    inverse, fine = splat(tier.qmax) / larger(absmax, splat(MIN_STEP)), splat(RESIDUAL_RANGE >> tier.width - 1)
    along, length, whole = splat(0), splat(0), splat(_WHOLE)
    for n in range(tier.first, tier.last):
        z = load(h, n * W) * inverse
        rounded = (z + whole) - whole
        store(h, n * W, rounded)
        along = multiply_add(rounded, multiply_add(z - rounded, fine, whole) - whole, along)  # all products are exact
        length = multiply_add(rounded, rounded, length)
    scale = through_fp16((splat(1) + along / (fine * larger(length, splat(1)))) / inverse)
    store(h, tier.at + W, scale)
    return scale


@inner
def rescale(h: Array, tier: Tier, absmax: Lanes, layout: Layout) -> Lanes:
    """The rule of `packing.round_tier`. Sets the tier's divisor and stored scale, and returns the scale."""
    if tier.kind == REFIT:
        return _refit(h, tier, absmax)
    step = larger(absmax / splat(tier.qmax), splat(MIN_STEP))
    scale = through_fp16(step)
    store(h, tier.at, larger(scale, splat(MIN_STEP)) if layout.stored_scale else step)
    store(h, tier.at + W, scale)
    return scale


@inner
def code(value: Lanes, divisor: Lanes, qmax: int, kind: int, drawn: Drawn, n: int) -> Lanes:
    """Returns the code of coordinate `n`."""
    if kind == REFIT:
        return value
    z = value / divisor
    if kind == TIERED:  # no clamp: the step is at least absmax / qmax, so no code can pass qmax
        return round_half_away(z)
    if kind == NOISY:
        offset, noise, at = drawn
        both = offset + splat_at(noise, at + n)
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
def noise_of(noise: Array, shape: Shape, layout: Layout, place: Place, t: int) -> Drawn:
    """Returns the noise of the rounding after token `t`."""
    _, T, H, P, _, _ = shape
    b, head, p = place
    offset, at = splat(0), (b * T + t) * (H + layout.widest + P)
    if layout.noisy:
        offset = splat_at(noise, at + head) + load(noise, at + H + layout.widest + p)
    return offset, pointer(noise), at + H


@inner
def round_block(h: Array, layout: Layout, drawn: Drawn, carry: Array, to: int) -> None:
    """Stores the rounded coordinates of `h` in `carry`, from position `to`."""
    for index in range(layout.tiers):
        first, last, _, qmax, kind, at = tier_of(layout, index)
        divisor, scale = load(h, at), load(h, at + W)
        if kind == TIERED and _FMA:
            held = prepared(divisor, scale)
            for n in range(first, last):
                store(carry, to + n * W, carried(load(h, n * W), held))
        elif kind == REFIT:
            for n in range(first, last):
                store(carry, to + n * W, load(h, n * W) * scale)
        elif kind == FP32:
            for n in range(first, last):
                store(carry, to + n * W, load(h, n * W))
        elif kind == FP16:
            for n in range(first, last):
                store(carry, to + n * W, through_fp16(load(h, n * W)))
        elif kind == BF16:
            for n in range(first, last):
                store(carry, to + n * W, through_bf16(load(h, n * W)))
        elif kind == NOISY:
            for n in range(first, last):
                store(carry, to + n * W, code(load(h, n * W), divisor, qmax, NOISY, drawn, n) * scale)
        else:
            for n in range(first, last):
                store(carry, to + n * W, code(load(h, n * W), divisor, qmax, CLAMPED, drawn, n) * scale)


@inner
def decode_block(h: Array, layout: Layout) -> None:
    """Turns the codes of a block that was just unpacked into values."""
    for index in range(layout.tiers):
        tier = tier_of(layout, index)
        if tier.kind >= TIERED:
            scale = load(h, tier.at + W)
            for n in range(tier.first, tier.last):
                store(h, n * W, load(h, n * W) * scale)


@inner
def measure_block(h: Array, layout: Layout) -> Lanes:
    """Sets the scales at a window's end, and returns their sum."""
    scales = splat(0)
    for index in range(layout.tiers):
        tier = tier_of(layout, index)
        if tier.kind >= TIERED:
            one, other = absolute(load(h, tier.first * W)), splat(0)  # two chains, which overlap
            for n in range(tier.first + (tier.last - tier.first) % 2, tier.last, 2):
                one, other = larger(absolute(load(h, n * W)), one), larger(absolute(load(h, n * W + W)), other)
            scales = scales + rescale(h, tier, larger(one, other), layout)
    return scales


@inner
def coded_update(u: Lanes, qmax: int) -> tuple[Lanes, Lanes]:
    """Returns the codes of u in a window, and their power of two. NaN stays NaN."""
    unit = larger(bits_and(largest(absolute(u)), EXPONENT_BITS) * (splat(2) / splat(qmax + 1)), splat(MIN_UNIT))
    return larger(splat(-qmax), smaller(splat(qmax), round_half_even(u / unit))) + splat(0), unit


@inner
def round_update(u: Lanes, layout: Layout) -> Lanes:
    """Returns u as the recurrence uses it: under a window, that is `window.rounded_update`."""
    if layout.window == 1:
        return u
    codes, unit = coded_update(u, layout.update_max)
    return codes * unit


@inner
def write_plain(h: Array, live: int, carry: Array, start: int, factors: Factors, u: Lanes, key: Array, at: int) -> None:
    """Sets `h` to the decayed carry plus u times the key. Under a window that product is exact, so it may be fused."""
    decay, decay_at, stride = factors
    for n in range(live):
        faded = splat_at(decay, decay_at + stride * n) * load(carry, start + n * W)
        store(h, n * W, multiply_add(u, splat_at(key, at + n), faded))


@inner
def starts_window(layout: Layout, phase: int, t: int) -> bool:
    """Whether the block is rounded before token `t` of a call that began at `phase` within its window."""
    return layout.window == 1 or (t > 0 and (phase + t) % layout.window == 0)


@inner
def last_rounding(layout: Layout, phase: int, T: int) -> int:
    """Returns after how many of a call's tokens the state is rounded for the last time: none if 0 or less."""
    return T - (phase + T) % layout.window


@inner
def copy_block(source: Array, source_at: int, target: Array, target_at: int, size: int) -> None:
    for i in range(0, size, W):
        store(target, target_at + i, load(source, source_at + i))
