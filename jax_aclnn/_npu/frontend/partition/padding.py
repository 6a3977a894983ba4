"""Spare the partitioner the paddings on which it aborts the process, or goes wrong.

Those are rare ones: a window over a dilated axis, except that of a plain transposed convolution; a
window whose padding is as long as the axis; a `pad` that crops between two elements, or more than
there is; and an empty result. Each is written as a plain `pad` and a `slice`, or as a constant.
"""

from typing import Any

import numpy as np
from jax.extend.mlir import ir

from jax_aclnn._npu.frontend.partition.editing import constant_before, find, insert_before, replace
from jax_aclnn._npu.ir.attributes import by_name, read_attribute, read_type, write_attribute

_DILATIONS = {"stablehlo.convolution": "lhs_dilation", "stablehlo.reduce_window": "base_dilations"}
_WIDTHS = "edge_padding_low", "edge_padding_high", "interior_padding"


def simplify_padding(module: ir.Module) -> None:
    for op in find(module, _DILATIONS):
        if any(0 in result.type.shape for result in op.results):
            replace(op, [_zeros(op, *read_type(result.type)) for result in op.results])
        else:
            _pad_beforehand(op)
    for op in find(module, ("stablehlo.pad",)):
        x, value = op.operands
        lows, highs, gaps = (np.array([*op.attributes[name]], int) for name in _WIDTHS)
        crops_all = np.minimum(lows, highs) <= -_dilated(x, gaps)
        if np.any(crops_all | (lows < 0) & (lows % (gaps + 1) != 0)):
            replace(op, [_pad_and_slice(op, x, value, lows, highs, gaps)])


def _zeros(op: Any, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    return constant_before(op, np.zeros(shape, dtype))


def _pad_beforehand(op: Any) -> None:
    attributes = {name: read_attribute(each) for name, each in by_name(op.attributes).items()}
    shape, dtype = read_type(op.operands[0].type)
    numbers = attributes.get("dimension_numbers")
    axes = list(numbers["input_spatial_dimensions"] if numbers else range(len(shape)))
    dilations = np.array(attributes.get(_DILATIONS[op.name], [1] * len(axes)), int)
    padding = np.reshape(attributes.get("padding", [(0, 0)] * len(axes)), (-1, 2)).astype(int)
    steps = np.maximum(attributes.get("window_strides", 1), attributes.get("rhs_dilation", 1))
    is_transposed_convolution = bool(numbers) & (steps == 1) & (padding[:, 0] >= 0)
    is_long = padding.max(axis=1, initial=0) >= np.array(shape, int)[axes]
    if not np.any((dilations > 1) & ~is_transposed_convolution | is_long):
        return
    values = [_zeros(op, (), dtype)] if numbers else list(op.operands)[len(op.results) :]
    widths = np.zeros((3, len(shape)), int)
    widths[:, axes] = *padding.T, dilations - 1
    for i, value in enumerate(values):
        op.operands[i] = _pad_and_slice(op, op.operands[i], value, *widths)
    for name in attributes.keys() & {"padding", _DILATIONS[op.name]}:
        del op.attributes[name]


def _dilated(x: Any, gaps: np.ndarray) -> np.ndarray:
    return np.maximum(np.array(x.type.shape, int) * (gaps + 1) - gaps, 0)


def _pad_and_slice(
    op: Any, x: Any, value: Any, lows: np.ndarray, highs: np.ndarray, gaps: np.ndarray
) -> Any:
    def add(name: str, operands: list[Any], shape: np.ndarray, **lists: np.ndarray) -> Any:
        result = ir.RankedTensorType.get(shape.tolist(), x.type.element_type)
        attributes = {key: write_attribute(key, (*each.tolist(),)) for key, each in lists.items()}
        return insert_before(op, f"stablehlo.{name}", operands, [result], attributes)[0]

    before, after, sizes = np.maximum(lows, 0), np.maximum(highs, 0), _dilated(x, gaps)
    widths = dict(zip(_WIDTHS, (before, after, gaps), strict=True))
    padded = add("pad", [x, value], before + sizes + after, **widths)
    start, shape = before - lows, lows + sizes + highs
    bounds = {"start_indices": start, "limit_indices": start + shape, "strides": gaps * 0 + 1}
    return add("slice", [padded], shape, **bounds)
