"""`define`, on aclnnRmsNorm and on a custom kernel library that the tests build."""

import contextlib
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding
from table import assert_close

import jax_aclnn
from jax_aclnn import Kernel, define
from jax_aclnn._core.samples import Draw
from jax_aclnn._native import library
from jax_aclnn.testing import check_operator, emulator

RMS_NORM = Kernel(
    "aclnnRmsNorm",
    "aclTensor* x, aclTensor* gamma, double epsilon, out aclTensor* y, out aclTensor* rstd",
)
RMS_NORM_GRAD = Kernel(
    "aclnnRmsNormGrad",
    "aclTensor* grad_y, aclTensor* x, aclTensor* rstd, aclTensor* gamma, "
    "out aclTensor* grad_x, out(float32) aclTensor* grad_gamma",
)
SILU = Kernel("aclnnSilu", "aclTensor* x, out aclTensor* y")


def rms_norm_reference(x, gamma, epsilon=1e-6):
    wide = x.astype(jnp.float32)
    rstd = jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + epsilon)
    return (wide * rstd * gamma).astype(x.dtype), rstd


rms_norm = define(
    "rms_norm", RMS_NORM, rms_norm_reference, backward=RMS_NORM_GRAD, core_rank={"x": 1}
)


def launched():
    return [launch.kernel for launch in emulator.launches()]


def rms_norm_arguments(dtype=np.float32):
    draw = Draw(dtype=dtype)
    return draw.floats(), draw.floats(0.5, 2, (6,))


def test_rms_norm_against_numpy(backend):
    x, gamma = rms_norm_arguments()
    rstd = 1 / np.sqrt((np.float64(x) ** 2).mean(-1, keepdims=True) + 0.5)
    assert_close(rms_norm(x, gamma, epsilon=0.5), (x * rstd * gamma, rstd))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_rms_norm_passes_the_generic_checks(dtype):
    check_operator(lambda *args: rms_norm(*args)[0], *rms_norm_arguments(dtype))
    assert set(launched()) == {"aclnnRmsNorm", "aclnnRmsNormGrad"}


def test_a_gradient_that_the_backward_kernel_cannot_take_comes_from_the_reference(on_emulator):
    x, gamma = rms_norm_arguments()
    actual, expected = (
        jax.jit(jax.grad(lambda x, f=f: sum(y.sum() for y in f(x, gamma))))(x)
        for f in (rms_norm, rms_norm_reference)
    )
    assert_close(actual, expected)


def test_vmap_over_rows_is_one_launch(on_emulator):
    x, gamma = rms_norm_arguments()
    jax.block_until_ready(jax.vmap(rms_norm, (0, None))(np.stack([x] * 5), gamma))
    assert launched() == ["aclnnRmsNorm"]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def test_rows_may_be_sharded(kind, on_emulator):
    x, gamma = rms_norm_arguments()
    mesh = jax.make_mesh((4,), ("rows",), (kind,), devices=jax.devices("cpu"))
    sharded = jax.device_put(x, NamedSharding(mesh, P("rows")))
    with jax.set_mesh(mesh):
        compiled = jax.jit(rms_norm).lower(sharded, gamma).compile()
        actual = compiled(sharded, gamma)
        backward = jax.jit(jax.grad(lambda *a: rms_norm(*a)[0].sum(), (0, 1)))
        backward = backward.lower(sharded, gamma).compile()
        gradients = backward(sharded, gamma)
    assert "all-gather" not in compiled.as_text() + backward.as_text()
    assert_close(actual, rms_norm_reference(x, gamma))
    assert_close(gradients, jax.grad(lambda *a: rms_norm_reference(*a)[0].sum(), (0, 1))(x, gamma))


def test_it_lowers_for_npu():
    loss = jax.jit(jax.grad(lambda *args: rms_norm(*args)[0].sum()))
    text = loss.trace(*rms_norm_arguments()).lower(lowering_platforms=("npu",)).as_text()
    assert "custom_call @jax_aclnn.v1.aclnnRmsNormGrad" in text


