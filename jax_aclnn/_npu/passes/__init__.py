"""Replace groups of operations by one that a single kernel does."""

from jax_aclnn._npu.ir.graph import Function, Operation, Var
from jax_aclnn._npu.passes.all_reduces import fuse_all_reduces
from jax_aclnn._npu.passes.branches import run_cheap_branches
from jax_aclnn._npu.passes.draws import merge_small_draws
from jax_aclnn._npu.passes.gelu import fuse_gelu
from jax_aclnn._npu.passes.inverses import cancel_inverses
from jax_aclnn._npu.passes.leaves import join_leaves
from jax_aclnn._npu.passes.lookups import fuse_lookups
from jax_aclnn._npu.passes.norms import fuse_norms
from jax_aclnn._npu.passes.products import fuse_products
from jax_aclnn._npu.passes.rewriter import Rewriter
from jax_aclnn._npu.passes.scaled_sums import fuse_scaled_sums
from jax_aclnn._npu.passes.softmax import fuse_softmax

# Whole layers come early, while their arithmetic still stands as JAX wrote it.
FUSIONS = (
    cancel_inverses,
    fuse_norms,
    fuse_softmax,
    fuse_gelu,
    fuse_products,
    fuse_lookups,
    fuse_scaled_sums,
    merge_small_draws,
    fuse_all_reduces,
    join_leaves,
)


def fuse(main: Function) -> None:
    run_cheap_branches(main)
    _fuse(main, {result: op for op in main.walk() for result in op.results})


def _fuse(function: Function, producers: dict[Var, Operation]) -> None:
    for op in function.body:
        for region in op.regions if op.name in ("while", "case") else ():
            _fuse(region, producers)
    graph = Rewriter(function, producers)
    graph.reorder()
    for fusion in FUSIONS:
        fusion(graph)
        graph.reorder()
