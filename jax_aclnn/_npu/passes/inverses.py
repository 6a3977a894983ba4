"""A transposition or a reshape that undoes the one before it would hide a pattern."""

from jax_aclnn._npu.passes.rewriter import Rewriter


def cancel_inverses(graph: Rewriter) -> None:
    for op in graph.operations("transpose", "reshape"):
        if not (inner := graph.producer(op.operands[0], op.name)):
            continue
        if op.name == "transpose":
            order = [inner["permutation"][axis] for axis in op["permutation"]]
            cancels = order == sorted(order)
        else:
            cancels = inner.operands[0].type == op.type
        if cancels:
            graph.replace(op.results[0], inner.operands[0])
