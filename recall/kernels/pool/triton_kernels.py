"""The Triton kernels on a pool, for all three recurrences, on the strips of `triton_pages`.

`scan` takes a mixer's raw projections to its output, and each sequence's page to its next state, in one launch. It
holds no state in registers. Each pass over a tier works its values out again from the codes, which the cache keeps.
The delta rule needs a pass for what the state holds under the key. Then one gives the output and the absmax, and one
rounds. The next token starts from the page that this one has written.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from recall.kernels.pool import triton_pages as pages
from recall.kernels.pool import triton_window as window
from recall.kernels.pool.triton_pages import ROWS, column
from recall.kernels.pool.triton_tokens import DECAY, ERASE, QUERY, WRITE, placed, prepared
from recall.kernels.triton import rounding
from recall.kernels.triton.table import Value


class Past(NamedTuple):
    """The state before a token."""

    page: Value
    begun: Value  # whether there is any
    waiting: Value


@triton.jit
def _carry(past: Value, scale: Value, tier: Value, n: Value, own: Value, S: tl.constexpr) -> Value:
    carry = pages.stored(past.page, tier, scale, past.begun, n, own, S)
    if S.WINDOW:
        carry = window.replayed(carry, past.page, past.waiting, tier, n, own, S)
    return carry


@triton.jit
def _faded(past: Value, scale: Value, token: Value, tier: Value, n: Value, own: Value, S: tl.constexpr) -> Value:
    decays = column(token.row + DECAY * S.N, n, tier) if S.KDA else (token.decay,)
    carry = _carry(past, scale, tier, n, own, S)
    faded: Value = ()
    for i in tl.static_range(ROWS):
        faded += (decays[i if S.KDA else 0] * carry[i],)
    return faded


@triton.jit
def _written(source: Value, tier: Value, n: Value, own: Value, S: tl.constexpr) -> Value:
    """Returns a strip of the state after the token, before it is rounded."""
    past, scale, token, u = source
    key = column(token.row + WRITE * S.N, n, tier)
    faded = _faded(past, scale, token, tier, n, own, S)
    h: Value = ()
    for i in tl.static_range(ROWS):
        h += (faded[i] + key[i] * u,)
    return h


@triton.jit
def _held(past: Value, token: Value, own: Value, S: tl.constexpr) -> Value:
    """Returns what the faded state gives for the token's key."""
    held = tl.zeros([S.BP], tl.float32)
    chunk = tl.full([], 0, tl.int32)
    while chunk < own.chunks:
        tier = pages.tier_at(chunk, own, S)
        scale = pages.scale_of(past.page, tier, past.begun, own)
        n = tier.first
        while n < tier.last:
            key = column(token.row + ERASE * S.N, n, tier)
            faded = _faded(past, scale, token, tier, n, own, S)
            for i in tl.static_range(ROWS):
                held = tl.fma(faded[i], key[i], held)
            n += ROWS
        chunk = tier.following
    return held


@triton.jit
def _read(source: Value, tier: Value, own: Value, S: tl.constexpr) -> Value:
    """Returns a tier's share of the output, and its absmax."""
    out = tl.zeros([S.BP], tl.float32)
    absmax = out
    n = tier.first
    while n < tier.last:
        query = column(source[2].row + QUERY * S.N, n, tier)
        h = _written(source, tier, n, own, S)
        for i in tl.static_range(ROWS):
            out = tl.fma(h[i], query[i], out)
            absmax = tl.maximum(absmax, tl.abs(h[i]))
        n += ROWS
    return out, absmax


@triton.jit
def _advance(past: Value, token: Value, u: Value, target: Value, poison: Value, own: Value, S: tl.constexpr) -> Value:
    """Returns the new state times the query, and the poison. `target` is a page, the noise, and whether to round."""
    page, noise, rounds = target
    out = u * token.passing
    spare = tl.zeros([S.BP], tl.uint32)
    chunk = tl.full([], 0, tl.int32)
    while chunk < own.chunks:
        tier = pages.tier_at(chunk, own, S)
        source = (past, pages.scale_of(past.page, tier, past.begun, own), token, u)
        share, absmax = _read(source, tier, own, S)
        out += share
        if rounds:
            spare, overflow = pages.store_tier(_written, source, (absmax, noise), (page, spare), tier, own, S)
            poison += overflow
        chunk = tier.following
    poison += out * 0.0
    if rounds:
        pages.finish(page, spare, poison, own, S)
    return out, poison


@triton.jit
def _noise(noise: Value, index: Value, own: Value, S: tl.constexpr) -> Value:
    """Returns the channels' share of the noise after a token, and where the coordinates' share starts."""
    if S.NOISY:
        noise += index * (S.H + own.live + S.P)
        return tl.load(noise + own.head) + tl.load(noise + S.H + own.live + own.p, own.inside, 0.0), noise + S.H
    else:
        return ()


@triton.jit
def _past(page: Value, source: Value, position: Value, t: Value, row: Value, stride: Value, S: tl.constexpr) -> Value:
    """Returns the state before the token at `position`, which is the launch's token `t` of its sequence."""
    if S.WINDOW:
        tokens = (position % S.WINDOW).to(tl.int32)
        return Past(page, position > 0, window.Waiting(tokens, tokens - t, source[4], row, stride))
    else:
        return Past(page, position > 0, ())


