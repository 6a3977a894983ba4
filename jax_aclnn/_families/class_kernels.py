"""Launch the NLL kernels on scores of any layout. Only labels in range ever reach them."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from jax_aclnn._lowering.kernel import Kernel
from jax_aclnn._lowering.launcher import Launcher, Shared
from jax_aclnn._numerics.labels import SKIPPED, Labels
from jax_aclnn._numerics.reductions import NONE

_INPUTS = "aclTensor* self, aclTensor* target, aclTensor* weight, int64_t reduction, int64_t ignore"


class NllKernels:
    """A forward and a backward kernel, for ``(N, C)`` followed by ``plane_rank`` more axes."""

    def __init__(self, name: str, plane_rank: int, chips: str, backward_chips: str) -> None:
        self.plane_rank = plane_rank
        self.forward = Kernel(name, f"{_INPUTS}, out aclTensor* out, out aclTensor* total", chips)
        # Without a reduction the total is never written, so it needs no result to partition.
        self.unreduced = Kernel(name, f"{_INPUTS}, out aclTensor* out, aclTensor* total", chips)
        self.backward = Kernel(
            f"{name}Backward",
            f"aclTensor* gradOutput, {_INPUTS}, aclTensor* total, out aclTensor* out",
            backward_chips,
        )


@dataclasses.dataclass(frozen=True)
class NllLaunch:
    """The kernels, applied to ``scores`` whose classes lie along ``axis``."""

    launch: Launcher
    kernels: NllKernels
    scores: Array
    labels: Labels
    axis: int

    def reduced(self, weight: Array | None, reduction: int) -> Array:
        """The whole weighted loss from one launch, of shape ``(1,)``."""
        one = jax.ShapeDtypeStruct((1,), self.scores.dtype)
        scores, index, ones = self._inputs()
        weight = ones.array if weight is None else weight
        loss, _ = self.launch(
            self.kernels.forward, scores, index, weight, reduction, SKIPPED, out=(one, one)
        )
        return jnp.where(self.labels.invalid.any(), jnp.nan, loss)

    def negated_scores(self) -> Array:
        """With unit weights the kernel only picks, which is exact in every dtype."""
        scores, index, ones = self._inputs()
        out = jax.ShapeDtypeStruct(index.shape, scores.dtype)
        picked = self._launch(self.kernels.unreduced, scores, index, ones, out=out)
        return jnp.where(self.labels.invalid, jnp.nan, picked.reshape(self.labels.index.shape))

    def gradient(self, g: Array) -> Array:
        """The transpose of ``negated_scores``.

        The weights and the mean are already in ``g``: the kernel wants the total weight in the
        dtype of the scores, and float16 cannot hold that of one 256x256 image.
        """
        scores, index, ones = self._inputs()
        g = g.astype(scores.dtype).reshape(index.shape)
        slopes = self._launch(self.kernels.backward, g, scores, index, ones, out=scores)
        if self._is_class_last:
            slopes = jnp.moveaxis(slopes.reshape(*self.labels.index.shape, -1), -1, self.axis)
        invalid = jnp.expand_dims(self.labels.invalid, self.axis)
        return jnp.where(invalid, jnp.nan, slopes.reshape(self.scores.shape))

    @property
    def _is_class_last(self) -> bool:
        return self.launch.is_partitioned or self.kernels.plane_rank == 0

    def _inputs(self) -> tuple[Array, Array, Shared]:
        scores, index = self.scores, self.labels.index
        classes = scores.shape[self.axis]
        if self._is_class_last:
            # Every pixel becomes a row, so that any of their axes may be sharded.
            scores = jnp.moveaxis(scores, self.axis, -1)
            rows, plane = index.shape, (1,) * self.kernels.plane_rank
        else:
            rows, plane = index.shape[: self.axis], index.shape[self.axis :]
        if not self.launch.is_partitioned:
            rows = (math.prod(rows),)
        ones = Shared(jnp.ones(classes, scores.dtype))
        return scores.reshape(*rows, classes, *plane), index.reshape((*rows, *plane)), ones

    def _launch(self, kernel: Kernel, *tensors: Array | Shared, out: object) -> Array:
        rows = self.labels.index.ndim if self.launch.is_partitioned else None
        unused_total = Shared(jnp.full(1, 2, self.scores.dtype))
        return self.launch(kernel, *tensors, NONE, SKIPPED, unused_total, out=out, rows=rows)
