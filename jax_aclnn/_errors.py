"""The errors raised while tracing, with CANN's status codes."""

PARAM_NULLPTR = 161001
PARAM_INVALID = 161002
TILING_ERROR = 561002

# The tiling error's name is left out of messages: it tells where CANN notices, not what is wrong.
_SUFFIXES = {
    PARAM_NULLPTR: f" [ACLNN_ERR_PARAM_NULLPTR, {PARAM_NULLPTR}]",
    PARAM_INVALID: f" [ACLNN_ERR_PARAM_INVALID, {PARAM_INVALID}]",
}


class AclnnError(Exception):
    """An operator refused its arguments. Also a `TypeError` or a `ValueError`, as fits.

    Attributes:
        status: The code with which the kernel refuses the same arguments: 161001, 161002 or
            561002.

    Examples:
        >>> try:
        ...     jax_aclnn.log_sigmoid(jnp.arange(3))
        ... except jax_aclnn.AclnnError as error:
        ...     print(error.status, isinstance(error, TypeError))
        161002 True
    """

    def __init__(self, message: str, status: int = PARAM_INVALID) -> None:
        super().__init__(message, status)
        self.status = status

    def __str__(self) -> str:
        return self.args[0] + _SUFFIXES.get(self.status, "")


class AclnnTypeError(AclnnError, TypeError):
    """An argument has the wrong type or dtype."""


class AclnnValueError(AclnnError, ValueError):
    """An argument has the wrong shape or value."""