@triton.jit
def scan(
    inputs: Value,
    positions: Value,
    noise: Value,
    scratch: Value,
    weights: Value,
    gating: Value,
    columns: Value,
    sequences: Value,
    before: Value,
    pool: Value,
    basis: Value,
    table: Value,
    S: tl.constexpr,
) -> None:
    """`inputs` are the rows of `Tokens` and of y, and their strides. `before` is the pool that the sources name.

    `gating`, `weights` and `sequences` are as in `interface`, and `scratch` and `columns` as in `triton_tokens`.
    """
    rows, strides = inputs
    starts, counts, sources, kept, numbers, width = sequences
    own = pages.program(table, S)
    numbers += own.b * width
    channels = own.head * S.P + own.p
    start = tl.load(starts + own.b).to(tl.int64)
    count = tl.where(tl.load(numbers) > 0, tl.load(counts + own.b), 0)
    stored = tl.load(kept + own.b)
    source = pages.page_at(before, tl.load(sources + own.b))
    page = source
    poison = tl.zeros([S.BP], tl.float32)
    t = tl.full([], 0, tl.int32)
    while t < count:
        index = start + t
        position = tl.load(positions + start) + t
        token = prepared(inputs, (weights, gating, basis, columns), scratch, index, own, S)
        tl.debug_barrier()
        past = _past(page, source, position, t, token.row, scratch[1], S)
        x = tl.load(rows[0] + index * strides[0] + channels, own.inside, 0.0).to(tl.float32)
        u = token.strength * (x if rows[4] is None else x - _held(past, token, own, S))
        drawn = _noise(noise, index, own, S)

        place = t - (count - stored)  # of the page that gets this state. Earlier states pass through the first
        first = tl.maximum(place, 0)
        page = pages.page_at(pool, tl.load(numbers + first))
        if S.WINDOW:
            # Later pages keep what this token stores until the next rounding. The first may be the one that is read.
            update = window.coded(u, S)
            u = update[0] * update[1]
            slot = past.waiting.tokens
            rounds = slot == S.WINDOW - 1
            stop = tl.maximum(tl.minimum(place + S.WINDOW - tl.where(rounds, 0, 1 + slot), stored), first + 1)
            out = u
            while stop > first:
                stop -= 1
                target = pages.page_at(pool, tl.load(numbers + stop))
                out, poison = _advance(past, token, u, (target, drawn, rounds), poison, own, S)
                if not rounds:
                    window.remember(target, slot, update, token, poison, own, S)
        else:
            out, poison = _advance(past, token, u, (page, drawn, True), poison, own, S)
        if weights[2] is not None:
            out += tl.load(weights[2] + own.head).to(tl.float32) * x
        tl.store(rows[5] + index * strides[5] + channels, (out + poison).to(rows[5].dtype.element_ty), own.inside)
        t += 1


@triton.jit
def _in_dense(dense: Value, basis: Value, tier: Value, n: Value, own: Value, S: tl.constexpr) -> Value:
    """Returns where a coordinate is in [n, H, P, N], which of its numbers exist, and its scale."""
    order, scale = placed(basis, n, n < tier.last, own, S)
    at = dense + ((own.b.to(tl.int64) * S.H + own.head) * S.P + own.p) * S.N + order
    return at, pages.only_if(n < tier.last, own.inside), scale


@triton.jit
def unpack(
    pool: Value, numbers: Value, positions: Value, dense: Value, basis: Value, table: Value, S: tl.constexpr
) -> None:
    """Leaves the dropped coordinates of `dense` as they are."""
    own = pages.program(table, S)
    page = pages.page_at(pool, tl.load(numbers + own.b))
    chunk = tl.full([], 0, tl.int32)
    past = _past(page, page, tl.load(positions + own.b), chunk, dense, chunk, S)
    while chunk < own.chunks:
        tier = pages.tier_at(chunk, own, S)
        scale = pages.scale_of(page, tier, past.begun, own)
        n = tier.first
        while n < tier.last:
            carry = _carry(past, scale, tier, n, own, S)
            for i in tl.static_range(ROWS):
                at, there, factor = _in_dense(dense, basis, tier, n + i, own, S)
                tl.store(at, rounding.divided(carry[i], factor), there)
            n += ROWS
        chunk = tier.following


@triton.jit
def _given(source: Value, tier: Value, n: Value, own: Value, S: tl.constexpr) -> Value:
    h: Value = ()
    for i in tl.static_range(ROWS):
        at, there, factor = _in_dense(source[0], source[1], tier, n + i, own, S)
        h += (tl.load(at, there, 0.0) * factor,)
    return h


@triton.jit
def pack(
    pool: Value, numbers: Value, noise: Value, dense: Value, poisons: Value, basis: Value, table: Value, S: tl.constexpr
) -> None:
    own = pages.program(table, S)
    page = pages.page_at(pool, tl.load(numbers + own.b))
    drawn = _noise(noise, own.b, own, S)
    spare = tl.zeros([S.BP], tl.uint32)
    poison = tl.zeros([S.BP], tl.float32)
    chunk = tl.full([], 0, tl.int32)
    while chunk < own.chunks:
        tier = pages.tier_at(chunk, own, S)
        absmax = tl.zeros([S.BP], tl.float32)
        n = tier.first
        while n < tier.last:
            h = _given((dense, basis), tier, n, own, S)
            for i in tl.static_range(ROWS):
                absmax = tl.maximum(absmax, tl.abs(h[i]))
                poison += h[i] * 0.0
            n += ROWS
        spare, overflow = pages.store_tier(_given, (dense, basis), (absmax, drawn), (page, spare), tier, own, S)
        poison += overflow
        chunk = tier.following
    pages.finish(page, spare, poison, own, S)
    tl.store(poisons + (own.b * S.H + own.head) * S.P + own.p, poison, own.inside)
