"""Host operations: what has no kernel runs on JAX's CPU backend."""

import functools
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func

from jax_aclnn._npu.errors import UnimplementedError, called_from
from jax_aclnn._npu.frontend.attributes import by_name
from jax_aclnn._npu.ir.graph import Operation
from jax_aclnn._npu.ir.program import HostOperation
from jax_aclnn._npu.plugin import private_jax
from jax_aclnn._npu.select import builder
from jax_aclnn._npu.select.copies import whole
from jax_aclnn._npu.select.values import Value

POLICY_VARIABLE = "JAX_ACLNN_HOST_OPERATIONS"

_LAPACK_NAMES = {
    "syevd": "eigh", "geev": "eig", "gesdd": "svd", "gesvd": "svd", "geqrf": "qr", "geqp3": "qr",
    "orgqr": "qr", "gees": "schur", "gehrd": "hessenberg", "sytrd": "tridiagonal",
}  # fmt: skip


def policy() -> str:
    chosen = os.environ.get(POLICY_VARIABLE) or "warn"
    if chosen not in ("warn", "error"):
        raise ValueError(f"{POLICY_VARIABLE} is {chosen!r}, but must be 'warn' or 'error'")
    return chosen


def announce(operation: HostOperation) -> None:
    """Warn or refuse, as the user chose."""
    if policy() == "error":
        raise UnimplementedError(
            f"The npu platform has no kernel for this {operation.name}, and {POLICY_VARIABLE} is "
            f"'error'. Set it to 'warn' to run it on the host.{called_from(operation.source)}"
        )
    _warn_once(operation.name, operation.source)


@functools.cache
def _warn_once(name: str, source: str) -> None:
    warnings.warn(
        f"The npu platform has no kernel for this {name}, so it runs on the host. Each run waits "
        f"for the device, and copies the operands and results.{called_from(source)}",
        RuntimeWarning,
        stacklevel=1,
    )


def run_on_host(op: Operation, *operands: Value) -> list[Value]:
    prepare = functools.partial(_compile_for_cpu, _as_module(op.original))
    return call_python(op, name_of(op), prepare, operands)


def call_python(
    op: Operation,
    name: str,
    prepare: Callable[[], Callable[..., Sequence[np.ndarray]]],
    operands: Sequence[Value],
    is_callback: bool = False,
) -> list[Value]:
    inputs = tuple(builder.tensor_of(whole(x)) for x in operands)
    results = [builder.allocate(result.type) for result in op.results]
    outputs = tuple(map(builder.tensor_of, results))
    builder.emit(HostOperation(name, prepare, inputs, outputs, op.source, is_callback))
    return results


def name_of(op: Operation) -> str:
    """The name that a user of JAX would know."""
    name = op.attributes.get("call_target_name", op.original.name.partition(".")[2])
    routine = re.fullmatch(r"lapack_\w(\w+)_ffi", name)
    return _LAPACK_NAMES.get(routine[1], name) if routine else name


def _nested(op: Any) -> Iterator[Any]:
    yield op
    for block in (block for region in op.regions for block in region.blocks):
        for inner in block.operations:
            yield from _nested(inner.operation)


def _as_module(op: Any) -> str:
    """A program of just this operation, with the functions and constants that it uses."""
    root = op
    while root.parent is not None:
        root = root.parent
    with op.context, ir.Location.unknown():
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            types = [x.type for x in op.operands], [x.type for x in op.results]
            main: Any = func.FuncOp("main", types)
            entry = main.add_entry_block()
            _clone_callees(op, ir.SymbolTable(root), set())
        with ir.InsertionPoint(entry):
            clone = op.clone().operation
            func.ReturnOp(list(clone.results))
        for i, argument in enumerate(entry.arguments):
            clone.operands[i] = argument
        _clone_constants(clone, entry)
        return str(module)


def _clone_callees(op: Any, functions: Any, cloned: set[str]) -> None:
    for inner in _nested(op):
        attributes = by_name(inner.attributes)
        callees = [attributes[key] for key in ("callee", "decomposition") if key in attributes]
        for callee in (*callees, *attributes.get("called_computations", ())):
            if (name := callee.value) not in cloned:
                cloned.add(name)
                _clone_callees(functions[name].operation.clone().operation, functions, cloned)


def _clone_constants(op: Any, entry: Any) -> None:
    """A region may use a constant that stands outside it."""
    for inner in list(_nested(op))[1:]:
        for i, operand in enumerate(inner.operands):
            if getattr(operand.owner, "name", "") == "stablehlo.constant":
                with ir.InsertionPoint.at_block_begin(entry):
                    inner.operands[i] = operand.owner.operation.clone().results[0]


def _compile_for_cpu(module: str) -> Callable[..., Sequence[np.ndarray]]:
    executable, device = private_jax.compile_for_cpu(module)

    def run(*operands: np.ndarray) -> list[np.ndarray]:
        with jax.enable_x64(True), jax.transfer_guard("allow"):
            return list(map(np.asarray, executable.execute(jax.device_put(list(operands), device))))

    return run
