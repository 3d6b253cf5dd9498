"""How the Triton kernels take a tile from a packed state, and put it back. `INDEX` is the tile's among its head's.

A tile with tiers by head finds its codes through the table. Any other holds one tier that is known when compiling:
floats, or bytewise codes, whose bytes are then taken one by one.
"""

import triton
import triton.language as tl

from recall.kernels.triton import table as fields
from recall.kernels.triton.chunks import chunk_count, field, in_chunks, pair_sums, rows_at, spread
from recall.kernels.triton.table import BF16, BY_HEAD, CHUNKS, TIERED, WORD, Value
from recall.state import heads

_FLOAT_WIDTH = tl.constexpr(heads.FLOAT_WIDTH)
_REACH = tl.constexpr(4)  # the most words that the last 7 bits of a byte can come from


@triton.jit
def _own_rows(rows: Value, own: Value, P: tl.constexpr) -> Value:
    """Returns where the head's stream and its floats start, for each channel [1, BP]."""
    stream, floats = rows
    stream += (own.b * tl.load(own.entry + fields.CODE_ROWS) + tl.load(own.entry + fields.CODE_AT)) * P
    floats += (own.b * tl.load(own.entry + fields.FLOAT_ROWS) + tl.load(own.entry + fields.FLOAT_AT)) * P
    return stream + own.p[None, :], floats + own.p[None, :]


