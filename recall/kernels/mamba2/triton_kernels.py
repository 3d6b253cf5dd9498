"""Mamba-2's Triton kernels, on the tiles of `kernels.tiles`.

With one token, `forward` is the decode step: packed codes in, packed codes out, and nothing dense in memory.
"""

import triton
import triton.language as tl

from recall.kernels.tiles import INT4_MAX, INT8_MAX, SPAN, Value, encoded, noise_of, pack, unpack


@triton.jit
def _update(
    carry: Value,
    token: Value,
    n: Value,
    held: Value,
    QMAX: tl.constexpr,
    KIND: tl.constexpr,
    STORED: tl.constexpr,
    NOISY: tl.constexpr,
) -> Value:
    """One token on one tile, whose coordinates are `n` where `held`. Returns h, and its codes and scale."""
    x, a, B, offset, noise = token
    h = a * carry + tl.load(B + n, held, 0.0)[:, None] * x[None, :]
    codes, scale = encoded(h, (offset, noise), n, held, QMAX, KIND, STORED, NOISY)
    return h, codes, scale


@triton.jit
def _token(inputs: Value, sizes: Value, place: Value, t: Value, NOISY: tl.constexpr) -> Value:
    u, decay, B, noise = inputs
    T, H, P, G, N, live = sizes
    b, head, p = place
    row, shared = (b * T + t) * H + head, (b * T + t) * G + head // (H // G)
    x = tl.load(u + row * P + p, p < P, 0.0)
    offset, noise = noise_of(noise, (T, H, P, live), place, t, NOISY)
    return (x, tl.load(decay + row), B + shared * N, offset, noise), row, shared


