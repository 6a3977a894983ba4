"""Turn MLIR's types and attributes into NumPy's and Python's, and back."""

import io
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jax_aclnn._npu.errors import UnimplementedError
from jax_aclnn._npu.ir.program import TOKEN, ArrayType

_DTYPE_NAMES = {
    "i1": "bool",
    "index": "int64",
    "bf16": "bfloat16",
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
}
_DTYPE_PREFIXES = {"i": "int", "ui": "uint", "f": "float"}

_ARRAYS: dict[Any, Any] = {
    ir.DenseBoolArrayAttr: np.bool_,
    ir.DenseI8ArrayAttr: np.int8,
    ir.DenseI16ArrayAttr: np.int16,
    ir.DenseI32ArrayAttr: np.int32,
    ir.DenseI64ArrayAttr: np.int64,
    ir.DenseF32ArrayAttr: np.float32,
    ir.DenseF64ArrayAttr: np.float64,
}
_RECORDS: dict[str, Any] = {
    "#stablehlo.conv<": stablehlo.ConvDimensionNumbers,
    "#stablehlo.dot<": stablehlo.DotDimensionNumbers,
    "#stablehlo.gather<": stablehlo.GatherDimensionNumbers,
    "#stablehlo.scatter<": stablehlo.ScatterDimensionNumbers,
    "#stablehlo.output_operand_alias<": stablehlo.OutputOperandAlias,
}
# By an attribute's name, what its Python value does not tell.
_ENUMS = {
    "comparison_direction": "comparison_direction", "compare_type": "comparison_type",
    "precision_config": "precision", "fft_type": "fft_type", "transpose_a": "transpose",
    "rng_algorithm": "rng_algorithm",
}  # fmt: skip
_INT32 = ("exponent_bits", "mantissa_bits", "api_version")
_LISTS = (
    "precision_config", "operand_layouts", "result_layouts", "output_operand_aliases",
    "called_computations", "result_tilings",
)  # fmt: skip

MEMORY_KIND = "mhlo.memory_kind"

# MLIR prints a longer constant in hexadecimal, which is slow to write and to read.
_MOST_PRINTED = 100


class Opaque(NamedTuple):
    """An attribute that no pass or rule looks into, as MLIR prints it."""

    text: str


def _read_dtype(element_type: ir.Type) -> np.dtype:
    text = str(element_type)
    if found := re.fullmatch(r"(i|ui|f)(\d+)(\w*)", text):
        prefix, bits, variant = found.groups()
        name = _DTYPE_PREFIXES[prefix] + bits + (variant and f"_{variant.lower()}")
    else:
        name = text
    return jnp.dtype(_DTYPE_NAMES.get(text, name))


def read_type(mlir_type: ir.Type) -> ArrayType:
    if str(mlir_type) == "!stablehlo.token":
        return TOKEN
    if not (isinstance(mlir_type, ir.RankedTensorType) and mlir_type.has_static_shape):
        raise UnimplementedError(f"The npu platform has no values of the type {mlir_type}.")
    return ArrayType(tuple(mlir_type.shape), _read_dtype(mlir_type.element_type))


def write_type(array_type: ArrayType) -> ir.Type:
    if array_type == TOKEN:
        return stablehlo.TokenType.get()
    return ir.RankedTensorType.get(array_type.shape, mlir.dtype_to_ir_type(array_type.element))


def by_name(attributes: Any) -> dict[str, Any]:
    """MLIR's dictionaries iterate differently in different versions, but all can be indexed."""
    members = (attributes[i] for i in range(len(attributes)))
    return {member.name: member.attr for member in members}


def read_attribute(attribute: Any) -> Any:
    """An operation's attribute, with Python's numbers. A dictionary keeps its members' dtypes."""
    if isinstance(attribute, ir.StringAttr):
        return attribute.value_bytes.decode(errors="surrogateescape")
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(map(read_attribute, attribute))
    if type(attribute) in _ARRAYS:
        return tuple(attribute)
    value = _read_typed(attribute)
    return value.item() if isinstance(value, np.generic) else value


def _read_typed(attribute: Any) -> Any:
    if isinstance(attribute, ir.StringAttr):
        return attribute.value_bytes
    if isinstance(attribute, ir.BoolAttr):
        return np.bool_(attribute.value)
    if isinstance(attribute, ir.IntegerAttr | ir.FloatAttr):
        return np.array(attribute.value).astype(_read_dtype(attribute.type))[()]
    if isinstance(attribute, ir.DictAttr):
        return {name: _read_typed(member) for name, member in by_name(attribute).items()}
    if isinstance(attribute, ir.DenseElementsAttr) and _has_buffer(read_type(attribute.type)):
        return _read_buffer(attribute, read_type(attribute.type))
    if type(attribute) in _ARRAYS:
        return np.array(list(attribute), _ARRAYS[type(attribute)])
    text = str(attribute)
    if record := _RECORDS.get(text[: text.find("<") + 1]):
        return {name: getattr(record(attribute), name) for name in _fields_of(record)}
    enum = re.fullmatch(r"#stablehlo<(\w+) (\w+)>", text)
    return enum[2] if enum and enum[1] in _ENUMS.values() else Opaque(text)


