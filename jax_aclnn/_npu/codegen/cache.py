"""The verdicts on kernels, kept on disk and shared by processes."""

import contextlib
import fcntl
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from jax_aclnn._npu.codegen.target import Verdict

CACHE_VARIABLE = "JAX_ACLNN_KERNEL_CACHE"

_DIGEST_BYTES = 32


def cache_folder() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen)
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(caches, "jax_aclnn", "kernels")


class Entry(NamedTuple):
    """A checksum, the problem on one line, and the binary. A damaged entry counts as none."""

    file: BinaryIO

    def read(self) -> Verdict | None:
        self.file.seek(0)
        digest, content = self.file.read(_DIGEST_BYTES), self.file.read()
        if hashlib.sha256(content).digest() != digest:
            return None
        problem, _, binary = content.partition(b"\n")
        return Verdict(binary, problem.decode())

    def write(self, verdict: Verdict | None) -> None:
        """If the disk is full, the next process only does the work again."""
        with contextlib.suppress(OSError):
            self.file.truncate(0)
            if verdict:
                content = " ".join(verdict.problem.split()).encode() + b"\n" + verdict.binary
                self.file.write(hashlib.sha256(content).digest() + content)


@contextlib.contextmanager
def locked_entry(folder: Path, name: str, key: str) -> Iterator[Entry]:
    """Another process that wants the same kernel waits, and then finds it."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    path = folder / f"{name}.{hashlib.sha256(key.encode()).hexdigest()[:32]}"
    with open(path, "a+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield Entry(file)
