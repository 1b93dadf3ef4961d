"""A SIMD number for Numba: one float32 for each of 16 positions.

With it a kernel reads as scalar code for one position, and is vectorised whatever the counts of types and atoms.
LLVM lowers it to the registers that the CPU has. Numba's cache watches only the kernel's own file: after a change
here, delete ``__pycache__``.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_cast, models, overload, register_model

LANES = 16
FLOATS, INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)


class LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


lanes = LanesType()
register_model(LanesType)(lambda manager, front_type: models.PrimitiveModel(manager, front_type, FLOATS))


def shuffle(builder: Any, a: Any, b: Any, order: Any) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(ir.IntType(32), len(order)), list(order)))


@lower_cast(types.Number, LanesType)
def broadcast(context: Any, builder: Any, from_type: Any, _: Any, value: Any) -> Any:
    scalar = context.cast(builder, value, from_type, types.float32)
    first = builder.insert_element(ir.Constant(FLOATS, None), scalar, ir.IntType(32)(0))
    return shuffle(builder, first, first, [0] * LANES)


def unary(emit: Callable) -> Any:
    """A Numba function of one ``lanes`` or number, from a function that emits its LLVM instructions."""
    return intrinsic(lambda _, a: (lanes(lanes), lambda context, builder, signature, args: emit(builder, *args)))


def binary(emit: Callable) -> Any:
    return intrinsic(
        lambda _, a, b: (lanes(lanes, lanes), lambda context, builder, signature, args: emit(builder, *args))
    )


def define_operator(emit: Callable, *operators: Callable) -> None:
    function = binary(emit)
    for each in operators:
        overload(each)(lambda a, b: (lambda a, b: function(a, b)) if lanes in (a, b) else None)


def llvm_call(builder: Any, name: str, value: Any) -> Any:
    kind = ir.FunctionType(FLOATS, [FLOATS])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32"), [value])


def emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def emit_exp(builder: Any, x: Any) -> Any:
    """exp(x) for x <= 0, as 2^n times a Taylor series of the rest. The floor keeps products out of the denormals."""
    x = builder.fmul(emit_maximum(builder, FLOATS(-50.0), x), FLOATS(math.log2(math.e)))
    power = llvm_call(builder, "rint", x)
    rest, series = builder.fsub(x, power), FLOATS(0.0)
    for k in range(7, -1, -1):
        term = FLOATS(math.log(2) ** k / math.factorial(k))
        series = builder.fadd(builder.fmul(series, rest, flags=FUSE), term, flags=FUSE)
    exponent = builder.shl(builder.add(builder.fptosi(power, INTS), INTS(127)), INTS(23))
    return builder.fmul(series, builder.bitcast(exponent, FLOATS))


FUSE = ("contract",)  # Allows fused multiply-add and nothing else of fast math, so NaN still propagates.
define_operator(lambda builder, a, b: builder.fadd(a, b, flags=FUSE), operator.add, operator.iadd)
define_operator(lambda builder, a, b: builder.fsub(a, b, flags=FUSE), operator.sub, operator.isub)
define_operator(lambda builder, a, b: builder.fmul(a, b, flags=FUSE), operator.mul, operator.imul)
define_operator(lambda builder, a, b: builder.fdiv(a, b), operator.truediv)
full = unary(lambda builder, value: value)
sqrt = unary(lambda builder, value: llvm_call(builder, "sqrt", value))
log = unary(lambda builder, value: llvm_call(builder, "log", value))
exp = unary(emit_exp)
maximum = binary(emit_maximum)


@intrinsic
def lane_sum(_: Any, value: Any, count: Any) -> Any:
    """The sum of the first ``count`` lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        limit = broadcast(context, builder, types.intp, lanes, args[1])
        used = builder.fcmp_ordered("<", FLOATS([float(k) for k in range(LANES)]), limit)
        total = builder.select(used, args[0], FLOATS(0.0))
        while half := total.type.count // 2:
            total = builder.fadd(*(shuffle(builder, total, total, range(k, k + half)) for k in (0, half)))
        return builder.extract_element(total, ir.IntType(32)(0))

    return types.float32(lanes, types.intp), emit


def address(context: Any, builder: Any, array_type: Any, array: Any, index: Any, kind: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), kind.as_pointer())


