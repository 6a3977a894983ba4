"""Check that another plugin's ``npu`` backend runs custom calls."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_aclnn._kernels import catalogue
from jax_aclnn._kernels.launcher import Launcher
from jax_aclnn._kernels.npu_backend import live_npu
from jax_aclnn._settings import Settings

_WAY_OUT = (
    "Call jax_aclnn.use_npu() first, for our own platform. Or run JAX on the CPU "
    '(JAX_PLATFORMS=cpu) under jax_aclnn.backend("ascend"), which copies to the NPU and back, or '
    'use jax_aclnn.backend("xla").'
)


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, launcher: Launcher) -> Any:
    def squared_errors(x: Array, target: Array) -> Array:
        return launcher(catalogue.MSE_LOSS, x, target, 0, out=x)

    return mlir.lower_fun(squared_errors, multiple_results=False)(ctx, *operands)


_probe_p = Primitive("aclnn_probe")
_probe_p.def_abstract_eval(lambda x, target, launcher: x)
mlir.register_lowering(_probe_p, _lower)


@functools.cache
def verify(device: Any, settings: Settings) -> None:
    """Raise unless a custom call with a known, non-zero answer comes back right on ``device``."""
    x, target = np.array([[3, -2, 0.5], [1, 5, -1]], np.float32)
    bind = functools.partial(_probe_p.bind, launcher=Launcher(settings, device.platform, 1))

    def run() -> np.ndarray:
        with jax.disable_jit(False):
            return jax.device_get(jax.jit(bind)(*jax.device_put((x, target), device)))

    # We are in the middle of lowering another program. A new thread has none of its traces,
    # meshes or manual axes.
    with ThreadPoolExecutor(1) as thread:
        try:
            answer = thread.submit(run).result()
        except jax.errors.JaxRuntimeError as error:
            raise RuntimeError(
                f"The {device.platform} backend failed a probe custom call: {error}\n{_WAY_OUT}"
            ) from error
    expected = np.square(x - target)
    if not np.array_equal(answer, expected):
        raise RuntimeError(
            f"The {device.platform} backend does not run custom calls: a probe gave {answer} "
            f"instead of {expected}. Huawei's xla-npu plugin drops them without an error. "
            + _WAY_OUT
        )


def verify_live_npu() -> None:
    """Probe another plugin's ``npu`` backend if there is one. Lowering for it needs none."""
    if live_npu() == "foreign":
        verify(jax.local_devices(backend="npu")[0], Settings("ascend"))
