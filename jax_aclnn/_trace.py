"""Record the kernels that really run."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax

from jax_aclnn._native import handler
from jax_aclnn._table import table


class TensorInfo(NamedTuple):
    """A tensor as a kernel saw it, under the name of its C parameter."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape)}"


def format_tensors(tensors: Iterable[TensorInfo]) -> str:
    """Of a long list, only the first members are shown."""
    parts: list[str] = []
    for _, group in itertools.groupby(tensors, lambda tensor: tensor.name.partition("[")[0]):
        members = list(map(str, group))
        parts += members if len(members) <= 3 else [*members[:2], f"... {len(members)} in all"]
    return ", ".join(parts)


@dataclasses.dataclass(frozen=True)
class KernelCall:
    """One launch of a kernel.

    Attributes:
        kernel: Its name, such as `"aclnnMseLoss"`.
        library: `"cann"` or `"emulator"`.
        device: The NPU's index.
        inputs: The `name`, `dtype` and `shape` of each tensor read.
        outputs: The same for each tensor written.
        workspace_bytes: The workspace that the kernel asked for.
        seconds: Time on the host: with copies and waiting from `cpu`, only to enqueue on `npu`.
        deterministic: Whether `deterministic()` was in force.
        replayed: Whether it ran as part of a captured graph, whose launches share `seconds` evenly.
    """

    kernel: str
    library: str
    device: int
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    workspace_bytes: int
    seconds: float
    deterministic: bool
    replayed: bool = False

    def __str__(self) -> str:
        inputs, outputs = map(format_tensors, (self.inputs, self.outputs))
        return f"{self.kernel}({inputs}) -> {outputs}"


class Trace(list[KernelCall]):
    """The launches in order, and the bytes that crossed the bus in each direction."""

    bytes_to_device = 0
    bytes_to_host = 0

    def summary(self) -> str:
        """A table of how often each kernel ran, under a line with the totals."""
        counts = collections.Counter(call.kernel for call in self)
        totals = (
            f"{len(self):,} launches, {self.bytes_to_device:,} bytes to the device, "
            f"{self.bytes_to_host:,} bytes to the host"
        )
        rows = [(kernel, f"{count:,}") for kernel, count in counts.most_common()]
        return f"{totals}\n{table(rows, '  ')}".rstrip()


def _kernel_call(record: dict[str, Any]) -> KernelCall:
    for side in ("inputs", "outputs"):
        record[side] = tuple(
            TensorInfo(tensor["name"], tensor["dtype"], tuple(tensor["shape"]))
            for tensor in record[side]
        )
    return KernelCall(**record)


def _wait_for_dispatched_work() -> None:
    for array in jax.live_arrays():
        # A failure belongs to whoever reads that array.
        with contextlib.suppress(RuntimeError, ValueError):
            array.block_until_ready()


@contextlib.contextmanager
def trace() -> Iterator[Trace]:
    """Record the kernels that run, on any thread, during this block.

    The list is filled when the block ends, after waiting for the arrays that are still alive.
    Keep the results of the calls that you want to see. The jnp lowering launches no kernel
    on the CPU. The list also has `bytes_to_device`, `bytes_to_host` and a `summary()`.

    Examples:
        >>> with jax_aclnn.backend("emulator"), jax_aclnn.trace() as calls:
        ...     y = jax_aclnn.log_sigmoid(jnp.ones((2, 3)))
        >>> print(calls[0])
        aclnnLogSigmoid(self: float32[2, 3]) -> out: float32[2, 3]
        >>> print(calls.summary())
        1 launches, 24 bytes to the device, 24 bytes to the host
          aclnnLogSigmoid  1
    """
    calls = Trace()
    _wait_for_dispatched_work()
    token = handler.begin_trace()
    try:
        yield calls
        _wait_for_dispatched_work()
    finally:
        record = handler.end_trace(token)
        calls.extend(map(_kernel_call, record["launches"]))
        calls.bytes_to_device = record["bytes_to_device"]
        calls.bytes_to_host = record["bytes_to_host"]
