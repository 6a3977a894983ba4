"""Activations: operators that map each element of ``x`` to one result."""

from collections.abc import Callable, Collection, Mapping, Sequence

from jax import Array

from jax_aclnn._core import arguments
from jax_aclnn._core.arguments import FLOAT32
from jax_aclnn._core.call import Call
from jax_aclnn._core.operator import Operator
from jax_aclnn._core.options import Option
from jax_aclnn._core.samples import ANY, Sample, complete, uniform
from jax_aclnn._families.broadcasting import BroadcastCall
from jax_aclnn._families.kernel_rule import KernelRule
from jax_aclnn._kernels.launcher import Launcher
from jax_aclnn._numerics.cpu import tables


class Elementwise(Operator):
    """An operator ``f(x, *options)``.

    Args:
        name: The name of the public function.
        formula: ``formula(x, *options)`` in jnp. It sees float32.
        forward: The rule of the forward kernel.
        backward: The rule of the kernel that gives the cotangent of ``x``.
        options: In the order of the public function.
        samples: The calls that `selftest` and the generic tests make. By default there is one.
        backward_takes_result: The backward rule gets the float32 result in place of ``x``.
        has_long_formula: It is long enough that looking a half-precision result up is quicker.
    """

    def __init__(
        self,
        name: str,
        formula: Callable[..., Array],
        forward: KernelRule,
        backward: KernelRule,
        *,
        options: Sequence[Option] = (),
        samples: Sequence[Sample] | None = None,
        backward_takes_result: bool = False,
        has_long_formula: bool = True,
    ) -> None:
        self._has_long_formula = has_long_formula
        self._formula, self._forward, self._backward = formula, forward, backward
        self.has_residuals = backward_takes_result
        super().__init__(
            name,
            tensors=["x"],
            options=options,
            forward_kernels=[forward.kernel],
            backward_kernels=[backward.kernel],
            samples=complete(samples, name, uniform(ANY)),
        )

    def check(self, call: Call) -> None:
        arguments.check_tensor(self.name, "x", call["x"].dtype, call.example_shape("x"))

    def results_like(self, call: Call, with_residuals: bool = False) -> list[Array]:
        return _outputs(call, BroadcastCall(self, call).elements_like(), with_residuals)

    def formula(self, call: Call, with_residuals: bool = False) -> list[Array]:
        y = self._formula(*BroadcastCall(self, call).arguments(FLOAT32))
        result, *residuals = _outputs(call, y, with_residuals)
        if formula := self._formula_for_table(call):
            result = tables.tabulated(formula, call["x"])
        return [result, *residuals]

    def vjp(self, call: Call, cotangents: Mapping[int, Array], wrt: Sequence[str]) -> list[Array]:
        if tuple(wrt) == ("x",) and (formula := self._formula_for_table(call)):
            return [tables.tabulated_vjp(formula, call["x"], cotangents[0])]
        return super().vjp(call, cotangents, wrt)

    def _formula_for_table(self, call: Call) -> tables.Function | None:
        """The formula as a function of ``x`` alone, if a table of it pays."""
        is_one_function = not any(call.is_batched(real.name) for real in self.reals)
        if not (self._has_long_formula and is_one_function and tables.is_worth_a_table(call["x"])):
            return None
        _, *options = BroadcastCall(self, call).arguments(FLOAT32)
        return lambda x: self._formula(x, *options)

    def launch_forward(
        self, launcher: Launcher, call: Call, with_residuals: bool = False
    ) -> list[Array]:
        elements = BroadcastCall(self, call)
        if not elements.can_launch(launcher, self._forward):
            return self.formula(call, with_residuals)
        y = elements.launch(launcher, self._forward, in_float32=with_residuals)
        return _outputs(call, y, with_residuals)

    def launch_backward(
        self,
        launcher: Launcher,
        call: Call,
        residuals: Sequence[Array],
        cotangents: Mapping[int, Array],
        wrt: Collection[str],
    ) -> dict[str, Array]:
        elements = BroadcastCall(self, call)
        if "x" not in wrt or not elements.can_launch(launcher, self._backward):
            return {}
        gradient = elements.launch(
            launcher,
            self._backward,
            cotangent=cotangents[0],
            result=residuals[0] if residuals else None,
            in_float32=bool(residuals) or elements.is_broadcast("x"),
        )
        return {"x": call.unbroadcast("x", gradient)}


def _outputs(call: Call, y: Array, with_residuals: bool) -> list[Array]:
    result = arguments.cast(y, call["x"].dtype)
    return [result, y.astype(FLOAT32)] if with_residuals else [result]
