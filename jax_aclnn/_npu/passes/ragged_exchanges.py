"""Reads `lax.ragged_all_to_all`, which reaches us as a custom call."""

import json

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_aclnn._npu.frontend.overrides import RAGGED_EXCHANGE
from jax_aclnn._npu.passes.rewriter import Rewriter


def read_ragged_exchanges(graph: Rewriter) -> None:
    for op in graph.operations("custom_call"):
        if op["call_target_name"] != RAGGED_EXCHANGE:
            continue
        groups = np.array(json.loads(op["backend_config"]), np.int64)
        x, output, offsets, *_ = op.operands
        if offsets.type.size % groups.shape[1]:
            raise ValueError(
                f"ragged_all_to_all has {offsets.type.size} slices, which {groups.shape[1]} "
                f"devices cannot share evenly. It is called from {op.source}."
            )
        if not (x.type.size and output.type.size):
            results = [output]
        elif groups.shape[1] == 1:
            results = graph.call(_copy_slices, *op.operands[:5])
        else:
            results = graph.add("ragged_all_to_all", op.operands, [op.type], replica_groups=groups)
        graph.replace_operation(op, results)


def _copy_slices(x: Array, output: Array, sources: Array, sizes: Array, targets: Array) -> Array:
    """For a device that is alone."""
    sources, sizes, targets = (each.astype(np.int32) for each in (sources, sizes, targets))
    within = jnp.arange(len(output), dtype=np.int32)[:, None] - targets
    is_inside = (within >= 0) & (within < sizes)
    rows = jnp.where(is_inside, sources + within, -1).max(1)
    is_written = jnp.expand_dims(rows >= 0, range(1, output.ndim))
    return jnp.where(is_written, jnp.take(x, rows, 0, mode="clip"), output)
