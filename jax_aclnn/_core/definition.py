"""What the primitives ask of an operator."""

import abc
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
from jax import Array

from jax_aclnn._core.call import Call
from jax_aclnn._kernels.launcher import Launcher
from jax_aclnn._numerics.derivatives import varying_like
from jax_aclnn._settings import Settings


class Definition(abc.ABC):
    """An operator's contract, formula and kernels. Its primitives' rules call these methods.

    `results_like`, `formula` and `launch_forward` return the results. With ``with_residuals``,
    which only an operator that `has_residuals` gets, the residuals follow them. A residual has
    every batch axis.
    """

    name: str
    multiple_results = False
    has_residuals = False

    # Binding.

    @abc.abstractmethod
    def parse_bind(self, *args: Any, **kwargs: Any) -> Call:
        """The call for a user's ``primitive.bind``, which converts no dtype."""

    @abc.abstractmethod
    def with_traced_numbers(self, call: Call, settings: Settings) -> Call:
        """Make operands of real options, so that an eager rule compiles once for all values."""

    # Abstract evaluation.

    @abc.abstractmethod
    def check(self, call: Call) -> None:
        """Refuse what the kernel refuses. The operands are avals."""

    @abc.abstractmethod
    def results_like(self, call: Call, with_residuals: bool = False) -> list[Array]:
        """Any cheap jnp code whose results have the right types. It is traced but never run."""

    def dependencies(self, output: int) -> Collection[str] | None:
        """The operands that an output depends on; None for all of them."""
        return None

    def depends_on(self, output: int, names: Collection[str]) -> bool:
        dependencies = self.dependencies(output)
        return bool(names) if dependencies is None else any(n in names for n in dependencies)

    def is_linear_in(self, names: Collection[str]) -> bool:
        """Whether `jax.linear_transpose` may transpose it for these operands together."""
        return False

    # The jnp lowering.

    @abc.abstractmethod
    def formula(self, call: Call, with_residuals: bool = False) -> list[Array]:
        """The results in jnp. JAX differentiates this for every derivative that no kernel gives."""

    def jvp(self, call: Call, tangents: Mapping[str, Array], of: Sequence[int]) -> list[Array]:
        """The tangents of the outputs ``of``."""
        primals = [call[name] for name in tangents]
        return jax.jvp(self._as_function(call, tangents, of), primals, list(tangents.values()))[1]

    def vjp(self, call: Call, cotangents: Mapping[int, Array], wrt: Sequence[str]) -> list[Array]:
        """The cotangents of the operands ``wrt``."""
        primals = [call[name] for name in wrt]
        _, pullback = jax.vjp(self._as_function(call, wrt, cotangents), *primals)
        return list(pullback(list(cotangents.values())))

    def _as_function(
        self, call: Call, wrt: Collection[str], of: Collection[int]
    ) -> Callable[..., list[Array]]:
        def function(*operands: Array) -> list[Array]:
            results = self.formula(call.with_operands(dict(zip(wrt, operands, strict=True))))
            return [varying_like(operands, results[i]) for i in of]

        return function

    # The kernel lowering.

    def can_launch(self, launcher: Launcher, call: Call) -> bool:
        """Whether the kernels have work to do. If not, the formula runs."""
        # Some kernels leave their outputs unwritten when an input is empty.
        return not any(0 in operand.shape for operand in call.operands.values())

    @abc.abstractmethod
    def launch_forward(
        self, launcher: Launcher, call: Call, with_residuals: bool = False
    ) -> list[Array]:
        """The results of `formula`, from the kernels."""

    def launch_backward(
        self,
        launcher: Launcher,
        call: Call,
        residuals: Sequence[Array],
        cotangents: Mapping[int, Array],
        wrt: Collection[str],
    ) -> dict[str, Array]:
        """Those cotangents of the operands ``wrt`` that the backward kernels give."""
        return {}
