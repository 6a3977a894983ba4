"""One rule for each elementwise operation that a generated kernel can do.

Floats are computed in float32 and integers in int32, and each result is then rounded or wrapped to
its dtype. So a kernel computes what the separate launches would. A half-precision value that is
only moved stays 16 bits, which keeps even a NaN's.
"""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_aclnn._npu.codegen import functions, integers
from jax_aclnn._npu.codegen.functions import bits_of, from_bits
from jax_aclnn._npu.codegen.mlir import Tile, where
from jax_aclnn._npu.ir import dtypes
from jax_aclnn._npu.ir.constants import number_of
from jax_aclnn._npu.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, UINT32, is_float
from jax_aclnn._npu.ir.graph import Operation
from jax_aclnn._npu.ir.nests import Node

# The vector unit has no 64-bit arithmetic.
DTYPES = frozenset(dtype for dtype in dtypes.SUPPORTED if dtype.itemsize <= 4)

_FLOAT_ELEMENTS = {FLOAT16: "f16", BFLOAT16: "bf16", FLOAT32: "f32"}
_LOWEST = -(2**31)


def stored_element(dtype: np.dtype) -> str:
    return _FLOAT_ELEMENTS.get(dtype) or f"i{dtypes.bit_width(dtype)}"


def from_memory(x: Tile, dtype: np.dtype) -> Tile:
    if dtype == BOOL:
        return x.cast("sitofp", "f16").cast("extf", "f32").differs(0)
    if dtype.itemsize == 4:
        return x
    if is_float(dtype):
        return x.cast("bitcast", "i16")
    # The vendor's compiler extends the sign of 16 bits even when it is told not to.
    return _wrap(x.cast("extsi", "i32"), dtype) if dtype.kind == "u" else x.cast("extsi", "i32")


def to_memory(x: Tile, dtype: np.dtype) -> Tile:
    if dtype.itemsize == 4:
        return x
    if dtype.itemsize == 1 and dtype != BOOL:
        # The direct way transposes the tile twice.
        x = _wrap(x, np.dtype(np.int8)) if dtype.kind == "u" else x
        return x.cast("sitofp", "f32").cast("truncf", "f16").cast("fptosi", "i8")
    names = {"i1": "extui", "i16": "bitcast", "i32": "trunci", "f32": "truncf"}
    return x.cast(names[x.element], stored_element(dtype))


def widen(x: Tile, dtype: np.dtype) -> Tile:
    """Ready for arithmetic."""
    return to_memory(x, dtype).cast("extf", "f32") if x.element == "i16" else x


def _wrap(x: Tile, dtype: np.dtype) -> Tile:
    unused = 32 - dtypes.bit_width(dtype)
    if not unused:
        return x
    return x & (2 ** (32 - unused) - 1) if dtype.kind == "u" else (x << unused) >> unused


def narrow(x: Tile, dtype: np.dtype) -> Tile:
    """What is left of ``x`` in ``dtype``."""
    if dtype == BOOL or dtype.itemsize == 4 or x.element == "i16":
        return x
    if not is_float(dtype):
        return _wrap(x, dtype)
    # CANN 8.5 drops a cast that is undone at once. The detour hides that, and costs nothing.
    bits = from_memory(to_memory(x, dtype), dtype)
    return bits | bits


class Rule(NamedTuple):
    """``function`` takes the node, the dtype of its last operand, and the operands.

    Attributes:
        kinds: Which of floats, integers and bools the last operand may be, by their initials.
        cost: About how many vector instructions it takes.
        needs_narrowing: Whether the result may not fit its dtype.
        is_inexact: Whether an aclnn kernel may round it otherwise.
        takes_bits: Whether it gets half precision as it is, and not widened.
    """

    function: Callable[..., Tile]
    kinds: str
    cost: int = 1
    needs_narrowing: bool = True
    is_inexact: bool = False
    takes_bits: bool = False


def _plain(function: Callable[..., Tile], kinds: str, cost: int = 1, **options: bool) -> Rule:
    return Rule(lambda node, dtype, *operands: function(*operands), kinds, cost, **options)


