"""Launch the NLL kernels on scores of any layout. Only labels in range ever reach them."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from jax_aclnn._kernels.kernel import Kernel, with_input
from jax_aclnn._kernels.launcher import Launcher, Shared
from jax_aclnn._numerics.labels import SKIPPED
from jax_aclnn._numerics.reductions import NONE


class NllKernels:
    """A forward and a backward kernel, for ``(N, C)`` followed by ``plane_rank`` more axes."""

    def __init__(self, forward: Kernel, backward: Kernel, plane_rank: int) -> None:
        self.forward, self.backward, self.plane_rank = forward, backward, plane_rank
        # Without a reduction the total is never written, so it needs no result to partition.
        self.unreduced = with_input(forward, "total")


@dataclasses.dataclass(frozen=True)
class NllLaunch:
    """The kernels, for ``scores`` whose classes lie along ``axis``, and a `Labels.index`."""

    launcher: Launcher
    kernels: NllKernels
    scores: Array
    index: Array
    axis: int

    def reduced_loss(self, weight: Array | None, reduction: int) -> Array:
        """The whole weighted loss, from one launch."""
        one = jax.ShapeDtypeStruct((1,), self.scores.dtype)
        scores, index, ones = self._inputs()
        weight = ones.array if weight is None else weight.astype(scores.dtype)
        inputs = scores, index, weight, reduction, SKIPPED
        return self.launcher(self.kernels.forward, *inputs, out=(one, one))[0].reshape(())

    def negated_scores(self) -> Array:
        """Minus each label's score. With unit weights the kernel only picks, which is exact."""
        scores, index, ones = self._inputs()
        out = jax.ShapeDtypeStruct(index.shape, scores.dtype)
        picked = self._launch_unreduced(self.kernels.unreduced, scores, index, ones, out=out)
        return picked.reshape(self.index.shape)

    def transpose(self, cotangent: Array) -> Array:
        """The transpose of `negated_scores`.

        The weights and the mean are already in ``cotangent``: the kernel wants the total weight in
        the dtype of the scores, and float16 cannot hold that of one 256x256 image.
        """
        scores, index, ones = self._inputs()
        g = cotangent.astype(scores.dtype).reshape(index.shape)
        gradient = self._launch_unreduced(self.kernels.backward, g, scores, index, ones, out=scores)
        if self._is_class_last:
            gradient = jnp.moveaxis(gradient.reshape(*self.index.shape, -1), -1, self.axis)
        return gradient.reshape(self.scores.shape)

    @property
    def _is_class_last(self) -> bool:
        return self.launcher.is_partitioned or self.kernels.plane_rank == 0

    def _inputs(self) -> tuple[Array, Array, Shared]:
        scores, index = self.scores, self.index
        classes = scores.shape[self.axis]
        if self._is_class_last:
            # Every label becomes a row, so that any of their axes may be sharded.
            scores = jnp.moveaxis(scores, self.axis, -1)
            rows, plane = index.shape, (1,) * self.kernels.plane_rank
        else:
            rows, plane = index.shape[: self.axis], index.shape[self.axis :]
        if not self.launcher.is_partitioned:
            rows = (math.prod(rows),)
        ones = Shared(jnp.ones(classes, scores.dtype))
        return scores.reshape(*rows, classes, *plane), index.reshape((*rows, *plane)), ones

    def _launch_unreduced(self, kernel: Kernel, *tensors: Array | Shared, out: object) -> Array:
        rows = self.index.ndim if self.launcher.is_partitioned else None
        unused_total = Shared(jnp.full(1, 2, self.scores.dtype))
        return self.launcher(kernel, *tensors, NONE, SKIPPED, unused_total, out=out, rows=rows)
