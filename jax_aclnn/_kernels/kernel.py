"""The declaration of an aclnn kernel."""

import ast
import copy
import re
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

MAX_RANK = 8
# The handler passes 64 arguments at most, two of them its own.
MAX_PARAMETERS = 62
CHIPS = ("910", "A2", "A3", "950", "310P", "310B")

# Each C type of a phase-1 parameter, and its name in a custom call's `arguments` attribute.
KINDS = {
    "aclTensor*": "tensor",
    "aclTensorList*": "tensors",
    "aclScalar*": "scalar",
    "aclScalarList*": "scalars",
    "aclIntArray*": "ints",
    "aclBoolArray*": "bools",
    "aclDataType": "dtype",
    "char*": "str",
    "bool": "bool",
    "int8_t": "i8",
    "int": "i32",
    "int32_t": "i32",
    "int64_t": "i64",
    "uint64_t": "u64",
    "float": "f32",
    "double": "f64",
}

_EXAMPLES = {
    "name": "such as 'aclnnRmsNorm'",
    "parameters": "such as 'aclTensor* x, out aclTensor* y'",
    "chips": "such as 'A2 A3'",
}

_PARAMETER = re.compile(
    r"((?P<out>out(\((?P<dtype>\w+)\))?\s+)|(?P<inout>inout\s+))?(const\s+)?"
    r"(?P<type>\w+(\s*\*+\s*|\s+))(?P<name>[A-Za-z_]\w*)(\s*=\s*(?P<constant>.+))?",
    re.ASCII | re.DOTALL,
)
# A comma that is not inside a constant's brackets.
_SEPARATOR = re.compile(r",(?![^\[\]{}]*[\]}])")
_C_WORDS = {"true": "True", "false": "False", "null": "None", "nullptr": "None", "NULL": "None"}

# The name of every `Kernel`, for `export_safety_checks` and `register_targets`.
KERNEL_NAMES: set[str] = set()


class Parameter(NamedTuple):
    name: str
    kind: str
    is_output: bool = False
    dtype: np.dtype | None = None
    is_in_place: bool = False

    @property
    def is_tensor(self) -> bool:
        return self.kind in ("tensor", "tensors")


def _parse_constant(kernel: str, parameter: Parameter, text: str) -> Any:
    """A C or Python literal. A dtype is given by its name."""
    literal = text.replace("{", "[").replace("}", "]")
    if parameter.kind != "str" or text in _C_WORDS:
        literal = re.sub(r"\w+", lambda word: _C_WORDS.get(word[0], word[0]), literal)
    try:
        value = jnp.dtype(text) if parameter.kind == "dtype" else ast.literal_eval(literal)
    except (SyntaxError, TypeError, ValueError):
        raise ValueError(
            f"{kernel}: cannot read {text!r}, the constant for {parameter.name!r}. Write one such "
            'as false, -1, 0.5, [1, 1], "BSND", float32 or null.'
        ) from None
    if parameter.is_tensor and value is not None:
        raise ValueError(f"{kernel}: the only constant for the tensor {parameter.name!r} is null.")
    return value


def _parse_parameter(kernel: str, text: str, constants: dict[str, Any]) -> Parameter:
    """If it has a constant, that is added to ``constants``."""
    match = _PARAMETER.fullmatch(text.strip())
    if match is None:
        raise ValueError(
            f"{kernel}: cannot read the parameter {text.strip()!r}. Write a C type and a name, "
            "such as 'aclTensor* x', 'double epsilon' or 'out aclTensor* y'."
        )
    name, c_type = match["name"], "".join(match["type"].split())
    if c_type in ("uint64_t*", "aclOpExecutor**"):
        raise ValueError(f"{kernel}: leave out {name!r}; the handler passes the last two itself.")
    if c_type not in KINDS:
        raise ValueError(f"{kernel}: {name!r} has the type {c_type}; known are {', '.join(KINDS)}.")
    try:
        dtype = jnp.dtype(match["dtype"]) if match["dtype"] else None
    except TypeError:
        raise ValueError(f"{kernel}: {name!r} has the unknown dtype {match['dtype']}.") from None
    is_in_place = bool(match["inout"])
    parameter = Parameter(
        name, KINDS[c_type], bool(match["out"]) or is_in_place, dtype, is_in_place
    )
    if parameter.is_output and not parameter.is_tensor:
        raise ValueError(f"{kernel}: the output {name!r} must be an aclTensor* or aclTensorList*.")
    if match["constant"]:
        constants[name] = _parse_constant(kernel, parameter, match["constant"])
    return parameter


