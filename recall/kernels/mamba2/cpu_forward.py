"""Mamba-2's forward kernel, on the blocks of `kernels.blocks`.

One token's rounding happens inside the next token's update, so a token makes a single pass over its block. Under a
window, that pass is a product and two multiply-adds for each element, and rounding has passes of its own.
"""

import numpy as np
from numba import prange

from recall.kernels.blocks import (
    Drawn,
    carried,
    code,
    copy_block,
    last_rounding,
    measure_block,
    noise_of,
    prepared,
    rescale,
    round_block,
    round_update,
    starts_window,
)
from recall.kernels.lanes import (
    Lanes,
    W,
    absolute,
    larger,
    load,
    multiply_add,
    prefetch,
    splat,
    splat_at,
    store,
    through_bf16,
    through_fp16,
    total,
)
from recall.kernels.launch import Array, aligned_zeros, cpu_features, inner, signed, threaded
from recall.kernels.layout import (
    BF16,
    CLAMPED,
    FP16,
    FP32,
    NOISY,
    REFIT,
    SPAN,
    TIERED,
    Layout,
    Place,
    Shape,
    Tier,
    layout_of,
    tier_of,
)
from recall.kernels.storage import begin, pack

_AVX512 = "+avx512f" in cpu_features()  # it divides slowly, and has the registers that `carried` needs here
_AHEAD = 4  # tokens; a token's rows are too far apart for the processor to foresee

Inputs = tuple[Array, Array, Array, Array, Array, Array]  # u, decay, B, C, passing, noise
Token = tuple[Lanes, Lanes, int, int]  # u, the decay, where B and C start, and the token's first row among the carries


@inner
def _update(
    h: Array,
    inputs: Inputs,
    kind: int,
    tier: Tier,
    token: Token,
    drawn: Drawn,
    out: Lanes,
    y: Array | None,
    carries: Array | None,
) -> tuple[Lanes, Lanes]:
    """One token over one tier; returns `out` and the absmax. `kind` is a constant, so each has its own loop."""
    _, _, B, C, _, _ = inputs
    first, last, _, qmax, _, at = tier
    x, a, shared, slot = token
    absmax = splat(0)
    held = prepared(load(h, at), load(h, at + W))
    for n in range(first, last):
        carry = load(h, n * W)
        if kind == FP16:
            carry = through_fp16(carry)
        elif kind == BF16:
            carry = through_bf16(carry)
        elif kind == REFIT:
            carry = carry * held[2]
        elif kind == TIERED and _AVX512:
            carry = carried(carry, held)
        elif kind != FP32:  # divisor and scale are read each time: AVX2 would spill the sums to keep them
            carry = code(carry, load(h, at), qmax, kind, drawn, n) * load(h, at + W)
        new = a * carry + x * splat_at(B, shared + n)
        store(h, n * W, new)
        absmax = larger(absolute(new), absmax)
        if y is not None:
            out = out + new * splat_at(C, shared + n)
        if carries is not None:
            store(carries, (slot + n) * W, carry)
    return out, absmax


@inner
def _rounding_token(
    h: Array,
    inputs: Inputs,
    layout: Layout,
    token: Token,
    drawn: Drawn,
    out: Lanes,
    y: Array | None,
    carries: Array | None,
) -> tuple[Lanes, Lanes]:
    """One token without a window. Returns `out` and the sum of the new scales."""
    scales = splat(0)
    for index in range(layout.tiers):
        tier = tier_of(layout, index)
        if tier.kind == FP32:
            out, _ = _update(h, inputs, FP32, tier, token, drawn, out, y, carries)
        elif tier.kind == FP16:
            out, _ = _update(h, inputs, FP16, tier, token, drawn, out, y, carries)
        elif tier.kind == BF16:
            out, _ = _update(h, inputs, BF16, tier, token, drawn, out, y, carries)
        else:
            if tier.kind == TIERED:
                out, absmax = _update(h, inputs, TIERED, tier, token, drawn, out, y, carries)
            elif tier.kind == REFIT:
                out, absmax = _update(h, inputs, REFIT, tier, token, drawn, out, y, carries)
            elif tier.kind == CLAMPED:
                out, absmax = _update(h, inputs, CLAMPED, tier, token, drawn, out, y, carries)
            else:
                out, absmax = _update(h, inputs, NOISY, tier, token, drawn, out, y, carries)
            scales = scales + rescale(h, tier, absmax, layout)
    return out, scales


@inner
def _plain(h: Array, B: Array, C: Array, token: Token, n: int, out: Lanes, carries: Array | None) -> Lanes:
    x, a, shared, slot = token
    carry = load(h, n * W)
    new = multiply_add(x, splat_at(B, shared + n), a * carry)  # as in `write_plain`
    store(h, n * W, new)
    if carries is not None:
        store(carries, (slot + n) * W, carry)
    return multiply_add(new, splat_at(C, shared + n), out)


