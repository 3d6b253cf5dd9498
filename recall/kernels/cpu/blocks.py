"""A block of the state in the CPU kernels, and its rounding.

A block is 16 channels of one head, one to a lane, so a row's absmax needs no shuffle and the block stays in L1.
Its array `h` holds the live coordinates *before* rounding, then the divisor and stored scale of each tier.
Before a call's first token it holds the carry itself. Refitting a scale needs the codes, so such a tier holds those
from then on, until the next token is written.

`noise` is [batch, T, H + widest + P]. `Factors` is (decay, at, stride): coordinate n decays by
`decay[at + stride * n]`, so the stride is 1 for KDA and otherwise 0.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from recall.kernels.cpu.lanes import (
    Lanes,
    W,
    absolute,
    bits_and,
    bits_xor,
    floor,
    fused,
    larger,
    larger_magnitude,
    largest,
    load,
    multiply_add,
    pointer,
    round_half_away,
    round_half_even,
    seldom_any,
    smaller,
    splat,
    splat_at,
    store,
    through_bf16,
    through_fp16,
)
from recall.kernels.cpu.launch import Array, cpu_features, inner
from recall.kernels.cpu.table import (
    BF16,
    CLAMPED,
    FP16,
    FP32,
    NOISY,
    REFIT,
    TIERED,
    HeadSpec,
    Place,
    Shape,
    Tier,
    tier_of,
)
from recall.state.formats import MIN_STEP
from recall.state.noise import Noise
from recall.state.rounding import RESIDUAL_RANGE
from recall.state.window import EXPONENT_BITS, MIN_UNIT

WHOLE = 1.5 * 2**23  # adding it rounds to a whole number, which then stands in the low bits of the sum
_FMA = "+fma" in cpu_features()  # without it `fused` would call a library
_MARGIN = 2.0**-22  # more than three roundings

Factors = tuple[Array, int, int]
Four = tuple[Lanes, Lanes, Lanes, Lanes]  # neighbouring coordinates
Bounds = tuple[Lanes, Lanes, Lanes]  # a divisor, and numbers just below and just above its inverse
Drawn = tuple[Lanes, Array, int]  # the row's share of the noise, the table, and where the coordinates' shares start


def whole_lanes(x: Tensor) -> Tensor:
    """Returns `x`, contiguous, with its last axis padded by zeros to a multiple of 16."""
    return (F.pad(x, (0, -x.shape[-1] % W)) if x.shape[-1] % W else x).contiguous()


def noise_table(noise: Noise | None) -> Tensor:
    if noise is None:
        return torch.empty(0, dtype=torch.float32)
    return torch.cat([noise.heads, noise.coordinates, whole_lanes(noise.channels)], dim=2)


@inner
def _fit(h: Array, n: int, inverse: Lanes, fine: Lanes, sums: tuple[Lanes, Lanes]) -> tuple[Lanes, Lanes]:
    """Leaves the code in coordinate `n`, and adds its products with its residual and with itself. All are exact."""
    z = load(h, n * W) * inverse
    rounded = round_half_even(z)
    store(h, n * W, rounded)
    residual = multiply_add(z - rounded, fine, splat(WHOLE)) - splat(WHOLE)
    return multiply_add(rounded, residual, sums[0]), multiply_add(rounded, rounded, sums[1])


@inner
def _refit(h: Array, tier: Tier, absmax: Lanes) -> Lanes:
    inverse = splat(tier.qmax) / larger(absmax, splat(MIN_STEP))
    fine = splat(RESIDUAL_RANGE >> tier.width - 1)
    odd = (tier.last - tier.first) % 2
    other = (splat(0), splat(0))
    one = _fit(h, tier.first, inverse, fine, other) if odd else other  # two chains, which overlap
    for n in range(tier.first + odd, tier.last, 2):
        one = _fit(h, n, inverse, fine, one)
        other = _fit(h, n + 1, inverse, fine, other)
    along = one[0] + other[0]
    length = one[1] + other[1]
    scale = through_fp16((splat(1) + along / (fine * larger(length, splat(1)))) / inverse)
    store(h, tier.at + W, scale)
    return scale


@inner
def rescale(h: Array, tier: Tier, absmax: Lanes, spec: HeadSpec) -> Lanes:
    """The rule of `rounding.round_tier`. Sets the tier's divisor and stored scale, and returns the scale."""
    if tier.kind == REFIT:
        return _refit(h, tier, absmax)
    step = larger(absmax / splat(tier.qmax), splat(MIN_STEP))
    scale = through_fp16(step)
    store(h, tier.at, larger(scale, splat(MIN_STEP)) if spec.stored_scale else step)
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
def guesses(tier: Tier) -> bool:
    """Returns whether `raised_code` serves a tier. It knows the published rule only."""
    return tier.kind == TIERED and _FMA


@inner
def bounds_of(divisor: Lanes) -> Bounds:
    inverse = splat(1) / divisor
    return divisor, inverse * splat(1 - _MARGIN), inverse * splat(1 + _MARGIN)


@inner
def raised_code(value: Lanes, bounds: Bounds) -> Lanes:
    """Returns `round_half_away(value / divisor) + WHOLE`, mostly without dividing.

    A rounded quotient lies strictly between the value's products with the two bounds. So if both products round to
    one whole number, that is the code. They differ for about one code in 100,000.
    """
    raised = fused(value, bounds[1], splat(WHOLE))
    if seldom_any(bits_xor(raised, fused(value, bounds[2], splat(WHOLE)))):
        raised = round_half_away(value / bounds[0]) + splat(WHOLE)
    return raised


