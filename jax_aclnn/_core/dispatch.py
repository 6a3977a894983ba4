"""Make eager calls as cheap as those of `jax.nn`."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import jax

from jax_aclnn._core.arguments import ARRAY_LIKE

Function = TypeVar("Function", bound=Callable[..., Any])
Test = Callable[[Any], bool]


@functools.cache
def _is_concrete_type(cls: type) -> bool:
    return issubclass(cls, ARRAY_LIKE) and not issubclass(cls, jax.core.Tracer)


def is_concrete(value: Any) -> bool:
    return value is None or _is_concrete_type(value.__class__)


def _is_simple(value: Any) -> bool:
    return type(value) in (str, int, bool)


def jit_when_eager(
    function: Function, dynamic: Mapping[str, Test], needs_attention: Callable[..., bool] | None
) -> Function:
    """Send ordinary eager calls through one cached `jax.jit`, and run the others as they are.

    Under a transformation that keeps Python numbers static, as a kernel's host scalars need. For
    an argument that fails its test, it lets ``function`` see the value and raise or warn.

    Args:
        function: The public function.
        dynamic: A test for each argument that `jit` traces. The other arguments are static.
        needs_attention: Tells from the arguments whether ``function`` must see their values.
    """
    tests = {name: dynamic.get(name, _is_simple) for name in inspect.signature(function).parameters}
    in_order = tuple(tests.values())
    compiled = jax.jit(function, static_argnames=[name for name in tests if name not in dynamic])

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        for test, value in zip(in_order, args):  # noqa: B905 (a keyword costs a tenth of the call)
            if not test(value):
                return function(*args, **kwargs)
        for name, value in kwargs.items():
            if name not in tests or not tests[name](value):
                return function(*args, **kwargs)
        if needs_attention is not None and needs_attention(*args, **kwargs):
            return function(*args, **kwargs)
        return compiled(*args, **kwargs)

    return cast(Function, call)


def jit_over_trees(function: Function, static: tuple[str, ...] = ()) -> Function:
    """`jax.jit`, but an argument that it cannot take gets our error instead of its own."""
    compiled = jax.jit(function, static_argnames=static)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return compiled(*args, **kwargs)
        except (TypeError, ValueError, OverflowError):
            pass
        return function(*args, **kwargs)

    return cast(Function, call)
