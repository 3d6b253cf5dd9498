"""The scan's forward kernel.

Lanes run across 16 channels of one head, so a row's absmax needs no shuffle, and that block of the
state stays in L1 for the whole sequence. The block `h` holds the live coordinates *before* rounding,
then the step and stored scale of each tier: a token's rounding happens inside the next token's update.

`shape` is (batch, T, H, P, G, N) with P a multiple of 16; `layout` is (kind, int8, live).
"""

import numpy as np
from numba import prange

from recall.kernels.lanes import (
    W,
    absolute,
    larger,
    load,
    round_half_away,
    splat,
    splat_at,
    store,
    through_fp16,
    total,
)
from recall.kernels.launch import Array, inner, signed, threaded
from recall.state.formats import INT4_MAX, INT8_MAX, MIN_STEP

FP32, FP16, TIERED = range(3)
SCALE_ROWS = 4
SPAN = 32  # tokens between two saved blocks; backward recomputes the carries in between

Shape = tuple[int, int, int, int, int, int]
Layout = tuple[int, int, int]


@inner
def advance(
    h: Array,
    inputs: tuple[Array, Array, Array, Array, Array],
    shape: Shape,
    layout: Layout,
    place: tuple[int, int, int],
    start: int,
    y: Array | None,
    carries: Array | None,
) -> float:
    """Run one span of tokens. Writes `y`, or each token's incoming carry. Returns NaN on overflow."""
    u, decay, B, C, passing = inputs
    _, T, H, P, G, N = shape
    kind, int8, live = layout
    b, head, p = place
    group = head // (H // G)
    zero = splat(0)
    poison = zero
    for t in range(start, min(start + SPAN, T)):
        row, shared, slot = (b * T + t) * H + head, (b * T + t) * G + group, (t - start) * live
        x, a = load(u, row * P + p), splat_at(decay, row)
        out = zero + x * splat_at(passing, shared)
        if kind == TIERED:
            for tier in range(2):
                first, last, qmax = (0, int8, INT8_MAX) if tier == 0 else (int8, live, INT4_MAX)
                step, scale = load(h, (live + 2 * tier) * W), load(h, (live + 2 * tier + 1) * W)
                absmax = zero
                for n in range(first, last):
                    # No clamp: the step is at least absmax / qmax, so no code can pass qmax.
                    carry = round_half_away(load(h, n * W) / step) * scale
                    new = a * carry + x * splat_at(B, shared * N + n)
                    store(h, n * W, new)
                    absmax = larger(absolute(new), absmax)
                    if y is not None:
                        out = out + new * splat_at(C, shared * N + n)
                    if carries is not None:
                        store(carries, (slot + n) * W, carry)
                step = larger(absmax / splat(qmax), splat(MIN_STEP))
                scale = through_fp16(step)
                store(h, (live + 2 * tier) * W, step)
                store(h, (live + 2 * tier + 1) * W, scale)
                poison = poison + scale * zero
        else:
            for n in range(live):
                carry = through_fp16(load(h, n * W)) if kind == FP16 else load(h, n * W)
                new = a * carry + x * splat_at(B, shared * N + n)
                store(h, n * W, new)
                if y is not None:
                    out = out + new * splat_at(C, shared * N + n)
                if carries is not None:
                    store(carries, (slot + n) * W, carry)
        if y is not None:
            store(y, row * P + p, out)
            poison = poison + out * zero
    return total(poison)


@inner
def _unpack(h: Array, state: tuple[Array, Array, Array], layout: Layout, head: int, P: int, p: int) -> None:
    """Codes enter as values with a step of 1, which the first update rounds to themselves."""
    codes8, codes4, floats = state
    kind, int8, live = layout
    if kind != TIERED:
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
def _pack(h: Array, state: tuple[Array, Array, Array], layout: Layout, head: int, P: int, p: int) -> float:
    """Round the last token's state and store it. Returns NaN if a dense row overflowed."""
    codes8, codes4, floats = state
    kind, int8, live = layout
    if kind != TIERED:
        poison = splat(0)
        for n in range(live):
            store(floats, (head * live + n) * P + p, load(h, n * W))
            poison = poison + load(floats, (head * live + n) * P + p) * splat(0)
        return total(poison)
    pairs, tiers = (live - int8 + 1) // 2, (int8 > 0) + (live > int8)
    step = load(h, live * W)
    for n in range(int8):
        store(codes8, (head * int8 + n) * P + p, round_half_away(load(h, n * W) / step))
    step = load(h, (live + 2) * W)
    for pair in range(pairs):
        n = int8 + 2 * pair
        both = round_half_away(load(h, n * W) / step)
        if n + 1 < live:
            both = both + round_half_away(load(h, (n + 1) * W) / step) * splat(16)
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
    kind, int8, live = layout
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
        h = np.zeros(size, np.float32)
        _unpack(h, (old8, old4, old_floats), (kind, int8, live), head, P, p)
        flag = 0.0
        for span in range(spans):
            if saved.size:
                copy_block(h, 0, saved, (block * spans + span) * size, size)
            flag += advance(
                h,
                (u, decay, B, C, passing),
                (batch, T, H, P, G, N),
                (kind, int8, live),
                (head // H, head % H, p),
                span * SPAN,
                y,
                None,
            )
        poison[block] = flag + _pack(h, (new8, new4, new_floats), (kind, int8, live), head, P, p)
