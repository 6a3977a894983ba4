"""Custom calls: our operators' kernels, other people's FFI handlers, callbacks and annotations."""

from collections.abc import Mapping, Sequence
from typing import Any

from jax_aclnn._kernels import decoding
from jax_aclnn._npu.errors import UnimplementedError, called_from
from jax_aclnn._npu.frontend import python_callbacks
from jax_aclnn._npu.ir import dtypes
from jax_aclnn._npu.ir.graph import Operation
from jax_aclnn._npu.ir.program import Argument, ArrayType, ForeignCall, Launch, Tensor
from jax_aclnn._npu.select import builder
from jax_aclnn._npu.select.copies import reshape, whole, writable
from jax_aclnn._npu.select.host import call_python
from jax_aclnn._npu.select.selection import rule
from jax_aclnn._npu.select.targets import FFI_HANDLERS
from jax_aclnn._npu.select.values import Value, slice_axis, transpose


@rule("custom_call")
def _custom_call(op: Operation, *operands: Value) -> Sequence[Value]:
    target = op["call_target_name"]
    # A typed call has its attributes in one of two places, depending on who wrote it last.
    attributes = op.attributes.get("mhlo.backend_config") or op.attributes.get("backend_config")
    attributes = attributes if isinstance(attributes, Mapping) else {}
    if target.startswith("jax_aclnn."):
        return _launch_kernel(op, decoding.decode(target, attributes), operands)
    if target in FFI_HANDLERS:
        return _call_handler(op, attributes, operands)
    if target in python_callbacks.TARGETS:
        key = int(attributes["index"])
        name = python_callbacks.primitive_of(key)
        return call_python(op, name or "callback", key, operands, is_callback=not name)
    # The others give uninitialised memory, or only keep an operand from being dropped.
    return [builder.allocate(result.type) for result in op.results]


def _aliases(op: Operation) -> dict[int, int]:
    """For each result that takes over the memory of an operand, that operand."""
    return {
        next(iter(alias["output_tuple_indices"]), 0): alias["operand_index"]
        for alias in op.attributes.get("output_operand_aliases", ())
    }


def _launch_kernel(
    op: Operation, call: decoding.StoredCall, operands: Sequence[Value]
) -> list[Value]:
    in_place = {result: writable(operands[operand]) for result, operand in _aliases(op).items()}
    results = [in_place.get(i) or builder.allocate(var.type) for i, var in enumerate(op.results)]

    def resolve(value: Any) -> Any:
        if isinstance(value, decoding.BufferView):
            x = call.buffer(value, results if value.is_result else operands)
            shape = call.viewed_shape(value, x.shape)
            for axis in range(value.skipped):
                x = slice_axis(x, axis, 0, 1)
            # The foreach kernels and custom ones take no strides.
            return builder.tensor_of(reshape(whole(x), shape))
        return tuple(map(resolve, value)) if isinstance(value, tuple) else value

    if any(result.size for result in results):
        call.check_results(len(results))
        arguments = tuple(
            Argument(entry.name, entry.kind, resolve(entry.value), entry.is_output)
            for entry in call.entries
        )
        source = builder.current().source
        builder.emit(Launch(call.kernel, arguments, source, call.chips, call.deterministic))
    return results


def _call_handler(
    op: Operation, attributes: Mapping[str, Any], operands: Sequence[Value]
) -> list[Value]:
    """A buffer has its array's shape, but holds the axes in the order that its layout gives."""
    for dtype in (var.type.dtype for var in (*op.operands, *op.results)):
        if dtype.itemsize == 1 and dtypes.bit_width(dtype) < 8:
            raise UnimplementedError(
                f"The npu platform gives {dtype} a byte for each element, but an FFI handler "
                f"expects them packed. Pass it another dtype.{called_from(op.source)}"
            )

    def major_to_minor(kind: str, variables: Sequence[Any]) -> list[list[int]]:
        if layouts := op.attributes.get(f"{kind}_layouts"):
            return [layout.tolist()[::-1] for layout in layouts]
        return [list(range(len(var.type.shape))) for var in variables]

    def in_order(x: Value, order: Sequence[int]) -> Value:
        return x if len(order) != x.ndim else transpose(x, order)  # a token has no layout

    orders = zip(operands, major_to_minor("operand", op.operands), strict=True)
    inputs = [whole(in_order(x, order)) for x, order in orders]
    aliased = _aliases(op)
    outputs, results = [], []
    for i, order in enumerate(major_to_minor("result", op.results)):
        shape, dtype = op.results[i].type
        if i in aliased:
            stored = inputs[aliased[i]] = writable(inputs[aliased[i]])
        else:
            stored = builder.allocate(ArrayType(tuple(shape[a] for a in order) or shape, dtype))
        outputs.append(stored)
        results.append(in_order(stored, [order.index(axis) for axis in range(len(order))]))

    buffers = [
        tuple(
            Tensor(builder.slot_of(x), x.dtype, var.type.shape)
            for x, var in zip(*side, strict=True)
        )
        for side in ((inputs, op.operands), (outputs, op.results))
    ]
    target = op["call_target_name"]
    builder.emit(ForeignCall(target, attributes, buffers[0], buffers[1], op.source))
    return results
