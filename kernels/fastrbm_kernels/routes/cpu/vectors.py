"""A value of 16 floats, with arithmetic, loads and stores. A mask is an integer with a bit for each lane."""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from fastrbm_kernels.routes.cpu.compiler import helper
from fastrbm_kernels.routes.cpu.instructions import FLOAT, I8, I16, I32, I64, LANES, Argument, Value, Writer, primitive

Vector = Any
_FLOATS, _WORDS = ir.VectorType(FLOAT, LANES), ir.VectorType(I32, LANES)
_MASK = ir.VectorType(ir.IntType(1), LANES)


class _VectorType(types.Type):
    pass


VECTOR = _VectorType("fastrbm_vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _VectorType) -> None:
        super().__init__(manager, kind, _FLOATS)


def _floats(code: Writer, argument: Argument) -> Value:
    """A number stands for a vector that is full of it."""
    return argument.value if argument.type == VECTOR else code.spread(code.number(argument, types.float32))


def _define(operation: Callable[..., Any], result: Any, write: Callable[[Writer, Value, Value], Value]) -> None:
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list[Value]) -> Value:
        code = Writer(context, builder)
        return write(code, *(_floats(code, Argument(*pair)) for pair in zip(values, signature.args, strict=True)))

    type_callable(operation)(lambda context: lambda left, right: result if VECTOR in (left, right) else None)
    for kinds in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
        lower_builtin(operation, *kinds)(lower)


def _as_mask(code: Writer, lanes: Value) -> Value:
    return code.zext(code.bitcast(lanes, I16), I64)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _prefix in ("", "i"):
        _define(getattr(operator, _prefix + _name), VECTOR, getattr(ir.IRBuilder, _instruction))
_define(operator.lt, types.int64, lambda code, left, right: _as_mask(code, code.fcmp_ordered("<", left, right)))
_define(operator.ne, types.int64, lambda code, left, right: _as_mask(code, code.fcmp_unordered("!=", left, right)))


@primitive(VECTOR)
def full(code: Writer, number: Argument) -> Value:
    return _floats(code, number)


@primitive(VECTOR)
def multiply_add(code: Writer, left: Argument, right: Argument, addend: Argument) -> Value:
    return code.multiply_add(_floats(code, left), _floats(code, right), _floats(code, addend))


@primitive(VECTOR)
def where(code: Writer, mask: Argument, if_set: Argument, otherwise: Argument) -> Value:
    lanes = code.bitcast(code.number(mask, types.uint16), _MASK)
    return code.select(lanes, _floats(code, if_set), _floats(code, otherwise))


@primitive(VECTOR)
def clamp(code: Writer, vector: Argument, low: Argument, high: Argument) -> Value:
    """NaN stays NaN."""
    value = vector.value
    for side, limit in ((">", _floats(code, low)), ("<", _floats(code, high))):
        value = code.select(code.fcmp_ordered(side, limit, value), limit, value)
    return value


@helper
def maximum(vector: Vector, low: Vector) -> Vector:
    return clamp(vector, low, math.inf)


