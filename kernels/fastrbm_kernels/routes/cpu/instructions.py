"""What the primitives share for writing LLVM's instructions."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# Values in a vector. LLVM splits vectors to suit the processor, so results do not depend on its registers' width.
LANES = 16
# Numba has no 16-bit floats, so these integer types stand for them.
FP16, BF16 = np.uint16, np.int16

FLOAT, I8, I16, I32, I64 = ir.FloatType(), ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64)
Value = Any  # of LLVM


class _Half(ir.HalfType):
    intrinsic_name = "f16"


class _Bfloat(ir.Type):
    """llvmlite has no name for it."""

    def _to_string(self) -> str:
        return "bfloat"


BFLOAT = _Bfloat()


class Argument(NamedTuple):
    value: Value
    type: Any  # Numba's


class Writer:
    """LLVM's builder, with a few larger steps."""

    def __init__(self, context: Any, builder: ir.IRBuilder) -> None:
        self.context, self.builder = context, builder

    def __getattr__(self, name: str) -> Any:
        return getattr(self.builder, name)

    def number(self, argument: Argument, wanted: Any = types.int64) -> Value:
        return self.context.cast(self.builder, argument.value, argument.type, wanted)

    def members(self, argument: Argument) -> list[Argument]:
        """Of a tuple. Anything else is its own one member."""
        if not isinstance(argument.type, types.BaseTuple):
            return [argument]
        return [Argument(self.extract_value(argument.value, n), kind) for n, kind in enumerate(argument.type)]

    def array(self, array: Argument) -> Any:
        return self.context.make_array(array.type)(self.context, self.builder, array.value)

    def length(self, array: Argument, axis: int = -1) -> Value:
        return self.extract_value(self.array(array).shape, axis % array.type.ndim)

    def element(self, array: Argument, indices: list[Value]) -> Value:
        """Its address."""
        return cgutils.get_item_pointer(self.context, self.builder, array.type, self.array(array), indices)

    def address(self, array: Argument, index: Argument) -> Value:
        return self.element(array, [self.number(member) for member in self.members(index)])

    def in_rows(self, matrix: Argument, row: Value, column: Value) -> Value:
        """An address in a view whose columns are known to be next to each other."""
        return self.gep(self.element(matrix, [row, I64(0)]), [column])

    def smallest(self, one: Value, other: Value) -> Value:
        return self.select(self.icmp_signed("<", one, other), one, other)

    def cases(self, value: Value, numbers: Iterable[int]) -> Iterator[int]:
        """What is written for each number runs when `value` is that number."""
        after = self.append_basic_block()
        switch = self.switch(value, after)
        for number in numbers:
            self.position_at_end(self.append_basic_block())
            switch.add_case(I64(number), self.block)
            yield number
            self.branch(after)
        self.position_at_end(after)

    def intrinsic(self, name: str, result: ir.Type, *values: Value) -> Value:
        signature = ir.FunctionType(result, [value.type for value in values])
        return self.call(cgutils.get_or_insert_function(self.module, signature, name), values)

    def pick(self, lanes: Sequence[int], first: Value, second: Value | None = None) -> Value:
        """The lanes with these numbers, counting on from the first vector into the second."""
        numbers = ir.Constant(ir.VectorType(I32, len(lanes)), [I32(int(lane)) for lane in lanes])
        return self.shuffle_vector(first, first if second is None else second, numbers)

    def spread(self, value: Value, lanes: int = LANES) -> Value:
        return self.pick([0] * lanes, self.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0)))

    def read(self, address: Value, lanes: int = LANES) -> Value:
        return self.load(self.bitcast(address, ir.VectorType(address.type.pointee, lanes).as_pointer()), align=1)

    def write(self, address: Value, vector: Value) -> None:
        self.store(vector, self.bitcast(address, vector.type.as_pointer()), align=1)

    def multiply_add(self, left: Value, right: Value, addend: Value) -> Value:
        return self.intrinsic(f"llvm.fmuladd.v{left.type.count}f32", left.type, left, right, addend)

    def to_floats(self, stored: Value, dtype: Any) -> Value:
        """From the lanes of an array of `dtype`."""
        lanes = stored.type.count
        floats = ir.VectorType(FLOAT, lanes)
        if dtype == types.uint16:
            return self.fpext(self.bitcast(stored, ir.VectorType(_Half(), lanes)), floats)
        if dtype == types.int16:
            return self.bitcast(self.shl(self.zext(stored, ir.VectorType(I32, lanes)), self.spread(I32(16))), floats)
        if dtype == types.uint8:
            return self.uitofp(stored, floats)
        return self.fptrunc(stored, floats) if dtype == types.float64 else stored

    def from_floats(self, floats: Value, dtype: Any) -> Value:
        if dtype == types.uint16:
            return self.bitcast(self.fptrunc(floats, ir.VectorType(_Half(), LANES)), ir.VectorType(I16, LANES))
        if dtype == types.uint8:
            return self.trunc(self.fptosi(floats, ir.VectorType(I32, LANES)), ir.VectorType(I8, LANES))
        return floats


def primitive(result: Any) -> Callable[[Callable[..., Value]], Any]:
    """Makes a function that kernels can call from one that writes its instructions.

    That one takes a `Writer`, and then an `Argument` for each of the caller's.
    """

    def define(write: Callable[..., Value]) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[Value]) -> Value:
            value = write(Writer(context, builder), *map(Argument, values, signature.args))
            return context.get_dummy_value() if value is None else value

        def typed(typing_context: Any, *kinds: Any) -> tuple[Any, Any]:
            return result(*kinds), generate

        typed.__name__ = write.__name__
        typed.__signature__ = inspect.signature(write)  # type: ignore[attr-defined]
        return intrinsic(typed)

    return define
