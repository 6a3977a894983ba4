"""Which operations of a function a generated kernel can take over, and how it would reduce."""

from typing import NamedTuple

from jax_aclnn._npu.codegen.operations import DTYPES, describe
from jax_aclnn._npu.ir.constants import plain_combiner
from jax_aclnn._npu.ir.dtypes import BOOL, INT32, UINT32
from jax_aclnn._npu.ir.graph import Operation, Var
from jax_aclnn._npu.ir.program import Shape
from jax_aclnn._npu.passes.rewriter import Rewriter

# A concatenation of more would need as many loops.
MOST_PIECES = 8
# One core gets through so many elements in about the time of a few launches.
MOST_FOR_ONE_CORE = 2**16
# An argmax has no partial form, so it leaves longer rows to the aclnn kernels if they are few.
LONGEST_SEARCH = 2**20
# Each part of a reduction is written and read again, so it should stand for this many terms.
_FEWEST_TERMS = 16
_COLUMNS_FOR_A_CORE = 512


class Reduction(NamedTuple):
    """``parts`` is 0 if each result is computed by one core, in a sweep."""

    combiner: str
    axes: Shape
    parts: int


class Fusible:
    """Asks about the operations that the function has when it is made."""

    def __init__(self, graph: Rewriter) -> None:
        self._graph, self._cores = graph, graph.module.vector_cores
        self._on_device: set[Var] = set(graph.module.main.parameters)
        # A view of one of these that lived on would force its update to copy it.
        self.updated = {
            op.operands[0]
            for op in graph.function.body
            if op.name in ("scatter", "dynamic_update_slice")
        }
        for op in graph.function.body:
            steers = op.traits.is_control_flow or op.name == "optimization_barrier"
            computes = op.traits.runs_in_registers or op.name == "dynamic_slice"
            if not steers and not (computes and all(map(self.may_be_on_host, op.operands))):
                self._on_device.update(op.results)

    def may_be_on_host(self, var: Var) -> bool:
        """Such an integer must stay there, or a loop would have to wait for the device."""
        is_in_register = var.fits_register and var not in self._on_device
        return is_in_register or var.made_by("constant") is not None

    def is_view(self, op: Operation) -> bool:
        if not has_plain_arrays(op):
            return False
        if op.name == "reduce":
            return op.type.size == op.operands[0].type.size and _combiner_of(op) is not None
        return op.traits.is_view and not (op.name == "slice" and op.operands[0] in self.updated)

    def is_elementwise(self, op: Operation) -> bool:
        is_on_host = op.traits.runs_in_registers and self.may_be_on_host(op.results[0])
        return not is_on_host and has_plain_arrays(op) and describe(op) is not None

    def stores_pieces(self, op: Operation) -> bool:
        if op.name == "concatenate":
            return has_plain_arrays(op) and len(op.operands) <= MOST_PIECES
        if op.name != "dynamic_update_slice" or op.type.dtype not in DTYPES:
            return False
        array, update, *starts = op.operands
        return 0 < update.type.size < array.type.size and all(map(self.may_be_on_host, starts))

    def computes(self, op: Operation | None) -> bool:
        return bool(op and (self.is_elementwise(op) or self.any_reduction(op)))

    def reduction(self, op: Operation) -> Reduction | None:
        """One with several parts counts only once it has become a ``partial_reduce``."""
        found = self.any_reduction(op)
        return None if found and found.parts > 1 and op.name == "reduce" else found

    def any_reduction(self, op: Operation) -> Reduction | None:
        if op.name == "partial_reduce":
            return Reduction(op["combiner"], op["dimensions"], op.type.shape[0])
        if op.name not in ("reduce", "argmax", "argmin") or not has_plain_arrays(op):
            return None
        x, kept = op.operands[0].type, op.type.size
        if x.size == kept:
            return None
        if op.name != "reduce":
            is_plain = x.dtype not in (BOOL, UINT32) and op.results[1].type.dtype == INT32
            is_short = kept >= self._cores or x.size // kept <= LONGEST_SEARCH
            return Reduction(op.name, (op["axis"],), 0) if is_plain and is_short else None
        if not (combiner := _combiner_of(op)):
            return None
        return Reduction(combiner, op["dimensions"], self._parts(op))

    def _parts(self, op: Operation) -> int:
        if op.operands[0].made_by("partial_reduce"):
            return 0
        x, kept = op.operands[0].type, op.type.size
        innermost = max(axis for axis, size in enumerate(x.shape) if size > 1)
        parts = min(self._cores, -(-x.size // MOST_FOR_ONE_CORE), x.size // kept // _FEWEST_TERMS)
        if innermost in op["dimensions"]:
            is_swept = self.sweeps_rows(kept, x.size // kept)
        elif x.size <= MOST_FOR_ONE_CORE:
            # As one part, it can join a kernel that reduces along the rows, as a norm's does.
            is_swept = self._is_broadcast_back(op.results[0], x.size)
        else:
            is_swept = kept >= parts * _COLUMNS_FOR_A_CORE
        return 0 if is_swept else max(parts, 1)

    def sweeps_rows(self, count: int, length: int) -> bool:
        """Whether it is best to give each core whole rows."""
        return 2 * count >= self._cores or length <= MOST_FOR_ONE_CORE

    def is_stored(self, var: Var) -> bool:
        """Whether something other than a kernel reads it."""
        return var in self._graph.results or any(
            self.is_stored(op.results[0]) if self.is_view(op) else not self.computes(op)
            for op in self._graph.users[var]
        )

    def _is_broadcast_back(self, var: Var, size: int, depth: int = 6) -> bool:
        for op in self._graph.users[var] if depth else ():
            if op.name == "broadcast_in_dim" and op.type.size == size:
                return True
            goes_on = (op.is_elementwise or op.traits.is_view) and op.type.size == var.type.size
            if goes_on and self._is_broadcast_back(op.results[0], size, depth - 1):
                return True
        return False

    def has_neighbour(self, op: Operation) -> bool:
        """Whether a kernel could compute one of its largest arrays, or go on from one."""
        size = max(var.type.size for var in (*op.operands, *op.results))
        for var in (var for var in op.operands if var.type.size == size):
            while var.producer and self.is_view(var.producer):
                var = var.producer.operands[0]
            is_near = var.type.size >= size and var.producer in self._graph.positions
            if is_near and self.computes(var.producer):
                return True
        pending = [var for var in op.results if var.type.size == size]
        while pending:
            users = self._graph.users[pending.pop()]
            if any(map(self.computes, users)):
                return True
            pending += [user.results[0] for user in users if self.is_view(user)]
        return False


def has_plain_arrays(op: Operation) -> bool:
    types = [var.type for var in (*op.operands, *op.results)]
    return all(each.dtype in DTYPES and each.size for each in types)


def _combiner_of(op: Operation) -> str | None:
    """Bools are ordered, so they need no combiners of their own. A core orders no uint32."""
    name = plain_combiner(op) or ""
    name = {"or": "maximum", "and": "minimum"}.get(name, name)
    known = ("add",) if op.type.dtype == UINT32 else ("add", "maximum", "minimum")
    return name if name in known else None
