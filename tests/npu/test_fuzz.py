"""Random programs give the right answers, with the compiler's passes and without them.

For a long run, set FUZZ_PROGRAMS and FUZZ_START.
"""

import functools
import os
import random

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest
import random_kernels
import random_layers
import random_programs
import rounding_model
from against_cpu import assert_same, on_cpu
from jax import lax

START, QUICK = int(os.environ.get("FUZZ_START", "0")), 8
SEEDS = range(START, START + int(os.environ.get("FUZZ_PROGRAMS", "40")))

pytestmark = [
    pytest.mark.parametrize(
        "seed", [pytest.param(seed, marks=[pytest.mark.long] * (seed >= QUICK)) for seed in SEEDS]
    ),
    pytest.mark.filterwarnings("ignore:Some donated buffers were not usable"),
]


@pytest.fixture(autouse=True)
def forget_programs(seed):
    """Or a long run would fill the memory with them."""
    if seed % 50 == 49:
        jax.clear_caches()


def draw_shardings(seed, arrays):
    """One program in three runs on several devices, with each array split along some axis."""
    source = random.Random(f"sharding {seed}")
    if source.random() > 1 / 3:
        return [None] * len(arrays)
    mesh = jax.sharding.Mesh(jax.devices()[: source.choice([2, 2, 4])], ("i",))

    def draw(x):
        axes = [axis for axis, size in enumerate(x.shape) if size % mesh.size == 0]
        specs = [jax.P(*[None] * axis, "i") for axis in axes]
        return jax.NamedSharding(mesh, source.choice([*specs, *specs, jax.P()]))

    return list(map(draw, arrays))


def without_passes(function, arguments, monkeypatch):
    monkeypatch.setenv("JAX_ACLNN_DISABLE_PASSES", "all")
    return jax.device_get(jax.jit(lambda *arrays: function(*arrays))(*arguments))


def assert_as_on_cpu(actual, function, arguments):
    """JAX 0.10 miscompiles a few programs for the CPU. Then its single operations judge."""
    try:
        assert_same(actual, on_cpu(function, *arguments))
    except AssertionError:
        # Tracing comes first, since a program is drawn as its loops' bodies are called.
        program = jax.extend.core.jaxpr_as_fun(jax.make_jaxpr(function)(*arguments))
        with jax.default_device(jax.devices("cpu")[0]), jax.disable_jit():
            assert_same(actual, jax.device_get(program(*arguments)))


@pytest.mark.parametrize("kind", [random_programs, random_kernels], ids=["small", "tiled"])
def test_a_random_program(kind, seed, monkeypatch):
    function, first, donated = kind.draw(seed)
    jitted, shardings = jax.jit(function, donate_argnums=donated), draw_shardings(seed, first)
    # Each run has other arguments, and the earlier runs' results are still held. If the program
    # can be replayed, the second run captures it.
    rounds = [[np.roll(x, shift) for x in first] for shift in range(4)]
    on_device = [jax.device_put(arguments, shardings) for arguments in rounds]
    try:
        results = [jitted(*arguments) for arguments in on_device]
    except jax.errors.JaxRuntimeError as error:
        if "misplaces the gradient" not in str(error):
            raise
        pytest.skip("this JAX's partitioner gets it wrong, so it is refused")
    for arguments, placed, result in zip(rounds, on_device, results, strict=True):
        assert_as_on_cpu(jax.device_get(result), function, arguments)
        kept = [i for i in range(len(arguments)) if i not in donated]
        assert_same([np.asarray(placed[i]) for i in kept], [arguments[i] for i in kept])
    assert_same(without_passes(function, first, monkeypatch), jax.device_get(results[0]))


@pytest.mark.long
def test_a_random_program_in_a_loop_that_waits(seed):
    """Its steps are replayed. With an odd seed, its arguments and results are in host memory."""
    function, arguments, _ = random_programs.draw(seed)
    steps, spaces = 5, jax.memory.Space

    def loop(limit, arguments, space):
        def move(tree, space):
            return jax.device_put(tree, space) if seed % 2 and space else tree

        def step(state):
            i, stacks = state
            results = function(*(jnp.roll(x, i) for x in move(stored, space and spaces.Device)))
            write = functools.partial(lax.dynamic_update_index_in_dim, index=i, axis=0)
            return i + 1, list(map(write, stacks, move(results, space)))

        stored, results = move(arguments, space), jax.eval_shape(function, *arguments)
        stacks = move([jnp.zeros((steps, *x.shape), x.dtype) for x in results], space)
        _, stacks = lax.while_loop(lambda state: (state[0] < limit).all(), step, (0, stacks))
        return move(stacks, space and spaces.Device)

    limit = np.int32([steps, steps + 1])
    actual = jax.jit(functools.partial(loop, space=spaces.Host))(limit, arguments)
    expected = on_cpu(functools.partial(loop, space=None), limit, arguments)
    assert_same(jax.device_get(actual), expected)


@pytest.mark.usefixtures("host_operations")
@pytest.mark.filterwarnings("ignore:The npu platform has no kernel")
def test_a_random_layer(seed, monkeypatch):
    description, function, rounds = random_layers.draw(seed)
    print(description)
    models, shardings = rounding_model.model(function, rounds), draw_shardings(seed, rounds[0])
    for arguments, model in zip(rounds, models, strict=True):
        results = jax.jit(function)(*jax.device_put(list(arguments), shardings))
        rounding_model.assert_within_rounding(jax.device_get(results), model)
    plain = without_passes(function, rounds[0], monkeypatch)
    rounding_model.assert_within_rounding(plain, models[0])
