"""Turn any aclnn kernel into a JAX function."""

from __future__ import annotations

import functools
import inspect
import pkgutil
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jax_aclnn._core import arguments
from jax_aclnn._core.options import check_static
from jax_aclnn._errors import AclnnTypeError
from jax_aclnn._families.custom import Custom
from jax_aclnn._families.custom_backward import BackwardFunction
from jax_aclnn._families.custom_rows import GRADIENT, Rows
from jax_aclnn._kernels import encoding, targets
from jax_aclnn._kernels.kernel import Kernel, Parameter


def define(
    name: str,
    kernel: Kernel,
    reference: Callable[..., Any],
    *,
    backward: Kernel | Callable[..., Any] | None = None,
    core_rank: Mapping[str, int] | None = None,
    axes: Mapping[str, str | None] | None = None,
    dtypes: Sequence[DTypeLike] = arguments.FLOATS,
) -> Callable[..., Any]:
    """Make a function that runs `kernel` on Ascend backends and `reference` on the others.

    It has the signature of `reference`, works under `jit`, `vmap` and differentiation, and can be
    pickled.

    Args:
        name: The name of the function; its primitive is `aclnn_<name>`.
        kernel: The forward kernel.
        reference: The same mathematics in jnp, with a parameter named after each of the kernel's
            inputs, returning its outputs in order. It also gives their shapes and dtypes, and
            every derivative that `backward` does not.
        backward: The kernel for reverse mode. Name each input after a forward input or output,
            or `grad_<output>`, and each output `grad_<input>`. Or a function, for a gradient that
            takes several kernels or depends on shapes. Its parameters are named in the same way,
            and it returns the gradient of each tensor input, in a tuple or in a dict by name.
        core_rank: For each tensor that is a stack of independent rows, the number of its last
            axes that make one row. `vmap` over these is then one launch, and they may be sharded.
            `vmap` over any other argument launches once for each example.
        axes: For each integer parameter that names axes, the tensor that they belong to; None for
            one that does not. An integer that is not listed, and could be an axis, makes `vmap`
            launch once for each example and keeps the rows from being sharded.
        dtypes: The floating-point dtypes that the kernel takes.

    Examples:
        >>> silu = jax_aclnn.define(
        ...     "my_silu",
        ...     jax_aclnn.Kernel("aclnnSilu", "aclTensor* x, out aclTensor* y"),
        ...     lambda x: x * jax.nn.sigmoid(x),
        ...     core_rank={"x": 0},
        ... )
        >>> with jax_aclnn.backend("emulator"):
        ...     print(jax.grad(silu)(0.0))
        0.5
    """
    if not all(isinstance(value, Mapping | None) for value in (core_rank, axes)):
        raise TypeError(
            f"{name}: core_rank and axes must be dicts, as in {{'x': 1}} and {{'dim': 'x'}}."
        )
    if not isinstance(dtypes, list | tuple) or not dtypes:
        raise TypeError(f"{name}: dtypes is {dtypes!r}, but must be a list of at least one dtype.")
    signature = _checked_signature(name, kernel, reference)
    declaration = name, kernel, reference, backward, core_rank, axes, dtypes
    connected: Kernel | BackwardFunction | None = None
    if callable(backward):
        connected = BackwardFunction(name, kernel, backward)
    elif backward is not None:
        _check_backward(name, kernel, connected := backward)
    for each in (kernel, backward):
        if isinstance(each, Kernel):
            _check_constants(each)
    rows = Rows(kernel, dict(core_rank or {}), dict(axes or {}))
    rows.check_declaration(name)
    operator = Custom(name, kernel, reference, connected, rows, tuple(map(jnp.dtype, dtypes)))
    targets.register_early(k.name for k in operator.kernels)
    return _DefinedFunction(operator, signature, declaration, sys._getframe(1).f_globals)


class _DefinedFunction:
    """``scope`` holds the variables of the module that called `define`."""

    def __init__(
        self,
        operator: Custom,
        signature: inspect.Signature,
        declaration: tuple[Any, ...],
        scope: Mapping[str, Any],
    ) -> None:
        name, _, reference, *_ = declaration
        functools.update_wrapper(self, reference, updated=())
        self.__name__ = self.__qualname__ = name
        self._operator, self._signature = operator, signature
        self._declaration, self._scope = declaration, scope

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        inputs = self._operator.forward_kernels[0].inputs
        return self._operator(
            {p.name: _converted(self.__name__, p, bound.arguments[p.name]) for p in inputs}
        )

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """In a class it becomes a method, as any function does."""
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        """By name if it is a module's variable, as functions are. Otherwise it is defined anew."""
        module = self._scope.get("__name__", "")
        variable = next((name for name, value in self._scope.items() if value is self), None)
        # Another process has another `__main__`, so that serves only if a lambda must be found.
        has_lambda = any("<" in getattr(part, "__qualname__", "") for part in self._declaration)
        if variable and module in sys.modules and (module != "__main__" or has_lambda):
            return pkgutil.resolve_name, (f"{module}:{variable}",)
        return _define_again, self._declaration

    def __repr__(self) -> str:
        return f"<function {self.__name__} from jax_aclnn.define>"


