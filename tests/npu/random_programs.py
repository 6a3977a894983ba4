"""Seeded random programs. Their arithmetic is exact, so every platform must give the same bits."""

import math
import random
import string

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

DTYPES = ["float32"] * 3 + ["int32"] * 2 + ["bfloat16", "float16", "uint32", "int8", "bool"]
OPERATIONS = []


def operation(function):
    OPERATIONS.append(function)
    return function


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def small(x, dtype=None):
    """Floats stay integers of at most 8, so that no sum of their products is rounded."""
    dtype = jnp.dtype(dtype or x.dtype)
    if jnp.issubdtype(dtype, jnp.floating):
        x = jnp.clip(x, -8, 8) if is_float(x) else x.astype("int32") % 9 - 4
    elif is_float(x) and dtype.kind == "u":
        x = abs(x)
    return x.astype(dtype)


class Program:
    """It is drawn while it is traced. Each operation takes earlier values and adds its own."""

    def __init__(self, seed, values, depth=0):
        self.random, self.values, self.depth = random.Random(seed), list(values), depth

    def extend(self, count):
        for _ in range(count):
            choices = [f for f in OPERATIONS if self.depth < 2 or f is not control_flow]
            self.values += jax.tree.leaves(self.random.choice(choices)(self, self.pick()))
        return self

    def pick(self):
        """Mostly a recent value, so that operations build on each other."""
        candidates = self.values[-3:] if self.random.random() < 0.6 else self.values
        return self.random.choice([x for x in candidates if x.size <= 500] or self.values[:1])

    def like(self, shape, dtype):
        """An earlier value itself if one fits, else one that is repeated and converted."""
        fitting = [x for x in self.values if x.shape == tuple(shape) and x.dtype == dtype]
        if fitting and self.random.random() < 0.7:
            return self.random.choice(fitting)
        return jnp.resize(small(self.pick(), dtype), tuple(shape))

    def index(self, shape, length):
        """Some are out of range."""
        return self.like(shape, "int32") % (length + 2) - 1

    def axis(self, x):
        return self.random.randrange(x.ndim)

    def sizes(self, rank):
        return [self.random.randint(1, 4) for _ in range(rank)]

    def body(self):
        """A function from values to values of the same types. It may read this program's too."""
        seed, count, outer = self.random.random(), self.random.randint(1, 4), list(self.values)

        def run(carries, *more):
            inner = Program(seed, [*outer, *more, *carries], self.depth + 1).extend(count)
            return [inner.like(x.shape, x.dtype) for x in carries]

        return run


@operation
def arithmetic(program, x):
    shape = [program.random.choice([n, n, 1]) for n in x.shape[program.random.randint(0, 1) :]]
    y = program.like(shape, x.dtype) if program.random.random() < 0.8 else jnp.array(2, x.dtype)
    functions = [jnp.add, jnp.multiply, jnp.maximum, jnp.minimum, jnp.less, jnp.equal]
    if not is_float(x):
        functions += [jnp.bitwise_xor, jnp.bitwise_and]
    if x.dtype != bool:
        functions += [jnp.subtract, lambda x, y: abs(-x), lambda x, y: x * 3 + y]
    if jnp.issubdtype(x.dtype, jnp.integer):
        functions += [jnp.floor_divide, jnp.right_shift, jnp.left_shift]
    return small(program.random.choice(functions)(x, y))


@operation
def select(program, x):
    return jnp.where(program.like(x.shape, bool), x, program.like(x.shape[1:], x.dtype))


@operation
def convert(program, x):
    return small(x, program.random.choice(DTYPES))


@operation
def view(program, x):
    x, draw = jnp.atleast_1d(x), program.random
    starts = [draw.randrange(n) for n in x.shape]
    return draw.choice(
        [
            lambda: x.transpose(draw.sample(range(x.ndim), x.ndim)),
            lambda: x.reshape(*draw.sample([1, *x.shape], x.ndim + 1)[:3], -1),
            lambda: jnp.broadcast_to(x, (2, *x.shape)),
            lambda: lax.slice(x, starts, x.shape, [draw.randint(1, 2) for _ in starts]),
            lambda: x[starts[0]],
            lambda: jnp.flip(x, program.axis(x)),
            lambda: lax.optimization_barrier(x),
        ]
    )()


@operation
def join(program, x):
    x = jnp.atleast_1d(x)
    if program.random.random() < 0.5:
        return jnp.concatenate([x, program.like(x.shape, x.dtype)], program.axis(x))
    widths = [(0, 0, 0)] * x.ndim
    widths[program.axis(x)] = tuple(program.random.randint(least, 1) for least in (-1, 1, 0))
    return lax.pad(x, program.like((), x.dtype), widths)


@operation
def reduce(program, x):
    x, functions = jnp.atleast_1d(x), [jnp.sum, jnp.max, jnp.min, jnp.argmax, jnp.cumsum]
    wide = x.astype("float32" if is_float(x) else "int32")
    function = program.random.choice([*functions, lax.cummax, jnp.sort, jnp.argsort])
    return small(function(wide, axis=program.axis(x)), x.dtype)


