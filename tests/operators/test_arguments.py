"""What the functions and the primitives take, give and refuse."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_aclnn as ja
from jax_aclnn import primitives

VENDOR_CASES = Path(__file__).parents[3] / "shared/cann/argument_cases.json"
NULL, INVALID, TILING = 161001, 161002, 561002


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


X, LABELS, RANK_9 = ones(2, 3, 4, 5), ones(2, 4, 5, dtype=np.int32), ones(*[1] * 9)

REFUSALS = [
    (lambda: ja.log_sigmoid(None), TypeError, NULL, "log_sigmoid: x is None"),
    (lambda: ja.log_sigmoid([1.0]), TypeError, INVALID, r"x is a list.*jnp.asarray"),
    (lambda: ja.log_sigmoid(np.arange(2)), TypeError, INVALID, r"int32.*float32.*astype"),
    (lambda: ja.log_sigmoid(1j), TypeError, INVALID, "complex"),
    (lambda: ja.log_sigmoid(RANK_9), ValueError, INVALID, "rank 9"),
    (lambda: ja.hardshrink(X, ones(2)), ValueError, INVALID, "lambd.*scalar.*vmap"),
    (lambda: ja.hardshrink(X, None), TypeError, NULL, "lambd is None"),
    (lambda: ja.hardshrink(X, "big"), TypeError, INVALID, "lambd is a str"),
    (lambda: ja.softshrink(X, -1), ValueError, INVALID, "lambd is -1"),
    (lambda: ja.softshrink(X, jnp.array(-1.0)), ValueError, INVALID, "lambd is -1"),
    (lambda: ja.gelu(X, True), ValueError, INVALID, "'none' or 'tanh'"),
    (lambda: ja.softmax(X, 4), ValueError, INVALID, "from -4 to 3"),
    (lambda: ja.softmax(X, 1.0), TypeError, INVALID, "integer"),
    (lambda: ja.mse_loss(ones(2), ones(3)), ValueError, INVALID, r"x \(2,\) and target \(3,\)"),
    (lambda: ja.mse_loss(X, X, "max"), ValueError, INVALID, "'none', 'mean' or 'sum'"),
    (lambda: ja.mse_loss(X, X, 3), ValueError, INVALID, "0, 1 or 2"),
    (lambda: ja.mse_loss(X, X, None), ValueError, INVALID, "reduction is None"),
    (lambda: ja.mse_loss(X, None), TypeError, NULL, "target is None"),
    (lambda: jax.jit(ja.mse_loss)(X, X, 1), TypeError, INVALID, "static_argnames"),
    (lambda: ja.smooth_l1_loss(X, X, beta=-1), ValueError, INVALID, "beta is -1"),
    (lambda: ja.binary_cross_entropy_with_logits(1.0, 1, X), ValueError, INVALID, "weight has"),
    (lambda: ja.nll_loss2d(X[0], LABELS[0]), ValueError, INVALID, r"\(N, C, H, W\)"),
    (lambda: ja.nll_loss2d(X, LABELS[:1]), ValueError, INVALID, r"must be \(2, 4, 5\)"),
    (lambda: ja.nll_loss2d(X, 1.0 * LABELS), TypeError, INVALID, "integer class labels"),
    (lambda: ja.nll_loss2d(X, LABELS, ones(4)), ValueError, INVALID, r"must be \(3,\)"),
    (lambda: jax.jit(ja.nll_loss2d)(X, LABELS, ignore_index=1), TypeError, INVALID, "static_arg"),
    (lambda: ja.nll_loss(1.0, 0), ValueError, INVALID, r"\(C,\)"),
    (lambda: ja.cross_entropy(X, LABELS, label_smoothing=2), ValueError, INVALID, "to 1"),
    (lambda: ja.foreach_acos(None), TypeError, NULL, "tensors is None"),
    (lambda: ja.foreach_acos({"w": LABELS}), TypeError, INVALID, r"tensors\['w'\] has dtype int32"),
    (lambda: ja.foreach_acos([X, "x"]), TypeError, INVALID, r"tensors\[1\] is a str"),
    (lambda: ja.foreach_acos([RANK_9]), ValueError, TILING, "rank 9"),
    (lambda: ja.foreach_add([X], [X, X]), ValueError, TILING, "structure"),
    (lambda: ja.foreach_mul([X], [X[0]]), ValueError, TILING, r"other\[0\] has shape"),
    (lambda: ja.foreach_add([X], [X], ones(2)), ValueError, INVALID, "alpha.*scalar"),
    (lambda: ja.foreach_norm([X], "fro"), ValueError, INVALID, "ord is 'fro'"),
    (lambda: jax.jit(ja.foreach_norm)([X], 1), TypeError, INVALID, "static_argnames"),
    (lambda: primitives.foreach_acos_p.bind(), ValueError, NULL, "at least one"),
    (lambda: primitives.foreach_acos_p.bind(X, np.float16(X)), TypeError, TILING, "mixed"),
    (lambda: primitives.nll_loss2d_p.bind(X, LABELS, None), TypeError, NULL, "weight"),
    (lambda: primitives.nll_loss2d_p.bind(X, np.int8(LABELS), ones(3)), TypeError, INVALID, "int8"),
    (lambda: primitives.mse_loss_p.bind(X, LABELS, reduction=1), TypeError, INVALID, "int32"),
    (lambda: primitives.log_sigmoid_p.bind(RANK_9), ValueError, INVALID, "rank 9"),
]


@pytest.mark.parametrize(("call", "kind", "status", "message"), REFUSALS)
def test_refusals(call, kind, status, message):
    with pytest.raises(ja.AclnnError, match=message) as caught:
        call()
    assert isinstance(caught.value, kind) and caught.value.status == status


def test_float64_is_refused_and_python_numbers_are_not():
    with jax.enable_x64():
        for call in (ja.log_sigmoid, lambda x: ja.mse_loss(X, x), lambda x: ja.foreach_acos([x])):
            with pytest.raises(ja.AclnnError, match="float64"):
                call(np.ones(5))
            assert jax.tree.leaves(call(0.5))[0].dtype == np.float32


@pytest.mark.parametrize(
    ("x", "target", "dtype", "is_weak"),
    [
        (np.float16(1), 2.0, np.float16, False),
        (2.0, np.float16(1), np.float16, False),
        (np.float16(1), np.int32(2), np.float16, False),
        (np.float16(1), True, np.float16, False),
        (np.float16(1), np.float32(2), np.float32, False),
        (np.float16(1), jnp.bfloat16(2), np.float32, False),
        (1.0, 2, np.float32, True),
    ],
)
def test_promotion(x, target, dtype, is_weak):
    result = ja.mse_loss(x, target, "none")
    assert (result.dtype, result.weak_type) == (dtype, is_weak)


def test_weak_types_are_kept():
    weak = jnp.full(3, 0.5)
    results = ja.log_sigmoid(1.0), ja.hardshrink(weak), *ja.foreach_acos([weak]), ja.softmax(weak)
    assert all(y.weak_type for y in results)


def test_weak_float64_arrays_take_the_dtype_of_x():
    with jax.enable_x64():
        weak = jnp.full(2, 1.0)
        assert ja.binary_cross_entropy_with_logits(ones(2), weak, weak).dtype == np.float32


def test_integers_past_int32_are_real_options():
    assert ja.softplus(50.0, 1, 10**10) == 50
    assert ja.foreach_div([6e9], 3 * 10**9) == [2]


def test_a_wrapped_array_is_an_operand_or_an_option():
    class Parameter:
        def __init__(self, value):
            self.value = value

        def __jax_array__(self):
            return jnp.asarray(self.value)

    assert jax.jit(jax.grad(lambda s: ja.leaky_relu(Parameter(-2.0), Parameter(s))))(0.5) == -2


def test_a_class_weight_takes_the_dtype_of_x():
    assert ja.nll_loss2d(np.float16(X), LABELS, np.arange(3)).dtype == np.float16
    assert ja.nll_loss2d(np.float16(X), LABELS, ones(3)).dtype == np.float16


def test_a_traced_option_out_of_range_gives_nan(backend):
    assert np.isnan(jax.jit(ja.softshrink)(ones(2), -1.0)).all()
    assert np.isnan(jax.jit(lambda beta: ja.smooth_l1_loss(X, X, beta=beta))(-1.0))


@pytest.mark.parametrize(("reduction", "expected"), [(0, -LABELS), (1, [-1]), (2, [-40])])
def test_the_nll_primitive_mirrors_its_kernel(reduction, expected, backend):
    out, total = primitives.nll_loss2d_p.bind(
        np.float16(X), LABELS, ones(3, dtype=np.float16), reduction=reduction, ignore_index=-100
    )
    np.testing.assert_array_equal(out, np.float16(expected), strict=True)
    np.testing.assert_array_equal(total, np.float16([40]), strict=True)


def test_a_function_traces_to_its_primitive():
    (equation,) = jax.make_jaxpr(ja.mse_loss)(X, X).eqns
    assert equation.primitive is primitives.mse_loss_p and equation.params["reduction"] == 1


MIRRORS = {
    "aclnnMseLoss": primitives.mse_loss_p,
    "aclnnMseLossOut": primitives.mse_loss_out_p,
    "aclnnNLLLoss2d": primitives.nll_loss2d_p,
    "aclnnLogSigmoid": primitives.log_sigmoid_p,
    "aclnnHardshrink": primitives.hardshrink_p,
    "aclnnSmoothL1Loss": primitives.smooth_l1_loss_p,
}


def verdict_on(case):
    """Our status for the case's inputs, and the first output if there is one."""
    inputs = [
        jax.ShapeDtypeStruct(t["shape"], jnp.dtype(t["dtype"])) for t in case["inputs"].values()
    ]
    options = {name.replace("Index", "_index"): value for name, value in case["attrs"].items()}
    try:
        outputs = jax.eval_shape(lambda *a: MIRRORS[case["kernel"]].bind(*a, **options), *inputs)
    except ja.AclnnError as error:
        return error.status, None
    return "ok", jax.tree.leaves(outputs)[0]


@pytest.mark.skipif(not VENDOR_CASES.exists(), reason="needs the vendor's argument cases")
def test_the_primitives_agree_with_the_vendors_unit_tests():
    cases = [case for case in json.loads(VENDOR_CASES.read_text()) if case["kernel"] in MIRRORS]
    assert len(cases) > 80
    with jax.enable_x64():
        for case in cases:
            status, ours = verdict_on(case)
            given = next(iter(case["outputs"].values()))
            if max(len(tensor["shape"]) for tensor in case["inputs"].values()) > 8:
                assert status == INVALID, case
            elif status == "ok" and case["expect"] != "ok":
                # Then the vendor refused the output that its test supplied.
                assert (ours.shape, ours.dtype) != (tuple(given["shape"]), given["dtype"]), case
            else:
                assert status == case["expect"], case
                if ours is not None and ours.size != 1:
                    assert ours.shape == tuple(given["shape"]), case
