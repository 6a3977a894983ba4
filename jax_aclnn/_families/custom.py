"""The family of the operators that users declare with `define`."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._compat import vary_alike
from jax_aclnn._core import arguments
from jax_aclnn._core.call import Call
from jax_aclnn._core.operator import Operator
from jax_aclnn._core.primitive import OperatorPrimitive
from jax_aclnn._errors import AclnnValueError
from jax_aclnn._lowering import prototypes
from jax_aclnn._lowering.encoding import ACL_DTYPES
from jax_aclnn._lowering.kernel import Kernel
from jax_aclnn._lowering.launcher import Launcher, Shared

GRADIENT = "grad_"

# The operands of a call: each one's parameter, and the length of a list or None for one array.
Layout = tuple[tuple[str, int | None], ...]


class Static(dict[str, Any]):
    """The arguments that are not arrays. As a cache key it tells 2 from 2.0, and 0.0 from -0.0."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(repr(self))

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


def _parameter_of(operand: str) -> str:
    return operand.partition("[")[0]


def _names(parameter: str, length: int | None) -> list[str]:
    return [parameter] if length is None else [f"{parameter}[{i}]" for i in range(length)]


class Custom(Operator):
    """Its primitive takes the ``layout`` of its operands and the other arguments as ``static``."""

    multiple_results = True

    def __init__(
        self,
        name: str,
        kernel: Kernel,
        reference: Callable[..., Any],
        backward: Kernel | None,
        core_rank: Mapping[str, int],
        dtypes: Sequence[np.dtype],
    ) -> None:
        self.name, self._reference = name, reference
        self._kernel, self._core_rank, self._dtypes = kernel, core_rank, dtypes
        self.forward_kernels = (kernel,)
        self.backward_kernels = () if backward is None else (backward,)
        self.primitive = OperatorPrimitive(self)

    def parse(self, *args: Any, **kwargs: Any) -> tuple[Sequence[Array], dict[str, Any]]:
        return args, kwargs

    def operand_names(self, count: int, options: Mapping[str, Any]) -> list[str]:
        return [name for entry in options["layout"] for name in _names(*entry)]

    def check(self, call: Call) -> None:
        others = [jnp.dtype(name) for name in ACL_DTYPES if not jnp.issubdtype(name, jnp.inexact)]
        tensors = {p.name for p in self._kernel.inputs if p.is_tensor}
        leading = {}
        for name, operand in call.operands.items():
            shape, core = call.example_shape(name), self._core_rank.get(_parameter_of(name))
            if _parameter_of(name) in tensors and operand.dtype not in others:
                arguments.check_dtype(self.name, name, operand.dtype, self._dtypes)
            arguments.check_rank(self.name, name, shape)
            if core is not None:
                leading[name] = shape[: len(shape) - core] if len(shape) >= core else None
        if None in leading.values() or len(set(leading.values())) > 1:
            shapes = ", ".join(f"{name} {call.example_shape(name)}" for name in leading)
            raise AclnnValueError(
                f"{self.name}: got {shapes}, but core_rank={dict(self._core_rank)} needs that many "
                "last axes, after leading axes that are the same for all."
            )

    def outputs(self, call: Call) -> dict[str, Any]:
        """What the reference gives for one example, by output parameter."""
        results = self._reference(**self._inputs(call))
        outputs, leading = self._kernel.outputs, self._leading_shape(call) or ()
        per_output = results if len(outputs) > 1 else (results,)
        if not isinstance(per_output, tuple | list) or len(per_output) != len(outputs):
            raise TypeError(
                f"{self.name}: {self._kernel.name} has {len(outputs)} outputs, so the reference "
                f"must return a tuple of {', '.join(p.name for p in outputs)}."
            )
        for parameter, value in zip(outputs, per_output, strict=True):
            is_list = parameter.kind == "tensors"
            if value is not None and not isinstance(value, list | tuple if is_list else Array):
                raise TypeError(
                    f"{self.name}: the reference returned a {type(value).__name__} for "
                    f"{parameter.name}, which needs {'a list' if is_list else 'one JAX array'}."
                )
            for shape in map(jnp.shape, jax.tree.leaves(value)):
                if shape[: len(leading)] != leading:
                    raise AclnnValueError(
                        f"{self.name}: {parameter.name} has shape {shape}, but with core_rank "
                        f"every output must start with the leading axes {leading}."
                    )
        return {p.name: value for p, value in zip(outputs, per_output, strict=True)}

    def formula(self, call: Call) -> list[Array]:
        results = call.map_examples(lambda e: jax.tree.leaves(list(self.outputs(e).values())))
        # Inside `shard_map` all of a kernel's outputs vary, even a constant one.
        return vary_alike([*results, *call.operands.values()])[: len(results)]

    def forward(self, launch: Launcher, call: Call) -> list[Array]:
        if call.batch and not self._is_rowwise(call):
            return _loop(call, {}, lambda example, _: self.forward(launch, example))
        return jax.tree.leaves(list(self._launch_forward(launch, call).values()))

    def backward(
        self, launch: Launcher, call: Call, cotangents: Mapping[int, Array], wrt: Collection[str]
    ) -> dict[str, Array]:
        (kernel,) = self.backward_kernels
        taken, given = ({p.name for p in side} for side in (kernel.inputs, kernel.outputs))
        outputs = self._output_structs(call)
        owners = [name for name, value in outputs.items() for _ in jax.tree.leaves(value)]
        wrt = [name for name in wrt if GRADIENT + _parameter_of(name) in given]
        if not wrt or any(GRADIENT + owners[i] not in taken for i in cotangents):
            return {}
        if launch.is_partitioned and self._core_rank and not all(map(self._has_rows, given)):
            return {}  # it sums over the rows, so it would gather them
        if call.batch and not self._is_rowwise(call):
            gradients = _loop(call, cotangents, lambda e, cts: self.backward(launch, e, cts, wrt))
            return {name: call.gradient_for(name, gradients[name]) for name in wrt}

        tree: Any
        structs, tree = jax.tree.flatten(list(outputs.values()))
        seeds = [cotangents.get(i, jnp.zeros(s.shape, s.dtype)) for i, s in enumerate(structs)]
        values = dict(zip((GRADIENT + n for n in outputs), tree.unflatten(seeds), strict=True))
        values |= (inputs := self._inputs(self._spread(call)))
        if taken & outputs.keys():
            values |= self._launch_forward(launch, call)
        out = {p.name: inputs[p.name.removeprefix(GRADIENT)] for p in kernel.outputs}
        results = self._launch(launch, kernel, call, values, out)
        flat = {
            name: gradient
            for parameter, length in call.options["layout"]
            for name, gradient in zip(
                _names(parameter, length),
                jax.tree.leaves(results.get(GRADIENT + parameter)),
                strict=False,
            )
        }
        return {
            name: call.gradient_for(name, flat[name]) if self._has_rows(name) else flat[name]
            for name in wrt
        }

    def _inputs(self, call: Call) -> dict[str, Any]:
        values = dict(call.options["static"])
        for parameter, length in call.options["layout"]:
            members = [call[name] for name in _names(parameter, length)]
            values[parameter] = members[0] if length is None else members
        return values

    def _has_rows(self, name: str) -> bool:
        """Whether a parameter or operand of either kernel has the leading axes."""
        parameter = _parameter_of(name)
        inputs = {p.name for p in self._kernel.inputs}
        parameter = parameter if parameter in inputs else parameter.removeprefix(GRADIENT)
        return parameter in self._core_rank if parameter in inputs else bool(self._core_rank)

    def _is_rowwise(self, call: Call) -> bool:
        return all(self._has_rows(name) for level in call.batch for name in level)

    def _spread(self, call: Call) -> Call:
        return call.replace({n: call.spread(n) for n in call.operands if self._has_rows(n)})

    def _output_structs(self, call: Call) -> dict[str, Any]:
        def results(operands: Mapping[str, Array]) -> list[Any]:
            return call.replace(operands).map_examples(lambda e: list(self.outputs(e).values()))

        structs = jax.eval_shape(results, dict(call.operands))
        return {p.name: struct for p, struct in zip(self._kernel.outputs, structs, strict=True)}

    def _launch_forward(self, launch: Launcher, call: Call) -> dict[str, Any]:
        inputs = self._inputs(self._spread(call))
        return self._launch(launch, self._kernel, call, inputs, self._output_structs(call))

    def _leading_shape(self, call: Call) -> tuple[int, ...] | None:
        for name in filter(self._has_rows, call.operands):
            shape = call.example_shape(name)
            return call.batch_shape + shape[: len(shape) - self._core_rank[_parameter_of(name)]]
        return None

    def _launch(
        self,
        launch: Launcher,
        kernel: Kernel,
        call: Call,
        values: Mapping[str, Any],
        out: Mapping[str, Any],
    ) -> dict[str, Any]:
        """Launch once. In a batch or over shards, the leading axes become one axis of rows."""
        prototypes.verify(kernel, launch.settings)
        leading = self._leading_shape(call)
        split = launch.is_partitioned and leading is not None and all(map(self._has_rows, out))

        def shape_for(name: str, x: Any) -> tuple[int, ...]:
            if leading is None or not self._has_rows(name):
                return x.shape
            return (
                (math.prod(leading), *x.shape[len(leading) :])
                if call.batch and not split
                else x.shape
            )

        def tensor(name: str, x: Array) -> Array | Shared:
            return x.reshape(shape_for(name, x)) if self._has_rows(name) else Shared(x)

        inputs = [
            jax.tree.map(lambda x, p=p: tensor(p.name, x), values[p.name])
            if p.is_tensor
            else values[p.name]
            for p in kernel.inputs
        ]
        structs = tuple(
            jax.tree.map(
                lambda x, p=p: jax.ShapeDtypeStruct(shape_for(p.name, x), p.dtype or x.dtype),
                out[p.name],
            )
            for p in kernel.outputs
        )
        rows = len(leading) if split and leading is not None else None
        results = launch(
            kernel, *inputs, out=structs if len(structs) > 1 else structs[0], rows=rows
        )
        return {
            p.name: jax.tree.map(lambda y, x: y.reshape(x.shape).astype(x.dtype), y, out[p.name])
            for p, y in zip(kernel.outputs, results if len(structs) > 1 else [results], strict=True)
        }


def _loop(call: Call, extras: Any, function: Callable[[Call, Any], Any]) -> Any:
    """One launch for each example: nothing says that the kernel could take them together."""
    batch = call.batch_shape
    mapped = {name: call.spread(name) for name in call.operands if call.is_batched(name)}

    def step(example: tuple[Any, Any]) -> Any:
        return function(Call({**call.operands, **example[0]}, call.options), example[1])

    flat = jax.tree.map(lambda x: lax.collapse(x, 0, len(batch)), (mapped, dict(extras)))
    return jax.tree.map(lambda y: y.reshape(batch + y.shape[1:]), lax.map(step, flat))
