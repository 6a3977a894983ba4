"""JAX's and XLA's generators of random bits, with the bits that the CPU backend gives.

They are from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3". The state is a 64-bit
key and then a counter. The vendor's generators would give other bits.
"""

import math
from collections.abc import Sequence

from jax_aclnn._npu.codegen.integers import (
    PHILOX_FACTORS,
    PHILOX_KEY_STEPS,
    PHILOX_ROUNDS,
    THREEFRY_PARITY,
    THREEFRY_ROTATIONS,
)
from jax_aclnn._npu.errors import NoKernelError
from jax_aclnn._npu.ir.dtypes import INT64, UINT32, UINT64, unsigned
from jax_aclnn._npu.ir.graph import Operation
from jax_aclnn._npu.ir.program import ArrayType, Shape
from jax_aclnn._npu.select.copies import reshape, retag, whole
from jax_aclnn._npu.select.rules.arithmetic import add, bitwise_xor, multiply
from jax_aclnn._npu.select.rules.elementwise import convert_integer
from jax_aclnn._npu.select.rules.rows import arange
from jax_aclnn._npu.select.rules.shapes import concatenate
from jax_aclnn._npu.select.selection import rule
from jax_aclnn._npu.select.values import (
    Value,
    broadcast_shapes,
    broadcast_to,
    filling,
    slice_axis,
    unbroadcast,
)


def _halves(x: Value) -> list[Value]:
    """The low and the high 32 bits."""
    return [retag(x, UINT32, part) for part in (0, 1)]


def _wide_product(x: Value, factor: int) -> list[Value]:
    return _halves(multiply(convert_integer(x, INT64), factor))


def threefry(key: Sequence[Value], counter: Sequence[Value]) -> list[Value]:
    """Threefry-2x32 with 20 rounds. Keys and counters broadcast.

    The AI Core has no shift. So each word is kept twice, side by side. Multiplied as one int64 by
    2**r, the pair has the word rotated by r as its high half.
    """
    shape = broadcast_shapes(*(x.shape for x in (*key, *counter)))

    def as_column(x: Value) -> Value:
        x = unbroadcast(x) if not any(x.strides) else broadcast_to(x, shape)
        return reshape(x, (-1, 1))

    first, second = map(as_column, key)
    keys = [first, second, bitwise_xor(bitwise_xor(first, second), THREEFRY_PARITY)]
    x, y = map(add, map(as_column, counter), keys)
    # Only the first of these needs a copy. The others come out in pairs by themselves.
    y = whole(broadcast_to(y, (math.prod(shape), 2)))
    for group in range(1, 6):
        for rotation in THREEFRY_ROTATIONS[(group - 1) % 2]:
            x = add(x, y)
            pairs = filling(whole(y).storage, ArrayType((y.shape[0], 1), INT64))
            y = bitwise_xor(x, _halves(multiply(pairs, 2**rotation))[1])
        if group == 5:
            x, y = (slice_axis(word, 1, 0, 1) for word in (x, y))
        x, y = add(x, keys[group % 3]), add(y, add(keys[(group + 1) % 3], group))
    return [reshape(x, shape), reshape(y, shape)]


def _philox(key: Sequence[Value], counter: Sequence[Value]) -> list[Value]:
    """Philox-4x32."""
    for _ in range(PHILOX_ROUNDS):
        (low_0, high_0), (low_2, high_2) = map(_wide_product, counter[::2], PHILOX_FACTORS)
        first, third = map(bitwise_xor, map(bitwise_xor, (high_2, high_0), counter[1::2]), key)
        counter, key = [first, low_2, third, low_0], list(map(add, key, PHILOX_KEY_STEPS))
    return list(counter)


CIPHERS = {"threefry2x32": threefry, "philox4x32": _philox}


@rule(*CIPHERS)
def _cipher(op: Operation, *operands: Value) -> list[Value]:
    return CIPHERS[op.name](operands[:2], operands[2:])


def _interleave(words: Sequence[Value], outer: int) -> Value:
    """With the axes (outer, word, rest)."""
    return concatenate([reshape(x, (outer, 1, -1)) for x in words], 1)


def _counters(start: Value, count: int) -> Value:
    return add(retag(arange(count, INT64), UINT64), start)


def _threefry_words(state: Sequence[Value], shape: Shape, width: int) -> tuple[Value, list[Value]]:
    key, start = state
    if width == 2:
        count = math.prod(shape)
        words = _interleave(threefry(_halves(key), _halves(_counters(start, count))), count)
        return words, [key, add(start, count)]
    # A counter's two words are neighbours along the first even axis, or else along the longest.
    shape = shape or (1,)
    axis = next((i for i, size in enumerate(shape) if size % 2 == 0), shape.index(max(shape)))
    before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    pairs = -(-shape[axis] // 2)
    count = before * pairs * after
    words = _interleave(threefry(_halves(key), _halves(_counters(start, count))), before * pairs)
    words = slice_axis(reshape(words, (before, 2 * pairs, after)), 1, 0, shape[axis])
    return words, [key, add(start, count)]


@rule("rng_bit_generator")
def _rng_bit_generator(op: Operation, state: Value) -> list[Value]:
    shape, dtype = result_type = op.results[1].type
    if result_type.size == 0:
        return [state, filling(b"", result_type)]
    if op["rng_algorithm"] != "THREE_FRY":  # `expand_philox` has left it
        raise NoKernelError("it draws too many numbers")
    numbers = [slice_axis(state, 0, i, i + 1) for i in range(state.size)]
    words, numbers = _threefry_words(numbers, shape, width=2 if dtype.itemsize == 8 else 1)
    if dtype.itemsize == 8:
        bits = filling(whole(words).storage, ArrayType(shape, UINT64))
    else:
        bits = convert_integer(reshape(words, shape), unsigned(dtype))
    return [concatenate(numbers, 0), retag(bits, dtype)]
