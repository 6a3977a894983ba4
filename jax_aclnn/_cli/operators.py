"""The kernels behind each public function."""

import collections

from jax_aclnn import primitives
from jax_aclnn._lowering.kernel import Kernel

DIRECTIONS = ("forward", "backward")


def kernels_by_operator() -> dict[str, dict[str, list[Kernel]]]:
    """For each operator, the kernels of each direction."""
    kernels: dict[str, dict[str, list[Kernel]]] = collections.defaultdict(
        lambda: {direction: [] for direction in DIRECTIONS}
    )
    for name, primitive in vars(primitives).items():
        if name.endswith("_p"):
            both = kernels[name.removesuffix("_p").removesuffix("_scalar")]
            both["forward"] += primitive.operator.forward_kernels
            both["backward"] += primitive.operator.backward_kernels
    return dict(kernels)
