"""Programs that reach each rule and each form of loop of the generated kernels.

The emulator interprets their kernels in `test_generated_kernels.py`, and the vendor's compiler gets
them in `vendor/`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from against_cpu import array, assert_same, edge_values, on_cpu, on_npu
from jax import lax

import jax_aclnn

FLOATS = "float32", "float16", "bfloat16"
DTYPES = *FLOATS, "int32", "uint32", "int16", "uint16", "int8", "uint8", "bool"


class Case(NamedTuple):
    """It may take so many ``launches``, all of them generated kernels but for ``others``."""

    function: Any
    arguments: Any
    launches: int = 1
    roundings: float = 0
    atol: float = 0
    others: int = 0

    def check_cost(self):
        launches = jax_aclnn.explain(self.function, *self.arguments()).launches
        assert len(launches) <= self.launches, launches
        assert sum(not each.ir for each in launches) <= self.others, launches

    def check_answers(self):
        actual, expected = (run(self.function, *self.arguments()) for run in (on_npu, on_cpu))
        assert_same(actual, expected, self.roundings, self.atol)


CASES = {}


def case(*shapes, dtype="float32", **options):
    """A shape may come with a dtype of its own."""

    def arguments():
        typed = [each if each and isinstance(each[0], tuple) else (each, dtype) for each in shapes]
        return [array(*each, seed=seed) for seed, each in enumerate(typed)]

    def register(function):
        CASES[function.__name__] = Case(function, arguments, **options)
        return function

    return register


def _all_pairs(dtype):
    return [x.ravel() for x in np.meshgrid(*[edge_values(jnp.dtype(dtype))] * 2)]


def _converted(x, unused):
    return [x.astype(dtype) for dtype in DTYPES]


def _ordering(x, y):
    compared = x == y, x != y, x < y, x <= y, x > y, x >= y
    clamped = lax.clamp(y, x, x | y if x.dtype == bool else x * y)
    return *compared, jnp.maximum(x, y), jnp.minimum(x, y), jnp.where(x < y, y, x), clamped


def _exact_arithmetic(x, y):
    rounded = jnp.floor(x), jnp.ceil(x), jnp.round(x), lax.round(x)
    narrowed = lax.reduce_precision(x, 5, 2), lax.reduce_precision(x, 8, 7)
    signs = -x, abs(x), lax.sign(x), jnp.isfinite(x)
    return x + y, x - y, 0 - x, x * y, x / y, *signs, *rounded, *narrowed


def _integer_arithmetic(x, y):
    shifts = lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic
    shifted = [shift(x, x.dtype.type(count)) for shift in shifts for count in (3, 40)]
    return x + y, x - y, x * y, -x, abs(x + y), lax.sign(x), x & y, x | y, ~(x ^ y), *shifted


def _divided(divisors, x):
    constants = map(x.dtype.type, divisors)
    return [result for each in constants for result in (lax.div(x, each), lax.rem(x, each))]


def dividends(dtype, divisors):
    """The edges, any others, and both sides of each divisor's first and last multiples."""
    limits = np.iinfo(dtype)
    multiples = [d * n for d in divisors for n in (1, -1, limits.max // d, limits.min // d)]
    near = [x + i for x in multiples for i in (-1, 0, 1) if limits.min <= x + i <= limits.max]
    others = edge_values(np.dtype(dtype)), array((200,), dtype)
    return [np.concatenate([np.array(near, dtype), *others])]


def _elementary(x):
    functions = jnp.exp, jnp.log, jnp.sqrt, lax.rsqrt, lax.logistic, jnp.tanh, jnp.expm1, jnp.log1p
    special = lax.erf(x), lax.erfc(x), lax.erf_inv(x), 0.9 ** jnp.floor(x)
    return *(function(x) for function in functions), *special


def _bits(x):
    other = {"float16": "int16", "bfloat16": "uint16", "float32": "int32"}[x.dtype.name]
    bits = lax.bitcast_convert_type(x, other)
    return bits >> 1, lax.bitcast_convert_type(bits ^ 1, x.dtype) * 2


def _away_from_zero(dtype):
    return [array((99,), dtype) + np.array(3, jnp.dtype(dtype))]


def _sweep(dtype):
    sizes = np.concatenate(
        [np.geomspace(1e-30, 1e-3, 50), np.linspace(1e-3, 1, 300), np.linspace(1, 12, 300)]
    )
    return [np.concatenate([sizes, -sizes, edge_values(jnp.dtype(dtype))]).astype(dtype)]


for _dtype in DTYPES:
    _pairs = functools.partial(_all_pairs, _dtype)
    CASES[f"conversions_{_dtype}"] = Case(_converted, _pairs, 2, others=1)
    CASES[f"ordering_{_dtype}"] = Case(_ordering, _pairs)
    if "int" in _dtype:
        CASES[f"arithmetic_{_dtype}"] = Case(_integer_arithmetic, _pairs, 2)
        _limits = np.iinfo(_dtype)
        _divisors = (
            7,
            64,
            _limits.max,
            _limits.min or _limits.max // 2 + 2,
            -3 if _limits.min else 3,
        )
        CASES[f"division_{_dtype}"] = Case(
            functools.partial(_divided, _divisors), functools.partial(dividends, _dtype, _divisors)
        )
    elif "float" in _dtype:
        CASES[f"arithmetic_{_dtype}"] = Case(_exact_arithmetic, _pairs, 2, others=1)
        CASES[f"bits_{_dtype}"] = Case(_bits, functools.partial(_away_from_zero, _dtype))
        _numbers = functools.partial(_sweep, _dtype)
        CASES[f"functions_{_dtype}"] = Case(_elementary, _numbers, 2, roundings=2)


@case((70, 33), (), dtype="int32")
def pages_and_offsets(i, step):
    return i // 64, i % 64, (i + step // 10) % 10


@case((50_001,), (50_001,), ())
def flat_with_a_tail(x, y, scale):
    return x * y + scale, x > y


@case((), ((), "int32"), ((), "bool"))
def only_scalars(x, count, flag):
    return jnp.where(flag, x * count, -x), count + 1, ~flag


@case((301, 77), (301, 1), (77,), ((301, 1), "bool"), ((77,), "bool"))
def rows_and_columns(x, row, column, in_row, in_column):
    return jnp.where(in_row | in_column, x * row, column)


@case((7, 9001), (7, 1), (9001,), dtype="bfloat16")
def long_rows_and_columns(x, row, column):
    return x * row + column


@case((3, 5, 7, 40), (3, 1, 7, 1), (5, 1, 40))
def four_axes(x, y, z):
    return x * y - z


@case((6, 40, 33), (6, 33, 40), launches=2, others=1)
def a_transposed_operand(x, y):
    return x * 2 + y.transpose(0, 2, 1)


@case((9, 14), (7, 9), ((9, 21), "int8"))
def small_and_strided(x, y, z):
    return lax.slice_in_dim(x, 0, 14, 2, 1) * y.T + lax.slice_in_dim(z, 1, 21, 3, 1)


@case((12, 10, 64), (10, 32), (10, 32), dtype="bfloat16")
def halves_of_a_row(x, cos, sin):
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


@case((50, 70), (50, 9))
def unequal_pieces(x, y):
    return jnp.concatenate([x * 2, y + 1, jnp.ones((50, 3))], -1)


@case((90, 50), ((90, 1), "int32"))
def iotas(x, label):
    rows, columns = (lax.broadcasted_iota(np.int32, x.shape, axis) for axis in (0, 1))
    return jnp.where(columns <= 3 * rows + (label & 7), x, -x)


def _row_statistics(x):
    flags = (x > 1.9).any(-1), (x < 1.9).all(-1)
    return (x * x).sum(-1), x.max(-1), (x + 1).min(-1), *flags, x.argmax(-1), x.argmin(-1)


def _integer_rows(x):
    return x.sum(-1, dtype=x.dtype), x.max(-1), x.min(-1), x.argmax(-1)


def _normalised(x):
    powers = jnp.exp(x - x.max(-1, keepdims=True))
    return powers / (powers * powers).sum(-1, keepdims=True)


def _one_array(shape, dtype="float32"):
    return lambda: [array(shape, dtype)]


def _ties_and_nans():
    numbers, shares = [np.nan, -np.inf, np.inf, 0, -0.0], [1e-4, 0.9, 2e-4, 0.05, 0.0497]
    return [np.random.default_rng(0).choice(numbers, (40, 9000), p=shares).astype("bfloat16")]


for _shape in (301, 5), (70, 256), (33, 1000), (3, 20_001), (777,):
    CASES[f"statistics_of_rows_of_{_shape[-1]}"] = Case(_row_statistics, _one_array(_shape))
    CASES[f"two_sweeps_of_rows_of_{_shape[-1]}"] = Case(
        _normalised, _one_array(_shape), roundings=4
    )
CASES["integer_rows"] = Case(_integer_rows, _one_array((37, 300), "int32"))
CASES["narrow_integer_rows"] = Case(_integer_rows, _one_array((5, 9000), "int8"))
CASES["ties_and_nans"] = Case(lambda x: (x.argmax(-1), x.argmin(-1), x.max(-1)), _ties_and_nans)


@case((30, 45, 20))
def down_the_middle_axis(x):
    return x - (x * x).max(1, keepdims=True)


@case((20, 3, 9, 40))
def two_swept_axes(x):
    return x - (x * 2).sum((1, 3), keepdims=True)


@case((500, 700), (500, 700), launches=2, others=1)
def a_total(x, y):
    return x * y, (x * y).sum()


@case((3000, 70), dtype="bfloat16", launches=3, others=1)
def column_sums(x):
    return (x + x).sum(0), (x * x).max(0)


@case((47, 90, 32), dtype="int8", launches=7, others=6)
def more_cores_than_tiles(x):
    return (x | -128).max(1), (x & 127).min(1)


@case((600, 300), launches=3, others=2)
def the_same_sum_twice(x):
    return (x * x).sum(0), (x[None] * x[None]).sum((0, 1))


@case((9, 40, 30, 31), launches=2, others=1)
def channel_sums(x):
    return (x * x).sum((0, 2, 3))


@case((2, 150_000), launches=2, others=1)
def few_long_rows(x):
    return abs(x).sum(1)


@case((900, 96), (900, 96), (96,), launches=2)
def row_and_column_sums(x, cotangent, weight):
    dx = cotangent * weight - x * (x * cotangent).sum(-1, keepdims=True)
    return dx, (cotangent * x).sum(0), cotangent.sum(0)


@case((600, 300), launches=2, others=1)
def a_total_of_rows(x):
    return ((x * x).sum(-1) - x.max(-1)).sum()


@case((5, 7, 100), ((), "uint32"), launches=2, dtype="bfloat16")
def dropout(x, seed):
    key = jax.random.fold_in(jax.random.key(1), seed)
    return jnp.where(jax.random.bernoulli(key, 0.75, x.shape), x * 2, 0)


@case((5, 7, 101), ((4,), "uint32"), launches=6, others=3, dtype="bfloat16")
def dropout_with_an_rbg_key(x, data):
    key = jax.random.split(jax.random.wrap_key_data(data, impl="unsafe_rbg"))[1]
    return jnp.where(jax.random.bernoulli(key, 0.75, x.shape), x * 2, 0)


@case((6, 9000), ((2,), "uint32"))
def sampling(logits, key):
    return jax.random.categorical(key, logits)


@case(((3, 2), "uint32"), launches=7, others=4, roundings=8, atol=1e-6)
def draws_for_each_key(keys):
    def draw(key):
        first, second = jax.random.split(key)
        return jax.random.normal(first, (300,)), jax.random.uniform(second, (70,), "bfloat16")

    return jax.vmap(draw)(keys)


@case((6, 50, 8), (50, 8), launches=2, others=1)
def rows_of_a_scan(xs, start):
    def step(h, x):
        return h * 0.5 + x[0], (x[1] * h + x[0], h - 1)

    return lax.scan(step, start, (xs, jnp.arange(6)))


@case((40,), dtype="bfloat16", launches=2, others=1)
def a_counter_that_rounds_to_even(start):
    return lax.fori_loop(255, 262, lambda i, x: jnp.maximum(x * 0, i.astype(x.dtype)) + x, start)


@case((70, 96), (70, 96), (96,), (96,), launches=2, roundings=16, atol=1e-5)
def a_norm_and_its_gradient(x, residual, weight, bias):
    def loss(x, weight, bias):
        deviation = (total := x + residual) - total.mean(-1, keepdims=True)
        y = deviation * lax.rsqrt((deviation**2).mean(-1, keepdims=True) + 1e-5) * weight + bias
        return (jax.nn.gelu(y) * residual).sum()

    return jax.grad(loss, (0, 1, 2))(x, weight, bias)


@case((50, 9000), ((50,), "uint8"), roundings=8, atol=1e-7)
def cross_entropy(logits, labels):
    def losses(x):
        return optax.softmax_cross_entropy_with_integer_labels(x, labels.astype(np.int32))

    value, pull_back = jax.vjp(losses, logits)
    return value, pull_back(jnp.ones(50))


def _adamw(parameters, gradients):
    optimiser = optax.adamw(0.01)
    updates, state = optimiser.update(gradients, optimiser.init(parameters), parameters)
    return optax.apply_updates(parameters, updates), state, optax.tree.norm(gradients)


def _leaves():
    shapes = (3,), (40, 50), (70_001,), (5, 5, 5), (64,)
    return [[array(shape, seed=seed) for shape in shapes] for seed in (0, 1)]


CASES["leaves"] = Case(_adamw, _leaves, 5, roundings=2, atol=1e-7, others=1)
