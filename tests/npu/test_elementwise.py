"""Elementwise operations, comparisons and conversions, on every dtype."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from against_cpu import (
    BOOL,
    DTYPES,
    FLOATS,
    INTEGERS,
    array,
    assert_same,
    check,
    dtypes,
    edge_values,
    on_cpu,
    on_npu,
    shapes,
    with_edges,
)
from hypothesis import given, strategies as st
from jax import lax
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

import jax_aclnn
from jax_aclnn._npu.ir.constants import MOST_FOLDED

pytestmark = pytest.mark.usefixtures("x64")

COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge", "max", "min"]
LOGIC = ["bitwise_and", "bitwise_or", "bitwise_xor"]
ARITHMETIC = ["add", "sub", "mul", "div", "rem"]
SHIFTS = ["shift_left", "shift_right_logical", "shift_right_arithmetic"]
FUNCTIONS = [
    "exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "cbrt", "sin", "cos", "tan", "asin", "acos",
    "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "logistic", "square",
]  # fmt: skip


def each_of(names):
    return lambda *args: {name: getattr(lax, name)(*args) for name in names}


def all_pairs(dtype):
    return np.meshgrid(*[edge_values(dtype)] * 2)


def lowered_to(operation):
    """For what StableHLO has and JAX never writes."""
    primitive = Primitive(operation.__name__)
    primitive.def_abstract_eval(lambda x, *others: x)
    mlir.register_lowering(primitive, lambda ctx, *operands: [operation(*operands)])
    return primitive.bind


def integer_operations(x, y):
    results = each_of(COMPARISONS + LOGIC + ARITHMETIC + SHIFTS)(x, y)
    unary = ["neg", "sign", "bitwise_not"] + ["abs"] * (x.dtype.kind == "i")
    return results | each_of(unary)(x) | {"clamp": lax.clamp(y, x, y + y)}


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers(dtype):
    check(integer_operations, *all_pairs(dtype))
    check(integer_operations, *(array((500,), dtype, seed) for seed in (1, 2)))
    values = np.concatenate([edge_values(dtype), array((200,), dtype)])
    check(each_of(["population_count", "clz"]), values)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32], ids=str)
def test_integer_powers(dtype):
    x, exponent = np.meshgrid(*[np.arange(-3, 12).astype(dtype)] * 2)
    expected = np.power(x, np.maximum(exponent, 0))
    expected = np.where(exponent < 0, np.where(abs(x) == 1, x ** (exponent % 2), 0), expected)
    assert_same(on_npu(lowered_to(stablehlo.power), x, exponent), expected.astype(dtype))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@pytest.mark.long
def test_shifts_by_a_constant_and_division_by_one(dtype):
    def shifted(x):
        bits = 8 * dtype.itemsize
        counts = [0, 1, bits // 2, bits - 1, bits, 32, np.iinfo(dtype).max]
        return [each_of([*SHIFTS, "div", "rem"])(x, np.array(n, dtype)) for n in counts]

    check(shifted, edge_values(dtype))


def test_shifts_of_32_bits_avoid_the_ai_cpu():
    x = jax.ShapeDtypeStruct((9,), np.uint32)
    kernels = {launch.kernel for launch in jax_aclnn.explain(each_of(SHIFTS), x, x).launches}
    assert "aclnnMul" in kernels and "aclnnRightShift" not in kernels


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@pytest.mark.long
def test_integers_that_the_host_computes(dtype):
    """A loop's counter, and what follows from it, never goes through a kernel."""
    others = [*edge_values(dtype)[[0, -1]].tolist(), 3]

    def step(x, _):
        results = [integer_operations(x, np.array(y, dtype)) for y in others]
        converted = [x.astype(other) for other in DTYPES]
        return x * np.array(77, dtype) - np.array(5, dtype), (results, converted)

    run = functools.partial(lax.scan, step, np.array(0, dtype), length=14)
    assert_same(on_npu(run), on_cpu(run))


