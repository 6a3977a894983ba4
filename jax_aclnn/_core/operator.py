"""What the factory needs to know about an operator."""

import abc
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jax import Array

from jax_aclnn._core.call import Batch, Call
from jax_aclnn._lowering.kernel import Kernel
from jax_aclnn._lowering.launcher import Launcher


class Operator(abc.ABC):
    """An operator's contract, formula and kernels. Each family implements this once."""

    name: str
    multiple_results = False
    forward_kernels: tuple[Kernel, ...]
    backward_kernels: tuple[Kernel, ...] = ()

    @abc.abstractmethod
    def parse(self, *args: Any, **kwargs: Any) -> tuple[Sequence[Array], dict[str, Any]]:
        """Sort what a user gave to ``bind`` into operands and static options."""

    @abc.abstractmethod
    def operand_names(self, count: int, options: Mapping[str, Any]) -> Sequence[str]:
        """The names of ``count`` operands bound with these options."""

    @abc.abstractmethod
    def check(self, call: Call) -> None:
        """Refuse what the kernel refuses."""

    @abc.abstractmethod
    def formula(self, call: Call) -> list[Array]:
        """The jnp lowering, and the source of every derivative that no kernel gives."""

    def outline(self, call: Call) -> list[Array]:
        """Any jnp code whose results have the right types. It is traced but never run."""
        return self.formula(call)

    def sources(self, output: int) -> Collection[str] | None:
        """The operands that an output depends on; None for all of them."""
        return None

    def is_linear_in(self, names: Collection[str]) -> bool:
        """Whether `jax.linear_transpose` may transpose it for these operands together."""
        return False

    def has_work_for_kernel(self, call: Call) -> bool:
        # Some kernels leave their outputs unwritten when an input is empty.
        return not any(0 in operand.shape for operand in call.operands.values())

    @abc.abstractmethod
    def forward(self, launch: Launcher, call: Call) -> list[Array]:
        """The results of ``formula``, from the kernels."""

    def backward(
        self, launch: Launcher, call: Call, cotangents: Mapping[int, Array], wrt: Collection[str]
    ) -> dict[str, Array]:
        """Those of the gradients for ``wrt`` that the backward kernels give."""
        return {}

    def call(self, operands: Sequence[Any], batch: Batch = (), **options: Any) -> Call:
        names = self.operand_names(len(operands), options)
        return Call(dict(zip(names, operands, strict=True)), options, batch)

    def depends(self, output: int, names: Collection[str]) -> bool:
        sources = self.sources(output)
        return bool(names) if sources is None else any(name in names for name in sources)
