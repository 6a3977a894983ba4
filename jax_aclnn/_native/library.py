"""Find and load the two shared libraries that the wheel ships."""

import ctypes
import functools
import importlib.util
from pathlib import Path

# The libraries lie beside the package and not inside it, where a source checkout would hide them.
_FOLDER = "jax_aclnn_native"


def _find(name: str) -> Path | None:
    spec = importlib.util.find_spec(_FOLDER)
    folders = (spec and spec.submodule_search_locations) or ()
    paths = (Path(folder, f"libjax_aclnn_{name}.so") for folder in folders)
    return next(filter(Path.exists, paths), None)


def is_built(name: str) -> bool:
    return _find(name) is not None


def path(name: str) -> Path:
    """The file of the ``"handler"`` or the ``"emulator"``."""
    if found := _find(name):
        return found
    raise RuntimeError(
        f"jax_aclnn's native {name} (libjax_aclnn_{name}.so) is missing from {_FOLDER}/ on "
        "Python's path, so only the jnp lowering can run. Install a C++17 compiler on Linux "
        "(x86-64 or AArch64) and reinstall jax-aclnn with pip's --no-cache-dir."
    )


@functools.cache
def load(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(path(name)))
