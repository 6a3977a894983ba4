"""What a backend has to run on."""

import dataclasses
from typing import Any

import jax

from jax_aclnn._kernels import targets
from jax_aclnn._kernels.kernel import KERNEL_NAMES, Kernel
from jax_aclnn._native import handler
from jax_aclnn._npu.plugin import registration
from jax_aclnn.testing._checker import LIBRARIES

NOT_HARDWARE = "The emulator checks the calling protocol. It is not evidence about hardware."


def check_handler() -> None:
    """Raise if the handler is missing, or if jaxlib refuses it."""
    targets.register("aclnnMseLoss", "cpu")


@dataclasses.dataclass(frozen=True)
class Machine:
    """The handler's report. After an ``error``, the rest holds what was learnt before it."""

    backend: str
    error: str | None
    root: str | None
    searched: list[str]
    libraries: list[str]
    soc: str | None
    chip: str | None
    bfloat16: bool
    devices: int
    acl_version: list[int]
    vector_cores: int
    kernels: dict[str, str | None]
    pool: dict[str, Any]

    @classmethod
    def of(cls, backend: str) -> "Machine":
        # An npu plugin takes a second aclInit for a failure, so it must make the first.
        jax.devices()
        check_handler()
        return cls(backend, **handler.describe(LIBRARIES[backend], KERNEL_NAMES))

    @property
    def saturates(self) -> bool:
        """Whether the chip stores a finite number in place of an infinity or a NaN."""
        return self.chip in ("910", "310P", "310B")

    def is_unlisted(self, kernel: Kernel) -> bool:
        """Whether the vendor leaves this chip out of the kernel's list."""
        return self.chip is not None and self.chip not in kernel.chips

    def check(self) -> None:
        if self.error:
            raise RuntimeError(f"the {self.backend!r} backend cannot run. {self.error}")

    def platform_refusal(self) -> str | None:
        """Why the npu platform would not start here, if it would not."""
        try:
            registration.check_machine(LIBRARIES[self.backend])
        except RuntimeError as error:
            return str(error)
        return None

    def npu_devices(self) -> list[Any]:
        """The devices of the npu platform, whichever platforms JAX has chosen."""
        return registration.make_client(LIBRARIES[self.backend]).devices()

    def __str__(self) -> str:
        emulated = "emulated " if self.backend == "emulator" else ""
        return f"{self.devices} x {emulated}{self.soc} ({self.chip or 'a chip unknown to us'})"