def _define_again(name: str, kernel: Kernel, reference: Any, *options: Any) -> Callable[..., Any]:
    named = zip(("backward", "core_rank", "axes", "dtypes"), options, strict=True)
    return define(name, kernel, reference, **dict(named))


def _check_constants(kernel: Kernel) -> None:
    for parameter in kernel.parameters:
        if parameter.name in kernel.constants:
            encoding.encode(kernel.name, parameter, kernel.constants[parameter.name])


def _converted(owner: str, parameter: Parameter, value: Any) -> Any:
    """An array, a list of arrays, or a hashable value that the kernel's C type can hold."""
    name, kind = parameter.name, parameter.kind
    if parameter.is_tensor and value is None:
        return None
    if kind == "tensor":
        convert = arguments.as_float if isinstance(value, float) else arguments.as_array
        return convert(owner, name, value)
    if kind == "tensors":
        if not isinstance(value, list | tuple) or not value:
            raise AclnnTypeError(f"{owner}: {name} must be a list of at least one array, or None.")
        return [arguments.as_array(owner, f"{name}[{i}]", x) for i, x in enumerate(value)]
    value = arguments.unwrapped(value)
    if kind == "scalar" and isinstance(value, jax.core.Tracer):
        arguments.as_scalar(owner, name, value)
        return arguments.weakly_typed(value, value.dtype)  # as the Python number is below
    for leaf in jax.tree.leaves(value):
        check_static(owner, name, leaf)
    if isinstance(value, Array | np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Iterable) and not isinstance(value, str):
        value = tuple(value)
    encoding.encode(owner, parameter, value)
    return value


def _checked_signature(name: str, kernel: Kernel, reference: Any) -> inspect.Signature:
    if not (isinstance(name, str) and name.isidentifier()):
        raise ValueError(f"define: name is {name!r}, but must be an identifier such as 'rms_norm'.")
    _check_is_kernel(name, "kernel", kernel)
    if not callable(reference):
        raise TypeError(f"{name}: reference is {reference!r}, but must be a jnp function.")
    signature = inspect.signature(reference)
    inputs = [p.name for p in kernel.inputs]
    by_keyword = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    named = [p.name for p in signature.parameters.values() if p.kind in by_keyword]
    if sorted(named) != sorted(inputs) or len(named) != len(signature.parameters):
        raise TypeError(
            f"{name}: the reference takes {signature}, but must take the inputs of {kernel.name} "
            f"by name: {', '.join(inputs)}."
        )
    if not any(p.is_tensor for p in kernel.inputs):
        raise ValueError(f"{name}: {kernel.name} must have a tensor among its inputs.")
    return signature


def _check_is_kernel(owner: str, name: str, value: Any) -> None:
    if not isinstance(value, Kernel):
        raise TypeError(f"{owner}: {name} is {value!r}, but must be a jax_aclnn.Kernel.")


def _check_backward(name: str, forward: Kernel, backward: Kernel) -> None:
    _check_is_kernel(name, "backward", backward)
    if in_place := [p.name for p in backward.inputs if p.is_in_place]:
        raise ValueError(
            f"{name}: {backward.name} updates {in_place[0]!r} in place. Define it by itself, and "
            "call it from a function that you give as backward."
        )
    readable = {p.name: p for p in forward.parameters}
    readable |= {GRADIENT + p.name: p for p in forward.outputs}
    writable = {GRADIENT + p.name: p for p in forward.inputs if p.is_tensor}
    for parameter in (p for p in backward.parameters if p.name not in backward.constants):
        known = writable if parameter.is_output else readable
        side = "output" if parameter.is_output else "input"
        if parameter.name not in known:
            raise ValueError(
                f"{name}: nothing connects to the {side} {parameter.name!r} of {backward.name}. "
                f"Name it {arguments.one_of(list(known))}; or give it a constant, as in "
                f"`{parameter.name} = {'null' if parameter.is_tensor else 0}`."
            )
        kinds = {parameter.kind, known[parameter.name].kind}
        if len(kinds) > 1 and kinds & {"tensor", "tensors"}:
            raise TypeError(
                f"{name}: {parameter.name!r} has one type in {backward.name} and another in "
                f"{forward.name}."
            )
