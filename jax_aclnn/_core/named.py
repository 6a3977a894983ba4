"""The base of the families whose operators have a fixed list of named arguments."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._core import dispatch
from jax_aclnn._core.arguments import Choice, Integer, Number, as_array
from jax_aclnn._core.operator import Operator
from jax_aclnn._core.primitive import OperatorPrimitive

Option = Choice | Integer | Number


class NamedOperator(Operator):
    """Tensors, then options. An absent tensor and a concrete number are stored as static."""

    # Tells from a public function's arguments whether it must see their values, as to warn.
    needs_attention: Callable[..., bool] | None = None

    def __init__(
        self,
        name: str,
        tensors: Sequence[str],
        options: Sequence[Option],
        optional: Sequence[str] = (),
    ) -> None:
        self.name = name
        self.tensors = (*tensors, *optional)
        self.optional = tuple(optional)
        self.options = tuple(options)
        self.numbers = tuple(option for option in options if isinstance(option, Number))
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self._signature = inspect.Signature(
            [inspect.Parameter(name, kind, default=None) for name in self.tensors]
            + [inspect.Parameter(option.name, kind, default=option.default) for option in options]
        )
        self.primitive = OperatorPrimitive(self)

    def operand_names(self, count: int, options: Mapping[str, Any]) -> list[str]:
        names = (*self.tensors, *(number.name for number in self.numbers))
        return [name for name in names if name not in options]

    def parse(self, *args: Any, **kwargs: Any) -> tuple[list[Array], dict[str, Any]]:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        values = bound.arguments
        for name in self.tensors:
            if values[name] is not None or name not in self.optional:
                values[name] = as_array(self.name, name, values[name])
        for option in self.options:
            values[option.name] = option.parse(self.name, values[option.name])
        static = {name: value for name, value in values.items() if not isinstance(value, Array)}
        return [values[name] for name in self.operand_names(0, static)], static

    def bind(self, operands: Sequence[Array], options: Mapping[str, Any]) -> list[Array]:
        """Bind for a public function. A traced option out of its range makes the result NaN."""
        named = dict(self.call(operands, **options).operands)
        verdicts = []
        for number in self.numbers:
            if number.is_bounded and number.name in named:
                verdicts.append(number.allows(named[number.name]))
                named[number.name] = jnp.where(verdicts[-1], named[number.name], number.default)
        result, *others = self.primitive.apply(list(named.values()), **options)
        for is_allowed in verdicts:
            # A root, because `debug_nans` would stop at a NaN constant that is never chosen.
            signs = (lax.full_like(result, sign, shape=()) for sign in (1, -1))
            result = lax.mul(
                result, lax.sqrt(lax.select(*jnp.broadcast_arrays(is_allowed, *signs)))
            )
        return [result, *others]

    def function(self, function: dispatch.Function) -> dispatch.Function:
        """Decorate the operator's public function."""
        tests: dict[str, dispatch.Test] = dict.fromkeys(self.tensors, dispatch.is_concrete)
        tests |= {number.name: _is_ordinary(number) for number in self.numbers}
        return dispatch.jit_when_eager(function, tests, self.needs_attention)


def _is_ordinary(number: Number) -> dispatch.Test:
    def test(value: Any) -> bool:
        if isinstance(value, int | float):
            return number.allows(value) and (isinstance(value, float) or abs(value) < 2**31)
        if value is None or not dispatch.is_concrete(value) or jnp.ndim(value):
            return False
        return not number.is_bounded or (jnp.isrealobj(value) and number.allows(float(value)))

    return test
