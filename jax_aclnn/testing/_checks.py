"""The generic checks that `check_operator` runs on an operator."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_aclnn import _settings
from jax_aclnn._trace import trace
from jax_aclnn.testing import emulator

Function = Callable[[list[Array]], list[Array]]

_TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2}


def _is_float(value: Any) -> bool:
    return isinstance(value, Array | np.ndarray) and jnp.issubdtype(value.dtype, jnp.floating)


def _random_like(arrays: list[Any], seed: int) -> list[Array]:
    random = np.random.default_rng(seed)
    return [jnp.asarray(random.uniform(0.5, 1.5, x.shape), x.dtype) for x in arrays]


def _batch_of(arrays: list[Array]) -> list[Array]:
    """Reversed elements make a second example that is still in the operator's domain."""
    return [jnp.stack([x, jnp.flip(x), x]) for x in arrays]


def _checks(function: Function, arrays: list[Array]) -> dict[str, Callable[[list[Array]], Any]]:
    def floats(xs: list[Array]) -> list[Array]:
        return list(filter(_is_float, function(xs)))

    def gradient(xs: list[Array]) -> list[Array]:
        results, pullback = jax.vjp(floats, xs)
        return pullback(_random_like(results, seed=0))[0]

    def mapped(inner: Function, axes: list[int | None]) -> Function:
        def run(xs: list[Array]) -> list[Array]:
            pairs = zip(axes, xs, _batch_of(xs), strict=True)
            return jax.vmap(inner, (axes,))([x if axis is None else b for axis, x, b in pairs])

        return run

    tangents, count = _random_like(arrays, seed=1), len(arrays)
    checks: dict[str, Callable[[list[Array]], Any]] = {
        "values": function,
        "reverse mode": gradient,
        "forward mode": lambda xs: jax.jvp(floats, [xs], [tangents])[1],
        "second derivatives": lambda xs: jax.jvp(gradient, [xs], [tangents])[1],
        "vmap": mapped(function, [0] * count),
    }
    for i in range(count):
        axes = [0 if j == i else None for j in range(count)]
        checks[f"per-example gradients over array {i}"] = mapped(gradient, axes)
    return checks


@contextlib.contextmanager
def _named(check: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"check_operator was checking: {check}")
        raise


def _assert_close(actual: Any, expected: Any, tolerance: float) -> None:
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        scale = np.max(np.abs(b), where=np.isfinite(b), initial=0)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance * scale)


def check_operator(
    function: Callable[..., Any],
    *args: Any,
    backend: str = "emulator",
    tolerance: float | None = None,
    **kwargs: Any,
) -> None:
    """Raise unless an operator's kernels agree with its jnp lowering on these arguments.

    Compares values, both modes of differentiation, second derivatives, `vmap` and per-example
    gradients, for every floating-point array in the arguments. Also checks that a kernel really
    ran and, on the emulator, that the calls broke no rule of CANN's and leaked nothing.

    Args:
        function: An operator of this package, or one from `define`.
        *args: Its arguments.
        backend: `"emulator"`, or `"ascend"` on a machine with an NPU.
        tolerance: Relative to the largest element of each result. By default 1e-5 in float32,
            4e-3 in float16 and 3e-2 in bfloat16.
        **kwargs: Its keyword arguments.

    Raises:
        AssertionError: With the name of the check that failed.

    Examples:
        >>> jax_aclnn.testing.check_operator(jax_aclnn.softshrink, jnp.arange(3.0), lambd=0.25)
    """
    if backend not in ("emulator", "ascend"):
        raise ValueError(f"backend is {backend!r}, but must be 'emulator' or 'ascend'.")
    tree: Any
    leaves, tree = jax.tree.flatten((args, kwargs))
    floats = {i: jnp.asarray(leaf) for i, leaf in enumerate(leaves) if _is_float(leaf)}
    if not floats:
        raise ValueError("check_operator needs a floating-point array among the arguments.")
    arrays = list(floats.values())
    if tolerance is None:
        tolerance = max(_TOLERANCES.get(x.dtype.name, 1e-5) for x in arrays)

    def of_floats(xs: list[Array]) -> list[Array]:
        changed = dict(zip(floats, xs, strict=True))
        positional, named = tree.unflatten(changed.get(i, leaf) for i, leaf in enumerate(leaves))
        return jax.tree.leaves(function(*positional, **named))

    if backend == "emulator":
        emulator.clear_records()
    for name, check in _checks(of_floats, arrays).items():
        with _named(name):
            with _settings.backend("xla"):
                expected = jax.jit(check)(arrays)
            with _settings.backend(backend), trace() as calls:
                actual = jax.jit(check)(arrays)
            _assert_close(actual, expected, tolerance)
            if name == "values" and not calls:
                raise AssertionError("no kernel ran, so there is nothing to compare")
    if backend == "emulator":
        emulator.assert_clean()
