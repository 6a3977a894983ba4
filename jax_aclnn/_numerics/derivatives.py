"""Attach hand-written derivatives to an elementwise formula."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jax_aclnn._compat import vary_alike

Formula = Callable[..., Array]


def with_derivatives(*partials: Formula | None) -> Callable[[Formula], Formula]:
    """Give a formula one rule per argument: ``rule(tangent, *arguments)``, or None for zero.

    A rule is linear in its tangent and may select instead of multiplying, which keeps a NaN
    out of a flat region. Higher derivatives differentiate the rules.
    """

    def decorate(value: Formula) -> Formula:
        @jax.custom_jvp
        def formula(*arguments: Any) -> Array:
            return varying_like(arguments, value(*arguments))

        def jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
            result = formula(*primals)
            terms = [
                partial(tangent, *primals)
                for partial, tangent in zip(partials, tangents, strict=True)
                if partial is not None and not isinstance(tangent, SymbolicZero)
            ]
            total = functools.reduce(operator.add, terms or [jnp.zeros_like(result)])
            return result, varying_like(result, total)

        formula.defjvp(jvp, symbolic_zeros=True)
        return formula

    return decorate


def slopes_first(formula: Formula) -> Formula:
    """Have an elementwise formula work out each slope before it multiplies a cotangent by it.

    Reverse mode takes the cotangent through the factors one by one, so it may overflow on the way
    to a result that fits, and then give NaN at a factor of 0.
    """

    def rule(position: int, tangent: Array, *arguments: Array) -> Array:
        x, before, after = arguments[position], arguments[:position], arguments[position + 1 :]
        _, slope = jax.jvp(lambda x: formula(*before, x, *after), (x,), (jnp.ones_like(x),))
        return tangent * slope

    def decorated(*arguments: Array) -> Array:
        rules = (functools.partial(rule, position) for position in range(len(arguments)))
        return with_derivatives(*rules)(formula)(*arguments)

    return decorated


def varying_like(others: Any, x: Array) -> Array:
    """Inside `shard_map`, `jnp.where` on empty arrays forgets the axes that they vary over."""
    arrays = [x, *jax.tree.leaves(others)]
    return vary_alike(arrays)[0] if any(0 in jnp.shape(array) for array in arrays) else x


@with_derivatives(lambda tangent, *_: tangent, None)
def replace_value(_: Array, value: Array) -> Array:
    """``value``, with the derivatives of the first argument, whose own value XLA then drops."""
    return value
