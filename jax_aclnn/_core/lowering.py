"""How all our primitives are run: in jnp or on the kernels, by backend and platform."""

import abc
import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir, xla

from jax_aclnn._core.call import Call
from jax_aclnn._core.definition import Definition
from jax_aclnn._kernels import probe
from jax_aclnn._kernels.launcher import Launcher
from jax_aclnn._kernels.npu_backend import has_live_npu, live_npu
from jax_aclnn._numerics.context import lowering_for
from jax_aclnn._settings import Settings

_KERNEL_BACKENDS = ("ascend", "emulator")


class LoweredPrimitive(Primitive, abc.ABC):
    """A primitive with a jnp lowering and a kernel lowering. Its last arguments are a `Call`'s."""

    def __init__(self, name: str, operator: Definition) -> None:
        super().__init__(name)
        self.operator = operator
        self.def_impl(self._evaluate)
        mlir.register_lowering(self, self._lower)

    @abc.abstractmethod
    def formula(self, args: Sequence[Array], **params: Any) -> list[Array]:
        """The results in jnp."""

    @abc.abstractmethod
    def launch(self, launcher: Launcher, args: Sequence[Array], **params: Any) -> list[Array]:
        """The results from the kernels."""

    def with_traced_numbers(
        self, args: Sequence[Array], params: dict[str, Any]
    ) -> tuple[list[Array], dict[str, Any]]:
        """The same arguments, with real options moved from the parameters to the operands."""
        first, settings = len(args) - len(params["operands"]), params["settings"]
        own = {name: params[name] for name in ("wrt", "of") if name in params}
        call = Call.from_params(args[first:], **{n: v for n, v in params.items() if n not in own})
        call = self.operator.with_traced_numbers(call, settings)
        return [*args[:first], *call.operands.values()], call.to_params(settings) | own

    def _evaluate(self, *args: Array, **params: Any) -> Any:
        """Run outside `jit`, as under an eager `grad`."""
        operands, params = self.with_traced_numbers(args, params)
        return xla.apply_primitive(self, *operands, **params)

    def _lower(self, ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        branches = {
            platform: functools.partial(self._run_on, platform, _count_partitions(ctx), params)
            for platform in ctx.platforms or ctx.module_context.platforms
        }
        function: Callable[..., Any] = next(iter(branches.values()))
        if len(branches) > 1:
            function = functools.partial(lax.platform_dependent, **branches)
        function = functools.partial(call_with_automatic_axes, function, ctx.avals_out)
        with standard_promotion():
            return mlir.lower_fun(function, multiple_results=True)(ctx, *operands)

    def _run_on(
        self, platform: str, partitions: int, params: dict[str, Any], *args: Array
    ) -> list[Array]:
        with lowering_for((platform, partitions)):
            if not _uses_kernels(params["settings"].backend, platform):
                return self.formula(args, **params)
            if platform == "npu":
                probe.verify_live_npu()
            return self.launch(Launcher(params["settings"], platform, partitions), args, **params)


def _uses_kernels(backend: str, platform: str) -> bool:
    if backend not in _KERNEL_BACKENDS:
        return backend == "auto" and platform == "npu"
    is_emulated = platform == "npu" and live_npu() == "emulator"
    if is_emulated and backend == "ascend":
        raise RuntimeError(
            "jax_aclnn's 'ascend' backend asks for CANN, but the npu platform is emulated. Use "
            'jax_aclnn.backend("auto"), or start the platform without the emulator.'
        )
    if platform == "cpu" or is_emulated or (platform, backend) == ("npu", "ascend"):
        return True
    places = "cpu and npu" if backend == "ascend" else "cpu and on an emulated npu"
    raise RuntimeError(
        f"jax_aclnn's {backend!r} backend runs on {places}, but this program is lowered for "
        f'{platform}. Put the arrays on the CPU, or use jax_aclnn.backend("xla").'
    )


def may_run_kernels(settings: Settings) -> bool:
    """Whether an eager call with these settings could reach a kernel in this process."""
    if settings.backend == "auto":
        return has_live_npu()
    return settings.backend in _KERNEL_BACKENDS


def _count_partitions(ctx: mlir.LoweringRuleContext) -> int:
    """Into how many pieces XLA may still split this operation."""
    axes: Any = ctx.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return math.prod(n for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    return axes.num_devices if isinstance(axes, mlir.ShardingContext) else 1


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """Strictness is for the user's arguments, not for the inside of a formula."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def call_with_automatic_axes(
    function: Callable[..., Sequence[Array]], result_avals: Sequence[Any], *operands: Array
) -> Sequence[Array]:
    """Let ``function`` ignore explicit sharding, and shard its results as ``result_avals`` say."""
    meshes = [jax.typeof(x).sharding.mesh for x in operands]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*operands)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(
            lambda *arrays: list(function(*arrays)),
            axes=mesh.explicit_axes,
            out_sharding=[aval.sharding.spec for aval in result_avals],
        )(*operands)
