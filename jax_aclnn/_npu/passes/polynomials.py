"""Polynomials, so that a formula is recognised however its terms were ordered and grouped."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

# Coefficients are exact but for float64's own rounding, which is far below any of a program's.
_TOLERANCE = 1e-12


class Atom(NamedTuple):
    """An array that is not taken apart. It *varies* if it changes along the reduced axes."""

    name: str
    varies: bool
    argument: "Monomial | None" = None


# Atoms with their exponents, which may be negative.
Monomial = frozenset[tuple[Atom, int]]
_ONE: Monomial = frozenset()


def _product(a: Monomial, b: Monomial) -> Monomial:
    exponents = dict(a)
    for atom, exponent in b:
        exponents[atom] = exponents.get(atom, 0) + exponent
    return frozenset(pair for pair in exponents.items() if pair[1])


class Polynomial:
    def __init__(self, terms: Iterable[tuple[Monomial, float]]) -> None:
        self.terms: dict[Monomial, float] = {}
        for monomial, coefficient in terms:
            total = self.terms.pop(monomial, 0) + coefficient
            if not math.isfinite(total) or abs(total) > _TOLERANCE * abs(coefficient):
                self.terms[monomial] = total

    @property
    def number(self) -> float | None:
        """Its value, if it has no atom."""
        return None if self.terms.keys() - {_ONE} else self.terms.get(_ONE, 0.0)

    @property
    def atoms(self) -> set[Atom]:
        return {atom for monomial in self.terms for atom, _ in monomial}

    def __add__(self, other: "Polynomial | float") -> "Polynomial":
        return Polynomial([*self.terms.items(), *as_polynomial(other).terms.items()])

    def __sub__(self, other: "Polynomial | float") -> "Polynomial":
        return self + other * -1

    def __mul__(self, other: "Polynomial | float") -> "Polynomial":
        others = as_polynomial(other).terms.items()
        return Polynomial((_product(m, n), a * b) for m, a in self.terms.items() for n, b in others)

    def __pow__(self, exponent: int) -> "Polynomial":
        """For a polynomial of one term."""
        [(monomial, coefficient)] = self.terms.items()
        powers = frozenset((atom, own * exponent) for atom, own in monomial)
        return Polynomial([(powers, coefficient**exponent)])

    def sum_along(self, length: int) -> "Polynomial":
        """The sum along the reduced axes, which hold ``length`` elements."""

        def of_term(monomial: Monomial, coefficient: float) -> tuple[Monomial, float]:
            if varying := frozenset(pair for pair in monomial if pair[0].varies):
                total = frozenset([(Atom("sum along", False, varying), 1)])
                return _product(monomial - varying, total), coefficient
            return monomial, coefficient * length

        return self._map(of_term)

    def sum_across(self) -> "Polynomial":
        """The sum along all the other axes."""
        return self._map(lambda m, c: (frozenset([(Atom("sum across", True, m), 1)]), c))

    def _map(self, function: Callable[[Monomial, float], tuple[Monomial, float]]) -> "Polynomial":
        return Polynomial(function(*term) for term in self.terms.items())

    def is_close(self, other: "Polynomial") -> bool:
        return self.terms.keys() == other.terms.keys() and all(
            math.isclose(coefficient, other.terms[monomial], rel_tol=_TOLERANCE)
            for monomial, coefficient in self.terms.items()
        )


def as_polynomial(x: Polynomial | float) -> Polynomial:
    return x if isinstance(x, Polynomial) else Polynomial([(_ONE, float(x))])


def atom(name: str, varies: bool = True) -> Polynomial:
    return Polynomial([(frozenset([(Atom(name, varies), 1)]), 1.0)])
