import functools
import gc
import os

import jax
import processes
import pytest
from quick_compilation import compile_quickly, pytest_addoption  # noqa: F401

import jax_aclnn
from jax_aclnn.testing import emulator

jax.config.update("jax_num_cpu_devices", 4)
# Tracing makes many objects that live long, which Python would otherwise visit again and again.
gc.set_threshold(50_000)


def on_a_roomy_stack(function, /, **arguments):
    """CPython maps and unmaps a small block of frames each time that a call crosses its end.

    Tracing does that all the time. A frame that claims to be huge gets one block for all the rest.
    """
    return function(**arguments)


on_a_roomy_stack.__code__ = on_a_roomy_stack.__code__.replace(co_stacksize=2**17)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pyfuncitem, "obj", functools.partial(on_a_roomy_stack, pyfuncitem.obj))
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """An imitation CANN's generated kernels stay out of the home folder."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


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
    # The same default device as above, so that both share their compiled programs.
    with jax_aclnn.backend(request.param), jax.default_device(jax.devices("cpu")[0]):
        yield request.param


@pytest.fixture
def run_python():
    """Run a program in a new process, with more environment variables, and return its output."""

    def run(program, *arguments, **environment):
        done = processes.run(program, arguments, environment=os.environ | environment)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
