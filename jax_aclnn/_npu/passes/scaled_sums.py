"""``x + c * y`` and ``x + y * z`` in one launch and one pass over memory.

Only in float32: in half precision the kernels round the constant, and differ between chips.
"""

import itertools
import math

import numpy as np

from jax_aclnn._kernels import tensor_kernels as kernels
from jax_aclnn._npu.ir.dtypes import FLOAT32
from jax_aclnn._npu.ir.graph import Operation
from jax_aclnn._npu.passes.rewriter import Rewriter
from jax_aclnn._npu.select.rules.arithmetic import add, multiply, subtract
from jax_aclnn._npu.select.rules.elementwise import launch_elementwise
from jax_aclnn._npu.select.selection import rule
from jax_aclnn._npu.select.values import Value, unbroadcast


def fuse_scaled_sums(graph: Rewriter) -> None:
    for op in graph.operations("add", "subtract"):
        if op.type.dtype != FLOAT32:
            continue
        orders = itertools.permutations(op.operands) if op.name == "add" else [op.operands]
        for x, addend in orders:
            product = graph.feeding(addend, op, "multiply")
            if product and None in map(graph.number, product.operands):
                operands, sign = [x, *product.operands], 1 if op.name == "add" else -1
                graph.replace(
                    op.results[0], *graph.add("add_product", operands, [op.type], sign=sign)
                )
                break


@rule("add_product", is_elementwise=True)
def _add_product(op: Operation, x: Value, y: Value, z: Value) -> Value:
    sign = op["sign"]
    y, z = (z, y) if y.number is not None else (y, z)
    if x.number == 0 and y == z and sign == 1:  # as optax squares a real number
        return multiply(y, z)
    # These would fold, or give a product that is smaller than the sum.
    is_cheap_apart = x.number == 0 or (y.is_constant and z.is_constant)
    is_cheap_apart |= max(unbroadcast(y).size, unbroadcast(z).size) < unbroadcast(x).size
    if z.number is None and not is_cheap_apart:
        return launch_elementwise(kernels.ADD_PRODUCT, x, y, z, np.float32(sign))
    # The kernel would take a NaN for 1, and promises nothing for 0.
    if not is_cheap_apart and math.isfinite(z.number) and z.number != 0:
        return launch_elementwise(kernels.ADD, x, y, np.float32(sign * z.number))
    return (add if sign == 1 else subtract)(x, multiply(y, z))
