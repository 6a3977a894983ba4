"""Evaluation and lowering, as all three primitives of an operator share them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir, xla

from jax_aclnn._core.operator import Operator
from jax_aclnn._lowering import rule
from jax_aclnn._settings import Settings


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Strictness is for the user's arguments, not for the inside of a formula."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def result_avals(operator: Operator, avals: Sequence[Any], **params: Any) -> list[Any]:
    """Tracing keeps weak types, explicit sharding and varying axes just as JAX's own rules do."""
    with standard_promotion():
        outline = jax.make_jaxpr(lambda *xs: operator.outline(operator.call(xs, **params)))
        return list(outline(*avals).out_avals)


def register_lowering(
    primitive: Primitive,
    formula: Callable[..., Sequence[Array]],
    kernels: Callable[..., Sequence[Array]] | None,
) -> None:
    """Lower to ``formula(operands, **params)`` or ``kernels(launch, operands, **params)``."""

    def lower(ctx: mlir.LoweringRuleContext, *args: Any, settings: Settings, **params: Any) -> Any:
        def with_formula(*operands: Array) -> Sequence[Array]:
            return formula(operands, **params)

        with_kernels = kernels and (lambda launch, *operands: kernels(launch, operands, **params))
        with standard_promotion():
            return rule.lower(ctx, args, settings, with_formula, with_kernels)

    mlir.register_lowering(primitive, lower)
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
