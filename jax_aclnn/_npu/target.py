"""The CANN release that the compiler plans for: the live platform's, or else the newest."""

from jax_aclnn._kernels.npu_backend import live_npu
from jax_aclnn._native import handler

OLDEST_RELEASE, NEWEST_RELEASE = (8, 5), (9, 1)


def cann_release() -> tuple[int, int]:
    """What we plan for the oldest is right on any, so that stands for one that does not tell."""
    if (runtime := live_npu()) not in ("cann", "emulator"):
        return NEWEST_RELEASE
    # This package has the matrix products, and can be upgraded apart from the others.
    return max(OLDEST_RELEASE, divmod(handler.package_version(runtime, "ops-nn") // 10**5, 100))
