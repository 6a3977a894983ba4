"""What the compiler believes about the chip and could not read in the vendor's source.

Each belief has a probe, which `selftest` runs: a small program that relies on it, and the answer
worked out in NumPy. docs/npu.md has the same table.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


class Comparison(NamedTuple):
    """``function(*arguments)`` should be ``expected``, to a relative ``tolerance``."""

    function: Callable[..., Any]
    arguments: tuple[np.ndarray, ...]
    expected: Any
    tolerance: float = 0


Probe = Callable[[], Iterator[Comparison]]

# By name. A probe's docstring states the belief.
ASSUMPTIONS: dict[str, Probe] = {}


def _assumption(probe: Probe) -> Probe:
    ASSUMPTIONS[probe.__name__.strip("_").replace("_", " ")] = probe
    return probe


def find_breach(probe: Probe, device: Any) -> str | None:
    """Run a probe on an ``npu`` device, and describe the first wrong element."""
    with np.errstate(all="ignore"):
        for function, arguments, expected, tolerance in probe():
            with jax.enable_x64(True), jax.default_device(device):
                actual = np.asarray(jax.jit(function)(*arguments))
            expected = np.asarray(expected).astype(actual.dtype)
            is_right = actual == expected
            if actual.dtype.kind not in "biu":
                wide = actual.astype(np.float64), expected.astype(np.float64)
                is_right = np.isclose(*wide, tolerance, 0, equal_nan=True)
            for i in np.flatnonzero(~is_right):
                given = ", ".join(x.dtype.name for x in arguments)
                return (
                    f"{function.__name__}({given}): element {i} is {actual.flat[i]}, "
                    f"not {expected.flat[i]}"
                )
    return None


def _bits(dtype: Any, seed: int = 0, count: int = 1000) -> np.ndarray:
    return np.frombuffer(np.random.default_rng(seed).bytes(count * np.dtype(dtype).itemsize), dtype)


def _pairs(*values: float) -> tuple[np.ndarray, ...]:
    return tuple(np.meshgrid(*[np.array(values, np.float32)] * 2))


@_assumption
def _integers_wrap() -> Iterator[Comparison]:
    """Sums, differences and products of int32 and int64 are exact, and wrap on overflow."""
    for dtype in (np.int32, np.int64):
        x, y = _bits(dtype), _bits(dtype, 1)
        yield Comparison(lax.add, (x, y), x + y)
        yield Comparison(lax.sub, (x, y), x - y)
        yield Comparison(lax.mul, (x, y), x * y)
        yield Comparison(lambda x: lax.reduce_sum(x, (0,)), (x,), x.sum(dtype=dtype))
        yield Comparison(lambda x: lax.reduce_prod(x, (0,)), (x | 1,), (x | 1).prod(dtype=dtype))
        yield Comparison(lax.cumsum, (x,), x.cumsum(dtype=dtype))
        yield Comparison(lambda x, y: x.at[np.arange(1000)[::-1]].add(y), (x, y), x + y[::-1])


@_assumption
def _integers_compare_exactly() -> Iterator[Comparison]:
    """Comparisons, maxima and minima of int32 and int64 do not go through floats."""
    for dtype in (np.int32, np.int64):
        x = _bits(dtype)
        y = x ^ (_bits(dtype, 1) & 1)
        yield Comparison(lax.eq, (x, y), x == y)
        yield Comparison(lax.ne, (x, y), x != y)
        yield Comparison(lax.lt, (x, y), x < y)
        yield Comparison(lax.le, (x, y), x <= y)
        yield Comparison(lax.max, (x, y), np.maximum(x, y))
        yield Comparison(lax.min, (x, y), np.minimum(x, y))
        yield Comparison(jnp.max, (x,), x.max())
        yield Comparison(jnp.min, (x,), x.min())


@_assumption
def _division_is_exact() -> Iterator[Comparison]:
    """aclnnFloorDivide is exact on int64, and aclnnFmodTensor on float64."""
    x, y = np.abs(_bits(np.int64)), np.abs(_bits(np.int64, 1) >> np.arange(1000) % 60) + 1
    yield Comparison(lax.div, (x, y), x // y)
    x, y = _pairs(1e30, -7.5, 0.1, 3, 0, math.inf)
    yield Comparison(lax.rem, (x, y), np.fmod(x, y))


@_assumption
def _casts_round() -> Iterator[Comparison]:
    """aclnnCast truncates to an integer, rounds to the nearest even float, and widens exactly."""

    def compare(x: np.ndarray, dtype: Any) -> Comparison:
        return Comparison(lambda x: x.astype(dtype), (x,), x.astype(dtype))

    fractions = np.linspace(-1, 1, 999, dtype=np.float32) ** 9
    yield compare(fractions * 2e9, np.int32)
    yield compare(fractions * 9e18, np.int64)
    for dtype in (np.float16, jnp.bfloat16):
        yield compare(np.arange(4096, dtype=np.float32) * 17, dtype)
    for dtype in (np.int32, np.int64):
        yield compare(_bits(dtype), np.float32)
    for dtype in (np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32):
        yield compare(_bits(dtype), np.int64)


@_assumption
def _NaN_spreads() -> Iterator[Comparison]:
    """Maxima and minima give NaN if any operand is NaN, and comparisons treat NaN as IEEE does."""
    x, y = _pairs(math.nan, -math.inf, -0.0, 0, 1, math.inf)
    yield Comparison(lax.max, (x, y), np.maximum(x, y))
    yield Comparison(lax.min, (x, y), np.minimum(x, y))
    rows = (x + y)[:, 1:]  # all NaN, one NaN at either end, and none
    yield Comparison(lambda x: x.max(1), (rows,), rows.max(1))
    yield Comparison(lambda x: x.min(1), (rows,), rows.min(1))
    for ours, numpys in ((lax.eq, np.equal), (lax.ne, np.not_equal), (lax.le, np.less_equal)):
        yield Comparison(ours, (x, y), numpys(x, y))


@_assumption
def _moves_keep_bits() -> Iterator[Comparison]:
    """Copying, selecting, reversing, joining and indexing keep every bit of a float16."""
    x, order = np.arange(2**16, dtype=np.uint16).reshape(256, 256), np.arange(256)[::-1]
    yield Comparison(jnp.transpose, (x,), x.T)
    yield Comparison(jnp.flip, (x,), np.flip(x))
    yield Comparison(lambda x: jnp.concatenate([x, x]), (x,), np.concatenate([x, x]))
    yield Comparison(lax.select, (x % 3 == 0, x, x.T), np.where(x % 3 == 0, x, x.T))
    yield Comparison(lambda x, order: x[order], (x, order), x[order])
    yield Comparison(lambda x, order: x.at[order].set(x), (x, order), x[order])


@_assumption
def _sorting_is_stable() -> Iterator[Comparison]:
    """aclnnSort keeps equal float32 keys in their order when asked to, at any length."""
    for count in (100, 100_000):
        x = _bits(np.int8, count=count)
        yield Comparison(jnp.argsort, (x,), np.argsort(x, kind="stable"))


@_assumption
def _float32_stays_float32() -> Iterator[Comparison]:
    """Matrix products with cubeMathType 0, sums and cumulative sums keep float32's precision."""
    x = np.full((64, 64), 1 + 2.0**-14, np.float32)
    yield Comparison(jnp.matmul, (x, np.eye(64, dtype=np.float32)), x)
    yield Comparison(jnp.sum, (x,), x.sum(dtype=np.float64), 2e-6)
    yield Comparison(jnp.sum, (np.ones(8192, np.float16),), 8192)
    # From this size on, the cumulative sum runs on the matrix unit.
    rows = np.zeros((12_800, 512), np.float32)
    rows[:, 0] = x[0, 0]
    yield Comparison(lambda x: lax.cumsum(x, 1)[:, -1], (rows,), rows[:, 0])


