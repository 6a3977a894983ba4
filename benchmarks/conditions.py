"""Remove distortions, for all contenders alike. This must run before they are imported."""

import ctypes
import os

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_HEAP_BYTES = 2**31


def level() -> None:
    # PyTorch is quickest if its idle threads spin. They stop during the next contender's warm-up.
    os.environ["GOMP_SPINCOUNT"] = "20000"
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # no compiler at work in the background
    # glibc would hand each large result back to the kernel, and fault its pages in again.
    mallopt = ctypes.CDLL("libc.so.6").mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, -1)
    mallopt(_M_ARENA_MAX, 1)
    # Aligned allocations keep outgrowing the holes that they leave, so touch the heap beforehand.
    bytearray(_HEAP_BYTES)
