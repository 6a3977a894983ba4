"""Fourier transforms as products with small DFT matrices, which the matrix unit is made for.

A length ``a * b`` takes ``b`` transforms of length ``a``, a turn of each result, and ``a`` of
length ``b``. A length with no small factor is a convolution with a chirp, done at a longer length.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_aclnn._npu.passes.types.complex_math import Pair

# Up to this length a transform is one product.
LONGEST_STAGE = 128


def _constant(numbers: np.ndarray) -> Pair:
    return Pair(numbers.real.astype(np.float32), numbers.imag.astype(np.float32))


def _roots(steps: np.ndarray, length: int) -> np.ndarray:
    """``exp(-2 pi i * steps / length)``, with exact zeros."""
    return np.exp(-2j * np.pi * (steps % length) / length).round(15)


def _one_stage(z: Pair, count: int) -> Pair:
    length = z.re.shape[-1]
    roots = _constant(_roots(np.outer(np.arange(length), np.arange(count)), length))
    of_re = roots.map(lambda matrix: z.re @ matrix)
    return of_re if z.im is None else of_re + roots.map(lambda matrix: z.im @ matrix).times_i()


def _first_stage(length: int) -> int | None:
    """The factor that leaves the fewest stages, and makes them about equally long."""
    ideal = length ** (1 / math.ceil(math.log(length, LONGEST_STAGE)))
    factors = (size for size in range(2, LONGEST_STAGE + 1) if length % size == 0)
    return min(factors, key=lambda size: (size < ideal - 1e-6, abs(size - ideal)), default=None)


def _transform(z: Pair, count: int | None = None) -> Pair:
    """The first ``count`` frequencies along the last axis. A real ``z`` has None for a part."""
    *batch, length = z.re.shape
    if length <= LONGEST_STAGE:
        return _one_stage(z, count or length)
    if not (first := _first_stage(length)):
        return _by_convolution(z, count or length)
    rest = length // first
    z = _transform(Pair(*(x if x is None else x.reshape(*batch, first, rest).mT for x in z)))
    z = z.map(jnp.matrix_transpose) * _constant(
        _roots(np.outer(np.arange(first), np.arange(rest)), length)
    )
    z = _transform(z, count and -(-count // first))
    return z.map(lambda part: part.mT.reshape(*batch, -1)[..., :count])


def _by_convolution(z: Pair, count: int) -> Pair:
    """Since ``2 j k = j * j + k * k - (k - j) ** 2``."""
    length = z.re.shape[-1]
    longer = 2 ** (2 * length - 2).bit_length()
    chirp = _roots(np.arange(length) ** 2, 2 * length)
    kernel = np.concatenate([chirp, np.zeros(longer - 2 * length + 1), chirp[:0:-1]]).conj()
    z = Pair(z.re, jnp.zeros_like(z.re) if z.im is None else z.im) * _constant(chirp)
    z = _transform(z.map(jnp.pad, [(0, 0)] * (z.re.ndim - 1) + [(0, longer - length)]))
    z = _swapped(_transform(_swapped(z * _constant(np.fft.fft(kernel) / longer)), count))
    return z * _constant(chirp[:count])


def _swapped(z: Pair) -> Pair:
    """Swapping the parts before and after a transform makes it the inverse."""
    return Pair(z.im, z.re)


def _along(z: Pair, axis: int) -> Pair:
    return _transform(z.map(jnp.swapaxes, axis, -1)).map(jnp.swapaxes, axis, -1)


def fft(*parts: Array, kind: str, lengths: tuple[int, ...]) -> Pair | Array:
    """StableHLO's, over the last axes. The operand of an ``"RFFT"`` has one part."""
    last, is_inverse = lengths[-1], kind.startswith("I")
    z = _transform(Pair(parts[0], None), last // 2 + 1) if kind == "RFFT" else Pair(*parts)
    z = _swapped(z) if is_inverse else z
    for axis in range(-len(lengths), -1):
        z = _along(z, axis)
    if kind == "IRFFT":
        # The frequencies that are left out are the conjugates of these, and add as much again.
        counts = 1 + (2 * np.arange(last // 2 + 1) % last != 0)
        padding = [(0, 0)] * (z.re.ndim - 1) + [(0, last - len(counts))]
        z = z.map(lambda part: jnp.pad(part * np.float32(counts / math.prod(lengths)), padding))
        return _transform(z).im
    z = z if kind == "RFFT" else _transform(z)
    return _swapped(z).map(jnp.divide, math.prod(lengths)) if is_inverse else z
