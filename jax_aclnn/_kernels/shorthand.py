"""Short ways to declare the many kernels that share a pattern of parameters.

``more`` holds the parameters in the middle. ``unlisted`` holds the chips for which the vendor does
not list the kernel.
"""

from jax_aclnn._kernels.kernel import CHIPS, Kernel


def chips_except(unlisted: str = "") -> str:
    """All chips but these and the 310B, for which nearly no kernel is listed."""
    return " ".join(chip for chip in CHIPS if chip not in ("310B", *unlisted.split()))


def forward_kernel(name: str, more: str = "", unlisted: str = "") -> Kernel:
    """``name(self, more..., out)``."""
    return _kernel(name, ["aclTensor* self", more, "out aclTensor* out"], unlisted)


def backward_kernel(name: str, more: str = "", unlisted: str = "") -> Kernel:
    """``name(gradOutput, self, more..., out)``."""
    parameters = ["aclTensor* gradOutput", "aclTensor* self", more, "out aclTensor* out"]
    return _kernel(name, parameters, unlisted)


def foreach_kernel(name: str, more: str = "", unlisted: str = "") -> Kernel:
    """``name(x, more..., out)``, where ``x`` and ``out`` are lists. The 910 and 310P have none."""
    parameters = ["aclTensorList* x", more, "out aclTensorList* out"]
    return _kernel(name, parameters, f"910 310P {unlisted}")


def _kernel(name: str, parameters: list[str], unlisted: str) -> Kernel:
    return Kernel(name, ", ".join(filter(None, parameters)), chips_except(unlisted))
