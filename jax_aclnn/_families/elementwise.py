"""Operators that map each element of their broadcast tensors to one result."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import Number
from jax_aclnn._core.call import Call
from jax_aclnn._core.named import NamedOperator, Option
from jax_aclnn._errors import AclnnValueError
from jax_aclnn._families.route import Route
from jax_aclnn._lowering.kernel import Kernel
from jax_aclnn._lowering.launcher import Launcher
from jax_aclnn._numerics.rounding import rounded_to, to_float32

FLOAT32 = np.dtype("float32")


class Elementwise(NamedOperator):
    """``formula(*tensors, *options)`` sees float32 tensors of one shape.

    With ``widens=False`` it only selects, which is exact in half precision too.
    """

    def __init__(
        self,
        name: str,
        formula: Callable[..., Array],
        forward: Route,
        backward: Route,
        options: Sequence[Option] = (),
        tensors: Sequence[str] = ("x",),
        optional: Sequence[str] = (),
        widens: bool = True,
    ) -> None:
        self._widens = widens
        self._formula, self._forward, self._backward = formula, forward, backward
        self.forward_kernels, self.backward_kernels = (forward.kernel,), (backward.kernel,)
        super().__init__(name, tensors, options, optional)

    def apply(self, x: Any, *options: Any) -> Array:
        """The body of the public function."""
        return self.bind(*self.parse(arguments.as_float(self.name, "x", x), *options))[0]

    def check(self, call: Call) -> None:
        for name in self._present(call):
            arguments.check_dtype(self.name, name, call[name].dtype)
            arguments.check_rank(self.name, name, call.example_shape(name))
        try:
            self._example_shape(call)
        except (ValueError, TypeError):
            shapes = " and ".join(f"{n} {call.example_shape(n)}" for n in self._present(call))
            raise AclnnValueError(
                f"{self.name}: the shapes of {shapes} do not broadcast. From the last axis on, "
                "sizes must be equal or 1; reshape one of them."
            ) from None

    def outline(self, call: Call) -> list[Array]:
        rank, dtype = len(self._example_shape(call)), self._dtype(call)
        tensors = [arguments.cast(call.aligned(name, rank), dtype) for name in self._present(call)]
        result = functools.reduce(lax.add, tensors)
        for number in self.numbers:
            if call.is_batched(number.name):
                result = arguments.joined(result, call.aligned(number.name, rank))
        return [result]

    def formula(self, call: Call) -> list[Array]:
        # The gradient of an `x` that grows is a sum, which needs float32.
        dtype = FLOAT32 if self._widens or self._grows(call, "x") else self._dtype(call)
        return [self._formula(*self._arguments(call, dtype)).astype(self._dtype(call))]

    def forward(self, launch: Launcher, call: Call) -> list[Array]:
        return [self._kernel_values(launch, call, widen=False).astype(self._dtype(call))]

    def backward(
        self, launch: Launcher, call: Call, cotangents: Mapping[int, Array], wrt: Collection[str]
    ) -> dict[str, Array]:
        if "x" not in wrt:
            return {}
        slopes = self._kernel_slopes(launch, call, cotangents[0], widen=self._grows(call, "x"))
        return {"x": call.gradient_for("x", slopes)}

    def _present(self, call: Call) -> list[str]:
        return [name for name in self.tensors if name in call.operands]

    def _dtype(self, call: Call) -> np.dtype:
        dtypes = {call[name].dtype for name in self._present(call)}
        return dtypes.pop() if len(dtypes) == 1 else FLOAT32

    def _example_shape(self, call: Call) -> tuple[int, ...]:
        return lax.broadcast_shapes(*map(call.example_shape, self._present(call)))

    def _grows(self, call: Call, name: str) -> bool:
        """Whether the operand is broadcast, so that its gradient is a sum."""
        return call[name].shape != call.batch_shape + self._example_shape(call)

    def _formula_options(self) -> Sequence[Option]:
        return self.options

    def _arguments(self, call: Call, dtype: np.dtype) -> list[Any]:
        """The tensors in ``dtype`` and of one shape, then the options."""
        example = self._example_shape(call)

        def tensor(name: str) -> Array:
            aligned = call.aligned(name, len(example))
            aligned = to_float32(aligned) if dtype == FLOAT32 else aligned.astype(dtype)
            return jnp.broadcast_to(aligned, call.batch_shape + example)

        def option(option: Option) -> Any:
            name = option.name
            if not isinstance(option, Number):
                return call[name]
            value = call.aligned(name, len(example)) if call.is_batched(name) else call[name]
            return rounded_to(value, self._dtype(call) if option.is_rounded_to_x else FLOAT32)

        tensors = [tensor(name) if name in call.operands else None for name in self.tensors]
        return [*tensors, *map(option, self._formula_options())]

    def _values(self, call: Call) -> Array:
        return self._formula(*self._arguments(call, FLOAT32))

    def _must_fold(self, launch: Launcher, route: Route, call: Call) -> bool:
        traced = [number.name for number in self.numbers if number.name in call.operands]
        return any(call.is_batched(n) or not route.takes_traced_scalar(launch) for n in traced)

    def _launch(
        self, launch: Launcher, route: Route, call: Call, widen: bool, *cotangent: Array
    ) -> Array:
        """Run a route on every element, with no reduction."""
        fold = self._must_fold(launch, route, call)
        dtype = FLOAT32 if widen or route.widen or fold else self._dtype(call)
        x, *rest = self._arguments(call, dtype)

        def run(*inputs: Any, kernel: Kernel = route.kernel) -> Array:
            named = {p.name: 0 for p in kernel.inputs if p.name == "reduction"}
            return launch.elementwise(kernel, *inputs, out=x, **named)

        steer = route.folded if fold else route.call
        return steer(run, *(g.astype(dtype) for g in cotangent), x, *rest)

    def _kernel_values(self, launch: Launcher, call: Call, widen: bool) -> Array:
        values = self._launch(launch, self._forward, call, widen)
        if self._forward.trusted is None:
            return values
        trusted = self._forward.trusted(*self._arguments(call, FLOAT32))
        return jnp.where(trusted, values, self._values(call))

    def _kernel_slopes(self, launch: Launcher, call: Call, g: Array, widen: bool) -> Array:
        """The gradient for each element of the broadcast ``x``."""
        slopes = self._launch(launch, self._backward, call, widen, g)
        if self._backward.trusted is None:
            return slopes
        g, (x, *rest) = g.astype(FLOAT32), self._arguments(call, FLOAT32)
        (exact,) = jax.vjp(lambda x: self._formula(x, *rest), x)[1](g)
        return jnp.where(self._backward.trusted(g, x, *rest), slopes, exact)
