"""Host operations: what has no kernel runs on JAX's CPU backend."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jax_aclnn._npu.environment import setting
from jax_aclnn._npu.errors import UnimplementedError, called_from, warn
from jax_aclnn._npu.frontend import python_callbacks
from jax_aclnn._npu.ir.graph import Function, Operation, Var
from jax_aclnn._npu.ir.program import ArrayType, HostOperation, Program, walk
from jax_aclnn._npu.ir.writer import to_stablehlo
from jax_aclnn._npu.plugin import private_jax
from jax_aclnn._npu.select import builder
from jax_aclnn._npu.select.copies import whole
from jax_aclnn._npu.select.values import Value

POLICY_VARIABLE = "JAX_ACLNN_HOST_OPERATIONS"

_NO_KERNEL = {
    "warn": "The npu platform has no kernel for this {}, so it runs on the host. Each run waits "
    "for the device, and copies the operands and results.",
    "error": f"The npu platform has no kernel for this {{}}, and {POLICY_VARIABLE} is 'error'. Set "
    "it to 'warn' to run it on the host.",
}
DOUBLE_PRECISION = (
    "This program computes in {}, which the npu platform leaves to the slow AI CPU or to the host. "
    "To avoid that, turn jax_enable_x64 off, or give its arrays and Python numbers 32-bit dtypes."
)

_LAPACK_NAMES = {
    "syevd": "eigh", "geev": "eig", "gesdd": "svd", "gesvd": "svd", "geqrf": "qr", "geqp3": "qr",
    "orgqr": "qr", "gees": "schur", "gehrd": "hessenberg", "sytrd": "tridiagonal", "heevd": "eigh",
    "ungqr": "qr", "hetrd": "tridiagonal", "getrf": "lu",
}  # fmt: skip
# The collectives that JAX writes as custom calls.
_COLLECTIVE_CALLS = ("ragged_all_to_all",)


class Trip(NamedTuple):
    """What Python needs to know of a `HostOperation`."""

    name: str
    code: str | int
    operands: tuple[ArrayType, ...]
    results: tuple[ArrayType, ...]
    source: str
    is_callback: bool


def policy() -> str:
    return setting(POLICY_VARIABLE, "warn", "error", default="warn")


def announce(trips: Sequence[Trip], double_precision: tuple[str, str] | None) -> None:
    """Warn once of all that the AI Core cannot run, or refuse it, as the user chose."""
    trips = [each for each in trips if not each.is_callback]
    sentences, source = [], ""
    if trips:
        names = ", ".join(dict.fromkeys(", ".join(each.name for each in trips).split(", ")))
        sentences, source = [_NO_KERNEL[policy()].format(names)], trips[0].source
    if double_precision:
        sentences.append(DOUBLE_PRECISION.format(double_precision[0]))
        source = source or double_precision[1]
    message = " ".join(sentences) + called_from(source)
    if trips and policy() == "error":
        raise UnimplementedError(message)
    if sentences:
        _warn_once(message, str(source))


@functools.cache
def _warn_once(message: str, source: str) -> None:
    warn(message, RuntimeWarning, source)


def is_collective(op: Operation) -> bool:
    return op.traits.is_collective or name_of(op) in _COLLECTIVE_CALLS


def run_on_host(op: Operation, *operands: Value) -> list[Value]:
    name = op.attributes.get("names") or name_of(op)
    if is_collective(op):
        raise UnimplementedError(
            f"The npu platform has no form of this {name}, and the host cannot stand in for it, "
            f"since it sees only one device.{called_from(op.source)}"
        )
    # XLA lets the body of a reduction use an outer variable only if that is a constant.
    values, captures = builder.current().values, op.captures()
    known = {var: values[var].to_numpy() for var in captures if values[var].is_constant}
    given = dict(zip(op.operands, operands, strict=True))
    given |= {var: values[var] for var in captures if var not in known}
    copies = {var: Var(var.type) for var in (*known, *given)}
    body = [
        Operation("constant", [], [copies[var]], {"value": known[var]}, [], "") for var in known
    ]
    alone = (op.regions[0] if op.name == "on_host" else Function([], [op], op.results)).copy(copies)
    inputs = [var for var in given if var not in known]
    function = Function([copies[var] for var in inputs], [*body, *alone.body], alone.results)
    return call_python(op, name, str(to_stablehlo(function)), [given[var] for var in inputs])


def call_python(
    op: Operation,
    name: str,
    code: str | int,
    operands: Sequence[Value],
    is_callback: bool = False,
) -> list[Value]:
    inputs = tuple(builder.tensor_of(whole(x)) for x in operands)
    results = [builder.allocate(result.type) for result in op.results]
    outputs = tuple(map(builder.tensor_of, results))
    builder.emit(HostOperation(name, code, inputs, outputs, op.source, is_callback))
    return results


def trips_of(program: Program) -> list[Trip]:
    """In the order of `walk`."""

    def describe(operation: HostOperation) -> Trip:
        name, code, inputs, outputs, source, is_callback = operation
        sides = inputs, outputs
        operands, results = (tuple(ArrayType(x.shape, x.dtype) for x in side) for side in sides)
        return Trip(name, code, operands, results, source, is_callback)

    return [describe(each) for each, _ in walk(program.body) if isinstance(each, HostOperation)]


def prepare(trip: Trip) -> Callable[..., Sequence[np.ndarray]]:
    """The function takes and gives NumPy arrays."""
    if isinstance(trip.code, int):
        return python_callbacks.prepare(trip.code)
    try:
        return _compile_for_cpu(trip.code)
    except jax.errors.JaxRuntimeError as error:
        raise UnimplementedError(
            f"The npu platform has no kernel and no FFI handler for {trip.name}, and the CPU "
            f"cannot run it either: {error}{called_from(trip.source)}"
        ) from error


def name_of(op: Operation) -> str:
    """The name that a user of JAX would know."""
    name = op.attributes.get("call_target_name", op.name)
    routine = re.fullmatch(r"lapack_\w(\w+)_ffi", name)
    return _LAPACK_NAMES.get(routine[1], name) if routine else name


def _compile_for_cpu(module: str) -> Callable[..., Sequence[np.ndarray]]:
    executable, device = private_jax.compile_for_cpu(module)

    def run(*operands: np.ndarray) -> list[np.ndarray]:
        with jax.enable_x64(True), jax.transfer_guard("allow"):
            return list(map(np.asarray, executable.execute(jax.device_put(list(operands), device))))

    return run