def _function(function: Callable[..., Tile], cost: int) -> Rule:
    return _plain(function, "f", cost, is_inexact=True)


def _exact(function: Callable[..., Tile], kinds: str, cost: int = 1) -> Rule:
    return _plain(function, kinds, cost, needs_narrowing=False)


def _as_ordered(x: Tile, dtype: np.dtype) -> Tile:
    """Its order is that of ``dtype``. For uint32 this is its own inverse."""
    return x + _LOWEST if dtype == UINT32 else where(x, 1, 0) if dtype == BOOL else x


def _in_total_order(x: Tile) -> Tile:
    bits = bits_of(x)
    return bits ^ ((bits >> 31) & (2**31 - 1))


def _extreme(name: str, dtype: np.dtype, x: Tile, y: Tile) -> Tile:
    if dtype == BOOL:
        return x | y if name == "maximum" else x & y
    return _as_ordered(getattr(_as_ordered(x, dtype), name)(_as_ordered(y, dtype)), dtype)


def _maximum_or_minimum(node: Node, dtype: np.dtype, x: Tile, y: Tile) -> Tile:
    return _extreme(node.name, dtype, x, y)


def _clamp(node: Node, dtype: np.dtype, low: Tile, x: Tile, high: Tile) -> Tile:
    return _extreme("minimum", dtype, _extreme("maximum", dtype, x, low), high)


_COMPARISONS: dict[str, Callable[[Tile, Tile], Tile]] = {
    "EQ": Tile.equals, "NE": Tile.differs, "LT": operator.lt, "LE": operator.le,
    "GT": operator.gt, "GE": operator.ge,
}  # fmt: skip


def _compare(node: Node, dtype: np.dtype, *operands: Tile) -> Tile:
    direction, is_total = node.attribute
    keys = (_in_total_order(x) if is_total else _as_ordered(x, dtype) for x in operands)
    return _COMPARISONS[direction](*keys)


def _select(node: Node, dtype: np.dtype, condition: Tile, *choices: Tile) -> Tile:
    if any(x.element == "i16" for x in choices):
        choices = tuple(x if x.element == "i16" else narrow(x, dtype) for x in choices)
    return where(condition, choices[0], choices[1])


def _sign(x: Tile) -> Tile:
    return where(x < 0, -1, where(x > 0, 1, x))


def _quotient(node: Node, dtype: np.dtype, x: Tile) -> Tile:
    divide = integers.divide_unsigned if dtype.kind == "u" else integers.divide_signed
    return divide(x, node.attribute)


def _remainder(node: Node, dtype: np.dtype, x: Tile) -> Tile:
    return x - _quotient(node, dtype, x) * node.attribute


def _shift(node: Node, dtype: np.dtype, x: Tile) -> Tile:
    count, width = node.attribute, dtypes.bit_width(dtype)
    if node.name == "shift_right_arithmetic":
        return _wrap(x, dtypes.signed(dtype)) >> min(count, width - 1)
    if not 0 < count < width:
        # CANN 8.5 refuses to narrow a constant to 8 bits, so the 0 is computed.
        return x << 16 << 16 if count else x
    if node.name == "shift_left":
        return x << count
    return (x >> count) & (2 ** (width - count) - 1)


def _to_integer(x: Tile, dtype: np.dtype) -> Tile:
    """Saturates and makes NaN 0, as XLA does."""
    low, high = dtypes.value_range(dtype)
    too_large = np.float32(high + 1)
    inside = where(x.equals(x), x.maximum(low).minimum(np.nextafter(too_large, np.float32(0))), 0)
    if dtype == UINT32:
        inside = where(inside < 2**31, inside, inside + -(2**32))
    result = inside.cast("fptosi", "i32")
    return result if dtype.itemsize < 4 else where(x >= float(too_large), high, result)


