"""Measure the jnp lowering against float64 on every input, and fail if it misses a target."""

import argparse
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_aclnn

BLOCK = 2**20
PIECE = 2**14  # small enough for the float64 arrays to stay in cache
HALF_TARGET = 0.51
MEAN_TARGET = 1e-6

Reference = Callable[[np.ndarray], np.ndarray]


class Subject(NamedTuple):
    function: Callable[[jax.Array], jax.Array]
    exact: Reference
    float32_target: float


class Worst(NamedTuple):
    ulp: float
    at: float


def slope_of(function: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
    return lambda x: jax.vjp(function, x)[1](jnp.ones_like(x))[0]


def _acos(x: jax.Array) -> jax.Array:
    return jax_aclnn.foreach_acos([x])[0]


def _decay(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.minimum(np.abs(x), 200))  # far below float32, and clear of libm's slow path


def _on_unit_interval(function: Reference) -> Reference:
    return lambda x: np.where(np.abs(x) <= 1, function(np.fmin(np.fmax(x, -1), 1)), np.nan)


SUBJECTS = {
    "log_sigmoid": Subject(
        jax_aclnn.log_sigmoid, lambda x: np.minimum(x, 0) - np.log1p(_decay(x)), 2
    ),
    "log_sigmoid'": Subject(
        slope_of(jax_aclnn.log_sigmoid), lambda x: 1 / (1 + np.exp(np.clip(x, -200, 200))), 3
    ),
    "acos": Subject(_acos, _on_unit_interval(np.arccos), 2),
    "acos'": Subject(slope_of(_acos), _on_unit_interval(lambda x: -1 / np.sqrt(1 - x * x)), 3),
}


def errors_in_ulp(result: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """A wrong NaN or infinity is an infinite error. XLA may flush a subnormal result to 0."""
    limits: Any = jnp.finfo(result.dtype)
    size = np.abs(exact)
    power_of_two = (size.view(np.uint64) & np.uint64(0x7FF << 52)).view(np.float64)
    ulp = np.maximum(power_of_two, float(limits.tiny)) * float(limits.eps)
    errors = np.abs(result.astype(np.float64) - exact) / ulp
    errors[(size < np.finfo(np.float32).tiny) & (result == 0)] = 0
    if (odd := ~np.isfinite(errors)).any():
        agree = (result == exact.astype(result.dtype)) | (np.isnan(result) & np.isnan(exact))
        errors = np.where(odd, np.where(agree, 0, np.inf), errors)
    return errors


def worst_error(function: Callable, exact: Reference, blocks: Iterable[np.ndarray]) -> Worst:
    compiled = jax.jit(function)
    worst = Worst(0, np.nan)
    for block in blocks:
        results = np.asarray(compiled(block))
        for first in range(0, len(block), PIECE):
            x, result = block[first : first + PIECE], results[first : first + PIECE]
            with np.errstate(all="ignore"):
                errors = errors_in_ulp(result, exact(x.astype(np.float64)))
            if errors[i := errors.argmax()] > worst.ulp:
                worst = Worst(float(errors[i]), float(x[i]))
    return worst


def every_half(dtype: Any) -> list[np.ndarray]:
    return [np.arange(2**16, dtype=np.uint16).view(dtype)]


def every_float32(step: int = 1) -> Iterator[np.ndarray]:
    """Every ``step``-th bit pattern, in blocks. The last one wraps around."""
    offsets = np.arange(BLOCK, dtype=np.uint32) * np.uint32(step)
    for first in range(0, 2**32, BLOCK * step):
        yield (offsets + np.uint32(first)).view(np.float32)


def mean_error(values: np.ndarray) -> float:
    """The relative error of a float32 mean of positive ``values``."""
    return abs(float(jax_aclnn.l1_loss(values, 0.0)) / values.mean(dtype=np.float64) - 1)


def _measurements(step: int) -> Iterator[tuple[str, float, float]]:
    from tqdm import tqdm  # the tests import this file without it

    for name, (function, exact, target) in SUBJECTS.items():
        measure = functools.partial(worst_error, function, exact)
        blocks = tqdm(every_float32(step), name, -(-(2**32) // (BLOCK * step)), leave=False)
        ulp, at = measure(blocks)
        yield f"{name}, float32, ulp (at {at:.9g})", ulp, target
        for dtype in map(jnp.dtype, ("float16", "bfloat16")):
            yield f"{name}, {dtype}, ulp", measure(every_half(dtype)).ulp, HALF_TARGET
    uniform = np.random.default_rng(0).random(10**8, np.float32)
    yield "mean of 1e8 uniform values, relative", mean_error(uniform), MEAN_TARGET
    yield "mean of 1e8 times 0.1, relative", mean_error(np.full_like(uniform, 0.1)), MEAN_TARGET


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step", type=int, default=1, help="take every STEP-th float32 only")
    step = parser.parse_args().step
    if not 1 <= step <= 2**32 // BLOCK:
        parser.error(f"--step is {step}, but must be from 1 to {2**32 // BLOCK}")
    missed = []
    with jax_aclnn.backend("xla"):
        for name, error, target in _measurements(step):
            print(f"{name:52}{error:10.4g}   target {target:g}", flush=True)
            if not error <= target:
                missed.append(name)
    if missed:
        raise SystemExit(f"missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
