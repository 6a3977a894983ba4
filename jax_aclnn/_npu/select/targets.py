"""The targets of the custom calls that have a rule. Any other is left to the CPU."""

from jax_aclnn._npu.frontend import python_callbacks

# The address of each FFI handler that was registered for `npu`.
FFI_HANDLERS: dict[str, int] = {}
_JAXS_OWN = *python_callbacks.TARGETS, "dce_sink", "AllocateBuffer"


def is_known_target(target: str) -> bool:
    return target.startswith("jax_aclnn.") or target in FFI_HANDLERS or target in _JAXS_OWN
