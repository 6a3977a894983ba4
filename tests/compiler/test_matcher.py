"""The structural matcher."""

import jax.numpy as jnp
import pytest
from graphs import like, module_of
from jax import lax

from jax_aclnn._npu.passes.matcher import Op, Reduced, match
from jax_aclnn._npu.passes.rewriter import Rewriter

SHARE = Op("divide", "x", Reduced("add", Op("abs", "x")))


def matched(pattern, function, *args):
    module = module_of(function, *args)
    return match(pattern, module.main.results[0]), Rewriter(module.main, module)


def share(x, axis=-1):
    return x / abs(x).sum(axis, keepdims=True)


@pytest.mark.parametrize(
    ("function", "axes"),
    [
        (share, (2,)),
        (lambda x: share(x, (0, 2)), (0, 2)),
        (lambda x: share(x.mT), (2,)),
        (lambda x: share(x).mT, (1,)),
        (lambda x: x / abs(x.mT).sum(1)[..., None], (2,)),
        (lambda x: share(x.astype("float32")).astype(x.dtype), (2,)),
    ],
)
def test_it_looks_through_views_and_casts(function, axes):
    found, graph = matched(SHARE, function, like(3, 3, 3, dtype="bfloat16"))
    assert found and found.axes == axes and found.dtype == jnp.float32
    assert found.views["x"].var is graph.function.parameters[0] and not found.escapes(graph)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x / abs(x).sum(-1)[:, None, :], "expected x again"),
        (lambda x: x / abs(x.mT).sum(-1, keepdims=True), "expected x again"),
        (lambda x: x / abs(x.astype("bfloat16")).sum(-1, keepdims=True), "expected x again"),
        (lambda x: x / abs(x).max(-1, keepdims=True), "expected a reduction by add"),
        (lambda x: x / jnp.sin(x).sum(-1, keepdims=True), "expected abs, but found sine"),
        (lambda x: share(x.reshape(9, 3)).reshape(3, 3, 3), "expected divide, but found reshape"),
    ],
)
def test_it_says_why_it_refused(function, reason):
    found, _ = matched(SHARE, function, like(3, 3, 3))
    assert not found and found.reason.startswith(reason)


def test_numbers_are_exact_and_operands_commute():
    pattern = Op("multiply", 0.5, "x")
    assert matched(pattern, lambda x: x * 0.5, like(2))[0]
    assert not matched(pattern, lambda x: x * 0.5000001, like(2))[0]
    assert not matched(Op("subtract", 0.5, "x"), lambda x: x - 0.5, like(2))[0]


@pytest.mark.parametrize("dtype", ["float16", "int8", "uint32", "complex64"])
def test_the_dtype_is_the_programs(dtype):
    found, _ = matched(Op("multiply", "x", "x"), lambda x: x * x, like(2, dtype=dtype))
    assert found.dtype == dtype


def test_a_step_that_is_read_elsewhere_escapes():
    def function(x):
        total = abs(x).sum(-1, keepdims=True)
        return x / total, total * 2

    found, graph = matched(SHARE, function, like(2, 3))
    assert found and found.escapes(graph)


def test_a_step_outside_the_branch_escapes():
    def function(x, flag):
        total = abs(x).sum(-1, keepdims=True)
        return lax.cond(flag, lambda: x / total, lambda: x * total)

    module = module_of(function, like(2, 3), like(dtype="bool"))
    branch = module.main.results[0].producer.regions[1]
    found = match(SHARE, branch.results[0])
    assert found and found.escapes(Rewriter(branch, module))
