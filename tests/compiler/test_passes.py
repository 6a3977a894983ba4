"""What single passes make of small graphs. tests/npu checks the answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from graphs import after, assert_prints, like, names
from jax import lax

from jax_aclnn._npu.ir.constants import MOST_FOLDED
from jax_aclnn._npu.passes.loops import trip_count


def test_constants_fold():
    function = lambda x: x * lax.convert_element_type(lax.iota("int32", 3) * 2 + 1, "float32")  # noqa: E731
    assert_prints(
        after("fold_constants", function, like(3)),
        """
        (%0: float32[3]) {
          %1: float32[3] = constant(value=[1. 3. 5.])
          %2: float32[3] = multiply(%0, %1)
          return %2
        }
        """,
    )


@pytest.mark.parametrize(("length", "left"), [(MOST_FOLDED, []), (MOST_FOLDED + 1, ["negate"])])
def test_only_small_constants_fold_however_far_they_are_broadcast(length, left):
    function = lambda: -lax.broadcasted_iota("int32", (10**6, length), 1)  # noqa: E731
    assert names(after("fold_constants", function)) == left


def test_identities_go():
    def function(x):
        x = x.T.T.reshape(6).reshape(2, 3).astype("float32").astype("bfloat16")
        return lax.select(jnp.ones(x.shape, bool), x, -x)

    passes = "fold_constants remove_identities"
    assert_prints(
        after(passes, function, like(2, 3, dtype="bfloat16")),
        "(%0: bfloat16[2, 3]) {\n  return %0\n}",
    )


def test_a_rounding_and_a_transposition_are_no_identities():
    function = lambda x: x.astype("bfloat16").astype("float32").T  # noqa: E731
    graph = after("remove_identities", function, like(2, 2))
    assert [op.name for op in graph.body] == ["convert", "convert", "transpose"]


def test_repeats_merge():
    function = lambda x, y: (lax.add(x, y).sum(0), lax.add(y, x).sum(0), (x + y).max(0))  # noqa: E731
    assert_prints(
        after("merge_repeats", function, like(2), like(2)),
        """
        (%0: float32[2], %1: float32[2]) {
          %2: float32[2] = add(%0, %1)
          %3: float32[] = reduce(%2, 0.0, body=add, dimensions=[0])
          %4: float32[] = reduce(%2, -inf, body=maximum, dimensions=[0])
          return %3, %3, %4
        }
        """,
    )


def with_effects(x):
    for _ in range(2):
        jax.debug.print("{}", x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 0.0, x * -0.0),
        lambda x: (x - 1, 1 - x),
        lambda x: (jnp.sin(x), jnp.sin(lax.optimization_barrier(x))),
        with_effects,
    ],
)
def test_near_repeats_stay(function):
    assert names(after("merge_repeats", function, like(2))) == names(after("", function, like(2)))


def loop_body(graph):
    [loop] = [op for op in graph.body if op.name == "while"]
    return loop.regions[1]


@pytest.mark.parametrize(("steps", "left"), [(3, []), (None, ["multiply", "reduce"])])
def test_what_inflates_leaves_only_a_loop_that_surely_runs(steps, left):
    def function(n, x):
        def step(i, total):
            return total + (jnp.sin(x)[:, None] * x).sum()

        return lax.fori_loop(0, steps or n, step, np.float32(0))

    graph = after("capture_constant_carries hoist_loop_invariants", function, 1, like(100))
    assert [name for name in names(loop_body(graph)) if name != "add"] == left


def test_constants_reach_into_loops():
    def function(x):
        factors = jnp.arange(2.0)
        return lax.scan(lambda x, _: (x * (factors + 1), None), x, length=5)[0]

    graph = after("capture_constant_carries fold_constants", function, like(2))
    assert sorted(names(loop_body(graph))) == ["add", "multiply"]  # the first is the counter's
    assert [trip_count(op) for op in graph.body if op.name == "while"] == [5]


@pytest.mark.parametrize("step", [lambda i: i + 2, lambda i: i * 2 + 1])
def test_a_loop_that_counts_otherwise_has_no_trip_count(step):
    graph = after("capture_constant_carries", lambda: lax.while_loop(lambda i: i < 9, step, 0))
    assert [trip_count(op) for op in graph.body if op.name == "while"] == [None]


def test_a_known_branch_is_inlined_with_its_effects():
    def function(x):
        return lax.switch(jnp.int32(3) - 2, [jnp.sin, lambda x: (with_effects(x), -x)[1]], x)

    graph = after("fold_constants inline_known_branches", function, like(2))
    assert names(graph) == ["custom_call", "custom_call", "negate"]


def test_a_product_takes_its_bias():
    assert_prints(
        after("absorb_biases", lambda x, w, b: x @ w + b, like(2, 3), like(3, 4), like(4)),
        """
        (%0: float32[2, 3], %1: float32[3, 4], %2: float32[4]) {
          %3: float32[2, 4] = biased_dot(%0, %1, %2, dot_dimension_numbers={lhs_contracting_dimensions=[1], rhs_contracting_dimensions=[0]})
          return %3
        }
        """,  # noqa: E501
    )


def test_a_softmax_and_its_gradient():
    function = lambda x, g: jax.vjp(jax.nn.softmax, x)[1](g)  # noqa: E731
    assert_prints(
        after("fuse_softmax", function, like(2, 3), like(2, 3)),
        """
        (%0: float32[2, 3], %1: float32[2, 3]) {
          %2: float32[2, 3] = softmax(%0, axis=1, is_log=False)
          %3: float32[2, 3] = softmax_gradient(%1, %2, axis=1, is_log=False)
          return %3
        }
        """,
    )


def test_argmax_is_named():
    assert names(after("recognise_argmax", lambda x: x.argmin(1), like(2, 3))) == ["argmin"]


def test_a_range_check_shares_the_clamp_only_from_0():
    def checked(lowest):
        function = lambda i: (i >= lowest) & (i <= np.int32(7))  # noqa: E731
        return names(after("share_range_checks", function, like(3, dtype="int32")))

    assert checked(np.int32(0)) == ["in_range"] and "in_range" not in checked(np.int32(1))
