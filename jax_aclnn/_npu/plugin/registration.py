"""Make ``npu`` one of JAX's platforms."""

import atexit
import functools
import os
from typing import Any

import jax
import jax.extend.backend

from jax_aclnn import _settings
from jax_aclnn._kernels.npu_backend import live_npu
from jax_aclnn._native import handler, library
from jax_aclnn._npu.frontend import overrides
from jax_aclnn._npu.plugin import bridge, job, private_jax
from jax_aclnn._npu.plugin.conditions import conditions
from jax_aclnn._npu.plugin.serialize import digest
from jax_aclnn._npu.select.targets import FFI_HANDLERS

OVERRIDE_VARIABLE = "JAX_ACLNN_ALLOW_UNCHECKED"

# The compiler's rules follow the vendor's source for these. CANN reports only ACL's version.
_CHECKED_CHIPS = ("A2", "A3")
_CHECKED_ACL_VERSIONS = {(1, 16): "8.5", (1, 17): "9.0 and 9.1"}

_TO_EMULATE = (
    "To try the platform with no NPU, set JAX_ACLNN_BACKEND=emulator or call "
    "jax_aclnn.use_npu(emulate=True)."
)


def use_npu(emulate: bool = False) -> None:
    """Make the NPU JAX's default device, as `JAX_PLATFORMS=npu,cpu` does.

    Call it before JAX's first computation. Calling it again with the same choice does nothing.

    Args:
        emulate: Run on the bundled emulator in place of CANN, as `JAX_ACLNN_BACKEND=emulator`
            also asks. The emulator checks the calling protocol, and is no evidence about hardware.

    Raises:
        RuntimeError: JAX has already chosen its devices, or the platform cannot run here.

    Examples:
        >>> jax_aclnn.use_npu(emulate=True)  # doctest: +SKIP
        >>> jnp.ones(3).device  # doctest: +SKIP
        NpuDevice(id=0, emulated)
    """
    runtime = _chosen_runtime(emulate)
    if private_jax.backends_are_initialized():
        if jax.default_backend() == "npu" and live_npu() == runtime:
            return
        raise RuntimeError(
            "jax_aclnn.use_npu() must come before JAX's first computation, but JAX has already "
            f"chosen {jax.devices()[0]!r}. Move the call to the top of the script, or restart the "
            "notebook's kernel."
        )
    check_machine(runtime)
    _register(runtime)
    jax.config.update("jax_platforms", "npu,cpu")


def register_unless_taken() -> None:
    """For ``JAX_PLATFORMS=npu,cpu``. Another plugin's ``npu``, or `use_npu`'s, stays."""
    if not private_jax.has_backend_factory("npu"):
        _register(None)


def _chosen_runtime(emulate: bool) -> str:
    return "emulator" if emulate or _settings.process_is_emulated() else "cann"


def _register(runtime: str | None) -> None:
    factory = functools.partial(make_client, runtime)
    jax.extend.backend.register_backend_factory("npu", factory, priority=400, fail_quietly=False)


def check_machine(runtime: str) -> None:
    """Raise unless the platform can run on ``"cann"`` or the ``"emulator"``."""
    machine = handler.describe(runtime, ())
    if machine["error"]:
        # The runtime ends by offering the operators' other backends, which start no platform.
        error = machine["error"].partition(" Without an NPU, use ")[0]
        advice = f"\n{_TO_EMULATE}" if runtime == "cann" else ""
        raise RuntimeError(f"jax_aclnn's npu platform cannot run. {error}{advice}")
    version = tuple(machine["acl_version"])
    if machine["chip"] not in _CHECKED_CHIPS:
        problem = f"Atlas {' and '.join(_CHECKED_CHIPS)}, but this chip is an {machine['soc']}"
    elif version not in _CHECKED_ACL_VERSIONS:
        releases = ", ".join(_CHECKED_ACL_VERSIONS.values())
        problem = f"CANN {releases}, but this one has ACL {'.'.join(map(str, version))}"
    else:
        return
    if os.environ.get(OVERRIDE_VARIABLE) != "1":
        raise RuntimeError(
            f"jax_aclnn's npu platform is written for {problem}. To try it anyway, set "
            f"{OVERRIDE_VARIABLE}=1, and run `python -m jax_aclnn selftest` first."
        )


def make_client(runtime: str | None) -> Any:
    """Its devices work even if JAX does not list them, which is how `selftest` gets one."""
    runtime = runtime or _chosen_runtime(emulate=False)
    if private_jax.distributed_state().num_processes > 1:
        return _client_of_job(runtime)
    check_machine(runtime)
    return _new_client(runtime, {})


@functools.cache
def _client_of_job(runtime: str) -> Any:
    """It is kept until exit, since our thread reaches JAX's key-value store through it."""
    return _new_client(runtime, job.join(runtime, check_machine))


# This runs after the plugin has left the job, and before JAX leaves its coordinator.
atexit.register(_client_of_job.cache_clear)


def _new_client(runtime: str, options: dict[str, Any]) -> Any:
    bridge.connect()
    overrides.install()
    private_jax.receive_ffi_targets("npu", FFI_HANDLERS.__setitem__)
    private_jax.allow_persistent_cache("npu")
    # It goes into the platform's version, and so into the keys of JAX's persistent cache.
    build = digest(map(os.fsencode, conditions(runtime).values()))
    options = options | {"library": runtime, "build": build}
    # jaxlib knows a plugin by this name, and another may have taken "npu".
    return private_jax.make_plugin_client("jax_aclnn", library.path("handler"), options)
