"""What the vendor's wrappers do with a matrix before the matrix unit gets it."""

import math
from collections.abc import Sequence

import numpy as np

from jax_aclnn._npu.ir.dtypes import FLOAT32
from jax_aclnn._npu.ir.program import Tensor
from jax_aclnn._npu.select.values import Value
from jax_aclnn._npu.target import cann_release

# The matrix unit reads rows as they lie if they have a length in this range, or a shorter one that
# is a multiple of 16.
SHORTEST_ROW, LONGEST_ROW = 128, 65_535
# Contractions from these lengths on are shared among the cores, or done by one in steps.
_SHARED_DEPTH, _STEPPED_DEPTH = 15_000, 27_392
_HALF_OF_THE_CORES = 12


def _is_row_major(axes: Sequence[tuple[int, int]]) -> bool:
    spans = (math.prod(size for size, _ in axes[i + 1 :]) for i in range(len(axes)))
    return all(size == 1 or step == span for (size, step), span in zip(axes, spans, strict=True))


def is_dense(x: Tensor | Value) -> bool:
    return _is_row_major(list(zip(x.shape, x.strides, strict=False)))


def is_transposed(x: Tensor | Value) -> bool:
    """Whether it is dense but for its last two axes, which are swapped."""
    axes = list(zip(x.shape, x.strides, strict=False))
    return not is_dense(x) and _is_row_major(axes[:-2] + axes[:-3:-1])


def is_repacked(lhs: Tensor | Value, rhs: Tensor | Value, result: np.dtype) -> bool:
    """Whether a product of two matrices first copies them into the matrix unit's own format."""
    (rows, depth), columns = lhs.shape, rhs.shape[1]
    if lhs.dtype == FLOAT32 or (result == FLOAT32 and cann_release() >= (9, 1)):
        return False
    lengths = (x.shape[0 if is_transposed(x) else 1] for x in (lhs, rhs))
    fits = all(n <= LONGEST_ROW and (n >= SHORTEST_ROW or n % 16 == 0) for n in lengths)
    is_tiny = depth == 1 or max(rows, columns) * depth <= LONGEST_ROW
    is_shared = depth >= _SHARED_DEPTH and (rows // 128) * (columns // 128) < _HALF_OF_THE_CORES
    is_shared &= is_transposed(lhs) or not is_transposed(rhs)
    is_stepped = depth >= max(_STEPPED_DEPTH, 2 * rows, 2 * columns)
    return not (fits or is_tiny or is_shared or is_stepped)
