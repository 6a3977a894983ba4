"""``x + c * y`` and ``x + y * z`` in one launch and one pass over memory.

Only in float32: in half precision the kernels round the constant, and differ between chips.
"""

import itertools

from jax_aclnn._npu.ir.constants import number_of
from jax_aclnn._npu.ir.dtypes import FLOAT32
from jax_aclnn._npu.passes.rewriter import Rewriter


def fuse_scaled_sums(graph: Rewriter) -> None:
    for op in graph.operations("add", "subtract"):
        if op.type.dtype != FLOAT32:
            continue
        orders = itertools.permutations(op.operands) if op.name == "add" else [op.operands]
        for x, addend in orders:
            product = graph.single_use_producer(addend, "multiply")
            if product and None in map(number_of, product.operands):
                operands, sign = [x, *product.operands], 1 if op.name == "add" else -1
                graph.replace_operation(
                    op, graph.add("add_product", operands, [op.type], sign=sign)
                )
                break
