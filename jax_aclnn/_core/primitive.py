"""The factory: one declaration in, a primitive with all its rules out."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_aclnn import _settings
from jax_aclnn._compat import vary_alike
from jax_aclnn._core import evaluation, levels
from jax_aclnn._core.call import Batch
from jax_aclnn._core.linear import linear_primitives, nonzero, zero_tangent
from jax_aclnn._core.operator import Operator
from jax_aclnn._lowering.launcher import Launcher
from jax_aclnn._settings import Settings


class OperatorPrimitive(Primitive):
    """The primitive ``aclnn_<name>``.

    Its parameters are the static options, the ``settings`` in force when it was bound and, under
    `vmap`, the ``batch``.
    """

    def __init__(self, operator: Operator) -> None:
        super().__init__(f"aclnn_{operator.name}")
        self.operator = operator
        self.multiple_results = operator.multiple_results
        self._jvp_p = linear_primitives(operator)
        self.def_abstract_eval(self._abstract_eval)
        evaluation.register_lowering(self, self._formula, self._kernels)
        ad.primitive_jvps[self] = self._jvp
        ad.primitive_transposes[self] = self._transpose
        batching.fancy_primitive_batchers[self] = self._batch

    def bind(self, *args: Any, **params: Any) -> Any:
        # JAX binds again with the parameters that it stored, and those are complete.
        if "settings" in params:
            return super().bind(*args, **params)
        operands, options = self.operator.parse(*args, **params)
        return self._packed(self.apply(operands, **options))

    def apply(self, operands: Sequence[Array], **params: Any) -> list[Array]:
        """Bind parsed arguments. The results are always a list."""
        results = super().bind(*vary_alike(operands), **{"settings": _settings.current(), **params})
        return list(results) if self.multiple_results else [results]

    def _packed(self, results: Sequence[Any]) -> Any:
        return results if self.multiple_results else results[0]

    def _abstract_eval(self, *avals: Any, settings: Settings, **params: Any) -> Any:
        self.operator.check(self.operator.call(avals, **params))
        return self._packed(evaluation.result_avals(self.operator, avals, **params))

    def _formula(self, operands: Sequence[Array], **params: Any) -> list[Array]:
        return self.operator.formula(self.operator.call(operands, **params))

    def _kernels(self, launch: Launcher, operands: Sequence[Array], **params: Any) -> list[Array]:
        call = self.operator.call(operands, **params)
        if not self.operator.has_work_for_kernel(call):
            return self.operator.formula(call)
        return self.operator.forward(launch, call)

    def _jvp(self, primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
        results = self.apply(primals, **params)
        names = self.operator.operand_names(len(primals), params)
        moving = nonzero(names, tangents)
        outputs = [i for i, y in enumerate(results) if jnp.issubdtype(y.dtype, jnp.inexact)]
        moved = self._jvp_p.apply(moving, outputs, primals, params)
        return self._packed(results), self._packed(
            [moved[i] if i in moved else zero_tangent(y) for i, y in enumerate(results)]
        )

    def _transpose(self, cotangents: Any, *args: Any, **params: Any) -> list[Array | None]:
        names = self.operator.operand_names(len(args), params)
        linear = {n: x.aval for n, x in zip(names, args, strict=True) if ad.is_undefined_primal(x)}
        if not self.operator.is_linear_in(linear):
            raise NotImplementedError(f"{self.operator.name} is not linear in {', '.join(linear)}.")
        # A linear map has the same derivative everywhere, so take it at zero.
        zeros = {name: ad.instantiate_zeros(ad.Zero(aval)) for name, aval in linear.items()}
        primals = [zeros.get(name, x) for name, x in zip(names, args, strict=True)]
        cotangents = cotangents if self.multiple_results else [cotangents]
        given = nonzero(range(len(cotangents)), cotangents)
        return list(map(self._jvp_p.transpose.apply(given, linear, primals, params).get, names))

    def _batch(
        self, axis_data: Any, args: Sequence[Array], axes: Sequence[int | None], **params: Any
    ) -> Any:
        level = levels.mapped_names(self.operator.operand_names(len(args), params), axes)
        if level:
            batch: Batch = params.get("batch", ())
            params["batch"] = (level, *batch)
            args = levels.to_front(axis_data, args, axes, (axis is not None for axis in axes))
        results = self.apply(args, **params)
        result_axes = [0 if self.operator.depends(i, level) else None for i in range(len(results))]
        return self._packed(results), self._packed(result_axes)
