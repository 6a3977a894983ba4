"""The one way in which a pass changes a graph."""

import collections
import heapq
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jax_aclnn._npu.frontend.tracing import trace
from jax_aclnn._npu.ir.constants import distinct
from jax_aclnn._npu.ir.dtypes import BOOL, FLOATS, identity_of
from jax_aclnn._npu.ir.graph import Function, Missed, Module, Operation, Var
from jax_aclnn._npu.ir.program import ArrayType, Shape


class Rewriter:
    """Edits one function. A pass adds operations, and replaces variables by their results.

    An operation that nobody reads any more goes away at once. A pass may still name a variable
    that it has replaced, and then gets the replacement.

    Attributes:
        users: The operations of this function that read each variable, in their regions too.
        results: The variables that the function returns.
        positions: Where each operation stands. A new one shares the position of the operation that
            the pass is working on.
        remarks: Why the pass left something alone, for the dump.
    """

    def __init__(self, function: Function, module: Module) -> None:
        self.function, self.module, self.results = function, module, set(function.results)
        self.users: dict[Var, dict[Operation, None]] = collections.defaultdict(dict)
        self.positions: dict[Operation, int] = {}
        self.remarks: list[str] = []
        self._reads: dict[Operation, list[Var]] = {}
        self._removed: dict[Operation, int] = {}
        self._replacements: dict[Var, Var] = {}
        self._position, self._source = 0, ""
        for position, op in enumerate(function.body):
            self._insert(op, position)
        self._is_in_order, self.is_edited = True, False

    def operations(self, *names: str, last_first: bool = False) -> Iterator[Operation]:
        """Those with these names, or all. It works on each, and skips what an edit removed."""
        for op in self.function.body[:: -1 if last_first else 1]:
            if (op.name in names or not names) and op in self.positions:
                self.work_on(op)
                yield op

    def work_on(self, op: Operation) -> None:
        """New operations get its position and its source line."""
        self._position, self._source = self.positions[op], op.source

    def remark(self, reason: str) -> None:
        self.remarks.append(f"{self._source}: {reason}")

    def miss(self, name: str, reason: str) -> None:
        """A remark that users see too, in `explain`'s report."""
        self.remark(f"{name}: {reason}")
        self.module.missed.append(Missed(name, self._source, reason))

    def position_of(self, var: Var) -> int:
        """What comes from outside the function is there before everything else."""
        op = self.current(var).producer
        return self.positions.get(op, -1) if op else -1

    def is_read(self, var: Var) -> bool:
        return bool(self.users[var]) or var in self.results

    def only_user(self, var: Var, *names: str) -> Operation | None:
        if len(self.users[var]) != 1 or var in self.results:
            return None
        [op] = self.users[var]
        return op if op.name in names and op.operands.count(var) == 1 else None

    def single_use_producer(self, var: Var, *names: str) -> Operation | None:
        """The producer of ``var``, if it would go away together with its one reader."""
        op = var.made_by(*names)
        users = self.users[var]
        is_read_once = len(users) == 1 and self._reads[next(iter(users))].count(var) == 1
        return op if op in self.positions and is_read_once and var not in self.results else None

    def current(self, var: Var) -> Var:
        """What stands for ``var`` now."""
        while var in self._replacements:
            var = self._replacements[var]
        return var

    def add(
        self,
        name: str,
        operands: Sequence[Var],
        types: Sequence[ArrayType],
        regions: Sequence[Function] = (),
        **attributes: Any,
    ) -> list[Var]:
        return self._add(name, operands, types, regions, attributes, self._source)

    def add_like(
        self, like: Operation, operands: Sequence[Var], shape: Shape, **changes: Any
    ) -> Var:
        """The operation ``like`` again, on other operands and with these attributes changed."""
        types, attributes = [like.type._replace(shape=shape)], {**like.attributes, **changes}
        return self._add(like.name, operands, types, like.regions, attributes, like.source)[0]

    def constant(self, value: np.ndarray) -> Var:
        """Its broadcast axes become a broadcast, where patterns expect one."""
        axes = tuple(axis for axis, size in enumerate(distinct(value).shape) if size != 1)
        stored = distinct(value).reshape([value.shape[axis] for axis in axes])
        [var] = self.add("constant", [], [ArrayType(stored.shape, value.dtype)], value=stored)
        return self.broadcast(var, value.shape, axes)

    def full(self, like: ArrayType, number: float) -> Var:
        return self.constant(np.broadcast_to(np.array(number, like.dtype), like.shape))

    def elementwise(self, name: str, *operands: Var) -> Var:
        """The result has the type of the last operand."""
        return self.add(name, operands, [operands[-1].type])[0]

    def compare(self, direction: str, x: Var, y: Var) -> Var:
        types = [x.type._replace(dtype=BOOL)]
        return self.add("compare", [x, y], types, comparison_direction=direction)[0]

    def convert(self, var: Var, dtype: np.dtype) -> Var:
        var = before_widening(self.current(var))
        if var.type.dtype == dtype:
            return var
        return self.add("convert", [var], [var.type._replace(dtype=dtype)])[0]

    def reshape(self, var: Var, shape: Shape) -> Var:
        if var.type.shape == shape:
            return var
        return self.add("reshape", [var], [var.type._replace(shape=shape)])[0]

    def broadcast(self, var: Var, shape: Shape, axes: Sequence[int] = ()) -> Var:
        """``axes`` has the new place of each axis of ``var``."""
        if var.type.shape == shape and list(axes) == sorted(axes):
            return var
        types = [var.type._replace(shape=shape)]
        return self.add("broadcast_in_dim", [var], types, broadcast_dimensions=tuple(axes))[0]

    def slice(self, var: Var, starts: Sequence[int], shape: Shape) -> Var:
        """The window of this shape that has its first element at ``starts``."""
        [window] = self.add(
            "slice",
            [var],
            [var.type._replace(shape=shape)],
            start_indices=tuple(starts),
            limit_indices=tuple(map(operator.add, starts, shape)),
            strides=(1,) * len(shape),
        )
        return window

    def reduce(self, var: Var, combiner: str, axes: Sequence[int]) -> Var:
        """By ``"add"``, ``"maximum"`` or ``"minimum"``."""
        shape, dtype = var.type
        initial = self.full(ArrayType((), dtype), identity_of(combiner, dtype))
        body = scalar_body(combiner, dtype)
        kept = ArrayType(tuple(n for axis, n in enumerate(shape) if axis not in axes), dtype)
        return self.add("reduce", [var, initial], [kept], [body], dimensions=tuple(axes))[0]

    def call(self, function: Callable[..., Any], *operands: Var, **static: Any) -> list[Var]:
        """Add what the JAX function ``function(*operands, **static)`` computes.

        It is traced once for each set of types, so it should be a module's function.
        """
        traced = trace(function, tuple(var.type for var in operands), **static)
        return self.inline(traced, operands, self._source)

    def inline(self, function: Function, arguments: Sequence[Var], source: str = "") -> list[Var]:
        """Add a copy of the function's operations, with this source if one is given."""
        copy = function.copy(dict(zip(function.parameters, arguments, strict=True)), source)
        for op in copy.body:
            self._insert(op, self._position)
        return list(copy.results)

    def replace(self, var: Var, new: Var) -> None:
        """Whoever read ``var`` now reads ``new``, reshaped and converted to match.

        A reader that only converts it back to the dtype of ``new`` is replaced by ``new`` too.
        """
        var, new = self.current(var), self.current(new)
        if var is new or not self.is_read(var):
            return
        new = self.reshape(new, var.type.shape)
        if new.type.dtype != var.type.dtype:
            # Its readers often narrow it again.
            for user in list(self.users[var]):
                if user.name == "convert" and user.type.dtype == new.type.dtype:
                    self.replace(user.results[0], new)
            new = self.convert(new, var.type.dtype)
        self._restore(new)
        self._replacements[var], self._is_in_order, self.is_edited = new, False, True
        if var in self.results:
            self.results ^= {var} | ({new} - self.results)
        for user in self.users.pop(var):
            self.users[new][user] = None
            self._reads[user] = list(map(self.current, self._reads[user]))
            object.__setattr__(user, "operands", list(map(self.current, user.operands)))
        self._remove_if_unused(var.producer)

    def replace_operation(self, op: Operation, results: Sequence[Var]) -> None:
        """The operation goes even if it has effects, so what replaces it must have them too."""
        for var, new in zip(op.results, results, strict=True):
            self.replace(var, new)
        if op in self.positions:
            for producer in self._remove(op):
                self._remove_if_unused(producer)

    def reorder(self, order: Sequence[Operation]) -> None:
        """Give these their turns in this order. Any other comes just before its first reader."""
        positions = {op: position for position, op in enumerate(order)}
        for op in reversed(self.positions):
            readers = (positions.get(user) for var in op.results for user in self.users[var])
            first = min((each for each in readers if each is not None), default=len(order))
            self.positions[op] = positions.setdefault(op, first)
        self._is_in_order = False

    def remove_dead_code(self) -> None:
        for op in list(self.positions):
            self._remove_if_unused(op)

    def commit(self) -> None:
        """Write the edits into the function, with each operation after those that it reads."""
        if self._is_in_order:
            return
        self.remove_dead_code()
        # An operation keeps its turn, unless it must wait for one that it reads.
        waits_for = {
            op: {var.producer for var in reads if var.producer in self.positions}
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
        assert len(placed) == len(turns), "a pass made a cycle"
        object.__setattr__(self.function, "body", list(placed))
        self._substitute_in(self.function)
        self.positions, self._is_in_order = placed, True

    def _substitute_in(self, function: Function) -> None:
        """Regions are brought up to date only here, so that a replacement need not walk them."""
        object.__setattr__(function, "results", list(map(self.current, function.results)))
        for op in function.body:
            if function is not self.function:
                object.__setattr__(op, "operands", list(map(self.current, op.operands)))
            for region in op.regions:
                self._substitute_in(region)

    def _add(
        self,
        name: str,
        operands: Sequence[Var],
        types: Sequence[ArrayType],
        regions: Sequence[Function],
        attributes: Mapping[str, Any],
        source: str,
    ) -> list[Var]:
        results = list(map(Var, types))
        self._insert(
            Operation(name, operands, results, attributes, regions, source), self._position
        )
        return list(results)

    def _insert(self, op: Operation, position: int) -> None:
        self._is_in_order, self.is_edited, self.positions[op] = False, True, position
        reads = [*op.operands, *op.captures()] if op.regions else list(op.operands)
        if self._replacements or self._removed:
            reads = list(map(self.current, reads))
            object.__setattr__(op, "operands", reads[: len(op.operands)])
            for var in reads:
                self._restore(var)
        self._reads[op] = reads
        for var in reads:
            self.users[var][op] = None

    def _restore(self, var: Var) -> None:
        """A pass may come back to a variable whose last reader it has replaced."""
        if var.producer in self._removed:
            self._insert(var.producer, self._removed.pop(var.producer))

    def _remove(self, op: Operation) -> list[Operation | None]:
        """Returns the producers of what it read."""
        self._removed[op], reads = self.positions.pop(op), self._reads.pop(op)
        self._is_in_order, self.is_edited = False, True
        for var in reads:
            self.users[var].pop(op, None)
        return [var.producer for var in reads]

    def _remove_if_unused(self, first: Operation | None) -> None:
        pending = [first]
        while pending:
            if (op := pending.pop()) is None or op not in self.positions:
                continue
            if not any(map(self.is_read, op.results)) and not op.has_effects:
                pending += self._remove(op)


def scalar_body(combiner: str, dtype: np.dtype) -> Function:
    """For a reduction or a scatter."""
    *parameters, result = (Var(ArrayType((), dtype)) for _ in range(3))
    return Function(parameters, [Operation(combiner, parameters, [result], {}, (), "")], [result])


def before_widening(var: Var) -> Var:
    """The float that ``var`` is an exact conversion of, or else ``var``."""
    while (op := var.made_by("convert")) and is_widening(op):
        [var] = op.operands
    return var


def is_widening(convert: Operation) -> bool:
    before, after = convert.operands[0].type.dtype, convert.type.dtype
    is_wider = before == after or before.itemsize < after.itemsize
    return before in FLOATS and after in FLOATS and is_wider
