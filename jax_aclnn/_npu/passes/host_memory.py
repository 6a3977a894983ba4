"""Finds the arrays that live in pinned host memory, and makes each transfer an operation.

JAX marks only where an array changes sides. From there it stays on the host through reshapes,
slices of neighbouring elements, updates of such slices, loops and branches. That is how a `scan`
stacks what `jax.checkpoint` offloads. Any other operation gets a copy on the device.

Afterwards such an array has a dtype of its own, and only our own operations touch it. So this comes
before all other passes, and builds a new graph, since no rewrite can change a variable's type.
"""

import collections
import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_aclnn._npu.ir.graph import Function, Module, Operation, Var
from jax_aclnn._npu.ir.index_maps import dense_strides
from jax_aclnn._npu.ir.program import ArrayType
from jax_aclnn._npu.passes.loops import values_by_step

_MOVES = "to_host", "to_device"


class _Part(NamedTuple):
    """Neighbouring elements of an array on the host.

    Attributes:
        offset: Where they start, before each start is clamped to its most and adds its steps.
        starts: Each with its most and its stride.
        original: The array on the device that it is a copy of, if any.
    """

    array: Var
    offset: int = 0
    starts: tuple[tuple[Var, int, int], ...] = ()
    original: Var | None = None


def place_in_host_memory(module: Module) -> Module:
    main, (parameters, results) = module.main, module.on_host
    if not (parameters or results or any(op.name in _MOVES for op in main.walk())):
        return module
    on_host = {main.parameters[i] for i in parameters}
    while _spread(main, on_host):
        continue
    sides = [i in results for i in range(len(main.results))]
    return dataclasses.replace(module, main=_Placer(on_host).rebuild(main, sides))


def _is_run(op: Operation) -> bool:
    """Whether it reads or updates elements that are neighbours in memory."""
    if op.name not in ("slice", "dynamic_slice", "dynamic_update_slice"):
        return False
    shape = op.operands[0].type.shape
    window = (op.operands[1] if op.name == "dynamic_update_slice" else op.results[0]).type.shape
    inner = next((axis + 1 for axis, size in enumerate(window) if size != 1), len(window))
    return window[inner:] == shape[inner:] and {*op.attributes.get("strides", ())} <= {1}


def _spread(function: Function, on_host: set[Var]) -> bool:
    """Add the variables that follow others onto the host. True if there were any."""
    count = len(on_host)
    for op in function.walk():
        groups: list[tuple[Sequence[Var], Sequence[Var]]] = []
        if op.name == "to_host":
            on_host.update(op.results)
        elif op.name == "optimization_barrier":
            groups = [([x], [y]) for x, y in zip(op.operands, op.results, strict=True)]
        elif op.name == "while":
            condition, body = op.regions
            sources = zip(op.operands, body.results, strict=True)
            carries = zip(op.results, condition.parameters, body.parameters, strict=True)
            groups = list(zip(sources, carries, strict=True))
        elif op.name == "case":
            groups = [([x.results[i] for x in op.regions], [y]) for i, y in enumerate(op.results)]
        elif op.keeps_order or _is_run(op):
            groups = [(op.operands[: 1 + (op.name == "dynamic_update_slice")], op.results)]
        on_host.update(y for sources, ys in groups if not on_host.isdisjoint(sources) for y in ys)
    return len(on_host) > count


def _is_overwritten(loop: Operation, position: int) -> bool:
    """Whether the loop writes every row of that carry, and reads none, as `scan` does."""
    condition, body = loop.regions
    carry = body.parameters[position]
    update = body.results[position].made_by("dynamic_update_slice")
    if not update or update.operands[0] is not carry or not carry.type.shape:
        return False
    reads = [var for op in (*condition.body, *body.body) for var in (*op.operands, *op.captures())]
    counts = collections.Counter([*reads, *condition.results, *body.results])
    if counts[condition.parameters[position]] or max(counts[carry], counts[update.results[0]]) > 1:
        return False
    rows = values_by_step(loop, update.operands[2])
    is_row = update.operands[1].type.shape == (1, *carry.type.shape[1:])
    return is_row and rows is not None and {*rows.tolist()} >= {*range(carry.type.shape[0])}


