"""How the compiler refuses a program, or warns of it."""

import warnings


class UnimplementedError(NotImplementedError):
    """The platform cannot run this. Through JAX it arrives as an ``UNIMPLEMENTED`` error."""


class NoKernelError(Exception):
    """A rule cannot do this form of its operation, which then becomes a host operation."""


def called_from(source: str) -> str:
    """The end of a message, in the form that the native errors have."""
    return f"\n  called from: {source}" if source else ""


def warn(message: str, category: type[Warning], source: str = "") -> None:
    """At the user's line, or at none. C++ calls the compiler, so the stack has no line to blame."""
    file, _, line = source.rpartition(":")
    warnings.warn_explicit(message, category, file or "<jax_aclnn>", int(line or 0), "jax_aclnn")
