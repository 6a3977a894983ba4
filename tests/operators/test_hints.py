"""Doing what an error message says cures the error. Each test runs the code that it suggests."""

import re

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import table
from table import assert_close

import jax_aclnn as ja
from jax_aclnn._core.samples import Draw

X, LABELS = Draw((4,)).labelled(3)
SEQUENCES, TOKENS = Draw((2, 5)).labelled(3)
CLASSES_LAST = np.moveaxis(SEQUENCES, 1, -1)


def message_of(function, *args):
    with pytest.raises(ja.AclnnError) as caught:
        function(*args)
    return str(caught.value)


def follow(message, **arguments):
    """Replace each argument by the last expression of it that the message suggests."""
    hint = re.sub(r"For other probabilities.*| \[ACLNN.*", "", message.split(". ", 1)[1]).strip()
    changed = dict(arguments)
    for match in re.finditer(r"(?:[Uu]se|with) (.+?)(?= with |, or |\.?$)", hint):
        (name,) = (name for name in arguments if re.search(rf"(^|\(){name}\b", match[1]))
        changed[name] = eval(match[1], {"jnp": jnp, **arguments})
    return changed.values()


@pytest.mark.parametrize(
    ("x", "target", "right", "not_suggested"),
    [
        (X, np.float32(LABELS), (X, LABELS), "argmax"),
        (X, LABELS[:, None], (X, LABELS), "are last"),
        (X, np.float32(LABELS)[:, None], (X, LABELS), "are last"),
        (X, np.eye(3, dtype=np.int32)[LABELS], (X, LABELS), "are last"),
        (X, np.eye(3, dtype=np.float32)[LABELS], (X, LABELS), "astype"),
        (X.T, LABELS, (X, LABELS), "are last"),
        (SEQUENCES, TOKENS[:, None], (SEQUENCES, TOKENS), "are last"),
        (CLASSES_LAST, TOKENS, (SEQUENCES, TOKENS), "argmax"),
        (CLASSES_LAST, np.float32(TOKENS)[..., None], (SEQUENCES, TOKENS), "argmax"),
        (CLASSES_LAST, np.eye(3, dtype=np.float32)[TOKENS], (SEQUENCES, TOKENS), "astype"),
    ],
)
def test_class_labels(x, target, right, not_suggested):
    message = message_of(ja.nll_loss, x, target)
    assert not_suggested not in message
    expected = table.REFERENCES["cross_entropy"](np.float64(right[0]), right[1])
    axis = -1 if "pass axis=-1" in message else 1
    assert_close(ja.cross_entropy(*follow(message, x=x, target=target), axis=axis), expected)


def test_classes_that_are_last_are_moved_only_where_there_is_no_axis():
    x, target = Draw((2, 4, 5)).labelled(3)
    last = np.moveaxis(x, 1, -1)
    assert "If the classes are last, pass axis=-1." in message_of(ja.cross_entropy, last, target)
    message = message_of(ja.nll_loss2d, last, target)
    expected = table.REFERENCES["nll_loss2d"](np.float64(x), target)
    assert_close(ja.nll_loss2d(*follow(message, x=last, target=target)), expected)


def test_probabilities_are_given_their_formula():
    target = np.float32([[0.2, 0.3, 0.5]] * 4)
    formula = re.search(r"the loss is (.*sum\(\d\))", message_of(ja.nll_loss, X, target))[1]
    losses = eval(formula, {"target": target, "log_probabilities": ja.log_softmax(X)})
    assert_close(losses, np.log(np.exp(np.float64(X)).sum(1)) - (target * X).sum(1))


def test_shapes_that_suggest_nothing_get_no_hint():
    assert message_of(ja.nll_loss, X, np.int32([0, 1])).endswith(
        "be (4,). [ACLNN_ERR_PARAM_INVALID, 161002]"
    )
    assert "broadcast_to" not in message_of(ja.foreach_mul, [X], [X[:2]])
    assert "asarray" not in message_of(ja.silu, "x")


@pytest.mark.parametrize("x", [[1.0, 2.0], np.arange(1, 3), np.complex64([1, 2])])
def test_what_is_not_a_float_array(x):
    assert_close(ja.hardshrink(*follow(message_of(ja.hardshrink, x), x=x)), np.array([1, 2]))


def test_a_partner_that_would_broadcast():
    message = message_of(ja.foreach_mul, X, X[0])
    assert_close(ja.foreach_mul(X, *follow(message, other=X[0])), X * X[0])


def test_a_function_among_the_leaves():
    model = equinox.nn.MLP(2, 2, 3, 1, key=jax.random.key(0))
    message = message_of(ja.foreach_neg, model)
    assert "asarray" not in message
    arrays = eval(
        re.search(r"equinox\.filter\(.*\)", message)[0], {"equinox": equinox, "tree": model}
    )
    assert_close(ja.foreach_neg(arrays).layers[0].bias, -model.layers[0].bias)


def test_a_random_key_among_the_leaves():
    state = [jnp.asarray(X), jax.random.key(0)]
    hint = re.search(r"equinox\.filter\(.*\)", message_of(ja.foreach_neg, state))[0]
    assert_close(ja.foreach_neg(eval(hint, {"equinox": equinox, "tree": state})), [-X, None])


def test_a_pytree_mismatch_shows_both_structures_and_no_tiling_error():
    message = message_of(ja.foreach_add, {"w": X}, {"v": X})
    assert "{'v': *}" in message and "{'w': *}" in message and "TILING" not in message


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.uint4])
def test_four_bit_labels_work(dtype, backend):
    expected = table.REFERENCES["nll_loss"](np.float64(X), LABELS)
    assert_close(ja.nll_loss(X, jnp.asarray(LABELS, dtype)), expected)


@pytest.mark.parametrize("index", [-1, 2**31, 2**63])
def test_a_device_index_out_of_range(index):
    with pytest.raises(ValueError, match=f"NPU's index.*but got {index}"):
        ja.device(index)


BAD_ENVIRONMENT = """
import jax_aclnn, contextlib, io
from jax_aclnn._cli import main
assert main(["doctor"]) == 0
with contextlib.redirect_stderr(io.StringIO()) as error, contextlib.suppress(SystemExit):
    main(["demo"])
print(error.getvalue())
try:
    jax_aclnn.silu(1.0)
except ValueError as error:
    print(error)
with jax_aclnn.backend("xla"), jax_aclnn.device(0):
    print(jax_aclnn.silu(0.0))
"""


@pytest.mark.parametrize("variable", ["JAX_ACLNN_BACKEND", "JAX_ACLNN_DEVICE"])
def test_a_bad_setting_in_the_environment_is_reported_and_not_a_traceback(variable, run_python):
    out = run_python(BAD_ENVIRONMENT, **{variable: "npu"})
    assert len(re.findall(f"and {variable} take", out)) == 3 and out.endswith("0.0\n")
