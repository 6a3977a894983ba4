"""Computes with integers of under 8 bits as int8, and with floats of up to 8 bits as float32.

Each element takes a byte, so whatever only moves elements takes these types as they are. The byte
of an integer is its value as an int8.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._npu.ir import dtypes
from jax_aclnn._npu.ir.constants import distinct, value_of
from jax_aclnn._npu.ir.dtypes import BFLOAT16, FLOAT32, INT8, is_small
from jax_aclnn._npu.ir.graph import Operation, Var
from jax_aclnn._npu.passes.rewriter import Rewriter

_FLOAT32_MANTISSA, _FLOAT32_BIAS = 23, 127
_UINT8 = dtypes.unsigned(INT8)


def widen_small_types(graph: Rewriter) -> None:
    for op in graph.operations():
        is_kept = op.traits.passes_operands_on or op.regions
        if not is_kept and any(is_small(var.type.dtype) for var in (*op.operands, *op.results)):
            rewrite = _bitcast if op.name == "bitcast_convert" else _compute
            graph.replace_operation(op, rewrite(graph, op))


def _reinterpret(graph: Rewriter, var: Var, dtype: np.dtype) -> Var:
    if op := (var := graph.current(var)).made_by("reinterpret"):
        [var] = op.operands
    if var.type.dtype == dtype:
        return var
    return graph.add("reinterpret", [var], [var.type._replace(dtype=dtype)])[0]


def _wide_dtype(dtype: np.dtype) -> np.dtype:
    return dtype if not is_small(dtype) else FLOAT32 if dtypes.is_float(dtype) else INT8


def _widened(graph: Rewriter, var: Var) -> Var:
    if not is_small(dtype := var.type.dtype):
        return var
    if (value := value_of(var)) is not None:
        return graph.constant(
            np.broadcast_to(distinct(value).astype(_wide_dtype(dtype)), value.shape)
        )
    if dtypes.is_float(dtype):
        return graph.call(_decode, _reinterpret(graph, var, _UINT8), dtype=dtype)[0]
    return _reinterpret(graph, var, INT8)


def _compute(graph: Rewriter, op: Operation) -> list[Var]:
    operands, attributes = [_widened(graph, var) for var in op.operands], dict(op.attributes)
    types = [var.type._replace(dtype=_wide_dtype(var.type.dtype)) for var in op.results]
    if attributes.get("compare_type") == "UNSIGNED":
        attributes["compare_type"] = "SIGNED"
    if op.name == "dot_general" and all(x.type.dtype.itemsize == 1 for x in op.operands):
        # bfloat16 holds them all, and the matrix unit is much faster in it.
        operands = [graph.convert(x, BFLOAT16) if x.type.dtype == FLOAT32 else x for x in operands]
    if op.name in _OF_BITS:
        results = graph.call(_OF_BITS[op.name], *operands, bits=dtypes.bit_width(op.type.dtype))
    elif op.name == "convert":
        results = [graph.convert(operands[0], types[0].dtype)]
    else:
        results = graph.add(op.name, operands, types, **attributes)
    saturates = op.name == "convert" and dtypes.is_float(op.operands[0].type.dtype)
    for i, dtype in enumerate(var.type.dtype for var in op.results):
        if is_small(dtype):
            narrow = _encode if dtypes.is_float(dtype) else _saturate if saturates else _wrap
            results[i] = _reinterpret(graph, graph.call(narrow, results[i], dtype=dtype)[0], dtype)
    return results


def _saturate(x: Array, dtype: np.dtype) -> Array:
    return jnp.clip(x, *map(np.int8, dtypes.value_range(dtype)))


def _wrap(x: Array, dtype: np.dtype) -> Array:
    lowest, highest = dtypes.value_range(dtype)
    return ((x - lowest) & (highest - lowest)) + lowest if lowest else x & highest


def _unsigned(x: Array, bits: int) -> Array:
    return x & (2**bits - 1)


# The operations that must know how many bits there are.
_OF_BITS: dict[str, Callable[..., Array]] = {
    "shift_right_logical": lambda x, y, bits: lax.shift_right_logical(_unsigned(x, bits), y),
    "shift_right_arithmetic": lambda x, y, bits: (x << (8 - bits) >> (8 - bits)) >> y,
    "popcnt": lambda x, bits: lax.population_count(_unsigned(x, bits)),
    "count_leading_zeros": lambda x, bits: lax.clz(_unsigned(x, bits)) - (8 - bits),
}


def _bitcast(graph: Rewriter, op: Operation) -> list[Var]:
    [x], dtype = op.operands, op.type.dtype
    widths = dtypes.bit_width(x.type.dtype), dtypes.bit_width(dtype)
    x = _reinterpret(graph, x, _UINT8) if x.type.dtype.itemsize == 1 else x
    [x] = graph.call(_regroup_bits, x, widths=widths)
    if is_small(dtype) and not dtypes.is_float(dtype):
        [x] = graph.call(_wrap, _reinterpret(graph, x, INT8), dtype=dtype)
    return [graph.reshape(_reinterpret(graph, x, dtype), op.type.shape)]


def _regroup_bits(x: Array, widths: tuple[int, int]) -> Array:
    """Unsigned integers with the same bits, the lowest first, in the second width."""
    (old, new), rows = widths, x.shape[:-1]
    if old > new:
        x = lax.bitcast_convert_type(x, jnp.uint8)
        return x[..., None] >> np.arange(0, min(old, 8), new, dtype=np.uint8) & (2**new - 1)
    x = _unsigned(x, old)
    if old < min(new, 8):
        shifts = np.arange(0, min(new, 8), old, dtype=np.uint8)
        x = (x.reshape(*rows, -1, len(shifts)) << shifts).sum(-1, jnp.uint8)
    return lax.bitcast_convert_type(x, f"uint{new}") if new > 8 else x


class _Format(NamedTuple):
    """A small float. ``sign`` is its sign bit, or 0. The last three are codes of magnitudes.

    Attributes:
        is_fnuz: Whether the code of -0 is its NaN.
        overflow: What a larger magnitude than the ``largest`` becomes.
    """

    mantissa: int
    bias: int
    sign: int
    is_fnuz: bool
    largest: int
    overflow: int
    nan: int


@functools.cache
def _format_of(dtype: np.dtype) -> _Format:
    info = jnp.finfo(dtype)
    largest, overflow, nan = (
        np.array([info.max, np.inf, np.nan], np.float32).astype(dtype).view(np.uint8)
    )
    sign = 2 ** (info.bits - 1) if info.nexp + info.nmant < info.bits else 0
    is_fnuz = "fnuz" in dtype.name
    bias = 1 - info.minexp if sign else -info.minexp
    return _Format(info.nmant, bias, sign, is_fnuz, int(largest), int(overflow), int(nan))


def _decode(codes: Array, dtype: np.dtype) -> Array:
    mantissa, bias, sign, is_fnuz, largest, overflow, _ = _format_of(dtype)
    codes = codes.astype(jnp.int32)
    magnitude = codes & (sign - 1) if sign else codes
    bits = (magnitude + ((_FLOAT32_BIAS - bias) << mantissa)) * 2 ** (_FLOAT32_MANTISSA - mantissa)
    x = lax.bitcast_convert_type(bits, jnp.float32)
    subnormal = magnitude.astype(jnp.float32) * 2.0 ** (1 - bias - mantissa) if sign else 2.0**-bias
    x = jnp.where(magnitude < 2**mantissa, subnormal, x)
    if is_fnuz:
        x = jnp.where(codes == sign, jnp.nan, x)
    elif overflow > largest:
        x = jnp.where(magnitude > largest, jnp.nan, x)
        x = jnp.where(magnitude == overflow, jnp.inf, x) if np.isinf(dtype.type(np.inf)) else x
    return jnp.where(codes > magnitude, -x, x) if sign else x


def _encode(x: Array, dtype: np.dtype) -> Array:
    """Rounds to the nearest, and to the even one of two."""
    mantissa, bias, sign, is_fnuz, largest, overflow, nan = _format_of(dtype)
    dropped, bits = _FLOAT32_MANTISSA - mantissa, lax.bitcast_convert_type(x, jnp.int32)
    magnitude = jnp.minimum(bits & (2**31 - 1), np.float32(np.inf).view(np.int32))
    is_odd = (magnitude >> dropped) & 1 if mantissa else 1
    codes = (magnitude + (2 ** (dropped - 1) - 1) + is_odd) >> dropped
    codes -= (_FLOAT32_BIAS - bias) << mantissa
    if sign:
        steps = jnp.round(jnp.minimum(abs(x), 1) * 2.0 ** (bias + mantissa - 1)).astype(jnp.int32)
        codes = jnp.where(abs(x) < 2.0 ** (1 - bias), steps, codes)
    codes = jnp.where(codes > largest, overflow, codes)
    is_negative = (bits < 0) & (codes > 0) if is_fnuz else bits < 0
    codes = jnp.where(is_negative, codes | sign, codes)
    return jnp.where(jnp.isnan(x) if sign else ~(x > 0), nan, codes).astype(jnp.uint8)
