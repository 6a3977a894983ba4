"""Find and load the two shared libraries that the wheel ships."""

import ctypes
import functools
from pathlib import Path

from jax_aclnn import _native


def is_built(name: str) -> bool:
    return bool(_copies(name))


def _copies(name: str) -> list[Path]:
    # An editable install keeps the sources and the libraries in two folders of one package.
    paths = (Path(folder, f"libjax_aclnn_{name}.so") for folder in _native.__path__)
    return [path for path in paths if path.exists()]


def path(name: str) -> Path:
    """The file of the ``"handler"`` or the ``"emulator"``."""
    if not is_built(name):
        raise RuntimeError(
            f"jax_aclnn's native {name} (libjax_aclnn_{name}.so) is missing from "
            f"{_native.__path__[0]}, so only the jnp lowering can run. Install a C++17 compiler "
            "on Linux (x86-64 or AArch64) and reinstall jax-aclnn with pip's --no-cache-dir. If "
            "that folder is a source checkout, it hides the installed package: leave it, or "
            "install with `pip install -e .`."
        )
    return _copies(name)[0]


@functools.cache
def load(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(path(name)))
