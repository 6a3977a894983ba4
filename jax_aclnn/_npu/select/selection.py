"""Select kernels, by running each operation's rule in turn."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jax_aclnn._npu.errors import NoKernelError
from jax_aclnn._npu.ir.graph import Function, Operation
from jax_aclnn._npu.select import builder
from jax_aclnn._npu.select.host import run_on_host
from jax_aclnn._npu.select.values import Value, empty

Rule = TypeVar("Rule", bound=Callable[..., Any])

# A rule takes the operation and the values of its operands. It returns a value or a list of them.
RULES: dict[str, Callable[..., Any]] = {}
# The rules that take operands of any shape, so that they can run a reduction's body on arrays.
ELEMENTWISE: set[str] = set()

# These only pass their operands on, so they take any dtype.
_TYPE_BLIND = (
    "constant", "while", "case", "optimization_barrier", "sharding_constraint", "custom_call",
)  # fmt: skip


def rule(*names: str, is_elementwise: bool = False) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        ELEMENTWISE.update(names if is_elementwise else ())
        return function

    return register


def evaluate(function: Function, arguments: Sequence[Value]) -> list[Value]:
    """Emit the instructions of ``function``, and return the values of its results."""
    state = builder.current()
    state.values.update(zip(function.parameters, arguments, strict=True))
    outer_source = state.source
    for op in function.body:
        state.source = op.source or outer_source
        results = _apply(op, [state.values[operand] for operand in op.operands])
        state.values.update(zip(op.results, results, strict=True))
    state.source = outer_source
    return [state.values[result] for result in function.results]


def _apply(op: Operation, operands: list[Value]) -> list[Value]:
    if not any(result.type.size for result in op.results) and not op.has_effects:
        return [empty(result.type) for result in op.results]
    is_complex = any(var.type.dtype.kind == "c" for var in (*op.operands, *op.results))
    if op.name not in RULES or (is_complex and op.name not in _TYPE_BLIND):
        return run_on_host(op, *operands)
    try:
        results = RULES[op.name](op, *operands)
    except NoKernelError:
        return run_on_host(op, *operands)
    return [results] if isinstance(results, Value) else list(results)
