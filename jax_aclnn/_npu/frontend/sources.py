"""Find the line of the user's code that an operation came from."""

import functools
import os
import re
import sys
import sysconfig
from pathlib import Path

from jax_aclnn._compat import CALLEES_KEEP_THEIR_FIRST_CALLER

_LIBRARY_FOLDERS = (
    f"{Path(__file__).parents[2]}{os.sep}",
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
)


def _name_of(file: str) -> str:
    """A notebook's cell is compiled under a temporary file's name, which IPython can translate."""
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    cell = shell and shell.compile.format_code_name(file)
    return cell[1] if cell else file


@functools.lru_cache(4096)
def source_line(location: str, caller: str) -> str:
    """``file:line`` for an MLIR location, inside a function that was called from ``caller``."""
    found = re.findall(r'"([^"]+)":(\d+):\d', location)
    frames = [f"{_name_of(file)}:{line}" for file, line in found]
    if caller and CALLEES_KEEP_THEIR_FIRST_CALLER and caller not in frames:
        return caller
    users = [frame for frame in frames if not frame.startswith(_LIBRARY_FOLDERS)]
    return users[0] if users else caller or next(iter(frames), "")