def test_check_operator_catches_a_wrong_reference_and_a_wrong_backward_kernel():
    with pytest.raises(AssertionError, match="checking: values"):
        check_operator(define("wrong", SILU, lambda x: jax.nn.gelu(x)), Draw().floats())
    mish = Kernel("aclnnMishBackward", "aclTensor* grad_y, aclTensor* x, out aclTensor* grad_x")
    with pytest.raises(AssertionError, match="checking: reverse mode"):
        silu = define("wrong", SILU, lambda x: jax.nn.silu(x), backward=mish)
        check_operator(silu, Draw().floats())
    with pytest.raises(AssertionError, match="no kernel ran"):
        check_operator(jax.nn.silu, Draw().floats())


CUSTOM_PROGRAM = """
import jax, jax.numpy as jnp, numpy as np, jax_aclnn
from jax_aclnn import Kernel, define
from jax_aclnn.testing import check_operator, emulator

def reference(x, bias, extras, scalar, scalars, ints, bools, i64, flag, f64, f32, text, i8, i32,
              plain, dtype, u64):
    y = x * scalar + sum(extras) + (0 if bias is None else bias)
    code = {"bfloat16": 27}[jnp.dtype(dtype).name]
    seen = [sum(scalars), sum(ints), sum(bools), i64, flag, f64, f32, len(text), i8, i32, plain]
    return y, jnp.asarray(np.float32([*seen, code, u64]))

everything = define("everything", Kernel("aclnnTestEverything", '''
    const aclTensor* x, const aclTensor* bias, const aclTensorList* extras, const aclScalar* scalar,
    const aclScalarList* scalars, const aclIntArray* ints, const aclBoolArray* bools, int64_t i64,
    bool flag, double f64, float f32, char* text, int8_t i8, int32_t i32, int plain,
    aclDataType dtype, uint64_t u64, out aclTensor* y, out aclTensor* seen'''), reference)
x = jnp.arange(6.0).reshape(2, 3)
rest = [1.5, 2], [3, -40], [True, True, False], -2**40, True, 0.25, -0.5, "a b%+", -7, -9, 11
rest += jnp.bfloat16, 2**63
for bias in (None, x + 1):
    results = {}
    for name in ("xla", "emulator"):
        with jax_aclnn.backend(name):
            results[name] = jax.jit(lambda s: everything(x, bias, [x, -x * x], s, *rest))(2.5)
    jax.tree.map(np.testing.assert_array_equal, results["emulator"], results["xla"])
check_operator(lambda x, extra: everything(x, None, [extra], 2.5, *rest), x, x * x)

cube = define(
    "cube",
    Kernel("aclnnTestScaledCube", "aclTensor* x, double scale, out aclTensor* y"),
    lambda x, scale=2.0: scale * x**3,
    backward=Kernel(
        "aclnnTestScaledCubeBackward",
        "aclTensor* grad_y, aclTensor* x, double scale, out aclTensor* grad_x",
    ),
    core_rank={"x": 0},
)
check_operator(cube, x, scale=0.5)
with jax_aclnn.backend("emulator"):
    print(jax.grad(cube)(2.0), emulator.launches()[-1].kernel)
"""


