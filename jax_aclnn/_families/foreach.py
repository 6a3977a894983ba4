"""Operators over lists of tensors, which one launch handles together."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_aclnn._core import arguments
from jax_aclnn._core.call import Call
from jax_aclnn._core.operator import Operator
from jax_aclnn._core.samples import ANY, Range, Sample, complete, lists
from jax_aclnn._errors import PARAM_NULLPTR, TILING_ERROR, AclnnTypeError, AclnnValueError
from jax_aclnn._families.foreach_launch import launch_in_chunks
from jax_aclnn._families.kernel_rule import FLOAT16, KernelRule
from jax_aclnn._families.trees import check_same_shape, map_in_groups
from jax_aclnn._kernels.launcher import Launcher
from jax_aclnn._numerics.cpu import tables
from jax_aclnn._numerics.cpu.lists import map_joined
from jax_aclnn._numerics.rounding import to_float32


class Foreach(Operator):
    """An operator ``f(*pytrees, scalar)`` that works on the leaves at each position together.

    The primitive takes the members of each list in turn, and then the scalar if there is one.

    Args:
        name: The name of the public function, with ``_scalar`` and more for its other operators.
        formula: ``formula(*members, scalar)`` in jnp, for one float32 member of each list.
        forward: The kernel's rule, whose arguments are whole lists and whose ``run`` also takes
            another ``kernel=``. CANN has no backward kernels for these.
        trees: The name of each pytree, and the range that samples draw its values from.
        scalar: The name of the scalar, if there is one.
        samples: The calls that `selftest` and the generic tests make. By default there is one.
        formula_takes_half: The formula needs no conversion to float32.
        has_long_formula: It has one argument and many operations. A CPU then looks half precision
            up in a table, and computes small members together.
        linear_in: Each group of arguments in which, taken together, the formula is linear.
    """

    multiple_results = True

    def __init__(
        self,
        name: str,
        formula: Callable[..., Array],
        forward: KernelRule,
        *,
        trees: Mapping[str, Range] | None = None,
        scalar: str | None = None,
        samples: Sequence[Sample] | None = None,
        formula_takes_half: bool = False,
        has_long_formula: bool = False,
        linear_in: Sequence[Collection[str]] = (),
    ) -> None:
        trees, function_name = trees or {"tensors": ANY}, name.partition("_scalar")[0]
        self._formula, self._forward, self._linear_in = formula, forward, linear_in
        self._formula_takes_half, self._has_long_formula = formula_takes_half, has_long_formula
        self._lists = tuple(trees)
        self._scalars: tuple[str, ...] = () if scalar is None else (scalar,)
        # These are traced once for each shape, and not once for each member.
        self._jitted_member = jax.jit(self._member, static_argnums=0)
        self._jitted_member_jvp = jax.jit(self._member_jvp, static_argnums=0)
        self._jitted_member_vjp = jax.jit(self._member_vjp, static_argnums=(0, 1))
        samples = complete(samples, function_name, lists(*trees.values()))
        super().__init__(name, forward_kernels=[forward.kernel], samples=samples)
        self.function_name = function_name

    def __call__(self, *values: Any, **options: Any) -> Any:
        """The body of the public function, which passes each pytree and then the scalar."""
        owner, trees = (
            self.function_name,
            dict(zip(self._lists + self._scalars, values, strict=True)),
        )
        scalars = [arguments.as_scalar(owner, name, trees.pop(name)) for name in self._scalars]

        def bind(members: list[Array], positions: list[int]) -> list[Array]:
            return self.primitive.bind_call(Call(self._by_name(members + scalars), options))

        return map_in_groups(owner, trees, bind)

    def parse_bind(self, *args: Any, **kwargs: Any) -> Call:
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
        operands = self._by_name(args)
        for name, value in operands.items():
            convert = arguments.as_scalar if name in self._scalars else arguments.as_array
            operands[name] = convert(self.name, name, value)
        return Call(operands, {})

    def dependencies(self, output: int) -> list[str]:
        return [*(f"{name}[{output}]" for name in self._lists), *self._scalars]

    def is_linear_in(self, names: Collection[str]) -> bool:
        parameters = {name.partition("[")[0] for name in names}
        return any(parameters.issubset(group) for group in self._linear_in)

    def check(self, call: Call) -> None:
        first = next(iter(call.operands))
        for i in self._positions(call):
            shapes = {n: call.example_shape(n) for n in self.dependencies(i)[: len(self._lists)]}
            for name, shape in shapes.items():
                arguments.check_tensor(self.name, name, call[name].dtype, shape, TILING_ERROR)
                if call[name].dtype != call[first].dtype:
                    raise AclnnTypeError(
                        f"{self.name}: {name} has dtype {call[name].dtype}, but must have that of "
                        f"{first}, {call[first].dtype}. The public function takes mixed dtypes.",
                        TILING_ERROR,
                    )
            check_same_shape(self.name, shapes)

    def results_like(self, call: Call, with_residuals: bool = False) -> list[Array]:
        def like(position: int) -> Array:
            operands, count = self._operands(call, position), len(self._lists)
            members = functools.reduce(lax.add, operands[:count])
            is_scalar_mapped = any(map(call.is_batched, self.dependencies(position)[count:]))
            return arguments.broadcast_with(members, operands[-1]) if is_scalar_mapped else members

        return list(map(like, self._positions(call)))

    def formula(self, call: Call, with_residuals: bool = False) -> list[Array]:
        if self._has_long_formula:
            members = [self._operands(call, i)[0] for i in self._positions(call)]
            return map_joined(functools.partial(self._jitted_member, None), members)
        return [
            self._jitted_member(self._static(call, i), *self._operands(call, i))
            for i in self._positions(call)
        ]

    def jvp(self, call: Call, tangents: Mapping[str, Array], of: Sequence[int]) -> list[Array]:
        tangent_call, results = call.with_operands(tangents), []
        for i in of:
            given = zip(self.dependencies(i), self._operands(tangent_call, i), strict=True)
            by_position = {
                k: tangent for k, (name, tangent) in enumerate(given) if name in tangents
            }
            primals = self._operands(call, i)
            results.append(self._jitted_member_jvp(self._static(call, i), primals, by_position))
        return results

    def vjp(self, call: Call, cotangents: Mapping[int, Array], wrt: Sequence[str]) -> list[Array]:
        totals: dict[str, Any] = dict.fromkeys(wrt)
        for i, cotangent in cotangents.items():
            names = {k: name for k, name in enumerate(self.dependencies(i)) if name in totals}
            static, primals = self._static(call, i), self._operands(call, i)
            terms = (
                self._jitted_member_vjp(static, tuple(names), primals, cotangent) if names else ()
            )
            for name, term in zip(names.values(), terms, strict=True):
                term = lax.reshape(term, call[name].shape)
                totals[name] = term if totals[name] is None else totals[name] + term
        return list(totals.values())

    def can_launch(self, launcher: Launcher, call: Call) -> bool:
        return True  # `launch_in_chunks` passes over empty members

    def launch_forward(
        self, launcher: Launcher, call: Call, with_residuals: bool = False
    ) -> list[Array]:
        rule, dtype = self._forward, next(iter(call.operands.values())).dtype
        takes_scalar = rule.takes_options(launcher, call, self._scalars)
        launch = rule.launch if takes_scalar else rule.launch_with_array_option
        assert launch is not None
        # With float16 lists the kernels want the scalar in float16, too coarse for a learning rate.
        is_wide = dtype in rule.widens or not takes_scalar or (self._scalars and dtype in FLOAT16)
        arrays = len(self._lists) if takes_scalar else None  # otherwise the scalar becomes a list
        members = [
            jnp.broadcast_arrays(
                *(to_float32(x) if is_wide else x for x in self._operands(call, i)[:arrays])
            )
            for i in self._positions(call)
        ]
        scalars = [call[name] for name in self._scalars if takes_scalar]
        results = launch_in_chunks(launcher, rule.kernel, launch, members, *scalars)
        return [result.astype(dtype) for result in results]

    def _by_name(self, operands: Sequence[Any]) -> dict[str, Any]:
        positions = range((len(operands) - len(self._scalars)) // len(self._lists))
        names = [*(f"{name}[{i}]" for name in self._lists for i in positions), *self._scalars]
        return dict(zip(names, operands, strict=True))

    def _positions(self, call: Call) -> range:
        return range((len(call.operands) - len(self._scalars)) // len(self._lists))

    def _operands(self, call: Call, position: int) -> list[Array]:
        """One member of each list and the scalar, ready to broadcast against each other."""
        names = self.dependencies(position)
        own = call.restricted_to(names)
        rank = len(own.example_shape(names[0]))
        return [own.with_batch_axes(name, rank) if own.batch else own[name] for name in names]

    def _static(self, call: Call, position: int) -> Any:
        """What `_member` needs besides the operands."""
        return None

    def _member(self, static: Any, *operands: Array) -> Array:
        """The result at one position."""
        if self._has_long_formula and tables.is_worth_a_table(operands[0]):
            return tables.tabulated(self._formula, operands[0])
        converted = operands if self._formula_takes_half else map(to_float32, operands)
        return self._formula(*jnp.broadcast_arrays(*converted)).astype(operands[0].dtype)

    def _member_jvp(self, static: Any, primals: list[Array], tangents: dict[int, Array]) -> Array:
        function = self._member_as_function(static, primals, tangents)
        return jax.jvp(function, [primals[k] for k in tangents], list(tangents.values()))[1]

    def _member_vjp(
        self, static: Any, wrt: tuple[int, ...], primals: list[Array], cotangent: Array
    ) -> Sequence[Array]:
        if self._has_long_formula and tables.is_worth_a_table(primals[0]):
            return [tables.tabulated_vjp(self._formula, primals[0], cotangent)]
        function = self._member_as_function(static, primals, wrt)
        return jax.vjp(function, *(primals[k] for k in wrt))[1](cotangent)

    def _member_as_function(
        self, static: Any, primals: list[Array], wrt: Collection[int]
    ) -> Callable[..., Array]:
        def function(*changed: Array) -> Array:
            operands = dict(enumerate(primals)) | dict(zip(wrt, changed, strict=True))
            return self._member(static, *operands.values())

        return function
