"""Seeded random elementwise work on arrays of many tiles. Its arithmetic is exact."""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from random_programs import DTYPES, is_float, small

# Around the widths of a block, of a tile and of one core's share.
LENGTHS = 1, 2, 3, 7, 31, 32, 33, 64, 100, 257, 1000, 4097, 8192, 9001, 70_001
MOST_ELEMENTS = 200_000
OPERATIONS = []


def operation(weight):
    """It gets two values that broadcast to the program's shape, and gives a third."""
    return lambda function: OPERATIONS.extend([function] * weight) or function


@operation(6)
def arithmetic(source, x, y):
    functions = [jnp.add, jnp.multiply, jnp.maximum, jnp.minimum, jnp.less, jnp.equal]
    functions += [lambda x, y: jnp.where(x > y, x, y[..., :1])]
    if not is_float(x):
        functions += [jnp.bitwise_xor, jnp.bitwise_or]
    if x.dtype != bool:
        functions += [jnp.subtract, lambda x, y: x * 3 + y]
    return source.choice(functions)(x, small(y, x.dtype))


@operation(1)
def divide_by_a_constant(source, x, y):
    x = x.astype("int32") if is_float(x) or x.dtype == bool else x
    limits = np.iinfo(x.dtype)
    wide = x * x.dtype.type(source.randint(limits.min, limits.max))
    divisor = source.randint(limits.min, limits.max) >> source.randrange(limits.bits)
    divisor = source.choice([divisor, 2 ** source.randrange(limits.bits - 1)])
    functions = [lax.div, lax.rem, jnp.floor_divide, jnp.remainder]
    return source.choice(functions)(wide, x.dtype.type(divisor))


@operation(1)
def convert(source, x, y):
    return small(x, source.choice(DTYPES))


@operation(4)
def reduce(source, x, y):
    wide = x.astype("float32" if is_float(x) else "int32")
    if source.random() < 0.2:
        return source.choice([jnp.argmax, jnp.argmin])(
            wide, source.randrange(x.ndim), keepdims=True
        )
    axes = source.choice([-1, 0, source.sample(range(x.ndim), source.randint(1, x.ndim))])
    function = source.choice([jnp.sum, jnp.max, jnp.min])
    return function(wide if function is jnp.sum else source.choice([wide, x]), axes, keepdims=True)


@operation(1)
def positions(source, x, y):
    return lax.broadcasted_iota("int32", x.shape, source.randrange(x.ndim)) * 3 + y.astype("int32")


@operation(1)
def random_bits(source, x, y):
    key = jax.random.fold_in(
        jax.random.key(1, impl="rbg" if x.size % 3 else None), y.ravel()[0].astype("int32")
    )
    return jax.random.bits(key, x.shape) ^ x.astype("int32").astype("uint32")


@operation(2)
def rearrange(source, x, y):
    axis = source.choice([x.ndim - 1, source.randrange(x.ndim)])
    length, order = x.shape[axis], source.sample(range(x.ndim), x.ndim)
    first, second = jnp.split(x, [source.choice([length // 2, source.randrange(length)])], axis)
    widths = [(length - second.shape[axis] if i == axis else 0, 0) for i in range(x.ndim)]
    return source.choice(
        [
            lambda: jnp.concatenate([second + second, first], axis),
            lambda: jnp.pad(second, widths),
            lambda: lax.optimization_barrier(x.transpose(order)).transpose(np.argsort(order)),
            lambda: (x.ravel() * x.ravel()).reshape(x.shape),
            lambda: x.reshape(x.shape[::-1]).T,
            lambda: jnp.flip(x, axis),
            lambda: lax.dynamic_update_slice_in_dim(x, first, y.ravel()[0].astype("int32"), axis),
        ]
    )()


@operation(1)
def pick_from_rows(source, x, y):
    columns = jnp.broadcast_to(y.ravel()[:1].astype("int32"), (*x.shape[:-1], 1))
    columns = (columns + lax.broadcasted_iota("int32", columns.shape, 0)) % x.shape[-1]
    if source.random() < 0.5:
        return jnp.take_along_axis(x, columns, -1)
    return jnp.put_along_axis(x, columns, x[..., :1], -1, inplace=False)


def draw(seed):
    """As `random_programs.draw`."""
    source, numbers, shape = random.Random(f"kernel {seed}"), np.random.default_rng(seed), []
    for _ in range(source.randint(1, 4)):
        shape.append(source.choice([n for n in LENGTHS if n * math.prod(shape) <= MOST_ELEMENTS]))
    source.shuffle(shape)
    shapes = [shape] + [[source.choice([n, n, 1]) for n in shape] for _ in range(3)]
    arguments = [numbers.integers(-4, 5, each).astype(source.choice(DTYPES)) for each in shapes]

    def function(*arguments):
        source, values = random.Random(seed), list(arguments)
        for _ in range(source.randint(3, 14)):
            x, y = source.choice([*values[-2:], values[0]]), source.choice(values)
            values.append(small(source.choice(OPERATIONS)(source, x, y)))
        return [*values[-2:], *source.choices(values, k=2)]

    return function, arguments, [i for i in range(len(arguments)) if source.random() < 0.5]
