"""Operators over lists of tensors, which one launch handles together."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._core import arguments
from jax_aclnn._core.call import Call
from jax_aclnn._core.operator import Operator
from jax_aclnn._core.primitive import OperatorPrimitive
from jax_aclnn._errors import PARAM_NULLPTR, TILING_ERROR, AclnnTypeError, AclnnValueError
from jax_aclnn._families.route import Route
from jax_aclnn._families.trees import check_same_shape, map_in_groups
from jax_aclnn._lowering.kernel import MAX_RANK, Kernel
from jax_aclnn._lowering.launcher import Launcher, Shared
from jax_aclnn._numerics.rounding import to_float32

# Up to CANN 9.1 the kernels read only the first 50 members, and say nothing about the rest.
_LONGEST_LIST = 48


def chunks(members: Sequence[int]) -> list[Sequence[int]]:
    return [members[i : i + _LONGEST_LIST] for i in range(0, len(members), _LONGEST_LIST)]


class Foreach(Operator):
    """``formula(*members, scalar)`` maps one float32 member of each list to one result.

    The primitive takes the members of each list in turn, and then the scalar if there is one.
    With ``widens=False`` the formula also takes half precision as it is. ``linear_in`` has each
    group of arguments in which, taken together, the formula is linear.
    """

    multiple_results = True

    def __init__(
        self,
        name: str,
        formula: Callable[..., Array],
        route: Route,
        lists: Sequence[str] = ("tensors",),
        scalar: str | None = None,
        widens: bool = True,
        linear_in: Sequence[Collection[str]] = (),
    ) -> None:
        self.name, self._formula, self._route, self._widens = name, formula, route, widens
        self._lists, self._scalars = tuple(lists), () if scalar is None else (scalar,)
        self.forward_kernels, self._linear_in = (route.kernel,), linear_in
        self._result = jax.jit(self._rounded_once)  # traced for each shape, not for each member
        self.primitive = OperatorPrimitive(self)

    def apply(self, owner: str, *values: Any, **options: Any) -> Any:
        """The body of the public function ``owner``: a pytree for each list, then the scalar."""
        named = dict(zip((*self._lists, *self._scalars), values, strict=True))
        scalars = [arguments.as_scalar(owner, name, named.pop(name)) for name in self._scalars]
        return map_in_groups(owner, named, lambda xs: self.primitive.apply(xs + scalars, **options))

    def parse(self, *args: Any, **kwargs: Any) -> tuple[list[Array], dict[str, Any]]:
        args += tuple(kwargs.pop(name) for name in self._scalars if name in kwargs)
        if kwargs:
            raise TypeError(f"{self.name} got an unexpected keyword argument {min(kwargs)!r}")
        members = len(args) - len(self._scalars)
        if members <= 0 or members % len(self._lists):
            wanted = ", ".join([*(f"*{name}" for name in self._lists), *self._scalars])
            raise AclnnValueError(
                f"{self.name}: got {len(args)} operands, but needs ({wanted}) with lists of one "
                "length and at least one member.",
                PARAM_NULLPTR if members <= 0 else TILING_ERROR,
            )
        return [
            (arguments.as_scalar if name in self._scalars else arguments.as_array)(
                self.name, name, value
            )
            for name, value in zip(self.operand_names(len(args), {}), args, strict=True)
        ], {}

    def operand_names(self, count: int, options: Mapping[str, Any]) -> list[str]:
        members = range((count - len(self._scalars)) // len(self._lists))
        return [*(f"{name}[{i}]" for name in self._lists for i in members), *self._scalars]

    def sources(self, output: int) -> list[str]:
        return [*self._names(output), *self._scalars]

    def is_linear_in(self, names: Collection[str]) -> bool:
        parameters = {name.partition("[")[0] for name in names}
        return any(parameters.issubset(group) for group in self._linear_in)

    def check(self, call: Call) -> None:
        first = self._names(0)[0]
        names = [name for name in call.operands if name not in self._scalars]
        for name in names:
            arguments.check_dtype(self.name, name, call[name].dtype)
            arguments.check_rank(self.name, name, call.example_shape(name), TILING_ERROR)
        if other := next((n for n in names if call[n].dtype != call[first].dtype), None):
            raise AclnnTypeError(
                f"{self.name}: {other} has dtype {call[other].dtype}, but must have that of "
                f"{first}, {call[first].dtype}. The public function takes mixed dtypes.",
                TILING_ERROR,
            )
        for i in self._members(call):
            check_same_shape(self.name, {n: call.example_shape(n) for n in self._names(i)})

    def has_work_for_kernel(self, call: Call) -> bool:
        return True  # `forward` passes over empty members

    def outline(self, call: Call) -> list[Array]:
        def member(i: int) -> Array:
            result, *others = self._aligned(call, i)
            for other in others[: len(self._lists) - 1]:
                result = lax.add(result, other)
            if any(map(call.is_batched, self._scalars)):
                result = arguments.joined(result, others[-1])
            return result

        return [member(i) for i in self._members(call)]

    def formula(self, call: Call) -> list[Array]:
        return [self._result(*self._aligned(call, i)) for i in self._members(call)]

    def forward(self, launch: Launcher, call: Call) -> list[Array]:
        return [value.astype(self._dtype(call)) for value in self._kernel_values(launch, call)]

    def _names(self, member: int) -> list[str]:
        return [f"{name}[{member}]" for name in self._lists]

    def _members(self, call: Call) -> range:
        return range((len(call.operands) - len(self._scalars)) // len(self._lists))

    def _dtype(self, call: Call) -> np.dtype:
        return call[self._names(0)[0]].dtype

    def _aligned(self, call: Call, member: int) -> list[Array]:
        """One member of each list and the scalar, ready to broadcast."""
        names = self.sources(member)
        own = call.only(names)
        rank = len(own.example_shape(names[0]))
        return [own.aligned(name, rank) if own.batch else own[name] for name in names]

    def _broadcast(self, call: Call, member: int, dtype: Any = jnp.float32) -> list[Array]:
        return jnp.broadcast_arrays(*(x.astype(dtype) for x in self._aligned(call, member)))

    def _value(self, call: Call, member: int) -> Array:
        return self._formula(*self._broadcast(call, member))

    def _rounded_once(self, *operands: Array) -> Array:
        wide = list(map(to_float32, operands)) if self._widens else operands
        return self._formula(*jnp.broadcast_arrays(*wide)).astype(operands[0].dtype)

    def _kernel_values(self, launch: Launcher, call: Call) -> list[Array]:
        route = self._route
        fold = any(
            call.is_batched(name) or not route.takes_traced_scalar(launch) for name in self._scalars
        )
        # With float16 lists the kernels want the scalar in float16, too coarse for a learning rate.
        widen = route.widen or fold or (self._scalars and self._dtype(call) == jnp.float16)
        dtype = jnp.float32 if widen else self._dtype(call)
        members = [self._broadcast(call, i, dtype) for i in self._members(call)]
        values = [member[0] for member in members]
        filled = [i for i, value in enumerate(values) if 0 not in value.shape]
        # XLA partitions a call's operands alike, and members differ in shape and sharding.
        for chunk in [[i] for i in filled] if launch.is_partitioned else chunks(filled):
            columns: list[Any] = [list(x) for x in zip(*(members[i] for i in chunk), strict=True)]
            if self._scalars and not fold:
                columns[-1] = call[self._scalars[0]]
            run = _runner(launch, route.kernel, columns[0])
            results = (route.folded if fold else route.call)(run, *columns)
            for i, result in zip(chunk, results, strict=True):
                values[i] = result
                if route.trusted is not None:
                    values[i] = jnp.where(route.trusted(*members[i]), result, self._value(call, i))
        return values


def _runner(launch: Launcher, default: Kernel, like: list[Array]) -> Callable[..., list[Array]]:
    def within_rank(x: Array) -> Array:
        return x.ravel() if x.ndim > MAX_RANK and not launch.is_partitioned else x

    def as_input(kind: str, value: Any) -> Any:
        if kind == "tensors":
            return list(map(within_rank, value))
        return Shared(jnp.full(1, value, jnp.float32)) if kind == "tensor" else value

    def run(*inputs: Any, kernel: Kernel = default) -> list[Array]:
        given = [as_input(p.kind, x) for p, x in zip(kernel.inputs, inputs, strict=True)]
        rows = like[0].ndim if launch.is_partitioned else None
        results = launch(kernel, *given, out=list(map(within_rank, like)), rows=rows)
        return [result.reshape(x.shape) for result, x in zip(results, like, strict=True)]

    return run
