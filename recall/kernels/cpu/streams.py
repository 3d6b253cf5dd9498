"""The bit streams of `state.bitstream` in the CPU kernels.

A head's bytes are first gathered into `words`, 32 bits for each lane. Four codes fit in 32 bits at any width, so they
are taken or put together. That reads or writes up to three rows past a tier, for which a block has room.

A bytewise head needs no words: its codes go straight between the block and their bytes. Only such a head can have a
tier whose scale is not refitted, so only here are codes still to be worked out as they are put.
"""

from recall.kernels.cpu.blocks import WHOLE, Bounds, Drawn, bounds_of, code, guesses, raised_code, store_four
from recall.kernels.cpu.lanes import (
    Lanes,
    W,
    as_bits,
    bits_and,
    bits_or,
    funnel_left,
    funnel_right,
    load,
    load_word,
    of_bits,
    shift_left,
    shift_right,
    splat,
    store,
    store_byte,
    store_word,
)
from recall.kernels.cpu.launch import Array, inner
from recall.kernels.cpu.table import HeadSpec, Tier


@inner
def _rows(spec: HeadSpec, first: int, P: int, p: int) -> tuple[int, int, int, int]:
    """Returns where the head's bytes from `first` on stand. Its last byte stands in for those that it lacks."""
    at = (spec.first_code + first) * P + p
    end = (spec.first_code + spec.code_rows - 1) * P + p
    return at, min(at + P, end), min(at + 2 * P, end), min(at + 3 * P, end)


@inner
def read_words(words: Array, codes: Array, spec: HeadSpec, P: int, p: int) -> None:
    for first in range(0, spec.code_rows, 4):
        store(words, first * (W // 4), load_word(codes, _rows(spec, first, P, p)))


@inner
def write_words(words: Array, last: Lanes, bits: int, codes: Array, spec: HeadSpec, P: int, p: int) -> None:
    """Stores a stream of so many `bits`, whose `last` word is not yet among the others."""
    store(words, (bits >> 5) * W, last)
    for first in range(0, spec.code_rows, 4):
        store_word(codes, _rows(spec, first, P, p), load(words, first * (W // 4)))


@inner
def _value(bits: Lanes, index: int, width: int, scale: Lanes) -> Lanes:
    return of_bits(shift_right(shift_left(bits, 32 - (index + 1) * width), 32 - width)) * scale


@inner
def take_from_words(h: Array, words: Array, tier: Tier, scale: Lanes, start: int) -> None:
    """Fills the tier with the values of the codes from bit `start` on."""
    width = tier.width
    for n in range(tier.first, tier.last, 4):
        at = start + (n - tier.first) * width
        bits = funnel_right(load(words, (at >> 5) * W + W), load(words, (at >> 5) * W), at)
        a = _value(bits, 0, width, scale)
        b = _value(bits, 1, width, scale)
        store_four(h, n * W, (a, b, _value(bits, 2, width, scale), _value(bits, 3, width, scale)))


@inner
def put_in_words(h: Array, words: Array, tier: Tier, word: Lanes, at: int) -> Lanes:
    """Puts the codes that refitting has left in the tier, from bit `at` on. Takes and returns the unfinished word."""
    width = tier.width
    zero = splat(0)
    for n in range(tier.first, tier.last, 4):
        bits = zero
        count = min(4, tier.last - n) * width
        used = at & 31
        for i in range(4):
            bits = funnel_right(load(h, (n + i) * W) + splat(WHOLE), bits, width)
        bits = bits_and(funnel_right(zero, bits, 32 - 4 * width), (1 << count) - 1)
        word = bits_or(word, shift_left(bits, used))
        if used + count >= 32:
            store(words, (at >> 5) * W, word)
            word = funnel_left(zero, bits, used)
        at += count
    return word


@inner
def take_from_bytes(h: Array, codes: Array, tier: Tier, scale: Lanes, at: int, P: int) -> None:
    """Fills the tier with the values of the codes from the byte `at` on. An odd one's padding lands after it."""
    if tier.width == 8:
        for n in range(tier.first, tier.last):
            store(h, n * W, load(codes, at) * scale)
            at += P
        return
    raised_scale = scale * splat(2.0**-28)  # of a code in the highest four bits; exact, as a scale is FP16
    for n in range(tier.first, tier.last, 2):
        both = as_bits(load(codes, at))
        store(h, n * W, of_bits(shift_left(both, 28)) * raised_scale)
        store(h, (n + 1) * W, of_bits(shift_right(both, 4)) * scale)
        at += P


@inner
def _byte_of(low: Lanes, high: Lanes) -> Lanes:
    """Joins two codes of four bits, which stand in the lowest bits of their lanes."""
    return bits_or(bits_and(low, 0xF), shift_left(high, 4))


@inner
def _low_bits(h: Array, n: int, tier: Tier, bounds: Bounds, drawn: Drawn, guessed: bool) -> Lanes:
    """Returns the code of coordinate `n` in the lowest bits of each lane."""
    value = load(h, n * W)
    return raised_code(value, bounds) if guessed else as_bits(code(value, bounds[0], tier.qmax, tier.kind, drawn, n))


@inner
def _put_bytes(h: Array, codes: Array, tier: Tier, drawn: Drawn, at: int, P: int, guessed: bool) -> None:
    """`guessed` is a constant, so each way has its own loops."""
    bounds = bounds_of(load(h, tier.at))
    if tier.width == 8:
        for n in range(tier.first, tier.last):
            store_byte(codes, at, _low_bits(h, n, tier, bounds, drawn, guessed))
            at += P
        return
    for n in range(tier.first, tier.last - 1, 2):
        low = _low_bits(h, n, tier, bounds, drawn, guessed)
        store_byte(codes, at, _byte_of(low, _low_bits(h, n + 1, tier, bounds, drawn, guessed)))
        at += P
    if (tier.last - tier.first) % 2:
        store_byte(codes, at, bits_and(_low_bits(h, tier.last - 1, tier, bounds, drawn, guessed), 0xF))


@inner
def put_in_bytes(h: Array, codes: Array, tier: Tier, drawn: Drawn, at: int, P: int) -> None:
    """Rounds the tier, and stores its codes from the byte `at` on."""
    if guesses(tier):
        _put_bytes(h, codes, tier, drawn, at, P, True)
    else:
        _put_bytes(h, codes, tier, drawn, at, P, False)