def test_a_custom_package_with_every_parameter_type(tmp_path, run_python):
    tests, folder = Path(__file__).parent, tmp_path / "op_api/lib"
    folder.mkdir(parents=True)
    flags = ["-std=c++17", "-shared", "-fPIC", f"-I{tests.parents[1] / 'lowering'}"]
    native = library.path("emulator").parent
    linking = [f"-L{native}", "-ljax_aclnn_emulator", f"-Wl,-rpath,{native}"]
    source, output = tests / "custom_kernels.cc", folder / "libcust_opapi.so"
    subprocess.run(["g++", *flags, source, *linking, "-o", output], check=True)
    printed = run_python(CUSTOM_PROGRAM, ASCEND_CUSTOM_OPP_PATH=str(tmp_path))
    assert printed.split() == ["24.0", "aclnnTestScaledCubeBackward"]


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("aclnnSiluGetWorkspaceSize", "out aclTensor* y", "without 'GetWorkspaceSize'"),
        ("Silu", "out aclTensor* y", "starts with 'aclnn'"),
        ("aclnnSilu", "".join(f"int n{i}, " for i in range(62)) + "out aclTensor* y", "most is 62"),
        ("aclnnSilu", "aclTensor*, out aclTensor* y", "cannot read the parameter"),
        ("aclnnSilu", "Tensor* x, out aclTensor* y", r"the type Tensor\*; known are"),
        ("aclnnSilu", "aclTensor* x, aclTensor* y", "no parameter is marked"),
        ("aclnnSilu", "aclTensor* x, out aclTensor* x", "more than one"),
        ("aclnnSilu", "aclTensor* x, out double y", "must be an aclTensor"),
        ("aclnnSilu", "aclTensor* x, out(real) aclTensor* y", "unknown dtype"),
        ("aclnnSilu", "out aclTensor* y, uint64_t* workspaceSize", "leave out"),
    ],
)
def test_a_mistake_in_a_kernel(name, parameters, message):
    with pytest.raises(ValueError, match=message):
        Kernel(name, parameters)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "rms norm"}, "identifier"),
        ({"kernel": "aclnnRmsNorm"}, "must be a jax_aclnn.Kernel"),
        ({"reference": None}, "must be a jnp function"),
        ({"reference": lambda x, weight, epsilon: x}, "by name: x, gamma, epsilon"),
        ({"reference": lambda x, gamma, epsilon=0: x}, "tuple of y, rstd"),
        ({"reference": lambda x, gamma, epsilon=0: (x, 1.0)}, "float for rstd"),
        ({"backward": Kernel("aclnnSilu", "aclTensor* dy, out aclTensor* grad_x")}, "'dy'"),
        ({"core_rank": {"input": 1}}, "core_rank has 'input'"),
        ({"core_rank": {"x": 3}}, "needs that many"),
        ({"reference": lambda x, gamma, epsilon=0: (x, gamma), "core_rank": {"x": 1}}, "leading"),
        ({"axes": {"epsilon": "x"}}, "axes has 'epsilon'"),
        ({"dtypes": []}, "at least one dtype"),
        ({"dtypes": [jnp.float16]}, "x has dtype float32, but must be float16"),
    ],
)
def test_a_mistake_in_a_definition(changes, message):
    definition = {"name": "rms_norm", "kernel": RMS_NORM, "reference": rms_norm_reference}
    with pytest.raises((TypeError, ValueError), match=message):
        define(**definition | changes)(*rms_norm_arguments())


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ("aclTensor* x, double beta", "declared with 3 parameters"),
        ("aclTensorList* x", "wrong type"),
    ],
)
def test_a_declaration_that_differs_from_the_prototype_never_reaches_c(
    parameters, message, on_emulator
):
    kernel, x = Kernel("aclnnSilu", f"{parameters}, out aclTensor* y"), jnp.ones(2)
    with pytest.raises(TypeError, match=message):
        if "beta" in parameters:
            define("silu", kernel, lambda x, beta: x)(x, 1.0)
        else:
            define("silu", kernel, lambda x: x[0])([x])


def test_a_header_is_checked_too(tmp_path, monkeypatch):
    header = tmp_path / "op_api/include/aclnn_mine.h"
    header.parent.mkdir(parents=True)
    header.write_text(
        "aclnnStatus aclnnMineGetWorkspaceSize(const aclTensor *x, /* a, b */ float scale,\n"
        "    aclTensor *y, uint64_t *size, aclOpExecutor **executor);"
    )
    monkeypatch.setenv("ASCEND_CUSTOM_OPP_PATH", str(tmp_path))

    def lower(c_type):
        kernel = Kernel("aclnnMine", f"aclTensor* x, {c_type} scale, out aclTensor* y")
        mine = define("mine", kernel, lambda x, scale=2.0: x * scale)
        return jax.jit(mine).trace(jnp.ones(2)).lower(lowering_platforms=("npu",)).as_text()

    assert "aclnnMine" in lower("float")
    with pytest.raises(TypeError, match="'scale' is declared with the wrong type; it is float"):
        lower("double")


