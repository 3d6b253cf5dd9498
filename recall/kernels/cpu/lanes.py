"""Sixteen FP32 lanes as a Numba type.

LLVM maps the type onto whatever vectors the machine has (one AVX-512 register, two of AVX2, four of
NEON). No fast-math flag is set, so every operator rounds once, exactly as it does in torch.
Loads and stores index a contiguous array by flat position and do not check bounds.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from recall.kernels.cpu.launch import cpu_features

W = 16

Lanes: TypeAlias = Any  # in a kernel's annotations
Typed: TypeAlias = tuple[Any, Callable[..., Any]]  # an intrinsic's signature and its code generator

INT = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), W)
_HALVES = ir.VectorType(ir.HalfType(), W)
_BYTES = ir.VectorType(ir.IntType(8), W)
INTS = ir.VectorType(INT, W)
# Shuffles of two vectors: their first halves side by side, and their second halves.
_SIDES = [[*range(i, i + W // 2), *range(W + i, W + i + W // 2)] for i in (0, W // 2)]
# Numba has no FP16 arrays on the CPU, so they arrive as int16.
_STORED = {types.float32: FLOATS, types.int16: _HALVES, types.int8: _BYTES}


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


LANES = _LanesType()


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


def _call_llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), args)


def emit_call(builder: Any, name: str, *args: Any) -> Any:
    """Calls one of LLVM's functions of FP32 vectors."""
    return _call_llvm(builder, f"{name}.v{args[0].type.count}f32", args[0].type, *args)


def emit_load(builder: Any, address: Any, dtype: Any, count: int = W) -> Any:
    """Widens `count` numbers to FP32. BF16 arrives as uint16."""
    if dtype == types.uint16:
        return _load_bits(builder, address, 16, 16, count)
    stored = ir.VectorType(_STORED[dtype].element, count)
    value = builder.load(builder.bitcast(address, stored.as_pointer()), align=1)
    return (builder.sitofp if dtype == types.int8 else builder.fpext)(value, ir.VectorType(FLOATS.element, count))


def emit_prefetch(builder: Any, address: Any) -> None:
    how = INT(0), INT(3), INT(1)  # to read, into every level, as data
    _call_llvm(builder, "prefetch.p0", ir.VoidType(), builder.bitcast(address, cgutils.voidptr_t), *how)


def _load_bits(builder: Any, address: Any, width: int, shift: int, count: int = W) -> Any:
    stored = builder.load(builder.bitcast(address, ir.VectorType(ir.IntType(width), count).as_pointer()), align=1)
    words = builder.zext(stored, ir.VectorType(INT, count))
    return builder.bitcast(builder.shl(words, words.type([shift] * count)), ir.VectorType(FLOATS.element, count))


def emit_picks(builder: Any, a: Any, b: Any, picks: list[int]) -> Any:
    """Returns the lanes `picks` of two vectors, numbered from the first of a to the last of b."""
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(INT, len(picks)), picks))


def emit_broadcast(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.Constant(FLOATS, None), scalar, INT(0))
    return emit_picks(builder, first, first, [0] * W)


def never_unroll(branch: Any) -> None:
    """Marks the loop that a branch closes. Such a mark has to name itself first."""
    module = branch.module
    rule = module.add_metadata(["llvm.loop.unroll.disable"])
    mark = module.add_metadata([f"loop {len(module.metadata)}"])
    mark.operands = (mark, rule)
    branch.set_metadata("llvm.loop", mark)


def _element(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """The address of `array[index]`, an intrinsic's first two arguments. The array may be a `pointer`."""
    data = args[0]
    if not isinstance(signature.args[0], types.CPointer):
        data = context.make_array(signature.args[0])(context, builder, data).data
    return builder.gep(data, [context.cast(builder, args[1], signature.args[1], types.intp)])


def _unary(emit: Callable[..., Any]) -> Any:
    def typed(typing: Any, a: Any) -> Typed:
        return LANES(LANES), lambda context, builder, signature, args: emit(builder, *args)

    return intrinsic(typed)


def _binary(emit: Callable[..., Any]) -> Any:
    def typed(typing: Any, a: Any, b: Any) -> Typed:
        return LANES(LANES, LANES), lambda context, builder, signature, args: emit(builder, *args)

    return intrinsic(typed)


def _operator(symbol: Any, instruction: str) -> None:
    apply = _binary(lambda builder, a, b: getattr(builder, instruction)(a, b))
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == LANES else None)


