"""An optimiser costs about the same for many leaves as for a few."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from against_cpu import array, assert_same, kernels_of, on_cpu, on_npu

import jax_aclnn
from jax_aclnn._npu.passes import leaves

# Generated kernels have their own way, which test_generated_kernels.py tests.
pytestmark = pytest.mark.usefixtures("aclnn_only")

ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2))
SHAPES = (3, 4), (5,), (2, 1, 3), (1,), (7, 2)


def updating(optimiser):
    def update(params, state, gradients):
        updates, state = optimiser.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    return update


def arguments(optimiser, count, dtypes=("float32",)):
    def tree(seed):
        return [array(SHAPES[i % 5], dtypes[i % len(dtypes)], seed + i) for i in range(count)]

    # A state that is not all zeros shows a leaf that went to the wrong place.
    state = jax.eval_shape(optimiser.init, tree(0))
    seeds = iter(range(10**6))
    fill = lambda x: abs(array(x.shape, x.dtype, next(seeds))) if x.ndim else np.ones((), x.dtype)  # noqa: E731
    return tree(0), jax.tree.map(fill, state), tree(1000)


def checked_kernels(function, *args):
    assert_same(on_npu(function, *args), on_cpu(function, *args), 4, 1e-6)
    return kernels_of(function, *args)


@pytest.mark.long
def test_adamw_with_clipping_costs_the_same_for_500_leaves_as_for_5():
    few = checked_kernels(updating(ADAMW), *arguments(ADAMW, 5))
    assert kernels_of(updating(ADAMW), *arguments(ADAMW, 500)) == few
    assert len(few) <= 41 and few.count("Cat") == 4  # the norm and the update share the gradients


OPTIMISERS = {
    "momentum": optax.sgd(0.1, 0.9, nesterov=True),
    "schedule": optax.adamw(optax.warmup_cosine_decay_schedule(0, 0.1, 3, 10)),
    "masked decay": optax.adamw(0.1, weight_decay=0.5, mask=lambda p: [x.ndim > 1 for x in p]),
    "accumulated": optax.MultiSteps(ADAMW, 2),
    "lion": optax.lion(0.1),
    "half moments": optax.adam(0.1, mu_dtype=jnp.bfloat16),
}


@pytest.mark.parametrize("name", OPTIMISERS)
@pytest.mark.long
def test_other_optimisers_do_not_grow_either(name):
    optimiser = OPTIMISERS[name]
    few = checked_kernels(updating(optimiser), *arguments(optimiser, 10))
    assert len(kernels_of(updating(optimiser), *arguments(optimiser, 40))) == len(few)


@pytest.mark.parametrize(
    "optimiser",
    [optax.lamb(0.1), optax.apply_if_finite(ADAMW, 3), optax.MultiSteps(ADAMW, 2)],
    ids=["lamb", "if finite", "accumulated"],
)
@pytest.mark.long
def test_optimisers_with_norms_and_branches_never_wait(optimiser):
    args = arguments(optimiser, 5)
    assert "SplitWithSize" in checked_kernels(updating(optimiser), *args)
    assert jax_aclnn.explain(updating(optimiser), *args).synchronisations == []


def test_each_dtype_has_its_own_pack():
    args = [
        [array(SHAPES[i % 5], ("float32", "uint16")[i % 2], i + j) for i in range(10)]
        for j in (0, 9)
    ]
    found = checked_kernels(
        lambda xs, ys: jax.tree.map(lambda x, y: (x * y + x) * 3 - y, xs, ys), *args
    )
    assert found.count("SplitWithSize") == 2


def polynomials(xs):
    return [jnp.abs(x * x - 3) * x for x in xs]


@pytest.mark.parametrize("count", [leaves.FEWEST_LEAVES - 1, leaves.FEWEST_LEAVES])
def test_a_few_leaves_stay_apart(count):
    found = checked_kernels(polynomials, [array(shape) for shape in SHAPES[:count]])
    assert ("Cat" in found) == (count == leaves.FEWEST_LEAVES)


@pytest.mark.parametrize(("extra", "count", "packs"), [(1, 4, 0), (0, 16, 1), (0, 20, 2)])
def test_large_leaves_stay_apart_and_packs_are_bounded(extra, count, packs):
    leaf = jax.ShapeDtypeStruct((leaves.MOST_LEAF_BYTES // 4 + extra,), jnp.float32)
    assert kernels_of(polynomials, [leaf] * count).count("Cat") == packs


def test_leaves_that_need_each_other_stay_apart():
    def unrolled(xs, state):
        states = []
        for x in xs:
            states.append(state := jnp.abs(x * x - jnp.flip(state)) * x)
        return states

    assert "Cat" not in checked_kernels(
        unrolled, [array((4,), seed=i) for i in range(5)], array((4,))
    )


def test_a_result_may_be_read_again_and_returned_twice():
    def function(xs):
        ys = polynomials(xs)
        return ys, ys[0], sum(y.sum() for y in ys), jnp.cumsum(ys[1])

    assert "SplitWithSize" in checked_kernels(function, [array(shape) for shape in SHAPES])


def test_steps_in_a_scan_are_joined_too():
    def train(params, state, gradients):
        step = lambda carry, _: (updating(ADAMW)(*carry, gradients), None)  # noqa: E731
        return jax.lax.scan(step, (params, state), length=3)[0]

    assert checked_kernels(train, *arguments(ADAMW, 10)).count("SplitWithSize") == 3


def test_a_step_may_log_the_norm_of_some_of_its_new_parameters():
    def update(params, state, gradients):
        updates, state = optax.adam(0.1).update(gradients, state)
        params = optax.apply_updates(params, updates)
        return params, state, optax.tree.norm(params[:4]), optax.tree.norm(updates)

    assert "SplitWithSize" in checked_kernels(update, *arguments(optax.adam(0.1), 8))


def test_two_kinds_of_result_of_layers_that_need_each_other():
    def mlp(weights, x):
        activations, masks = [], []
        for w in weights:
            masks.append(jnp.abs(z := x @ w) > 2)
            activations.append(x := jnp.tanh(z))
        return activations, masks

    checked_kernels(mlp, [array((3, 3), seed=i) for i in range(4)], array((2, 3)))


def averaging_half(params, state, gradients):
    new, state = updating(ADAMW)(params, state, gradients)
    half = len(params) // 2
    return new, state, optax.incremental_update(new[:half], gradients[:half], 0.5)


def with_a_leading_axis(*trees):
    """As `pmap` has it."""
    return jax.tree.map(
        lambda x: x[None], updating(ADAMW)(*jax.tree.map(lambda x: x[None][0], trees))
    )


@pytest.mark.parametrize("step", [averaging_half, with_a_leading_axis])
def test_other_steps_do_not_grow_either(step):
    few = checked_kernels(step, *arguments(ADAMW, 10))
    assert len(kernels_of(step, *arguments(ADAMW, 30))) == len(few)


def test_a_scalar_that_comes_from_one_element_is_no_leaf():
    def function(one, xs):
        is_large = (one * one).reshape(()) + 1 > 2
        return [jax.lax.select(is_large, x, x * x - 3) for x in xs]

    assert "SplitWithSize" in checked_kernels(function, array((1,)), list(map(array, SHAPES)))
