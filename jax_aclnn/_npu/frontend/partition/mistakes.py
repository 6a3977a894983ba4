"""Refuse a program that the partitioner of this jaxlib gets wrong."""

import jax
from jax.extend.mlir import ir

from jax_aclnn._compat import PARTITIONER_MISPLACES_POOLING_GRADIENTS
from jax_aclnn._npu.errors import UnimplementedError, called_from
from jax_aclnn._npu.frontend.partition.editing import find, name_of_maker
from jax_aclnn._npu.frontend.sources import source_of
from jax_aclnn._npu.ir.attributes import by_name


def refuse_known_mistakes(module: ir.Module) -> None:
    if not PARTITIONER_MISPLACES_POOLING_GRADIENTS:
        return
    for cut in find(module, ("stablehlo.dynamic_slice",)):
        if name_of_maker(cut.operands[0]) != "stablehlo.select_and_scatter":
            continue
        op = cut.operands[0].owner
        attributes = by_name(op.attributes)
        windows = list(attributes.get("window_dimensions", ()))
        strides = list(attributes.get("window_strides", [1] * len(windows)))
        # On a split axis, a `select` gives the first device its own start. That start is wrong if
        # the windows overlap by a stride or more.
        for window, stride, start in zip(windows, strides, list(cut.operands)[1:], strict=False):
            if window >= 2 * stride and name_of_maker(start) == "stablehlo.select":
                raise UnimplementedError(
                    f"The partitioner of JAX {jax.__version__} misplaces the gradient of a max or "
                    f"min pooling that is sharded along a pooled axis, with a window of {window} "
                    f"and a stride of {stride}. Shard another axis, or upgrade to JAX 0.12."
                    f"{called_from(source_of(str(op.location)))}"
                )
