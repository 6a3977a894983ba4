"""Softmax and its logarithm, along one axis."""

from jax_aclnn._npu.ir.dtypes import FLOAT32
from jax_aclnn._npu.ir.graph import Operation, Var
from jax_aclnn._npu.passes import layers
from jax_aclnn._npu.passes.algebra import Algebra
from jax_aclnn._npu.passes.layers import COTANGENT, X
from jax_aclnn._npu.passes.polynomials import atom
from jax_aclnn._npu.passes.rewriter import Rewriter, before_widening

_HIGHEST, _POWER, _LOG = atom("highest", False), atom("power"), atom("log", False)
_SHARE = atom("share")


def fuse_softmax(graph: Rewriter) -> None:
    for op in graph.operations("exponential", last_first=True):
        shift = op.operands[0].made_by("subtract")
        if shift and layers.kernels_take(op.type):
            x = shift.operands[0]
            reductions = [user for user in graph.users[x] if user.name == "reduce"]
            for axes in dict.fromkeys(user["dimensions"] for user in reductions):
                attempts = (_fuse(graph, op, x, axes[0], is_log) for is_log in (False, True))
                if len(axes) == 1 and any(attempts):
                    break


def _fuse(graph: Rewriter, power: Operation, x: Var, axis: int, is_log: bool) -> bool:
    algebra, x = Algebra(graph, power.type, (axis,)), before_widening(x)
    total = _POWER.sum_along(algebra.length)
    algebra.functions = {
        "highest": (X, _HIGHEST),
        "exponential": (X - _HIGHEST, _POWER),
        "log": (total, _LOG),
    }
    algebra.divisors = total.atoms
    algebra.define(x, X)
    if not algebra.along or not algebra.formula(power.results[0]):
        return False
    share = _POWER * total**-1
    if is_log:
        expected = X - _HIGHEST - _LOG
        gradient = COTANGENT - share * COTANGENT.sum_along(algebra.length)
    else:
        expected = share
        gradient = share * (COTANGENT - (share * COTANGENT).sum_along(algebra.length))
    layer = layers.find_layer(algebra, power.results[0], {"result": expected, "gradient": gradient})
    if not layer:
        return False
    dtype, result = layers.kernel_dtype(graph, layer, x), layer.result
    # The backward kernel starts from the result. Rounded, that would lose the digits of a confident
    # class, or of any class if it is a logarithm.
    if layer.gradient and (is_log or layer.dtypes != {dtype}):
        dtype = FLOAT32
    x = graph.convert(x, dtype)
    [y] = graph.add("softmax", [x], [x.type], axis=axis, is_log=is_log)
    if result and not is_log and not layer.gradient:
        layer = _find_gradient_from_result(graph, result, axis) or layer
    if cotangent := layers.work_on_gradient(graph, layer):
        dtype = layers.kernel_dtype(graph, layer, y)
        operands = [graph.convert(var, dtype) for var in (cotangent, y)]
        [dx] = graph.add("softmax_gradient", operands, [operands[0].type], axis=axis, is_log=is_log)
        layers.replace_gradient(graph, layer, dx)
    if result and result.producer in graph.positions:
        graph.work_on(result.producer)
        graph.replace(result, y)
    return True


def _find_gradient_from_result(graph: Rewriter, y: Var, axis: int) -> layers.Layer | None:
    """Newer versions of JAX write the gradient in terms of the result."""
    for product in (op for op in graph.users[y] if op.name == "multiply"):
        cotangent = before_widening(product.operands[product.operands[0] is y])
        algebra = Algebra(graph, y.type, (axis,))
        algebra.define(y, _SHARE)
        algebra.define(cotangent, COTANGENT)
        gradient = _SHARE * (COTANGENT - (_SHARE * COTANGENT).sum_along(algebra.length))
        formulas = {"gradient": gradient}
        if layer := layers.find_layer(algebra, product.results[0], formulas, cotangent=cotangent):
            return layer
    return None
