"""From StableHLO to a program of launches. `PASSES` is the order of the graph's passes."""

from jax_aclnn._npu.frontend.read import read
from jax_aclnn._npu.ir.graph import Module
from jax_aclnn._npu.ir.program import Program
from jax_aclnn._npu.memory.buffer_assignment import assign_buffers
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
    products,
    ragged_dots,
    scaled_sums,
    simplify,
    softmax,
)
from jax_aclnn._npu.passes.attention import fuse as attention, residuals
from jax_aclnn._npu.passes.pipeline import Pass, run_passes
from jax_aclnn._npu.passes.types import complex_pairs, small
from jax_aclnn._npu.select import rules  # noqa: F401 (importing registers them)
from jax_aclnn._npu.select.selection import select_kernels

PASSES = (
    Pass(simplify.remove_dead_code, is_required=True, visits_inner_first=True),
    Pass(loops.capture_constant_carries),
    Pass(ragged_dots.group_ragged_dots),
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
    Pass(norms.fuse_norms),
    Pass(softmax.fuse_softmax),
    Pass(masked_softmax.fuse_masked_softmax),
    Pass(gelu.fuse_gelu),
    Pass(simplify.fold_constants),
    Pass(narrowing.gather_before_widening),
    Pass(narrowing.narrow_products),
    Pass(narrowing.read_int8_weights),
    Pass(narrowing.narrow_sums),
    Pass(products.absorb_reversals),
    Pass(products.swap_factors),
    Pass(products.absorb_biases),
    Pass(lookups.share_range_checks),
    Pass(lookups.scatter_into_addends),
    Pass(scaled_sums.fuse_scaled_sums),
    Pass(draws.merge_small_draws),
    Pass(all_reduces.fuse_all_reduces),
    Pass(leaves.join_leaves),
    Pass(loops.hoist_loop_invariants, visits_inner_first=True),
    # Last, since a value that two patterns share would keep both from being fused.
    Pass(simplify.merge_repeats),
)


def compile_stablehlo(artifact: bytes, replicas: int = 1, partitions: int = 1) -> Program:
    """The program that each device runs."""
    return compile_module(read(artifact), replicas, partitions)


def compile_module(module: Module, replicas: int, partitions: int) -> Program:
    """It changes ``module``, which then tells what the passes missed."""
    run_passes(module, PASSES)
    device_counts = {"replica_id": replicas, "partition_id": partitions}
    return assign_buffers(select_kernels(module, device_counts))
