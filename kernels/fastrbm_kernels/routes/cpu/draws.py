"""The package's random stream, as in reference/random.py, for 16 chains by 16 units at a time."""

import numpy as np
from llvmlite import ir
from numba import types

from fastrbm_kernels.routes.cpu.instructions import FLOAT, I32, I64, LANES, Argument, Value, Writer, primitive

_WORD = 0xFFFFFFFF
# A call of Philox serves two chains by two units. The calls for so many pairs of chains hide each other's latency.
_PAIRS_AT_ONCE = 4
_CALLS = LANES // 2


def _philox(code: Writer, seed: Value, counter: list[Value]) -> list[Value]:
    """Each word is the low half of a 64-bit lane, and the high half is left as it falls."""

    def spread(value: Value) -> Value:
        return code.spread(value, counter[0].type.count)

    a, b, c, d = counter
    low_half, half = spread(I64(_WORD)), spread(I64(32))
    low_key, high_key = seed, code.lshr(seed, I64(32))
    for _ in range(10):
        first = code.mul(code.and_(a, low_half), spread(I64(0xD2511F53)))
        second = code.mul(code.and_(c, low_half), spread(I64(0xCD9E8D57)))
        a, b = code.xor(code.xor(code.lshr(second, half), b), spread(low_key)), second
        c, d = code.xor(code.xor(code.lshr(first, half), d), spread(high_key)), first
        low_key, high_key = code.add(low_key, I64(0x9E3779B9)), code.add(high_key, I64(0xBB67AE85))
    return [a, b, c, d]


def _uniforms(code: Writer, even: Value, odd: Value) -> Value:
    """From the words of the even and of the odd units."""
    count = 2 * even.type.count
    words = ir.VectorType(I32, count)
    woven = code.pick(
        [lane - lane % 2 + count * (lane % 2) for lane in range(count)],
        *(code.bitcast(each, words) for each in (even, odd)),
    )
    floats = code.sitofp(code.lshr(woven, code.spread(I32(9), count)), ir.VectorType(FLOAT, count))
    return code.multiply_add(floats, code.spread(FLOAT(2.0**-23), count), code.spread(FLOAT(2.0**-24), count))


@primitive(types.void)
def fill_uniforms(
    code: Writer, noise: Argument, seed: Argument, draw: Argument, block: Argument, word: Argument
) -> None:
    """`noise` is (16, 16): the chains of a block, by the units of a word."""
    lanes = np.arange(_PAIRS_AT_ONCE * _CALLS)
    target = code.array(noise).data

    def counted(start: Value, offsets: np.ndarray) -> Value:
        return code.add(code.spread(start, len(lanes)), ir.VectorType(I64, len(lanes))(offsets.tolist()))

    for pair in range(0, LANES // 2, _PAIRS_AT_ONCE):
        counter = [
            counted(code.mul(code.number(block), I64(LANES // 2)), pair + lanes // _CALLS),
            counted(code.mul(code.number(word), I64(_CALLS)), lanes % _CALLS),
            code.spread(draw.value, len(lanes)),
            code.spread(code.lshr(draw.value, I64(32)), len(lanes)),
        ]
        a, b, c, d = _philox(code, seed.value, counter)
        code.write(code.gep(target, [I64(pair * LANES)]), _uniforms(code, a, b))
        code.write(code.gep(target, [I64((pair + LANES // 2) * LANES)]), _uniforms(code, c, d))
