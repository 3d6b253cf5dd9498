"""How the CPU kernels take a block of `cpu.blocks` from a packed state, and put it back.

`where` is that of `cpu.packed`, and `spare` is room for one more block.
"""

import numpy as np

from recall.kernels.cpu.blocks import noise_of, write_plain, write_two
from recall.kernels.cpu.lanes import (
    W,
    at_address,
    load,
    load_bf16,
    load_fp32,
    splat,
    splat_at,
    store,
    store_bf16,
    store_fp32,
    through_bf16,
    through_fp16,
    total,
)
from recall.kernels.cpu.launch import Array, inner
from recall.kernels.cpu.packed import CODES, FLOATS, address_of
from recall.kernels.cpu.streams import (
    put_in_bytes,
    put_in_words,
    read_words,
    take_from_bytes,
    take_from_words,
    write_words,
)
from recall.kernels.cpu.table import FP16, FP32, TIERED, HeadSpec, Place, Shape, Tier, tier_of

Waiting = tuple[Array, Array, Array, Array]  # each sequence's place in its window, then the three of `Pending`


@inner
def _rows_of(where: Array, b: int) -> tuple[Array, Array]:
    """Returns one sequence's codes, and its floats as int16."""
    return at_address(address_of(where, CODES, b), np.int8), at_address(address_of(where, FLOATS, b), np.int16)


@inner
def _unpack_floats(h: Array, floats: Array, tier: Tier, at: int, P: int) -> None:
    first = tier.first
    last = tier.last
    kind = tier.kind
    if kind == FP32:
        for n in range(last - first):
            store(h, (first + n) * W, load_fp32(floats, 2 * (at + n * P)))
    elif kind == FP16:
        for n in range(last - first):
            store(h, (first + n) * W, load(floats, at + n * P))
    else:
        for n in range(last - first):
            store(h, (first + n) * W, load_bf16(floats, at + n * P))


@inner
def unpack(h: Array, spare: Array, where: Array, spec: HeadSpec, P: int, place: Place) -> None:
    b, _, p = place
    codes, floats = _rows_of(where, b)
    float_at = spec.first_float * P + p
    bit = 0
    if not spec.bytewise:
        read_words(spare, codes, spec, P, p)
    for index in range(spec.tiers):
        tier = tier_of(spec, index)
        count = tier.last - tier.first
        if tier.kind < TIERED:
            _unpack_floats(h, floats, tier, float_at, P)
            float_at += count * P
            continue
        scale = load(floats, float_at)
        if spec.bytewise:
            take_from_bytes(h, codes, tier, scale, (spec.first_code + (bit >> 3)) * P + p, P)
        else:
            take_from_words(h, spare, tier, scale, bit)
        float_at += P
        bit += count * tier.width


@inner
def begin(
    h: Array, spare: Array, where: Array, waiting: Waiting, spec: HeadSpec, shape: Shape, place: Place, stride: int
) -> None:
    """Fills the block with the carry, which includes a window's tokens. `stride` is that of `blocks.Factors`."""
    phases, u, key, decay = waiting
    _, _, H, P, G, N = shape
    b, head, p = place
    unpack(h, spare, where, spec, P, place)
    if spec.window == 1:
        return
    end = (b + 1) * (spec.window - 1)
    group = head // (H // G)
    paired = end if stride else end - phases[b] // 2 * 2
    for slot in range(end - phases[b], paired):
        row = slot * H + head
        factors = (decay, row * N if stride else row, stride)
        write_plain(h, spec.live, h, 0, factors, load(u, row * P + p), key, (slot * G + group) * N)
    for slot in range(paired, end, 2):
        row = slot * H + head
        at = (slot * G + group) * N
        decays = (splat_at(decay, row), splat_at(decay, row + H))
        updates = (load(u, row * P + p), load(u, (row + H) * P + p))
        write_two(h, spec.live, decays, updates, key, (at, at + G * N))


@inner
def _pack_floats(h: Array, floats: Array, tier: Tier, at: int, P: int) -> float:
    poison = splat(0)
    for n in range(tier.first, tier.last):
        value = load(h, n * W)
        if tier.kind == FP32:
            store_fp32(floats, 2 * at, value)
        elif tier.kind == FP16:
            store(floats, at, value)
            value = through_fp16(value)
        else:
            value = through_bf16(value)
            store_bf16(floats, at, value)
        poison = poison + value * splat(0)
        at += P
    return total(poison)


@inner
def pack(
    h: Array, spare: Array, where: Array, noise: Array, shape: Shape, spec: HeadSpec, place: Place, t: int
) -> float:
    """Rounds the state after token `t` and stores it. Returns NaN if a float overflowed."""
    b, _, p = place
    P = shape[3]
    codes, floats = _rows_of(where, b)
    float_at = spec.first_float * P + p
    drawn = noise_of(noise, shape, spec, place, t)
    poison = 0.0
    word = splat(0)
    bit = 0
    for index in range(spec.tiers):
        tier = tier_of(spec, index)
        count = tier.last - tier.first
        if tier.kind < TIERED:
            poison += _pack_floats(h, floats, tier, float_at, P)
            float_at += count * P
            continue
        if spec.bytewise:
            put_in_bytes(h, codes, tier, drawn, (spec.first_code + (bit >> 3)) * P + p, P)
        else:
            word = put_in_words(h, spare, tier, word, bit)
        store(floats, float_at, load(h, tier.at + W))
        float_at += P
        bit += count * tier.width
    if not spec.bytewise:
        write_words(spare, word, bit, codes, spec, P, p)
    return poison