def test_bad_arguments():
    x, gamma = rms_norm_arguments()
    with pytest.raises(jax_aclnn.AclnnError, match="epsilon is 'small', but it needs a real"):
        rms_norm(x, gamma, "small")
    with pytest.raises(jax_aclnn.AclnnError, match="static_argnames"):
        jax.jit(rms_norm)(x, gamma, 1e-3)


@pytest.mark.parametrize("transform", [jax.jit, jax.grad])
def test_a_reference_cannot_close_over_a_traced_value(transform):
    kernel = Kernel("aclnnSilu", "aclTensor* x, out aclTensor* y")
    with pytest.raises(TypeError, match="closes over a traced value"):
        transform(lambda scale: define("scaled", kernel, lambda x: x * scale)(1.0))(2.0)


def test_a_scalar_means_the_same_however_it_arrives():
    kernel = Kernel("aclnnLeakyRelu", "aclTensor* x, aclScalar* slope, out aclTensor* y")
    scale = define("scale", kernel, lambda x, slope: x * slope)
    assert [scale(jnp.arange(2), slope).dtype for slope in (2, 2.0)] == [np.int32, np.float32]
    for function in (scale, jax.jit(scale)):
        assert function(np.float16([1]), jnp.float32(0.5)).dtype == np.float16


SOFTMAX = Kernel("aclnnSoftmax", "aclTensor* x, int64_t dim, out aclTensor* y")
SOFTMAX_BACKWARD = Kernel(
    "aclnnSoftmaxBackward", "aclTensor* grad_y, aclTensor* y, int64_t dim, out aclTensor* grad_x"
)


def defined_softmax(axes, core=1):
    return define(
        "softmax",
        SOFTMAX,
        lambda x, dim: jax.nn.softmax(x, dim),
        backward=SOFTMAX_BACKWARD,
        core_rank={"x": core},
        axes=axes,
    )


def with_gradient(function, dim):
    return lambda x: (function(x, dim), jax.grad(lambda x: (function(x, dim) ** 2).sum())(x))


@pytest.mark.parametrize(
    ("axes", "core", "shape", "dim", "launches"),
    [
        ({"dim": "x"}, 1, (3,), 0, 1),
        ({"dim": "x"}, 1, (2, 2, 3), 2, 1),
        ({"dim": "x"}, 2, (2, 2, 3), -2, 1),
        ({"dim": "x"}, 1, (2, 3), 0, 5),
        (None, 1, (3,), 0, 5),
        (None, 1, (2, 2, 3), 1, 5),
        (None, 1, (2, 3), -2, 5),
        ({}, 1, (2, 3), -1, 1),
    ],
)
def test_an_axis_parameter_under_vmap(axes, core, shape, dim, launches, on_emulator):
    softmax, x = defined_softmax(axes, core), Draw((5, *shape)).floats()
    jax.block_until_ready(jax.vmap(lambda row: softmax(row, dim))(x))
    assert launched() == ["aclnnSoftmax"] * launches
    actual, expected = (
        jax.jit(jax.vmap(with_gradient(f, dim)))(x) for f in (softmax, jax.nn.softmax)
    )
    assert_close(actual, expected)


@pytest.mark.parametrize("axes", [None, {"dim": "x"}])
@pytest.mark.parametrize("dim", [0, 1, 2, -1, -2])
def test_an_axis_parameter_under_sharding(axes, dim, on_emulator):
    x = Draw((4, 2, 3)).floats()
    mesh = jax.make_mesh((4,), ("rows",), (AxisType.Auto,), devices=jax.devices("cpu"))
    sharded = jax.device_put(x, NamedSharding(mesh, P("rows")))
    compiled = jax.jit(with_gradient(defined_softmax(axes), dim)).lower(sharded).compile()
    assert_close(compiled(sharded), jax.jit(with_gradient(jax.nn.softmax, dim))(x))
    if dim == -1 or (axes and dim == 2):
        assert "all-gather" not in compiled.as_text()


