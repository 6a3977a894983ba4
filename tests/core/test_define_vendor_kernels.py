"""`define` on kernels whose backward pass needs constants or a function, or that work in place."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from table import assert_close

import jax_aclnn
from jax_aclnn import Kernel, define
from jax_aclnn.testing import check_operator, emulator

relu = define(
    "relu",
    Kernel("aclnnRelu", "aclTensor* x, out aclTensor* y"),
    lambda x: jax.nn.relu(x),
    backward=Kernel(
        "aclnnThresholdBackward",
        "aclTensor* grad_y, aclTensor* y, aclScalar* threshold = 0, out aclTensor* grad_x",
    ),
    core_rank={"x": 0},
)

leaky_relu = define(
    "my_leaky_relu",
    Kernel("aclnnLeakyRelu", "aclTensor* x, aclScalar* slope, out aclTensor* y"),
    lambda x, slope=0.1: jnp.where(x > 0, x, slope * x),
    backward=Kernel(
        "aclnnLeakyReluBackward",
        """aclTensor* grad_y, aclTensor* x, aclScalar* slope, bool is_result = false,
        out aclTensor* grad_x""",
    ),
)


def normalise(x, shape, weight, bias, eps=1e-5):
    mean, rstd = x.mean(-1, keepdims=True), lax.rsqrt(x.var(-1, keepdims=True) + eps)
    return (x - mean) * rstd * weight + bias, mean, rstd


layer_norm = define(
    "my_layer_norm",
    Kernel(
        "aclnnLayerNorm",
        """aclTensor* x, aclIntArray* shape, aclTensor* weight, aclTensor* bias, double eps,
        out aclTensor* y, out aclTensor* mean, out aclTensor* rstd""",
    ),
    normalise,
    backward=Kernel(
        "aclnnLayerNormBackward",
        """aclTensor* grad_y, aclTensor* x, aclIntArray* shape, aclTensor* mean, aclTensor* rstd,
        aclTensor* weight, aclTensor* bias, aclBoolArray* mask = {true, true, true},
        out aclTensor* grad_x, out aclTensor* grad_weight, out aclTensor* grad_bias""",
    ),
    core_rank={"x": 1},
    axes={"shape": None},
)

GEOMETRY = """aclIntArray* stride, aclIntArray* padding = [1, 1], aclIntArray* dilation = [1, 1],
    bool transposed = false, aclIntArray* output_padding = [0, 0]"""
convolve = define(
    "convolve",
    Kernel(
        "aclnnConvolution",
        f"""aclTensor* x, aclTensor* weight, aclTensor* bias = null, {GEOMETRY}, int64_t groups = 1,
        out aclTensor* y, int8_t math_type = 0""",
    ),
    lambda x, weight, stride: lax.conv(x, weight, stride, [(1, 1)] * 2),
    backward=Kernel(
        "aclnnConvolutionBackward",
        f"""aclTensor* grad_y, aclTensor* x, aclTensor* weight, aclIntArray* bias_sizes = null,
        {GEOMETRY}, int groups, aclBoolArray* mask = [true, true, false], int8_t math_type,
        out aclTensor* grad_x, out aclTensor* grad_weight, out aclTensor* grad_bias = nullptr""",
    ),
)

sum_rows = define(
    "sum_rows",
    Kernel(
        "aclnnEmbeddingDenseBackward",
        """aclTensor* rows, aclTensor* indices, uint64_t count,
        uint64_t padding = 18446744073709551615, bool scales = false, out aclTensor* table""",
    ),
    lambda rows, indices, count: jnp.zeros((count, rows.shape[-1])).at[indices].add(rows),
)
embed = define(
    "embed",
    Kernel("aclnnEmbedding", "aclTensor* table, aclTensor* indices, out aclTensor* y"),
    lambda table, indices: table[indices],
    backward=lambda grad_y, table, indices: {"table": sum_rows(grad_y, indices, len(table))},
)

MATMUL = Kernel("aclnnMatmul", "aclTensor* a, aclTensor* b, out aclTensor* y, int8_t math_type = 0")
matmul = define(
    "matmul",
    MATMUL,
    lambda a, b: a @ b,
    backward=lambda grad_y, a, b: (matmul(grad_y, b.T), matmul(a.T, grad_y)),
)

ADD_INTO = Kernel("aclnnInplaceAdd", "inout aclTensor* x, aclTensor* other, aclScalar* alpha = 2")


def add_twice(x, other):
    return x + 2 * other


add_into = define("add_into", ADD_INTO, add_twice, core_rank={"x": 0, "other": 0})


def normal(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape).astype(np.float32)


CASES = {
    "ThresholdBackward": (relu, normal(2, 3)),
    "LeakyReluBackward": (leaky_relu, normal(2, 3)),
    "LayerNormBackward": (lambda x, w: layer_norm(x, [4], w, w)[0], normal(3, 4), normal(4)),
    "ConvolutionBackward": (
        lambda x, weight: convolve(x, weight, (2, 1)),
        normal(1, 2, 4, 4),
        normal(3, 2, 3, 3),
    ),
    "EmbeddingDenseBackward": (lambda table: embed(table, np.int32([2, 0, 2])), normal(4, 3)),
    "Matmul": (matmul, normal(2, 3), normal(3, 4)),
    "InplaceAdd": (add_into, normal(2, 3), normal(3, 2).T),
}


@pytest.mark.parametrize("kernel", CASES)
def test_the_gradient_takes_the_vendors_kernels(kernel, on_emulator):
    function, *args = CASES[kernel]
    run = jax.jit(jax.value_and_grad(lambda args: (function(*args) ** 2).sum()))
    with jax_aclnn.backend("xla"):
        expected = run(args)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-5), run(args), expected)
    launched = [launch.kernel for launch in emulator.launches()]
    assert launched[-1] == f"aclnn{kernel}"
    assert len(launched) == {"Matmul": 3, "InplaceAdd": 1}.get(kernel, 2)
    with jax_aclnn.backend("auto"):
        assert set(launched) <= {each.kernel for each in jax_aclnn.explain(run, args).launches}


@pytest.mark.long
@pytest.mark.parametrize("kernel", CASES)
def test_every_transformation(kernel):
    check_operator(*CASES[kernel], tolerance=1e-4)


def test_a_kernel_that_works_in_place_leaves_its_argument_alone(on_emulator):
    x = jnp.arange(3.0)
    results = jax.jit(lambda x: (add_into(x, x), x + 0, add_into(x, 1 + x)))(x)
    np.testing.assert_array_equal([*results, x], [3 * x, x, 3 * x + 2, np.arange(3)])


def test_in_place_on_a_donated_argument_needs_no_memory():
    x = jax.ShapeDtypeStruct((1000,), jnp.float32)
    assert jax_aclnn.explain(jax.jit(add_into, donate_argnums=0), x, x).peak_bytes == 8000


def test_pickling(on_emulator):
    assert pickle.loads(pickle.dumps(relu)) is relu
    local = define("add_into", ADD_INTO, add_twice)
    assert pickle.loads(pickle.dumps(local))(jnp.ones(1), jnp.ones(1)) == 3
    assert emulator.launches()[-1].kernel == "aclnnInplaceAdd"


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ("aclTensor* x, bool flag = maybe, out aclTensor* y", "cannot read 'maybe'"),
        ("aclTensor* x, int8_t n = 300, out aclTensor* y", "between -128 and 127"),
        ("aclTensor* x, aclTensor* z = 1, out aclTensor* y", "only constant for the tensor"),
        ("aclTensor* x, inout double y", "must be an aclTensor"),
    ],
)
def test_a_bad_declaration(parameters, message):
    with pytest.raises(ValueError, match=message):
        define("f", Kernel("aclnnRelu", parameters), lambda x: x)


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda dy: dy, "nothing connects to the parameter 'dy'"),
        (lambda grad_y: (grad_y,) * 3, "must return the gradients of a, b"),
        (lambda grad_y: [grad_y] * 3, "must return the gradients of a, b"),
        (lambda grad_y: grad_y, r"the shape \(2, 4\) for the gradient of a"),
    ],
)
def test_a_bad_backward_function(backward, message, on_emulator):
    with pytest.raises((TypeError, ValueError), match=message):
        function = define("f", MATMUL, lambda a, b: a @ b, backward=backward)
        jax.grad(lambda a: function(a, normal(3, 4)).sum())(normal(2, 3))


def test_a_backward_function_may_return_a_list(on_emulator):
    function = define(
        "f", MATMUL, lambda a, b: a @ b, backward=lambda grad_y, a, b: [grad_y @ b.T, a.T @ grad_y]
    )
    a, b, ones = normal(2, 3), normal(3, 4), np.ones((2, 4))
    gradients = jax.jit(jax.grad(lambda a, b: function(a, b).sum(), (0, 1)))(a, b)
    assert_close(gradients, (ones @ b.T, a.T @ ones))


def test_a_list_is_one_gradient_if_the_first_input_is_a_list(on_emulator):
    kernel = Kernel("aclnnCat", "aclTensorList* xs, int64_t axis = 0, out aclTensor* y")
    join = define(
        "f", kernel, lambda xs: jnp.concatenate(xs), backward=lambda grad_y: jnp.split(grad_y, 2)
    )
    gradients = jax.jit(jax.grad(lambda xs: join(xs) @ np.float32([2, 3])))([normal(1)] * 2)
    assert_close(gradients, [np.array([2]), np.array([3])])


def test_a_reference_must_keep_the_type_of_what_is_updated_in_place():
    with pytest.raises(TypeError, match="x is updated in place"):
        define("f", ADD_INTO, add_twice)(normal(3), normal(2, 3))


def test_a_stored_convolution_gets_its_format_though_no_attribute_has_it(on_emulator):
    x, weight = normal(1, 2, 4, 4), normal(3, 2, 3, 3)
    checks = jax_aclnn.export_safety_checks()
    export = jax.export.export(jax.jit(lambda x, w: convolve(x, w, (1, 1))), disabled_checks=checks)
    loaded = jax.export.deserialize(export(x, weight).serialize())
    assert "NCHW" not in loaded.mlir_module()
    expected = lax.conv(x, weight, (1, 1), [(1, 1)] * 2)
    np.testing.assert_allclose(loaded.call(x, weight), expected, 1e-4, 1e-5)
    assert [launch.kernel for launch in emulator.launches()] == ["aclnnConvolution"]
