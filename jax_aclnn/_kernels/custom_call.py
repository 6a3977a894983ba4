"""The primitive that stands for one custom call. It is bound only while lowering."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_aclnn._compat import vary_alike
from jax_aclnn._kernels import targets

_custom_call_p = Primitive("aclnn_custom_call")
_custom_call_p.multiple_results = True


def custom_call(
    operands: Sequence[Array],
    results: Sequence[jax.ShapeDtypeStruct],
    attributes: Mapping[str, Any],
    *,
    rows: int,
    shared: Sequence[int],
    aliases: Mapping[int, int],
) -> list[Array]:
    """Call the handler. XLA may partition the first ``rows`` axes of every buffer.

    The operands in ``shared`` only repeat themselves along those axes. ``aliases`` maps an operand
    to the result that takes over its memory.
    """
    return _custom_call_p.bind(
        *vary_alike(operands),
        results=tuple(results),
        attributes=tuple(attributes.items()),
        rows=rows,
        shared=tuple(shared),
        aliases=tuple(aliases.items()),
    )


@_custom_call_p.def_abstract_eval
def _abstract_eval(*operands: Any, results: Sequence[jax.ShapeDtypeStruct], **_: Any) -> list[Any]:
    # Updating an operand keeps the mesh and the axes that it varies over.
    like = operands[0]
    sharding = like.sharding.update(spec=jax.P())
    return [
        like.update(shape=result.shape, dtype=result.dtype, weak_type=False, sharding=sharding)
        for result in results
    ]


def _sharding_rule(ctx: mlir.LoweringRuleContext, rows: int, shared: Sequence[int]) -> str:
    """Shardy's rule: the rows are common factors, and every other axis is its own."""
    names = itertools.chain("ijklmnopqrstuvwxyz", (f"z_{n}" for n in itertools.count(1)))
    row_factors = list(itertools.islice(names, rows))
    sizes = dict(zip(row_factors, ctx.avals_out[0].shape, strict=False))

    def factors(aval: Any, has_rows: bool) -> str:
        common = row_factors if has_rows else []
        own = {next(names): size for size in aval.shape[len(common) :]}
        sizes.update(own)
        return f"[{', '.join([*common, *own])}]"

    operands = ", ".join(factors(aval, i not in shared) for i, aval in enumerate(ctx.avals_in))
    results = ", ".join(factors(aval, True) for aval in ctx.avals_out)
    listed = ", ".join(f"{name}={size}" for name, size in sizes.items())
    return f"#sdy.op_sharding_rule<({operands})->({results}) {{{listed}}}, custom>"


def _lower(
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    attributes: tuple[tuple[str, Any], ...],
    rows: int,
    shared: tuple[int, ...],
    aliases: tuple[tuple[int, int], ...],
    **_: Any,
) -> Any:
    extra: dict[str, Any] = {}
    if rows:
        extra["mhlo.frontend_attributes"] = mlir.ir_attribute({"num_batch_dims": str(rows)})
        avals: list[Any] = [*ctx.avals_in, *ctx.avals_out]
        if not any(jax.export.is_symbolic_dim(size) for aval in avals for size in aval.shape):
            extra["sdy.sharding_rule"] = mlir.ir.Attribute.parse(_sharding_rule(ctx, rows, shared))
    named = dict(attributes)
    rule = jax.ffi.ffi_lowering(
        targets.target_name(named["kernel"]),
        operand_output_aliases=dict(aliases),
        extra_attributes=extra,
    )
    return rule(ctx, *operands, **named)


mlir.register_lowering(_custom_call_p, _lower)