def test_an_integer_that_is_marked_as_no_axis_allows_one_launch(on_emulator):
    kernel = Kernel("aclnnGeluV2", "aclTensor* x, int64_t form, out aclTensor* y")
    gelu = define(
        "gelu", kernel, lambda x, form=1: jax.nn.gelu(x), core_rank={"x": 0}, axes={"form": None}
    )
    x = Draw().floats()
    assert_close(jax.vmap(gelu)(x), jax.nn.gelu(x))
    assert launched() == ["aclnnGeluV2"]


def test_the_backward_kernel_takes_the_saved_outputs_under_scan(on_emulator):
    def loss(x, gamma):
        return jax.lax.scan(lambda x, _: (rms_norm(x, gamma)[0], None), x, length=3)[0].sum()

    jax.block_until_ready(jax.jit(jax.grad(loss))(*rms_norm_arguments()))
    assert launched() == ["aclnnRmsNorm"] * 3 + ["aclnnRmsNormGrad"] * 3


@pytest.mark.parametrize(
    ("kernel", "parameters", "message"),
    [
        ("aclnnSilu", "out aclTensor* y, aclTensor* x", "'y' has the wrong role.*remove its `out`"),
        (
            "aclnnSiluBackward",
            "aclTensor* x, out aclTensor* y, out aclTensor* z",
            "'y' has the wrong",
        ),
        (
            "aclnnSilo",
            "aclTensor* x, out aclTensor* y",
            "no kernel aclnnSilo. Did you mean aclnnSilu",
        ),
    ],
)
def test_a_wrong_role_or_name_never_reaches_the_emulator(kernel, parameters, message, on_emulator):
    function = define(
        "wrong", Kernel(kernel, parameters), lambda x: (x, x) if "z" in parameters else x
    )
    with pytest.raises((TypeError, ValueError), match=message):
        function(jnp.ones(2))
    assert launched() == []


@pytest.mark.parametrize(
    ("real", "declared", "is_right"),
    [
        (None, "in out", True),
        (None, "out in", False),
        ("const const", "in out", True),
        ("const const", "out in", False),
        ("const const plain", "in out out", False),
        ("const plain plain", "in in out", True),
        ("const plain plain", "in out in", False),
        ("plain const", "out in", True),
    ],
)
def test_roles_are_checked_without_the_emulator(real, declared, is_right, tmp_path, monkeypatch):
    if real:
        header = tmp_path / "op_api/include/aclnn_mine.h"
        header.parent.mkdir(parents=True)
        tensors = "".join(f"{c.replace('plain', '')} aclTensor *t, " for c in real.split())
        header.write_text(f"aclnnStatus aclnnMineGetWorkspaceSize({tensors}uint64_t *s, void **e);")
        monkeypatch.setenv("ASCEND_CUSTOM_OPP_PATH", str(tmp_path))
    roles, inputs = declared.split(), iter("ab")
    parameters = [
        f"out aclTensor* y{i}" if role == "out" else f"aclTensor* {next(inputs)}"
        for i, role in enumerate(roles)
    ]
    reference = (
        (lambda a, b=0: a)
        if roles.count("in") == 2
        else lambda a: (a, a) if roles.count("out") == 2 else a
    )
    traced = jax.jit(define("mine", Kernel("aclnnMine", ", ".join(parameters)), reference)).trace(
        *[jnp.ones(2)] * roles.count("in")
    )
    with contextlib.nullcontext() if is_right else pytest.raises(TypeError, match="wrong role"):
        assert "aclnnMine" in traced.lower(lowering_platforms=("npu",)).as_text()


def test_chips_are_one_string():
    with pytest.raises(
        TypeError, match=r"chips is \['A2'\], but must be one string, such as 'A2 A3'"
    ):
        Kernel("aclnnSilu", "aclTensor* x, out aclTensor* y", ["A2"])
