"""What has been found of an attention, and the textbook formulas to compare the graph with."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from jax_aclnn._npu.ir.graph import Operation, Var
from jax_aclnn._npu.passes.attention.inputs import Input, Mask
from jax_aclnn._npu.passes.attention.trial import Term, Trial, apply, summed
from jax_aclnn._npu.passes.factors import Factor, Placed, factors_of, resolved

# In a trial, this stands for any finite score that hides a key. It swallows what is added to it.
_HIDDEN = -1e200


@dataclasses.dataclass
class Attention:
    """``softmax(scale * query @ key.T * factors + bias, where masks) @ value``.

    Attributes:
        sides: The operands of the first product. Once `keys` is known, the query is the first.
        score_factors: Those of the scores; ``keys`` are the ones that the softmax runs along.
        head: The factors that the first product sums over.
        multipliers: Arrays that scale the scores, and are the same for all keys.
        outputs: The variables that are the result or a gradient, by the names of `formulas`.
        inside: The values between its inputs and its outputs.
        escapes: Whether something else reads one of those.
        zeroes_empty_rows: Whether a query that sees no key gets zeros.
    """

    sides: list[Input]
    score_factors: list[Factor]
    head: list[Factor]
    scale: float
    keys: list[Factor] = dataclasses.field(default_factory=list)
    multipliers: list[Input] = dataclasses.field(default_factory=list)
    masks: list[Mask] = dataclasses.field(default_factory=list)
    bias: Input | None = None
    value: Input | None = None
    cotangent: Input | None = None
    products: list[Operation] = dataclasses.field(default_factory=list)
    outputs: list[tuple[str, Placed, Term]] = dataclasses.field(default_factory=list)
    inside: set[Var] = dataclasses.field(default_factory=set)
    escapes: bool = False
    zeroes_empty_rows: bool = False

    def inputs(self) -> list[Input]:
        arrays = [mask.array for mask in self.masks]
        others = filter(None, (self.value, self.cotangent, self.bias))
        return [*others, *self.sides, *self.multipliers, *arrays]

    def rows(self) -> list[Factor]:
        return _without(self.score_factors, self.keys)

    def shared_rows(self) -> list[Factor]:
        """The factors along which the queries share their keys and values."""
        return _without(self.rows(), self.sides[1].varying)

    def value_size(self, array: Input) -> list[Factor]:
        """Those of the value or the cotangent that the scores lack."""
        return _without(factors_of(array.used.axes), self.score_factors)

    def shifted_scores(self) -> Term:
        query, key = self.sides
        scores = summed(apply(np.multiply, query.term, key.term), lambda: self.head)
        scores = apply(np.multiply, scores, self._scale())
        scores = apply(np.add, scores, self.bias.term) if self.bias else scores
        for mask in self.masks:
            scores = apply(functools.partial(_masked, mask), mask.visible, scores)
        return Term(lambda trial, z: z - trial.reduce(np.max, z, self.keys), [scores])

    def formulas(self) -> dict[str, tuple[list[Factor], Term]]:
        """The factors and the value of each output whose inputs have been found."""
        (query, key), value, cotangent = self.sides, self.value, self.cotangent
        powers = apply(np.exp, self.shifted_scores())
        weights = apply(np.divide, powers, summed(powers, lambda: self.keys))
        weights = self._where_visible(weights, self.masks) if self.zeroes_empty_rows else weights

        def contract(x: Term, y: Term, factors: Sequence[Factor]) -> Term:
            return summed(apply(np.multiply, x, y), lambda: factors)

        found, shared = {}, self.shared_rows()
        if value:
            result = contract(weights, value.term, self.keys)
            found["result"] = [*self.rows(), *self.value_size(value)], result
        if cotangent:
            factors = [*_without(self.score_factors, shared), *self.value_size(cotangent)]
            found["value"] = factors, contract(weights, cotangent.term, shared)
        if value and cotangent:
            slopes = contract(cotangent.term, value.term, self.value_size(value))
            slopes = apply(np.subtract, slopes, contract(weights, slopes, self.keys))
            slopes = apply(np.multiply, apply(np.multiply, weights, slopes), self._scale())
            slopes = self._where_visible(slopes, [x for x in self.masks if x.shown_if is not None])
            others = _without(self.score_factors, query.varying)
            found["query"] = resolved(query.varying), contract(slopes, key.term, others)
            found["key"] = resolved(key.varying), contract(slopes, query.term, shared)
        return found

    def has_outputs_in(self, trial: Trial) -> bool:
        formulas = self.formulas()
        return all(trial.are_equal(term, formulas[name][1]) for name, _, term in self.outputs)

    def _scale(self) -> Term:
        terms = [each.term for each in self.multipliers]
        return apply(lambda *arrays: functools.reduce(np.multiply, arrays, self.scale), *terms)

    def _where_visible(self, term: Term, masks: Sequence[Mask]) -> Term:
        for mask in masks:
            term = apply(lambda visible, x: np.where(visible, x, 0), mask.visible, term)
        return term


def hidden_score(fill: float) -> float:
    return fill if fill == -np.inf else _HIDDEN


def _masked(mask: Mask, visible: np.ndarray, scores: np.ndarray) -> np.ndarray:
    kept = scores if mask.shown_if is None else 0
    return np.where(visible, scores, kept + hidden_score(mask.fill))


def _without(factors: Sequence[Factor], others: Sequence[Factor]) -> list[Factor]:
    excluded = resolved(others)
    return [factor for factor in resolved(factors) if factor not in excluded]