@triton.jit
def load_floats(at: Value, held: Value, S: tl.constexpr) -> Value:
    if S.KIND == BF16:
        return (tl.load(at, held, 0.0).to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        return tl.load(at, held, 0.0).to(tl.float32)


@triton.jit
def store_floats(at: Value, values: Value, held: Value, S: tl.constexpr) -> None:
    """Takes values that `rounding.dense` has rounded."""
    if S.KIND == BF16:
        tl.store(at, (values.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True), held)
    else:
        tl.store(at, values.to(at.dtype.element_ty), held)


@triton.jit
def _code_before(bits: Value, end: Value, width: Value) -> Value:
    """Returns the code of `width` bits that ends before the bit `end`, as FP32."""
    return (bits << (32 - end) >> (32 - width)).to(tl.float32)


@triton.jit
def _scales(floats: Value, tile: Value, P: tl.constexpr) -> Value:
    """Returns where each chunk's scale is, and whether it has one."""
    coded = (field(tile.entry, fields.COUNT, CHUNKS) > 0) & (field(tile.entry, fields.WIDTH, CHUNKS) < _FLOAT_WIDTH)
    return floats + field(tile.entry, fields.FLOAT, CHUNKS)[:, None] * P, coded


@triton.jit
def _values(floats: Value, tile: Value, P: tl.constexpr) -> Value:
    """Returns where each row's FP16 value is, and whether it has one."""
    ROWS: tl.constexpr = tile.n.shape[0]
    row = field(tile.entry, fields.FLOAT, ROWS) + tl.arange(0, ROWS) // CHUNKS
    return floats + row[:, None] * P, tile.held & (field(tile.entry, fields.WIDTH, ROWS) == _FLOAT_WIDTH)


@triton.jit
def _unpack_chunks(stream: Value, floats: Value, tile: Value, inside: Value, P: tl.constexpr) -> Value:
    ROWS: tl.constexpr = tile.n.shape[0]
    width = field(tile.entry, fields.WIDTH, ROWS)
    bit = field(tile.entry, fields.BIT, ROWS) + tl.arange(0, ROWS) // CHUNKS * width
    coded = tile.held & (width < _FLOAT_WIDTH)
    end = (bit & 7) + width
    stream += (bit >> 3)[:, None] * P
    low = tl.load(stream, coded[:, None] & inside, 0).to(tl.int32)
    high = tl.load(stream + P, (coded & (end > 8))[:, None] & inside, 0).to(tl.int32)
    at, there = _scales(floats, tile, P)
    scales = tl.load(at, there[:, None] & inside, 0.0).to(tl.float32)
    carry = _code_before(low | high << 8, end[:, None], width[:, None]) * spread(scales, ROWS)
    if tile.has_floats:
        values, in_floats = _values(floats, tile, P)
        carry = tl.where(in_floats[:, None], tl.load(values, in_floats[:, None] & inside, 0.0).to(tl.float32), carry)
    return carry


@triton.jit
def unpack(rows: Value, tile: Value, own: Value, INDEX: tl.constexpr, S: tl.constexpr) -> Value:
    """Returns the carry that the packed rows hold for the tile."""
    stream, floats = _own_rows(rows, own, S.P)
    n = tile.n[:, None]
    inside = own.inside[None, :]
    held = tile.held[:, None] & inside
    if S.KIND == BY_HEAD:
        return _unpack_chunks(stream, floats, tile, inside, S.P)
    elif S.KIND != TIERED:
        return load_floats(floats + n * S.P, held, S)
    else:
        if INDEX == 0 and S.WIDE > 0:
            codes = tl.load(stream + n * S.P, held, 0).to(tl.int8, bitcast=True).to(tl.float32)
        else:
            k = n - S.WIDE
            both = tl.load(stream + (S.WIDE + k // 2) * S.P, held, 0).to(tl.int32)
            codes = _code_before(both, 4 + 4 * (k % 2), 4)
        return codes * tl.load(floats + INDEX * S.P, inside, 0.0).to(tl.float32)


@triton.jit
def _pack_stream(stream: Value, codes: Value, entry: Value, inside: Value, P: tl.constexpr) -> None:
    """Joins the codes into words of four. Each word stores the bytes that start in it, filled up from later words."""
    ROWS: tl.constexpr = codes.shape[0]
    WORDS: tl.constexpr = ROWS // WORD
    BP: tl.constexpr = codes.shape[1]
    widths = field(entry, fields.WIDTH, ROWS)
    in_word = tl.arange(0, ROWS) // CHUNKS % WORD
    placed = (codes.to(tl.int32) & ((1 << widths) - 1)[:, None]) << (in_word * widths & 31)[:, None]
    words = tl.sum(tl.reshape(placed, [WORDS // CHUNKS, WORD, CHUNKS, BP]), axis=1)
    words = tl.reshape(words, [WORDS, BP]).to(tl.uint32)

    word = tl.arange(0, WORDS)
    width = field(entry, fields.WIDTH, WORDS)
    before = word // CHUNKS * WORD  # codes of its chunk
    left = field(entry, fields.COUNT, WORDS) - before
    bit = field(entry, fields.BIT, WORDS) + before * width
    length = tl.where(width < _FLOAT_WIDTH, tl.minimum(tl.maximum(left, 0), WORD) * width, 0)
    following = tl.where(left > WORD, word + CHUNKS, field(entry, fields.NEXT, WORDS))
    ahead = tl.zeros(words.shape, tl.uint32)  # the stream after each word; its first 7 bits matter
    for _ in tl.static_range(_REACH):
        joined = words | ahead << tl.minimum(length, 8).to(tl.uint32)[:, None]
        ahead = tl.where((following >= 0)[:, None], rows_at(joined, tl.maximum(following, 0)), 0)

    skipped = -bit & 7  # bits that belong to an earlier word's last byte
    length -= skipped
    # Two shifts, since one by 32 is undefined.
    bits = words >> skipped.to(tl.uint32)[:, None] | ahead << tl.maximum(length - 1, 0).to(tl.uint32)[:, None] << 1
    stream += (bit + 7 >> 3)[:, None] * P
    for byte in tl.static_range(WORD):
        tl.store(stream + byte * P, (bits >> 8 * byte).to(tl.uint8), (length > 8 * byte)[:, None] & inside)


@triton.jit
def _pack_chunks(
    stream: Value, floats: Value, codes: Value, scale: Value, tile: Value, inside: Value, P: tl.constexpr
) -> None:
    _pack_stream(stream, codes, tile.entry, inside, P)
    at, there = _scales(floats, tile, P)
    tl.store(at, scale.to(tl.float16), (there & (tile.start == tl.arange(0, CHUNKS)))[:, None] & inside)
    if tile.has_floats:
        values, in_floats = _values(floats, tile, P)
        tl.store(values, codes.to(tl.float16), in_floats[:, None] & inside)


@triton.jit
def _pack_pairs(stream: Value, codes: Value, tile: Value, inside: Value, S: tl.constexpr) -> None:
    """Stores the INT4 tier. Two neighbouring codes are always in one chunk."""
    COUNT: tl.constexpr = chunk_count(S.BN)
    k = (tile.n - S.WIDE)[:, None]
    placed = (codes.to(tl.int32) & 0xF) << 4 * (k % 2)
    both = pair_sums(tl.reshape(placed, [S.BN // COUNT, COUNT * S.BP]))
    both = tl.reshape(both, [S.BN // 2, S.BP]).to(tl.uint8)
    pair = in_chunks(S.BN // 2, COUNT)[:, None]
    tl.store(stream + (S.WIDE + pair) * S.P, both, (pair < (S.NARROW + 1) // 2) & inside)


@triton.jit
def pack(
    rows: Value, codes: Value, scale: Value, tile: Value, own: Value, INDEX: tl.constexpr, S: tl.constexpr
) -> None:
    """Stores what `rounding.encoded` gave for the tile."""
    stream, floats = _own_rows(rows, own, S.P)
    n = tile.n[:, None]
    inside = own.inside[None, :]
    held = tile.held[:, None] & inside
    if S.KIND == BY_HEAD:
        _pack_chunks(stream, floats, codes, scale, tile, inside, S.P)
    elif S.KIND != TIERED:
        store_floats(floats + n * S.P, codes, held, S)
    else:
        tl.store(floats + INDEX * S.P, scale.to(tl.float16)[None, :], inside)
        if INDEX == 0 and S.WIDE > 0:
            tl.store(stream + n * S.P, codes.to(tl.int8).to(tl.uint8, bitcast=True), held)
        else:
            _pack_pairs(stream, codes, tile, inside, S)