def test_bools():
    check(lambda x, y: (each_of(COMPARISONS + LOGIC)(x, y), ~x), *all_pairs(BOOL))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_exact_operations_on_floats(dtype):
    def operations(x, y):
        results = each_of([*COMPARISONS, "add", "sub", "mul", "rem", "nextafter"])(x, y)
        results |= each_of(["neg", "abs", "sign", "floor", "ceil", "is_finite"])(x)
        results |= {str(method): lax.round(x, method) for method in lax.RoundingMethod}
        return results | {"clamp": lax.clamp(-abs(y), x, abs(y))}

    check(operations, *all_pairs(dtype))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_sign_of_zero(dtype):
    def signs(x):
        results = [-x, abs(x), jnp.sign(x), jnp.ceil(x), lax.round(x), x * 1, x + 0, x - 0]
        return list(map(jnp.signbit, results))

    x = np.array([0.0, -0.0, -0.25], dtype)
    expected = [-x, abs(x), x, np.ceil(x), x, x, np.array([0, 0, -1]), x]
    assert_same(on_npu(signs, x), [np.signbit(y.astype(np.float32)) for y in expected])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_functions(dtype):
    x = np.concatenate([edge_values(dtype), np.linspace(-9, 9, 200).astype(dtype)])
    check(each_of(FUNCTIONS), x, roundings=2)
    check(each_of(["div", "pow", "atan2"]), *all_pairs(dtype), roundings=2)


def test_functions_that_arrive_expanded():
    x = np.linspace(0.01, 0.99, 50, dtype=np.float32)
    functions = each_of(["erfc", "erf_inv", "lgamma", "digamma", "exp2"])
    check(lambda x: (functions(x), jnp.log2(x)), x, roundings=8, atol=2e-6)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_conversions(dtype):
    x = edge_values(dtype)
    if dtype in FLOATS[::2]:
        powers = np.float32(2.0 ** np.array([7, 8, 15, 16, 31, 32, 63, 64]))
        near = np.concatenate([powers, np.nextafter(powers, np.float32(0)), powers * 0.75])
        x = np.concatenate([x, near.astype(dtype), -near.astype(dtype)])
    check(lambda x: {str(to): lax.convert_element_type(x, to) for to in DTYPES}, x)


@pytest.mark.parametrize("dtype", DTYPES[:-1], ids=str)
def test_bitcasts(dtype):
    def bitcasts(x):
        widths = {to: max(1, to.itemsize // dtype.itemsize) for to in INTEGERS}
        pieces = {to: x.T[1:, :n] if n > 1 else x.T for to, n in widths.items()}
        return {str(to): lax.bitcast_convert_type(piece, to) for to, piece in pieces.items()}

    check(bitcasts, array((8, 3), dtype))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_reduce_precision(dtype):
    formats = [(8, 23), (8, 7), (5, 10), (4, 3), (5, 2), (2, 0), (8, 1), (11, 52)]
    x = np.concatenate([edge_values(dtype), np.geomspace(1e-3, 6e4, 300).astype(dtype)])
    check(lambda x: [lax.reduce_precision(x, *each) for each in formats], x)


@given(shapes(), dtypes, st.data())
def test_broadcast_and_transposed_operands(shape, dtype, data):
    thin = tuple(data.draw(st.sampled_from([1, size])) for size in shape)
    order = data.draw(st.permutations(range(len(shape))))

    def function(x, y, flag):
        x, y = x.transpose(np.argsort(order)), jnp.broadcast_to(y, shape)
        return jnp.maximum(x, y), x < y, jnp.where(x == y, y, x), lax.select(flag, x, y)

    x = with_edges(tuple(shape[i] for i in order), dtype)
    check(function, x, with_edges(thin, dtype, 1), data.draw(st.booleans()))


@pytest.mark.parametrize(("rows", "launches"), [(MOST_FOLDED // 64, 0), (MOST_FOLDED // 64 + 1, 1)])
def test_constants_are_folded_up_to_a_size(rows, launches):
    def products():
        return lax.iota(np.int32, rows)[:, None] * lax.iota(np.int32, 64)

    assert len(jax_aclnn.explain(products).launches) == launches
    assert_same(on_npu(products), np.outer(np.arange(rows), np.arange(64)).astype(np.int32))


def test_a_python_float_is_no_float64_with_x64_on():
    def function(x):
        wide = jnp.asarray(np.array([-1e30, -1.5, np.nan, 2.0**63, 1e30]))
        return jnp.where(x > 0, x, 0.1), jnp.clip(x, -0.5, 0.5), wide.astype(int)

    check(function, array((5,)))
