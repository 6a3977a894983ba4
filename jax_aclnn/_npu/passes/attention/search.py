"""Follows everything that is computed from an attention's scores, until it is a known formula."""

import dataclasses
import functools
import heapq
import itertools
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from jax_aclnn._npu.ir.constants import number_of, plain_combiner
from jax_aclnn._npu.ir.dtypes import FLOATS
from jax_aclnn._npu.ir.graph import Operation, Var
from jax_aclnn._npu.passes import factors
from jax_aclnn._npu.passes.attention import masks
from jax_aclnn._npu.passes.attention.formulas import Attention, hidden_score
from jax_aclnn._npu.passes.attention.inputs import (
    Input,
    Mask,
    constant_scale,
    look_through_scales,
    new_input,
)
from jax_aclnn._npu.passes.attention.trial import Term, Trial, apply, summed
from jax_aclnn._npu.passes.factors import (
    VIEWS,
    Axes,
    MismatchError,
    Placed,
    factors_of,
    look_back,
    new_axes,
    product_axes,
    varying_factors,
)
from jax_aclnn._npu.passes.rewriter import Rewriter

_MOST_OPERATIONS, _MOST_MASKS = 160, 3


def _select(condition: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """A condition of which nothing is known is a random number, so that both sides count."""
    is_mask = np.asarray(condition).dtype == bool
    return np.where(condition, x, y) if is_mask else condition * x + (1 - condition) * y


# No guard, such as a maximum, is among these: at a random point it might do nothing.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add, "subtract": np.subtract, "multiply": np.multiply, "divide": np.divide,
    "negate": np.negative, "exponential": np.exp, "log": np.log, "select": _select,
    "convert": lambda x: x * 1.0,
}  # fmt: skip
_REDUCTIONS = {"add": np.sum, "maximum": np.max}

_REASONS = {
    "tanh": "its scores are capped",
    "concatenate": "its softmax has more columns than there are keys, as with sinks",
}
_OTHER_WEIGHTS = "its weights are not the softmax of its scores alone, as with sinks or dropout"


