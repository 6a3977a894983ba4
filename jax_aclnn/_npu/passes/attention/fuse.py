"""Replaces each attention that is found by the flash kernels."""

from collections.abc import Container, Iterator, Sequence

import numpy as np

from jax_aclnn._families.attention_arguments import LIMITS
from jax_aclnn._npu.ir.constants import number_of
from jax_aclnn._npu.ir.dtypes import FLOAT32, FLOATS
from jax_aclnn._npu.ir.graph import Operation, Var
from jax_aclnn._npu.passes.attention import decoding, masks, replacement
from jax_aclnn._npu.passes.attention.formulas import Attention
from jax_aclnn._npu.passes.attention.inputs import Mask, path_from_product
from jax_aclnn._npu.passes.attention.roles import Roles, arranged, assign_roles, combined
from jax_aclnn._npu.passes.attention.search import Search
from jax_aclnn._npu.passes.attention.trial import Trial
from jax_aclnn._npu.passes.factors import VIEWS, MismatchError, rearrange, resolved, size_of
from jax_aclnn._npu.passes.rewriter import Rewriter

_MOST_STEPS = 16
# Up to here the operator takes a bias as it is, in every dtype.
_LEAST_HIDING_BIAS = 60_000
_RESHARDINGS = "all_gather", "all_to_all", "collective_permute", "dynamic_slice"
_GRADIENTS = "query", "key", "value"


def fuse_attention(graph: Rewriter) -> None:
    for power, path, weighed in candidates(graph):
        try:
            _replace(graph, find(graph, power, path))
        except MismatchError as reason:
            # A classifier's gradient also multiplies its softmax by the operands of its product.
            if not weighed <= set(map(_origin, path[0].operands)):
                graph.work_on(path[0])
                graph.miss("attention", str(reason))
        graph.commit()


def candidates(graph: Rewriter) -> Iterator[tuple[Operation, list[Operation], set[Var]]]:
    """Each exponential between two products, the path to it, and the arrays that it weighs."""
    for power in graph.operations("exponential"):
        shift = power.operands[0].made_by("subtract")
        path = shift and power.type.size and path_from_product(shift.operands[0])
        if not path or not all(op in graph.positions for op in path):
            continue
        has_floats = all(x.type.dtype in FLOATS and x.type.size for x in path[0].operands)
        if has_floats and (weighed := _weighed_arrays(graph, power)):
            yield power, path, weighed


def _origin(var: Var) -> Var:
    while op := var.made_by(*VIEWS, "convert", *_RESHARDINGS):
        var = op.operands[op.results.index(var)]
    return var


def _weighed_arrays(graph: Rewriter, power: Operation) -> set[Var]:
    level, found = set(power.results), set[Var]()
    for _ in range(_MOST_STEPS):
        users = {op for var in level for op in graph.users[var] if len(op.results) == 1}
        products = (op for op in users if op.name == "dot_general")
        found |= {_origin(var) for op in products for var in op.operands if var not in level}
        level = {op.results[0] for op in users if op.is_elementwise or op.traits.is_view}
    return found


def find(
    graph: Rewriter, power: Operation, path: Sequence[Operation], ignored: Container[Operation] = ()
) -> Attention:
    try:
        if not (found := Search(graph, path, power, looks_far=True, ignored=ignored).run()).escapes:
            return found
    except MismatchError:
        pass
    return Search(graph, path, power, looks_far=False, ignored=ignored).run()


def _replace(graph: Rewriter, found: Attention) -> None:
    (query, key), value, cotangent = found.sides, found.value, found.cotangent
    if found.escapes or not found.outputs or not value:
        is_learned = found.bias and cotangent
        raise MismatchError(
            "its bias is learned" if is_learned else "its scores or weights are used elsewhere"
        )
    roles, head, value_size = assign_roles(found), resolved(found.head), found.value_size(value)
    sizes = {
        "tokens": max(size_of(roles.queries), size_of(roles.keys)),
        "heads": size_of(roles.key_heads + roles.group),
        "elements in a head": max(size_of(head), size_of(value_size)),
    }
    for (what, size), most in zip(sizes.items(), LIMITS, strict=True):
        if size > most:
            raise MismatchError(f"it has {size:,} {what}, and the kernel takes {most:,}")
    window, arrays = _split_masks(found.masks, roles)
    bias_may_hide = _bias_may_hide(found, bool(arrays))
    empty_rows = _empty_rows(found) if arrays else "nan" if bias_may_hide else "mean"
    dtype = _kernel_dtype(graph, found)
    graph.work_on(found.products[0])
    visible = [(_visible(graph, mask), mask.array) for mask in arrays]

    if not cotangent and not window and decoding.kernel_takes(found, roles, visible, dtype):
        decoding.replace(graph, found, roles, visible, empty_rows, dtype)
        return

    axes = {
        "query": roles.of_queries(head),
        "key": roles.of_keys(head),
        "value": roles.of_keys(value_size),
        "result": roles.of_queries(value_size),
    }
    operands = [
        arranged(graph, x.root, axes[name], dtype)
        for x, name in zip((query, key, value), _GRADIENTS, strict=True)
    ]
    if found.multipliers:
        scales = [(graph.convert(each.root.var, FLOAT32), each) for each in found.multipliers]
        operands.append(combined(graph, "multiply", scales, roles.of_queries([])))
    if found.bias:
        bias = graph.convert(found.bias.root.var, dtype), found.bias
        operands.append(combined(graph, "add", [bias], roles.of_scores()))
    if arrays:
        operands.append(combined(graph, "and", visible, roles.of_scores()))
    adds_mask = bias_may_hide or (bool(arrays) and found.masks[0].shown_if is None)
    flags = bool(found.multipliers), bool(found.bias), bool(arrays)
    options = replacement.Options(found.scale, window, *flags, empty_rows, adds_mask, bias_may_hide)

    backward = [placed.var.producer for name, placed, _ in found.outputs if name != "result"]
    [result] = graph.call(
        replacement.attend, *operands, options=options, is_differentiated=bool(backward)
    )
    results = {"result": result}
    if cotangent and backward and backward[0]:
        graph.work_on(backward[0])
        of_result = arranged(graph, cotangent.root, axes["result"], dtype)
        slopes = graph.call(replacement.gradients, of_result, *operands, options=options)
        results |= zip(_GRADIENTS, slopes, strict=True)
    for name, placed, _ in found.outputs:
        graph.replace(placed.var, rearrange(graph, results[name], axes[name], placed.axes))