def _convert(node: Node, dtype: np.dtype, x: Tile) -> Tile:
    if node.dtype == dtype:
        return x
    if node.dtype == BOOL:
        return x.differs(0)
    if dtype == BOOL:
        return where(x, 1, 0, "f32" if is_float(node.dtype) else "i32")
    if not is_float(node.dtype):
        return _to_integer(x, node.dtype) if is_float(dtype) else x
    if dtype == UINT32:  # Each half is exact, so only the sum rounds.
        high, low = integers.halves(x)
        return high.cast("sitofp", "f32") * 2**16 + low.cast("sitofp", "f32")
    return x if is_float(dtype) else x.cast("sitofp", "f32")


def _bitcast_convert(node: Node, dtype: np.dtype, x: Tile) -> Tile:
    if not (is_float(dtype) or is_float(node.dtype)) or dtype == node.dtype:
        return x
    if dtype.itemsize == 4:
        return x.cast("bitcast", stored_element(node.dtype))
    if not is_float(dtype):
        return to_memory(x, dtype)
    bits = x if x.element == "i16" else narrow(x, dtype)
    return bits if is_float(node.dtype) else from_memory(bits, node.dtype)


def _reduce_precision(node: Node, dtype: np.dtype, x: Tile) -> Tile:
    """Rounds the bits to even, then takes what the exponent cannot hold to infinity or to 0."""
    (exponent_bits, mantissa_bits), result = node.attribute, x
    if (dropped := 23 - mantissa_bits) > 0:
        bits = bits_of(x)
        bits = (bits + (2 ** (dropped - 1) - 1) + ((bits >> dropped) & 1)) & -(2**dropped)
        result = where(x.equals(x), from_bits(bits), x)
    if exponent_bits < jnp.finfo(dtype).nexp:
        bias = 2 ** (exponent_bits - 1) - 1
        result = where(abs(result) >= 2.0 ** (bias + 1), result * math.inf, result)
        result = where(abs(result) < 2.0 ** (1 - bias), result * 0, result)
    return result


def _cipher(function: Callable[..., list[Tile]], cost: int) -> Rule:
    """Each word of its result is a node, with its share of the ``cost``."""

    def word(node: Node, dtype: np.dtype, *operands: Tile) -> Tile:
        return operands[0].writer.once(function, *operands)[node.attribute]

    return Rule(word, "i", cost)


def _power(node: Node, dtype: np.dtype, exponent: Tile) -> Tile:
    return functions.power_of(node.attribute, exponent)


RULES: dict[str, Rule] = {
    "add": _plain(operator.add, "fi"),
    "subtract": _plain(operator.sub, "fi"),
    "multiply": _plain(operator.mul, "fi"),
    "divide": _function(operator.truediv, 2),
    "quotient": Rule(_quotient, "i", 30, needs_narrowing=False),
    "remainder": Rule(_remainder, "i", 32, needs_narrowing=False),
    "fma": _plain(lambda x, y, z: x * y + z, "f", 2),
    "negate": _plain(operator.neg, "fi"),
    "abs": _plain(abs, "fi"),
    "sign": _exact(_sign, "fi", 4),
    "floor": _exact(lambda x: x.apply("math.floor"), "f"),
    "ceil": _exact(lambda x: x.apply("math.ceil"), "f"),
    "round_nearest_even": _exact(functions.round_to_even, "f", 7),
    "round_nearest_afz": _exact(functions.round_away_from_zero, "f", 5),
    "is_finite": _exact(lambda x: abs(x) < math.inf, "f", 2),
    "and": _exact(operator.and_, "ib"),
    "or": _exact(operator.or_, "ib"),
    "xor": _exact(operator.xor, "ib", 3),
    "not": _plain(operator.invert, "ib"),
    "select": Rule(_select, "fib", needs_narrowing=False, takes_bits=True),
    "maximum": Rule(_maximum_or_minimum, "fib", needs_narrowing=False),
    "minimum": Rule(_maximum_or_minimum, "fib", needs_narrowing=False),
    "clamp": Rule(_clamp, "fib", 2, needs_narrowing=False),
    "compare": Rule(_compare, "fib", needs_narrowing=False),
    "shift_left": Rule(_shift, "i"),
    "shift_right_logical": Rule(_shift, "i", 2),
    "shift_right_arithmetic": Rule(_shift, "i"),
    "convert": Rule(_convert, "fib"),
    "bitcast_convert": Rule(_bitcast_convert, "fi", takes_bits=True),
    "reduce_precision": Rule(_reduce_precision, "f", 8),
    "threefry2x32": _cipher(integers.threefry, 50),
    "philox4x32": _cipher(integers.philox, 50),
    "power": Rule(_power, "f", 5, is_inexact=True),
    "exponential": _function(functions.exp, 2),
    "log": _function(functions.log, 2),
    "log2": _function(lambda x: functions.log(x) / math.log(2), 4),
    "sqrt": _function(functions.sqrt, 2),
    "rsqrt": _function(functions.rsqrt, 4),
    "logistic": _function(functions.logistic, 6),
    "tanh": _function(functions.tanh, 20),
    "exponential_minus_one": _function(functions.expm1, 16),
    "log_plus_one": _function(functions.log1p, 24),
    "erfc": _function(functions.erfc, 36),
    "erf": _function(functions.erf, 50),
    "erf_inv": _function(functions.erf_inv, 60),
}


