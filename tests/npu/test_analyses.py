"""JAX's own ways to look at a compiled program give our figures."""

import json
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from project import test_docs

import jax_aclnn


def shaped(*shape, dtype="float32", **options):
    return jax.ShapeDtypeStruct(shape, dtype, **options)


def listing_of(compiled):
    return json.JSONDecoder().raw_decode(compiled.as_text().partition("npu=")[2])[0]


def sizes_of(compiled):
    memory = compiled.memory_analysis()
    return [
        getattr(memory, f"{name}_size_in_bytes")
        for name in ("generated_code", "argument", "output", "alias", "temp", "host_temp")
    ]


@pytest.mark.parametrize("is_donated", [False, True])
def test_memory(is_donated):
    table = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
    step = jax.jit(lambda x, y: (y @ y @ table) @ y + x, donate_argnums=(0,) * is_donated)
    arguments, nbytes = (shaped(64, 64),) * 2, table.nbytes
    compiled = step.lower(*arguments).compile()
    code, given, results, aliased, temporaries, on_host = sizes_of(compiled)
    assert (code + given, results, aliased, on_host) == (3 * nbytes, nbytes, nbytes * is_donated, 0)
    assert nbytes <= temporaries < 4 * nbytes
    peak = compiled.memory_analysis().peak_memory_in_bytes
    assert peak == code + given + results - aliased + temporaries
    assert peak == jax_aclnn.explain(step, *arguments).peak_bytes


def test_costs_count_each_step_of_a_loop():
    def layers(x, weights):
        return lax.scan(lambda x, w: (x @ w, None), x, weights)[0]

    arguments = shaped(4099, 4097, dtype="bfloat16"), shaped(7, 4097, 4097, dtype="bfloat16")
    costs = jax.jit(layers).lower(*arguments).compile().cost_analysis()
    report = jax_aclnn.explain(layers, *arguments)
    assert costs["flops"] == costs["flops in bfloat16"] == 7 * 2 * 4099 * 4097**2
    assert costs["bytes accessed"] == report.device_bytes >= 7 * 3 * 2 * 4097**2
    assert costs["optimal_seconds"] == pytest.approx(report.estimated_seconds)
    assert costs["launches"] >= 7 and costs["synchronisations"] == 0


def test_the_text_lists_the_steps_before_the_program():
    scope = 'a "layer" {\\ é'

    def layer(x, w):
        with jax.named_scope(scope):
            return lax.fori_loop(0, 5, lambda _, x: x @ w, x)

    compiled = jax.jit(layer).lower(shaped(2, 3), shaped(3, 3)).compile()
    listing = listing_of(compiled)
    [product] = (step for step in listing["steps"] if "aclnnMm" in step)
    what, where, source = product.split(" | ")
    assert what.startswith("5 x aclnnMm(self: float32[2, 3]") and scope in where
    assert source == f"{__file__}:{layer.__code__.co_firstlineno + 2}"
    assert listing["flops"] == 5 * 2 * 2 * 3 * 3
    assert " dot(" in compiled.as_text()


def test_a_sharded_program_tells_of_one_device():
    mesh = jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Auto,))
    x = shaped(32, 5, sharding=jax.NamedSharding(mesh, jax.P("rows")))
    compiled = jax.jit(lambda x: x.T @ x).lower(x).compile()
    costs = compiled.cost_analysis()
    assert (costs["flops"], costs["collective bytes"]) == (2 * 8 * 5 * 5, 100)
    assert sizes_of(compiled)[1:3] == [8 * 5 * 4, 100]
    assert listing_of(compiled)["steps"][-1].startswith("HcclAllReduce(100 bytes)")
    assert "all-reduce(" in compiled.as_text() and compiled.output_shardings.is_fully_replicated


def test_flax_tabulates_flops():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # It lags behind the newest JAX.
    x, plain = jnp.ones((3, 50)), {"console_kwargs": {"width": 200, "force_terminal": False}}
    model = nnx.Linear(50, 7, use_bias=False, rngs=nnx.Rngs(0))
    assert re.search(r"\b2100\b", nnx.tabulate(model, x, compute_flops=True, **plain))
    # Linen asks before compiling, which JAX refuses for every plugin. This is the manual's way.
    with jax.default_device(jax.devices("cpu")[0]):
        dense, x = nn.Dense(7, use_bias=False), np.ones((3, 50), np.float32)
        table = dense.tabulate(jax.random.key(0), x, compute_flops=True, **plain)
    assert re.search(r"\b2100\b", table)


def test_the_manuals_examples_print_what_it_shows(capsys):
    test_docs.test_page("docs/jax-tools.md", capsys)
