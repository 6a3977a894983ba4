"""The manual's recipe for Flax's attention layers, against Flax's own attention."""

import functools
import inspect
import re
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
from table import assert_close

import jax_aclnn

X = np.random.default_rng(0).normal(size=(2, 4, 8)).astype(np.float32)
CAUSAL = np.tri(4, dtype=np.float32)[None, None]
PADDING = np.float32([[1, 1, 1, 1], [1, 0, 1, 0]])[:, None, None]


@pytest.fixture(scope="module")
def manual():
    page, names = (Path(__file__).parents[2] / "docs/using-operators.md").read_text(), {}
    exec(re.search(r"```python\n(import flax.*?)```", page, re.DOTALL)[1], names)
    return names


def linen(manual, attention_fn, mask, **options):
    layer = nn.MultiHeadAttention(2, attention_fn=attention_fn, **options)
    return jax.jit(layer.apply)(manual["params"], X, mask=mask)


def test_masks_in_linen(manual, backend):
    ours, both = manual["attention_fn"], CAUSAL * PADDING
    expected = linen(manual, nn.dot_product_attention, both)
    for function, mask in [
        (ours, both),
        (functools.partial(ours, is_causal=True), PADDING),
        (jax_aclnn.dot_product_attention, both != 0),
    ]:
        assert_close(linen(manual, function, mask), expected, atol=1e-5)


def test_decoding_in_linen(manual, backend):
    layer = nn.MultiHeadAttention(2, attention_fn=manual["attention_fn"], decode=True)
    shapes = jax.eval_shape(layer.init, jax.random.key(0), X)["cache"]
    state = {"cache": jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)}
    step = jax.jit(functools.partial(layer.apply, mutable="cache"))
    expected = linen(manual, nn.dot_product_attention, CAUSAL)
    for i in range(4):
        y, state = step(manual["params"] | state, X[:, [i]])
        assert_close(y, expected[:, i : i + 1], atol=1e-5)


def test_dropout_is_refused_and_not_ignored(manual):
    layer = nn.MultiHeadAttention(2, attention_fn=manual["attention_fn"], dropout_rate=0.5)
    apply = functools.partial(layer.apply, manual["params"], X, rngs=jax.random.key(0))
    assert jax.eval_shape(lambda: apply(deterministic=True)).shape == X.shape
    with pytest.raises(ValueError, match="no dropout"):
        jax.eval_shape(lambda: apply(deterministic=False))


def test_nnx(manual, backend):
    # Flax imports JAX's private modules, and is at times broken by the newest JAX.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    layer = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
    call = nnx.jit(lambda layer, x, **options: layer(x, **options))
    expected = call(layer, X, mask=CAUSAL != 0)
    layer.attention_fn = manual["attention_fn"]
    assert_close(call(layer, X, mask=CAUSAL), expected, atol=1e-5)
    if "is_causal" in inspect.signature(layer.__call__).parameters:
        assert_close(nnx.jit(lambda f: f(X, is_causal=True))(layer), expected, atol=1e-5)
    layer.decode = True
    layer.init_cache(X.shape)
    for i in range(4):
        assert_close(call(layer, X[:, [i]]), expected[:, i : i + 1], atol=1e-5)
