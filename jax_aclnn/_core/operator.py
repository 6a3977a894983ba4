"""The base class of the families."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._core import arguments
from jax_aclnn._core.call import Call
from jax_aclnn._core.definition import Definition
from jax_aclnn._core.options import Option, Real
from jax_aclnn._core.primitive import OperatorPrimitive
from jax_aclnn._core.samples import Sample
from jax_aclnn._kernels.kernel import Kernel
from jax_aclnn._kernels.npu_backend import has_live_npu
from jax_aclnn._settings import Settings

_PLAIN_TYPES = frozenset({float, int, str, bool, type(None)})


class Operator(Definition):
    """A `Definition` with its primitive, and the way there from a user's arguments."""

    def __init__(
        self,
        name: str,
        *,
        tensors: Sequence[str] = (),
        optional_tensors: Sequence[str] = (),
        options: Sequence[Option] = (),
        forward_kernels: Sequence[Kernel],
        backward_kernels: Sequence[Kernel] = (),
        samples: Sequence[Sample] = (),
    ) -> None:
        self.name = self.function_name = name
        self.tensors, self.optional_tensors = (*tensors, *optional_tensors), optional_tensors
        self.options = tuple(options)
        self.reals = tuple(option for option in options if isinstance(option, Real))
        self.forward_kernels = tuple(forward_kernels)
        self.backward_kernels = tuple(backward_kernels)
        self.kernels = self.forward_kernels + self.backward_kernels
        self.samples = tuple(samples)
        self.primitive = OperatorPrimitive(self)
        self._bind_jitted = jax.jit(self._bind_eager_call, static_argnums=0)
        self._split_options = functools.lru_cache(typed=True)(self._static_and_traced)

    def __call__(self, *values: Any) -> Any:
        """The body of the public function, which passes the tensors and then the options."""
        count = len(self.tensors)
        tensors, options = values[:count], values[count:]
        is_eager = arguments.are_concrete(tensors)
        if not (is_eager and _PLAIN_TYPES.issuperset(map(type, options))):
            options = self._parse_options(options)  # which makes a concrete array a Python number
            if not (is_eager and _PLAIN_TYPES.issuperset(map(type, options))):
                return self._bind_checking_traced_options(tensors, list(options))
        static, traced = self._split_options(*options)
        return self._bind_jitted(static, *tensors, *traced)

    def _parse_options(self, values: Sequence[Any]) -> tuple[Any, ...]:
        pairs = zip(self.options, values, strict=True)
        return tuple(option.parse(self.name, value) for option, value in pairs)

    def _static_and_traced(self, *values: Any) -> tuple[tuple[Any, ...], tuple[float, ...]]:
        """An eager call is one cached `jit`. A real option is traced, so it compiles only once."""
        static, traced = [], []
        for option, value in zip(self.options, self._parse_options(values), strict=True):
            is_traced = isinstance(option, Real) and self._should_trace(option, value)
            static.append(None if is_traced else value)
            traced += [value] * is_traced
        return tuple(static), tuple(traced)

    def _bind_eager_call(self, static: tuple[Any, ...], *values: Any) -> Any:
        traced = (jnp.asarray(value, jnp.float32) for value in values[len(self.tensors) :])
        options = [next(traced) if value is None else value for value in static]
        return self.bind(self.convert(*values[: len(self.tensors)]), options)

    def _bind_checking_traced_options(self, tensors: Sequence[Any], options: list[Any]) -> Any:
        """A traced option out of its range never reaches a kernel, and makes the result NaN."""
        are_allowed = []
        for i, option in enumerate(self.options):
            if isinstance(option, Real) and isinstance(options[i], Array):
                are_allowed.append(option.allows(options[i]))
                options[i] = jnp.where(are_allowed[-1], options[i], option.default)
        results = self.bind(self.convert(*tensors), options)
        for is_allowed in are_allowed:
            results = jax.tree.map(lambda y, ok=is_allowed: nan_unless(ok, y), results)
        return results

    def convert(self, *tensors: Any) -> Sequence[Array | None]:
        """The public function's conveniences: make arrays that the primitive takes."""
        return [arguments.as_float(self.name, "x", *tensors)]

    def bind(self, tensors: Sequence[Array | None], options: Sequence[Any]) -> Any:
        """Bind the primitive for the public function."""
        return self.primitive.bind_call(self.make_call(tensors, options))

    def make_call(self, tensors: Sequence[Array | None], options: Sequence[Any]) -> Call:
        """Arrays become operands. Everything else is static, and an absent tensor is left out."""
        names = (*self.tensors, *(option.name for option in self.options))
        given = list(zip(names, (*tensors, *options), strict=True))
        return Call(
            {name: value for name, value in given if isinstance(value, Array)},
            {name: value for name, value in given if not isinstance(value, Array | None)},
        )

    def parse_bind(self, *args: Any, **kwargs: Any) -> Call:
        defaults = dict.fromkeys(self.tensors) | {o.name: o.default for o in self.options}
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature([inspect.Parameter(name, kind) for name in defaults])
        values = defaults | signature.bind_partial(*args, **kwargs).arguments
        tensors = [
            None
            if values[name] is None and name in self.optional_tensors
            else arguments.as_array(self.name, name, values[name])
            for name in self.tensors
        ]
        return self.make_call(tensors, [o.parse(self.name, values[o.name]) for o in self.options])

    def with_traced_numbers(self, call: Call, settings: Settings) -> Call:
        numbers = {
            real.name: jnp.asarray(call.options[real.name], jnp.float32)
            for real in self.reals
            if self._should_trace(real, call.options.get(real.name, real.default))
        }
        options = {name: value for name, value in call.options.items() if name not in numbers}
        return Call({**call.operands, **numbers}, options, call.batch)

    def _should_trace(self, option: Real, value: object) -> bool:
        """On ``npu`` a kernel can take only a static number, which is worth a compilation."""
        return value != option.default and not has_live_npu()


def nan_unless(is_allowed: Array, result: Array) -> Array:
    # A root, because `debug_nans` would stop at a NaN constant that is never chosen.
    signs = (lax.full_like(result, sign, shape=()) for sign in (1, -1))
    return lax.mul(result, lax.sqrt(lax.select(*jnp.broadcast_arrays(is_allowed, *signs))))
