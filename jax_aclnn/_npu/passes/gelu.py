"""GELU, in its tanh form and in its exact one.

The exact form keeps its own forward operations, because the kernel's negative tail dies too early.
"""

import math

from jax_aclnn._npu.ir.graph import Operation, Var
from jax_aclnn._npu.passes import layers
from jax_aclnn._npu.passes.algebra import Algebra, possible_inputs
from jax_aclnn._npu.passes.layers import COTANGENT, X
from jax_aclnn._npu.passes.polynomials import atom
from jax_aclnn._npu.passes.rewriter import Rewriter

_SCALE, _CUBIC = math.sqrt(2 / math.pi), 0.044715
# As the two forms and their derivatives may be written.
_CONSTANTS = _SCALE, _CUBIC, _SCALE * _CUBIC, math.sqrt(2), 1 / math.sqrt(math.pi)
_TANH, _ERFC, _BELL = atom("tanh"), atom("erfc"), atom("bell")
_FUNCTIONS = {
    "tanh": ((X + X**3 * _CUBIC) * _SCALE, _TANH),
    "erfc": (X * -math.sqrt(0.5), _ERFC),
    "exponential": (X**2 * -0.5, _BELL),
}
# By the function at its centre: the gate that multiplies x, and the gate's derivative.
_GATES = {
    "tanh": ((_TANH + 1) * 0.5, (_TANH**2 - 1) * (X**2 * 3 * _CUBIC + 1) * (-0.5 * _SCALE)),
    "erfc": (_ERFC * 0.5, _BELL * (0.5 * _SCALE)),
}
_FORMULAS = {
    name: {"result": X * gate, "gradient": COTANGENT * (gate + X * slope)}
    for name, (gate, slope) in _GATES.items()
}


def fuse_gelu(graph: Rewriter) -> None:
    for op in graph.operations(*_GATES, last_first=True):
        if layers.kernels_take(op.type) and op.operands[0].made_by("multiply", "divide"):
            any(_fuse(graph, op, x) for x in possible_inputs(op.operands[0], depth=3))


def _fuse(graph: Rewriter, centre: Operation, x: Var) -> bool:
    algebra = Algebra(graph, centre.type)
    algebra.functions, algebra.constants = _FUNCTIONS, _CONSTANTS
    algebra.define(x, X)
    if x.type.shape != centre.type.shape or not algebra.formula(centre.results[0]):
        return False
    if not (layer := layers.find_layer(algebra, centre.results[0], _FORMULAS[centre.name])):
        return False
    x = graph.convert(x, layers.kernel_dtype(graph, layer, x))
    if layer.result and centre.name == "tanh":
        graph.replace(layer.result, *graph.add("gelu", [x], [x.type]))
    if cotangent := layers.work_on_gradient(graph, layer):
        operands = graph.convert(cotangent, x.type.dtype), x
        form = "tanh" if centre.name == "tanh" else "none"
        [dx] = graph.add("gelu_gradient", operands, [x.type], form=form)
        layers.replace_gradient(graph, layer, dx)
    return True
