"""An operator's two linear primitives, which are each other's transpose.

``aclnn_<name>_jvp`` takes tangents of the operands ``wrt`` to tangents of the outputs ``of``, and
``aclnn_<name>_backward`` takes cotangents back. The arguments are those linear ones, then any
residuals, then the primals. What is symbolically zero is left out of ``wrt`` and ``of``.
"""

import abc
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax import Array
from jax.interpreters import ad, batching

from jax_aclnn._compat import vary_alike
from jax_aclnn._core.batching import mapped_names, move_batch_axes_to_front
from jax_aclnn._core.call import Call
from jax_aclnn._core.definition import Definition
from jax_aclnn._core.lowering import LoweredPrimitive, call_with_automatic_axes, standard_promotion
from jax_aclnn._kernels.launcher import Launcher

Names = tuple[str, ...]
Outputs = tuple[int, ...]
# The avals of the forward primitive's results, from its arguments and parameters.
ForwardAvals = Callable[[Sequence[Any], dict[str, Any]], list[Any]]


def zero_tangent(value: Array) -> ad.Zero:
    return ad.Zero(jax.typeof(value).to_tangent_aval())


def nonzero(keys: Iterable[Any], tangents: Sequence[Any]) -> dict[Any, Array]:
    """The tangents or cotangents that are not symbolically zero."""
    return {
        key: tangent
        for key, tangent in zip(keys, tangents, strict=True)
        if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
    }


