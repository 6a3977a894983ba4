"""What the compiler believes about the chip and could not read in the vendor's source.

Each belief has a probe, which `selftest` runs: a small program that relies on it, and the answer
worked out in NumPy. `make tables` lists them in docs/first-hour.md.
"""

import functools
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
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


# It may also describe a breach that it has found by itself.
Probe = Callable[[], Iterator[Comparison | str]]

# By name. A probe's docstring states the belief.
ASSUMPTIONS: dict[str, Probe] = {}


def _assumption(probe: Probe) -> Probe:
    ASSUMPTIONS[probe.__name__.strip("_").replace("_", " ")] = probe
    return probe


def find_breach(probe: Probe, device: Any) -> str | None:
    """Run a probe on an ``npu`` device, and describe the first wrong element."""
    with np.errstate(all="ignore"):
        for comparison in probe():
            if isinstance(comparison, str):
                return comparison
            function, arguments, expected, tolerance = comparison
            with jax.enable_x64(True), jax.default_device(device):
                actual = np.asarray(jax.jit(function)(*arguments))
            expected = np.asarray(expected).astype(actual.dtype)
            is_right = actual == expected
            if actual.dtype.kind not in "biu":
                wide = actual.astype(np.float64), expected.astype(np.float64)
                is_right = np.isclose(*wide, tolerance, 0, equal_nan=True)
            for i in np.flatnonzero(~is_right):
                given = ", ".join(x.dtype.name for x in arguments)
                name = getattr(function, "func", function).__name__
                return f"{name}({given}): element {i} is {actual.flat[i]}, not {expected.flat[i]}"
    return None


def _bits(dtype: Any, seed: int = 0, count: int = 1000) -> np.ndarray:
    return np.frombuffer(np.random.default_rng(seed).bytes(count * np.dtype(dtype).itemsize), dtype)


def _pairs(*values: float) -> tuple[np.ndarray, ...]:
    return tuple(np.meshgrid(*[np.array(values, np.float32)] * 2))


def _clamp(x: jax.Array, most: np.integer) -> jax.Array:
    return lax.clamp(most * 0, x, most)


