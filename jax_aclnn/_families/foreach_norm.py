"""The one foreach operator that reduces."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._core import arguments
from jax_aclnn._core.call import Call
from jax_aclnn._errors import AclnnValueError
from jax_aclnn._families.foreach import Foreach, chunks
from jax_aclnn._families.route import Route
from jax_aclnn._lowering.kernel import Kernel
from jax_aclnn._lowering.launcher import Launcher


def parse_order(owner: str, value: Any) -> float:
    arguments.check_static(owner, "ord", value)
    if not arguments.is_array_like(value) or jnp.ndim(value) or math.isnan(value):
        raise AclnnValueError(f"{owner}: ord is {value!r}, but must be a number, such as 2.")
    return float(value)


class ForeachNorm(Foreach):
    """``norm(x, axes, ord)`` widens ``x`` itself.

    The kernel reduces whole members and takes any order but 1 for 2, without a word. Where that is
    not enough, ``magnitudes`` gives the absolute values and jnp reduces them.
    """

    def __init__(
        self, name: str, norm: Callable[..., Array], kernel: Kernel, magnitudes: Route
    ) -> None:
        super().__init__(name, jnp.abs, magnitudes)
        self._norm = norm
        self.forward_kernels = (kernel, magnitudes.kernel)

    def parse(self, *args: Any, **kwargs: Any) -> tuple[list[Array], dict[str, Any]]:
        order = parse_order(self.name, kwargs.pop("ord", 2))
        return super().parse(*args, **kwargs)[0], {"ord": order}

    def outline(self, call: Call) -> list[Array]:
        return [lax.reduce_sum(x, _axes(call, name)) for name, x in call.operands.items()]

    def formula(self, call: Call) -> list[Array]:
        return [self._reduced(call, name, x) for name, x in call.operands.items()]

    def forward(self, launch: Launcher, call: Call) -> list[Array]:
        if call["ord"] not in (1, 2) or call.batch or launch.is_partitioned:
            magnitudes = zip(call.operands, self._kernel_values(launch, call), strict=True)
            return [self._reduced(call, name, x) for name, x in magnitudes]
        members = list(call.operands.values())
        norms = [jnp.zeros((), x.dtype) for x in members]
        for chunk in chunks([i for i, x in enumerate(members) if 0 not in x.shape]):
            out = [jax.ShapeDtypeStruct((1,), self._dtype(call)) for _ in chunk]
            inputs = [members[i] for i in chunk]
            results = launch(self.forward_kernels[0], inputs, call["ord"], out=out)
            for i, result in zip(chunk, results, strict=True):
                norms[i] = result[0]
        return norms

    def _reduced(self, call: Call, name: str, x: Array) -> Array:
        norm = self._norm(x, _axes(call, name), call["ord"])
        return norm.astype(self._dtype(call))


def _axes(call: Call, name: str) -> tuple[int, ...]:
    rank = call[name].ndim
    return tuple(range(rank - len(call.example_shape(name)), rank))
