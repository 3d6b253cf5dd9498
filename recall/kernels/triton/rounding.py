"""The rounding rules of `state.rounding` in the Triton kernels.

Codes equal the reference's because division is correctly rounded and the launch forbids fused multiply-adds.
"""

import triton
import triton.language as tl

from recall.kernels.triton import chunks
from recall.kernels.triton.table import BF16, BY_HEAD, FP32, TIERED, Value
from recall.state import formats, rounding

_MIN_STEP = tl.constexpr(formats.MIN_STEP)
_RESIDUAL_RANGE = tl.constexpr(float(rounding.RESIDUAL_RANGE))
NO_FRACTION = tl.constexpr(1.5 * 2**23)  # FP32 has only whole numbers around here


@triton.jit
def round_half_even(z: Value) -> Value:
    """Holds below 2**22, and never gives -0."""
    return z + NO_FRACTION - NO_FRACTION


@triton.jit
def divided(x: Value, by: Value) -> Value:
    x, by = tl.broadcast(x, by)
    return tl.div_rn(x, by)


@triton.jit
def spread(x: Value, tile: Value, S: tl.constexpr) -> Value:
    """Takes a number of each tier and channel, such as a scale, to the tile's rows."""
    return chunks.spread(x, tile.n.shape[0]) if S.KIND == BY_HEAD else x[None, :]


@triton.jit
def _absmax(h: Value, tile: Value, S: tl.constexpr) -> Value:
    if S.KIND == BY_HEAD:
        return chunks.over_tiers(tl.max(chunks.stacked(tl.abs(h)), axis=0), tile, True)
    else:
        return tl.max(tl.abs(h), axis=0)


@triton.jit
def _total(x: Value, tile: Value, S: tl.constexpr) -> Value:
    if S.KIND == BY_HEAD:
        return chunks.over_tiers(tl.sum(chunks.stacked(x), axis=0), tile, False)
    else:
        return tl.sum(x, axis=0)


@triton.jit
def units(absmax: Value, qmax: Value) -> Value:
    """Returns what takes a refitted tier's values to codes, and what takes their residuals to whole numbers."""
    inverse = divided(qmax, tl.maximum(absmax, _MIN_STEP))
    return inverse, divided(tl.full([], _RESIDUAL_RANGE, tl.float32), qmax + 1)


@triton.jit
def fitted_scale(along: Value, length: Value, inverse: Value, fine: Value) -> Value:
    """Takes the sums of the codes times their residuals, and of their squares."""
    return divided(1 + divided(along, fine * tl.maximum(length, 1.0)), inverse).to(tl.float16).to(tl.float32)


@triton.jit
def _refitted(h: Value, tile: Value, S: tl.constexpr) -> Value:
    """Both sums are of whole numbers and exact, so their order is free."""
    inverse, fine = units(_absmax(h, tile, S), tile.qmax)
    fine = tl.broadcast_to(fine, inverse.shape)
    z = h * spread(inverse, tile, S)
    codes = round_half_even(z)
    along = _total(codes * round_half_even((z - codes) * spread(fine, tile, S)), tile, S)
    return codes, fitted_scale(along, _total(codes * codes, tile, S), inverse, fine)


@triton.jit
def steps(absmax: Value, qmax: Value, S: tl.constexpr) -> Value:
    """Returns the divisor and the stored scale of a tier that is not refitted."""
    step = tl.maximum(divided(absmax, qmax), _MIN_STEP)
    scale = step.to(tl.float16).to(tl.float32)
    if S.STORED:
        step = tl.maximum(scale, _MIN_STEP)
    return step, scale


@triton.jit
def by_step(h: Value, step: Value, qmax: Value, added: Value, S: tl.constexpr) -> Value:
    """Returns the codes of such a tier. `added` is the sum of the noise's shares, if there is noise."""
    z = divided(h, step)
    if S.NOISY:
        codes = tl.floor(z + (added - tl.floor(added)))
    else:
        whole = tl.floor(tl.abs(z))
        whole += (tl.abs(z) - whole >= 0.5).to(tl.float32)
        codes = tl.where(z < 0, -whole, whole)
    return tl.minimum(tl.maximum(codes, -qmax), qmax)


@triton.jit
def dense(h: Value, S: tl.constexpr) -> Value:
    if S.KIND == FP32:
        return h
    elif S.KIND != BF16:
        return h.to(tl.float16).to(tl.float32)
    else:  # by hand, because the interpreter's cast to BF16 does not round to even
        bits = h.to(tl.int32, bitcast=True)
        return (bits + 0x7FFF + (bits >> 16 & 1) >> 16 << 16).to(tl.float32, bitcast=True)


@triton.jit
def encoded(h: Value, tile: Value, noise: Value, S: tl.constexpr) -> Value:
    """Returns a tile's codes and scales. Floats are their own codes. Rows that are not held are zero, and stay so."""
    if S.KIND == BY_HEAD:
        codes, scale = _refitted(h, tile, S)
        return chunks.with_floats(codes, scale, h, tile)
    elif S.KIND != TIERED:
        return dense(h, S), tl.full([S.BP], 1.0, tl.float32)
    elif S.REFIT:
        return _refitted(h, tile, S)
    else:
        step, scale = steps(_absmax(h, tile, S), tile.qmax, S)
        added = noise[0][None, :] + tl.load(noise[1] + tile.n, tile.held, 0.0)[:, None] if S.NOISY else 0.0
        return by_step(h, step[None, :], tile.qmax, added, S), scale
