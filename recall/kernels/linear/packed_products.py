"""The product of `linear.products`, bit for bit, arranged for many rows on a machine with few registers.

There each output takes a whole vector of 16 partial sums. Here a vector holds one of those sums for 16 outputs, and the
16 are formed one after the other. So both operands are first copied into the order in which that reads them: a *panel*
holds 16 rows of the weight and a *stripe* holds `ROWS` rows of x, each as [lane, K / 16, row] with one spare step in
every lane. The lanes stand in the order in which the tree of `lanes.total` joins them.
"""

from typing import Any

from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from recall.kernels.cpu.lanes import (
    FLOATS,
    INT,
    LANES,
    Lanes,
    Typed,
    W,
    emit_broadcast,
    emit_call,
    emit_load,
    emit_picks,
    emit_prefetch,
    load,
    never_unroll,
    offset,
    store,
)
from recall.kernels.cpu.launch import Array, aligned_empty, inner, signed, threaded

ROWS = 6
_HELD = 24 * 1024  # elements of the panels that stay in the second-level cache while the stripes pass by
_LEVEL = ROWS * W  # the sums that wait on one of the four levels of the tree
_TURN = [int(f"{lane:04b}"[::-1], 2) for lane in range(W)]  # of each lane

Sums = tuple[Lanes, Lanes, Lanes, Lanes, Lanes, Lanes]  # of each row
Operands = tuple[Array, Array, Array, int]  # a stripe, a panel, the weights that come later, and the pace of asking


def _square(builder: Any, rows: list[Any]) -> list[Any]:
    """Transposes four vectors of eight, in each of their halves."""

    def both_halves(pair: list[Any], picks: list[int]) -> Any:
        return emit_picks(builder, pair[0], pair[1], [*picks, *(pick + 4 for pick in picks)])

    pairs = [[both_halves(rows[i : i + 2], [j, 8 + j, j + 1, 9 + j]) for i in (0, 2)] for j in (0, 2)]
    return [both_halves(pair, [j, j + 1, 8 + j, 9 + j]) for pair in pairs for j in (0, 2)]


