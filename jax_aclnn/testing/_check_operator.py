"""Check an operator under each of JAX's transformations."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_aclnn.testing import emulator
from jax_aclnn.testing._checker import (
    HALF_PRECISION_TOLERANCES,
    LIBRARIES,
    Checker,
    Difference,
    difference,
    pull_back,
    uneven_like,
)

Function = Callable[[list[Array]], list[Array]]


def _is_float(value: Any) -> bool:
    return isinstance(value, Array | np.ndarray) and jnp.issubdtype(value.dtype, jnp.floating)


def _batch_of(arrays: list[Array]) -> list[Array]:
    """Reversed elements make a second example that is still in the operator's domain."""
    return [jnp.stack([x, jnp.flip(x), x]) for x in arrays]


def _checks(function: Function, arrays: list[Array]) -> dict[str, Callable[[list[Array]], Any]]:
    def floats(xs: list[Array]) -> list[Array]:
        return list(filter(_is_float, function(xs)))

    def gradient(xs: list[Array]) -> list[Array]:
        return pull_back(floats, xs)

    def mapped(inner: Function, axes: list[int | None]) -> Function:
        def run(xs: list[Array]) -> list[Array]:
            pairs = zip(axes, xs, _batch_of(xs), strict=True)
            return jax.vmap(inner, (axes,))([x if axis is None else b for axis, x, b in pairs])

        return run

    tangents, count = list(map(uneven_like, arrays)), len(arrays)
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
    if backend not in LIBRARIES:
        raise ValueError(f"backend is {backend!r}, but must be 'emulator' or 'ascend'.")
    tree: Any
    leaves, tree = jax.tree.flatten((args, kwargs))
    floats = {i: jnp.asarray(leaf) for i, leaf in enumerate(leaves) if _is_float(leaf)}
    if not floats:
        raise ValueError("check_operator needs a floating-point array among the arguments.")
    arrays = list(floats.values())
    if tolerance is None:
        tolerance = max(HALF_PRECISION_TOLERANCES.get(x.dtype.name, 1e-5) for x in arrays)

    def of_floats(xs: list[Array]) -> list[Array]:
        changed = dict(zip(floats, xs, strict=True))
        positional, named = tree.unflatten(changed.get(i, leaf) for i, leaf in enumerate(leaves))
        return jax.tree.leaves(function(*positional, **named))

    if backend == "emulator":
        emulator.clear_records()
    for name, check in _checks(of_floats, arrays).items():
        checker = Checker(check, backend)
        try:
            expected = jax.tree.leaves(checker.in_jnp(arrays))
            actual = jax.tree.leaves(checker.on_kernels(arrays))
            worst = max(map(difference, actual, expected), default=Difference())
            if worst.size > tolerance:
                raise AssertionError(f"the kernels differ from jnp: {worst.description}")
            if name == "values" and not checker.launches:
                raise AssertionError("no kernel ran, so there is nothing to compare")
        except Exception as error:
            error.add_note(f"check_operator was checking: {name}")
            raise
    if backend == "emulator":
        emulator.assert_clean()
