"""From StableHLO to a program of launches. `PASSES` is the order of the graph's passes."""

import dataclasses

from jax_aclnn._npu.codegen import launches  # noqa: F401 (importing registers the rule)
from jax_aclnn._npu.codegen.target import Target, UnavailableError
from jax_aclnn._npu.frontend.read import read
from jax_aclnn._npu.ir.graph import Module
from jax_aclnn._npu.ir.program import Program
from jax_aclnn._npu.memory.buffer_assignment import assign_buffers
from jax_aclnn._npu.memory.overlap import overlap_transfers
from jax_aclnn._npu.passes import (
    all_reduces,
    argmax,
    barriers,
    branches,
    draws,
    gelu,
    host_trips,
    leaves,
    lookups,
    loops,
    masked_softmax,
    narrowing,
    norms,
    philox,
    products,
    ragged_dots,
    ragged_exchanges,
    simplify,
    softmax,
)
from jax_aclnn._npu.passes.attention import fuse as attention, residuals
from jax_aclnn._npu.passes.fusion import fuse, indexing, joins, layers
from jax_aclnn._npu.passes.host_memory import place_in_host_memory
from jax_aclnn._npu.passes.pipeline import Pass, run_passes
from jax_aclnn._npu.passes.types import complex_pairs, small
from jax_aclnn._npu.select import rules  # noqa: F401 (importing registers them)
from jax_aclnn._npu.select.selection import select_kernels

PASSES = (
    Pass(simplify.remove_dead_code, is_required=True, visits_inner_first=True),
    Pass(ragged_exchanges.read_ragged_exchanges, is_required=True),
    Pass(loops.capture_constant_carries),
    Pass(ragged_dots.group_ragged_dots),
    Pass(philox.expand_philox, is_required=True),
    Pass(barriers.see_through_barriers),
    Pass(simplify.fold_constants),
    Pass(branches.inline_known_branches, visits_inner_first=True),
    Pass(complex_pairs.split_complex, is_required=True, visits_scalar_bodies=True),
    Pass(small.widen_small_types, is_required=True, visits_scalar_bodies=True),
    Pass(simplify.remove_dead_code, is_required=True, visits_inner_first=True),
    Pass(argmax.recognise_argmax),
    Pass(branches.run_cheap_branches, visits_inner_first=True),
    Pass(products.apply_dot_algorithms),
    Pass(simplify.remove_identities),
    Pass(host_trips.join_host_operations),
    Pass(residuals.recompute_attention_residuals),
    Pass(loops.remove_dead_carries),
    # Whole layers come early, while their arithmetic still stands as JAX wrote it.
    Pass(attention.fuse_attention),
    Pass(products.multiply_thin_products),
    Pass(simplify.remove_identities),
    Pass(norms.fuse_norms),
    Pass(softmax.fuse_softmax),
    Pass(masked_softmax.fuse_masked_softmax, with_generated_kernels=False),
    Pass(gelu.fuse_gelu),
    Pass(simplify.fold_constants),
    Pass(narrowing.gather_before_widening),
    Pass(narrowing.narrow_products),
    Pass(narrowing.read_int8_weights),
    Pass(narrowing.narrow_sums),
    Pass(products.absorb_reversals),
    Pass(products.swap_factors),
    Pass(products.absorb_biases),
    Pass(lookups.scatter_in_float32),
    Pass(lookups.scatter_into_addends),
    Pass(draws.merge_small_draws, with_generated_kernels=False),
    Pass(all_reduces.fuse_all_reduces),
    Pass(leaves.join_leaves, with_generated_kernels=False),
    Pass(loops.hoist_loop_invariants, visits_inner_first=True),
    # This late, since a value that two patterns share would keep both from being fused.
    Pass(simplify.merge_repeats),
    Pass(simplify.multiply_out_powers, with_generated_kernels=True),
    Pass(layers.expand_layers, with_generated_kernels=True),
    Pass(indexing.expand_indexing, with_generated_kernels=True),
    Pass(joins.sink_joins, with_generated_kernels=True),
    Pass(simplify.merge_repeats, with_generated_kernels=True),
    Pass(fuse.fuse_elementwise, with_generated_kernels=True),
)


def compile_stablehlo(
    artifact: bytes, target: Target, replicas: int = 1, partitions: int = 1, device: int = 0
) -> Program:
    """The program that each device runs. New generated kernels are checked on ``device``."""
    try:
        return compile_module(read(artifact), target, replicas, partitions, device)
    except UnavailableError:
        return compile_module(read(artifact), Target(), replicas, partitions)


def compile_module(
    module: Module, target: Target, replicas: int, partitions: int, device: int = 0
) -> Program:
    """It changes ``module``, which then tells what the passes missed."""
    module = dataclasses.replace(place_in_host_memory(module), vector_cores=target.cores)
    disabled = run_passes(module, PASSES, later=[overlap_transfers.__name__])
    device_counts = {"replica_id": replicas, "partition_id": partitions}
    # Each time round, it does without the generated kernels that have failed.
    while True:
        program, generated = select_kernels(module, device_counts, target)
        if (binaries := target.binaries(generated, device)) is not None:
            break
    if overlap_transfers.__name__ not in disabled:
        program = overlap_transfers(program)
    return assign_buffers(dataclasses.replace(program, binaries=binaries))
