"""``pure_callback``, ``io_callback`` and ``debug.print``: the user's own Python, inside a program.

They are lowered as for the CPU, where a custom call names its function by an index. Here that index
is a key of `_functions`, and the executor runs the function as it does a host operation.
"""

import itertools
import secrets
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import Primitive

from jax_aclnn._npu.errors import UnimplementedError
from jax_aclnn._npu.plugin import private_jax

USERS_CALLBACKS = "pure_callback", "io_callback", "debug_callback", "debug_print", "check"
TARGETS = ("xla_ffi_python_cpu_callback", "xla_ffi_partitioned_python_cpu_callback")

# A lowered program keeps its functions alive, and so does a compiled one.
_functions: weakref.WeakValueDictionary[int, Callable[..., Any]] = weakref.WeakValueDictionary()
# The names of the primitives that some of them stand for.
_primitives: weakref.WeakKeyDictionary[Callable[..., Any], str] = weakref.WeakKeyDictionary()
# From a random start, so that a program from another process finds none of ours.
_keys = itertools.count(secrets.randbits(60))


class _Registrar:
    """Stands for JAX's list of callbacks. JAX appends one, and then takes the last index."""

    def __init__(self, keep_alive: Callable[[Any], None], name: str) -> None:
        self._keep_alive, self._name, self._last_key = keep_alive, name, -1

    def append(self, function: Callable[..., Any]) -> None:
        self._last_key = next(_keys)
        _functions[self._last_key], _primitives[function] = function, self._name
        self._keep_alive(function)

    def __len__(self) -> int:
        return self._last_key + 1


def lower(primitive: Primitive, ctx: Any, *operands: Any, **params: Any) -> Any:
    # jaxlib would hand the usual list to an extension of PJRT that only its own plugins have.
    name = "" if primitive.name in USERS_CALLBACKS else primitive.name
    registrar = _Registrar(ctx.module_context.add_keepalive, name)
    return private_jax.lower_as_on_cpu(primitive, ctx, operands, params, host_callbacks=registrar)


def primitive_of(key: int) -> str:
    """The name of the primitive that the CPU runs as this callback. It is empty for a user's."""
    return _primitives[_functions[key]] if key in _functions else ""


def prepare(key: int) -> Callable[..., Sequence[np.ndarray]]:
    if (function := _functions.get(key)) is None:
        raise UnimplementedError(
            "This program calls back into Python, but was lowered in another process or for "
            "another platform. Lower it again here."
        )

    def run(*operands: np.ndarray) -> Sequence[np.ndarray]:
        try:
            return function(*operands)
        except Exception:
            raise ValueError(f"A Python callback failed.\n{traceback.format_exc()}") from None

    return run
