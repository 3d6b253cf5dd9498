"""A window's tokens in the Triton kernels on a pool. A page holds them from its first slot on."""

from typing import NamedTuple

import triton
import triton.language as tl

from recall.kernels.pool.triton_pages import ROWS, column
from recall.kernels.pool.triton_tokens import DECAY, WRITE, room_for
from recall.kernels.triton import table as fields
from recall.kernels.triton import window
from recall.kernels.triton.table import Value
from recall.state.window import CHANNELS, FRACTION_BITS

_CHANNELS = tl.constexpr(CHANNELS)
_FRACTION_BITS = tl.constexpr(FRACTION_BITS)


class Waiting(NamedTuple):
    """The tokens that have come since the rows were rounded.

    A group's heads share the keys in a page, and each program goes at its own pace. So the keys are never read from a
    page that this launch has written to.
    """

    tokens: Value
    earlier: Value  # how many of them came before this launch
    keys: Value  # of those, as the sequence's source holds them
    row: Value  # of the scratch, for the token that follows them
    stride: Value  # of its tokens


@triton.jit
def coded(u: Value, S: tl.constexpr) -> Value:
    """Is `window.coded` for a whole head, with the power of two for each channel."""
    codes, unit = window.coded(tl.reshape(u, [S.BP // _CHANNELS, _CHANNELS]), S)
    return tl.reshape(codes, [S.BP]), tl.reshape(tl.broadcast_to(unit, codes.shape), [S.BP])


@triton.jit
def replayed(carry: Value, page: Value, waiting: Value, tier: Value, n: Value, own: Value, S: tl.constexpr) -> Value:
    sizes, starts = window.places(own, S)
    slot = tl.full([], 0, tl.int32)
    while slot < waiting.tokens:
        codes = tl.load(page[2] + slot * sizes[0] + starts[0] + own.p, own.inside, 0).to(tl.float32)
        exponents = tl.load(page[3] + slot * sizes[1] + starts[1] + own.p // _CHANNELS, own.inside, 0)
        u = codes * (exponents.to(tl.int32) << _FRACTION_BITS).to(tl.float32, bitcast=True)
        if slot < waiting.earlier:
            key = column(waiting.keys + slot * sizes[2] + starts[2], n, tier)
        else:
            key = column(waiting.row - (waiting.tokens - slot) * waiting.stride + WRITE * S.N, n, tier)
        at = page[5] + slot * sizes[3] + starts[3]
        losses = column(at, n, tier) if S.KDA else (tl.load(at).to(tl.float32),)
        later: Value = ()
        for i in tl.static_range(ROWS):
            later += (tl.fma(u, key[i], (1 - losses[i if S.KDA else 0]) * carry[i]),)  # this product is exact
        carry = later
        slot += 1
    return carry


@triton.jit
def remember(page: Value, slot: Value, update: Value, token: Value, poison: Value, own: Value, S: tl.constexpr) -> None:
    """Puts a token into a slot. `update` is what `coded` gave."""
    codes, unit = update
    sizes, starts = window.places(own, S)
    n = tl.arange(0, room_for(S.N))
    if own.live > 0:
        tl.store(page[2] + slot * sizes[0] + starts[0] + own.p, codes.to(page[2].dtype.element_ty), own.inside)
        exponents = ((unit + tl.sum(poison)).to(tl.int32, bitcast=True) >> _FRACTION_BITS).to(tl.uint8)
        leading = own.inside & (own.p % _CHANNELS == 0)
        tl.store(page[3] + slot * sizes[1] + starts[1] + own.p // _CHANNELS, exponents, leading)
        losses = page[5] + slot * sizes[3] + starts[3]
        if S.KDA:
            tl.store(losses + n, (1 - tl.load(token.row + DECAY * S.N + n, n < own.live)).to(tl.float16), n < own.live)
        else:
            tl.store(losses, (1 - token.decay).to(tl.float16))
    if own.head % (S.H // S.G) == 0:
        kept = n < tl.load(own.entry + fields.KEY_COUNT)
        key = tl.load(token.row + WRITE * S.N + n, kept)
        tl.store(page[4] + slot * sizes[2] + starts[2] + n, key.to(tl.float16), kept)
