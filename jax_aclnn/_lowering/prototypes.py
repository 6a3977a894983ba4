"""Compare a user's declaration with the kernel's real prototype, before C gets a wrong argument."""

import functools
import os
import re
from pathlib import Path

from jax_aclnn._lowering.kernel import KINDS, Kernel
from jax_aclnn._native import handler
from jax_aclnn._settings import Settings


def _from_emulator(name: str) -> list[str] | None:
    handler.describe("emulator", [name])  # loads the custom packages, which register their kernels
    parameters = handler.emulated_kernels().get(name)
    return None if parameters is None else [c_type for c_type, _ in parameters]


@functools.cache
def _from_headers(name: str, home: str, custom_packages: str) -> list[str] | None:
    folders = [Path(package, "op_api/include") for package in custom_packages.split(":") if package]
    folders += [Path(home, "include/aclnnop")] if home else []
    prototype = re.compile(rf"\baclnnStatus\s+{name}GetWorkspaceSize\s*\(([^)]*)\)")
    for header in (path for folder in folders for path in sorted(folder.rglob("*.h"))):
        text = header.read_text(errors="replace")
        if name in text and (found := prototype.search(_without_comments(text))):
            return [re.sub(r"\w+\s*$", "", parameter) for parameter in found[1].split(",")[:-2]]
    return None


def _without_comments(source: str) -> str:
    return re.sub(r"/\*.*?\*/|//[^\n]*", " ", source, flags=re.DOTALL)


def _bare(c_type: str) -> str:
    return re.sub(r"\bconst\b|\s", "", c_type)


def verify(kernel: Kernel, settings: Settings) -> None:
    """Raise if the emulator, or a header of CANN or of a custom package, disagrees."""
    if settings.backend == "emulator":
        real = _from_emulator(kernel.name)
    else:
        paths = (
            os.environ.get(name, "") for name in ("ASCEND_HOME_PATH", "ASCEND_CUSTOM_OPP_PATH")
        )
        real = _from_headers(kernel.name, *paths)
    if real is None:
        return
    real = [_bare(c_type) for c_type in real]
    advice = f"The real parameter types are: {', '.join(real)}."
    if len(real) != len(kernel.parameters):
        raise TypeError(
            f"{kernel.name} is declared with {len(kernel.parameters)} parameters, but has "
            f"{len(real)}. {advice}"
        )
    for parameter, c_type in zip(kernel.parameters, real, strict=True):
        if KINDS.get(c_type, parameter.kind) != parameter.kind:
            raise TypeError(
                f"{kernel.name}: {parameter.name!r} is declared with the wrong type; it is "
                f"{c_type}. {advice}"
            )