@operation
def multiply_matrices(program, x):
    x = jnp.atleast_2d(small(x, "float32"))
    batch = x.shape[:-2] if program.random.random() < 0.5 else ()
    y = program.like((*batch, *program.sizes(1), x.shape[-1]), "float32")
    return small(x @ y.mT + program.like(y.shape[-2:-1], "float32"))


@operation
def einsum(program, x):
    """Any pattern of shared and summed axes, so mostly one without a matrix."""
    x, random = small(x, "float32"), program.random
    sizes = dict(zip(string.ascii_lowercase, x.shape, strict=False))
    own = "".join(sizes)
    sizes["Z"] = random.choice([1, 3])
    other = "".join(random.sample(list(sizes), random.randint(1, len(sizes))))
    kept = [name for name in sizes if name in own + other]
    kept = [name for name in kept if name not in own or name not in other or random.random() < 0.6]
    y = program.like([sizes[name] for name in other], "float32")
    return small(jnp.einsum(f"{own},{other}->{''.join(random.sample(kept, len(kept)))}", x, y))


@operation
def slide(program, x):
    x = small(x, "float32").reshape((1, 1, *x.shape[:1], -1) if x.ndim > 1 else (1, 1, 1, -1))
    sizes, strides = program.sizes(2), program.sizes(2)
    weight = program.like((2, 1, *sizes), "float32")

    def convolve(x, weight):
        return lax.conv(x, weight, strides, "SAME")

    def pool(x, weight):
        return lax.reduce_window(x, -np.inf, lax.max, (1, 1, *sizes), (1, 1, *strides), "SAME")

    y, pull_back = jax.vjp(program.random.choice([convolve, pool]), x, weight)
    return [small(each) for each in (y, *pull_back(small(y)))]


@operation
def dynamic_slices(program, x):
    sizes = [program.random.randint(1, n) for n in x.shape]
    starts = [program.index((), n) if program.random.random() < 0.5 else 0 for n in x.shape]
    if program.random.random() < 0.4:
        return lax.dynamic_slice(x, starts, sizes)
    return lax.dynamic_update_slice(x, program.like(sizes, x.dtype), starts)


@operation
def gather_or_scatter(program, x):
    x = jnp.atleast_1d(x)
    axis = program.axis(x)
    index = (slice(None),) * axis + (program.index(program.sizes(1), x.shape[axis]),)
    place = x.at[index]
    found = place.get(mode="clip")
    name = program.random.choice(["get", "set", "max", "min" if x.dtype == bool else "add"])
    if name == "get":
        return found
    if is_float(x) and name == "add" and program.random.random() < 0.5:
        return small(jnp.zeros_like(x).at[index].add(found).astype("float32"))
    return small(getattr(place, name)(program.like(() if name == "set" else found.shape, x.dtype)))


@operation
def scatter_and_read(program, x):
    """The same elements are read before and after the write, and again after a second one."""
    x = jnp.atleast_2d(x)
    name = program.random.choice(["set", "min", "max", "min" if x.dtype == bool else "add"])
    count = program.random.choice([(), (), (2,)])
    index = program.index((len(x), *count), x.shape[1])

    def write_and_read(row, i):
        found = [row[i]]
        for _ in range(program.random.randint(1, 2)):
            row = getattr(row.at[i], name)(program.like((), x.dtype))
            found += [row[i], row.at[i].get(mode="clip")]
        return list(map(small, [row, *found]))

    mapped = program.random.random() < 0.7
    return jax.vmap(write_and_read)(x, index) if mapped else write_and_read(x[0], index[0])


@operation
def control_flow(program, x):
    carries = [x, *(program.pick() for _ in range(program.random.randint(0, 2)))]
    body, other, count = program.body(), program.body(), program.index((), 3)

    def step(carries, row):
        carries = body(carries, row)
        return carries, carries[0]

    def until_spent(state):
        left, carries = state
        return left - 1 - (carries[0].max() > 0), body(carries)

    return program.random.choice(
        [
            lambda: lax.scan(step, carries, jnp.atleast_1d(program.pick())[:3]),
            lambda: lax.fori_loop(0, count, lambda i, carries: body(carries, i), carries),
            lambda: lax.while_loop(lambda state: state[0] > 0, until_spent, (count + 1, carries)),
            lambda: lax.switch(count, [body, other, lambda carries: carries], carries),
        ]
    )()


def draw(seed):
    """A function of 5 to 30 operations, its arguments, and the positions of those to donate."""
    source, numbers = random.Random(seed), np.random.default_rng(seed)
    shapes = [[source.randint(1, 5) for _ in range(source.randint(0, 3))] for _ in range(2)]
    arguments = []
    for _ in range(source.randint(1, 4)):
        shape, dtype = source.choice(shapes), jnp.dtype(source.choice(DTYPES))
        arguments.append(numbers.integers(-4, 5, math.prod(shape)).reshape(shape).astype(dtype))
    count = source.randint(5, 30)

    def function(*arguments):
        program = Program(seed, arguments).extend(count)
        values = program.values
        return [*values[-2:], *program.random.choices(values, k=1 + len(values) // 4)]

    return function, arguments, [i for i in range(len(arguments)) if source.random() < 0.5]
