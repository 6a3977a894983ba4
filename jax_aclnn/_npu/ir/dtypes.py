"""The platform's dtypes, and small facts about them."""

from typing import Any

import jax.numpy as jnp
import numpy as np

BOOL, INT32, INT64, UINT32, UINT64 = map(np.dtype, ("bool", "int32", "int64", "uint32", "uint64"))
FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = map(jnp.dtype, ("float16", "bfloat16", "float32", "float64"))

INTEGERS = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
INT8, HALVES = INTEGERS[0], (FLOAT16, BFLOAT16)
FLOATS = (*HALVES, FLOAT32)
COMPLEX64, COMPLEX128 = np.dtype("complex64"), np.dtype("complex128")
# The AI Core computes in these.
SUPPORTED = (BOOL, *INTEGERS, *FLOATS)


def is_float(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def is_integer(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.integer)


def is_small(dtype: np.dtype) -> bool:
    """An integer of under 8 bits, or a float of up to 8. It takes a byte."""
    return dtype.itemsize == 1 and dtype not in SUPPORTED


def as_stored(array: np.ndarray) -> np.ndarray:
    """With the bytes that the device holds. Those of a small integer are its value as an int8."""
    return array.astype(INT8) if is_small(array.dtype) and is_integer(array.dtype) else array


def bit_width(dtype: np.dtype) -> int:
    if not is_small(dtype):
        return 8 * dtype.itemsize
    return (jnp.finfo if is_float(dtype) else jnp.iinfo)(dtype).bits


def signed(dtype: np.dtype) -> np.dtype:
    """The signed integer of the same width."""
    return np.dtype(f"i{dtype.itemsize}")


def unsigned(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{dtype.itemsize}")


def fits_register(dtype: np.dtype) -> bool:
    """A register is an int64."""
    return dtype.kind in "biu" and dtype != UINT64


def movable(dtype: np.dtype) -> np.dtype:
    """A dtype of the same width that every kernel which only moves elements takes."""
    if dtype == BOOL or dtype in FLOATS:
        return dtype
    return FLOAT16 if dtype.itemsize == 2 else signed(dtype)


def value_range(dtype: np.dtype) -> tuple[Any, Any]:
    """The least and the greatest value."""
    if is_integer(dtype):
        return int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
    return (False, True) if dtype == BOOL else (-np.inf, np.inf)


def identity_of(combiner: str | None, dtype: np.dtype) -> Any:
    """The neutral element of a reduction that has a kernel, and None for any other."""
    lowest, highest = value_range(dtype)
    others = {"and": True, "or": False} if dtype == BOOL else {"add": 0, "multiply": 1}
    return ({"maximum": lowest, "minimum": highest} | others).get(combiner or "")