@intrinsic
def _transpose(typing: Any, source: Any, target: Any, places: Any) -> Typed:
    """Copies 16 numbers from each of 8 rows, so that each lane's stand together at its turn.

    `places` are the start in `source`, the distance of its rows, the last row (which stands in for any later one), the
    start in `target`, and the distance of the lanes there.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        read, written = (context.make_array(signature.args[i])(context, builder, args[i]).data for i in range(2))
        start, distance, last, to, lane_size = cgutils.unpack_tuple(builder, args[2])
        index = start.type
        rows = [builder.select(builder.icmp_signed("<", last, index(i)), last, index(i)) for i in range(8)]
        rows = [builder.gep(read, [builder.add(start, builder.mul(row, distance))]) for row in rows]
        for first in range(0, W, 4):
            fours = [emit_load(builder, builder.gep(row, [index(first)]), source.dtype, 4) for row in rows]
            joined = [emit_picks(builder, fours[i], fours[i + 4], list(range(8))) for i in range(4)]
            for lane, column in enumerate(_square(builder, joined), first):
                address = builder.gep(written, [builder.add(to, builder.mul(lane_size, index(_TURN[lane])))])
                builder.store(column, builder.bitcast(address, ir.PointerType(column.type)), align=1)

    return types.void(source, target, types.UniTuple(types.int64, 5)), emit


@inner
def _pack_panel(weight: Array, n: int, K: int, panels: Array, first: int) -> None:
    for k in range(0, K, W):
        _transpose(weight, panels, (n * K + k, K, 7, first + k, K + W))
        _transpose(weight, panels, ((n + 8) * K + k, K, 7, first + k + 8, K + W))


@inner
def _pack_stripe(x: Array, m: int, K: int, packed: Array, first: int) -> None:
    """Each step writes two numbers too many, which the next one overwrites."""
    steps = K // W
    for step in range(steps):
        _transpose(x, packed, (m * K + step * W, K, ROWS - 1, first + step * ROWS, (steps + 1) * ROWS))


@intrinsic
def _lane(typing: Any, operands: Any, steps: Any) -> Typed:
    """Returns the `Sums` of the lane that `operands` point to. Each step also asks for a line of the weight.

    LLVM is kept from unrolling the loop, because a lane is short and the remainders would cost more than the loop.
    """
    sums = types.UniTuple(LANES, ROWS)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        *starts, pace = cgutils.unpack_tuple(builder, args[0])
        end = builder.gep(starts[1], [builder.mul(args[1], pace.type(W))])
        before, loop, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
        builder.branch(loop)
        builder.position_at_end(loop)
        first = [*starts, *[ir.Constant(FLOATS, None)] * ROWS]
        stripe, panel, coming, *partial = carried = [builder.phi(value.type) for value in first]
        factors = emit_load(builder, panel, types.float32)
        values = (emit_broadcast(builder, builder.load(builder.gep(stripe, [INT(row)]))) for row in range(ROWS))
        added = [emit_call(builder, "fmuladd", x, factors, sum) for x, sum in zip(values, partial, strict=True)]
        emit_prefetch(builder, coming)
        moved = [builder.gep(at, [step]) for at, step in ((stripe, INT(ROWS)), (panel, INT(W)), (coming, pace))]
        for phi, start, later in zip(carried, first, [*moved, *added], strict=True):
            phi.add_incoming(start, before)
            phi.add_incoming(later, loop)
        never_unroll(builder.cbranch(builder.icmp_unsigned("!=", moved[1], end), loop, after))
        builder.position_at_end(after)
        return context.make_tuple(builder, sums, added)

    return sums(operands, types.int64), emit


@inner
def _put(sums: Sums, array: Array, at: int, distance: int) -> None:
    store(array, at, sums[0])
    store(array, at + distance, sums[1])
    store(array, at + 2 * distance, sums[2])
    store(array, at + 3 * distance, sums[3])
    store(array, at + 4 * distance, sums[4])
    store(array, at + 5 * distance, sums[5])


@inner
def _joined(sums: Sums, waiting: Array, at: int) -> Sums:
    a, b, c, d, e, f = sums
    return (
        a + load(waiting, at),
        b + load(waiting, at + W),
        c + load(waiting, at + 2 * W),
        d + load(waiting, at + 3 * W),
        e + load(waiting, at + 4 * W),
        f + load(waiting, at + 5 * W),
    )


@inner
def _tile(operands: Operands, K: int, waiting: Array, out: Array, corner: int, N: int) -> None:
    """Fills `ROWS` by 16 outputs. `waiting` has room for the sums of each level of the tree."""
    stripe, panel, coming, pace = operands
    steps = K // W
    for turn in range(W):
        first = turn * (steps + 1)
        sums = _lane(
            (offset(stripe, first * ROWS), offset(panel, first * W), offset(coming, turn * steps * pace), pace), steps
        )
        level = 0
        joins = turn
        while joins & 1:
            sums = _joined(sums, waiting, level)
            level += _LEVEL
            joins >>= 1
        if turn == W - 1:
            _put(sums, out, corner, N)
        else:
            _put(sums, waiting, level, W)


@inner
def _share(
    weight: Array, out: Array, packed: Array, panels: Array, waiting: Array, K: int, span: tuple[int, int]
) -> None:
    """Fills the columns of a `span` of panels. A last stripe or panel moves back to overlap the one before it."""
    N = weight.size // K
    M = out.size // N
    stripes = (M + ROWS - 1) // ROWS
    size = W * (K + W)
    held = panels.size // size
    for first in range(span[0], span[1], held):
        count = min(held, span[1] - first)
        for i in range(count):
            _pack_panel(weight, min((first + i) * W, N - W), K, panels, i * size)
        ahead = (first + count) * W * K
        for stripe in range(stripes):
            row = min(stripe * ROWS, M - ROWS) * N
            pace = W * (stripe + 1) // stripes - W * stripe // stripes  # they ask for the next panels between them
            for i in range(count):
                inputs = (
                    offset(packed, stripe * ROWS * (K + W)),
                    offset(panels, i * size),
                    offset(weight, ahead),
                    pace,
                )
                _tile(inputs, K, waiting, out, row + min((first + i) * W, N - W), N)
                ahead += pace * K


@threaded
def multiply_packed(x: Array, weight: Array, out: Array, K: int, parts: int) -> None:
    """As `products.multiply`, for at least `ROWS` rows and 16 outputs."""
    M = x.size // K
    stripes = (M + ROWS - 1) // ROWS
    count = (weight.size // K + W - 1) // W
    packed = aligned_empty(stripes * ROWS * (K + W))
    for item in prange(stripes):
        _pack_stripe(x, min(signed(item) * ROWS, M - ROWS), K, packed, signed(item) * ROWS * (K + W))
    for item in prange(parts):
        panels = aligned_empty(max(_HELD // (W * K), 1) * W * (K + W))
        span = (count * signed(item) // parts, count * (signed(item) + 1) // parts)
        _share(weight, out, packed, panels, aligned_empty(4 * _LEVEL), K, span)
