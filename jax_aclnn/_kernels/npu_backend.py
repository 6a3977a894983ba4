"""Tell whether JAX has a live ``npu`` backend, and whose it is."""

import jax.extend.backend

# How the version of our own platform ends.
_VERSIONS = {"cann": "jax_aclnn on CANN", "emulator": "jax_aclnn on its emulator"}


def live_npu() -> str | None:
    """What JAX's ``npu`` backend is: ours on ``"cann"`` or the ``"emulator"``, or ``"foreign"``."""
    backend = jax.extend.backend.backends().get("npu")
    if backend is None:
        return None
    ours = (name for name, text in _VERSIONS.items() if backend.platform_version.endswith(text))
    return next(ours, "foreign")


def has_live_npu() -> bool:
    return live_npu() is not None
