"""Any mix of mapped and shared arguments, on any axis, with no loop."""

import itertools

import jax
import numpy as np
import pytest
import table
from table import assert_close, representatives

import jax_aclnn
from jax_aclnn._core.samples import Draw
from jax_aclnn.testing import emulator


def stacked(trees, axis=0):
    return jax.tree.map(lambda *leaves: np.stack(leaves, axis), *trees)


def examples_of(sample, count, shape=(3, 2)):
    return [sample.arrays(Draw(shape, seed=seed)) for seed in range(count)]


def expected_for(sample, args):
    reference = table.reference_of(sample)
    return reference(*args), table.numerical_gradients(reference, args)


@representatives
def test_per_example_gradients_with_any_arguments_shared(sample, backend):
    examples, function = examples_of(sample, 3), table.function_of(sample)
    arity = len(examples[0])
    mixes = [axes for axes in itertools.product([-1, None], repeat=arity) if -1 in axes]
    batch = stacked(examples, -1)

    def chosen(axes, mapped, shared):
        return tuple(
            b if axis is None else a for axis, a, b in zip(axes, mapped, shared, strict=True)
        )

    def per_example(*args):
        return table.value_and_gradients(function, args)

    @jax.jit
    def run(batch, shared):
        return [jax.vmap(per_example, axes)(*chosen(axes, batch, shared)) for axes in mixes]

    for axes, actual in zip(mixes, run(batch, examples[0]), strict=True):
        expected = [expected_for(sample, chosen(axes, args, examples[0])) for args in examples]
        assert_close(actual, stacked(expected))


@representatives
def test_the_gradient_of_nested_maps_past_rank_eight(sample, backend):
    """The outer map takes the first argument and the inner map the last."""
    shape = (2, 1, 1, 1, 1, 1, 2)
    examples, function = examples_of(sample, 2, shape), table.function_of(sample)
    reference, last = table.reference_of(sample), len(examples[0]) - 1

    def only(position):
        return tuple(0 if i == position else None for i in range(last + 1))

    def looped(function, position):
        def each(*args):
            return stacked(
                function(
                    *args[:position],
                    jax.tree.map(lambda x, i=i: x[i], args[position]),
                    *args[position + 1 :],
                )
                for i in range(2)
            )

        return each

    args = list(examples[0])
    for position in (last, 0):
        others = jax.tree.map(
            lambda x: x * np.array(0.9 if table.is_float(x) else 1, x.dtype), args[position]
        )
        args[position] = stacked([args[position], others])
    ours = jax.vmap(jax.vmap(function, only(last)), only(0))
    reference = looped(looped(reference, last), 0)
    actual = jax.jit(lambda *args: table.value_and_gradients(ours, args))(*args)
    assert_close(actual, (reference(*args), table.numerical_gradients(reference, args)), atol=1e-5)


@representatives
def test_launches_do_not_grow_with_the_batch(sample, on_emulator):
    function = table.function_of(sample)
    per_example = jax.vmap(lambda *args: table.value_and_gradients(function, args))
    lowered = jax.jit(per_example).lower(*stacked(examples_of(sample, 7)))
    jax.block_until_ready(lowered.compile()(*stacked(examples_of(sample, 7))))
    assert "stablehlo.while" not in lowered.as_text()
    assert 1 <= len(emulator.launches()) <= (5 if sample.operator == "cross_entropy" else 3)


@pytest.mark.parametrize("name", ["mse_loss()", "nll_loss2d()", "softmax()"])
def test_an_empty_batch(name, backend):
    sample = table.BY_NAME[name]
    batch = jax.tree.map(lambda x: x[:0], stacked(examples_of(sample, 1)))
    function = table.function_of(sample)
    _, gradients = jax.jit(jax.vmap(lambda *a: table.value_and_gradients(function, a)))(*batch)
    assert gradients[0].shape == batch[0].shape


def test_a_bad_label_spoils_only_its_own_example(backend):
    labels = np.int32([[0], [5], [-100]])
    losses = jax.vmap(jax_aclnn.nll_loss, (None, 0))(np.float32([[-1, -2]]), labels)
    assert_close(losses, np.array([1, np.nan, np.nan]))


def test_members_may_be_mapped_or_not(backend):
    x = np.float32([0, 1])
    mapped, shared = jax.vmap(jax_aclnn.foreach_acos, ([0, None],), [0, None])([x, x[:1]])
    assert_close((mapped, shared), (np.arccos(x), np.arccos(x[:1])))


def test_the_gradient_of_a_shared_member_stays_shared(backend):
    x, gradient = np.float32([0, 1]), jax.grad(lambda xs: sum(jax_aclnn.foreach_sin(xs)))
    assert_close(jax.vmap(gradient, ([0, None],), [0, None])([x, 0.0]), [np.cos(x), 1])
