"""Configure, break and inspect the CANN emulator that ``backend("emulator")`` runs on.

The emulator checks the calling protocol. It is not evidence about hardware. Its state belongs to
the process, and JAX dispatches asynchronously, so wait for a result before looking here.
"""

import contextlib
import ctypes
import dataclasses
import functools
import json
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jax_aclnn._native import handler, library

_LAYOUTS = {
    "split": ("acl_rt", "nnopbase", "opapi_math", "opapi_nn", "hccl"),
    "8.3": (
        "ascendcl",
        "nnopbase",
        "opapi",
        "aclnn_ops_infer",
        "aclnn_ops_train",
        "aclnn_math",
        "aclnn_rand",
        "hccl",
    ),
}

_RELEASES = ("8.5.0", "9.0.0", "9.1.0")

_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "reset": (None,),
    "set_soc": (None, ctypes.c_char_p),
    "set_device_count": (None, ctypes.c_uint32),
    "set_memory": (None, ctypes.c_uint64),
    "set_patience": (None, ctypes.c_uint32),
    "set_release": (ctypes.c_int, ctypes.c_char_p),
    "configuration": (ctypes.c_char_p,),
    "fail_call": (None, ctypes.c_uint64, ctypes.c_int),
    "fail_next": (None, ctypes.c_char_p, ctypes.c_int),
    "fault_next": (None, ctypes.c_char_p, ctypes.c_int32),
    "exhaust_memory": (None, ctypes.c_uint64, ctypes.c_int32),
    "cancel_failures": (ctypes.c_uint64,),
    "call_counts": (ctypes.c_char_p,),
    "calls": (ctypes.c_char_p,),
    "driver_queries": (ctypes.c_uint64,),
    "plan_count": (ctypes.c_uint64,),
    "launches": (ctypes.c_char_p,),
    "collectives": (ctypes.c_char_p,),
    "violations": (ctypes.c_char_p,),
    "clear_records": (None,),
    "resources": (ctypes.c_char_p,),
}


@dataclasses.dataclass(frozen=True)
class Launch:
    """A kernel that phase 2 accepted, with CANN's two determinism options as phase 1 saw them.

    ``deterministic`` is the mode that it ran in, which on CANN 8.5 is that of its first launch.
    """

    kernel: str
    device: int
    workspace_bytes: int
    process_deterministic: int
    context_deterministic: int
    deterministic: bool = dataclasses.field(default=False, compare=False)


@dataclasses.dataclass(frozen=True)
class Collective:
    """One rank's part in an HCCL call. ``devices`` are the communicator's, by rank.

    One in another process is -1. The bytes are those of the rank's own buffers. A batch of
    transfers has the dtype of one of its items.
    """

    function: str
    device: int
    devices: tuple[int, ...]
    dtype: str
    reduction: str | None
    sent_bytes: int
    received_bytes: int


@dataclasses.dataclass(frozen=True)
class Violation:
    """A breach of the calling protocol, such as ``double_destroy`` or ``use_after_free``."""

    kind: str
    function: str
    message: str


class CallCounts(dict[str, int]):
    """Calls by function name; 0 for a function that was never called."""

    def __missing__(self, function: str) -> int:
        return 0


@functools.cache
def _control(name: str) -> Any:
    prototype = ctypes.CFUNCTYPE(*_PROTOTYPES[name])
    return prototype((f"jax_aclnn_emulator_{name}", library.load("emulator")))


def _query(name: str) -> Any:
    return json.loads(_control(name)().decode(errors="replace"))


def _check_range(name: str, value: int, least: int, bits: int) -> None:
    # ctypes would wrap it silently.
    if not least <= value < 2**bits:
        raise ValueError(f"{name} must be from {least} to 2**{bits} - 1, got {value}")


def _configure(soc: str, devices: int, memory: int, cann: str, patience_ms: int) -> None:
    _check_range("devices", devices, 0, 31)
    _check_range("memory", memory, 0, 64)
    _check_range("patience_ms", patience_ms, 0, 32)
    if cann not in _RELEASES:
        raise ValueError(f"cann must be one of {list(_RELEASES)}, got {cann!r}")
    cancel_failures()
    release()
    _control("set_soc")(soc.encode())
    _control("set_device_count")(devices)
    _control("set_memory")(memory)
    _control("set_patience")(patience_ms)
    if cann != _query("configuration")["cann"]:
        _control("set_release")(cann.encode())
        handler.forget_emulated_launches()


@contextlib.contextmanager
def configured(
    *,
    soc: str | None = None,
    devices: int | None = None,
    memory: int | None = None,
    cann: str | None = None,
    patience_ms: int | None = None,
) -> Iterator[None]:
    """Present another machine: its SoC name, device count, bytes of memory per device and CANN.

    ``cann`` is ``"8.5.0"``, ``"9.0.0"`` or, as at the start, ``"9.1.0"``. Changing it stands for a
    new process, in which no kernel has run and determinism is off.

    ``patience_ms`` is how long a collective waits for a rank before that is a violation. It starts
    as two minutes.

    What is left out keeps its value. The handler's pool and streams are released, and planned
    failures cancelled, on entry and on exit. The records are cleared on entry only.
    """
    before = _query("configuration")
    wanted = {"soc": soc, "devices": devices, "memory": memory, "cann": cann}
    wanted["patience_ms"] = patience_ms
    _configure(**before | {name: value for name, value in wanted.items() if value is not None})
    clear_records()
    try:
        yield
    finally:
        _configure(**before)


def release() -> None:
    """Make the handler give back its pool, streams and events. What is still live has leaked."""
    handler.release("emulator")


