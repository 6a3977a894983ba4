"""Reads and edits one function of the graph, for the fusions."""

import collections
import heapq
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jax_aclnn._npu.ir.dtypes import is_float
from jax_aclnn._npu.ir.graph import Function, Operation, Var
from jax_aclnn._npu.ir.program import ArrayType, Shape


def without_ones(shape: Iterable[int]) -> Shape:
    return tuple(size for size in shape if size != 1)


class Rewriter:
    """A fusion gives a variable a new producer. What nobody reads any more then goes away.

    Attributes:
        producers: For the whole program, since a loop's body may read outer variables.
        users: The operations of this function that read each variable.
        positions: Where each operation of this function stands. A new one shares the position of
            the operation that the fusion is working on.
    """

    def __init__(self, function: Function, producers: dict[Var, Operation]) -> None:
        self.function, self.producers = function, producers
        self.results = set(function.results)
        self.users: dict[Var, dict[Operation, None]] = collections.defaultdict(dict)
        self.positions: dict[Operation, int] = {}
        self._reads: dict[Operation, list[Var]] = {}
        self._is_edited = False
        for position, op in enumerate(function.body):
            self._insert(op, position)
        self._position, self._source = 0, ""

    def operations(self, *names: str, last_first: bool = False) -> Iterator[Operation]:
        """Those with these names, unless an edit has removed them on the way."""
        for op in self.function.body[:: -1 if last_first else 1]:
            if op.name in names and op in self.positions:
                self.work_on(op)
                yield op

    def work_on(self, op: Operation) -> None:
        """New operations get its position and its source line."""
        self._position, self._source = self.positions[op], op.source

    def producer(self, var: Var, *names: str) -> Operation | None:
        op = self.producers.get(var)
        return op if op and op.name in names else None

    def position_of(self, var: Var) -> int:
        """What comes from outside the function is there before everything else."""
        op = self.producers.get(var)
        return self.positions.get(op, -1) if op else -1

    def only_user(self, var: Var, *names: str) -> Operation | None:
        if len(self.users[var]) != 1 or var in self.results:
            return None
        [op] = self.users[var]
        return op if op.name in names and op.operands.count(var) == 1 else None

    def feeding(self, var: Var, user: Operation, *names: str) -> Operation | None:
        """The producer of ``var``, if it would go away together with ``user``."""
        op = self.producer(var, *names)
        return op if op in self.positions and self.only_user(var, user.name) else None

    def number(self, var: Var) -> Any:
        """The Python number that all its elements are, or None if that is not known."""
        while op := self.producer(var, "broadcast_in_dim", "reshape", "convert"):
            if op.name == "convert" and op.type.dtype != op.operands[0].type.dtype:
                return None
            var = op.operands[0]
        if not (op := self.producer(var, "constant")):
            return None
        value = np.asarray(op["value"])
        is_uniform = value.size == 1 or (value.size > 0 and not any(value.strides))
        return value.flat[0].item() if is_uniform else None

    def before_widening(self, var: Var) -> Var:
        op = self.producer(var, "convert")
        return self.before_widening(op.operands[0]) if op and is_widening(op) else var

    def varying_along(self, var: Var, axes: Container[int]) -> Var | None:
        """The array that ``var`` repeats, if it varies along these axes and no other."""
        shape = var.type.shape
        varying = [axis for axis, size in enumerate(shape) if size != 1]
        wanted = [axis for axis in varying if axis in axes]
        while op := self.producer(var, "broadcast_in_dim", "reshape"):
            before, after = op.operands[0].type.shape, op.type.shape
            if op.name == "broadcast_in_dim":
                pairs = zip(op["broadcast_dimensions"], before, strict=True)
                places = [axis for axis, size in pairs if size != 1]
                if places != sorted(places):
                    break
                wide = (axis for axis, size in enumerate(after) if size != 1)
                varying = [v for v, axis in zip(varying, wide, strict=True) if axis in places]
            elif without_ones(before) != without_ones(after):
                break
            var = op.operands[0]
        return var if varying == wanted else None

    def add(
        self, name: str, operands: Sequence[Var], types: Sequence[ArrayType], **attributes: Any
    ) -> list[Var]:
        results = [Var(each) for each in types]
        op = Operation(name, list(operands), results, attributes, [], self._source, None)
        self._insert(op, self._position)
        return results

    def add_like(self, like: Operation, operands: Sequence[Var], shape: Shape) -> Var:
        """The operation ``like`` again, on other operands."""
        [result] = self.add(like.name, operands, [like.type._replace(shape=shape)])
        self.producers[result].attributes = like.attributes
        self.producers[result].regions = like.regions
        self.producers[result].source = like.source
        return result

    def convert(self, var: Var, dtype: np.dtype) -> Var:
        var = self.before_widening(var)
        if var.type.dtype == dtype:
            return var
        return self.add("convert", [var], [var.type._replace(dtype=dtype)])[0]

    def reshape(self, var: Var, shape: Shape) -> Var:
        assert math.prod(shape) == var.type.size
        return self.add("reshape", [var], [var.type._replace(shape=shape)])[0]

    def broadcast_scalar(self, var: Var, shape: Shape) -> Var:
        if var.type.shape:
            return var
        types = [var.type._replace(shape=shape)]
        return self.add("broadcast_in_dim", [var], types, broadcast_dimensions=())[0]

    def replace(self, var: Var, new: Var) -> None:
        """From now on ``var`` has the elements of ``new``, in its own shape and dtype."""
        old = self.producers[var]
        if new.type.dtype != var.type.dtype:
            # Its readers often narrow it again.
            for user in list(self.users[var]):
                if user.name == "convert" and user.type.dtype == new.type.dtype:
                    self._redefine(user.results[0], new)
            if old not in self.positions:
                return
            new = self.convert(new, var.type.dtype)
        self._redefine(var, new)

    def _redefine(self, var: Var, operand: Var) -> None:
        old = self.producers[var]
        op = Operation("reshape", [operand], [var], {}, [], old.source, None)
        self._insert(op, self.positions[old])
        old.results = [Var(each.type) if each is var else each for each in old.results]
        self.producers |= dict.fromkeys(old.results, old)
        self._remove_if_unused(old)

    def _insert(self, op: Operation, position: int) -> None:
        self._is_edited = True
        self.positions[op] = position
        self.producers |= dict.fromkeys(op.results, op)
        self._reads[op] = [*op.operands, *op.read_in_regions()]
        for var in self._reads[op]:
            self.users[var][op] = None

    def _remove_if_unused(self, first: Operation) -> None:
        pending = [first]
        while pending:
            op = pending.pop()
            if op not in self.positions or op.has_effects:
                continue
            if not any(self.users[var] or var in self.results for var in op.results):
                del self.positions[op]
                for var in self._reads.pop(op):
                    self.users[var].pop(op, None)
                    pending += filter(None, [self.producers.get(var)])

    def _bypass_aliases(self) -> None:
        """Their readers read the operands, so that the next fusion sees them side by side."""
        aliases = [
            op for op in self.positions if op.name == "reshape" and op.type == op.operands[0].type
        ]
        sources = {op.results[0]: op.operands[0] for op in aliases}

        def source_of(var: Var) -> Var:
            while var in sources:
                var = sources[var]
            return var

        for user in {user: None for var in sources for user in self.users[var]}:
            for var in self._reads[user]:
                self.users[var].pop(user, None)
            user.operands = list(map(source_of, user.operands))
            self._insert(user, self.positions[user])

    def reorder(self) -> None:
        """Write the edits into the function, with each operation after those that it reads."""
        if not self._is_edited:
            return
        self._bypass_aliases()
        for op in list(self.positions):
            self._remove_if_unused(op)
        # An operation keeps its turn, unless it must wait for one that it reads.
        waits_for = {
            op: set(filter(self.positions.__contains__, map(self.producers.get, reads)))
            for op, reads in self._reads.items()
        }
        turns = {op: (position, i, op) for i, (op, position) in enumerate(self.positions.items())}
        ready = sorted(turns[op] for op, earlier in waits_for.items() if not earlier)
        placed: dict[Operation, int] = {}
        while ready:
            op = heapq.heappop(ready)[2]
            placed[op] = len(placed)
            for user in {user for var in op.results for user in self.users[var]}:
                waits_for[user].remove(op)
                if not waits_for[user]:
                    heapq.heappush(ready, turns[user])
        assert len(placed) == len(turns), "a fusion made a cycle"
        self.function.body, self.positions, self._is_edited = list(placed), placed, False


def is_widening(convert: Operation) -> bool:
    """Whether it takes a float to one that holds it exactly."""
    before, after = convert.operands[0].type.dtype, convert.type.dtype
    return (
        is_float(before)
        and is_float(after)
        and (before == after or before.itemsize < after.itemsize)
    )
