"""Seeded random layers, each as its fusion expects it or with one thing changed."""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

LAYERS = []
CHANGES = None, "cast", "cast", "constant", "constant", "axis", "guard", "guard", "escape"


def layer(weight):
    """Those with more places for a change are drawn more often."""
    return lambda function: LAYERS.extend([function] * weight) or function


class Author:
    """Writes a layer. The layer offers it each place where a change could go, and it takes one.

    Attributes:
        offers: How many places of its kind of change there have been.
        escaped: The values from inside the layer that the program also returns.
    """

    def __init__(self, seed, change, place=None):
        self.style, self.random = random.Random(f"style {seed}"), random.Random(f"change {seed}")
        self.change, self.place, self.offers, self.escaped = change, place, 0, []

    def takes(self, change):
        self.offers += change == self.change
        return change == self.change and self.offers - 1 == self.place

    def either(self, *spellings):
        """One of several ways to write the layer, whatever is changed."""
        return self.style.choice(spellings)

    def constant(self, number):
        factors = 1 + 2**-6, 1 - 2**-6, 1 + 2**-9, 1 + 2**-12, 2
        return number * self.random.choice(factors) if self.takes("constant") else number

    def axis(self):
        return self.random.choice([-2, 0]) if self.takes("axis") else -1

    def value(self, x):
        if self.takes("cast"):
            other = "float32" if x.dtype != jnp.float32 else self.random.choice(HALVES)
            return self.random.choice([x.astype(other), x.astype(other).astype(x.dtype)])
        if self.takes("escape"):
            self.escaped.append(x)
        return x

    def guarded(self, x, test):
        if not self.takes("guard"):
            return self.value(x)
        return self.random.choice(
            [
                lambda: jnp.where(test > 0, x, 0),
                lambda: jnp.where(test == 0, 1, x),
                lambda: x * (test > 0),
                lambda: jnp.minimum(x, 0.75),
                lambda: lax.stop_gradient(x),
            ]
        )()

    def upcast(self, x):
        return self.either(x, x.astype("float32"))

    def mean(self, x):
        axis = self.axis()
        count = self.constant(x.shape[axis])
        total = x.astype("float32").sum(axis, keepdims=True)
        return self.either(total / count, total * (1 / count)).astype(x.dtype)


HALVES = "bfloat16", "float16"


def normalised(author, deviation, variance, w, b):
    total = author.value(variance + author.constant(author.either(1e-3, 1e-5)))
    if author.either(True, False):
        y = deviation * author.guarded(lax.rsqrt(total), variance)
    else:
        y = deviation / author.guarded(jnp.sqrt(total), variance)
    y = author.value(y)
    return author.either(lambda: y, lambda: y * w, lambda: y * w + b)()


@layer(4)
def layer_norm(author, x, w, b):
    wide = author.value(author.upcast(x))
    mean = author.value(author.mean(wide))
    deviation = author.value(wide - mean)
    if author.either(True, True, False):
        squares, mean = author.mean(wide.astype("float32") ** 2), mean.astype("float32")
        variance = jnp.maximum(squares - mean * mean, 0)
    else:
        variance = author.mean(deviation**2)
    return normalised(author, deviation, variance, w, b).astype(x.dtype)


@layer(2)
def rms_norm(author, x, w, b):
    wide = author.value(author.upcast(x))
    return normalised(author, wide, author.mean(author.value(wide * wide)), w, b).astype(x.dtype)


@layer(1)
def batch_norm(author, x, w, b):
    columns = jnp.tile(x.reshape(-1, x.shape[-1]), (1, 16)).astype("float32")
    mean = author.value(columns.mean(0) * author.constant(1))
    variance = jnp.maximum((columns * columns).mean(0) - mean * mean, 0)
    y = normalised(author, columns - mean, variance, jnp.tile(w, 16), jnp.tile(b, 16))
    return y.astype(x.dtype)[:, : x.shape[-1]].reshape(x.shape)


def shifted_powers(author, x):
    wide = author.value(author.upcast(x))
    highest = lax.stop_gradient(wide.max(author.axis(), keepdims=True))
    shifted = author.value(wide - author.guarded(highest, highest))
    powers = author.value(jnp.exp(shifted))
    total = powers.sum(author.axis(), keepdims=True)
    return shifted, powers, author.guarded(total, total - 1)


@layer(2)
def softmax(author, x, w, b):
    _, powers, total = shifted_powers(author, x)
    return author.value(powers / total * author.constant(1)).astype(x.dtype)


