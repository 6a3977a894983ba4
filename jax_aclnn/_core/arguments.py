"""Convert and check array arguments. Each error names the function, the argument and the fix."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._errors import PARAM_INVALID, PARAM_NULLPTR, AclnnTypeError, AclnnValueError
from jax_aclnn._kernels.kernel import MAX_RANK

FLOAT32 = np.dtype("float32")
FLOATS = (FLOAT32, np.dtype("float16"), np.dtype(jnp.bfloat16))
_ARRAY_LIKE = (Array, np.ndarray, np.generic, bool, int, float, complex)


# The types that `are_concrete` has passed, whatever their value. An eager call tests only this.
_concrete_types: set[type] = {type(None)}


def are_concrete(values: Sequence[Any]) -> bool:
    """Whether none is traced, and `jax.jit` takes each as it is."""
    return _concrete_types.issuperset(map(type, values)) or all(map(_is_concrete, values))


def _is_concrete(value: Any) -> bool:
    if (cls := type(value)) is int:
        return -(2**31) <= value < 2**31
    if issubclass(cls, _ARRAY_LIKE) and not issubclass(cls, jax.core.Tracer):
        _concrete_types.add(cls)
    return cls in _concrete_types


def can_jit_take(leaves: Sequence[Any]) -> bool:
    return are_concrete(leaves) or all(
        isinstance(leaf, jax.core.Tracer) or _is_concrete(leaf) for leaf in leaves
    )


def unwrapped(value: Any) -> Any:
    """The array inside a container such as Flax's ``Param``; anything else as it is."""
    is_wrapper = not isinstance(value, Array) and hasattr(value, "__jax_array__")
    return value.__jax_array__() if is_wrapper else value


def is_array_like(value: Any) -> bool:
    # Under a transformation JAX 0.8 wraps a NumPy array in a private class of its own.
    return isinstance(value, _ARRAY_LIKE) or (
        hasattr(value, "__array__") and isinstance(getattr(value, "dtype", None), np.dtype)
    )


def as_array(owner: str, name: str, value: Any) -> Array:
    if isinstance(value, Array):
        return value
    if value is None:
        raise AclnnTypeError(f"{owner}: {name} is None, but must be an array.", PARAM_NULLPTR)
    value = unwrapped(value)
    if not is_array_like(value):
        hint = f" Convert it with jnp.asarray({name})." * isinstance(value, list | tuple | range)
        raise AclnnTypeError(
            f"{owner}: {name} is a {type(value).__name__}, but must be a JAX or NumPy array or a "
            f"Python scalar.{hint}"
        )
    is_past_int32 = isinstance(value, int) and not _is_concrete(value)
    return jnp.asarray(float(value) if is_past_int32 else value)


def as_float(owner: str, name: str, value: Any) -> Array:
    """An array of a supported dtype. A Python scalar becomes a weakly typed float32."""
    array = as_array(owner, name, value)
    if array.dtype not in FLOATS and array.ndim == 0 and _is_weak_real(array):
        return weakly_typed(array, FLOAT32)
    check_dtype(owner, name, array.dtype)
    return array


def as_dtype_of(owner: str, name: str, value: Any, like: Array) -> Array:
    """A weight, in the dtype of ``like``."""
    array = as_array(owner, name, value)
    return cast(array if adopts_dtype(array) else as_float(owner, name, array), like.dtype)


def as_scalar(owner: str, name: str, value: Any) -> Array:
    """A real scalar of any dtype as float32, which is how the kernels read it."""
    array = as_array(owner, name, value)
    if array.ndim:
        raise AclnnValueError(
            f"{owner}: {name} has shape {array.shape}, but must be a scalar. To use a value for "
            "each example, map over it with jax.vmap."
        )
    if not (adopts_dtype(array) or jnp.issubdtype(array.dtype, jnp.floating)):
        raise AclnnTypeError(f"{owner}: {name} has dtype {array.dtype}, but must be a real number.")
    return array.astype(FLOAT32)


def _is_weak_real(array: Array) -> bool:
    return jax.typeof(array).weak_type and not jnp.iscomplexobj(array)


def adopts_dtype(array: Array) -> bool:
    """Whether it takes the dtype of a float beside it, as integers and weak types do."""
    return jnp.issubdtype(array.dtype, jnp.integer) or array.dtype == bool or _is_weak_real(array)


def cast(array: Array, dtype: np.dtype) -> Array:
    """``astype`` that keeps a weak type when there is nothing to convert."""
    return array if array.dtype == dtype else array.astype(dtype)


def weakly_typed(array: Array, dtype: np.dtype) -> Array:
    return lax.convert_element_type_p.bind(array, new_dtype=dtype, weak_type=True, sharding=None)


def broadcast_with(array: Array, other: Array) -> Array:
    """For abstract evaluation: ``array``'s dtype, with the shape and sharding of both together."""
    return lax.add(array, weakly_typed(other, array.dtype))


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    sizes = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in sizes)


def promoted_dtype(arrays: Sequence[Array]) -> np.dtype:
    """As JAX promotes, strict mode included, but never x64's default float."""
    strong = {array.dtype for array in arrays if not array.weak_type}
    return jnp.result_type(*strong) if strong else arrays[0].dtype


def check_dtype(owner: str, name: str, dtype: Any, allowed: Sequence[np.dtype] = FLOATS) -> None:
    if dtype not in allowed:
        source = f"{name}.real" if jnp.issubdtype(dtype, jnp.complexfloating) else name
        raise AclnnTypeError(
            f"{owner}: {name} has dtype {dtype}, but must be {one_of(allowed)}. "
            f"Convert it with {source}.astype(jnp.{allowed[0]})."
        )


def check_tensor(
    owner: str,
    name: str,
    dtype: Any,
    shape: Sequence[int],
    rank_status: int = PARAM_INVALID,
    dtypes: Sequence[np.dtype] = FLOATS,
) -> None:
    """Refuse a dtype or a rank that no kernel takes."""
    check_dtype(owner, name, dtype, dtypes)
    if len(shape) > MAX_RANK:
        raise rank_error(owner, name, shape, rank_status)


def rank_error(owner: str, name: str, shape: Sequence[int], status: int) -> AclnnValueError:
    return AclnnValueError(
        f"{owner}: {name} has rank {len(shape)} (shape {shape}), but the most is {MAX_RANK}. "
        "Merge axes with reshape, or map over some with jax.vmap.",
        status,
    )


def one_of(choices: Sequence[Any]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last
