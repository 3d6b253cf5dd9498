"""The innermost loop of `products.py`, written out in LLVM's own terms so that its sums stay in registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from recall.kernels.cpu.lanes import FLOATS, INT, INTS, Typed, W, emit_call, emit_load, emit_prefetch

_INDEX = ir.IntType(64)


def _totals(builder: Any, sums: list[Any]) -> list[Any]:
    """Returns each vector's total, by the tree of `lanes.total`. Two vectors share each addition."""
    count = len(sums)
    for width in (8, 4, 2, 1):
        halves = [ir.Constant(INTS, [i for i in range(2 * W) if i & width == side]) for side in (0, width)]
        pairs = zip(sums[::2], [*sums[1::2], sums[-1]], strict=False)
        sums = [builder.fadd(*(builder.shuffle_vector(a, b, picks) for picks in halves)) for a, b in pairs]
    return [builder.extract_element(sums[i // W], INT(i % W)) for i in range(count)]


def tile(rows: int, columns: int, lines: int) -> Any:
    """Returns an intrinsic `(x, weight, out, (m, n, gap, N, K), (ahead, step))` that fills `rows` by `columns` outputs.

    They start at row `m` and column `n`, and the columns are `gap` apart. For each 16 of K it also asks for the
    line `ahead` of the start of each of its first `lines` rows of the weight, and `ahead` then grows by `step`.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        x, weight, out = (context.make_array(signature.args[i])(context, builder, args[i]).data for i in range(3))
        (m, n, gap, N, K), (ahead, step) = (cgutils.unpack_tuple(builder, each) for each in args[3:])

        def starts(data: Any, first: Any, count: int, stride: Any) -> list[Any]:
            return [builder.gep(data, [builder.add(first, builder.mul(_INDEX(i), stride))]) for i in range(count)]

        inputs = starts(x, builder.mul(m, K), rows, K)
        weights = starts(weight, builder.mul(n, K), columns, builder.mul(gap, K))
        sums = [cgutils.alloca_once_value(builder, ir.Constant(FLOATS, None)) for _ in range(rows * columns)]
        coming = cgutils.alloca_once_value(builder, ahead)
        with cgutils.for_range_slice(builder, _INDEX(0), K, _INDEX(W)) as (at, _):
            values = [emit_load(builder, builder.gep(row, [at]), types.float32) for row in inputs]
            for j, row in enumerate(weights):
                factor = emit_load(builder, builder.gep(row, [at]), signature.args[1].dtype)
                for value, each in zip(values, sums[j::columns], strict=True):
                    builder.store(emit_call(builder, "fmuladd", value, factor, builder.load(each)), each)
            for row in weights[:lines]:
                emit_prefetch(builder, builder.gep(row, [builder.load(coming)]))
            builder.store(builder.add(builder.load(coming), step), coming)
        totals = iter(_totals(builder, [builder.load(each) for each in sums]))
        for row in starts(out, builder.mul(m, N), rows, N):
            for address in starts(row, n, columns, gap):
                builder.store(next(totals), address)

    def typed(typing: Any, x: Any, weight: Any, out: Any, place: Any, prefetch: Any) -> Typed:
        return types.void(x, weight, out, types.UniTuple(types.int64, 5), types.UniTuple(types.int64, 2)), emit

    return intrinsic(typed)
