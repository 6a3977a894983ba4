"""Turn MLIR's types and attributes into NumPy's and Python's."""

import re
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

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

_INTEGER_ARRAYS = {
    ir.DenseI8ArrayAttr: np.int8,
    ir.DenseI16ArrayAttr: np.int16,
    ir.DenseI32ArrayAttr: np.int32,
    ir.DenseI64ArrayAttr: np.int64,
}
_OTHER_ARRAYS = {
    ir.DenseBoolArrayAttr: np.bool_,
    ir.DenseF32ArrayAttr: np.float32,
    ir.DenseF64ArrayAttr: np.float64,
}
_RECORDS = {
    "#stablehlo.conv<": stablehlo.ConvDimensionNumbers,
    "#stablehlo.dot<": stablehlo.DotDimensionNumbers,
    "#stablehlo.gather<": stablehlo.GatherDimensionNumbers,
    "#stablehlo.scatter<": stablehlo.ScatterDimensionNumbers,
    "#stablehlo.output_operand_alias<": stablehlo.OutputOperandAlias,
}


def read_dtype(element_type: ir.Type) -> np.dtype:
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
    return ArrayType(tuple(mlir_type.shape), read_dtype(mlir_type.element_type))


def by_name(attributes: Any) -> dict[str, Any]:
    """MLIR's dictionaries iterate differently in different versions, but all can be indexed."""
    members = (attributes[i] for i in range(len(attributes)))
    return {member.name: member.attr for member in members}


def read_attribute(attribute: Any) -> Any:
    """An operation's attribute, with Python's integers. A dictionary keeps its members' dtypes."""
    if isinstance(attribute, ir.StringAttr):
        return attribute.value_bytes.decode(errors="replace")
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(map(read_attribute, attribute))
    if type(attribute) in _INTEGER_ARRAYS:
        return tuple(attribute)
    value = _read_typed(attribute)
    return value.item() if isinstance(value, np.generic) else value


def _read_typed(attribute: Any) -> Any:
    if isinstance(attribute, ir.StringAttr):
        return attribute.value_bytes
    if isinstance(attribute, ir.BoolAttr):
        return np.bool_(attribute.value)
    if isinstance(attribute, ir.IntegerAttr | ir.FloatAttr):
        return np.array(attribute.value).astype(read_dtype(attribute.type))[()]
    if isinstance(attribute, ir.DictAttr):
        return {name: _read_typed(member) for name, member in by_name(attribute).items()}
    if isinstance(attribute, ir.DenseElementsAttr):
        return _read_elements(str(attribute), read_type(attribute.type))
    if dtype := (_INTEGER_ARRAYS | _OTHER_ARRAYS).get(type(attribute)):
        return np.array(list(attribute), dtype)
    text = str(attribute)
    if record := _RECORDS.get(text[: text.find("<") + 1]):
        fields = [name for name, member in vars(record).items() if isinstance(member, property)]
        return {name: getattr(record(attribute), name) for name in fields}
    enum = re.fullmatch(r"#stablehlo<\w+ (\w+)>", text)
    return enum[1] if enum else text


def read_complex_constant(op: Any) -> np.ndarray:
    """jaxlib aborts the process if Python touches the attribute, so this prints the operation."""
    return _read_elements(op.get_asm(use_local_scope=True), read_type(op.results[0].type))


def _read_elements(text: str, array_type: ArrayType) -> np.ndarray:
    """From the printed form, since MLIR's buffers lack bfloat16. Large ones print in hex."""
    shape, dtype = array_type
    text = text[text.index("dense<") + len("dense<") : text.index("> : ")]
    if text.startswith('"0x'):
        data = np.frombuffer(bytes.fromhex(text[3:-1]), np.uint8)
        if dtype.kind == "b" and data.size != array_type.size:
            data = np.unpackbits(data, count=array_type.size, bitorder="little")
        elements = data.view(dtype)
    else:
        part = np.finfo(dtype).dtype if dtype.kind == "c" else dtype
        numbers = [_read_number(word, part) for word in re.findall(r"[\w.+-]+", text)]
        elements = np.array(numbers, part).view(dtype)
    return np.broadcast_to(elements[0], shape) if elements.size == 1 else elements.reshape(shape)


def _read_number(word: str, dtype: np.dtype) -> Any:
    if word in ("true", "false"):
        return word == "true"
    if word.startswith("0x"):  # the bits of a float that no short decimal gives
        return np.array(int(word, 16), f"u{dtype.itemsize}").view(dtype)[()]
    return float(word) if jnp.issubdtype(dtype, jnp.floating) else int(word)


def donated_arguments(function: Any) -> list[int]:
    marks = map(by_name, by_name(function.attributes).get("arg_attrs", ()))
    donation = {"tf.aliasing_output", "jax.buffer_donor"}
    return [i for i, marked in enumerate(marks) if marked.keys() & donation]
