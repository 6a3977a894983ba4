"""Shorthand for the kernels that have one output."""

from jax_aclnn._lowering.kernel import CHIPS, Kernel


def chips_but(lacking: str = "") -> str:
    """Nearly no kernel is listed for the 310B."""
    return " ".join(chip for chip in CHIPS if chip not in ("310B", *lacking.split()))


def forward_kernel(name: str, more: str = "", lacking: str = "") -> Kernel:
    """``name(self, more..., out)``."""
    return _kernel(name, "aclTensor* self", more, lacking)


def backward_kernel(name: str, more: str = "", lacking: str = "") -> Kernel:
    """``name(gradOutput, self, more..., out)``."""
    return _kernel(name, "aclTensor* gradOutput, aclTensor* self", more, lacking)


def foreach_kernel(name: str, more: str = "", lacking: str = "") -> Kernel:
    """``name(x, more..., out)``, where ``x`` and ``out`` are lists."""
    return _kernel(name, "aclTensorList* x", more, f"910 310P {lacking}", "aclTensorList*")


def _kernel(name: str, first: str, more: str, lacking: str, out: str = "aclTensor*") -> Kernel:
    parameters = ", ".join(filter(None, [first, more, f"out {out} out"]))
    return Kernel(name, parameters, chips_but(lacking))
