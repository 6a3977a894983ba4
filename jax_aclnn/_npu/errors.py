"""How the compiler refuses a program."""


class UnimplementedError(NotImplementedError):
    """The platform cannot run this. Through JAX it arrives as an ``UNIMPLEMENTED`` error."""


class NoKernelError(Exception):
    """A rule cannot do this form of its operation, which then becomes a host operation."""


def called_from(source: str) -> str:
    """The end of a message, in the form that the native errors have."""
    return f"\n  called from: {source}" if source else ""
