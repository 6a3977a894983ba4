"""Convert and check arguments. Each error names the function, the argument and the fix."""

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._errors import PARAM_INVALID, PARAM_NULLPTR, AclnnTypeError, AclnnValueError
from jax_aclnn._lowering.kernel import MAX_RANK

FLOATS = tuple(map(jnp.dtype, ("float32", "float16", "bfloat16")))
ARRAY_LIKE = (Array, np.ndarray, np.generic, bool, int, float, complex)


def unwrapped(value: Any) -> Any:
    """The array inside a container such as Flax's ``Param``; anything else as it is."""
    is_wrapper = not isinstance(value, Array) and hasattr(value, "__jax_array__")
    return value.__jax_array__() if is_wrapper else value


def is_array_like(value: Any) -> bool:
    # Under a transformation JAX 0.8 wraps a NumPy array in a private class of its own.
    is_wrapped = hasattr(value, "__array__") and isinstance(getattr(value, "dtype", 0), np.dtype)
    return isinstance(value, ARRAY_LIKE) or is_wrapped


def as_array(owner: str, name: str, value: Any) -> Array:
    if value is None:
        raise AclnnTypeError(f"{owner}: {name} is None, but must be an array.", PARAM_NULLPTR)
    value = unwrapped(value)
    if not is_array_like(value):
        raise AclnnTypeError(
            f"{owner}: {name} is a {type(value).__name__}, but must be a JAX or NumPy array or a "
            f"Python scalar. Convert it with jnp.asarray({name})."
        )
    return jnp.asarray(value)


def as_float(owner: str, name: str, value: Any) -> Array:
    """An array of a supported dtype. A Python scalar becomes a weakly typed float32."""
    array = as_array(owner, name, value)
    is_python_scalar = array.weak_type and array.ndim == 0 and not jnp.iscomplexobj(array)
    if is_python_scalar and array.dtype not in FLOATS:
        return weakly_typed(array, FLOATS[0])
    check_dtype(owner, name, array.dtype)
    return array


def as_dtype_of(owner: str, name: str, value: Any, like: Array) -> Array:
    """A weight, in the dtype of ``like``."""
    array = as_array(owner, name, value)
    return cast(array if has_no_precision(array) else as_float(owner, name, array), like.dtype)


def has_no_precision(array: Array) -> bool:
    """Whether it takes the dtype of a float beside it: an integer, or a weakly typed real."""
    return is_integral(array) or (array.weak_type and not jnp.iscomplexobj(array))


def is_integral(array: Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.integer) or array.dtype == bool


def cast(array: Array, dtype: np.dtype) -> Array:
    """``astype`` that keeps a weak type when there is nothing to convert."""
    return array if array.dtype == dtype else array.astype(dtype)


def joined(array: Array, other: Array) -> Array:
    """For outlines: typed like ``array``, but broadcast and sharded together with ``other``."""
    return lax.add(array, weakly_typed(other, array.dtype))


def weakly_typed(array: Array, dtype: np.dtype) -> Array:
    return lax.convert_element_type_p.bind(array, new_dtype=dtype, weak_type=True, sharding=None)


def promote(arrays: Sequence[Array]) -> list[Array]:
    """Promote as JAX does, strict mode included, but never to x64's default float."""
    strong = {array.dtype for array in arrays if not array.weak_type}
    dtype = jnp.result_type(*strong) if strong else arrays[0].dtype
    return [cast(array, dtype) for array in arrays]


def check_dtype(owner: str, name: str, dtype: Any, allowed: Sequence[np.dtype] = FLOATS) -> None:
    if dtype not in allowed:
        raise AclnnTypeError(
            f"{owner}: {name} has dtype {dtype}, but must be {one_of(allowed)}. "
            f"Convert it with {name}.astype(jnp.{allowed[0]})."
        )


def check_rank(owner: str, name: str, shape: Sequence[int], status: int = PARAM_INVALID) -> None:
    if len(shape) > MAX_RANK:
        raise AclnnValueError(
            f"{owner}: {name} has rank {len(shape)} (shape {shape}), but the most is {MAX_RANK}. "
            "Merge axes with reshape, or map over some with jax.vmap.",
            status,
        )


def one_of(choices: Sequence[Any]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def check_static(owner: str, name: str, value: Any) -> None:
    if isinstance(value, jax.core.Tracer):
        raise AclnnTypeError(
            f"{owner}: {name} is traced, but must be known when tracing. Mark it static, as in "
            f'jax.jit(f, static_argnames="{name}"), or close over it.'
        )


def as_integer(owner: str, name: str, value: Any) -> int:
    check_static(owner, name, value)
    try:
        return operator.index(value)
    except TypeError:
        raise AclnnTypeError(f"{owner}: {name} is {value!r}, but must be an integer.") from None


def as_scalar(owner: str, name: str, value: Any) -> Array:
    """A real scalar of any dtype as float32, which is how the kernels read it."""
    array = as_array(owner, name, float(value) if isinstance(value, int) else value)
    if array.ndim:
        raise AclnnValueError(
            f"{owner}: {name} has shape {array.shape}, but must be a scalar. To use a value for "
            "each example, map over it with jax.vmap."
        )
    if not (is_integral(array) or jnp.issubdtype(array.dtype, jnp.floating)):
        raise AclnnTypeError(f"{owner}: {name} has dtype {array.dtype}, but must be a real number.")
    return array.astype(jnp.float32)


@dataclasses.dataclass(frozen=True)
class Choice:
    """A static option with a few allowed values, the first of which is the default."""

    name: str
    values: tuple[Any, ...]

    @property
    def default(self) -> Any:
        return self.values[0]

    def parse(self, owner: str, value: Any) -> Any:
        check_static(owner, self.name, value)
        if np.ndim(value) or value not in self.values:
            allowed = one_of([repr(choice) for choice in self.values])
            raise AclnnValueError(f"{owner}: {self.name} is {value!r}, but must be {allowed}.")
        return self.values[self.values.index(value)]


@dataclasses.dataclass(frozen=True)
class Integer:
    """A static integer option."""

    name: str
    default: int

    def parse(self, owner: str, value: Any) -> int:
        return as_integer(owner, self.name, value)


@dataclasses.dataclass(frozen=True)
class Number:
    """A real option: an operand if it is traced, and otherwise static."""

    name: str
    default: float
    low: float = -math.inf
    high: float = math.inf
    is_rounded_to_x: bool = False

    @property
    def is_bounded(self) -> bool:
        return math.isfinite(self.low) or math.isfinite(self.high)

    def allows(self, value: Any) -> Any:
        return (self.low <= value) & (value <= self.high)

    def parse(self, owner: str, value: Any) -> float | Array:
        value = unwrapped(value)
        if not isinstance(value, int | float | np.integer | np.floating):
            scalar = as_scalar(owner, self.name, value)
            if isinstance(value, jax.core.Tracer):
                return scalar
        if not self.allows(float(value)):
            span = f" from {self.low:g} to {self.high:g}" if self.is_bounded else ""
            raise AclnnValueError(f"{owner}: {self.name} is {value}, but must be a number{span}.")
        return float(value)
