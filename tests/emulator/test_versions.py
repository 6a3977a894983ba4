"""How a caller tells which release of CANN the emulator stands for."""

import ctypes

import pytest
from calling import cann, fails_with

from jax_aclnn.testing import emulator


@pytest.mark.parametrize("package", [b"ops-nn", b"ops_nn", b"runtime"])
@pytest.mark.parametrize(
    ("release", "expected"), [("8.5.0", 80500000), ("9.0.0", 90000000), ("9.1.0", 90100000)]
)
def test_a_package_has_the_version_of_the_release(package, release, expected):
    text, number = ctypes.create_string_buffer(128), ctypes.c_int32()
    with emulator.configured(cann=release):
        cann("aclsysGetVersionStr", package, text)
        cann("aclsysGetVersionNum", package, ctypes.byref(number))
    assert (text.value.decode(), number.value) == (release, expected)


def test_refusals():
    with fails_with(100003):
        cann("aclsysGetVersionNum", b"cann", ctypes.byref(ctypes.c_int32()))
    with fails_with(100000):
        cann("aclsysGetVersionStr", b"runtime", None)
