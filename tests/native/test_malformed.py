"""Stored custom calls, whole and damaged, through real JAX. A crash here ends the test run."""

import dataclasses
import re
import zlib

import jax
import numpy as np
import pytest
from hypothesis import assume, given, settings, strategies as st

import jax_aclnn
from jax_aclnn.testing import emulator

pytestmark = pytest.mark.usefixtures("on_emulator")
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)

X = np.float32([[0.25, -2, 3], [4, -0.5, 1]])
# Written out as version 1 stores them. These must run for as long as that version is supported.
STORED = {
    "aclnnHardshrink": (
        "self:tensor=in0(0;2) lambd:scalar=f32:0.5 out:tensor=out0(0;2)",
        [[0, -2, 3], [4, 0, 1]],
    ),
    "aclnnMseLoss": (
        "self:tensor=in0 target:tensor=in1(1;1) reduction:i64=0 out:tensor=out0",
        [[0, 0, 0], [14.0625, 2.25, 4]],
    ),
    "aclnnForeachMulList": ("x:tensors=in0 other:tensors=in1 out:tensors=out0", X * X),
}
kernels = st.sampled_from(sorted(STORED))
texts = st.text(st.characters(codec="utf-8"), max_size=12)
integers = st.integers(-(2**63), 2**63 - 1)


def attributes_for(kernel, arguments=None):
    arguments = STORED[kernel][0] if arguments is None else arguments
    return {
        "version": 1,
        "library": "emulator",
        "kernel": kernel,
        "arguments": arguments,
        "checksum": zlib.crc32(f"{kernel}\n{arguments}".encode()),
        "chips": "A2 A3",
        "device": -1,
        "deterministic": False,
    }


def run(kernel, attributes, operands=(X, X), results=(X,)):
    jax_aclnn.register_targets()
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
    call = jax.ffi.ffi_call(f"jax_aclnn.v1.{kernel}", shapes)
    return jax.device_get(jax.jit(lambda *xs: call(*xs, **attributes))(*operands))


def assert_refused(kernel, attributes, match="the custom call is malformed", **buffers):
    before = emulator.call_counts()
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"(?s){match}.*export it again"):
        run(kernel, attributes, **buffers)
    assert emulator.call_counts() == before


@st.composite
def edited(draw, text, pieces):
    start = draw(st.integers(0, len(text)))
    end = draw(st.integers(start, min(start + 4, len(text))))
    result = text[:start] + draw(pieces) + text[end:]
    assume(result != text)
    return result


@pytest.mark.parametrize("kernel", STORED)
def test_version_1_still_runs(kernel):
    np.testing.assert_array_equal(run(kernel, attributes_for(kernel))[0], STORED[kernel][1])


def test_what_is_written_today_is_version_1():
    text = jax.jit(jax_aclnn.hardshrink).lower(X).as_text()
    (line,) = re.findall(r"@jax_aclnn\.v1\.aclnnHardshrink\(.*backend_config = \{(.*?)\}", text)
    arguments = "self:tensor=in0 lambd:scalar=f32:0.5 out:tensor=out0"
    assert line == (
        f'arguments = "{arguments}", '
        f"checksum = {attributes_for('aclnnHardshrink', arguments)['checksum']} : i64, "
        'chips = "910 A2 A3 310P", deterministic = false, device = -1 : i64, '
        'kernel = "aclnnHardshrink", library = "emulator", version = 1 : i64'
    )


@seeded
@given(kernels, st.sampled_from(["arguments", "kernel", "library"]), st.data())
def test_damaged_text_never_reaches_cann(kernel, name, data):
    attributes = attributes_for(kernel)
    assert_refused(kernel, attributes | {name: data.draw(edited(attributes[name], texts))})


@seeded
@given(kernels, st.sampled_from(["version", "checksum", "device"]), integers)
def test_damaged_numbers_never_reach_cann(kernel, name, number):
    attributes = attributes_for(kernel)
    assume(number < -1 if name == "device" else number != attributes[name])
    assert_refused(kernel, attributes | {name: number}, match=f"malformed: .*{name}")


@seeded
@given(
    st.sampled_from(sorted(attributes_for("aclnnMseLoss"))),
    st.sampled_from([None, 1, True, "1", 1.0, np.int32(1), np.int64([1]), np.uint64(1), {"a": 1}]),
)
def test_a_missing_or_retyped_attribute_is_named(name, value):
    attributes = attributes_for("aclnnMseLoss")
    assume(type(value) is not type(attributes.pop(name)))
    if value is None:
        assert_refused("aclnnMseLoss", attributes, f'"{name}" is missing')
    else:
        assert_refused("aclnnMseLoss", attributes | {name: value}, f'"{name}" has the wrong type')


def test_an_unknown_attribute_is_named():
    assert_refused("aclnnMseLoss", attributes_for("aclnnMseLoss") | {"x": 1}, '"x" is unknown')


def test_buffers_that_do_not_fit_the_arguments():
    kernel, attributes = "aclnnMseLoss", attributes_for("aclnnMseLoss")
    assert_refused(kernel, attributes, "there is no in1", operands=[X])
    assert_refused(kernel, attributes, "view does not fit", operands=[X, X[0]])
    assert_refused(kernel, attributes, "axis of size 0", operands=[X, X[:0]])
    assert_refused(kernel, attributes, "out1 is named 0 times", results=[X, X])


@settings(seeded, max_examples=200)
@given(kernels, st.data())
def test_damaged_values_under_a_right_checksum_leave_the_handler_sound(kernel, data):
    tokens = "in out in1 out0 ( ) ; , + : - 0 1 2 9 (0;) (0;1,1) null nan f64: 18446744073709551616"
    entries = STORED[kernel][0].split(" ")
    index = data.draw(st.integers(0, len(entries) - 1))
    head, value = entries[index].split("=")
    pieces = st.lists(st.sampled_from(tokens.split()), max_size=2).map("".join)
    entries[index] = f"{head}={data.draw(edited(value, pieces))}"
    emulator.clear_records()
    try:
        run(kernel, attributes_for(kernel, " ".join(entries)))
    except jax.errors.JaxRuntimeError as error:
        assert re.search(f"(?s){kernel}: .*\n  fix: ", str(error))
    else:
        assert len(emulator.launches()) == 1  # still well formed
    emulator.assert_clean()


@pytest.fixture(scope="module")
def exported():
    with jax_aclnn.backend("emulator"):
        checks = jax_aclnn.export_safety_checks()
        return jax.export.export(jax.jit(jax_aclnn.hardshrink), disabled_checks=checks)(X)


@settings(seeded, max_examples=25)
@given(st.integers(0, 51), st.integers(0, 7))
def test_a_flipped_bit_in_an_exported_program(exported, offset, bit):
    module = bytearray(exported.mlir_module_serialized)
    module[module.index(b"self:tensor=in0 lambd:scalar=f32:0.5 out:tensor=out0") + offset] ^= (
        1 << bit
    )
    damaged = dataclasses.replace(exported, mlir_module_serialized=bytes(module))
    with pytest.raises(jax.errors.JaxRuntimeError, match="the checksum does not match"):
        damaged.call(X).block_until_ready()
    np.testing.assert_array_equal(exported.call(X), STORED["aclnnHardshrink"][1])