def _visible(graph: Rewriter, mask: Mask) -> Var:
    var = mask.array.root.var
    if mask.shown_if is not None:
        return var if mask.shown_if else graph.elementwise("not", var)
    return graph.compare("EQ", var, graph.full(var.type, 0))


def _split_masks(given: Sequence[Mask], roles: Roles) -> tuple[tuple[int, int] | None, list[Mask]]:
    """The window that the masks which are known make together, and the others."""
    queries, keys = size_of(roles.queries), size_of(roles.keys)
    shown, known = np.ones(queries + keys - 1, bool), []
    lines = {
        tuple(roles.queries): masks.QUERY,
        tuple(roles.keys): masks.KEY,
        (): masks.Line(0, 0, 0),
    }
    for mask in given:
        var, axes = mask.array.root
        index = [lines.get(tuple(resolved(axis))) for axis in axes]
        if (elements := masks.by_distance(var, index, queries, keys)) is not None:
            shown &= elements == (mask.shown_if or 0)
            known.append(mask)
    distances = np.flatnonzero(shown) + 1 - queries
    is_band = distances.size and distances[-1] - distances[0] + 1 == distances.size
    # The last query must still reach a key.
    if not is_band or not distances[0] <= min(0, keys - queries) or distances[-1] < 0:
        return None, list(given)
    window = None if shown.all() else (-int(distances[0]), int(distances[-1]))
    return window, [mask for mask in given if not any(mask is each for each in known)]


def _bias_may_hide(found: Attention, may_have_empty_rows: bool) -> bool:
    """Beside a mask it must not, since the kernel's hidden keys never outweigh a visible one."""
    if not found.bias:
        return False
    largest = masks.largest_magnitude(found.bias.root.var)
    if not found.masks:
        return not largest < _LEAST_HIDING_BIAS
    # A row with no key has even weights only if float32 rounds the bias away.
    margin = 2**26 if may_have_empty_rows else 4
    if not all(largest * margin < -mask.fill for mask in found.masks):
        raise MismatchError("its bias may be low enough to undo its mask; add both up first")
    return False


def _empty_rows(found: Attention) -> str:
    """What the program gives a query that sees no key."""
    kinds = {(mask.fill, mask.shown_if is None) for mask in found.masks}
    is_added = found.masks[0].shown_if is None
    if len(kinds) == 1 and not (is_added and len(found.masks) > 1):
        for are_zeros in (False, True):
            found.zeroes_empty_rows = are_zeros
            if found.has_outputs_in(Trial(found.keys, 2, has_empty_rows=True)):
                is_nan = found.masks[0].fill == -np.inf
                return "zeros" if are_zeros else "nan" if is_nan else "mean"
    raise MismatchError("it is not known what a query gets if its masks hide every key")


def _kernel_dtype(graph: Rewriter, found: Attention) -> np.dtype:
    """Half precision only if all that enters and leaves is in it, and no product asks for more."""
    dtype = found.sides[0].root.var.type.dtype

    def is_exact(var: Var) -> bool:
        number = number_of(var)
        return var.type.dtype == dtype or (
            number is not None and float(dtype.type(number)) == number
        )

    inputs = filter(None, (*found.sides, found.value, found.cotangent, found.bias))
    asks_for_more = any(
        "HIGHEST" in op.attributes.get("precision_config", ()) for op in found.products
    )
    # A multiplier goes into the query, which rounds that once more.
    rounds_more = found.multipliers and found.products[0].type.dtype != dtype
    if asks_for_more or rounds_more or not all(is_exact(each.root.var) for each in inputs):
        return FLOAT32

    def is_rounded(var: Var) -> bool:
        readers = (op for op in graph.users[var] if found.inside.isdisjoint(op.results))
        return var.type.dtype == dtype or (
            var not in graph.results
            and all(op.name in (*VIEWS, "convert") and is_rounded(op.results[0]) for op in readers)
        )

    return dtype if all(is_rounded(output.var) for _, output, _ in found.outputs) else FLOAT32
