"""Under ``jax.distributed``: find the other processes' NPUs, and number them all."""

import json
import os
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jax_aclnn._native import handler
from jax_aclnn._npu.errors import warn
from jax_aclnn._npu.plugin import private_jax
from jax_aclnn._npu.plugin.conditions import KERNEL_COMPILER, NATIVE_BUILD, conditions, difference

TIMEOUT_VARIABLE = "JAX_ACLNN_PROCESS_TIMEOUT"

# The vendor wants the same on every rank.
_HCCL_VARIABLES = "HCCL_ALGO", "HCCL_BUFFSIZE", "HCCL_DETERMINISTIC", "HCCL_OP_EXPANSION_MODE"

# CANN's number for each of this process's devices, by JAX's. In one process they are the same.
_own_devices: dict[int, int] = {}


class _Member(NamedTuple):
    """What a process tells the others.

    Attributes:
        problem: Why it cannot start, if it cannot.
        devices: CANN's numbers for its NPUs.
        places: For each of those, a name that no other NPU has.
        slice_index: Its ``partition_index``, or -1.
    """

    host: str
    problem: str = ""
    conditions: dict[str, str] | None = None
    devices: Sequence[int] = ()
    places: Sequence[str] = ()
    slice_index: int = -1


def join(runtime: str, check_machine: Callable[[str], None]) -> dict[str, Any]:
    """The options from which ``pjrt/client.cc`` makes the job and its devices."""
    state, host = private_jax.distributed_state(), "".join(socket.gethostname().split()) or "?"
    key = "jax_aclnn/process/{}".format
    try:
        check_machine(runtime)
        seconds, own = _timeout(), _describe(runtime, host)
    except (RuntimeError, ValueError) as error:
        state.client.key_value_set(
            key(state.process_id), json.dumps(_Member(host, str(error))), True
        )
        raise
    state.client.key_value_set(key(state.process_id), json.dumps(own), True)
    members, deadline = [], time.monotonic() + seconds
    for process in range(state.num_processes):
        try:
            left = max(1000, round(1000 * (deadline - time.monotonic())))
            members.append(
                _Member(*json.loads(state.client.blocking_key_value_get(key(process), left)))
            )
        except jax.errors.JaxRuntimeError as error:
            raise RuntimeError(
                f"Process {process} has not started the npu platform after {seconds} s. Every "
                "process needs JAX_PLATFORMS=npu,cpu, and must ask JAX for its devices. If it was "
                f"only busy, raise {TIMEOUT_VARIABLE}."
            ) from error
    _check(own, members)
    rows = [(i, device, x.slice_index) for i, x in enumerate(members) for device in x.devices]
    _own_devices.update({i: row[1] for i, row in enumerate(rows) if row[0] == state.process_id})
    return {
        "job": [state.process_id, seconds],
        "hosts": " ".join(member.host for member in members),
        "devices": [number for row in rows for number in row],
    }


def own_device(preferred: Sequence[int]) -> int:
    """CANN's number for one of this process's NPUs, and if possible one of these."""
    if not _own_devices:
        return preferred[0]
    return _own_devices[min(_own_devices, key=lambda each: each not in preferred)]


def _timeout() -> int:
    chosen = os.environ.get(TIMEOUT_VARIABLE) or "60"
    if not (chosen.isdecimal() and 0 < int(chosen) <= 10**6):
        raise ValueError(f"{TIMEOUT_VARIABLE} is {chosen!r}, but must be from 1 to 1000000 seconds")
    return int(chosen)


def _describe(runtime: str, host: str) -> _Member:
    count = handler.describe(runtime, ())["devices"]
    devices = private_jax.local_device_ids() or list(range(count))
    if len(set(devices)) < len(devices) or not all(0 <= each < count for each in devices):
        raise ValueError(
            f"jax.distributed has local_device_ids={devices}, but they must differ and be below "
            f"{count}, the number of NPUs that CANN sees. Those that ASCEND_RT_VISIBLE_DEVICES "
            "lets through are numbered from 0."
        )
    # Each process has an emulator of its own.
    machine = (
        Path("/proc/sys/kernel/random/boot_id").read_text() if runtime == "cann" else os.getpid()
    )
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "").split(",")
    physical = dict(enumerate(filter(None, map(str.strip, visible))))
    places = [f"{host} {machine} {physical.get(each, each)}" for each in devices]
    shared = conditions(runtime) | dict.fromkeys((NATIVE_BUILD, KERNEL_COMPILER), "")
    shared |= {name: os.environ.get(name, "") for name in _HCCL_VARIABLES}
    slice_index = private_jax.distributed_state().partition_index
    return _Member(host, "", shared, devices, places, -1 if slice_index is None else slice_index)


def _check(own: _Member, members: Sequence[_Member]) -> None:
    owners: dict[str, int] = {}
    for process, member in enumerate(members):
        name = f"Process {process} (on {member.host})"
        if member.problem:
            raise RuntimeError(f"{name} cannot start the npu platform: {member.problem}")
        if problem := difference(own.conditions or {}, member.conditions or {}):
            raise RuntimeError(f"{name} is set up differently from this one: {problem}.")
    for process, member in enumerate(members):
        # Only a warning, since containers may hide that their NPUs differ.
        if others := {owners.setdefault(place, process) for place in member.places} - {process}:
            warn(
                f"Processes {min(others)} and {process} seem to use the same NPU of {member.host}, "
                "which HCCL refuses. Give each its own, with local_device_ids in "
                "jax.distributed.initialize or with ASCEND_RT_VISIBLE_DEVICES.",
                RuntimeWarning,
            )
            return
