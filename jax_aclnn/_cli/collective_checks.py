"""What `selftest` runs on several NPUs: each collective, against NumPy."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

_AXIS = "devices"


class Check(NamedTuple):
    """``on_device`` gets one device's matrix, and ``on_host`` all of them, stacked."""

    belief: str
    on_device: Callable[[Array], Array]
    on_host: Callable[[np.ndarray], np.ndarray]


def _pass_on(x: Array) -> Array:
    count = lax.axis_size(_AXIS)
    return lax.ppermute(x, _AXIS, [(i, (i + 1) % count) for i in range(count)])


def _exchange_raggedly(x: Array) -> Array:
    """Rank r sends r elements of each row, which land at the end of its row there."""
    count, own = lax.axis_size(_AXIS), lax.axis_index(_AXIS)
    ranks, width = np.arange(count, dtype=np.int32), x.shape[1]
    same = np.ones_like(ranks)
    slices = ranks * width, own * same, ((own + 1) * width - own) * same, ranks
    received = lax.ragged_all_to_all(x.ravel(), x.ravel() * 0, *slices, axis_name=_AXIS)
    return received.reshape(x.shape)


def _exchanged_raggedly(x: np.ndarray) -> np.ndarray:
    result = np.zeros_like(x)
    for sender in range(1, len(x)):
        result[:, sender, -sender:] = x[sender, :, :sender]
    return result


CHECKS = {
    "all-reduce": Check(
        "HcclAllReduce sums exactly and wraps on overflow, and its maxima are exact.",
        lambda x: lax.psum(x, _AXIS) - lax.pmax(x, _AXIS),
        lambda x: x.sum(0, x.dtype) - x.max(0),
    ),
    "reduce-scatter": Check(
        "HcclReduceScatter gives each rank its share of the sum.",
        lambda x: lax.psum_scatter(x, _AXIS),
        lambda x: x.sum(0, x.dtype),
    ),
    "all-gather": Check(
        "HcclAllGather joins the ranks' arrays in order.",
        lambda x: lax.all_gather(x, _AXIS),
        lambda x: x,
    ),
    "all-to-all": Check(
        "HcclAlltoAll sends each rank its row.",
        lambda x: lax.all_to_all(x, _AXIS, 0, 0),
        lambda x: x.swapaxes(0, 1),
    ),
    "ragged all-to-all": Check(
        "HcclAlltoAllV takes empty slices and gaps, and writes nothing between them.",
        _exchange_raggedly,
        _exchanged_raggedly,
    ),
    "overlap": Check(
        "A collective on a second stream runs between two events, beside a kernel on the first.",
        lambda x: lax.all_gather(x, _AXIS).max(0) + lax.sort(x),
        lambda x: x.max(0) + np.sort(x),
    ),
    "permute": Check(
        "HcclBatchSendRecv passes arrays round a ring.", _pass_on, lambda x: np.roll(x, 1, 0)
    ),
}


def find_breach(check: Check, devices: Sequence[Any]) -> str | None:
    """In the shards of this process."""
    mesh, rows = Mesh(devices, (_AXIS,)), PartitionSpec(_AXIS)
    mapped = jax.shard_map(
        lambda x: check.on_device(x[0])[None], mesh=mesh, in_specs=rows, out_specs=rows
    )
    shape = len(devices), len(devices), 1001
    integers = np.random.default_rng(0).integers(-(2**31), 2**31, shape, np.int32)
    for x in (integers, (integers % 16).astype(np.float32), (integers % 16).astype(np.float16)):
        placed = jax.make_array_from_callback(shape, jax.NamedSharding(mesh, rows), x.__getitem__)
        result = jax.jit(mapped)(placed)
        expected = np.broadcast_to(check.on_host(x), result.shape)
        shards = result.addressable_shards
        if wrong := sum(
            np.count_nonzero(np.asarray(each.data) != expected[each.index]) for each in shards
        ):
            return f"{wrong:,} elements of {x.dtype} are wrong"
    return None
