"""These tests run on the emulated npu platform, so they need a process of their own."""

import os

import hypothesis
import jax
import pytest

import jax_aclnn
from jax_aclnn._native import library
from jax_aclnn._npu.passes import pipeline
from jax_aclnn.testing import emulator

os.environ["JAX_ACLNN_HOST_OPERATIONS"] = "error"
os.environ["JAX_ACLNN_EMULATOR_DEVICES"] = "8"
pipeline.ALWAYS_VERIFY = True
jax_aclnn.use_npu(emulate=True)

hypothesis.settings.register_profile(
    "seeded",
    max_examples=int(os.environ.get("EXAMPLES", "20")),
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_breach_of_protocol():
    jax.devices()
    library.load("handler").jax_aclnn_npu_drain()
    emulator.clear_records()
    yield
    emulator.cancel_failures()
    assert emulator.violations() == []


@pytest.fixture
def on_emulator():
    """For the operators' suites: the emulator's kernels, but on the platform."""
    with jax_aclnn.backend("emulator"):
        yield


@pytest.fixture
def backend(on_emulator):
    return "emulator"


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def aclnn_only(monkeypatch):
    """No generated kernels, as on a machine that lacks the vendor's compiler."""
    monkeypatch.setenv("JAX_ACLNN_GENERATED_KERNELS", "0")


@pytest.fixture
def host_operations(monkeypatch):
    monkeypatch.setenv("JAX_ACLNN_HOST_OPERATIONS", "warn")
