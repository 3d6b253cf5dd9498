"""The scan's forward kernel.

Lanes run across 16 channels of one head, so a row's absmax needs no shuffle, and that block of the
state stays in L1 for the whole sequence. The block `h` holds the live coordinates *before* rounding,
then the divisor and stored scale of each tier: a token's rounding happens inside the next token's update.

`shape` is (batch, T, H, P, G, N) with P a multiple of 16; `layout` is (kind, int8, live, stored_scale);
`noise` is [batch, T, H + live + P].
"""

import numpy as np
from numba import prange

from recall.kernels.lanes import (
    Lanes,
    W,
    absolute,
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
from recall.kernels.launch import Array, aligned_zeros, cpu_features, inner, signed, threaded
from recall.state.formats import INT4_MAX, INT8_MAX, MIN_STEP

FP32, FP16, TIERED, CLAMPED, NOISY = range(5)  # the last three are tiered
_WHOLE = 1.5 * 2**23  # adding it rounds to a whole number
_AVX512 = "+avx512f" in cpu_features()
SCALE_ROWS = 4
SPAN = 32  # tokens between two saved blocks; backward recomputes the carries in between

Shape = tuple[int, int, int, int, int, int]
Layout = tuple[int, int, int, int]
Place = tuple[int, int, int]  # sequence, head, first channel
Inputs = tuple[Array, Array, Array, Array, Array, Array]  # u, decay, B, C, passing, noise


@inner
def _code(value: Lanes, divisor: Lanes, qmax: int, kind: int, offset: Lanes, noise: Array, at: int) -> Lanes:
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
    """`round_half_away(value / divisor) * scale` to the bit. AVX-512 divides slowly, and has registers to spare.

    A product with the rounded inverse, corrected once by its exact remainder, is the rounded quotient.
    """
    minus_divisor, inverse, scale, shift = held
    z = value * inverse
    z = fused(fused(z, minus_divisor, value), inverse, z)
    return fused(off_the_tie(z) + splat(_WHOLE), scale, shift)


@inner
def _noise_of(noise: Array, shape: Shape, layout: Layout, place: Place, t: int) -> tuple[Lanes, int]:
    """`offset`, and where the coordinates' noise starts, for the rounding after token `t`."""
    _, T, H, P, _, _ = shape
    b, head, p = place
    if layout[0] != NOISY:
        return splat(0), 0
    at = (b * T + t) * (H + layout[2] + P)
    return splat_at(noise, at + head) + load(noise, at + H + layout[2] + p), at + H


@inner
def _update(
    h: Array,
    inputs: Inputs,
    kind: int,
    tier: tuple[int, int, int, int],
    token: tuple[Lanes, Lanes, int, int, Lanes, int],
    out: Lanes,
    y: Array | None,
    carries: Array | None,
) -> tuple[Lanes, Lanes]:
    """One token over one tier; returns `out` and the absmax. `kind` is a constant, so each has its own loop."""
    _, _, B, C, _, noise = inputs
    first, last, qmax, at = tier
    x, a, shared, slot, offset, noise_at = token
    absmax = splat(0)
    held = prepared(load(h, at), load(h, at + W))
    for n in range(first, last):
        carry = load(h, n * W)
        if kind == FP16:
            carry = through_fp16(carry)
        elif kind == TIERED and _AVX512:
            carry = carried(carry, held)
        elif kind != FP32:  # divisor and scale are read each time: AVX2 would spill the sums to keep them
            carry = _code(carry, load(h, at), qmax, kind, offset, noise, noise_at + n) * load(h, at + W)
        new = a * carry + x * splat_at(B, shared + n)
        store(h, n * W, new)
        absmax = larger(absolute(new), absmax)
        if y is not None:
            out = out + new * splat_at(C, shared + n)
        if carries is not None:
            store(carries, (slot + n) * W, carry)
    return out, absmax


@inner
def advance(
    h: Array,
    inputs: Inputs,
    shape: Shape,
    layout: Layout,
    place: Place,
    start: int,
    y: Array | None,
    carries: Array | None,
) -> float:
    """Run one span of tokens. Writes `y`, or each token's incoming carry. Returns NaN on overflow."""
    u, decay, _, _, passing, noise = inputs
    _, T, H, P, G, N = shape
    kind, int8, live, stored_scale = layout
    b, head, p = place
    group = head // (H // G)
    zero = splat(0)
    poison = zero
    for t in range(start, min(start + SPAN, T)):
        row, shared = (b * T + t) * H + head, (b * T + t) * G + group
        x = load(u, row * P + p)
        offset, noise_at = _noise_of(noise, shape, layout, place, max(t - 1, 0))
        token = (x, splat_at(decay, row), shared * N, (t - start) * live, offset, noise_at)
        out = zero + x * splat_at(passing, shared)
        if kind == FP32:
            out, _ = _update(h, inputs, FP32, (0, live, 0, 0), token, out, y, carries)
        elif kind == FP16:
            out, _ = _update(h, inputs, FP16, (0, live, 0, 0), token, out, y, carries)
        else:
            for index in range(2):
                first, last, qmax = (0, int8, INT8_MAX) if index == 0 else (int8, live, INT4_MAX)
                at = (live + 2 * index) * W
                tier = (first, last, qmax, at)
                if kind == TIERED:
                    out, absmax = _update(h, inputs, TIERED, tier, token, out, y, carries)
                elif kind == CLAMPED:
                    out, absmax = _update(h, inputs, CLAMPED, tier, token, out, y, carries)
                else:
                    out, absmax = _update(h, inputs, NOISY, tier, token, out, y, carries)
                step = larger(absmax / splat(qmax), splat(MIN_STEP))
                scale = through_fp16(step)
                store(h, at, larger(scale, splat(MIN_STEP)) if stored_scale else step)
                store(h, at + W, scale)
                poison = poison + scale * zero
        if y is not None:
            store(y, row * P + p, out)
            poison = poison + out * zero
    return total(poison)


@inner
def _unpack(h: Array, state: tuple[Array, Array, Array], layout: Layout, head: int, P: int, p: int) -> None:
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
def _pack(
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
    offset, at = _noise_of(noise, shape, layout, place, shape[1] - 1)
    divisor = load(h, live * W)
    for n in range(int8):
        store(codes8, (head * int8 + n) * P + p, _code(load(h, n * W), divisor, INT8_MAX, kind, offset, noise, at + n))
    divisor = load(h, (live + 2) * W)
    for pair in range(pairs):
        n = int8 + 2 * pair
        both = _code(load(h, n * W), divisor, INT4_MAX, kind, offset, noise, at + n)
        if n + 1 < live:
            both = both + _code(load(h, (n + 1) * W), divisor, INT4_MAX, kind, offset, noise, at + n + 1) * splat(16)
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


@threaded
def forward(
    u: Array,
    decay: Array,
    B: Array,
    C: Array,
    noise: Array,
    old8: Array,
    old4: Array,
    old_floats: Array,
    new8: Array,
    new4: Array,
    new_floats: Array,
    y: Array,
    passing: Array,
    saved: Array,
    poison: Array,
    shape: Shape,
    layout: Layout,
) -> None:
    """Fills the new state, y, `passing`, `poison` (NaN on overflow) and, unless it is empty, `saved`."""
    batch, T, H, P, G, N = shape
    kind, int8, live, stored_scale = layout
    blocks, spans, size = P // W, (T + SPAN - 1) // SPAN, (live + SCALE_ROWS) * W
    # Dropped coordinates carry nothing, so all they add to y is u times this dot product.
    for shared in range(batch * T * G):
        dot = np.float32(0)
        for n in range(live, N):
            dot += B[shared * N + n] * C[shared * N + n]
        passing[shared] = dot
    for item in prange(batch * H * blocks):
        block = signed(item)
        head, p = block // blocks, block % blocks * W
        h = aligned_zeros(size)
        # A parallel loop takes in no tuples, so they are made again here.
        sizes, options, place = (batch, T, H, P, G, N), (kind, int8, live, stored_scale), (head // H, head % H, p)
        _unpack(h, (old8, old4, old_floats), options, head, P, p)
        flag = 0.0
        for span in range(spans):
            if saved.size:
                copy_block(h, 0, saved, (block * spans + span) * size, size)
            flag += advance(h, (u, decay, B, C, passing, noise), sizes, options, place, span * SPAN, y, None)
        poison[block] = flag + _pack(h, (new8, new4, new_floats), noise, sizes, options, place)