class _Placer:
    def __init__(self, on_host: set[Var]) -> None:
        self._on_host = on_host
        self._values: collections.ChainMap[Var, Var | _Part] = collections.ChainMap()
        self._loaded: dict[Var, Var] = {}
        self._body: list[Operation] = []
        self._source = ""

    def rebuild(self, function: Function, sides: Sequence[bool] | None = None) -> Function:
        """``sides`` tells which results go on the host. By default none does."""
        outer = self._body, self._values, self._loaded, self._source
        self._body, self._values, self._loaded = [], self._values.new_child(), {}
        parameters = list(map(self._define, function.parameters))
        for op in function.body:
            self._source = op.source
            self._place(op)
        sides = sides or [False] * len(function.results)
        results = list(map(self._on, function.results, sides))
        rebuilt = Function(parameters, self._body, results)
        self._body, self._values, self._loaded, self._source = outer
        return rebuilt

    def _define(self, old: Var) -> Var:
        new = Var(old.type.on_host() if old in self._on_host else old.type)
        self._values[old] = _Part(new) if old in self._on_host else new
        return new

    def _add(self, name: str, operands: Sequence[Var], result: ArrayType, **attributes: Any) -> Var:
        self._body.append(Operation(name, operands, [Var(result)], attributes, (), self._source))
        return self._body[-1].results[0]

    def _access(self, name: str, part: _Part, result: ArrayType, *update: Var) -> Var:
        operands = [part.array, *update, *(start for start, _, _ in part.starts)]
        steps = tuple(start[1:] for start in part.starts)
        return self._add(name, operands, result, offset=part.offset, steps=steps)

    def _on(self, old: Var, is_on_host: bool) -> Var:
        return self._whole_on_host(old) if is_on_host else self._on_device(old)

    def _on_device(self, old: Var) -> Var:
        """A load is shared within one function only, or a loop would hold it for all its steps."""
        value = self._values[old]
        if isinstance(value, _Part) and old not in self._loaded:
            self._loaded[old] = self._access("load_from_host", value, old.type)
        return value if isinstance(value, Var) else self._loaded[old]

    def _part(self, old: Var) -> _Part:
        value = self._values[old]
        if isinstance(value, _Part):
            return value
        return _Part(self._add("to_host", [value], old.type.on_host()), original=value)

    def _whole_on_host(self, old: Var) -> Var:
        array = self._part(old).array
        if array.type.size != old.type.size:
            return self._add("to_host", [self._on_device(old)], old.type.on_host())
        if array.type.shape != old.type.shape:
            return self._add("reshape_on_host", [array], old.type.on_host())
        return array

    def _narrowed(
        self, part: _Part, op: Operation, window: ArrayType, starts: Sequence[Var]
    ) -> _Part:
        shape = op.operands[0].type.shape
        strides, firsts = dense_strides(shape), op.attributes.get("start_indices", ())
        offset = sum(map(operator.mul, firsts, strides))
        axes = zip(starts, shape, window.shape, strides, strict=False)
        moving = (
            (self._on_device(start), size - length, stride)
            for start, size, length, stride in axes
            if length < size
        )
        return _Part(part.array, part.offset + offset, (*part.starts, *moving))

    def _place(self, op: Operation) -> None:
        if op.name == "to_device":
            self._loaded.pop(op.operands[0], None)  # It may be asked for again, much later.
            self._values[op.results[0]] = self._on_device(op.operands[0])
        elif op.name == "optimization_barrier":
            # No pass merges or moves a load, so an array on the host needs no barrier.
            pairs = list(zip(op.operands, op.results, strict=True))
            self._values.update((y, self._values[x]) for x, y in pairs if y in self._on_host)
            if kept := [(x, y) for x, y in pairs if y not in self._on_host]:
                self._copy(op, [self._on_device(x) for x, _ in kept], (), [y for _, y in kept])
        elif op.traits.is_control_flow:
            self._place_control_flow(op)
        elif self._on_host.isdisjoint(op.results):
            operands = list(map(self._on_device, op.operands))
            self._copy(op, operands, list(map(self.rebuild, op.regions)), op.results)
        else:
            self._values[op.results[0]] = self._on_the_host(op)

    def _on_the_host(self, op: Operation) -> _Part:
        x, *rest = op.operands
        if op.name == "to_host" or op.keeps_order:
            return self._part(x)
        if op.name != "dynamic_update_slice":
            return self._narrowed(self._part(x), op, op.type, rest)
        update, *starts = rest
        value = self._values[update]
        new = (isinstance(value, _Part) and value.original) or self._on_device(update)
        target = self._narrowed(_Part(self._whole_on_host(x)), op, update.type, starts)
        return _Part(self._access("store_on_host", target, target.array.type, new))

    def _place_control_flow(self, op: Operation) -> None:
        sides = [var in self._on_host for var in op.results]
        if op.name == "case":
            operands = [self._on_device(op.operands[0])]
            regions = [self.rebuild(branch, sides) for branch in op.regions]
        else:
            operands = [
                self._add("allocate_on_host", [], x.type.on_host())
                if side and _is_overwritten(op, i)
                else self._on(x, side)
                for i, (x, side) in enumerate(zip(op.operands, sides, strict=True))
            ]
            regions = [self.rebuild(op.regions[0]), self.rebuild(op.regions[1], sides)]
        self._copy(op, operands, regions, op.results)

    def _copy(
        self,
        op: Operation,
        operands: Sequence[Var],
        regions: Sequence[Function],
        results: Sequence[Var],
    ) -> None:
        defined = list(map(self._define, results))
        self._body.append(Operation(op.name, operands, defined, op.attributes, regions, op.source))
