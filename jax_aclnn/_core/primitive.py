"""An operator's forward primitive, with all its rules."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad, batching

from jax_aclnn import _settings
from jax_aclnn._compat import vary_alike
from jax_aclnn._core.batching import mapped_names, move_batch_axes_to_front
from jax_aclnn._core.call import Call
from jax_aclnn._core.definition import Definition
from jax_aclnn._core.linear import linear_primitives, nonzero, zero_tangent
from jax_aclnn._core.lowering import LoweredPrimitive, may_run_kernels, standard_promotion
from jax_aclnn._kernels.launcher import Launcher
from jax_aclnn._settings import Settings


class OperatorPrimitive(LoweredPrimitive):
    """The primitive ``aclnn_<name>``.

    Its parameters are the names of its ``operands``, the ``settings`` in force when it was bound,
    the ``batch`` under `vmap`, and the static options.

    Differentiation replaces it with ``aclnn_<name>_fwd`` if the backward kernel needs residuals.
    That one differs only in returning them after the results, and knows the ``plain`` one.
    """

    def __init__(self, operator: Definition, plain: "OperatorPrimitive | None" = None) -> None:
        self.plain, self.with_residuals = plain or self, plain is not None
        super().__init__(f"aclnn_{operator.name}{'_fwd' * self.with_residuals}", operator)
        self.multiple_results = operator.multiple_results or self.with_residuals
        self.def_abstract_eval(self._abstract_eval)
        ad.primitive_jvps[self] = self._jvp
        ad.primitive_transposes[self] = self._transpose
        batching.fancy_primitive_batchers[self] = self._batch

    def bind(self, *args: Any, **params: Any) -> Any:
        # JAX binds again with the parameters that it stored, and those are complete.
        if "settings" in params:
            return super().bind(*args, **params)
        return self.bind_call(self.operator.parse_bind(*args, **params))

    def bind_call(self, call: Call) -> Any:
        operands = vary_alike(list(call.operands.values()))
        return super().bind(*operands, **call.to_params(_settings.current()))

    def formula(self, args: Sequence[Array], **params: Any) -> list[Array]:
        return self.operator.formula(Call.from_params(args, **params), self.with_residuals)

    def launch(self, launcher: Launcher, args: Sequence[Array], **params: Any) -> list[Array]:
        call = Call.from_params(args, **params)
        if not self.operator.can_launch(launcher, call):
            return self.operator.formula(call, self.with_residuals)
        return self.operator.launch_forward(launcher, call, self.with_residuals)

    def _abstract_eval(self, *avals: Any, **params: Any) -> Any:
        """Tracing keeps weak types, explicit sharding and varying axes as JAX's own rules do."""
        self.operator.check(Call.from_params(avals, **params))

        def results_like(*args: Array) -> list[Array]:
            return self.operator.results_like(Call.from_params(args, **params), self.with_residuals)

        with standard_promotion():
            results = jax.make_jaxpr(results_like)(*avals).out_avals
        return results if self.multiple_results else results[0]

    def _jvp(self, primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
        plain = self.plain
        saves = self.with_residuals or self._needs_residuals(primals, params["settings"])
        outputs = (plain.fwd_p if saves else plain).bind_to_list(primals, params)
        count = len(plain.abstract_results(primals, params)) if saves else len(outputs)
        results, residuals = outputs[:count], outputs[count:]

        floats = [i for i, y in enumerate(results) if jnp.issubdtype(y.dtype, jnp.inexact)]
        tangents_in = nonzero(params["operands"], tangents)
        tangents_out = plain.jvp_p.bind_linear(tangents_in, floats, residuals, primals, params)
        # Residuals get no tangent: the linear primitives are differentiated through the primals.
        outputs = outputs if self.with_residuals else results
        return self._pack(outputs), self._pack(
            [
                tangents_out[i] if i in tangents_out else zero_tangent(y)
                for i, y in enumerate(outputs)
            ]
        )

    def _needs_residuals(self, primals: Sequence[Array], settings: Settings) -> bool:
        """The jnp lowering reads none, but a traced program may yet be lowered for ``npu``."""
        is_traced = any(isinstance(x, jax.core.Tracer) for x in primals)
        may_lower_for_npu = is_traced and settings.backend == "auto"
        return self.operator.has_residuals and (may_lower_for_npu or may_run_kernels(settings))

    def _transpose(self, cotangents: Any, *args: Any, **params: Any) -> list[Array | None]:
        named = dict(zip(params["operands"], args, strict=True))
        linear = {name: x.aval for name, x in named.items() if ad.is_undefined_primal(x)}
        if not self.operator.is_linear_in(linear):
            raise NotImplementedError(f"{self.operator.name} is not linear in {', '.join(linear)}.")
        # A linear map has the same derivative everywhere, so take it at zero.
        zeros = {name: ad.instantiate_zeros(ad.Zero(aval)) for name, aval in linear.items()}
        cotangents = cotangents if self.multiple_results else [cotangents]
        given, primals = nonzero(range(len(cotangents)), cotangents), [*(named | zeros).values()]
        return [
            *map(self.jvp_p.transpose.bind_linear(given, linear, [], primals, params).get, named)
        ]

    def _batch(
        self, axis_data: Any, args: Sequence[Array], axes: Sequence[int | None], **params: Any
    ) -> Any:
        """Only record the new level. The family sees all the levels at once when it is lowered."""
        if level := mapped_names(params["operands"], axes):
            params["batch"] = (level, *params.get("batch", ()))
            args = move_batch_axes_to_front(axis_data, args, axes, [a is not None for a in axes])
        results = self.bind_to_list(vary_alike(args), params)
        result_axes = [
            0 if self.operator.depends_on(i, level) else None for i in range(len(results))
        ]
        return self._pack(results), self._pack(result_axes)

    @functools.cached_property
    def jvp_p(self) -> Any:
        return linear_primitives(self.operator, self.abstract_results)

    @functools.cached_property
    def fwd_p(self) -> "OperatorPrimitive":
        return OperatorPrimitive(self.operator, plain=self)

    def abstract_results(self, args: Sequence[Any], params: dict[str, Any]) -> list[Any]:
        """The avals of the results, for arguments that are arrays or avals."""
        avals = [jax.typeof(x) if isinstance(x, Array) else x for x in args]
        results, _ = self.abstract_eval(*avals, **params)
        return results if self.multiple_results else [results]

    def bind_to_list(self, args: Sequence[Array], params: dict[str, Any]) -> list[Array]:
        results = self.bind(*args, **params)
        return list(results) if self.multiple_results else [results]

    def _pack(self, results: Sequence[Any]) -> Any:
        return results if self.multiple_results else results[0]