_operator(operator.add, "fadd")
_operator(operator.sub, "fsub")
_operator(operator.mul, "fmul")
_operator(operator.truediv, "fdiv")


def _off_the_tie(builder: Any, z: Any) -> Any:
    # Below 2^22 a half has its last bit clear. Setting that bit moves it off the tie, away from zero,
    # and takes no other value onto a half or across one.
    return builder.bitcast(builder.or_(builder.bitcast(z, INTS), ir.Constant(INTS, [1] * W)), FLOATS)


def _power_of_two(builder: Any, n: Any) -> Any:
    biased = builder.add(builder.fptosi(n, INTS), ir.Constant(INTS, [127] * W))
    return builder.bitcast(builder.shl(biased, ir.Constant(INTS, [23] * W)), FLOATS)


def _halves(builder: Any, a: Any, b: Any) -> Any:
    return builder.fadd(*(emit_picks(builder, a, b, picks) for picks in _SIDES))


def _fold(builder: Any, a: Any, b: Any, width: int) -> Any:
    """Adds the lanes that are `width` apart. The sums of a go to the lower lane of each pair, and those of b above."""
    kept = emit_picks(builder, a, b, [W + i if i & width else i for i in range(W)])
    moved = emit_picks(builder, a, b, [W + i - width if i & width else i + width for i in range(W)])
    return builder.fadd(kept, moved)


def _folded(builder: Any, first: Any, row: int, width: int, rows: int) -> Any:
    """Adds up each run of `rows` lanes in `rows` rows from `row` on. Lane i of a run gets the sum from row i."""
    if width == rows:
        return builder.load(builder.gep(builder.bitcast(first, FLOATS.as_pointer()), [INT(row)]), align=1)
    a, b = (_folded(builder, first, each, 2 * width, rows) for each in (row, row + width))
    return _fold(builder, a, b, width)


def folding(width: int) -> Any:
    """Returns one level of `row_totals` for two rows in registers. The levels have the widths 8, 4, 2 and 1."""
    return _binary(lambda builder, a, b: _fold(builder, a, b, width))


def _through_bf16(builder: Any, a: Any) -> Any:
    """To the nearest, and on a tie to the even one. A NaN may not stay one."""
    bits = builder.bitcast(a, INTS)
    odd = builder.and_(builder.lshr(bits, _every(16)), _every(1))
    return builder.bitcast(builder.and_(builder.add(builder.add(bits, odd), _every(0x7FFF)), _every(-(2**16))), FLOATS)


def _largest(builder: Any, value: Any) -> Any:
    for width in (8, 4, 2, 1):
        other = emit_picks(builder, value, value, [i ^ width for i in range(W)])
        value = builder.select(builder.fcmp_ordered(">", value, other), value, other)
    return value


def _larger_magnitude(builder: Any, a: Any, b: Any) -> Any:
    if "+avx512dq" not in cpu_features():
        a = emit_call(builder, "fabs", a)
        return builder.select(builder.fcmp_ordered(">", a, b), a, b)
    args = [a, b, INT(0b1011), a, ir.IntType(W)(-1), INT(4)]  # without its sign, in all lanes
    return _call_llvm(builder, "x86.avx512.mask.range.ps.512", FLOATS, *args)


def _every(number: int) -> Any:
    return ir.Constant(INTS, [number] * W)


def _on_bits(instruction: str) -> Any:
    """An integer operation between the bits of each lane and one number."""

    def typed(typing: Any, a: Any, number: Any) -> Typed:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            scalar = builder.bitcast(context.cast(builder, args[1], number, types.int32), ir.FloatType())
            operands = (builder.bitcast(x, INTS) for x in (args[0], emit_broadcast(builder, scalar)))
            return builder.bitcast(getattr(builder, instruction)(*operands), FLOATS)

        return LANES(a, number), emit

    return intrinsic(typed)


def _between_bits(instruction: str) -> Any:
    def emit(builder: Any, *both: Any) -> Any:
        return builder.bitcast(getattr(builder, instruction)(*(builder.bitcast(x, INTS) for x in both)), FLOATS)

    return _binary(emit)


def _funnel(name: str) -> Any:
    """Shifts the 64 bits of a high and a low half by a number, modulo 32."""

    def typed(typing: Any, high: Any, low: Any, number: Any) -> Typed:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            scalar = builder.bitcast(context.cast(builder, args[2], number, types.int32), ir.FloatType())
            operands = [builder.bitcast(x, INTS) for x in (*args[:2], emit_broadcast(builder, scalar))]
            return builder.bitcast(_call_llvm(builder, f"{name}.v{W}i32", INTS, *operands), FLOATS)

        return LANES(high, low, number), emit

    return intrinsic(typed)


