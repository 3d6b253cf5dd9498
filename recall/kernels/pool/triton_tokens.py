"""From a mixer's raw projections to what its recurrence takes, in the Triton kernels. `activation` defines it.

Every thread of a program needs every coordinate's key. So the program first puts the token's numbers into a scratch
row [planes, N], in the order of the tiers. The heads of a group write the same bits into the same row.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from recall.kernels.pool import interface
from recall.kernels.triton.functions import clamped, softplus
from recall.kernels.triton.table import Value

WRITE, QUERY, ERASE, DECAY = map(tl.constexpr, range(4))  # the planes. Mamba-2 has two, and only KDA has the last
_NORM_EPS = tl.constexpr(interface.NORM_EPS)


class Token(NamedTuple):
    """What a token gives a head."""

    row: Value  # of the scratch
    strength: Value  # dt, or beta
    decay: Value  # not under KDA
    passing: Value  # the dot product of the key and the query over the dropped coordinates


@triton.constexpr_function
def room_for(count: int) -> int:
    return max(1 << (count - 1).bit_length(), 2)


@triton.constexpr_function
def _step_of(count: int) -> int:
    """Returns how many of a matrix's columns are asked for at once."""
    return math.gcd(count, 8)


@triton.jit
def placed(basis: Value, n: Value, held: Value, own: Value, S: tl.constexpr) -> Value:
    """Returns the model's coordinates that stand in the places `n`, and their scales."""
    at = own.group * S.N + n
    return tl.load(basis[0] + at, held, 0), tl.load(basis[1] + at, held, 1.0)


@triton.jit
def _in_basis(keys: Value, queries: Value, columns: Value, own: Value, S: tl.constexpr) -> Value:
    """`columns` are the transposed matrices of the keys, and any others of the queries."""
    m = tl.arange(0, room_for(S.N))
    STEP: tl.constexpr = _step_of(S.N)
    key = tl.zeros(m.shape, tl.float32)
    query = key
    n = tl.full([], 0, tl.int64)  # with 32 bits, each load would work out its own address
    while n < S.N:
        at = (own.group * S.N + n) * S.N + m
        for i in tl.static_range(STEP):
            factors = tl.load(columns[0] + at + i * S.N, m < S.N, 0.0)
            key = tl.fma(factors, tl.load(keys + n + i).to(tl.float32), key)
            if len(columns) > 1:
                factors = tl.load(columns[1] + at + i * S.N, m < S.N, 0.0)
            query = tl.fma(factors, tl.load(queries + n + i).to(tl.float32), query)
        n += STEP
    return key, query


@triton.jit
def _sigmoid(x: Value) -> Value:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def _delta_decay(gate: Value, weights: Value, gating: Value, own: Value) -> Value:
    rate = tl.exp(tl.load(weights[0] + own.head).to(tl.float32))
    if gating[3] is None:
        return tl.exp(-rate * softplus(gate))
    else:
        return tl.exp(_sigmoid(rate * gate) * gating[3])


@triton.jit
def _as_kept(decay: Value, S: tl.constexpr) -> Value:
    """Rounds a decay as `state.window` keeps it."""
    return 1 - (1 - decay).to(tl.float16).to(tl.float32) if S.WINDOW else decay


@triton.jit
def prepared(inputs: Value, layer: Value, scratch: Value, index: Value, own: Value, S: tl.constexpr) -> Value:
    """Fills the row of the token at `index`. A thread may read it after the next barrier."""
    rows, strides = inputs
    weights, gating, basis, columns = layer
    n = tl.arange(0, room_for(S.N))
    held = n < S.N
    order, scale = placed(basis, n, held, own, S)
    keys = rows[1] + index * strides[1] + own.group * S.N
    queries = rows[2] + index * strides[2] + own.group * S.N
    if len(columns) > 0:
        key, query = _in_basis(keys, queries, columns, own, S)
    else:
        key = tl.load(keys + order, held, 0.0).to(tl.float32)
        query = tl.load(queries + order, held, 0.0).to(tl.float32)

    row = scratch[0] + index * scratch[1] + (own.head if S.KDA else own.group) * scratch[2]
    gates = rows[3] + index * strides[3]
    if S.KDA:
        at = own.head * S.N + order
        gate = tl.load(gates + at, held, 0.0).to(tl.float32) + tl.load(weights[1] + at, held, 0.0).to(tl.float32)
        tl.store(row + DECAY * S.N + n, _as_kept(_delta_decay(gate, weights, gating, own), S), held)
        gate = tl.full([], 0.0, tl.float32)
    else:
        gate = tl.load(gates + own.head).to(tl.float32) + tl.load(weights[1] + own.head).to(tl.float32)
    if rows[4] is None:
        strength = clamped(softplus(gate), gating[0], gating[1])
        decay = tl.exp(strength * tl.load(weights[0] + own.head).to(tl.float32))
    else:
        strength = _sigmoid(tl.load(rows[4] + index * strides[4] + own.head).to(tl.float32)) * gating[2]
        decay = _delta_decay(gate, weights, gating, own)
        key *= 1 / tl.sqrt(tl.sum(key * key) + _NORM_EPS)
        query *= 1 / tl.sqrt((tl.sum(query * query) + _NORM_EPS) * S.N) / scale
        tl.store(row + ERASE * S.N + n, key / scale, held)
        key *= scale
    if S.WINDOW:
        key = key.to(tl.float16).to(tl.float32)
    tl.store(row + WRITE * S.N + n, key, held)
    tl.store(row + QUERY * S.N + n, query, held)
    return Token(row, strength, _as_kept(decay, S), tl.sum(tl.where(n < own.live, 0.0, key * query)))
