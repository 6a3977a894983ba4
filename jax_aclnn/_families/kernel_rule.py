"""How an operator calls a kernel, and repairs what the kernel would get wrong."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._core.call import Call
from jax_aclnn._kernels.kernel import Kernel
from jax_aclnn._kernels.launcher import Launcher

FLOAT16 = (np.dtype("float16"),)
HALF_PRECISION = (*FLOAT16, np.dtype(jnp.bfloat16))

Run = Callable[..., Any]


def _pass_arguments(run: Run, *arguments: Any) -> Any:
    return run(*arguments)


@dataclasses.dataclass(frozen=True)
class KernelRule:
    """One direction of an operator's kernel lowering.

    On an NPU every jnp operation is a launch, so a repair is only a few of them: clamp the input,
    or select a limit or a short series.

    Attributes:
        kernel: The kernel.
        launch: ``launch(run, *arguments)`` gives the result. The ``arguments`` are those of the
            formula, after the cotangent in a backward rule. ``run(*inputs)`` launches the kernel,
            and fills in a parameter named ``reduction`` itself. By default the arguments are the
            kernel's inputs.
        launch_with_array_option: Replaces ``launch`` when the kernel cannot take an option, which
            happens if `vmap` maps it, or if it is traced and the kernel needs it on the host. It
            sees float32. If there is none, such a call uses the formula and no kernel.
        widens: The dtypes that are converted to float32 first, because the kernel would round to
            them on the way.
        can_reduce: For the forward rule of a loss: False if ``launch`` needs the loss of each
            element. Otherwise ``run`` may return their sum or mean.
    """

    kernel: Kernel
    launch: Callable[..., Any] = _pass_arguments
    launch_with_array_option: Callable[..., Any] | None = None
    widens: Collection[np.dtype] = ()
    can_reduce: bool = True

    def takes_options(self, launcher: Launcher, call: Call, names: Collection[str]) -> bool:
        """Whether the kernel can be given these real options as they are."""
        traced = [name for name in names if name in call.operands]
        if not traced or any(map(call.is_batched, traced)):
            return not traced
        kinds = {parameter.kind for parameter in self.kernel.inputs}
        return launcher.reads_scalars if "scalar" in kinds else kinds.isdisjoint({"f32", "f64"})


def select(condition: Array, on_true: Array | float, on_false: Array | float) -> Array:
    """`jnp.where` for a repair. A number becomes a constant, where `jnp.where` would convert it."""
    arrays = [case for case in (on_true, on_false) if isinstance(case, Array)]
    dtype = jnp.result_type(*arrays) if arrays else jnp.float32
    cases = (
        case.astype(dtype) if isinstance(case, Array) else np.asarray(case, dtype)
        for case in (on_true, on_false)
    )
    return lax.select(*jnp.broadcast_arrays(condition, *cases))


def clamp(x: Array, limit: float) -> Array:
    """``clip(x, -limit, limit)`` as one operation. NaN stays NaN."""
    return lax.clamp(np.asarray(-limit, x.dtype), x, np.asarray(limit, x.dtype))
