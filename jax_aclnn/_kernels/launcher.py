"""Launch a kernel from ordinary jnp code, inside a lowering rule."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_aclnn._errors import AclnnTypeError
from jax_aclnn._kernels import encoding, targets
from jax_aclnn._kernels.custom_call import custom_call
from jax_aclnn._kernels.encoding import Buffer
from jax_aclnn._kernels.kernel import MAX_RANK, Kernel
from jax_aclnn._settings import Settings


@dataclasses.dataclass(frozen=True)
class Shared:
    """Marks a tensor that has no rows: every row uses the whole of it."""

    array: Array


@dataclasses.dataclass(frozen=True)
class Launcher:
    """Where the kernels of one primitive will run."""

    settings: Settings
    platform: str
    partitions: int

    @property
    def is_partitioned(self) -> bool:
        """Whether XLA may split this call over devices, so that no kernel sees a whole array."""
        return self.partitions > 1

    @property
    def reads_scalars(self) -> bool:
        """Whether a traced scalar can become an ``aclScalar``, which lives on the host."""
        return self.platform == "cpu"

    def elementwise(self, kernel: Kernel, *inputs: Any, out: Any, **named: Any) -> Any:
        """Launch a kernel whose tensors all have the shape of ``out``, of any rank."""
        rank = jax.tree.leaves(out)[0].ndim
        rows = rank if self.is_partitioned or rank > MAX_RANK else None
        return self(kernel, *inputs, out=out, rows=rows, **named)

    def __call__(
        self, kernel: Kernel, *inputs: Any, out: Any, rows: int | None = None, **named: Any
    ) -> Any:
        """Launch ``kernel`` and return its outputs, shaped and typed like ``out``.

        Args:
            kernel: The kernel.
            *inputs: Its inputs in order, apart from those in ``named``.
            out: An array or struct for each output; a tuple of them if there are several.
            rows: How many leading axes hold independent rows. The kernel sees them as one axis,
                which is free, and XLA may partition them. None passes the tensors as they are.
            **named: Inputs by the name of their parameter.
        """
        unnamed = [p.name for p in kernel.inputs if p.name not in named]
        values = dict(zip(unnamed, inputs, strict=True)) | named
        out_tree: Any
        structs, out_tree = jax.tree.flatten(out)
        buffers = _Buffers(structs[0].shape, rows, self.partitions)

        overwritten = {}
        for parameter in kernel.inputs:
            value = values[parameter.name]
            if parameter.is_in_place:
                overwritten[parameter.name] = jax.tree.leaves(value)
            elif parameter.is_tensor:
                values[parameter.name] = jax.tree.map(buffers.operand, value)
            elif isinstance(value, Array):
                if not self.reads_scalars:
                    raise AclnnTypeError(
                        f"{kernel.name}: {parameter.name} is traced, but an aclScalar lives on the "
                        "host and the npu platform never copies back. Pass a Python number, or "
                        "list it in jax.jit's static_argnames."
                    )
                values[parameter.name] = buffers.operand(Shared(value))
        references = out_tree.unflatten([buffers.result(struct) for struct in structs])
        per_output = references if len(kernel.outputs) > 1 else [references]
        values |= zip((p.name for p in kernel.outputs), per_output, strict=True)
        for name, arrays in overwritten.items():
            for result, array in zip(jax.tree.leaves(values[name]), arrays, strict=True):
                buffers.start_as(result, array.array if isinstance(array, Shared) else array)

        targets.register(kernel.name, self.platform)
        return out_tree.unflatten(buffers.call(encoding.attributes(kernel, values, self.settings)))


class _Buffers:
    """Collects the operands and results of one custom call, and names each for the handler."""

    def __init__(self, out_shape: tuple[int, ...], rows: int | None, partitions: int) -> None:
        self._rows = rows
        self._split_axes = (rows or 0) if partitions > 1 else 0
        # XLA splits every operand alike, so a shared one is repeated for each possible shard.
        self._repeats = tuple(
            partitions if jax.export.is_symbolic_dim(size) else min(size, partitions)
            for size in out_shape[: self._split_axes]
        )
        # XLA's batch partitioner needs at least one axis that it does not split.
        self._tail = (1,) if self._split_axes else ()
        self._operands: list[Array] = []
        self._shared: list[int] = []
        self._results: list[jax.ShapeDtypeStruct] = []
        self._positions: dict[Buffer, int] = {}
        self._aliases: dict[int, int] = {}
        self._names: dict[tuple[int, bool], tuple[Array, Buffer]] = {}

    def _view(self, rank: int) -> str:
        if self._rows is None:
            return ""
        return f"(0;{','.join([str(self._rows), *'1' * (rank - self._rows)])})"

    def operand(self, value: Array | Shared) -> Buffer:
        is_shared = isinstance(value, Shared)
        array = value.array if isinstance(value, Shared) else value
        key = (id(array), is_shared)
        if key not in self._names:
            self._names[key] = array, self._add_operand(array, is_shared)
        return self._names[key][1]

    def _add_operand(self, array: Array, is_shared: bool) -> Buffer:
        index = len(self._operands)
        if not is_shared:
            view = self._view(array.ndim)
        elif self._split_axes:
            view = f"({self._split_axes};{','.join('1' * array.ndim)})"
            array = jnp.broadcast_to(array, self._repeats + array.shape)
            self._shared.append(index)
        else:
            view = ""
        self._operands.append(array.reshape(array.shape + self._tail))
        return Buffer(f"in{index}{view}")

    def result(self, like: Any) -> Buffer:
        is_shared = isinstance(like, Shared)
        assert not (is_shared and self._split_axes), "each shard would write its own"
        like = like.array if is_shared else like
        self._results.append(jax.ShapeDtypeStruct(like.shape + self._tail, like.dtype))
        name = Buffer(f"out{len(self._results) - 1}{'' if is_shared else self._view(like.ndim)}")
        self._positions[name] = len(self._results) - 1
        return name

    def start_as(self, result: Buffer, array: Array) -> None:
        """For a kernel that works in place. XLA copies the operand if it is still needed."""
        self._aliases[len(self._operands)] = self._positions[result]
        self._add_operand(array, is_shared=False)

    def call(self, attributes: dict[str, Any]) -> list[Array]:
        results = custom_call(
            self._operands,
            self._results,
            attributes,
            rows=self._split_axes,
            shared=self._shared,
            aliases=self._aliases,
        )
        return [result.squeeze(-1) if self._tail else result for result in results]
