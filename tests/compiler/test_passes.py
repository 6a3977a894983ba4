"""What single passes make of small graphs. tests/npu checks the answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from graphs import after, assert_prints, like, names
from jax import lax

from jax_aclnn._npu.ir.constants import MOST_FOLDED
from jax_aclnn._npu.passes.branches import MOST_LAUNCHES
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


@pytest.mark.parametrize(
    "inflate",
    [lambda x: jnp.exp(x[:, None] - x).T, lambda x: jnp.tile(x, 100).reshape(100, 100)],
)
def test_what_inflates_is_not_held_for_a_whole_loop(inflate):
    def function(x):
        return lax.fori_loop(0, 3, lambda i, y: inflate(jnp.sin(x)) @ y, x)

    graph = after("capture_constant_carries hoist_loop_invariants", function, like(100))
    assert "sine" not in names(loop_body(graph))
    assert all(var.stored_size <= 100 for var in loop_body(graph).captures())


def test_a_carry_that_nobody_needs_goes():
    def function(x):
        def step(i, carries):
            read, feeding, printed, dead = carries
            jax.debug.print("{}", printed)
            return read + feeding, jnp.sin(feeding), jnp.cos(printed), jnp.tanh(dead + read)

        return lax.fori_loop(0, 3, step, (x,) * 4)[0]

    left = names(loop_body(after("remove_dead_carries", function, like(2))))
    assert {"sine", "cosine"} <= set(left) and "tanh" not in left


def test_constants_go_around_a_barrier_and_broadcasts_behind_it():
    def function(x):
        return lax.optimization_barrier((jnp.broadcast_to(x, (3, 2)), -lax.iota("float32", 2)))

    assert_prints(
        after("see_through_barriers", function, like(2)),
        """
        (%0: float32[2]) {
          %1: float32[2] = iota(iota_dimension=0)
          %2: float32[2] = negate(%1)
          %3: float32[2] = optimization_barrier(%0)
          %4: float32[3, 2] = broadcast_in_dim(%3, broadcast_dimensions=[1])
          return %4, %2
        }
        """,
    )


def sines(x, count):
    for _ in range(count):
        x = lax.sin(x)
    return x


@pytest.mark.parametrize(
    ("branch", "always_runs"),
    [
        (lambda x: sines(x, MOST_LAUNCHES), True),
        (lambda x: sines(x, MOST_LAUNCHES + 1), False),
        (lambda x: jnp.tile(x, 2**20)[:: 2**20], False),
        (lambda x: lax.iota("float32", 2**21)[:: 2**20], False),
    ],
)
def test_a_branch_that_may_be_skipped_runs_only_if_it_is_cheap(branch, always_runs):
    function = lambda p, x: lax.cond(p, branch, lambda x: x, x)  # noqa: E731
    graph = after("run_cheap_branches", function, like(dtype="bool"), like(2))
    assert ("case" not in names(graph)) == always_runs


def test_a_long_chain_of_views():
    def function(x):
        for _ in range(1100):
            x = lax.slice(x, (1,), x.shape)
        return -x

    assert names(after("fold_constants", function, like(1200))) == ["negate"]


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
