"""How the CPU kernels take a block of `kernels.blocks` from a packed state, and put it back."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from recall.kernels import window
from recall.kernels.blocks import Drawn, code, decode_block, noise_of, whole_lanes, write_plain
from recall.kernels.lanes import (
    W,
    as_bits,
    bits_and,
    bits_or,
    load,
    load_bf16,
    load_byte,
    load_fp32,
    of_bits,
    round_half_away,
    shift_left,
    shift_right,
    splat,
    store,
    store_bf16,
    store_byte,
    store_fp32,
    through_bf16,
    through_fp16,
    total,
)
from recall.kernels.launch import Array, inner
from recall.kernels.layout import FP16, FP32, TIERED, Layout, Place, Shape, Tier, tier_of
from recall.state.packing import State

Stored = tuple[Array, Array, Array]  # the INT8 codes or the bit streams, the INT4 codes, and the floats as int16
Waiting = tuple[Array, Array, Array, Array]  # each sequence's place in its window, then the three of `Pending`

_NO_PHASES: Array = np.empty(0, np.int32)
_NO_TOKENS = (np.empty(0, np.float32),) * 3
_NO_ROWS = (np.empty(0, np.int8), np.empty(0, np.int8), np.empty(0, np.int16))


class Storage:
    """The packed state on both sides of one call of `T` tokens, with idle channels up to a whole number of lanes."""

    def __init__(self, state: State, T: int) -> None:
        self.state, self.phases = state, _NO_PHASES  # each sequence's place in its window
        first = state.int8 if state.codes is None else state.codes
        self._old = [whole_lanes(x) for x in (first, state.int4, state.floats)]
        self._new: list[Tensor] | None = None
        if state.format.window is None:
            self._new = [torch.empty_like(x) for x in self._old]
            return
        self.phases = state.position.numpy() % np.int32(state.format.window)
        if self.phases.max() + T >= state.format.window:  # otherwise the rows are only read, and both states share them
            self._new = [x.clone() for x in self._old]

    def arguments(self, N: int) -> tuple[Array, ...]:
        """Returns a `Waiting` for a kernel whose keys have `N` coordinates, the old `Stored` and the new one."""
        tokens = _NO_TOKENS if self.state.window is None else window.pending(self.state.window, self.phases, N)
        return self.phases, *tokens, *_raw(self._old), *(_NO_ROWS if self._new is None else _raw(self._new))

    def result(self, u: Tensor, rates: Tensor | None, key: Tensor, decay: Tensor) -> State:
        """Returns the state once a kernel has run, with its clock as before. The arguments are `window.after`'s."""
        old, extra = self.state, -self.state.floats.shape[-1] % W
        kept = old.window and window.after(old.window, self.phases, u, rates, key, decay)
        if self._new is None:
            return replace(old, window=kept)
        first, int4, floats = (F.pad(x, (0, -extra)) if extra else x for x in self._new)
        if old.codes is None:
            return State(old.format, first, int4, floats, old.clock, window=kept)
        return State(old.format, old.int8, old.int4, floats, old.clock, codes=first, window=kept)


def _raw(tensors: list[Tensor]) -> tuple[Array, Array, Array]:
    """Gives every format the same types, so that one compilation serves all."""
    first, int4, floats = tensors
    words = (floats.view(torch.int16) if floats.dtype == torch.bfloat16 else floats).numpy().reshape(-1)
    return first.numpy().reshape(-1).view(np.int8), int4.numpy().reshape(-1), words.view(np.int16)


@inner
def _unpack_floats(h: Array, floats: Array, tier: Tier, at: int, P: int) -> None:
    first, last, kind = tier.first, tier.last, tier.kind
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
def _unpack_pairs(h: Array, codes: Array, tier: Tier, at: int, P: int) -> None:
    """An odd tier's spare code lands on the first tier's divisor, which is set afterwards."""
    for n in range(tier.first, tier.last, 2):
        both = load(codes, at)
        odd = round_half_away(both * splat(1 / 16))
        store(h, n * W, both - odd * splat(16))
        store(h, (n + 1) * W, odd)
        at += P


