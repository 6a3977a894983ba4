"""The same elementwise work on many arrays, as in an optimiser, runs once on their concatenation.

A *pack* has one variable for each leaf. Starting from results that are computed alike, each pack is
computed from the packs of its operands, down to where the leaves differ. There they are joined, and
the results are split again. The foreach kernels would not do: they stop at 50 arrays.
"""

import collections
from collections.abc import Hashable, Iterable, Sequence

from jax_aclnn._npu.ir import dtypes
from jax_aclnn._npu.ir.constants import number_of, plain_combiner
from jax_aclnn._npu.ir.graph import Operation, Var
from jax_aclnn._npu.passes.joining import concatenated, joined_type, reorderable_sums, sum_of
from jax_aclnn._npu.passes.likeness import Likeness
from jax_aclnn._npu.passes.rewriter import Rewriter

Pack = tuple[Var, ...]

FEWEST_LEAVES = 4
# Past the first, copying a leaf costs more than its own launches. The second bounds the memory.
MOST_LEAF_BYTES, MOST_PACK_BYTES = 2**24, 2**28


def join_leaves(graph: Rewriter) -> None:
    sums = sum(op.name == "reduce" and not op.type.shape for op in graph.function.body)
    if max(len(graph.results), sums) < FEWEST_LEAVES:
        return
    joiner = _Joiner(graph)
    # The new parameters come first, since the new moments are among their operands.
    seeds = sorted(
        dict.fromkeys(graph.function.results), key=lambda var: -joiner.likeness.depth(var)
    )
    for pack in joiner.partition(seeds):
        if len(rest := [var for var in pack if var not in joiner.replaced]) >= FEWEST_LEAVES:
            joiner.join_results(tuple(rest))
    for op, terms in reorderable_sums(graph):
        if not op.type.shape:
            joiner.join_totals(op, terms)


