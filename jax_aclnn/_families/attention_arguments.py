"""How the flash attention kernels are told of a mask, a window and a bias."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_aclnn._core.call import Call
from jax_aclnn._kernels.launcher import Shared
from jax_aclnn._numerics.attention import UNLIMITED, Window, least_bias

# The kernels' limits on the length, the heads and the size of a head.
LIMITS = 2**20, 256, 768
# Values of sparseMode. For the last two, a triangle of fixed size stands for a mask of any size.
_GIVEN_MASK, _CAUSAL, _BAND_FROM_THE_END = 0, 2, 4
_TRIANGLE_SIDE = 2048
# Up to this length, a mask of the scores' own size is much smaller than the triangle.
_LONGEST_WITH_OWN_MASK = 1024
# The vendor's default for preTokens and nextTokens.
_ALL_TOKENS = 2**31 - 1
# Values of innerPrecise. The second is slower.
_NO_EMPTY_ROWS, _CLEAR_EMPTY_ROWS = 0, 2
# Values of pseType. The kernels demand the second when there is no bias.
_BIAS_AFTER_SCALING, _NO_BIAS = 0, 1


def window_of(call: Call) -> Window:
    size = call["local_window_size"]
    left, right = size if isinstance(size, tuple) else (size, size)
    return Window(left, min(right, 0) if call["is_causal"] else right)


def kernel_dtype(call: Call) -> Any:
    """The kernels take one dtype, and rounding a bias would change the weights by a factor."""
    dtype = call["query"].dtype
    return dtype if call.operands.get("bias", call["query"]).dtype == dtype else jnp.float32


def may_have_empty_rows(call: Call) -> bool:
    return "mask" in call.operands or window_of(call).may_leave_a_query_empty(*_lengths(call))


def hidden(call: Call) -> Array:
    """The kernels' mask, which is true where ours is false, with the window in it."""
    window = window_of(call)
    if "mask" not in call.operands:
        return window.hides(*_lengths(call))[None]
    masked = ~call.with_batch_axes("mask", len(call.example_shape("query")))
    return masked | window.hides(*_lengths(call)) if window.is_limited else masked


def shared_arguments(call: Call) -> dict[str, Any]:
    """Those of both kernels, and the launcher's ``rows``."""
    batch = call.batch_shape + call.example_shape("query")[:-3]
    mask, mode, band = _mask_and_band(call, batch)
    before, after = (_ALL_TOKENS if side == UNLIMITED else side for side in band)
    return {
        "bias": _bias(call, batch) if "bias" in call.operands else None,
        "mask": mask,
        "scale": call["scale"],
        "preTokens": before,
        "nextTokens": after,
        "heads": call["query"].shape[-2],
        "innerPrecise": _CLEAR_EMPTY_ROWS if may_have_empty_rows(call) else _NO_EMPTY_ROWS,
        "sparseMode": mode,
        "pseType": _BIAS_AFTER_SCALING if "bias" in call.operands else _NO_BIAS,
        "rows": len(batch),
    }


def _lengths(call: Call) -> tuple[Any, Any]:
    return call["query"].shape[-3], call["key"].shape[-3]


def _mask_and_band(call: Call, batch: tuple[int, ...]) -> tuple[Array | Shared | None, int, Window]:
    """The mask, the sparse mode, and the band outside which the kernels skip whole tiles."""
    window, (queries, keys) = window_of(call), _lengths(call)
    if "mask" not in call.operands and not window.is_limited:
        return None, _GIVEN_MASK, window
    is_short = all(isinstance(n, int) and n <= _LONGEST_WITH_OWN_MASK for n in (queries, keys))
    if not may_have_empty_rows(call) and not is_short:
        if window == (UNLIMITED, 0):
            return _triangle(), _CAUSAL, Window()
        if band := _counted_from_the_end(window, queries, keys):
            return _triangle(), _BAND_FROM_THE_END, band
    # The kernels refuse some of the bands that leave a row empty.
    band = Window() if window.may_leave_a_query_empty(queries, keys) else window
    mask = hidden(call)
    if all(size == 1 for size in mask.shape[:-2]):
        whole = jnp.broadcast_to(mask.reshape(mask.shape[-2:]), (queries, keys))
        return Shared(whole), _GIVEN_MASK, band
    return jnp.broadcast_to(mask, (*batch, mask.shape[-3], queries, keys)), _GIVEN_MASK, band


def _triangle() -> Shared:
    return Shared(Window(right=0).hides(_TRIANGLE_SIDE, _TRIANGLE_SIDE))


def _counted_from_the_end(window: Window, queries: Any, keys: Any) -> Window | None:
    """The window around the diagonal that ends at the last key, if the kernels take it."""
    surplus = keys - queries
    if not isinstance(surplus, int):
        return None
    # The gradient's kernel shifts these in 32 bits.
    left, right = (min(side, LIMITS[0]) for side in window)
    if surplus != 0 and not (isinstance(queries, int) and right - surplus > -queries):
        return None
    return Window(left + surplus, right - surplus)


def _bias(call: Call, batch: tuple[int, ...]) -> Array | Shared:
    """It needs every head and key, and either every example or every query."""
    bias = call.with_batch_axes("bias", len(call.example_shape("query")))
    bias = jnp.maximum(bias, least_bias(bias.dtype)).astype(kernel_dtype(call))
    shape = call["query"].shape[-2], bias.shape[-2], call["key"].shape[-3]
    if all(size == 1 for size in bias.shape[:-3]) and bias.shape[-2] != 1:
        return Shared(jnp.broadcast_to(bias.reshape(bias.shape[-3:]), (1, *shape)))
    return jnp.broadcast_to(bias, (*batch, *shape))
