"""Record the kernels that really run."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from jax_aclnn._native import handler


class TensorInfo(NamedTuple):
    """A tensor as a kernel saw it, under the name of its C parameter."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape)}"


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
    """

    kernel: str
    library: str
    device: int
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    workspace_bytes: int
    seconds: float
    deterministic: bool

    def __str__(self) -> str:
        inputs, outputs = (", ".join(map(str, side)) for side in (self.inputs, self.outputs))
        return f"{self.kernel}({inputs}) -> {outputs}"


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
def trace() -> Iterator[list[KernelCall]]:
    """Record the kernels that run, on any thread, during this block.

    The list is filled when the block ends, after waiting for the arrays that are still alive.
    Keep the results of the calls that you want to see. The jnp lowering launches no kernel.

    Examples:
        >>> with jax_aclnn.backend("emulator"), jax_aclnn.trace() as calls:
        ...     y = jax_aclnn.log_sigmoid(jnp.ones((2, 3)))
        >>> print(calls[0])
        aclnnLogSigmoid(self: float32[2, 3]) -> out: float32[2, 3]
    """
    calls: list[KernelCall] = []
    _wait_for_dispatched_work()
    token = handler.begin_trace()
    try:
        yield calls
        _wait_for_dispatched_work()
    finally:
        calls.extend(map(_kernel_call, handler.end_trace(token)))
