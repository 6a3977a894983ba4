"""The foreach operators that take one scalar for each member, as PyTorch's Adam passes them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_aclnn._core import arguments
from jax_aclnn._core.call import Call
from jax_aclnn._errors import TILING_ERROR, AclnnValueError
from jax_aclnn._families.foreach import Foreach
from jax_aclnn._families.foreach_launch import launch_in_chunks
from jax_aclnn._families.trees import map_in_groups
from jax_aclnn._kernels.launcher import Launcher
from jax_aclnn._numerics.rounding import to_float32


class ForeachScalarList(Foreach):
    """The primitive takes the members of each list in turn, and then a scalar for each position."""

    def __call__(self, *values: Any, **options: Any) -> Any:
        owner, [name], (*trees, given) = self.function_name, self._scalars, values
        given, count = arguments.unwrapped(given), len(jax.tree.leaves(trees[0]))
        is_vector = arguments.is_array_like(given) and jnp.ndim(given) == 1
        leaves = list(jnp.asarray(given)) if is_vector else jax.tree.leaves(given)
        structure: Any = jax.tree.structure(given)
        allowed = map(jax.tree.structure, (trees[0], [0] * count, (0,) * count))
        if len(leaves) != count or not (is_vector or structure in allowed):
            found = f"of shape {jnp.shape(given)}" if arguments.is_array_like(given) else structure
            raise AclnnValueError(
                f"{owner}: {name} must be one scalar, or one for each of the {count} members: as a "
                f"vector, a flat list, or a pytree like {self._lists[0]}. But it is {found}.",
                TILING_ERROR,
            )
        scalars = [arguments.as_scalar(owner, f"{name}[{i}]", x) for i, x in enumerate(leaves)]

        def bind(members: list[Array], positions: list[int]) -> list[Array]:
            operands = self._by_name(members + [scalars[i] for i in positions])
            return self.primitive.bind_call(Call(operands, options))

        return map_in_groups(owner, dict(zip(self._lists, trees, strict=True)), bind)

    def parse_bind(self, *args: Any, **kwargs: Any) -> Call:
        names = self._lists + self._scalars
        if kwargs or not args or len(args) % len(names):
            raise AclnnValueError(
                f"{self.name}: got {len(args)} operands, but needs (*{', *'.join(names)}) by "
                "position, with lists of one length and at least one member.",
                TILING_ERROR,
            )
        operands = self._by_name(args)
        for name, value in operands.items():
            convert = arguments.as_scalar if name.startswith(self._scalars) else arguments.as_array
            operands[name] = convert(self.name, name, value)
        return Call(operands, {})

    def dependencies(self, output: int) -> list[str]:
        return [f"{name}[{output}]" for name in self._lists + self._scalars]

    def launch_forward(
        self, launcher: Launcher, call: Call, with_residuals: bool = False
    ) -> list[Array]:
        """The kernels want the scalars in the lists' dtype, so half precision is widened."""
        rule, dtype = self._forward, next(iter(call.operands.values())).dtype
        is_mapped = any(call.is_batched(self.dependencies(i)[-1]) for i in self._positions(call))

        def launch(run: Any, first: Any, second: Any, third: Any, scalars: Any) -> list[Array]:
            if is_mapped:
                second, scalars = list(map(jnp.multiply, scalars, second)), [1] * len(first)
            return run(first, second, third, jnp.asarray(scalars))

        def operands(position: int) -> list[Array]:
            *members, scalar = map(to_float32, self._operands(call, position))
            if is_mapped:
                return jnp.broadcast_arrays(*members, scalar)
            return [*jnp.broadcast_arrays(*members), scalar.reshape(())]

        members = list(map(operands, self._positions(call)))
        return [y.astype(dtype) for y in launch_in_chunks(launcher, rule.kernel, launch, members)]

    def _by_name(self, operands: Sequence[Any]) -> dict[str, Any]:
        names = self._lists + self._scalars
        members = [f"{name}[{i}]" for name in names for i in range(len(operands) // len(names))]
        return dict(zip(members, operands, strict=True))

    def _positions(self, call: Call) -> range:
        return range(len(call.operands) // len(self._lists + self._scalars))
