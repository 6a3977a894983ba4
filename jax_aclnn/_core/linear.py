"""An operator's two linear primitives, which are each other's transpose.

``aclnn_<name>_jvp`` takes tangents of the operands ``wrt`` to tangents of the outputs ``of``, and
``aclnn_<name>_backward`` takes cotangents back. The primal operands follow the linear ones, and are
the only residuals. What is symbolically zero is left out of ``wrt`` and ``of``.
"""

import abc
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_aclnn._compat import vary_alike
from jax_aclnn._core import evaluation, levels
from jax_aclnn._core.call import Call
from jax_aclnn._core.operator import Operator
from jax_aclnn._lowering.launcher import Launcher
from jax_aclnn._lowering.meshes import with_automatic_axes
from jax_aclnn._settings import Settings

Names = tuple[str, ...]
Outputs = tuple[int, ...]


def zero_tangent(value: Array) -> ad.Zero:
    return ad.Zero(jax.typeof(value).to_tangent_aval())


class _Linear(Primitive, abc.ABC):
    multiple_results = True
    transpose: "_Linear"
    # Which of the parameters `wrt` and `of` labels the linear operands, and which the results.
    takes: str
    gives: str

    def __init__(self, operator: Operator, suffix: str) -> None:
        super().__init__(f"aclnn_{operator.name}_{suffix}")
        self.operator = operator
        self.def_abstract_eval(self._abstract_eval)
        ad.primitive_jvps[self] = self._jvp
        ad.primitive_transposes[self] = self._transpose
        batching.fancy_primitive_batchers[self] = self._batch

    @abc.abstractmethod
    def formula(self, args: Sequence[Array], wrt: Names, of: Outputs, **params: Any) -> list[Array]:
        """The linear map in jnp."""

    @abc.abstractmethod
    def _abstract_eval(self, *avals: Any, **params: Any) -> list[Any]: ...

    @abc.abstractmethod
    def _mapped_primals(
        self, level: frozenset[str], linear: frozenset[Any], wrt: Names, of: Outputs
    ) -> frozenset[str]:
        """``level``, and the primals that it must map because their tangents or gradients are."""

    def apply(
        self,
        linear: Mapping[Any, Array],
        wanted: Iterable[Any],
        primals: Sequence[Array],
        params: Mapping[str, Any],
    ) -> dict[Any, Array]:
        """Bind for the ``wanted`` results. Those that are symbolically zero are left out."""
        labels: dict[str, Any] = {self.takes: tuple(linear), self.gives: tuple(wanted)}
        moving = frozenset(labels["wrt"])
        of = tuple(i for i in labels["of"] if self.operator.depends(i, moving))
        used = {name for i in of for name in self.operator.sources(i) or moving}
        labels = {"wrt": tuple(name for name in labels["wrt"] if name in used), "of": of}
        if not of:
            return {}
        args = vary_alike([*(linear[label] for label in labels[self.takes]), *primals])
        return dict(zip(labels[self.gives], self.bind(*args, **{**params, **labels}), strict=True))

    def _split(self, args: Sequence[Any], params: Mapping[str, Any]) -> tuple[dict[Any, Any], Any]:
        labels = params[self.takes]
        return dict(zip(labels, args, strict=False)), args[len(labels) :]

    def _restricted(self, call: Call, wrt: Names, of: Outputs) -> Callable[..., list[Array]]:
        """The operator as a function from the operands ``wrt`` to the outputs ``of``."""

        def function(*operands: Array) -> list[Array]:
            results = self.operator.formula(call.replace(dict(zip(wrt, operands, strict=True))))
            return [results[i] for i in of]

        return function

    def _transpose(self, cotangents: Sequence[Any], *args: Any, **params: Any) -> list[Any]:
        linear, primals = self._split(args, params)
        wanted = [label for label, value in linear.items() if ad.is_undefined_primal(value)]
        given = nonzero(params[self.gives], cotangents)
        results = self.transpose.apply(given, wanted, primals, params)
        return [*map(results.get, linear), *[None] * len(primals)]

    def _jvp(self, args: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
        results = self.bind(*args, **params)
        linear, primals = self._split(args, params)
        moving = nonzero(linear, tangents[: len(linear)])
        moved = self.apply(moving, params[self.gives], primals, params)
        if bending := nonzero(range(len(linear), len(args)), tangents[len(linear) :]):
            options = tuple(item for item in params.items() if item[0] != "settings")
            avals = tuple(map(jax.typeof, results))
            # Run step by step, a formula would show `debug_nans` the branches that it discards.
            with jax.disable_jit(False):
                bent = _curvature(self, options, avals, list(args), bending)
            for label, term in zip(params[self.gives], bent, strict=True):
                moved[label] = moved[label] + term if label in moved else term
        labelled = zip(params[self.gives], results, strict=True)
        return results, [moved[i] if i in moved else zero_tangent(y) for i, y in labelled]

    def _batch(
        self, axis_data: Any, args: Sequence[Array], axes: Sequence[int | None], **params: Any
    ) -> Any:
        if all(axis is None for axis in axes):
            return self.bind(*args, **params), [None] * len(params[self.gives])
        count = len(params[self.takes])
        names = self.operator.operand_names(len(args) - count, params)
        level = self._mapped_primals(
            levels.mapped_names(names, axes[count:]),
            levels.mapped_names(params[self.takes], axes[:count]),
            params["wrt"],
            params["of"],
        )
        mapped = {
            "wrt": [name in level for name in params["wrt"]],
            "of": [self.operator.depends(i, level) for i in params["of"]],
        }
        wanted = [*mapped[self.takes], *(name in level for name in names)]
        args = vary_alike(levels.to_front(axis_data, args, axes, wanted))
        params["batch"] = (level, *params.get("batch", ()))
        return self.bind(*args, **params), [0 if m else None for m in mapped[self.gives]]


def nonzero(labels: Iterable[Any], values: Sequence[Any]) -> dict[Any, Array]:
    return {
        label: value
        for label, value in zip(labels, values, strict=True)
        if not isinstance(value, ad.Zero) and value.dtype != jax.dtypes.float0
    }


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _curvature(
    primitive: _Linear,
    options: tuple[tuple[str, Any], ...],
    avals: tuple[Any, ...],
    args: list[Array],
    tangents: dict[int, Array],
) -> Sequence[Array]:
    """How a linear primitive's results move with its primals. No kernel goes to this order."""

    def moved(*values: Array) -> Sequence[Array]:
        fixed, directions = values[: len(args)], values[len(args) :]

        def function(*changed: Array) -> list[Array]:
            by_position = dict(enumerate(fixed)) | dict(zip(tangents, changed, strict=True))
            return primitive.formula(list(by_position.values()), **dict(options))

        return jax.jvp(function, tuple(fixed[i] for i in tangents), directions)[1]

    with evaluation.standard_promotion():
        return with_automatic_axes(moved, avals)(*args, *tangents.values())


class _Pushforward(_Linear):
    takes, gives = "wrt", "of"

    def __init__(self, operator: Operator) -> None:
        super().__init__(operator, "jvp")
        evaluation.register_lowering(self, self.formula, None)

    def formula(self, args: Sequence[Array], wrt: Names, of: Outputs, **params: Any) -> list[Array]:
        call = self.operator.call(args[len(wrt) :], **params)
        primals = tuple(call[name] for name in wrt)
        return jax.jvp(self._restricted(call, wrt, of), primals, tuple(args[: len(wrt)]))[1]

    def _abstract_eval(
        self, *avals: Any, wrt: Names, of: Outputs, settings: Settings, **params: Any
    ) -> list[Any]:
        results = evaluation.result_avals(self.operator, avals[len(wrt) :], **params)
        return [results[i].to_tangent_aval() for i in of]

    def _mapped_primals(
        self, level: frozenset[str], linear: frozenset[Any], wrt: Names, of: Outputs
    ) -> frozenset[str]:
        return level | linear


class _Pullback(_Linear):
    takes, gives = "of", "wrt"

    def __init__(self, operator: Operator) -> None:
        super().__init__(operator, "backward")
        kernels = self._kernels if operator.backward_kernels else None
        evaluation.register_lowering(self, self.formula, kernels)

    def formula(self, args: Sequence[Array], wrt: Names, of: Outputs, **params: Any) -> list[Array]:
        call = self.operator.call(args[len(of) :], **params)
        _, pullback = jax.vjp(self._restricted(call, wrt, of), *(call[name] for name in wrt))
        return list(pullback(list(args[: len(of)])))

    def _kernels(
        self, launch: Launcher, args: Sequence[Array], wrt: Names, of: Outputs, **params: Any
    ) -> list[Array]:
        call = self.operator.call(args[len(of) :], **params)
        gradients = {}
        if self.operator.has_work_for_kernel(call):
            gradients = self.operator.backward(launch, call, dict(zip(of, args, strict=False)), wrt)
        if rest := tuple(name for name in wrt if name not in gradients):
            gradients |= zip(rest, self.formula(args, rest, of, **params), strict=True)
        return [gradients[name] for name in wrt]

    def _abstract_eval(
        self, *avals: Any, wrt: Names, of: Outputs, settings: Settings, **params: Any
    ) -> list[Any]:
        call = self.operator.call(avals[len(of) :], **params)
        return [call[name].to_tangent_aval() for name in wrt]

    def _mapped_primals(
        self, level: frozenset[str], linear: frozenset[Any], wrt: Names, of: Outputs
    ) -> frozenset[str]:
        outputs = [i for i in of if i in linear or self.operator.depends(i, level)]
        sources = {name for i in outputs for name in self.operator.sources(i) or wrt}
        grown = level | sources.intersection(wrt)
        return level if grown == level else self._mapped_primals(grown, linear, wrt, of)


def linear_primitives(operator: Operator) -> _Linear:
    """Make both, and return the forward-mode one."""
    pushforward, pullback = _Pushforward(operator), _Pullback(operator)
    pushforward.transpose, pullback.transpose = pullback, pushforward
    return pushforward
