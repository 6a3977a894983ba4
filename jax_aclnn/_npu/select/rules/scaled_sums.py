"""``x + y * z`` in one launch, for float32."""

import math

import numpy as np

from jax_aclnn._kernels import catalogue as kernels
from jax_aclnn._npu.ir.graph import Operation
from jax_aclnn._npu.select.rules.arithmetic import add, multiply, subtract
from jax_aclnn._npu.select.rules.elementwise import launch_elementwise
from jax_aclnn._npu.select.selection import rule
from jax_aclnn._npu.select.values import Value, unbroadcast


@rule("add_product")
def _add_product(op: Operation, x: Value, y: Value, z: Value) -> Value:
    sign = op["sign"]
    y, z = (z, y) if y.number is not None else (y, z)
    if x.number == 0 and y == z and sign == 1:  # as optax squares a real number
        return multiply(y, z)
    # The product may be smaller than the sum.
    is_cheap_apart = x.number == 0
    is_cheap_apart |= max(unbroadcast(y).size, unbroadcast(z).size) < unbroadcast(x).size
    if z.number is None and not is_cheap_apart:
        return launch_elementwise(kernels.ADD_PRODUCT, x, y, z, np.float32(sign))
    # The kernel would take a NaN for 1, and promises nothing for 0.
    if not is_cheap_apart and math.isfinite(z.number) and z.number != 0:
        return launch_elementwise(kernels.ADD, x, y, np.float32(sign * z.number))
    return (add if sign == 1 else subtract)(x, multiply(y, z))
