"""The innermost loop of `kernels.products`, written out in LLVM's own terms so that its sums stay in registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from recall.kernels.lanes import LANES, Typed, W

_INT, _INDEX = ir.IntType(32), ir.IntType(64)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), W), ir.VectorType(_INT, W)
_HALVES = ir.VectorType(ir.HalfType(), W)


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), args)


def _load(builder: Any, row: Any, at: Any, dtype: Any) -> Any:
    """Widens 16 numbers to FP32. FP16 arrives as int16, and BF16 as uint16."""
    value = builder.load(
        builder.bitcast(builder.gep(row, [at]), ir.VectorType(row.type.pointee, W).as_pointer()), align=1
    )
    if dtype == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(value, _INTS), ir.Constant(_INTS, [16] * W)), _FLOATS)
    return builder.fpext(builder.bitcast(value, _HALVES), _FLOATS) if dtype == types.int16 else value


@intrinsic
def load_weights(typing: Any, weight: Any, index: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _load(builder, context.make_array(weight)(context, builder, args[0]).data, args[1], weight.dtype)

    return LANES(weight, types.int64), emit


def _totals(builder: Any, sums: list[Any]) -> list[Any]:
    """Returns each vector's total, by the tree of `lanes.total`. Two vectors share each addition."""
    count = len(sums)
    for width in (8, 4, 2, 1):
        halves = [ir.Constant(_INTS, [i for i in range(2 * W) if i & width == side]) for side in (0, width)]
        pairs = zip(sums[::2], [*sums[1::2], sums[-1]], strict=False)
        sums = [builder.fadd(*(builder.shuffle_vector(a, b, picks) for picks in halves)) for a, b in pairs]
    return [builder.extract_element(sums[i // W], _INT(i % W)) for i in range(count)]


def tile(rows: int, columns: int, lines: int) -> Any:
    """Returns an intrinsic `(x, weight, out, (m, n, N, K), (ahead, step))` that fills `rows` by `columns` outputs.

    They start at row `m` and column `n`. For each 16 of K it also asks for `lines` cache lines of the weight, from the
    element `ahead` on and `step` elements apart.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        x, weight, out = (context.make_array(signature.args[i])(context, builder, args[i]).data for i in range(3))
        (m, n, N, K), (ahead, step) = (cgutils.unpack_tuple(builder, each) for each in args[3:])

        def starts(data: Any, first: Any, count: int, stride: Any) -> list[Any]:
            return [builder.gep(data, [builder.mul(builder.add(first, _INDEX(i)), stride)]) for i in range(count)]

        inputs, weights = starts(x, m, rows, K), starts(weight, n, columns, K)
        sums = [cgutils.alloca_once_value(builder, ir.Constant(_FLOATS, None)) for _ in range(rows * columns)]
        coming = cgutils.alloca_once_value(builder, builder.gep(weight, [ahead]))
        with cgutils.for_range_slice(builder, _INDEX(0), K, _INDEX(W)) as (at, _):
            values = [_load(builder, row, at, types.float32) for row in inputs]
            for j, row in enumerate(weights):
                factor = _load(builder, row, at, signature.args[1].dtype)
                for value, each in zip(values, sums[j::columns], strict=True):
                    builder.store(_call(builder, f"fmuladd.v{W}f32", _FLOATS, value, factor, builder.load(each)), each)
            for _ in range(lines):
                line = builder.bitcast(builder.load(coming), cgutils.voidptr_t)
                _call(builder, "prefetch.p0", ir.VoidType(), line, _INT(0), _INT(3), _INT(1))
                builder.store(builder.gep(builder.load(coming), [step]), coming)
        totals = iter(_totals(builder, [builder.load(each) for each in sums]))
        for row in starts(builder.gep(out, [n]), m, rows, N):
            for j in range(columns):
                builder.store(next(totals), builder.gep(row, [_INT(j)]))

    def typed(typing: Any, x: Any, weight: Any, out: Any, place: Any, prefetch: Any) -> Typed:
        return types.void(x, weight, out, types.UniTuple(types.int64, 4), types.UniTuple(types.int64, 2)), emit

    return intrinsic(typed)