class LinearPrimitive(LoweredPrimitive):
    multiple_results = True
    transpose: "LinearPrimitive"
    # Which of the parameters `wrt` and `of` lists the linear arguments, and which the results.
    takes: str
    gives: str

    def __init__(self, operator: Definition, suffix: str) -> None:
        super().__init__(f"aclnn_{operator.name}_{suffix}", operator)
        self.def_abstract_eval(self._abstract_eval)
        ad.primitive_jvps[self] = self._jvp
        ad.primitive_transposes[self] = self._transpose
        batching.fancy_primitive_batchers[self] = self._batch

    @abc.abstractmethod
    def _abstract_eval(self, *avals: Any, **params: Any) -> list[Any]: ...

    @abc.abstractmethod
    def _primals_to_map(
        self, primals: frozenset[str], linear: frozenset[Any], wrt: Names, of: Outputs
    ) -> frozenset[str]:
        """The mapped ``primals``, and those that must be mapped because their (co)tangents are."""

    def bind_linear(
        self,
        linear: Mapping[Any, Array],
        wanted: Iterable[Any],
        residuals: Sequence[Array],
        primals: Sequence[Array],
        params: Mapping[str, Any],
    ) -> dict[Any, Array]:
        """Bind for the ``wanted`` results. Those that are symbolically zero are left out."""
        keys: dict[str, Any] = {self.takes: tuple(linear), self.gives: tuple(wanted)}
        wrt = frozenset(keys["wrt"])
        of = tuple(i for i in keys["of"] if self.operator.depends_on(i, wrt))
        if not of:
            return {}
        used = {name for i in of for name in self.operator.dependencies(i) or wrt}
        keys = {"wrt": tuple(name for name in keys["wrt"] if name in used), "of": of}
        args = vary_alike([*(linear[key] for key in keys[self.takes]), *residuals, *primals])
        return dict(zip(keys[self.gives], self.bind(*args, **{**params, **keys}), strict=True))

    def _split(self, args: Sequence[Any], params: Mapping[str, Any]) -> tuple[dict, Any, Any]:
        """The linear arguments by key, the residuals and the primals."""
        keys, first_primal = params[self.takes], len(args) - len(params["operands"])
        linear = dict(zip(keys, args, strict=False))
        return linear, args[len(keys) : first_primal], args[first_primal:]

    def _unpack(self, args: Sequence[Any], params: Mapping[str, Any]) -> tuple[dict, Any, Call]:
        linear, residuals, primals = self._split(args, params)
        return linear, residuals, Call.from_params(primals, **_forward_params(params))

    def _transpose(self, cotangents: Sequence[Any], *args: Any, **params: Any) -> list[Any]:
        linear, residuals, primals = self._split(args, params)
        wanted = [key for key, value in linear.items() if ad.is_undefined_primal(value)]
        given = nonzero(params[self.gives], cotangents)
        results = self.transpose.bind_linear(given, wanted, residuals, primals, params)
        return [*map(results.get, linear), *[None] * (len(args) - len(linear))]

    def _jvp(self, args: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
        """The product rule: one term for the linear arguments, and one for the primals."""
        results, keys = self.bind(*args, **params), params[self.gives]
        _, residuals, primals = self._split(args, params)
        linear_tangents, _, primal_tangents = self._split(tangents, params)
        linear_tangents = nonzero(linear_tangents, list(linear_tangents.values()))
        terms = self.bind_linear(linear_tangents, keys, residuals, primals, params)
        if by_position := nonzero(range(len(args) - len(primals), len(args)), primal_tangents):
            operands, static = self.with_traced_numbers(args, params)
            avals = tuple(map(jax.typeof, results))
            # Run step by step, a formula would show `debug_nans` the branches that it discards.
            with jax.disable_jit(False):
                others = _jvp_of_primals(self, tuple(static.items()), avals, operands, by_position)
            for key, term in zip(keys, others, strict=True):
                terms[key] = terms[key] + term if key in terms else term
        keyed = zip(keys, results, strict=True)
        return results, [terms[key] if key in terms else zero_tangent(y) for key, y in keyed]

    def _batch(
        self, axis_data: Any, args: Sequence[Array], axes: Sequence[int | None], **params: Any
    ) -> Any:
        if all(axis is None for axis in axes):
            return self.bind(*args, **params), [None] * len(params[self.gives])
        names, wrt, of = params["operands"], params["wrt"], params["of"]
        linear_axes, residual_axes, primal_axes = self._split(axes, params)
        linear = mapped_names(linear_axes, list(linear_axes.values()))
        level = self._primals_to_map(mapped_names(names, primal_axes), linear, wrt, of)
        level = level or frozenset(wrt)  # only a residual is mapped
        is_mapped = {
            "wrt": [name in level for name in wrt],
            "of": [self.operator.depends_on(i, level) for i in of],
        }
        wanted = [
            *is_mapped[self.takes],
            *[True] * len(residual_axes),
            *(n in level for n in names),
        ]
        args = vary_alike(move_batch_axes_to_front(axis_data, args, axes, wanted))
        params["batch"] = (level, *params.get("batch", ()))
        return self.bind(*args, **params), [0 if m else None for m in is_mapped[self.gives]]


def _forward_params(params: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in params.items() if name not in ("wrt", "of")}


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _jvp_of_primals(
    primitive: LinearPrimitive,
    params: tuple[tuple[str, Any], ...],
    result_avals: tuple[Any, ...],
    args: list[Array],
    tangents: dict[int, Array],
) -> Sequence[Array]:
    """The derivative of a linear primitive along some of its primals. No kernel gives this."""

    def jvp(*values: Array) -> Sequence[Array]:
        fixed, directions = values[: len(args)], values[len(args) :]

        def function(*changed: Array) -> list[Array]:
            by_position = dict(enumerate(fixed)) | dict(zip(tangents, changed, strict=True))
            return primitive.formula(list(by_position.values()), **dict(params))

        return jax.jvp(function, tuple(fixed[i] for i in tangents), directions)[1]

    with standard_promotion():
        return call_with_automatic_axes(jvp, result_avals, *args, *tangents.values())


class _JvpPrimitive(LinearPrimitive):
    takes, gives = "wrt", "of"

    def __init__(self, operator: Definition, forward_avals: ForwardAvals) -> None:
        super().__init__(operator, "jvp")
        self._forward_avals = forward_avals

    def formula(self, args: Sequence[Array], **params: Any) -> list[Array]:
        tangents, _, call = self._unpack(args, params)
        return self.operator.jvp(call, tangents, params["of"])

    def launch(self, launcher: Launcher, args: Sequence[Array], **params: Any) -> list[Array]:
        return self.formula(args, **params)  # CANN has no kernels for forward mode

    def _abstract_eval(self, *avals: Any, **params: Any) -> list[Any]:
        *_, primals = self._split(avals, params)
        results = self._forward_avals(primals, _forward_params(params))
        return [results[i].to_tangent_aval() for i in params["of"]]

    def _primals_to_map(
        self, primals: frozenset[str], linear: frozenset[Any], wrt: Names, of: Outputs
    ) -> frozenset[str]:
        return primals | linear


class _BackwardPrimitive(LinearPrimitive):
    takes, gives = "of", "wrt"

    def formula(self, args: Sequence[Array], **params: Any) -> list[Array]:
        cotangents, _, call = self._unpack(args, params)
        return self.operator.vjp(call, cotangents, params["wrt"])

    def launch(self, launcher: Launcher, args: Sequence[Array], **params: Any) -> list[Array]:
        operator, wrt = self.operator, params["wrt"]
        cotangents, residuals, call = self._unpack(args, params)
        results = {}
        # An eager forward pass that could reach no kernel saved no residuals.
        if operator.can_launch(launcher, call) and bool(residuals) == operator.has_residuals:
            results = operator.launch_backward(launcher, call, residuals, cotangents, wrt)
        if rest := [name for name in wrt if name not in results]:
            results |= zip(rest, operator.vjp(call, cotangents, rest), strict=True)
        return [results[name] for name in wrt]

    def _abstract_eval(self, *avals: Any, **params: Any) -> list[Any]:
        *_, call = self._unpack(avals, params)
        return [call[name].to_tangent_aval() for name in params["wrt"]]

    def _primals_to_map(
        self, primals: frozenset[str], linear: frozenset[Any], wrt: Names, of: Outputs
    ) -> frozenset[str]:
        outputs = [i for i in of if i in linear or self.operator.depends_on(i, primals)]
        sources = {name for i in outputs for name in self.operator.dependencies(i) or wrt}
        grown = primals | sources.intersection(wrt)
        return primals if grown == primals else self._primals_to_map(grown, linear, wrt, of)


def linear_primitives(operator: Definition, forward_avals: ForwardAvals) -> LinearPrimitive:
    """Make both, and return ``aclnn_<name>_jvp``."""
    jvp, backward = _JvpPrimitive(operator, forward_avals), _BackwardPrimitive(operator, "backward")
    jvp.transpose, backward.transpose = backward, jvp
    return jvp