class Kernel:
    """The name and C parameters of an aclnn kernel.

    Making one loads nothing. Its name is noted for `export_safety_checks` and `register_targets`.

    Args:
        name: The name without `GetWorkspaceSize`, such as `"aclnnRmsNorm"`.
        parameters: Those of `<name>GetWorkspaceSize` in order, without the last two. Put `out`
            before each output, or `out(float32)` if the kernel writes it in a fixed dtype.
            Put `inout` before a tensor that it updates in place. Fix a parameter with a constant,
            as in `bool is_result = false`. `const` is optional, and the names are yours to choose.
        chips: The chips that the vendor lists it for, of `910 A2 A3 950 310P 310B`. Used only
            to explain a failure.

    Examples:
        >>> jax_aclnn.Kernel("aclnnSilu", "aclTensor* x, out aclTensor* y")
        Kernel('aclnnSilu')
    """

    def __init__(self, name: str, parameters: str, chips: str = "") -> None:
        for argument, value in {"name": name, "parameters": parameters, "chips": chips}.items():
            if not isinstance(value, str):
                example = _EXAMPLES[argument]
                raise TypeError(
                    f"Kernel: {argument} is {value!r}, but must be one string, {example}."
                )
        if not re.fullmatch(r"aclnn\w+", name, re.ASCII) or name.endswith("GetWorkspaceSize"):
            raise ValueError(
                f"{name!r} is not a kernel's name. Give its C name, which starts with 'aclnn', "
                f"without 'GetWorkspaceSize', {_EXAMPLES['name']}."
            )
        self.name = name
        self.constants: dict[str, Any] = {}
        self.parameters = tuple(
            _parse_parameter(name, text, self.constants) for text in _SEPARATOR.split(parameters)
        )
        self.chips = tuple(chips.split())

        names = [p.name for p in self.parameters]
        if len(names) > MAX_PARAMETERS:
            raise ValueError(
                f"{name} has {len(names)} parameters, but the most is {MAX_PARAMETERS}."
            )
        if repeated := sorted({n for n in names if names.count(n) > 1}):
            raise ValueError(f"{name}: more than one parameter is named {repeated[0]!r}.")
        if not self.outputs:
            raise ValueError(f"{name}: no parameter is marked `out`, as in 'out aclTensor* y'.")
        if unknown := [chip for chip in self.chips if chip not in CHIPS]:
            raise ValueError(f"{name}: unknown chip {unknown[0]!r}; known are {' '.join(CHIPS)}.")
        KERNEL_NAMES.add(name)

    @property
    def inputs(self) -> tuple[Parameter, ...]:
        variable = (p for p in self.parameters if p.name not in self.constants)
        return tuple(p for p in variable if not p.is_output or p.is_in_place)

    @property
    def outputs(self) -> tuple[Parameter, ...]:
        return tuple(p for p in self.parameters if p.is_output and p.name not in self.constants)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        KERNEL_NAMES.add(self.name)

    def __repr__(self) -> str:
        return f"Kernel({self.name!r})"


def with_input(kernel: Kernel, name: str) -> Kernel:
    """The same kernel, for a call in which it does not write the output ``name``."""
    changed = copy.copy(kernel)
    changed.parameters = tuple(
        p._replace(is_output=False) if p.name == name else p for p in kernel.parameters
    )
    return changed
