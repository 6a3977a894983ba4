"""The family of the operators that users declare with `define`."""

import functools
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
from jax_aclnn._core.lowering import may_run_kernels
from jax_aclnn._core.operator import Operator
from jax_aclnn._errors import AclnnValueError
from jax_aclnn._families.custom_backward import BackwardFunction
from jax_aclnn._families.custom_rows import GRADIENT, Rows, parameter_of
from jax_aclnn._kernels import prototypes
from jax_aclnn._kernels.encoding import ACL_DTYPES
from jax_aclnn._kernels.kernel import Kernel
from jax_aclnn._kernels.launcher import Launcher, Shared
from jax_aclnn._kernels.npu_backend import has_live_npu
from jax_aclnn._settings import Settings, using

_EXACT_DTYPES = [jnp.dtype(name) for name in ACL_DTYPES if not jnp.issubdtype(name, jnp.inexact)]


class Static(dict[str, Any]):
    """The arguments that are not arrays. As a cache key it tells 2 from 2.0, and 0.0 from -0.0."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(repr(self))

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


class Custom(Operator):
    """A kernel and its reference. The members of a list are the operands ``name[0]``, ``name[1]``.

    The one option is ``static``, which holds the other arguments. The residuals are the outputs
    that the backward kernel takes.
    """

    multiple_results = True

    def __init__(
        self,
        name: str,
        kernel: Kernel,
        reference: Callable[..., Any],
        backward: Kernel | BackwardFunction | None,
        rows: Rows,
        dtypes: Sequence[np.dtype],
    ) -> None:
        self._kernel, self._reference, self._rows, self._dtypes = kernel, reference, rows, dtypes
        self._backward = backward
        backward_kernels = [backward] if isinstance(backward, Kernel) else []
        self._taken = {p.name for each in backward_kernels for p in each.inputs}
        self._taken.update(backward.takes if isinstance(backward, BackwardFunction) else ())
        # To the backward pass, a tensor that was updated in place has its old value.
        self._saved = [
            p.name for p in kernel.outputs if p.name in self._taken and not p.is_in_place
        ]
        self.has_residuals = bool(self._saved)
        self._abstract_outputs = functools.lru_cache(256)(self._trace_reference)
        self._can_trace = functools.lru_cache(256)(self._try_tracing_numbers)
        super().__init__(name, forward_kernels=[kernel], backward_kernels=backward_kernels)

    def __call__(self, values: Mapping[str, Any]) -> Any:
        """The body of the function, which passes the kernel's inputs by name."""
        static = Static({k: v for k, v in values.items() if not isinstance(v, Array | list)})
        operands = _flatten({k: v for k, v in values.items() if k not in static})
        # Only the reference knows how many members an output list has, or that one is absent.
        outputs = self._abstract_outputs(_avals(operands), static)
        results = self.primitive.bind_call(Call(operands, {"static": static}))
        per_output = jax.tree.unflatten(jax.tree.structure(outputs), results)
        return tuple(per_output) if len(per_output) > 1 else per_output[0]

    def _trace_reference(self, avals: tuple[tuple[str, Any], ...], static: Static) -> list[Any]:
        def outputs(*operands: Array) -> list[Any]:
            call = Call(dict(zip(dict(avals), operands, strict=True)), {"static": static})
            self.check(call)
            return self._outputs(call)

        traced, structs = jax.make_jaxpr(outputs, return_shape=True)(*dict(avals).values())
        if any(isinstance(value, jax.core.Tracer) for value in traced.consts):
            raise TypeError(
                f"{self.name}: the reference closes over a traced value, which "
                f"{self._kernel.name} cannot see. Pass it as one of the kernel's inputs."
            )
        return structs

    def with_traced_numbers(self, call: Call, settings: Settings) -> Call:
        # A kernel needs a C float when it is lowered, and on `npu` an aclScalar too.
        kinds = {"scalar", "f32", "f64"}
        if may_run_kernels(settings):
            kinds = set() if has_live_npu() else {"scalar"}
        static = call["static"]
        names = [p.name for p in self._kernel.inputs if p.kind in kinds]
        numbers = {n: jnp.asarray(static[n]) for n in names if isinstance(static.get(n), float)}
        rest = Static({name: value for name, value in static.items() if name not in numbers})
        traced = Call({**call.operands, **numbers}, {"static": rest}, call.batch)
        if numbers and self._can_trace(_avals(traced.operands), rest, call.batch):
            return traced
        return call

    def _try_tracing_numbers(
        self, avals: tuple[tuple[str, Any], ...], static: Static, batch: Any
    ) -> bool:
        """A reference may need the value of a number, to branch on it or to give it to NumPy."""

        def formula(*operands: Array) -> list[Array]:
            operands_by_name = dict(zip(dict(avals), operands, strict=True))
            return self.formula(Call(operands_by_name, {"static": static}, batch))

        try:
            jax.make_jaxpr(formula)(*dict(avals).values())
        except (TypeError, ValueError, AssertionError):
            # The same call was traced with Python numbers before, so the tracers caused this.
            return False
        return True

    def check(self, call: Call) -> None:
        tensors = {p.name for p in self._kernel.inputs if p.is_tensor}
        for name, operand in call.operands.items():
            is_exact = parameter_of(name) not in tensors or operand.dtype in _EXACT_DTYPES
            dtypes = [operand.dtype] if is_exact else self._dtypes
            arguments.check_tensor(
                self.name, name, operand.dtype, call.example_shape(name), dtypes=dtypes
            )
        self._rows.check(self.name, call)

    def _outputs(self, call: Call) -> list[Any]:
        """What the reference gives for one example: an array, a list or None for each output."""
        results = self._reference(**_inputs(call))
        outputs, leading = self._kernel.outputs, self._rows.leading_shape(call) or ()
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
            if parameter.is_in_place and _types(value) != _types(_inputs(call)[parameter.name]):
                raise TypeError(
                    f"{self.name}: {parameter.name} is updated in place, so the reference must "
                    f"keep its shape and dtype, but it returned {_types(value)}."
                )
            for shape in map(jnp.shape, jax.tree.leaves(value)):
                if shape[: len(leading)] != leading and self._rows.are_independent(call):
                    raise AclnnValueError(
                        f"{self.name}: {parameter.name} has shape {shape}, but with core_rank "
                        f"every output must start with the leading axes {leading}."
                    )
        return list(per_output)

    def _output_structs(self, call: Call) -> dict[str, Any]:
        def outputs(operands: list[Array]) -> list[Any]:
            by_name = dict(zip(call.operands, operands, strict=True))
            return call.with_operands(by_name).map_examples(self._outputs)

        return self._by_output(jax.eval_shape(outputs, list(call.operands.values())))

    def _by_output(self, values: Sequence[Any]) -> dict[str, Any]:
        return {p.name: value for p, value in zip(self._kernel.outputs, values, strict=True)}

    def _results(self, outputs: Mapping[str, Any], with_residuals: bool) -> list[Array]:
        residuals = [outputs[name] for name in self._saved] if with_residuals else []
        return jax.tree.leaves([*outputs.values(), *residuals])

    def results_like(self, call: Call, with_residuals: bool = False) -> list[Array]:
        return self.formula(call, with_residuals)

    def formula(self, call: Call, with_residuals: bool = False) -> list[Array]:
        results = self._results(self._by_output(call.map_examples(self._outputs)), with_residuals)
        # Inside `shard_map` all of a kernel's outputs vary, even a constant one.
        return vary_alike([*results, *call.operands.values()])[: len(results)]

    def launch_forward(
        self, launcher: Launcher, call: Call, with_residuals: bool = False
    ) -> list[Array]:
        if call.batch and not self._rows.can_take_batch(call):
            return _loop(
                call, (), lambda one, _: self.launch_forward(launcher, one, with_residuals)
            )
        inputs, structs = _inputs(self._rows.broadcast_to_batch(call)), self._output_structs(call)
        outputs = self._launch(launcher, self._kernel, call, inputs, structs)
        return self._results(outputs, with_residuals)

    def launch_backward(
        self,
        launcher: Launcher,
        call: Call,
        residuals: Sequence[Array],
        cotangents: Mapping[int, Array],
        wrt: Collection[str],
    ) -> dict[str, Array]:
        kernel, rows, structs = self._backward, self._rows, self._output_structs(call)
        owners = [name for name, value in structs.items() for _ in jax.tree.leaves(value)]
        if kernel is None or any(GRADIENT + owners[i] not in self._taken for i in cotangents):
            return {}
        if isinstance(kernel, BackwardFunction):
            others = self._outputs_and_cotangents(structs, residuals, cotangents)
            with using(launcher.settings):
                return _call_for_each_example(kernel, call, others, wrt)
        given = {p.name for p in kernel.outputs}
        wrt = [name for name in wrt if GRADIENT + parameter_of(name) in given]
        if not wrt:
            return {}
        if launcher.is_partitioned and rows.core_rank and not all(map(rows.has_rows, given)):
            return {}  # it sums over the rows, so it would gather them
        if call.batch and not rows.can_take_batch(call):
            gradients = _loop(
                call,
                (list(residuals), dict(cotangents)),
                lambda one, extras: self.launch_backward(launcher, one, extras[0], extras[1], wrt),
            )
            return {name: call.unbroadcast(name, gradients[name]) for name in wrt}

        values = _inputs(rows.broadcast_to_batch(call))
        out = {p.name: values[p.name.removeprefix(GRADIENT)] for p in kernel.outputs}
        values |= self._kernel.constants
        values |= self._outputs_and_cotangents(structs, residuals, cotangents)
        results = _flatten(self._launch(launcher, kernel, call, values, out))
        gradients = {name: results[GRADIENT + name] for name in wrt}
        return {n: call.unbroadcast(n, g) if rows.has_rows(n) else g for n, g in gradients.items()}

    def _outputs_and_cotangents(
        self,
        structs: Mapping[str, Any],
        residuals: Sequence[Array],
        cotangents: Mapping[int, Array],
    ) -> dict[str, Any]:
        """What the backward pass may take besides the inputs, by name."""
        saved = jax.tree.structure([structs[name] for name in self._saved])
        leaves, tree = jax.tree.flatten(list(structs.values()))
        seeds = [cotangents.get(i, jnp.zeros(s.shape, s.dtype)) for i, s in enumerate(leaves)]
        names = [*self._saved, *(GRADIENT + name for name in structs)]
        values = [*jax.tree.unflatten(saved, residuals), *jax.tree.unflatten(tree, seeds)]
        return dict(zip(names, values, strict=True))

    def _launch(
        self,
        launcher: Launcher,
        kernel: Kernel,
        call: Call,
        values: Mapping[str, Any],
        out: Mapping[str, Any],
    ) -> dict[str, Any]:
        """Launch once. In a batch or over shards, the leading axes become one axis of rows."""
        absent = [p.name for p in kernel.inputs if values[p.name] is None]
        prototypes.verify(kernel, launcher.settings, absent)
        rows, leading = self._rows, self._rows.leading_shape(call) or ()
        is_split = launcher.is_partitioned and rows.can_split(call) and all(map(rows.has_rows, out))
        if is_split or call.batch:
            values = {**values, **rows.axes_in_stack(call)}

        def stacked(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
            if is_split or not call.batch or not rows.has_rows(name):
                return shape  # the launcher stacks the rows of each shard
            return math.prod(leading), *shape[len(leading) :]

        def as_input(name: str, x: Array) -> Array | Shared:
            return x.reshape(stacked(name, x.shape)) if rows.has_rows(name) else Shared(x)

        inputs = [
            jax.tree.map(functools.partial(as_input, p.name), values[p.name])
            if p.is_tensor
            else values[p.name]
            for p in kernel.inputs
        ]
        structs = tuple(
            jax.tree.map(
                lambda x, p=p: jax.ShapeDtypeStruct(stacked(p.name, x.shape), p.dtype or x.dtype),
                out[p.name],
            )
            for p in kernel.outputs
        )
        is_single = len(structs) == 1
        results = launcher(
            kernel,
            *inputs,
            out=structs[0] if is_single else structs,
            rows=len(leading) if is_split else None,
        )
        return {
            p.name: jax.tree.map(lambda y, x: y.reshape(x.shape).astype(x.dtype), y, out[p.name])
            for p, y in zip(kernel.outputs, [results] if is_single else results, strict=True)
        }


def _avals(operands: Mapping[str, Array]) -> tuple[tuple[str, Any], ...]:
    return tuple((name, jax.typeof(operand)) for name, operand in operands.items())


def _types(value: Any) -> list[str]:
    return [f"{x.dtype}{list(x.shape)}" for x in jax.tree.leaves(value)]


def _flatten(values: Mapping[str, Any]) -> dict[str, Array]:
    """Name each member of a list."""
    operands: dict[str, Array] = {}
    for name, value in values.items():
        if isinstance(value, list):
            operands |= {f"{name}[{i}]": member for i, member in enumerate(value)}
        else:
            operands[name] = value
    return operands


def _inputs(call: Call) -> dict[str, Any]:
    """The arguments by parameter, with the lists put together again."""
    values = dict(call["static"])
    for name, operand in call.operands.items():
        if name == parameter_of(name):
            values[name] = operand
        else:
            values.setdefault(parameter_of(name), []).append(operand)
    return values


def _call_for_each_example(
    function: BackwardFunction, call: Call, others: Mapping[str, Any], wrt: Collection[str]
) -> dict[str, Array]:
    """``others`` have every batch axis."""

    def for_one(operands: Mapping[str, Array], others: Mapping[str, Any]) -> dict[str, Array]:
        inputs = _inputs(Call({name: operands[name] for name in call.operands}, call.options))
        return _flatten(function({**inputs, **others}))

    mapped: Callable[..., dict[str, Array]] = for_one
    for level in reversed(call.batch):
        mapped = jax.vmap(mapped, ({n: 0 if n in level else None for n in call.operands}, 0))
    gradients = mapped(dict(call.operands), dict(others))
    return {name: call.unbroadcast(name, gradients[name]) for name in wrt if name in gradients}


def _loop(call: Call, extras: Any, function: Callable[[Call, Any], Any]) -> Any:
    """One launch for each example: nothing says that the kernel could take them together."""
    batch = call.batch_shape
    mapped = {n: call.broadcast_to_batch(n) for n in call.operands if call.is_batched(n)}

    def step(example: tuple[Any, Any]) -> Any:
        return function(Call({**call.operands, **example[0]}, call.options), example[1])

    flat = jax.tree.map(lambda x: lax.collapse(x, 0, len(batch)), (mapped, extras))
    return jax.tree.map(lambda y: y.reshape(batch + y.shape[1:]), lax.map(step, flat))
