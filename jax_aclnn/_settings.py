"""The switches that choose how operators are lowered."""

import contextlib
import dataclasses
import operator
import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import jax

from jax_aclnn._compat import set_for_all_threads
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
_default = _from_environment()
_settings = jax.make_user_context(_default)
_process_backend = _default.backend


def current() -> Settings:
    return _settings.value.checked()


def process_is_emulated() -> bool:
    """By the environment or `set_backend`. A `with` block ends, so it cannot choose a platform."""
    return "emulator" in (_default.checked().backend, _process_backend)


def using(settings: Settings) -> AbstractContextManager[None]:
    return _settings(settings)


@contextlib.contextmanager
def _changed(**changes: Any) -> Iterator[None]:
    with using(dataclasses.replace(_settings.value, **changes)):
        yield


class _BackendBlock(AbstractContextManager[None]):
    """Warns if it is dropped unused, since its caller then meant `set_backend`."""

    def __init__(self, name: str) -> None:
        self._name, self._was_used = name, False

    def __call__(self, function: Any) -> Any:
        self._was_used = True
        return _changed(backend=self._name)(function)

    def __enter__(self) -> None:
        self._was_used, self._block = True, _changed(backend=self._name)
        self._block.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._block.__exit__(*exception)

    def __del__(self) -> None:
        if not self._was_used:
            warnings.warn(
                f"jax_aclnn.backend({self._name!r}) does nothing without `with`. To choose for the "
                f"whole process, call jax_aclnn.set_backend({self._name!r}).",
                stacklevel=2,
            )


def backend(name: str) -> AbstractContextManager[None]:
    """Choose how the operators traced in this block, on this thread, are lowered.

    `set_backend` and `JAX_ACLNN_BACKEND` choose for the process. A backend that cannot run raises.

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
    return _BackendBlock(name)


def set_backend(name: str) -> None:
    """Choose the backend for the whole process, new threads included.

    A `with` block of `backend`, `device` or `deterministic` keeps its choice until it ends.

    Args:
        name: One of those that `backend` takes.

    Examples:
        >>> jax_aclnn.set_backend("xla")
        >>> jax_aclnn.get_backend()
        'xla'
        >>> jax_aclnn.set_backend("auto")
    """
    global _process_backend
    _process_backend = Settings(backend=name).checked().backend
    set_for_all_threads(_settings, dataclasses.replace(_default, backend=name))


def get_backend() -> str:
    """The backend that an operator would use here: that of a `with` block, else the process's.

    Examples:
        >>> with jax_aclnn.backend("emulator"):
        ...     print(jax_aclnn.get_backend())
        emulator
    """
    return current().backend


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
    also covers every program that this thread runs in the block, whose scatters and whose sums
    over devices would differ.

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
