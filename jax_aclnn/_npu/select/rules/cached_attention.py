"""Attention of one position to a cache. Its arrays are ``(batch, length, heads, size)``."""

from jax_aclnn._kernels.catalogue import CACHED_ATTENTION
from jax_aclnn._npu.ir.graph import Operation
from jax_aclnn._npu.select.builder import allocate, launch_into
from jax_aclnn._npu.select.copies import dense
from jax_aclnn._npu.select.selection import rule
from jax_aclnn._npu.select.values import Value

# The vendor's default for preTokens and nextTokens, and its mode for a scale by token and head.
_ALL_TOKENS, _BY_TOKEN_AND_HEAD = 2**31 - 1, 3


@rule("cached_attention")
def _cached_attention(op: Operation, query: Value, key: Value, value: Value, *rest: Value) -> Value:
    """After an int8 cache come its two scales. Last may come a mask that is true where hidden."""
    scales = ["keyScale", "valueScale"] if key.dtype != query.dtype else []
    given = {
        **dict(zip([*scales, "mask"], map(dense, rest), strict=False)),
        **{f"{name}Mode": _BY_TOKEN_AND_HEAD for name in scales},
        "query": dense(query),
        "key": (dense(key),),
        "value": (dense(value),),
        "heads": query.shape[2],
        "keyHeads": key.shape[2],
        "scale": float(op["scale"]),
        "preTokens": _ALL_TOKENS,
        "nextTokens": _ALL_TOKENS,
        "layout": "BSND",
        "hasLogSum": False,
        "out": (result := allocate(op.type)),
    }
    parameters = CACHED_ATTENTION.parameters
    launch_into(
        CACHED_ATTENTION, *(given.get(p.name, 0 if p.kind == "i64" else None) for p in parameters)
    )
    return result
