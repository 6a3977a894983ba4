"""Cumulative sums, maxima and the like, in time linear in the length."""

import math
from collections.abc import Sequence

from jax_aclnn._kernels import catalogue as kernels
from jax_aclnn._npu.ir.dtypes import FLOAT32, is_float
from jax_aclnn._npu.select import builder
from jax_aclnn._npu.select.bodies import Combine
from jax_aclnn._npu.select.copies import copy_into, reshape
from jax_aclnn._npu.select.rules.conversions import convert
from jax_aclnn._npu.select.rules.elementwise import as_wrapping
from jax_aclnn._npu.select.rules.shapes import reverse
from jax_aclnn._npu.select.values import Value, slice_axis


def cumulative_sum(x: Value, axis: int, is_reversed: bool) -> Value:
    terms = convert(x, FLOAT32) if is_float(x.dtype) else as_wrapping(x)
    lanes = reshape(terms, (math.prod(x.shape[:axis]), x.shape[axis], -1))
    sums = builder.launch(kernels.CUMSUM, lanes, 1, False, is_reversed, out=lanes.type)
    return convert(reshape(sums, x.shape), x.dtype)


def cumulate(
    combine: Combine, operands: Sequence[Value], axis: int, is_reversed: bool = False
) -> list[Value]:
    """Neighbours are combined and cumulated, which gives every second result. The rest follow.

    The vendor's cumulative maximum and product run only on the AI CPU.
    """
    if is_reversed:
        flipped = [reverse(x, [axis]) for x in operands]
        results = cumulate(lambda later, earlier: combine(earlier, later), flipped, axis)
        return [reverse(x, [axis]) for x in results]
    if (length := operands[0].shape[axis]) == 1:
        return list(operands)

    def part(arrays: Sequence[Value], *bounds: int) -> list[Value]:
        return [slice_axis(x, axis, *bounds) for x in arrays]

    pairs = combine(part(operands, 0, length - 1, 2), part(operands, 1, length, 2))
    odd = cumulate(combine, pairs, axis)
    pieces = {(0, 1): part(operands, 0, 1), (1, length, 2): odd}
    if length > 2:
        pieces[2, length, 2] = combine(
            part(odd, 0, (length - 1) // 2), part(operands, 2, length, 2)
        )
    results = [builder.allocate(x.type) for x in operands]
    for bounds, piece in pieces.items():
        for target, x in zip(part(results, *bounds), piece, strict=True):
            copy_into(target, x)
    return results
