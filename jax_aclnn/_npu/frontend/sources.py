"""Find where an operation came from: its line of code, and JAX's name stack."""

import functools
import os
import re
import sys
from pathlib import Path

import jax

from jax_aclnn._compat import CALLEES_KEEP_THEIR_FIRST_CALLER

_OWN_FOLDERS = tuple(f"{folder}{os.sep}" for folder in (Path(__file__).parents[2], *jax.__path__))


class Source(str):
    """A line, such as ``train.py:12``. It carries JAX's name stack along, as its ``scope``."""

    scope: str

    def __new__(cls, line: str, scope: str = "") -> "Source":
        source = super().__new__(cls, line)
        source.scope = scope
        return source


def scope_of(source: str) -> str:
    return source.scope if isinstance(source, Source) else ""


def source_of(location: str, caller: str = "", is_call: bool = False) -> Source:
    """For an MLIR location, inside a function that was called from ``caller``."""
    line, name = _parse(location, str(caller))
    # The last name is the primitive's, but that of a call stands for the function.
    names = scope_of(caller), name if is_call else name.rpartition("/")[0]
    return _source(line, "/".join(filter(None, names)))


_source = functools.lru_cache(4096)(Source)


@functools.lru_cache(4096)
def _parse(location: str, caller: str) -> tuple[str, str]:
    """The innermost ``file:line`` outside JAX and us, and the operation's name."""
    name = re.match(r'loc\("((?:[^"\\]|\\.)*)"(?!:)', location)
    found = re.findall(r'"([^"]+)":(\d+):\d', location)
    frames = [f"{_name_of(file)}:{line}" for file, line in found]
    outside = (frame for frame in frames if not frame.startswith(_OWN_FOLDERS))
    is_stale = caller and CALLEES_KEEP_THEIR_FIRST_CALLER and caller not in frames
    line = caller if is_stale else next(outside, caller or next(iter(frames), ""))
    # XLA joins the names of the operations that it merges.
    return line, _unescaped(name[1]).partition(";")[0] if name else ""


def _unescaped(text: str) -> str:
    """MLIR prints each byte that is not plain ASCII as a backslash and two digits."""
    as_bytes = re.sub(
        r"\\([0-9A-F]{2}|\\)", lambda m: chr(int(m[1], 16)) if m[1] != "\\" else "\\", text
    )
    return as_bytes.encode("latin-1", "replace").decode(errors="replace")


def _name_of(file: str) -> str:
    """A notebook's cell is compiled under a temporary file's name, which IPython can translate."""
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    cell = shell and shell.compile.format_code_name(file)
    return cell[1] if cell else _unescaped(file)
