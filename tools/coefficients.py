"""Derive the polynomials of the jnp lowering and print jax_aclnn/_numerics/coefficients.py.

Each is a weighted minimax fit. Its coefficients are rounded to float32 one at a time, lowest
first, and the rest are fitted again, so that they make up for the rounding.
"""

import textwrap
from collections.abc import Callable, Iterable
from typing import NamedTuple

import mpmath as mp
import numpy as np

NODES = 400
ITERATIONS = 300


class Fit(NamedTuple):
    """Approximate ``exact(v)`` by ``base(v) + factor(v) * P(v)``, in relative error."""

    meaning: str
    low: float
    high: float
    degree: int
    exact: Callable
    base: Callable
    factor: Callable


def odd(function: Callable, name: str, limit: float, degree: int) -> Fit:
    return Fit(
        f"{name}(s) = s + s^3 P(s^2), |s| <= {limit:.3g}",
        0,
        limit**2,
        degree,
        lambda z: function(mp.sqrt(z)),
        mp.sqrt,
        lambda z: z * mp.sqrt(z),
    )


def gaussian_tail(a: mp.mpf) -> mp.mpf:
    return mp.ncdf(-a) * mp.exp(a * a / 2)


FITS = {
    "EXP": Fit(
        "exp(r) - 1 = r + r^2 P(r), |r| <= log(2) / 2",
        *(-0.3466, 0.3466, 4),
        *(mp.expm1, lambda r: r, lambda r: r * r),
    ),
    "LOG1P": Fit(
        "log(1 + e) = e + e^2 P(e), 0 <= e <= 1",
        *(0, 1, 8),
        *(mp.log1p, lambda e: e, lambda e: e * e),
    ),
    "LOG": Fit(
        "log(1 + e) = e + e^2 P(e), sqrt(1/2) <= 1 + e <= sqrt(2)",
        *(0.5**0.5 - 1, 2**0.5 - 1, 8),
        *(mp.log1p, lambda e: e, lambda e: e * e),
    ),
    "ACOS": Fit(
        "acos(1 - z/2) = s + s z P(z), s = sqrt(z), 0 <= z <= 2",
        *(0, 2, 6),
        *(lambda z: mp.acos(1 - z / 2), mp.sqrt, lambda z: z * mp.sqrt(z)),
    ),
    "ASIN": odd(mp.asin, "asin", 0.5, 4),
    "ATAN": odd(mp.atan, "atan", 1, 7),
    "SINH": odd(mp.sinh, "sinh", 1, 2),
    "SIN": odd(mp.sin, "sin", np.pi / 4, 2),
    "COS": Fit(
        "cos(s) = 1 + s^2 P(s^2), |s| <= 0.785",
        *(0, (np.pi / 4) ** 2, 3),
        *(lambda z: mp.cos(mp.sqrt(z)), lambda z: 1, lambda z: z),
    ),
}


def minimax(columns: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Lawson's algorithm: least squares, reweighted by the error until that is level."""
    weights = np.ones_like(wanted)
    for _ in range(ITERATIONS):
        root = np.sqrt(weights)
        solution = np.linalg.lstsq(columns * root[:, None], wanted * root)[0]
        weights *= np.abs(columns @ solution - wanted)
        weights /= weights.sum()
    return solution


def nodes_between(low: float, high: float) -> np.ndarray:
    return low + (np.polynomial.chebyshev.chebpts1(NODES) + 1) * (high - low) / 2


def denominator(exact: Callable, high: float, degree: int) -> list[np.float32]:
    """``Q``, with ``Q(0) = 1``, of a good ``P / Q`` whose ``P`` is one degree lower."""
    nodes = nodes_between(0, high)
    values = np.array([float(exact(mp.mpf(node))) for node in nodes])
    powers = nodes[:, None] ** np.arange(degree + 1)
    columns = np.hstack([powers[:, :-1] / values[:, None], -powers[:, 1:]])
    below = np.ones(NODES)
    for _ in range(5):  # dividing by the last Q turns the linear residual into the relative error
        coefficients = [1, *minimax(columns / below[:, None], 1 / below)[degree:]]
        below = powers @ coefficients
    return list(map(np.float32, coefficients))


def derive(fit: Fit) -> tuple[list[np.float32], float]:
    """The coefficients, lowest first, and the largest relative error that they leave."""
    nodes = nodes_between(fit.low, fit.high)
    with mp.workdps(40):
        points = [mp.mpf(node) for node in nodes]
        residual = np.array([float(1 - fit.base(v) / fit.exact(v)) for v in points])
        scale = np.array([float(fit.factor(v) / fit.exact(v)) for v in points])
    columns = scale[:, None] * nodes[:, None] ** np.arange(fit.degree + 1)
    coefficients = []
    for power in range(fit.degree + 1):
        coefficients.append(np.float32(minimax(columns[:, power:], residual)[0]))
        residual = residual - columns[:, power] * coefficients[-1]
    return coefficients, np.abs(residual).max()


def show(name: str, comment: str, numbers: Iterable[object]) -> None:
    text = textwrap.fill(", ".join(map(str, numbers)), 96)
    print(f"\n# {comment}\n{name} = (\n{textwrap.indent(text, '    ')}\n)  # fmt: skip")


def main() -> None:
    print('"""Constants, with polynomials lowest power first. Written by tools/coefficients.py."""')
    below = denominator(gaussian_tail, 13.3, 5)
    tail = Fit(
        "Phi(-a) exp(a^2 / 2) = P(a) / Q(a), 0 <= a <= 13.3",
        *(0, 13.3, 4),
        *(
            gaussian_tail,
            lambda a: 0,
            lambda a: 1 / np.polyval(np.array(below[::-1], float), float(a)),
        ),
    )
    for name, fit in (FITS | {"GAUSSIAN_TAIL": tail}).items():
        coefficients, error = derive(fit)
        show(name, f"{fit.meaning}; relative error {error:.1e}", coefficients)
    show("GAUSSIAN_TAIL_DENOMINATOR", "Q above", below)
    with mp.workprec(300):
        parts: list[float] = []
        for place in (11, 23, 35, 62):  # the last bit of each part
            parts.append(float(mp.nint((mp.pi / 2 - mp.fsum(parts)) * 2**place) / 2**place))
        words = [f"0x{int(2 ** (32 * word) / (2 * mp.pi)) % 2**32:08X}" for word in range(8)]
    show("QUARTER_TURN", "pi / 2 as a sum; all parts but the last have at most 12 bits", parts)
    show("TURNS_PER_RADIAN", "1 / (2 pi) in words of 32 bits, from the one before the point", words)


if __name__ == "__main__":
    main()
