"""Compare a user's declaration with the kernel's real prototype, before C gets a wrong argument."""

import difflib
import functools
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from jax_aclnn._kernels.kernel import KINDS, Kernel
from jax_aclnn._native import handler
from jax_aclnn._settings import Settings


class _Parameter(NamedTuple):
    """A real parameter. ``is_output`` is None where that cannot be told."""

    c_type: str
    name: str
    is_output: bool | None = None

    @property
    def bare_type(self) -> str:
        return re.sub(r"\bconst\b|\s", "", self.c_type)


def verify(kernel: Kernel, settings: Settings, absent: Collection[str]) -> None:
    """Raise if the emulator, or a header of CANN or of a custom package, disagrees.

    The ``absent`` inputs get a null pointer, so it is harmless if they really are outputs.
    """
    real: list[_Parameter] | None
    absent = [*absent, *kernel.constants]
    if settings.backend == "emulator":
        real = _from_emulator(kernel.name)
    else:
        packages = os.environ.get("ASCEND_CUSTOM_OPP_PATH", "")
        real = _from_headers(kernel.name, os.environ.get("ASCEND_HOME_PATH", ""), packages)
        if not packages:
            _check_outputs_come_last(kernel, real, absent)
    if real is None:
        return
    advice = f"The real parameters are: {', '.join(f'{p.bare_type} {p.name}' for p in real)}."
    if len(real) != len(kernel.parameters):
        raise TypeError(
            f"{kernel.name} is declared with {len(kernel.parameters)} parameters, but has "
            f"{len(real)}. {advice}"
        )
    for declared, parameter in zip(kernel.parameters, real, strict=True):
        if KINDS.get(parameter.bare_type, declared.kind) != declared.kind:
            raise TypeError(
                f"{kernel.name}: {declared.name!r} is declared with the wrong type; it is "
                f"{parameter.bare_type}. {advice}"
            )
        is_exempt = declared.name in absent or declared.is_in_place  # which is safe for any role
        if parameter.is_output not in (None, declared.is_output) and not is_exempt:
            raise _role_error(kernel, declared.name, bool(parameter.is_output), advice)


def _role_error(kernel: Kernel, name: str, is_output: bool, advice: str) -> TypeError:
    cure = (
        "writes it, so put `out` or `inout` before it"
        if is_output
        else "reads it, so remove its `out`"
    )
    return TypeError(f"{kernel.name}: {name!r} has the wrong role. The kernel {cure}. {advice}")


def _from_emulator(name: str) -> list[_Parameter]:
    handler.describe("emulator", [name])  # loads the custom packages, which register their kernels
    kernels = handler.emulated_kernels()
    if name not in kernels:
        similar = difflib.get_close_matches(name, kernels, n=1, cutoff=0.8)
        guess = f" Did you mean {similar[0]}?" if similar else ""
        raise ValueError(
            f"The emulator has no kernel {name}.{guess} It lacks most of CANN's kernels: run those "
            'under jax_aclnn.backend("ascend").'
        )
    outputs = handler.emulated_outputs()[name]
    return [_Parameter(c_type, label, label in outputs) for c_type, label in kernels[name]]


@functools.cache
def _from_headers(name: str, home: str, custom_packages: str) -> list[_Parameter] | None:
    folders = [Path(package, "op_api/include") for package in custom_packages.split(":") if package]
    folders += [Path(home, "include/aclnnop")] if home else []
    prototype = re.compile(rf"\baclnnStatus\s+{name}GetWorkspaceSize\s*\(([^)]*)\)")
    for header in (path for folder in folders for path in sorted(folder.rglob("*.h"))):
        text = header.read_text(errors="replace")
        if name in text and (found := prototype.search(_without_comments(text))):
            typed = [re.split(r"(\w+)\s*$", part)[:2] for part in found[1].split(",")[:-2]]
            return _with_roles(name, [_Parameter(c_type, label) for c_type, label in typed])
    return None


def _without_comments(source: str) -> str:
    return re.sub(r"/\*.*?\*/|//[^\n]*", " ", source, flags=re.DOTALL)


def _works_in_place(name: str, parameters: list[_Parameter] | None) -> bool:
    return "Inplace" in name or any("Ref" in p.name for p in parameters or ())


def _with_roles(name: str, parameters: list[_Parameter]) -> list[_Parameter]:
    """Headers put ``const`` on some outputs and leave it off some inputs, so it proves little.

    But the first tensor is an input and the last an output. If that one lacks ``const``, then the
    leading tensors that have it are all inputs.
    """
    tensors = [i for i, p in enumerate(parameters) if "aclTensor" in p.c_type]
    are_const = ["const" in parameters[i].c_type for i in tensors]
    if _works_in_place(name, parameters) or len(tensors) < 2:
        return parameters
    if not are_const[0] and any(are_const):  # a custom kernel that puts its outputs first
        return parameters
    inputs = tensors[: 1 if are_const[-1] else max(are_const.index(False), 1)]
    roles = dict.fromkeys(inputs, False) | {tensors[-1]: True}
    return [p._replace(is_output=roles.get(i)) for i, p in enumerate(parameters)]


def _check_outputs_come_last(
    kernel: Kernel, real: list[_Parameter] | None, absent: Collection[str]
) -> None:
    """They do in every kernel of CANN's that does not work in place. This needs no header."""
    tensors = [p for p in kernel.parameters if p.is_tensor and not p.is_in_place]
    roles = [p.is_output for p in tensors if p.name not in absent]
    if roles != sorted(roles) and not _works_in_place(kernel.name, real):
        advice = "In CANN's kernels the outputs follow all the input tensors."
        raise _role_error(kernel, kernel.outputs[0].name, False, advice)
