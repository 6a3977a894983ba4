"""A pytest plugin that has XLA skip most of its work on machine code, which the tests wait for.

XLA's passes over the program itself still run. A module that tests the machine code, its accuracy
or its memory sets ``pytestmark = pytest.mark.optimised``, and ``--optimised`` does so for all.
"""

import functools

import jax
import pytest
from jax._src import compiler

QUICK = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
}
# The older emitters are several times quicker, but the newest JAX no longer has them.
OLDER_EMITTERS = {"xla_cpu_use_fusion_emitters": False}
# Part of jit's cache key, so that an optimised module gets no program that another one compiled.
is_quick = jax.make_user_context(False)


def pytest_addoption(parser):
    parser.addoption("--optimised", action="store_true", help="compile every test as for a user")


@functools.cache
def quick_options():
    try:
        jax.jit(lambda: 0, compiler_options=OLDER_EMITTERS).lower().compile()
    except jax.errors.JaxRuntimeError as error:
        assert "No such compile option" in str(error)
        return QUICK
    return QUICK | OLDER_EMITTERS


@pytest.fixture(scope="module", autouse=True)
def compile_quickly(request):
    if "npu" in request.path.parts[-3:-1]:  # there the CPU is the oracle, so it stays as it is
        yield
        return
    if request.config.getoption("optimised") or request.node.get_closest_marker("optimised"):
        yield
        return
    # XLA_FLAGS is read once, and `compiler_options` does not reach what runs outside `jit`.
    usual, quick = compiler.get_compile_options, quick_options()

    def get_compile_options(*args, env_options_overrides=None, **options):
        overrides = quick | (env_options_overrides or {})
        return usual(*args, env_options_overrides=overrides, **options)

    with pytest.MonkeyPatch.context() as patch, is_quick(True):
        patch.setattr(compiler, "get_compile_options", get_compile_options)
        yield
