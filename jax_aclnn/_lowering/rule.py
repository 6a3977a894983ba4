"""The lowering rule of every primitive: choose jnp or kernels, for each platform."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array, lax
from jax.interpreters import mlir

from jax_aclnn._lowering import probe
from jax_aclnn._lowering.launcher import Launcher
from jax_aclnn._lowering.meshes import with_automatic_axes
from jax_aclnn._numerics.context import lowering_for_single_cpu
from jax_aclnn._settings import Settings

Implementation = Callable[..., Sequence[Array]]

_KERNEL_PLATFORMS = {"ascend": ("cpu", "npu"), "emulator": ("cpu",)}


def _uses_kernels(backend: str, platform: str) -> bool:
    if backend not in _KERNEL_PLATFORMS:
        return backend == "auto" and platform == "npu"
    if platform not in _KERNEL_PLATFORMS[backend]:
        raise RuntimeError(
            f"jax_aclnn's {backend!r} backend runs on {' and '.join(_KERNEL_PLATFORMS[backend])}, "
            f"but this program is lowered for {platform}. Put the arrays on the CPU, or use "
            'jax_aclnn.backend("xla").'
        )
    return True


def _partitions(ctx: mlir.LoweringRuleContext) -> int:
    """Into how many pieces XLA may still split this operation."""
    axes: Any = ctx.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return math.prod(n for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    return axes.num_devices if isinstance(axes, mlir.ShardingContext) else 1


def lower(
    ctx: mlir.LoweringRuleContext,
    operands: Sequence[Any],
    settings: Settings,
    formula: Implementation,
    kernels: Implementation | None,
) -> Any:
    """Lower ``formula(*operands)`` or, if there is one, ``kernels(launcher, *operands)``."""
    partitions = _partitions(ctx)

    def for_platform(platform: str) -> Implementation:
        if _uses_kernels(settings.backend, platform) and kernels is not None:
            if platform == "npu":
                probe.verify_live_npu()
            return functools.partial(kernels, Launcher(settings, platform, partitions))

        def tuned(*arrays: Array) -> Sequence[Array]:
            with lowering_for_single_cpu(platform == "cpu" and partitions == 1):
                return formula(*arrays)

        return tuned

    branches = {name: for_platform(name) for name in ctx.platforms or ctx.module_context.platforms}

    def implementation(*arrays: Array) -> Sequence[Array]:
        if len(branches) == 1:
            return next(iter(branches.values()))(*arrays)
        return lax.platform_dependent(*arrays, **branches)

    typed = with_automatic_axes(implementation, ctx.avals_out)
    return mlir.lower_fun(typed, multiple_results=True)(ctx, *operands)