@inner
def _unpack(h: Array, state: Stored, layout: Layout, shape: Shape, place: Place) -> None:
    """Codes enter as values with a divisor of 1, which the first update rounds to themselves under any noise."""
    codes, pairs, floats = state
    (b, head, p), H, P = place, shape[2], shape[3]
    code_at = (b * layout.code_rows + layout.first_code) * P + p
    float_at = (b * layout.float_rows + layout.first_float) * P + p
    bits, held = splat(0), 0  # those of the stream that are read and not yet used
    for index in range(layout.tiers):
        tier = tier_of(layout, index)
        count = tier.last - tier.first
        if tier.kind < TIERED:
            _unpack_floats(h, floats, tier, float_at, P)
            float_at += count * P
            continue
        if layout.by_head:
            for n in range(tier.first, tier.last):
                if held < tier.width:
                    bits, held = bits_or(bits, shift_left(load_byte(codes, code_at), held)), held + 8
                    code_at += P
                store(h, n * W, of_bits(shift_right(shift_left(bits, 32 - tier.width), 32 - tier.width)))
                bits, held = shift_right(bits, tier.width), held - tier.width
        elif tier.width == 8:
            for n in range(count):
                store(h, n * W, load(codes, ((b * H + head) * count + n) * P + p))
        else:
            _unpack_pairs(h, pairs, tier, (b * H + head) * ((count + 1) // 2) * P + p, P)
        store(h, tier.at + W, load(floats, float_at))
        float_at += P
    for index in range(layout.tiers):
        store(h, (layout.live + 2 * index) * W, splat(1))


@inner
def begin(h: Array, state: Stored, waiting: Waiting, layout: Layout, shape: Shape, place: Place, stride: int) -> int:
    """Fills the block, and replays a window's tokens. Returns the sequence's place in its window.

    `stride` is that of `blocks.Factors`.
    """
    _unpack(h, state, layout, shape, place)
    if layout.window == 1:
        return 0
    decode_block(h, layout)
    (phases, u, key, decay), (_, _, H, P, G, N), (b, head, p) = waiting, shape, place
    slots = layout.window - 1
    for slot in range((b + 1) * slots - phases[b], (b + 1) * slots):
        row = slot * H + head
        factors, shared = (decay, row * N if stride else row, stride), (slot * G + head // (H // G)) * N
        write_plain(h, layout.live, h, 0, factors, load(u, row * P + p), key, shared)
    return phases[b]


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
def _pack_pairs(h: Array, codes: Array, tier: Tier, drawn: Drawn, at: int, P: int) -> None:
    divisor = load(h, tier.at)
    for n in range(tier.first, tier.last, 2):
        both = code(load(h, n * W), divisor, tier.qmax, tier.kind, drawn, n)
        if n + 1 < tier.last:
            both = both + code(load(h, (n + 1) * W), divisor, tier.qmax, tier.kind, drawn, n + 1) * splat(16)
        store(codes, at, both)
        at += P


@inner
def pack(h: Array, state: Stored, noise: Array, shape: Shape, layout: Layout, place: Place, t: int) -> float:
    """Rounds the state after token `t` and stores it. Returns NaN if a float overflowed."""
    codes, pairs, floats = state
    (b, head, p), H, P = place, shape[2], shape[3]
    code_at = (b * layout.code_rows + layout.first_code) * P + p
    float_at = (b * layout.float_rows + layout.first_float) * P + p
    drawn, poison = noise_of(noise, shape, layout, place, t), 0.0
    bits, held = splat(0), 0  # those of the stream that are not yet stored
    for index in range(layout.tiers):
        tier = tier_of(layout, index)
        count, divisor = tier.last - tier.first, load(h, tier.at)
        if tier.kind < TIERED:
            poison += _pack_floats(h, floats, tier, float_at, P)
            float_at += count * P
            continue
        if layout.by_head:
            for n in range(tier.first, tier.last):
                rounded = as_bits(load(h, n * W))  # refitting has left the codes
                bits, held = bits_or(bits, shift_left(bits_and(rounded, 2 * tier.qmax + 1), held)), held + tier.width
                if held >= 8:
                    store_byte(codes, code_at, bits)
                    bits, held, code_at = shift_right(bits, 8), held - 8, code_at + P
        elif tier.width == 8:
            for n in range(count):
                rounded = code(load(h, n * W), divisor, tier.qmax, tier.kind, drawn, n)
                store(codes, ((b * H + head) * count + n) * P + p, rounded)
        else:
            _pack_pairs(h, pairs, tier, drawn, (b * H + head) * ((count + 1) // 2) * P + p, P)
        store(floats, float_at, load(h, tier.at + W))
        float_at += P
    if held:
        store_byte(codes, code_at, bits)
    return poison