def _narrow_bits(width: int, shift: int) -> tuple[Any, Any]:
    """A load and a store of `width` bits for each lane, which stand `shift` bits above its lowest."""
    stored = ir.VectorType(ir.IntType(width), W)

    def typed_load(typing: Any, array: Any, index: Any) -> Typed:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return _load_bits(builder, _element(context, builder, signature, args), width, shift)

        return LANES(array, index), emit

    def typed_store(typing: Any, array: Any, index: Any, value: Any) -> Typed:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            address = builder.bitcast(_element(context, builder, signature, args), stored.as_pointer())
            bits = builder.lshr(builder.bitcast(args[2], INTS), _every(shift))
            builder.store(builder.trunc(bits, stored), address, align=1)

        return types.void(array, index, value), emit

    return intrinsic(typed_load), intrinsic(typed_store)


halves = _binary(_halves)  # the lanes of a summed down to eight, beside those of b
# Puts the sums in the order of their rows, if `folding` has joined neighbouring rows first.
unfolded = _unary(lambda builder, a: emit_picks(builder, a, a, [int(f"{i:04b}"[::-1], 2) for i in range(W)]))
round_half_away = _unary(lambda builder, z: emit_call(builder, "roundeven", _off_the_tie(builder, z)))
power_of_two = _unary(_power_of_two)  # of whole numbers from -126 to 127
floor = _unary(lambda builder, a: emit_call(builder, "floor", a))
absolute = _unary(lambda builder, a: emit_call(builder, "fabs", a))
through_fp16 = _unary(lambda builder, a: builder.fpext(builder.fptrunc(a, _HALVES), FLOATS))
through_bf16 = _unary(_through_bf16)
round_half_even = _unary(lambda builder, z: emit_call(builder, "roundeven", z))
largest = _unary(_largest)  # of all lanes, in each
load_bf16, store_bf16 = _narrow_bits(16, 16)  # the store cuts off what `through_bf16` has not rounded
load_fp32, store_fp32 = _narrow_bits(32, 0)  # in an array of another type
# The lanes can also hold 32-bit integers, for the operations from here to `bits_or`.
as_bits = _unary(lambda builder, a: builder.bitcast(builder.fptosi(a, INTS), FLOATS))  # of whole numbers
of_bits = _unary(lambda builder, a: builder.sitofp(builder.bitcast(a, INTS), FLOATS))
store_byte = _narrow_bits(8, 0)[1]
shift_left, shift_right, bits_and = map(_on_bits, ("shl", "ashr", "and_"))
funnel_left, funnel_right = map(_funnel, ("fshl", "fshr"))  # give the high half, and the low half
bits_xor, bits_or = map(_between_bits, ("xor", "or_"))
larger_magnitude = _binary(_larger_magnitude)  # of a, and of a b that is not negative; b if a is NaN
# Both give their second argument when either is NaN.
larger = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
smaller = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Typed:
    """a * b + c, fused where the machine can. Not for the state, whose rounding order is fixed."""
    return LANES(a, b, c), lambda context, builder, signature, args: emit_call(builder, "fmuladd", *args)


@intrinsic
def fused(typing: Any, a: Any, b: Any, c: Any) -> Typed:
    """a * b + c with one rounding, on every machine."""
    return LANES(a, b, c), lambda context, builder, signature, args: emit_call(builder, "fma", *args)


