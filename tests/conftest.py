import jax
import pytest

import jax_aclnn
from jax_aclnn.testing import emulator

jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture
def on_emulator():
    """Run on the emulator, and fail on any breach of CANN's protocol or any leak."""
    emulator.clear_records()
    with jax_aclnn.backend("emulator"), jax.default_device(jax.devices("cpu")[0]):
        yield
    emulator.assert_clean()


@pytest.fixture(params=["xla", "emulator"])
def backend(request):
    if request.param == "emulator":
        request.getfixturevalue("on_emulator")
    with jax_aclnn.backend(request.param):
        yield request.param