def reset() -> None:
    """Drop everything, leaks included, and return to the environment's SoC and device count."""
    cancel_failures()
    release()
    _control("reset")()
    handler.forget_emulated_launches()


def fail_call(n: int, status: int = 561000) -> None:
    """Make the ``n``-th CANN call from now fail with ``status``; 1 is the next call.

    Creators then return NULL. Calls that free, destroy or wait still do so.
    """
    _check_range("n", n, 1, 64)
    _check_range("status", status, 1, 31)
    _control("fail_call")(n, status)


def fail_next(function: str, status: int = 561000) -> None:
    """Make the next call of ``function`` fail. Repeat this to fail the following calls too."""
    _check_range("status", status, 1, 31)
    if not hasattr(library.load("emulator"), function) and function not in _kernel_functions():
        raise ValueError(f"the emulator has no function {function!r}")
    _control("fail_next")(function.encode(), status)


def fault_next(kernel: str, device: int = 0) -> None:
    """Make the next launch of ``kernel`` that runs on ``device`` fault there, replayed or not."""
    _check_range("device", device, 0, 31)
    if kernel not in kernels():
        raise ValueError(f"the emulator has no kernel {kernel!r}")
    _control("fault_next")(kernel.encode(), device)


def exhaust_memory(n: int = 1, device: int = 0) -> None:
    """Make the ``n``-th allocation from now on ``device`` fail, and all after it until cancelled.

    Pinned host memory and HCCL's buffers count too.
    """
    _check_range("n", n, 1, 64)
    _check_range("device", device, 0, 31)
    _control("exhaust_memory")(n, device)


def _kernel_functions() -> set[str]:
    return {name + phase for name in kernels() for phase in ("GetWorkspaceSize", "")}


def cancel_failures() -> int:
    """Cancel the planned failures that have not fired, and return how many there were."""
    return int(_control("cancel_failures")())


def calls() -> list[str]:
    """The names of the last 65,536 CANN calls, oldest first."""
    return list(_query("calls"))


def call_counts() -> CallCounts:
    """How often each CANN function was called since the records were cleared."""
    return CallCounts(_query("call_counts"))


def driver_queries() -> int:
    """Calls of ``aclGetRecentErrMsg``, each of which would make CANN query the driver."""
    return int(_control("driver_queries")())


def plan_count() -> int:
    """How many plans CANN would have cached since the records were cleared, up to its 10,000.

    Launches share one if their kernel and descriptors are the same but for the addresses.
    """
    return int(_control("plan_count")())


def launches() -> list[Launch]:
    """The last 4,096 kernel launches, oldest first."""
    return [Launch(**fields) for fields in _query("launches")]


def collectives() -> list[Collective]:
    """The last 4,096 collectives that a rank queued, replayed ones included, oldest first."""
    records = _query("collectives")
    return [Collective(**fields | {"devices": tuple(fields["devices"])}) for fields in records]


def violations() -> list[Violation]:
    """The first 1,024 breaches of the protocol. A refused argument is not one."""
    return [Violation(**fields) for fields in _query("violations")]


def clear_records() -> None:
    """Forget calls, launches, collectives and violations."""
    _control("clear_records")()


def live_resources() -> dict[str, int]:
    """What is held now, by kind; kinds with nothing held are left out.

    The kinds are allocations, device_bytes, host_allocations, descriptors, executors, streams,
    events, graphs, communicators, captured_collectives, contexts and queued_tasks.
    """
    return {kind: count for kind, count in _query("resources").items() if count}


def assert_clean() -> None:
    """Release the handler's resources, then raise AssertionError on any violation or leak."""
    release()
    problems = [f"{v.kind} in {v.function}: {v.message}" for v in violations()]
    problems += [f"leaked {kind}: {count}" for kind, count in live_resources().items()]
    if problems:
        raise AssertionError("the emulator found:\n" + "\n".join(problems))


def kernels() -> dict[str, list[tuple[str, str]]]:
    """Each kernel's phase-1 parameters as ``(C type, name)``, without the last two."""
    return {
        kernel: [(c_type, name) for c_type, name in parameters]
        for kernel, parameters in handler.emulated_kernels().items()
    }


def kernel_outputs() -> dict[str, list[str]]:
    """The names of the parameters that each kernel writes, in order.

    The C types cannot tell: some of CANN's outputs are ``const``, and some of its inputs are not.
    """
    return handler.emulated_outputs()


def install(root: str | os.PathLike[str], layout: str = "split") -> Path:
    """Lay out a CANN root, for ``ASCEND_HOME_PATH``, whose libraries all link to the emulator.

    ``layout`` is ``"split"`` (CANN 8.5 and later) or ``"8.3"``, the older names of the
    libraries. The link-time stubs in ``devlib`` are empty files, so that loading one fails.
    """
    if layout not in _LAYOUTS:
        raise ValueError(f"layout must be one of {list(_LAYOUTS)}, got {layout!r}")
    root = Path(root)
    libraries, stubs = root / "lib64", root / f"{platform.machine()}-linux" / "devlib"
    for directory in (libraries, stubs, root / "opp"):
        directory.mkdir(parents=True)
    # CANN looks here for its kernels' binaries, so that ASCEND_OPP_PATH need not be set.
    (root / "opp_latest").symlink_to("opp")
    for name in _LAYOUTS[layout]:
        (libraries / f"lib{name}.so").symlink_to(Path(library.path("emulator")).resolve())
        (stubs / f"lib{name}.so").touch()
    # The emulator takes a generated kernel's text for its binary.
    (compiler := root / "tools/bishengir/bin/bishengir-compile").parent.mkdir(parents=True)
    compiler.write_text('#!/bin/sh\ncp "$1" kernel.o\n')
    compiler.chmod(0o755)
    return root
