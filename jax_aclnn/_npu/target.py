"""The CANN release that the compiler plans for: the live platform's, or else the newest."""

import contextlib
import contextvars
from collections.abc import Iterator

from jax_aclnn._kernels.npu_backend import live_npu
from jax_aclnn._native import handler

OLDEST_RELEASE, NEWEST_RELEASE = (8, 5), (9, 1)

_runtime = contextvars.ContextVar[str | None]("runtime", default=None)


@contextlib.contextmanager
def planning_for(runtime: str) -> Iterator[None]:
    """The plugin knows its runtime even if JAX does not list it, as in `selftest`."""
    token = _runtime.set(runtime)
    try:
        yield
    finally:
        _runtime.reset(token)


def cann_release() -> tuple[int, int]:
    """What we plan for the oldest is right on any, so that stands for one that does not tell."""
    if (runtime := _runtime.get() or live_npu()) not in ("cann", "emulator"):
        return NEWEST_RELEASE
    # This package has the matrix products, and can be upgraded apart from the others.
    return max(OLDEST_RELEASE, divmod(handler.package_version(runtime, "ops-nn") // 10**5, 100))