@inner
def _plain_token(h: Array, B: Array, C: Array, live: int, token: Token, out: Lanes, carries: Array | None) -> Lanes:
    """One token under a window. The output is gathered in four sums, so that no addition waits for the one before."""
    second, third, fourth = splat(0), splat(0), splat(0)
    for n in range(0, live - 3, 4):
        out, second = _plain(h, B, C, token, n, out, carries), _plain(h, B, C, token, n + 1, second, carries)
        third, fourth = _plain(h, B, C, token, n + 2, third, carries), _plain(h, B, C, token, n + 3, fourth, carries)
    for n in range(live - live % 4, live):
        out = _plain(h, B, C, token, n, out, carries)
    return (out + second) + (third + fourth)


@inner
def advance(
    h: Array,
    inputs: Inputs,
    shape: Shape,
    layout: Layout,
    place: Place,
    tokens: tuple[int, int, int],
    y: Array | None,
    carries: Array | None,
) -> float:
    """Runs the tokens from a start to an end, of a call that began at a phase of its window: the three of `tokens`.

    Writes `y`, or each token's incoming carry. Returns NaN on overflow.
    """
    u, decay, B, C, passing, noise = inputs
    _, T, H, P, G, N = shape
    (b, head, p), (start, end, phase) = place, tokens
    group = head // (H // G)
    zero = splat(0)
    poison, rounds = zero, starts_window(layout, phase, start)
    upcoming = round_update(load(u, ((b * T + start) * H + head) * P + p), layout)
    for t in range(start, end):
        row, shared = (b * T + t) * H + head, (b * T + t) * G + group
        # Rounding u takes long from start to end, so it is begun a token early.
        x, upcoming = upcoming, round_update(load(u, (row + H * (t + 1 < end)) * P + p), layout)
        drawn = noise_of(noise, shape, layout, place, max(t - 1, 0))
        token = (x, splat_at(decay, row), shared * N, (t - start) * layout.live)
        out = zero + x * splat_at(passing, shared * layout.cuts + layout.cut)
        prefetch(u, (row + _AHEAD * H) * P + p)
        if layout.window == 1:
            out, scales = _rounding_token(h, inputs, layout, token, drawn, out, y, carries)
        else:
            if rounds:
                round_block(h, layout, drawn, h, 0)
            out = _plain_token(h, B, C, layout.live, token, out, carries)
            rounds = starts_window(layout, phase, t + 1)
            scales = measure_block(h, layout) if rounds else zero
        if y is not None:
            prefetch(y, (row + _AHEAD * H) * P + p)
            store(y, row * P + p, out)
            poison = poison + (out * zero + scales * zero)
    return total(poison)


@inner
def _fill_passing(passing: Array, B: Array, C: Array, cuts: Array, N: int) -> None:
    """Dropped coordinates carry nothing, so all they add to y is u times this dot product: one for each cut."""
    for shared in range(passing.size // cuts.size):
        dot, end = np.float32(0), N
        for index in range(cuts.size):
            for n in range(shared * N + cuts[index], shared * N + end):
                dot += B[np.uint64(n)] * C[np.uint64(n)]
            passing[shared * cuts.size + index], end = dot, cuts[index]


@threaded
def forward(
    u: Array,
    decay: Array,
    B: Array,
    C: Array,
    noise: Array,
    phases: Array,
    past_u: Array,
    past_key: Array,
    past_decay: Array,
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
    cuts: Array,
    table: Array,
    shape: Shape,
) -> None:
    """Fills the new state, y, `passing`, `poison` (NaN on overflow) and, unless it is empty, `saved`."""
    batch, T, H, P, G, N = shape
    blocks, spans = P // W, (T + SPAN - 1) // SPAN
    _fill_passing(passing, B, C, cuts, N)
    for item in prange(batch * H * blocks):
        block = signed(item)
        head, p = block // blocks, block % blocks * W
        # A parallel loop takes in no tuples, so they are made again here.
        sizes, layout, place = (batch, T, H, P, G, N), layout_of(table, head % H), (head // H, head % H, p)
        h = aligned_zeros(layout.size)
        phase = begin(h, (old8, old4, old_floats), (phases, past_u, past_key, past_decay), layout, sizes, place, 0)
        t, stop, flag = 0, last_rounding(layout, phase, T), 0.0
        while t < T:
            if saved.size and t % SPAN == 0:
                copy_block(h, 0, saved, (block * spans + t // SPAN) * layout.size, layout.size)
            end = min(t - t % SPAN + SPAN, stop if t < stop else T)
            flag += advance(h, (u, decay, B, C, passing, noise), sizes, layout, place, (t, end, phase), y, None)
            if end == stop:
                flag += pack(h, (new8, new4, new_floats), noise, sizes, layout, place, end - 1)
            t = end
        poison[block] = flag
