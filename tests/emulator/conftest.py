import pytest
from calling import cann

from jax_aclnn._native import library
from jax_aclnn.testing import emulator


@pytest.fixture(autouse=True)
def device():
    emulator.reset()
    assert library.load("emulator").aclInit(None) in (0, 100002)
    cann("aclrtSetDevice", 0)
    yield
    leaked = emulator.live_resources()
    emulator.reset()
    assert leaked == {}
