"""Runs every branch of a cheap ``cond`` and selects, so that the host need not wait to choose."""

import numpy as np

from jax_aclnn._npu.ir import dtypes
from jax_aclnn._npu.ir.graph import Function, Operation, Var
from jax_aclnn._npu.ir.program import ArrayType
from jax_aclnn._npu.select.selection import ELEMENTWISE

# With the elementwise ones, these cost about a pass over memory. None can fail.
_CHEAP = ("reshape", "transpose", "slice", "iota", "reduce")
MOST_BRANCHES = 4


def run_cheap_branches(main: Function) -> None:
    _convert(main, set(main.parameters))


def _convert(function: Function, on_device: set[Var]) -> None:
    """``on_device`` grows by what the host surely cannot compute. Its own choices are free."""
    body: list[Operation] = []
    constants = {op.results[0]: op["value"] for op in function.body if op.name == "constant"}
    for op in function.body:
        if op.name in ("while", "case"):
            for region in op.regions:
                on_device.update(var for var in region.parameters if not var.fits_register)
                _convert(region, on_device)
        if not on_device.isdisjoint(op.operands):
            on_device.update(op.results)
        if op.name == "case" and op.operands[0] in constants:
            # So that the other fusions see across it.
            index = int(constants[op.operands[0]])
            taken = op.regions[index if 0 <= index < len(op.regions) else -1]
            body += [*taken.body, *_results_from(op, taken.results)]
        elif op.name == "case" and op.operands[0] in on_device and _is_cheap(op):
            body += _as_selections(op)
        else:
            body.append(op)
    function.body = body


def _is_cheap(case: Operation) -> bool:
    inner = [op for region in case.regions for op in region.walk()]
    return (
        len(case.regions) <= MOST_BRANCHES
        and all(op.name in ELEMENTWISE or op.name in _CHEAP for op in inner)
        and all(var.type.dtype in dtypes.SUPPORTED for op in (case, *inner) for var in op.results)
    )


def _as_selections(case: Operation) -> list[Operation]:
    body = [op for region in case.regions for op in region.body]

    def add(name: str, operands: list[Var], result: ArrayType, **attributes: object) -> Var:
        body.append(Operation(name, operands, [Var(result)], attributes, [], case.source, None))
        return body[-1].results[0]

    # An index that is out of range takes the last branch.
    [index], chosen = case.operands, case.regions[-1].results
    for i, region in enumerate(case.regions[:-1]):
        number = add("constant", [], index.type, value=np.array(i, index.type.dtype))
        is_taken = add(
            "compare", [index, number], ArrayType((), dtypes.BOOL), comparison_direction="EQ"
        )
        pairs = zip(region.results, chosen, strict=True)
        chosen = [x if x is y else add("select", [is_taken, x, y], x.type) for x, y in pairs]
    return body + _results_from(case, chosen)


def _results_from(case: Operation, values: list[Var]) -> list[Operation]:
    pairs = zip(case.results, values, strict=True)
    return [
        Operation("reshape", [var], [result], {}, [], case.source, None) for result, var in pairs
    ]
