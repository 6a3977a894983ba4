"""Remove distortions, for all contenders alike. This must run before they are imported."""

import ctypes
import os

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def level() -> None:
    # Idle OpenMP threads would spin on the cores that the next contender needs.
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # no compiler at work in the background
    # glibc would hand each large result back to the kernel, and fault its pages in again.
    mallopt = ctypes.CDLL("libc.so.6").mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, -1)
    mallopt(_M_ARENA_MAX, 1)
