"""Random programs give the CPU's answers. For a long run, set FUZZ_PROGRAMS and FUZZ_START."""

import os

import jax
import numpy as np
import pytest
import random_programs
from against_cpu import assert_same, on_cpu

START, QUICK = int(os.environ.get("FUZZ_START", "0")), 10
SEEDS = range(START, START + int(os.environ.get("FUZZ_PROGRAMS", "40")))


@pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")
@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.long] * (seed >= QUICK)) for seed in SEEDS]
)
def test_a_random_program(seed):
    function, first, donated = random_programs.draw(seed)
    jitted = jax.jit(function, donate_argnums=donated)
    # Each run has other arguments, and the earlier runs' results are still held. If the program
    # can be replayed, the second run captures it.
    rounds = [[np.roll(x, shift) for x in first] for shift in range(4)]
    on_device = jax.device_put(rounds)
    results = [jitted(*arguments) for arguments in on_device]
    for arguments, placed, result in zip(rounds, on_device, results, strict=True):
        assert_same(jax.device_get(result), on_cpu(function, *arguments))
        kept = [i for i in range(len(arguments)) if i not in donated]
        assert_same([np.asarray(placed[i]) for i in kept], [arguments[i] for i in kept])
    if seed % 50 == 49:
        jax.clear_caches()  # or a long run would fill the memory with programs
