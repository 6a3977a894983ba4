"""XLA's default generator, which JAX's ``rbg`` keys use, as a cipher applied to counters.

In that form it works on 32-bit words, so generated kernels can compute it.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_aclnn._npu.ir.dtypes import UINT32, UINT64, unsigned
from jax_aclnn._npu.ir.program import ArrayType
from jax_aclnn._npu.passes.rewriter import Rewriter

_WORDS = 4


def expand_philox(graph: Rewriter) -> None:
    for op in graph.operations("rng_bit_generator"):
        [state], bits = op.operands, op.results[1].type
        count = -(-bits.size * max(bits.dtype.itemsize // 4, 1) // _WORDS)
        if op["rng_algorithm"] != "THREE_FRY" and state.type.dtype == UINT64 and 0 < count < 2**31:
            *inputs, next_state = graph.call(_keys_and_counters, state, count=count)
            words = graph.add("philox4x32", inputs, [inputs[0].type] * _WORDS)
            graph.replace_operation(op, [next_state, *graph.call(_in_turn, *words, result=bits)])


def _keys_and_counters(state: Array, count: int) -> list[Array]:
    """The state is a 64-bit key and a 128-bit counter. In a short one the key is its high half."""
    words = list(lax.bitcast_convert_type(state, UINT32).ravel())
    key, start = words[:2], [*words[2:], *words[:2]][:_WORDS]
    following = jnp.stack([*key, *_plus(start, np.uint32(count))][: len(words)])
    keys = [lax.broadcast(word, (count,)) for word in key]
    counters = _plus(start, lax.iota(UINT32, count))
    return [*keys, *counters, lax.bitcast_convert_type(following.reshape(-1, 2), UINT64)]


def _plus(words: list[Array], step: Array | np.uint32) -> list[Array]:
    """Adds to a number whose lowest word comes first."""
    sums = []
    for word in words:
        sums.append(word + step)
        step = (sums[-1] < word).astype(UINT32)
    return sums


def _in_turn(*words: Array, result: ArrayType) -> Array:
    """An element takes a whole word, however narrow it is, or else two."""
    shape, dtype = result
    if dtype.itemsize == 8:
        pairs = jnp.stack(words).T.reshape(-1, 2)[: result.size]
        return lax.bitcast_convert_type(pairs, dtype).reshape(shape)
    narrow = jnp.stack([word.astype(unsigned(dtype)) for word in words])
    return lax.bitcast_convert_type(narrow.T.ravel()[: result.size], dtype).reshape(shape)
