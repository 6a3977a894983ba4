"""The switches that choose how operators are lowered."""

import contextlib
import dataclasses
import operator
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import jax

from jax_aclnn._native import handler, library

BACKENDS = ("auto", "xla", "ascend", "emulator")


@dataclasses.dataclass(frozen=True, repr=False)
class Settings:
    """Read when a primitive is bound and stored on it, so a switch also works inside ``jit``."""

    backend: str = "auto"
    device: int | None = None
    deterministic: bool = False

    def checked(self) -> "Settings":
        if self.backend not in BACKENDS:
            raise ValueError(
                f"unknown backend {self.backend!r}: jax_aclnn.backend() and JAX_ACLNN_BACKEND "
                f"take one of {', '.join(map(repr, BACKENDS))}"
            )
        if self.device is not None and not (
            isinstance(self.device, int) and 0 <= self.device < 2**31
        ):
            raise ValueError(
                "jax_aclnn.device() and JAX_ACLNN_DEVICE take an NPU's index, which is below "
                f"2**31 and 0 or more, but got {self.device!r}"
            )
        return self

    def __repr__(self) -> str:
        device = "" if self.device is None else f":{self.device}"
        return self.backend + device + ",deterministic" * self.deterministic


def _from_environment() -> Settings:
    """A bad value raises when it is first used, so that `doctor` can be imported to report it."""
    text = os.environ.get("JAX_ACLNN_DEVICE", "")
    index: Any = int(text) if text.isdecimal() else text or None
    return Settings(os.environ.get("JAX_ACLNN_BACKEND") or "auto", index)


# A user context is part of jit's cache key.
_settings = jax.make_user_context(_from_environment())


def current() -> Settings:
    return _settings.value.checked()


@contextlib.contextmanager
def _changed(**changes: Any) -> Iterator[None]:
    with _settings(dataclasses.replace(_settings.value, **changes)):
        yield


def backend(name: str) -> AbstractContextManager[None]:
    """Choose how the operators traced in this block, on this thread, are lowered.

    `JAX_ACLNN_BACKEND` sets the default for the process. A backend that cannot run raises.

    Args:
        name: `"auto"` (kernels on the `npu` platform, jnp elsewhere), `"xla"` (always jnp),
            `"ascend"` (always kernels; from the CPU, each call copies to the NPU and back) or
            `"emulator"` (the same path with the bundled emulator in place of CANN).

    Examples:
        >>> with jax_aclnn.backend("emulator"):
        ...     print(jax_aclnn.hardshrink(jnp.array([0.25, 2.0])))
        [0. 2.]
    """
    Settings(backend=name).checked()
    return _changed(backend=name)


def device(index: int | None) -> AbstractContextManager[None]:
    """Choose the NPU that the `"ascend"` and `"emulator"` backends copy to from the CPU.

    `JAX_ACLNN_DEVICE` sets the default for the process.

    Args:
        index: An index among the visible NPUs. With None, JAX's CPU device `i` uses NPU `i`
            modulo their number, so that shards spread over the NPUs.

    Examples:
        >>> with jax_aclnn.backend("emulator"), jax_aclnn.device(0):
        ...     print(jax_aclnn.mse_loss(jnp.ones(2), 0.0))
        1.0
    """
    chosen = Settings(device=None if index is None else operator.index(index)).checked()
    return _changed(device=chosen.device)


@contextlib.contextmanager
def deterministic(enabled: bool = True) -> Iterator[None]:
    """Run the kernels traced in this block in CANN's deterministic mode.

    Without it, the sums of aclnnNLLLoss2d may differ from run to run. On the `npu` platform it
    also covers every program that this thread runs in the block, whose scatters would differ.

    Examples:
        >>> with jax_aclnn.backend("emulator"), jax_aclnn.deterministic():
        ...     with jax_aclnn.trace() as calls:
        ...         loss = jax_aclnn.mse_loss(jnp.ones(2), 0.0)
        >>> calls[0].deterministic
        True
    """
    with _changed(deterministic=bool(enabled)), contextlib.ExitStack() as stack:
        if library.is_built("handler"):
            stack.callback(handler.set_deterministic, handler.set_deterministic(bool(enabled)))
        yield
