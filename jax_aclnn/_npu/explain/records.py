"""The entries of `explain`'s report."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jax_aclnn._trace import TensorInfo, format_tensors

# Rates that we assume for an Atlas A2. We have measured none.
BYTES_PER_SECOND, FLOPS_PER_SECOND, FLOAT32_FLOPS_PER_SECOND = 1.6e12, 300e12, 75e12

AI_CPU_MARK = " on the AI CPU"


def estimate_seconds(nbytes: float, flops: Mapping[str, float]) -> float:
    """The roofline: the longer of the time for the bytes and that for the matrix work."""
    rates = {"float32": FLOAT32_FLOPS_PER_SECOND}
    work = sum(count / rates.get(dtype, FLOPS_PER_SECOND) for dtype, count in flops.items())
    return max(nbytes / BYTES_PER_SECOND, work)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Step:
    """Something that the program does.

    Attributes:
        source: The innermost line outside JAX and this package, such as `"train.py:12"`, or
            `"In[3]:12"` in a notebook.
        scope: JAX's name stack, which has the layer's name.
        in_loop: Whether it runs once for each step of a loop.
        repeats: How often it runs: the product of its loops' trip counts. A loop whose count only
            the device knows counts once.
    """

    source: str
    scope: str
    in_loop: bool
    repeats: int


@dataclasses.dataclass(frozen=True)
class PlannedLaunch(Step):
    """A launch of a kernel, or a call of an FFI handler.

    Attributes:
        kernel: Its name, such as `"aclnnMm"`.
        arguments: By the names of its C parameters. A tensor has a `dtype` and a `shape`.
        on_ai_cpu: Whether the chip would run it, or its last step, on the slow AI CPU.
        device_bytes: What one run of it reads and writes, with the copies that CANN hides.
        flops: The matrix unit's work in one run of it, by the name of the factors' dtype.
        ir: For a generated kernel, the MLIR that the vendor's compiler gets. Otherwise None.
    """

    kernel: str
    arguments: Mapping[str, Any]
    on_ai_cpu: bool = False
    device_bytes: int = 0
    flops: Mapping[str, int] = dataclasses.field(default_factory=dict)
    ir: str | None = dataclasses.field(default=None, repr=False)

    @property
    def estimated_seconds(self) -> float:
        """The roofline of one run of it, from assumed rates. It is not an NPU's speed."""
        return estimate_seconds(self.device_bytes, self.flops)

    def __str__(self) -> str:
        arguments = ", ".join(map(_format, self.arguments, self.arguments.values()))
        if self.ir:
            arrays = [each for each in self.arguments.values() if isinstance(each, TensorInfo)]
            arguments = format_tensors(sorted(arrays, key=lambda each: each.name[0]))
        return f"{self.kernel}({arguments}){AI_CPU_MARK * self.on_ai_cpu}"


@dataclasses.dataclass(frozen=True)
class PlannedCollective(Step):
    """A call of HCCL.

    Attributes:
        name: Such as `"HcclAllReduce"`.
        nbytes: The size of the larger of its two buffers, on each device. A ragged exchange sends
            at most that.
        groups: The devices that take part together, by their positions in the mesh.
        overlapped_flops: The matrix work between its start and the wait for it.
    """

    name: str
    nbytes: int
    groups: tuple[tuple[int, ...], ...]
    overlapped_flops: int = 0


@dataclasses.dataclass(frozen=True)
class PlannedTransfer(Step):
    """A copy between the device and pinned host memory.

    Attributes:
        name: `"to host"` or `"to device"`.
        nbytes: How much one run of it copies.
        overlapped_flops: The matrix work between its start and the wait for it.
    """

    name: str
    nbytes: int
    overlapped_flops: int


@dataclasses.dataclass(frozen=True)
class Wait(Step):
    """Where the host waits for the device.

    Attributes:
        name: A host operation, `"callback"`, `"predicate"`, or the `"sizes"` of a ragged exchange.
    """

    name: str


def _format(name: str, value: Any) -> str:
    if isinstance(value, TensorInfo):
        return str(value)
    if isinstance(value, tuple) and value and isinstance(value[0], TensorInfo):
        return format_tensors(value)
    return f"{name}={value}"
