"""What the vector unit lacks for int32 tiles, from its wrapping products and signed shifts.

The vendor's own logical shift copies the sign, and its division is wrong for large numbers.
"""

from jax_aclnn._npu.codegen.mlir import Tile

THREEFRY_PARITY = 0x1BD11BDA
THREEFRY_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
PHILOX_FACTORS, PHILOX_KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
PHILOX_ROUNDS = 10


def shift_right_logical(x: Tile, count: Tile | int) -> Tile:
    """For a count from 1 to 31."""
    if isinstance(count, int):
        return (x >> count) & (2 ** (32 - count) - 1)
    mask = (count.like(1) << (32 - count)) - 1
    return (x >> count.fill(x.shape)) & mask.fill(x.shape)


def halves(x: Tile) -> tuple[Tile, Tile]:
    """The high and the low 16 bits."""
    return shift_right_logical(x, 16), x & 0xFFFF


def _high_word(x: Tile, factor: int) -> Tile:
    """Of the 64-bit product of two unsigned numbers. No partial sum passes 32 bits."""
    (high, low), (upper, lower) = halves(x), divmod(factor, 2**16)
    carry, middle = halves(high * lower + shift_right_logical(low * lower, 16))
    return high * upper + carry + shift_right_logical(low * upper + middle, 16)


def divide_unsigned(x: Tile, divisor: int) -> Tile:
    """For a divisor from 2 on.

    Granlund and Montgomery, "Division by invariant integers using multiplication", figure 4.1.
    """
    bits = (divisor - 1).bit_length()
    if divisor == 2**bits:
        return shift_right_logical(x, bits)
    estimate = _high_word(x, 2**32 * (2**bits - divisor) // divisor + 1)
    return shift_right_logical(estimate + shift_right_logical(x - estimate, 1), bits - 1)


def divide_signed(x: Tile, divisor: int) -> Tile:
    """Truncates. The least integer is its own absolute value, which is right when unsigned."""
    quotient = divide_unsigned(abs(x), abs(divisor)) * ((x >> 31) | 1)
    return -quotient if divisor < 0 else quotient


def threefry(first: Tile, second: Tile, x: Tile, y: Tile) -> list[Tile]:
    """Four rounds are a loop, since the vendor's compiler takes ten times as long without."""
    keys = first, second, first ^ second ^ THREEFRY_PARITY
    x, y = x + first, y + second
    for group in range(1, 6):
        rotations = THREEFRY_ROTATIONS[(group - 1) % 2]
        packed = x.writer.constant(int.from_bytes(bytes(rotations), "little"), "i32")

        def one_round(bit: Tile, x: Tile, y: Tile, packed: Tile = packed) -> list[Tile]:
            count = (packed >> bit.cast("index_cast", "i32")) & 31
            x += y
            return [x, x ^ ((y << count.fill(y.shape)) | shift_right_logical(y, 32 - count))]

        x, y = x.writer.loop((0, 32, 8), one_round, [x, y])
        x, y = x + keys[group % 3], y + keys[(group + 1) % 3] + group
    return [x, y]


def philox(*operands: Tile) -> list[Tile]:
    """Of two words of key and four of counter."""

    def one_round(number: Tile, *words: Tile) -> list[Tile]:
        keys = [
            key + (number.cast("index_cast", "i32") * step).fill(key.shape)
            for key, step in zip(operands[:2], PHILOX_KEY_STEPS, strict=True)
        ]
        (low_0, high_0), (low_2, high_2) = (
            (word * factor, _high_word(word, factor))
            for word, factor in zip(words[::2], PHILOX_FACTORS, strict=True)
        )
        return [high_2 ^ words[1] ^ keys[0], low_2, high_0 ^ words[3] ^ keys[1], low_0]

    return operands[0].writer.loop((0, PHILOX_ROUNDS, 1), one_round, operands[2:])