def _folded(code: Writer, vector: Value, join: Callable[[Value, Value], Value]) -> Value:
    while (half := vector.type.count // 2) >= 1:
        vector = join(code.pick(range(half), vector), code.pick(range(half, 2 * half), vector))
    return code.extract_element(vector, I32(0))


@primitive(types.float32)
def total(code: Writer, vector: Argument) -> Value:
    return _folded(code, vector.value, code.fadd)


@primitive(types.float32)
def largest(code: Writer, vector: Argument) -> Value:
    return _folded(code, vector.value, lambda one, other: code.select(code.fcmp_ordered(">", one, other), one, other))


@primitive(VECTOR)
def load(code: Writer, array: Argument, index: Argument) -> Value:
    """The 16 values from `index` on, which must all be there."""
    return code.to_floats(code.read(code.address(array, index)), array.type.dtype)


@primitive(types.void)
def store(code: Writer, array: Argument, index: Argument, vector: Argument) -> None:
    code.write(code.address(array, index), code.from_floats(_floats(code, vector), array.type.dtype))


@primitive(types.void)
def copy_words(code: Writer, source: Argument, origin: Argument, target: Argument, place: Argument) -> None:
    """16 values, between arrays of one type."""
    code.write(code.address(target, place), code.read(code.address(source, origin)))


@primitive(types.void)
def prefetch(code: Writer, array: Argument, index: Argument) -> None:
    address = code.bitcast(code.address(array, index), I8.as_pointer())
    code.intrinsic("llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))


def _lanes_within(code: Writer, array: Argument, index: Argument) -> tuple[Value, Value]:
    """Whether the row has 16 values from `index` on, and which lanes it has."""
    remaining = code.sub(code.length(array), code.number(code.members(index)[-1]))
    lanes = code.icmp_signed("<", _WORDS(list(range(LANES))), code.spread(code.trunc(remaining, I32)))
    return code.icmp_signed(">=", remaining, I64(LANES)), lanes


@primitive(VECTOR)
def load_within(code: Writer, array: Argument, index: Argument) -> Value:
    """For an array with no padding: lanes past the end of the row are 0."""
    address = code.address(array, index)
    stored = ir.VectorType(address.type.pointee, LANES)
    is_whole, lanes = _lanes_within(code, array, index)
    with code.if_else(is_whole, likely=True) as (whole, partial):
        with whole:
            first = code.read(address), code.block
        with partial:
            name = f"llvm.masked.load.v{LANES}{stored.element.intrinsic_name}.p0"
            second = code.intrinsic(name, stored, address, I32(1), lanes, stored(None)), code.block
    value = code.phi(stored)
    value.add_incoming(*first)
    value.add_incoming(*second)
    return code.to_floats(value, array.type.dtype)


@primitive(types.void)
def store_within(code: Writer, array: Argument, index: Argument, vector: Argument) -> None:
    address, stored = code.address(array, index), code.from_floats(vector.value, array.type.dtype)
    is_whole, lanes = _lanes_within(code, array, index)
    with code.if_else(is_whole, likely=True) as (whole, partial):
        with whole:
            code.write(address, stored)
        with partial:
            name = f"llvm.masked.store.v{LANES}{stored.type.element.intrinsic_name}.p0"
            code.intrinsic(name, ir.VoidType(), stored, address, I32(1), lanes)


@primitive(types.void)
def transpose_tile(code: Writer, source: Argument, origin: Argument, target: Argument, corner: Argument) -> None:
    """Copies 16 by 16 values between arrays of one type. The last two axes are the tile's."""

    def row_address(array: Argument, index: Argument, row: int) -> Value:
        return code.gep(code.address(array, index), [code.mul(code.length(array), I64(row))])

    half = LANES // 2
    rows = [code.read(row_address(source, origin, row)) for row in range(LANES)]
    weaves = [[start + lane // 2 + LANES * (lane % 2) for lane in range(LANES)] for start in (0, half)]
    for _ in range(4):
        rows = [code.pick(weave, rows[row], rows[row + half]) for row in range(half) for weave in weaves]
    for row, vector in enumerate(rows):
        code.write(row_address(target, corner, row), vector)


def _polynomial(code: Writer, argument: Value, coefficients: tuple[float, ...]) -> Value:
    """The coefficients start with the highest power's."""
    value = code.spread(FLOAT(coefficients[0]))
    for coefficient in coefficients[1:]:
        value = code.multiply_add(value, argument, code.spread(FLOAT(coefficient)))
    return value


# Fitted to 2^f for |f| <= 1/2, and to log(1 + t) / t for 0 <= t <= 1.
_POWER_OF_TWO = (0.001326698, 0.0096754694, 0.055507427, 0.24022122, 0.69314695, 1.0000001)
_LOG_RATIO = (
    0.0052535878,
    -0.029589235,
    0.078363249,
    -0.13674945,
    0.19111539,
    -0.24844407,
    0.33319278,
    -0.49999502,
    0.99999997,
)
# Adding this rounds a float to a whole number, which its lowest bits then hold.
_ROUNDER = 1.5 * 2**23
_LARGEST_EXPONENT = 60.0


@primitive(VECTOR)
def _exp_of_clamped(code: Writer, vector: Argument) -> Value:
    scale, rounder = code.spread(FLOAT(1 / math.log(2))), code.spread(FLOAT(_ROUNDER))
    rounded = code.multiply_add(vector.value, scale, rounder)
    power = _polynomial(code, code.multiply_add(vector.value, scale, code.fsub(rounder, rounded)), _POWER_OF_TWO)
    exponent = code.shl(code.bitcast(rounded, _WORDS), code.spread(I32(23)))
    return code.bitcast(code.add(code.bitcast(power, _WORDS), exponent), _FLOATS)


@primitive(VECTOR)
def _log_one_plus(code: Writer, vector: Argument) -> Value:
    return code.fmul(vector.value, _polynomial(code, vector.value, _LOG_RATIO))


@helper
def exp(vector: Vector) -> Vector:
    """The C library's takes one value at a time. This one stays between e^-60 and e^60."""
    return _exp_of_clamped(clamp(vector, -_LARGEST_EXPONENT, _LARGEST_EXPONENT))


@helper
def sigmoid(vector: Vector) -> Vector:
    return 1.0 / (1.0 + exp(0.0 - vector))


@helper
def softplus(vector: Vector) -> Vector:
    positive = clamp(vector, 0.0, math.inf)
    return positive + _log_one_plus(exp(vector - positive - positive))


@helper
def first_lanes(count: int) -> int:
    """The mask of so many lanes."""
    return (1 << min(count, LANES)) - 1
