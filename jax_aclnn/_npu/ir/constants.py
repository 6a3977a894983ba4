"""Evaluates operations on constants, in NumPy. The results are exact, or correctly rounded."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jax_aclnn._npu.ir import dtypes
from jax_aclnn._npu.ir.graph import Operation, Var, combiner_name

# Constants are computed while compiling up to this many elements, and on the device beyond.
MOST_FOLDED = 4096
# NumPy broadcasts no more.
MOST_AXES = 32

COMPARISONS = {
    "EQ": "equal", "NE": "not_equal", "LT": "less", "LE": "less_equal", "GT": "greater",
    "GE": "greater_equal",
}  # fmt: skip


def _divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Integers truncate, and a zero divisor gives -1."""
    if x.dtype.kind not in "iu":
        return x / y
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, y)) // y)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in COMPARISONS.values()},
    "add": np.add, "subtract": np.subtract, "multiply": np.multiply, "divide": _divide,
    "remainder": lambda x, y: np.where((y == 0) & (x.dtype.kind in "iu"), x, np.fmod(x, y)),
    "negate": np.negative, "abs": np.abs, "sqrt": np.sqrt, "floor": np.floor, "ceil": np.ceil,
    "maximum": np.maximum, "minimum": np.minimum, "select": np.where,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
}  # fmt: skip
# Of floats, computed in float64.
_ROUNDED: dict[str, Callable[..., Any]] = {
    "power": np.power, "rsqrt": lambda x: 1 / np.sqrt(x), "exponential": np.exp, "log": np.log,
    "sine": np.sin, "cosine": np.cos,
}  # fmt: skip


def distinct(array: np.ndarray) -> np.ndarray:
    """With size 1 along each broadcast axis."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


def as_one_number_if_it_is(array: np.ndarray) -> np.ndarray:
    """A mask that is all true then selects nothing."""
    elements = distinct(array)
    if not 1 < elements.size <= MOST_FOLDED:
        return array
    first = elements[(0,) * elements.ndim]
    is_uniform = elements.tobytes() == first.tobytes() * elements.size
    return np.broadcast_to(first, array.shape) if is_uniform else array


def convert(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A float that becomes an integer saturates, and NaN gives 0, as in XLA."""
    if dtype.kind not in "iu" or array.dtype.kind in "biu":
        return array.astype(dtype)
    low, high = dtypes.value_range(dtype)
    wide = np.nan_to_num(array.astype(np.float64)).clip(low)
    return np.where(wide >= high, dtype.type(high), wide.astype(dtype))


def _broadcast(op: Operation, x: np.ndarray) -> np.ndarray:
    strides = dict(zip(op["broadcast_dimensions"], x.strides, strict=True))
    sizes = dict(zip(op["broadcast_dimensions"], x.shape, strict=True))
    steps = [strides[axis] if sizes.get(axis, 1) > 1 else 0 for axis in range(len(op.type.shape))]
    # As bytes, since the function does not know bfloat16.
    raw = np.lib.stride_tricks.as_strided(x.view(f"V{x.itemsize}"), op.type.shape, steps)
    return raw.view(x.dtype)


def _reshape(op: Operation, x: np.ndarray) -> np.ndarray | None:
    if distinct(x).size == 1:
        return np.broadcast_to(x.flat[0], op.type.shape)
    return x.reshape(op.type.shape) if x.size <= MOST_FOLDED or x.flags.c_contiguous else None


def _slice(op: Operation, x: np.ndarray) -> np.ndarray:
    return np.asarray(x[tuple(map(slice, op["start_indices"], op["limit_indices"], op["strides"]))])


def _iota(op: Operation) -> np.ndarray | None:
    (shape, dtype), axis = op.type, op["iota_dimension"]
    if shape[axis] > MOST_FOLDED:
        return None
    counts = np.arange(shape[axis]).astype(dtype).reshape(-1, *[1] * (len(shape) - axis - 1))
    return np.broadcast_to(counts, shape)


def _concatenate(op: Operation, *pieces: np.ndarray) -> np.ndarray | None:
    return np.concatenate(pieces, op["dimension"]) if op.type.size <= MOST_FOLDED else None


def _dynamic_slice(op: Operation, x: np.ndarray, *starts: np.ndarray) -> np.ndarray:
    bounds = zip(starts, x.shape, op.type.shape, strict=True)
    firsts = [min(max(int(start), 0), length - size) for start, length, size in bounds]
    return np.asarray(x[tuple(slice(i, i + n) for i, n in zip(firsts, op.type.shape, strict=True))])


_REARRANGEMENTS: dict[str, Callable[..., np.ndarray | None]] = {
    "constant": lambda op: op["value"],
    "iota": _iota,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "transpose": lambda op, x: x.transpose(op["permutation"]),
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "reverse": lambda op, x: np.asarray(np.flip(x, op["dimensions"])),
    "concatenate": _concatenate,
}


def elementwise_function(op: Operation) -> Callable[..., Any] | None:
    if op.name == "convert":
        return lambda x: convert(x, op.type.dtype)
    if op.name == "compare" and op.attributes.get("compare_type") != "TOTALORDER":
        return FUNCTIONS[COMPARISONS[op["comparison_direction"]]]
    if op.name == "shift_right_logical":  # as where a key is made
        bits = f"u{op.type.dtype.itemsize}"
        return lambda x, count: (x.view(bits) >> count.view(bits)).view(x.dtype)
    if op.name in _ROUNDED and dtypes.is_float(op.type.dtype):
        return lambda *operands: _ROUNDED[op.name](*(x.astype(np.float64) for x in operands))
    return FUNCTIONS.get(op.name)


def evaluate(op: Operation, operands: Sequence[np.ndarray]) -> np.ndarray | None:
    """Its one result, or None if that is too large or the operation is not known here."""
    if len(op.type.shape) > MOST_AXES:
        return None
    if op.name in _REARRANGEMENTS:
        return _REARRANGEMENTS[op.name](op, *operands)
    function, operands = elementwise_function(op), list(map(distinct, operands))
    # NumPy has its own arithmetic for these.
    types = (var.type.dtype for var in (*op.operands, *op.results))
    if not function or any(dtype.kind == "c" or dtypes.is_small(dtype) for dtype in types):
        return None
    if np.broadcast(*operands).size > MOST_FOLDED:
        return None
    with np.errstate(all="ignore"):
        return np.broadcast_to(np.asarray(function(*operands), op.type.dtype), op.type.shape)


def value_of(var: Var) -> np.ndarray | None:
    """The elements of a constant, of a short iota, or of a view of either."""
    views = []
    while (op := var.producer) and op.traits.is_view:
        views.append(op)
        [var] = op.operands
    value = evaluate(op, []) if op and op.name in ("constant", "iota") else None
    while views and value is not None:
        value = evaluate(views.pop(), [value])
    return value


def number_of(var: Var) -> Any:
    """The Python number that all its elements are, or None if that is not known."""
    while var.producer and var.producer.traits.is_view:
        [var] = var.producer.operands
    if not (op := var.made_by("constant")):
        return None
    value = distinct(op["value"])
    return value.item() if value.size == 1 else None


def plain_combiner(op: Operation) -> str | None:
    """The name of its combiner, if it is a `reduce` that starts from the neutral element."""
    combiner = combiner_name(op.regions[0]) if op.name == "reduce" else None
    identity = dtypes.identity_of(combiner, op.type.dtype) if combiner else None
    return combiner if identity is not None and number_of(op.operands[1]) == identity else None