@layer(1)
def log_softmax(author, x, w, b):
    shifted, _, total = shifted_powers(author, x)
    return author.value(shifted - author.constant(1) * jnp.log(total)).astype(x.dtype)


@layer(2)
def masked_softmax(author, x, w, b):
    """As JAX writes it. Its first row is all hidden."""
    mask = (w > 0.9) & (jnp.arange(x.shape[-2])[:, None] > 0)

    def hide(values, fill):
        return jnp.where(jnp.roll(mask, 1, -1) if author.takes("guard") else mask, values, fill)

    scores = jnp.where(mask, author.value(author.upcast(x)), -jnp.inf)
    highest = lax.stop_gradient(scores.max(author.axis(), keepdims=True))
    powers = author.value(jnp.exp(scores - highest))
    total = hide(powers, author.constant(1) - 1).sum(author.axis(), keepdims=True)
    return author.value(hide(powers / total, author.constant(1) - 1)).astype(x.dtype)


@layer(2)
def library_layer(author, x, w, b):
    function = author.either(
        lambda x: jax.nn.softmax(x, author.axis()),
        lambda x: jax.nn.softmax(x, author.axis(), where=b > 1),
        lambda x: jax.nn.log_softmax(x, author.axis()),
        lambda x: jax.nn.standardize(x, author.axis()),
        lambda x: jax.nn.gelu(x, approximate=False),
        jax.nn.gelu,
        jax.nn.silu,
    )
    return author.value(function(author.value(author.upcast(x)))).astype(x.dtype)


@layer(3)
def gelu(author, x, w, b):
    wide, constant = author.value(author.upcast(x)), author.constant
    inner = constant(math.sqrt(2 / math.pi)) * (wide + constant(0.044715) * wide**3)
    gate = constant(1) + author.guarded(jnp.tanh(author.value(inner)), wide)
    return author.value(constant(0.5) * wide * gate).astype(x.dtype)


@layer(4)
def attention(author, x, w, b):
    """Its batch is 4, with two heads of queries, and one or two of keys."""
    size, hidden = x.shape[-1], -1e30 if x.dtype != jnp.float16 else -jnp.inf
    q, k, v = (
        jnp.stack([x, x[::-1] * b.astype(x.dtype)], 2) / 2,
        x[:, ::-1] / 2,
        x * w.astype(x.dtype),
    )
    heads = author.either(
        lambda y: jnp.stack([y, -y], 2), lambda y: jnp.repeat(y[:, :, None], 2, 2)
    )
    k, v = author.value(heads(k)), author.value(heads(v))
    scale = author.constant(size**-0.5)
    scores = author.either(
        lambda: jnp.einsum("btnd,bsnd->bnts", q * scale, k),
        lambda: jnp.einsum("btnd,bsnd->bnts", q, k, preferred_element_type="float32") * scale,
        lambda: q.swapaxes(1, 2) @ k.transpose(0, 2, 3, 1) / (1 / scale),
    )()
    distances = jnp.arange(5) - jnp.arange(5)[:, None]
    mask = author.either(
        None,
        distances <= (1 if author.takes("constant") else 0),
        (distances <= 0) & (distances > -3),
        (x[:, None, :, :1] > 0) == (x[:, None, None, :, 1] > 0),
    )
    scores = author.guarded(scores, scores)
    scores = author.either(scores, scores, scores + distances.astype(scores.dtype) * 0.25)
    if mask is not None:
        if hidden == -jnp.inf:
            mask |= distances == 0
        added = lambda: scores + jnp.where(mask | (distances == 0), 0, hidden).astype(scores.dtype)  # noqa: E731
        scores = author.either(lambda: jnp.where(mask, scores, hidden), added)()
    _, powers, total = shifted_powers(author, scores)
    if author.either(True, False):
        y = jnp.einsum("bnts,bsne->bnte", author.value(powers / total).astype(v.dtype), v)
    else:
        y = jnp.einsum("bnts,bsne->bnte", powers, v) / (total if total.shape[-1] == 1 else 2)
    y = author.value(y).astype(x.dtype)
    return y[:, 0] - y[:, 1] / 2


