"""An oracle for programs that round: what they mean, and how far their own dtypes let them stray.

The program is evaluated in float64 on the CPU. That is done once exactly, and several times with
each operation's result moved by as much as rounding it to its stated dtype could. An answer may be
about as far from the exact run as those are. So it may be computed in more precision than the
program states, but not in less.
"""

import jax
import jax.numpy as jnp
import numpy as np
from against_cpu import on_cpu
from jax import lax
from jax.extend.core import Literal

NOISY_RUNS, NOISE_LENGTH = 24, 4099
# The kernels' elementary functions are a few units off.
FLOAT32_ROUNDING = 1e-6
# In standard deviations of the noisy runs: the root mean square of an array's errors, and any one.
MOST_TYPICAL, MOST_EXTREME = 2.5, 12
# The same for the part of the errors that is proportional to the array.
MOST_DRIFT = 1.5

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
_EXACT = (
    "broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "concatenate", "split", "pad",
    "select_n", "max", "min", "reduce_max", "reduce_min", "neg", "abs", "sign", "stop_gradient",
    "rev", "iota", "gather", "dynamic_slice", "copy", "sharding_constraint", "optimization_barrier",
)  # fmt: skip


def _is_inexact(dtype):
    return dtype is not None and jnp.issubdtype(dtype, jnp.inexact)


def _wide(dtype):
    return jnp.promote_types(dtype, "float64") if _is_inexact(dtype) else dtype


def _widened(x):
    return jnp.asarray(x).astype(_wide(jnp.result_type(x)))


class _Run:
    def __init__(self, noise):
        self.noise, self.count = noise, 0

    def rounded(self, x, dtype):
        info, self.count = jnp.finfo(dtype), self.count + 1
        draws = jnp.resize(jnp.roll(self.noise, 977 * self.count), x.shape)
        step = max(float(info.eps) / 2, FLOAT32_ROUNDING) * abs(x) + float(info.smallest_subnormal)
        moved = jnp.where((x == 0) | jnp.isinf(x), x, x + draws * step)
        # Where the program overflows, it promises nothing.
        return jnp.where((abs(x) > float(info.max)) & (draws != 0), x * np.inf, moved)

    def evaluate(self, jaxpr, *arguments):
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        if hasattr(jaxpr, "consts"):
            values |= zip(jaxpr.constvars, map(_widened, jaxpr.consts), strict=True)

        def read(var):
            is_literal = isinstance(var, Literal)
            return _widened(np.asarray(var.val, var.aval.dtype)) if is_literal else values[var]

        for equation in jaxpr.eqns:
            results = self.apply(equation, list(map(read, equation.invars)))
            values |= zip(equation.outvars, results, strict=True)
        return list(map(read, jaxpr.outvars))

    def apply(self, equation, operands):
        primitive, params = equation.primitive, dict(equation.params)
        if primitive.name in _CALLS:
            return self.evaluate(params.get("jaxpr") or params["call_jaxpr"], *operands)
        if primitive.name == "scan":
            return self.scan(operands, **params)
        for name in params.keys() & {"new_dtype", "dtype", "preferred_element_type"}:
            params[name] = _wide(params[name])
        results = primitive.bind(*operands, **params)
        results = results if primitive.multiple_results else [results]
        dtypes = [var.aval.dtype for var in equation.outvars]
        if primitive.name in _EXACT or not all(map(_is_inexact, dtypes)):
            return results
        if primitive.name == "convert_element_type":
            source = equation.invars[0]
            if isinstance(source, Literal):
                return [_widened(np.asarray(source.val).astype(dtypes[0]))]
            if jnp.promote_types(source.aval.dtype, dtypes[0]) == dtypes[0]:
                return results
        return list(map(self.rounded, results, dtypes))

    def scan(self, operands, jaxpr, length, reverse, num_consts, num_carry, **_):
        constants, rest = operands[:num_consts], operands[num_consts:]

        def step(carries, rows):
            results = self.evaluate(jaxpr, *constants, *carries, *rows)
            return results[:num_carry], results[num_carry:]

        carries, stacked = lax.scan(step, rest[:num_carry], rest[num_carry:], length, reverse)
        return [*carries, *stacked]


def model(function, rounds):
    """For each round of arguments and each result: the exact value, and its spread."""
    jaxpr = jax.make_jaxpr(function)(*rounds[0])
    noise = np.random.default_rng(0).uniform(-1, 1, (1 + NOISY_RUNS, NOISE_LENGTH))
    noise[0] = 0

    def run(noise, *arrays):
        return _Run(noise).evaluate(jaxpr, *map(_widened, arrays))

    noisy = jax.vmap(run, (0, *[None] * len(rounds[0])))
    with jax.enable_x64(True):
        runs = [on_cpu(noisy, noise, *arguments) for arguments in rounds]
    with np.errstate(invalid="ignore"):
        return [
            [(x[0], np.sqrt(np.mean(abs(x[1:] - 1.0 * x[0]) ** 2, 0))) for x in results]
            for results in runs
        ]


def assert_within_rounding(results, modelled):
    pairs = zip(jax.tree.leaves(results), modelled, strict=True)
    for position, (result, (exact, spread)) in enumerate(pairs):
        is_promised = np.isfinite(spread)
        result, exact, spread = (np.asarray(x)[is_promised] for x in (result, exact, spread))
        if not result.size:
            continue
        errors = result.astype(_wide(result.dtype)) - 1.0 * exact
        # A kernel may round at other steps, which moves its error among an array's elements.
        allowed = np.sqrt(spread**2 + np.mean(spread**2)) + np.finfo(np.float32).tiny
        scores = abs(errors) / allowed
        typical = np.sqrt(np.mean(scores**2)) if result.size >= 16 else 0
        worst = np.argmax(np.nan_to_num(scores, nan=np.inf))
        assert typical <= MOST_TYPICAL and scores[worst] <= MOST_EXTREME, (
            f"result {position} is typically {typical:.3g} roundings off, and at worst "
            f"{scores[worst]:.3g}: {result[worst]} for {exact[worst]}"
        )
        # Roundings mostly cancel over an array, but a wrong factor does not.
        drift, scale = abs(np.vdot(errors, exact)), np.linalg.norm(spread) * np.linalg.norm(exact)
        assert result.size < 16 or drift <= MOST_DRIFT * scale, f"result {position} is scaled"