@triton.jit(do_not_specialize=["T"])
def forward(
    u: Value,
    decay: Value,
    B: Value,
    C: Value,
    noise: Value,
    old8: Value,
    old4: Value,
    old_floats: Value,
    new8: Value,
    new4: Value,
    new_floats: Value,
    y: Value,
    saved: Value,
    poison: Value,
    T: Value,
    H: tl.constexpr,
    P: tl.constexpr,
    G: tl.constexpr,
    N: tl.constexpr,
    WIDE: tl.constexpr,
    LIVE: tl.constexpr,
    BW: tl.constexpr,
    BN: tl.constexpr,
    BD: tl.constexpr,
    BP: tl.constexpr,
    KIND: tl.constexpr,
    STORED: tl.constexpr,
    NOISY: tl.constexpr,
    SAVE: tl.constexpr,
) -> None:
    """`saved` is [batch, H, spans, LIVE, P]; `poison` gets NaN from a program that overflowed."""
    slot = tl.program_id(0).to(tl.int64)
    p = tl.program_id(1) * BP + tl.arange(0, BP)
    w, k, d = tl.arange(0, BW), tl.arange(0, BN), LIVE + tl.arange(0, BD)
    n, inside = WIDE + k, p < P
    in_wide, in_narrow = (w < WIDE)[:, None] & inside[None, :], (n < LIVE)[:, None] & inside[None, :]
    wide, wide_scale, narrow, narrow_scale = unpack((old8, old4, old_floats), slot, w, k, p, P, WIDE, LIVE, KIND)

    flag, t = tl.zeros([BP], tl.float32), tl.full([], 0, tl.int32)
    while t < T:
        wide_carry, narrow_carry = wide * wide_scale[None, :], narrow * narrow_scale[None, :]
        if SAVE:  # noqa: SIM102 - decided when compiling, unlike the next
            if t % SPAN == 0:
                block = saved + (slot * tl.cdiv(T, SPAN) + t // SPAN) * LIVE * P + p[None, :]
                tl.store(block + w[:, None] * P, wide_carry, in_wide)
                tl.store(block + n[:, None] * P, narrow_carry, in_narrow)
        token, row, shared = _token((u, decay, B, noise), (T, H, P, G, N, LIVE), (slot // H, slot % H, p), t, NOISY)
        reader = C + shared * N
        out = token[0] * tl.sum(tl.load(token[2] + d, d < N, 0.0) * tl.load(reader + d, d < N, 0.0))
        h, wide, wide_scale = _update(wide_carry, token, w, w < WIDE, INT8_MAX, KIND, STORED, NOISY)
        out += tl.sum(h * tl.load(reader + w, w < WIDE, 0.0)[:, None], axis=0)
        if LIVE > WIDE:
            h, narrow, narrow_scale = _update(narrow_carry, token, n, n < LIVE, INT4_MAX, KIND, STORED, NOISY)
            out += tl.sum(h * tl.load(reader + n, n < LIVE, 0.0)[:, None], axis=0)
        tl.store(y + row * P + p, out, inside)
        flag += out * 0.0 + wide_scale * 0.0 + narrow_scale * 0.0
        t += 1

    tiers = (wide, wide_scale, narrow, narrow_scale)
    flag += pack((new8, new4, new_floats), tiers, slot, w, k, p, P, WIDE, LIVE, KIND)
    tl.store(poison + slot * tl.num_programs(1) + tl.program_id(1), tl.sum(flag))


@triton.jit
def _reverse(dcarry: Value, token: Value, dout: Value, reader: Value, n: Value, held: Value, sums: Value) -> Value:
    """One token back on one tile. Stores its part of dB and dC; returns dcarry, du and ddecay."""
    x, a, B, _, _ = token
    carries, for_B, for_C = sums
    carry = tl.load(carries + n[:, None] * x.shape[0], held[:, None], 0.0)
    dh = dcarry + tl.load(reader + n, held, 0.0)[:, None] * dout[None, :]
    tl.store(for_B + n, tl.sum(dh * x[None, :], axis=1), held)
    tl.store(for_C + n, a * tl.sum(carry * dout[None, :], axis=1), held)
    return dh * a, tl.sum(dh * tl.load(B + n, held, 0.0)[:, None], axis=0), tl.sum(tl.sum(dh * carry, axis=0))


@triton.jit(do_not_specialize=["T"])
def backward(
    u: Value,
    decay: Value,
    B: Value,
    C: Value,
    noise: Value,
    saved: Value,
    dy: Value,
    scratch: Value,
    du: Value,
    ddecay: Value,
    part_B: Value,
    part_C: Value,
    direct: Value,
    T: Value,
    H: tl.constexpr,
    P: tl.constexpr,
    G: tl.constexpr,
    N: tl.constexpr,
    WIDE: tl.constexpr,
    LIVE: tl.constexpr,
    BW: tl.constexpr,
    BN: tl.constexpr,
    BD: tl.constexpr,
    BP: tl.constexpr,
    KIND: tl.constexpr,
    STORED: tl.constexpr,
    NOISY: tl.constexpr,
) -> None:
    """Fills du, and each program's own part of the other gradients, [programs, T, ...]: there are no atomics.

    `scratch` is [programs, SPAN, LIVE, BP].
    """
    slot = tl.program_id(0).to(tl.int64)
    program, lane = slot * tl.num_programs(1) + tl.program_id(1), tl.arange(0, BP)
    p = tl.program_id(1) * BP + lane
    w, n, d = tl.arange(0, BW), WIDE + tl.arange(0, BN), LIVE + tl.arange(0, BD)
    inside, place = p < P, (slot // H, slot % H, p)
    scratch += program * SPAN * LIVE * BP
    dwide, dnarrow = tl.zeros([BW, BP], tl.float32), tl.zeros([BN, BP], tl.float32)
    span = tl.cdiv(T, SPAN) - 1
    while span >= 0:
        block = saved + (slot * tl.cdiv(T, SPAN) + span) * LIVE * P + p[None, :]
        wide = tl.load(block + w[:, None] * P, (w < WIDE)[:, None] & inside[None, :], 0.0)
        narrow = tl.load(block + n[:, None] * P, (n < LIVE)[:, None] & inside[None, :], 0.0)
        t = span * SPAN
        while t < tl.minimum(span * SPAN + SPAN, T):
            token, _, _ = _token((u, decay, B, noise), (T, H, P, G, N, LIVE), place, t, NOISY)
            kept = scratch + t % SPAN * LIVE * BP + lane[None, :]
            tl.store(kept + w[:, None] * BP, wide, (w < WIDE)[:, None])
            _, codes, scale = _update(wide, token, w, w < WIDE, INT8_MAX, KIND, STORED, NOISY)
            wide = codes * scale[None, :]
            if LIVE > WIDE:
                tl.store(kept + n[:, None] * BP, narrow, (n < LIVE)[:, None])
                _, nibbles, scale = _update(narrow, token, n, n < LIVE, INT4_MAX, KIND, STORED, NOISY)
                narrow = nibbles * scale[None, :]
            t += 1
        tl.debug_barrier()  # another thread of this program may read a carry back
        while t > span * SPAN:
            t -= 1
            token, row, shared = _token((u, decay, B, noise), (T, H, P, G, N, LIVE), place, t, False)
            dout, reader, at = tl.load(dy + row * P + p, inside, 0.0), C + shared * N, program * T + t
            sums = (scratch + t % SPAN * LIVE * BP + lane[None, :], part_B + at * LIVE, part_C + at * LIVE)
            dwide, dx, da = _reverse(dwide, token, dout, reader, w, w < WIDE, sums)
            if LIVE > WIDE:
                dnarrow, more_dx, more_da = _reverse(dnarrow, token, dout, reader, n, n < LIVE, sums)
                dx, da = dx + more_dx, da + more_da
            dx += dout * tl.sum(tl.load(token[2] + d, d < N, 0.0) * tl.load(reader + d, d < N, 0.0))
            tl.store(du + row * P + p, dx, inside)
            tl.store(ddecay + at, da)
            tl.store(direct + at, tl.sum(dout * token[0]))
        tl.debug_barrier()
        span -= 1
