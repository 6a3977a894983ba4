"""The jnp lowering's error in ulp against float64. `make accuracy` sweeps every float32."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jax_aclnn
from jax_aclnn._numerics import coefficients

pytestmark = pytest.mark.optimised

TOOLS = Path(__file__).parents[2] / "tools"
tool = SimpleNamespace(**runpy.run_path(str(TOOLS / "accuracy.py")))

SPECIAL = np.float32([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1 - 2**-24, 1 + 2**-23])
SAMPLE = np.concatenate([next(tool.every_float32(4093)), SPECIAL])


@pytest.fixture(autouse=True)
def on_xla():
    with jax_aclnn.backend("xla"):
        yield


@pytest.mark.parametrize("name", tool.SUBJECTS)
def test_a_float32_sample_meets_the_target(name):
    function, exact, target = tool.SUBJECTS[name]
    assert tool.worst_error(function, exact, [SAMPLE]).ulp <= target


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("name", tool.SUBJECTS)
def test_every_half_precision_input_meets_the_target(name, dtype):
    function, exact, _ = tool.SUBJECTS[name]
    assert tool.worst_error(function, exact, tool.every_half(dtype)).ulp <= 0.51


def foreach(name):
    return lambda x: getattr(jax_aclnn, f"foreach_{name}")([x])[0]


def softplus(x):
    return np.logaddexp(0, x)


def gelu_tanh(x):
    return x * special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3))


# Each function, its reference, the largest |x| to try and the error allowed. Where an exponential
# of x^2 or x^3 is involved, rounding that argument already costs about as many ulp as it is large.
OWN_FORMULAS = {
    "sigmoid": (jax_aclnn.sigmoid, special.expit, np.inf, 3),
    "sigmoid'": (
        tool.slope_of(jax_aclnn.sigmoid),
        lambda x: special.expit(x) * special.expit(-x),
        np.inf,
        4,
    ),
    "softplus": (jax_aclnn.softplus, softplus, np.inf, 2),
    "elu": (jax_aclnn.elu, lambda x: np.where(x > 0, x, np.expm1(x)), np.inf, 2),
    "elu'": (tool.slope_of(jax_aclnn.elu), lambda x: np.exp(np.minimum(x, 0)), np.inf, 2),
    "huber_loss": (
        lambda x: jax_aclnn.huber_loss(x, 0.0, "none", 2.5),
        lambda x: special.huber(2.5, x),
        np.inf,
        2,
    ),
    "silu": (jax_aclnn.silu, lambda x: x * special.expit(x), 87, 4),
    "mish": (jax_aclnn.mish, lambda x: x * np.tanh(softplus(x)), 87, 5),
    "gelu": (jax_aclnn.gelu, lambda x: x * special.ndtr(x), 3, 10),
    "gelu's tail": (jax_aclnn.gelu, lambda x: x * special.ndtr(x), 12, 80),
    "gelu[tanh]": (lambda x: jax_aclnn.gelu(x, "tanh"), gelu_tanh, 3, 16),
    "erfc": (foreach("erfc"), special.erfc, 2, 10),
    "erfc's tail": (foreach("erfc"), special.erfc, 9, 80),
    "asin": (foreach("asin"), np.arcsin, np.inf, 3),
    "atan": (foreach("atan"), np.arctan, np.inf, 2),
    "expm1": (foreach("expm1"), np.expm1, np.inf, 2),
    "sinh": (foreach("sinh"), np.sinh, np.inf, 2),
    "cosh": (foreach("cosh"), np.cosh, np.inf, 2),
    "sin": (foreach("sin"), np.sin, np.inf, 3),
    "cos": (foreach("cos"), np.cos, np.inf, 3),
    "tan": (foreach("tan"), np.tan, np.inf, 5),
}


@pytest.mark.parametrize("name", OWN_FORMULAS)
def test_the_other_formulas_stay_within_a_few_ulp(name):
    function, exact, reach, allowed = OWN_FORMULAS[name]
    with np.errstate(invalid="ignore"):
        x = np.where((abs(SAMPLE) > reach) | (abs(SAMPLE) < 1e-36), np.float32(0), SAMPLE)
    assert tool.worst_error(function, exact, [x]).ulp <= allowed


@pytest.mark.parametrize("shape", [(10**8,), (10**4, 10**4)])
def test_a_mean_of_100_million_equal_elements_does_not_drift(shape):
    mean = jax_aclnn.l1_loss(jnp.full(shape, 0.1, jnp.float32), 0.0)
    assert abs(float(mean) / float(np.float32(0.1)) - 1) < 1e-6


def test_the_measure_counts_ulp_and_wrong_special_values():
    exact = np.array([1.5, 3.0, np.nan, 1.0, np.inf, 1e39, 1e-40, 1e-30])
    result = np.float32([1.5 + 2**-22, 3.0, np.nan, np.nan, 3e38, np.inf, 0, 0])
    with np.errstate(all="ignore"):
        errors = tool.errors_in_ulp(result, exact)
    assert errors[:-1].tolist() == [2, 0, 0, np.inf, np.inf, 0, 0]
    assert errors[-1] > 1e6


@pytest.mark.parametrize("name", ["EXP", "LOG1P", "ACOS"])
def test_the_script_derives_the_coefficients(name):
    script = runpy.run_path(str(TOOLS / "coefficients.py"))
    fit = script["FITS"][name]
    derived, _ = script["derive"](fit)
    # Another LAPACK may round a coefficient the other way, so compare the polynomials.
    points = np.linspace(fit.low, fit.high, 50)
    values = [np.polyval(np.float64(c[::-1]), points) for c in (derived, vars(coefficients)[name])]
    np.testing.assert_allclose(*values, rtol=0, atol=1e-7)
