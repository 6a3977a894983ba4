"""The primitives, which mirror the kernels and have none of the functions' conveniences.

`bind` takes the kernel's tensors and then its options. Nothing is converted, and a class loss
needs its weight and gives `(out, total_weight)`. A foreach primitive takes the members of each
list in turn, all of one dtype, and then its scalar.

Examples:
    >>> x, target = -jnp.ones((1, 2, 1, 3)), jnp.zeros((1, 1, 3), jnp.int32)
    >>> print(*jax_aclnn.primitives.nll_loss2d_p.bind(x, target, jnp.ones(2), reduction=2))
    [3.] [3.]
"""

import typing as _typing

from jax_aclnn._core.registry import all_operators as _all_operators

globals().update({f"{operator.name}_p": operator.primitive for operator in _all_operators()})
__all__ = sorted(name for name in globals() if name.endswith("_p"))

if _typing.TYPE_CHECKING:
    from jax.extend.core import Primitive as _Primitive

    def __getattr__(name: str) -> _Primitive: ...