@inner
def store_four(array: Array, at: int, four: Four) -> None:
    store(array, at, four[0])
    store(array, at + W, four[1])
    store(array, at + 2 * W, four[2])
    store(array, at + 3 * W, four[3])


@inner
def noise_of(noise: Array, shape: Shape, spec: HeadSpec, place: Place, t: int) -> Drawn:
    """Returns the noise of the rounding after token `t`."""
    _, T, H, P, _, _ = shape
    b, head, p = place
    offset = splat(0)
    at = (b * T + t) * (H + spec.widest + P)
    if spec.noisy:
        offset = splat_at(noise, at + head) + load(noise, at + H + spec.widest + p)
    return offset, pointer(noise), at + H


@inner
def round_codes(h: Array, tier: Tier, drawn: Drawn, carry: Array, to: int) -> None:
    """Is `round_block` for one tier that has codes, and whose scale is not refitted."""
    first, last, _, qmax, kind, at = tier
    divisor = load(h, at)
    scale = load(h, at + W)
    if guesses(tier):
        bounds = bounds_of(divisor)
        shift = scale * splat(-WHOLE)  # exact: a scale has 11 bits
        for n in range(first, last):
            store(carry, to + n * W, fused(raised_code(load(h, n * W), bounds), scale, shift))
    elif kind == NOISY:
        for n in range(first, last):
            store(carry, to + n * W, code(load(h, n * W), divisor, qmax, NOISY, drawn, n) * scale)
    else:
        for n in range(first, last):
            store(carry, to + n * W, code(load(h, n * W), divisor, qmax, CLAMPED, drawn, n) * scale)


@inner
def round_block(h: Array, spec: HeadSpec, drawn: Drawn, carry: Array, to: int) -> None:
    """Stores the rounded coordinates of `h` in `carry`, from position `to`."""
    for index in range(spec.tiers):
        tier = tier_of(spec, index)
        first, last, _, _, kind, at = tier
        if kind == REFIT:
            scale = load(h, at + W)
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
        else:
            round_codes(h, tier, drawn, carry, to)


@inner
def measure_block(h: Array, spec: HeadSpec) -> Lanes:
    """Sets the scales at a window's end, and returns their sum."""
    scales = splat(0)
    for index in range(spec.tiers):
        tier = tier_of(spec, index)
        if tier.kind >= TIERED:
            one = absolute(load(h, tier.first * W))  # two chains, which overlap
            other = splat(0)
            for n in range(tier.first + (tier.last - tier.first) % 2, tier.last, 2):
                one = larger_magnitude(load(h, n * W), one)
                other = larger_magnitude(load(h, n * W + W), other)
            scales = scales + rescale(h, tier, larger(one, other), spec)
    return scales


@inner
def coded_update(u: Lanes, qmax: int) -> tuple[Lanes, Lanes]:
    """Returns the codes of u in a window, and their power of two. NaN stays NaN."""
    unit = larger(bits_and(largest(absolute(u)), EXPONENT_BITS) * (splat(2) / splat(qmax + 1)), splat(MIN_UNIT))
    return larger(splat(-qmax), smaller(splat(qmax), round_half_even(u / unit))) + splat(0), unit


@inner
def round_update(u: Lanes, spec: HeadSpec) -> Lanes:
    """Returns u as the recurrence uses it: under a window, that is `window.rounded_update`."""
    if spec.window == 1:
        return u
    codes, unit = coded_update(u, spec.update_max)
    return codes * unit


@inner
def write_plain(h: Array, live: int, carry: Array, start: int, factors: Factors, u: Lanes, key: Array, at: int) -> None:
    """Sets `h` to the decayed carry plus u times the key. Under a window that product is exact, so it may be fused."""
    decay, decay_at, stride = factors
    shared = splat_at(decay, decay_at)
    for n in range(live):
        faded = (splat_at(decay, decay_at + n) if stride else shared) * load(carry, start + n * W)
        store(h, n * W, multiply_add(u, splat_at(key, at + n), faded))


@inner
def write_two(
    h: Array, live: int, decays: tuple[Lanes, Lanes], u: tuple[Lanes, Lanes], key: Array, at: tuple[int, int]
) -> None:
    """Is `write_plain` for two tokens in one pass, if all coordinates decay alike."""
    for n in range(live):
        between = multiply_add(u[0], splat_at(key, at[0] + n), decays[0] * load(h, n * W))
        store(h, n * W, multiply_add(u[1], splat_at(key, at[1] + n), decays[1] * between))


@inner
def starts_window(spec: HeadSpec, phase: int, t: int) -> bool:
    """Whether the block is rounded before token `t` of a call that began at `phase` within its window."""
    return t > 0 and (spec.window == 1 or (phase + t) % spec.window == 0)


@inner
def last_rounding(spec: HeadSpec, phase: int, T: int) -> int:
    """Returns after how many of a call's tokens the state is rounded for the last time: none if 0 or less."""
    return T - (phase + T) % spec.window


@inner
def copy_block(source: Array, source_at: int, target: Array, target_at: int, size: int) -> None:
    for i in range(0, size, W):
        store(target, target_at + i, load(source, source_at + i))
