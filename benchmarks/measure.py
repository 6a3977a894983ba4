"""Build the contenders for one case, check that they agree, and time them."""

import time
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import timing
from benchmarks.cases import MODES, Case, Function

TORCH_PEERS = ("torch", "compile")
PEERS = ("jax", *TORCH_PEERS, "memory")
BASELINE = "baseline"
Row = dict[str, Any]


def arguments_for(case: Case, dtype: str, size: int) -> Any:
    def convert(array: np.ndarray) -> jax.Array:
        return jnp.array(array.astype(jnp.dtype(dtype)) if array.dtype == np.float32 else array)

    return jax.tree.map(convert, case.inputs(size))


def _cotangent_for(result: Any) -> jax.Array:
    """Not a constant, for which the gradient of softmax would be rounding noise."""
    return jnp.array(np.random.default_rng(0).uniform(0.5, 1.5, result.shape).astype(result.dtype))


def with_gradient(function: Function) -> Function:
    """`value_and_grad` for any result: the cotangent is an argument, as a later layer's is."""

    def value_and_gradient(cotangent: Any, first: Any, *rest: Any) -> Any:
        value, pullback = jax.vjp(lambda x: function(x, *rest), first)
        return value, pullback(cotangent)

    return value_and_gradient


def _compiled(function: Function, arguments: Any) -> tuple[timing.Call, float]:
    """The call, and the seconds that tracing and compiling took."""
    jitted = jax.jit(lambda *a: function(*a))  # a new function, which no cache knows
    start = time.perf_counter()
    jitted.lower(*arguments).compile()
    seconds = time.perf_counter() - start
    # A program's results all become ready together, so one of them is enough to wait for.
    return lambda: _ready(jitted(*arguments)), seconds


def _ready(results: Any) -> Any:
    first = results
    while isinstance(first, list | tuple):
        first = first[0]
    first.block_until_ready()
    return results


def _memory_limit(*trees: Any) -> timing.Call:
    """A float32 negation that reads and writes as many bytes in all as these arrays hold."""
    moved = sum(leaf.nbytes for leaf in jax.tree.leaves(trees))
    return _compiled(jnp.negative, [jnp.ones(max(moved // 8, 1), jnp.float32)])[0]


def _check_agreement(case: Case, peer: str, ours: Any, theirs: Any) -> None:
    for mine, other in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        other = np.asarray(other.detach().cpu() if hasattr(other, "detach") else other)
        if not np.abs(np.asarray(mine) - other).mean() <= 1e-3 * np.abs(other).mean():
            raise RuntimeError(f"{case.name}: {peer} computes something else than jax_aclnn")


def measure(
    case: Case,
    mode: str,
    dtype: str,
    size: int,
    peers: Collection[str],
    rounds: int,
    baseline: Function | None = None,
) -> Row:
    arguments = operands = arguments_for(case, dtype, size)
    forms = {"ours": case.ours, "jax": case.plain if "jax" in peers else None, BASELINE: baseline}
    functions = {name: form for name, form in forms.items() if form}
    cotangent = None
    if mode == "gradient":
        results = jax.eval_shape(case.ours, *arguments)
        cotangent = jax.tree.map(_cotangent_for, results)
        functions = {name: with_gradient(function) for name, function in functions.items()}
        operands = (cotangent, *arguments)

    calls, compile_seconds = {}, {}
    for name, function in functions.items():
        calls[name], compile_seconds[name] = _compiled(function, operands)
    for name in TORCH_PEERS:
        if name in peers:
            from benchmarks.torch_calls import torch_call

            calls[name] = torch_call(case.name, arguments, cotangent, compiled=name == "compile")
    ours = calls["ours"]()
    if dtype == "float32":  # in half precision some peers overflow, or round every step
        for name in calls.keys() - {"ours"}:
            _check_agreement(case, name, ours, calls[name]())
    if "memory" in peers and case.modes == MODES:  # a whole step has no such limit
        calls["memory"] = _memory_limit(operands, ours)

    row = {"case": case.name, "mode": mode, "dtype": dtype, "size": size}
    return row | timing.compare(calls, rounds) | {"compile_seconds": compile_seconds}


def measure_eager(case: Case, rounds: int, size: int = 16) -> Row:
    """A call outside `jit` on a small array, or a list of one, beside `jax.nn.silu`."""
    arguments = [a[:1] if isinstance(a, list) else a for a in arguments_for(case, "float32", size)]
    x = jnp.ones(size)
    calls = {
        "ours": lambda: _ready(case.ours(*arguments)),
        "jax": lambda: _ready(jax.nn.silu(x)),
    }
    row = {"case": case.name, "mode": "eager", "dtype": "float32", "size": size}
    return row | timing.compare(calls, rounds)