class Search:
    """Names the axes of each value on the way, and builds the term that evaluates it.

    Args:
        path: The operations from the first product to the scores.
        power: The softmax's exponential.
        looks_far: Whether a scale of the query or key, and a repeat of their heads, count as part
            of the attention. Then their gradients must be used for nothing else.
        ignored: Operations that may read values from inside it.
    """

    def __init__(
        self,
        graph: Rewriter,
        path: Sequence[Operation],
        power: Operation,
        looks_far: bool,
        ignored: Container[Operation],
    ) -> None:
        self._graph, self._power, self._looks_far = graph, power, looks_far
        self._inside: dict[Var, tuple[Axes, Term]] = {}
        self._seen, self._ignored = set(path), ignored
        self._pending: list[tuple[int, int, Operation]] = []
        self._undecided: dict[Term, Placed] = {}
        self.found = self._read_product(path[0])
        for before, op in itertools.pairwise(path):
            self._read_score_step(op, before.results[0])
            self._inside[op.results[0]] = self._read(op)

    def run(self) -> Attention:
        for var in list(self._inside):
            self._follow(var)
        while self._pending:
            if len(self._seen) > _MOST_OPERATIONS:
                raise MismatchError(_OTHER_WEIGHTS)
            op = heapq.heappop(self._pending)[2]
            if not _can_evaluate(op):
                self.found.escapes |= op not in self._ignored
                continue
            [var], (axes, term) = op.results, self._read(op)
            if op is self._power:
                self._check_shift()
            if name := self._output_name(axes, term):
                self.found.outputs.append((name, Placed(var, axes), term))
            else:
                self._inside[var] = axes, term
                self._follow(var)
        if not self.found.keys or (self.found.value and not self.found.outputs):
            raise MismatchError(_OTHER_WEIGHTS)
        # A sum may have met a constant that is the length of an axis only in the first trial.
        if not self.found.has_outputs_in(Trial(self.found.keys, 3)):
            raise MismatchError(_OTHER_WEIGHTS)
        self.found.inside = set(self._inside)
        return self.found

    def _follow(self, var: Var) -> None:
        self.found.escapes |= var in self._graph.results
        for op in self._graph.users[var].keys() - self._seen:
            self._seen.add(op)
            heapq.heappush(self._pending, (self._graph.positions[op], id(op), op))

    def _read_product(self, product: Operation) -> Attention:
        sides = [Placed(var, new_axes(var.type.shape)) for var in product.operands]
        axes, head = product_axes(product, sides[0].axes, sides[1].axes)
        for factor in (*factors_of(axes), *head):
            factor.is_fixed = True
        inputs = [new_input(side, *_root_of(side, self._looks_far)) for side in sides]
        scale = inputs[0].multiplier * inputs[1].multiplier
        terms = summed(apply(np.multiply, inputs[0].term, inputs[1].term), lambda: head)
        self._inside[product.results[0]] = axes, apply(lambda x: scale * x, terms)
        return Attention(inputs, factors_of(axes), head, scale, products=[product])

    def _read_score_step(self, op: Operation, scores: Var) -> None:
        """Notes the scale, the mask or the bias that ``op`` applies."""
        found, axes = self.found, self._inside[scores][0]
        others = [var for var in op.operands if var is not scores]
        if op.name in ("reshape", "transpose", "convert") or (
            op.type.size == scores.type.size and op.name in VIEWS
        ):
            return
        if (scaled := constant_scale(op)) and not found.bias:
            found.scale *= scaled[1]
            found.masks = [mask._replace(fill=mask.fill * scaled[1]) for mask in found.masks]
            if not all(masks.hides(mask.fill, op.type.dtype) for mask in found.masks):
                raise MismatchError("its mask is scaled, and may no longer hide a key")
        elif op.name == "multiply" and others and not (found.bias or found.masks):
            found.multipliers.append(self._new_input(others[0], axes))
        elif op.name == "select" and len(others) == 2:
            fill = number_of(others[1])
            if fill is None or not masks.hides(fill, op.type.dtype):
                raise MismatchError(
                    f"its mask does not give hidden scores {masks.HIDING_SCORE:.0e} or less"
                )
            self._add_mask(self._new_input(others[0], axes), fill, op.operands[1] is scores)
        elif op.name == "add" and others:
            addend = self._new_input(others[0], axes)
            fills = (masks.possible_values(addend.root.var) or {1}) - {0}
            if len(fills) == 1 and masks.hides(min(fills), op.type.dtype):
                self._add_mask(addend, min(fills), None)
            elif not found.bias:
                found.bias = addend
            else:
                raise MismatchError("it has two biases")
        else:
            raise MismatchError(_REASONS.get(op.name, f"its scores pass through {op.name}"))

    def _new_input(self, var: Var, axes: Axes) -> Input:
        """One of the scores' shape, which varies only as its root does."""
        used = Placed(var, axes if var.type.shape else [])
        made = new_input(used, look_back(used))
        varying = varying_factors(made.root)
        made.varying = [factor for factor in factors_of(made.root.axes) if factor in varying]
        return made

    def _add_mask(self, array: Input, fill: float, shown_if: bool | None) -> None:
        if (number := len(self.found.masks)) == _MOST_MASKS:
            raise MismatchError(f"it has more than {_MOST_MASKS} masks")
        visible = Term(lambda trial: trial.visibility(array.varying, number))
        if shown_if is None:
            array.term = apply(lambda shown: np.where(shown, 0, hidden_score(fill)), visible)
        else:
            array.term = apply(lambda shown: shown == shown_if, visible)
        self.found.masks.append(Mask(array, fill, shown_if, visible))

    def _read(self, op: Operation) -> tuple[Axes, Term]:
        """For an operation of which an operand is inside."""
        known = [self._inside[var][0] if var in self._inside else None for var in op.operands]
        if op.name in VIEWS:
            axes, term = self._inside[op.operands[0]]
            return factors.after_view(op, axes), term
        if op.name == "dot_general":
            return self._read_dot(op, known)
        axes = next(each for each in known if each is not None and len(each) >= len(op.type.shape))
        if op.name == "reduce":
            return self._read_reduction(op, axes)
        return axes, self._elementwise(op, axes)

    def _elementwise(self, op: Operation, axes: Axes) -> Term:
        if op.name == "compare":
            # It must not matter, as where the maximum lies does not for a softmax's gradient.
            for var in filter(self._inside.__contains__, op.operands):
                self._term(var, axes)
            return Term(lambda trial: 1 + trial.random(factors_of(axes)) / 2)
        terms, own = [], set(factors_of(axes))
        not_of_cotangent = factors.resolved([*self.found.keys, *self.found.head])
        for var in op.operands:
            # Of the arrays that are read, only the cotangent can be a constant here.
            is_number = number_of(var) is not None and not own.isdisjoint(not_of_cotangent)
            if var in self._inside or not var.type.shape or is_number:
                has_axes = var in self._inside and var.type.shape
                terms.append(self._term(var, axes if has_axes else []))
            else:
                terms.append(apply(lambda x=np.nan: x))  # NaN, until `_decide` gives it an operand
                self._undecided[terms[-1]] = Placed(var, axes)
        self._decide([])
        return apply(np.maximum if op.name == "maximum" else _FUNCTIONS[op.name], *terms)

    def _decide(self, in_product: Sequence[factors.Factor]) -> None:
        """Finds what outside operands are, once that can be told.

        The axis along which a row's sum is broadcast may turn out to be that of the keys, or that
        of the value's elements. It is the former if it is merged with it before any product.
        """
        for term, (var, axes) in list(self._undecided.items()):
            own = set(factors_of(axes)) - set(factors.resolved(self.found.score_factors))
            is_clear = not own or own.intersection(in_product) or own <= self._value_size()
            if is_clear and term in self._undecided:
                del self._undecided[term]
                term.operands = [self._term(var, axes)]

    def _value_size(self) -> set[factors.Factor]:
        found = self.found
        arrays = filter(None, (found.value, found.cotangent))
        return {
            *factors.resolved(found.head),
            *(x for each in arrays for x in found.value_size(each)),
        }

    def _read_dot(
        self, op: Operation, known: Sequence[Axes | None], result: Axes | None = None
    ) -> tuple[Axes, Term]:
        sides = [x or new_axes(var.type.shape) for x, var in zip(known, op.operands, strict=True)]
        axes, contracted = product_axes(op, *sides)
        factors.unify(factors_of(axes), factors_of(result or axes))
        self.found.products.append(op)
        self._decide(factors_of([*sides[0], *sides[1]]))
        terms = map(self._term, op.operands, sides)
        return axes, summed(apply(np.multiply, *terms), lambda: contracted)

    def _read_reduction(self, op: Operation, axes: Axes) -> tuple[Axes, Term]:
        reduced = factors_of([axes[axis] for axis in op["dimensions"]])
        function = _REDUCTIONS[str(plain_combiner(op))]
        if function is np.max and not self.found.keys:
            self._name_keys(reduced)
        elif function is np.max and set(reduced) != set(factors.resolved(self.found.keys)):
            raise MismatchError(_OTHER_WEIGHTS)
        term = Term(
            lambda trial, x: trial.reduce(function, x, reduced), [self._inside[op.operands[0]][1]]
        )
        return [axis for i, axis in enumerate(axes) if i not in op["dimensions"]], term

    def _name_keys(self, keys: Sequence[factors.Factor]) -> None:
        found = self.found
        found.sides.sort(key=lambda side: set(keys) <= set(factors_of(side.used.axes)))
        (query, key), found.keys = found.sides, list(keys)
        is_shared = set(keys) & set(factors_of(query.used.axes))
        if not keys or is_shared or not set(keys) <= set(factors_of(key.used.axes)):
            raise MismatchError("its softmax does not run along the keys")
        if any(set(keys) & set(factors.resolved(each.varying)) for each in found.multipliers):
            raise MismatchError("its scale differs from key to key")
        query.varying = [*found.rows(), *found.head]
        if self._looks_far:
            own = {*factors_of(key.root.axes), *keys, *factors.resolved(found.head)}
            key.varying = [factor for factor in factors_of(key.used.axes) if factor in own]

    def _check_shift(self) -> None:
        """Without the shift by the maximum, the program may overflow where the kernel does not."""
        shifted = self._inside[self._power.operands[0]][1]
        if not self.found.keys or not Trial(self.found.keys, 2).are_equal(
            shifted, self.found.shifted_scores()
        ):
            raise MismatchError(_OTHER_WEIGHTS)

    def _term(self, var: Var, axes: Axes) -> Term:
        """For an operand that must have these axes."""
        found = self.found
        if var in self._inside:
            factors.unify(factors_of(self._inside[var][0]), factors_of(axes))
            return self._inside[var][1]
        used, outputs = Placed(var, axes), [placed.var for _, placed, _ in found.outputs]
        # Scores and their statistics have only the scores' factors.
        is_score = set(factors_of(axes)) <= set(factors.resolved(found.score_factors))
        number = number_of(var)
        if number is not None and (is_score or not number):
            is_hiding = var.type.dtype in FLOATS and masks.hides(number, var.type.dtype)
            return apply(lambda: np.float64(hidden_score(number) if is_hiding else number))
        for each in found.inputs():
            root, multiplier = _root_of(used, self._looks_far and each in found.sides, outputs)
            if (number is None or self._may_be(each, axes)) and each.is_same(axes, root):
                if found.keys and each is found.sides[1] and not found.value and multiplier == 1:
                    # The keys serve as values too. Any gradient reads the values before them.
                    found.value = dataclasses.replace(each, used=used)
                if multiplier == 1:
                    return each.term
                return apply(functools.partial(np.multiply, multiplier), each.term)
        root = look_back(used, outputs)
        if not found.keys:
            raise MismatchError(_OTHER_WEIGHTS)
        for _, output, term in found.outputs:
            if output.var is root.var:  # as in the gradient of a division after the product
                factors.unify(factors_of(output.axes), factors_of(root.axes))
                return term
        return self._look_upstream(root) if is_score else self._new_value_or_cotangent(used, root)

    def _may_be(self, array: Input, axes: Axes) -> bool:
        """A constant may stand for the value and for the cotangent, but only one has keys."""
        keys = set(factors.resolved(self.found.keys))
        has_keys = [not keys.isdisjoint(factors_of(each)) for each in (array.used.axes, axes)]
        return has_keys[0] == has_keys[1]

    def _look_upstream(self, root: Placed) -> Term:
        """The weights' cotangent is a product of which neither operand is inside."""
        if root.var in self._inside:
            return self._term(*root)
        op = root.var.producer
        if not op or op not in self._graph.positions or op in self._seen or not _can_evaluate(op):
            raise MismatchError(_OTHER_WEIGHTS)
        if op.name == "reduce" or len(self._seen) > _MOST_OPERATIONS:
            raise MismatchError(_OTHER_WEIGHTS)
        self._seen.add(op)
        if op.name == "dot_general":
            term = self._read_dot(op, [None, None], root.axes)[1]
        else:
            term = self._elementwise(op, root.axes)
        # Others may read it too, and then it stays. It is not followed.
        self._inside[root.var] = root.axes, term
        return term

    def _new_value_or_cotangent(self, used: Placed, root: Placed) -> Term:
        found, made, key = self.found, new_input(used, root), self.found.sides[1]
        own, scores = set(factors_of(used.axes)), set(factors.resolved(found.score_factors))
        if own & scores == set(found.rows()) and not found.cotangent:
            found.cotangent = made
        elif own & scores == set(factors_of(key.used.axes)) & scores and not found.value:
            # Key and value are repeated alike, or else both are taken as the program repeats them.
            shared = set(found.shared_rows())
            if shared.intersection(factors_of(root.axes)):
                key.varying, shared = factors_of(key.used.axes), set()
            made.varying = [factor for factor in made.varying if factor not in shared]
            found.value = made
        else:
            raise MismatchError(_OTHER_WEIGHTS)
        return made.term

    def _output_name(self, axes: Axes, term: Term) -> str | None:
        own = factors_of(axes)
        others = set(own) - set(factors.resolved(self.found.score_factors))
        if not self.found.keys or not others or not others <= self._value_size():
            return None
        for name, (expected, formula) in self.found.formulas().items():
            fits = len(own) == len(expected) and set(own) == set(expected)
            if fits and Trial(self.found.keys, 2).are_equal(term, formula):
                return name
        return None


def _root_of(
    used: Placed, through_scales: bool, stops: Container[Var] = ()
) -> tuple[Placed, float]:
    return look_through_scales(used, stops) if through_scales else (look_back(used, stops), 1)


def _can_evaluate(op: Operation) -> bool:
    dtypes = {var.type.dtype for var in (*op.operands, *op.results)} - {np.dtype(bool)}
    if len(op.results) != 1 or not dtypes <= set(FLOATS):
        return False
    if op.name == "reduce":
        return op.type.dtype != bool and plain_combiner(op) in _REDUCTIONS
    if op.name == "maximum":
        return -np.inf in map(number_of, op.operands)
    return op.name in (*VIEWS, "compare") or (
        op.name in (*_FUNCTIONS, "dot_general") and op.type.dtype != bool
    )
