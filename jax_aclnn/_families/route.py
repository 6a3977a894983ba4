"""How an operator reaches its kernel, and steers around the kernel's traps."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax import Array

from jax_aclnn._lowering.kernel import Kernel
from jax_aclnn._lowering.launcher import Launcher


def _pass_all(run: Callable[..., Any], *arguments: Any) -> Any:
    return run(*arguments)


@dataclasses.dataclass(frozen=True)
class Route:
    """The arguments below are those of the formula, after the cotangent on a backward route.

    Attributes:
        kernel: The kernel. The family fills in a parameter named ``reduction``.
        call: ``call(run, *arguments)``, where ``run(*inputs)`` launches the kernel and
            ``run(*inputs, kernel=other)`` another one.
        folded: Replaces ``call`` when the kernel cannot take an option, because it differs between
            examples or is traced and cannot reach the host. Folds the option into the tensors.
        trusted: ``trusted(*arguments)`` is False where the kernel is known to be wrong on some
            chip. Those elements come from the formula.
        widen: Run in float32, because the kernel would round to half precision on the way.
    """

    kernel: Kernel
    call: Callable[..., Any] = _pass_all
    folded: Callable[..., Any] = _pass_all
    trusted: Callable[..., Array] | None = None
    widen: bool = False

    def takes_traced_scalar(self, launch: Launcher) -> bool:
        kinds = {parameter.kind for parameter in self.kernel.inputs}
        return launch.reads_scalars if "scalar" in kinds else "f32" not in kinds
