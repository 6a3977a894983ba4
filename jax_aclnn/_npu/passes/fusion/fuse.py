"""Gathers elementwise work and reductions into `fusion` operations, each of which is one launch.

Each root starts as a kernel of its own. Kernels merge if one reads the other's result, or both read
the same array. Last, small kernels that are alike, as an optimiser's are, share a launch.
"""

import collections
from collections.abc import Hashable, Iterable, Sequence

from jax_aclnn._npu.codegen.operations import RULES
from jax_aclnn._npu.frontend.sources import scope_of
from jax_aclnn._npu.ir.dtypes import FLOAT32, is_float
from jax_aclnn._npu.ir.graph import Operation, Var
from jax_aclnn._npu.ir.index_maps import IndexMap, invert
from jax_aclnn._npu.ir.nests import REDUCTIONS, Nest
from jax_aclnn._npu.ir.program import ArrayType
from jax_aclnn._npu.passes.fusion.expressions import Expressions
from jax_aclnn._npu.passes.fusion.fusible import MOST_FOR_ONE_CORE, Fusible
from jax_aclnn._npu.passes.fusion.groups import Group, merge
from jax_aclnn._npu.passes.fusion.roots import Root, find_roots
from jax_aclnn._npu.passes.fusion.schedule import Schedule, Unit
from jax_aclnn._npu.passes.rewriter import Rewriter

# A kernel that moves more than the first gains nothing from sharing a launch. The second bounds
# what sharing adds to the memory in use.
MOST_BATCHED_BYTES, MOST_BYTES_IN_A_BATCH = 2**25, 2**28
# CANN keeps room for about so many words of arguments in each launch.
MOST_ARGUMENTS, MOST_INSTANCES = 320, 64
# How many earlier readers of an array each one tries to join.
_SIBLINGS_TRIED = 4
# The rules need several launches for each of these.
_COMPOUND = (
    "threefry2x32", "philox4x32", "sign", "is_finite", "round_nearest_even", "round_nearest_afz",
    "fma", "reduce_precision", "log2", "argmax", "argmin", "quotient", "remainder",
)  # fmt: skip


def fuse_elementwise(graph: Rewriter) -> None:
    _split_reductions(graph)
    fuser = _Fuser(graph)
    for _ in range(2):
        fuser.merge_with_producers()
        fuser.merge_siblings()
    fuser.form_batches()
    fuser.rewrite()


def _split_reductions(graph: Rewriter) -> None:
    """The cores reduce a part each, and a second reduction combines those."""
    fusible = Fusible(graph)
    for op in graph.operations("reduce"):
        reduction, x = fusible.any_reduction(op), op.operands[0]
        if not reduction or reduction.parts < 2:
            continue
        is_shared = any(fusible.computes(user) for user in graph.users[x] if user is not op)
        if not is_shared and not fusible.has_neighbour(op):
            continue
        combiner, axes, parts = reduction
        dtype = FLOAT32 if is_float(x.type.dtype) else x.type.dtype
        types = [ArrayType((parts, *op.type.shape), dtype)]
        [terms] = graph.add("partial_reduce", [x], types, combiner=combiner, dimensions=axes)
        graph.replace(op.results[0], graph.reduce(terms, combiner, [0]))
    graph.commit()


