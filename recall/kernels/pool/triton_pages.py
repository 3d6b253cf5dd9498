"""How the Triton kernels on a pool read and write a head's rows, eight coordinates at a time.

A program has one head of one sequence, and each of its threads has whole channels. So no sum over coordinates leaves a
thread, and a tier of any length and width is a loop that the table steers. A *strip* is one round of such a loop: a
tuple of ROWS vectors [BP]. Triton would spread a tile's rows over threads as it saw fit. A *page* is where each of its
parts starts: the codes, the floats, and any window's four.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from recall.kernels.triton import rounding, storage
from recall.kernels.triton import table as fields
from recall.kernels.triton.table import BY_HEAD, TIERED, WORD, Value
from recall.state import heads

ROWS = tl.constexpr(2 * WORD.value)
_FLOAT_WIDTH = tl.constexpr(heads.FLOAT_WIDTH)
# The float 256 has the bits `_RAISED`, and counts in whole numbers from its bit `_UNIT` on.
_RAISED = tl.constexpr(0x43800000)
_UNIT = tl.constexpr(15)


class Program(NamedTuple):
    b: Value
    head: Value
    group: Value
    p: Value  # its channels
    inside: Value  # which of them exist
    entry: Value  # the head's, in the table
    live: Value
    chunks: Value  # how many the table lists for it


class Tier(NamedTuple):
    first: Value
    last: Value  # one past its last coordinate
    width: Value
    coded: Value  # whether it holds codes, and not floats
    bit: Value  # where its codes start in the head's stream
    floats: Value  # where its scales, or its values, start among the page's floats
    following: Value  # the chunk at which the next tier starts


@triton.jit
def program(table: Value, S: tl.constexpr) -> Value:
    """The grid is [a group's heads in all sequences, groups], so that programs which run together share a basis."""
    TEAM: tl.constexpr = S.H // S.G
    group = tl.program_id(1)
    head = group * TEAM + tl.program_id(0) % TEAM
    p = tl.arange(0, S.BP)
    entry = table + head * fields.ENTRY
    sizes = (tl.load(entry + fields.LIVE), tl.load(entry + fields.USED))
    return Program(tl.program_id(0) // TEAM, head, group, p, p < S.P, entry, sizes[0], sizes[1])


@triton.jit
def only_if(condition: Value, mask: Value) -> Value:
    """Is `&` for one condition and many. Triton's interpreter would make whole numbers of that."""
    return tl.where(condition, mask, False)


@triton.jit
def page_at(pool: Value, number: Value) -> Value:
    parts, strides = pool
    page: Value = ()
    for i in tl.static_range(len(parts)):
        page += (parts[i] + number.to(tl.int64) * strides[i],)
    return page


@triton.jit
def tier_at(chunk: Value, own: Value, S: tl.constexpr) -> Value:
    at = own.entry + chunk
    following = tl.load(at + fields.STOP)
    end = own.entry + following - 1
    width = tl.load(at + fields.WIDTH)
    coded = width < _FLOAT_WIDTH if S.KIND == BY_HEAD else tl.full([], S.KIND == TIERED, tl.int1)
    last = tl.load(end + fields.FIRST) + tl.load(end + fields.COUNT)
    bit = 8 * tl.load(own.entry + fields.CODE_AT) + tl.load(at + fields.BIT)
    floats = (tl.load(own.entry + fields.FLOAT_AT) + tl.load(at + fields.FLOAT)) * S.P
    return Tier(tl.load(at + fields.FIRST), last, width, coded, bit, floats, following)


@triton.jit
def _loaded(at: Value, count: Value) -> Value:
    found: Value = ()
    for i in tl.static_range(ROWS):
        found += ((tl.load(at + i) if count is None else tl.load(at + i, count > i, 0.0)).to(tl.float32),)
    return found


@triton.jit
def column(numbers: Value, n: Value, tier: Value) -> Value:
    """Loads a number for each of a strip's coordinates, in every thread. Those past the tier are zero."""
    at = numbers + n.to(tl.int64)
    left = tier.last - n
    if left >= ROWS:  # noqa: SIM108 - Triton has no such expression for tuples
        found = _loaded(at, None)
    else:
        found = _loaded(at, left)
    return found


@triton.jit
def _span(n: Value, tier: Value) -> Value:
    """Returns the bit at which a strip's codes start, and how many bits they take."""
    return tier.bit + (n - tier.first) * tier.width, tl.minimum(tier.last - n, ROWS) * tier.width


@triton.jit
def _word(stream: Value, bit: Value, length: Value, own: Value, S: tl.constexpr) -> Value:
    """Returns up to 32 bits of each channel's stream, from the bit `_UNIT` on. Those past `length` are zero."""
    skipped = bit & 7
    at = stream + (bit >> 3).to(tl.int64) * S.P + own.p
    joined = tl.zeros([S.BP], tl.uint32)
    for byte in tl.static_range(WORD):
        joined += tl.load(at + byte * S.P, only_if(skipped + length > 8 * byte, own.inside)).to(tl.uint32) << 8 * byte
    joined >>= skipped.to(tl.uint32)
    if skipped + length > 32:
        joined |= tl.load(at + WORD.value * S.P, own.inside).to(tl.uint32) << (31 - skipped).to(tl.uint32) << 1
    wanted = (1 << tl.minimum(tl.maximum(length, 0), 32).to(tl.uint64)) - 1
    return (joined & wanted.to(tl.uint32)).to(tl.uint64) << _UNIT


@triton.jit
def scale_of(page: Value, tier: Value, begun: Value, own: Value) -> Value:
    """A sequence that has not `begun` has a scale of 0, whatever its page holds."""
    return tl.load(page[1] + tier.floats + own.p, only_if(tier.coded & begun, own.inside), 0.0).to(tl.float32)


@triton.jit
def _decoded(stream: Value, tier: Value, scale: Value, n: Value, own: Value, S: tl.constexpr) -> Value:
    """With its sign bit flipped, a code is too large by that bit. Among the bits of 256, it is a float as it stands.

    One exact multiply-add then scales it, and takes both excesses away.
    """
    bit, length = _span(n, tier)
    half = tier.width * WORD
    low = _word(stream, bit, length, own, S)
    high = _word(stream, bit + half, length - half, own, S) if tier.width > WORD else low >> half.to(tl.uint64)
    mask = (1 << tier.width) - 1 << _UNIT
    excess = 1 << tier.width - 1 << _UNIT | _RAISED
    shift = scale * -excess.to(tl.float32, bitcast=True)
    strip: Value = ()
    for i in tl.static_range(ROWS):
        bits = ((low if i < WORD else high) >> (tier.width * (i % WORD.value)).to(tl.uint64)).to(tl.int32)
        strip += (tl.fma((bits & mask ^ excess).to(tl.float32, bitcast=True), scale, shift),)
    return strip


@triton.jit
def _floats(floats: Value, tier: Value, begun: Value, n: Value, own: Value, S: tl.constexpr) -> Value:
    at = floats + tier.floats + (n - tier.first) * S.P + own.p
    strip: Value = ()
    for i in tl.static_range(ROWS):
        strip += (storage.load_floats(at + i * S.P, only_if(begun & (n + i < tier.last), own.inside), S),)
    return strip


@triton.jit
def stored(page: Value, tier: Value, scale: Value, begun: Value, n: Value, own: Value, S: tl.constexpr) -> Value:
    """Returns the strip from coordinate `n` on. Rows past the tier are zero."""
    if tier.coded:  # noqa: SIM108 - as in `column`
        strip = _decoded(page[0], tier, scale, n, own, S)
    else:
        strip = _floats(page[1], tier, begun, n, own, S)
    return strip


@triton.jit
def _put(stream: Value, spare: Value, word: Value, bit: Value, length: Value, own: Value, S: tl.constexpr) -> Value:
    """Adds up to 32 bits to the stream. Takes and returns the `spare` ones, which do not yet fill their byte.

    That byte is left as it is, since it also holds codes that have yet to be read.
    """
    skipped = bit & 7
    whole = skipped + length >> 3
    at = stream + (bit >> 3).to(tl.int64) * S.P + own.p
    joined = word.to(tl.uint64) << skipped.to(tl.uint64) | spare.to(tl.uint64)
    for byte in tl.static_range(WORD):
        tl.store(at + byte * S.P, (joined >> 8 * byte).to(tl.uint8), only_if(byte < whole, own.inside))
    return (joined >> (8 * whole).to(tl.uint64)).to(tl.uint32)


@triton.jit
def _joined(raised: Value, FIRST: tl.constexpr, tier: Value) -> Value:
    """Joins WORD codes, each of which stands in the last bits of a float."""
    word = tl.zeros(raised[0].shape, tl.uint32)
    for i in tl.static_range(FIRST, FIRST + WORD):
        both = raised[i].to(tl.uint32, bitcast=True).to(tl.uint64) << 32 | word.to(tl.uint64)
        word = (both >> tier.width.to(tl.uint64)).to(tl.uint32)
    return word >> (32 - tier.width * WORD).to(tl.uint32)


@triton.jit
def _put_codes(stream: Value, spare: Value, raised: Value, n: Value, tier: Value, own: Value, S: tl.constexpr) -> Value:
    bit, length = _span(n, tier)
    half = tl.minimum(length, tier.width * WORD)
    low = _joined(raised, 0, tier)
    high = _joined(raised, WORD, tier)
    if tier.width > WORD:
        spare = _put(stream, _put(stream, spare, low, bit, half, own, S), high, bit + half, length - half, own, S)
    else:
        spare = _put(stream, spare, low | high << half.to(tl.uint32), bit, length, own, S)
    return spare


@triton.jit
def _store_codes(
    values: tl.constexpr, source: Value, rule: Value, target: Value, tier: Value, own: Value, S: tl.constexpr
) -> Value:
    absmax, noise = rule
    page, spare = target
    qmax = ((1 << tier.width - 1) - 1).to(tl.float32)
    along = tl.zeros([S.BP], tl.float32)
    length = along
    inverse, fine = rounding.units(absmax, qmax)
    step, scale = rounding.steps(absmax, qmax, S)
    n = tier.first
    while n < tier.last:
        h = values(source, tier, n, own, S)
        shares = column(noise[1], n, tier) if S.NOISY else ()
        raised: Value = ()
        for i in tl.static_range(ROWS):
            if S.REFIT:
                z = h[i] * inverse
                raised += (z + rounding.NO_FRACTION,)
                code = raised[i] - rounding.NO_FRACTION
                residual = tl.fma(z - code, fine, rounding.NO_FRACTION) - rounding.NO_FRACTION  # an exact product
                along = tl.fma(code, residual, along)
                length = tl.fma(code, code, length)
            else:
                added = noise[0] + shares[i] if S.NOISY else 0.0
                raised += (rounding.by_step(h[i], step, qmax, added, S) + rounding.NO_FRACTION,)
        spare = _put_codes(page[0], spare, raised, n, tier, own, S)
        n += ROWS
    if S.REFIT:
        scale = rounding.fitted_scale(along, length, inverse, fine)
    tl.store(page[1] + tier.floats + own.p, scale.to(tl.float16), own.inside)
    return spare, scale * 0.0


@triton.jit
def _store_floats(values: tl.constexpr, source: Value, page: Value, tier: Value, own: Value, S: tl.constexpr) -> Value:
    poison = tl.zeros([S.BP], tl.float32)
    n = tier.first
    while n < tier.last:
        h = values(source, tier, n, own, S)
        at = page[1] + tier.floats + (n - tier.first) * S.P + own.p
        for i in tl.static_range(ROWS):
            rounded = rounding.dense(h[i], S)
            storage.store_floats(at + i * S.P, rounded, only_if(n + i < tier.last, own.inside), S)
            poison += rounded * 0.0
        n += ROWS
    return poison


@triton.jit
def store_tier(
    values: tl.constexpr, source: Value, rule: Value, target: Value, tier: Value, own: Value, S: tl.constexpr
) -> Value:
    """Rounds and stores the strips that `values(source, tier, n, own, S)` gives. `rule` is their absmax and the noise.

    `target` is the page and its stream's spare bits. Returns those bits, and for each channel 0, or NaN on overflow.
    """
    page, spare = target
    if tier.coded:
        spare, poison = _store_codes(values, source, rule, target, tier, own, S)
    else:
        poison = _store_floats(values, source, page, tier, own, S)
    return spare, poison


@triton.jit
def finish(page: Value, spare: Value, poison: Value, own: Value, S: tl.constexpr) -> None:
    """Stores a stream's last bits. Rounding turns NaN into some code, so a `poison` of NaN replaces a float."""
    bits = tl.load(own.entry + fields.BITS)
    last = tl.load(own.entry + fields.CODE_AT) + (bits >> 3)
    tl.store(page[0] + last * S.P + own.p, spare.to(tl.uint8), only_if(bits & 7 > 0, own.inside))
    first = page[1] + tl.load(own.entry + fields.FLOAT_AT) * S.P + own.p
    storage.store_floats(first, poison, only_if(own.live > 0, own.inside & (poison != 0)), S)
