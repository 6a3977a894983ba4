"""Tools for testing operators and the programs that use them."""

from jax_aclnn.testing import emulator
from jax_aclnn.testing._check_operator import check_operator

__all__ = ["check_operator", "emulator"]
