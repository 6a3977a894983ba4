"""Fuses `jax.nn.softmax(x, where=mask)` into a softmax between two selections.

JAX also leaves the hidden places out of the sum. That guard changes nothing: their scores are -inf,
so their powers are 0, unless the row's maximum is -inf or NaN, and then all its powers are NaN.
"""

import math

from jax import Array, lax

from jax_aclnn._npu.passes.layers import is_rounded_to, kernels_take
from jax_aclnn._npu.passes.matcher import Op, Reduced, match
from jax_aclnn._npu.passes.rewriter import Rewriter
from jax_aclnn._operators.softmax import softmax

_SCORES = Op("select", "mask", "x", -math.inf)
_POWERS = Op("exponential", Op("subtract", _SCORES, Reduced("maximum", _SCORES)))
_TOTAL = Reduced("add", Op("select", "mask", _POWERS, 0))
_MASKED_SOFTMAX = Op("select", "mask", Op("divide", _POWERS, _TOTAL), 0)


def _masked_softmax(x: Array, mask: Array, axis: int) -> Array:
    scores = lax.select(mask, x, lax.full_like(x, -math.inf))
    return lax.select(mask, softmax(scores, axis), lax.full_like(x, 0))


def fuse_masked_softmax(graph: Rewriter) -> None:
    for op in graph.operations("select"):
        if not (found := match(_MASKED_SOFTMAX, result := op.results[0])):
            graph.remark(found.reason)
        elif len(found.axes) > 1 or not kernels_take(op.type):
            graph.remark("the kernel does not take this dtype or these axes")
        elif found.escapes(graph):
            graph.remark("a step is read elsewhere")
        else:
            x, mask = found.array(graph, "x"), found.array(graph, "mask")
            # Given half precision, the kernel computes in float32 and rounds once.
            if not is_rounded_to(graph, result, x.type.dtype):
                x = graph.convert(x, found.dtype)
            graph.replace(result, *graph.call(_masked_softmax, x, mask, axis=found.axes[0]))
