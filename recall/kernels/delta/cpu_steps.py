"""The passes that one token of the delta rule makes over a block of `kernels.blocks`.

`Factors` is (decay, at, stride): coordinate n decays by `decay[at + stride * n]`, so the stride is 0 for the gated
delta rule and 1 for KDA.
"""

from recall.kernels.blocks import (
    CLAMPED,
    FP16,
    FP32,
    NOISY,
    TIERED,
    Layout,
    Tier,
    carried,
    code,
    prepared,
    rescale,
    tier_of,
)
from recall.kernels.lanes import Lanes, W, absolute, larger, load, splat, splat_at, store, through_fp16
from recall.kernels.launch import Array, cpu_features, inner

Factors = tuple[Array, int, int]
Reader = tuple[Array, Factors, Array, Array, int]  # the carry, its decay, erase, query, and where both keys start

_FMA = "+fma" in cpu_features()  # without it `carried` would call a library
_RUN = 8  # terms that are added in registers


@inner
def round_block(h: Array, layout: Layout, noise: Array, drawn: tuple[Lanes, int], carry: Array, to: int) -> None:
    """Stores the rounded coordinates of `h` in `carry`, from position `to`. `drawn` comes from `noise_of`."""
    kind, offset, noise_at = layout[0], drawn[0], drawn[1]
    for index in range(2):
        first, last, qmax, at = tier_of(layout, index)
        divisor, scale = load(h, at), load(h, at + W)
        if kind == FP32:
            for n in range(first, last):
                store(carry, to + n * W, load(h, n * W))
        elif kind == FP16:
            for n in range(first, last):
                store(carry, to + n * W, through_fp16(load(h, n * W)))
        elif kind == TIERED and _FMA:
            held = prepared(divisor, scale)
            for n in range(first, last):
                store(carry, to + n * W, carried(load(h, n * W), held))
        elif kind == NOISY:
            for n in range(first, last):
                store(
                    carry, to + n * W, code(load(h, n * W), divisor, qmax, NOISY, offset, noise, noise_at + n) * scale
                )
        else:
            for n in range(first, last):
                store(carry, to + n * W, code(load(h, n * W), divisor, qmax, CLAMPED, offset, noise, 0) * scale)


@inner
def _one(reader: Reader, n: int) -> tuple[Lanes, Lanes]:
    carry, (decay, at, stride), erase, query, shared = reader
    faded = splat_at(decay, at + stride * n) * load(carry, n * W)
    return faded * splat_at(erase, shared + n), faded * splat_at(query, shared + n)


@inner
def _two(reader: Reader, n: int) -> tuple[Lanes, Lanes]:
    a, b = _one(reader, n), _one(reader, n + 1)
    return a[0] + b[0], a[1] + b[1]


@inner
def _four(reader: Reader, n: int) -> tuple[Lanes, Lanes]:
    a, b = _two(reader, n), _two(reader, n + 2)
    return a[0] + b[0], a[1] + b[1]


@inner
def _fold(terms: Array, first: int, count: int) -> None:
    """Leaves the `reference.pairwise_sum` of `count` rows in the first of them."""
    end, width = (first + count) * W, W
    while width < count * W:
        at = first * W
        while at + width < end:
            store(terms, at, load(terms, at) + load(terms, at + width))
            at += 2 * width
        width *= 2


@inner
def read_tier(reader: Reader, tier: Tier, terms: Array) -> tuple[Lanes, Lanes]:
    """Returns the decayed carry times erase, summed in the reference's order, and times the query.

    `terms` is room for as many rows as the tier has, and one more.
    """
    first, last, _, _ = tier
    runs, rest = (last - first) // _RUN, (last - first) % _RUN
    out = splat(0)
    store(terms, runs * W, out)
    for run in range(runs):
        a, b = _four(reader, first + run * _RUN), _four(reader, first + run * _RUN + 4)
        store(terms, run * W, a[0] + b[0])
        out = out + (a[1] + b[1])
    for i in range(rest):
        a = _one(reader, last - rest + i)
        store(terms, (runs + i) * W, a[0])
        out = out + a[1]
    _fold(terms, runs, rest)
    _fold(terms, 0, runs + (rest > 0))
    return load(terms, 0), out


@inner
def write_block(
    h: Array, layout: Layout, carry: Array, start: int, factors: Factors, u: Lanes, write: Array, shared: int
) -> Lanes:
    """Sets `h` to the decayed carry plus u times the write key. Returns the sum of its new scales."""
    decay, at, stride = factors
    scales = splat(0)
    for index in range(2):
        tier, absmax = tier_of(layout, index), splat(0)
        for n in range(tier[0], tier[1]):
            new = splat_at(decay, at + stride * n) * load(carry, start + n * W) + u * splat_at(write, shared + n)
            store(h, n * W, new)
            absmax = larger(absolute(new), absmax)
        if layout[0] >= TIERED:
            scales = scales + rescale(h, tier, absmax, layout)
    return scales
