"""Finds and runs `bishengir-compile`, which is part of CANN's toolkit."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

COMPILER_VARIABLE = "JAX_ACLNN_KERNEL_COMPILER"

_NAME, _BACK_END = "bishengir-compile", "hivmc"
_OPTIONS = (
    "--enable-hfusion-compile=true", "--enable-hivm-compile=true",
    "--enable-triton-kernel-compile=true", "--enable-auto-multi-buffer=true",
)  # fmt: skip
_MOST_SECONDS = 600


class CompileError(Exception):
    pass


class Compiler(NamedTuple):
    path: Path
    soc: str

    @property
    def _search_path(self) -> str:
        """It looks for its back end there."""
        return os.pathsep.join([str(self.path.parent), os.environ.get("PATH", os.defpath)])

    @property
    def identity(self) -> str:
        """Changes with all that decides what a kernel's text is compiled to."""
        programs = filter(None, [self.path, shutil.which(_BACK_END, path=self._search_path)])
        stats = [(os.path.realpath(each), os.stat(each)) for each in programs]
        return repr([self.soc, _OPTIONS, *((path, s.st_size, s.st_mtime_ns) for path, s in stats)])

    def compile(self, text: str) -> bytes:
        command = [str(self.path), "kernel.mlir", f"--target={self.soc}", *_OPTIONS, "-o", "kernel"]
        try:
            with tempfile.TemporaryDirectory(prefix="jax_aclnn_") as folder:
                Path(folder, "kernel.mlir").write_text(text)
                done = subprocess.run(
                    command,
                    cwd=folder,
                    env=os.environ | {"PATH": self._search_path},
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    timeout=_MOST_SECONDS,
                )
                if done.returncode == 0 and (binary := Path(folder, "kernel.o")).exists():
                    return binary.read_bytes()
        except (OSError, subprocess.TimeoutExpired) as error:
            raise CompileError(f"{_NAME} could not run: {error}") from None
        lines = done.stderr.decode(errors="replace").splitlines()
        errors = [line for line in lines if "error" in line.lower()] or lines
        said = " ".join(dict.fromkeys(line.rpartition("): ")[2][:300] for line in errors[:5]))
        raise CompileError(
            f"{_NAME} gave no binary, and ended with status {done.returncode}. {said}"
        )


def find_compiler(cann_root: str, soc: str) -> Compiler:
    """The one that goes with this CANN comes before one on the PATH."""
    if chosen := os.environ.get(COMPILER_VARIABLE):
        if not (found := shutil.which(chosen)):
            raise CompileError(f"{COMPILER_VARIABLE} is {chosen!r}, which is no program.")
    else:
        folders = [os.path.join(cann_root, each) for each in ("tools/bishengir/bin", "bin")]
        if not (found := shutil.which(_NAME, path=os.pathsep.join(folders)) or shutil.which(_NAME)):
            raise CompileError(
                f"{_NAME} is neither in {folders[0]} nor on the PATH. It comes with CANN's toolkit "
                f"package, and {COMPILER_VARIABLE} can name it."
            )
    return Compiler(Path(found).absolute(), soc)
