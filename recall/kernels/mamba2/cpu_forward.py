"""Mamba-2's forward kernel, on the blocks of `cpu.blocks`.

One token's rounding happens as the next token begins. Where it takes one operation, it is part of the pass that updates
the block. Working out codes has a pass of its own, because the two together would not fit in the registers. Under a
window, the update is a product and two multiply-adds for each element.
"""

import numpy as np
from numba import prange

from recall.kernels.cpu.blocks import (
    Drawn,
    copy_block,
    last_rounding,
    measure_block,
    noise_of,
    rescale,
    round_block,
    round_codes,
    round_update,
    starts_window,
)
from recall.kernels.cpu.lanes import (
    Lanes,
    W,
    larger_magnitude,
    load,
    multiply_add,
    pointer,
    prefetch,
    splat,
    splat_at,
    store,
    through_bf16,
    through_fp16,
    total,
)
from recall.kernels.cpu.launch import Array, aligned_zeros, inner, signed, threaded
from recall.kernels.cpu.storage import begin, pack
from recall.kernels.cpu.table import (
    BF16,
    FP16,
    FP32,
    REFIT,
    SPAN,
    TIERED,
    HeadSpec,
    Place,
    Shape,
    Tier,
    first_block,
    place_of,
    spec_of,
    tier_of,
)

_AHEAD = 4  # tokens; a token's rows are too far apart for the processor to foresee

Inputs = tuple[Array, Array, Array, Array, Array, Array]  # u, decay, B, C, passing, noise
Sums = tuple[Lanes, Lanes]  # the output and the absmax, so far
Token = tuple[Lanes, Lanes, int, int]  # u, the decay, where B and C start, and the token's first row among the carries


@inner
def _update(
    h: Array, inputs: Inputs, kind: int, tier: Tier, token: Token, out: Lanes, y: Array | None, carries: Array | None
) -> Sums:
    """One token over one tier, whose carry is rounded as `kind` says. That is a constant, so each has its own loop."""
    _, _, B, C, _, _ = inputs
    x, a, shared, slot = token
    absmax = splat(0)
    scale = load(h, tier.at + W)
    for n in range(tier.first, tier.last):
        carry = load(h, n * W)
        if kind == FP16:
            carry = through_fp16(carry)
        elif kind == BF16:
            carry = through_bf16(carry)
        elif kind == REFIT:
            carry = carry * scale
        new = a * carry + x * splat_at(B, shared + n)
        store(h, n * W, new)
        if y is not None:
            out = out + new * splat_at(C, shared + n)
        if carries is not None:
            store(carries, (slot + n) * W, carry)
        absmax = larger_magnitude(new, absmax)
    return out, absmax


@inner
def _rounding_token(
    h: Array,
    inputs: Inputs,
    spec: HeadSpec,
    token: Token,
    rounds: bool,
    drawn: Drawn,
    out: Lanes,
    y: Array | None,
    carries: Array | None,
) -> tuple[Lanes, Lanes]:
    """One token without a window, which first `rounds` unless it begins a call. Returns `out` and the scales' sum."""
    scales = splat(0)
    for index in range(spec.tiers):
        tier = tier_of(spec, index)
        if tier.kind == FP32 or (tier.kind < TIERED and not rounds):
            out, _ = _update(h, inputs, FP32, tier, token, out, y, carries)
        elif tier.kind == FP16:
            out, _ = _update(h, inputs, FP16, tier, token, out, y, carries)
        elif tier.kind == BF16:
            out, _ = _update(h, inputs, BF16, tier, token, out, y, carries)
        else:
            if rounds and tier.kind == REFIT:
                out, absmax = _update(h, inputs, REFIT, tier, token, out, y, carries)
            else:
                if rounds:
                    round_codes(h, tier, drawn, h, 0)
                out, absmax = _update(h, inputs, FP32, tier, token, out, y, carries)
            scales = scales + rescale(h, tier, absmax, spec)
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
    second = splat(0)
    third = splat(0)
    fourth = splat(0)
    for n in range(0, live - 3, 4):
        out = _plain(h, B, C, token, n, out, carries)
        second = _plain(h, B, C, token, n + 1, second, carries)
        third = _plain(h, B, C, token, n + 2, third, carries)
        fourth = _plain(h, B, C, token, n + 3, fourth, carries)
    for n in range(live - live % 4, live):
        out = _plain(h, B, C, token, n, out, carries)
    return (out + second) + (third + fourth)