def _sum(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    return lax.reduce_sum(x, axes)


def _max_pool(x: jax.Array) -> jax.Array:
    return lax.reduce_window(x, -math.inf, lax.max, (1, 2), (1, 1), "VALID")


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
def _bfloat16_adds_in_float32() -> Iterator[Comparison]:
    """aclnnReduceSum of bfloat16 rounds only its totals."""
    x = np.full((3001, 48), 1 + 2**-7, jnp.bfloat16)
    for axes in ((0,), (1,), (0, 1)):
        expected = x.astype(np.float32).sum(axes)
        yield Comparison(functools.partial(_sum, axes=axes), (x,), expected, 2**-7)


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
        most = np.iinfo(dtype).max // 3
        yield Comparison(functools.partial(_clamp, most=dtype(most)), (x,), x.clip(0, most))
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
    yield Comparison(_max_pool, (rows,), np.maximum(rows[:, :-1], rows[:, 1:]))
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
    """Sums, and matrix products and convolutions with cubeMathType 0, keep float32's precision."""
    x = np.full((64, 64), 1 + 2.0**-14, np.float32)
    yield Comparison(jnp.matmul, (x, np.eye(64, dtype=np.float32)), x)
    yield Comparison(jnp.sum, (x,), x.sum(dtype=np.float64), 2e-6)
    yield Comparison(jnp.sum, (np.ones(8192, np.float16),), 8192)
    yield Comparison(lambda x: lax.cumsum(x, 1), (x,), x.cumsum(1, np.float64), 2e-6)
    images, identity = x.reshape(1, 64, 8, 8), np.eye(64, dtype=np.float32)[..., None, None]
    yield Comparison(lambda x, w: lax.conv(x, w, (1, 1), "VALID"), (images, identity), images)


@_assumption
def _functions_are_accurate() -> Iterator[Comparison]:
    """The elementary functions are right to 1e-5, near 0 too, and so are their special values."""
    sizes = np.geomspace(1e-6, 30, 200)
    specials = [0, 1, -1, math.inf, -math.inf, math.nan]
    x = np.concatenate([sizes, -sizes, specials]).astype(np.float32)
    names = "exp expm1 log log1p sqrt sin cos asin acos sinh cosh tanh asinh acosh atanh floor ceil"
    for name in names.split():
        numpys = getattr(np, name.replace("a", "arc", 1) if name[0] == "a" else name)
        yield Comparison(getattr(lax, name), (x,), numpys(x.astype(np.float64)), 1e-5)
    yield Comparison(lax.rsqrt, (x,), 1 / np.sqrt(x.astype(np.float64)), 1e-5)
    yield Comparison(lax.erf, (x,), list(map(math.erf, x)), 1e-5)
    yield Comparison(lax.logistic, (x,), 1 / (1 + np.exp(-x.astype(np.float64))), 1e-5)
    near = x[~(abs(x) > 9)]  # further out, erfc is too small for float32
    yield Comparison(lax.erfc, (near,), list(map(math.erfc, near)), 1e-5)
    inside = np.tanh(x[abs(x) < 6])
    quantiles = [statistics.NormalDist().inv_cdf((1 + p) / 2) for p in inside.tolist()]
    yield Comparison(lax.erf_inv, (inside,), np.divide(quantiles, math.sqrt(2)), 1e-5)
    yield Comparison(lax.erf_inv, (np.array([1, -2], np.float32),), [math.inf, math.nan])
    halves = np.arange(-18, 18, dtype=np.float32) / 2
    yield Comparison(jnp.rint, (halves,), np.rint(halves))
    x, y = _pairs(-2, -0.5, 0, 0.3, 1, 3, math.inf, -math.inf, math.nan)
    for ours, numpys in ((lax.div, np.divide), (lax.pow, np.power), (lax.atan2, np.arctan2)):
        yield Comparison(ours, (x, y), numpys(x.astype(np.float64), y), 1e-5)


@_assumption
def _sines_of_large_numbers() -> Iterator[Comparison]:
    """Sine and cosine are right for every float32, though the vendor promises it only up to 1e7."""
    x = np.geomspace(30, 3e38, 200).astype(np.float32)
    yield Comparison(lax.sin, (x,), np.sin(x.astype(np.float64)), 1e-4)
    yield Comparison(lax.cos, (x,), np.cos(x.astype(np.float64)), 1e-4)


@_assumption
def _pooling_takes_the_first() -> Iterator[Comparison]:
    """Max pooling sends a gradient to the first of equal maxima, and takes -inf as a value."""
    x = np.array([[0] * 64, [-math.inf] * 64], np.float32)
    yield Comparison(_max_pool, (x,), x[:, 1:])
    gradient = jax.grad(lambda x: _max_pool(x).sum())
    yield Comparison(gradient, (x,), [[1] * 63 + [0]] * 2)


@_assumption
def _hidden_rows_are_even() -> Iterator[Comparison]:
    """The decoding kernel weighs a multiple of 64 keys evenly if all are hidden, even NaN keys."""

    def attend(query: Any, key: Any, value: Any, mask: Any) -> Any:
        return jax.nn.dot_product_attention(query, key, value, mask=mask)

    # The cores share a long cache, and its last block is shorter than the others.
    for length in (64, 4160):
        ramp = np.linspace(1, 3, length)[:, None, None]
        value = np.broadcast_to(ramp, (1, length, 1, 32)).astype(jnp.bfloat16)
        arrays = value[:, :1], np.full_like(value, math.nan), value, np.zeros(length, bool)
        yield Comparison(attend, arrays, np.full((1, 1, 1, 32), 2), 2**-6)


@_assumption
def _replays_are_faithful() -> Iterator[Comparison]:
    """A captured graph computes what its launches would, those on the AI CPU and in place too."""

    def on_both_kinds_of_core(x: Any) -> Any:
        sums = jnp.cumsum(x >> 3)
        is_odd = (sums & 1 == 1)[::-1]
        return jnp.where(is_odd, x * x, x - sums)

    # The second run captures the program, and the others replay it.
    for seed in range(4):
        x = _bits(np.int64, seed)
        sums = np.cumsum(x >> 3)
        yield Comparison(on_both_kinds_of_core, (x,), np.where(sums[::-1] & 1, x * x, x - sums))


@_assumption
def _MSPTI_sees_launches() -> Iterator[Comparison | str]:
    """MSPTI times a launch on an NPU that is already open, with our label. Profiles need it."""
    x = np.ones((64, 64), np.float32)
    yield (product := Comparison(jnp.matmul, (x, x), 64 * x))
    with tempfile.TemporaryDirectory() as folder:
        start = time.time_ns()
        with jax.profiler.trace(folder):
            yield product
        length = time.time_ns() - start
        profile = jax.profiler.ProfileData.from_file(str(*Path(folder).rglob("*.xplane.pb")))
    events = (event for plane in profile.planes for line in plane.lines for event in line.events)
    if not any(each.name == "aclnnMm" and 0 < each.start_ns < length for each in events):
        yield "a profile of aclnnMm does not have it at that time"


@_assumption
def _generated_kernels_hold() -> Iterator[Comparison]:
    """A generated kernel that passed its check is right at any length, with functions to 1e-5."""

    def arithmetic(x: Any, y: Any) -> Any:
        return (x * y + 7) ^ (x >> 3)

    def functions(x: Any, numpy: Any = jnp) -> Any:
        return numpy.log1p(x) * numpy.tanh(x) / numpy.sqrt(numpy.exp(x))

    def below_the_maximum(x: Any) -> Any:
        return (x.max(1, keepdims=True) - x).sum(1, dtype=x.dtype)

    for count in (1000, 8193, 1_000_003):
        x, y = _bits(np.int32, 0, count), _bits(np.int32, 1, count)
        yield Comparison(arithmetic, (x, y), arithmetic(x, y))
        x = np.geomspace(1e-6, 30, count).astype(np.float32)
        yield Comparison(functions, (x,), functions(x.astype(np.float64), np), 1e-5)
    for shape in ((301, 77), (50, 20_001)):
        x = _bits(np.int32, count=math.prod(shape)).reshape(shape)
        yield Comparison(below_the_maximum, (x,), below_the_maximum(x))