@intrinsic
def lanes_pointer(_: Any, memory: Any, index: Any) -> Any:
    """A pointer to the ``index``-th lanes of a float32 array that is aligned to 64 bytes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return address(context, builder, memory, args[0], builder.mul(args[1], args[1].type(LANES)), FLOATS)

    return types.CPointer(lanes)(memory, types.intp), emit


def transpose_quads(builder: Any, rows: list) -> list:
    """Transpose the 4x4 block in each quarter of four vectors, with shuffles that every SIMD unit has."""

    def mix(a: Any, b: Any, pattern: tuple) -> Any:
        return shuffle(builder, a, b, [quad + k for quad in range(0, LANES, 4) for k in pattern])

    n = LANES
    low, high = ([mix(rows[r], rows[r + 1], (k, n + k, k + 1, n + k + 1)) for r in (0, 2)] for k in (0, 2))
    return [mix(pair[0], pair[1], (k, k + 1, n + k, n + k + 1)) for pair in (low, high) for k in (0, 2)]


def row_addresses(context: Any, builder: Any, array_type: Any, args: Any, width: int) -> list:
    """Where ``width`` neighbours start for each lane. Lanes past ``count`` repeat the last row."""
    array, start, stride, count = args[:4]
    kind = ir.VectorType(context.get_data_type(array_type.dtype), width)
    last = builder.sub(count, count.type(1))
    rows = [builder.select(builder.icmp_signed("<", last.type(k), last), last.type(k), last) for k in range(LANES)]
    offsets = [builder.add(start, builder.mul(row, stride)) for row in rows]
    return [address(context, builder, array_type, array, offset, kind) for offset in offsets]


def concatenate(builder: Any, parts: list) -> Any:
    while len(parts) > 1:
        parts = [shuffle(builder, a, b, range(2 * a.type.count)) for a, b in zip(parts[::2], parts[1::2])]
    return parts[0]


def from_stored(builder: Any, value: Any) -> Any:
    """NumPy has no bf16, so it arrives as int16: the upper half of a float32."""
    return value if value.type == FLOATS else builder.bitcast(builder.shl(builder.zext(value, INTS), INTS(16)), FLOATS)


def to_bfloat16(builder: Any, value: Any) -> Any:
    bits = builder.bitcast(value, INTS)
    to_even = builder.add(builder.and_(builder.lshr(bits, INTS(16)), INTS(1)), INTS(0x7FFF))
    return builder.trunc(builder.lshr(builder.add(bits, to_even), INTS(16)), ir.VectorType(ir.IntType(16), LANES))


def column_movers(width: int) -> tuple[Any, Any]:
    """Functions that move ``width`` (1 or 4) columns between strided rows of an array and as many lanes.

    Both take ``(array, start, row stride, row count, tile, tile index)``.
    """

    def typed(emit: Callable) -> Any:
        return intrinsic(
            lambda _, array, start, stride, count, tile, index: (
                types.void(array, types.intp, types.intp, types.intp, tile, types.intp),
                emit,
            )
        )

    def locate(context: Any, builder: Any, signature: Any, args: Any) -> tuple[list, list]:
        columns = [builder.gep(args[4], [builder.add(args[5], args[5].type(k))]) for k in range(width)]
        return row_addresses(context, builder, signature.args[0], args, width), columns

    def read(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rows, columns = locate(context, builder, signature, args)
        loaded = [builder.load(row, align=1) for row in rows]
        values = [from_stored(builder, concatenate(builder, loaded[k::width])) for k in range(width)]
        for value, column in zip(transpose_quads(builder, values) if width == 4 else values, columns):
            builder.store(value, column)

    def write(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rows, columns = locate(context, builder, signature, args)
        values = [builder.load(column) for column in columns]
        values = transpose_quads(builder, values) if width == 4 else values
        if signature.args[0].dtype != types.float32:
            values = [to_bfloat16(builder, value) for value in values]
        for lane in reversed(range(LANES)):  # Backwards, so that the last row's own lane overwrites its repeats.
            value, first = values[lane % width], lane - lane % width
            builder.store(shuffle(builder, value, value, range(first, first + width)), rows[lane], align=1)

    return typed(read), typed(write)


read_column, write_column = column_movers(1)
read_four_columns, write_four_columns = column_movers(4)