@layer(2)
def cached_attention(author, x, w, b):
    """One query for each of two heads, which are wide enough for the decoding kernel."""
    size, wide = x.shape[-1], jnp.tile(x, 32)[..., :32]
    q, k, v = wide[:, :2] / 4, author.value(wide[:, ::-1] / 2), wide * w[0].astype(x.dtype)
    scores = jnp.einsum("bnd,bsd->bns", q, k) * author.constant(32**-0.5)
    is_shown = (x[:, : author.either(1, 2), :1] > 0) == (x[:, None, :, 1] > 0)
    hidden = -1e30 if x.dtype != jnp.float16 else -jnp.inf
    scores = jnp.where(is_shown | (jnp.arange(5) == 0), author.guarded(scores, scores), hidden)
    _, powers, total = shifted_powers(author, scores)
    y = jnp.einsum("bns,bsd->bnd", author.value(powers / total).astype(v.dtype), v)
    return x + jnp.tile(y[:, :1] - y[:, 1:], 3)[..., :size].astype(x.dtype)


@layer(1)
def dense(author, x, w, b):
    matrix = (w[:, None] - b).astype(x.dtype) / 4
    product = jnp.dot(x, matrix, preferred_element_type=author.upcast(x).dtype)
    bias = b.astype(product.dtype) if author.axis() == -1 else b[: x.shape[-2], None]
    return author.value(author.value(product) + author.constant(1) * bias).astype(x.dtype)


@layer(1)
def optimiser(author, x, w, b):
    leaves = [author.value(author.upcast(each)) for each in (*x[0, :4], *x[1, :2])]
    norm = jnp.sqrt(sum((each * each).sum() for each in leaves) + 1)
    author.escaped += [
        each - author.constant(0.1) * each * author.guarded(lax.rsqrt(each * each + 1), each) / norm
        for each in leaves
    ]
    return x / norm.astype(x.dtype)


@layer(1)
def spectral(author, x, w, b):
    """Complex numbers, with what the other passes like to edit."""
    spectrum, taps = jnp.fft.fft(x.astype("float32")) / 4, jnp.fft.fft(w)
    y = author.either(
        lambda: spectrum * taps,
        lambda: lax.scan(lambda c, _: ((c * taps / 4).mT.mT, None), spectrum, length=2)[0],
        lambda: lax.conv(
            spectrum.reshape(-1, 1, x.shape[-1]), jnp.flip(taps[None, None, :3], 2), (1,), "SAME"
        ).reshape(x.shape),
    )()
    return (y.real - y.imag).astype(x.dtype)


def twice_in_a_scan(function):
    return lambda x, w, b: lax.scan(lambda x, _: jax.checkpoint(function)(x, w, b), x, length=2)


def beside_a_path_around_it(function):
    def residual(x, w, b):
        y, escaped = function(x, w, b)
        return x + y, escaped

    return residual


def on_an_upcast_input(function):
    def widely(x, w, b):
        y, escaped = function(wide := x.astype("float32"), w, b)
        return (y - wide).astype(x.dtype), escaped

    return widely


def as_it_is(function):
    return function


SETTINGS = (
    *[as_it_is] * 4,
    jax.checkpoint,
    twice_in_a_scan,
    beside_a_path_around_it,
    on_an_upcast_input,
)


def draw_inputs(numbers, shape):
    """Ordinary ones, larger ones, ones with a confident class, and ones with rows of zeros."""
    plain, wide, confident, with_zeros = numbers.normal(size=(4, *shape))
    confident[..., 1] += 8
    with_zeros[:, 0] = with_zeros[..., -1] = 0
    return plain, 3 * wide, confident, with_zeros


def draw(seed):
    """A description, a function, and several rounds of arguments for it."""
    source, numbers = random.Random(seed), np.random.default_rng(seed)
    written, change, setting = map(source.choice, (LAYERS, CHANGES, SETTINGS))
    dtype = jnp.dtype(source.choice(["float32", "bfloat16", *HALVES]))
    shape = (4, 5, source.choice([5, 5, 12]))
    mode = source.choice(["forward", "both", "both", "gradients"])
    inputs = [x.astype(dtype) for x in draw_inputs(numbers, shape)]
    g = numbers.normal(size=shape).astype(dtype)
    w, b = numbers.uniform(0.5, 2, (2, shape[-1])).astype(np.float32)

    counter = Author(seed, change)
    jax.eval_shape(lambda *arrays: written(counter, *arrays), g, w, b)
    place = source.randrange(counter.offers) if counter.offers else None

    def apply(x, w, b):
        author = Author(seed, change, place)
        return written(author, x, w, b), author.escaped

    def function(x, g, w, b):
        y, pull_back, escaped = jax.vjp(setting(apply), x, w, b, has_aux=True)
        forward = [] if mode == "gradients" else [y, escaped]
        return forward if mode == "forward" else [forward, pull_back(g)]

    description = f"{written.__name__}, {change} {place}, {setting.__name__}, {dtype}, {mode}"
    return description, function, [(x, g, w, b) for x in inputs]
