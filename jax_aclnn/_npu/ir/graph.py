"""A StableHLO program as plain Python objects, with every call inlined.

Operations are frozen. Passes change a graph only through `passes.rewriter.Rewriter`.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jax_aclnn._npu.ir import dtypes
from jax_aclnn._npu.ir.program import ArrayType, Shape
from jax_aclnn._npu.ir.traits import TRAITS, UNKNOWN, Traits


@dataclasses.dataclass(eq=False, slots=True)
class Var:
    """The result of its ``producer``, or else the parameter of a function."""

    type: ArrayType
    producer: "Operation | None" = dataclasses.field(default=None, repr=False)

    @property
    def fits_register(self) -> bool:
        return self.type.size == 1 and dtypes.fits_register(self.type.dtype)

    @property
    def stored_size(self) -> int:
        """How many elements it has in memory, where a broadcast or an iota repeats none."""
        var, size = self, self.type.size
        while var.producer and var.producer.traits.is_view:
            [var] = var.producer.operands
            size = min(size, var.type.size)
        iota = var.made_by("iota")
        return min(size, iota.type.shape[iota["iota_dimension"]]) if iota else size

    def made_by(self, *names: str) -> "Operation | None":
        """Its producer, if that has one of these names."""
        return self.producer if self.producer and self.producer.name in names else None


@dataclasses.dataclass(eq=False, frozen=True, slots=True)
class Operation:
    """``name`` has no dialect, as in ``"add"``. ``source`` is where it came from."""

    name: str
    operands: Sequence[Var]
    results: Sequence[Var]
    attributes: Mapping[str, Any]
    regions: Sequence["Function"]
    source: str

    def __post_init__(self) -> None:
        for result in self.results:
            result.producer = self

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    @property
    def type(self) -> ArrayType:
        return self.results[0].type

    @property
    def traits(self) -> Traits:
        return TRAITS.get(self.name, UNKNOWN)

    @property
    def is_elementwise(self) -> bool:
        """A bitcast is not, if it changes the width and so the shape."""
        is_bitcast = self.name == "bitcast_convert"
        return self.traits.is_elementwise and not (
            is_bitcast and self.operands[0].type.shape != self.type.shape
        )

    @property
    def keeps_order(self) -> bool:
        """Whether its result is its operand, once both are flattened."""
        if self.name != "broadcast_in_dim":
            return self.name == "reshape"
        axes = list(self["broadcast_dimensions"])
        return self.type.size == self.operands[0].type.size and axes == sorted(axes)

    @property
    def is_free(self) -> bool:
        """A constant or a view, but no reshape that would have to write out a broadcast."""
        if self.name != "reshape":
            return self.traits.is_view or self.name == "constant"
        [x] = self.operands
        keeps_axes = without_ones(x.type.shape) == without_ones(self.type.shape)
        return keeps_axes or x.stored_size in (1, x.type.size)

    @property
    def has_effects(self) -> bool:
        inner = (operation for region in self.regions for operation in region.body)
        return bool(self.attributes.get("has_side_effect")) or any(o.has_effects for o in inner)

    def captures(self) -> list[Var]:
        """The outer variables that its regions use."""
        return [var for region in self.regions for var in region.captures()]


@dataclasses.dataclass(eq=False, frozen=True, slots=True)
class Function:
    """The whole program, or a region such as a loop's body. That may use outer variables."""

    parameters: Sequence[Var]
    body: Sequence[Operation]
    results: Sequence[Var]

    def walk(self) -> Iterator[Operation]:
        for operation in self.body:
            yield operation
            for region in operation.regions:
                yield from region.walk()

    def captures(self) -> list[Var]:
        """The outer variables that it uses or returns."""
        own = {*self.parameters, *(var for op in self.body for var in op.results)}
        used = [var for op in self.body for var in (*op.operands, *op.captures())]
        return [var for var in dict.fromkeys([*used, *self.results]) if var not in own]

    def copy(self, given: Mapping[Var, Var], source: str = "") -> "Function":
        """With new variables, but for those ``given``. A parameter among them is dropped."""
        return self._copy(dict(given), source)

    def _copy(self, renamed: dict[Var, Var], source: str) -> "Function":
        parameters = {var: Var(var.type) for var in self.parameters if var not in renamed}
        renamed |= parameters
        body = []
        for op in self.body:
            operands = [renamed.get(var, var) for var in op.operands]
            regions = [region._copy(renamed, source) for region in op.regions]
            renamed |= (results := {var: Var(var.type) for var in op.results})
            fields = operands, [*results.values()], op.attributes, regions
            body.append(Operation(op.name, *fields, source or op.source))
        returned = [renamed.get(var, var) for var in self.results]
        # Two operations may share a region, and each copy of it needs parameters of its own.
        return Function([renamed.pop(var) for var in parameters], body, returned)


class Missed(NamedTuple):
    """An attention or a product that stayed off its kernel. ``name`` says which."""

    name: str
    source: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Module:
    """A program's graph.

    Attributes:
        vector_cores: How many a generated kernel can use, or 0 if there are to be none.
        on_host: The positions of the parameters, and of the results, in the host's memory.
    """

    name: str
    main: Function
    donated: list[int]
    missed: list[Missed] = dataclasses.field(default_factory=list)
    vector_cores: int = 0
    on_host: tuple[Sequence[int], Sequence[int]] = (), ()


def without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def combiner_name(body: Function) -> str | None:
    """The name of the operation, if a reduction's body is just one of its two parameters."""
    if len(body.body) != 1 or len(body.parameters) != 2:
        return None
    [op], (first, second) = body.body, body.parameters
    orders = [[first, second], [second, first]] if op.traits.is_associative else [[first, second]]
    return op.name if list(op.operands) in orders and [*op.results] == [*body.results] else None


def overwrites(body: Function) -> bool:
    """Whether a scatter's body only returns the update."""
    return [*body.results] == [*body.parameters[1:]]