def apply(node: Node, dtype: np.dtype, operands: Sequence[Tile]) -> Tile:
    """``dtype`` is that of the last operand."""
    rule = RULES[node.name]
    x = rule.function(node, dtype, *operands)
    return narrow(x, node.dtype) if rule.needs_narrowing else x


class Description(NamedTuple):
    """A node's ``name`` and ``attribute``, and the positions of the operands that it takes."""

    name: str
    positions: Sequence[int]
    attribute: Hashable = None


def describe(op: Operation) -> Description | None:
    """None if it has no rule."""
    if op.name not in RULES or not (op.is_elementwise or op.traits.is_cipher):
        return None
    dtype, positions = op.operands[-1].type.dtype, range(len(op.operands))
    kind = "f" if is_float(dtype) else "b" if dtype == BOOL else "i"
    name = "quotient" if (op.name, kind) == ("divide", "i") else op.name
    if kind not in RULES[name].kinds:
        return None
    if any(var.type.dtype not in DTYPES for var in (*op.operands, *op.results)):
        return None
    match name:
        case "compare":
            is_total = kind == "f" and op.attributes.get("compare_type") == "TOTALORDER"
            return Description(name, positions, (op["comparison_direction"], is_total))
        case "reduce_precision":
            return Description(name, positions, (op["exponent_bits"], op["mantissa_bits"]))
        case "shift_left" | "shift_right_logical" | "shift_right_arithmetic":
            # A shift by an array would be a scalar loop.
            if (count := number_of(op.operands[1])) is None:
                return None
            return Description(name, [0], count if 0 <= count < 32 else 32)
        case "quotient" | "remainder":
            divisor = number_of(op.operands[1]) or 0
            return Description(name, [0], divisor) if abs(divisor) > 1 else None
        case "power":
            # Through a logarithm, 2**3 would not be 8. A rate of decay has no such expectations.
            base = number_of(op.operands[0]) or 0
            return Description(name, [1], base) if 0.5 < base < 1 else None
    return Description(name, positions)


def as_operation(node: Node) -> tuple[str, dict[str, Any], int | None]:
    """The inverse of `describe`: a name, attributes, and which operand the node's attribute is."""
    if node.name == "compare":
        direction, is_total = node.attribute
        kind = "TOTALORDER" if is_total else ""
        return node.name, {"comparison_direction": direction, "compare_type": kind}, None
    if node.name == "reduce_precision":
        exponent_bits, mantissa_bits = node.attribute
        return node.name, {"exponent_bits": exponent_bits, "mantissa_bits": mantissa_bits}, None
    position = None if node.attribute is None else int(node.name != "power")
    return "divide" if node.name == "quotient" else node.name, {}, position
