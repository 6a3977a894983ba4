"""Where PyTorch must run, for its times to stand beside those of JAX's default device."""

import importlib
import importlib.util

import jax


def is_emulated() -> bool:
    return "emulated" in repr(jax.devices()[0])


def torch_device() -> str | None:
    """None if PyTorch cannot run there."""
    on_npu = jax.default_backend() == "npu"
    package = "torch_npu" if on_npu else "torch"
    if is_emulated() or importlib.util.find_spec(package) is None:
        return None
    importlib.import_module(package)  # which gives PyTorch its device
    return "npu" if on_npu else "cpu"
