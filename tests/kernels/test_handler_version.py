"""A handler that is refused or absent costs the kernels and nothing else."""

import ctypes
import json
import os
import shutil
import subprocess
from pathlib import Path

import jax
import processes
import pytest

import jax_aclnn
from jax_aclnn._kernels import targets
from jax_aclnn._native import handler, library
from jax_aclnn.testing import emulator

# Answers XLA's question about its version, as a handler built against other headers would.
HANDLER_OF_VERSION = """
#include "xla/ffi/api/c_api.h"
extern "C" void jax_aclnn_ffi_version(int* major, int* minor) { *major = 0, *minor = MINOR; }
extern "C" XLA_FFI_Error* JaxAclnnHostCall(XLA_FFI_CallFrame* frame) {
  auto* extension = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start);
  extension->metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, 0, MINOR};
  extension->metadata->traits = 0;
  return nullptr;
}
"""
TRY_EACH_BACKEND = """
import contextlib, io, json, numpy as np, jax, jax_aclnn
from jax_aclnn._cli import main
seen = {}
for name in ("emulator", "auto", "ascend", "xla"):
    try:
        with jax_aclnn.backend(name):
            seen[name] = jax_aclnn.hardshrink(np.float32([0.25, 2])).tolist()
    except RuntimeError as error:
        seen[name] = str(error)
for command in ("doctor", "demo", "selftest --backend emulator silu"):
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        seen[command.split()[0]] = [main(command.split()), output.getvalue()]
print(json.dumps(seen))
"""


def python(source, *first_on_path, **environment):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("ASCEND", "JAX_ACLNN"))}
    source = processes.FIRST_ON_PATH + source if first_on_path else source
    process = processes.run(source, first_on_path, environment=inherited | environment)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.fixture
def native(tmp_path):
    """An empty folder for the libraries, which hides the real one from a copy of the package."""
    shutil.copytree(Path(jax_aclnn.__file__).parent, tmp_path / "jax_aclnn")
    folder = tmp_path / "jax_aclnn_native"
    folder.mkdir()
    (folder / "__init__.py").touch()
    return folder


def build_handler(native, minor):
    command = ["c++", "-shared", "-fPIC", f"-DMINOR={minor}", f"-I{jax.ffi.include_dir()}", "-xc++"]
    output = native / "libjax_aclnn_handler.so"
    subprocess.run([*command, "-", "-o", output], input=HANDLER_OF_VERSION, text=True, check=True)


def assert_only_jnp_runs(seen, *texts):
    assert seen["auto"] == seen["xla"] == [0, 2]
    assert [seen[command][0] for command in ("doctor", "demo", "selftest")] == [0, 2, 2]
    reports = [seen[command][1] for command in ("doctor", "demo", "selftest")]
    for message in [seen["emulator"], seen["ascend"], *reports]:
        for text in texts:
            assert text in message


def test_the_handler_is_no_newer_than_jaxlib():
    assert (0, 2) <= handler.ffi_version() <= targets.jaxlib_ffi_version()


def test_a_handler_that_is_too_new(native, tmp_path):
    build_handler(native, 99)
    seen = python(TRY_EACH_BACKEND, tmp_path)
    assert_only_jnp_runs(seen, "refuses jax_aclnn's handler (built for FFI 0.99)", "Rebuild it")


def test_a_future_jaxlib_that_refuses_the_handler_as_too_old(native, tmp_path):
    build_handler(native, 0)
    header = tmp_path / "include/xla/ffi/api/c_api.h"
    header.parent.mkdir(parents=True)
    header.write_text("#define XLA_FFI_API_MAJOR 0\n#define XLA_FFI_API_MINOR 99\n")
    future = f"import jax; jax.ffi.include_dir = lambda: {str(tmp_path / 'include')!r}"
    seen = python(future + TRY_EACH_BACKEND, tmp_path)
    assert_only_jnp_runs(seen, "jaxlib (XLA FFI 0.99) refuses", 'backend("xla")')


def test_without_the_native_libraries(native, tmp_path):
    seen = python(TRY_EACH_BACKEND, tmp_path)
    assert_only_jnp_runs(seen, "libjax_aclnn_handler.so) is missing", "compiler")


def test_a_checkout_before_the_installed_package_finds_its_libraries(tmp_path):
    shutil.copytree(Path(jax_aclnn.__file__).parent, tmp_path / "jax_aclnn")
    source = """if True:
        import json, jax_aclnn
        print(json.dumps([float(jax_aclnn.mse_loss(3.0, 1.0)), *jax_aclnn.__path__]))"""
    seen = python(source, tmp_path, JAX_ACLNN_BACKEND="emulator")
    assert seen == [4, str(tmp_path / "jax_aclnn")]


def test_without_the_emulator(native):
    copy = ctypes.CDLL(shutil.copy(library.path("handler"), native))
    copy.jax_aclnn_describe.restype = ctypes.c_char_p
    error = json.loads(copy.jax_aclnn_describe(b"emulator", b""))["error"]
    assert f"{native}/libjax_aclnn_emulator.so could not be loaded" in error
    assert "Reinstall" in error


def test_importing_loads_no_cann_and_starts_no_backend(tmp_path):
    seen = python(
        """if True:
        import json, pathlib, jax, jax_aclnn, jax_aclnn._cli

        def is_cann_loaded():
            return "libjax_aclnn_emulator" in pathlib.Path("/proc/self/maps").read_text()

        jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend has started
        seen = [jax.device_count("cpu"), is_cann_loaded()]
        jax_aclnn.silu(1.0).block_until_ready()
        print(json.dumps([*seen, is_cann_loaded()]))
        """,
        ASCEND_HOME_PATH=str(emulator.install(tmp_path / "cann")),
        JAX_ACLNN_BACKEND="ascend",
    )
    assert seen == [3, False, True]