class _Joiner:
    """Remembers its packs, so that an update and a norm share the concatenated gradients.

    Attributes:
        joined: The concatenation of each pack that has one.
        packs: For each variable, a pack that holds it.
    """

    def __init__(self, graph: Rewriter) -> None:
        self.graph, self.likeness = graph, Likeness(graph)
        self.joined: dict[Pack, Var] = {}
        self.packs: dict[Var, Pack] = {}
        self.results, self.replaced = set(graph.results), set[Var]()

    def partition(self, leaves: Iterable[Var]) -> list[Pack]:
        alike: dict[Hashable, list[list[Var]]] = collections.defaultdict(lambda: [[]])
        room: dict[Hashable, int] = collections.defaultdict(lambda: MOST_PACK_BYTES)
        for var in leaves:
            if self.likeness.step(var) and 0 < var.type.nbytes <= MOST_LEAF_BYTES:
                key = self.likeness.formula(var)
                if var.type.nbytes > room[key]:
                    alike[key].append([])
                    room[key] = MOST_PACK_BYTES
                alike[key][-1].append(var)
                room[key] -= var.type.nbytes
        return [tuple(p) for packs in alike.values() for p in packs if len(p) >= FEWEST_LEAVES]

    def _operand_packs(self, pack: Pack) -> list[Pack] | None:
        """None if the leaves are not computed alike."""
        steps = list(map(self.likeness.step, pack))
        ops = [step.operation for step in steps if step and steps[0] and step.kind == steps[0].kind]
        rows = map(self.likeness.operands.__getitem__, ops)
        return list(zip(*rows, strict=True)) if len(ops) == len(pack) else None

    def _plan(self, last: Pack) -> list[Pack]:
        """The packs that ``last`` still needs, with each after its operands."""
        planned: dict[Pack, None] = {}
        pending = [last]
        while pending:
            operands = [] if pending[-1] in self.joined else self._operand_packs(pending[-1]) or []
            if missing := [p for p in operands if p not in planned and p not in self.joined]:
                pending += missing
            else:
                planned[pending.pop()] = None
        return [pack for pack in planned if pack not in self.joined]

    def _join(self, plan: Sequence[Pack]) -> None:
        graph = self.graph
        for pack in plan:
            operands, step = self._operand_packs(pack), self.likeness.step(pack[0])
            if operands and step:
                shape = joined_type(pack).shape
                inputs = [self.joined[each] for each in operands]
                inputs = [x if x.type.shape else graph.broadcast(x, shape) for x in inputs]
                self.joined[pack] = graph.add_like(step.operation, inputs, shape)
            elif self.likeness.is_one_scalar(pack):
                scalar = pack[0].type._replace(shape=())
                [self.joined[pack]] = graph.add("first_element", pack[:1], [scalar])
                continue
            else:
                self.joined[pack] = concatenated(graph, pack)
            self.packs |= dict.fromkeys(pack, pack)

    def join_results(self, last: Pack) -> None:
        graph, plan = self.graph, self._plan(last)
        computed = [pack for pack in plan if self._operand_packs(pack)]
        inputs = [pack for pack in plan if not self._operand_packs(pack)]
        outputs: list[Pack] = []
        taken = set(self.replaced)
        for pack in computed if last in computed else [last]:
            are_new = taken.isdisjoint(pack) and len(set(pack)) == len(pack)
            if are_new and self.results.issuperset(pack):
                outputs.append(pack)
                taken.update(pack)
        copies = len(outputs) + sum(not self.likeness.is_one_scalar(pack) for pack in inputs)
        is_cheaper = last in self.joined or len(computed) * (len(last) - 1) > copies
        reused = {last, *(each for pack in computed for each in self._operand_packs(pack) or ())}
        needed = [graph.current(var) for pack in inputs for var in pack]
        needed += [self.joined[pack] for pack in reused if pack in self.joined]
        if not is_cheaper or not self._reached_from(outputs).isdisjoint(needed):
            return
        graph.work_on(self.likeness.steps[last[0]].operation)
        self._join(plan)
        for pack in outputs:
            types = [var.type._replace(shape=(var.type.size,)) for var in pack]
            pieces = graph.add("split", [self.joined[pack]], types)
            for var, piece in zip(pack, pieces, strict=True):
                graph.replace(var, piece)
            self.replaced.update(pack)

    def _reached_from(self, outputs: Sequence[Pack]) -> set[Var]:
        """One leaf may need another's result, as the steps of an unrolled loop do."""
        reached = {var for pack in outputs for var in pack}
        pending = list(reached)
        while pending:
            users = self.graph.users[pending.pop()]
            pending += (found := {var for op in users for var in op.results} - reached)
            reached |= found
        return reached

    def join_totals(self, last: Operation, terms: list[Var]) -> None:
        """A sum of each leaf's sum, as in a global norm, is one sum for each pack."""
        graph = self.graph
        totals = filter(None, map(self._total_of_leaf, terms))
        sums = {self.likeness.operands.get(op, op.operands)[0]: op for op in totals}
        reduction = next((op for op in sums.values() if op.name == "reduce"), None)
        if not reduction or len(set(terms)) < len(terms):
            return
        if not (packs := self._packs_among(list(sums))):
            return
        joined = []
        for pack in packs:
            self._join(self._plan(pack))
            operands = self.joined[pack], reduction.operands[1]
            joined.append(graph.add_like(reduction, operands, (), dimensions=(0,)))
        covered = {sums[var].results[0] for pack in packs for var in pack}
        rest = [var for var in terms if var not in covered and number_of(var) != 0]
        graph.replace(last.results[0], sum_of(graph, joined + rest))

    def _total_of_leaf(self, var: Var) -> Operation | None:
        if op := var.made_by("reshape"):  # the sum of one element
            return op if op.operands[0].type.shape else None
        op = var.producer
        return (
            op if op and plain_combiner(op) == "add" and op.type.dtype == dtypes.FLOAT32 else None
        )

    def _packs_among(self, leaves: Sequence[Var]) -> list[Pack]:
        """Where it can, in the order of a concatenation that is there already."""
        by_pack: dict[Pack, dict[Var, Var]] = collections.defaultdict(dict)
        for leaf in leaves:
            var = leaf
            while var not in self.packs and (step := self.likeness.step(var)):
                operands = self.likeness.operands[step.operation]
                var = next(x for x in operands if x not in self.likeness.scalars)
            if var in self.packs:
                by_pack[self.packs[var]][var] = leaf
        packs = [
            tuple(map(found.__getitem__, pack))
            for pack, found in by_pack.items()
            if found.keys() == set(pack) and len(found) == len(pack)
        ]
        packed = {var for pack in packs for var in pack}
        return packs + self.partition(var for var in leaves if var not in packed)