class _Fuser:
    def __init__(self, graph: Rewriter) -> None:
        self._graph, self._made = graph, Expressions()
        self._tried: set[tuple[Unit, Unit]] = set()
        roots = find_roots(graph, Fusible(graph), self._made)
        units, needed = [], set(graph.results)
        for op in reversed(graph.function.body):
            if op.has_effects or not needed.isdisjoint(op.results):
                own = [root for root in roots.get(op, ()) if root.var in needed]
                units.append(self._unit_for(op, own))
                needed.update(units[-1].reads)
        self._schedule = Schedule(units[::-1], graph.results)

    def _unit_for(self, op: Operation, roots: Sequence[Root]) -> Unit:
        if not roots:
            return Unit([op], list(dict.fromkeys([*op.operands, *op.captures()])), op.results)
        groups: list[Group] = []
        for group in (Group([root]) for root in roots):
            both = merge(self._made, groups[-1], group, None) if groups else None
            if both and both.is_valid(lambda var: True):
                groups[-1] = both
            else:
                groups.append(group)
        return _unit([op], groups)

    def merge_with_producers(self) -> None:
        schedule = self._schedule
        for unit in schedule:
            pending = sorted(unit.reads, key=lambda var: var.type.nbytes) if unit.groups else []
            while pending and unit in schedule.positions:
                if producer := schedule.writers.get(var := pending.pop()):
                    unit = self._merge(producer, unit, var) or unit

    def merge_siblings(self) -> None:
        schedule = self._schedule
        for var in sorted(schedule.readers, key=lambda var: -var.type.nbytes):
            earlier: list[Unit] = []
            for unit in sorted(schedule.readers[var], key=schedule.positions.__getitem__):
                if not any(_reads_each_once(group, var) for group in unit.groups):
                    continue
                for other in earlier[: -_SIBLINGS_TRIED - 1 : -1]:
                    if joined := self._merge(other, unit, var):
                        earlier.remove(other)
                        unit = joined
                        break
                earlier.append(unit)

    def _merge(self, one: Unit, other: Unit, shared: Var) -> Unit | None:
        schedule = self._schedule
        first, second = pair = tuple(sorted((one, other), key=schedule.positions.__getitem__))
        if (
            first is second
            or not (first.groups and second.groups)
            or (first, second) in self._tried
        ):
            return None
        self._tried.add((first, second))
        if (in_the_way := schedule.in_the_way(first, second)) is None:
            return None
        early, late = (next((g for g in unit.groups if g.index_of(shared)), None) for unit in pair)
        if not (early and late and (group := merge(self._made, early, late, shared))):
            return None
        others = [each for unit in pair for each in unit.groups if each not in (early, late)]
        joined = _unit(first.operations + second.operations, [group, *others])
        if not (
            _are_apart(joined) and group.is_valid(lambda x: schedule.is_read_outside(x, *pair))
        ):
            return None
        schedule.join(first, second, joined, in_the_way)
        return joined

    def _nests(self, unit: Unit) -> tuple[list[Nest], dict[Var, int], dict[Var, int]]:
        """And the positions of its operands and of its results."""
        operands: dict[Var, int] = {}
        results: dict[Var, int] = {}

        def is_stored(var: Var) -> bool:
            return self._schedule.is_read_outside(var, unit)

        nests = [group.to_nest(is_stored, operands, results) for group in unit.groups]
        return nests, operands, results

    def form_batches(self) -> None:
        alike: dict[Hashable, list[tuple[Unit, int, int]]] = collections.defaultdict(list)
        for unit in (unit for unit in self._schedule if unit.groups):
            nests = self._nests(unit)[0]
            if (nbytes := sum(map(_moved_bytes, nests))) <= MOST_BATCHED_BYTES:
                alike[tuple(map(_likeness, nests))].append((unit, nbytes, _most_instances(nests)))
        for members in alike.values():
            batch: Unit | None = None
            count = total = 0
            for unit, nbytes, most in members:
                has_room = count < most and total + nbytes <= MOST_BYTES_IN_A_BATCH
                if batch and has_room and (joined := self._batch(batch, unit)):
                    batch, count, total = joined, count + 1, total + nbytes
                else:
                    batch, count, total = unit, 1, nbytes

    def _batch(self, *pair: Unit) -> Unit | None:
        first, second = sorted(pair, key=self._schedule.positions.__getitem__)
        if not set(first.writes).isdisjoint(second.reads):
            return None
        if (in_the_way := self._schedule.in_the_way(first, second)) is None:
            return None
        joined = Unit(
            first.operations + second.operations,
            list(dict.fromkeys([*first.reads, *second.reads])),
            [*first.writes, *second.writes],
            [*first.groups, *second.groups],
        )
        if not _are_apart(joined):
            return None
        self._schedule.join(first, second, joined, in_the_way)
        return joined

    def rewrite(self) -> None:
        graph, order, replacements = self._graph, list[Operation](), dict[Var, Var]()
        for unit in self._schedule:
            nests, operands, results = self._nests(unit) if unit.groups else ([], {}, {})
            if not _saves_launches(unit, nests):
                order += unit.operations
                continue
            joins = tuple(i for var, i in results.items() if var.made_by("concatenate"))
            updates = {}
            for var, i in results.items():
                if op := var.made_by("dynamic_update_slice"):
                    array, update, *starts = op.operands
                    positions = [operands.setdefault(x, len(operands)) for x in (array, *starts)]
                    updates[i] = update.type, positions
            graph.work_on(_dearest(unit))
            types = [var.type for var in results]
            new = graph.add("fusion", [*operands], types, nests=nests, joins=joins, updates=updates)
            replacements.update(zip(results, new, strict=True))
            order += filter(None, [new[0].producer])
        if replacements:
            graph.reorder(order)
        for old, new_var in replacements.items():
            graph.replace(old, new_var)


