"""Paddings on which XLA's partitioner, left to itself, aborts the process or goes wrong."""

import random

import jax
import numpy as np
import pytest
from against_cpu import array, assert_same, on_cpu
from jax import lax


def window(size, stride, padding, dilation, spread=1):
    options = (size,), (stride,), [padding], (dilation,), (spread,)
    return lambda x: lax.reduce_window(x, np.float32(0), lax.add, *options)


def convolution(size, stride, padding, dilation, spread=1):
    options = array((1, 1, size), seed=1), (stride,), [padding], (dilation,), (spread,)
    return lambda x: lax.conv_general_dilated(x[None, None], *options)[0, 0]


def pad(*widths):
    return lambda x: lax.pad(x, np.float32(9), [widths])


def check_sharded(function, length=8, devices=2):
    x, mesh = array((length,)), jax.sharding.Mesh(jax.devices()[:devices], ("i",))
    actual = jax.jit(function)(jax.device_put(x, jax.NamedSharding(mesh, jax.P("i"))))
    assert_same(np.asarray(actual), on_cpu(function, x))


CASES = {
    "a dilated window that is strided": window(2, 2, (0, 0), 3),
    "a dilated window that is cropped": window(2, 1, (-1, 0), 2),
    "a dilated convolution that is strided": convolution(3, 2, (1, 0), 2),
    "a transposed convolution": convolution(3, 1, (2, 2), 2),
    "padding nearly as long as the axis": window(2, 1, (7, 0), 1),
    "padding as long as the axis": window(2, 1, (8, 0), 1),
    "an empty result": window(9, 1, (0, 0), 1),
    "a crop at an element": pad(-3, 1, 2),
    "a crop between two elements": pad(-2, 1, 2),
    "a crop of more than there is": pad(-9, 5, 0),
}


@pytest.mark.parametrize("name", CASES)
def test_a_padding_along_a_sharded_axis(name):
    check_sharded(CASES[name])


@pytest.mark.long
@pytest.mark.parametrize("seed", range(40))
def test_a_random_padding_along_a_sharded_axis(seed):
    draw = random.Random(seed).randint
    devices = 2 * draw(1, 2)
    length, padding = devices * draw(1, 3), (draw(-1, 5), draw(-1, 5))
    options = draw(1, 3), draw(1, 3), padding, draw(1, 3), draw(1, 2)
    functions = window(*options), convolution(*options), pad(*padding, draw(0, 2))
    check_sharded(functions[seed % 3], length, devices)
