"""Tools for testing operators and the programs that use them."""

from jax_aclnn.testing import emulator

__all__ = ["emulator"]
