"""Mamba-2's forward kernel, on the blocks of `kernels.blocks`.

One token's rounding happens inside the next token's update, so a token makes a single pass over its block.
"""

import numpy as np
from numba import prange

from recall.kernels.blocks import (
    CLAMPED,
    FP16,
    FP32,
    NOISY,
    SCALE_ROWS,
    SPAN,
    TIERED,
    Layout,
    Place,
    Shape,
    Tier,
    carried,
    code,
    copy_block,
    noise_of,
    pack,
    prepared,
    rescale,
    tier_of,
    unpack,
)
from recall.kernels.lanes import Lanes, W, absolute, larger, load, splat, splat_at, store, through_fp16, total
from recall.kernels.launch import Array, aligned_zeros, cpu_features, inner, signed, threaded

_AVX512 = "+avx512f" in cpu_features()  # it divides slowly, and has the registers that `carried` needs here

Inputs = tuple[Array, Array, Array, Array, Array, Array]  # u, decay, B, C, passing, noise


@inner
def _update(
    h: Array,
    inputs: Inputs,
    kind: int,
    tier: Tier,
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
            carry = code(carry, load(h, at), qmax, kind, offset, noise, noise_at + n) * load(h, at + W)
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
    kind, _, live, _ = layout
    b, head, p = place
    group = head // (H // G)
    zero = splat(0)
    poison = zero
    for t in range(start, min(start + SPAN, T)):
        row, shared = (b * T + t) * H + head, (b * T + t) * G + group
        x = load(u, row * P + p)
        offset, noise_at = noise_of(noise, shape, layout, place, max(t - 1, 0))
        token = (x, splat_at(decay, row), shared * N, (t - start) * live, offset, noise_at)
        out = zero + x * splat_at(passing, shared)
        if kind == FP32:
            out, _ = _update(h, inputs, FP32, (0, live, 0, 0), token, out, y, carries)
        elif kind == FP16:
            out, _ = _update(h, inputs, FP16, (0, live, 0, 0), token, out, y, carries)
        else:
            for index in range(2):
                tier = tier_of(layout, index)
                if kind == TIERED:
                    out, absmax = _update(h, inputs, TIERED, tier, token, out, y, carries)
                elif kind == CLAMPED:
                    out, absmax = _update(h, inputs, CLAMPED, tier, token, out, y, carries)
                else:
                    out, absmax = _update(h, inputs, NOISY, tier, token, out, y, carries)
                poison = poison + rescale(h, tier, absmax, layout) * zero
        if y is not None:
            store(y, row * P + p, out)
            poison = poison + out * zero
    return total(poison)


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
        unpack(h, (old8, old4, old_floats), options, head, P, p)
        flag = 0.0
        for span in range(spans):
            if saved.size:
                copy_block(h, 0, saved, (block * spans + span) * size, size)
            flag += advance(h, (u, decay, B, C, passing, noise), sizes, options, place, span * SPAN, y, None)
        poison[block] = flag + pack(h, (new8, new4, new_floats), noise, sizes, options, place)
