"""The delta rule's Triton kernels, on the tiles of `kernels.tiles`. `cpu_backward` derives the gradients.

With one token, `forward` is the decode step: packed codes in, packed codes out, and nothing dense in memory.
`KDA` says whether each coordinate has a decay of its own.
"""

import triton
import triton.language as tl

from recall.kernels.tiles import INT4_MAX, INT8_MAX, SPAN, Value, encoded, noise_of, pack, pair_sums, unpack


@triton.jit
def _pairwise_sum(terms: Value) -> Value:
    """Sums a tile's rows in the order of `reference.pairwise_sum`. `tl.sum` alone would choose its own."""
    if terms.shape[0] > 2:
        return _pairwise_sum(pair_sums(terms))
    else:
        return tl.sum(terms, axis=0)


@triton.jit
def _column(row: Value, n: Value, held: Value) -> Value:
    return tl.load(row + n, held, 0.0)[:, None]


@triton.jit
def _decay(decay: Value, row: Value, n: Value, held: Value, N: tl.constexpr, KDA: tl.constexpr) -> Value:
    return _column(decay + row * N, n, held) if KDA else tl.load(decay + row)


@triton.jit
def _rows(sizes: Value, place: Value, t: Value) -> Value:
    """Returns the token's index among all heads' tokens, and where its keys start."""
    T, H, G, N = sizes
    b, head, _ = place
    return (b * T + t) * H + head, ((b * T + t) * G + head // (H // G)) * N


@triton.jit
def _passing(write: Value, query: Value, d: Value, N: tl.constexpr) -> Value:
    """The dropped coordinates `d` carry nothing, so all they add to y is u times this dot product."""
    return tl.sum(tl.load(write + d, d < N, 0.0) * tl.load(query + d, d < N, 0.0))


@triton.jit(do_not_specialize=["T"])
def forward(
    v: Value,
    decay: Value,
    beta: Value,
    write: Value,
    erase: Value,
    query: Value,
    noise: Value,
    old8: Value,
    old4: Value,
    old_floats: Value,
    new8: Value,
    new4: Value,
    new_floats: Value,
    y: Value,
    errors: Value,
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
    KDA: tl.constexpr,
    SAVE: tl.constexpr,
) -> None:
    """`errors` gets v less what the state held, and `saved` is [batch, H, spans, LIVE, P]; both are for backward.

    `poison` gets NaN from a program that overflowed.
    """
    slot = tl.program_id(0).to(tl.int64)
    p = tl.program_id(1) * BP + tl.arange(0, BP)
    w, k, d = tl.arange(0, BW), tl.arange(0, BN), LIVE + tl.arange(0, BD)
    n, inside, place = WIDE + k, p < P, (slot // H, slot % H, p)
    wide, wide_scale, narrow, narrow_scale = unpack((old8, old4, old_floats), slot, w, k, p, P, WIDE, LIVE, KIND)
    flag, t = tl.zeros([BP], tl.float32), tl.full([], 0, tl.int32)
    while t < T:
        wide_carry, narrow_carry = wide * wide_scale[None, :], narrow * narrow_scale[None, :]
        if SAVE:  # noqa: SIM102 - decided when compiling, unlike the next
            if t % SPAN == 0:
                block = saved + (slot * tl.cdiv(T, SPAN) + t // SPAN) * LIVE * P + p[None, :]
                tl.store(block + w[:, None] * P, wide_carry, (w < WIDE)[:, None] & inside[None, :])
                tl.store(block + n[:, None] * P, narrow_carry, (n < LIVE)[:, None] & inside[None, :])
        row, keys = _rows((T, H, G, N), place, t)
        wide_faded = _decay(decay, row, w, w < WIDE, N, KDA) * wide_carry
        held = 0.0 + _pairwise_sum(wide_faded * _column(erase + keys, w, w < WIDE))  # the 0.0 turns -0 into 0
        if LIVE > WIDE:
            narrow_faded = _decay(decay, row, n, n < LIVE, N, KDA) * narrow_carry
            held += _pairwise_sum(narrow_faded * _column(erase + keys, n, n < LIVE))
        error = tl.load(v + row * P + p, inside, 0.0) - held
        if SAVE:
            tl.store(errors + row * P + p, error, inside)
        u, drawn = tl.load(beta + row) * error, noise_of(noise, (T, H, P, LIVE), place, t, NOISY)
        h = wide_faded + _column(write + keys, w, w < WIDE) * u[None, :]
        out = u * _passing(write + keys, query + keys, d, N) + tl.sum(h * _column(query + keys, w, w < WIDE), axis=0)
        wide, wide_scale = encoded(h, drawn, w, w < WIDE, INT8_MAX, KIND, STORED, NOISY)
        if LIVE > WIDE:
            h = narrow_faded + _column(write + keys, n, n < LIVE) * u[None, :]
            out += tl.sum(h * _column(query + keys, n, n < LIVE), axis=0)
            narrow, narrow_scale = encoded(h, drawn, n, n < LIVE, INT4_MAX, KIND, STORED, NOISY)
        tl.store(y + row * P + p, out, inside)
        flag += out * 0.0 + wide_scale * 0.0 + narrow_scale * 0.0
        t += 1
    tiers = (wide, wide_scale, narrow, narrow_scale)
    flag += pack((new8, new4, new_floats), tiers, slot, w, k, p, P, WIDE, LIVE, KIND)
    tl.store(poison + slot * tl.num_programs(1) + tl.program_id(1), tl.sum(flag))


@triton.jit
def _reverse(dh: Value, a: Value, token: Value, n: Value, held: Value, parts: Value, KDA: tl.constexpr) -> Value:
    """Takes one tile back over one token. `dh` is the gradient to what the token left, before rounding.

    Stores the tile's part of the keys' gradients, and of KDA's decay. Returns the gradient to the carry that came
    in, and to a decay that all coordinates share.
    """
    u, dout, dx, erase, carries = token
    for_write, for_erase, for_query, for_decay = parts
    carry = tl.load(carries + n[:, None] * u.shape[0], held[:, None], 0.0)
    dfaded = dh - _column(erase, n, held) * dx[None, :]
    tl.store(for_write + n, tl.sum(dh * u[None, :], axis=1), held)
    tl.store(for_erase + n, -tl.sum(a * carry * dx[None, :], axis=1), held)
    tl.store(for_query + n, tl.sum(a * carry * dout[None, :], axis=1), held)
    da = tl.sum(dfaded * carry, axis=1)
    if KDA:
        tl.store(for_decay + n, da, held)
    return dfaded * a, tl.sum(da)


@triton.jit(do_not_specialize=["T"])
def backward(
    errors: Value,
    decay: Value,
    beta: Value,
    write: Value,
    erase: Value,
    query: Value,
    noise: Value,
    saved: Value,
    dy: Value,
    scratch: Value,
    dlink: Value,
    dv: Value,
    part_decay: Value,
    part_beta: Value,
    part_erase: Value,
    part_write: Value,
    part_query: Value,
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
    KDA: tl.constexpr,
) -> None:
    """Fills dv, and each program's own part of the other gradients, [programs, T, ...]: there are no atomics.

    `dlink` [batch, H, LIVE, P] comes in as the gradient to the last carry, and leaves as that to the first.
    `scratch` is [programs, SPAN, LIVE, BP].
    """
    slot = tl.program_id(0).to(tl.int64)
    program, lane = slot * tl.num_programs(1) + tl.program_id(1), tl.arange(0, BP)
    p = tl.program_id(1) * BP + lane
    w, n, d = tl.arange(0, BW), WIDE + tl.arange(0, BN), LIVE + tl.arange(0, BD)
    inside, place = p < P, (slot // H, slot % H, p)
    in_wide, in_narrow = (w < WIDE)[:, None] & inside[None, :], (n < LIVE)[:, None] & inside[None, :]
    scratch += program * SPAN * LIVE * BP
    link = dlink + slot * LIVE * P + p[None, :]
    dwide, dnarrow = tl.load(link + w[:, None] * P, in_wide, 0.0), tl.load(link + n[:, None] * P, in_narrow, 0.0)
    span = tl.cdiv(T, SPAN) - 1
    while span >= 0:
        block = saved + (slot * tl.cdiv(T, SPAN) + span) * LIVE * P + p[None, :]
        wide, narrow = tl.load(block + w[:, None] * P, in_wide, 0.0), tl.load(block + n[:, None] * P, in_narrow, 0.0)
        t = span * SPAN
        while t < tl.minimum(span * SPAN + SPAN, T):
            row, keys = _rows((T, H, G, N), place, t)
            u = tl.load(beta + row) * tl.load(errors + row * P + p, inside, 0.0)
            drawn = noise_of(noise, (T, H, P, LIVE), place, t, NOISY)
            kept = scratch + t % SPAN * LIVE * BP + lane[None, :]
            tl.store(kept + w[:, None] * BP, wide, (w < WIDE)[:, None])
            wide = _decay(decay, row, w, w < WIDE, N, KDA) * wide + _column(write + keys, w, w < WIDE) * u[None, :]
            wide, scale = encoded(wide, drawn, w, w < WIDE, INT8_MAX, KIND, STORED, NOISY)
            wide *= scale[None, :]
            if LIVE > WIDE:
                tl.store(kept + n[:, None] * BP, narrow, (n < LIVE)[:, None])
                narrow *= _decay(decay, row, n, n < LIVE, N, KDA)
                narrow += _column(write + keys, n, n < LIVE) * u[None, :]
                narrow, scale = encoded(narrow, drawn, n, n < LIVE, INT4_MAX, KIND, STORED, NOISY)
                narrow *= scale[None, :]
            t += 1
        tl.debug_barrier()  # another thread of this program may read a carry back
        while t > span * SPAN:
            t -= 1
            row, keys = _rows((T, H, G, N), place, t)
            error, dout = tl.load(errors + row * P + p, inside, 0.0), tl.load(dy + row * P + p, inside, 0.0)
            dwide += _column(query + keys, w, w < WIDE) * dout[None, :]
            du = dout * _passing(write + keys, query + keys, d, N)
            du += tl.sum(dwide * _column(write + keys, w, w < WIDE), axis=0)
            if LIVE > WIDE:
                dnarrow += _column(query + keys, n, n < LIVE) * dout[None, :]
                du += tl.sum(dnarrow * _column(write + keys, n, n < LIVE), axis=0)
            u, dx, at = tl.load(beta + row) * error, tl.load(beta + row) * du, program * T + t
            token = (u, dout, dx, erase + keys, scratch + t % SPAN * LIVE * BP + lane[None, :])
            parts = (part_write + at * LIVE, part_erase + at * LIVE, part_query + at * LIVE, part_decay + at * LIVE)
            dwide, da = _reverse(dwide, _decay(decay, row, w, w < WIDE, N, KDA), token, w, w < WIDE, parts, KDA)
            if LIVE > WIDE:
                a = _decay(decay, row, n, n < LIVE, N, KDA)
                dnarrow, more_da = _reverse(dnarrow, a, token, n, n < LIVE, parts, KDA)
                da += more_da
            if not KDA:
                tl.store(part_decay + at, da)
            tl.store(dv + row * P + p, dx, inside)
            tl.store(part_beta + at, tl.sum(du * error))
            tl.store(direct + at, tl.sum(dout * u))
        tl.debug_barrier()
        span -= 1
    tl.store(link + w[:, None] * P, dwide, in_wide)
    tl.store(link + n[:, None] * P, dnarrow, in_narrow)