@_assumption
def _functions_are_accurate() -> Iterator[Comparison]:
    """The elementary functions are right to 1e-5, near 0 too, and so are their special values."""
    sizes = np.geomspace(1e-6, 30, 200)
    x = np.concatenate([sizes, -sizes, [0, 1, -1, math.inf, -math.inf, math.nan]]).astype(
        np.float32
    )
    names = "exp expm1 log log1p sqrt sin cos asin acos sinh cosh tanh asinh acosh atanh floor ceil"
    for name in names.split():
        numpys = getattr(np, name.replace("a", "arc", 1) if name[0] == "a" else name)
        yield Comparison(getattr(lax, name), (x,), numpys(x.astype(np.float64)), 1e-5)
    yield Comparison(lax.rsqrt, (x,), 1 / np.sqrt(x.astype(np.float64)), 1e-5)
    yield Comparison(lax.erf, (x,), list(map(math.erf, x)), 1e-5)
    halves = np.arange(-18, 18, dtype=np.float32) / 2
    yield Comparison(jnp.rint, (halves,), np.rint(halves))
    x, y = _pairs(-2, -0.5, 0, 0.3, 1, 3, math.inf, -math.inf, math.nan)
    for ours, numpys in ((lax.div, np.divide), (lax.pow, np.power), (lax.atan2, np.arctan2)):
        yield Comparison(ours, (x, y), numpys(x.astype(np.float64), y), 1e-5)