def _dearest(unit: Unit) -> Operation:
    """The largest result of the layer that does most of the work. Reports charge it all to that."""
    sizes: collections.Counter[str] = collections.Counter()
    pending, seen = list(unit.operations), {*unit.reads, *unit.writes}
    while pending:
        op = pending.pop()
        sizes[scope_of(op.source)] += 0 if op.traits.is_view else op.type.size
        pending += filter(None, (var.producer for var in set(op.operands) - seen))
        seen.update(op.operands)
    return max(unit.operations, key=lambda op: (sizes[scope_of(op.source)], op.type.size))


def _updates_among(operations: Iterable[Operation]) -> list[Operation]:
    return [op for op in operations if op.name == "dynamic_update_slice"]


def _unit(operations: list[Operation], groups: Sequence[Group]) -> Unit:
    writes = {root.var: None for group in groups for root in group.roots}
    reads = [var for group in groups for var, _ in group.loads if var not in writes]
    reads += [x for op in _updates_among(operations) for x in (op.operands[0], *op.operands[2:])]
    return Unit(operations, list(dict.fromkeys(reads)), list(writes), groups)


def _are_apart(unit: Unit) -> bool:
    """A kernel's nests run in any order, so none may read what another writes or updates."""
    updated = {op.operands[0] for op in _updates_among(unit.operations)}
    written = updated.union(unit.writes)
    return updated.isdisjoint(unit.writes) and not any(
        var in updated or (var in written and var not in group.own)
        for group in unit.groups
        for var, _ in group.loads
    )


def _reads_each_once(group: Group, var: Var) -> bool:
    index = group.index_of(var)
    return bool(index and index.distinct == index.size)


def _moved_bytes(nest: Nest) -> int:
    arrays = ((nest.body[i], index) for i, (index, array) in nest.accesses.items() if array >= 0)
    return sum(index.distinct * node.dtype.itemsize for node, index in arrays)


def _likeness(nest: Nest) -> Hashable:
    """Nests that agree in this usually share their code."""
    strides = (each.positions.strides for each in nest.accesses.values())
    return nest.body, tuple(tuple(map(bool, each)) for each in strides)


def _most_instances(nests: Iterable[Nest]) -> int:
    """A power of two. Scalars are mostly the same for all, and are then passed once."""
    accesses = [each.positions for nest in nests for each in nest.accesses.values()]
    rank = max(len(index.shape) for index in accesses)
    words = sum(index.distinct > 1 for index in accesses) + 2 * rank + 1
    words = max(words, len(accesses) // 2) if rank else len(accesses) + 2
    return min(MOST_INSTANCES, 2 ** max(MOST_ARGUMENTS // words, 1).bit_length() // 2)


def _saves_launches(unit: Unit, nests: Sequence[Nest]) -> bool:
    """A single aclnn kernel needs no compiling, so it stays."""
    names = [op.name for op in unit.operations]
    launches = names.count("concatenate") + names.count("dynamic_update_slice")
    for nest in nests:
        for i, node in enumerate(nest.body):
            launches += node.name in (*RULES, *REDUCTIONS, "iota")
            launches += node.name in _COMPOUND or node.attribute in _COMPOUND
            launches += node.name == "clamp" and is_float(node.dtype)
            launches += node.name == "load" and _is_copied_first(nest.accesses[i].positions)
    return launches > 1 or "partial_reduce" in names


def _is_copied_first(index: IndexMap) -> bool:
    """CANN does that with a view that has gaps. It matters if the view is large."""
    has_gaps = index.size == index.distinct and not invert(index._replace(offset=0))
    return has_gaps and index.strides[-1] == 1 and index.size > MOST_FOR_ONE_CORE
