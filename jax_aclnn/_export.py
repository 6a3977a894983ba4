"""What `jax.export` needs to store and load programs that call the kernels."""

import jax

from jax_aclnn._kernels import probe, targets
from jax_aclnn._kernels.kernel import KERNEL_NAMES

# No operator launches these now, but stored programs do.
_RETIRED_KERNELS = frozenset({"aclnnFlashAttentionScore", "aclnnFlashAttentionScoreGrad"})
targets.register_early(_RETIRED_KERNELS)


def export_safety_checks() -> tuple[jax.export.DisabledSafetyCheck, ...]:
    """The `disabled_checks` that let `jax.export` store our custom calls.

    Covers every kernel declared so far, those given to `define` included.

    Examples:
        >>> export = jax.export.export(
        ...     jax.jit(jax_aclnn.log_sigmoid),
        ...     platforms=["cpu", "npu"],
        ...     disabled_checks=jax_aclnn.export_safety_checks(),
        ... )
        >>> "aclnnLogSigmoid" in export(jnp.ones(3)).mlir_module()
        True
    """
    return tuple(
        jax.export.DisabledSafetyCheck.custom_call(targets.target_name(kernel))
        for kernel in sorted(KERNEL_NAMES | _RETIRED_KERNELS)
    )


def register_targets() -> None:
    """Prepare this process to run loaded programs that contain our custom calls.

    Registers every declared kernel, and raises if jaxlib refuses the handler or a live `npu`
    backend drops custom calls. Programs that are traced here need no such call.

    Examples:
        >>> jax_aclnn.register_targets()
    """
    for kernel in sorted(KERNEL_NAMES | _RETIRED_KERNELS):
        for platform in ("cpu", "npu"):
            targets.register(kernel, platform)
    probe.verify_live_npu()
