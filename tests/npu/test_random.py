"""`jax.random` gives the CPU's bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from against_cpu import FLOATS, assert_same, check, on_cpu, on_npu
from jax import random


def compare(draw, seed=7, roundings=0):
    def function(seed):
        return draw(random.key(seed))

    assert_same(on_npu(function, seed), on_cpu(function, seed), roundings, atol=1e-6 * roundings)


@pytest.mark.parametrize("is_partitionable", [True, False])
@pytest.mark.parametrize("shape", [(), (0,), (3, 5), (4097,)], ids=str)
def test_bits(shape, is_partitionable):
    with jax.threefry_partitionable(is_partitionable):
        compare(lambda key: [random.bits(key, shape, f"uint{bits}") for bits in (8, 16, 32)])


@pytest.mark.parametrize("seed", [0, -1, 2**31 - 1])
def test_keys(seed):
    def keys(key):
        nested = jax.vmap(random.split)(random.split(key, 3))
        return list(map(random.key_data, [key, nested, random.fold_in(key, 5)]))

    compare(keys, seed)


@pytest.mark.usefixtures("x64")
def test_64_bits():
    compare(
        lambda key: (random.bits(key, (9,), np.uint64), random.randint(key, (9,), -5, 2**40)),
        2**40 + 3,
    )


def test_exact_distributions():
    def draws(key):
        uniform = [random.uniform(key, (50,), dtype) for dtype in FLOATS]
        integers = random.randint(key, (50,), -7, 1_000_003), random.choice(key, 9, (20,))
        return uniform, integers, random.bernoulli(key, 0.3, (50,)), random.permutation(key, 300)

    compare(draws)


def test_distributions_that_round():
    def draws(key):
        normal = random.normal(key, (99,)), random.truncated_normal(key, -2, 2, (99,))
        return (
            normal,
            random.categorical(key, jnp.arange(5.0), shape=(30,)),
            random.exponential(key, (9,)),
        )

    compare(draws, roundings=4)


def test_a_key_that_the_compiler_knows():
    def function():
        return random.bits(random.fold_in(random.key(3), 1), (6,))

    assert_same(on_npu(function), on_cpu(function))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("algorithm", list(jax.lax.RandomAlgorithm)[1:])
@pytest.mark.parametrize("shape", [(), (3, 4, 5), (3, 5, 3), (0, 2)])
def test_xlas_generators(algorithm, shape):
    def draw(state):
        dtypes = "uint8", "uint32", "uint64"
        return [jax.lax.rng_bit_generator(state, shape, dtype, algorithm) for dtype in dtypes]

    state = np.uint32([1, 2, 2**32 - 2, 2**32 - 1])  # whose counter is about to carry
    assert_same(on_npu(draw, state), on_cpu(draw, state))


@pytest.mark.parametrize("generated", "10")
def test_philoxs_counter_carries_through_every_word(generated, monkeypatch):
    monkeypatch.setenv("JAX_ACLNN_GENERATED_KERNELS", generated)
    draw, most = lambda state: jax.lax.rng_bit_generator(state, (9, 31), "uint16"), 2**32 - 1
    for state in np.uint32([[most, most, most - 9, most], [most, 5, most, most], [0, 0, most, 0]]):
        assert_same(on_npu(draw, state), on_cpu(draw, state))


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_rbg_keys(impl):
    def draw(seed):
        keys = random.split(random.fold_in(random.key(seed, impl=impl), 3))
        return jax.vmap(lambda key: random.bits(key, (5,)))(keys), random.bits(keys[1])

    check(draw, np.int32(3))