@inner
def advance(
    h: Array,
    inputs: Inputs,
    shape: Shape,
    spec: HeadSpec,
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
    b, head, p = place
    start, end, phase = tokens
    group = head // (H // G)
    zero = splat(0)
    poison = zero
    rounds = starts_window(spec, phase, start)
    upcoming = round_update(load(u, ((b * T + start) * H + head) * P + p), spec)
    for t in range(start, end):
        row = (b * T + t) * H + head
        shared = (b * T + t) * G + group
        # Rounding u takes long from start to end, so it is begun a token early.
        x = upcoming
        upcoming = round_update(load(u, (row + H * (t + 1 < end)) * P + p), spec)
        drawn = noise_of(noise, shape, spec, place, max(t - 1, 0))
        token = (x, splat_at(decay, row), shared * N, (t - start) * spec.live)
        out = zero + x * splat_at(passing, shared * spec.cuts + spec.cut)
        prefetch(u, (row + _AHEAD * H) * P + p)
        if spec.window == 1:
            out, scales = _rounding_token(h, inputs, spec, token, t > 0, drawn, out, y, carries)
        else:
            if rounds:
                round_block(h, spec, drawn, h, 0)
            out = _plain_token(h, B, C, spec.live, token, out, carries)
            rounds = starts_window(spec, phase, t + 1)
            scales = measure_block(h, spec) if rounds else zero
        if y is not None:
            prefetch(y, (row + _AHEAD * H) * P + p)
            store(y, row * P + p, out)
            poison = poison + (out * zero + scales * zero)
    return total(poison)


@inner
def _fill_passing(passing: Array, B: Array, C: Array, cuts: Array, N: int) -> None:
    """Dropped coordinates carry nothing, so all they add to y is u times this dot product: one for each cut."""
    for shared in range(passing.size // cuts.size):
        dot = np.float32(0)
        end = N
        for index in range(cuts.size):
            for n in range(shared * N + cuts[index], shared * N + end):
                dot += B[np.uint64(n)] * C[np.uint64(n)]
            passing[shared * cuts.size + index] = dot
            end = cuts[index]


@threaded
def forward(
    u: Array,
    decay: Array,
    B: Array,
    C: Array,
    noise: Array,
    where: Array,
    phases: Array,
    past_u: Array,
    past_key: Array,
    past_decay: Array,
    y: Array,
    passing: Array,
    saved: Array,
    poison: Array,
    cuts: Array,
    table: Array,
    shape: Shape,
    team: int,
) -> None:
    """Advances the rows of the state, and fills y, `passing` and each thread's `poison` (NaN on overflow).

    Unless it is empty it also fills `saved`, for backward. A `team` of blocks takes each span of tokens in turn, while
    their inputs are in the cache.
    """
    batch, T, H, P, G, N = shape
    spans = (T + SPAN - 1) // SPAN
    _fill_passing(passing, B, C, cuts, N)
    for part in prange(poison.size):
        # A parallel loop takes in no tuples, so they are made again here.
        sizes = (batch, T, H, P, G, N)
        waiting = (phases, past_u, past_key, past_decay)
        size = spec_of(table, 0).size
        inputs = (u, decay, B, C, passing, noise)
        room = aligned_zeros((team + 1) * size)
        flag = 0.0
        spare = pointer(room[team * size :])
        last = first_block(table, sizes, signed(part) + 1, poison.size)
        for first in range(first_block(table, sizes, signed(part), poison.size), last, team):
            for span in range(spans):
                for block in range(first, min(first + team, last)):
                    h = pointer(room[(block - first) * size :])
                    place = place_of(block, sizes)
                    spec = spec_of(table, place[1])
                    phase = phases[place[0]] if phases.size else 0
                    if span == 0:
                        begin(h, spare, where, waiting, spec, sizes, place, 0)
                    if saved.size:
                        copy_block(h, 0, saved, (block * spans + span) * size, size)
                    t = span * SPAN
                    limit = min(span * SPAN + SPAN, T)
                    stop = last_rounding(spec, phase, T)
                    while t < limit:
                        end = stop if t < stop < limit else limit
                        flag += advance(h, inputs, sizes, spec, place, (t, end, phase), y, None)
                        if end == stop:
                            flag += pack(h, spare, where, noise, sizes, spec, place, end - 1)
                        t = end
        poison[part] = flag