@intrinsic
def seldom_any(typing: Any, a: Any) -> Typed:
    """Whether any bit is set. The code is laid out for the case that none is."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        whole = ir.IntType(32 * W)
        found = builder.icmp_unsigned("!=", builder.bitcast(args[0], whole), whole(0))
        return _call_llvm(builder, "expect.i1", found.type, found, found.type(0))

    return types.boolean(a), emit


@intrinsic
def splat(typing: Any, value: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_broadcast(builder, context.cast(builder, args[0], value, types.float32))

    return LANES(value), emit


@intrinsic
def splat_at(typing: Any, array: Any, index: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_broadcast(builder, builder.load(_element(context, builder, signature, args)))

    return LANES(array, index), emit


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_load(builder, _element(context, builder, signature, args), array.dtype)

    return LANES(array, index), emit


@intrinsic
def store(typing: Any, array: Any, index: Any, value: Any) -> Typed:
    stored = _STORED[array.dtype]

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(_element(context, builder, signature, args), stored.as_pointer())
        narrow = (builder.fptosi if stored is _BYTES else builder.fptrunc)(args[2], stored)
        builder.store(narrow, address, align=1)

    return types.void(array, index, value), emit


def _byte_rows(builder: Any, data: Any, indices: Any) -> list[Any]:
    rows = (builder.gep(data, [index]) for index in cgutils.unpack_tuple(builder, indices))
    return [builder.bitcast(row, _BYTES.as_pointer()) for row in rows]


@intrinsic
def load_word(typing: Any, data: Any, indices: Any) -> Typed:
    """Gives each lane its byte of the rows at four `indices` of a `pointer`, the first as the lowest."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rows = [builder.load(row, align=1) for row in _byte_rows(builder, *args)]
        low, high = (emit_picks(builder, rows[i], rows[i + 1], list(range(2 * W))) for i in (0, 2))
        return builder.bitcast(emit_picks(builder, low, high, [i // 4 + i % 4 * W for i in range(4 * W)]), FLOATS)

    return LANES(data, indices), emit


@intrinsic
def store_word(typing: Any, data: Any, indices: Any, value: Any) -> Typed:
    """Undoes `load_word`. Of bytes with the same index, the lowest stays."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        word = builder.bitcast(args[2], ir.VectorType(ir.IntType(8), 4 * W))
        for i, row in reversed(list(enumerate(_byte_rows(builder, *args[:2])))):
            builder.store(emit_picks(builder, word, word, list(range(i, 4 * W, 4))), row, align=1)

    return types.void(data, indices, value), emit


@intrinsic
def pointer(typing: Any, array: Any) -> Typed:
    """The start of an array. Unlike the array it can be returned by a function that counts no references."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), emit


@intrinsic
def offset(typing: Any, array: Any, index: Any) -> Typed:
    """A `pointer` to `array[index]`."""
    return types.CPointer(array.dtype)(array, index), _element


@intrinsic
def at_address(typing: Any, address: Any, dtype: Any) -> Typed:
    """A `pointer` to numbers of a NumPy type."""
    kind = types.CPointer(dtype.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(kind))

    return kind(types.int64, dtype), emit


@intrinsic
def one_through_fp16(typing: Any, value: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fpext(builder.fptrunc(args[0], ir.HalfType()), ir.FloatType())

    return types.float32(types.float32), emit


@intrinsic
def half_at(typing: Any, array: Any, index: Any) -> Typed:
    """One FP16 number."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.bitcast(_element(context, builder, signature, args), ir.HalfType().as_pointer())
        return builder.fpext(builder.load(address), ir.FloatType())

    return types.float32(array, index), emit


@intrinsic
def store_half(typing: Any, array: Any, index: Any, value: Any) -> Typed:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(_element(context, builder, signature, args), ir.HalfType().as_pointer())
        builder.store(builder.fptrunc(args[2], ir.HalfType()), address)

    return types.void(array, index, types.float32), emit


@intrinsic
def total(typing: Any, a: Any) -> Typed:
    """The sum of the lanes, as a fixed tree."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = args[0]
        for width in (8, 4, 2, 1):
            value = builder.fadd(value, emit_picks(builder, value, value, [i ^ width for i in range(W)]))
        return builder.extract_element(value, INT(0))

    return types.float32(a), emit


@intrinsic
def row_totals(typing: Any, array: Any, index: Any) -> Typed:
    """Lane i is the sum of row i of the 16 x 16 block at `index`. Far cheaper than 16 `total`s."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _folded(builder, _element(context, builder, signature, args), 0, 1, W)

    return LANES(array, index), emit


@intrinsic
def half_totals(typing: Any, array: Any, index: Any) -> Typed:
    """For 16 rows that `halves(a, b)` made, returns the `row_totals` of the rows a and of the rows b."""
    both = types.UniTuple(LANES, 2)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = _element(context, builder, signature, args)
        upper, lower = (_folded(builder, first, row, 1, W // 2) for row in (0, W // 2))
        return context.make_tuple(builder, both, [emit_picks(builder, upper, lower, picks) for picks in _SIDES])

    return both(array, index), emit


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Typed:
    """Asks for the cache line of `array[index]`. An index past the end does no harm."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_prefetch(builder, _element(context, builder, signature, args))

    return types.void(array, index), emit