def _fields_of(record: Any) -> list[str]:
    return [name for name, member in vars(record).items() if isinstance(member, property)]


def write_attribute(name: str, value: Any) -> Any:
    """The inverse of `read_attribute`."""
    if isinstance(value, tuple) and not isinstance(value, Opaque):
        if name in _LISTS or not all(isinstance(member, int) for member in value):
            return ir.ArrayAttr.get([write_attribute(name, member) for member in value])
        is_bool = name == "window_reversal"
        return (ir.DenseBoolArrayAttr if is_bool else ir.DenseI64ArrayAttr).get(value)
    if name in _ENUMS:
        return ir.Attribute.parse(f"#stablehlo<{_ENUMS[name]} {value}>")
    if name.endswith("_layouts"):
        axes: Any = np.ascontiguousarray(value)
        return ir.DenseElementsAttr.get(axes, type=ir.IndexType.get())
    for record in _RECORDS.values() if isinstance(value, Mapping) else ():
        if value.keys() == set(_fields_of(record)):
            return record.get(**value)
    return _write_typed(np.int32(value) if name in _INT32 else value)


def _write_typed(value: Any) -> Any:
    if isinstance(value, Opaque):
        return ir.Attribute.parse(value.text)
    if isinstance(value, str):
        return ir.StringAttr.get(value.encode(errors="surrogateescape"))
    if isinstance(value, Mapping):
        return ir.DictAttr.get({name: _write_typed(member) for name, member in value.items()})
    return mlir.ir_attribute(np.array(value, order="C") if np.ndim(value) else value)


def _has_buffer(array_type: ArrayType) -> bool:
    return array_type.dtype.kind in "biuf" and array_type.dtype.isbuiltin == 1


def _read_buffer(attribute: Any, array_type: ArrayType) -> np.ndarray:
    if not array_type.size:
        return np.empty(*array_type)
    return np.asarray(memoryview(attribute)).view(array_type.dtype).reshape(array_type.shape)


def read_constant(op: Any, array_type: ArrayType) -> np.ndarray:
    """MLIR gives Python no buffer of bfloat16, and aborts if it so much as sees a complex one."""
    if _has_buffer(array_type):
        return _read_buffer(op.attributes["value"], array_type)
    shape, dtype = array_type
    text = op.get_asm(large_elements_limit=_MOST_PRINTED, use_local_scope=True)
    if "__elided__" in text:
        return _read_bytecode(op, array_type.nbytes).view(dtype).reshape(shape)
    part = np.finfo(dtype).dtype if dtype.kind == "c" else dtype
    words = re.findall(r"[\w.+-]+", text[text.index("dense<") + len("dense<") : text.index("> : ")])
    elements = np.array([_read_number(word, part) for word in words], part).view(dtype)
    return np.broadcast_to(elements[0], shape) if elements.size == 1 else elements.reshape(shape)


def _read_bytecode(op: Any, nbytes: int) -> np.ndarray:
    """It has the elements as they are, after a code for dense arrays, a type and their length."""
    module = ir.Module.create(ir.Location.unknown(op.context))
    op.clone(ir.InsertionPoint(module.body))
    module.operation.write_bytecode(written := io.BytesIO())
    width = -(-nbytes.bit_length() // 7)
    length = ((2 * nbytes + 1) << (width - 1)).to_bytes(width, "little")
    found = re.search(b"\x25." + re.escape(length), written.getbuffer(), re.DOTALL)
    assert found, "MLIR's bytecode has changed"
    return np.frombuffer(written.getbuffer(), np.uint8, nbytes, found.end())


def _read_number(word: str, dtype: np.dtype) -> Any:
    if word.startswith("0x"):  # the bits of a float that no short decimal gives
        return np.array(int(word, 16), f"u{dtype.itemsize}").view(dtype)[()]
    return int(word) if jnp.issubdtype(dtype, jnp.integer) else float(word)


def on_host(function: Any) -> tuple[list[int], list[int]]:
    """The positions of the arguments, and of the results, that are in the host's memory."""

    def positions(side: str) -> list[int]:
        kinds = (by_name(x).get(MEMORY_KIND) for x in by_name(function.attributes).get(side, ()))
        return [i for i, kind in enumerate(kinds) if kind is not None and kind.value != "device"]

    return positions("arg_attrs"), positions("res_attrs")


def donated_arguments(function: Any) -> list[int]:
    marks = map(by_name, by_name(function.attributes).get("arg_attrs", ()))
    donation = {"tf.aliasing_output", "jax.buffer_donor"}
    return [i for i, marked in enumerate(marks) if marked.keys() & donation]
