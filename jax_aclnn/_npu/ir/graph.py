"""A StableHLO program as plain Python objects, with every call inlined."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from jax_aclnn._npu.ir import dtypes
from jax_aclnn._npu.ir.program import ArrayType


@dataclasses.dataclass(eq=False)
class Var:
    type: ArrayType

    @property
    def fits_register(self) -> bool:
        return self.type.size == 1 and dtypes.fits_register(self.type.dtype)


@dataclasses.dataclass(eq=False)
class Operation:
    """``name`` has no dialect, as in ``"add"``. ``original`` is the MLIR operation."""

    name: str
    operands: list[Var]
    results: list[Var]
    attributes: dict[str, Any]
    regions: list["Function"]
    source: str
    original: Any

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    @property
    def type(self) -> ArrayType:
        return self.results[0].type

    @property
    def has_effects(self) -> bool:
        inner = (operation for region in self.regions for operation in region.body)
        return bool(self.attributes.get("has_side_effect")) or any(o.has_effects for o in inner)

    def read_in_regions(self) -> Iterator[Var]:
        """Every variable that its regions use or return, their own and outer ones alike."""
        for region in self.regions:
            for inner in region.walk():
                yield from inner.operands
            yield from region.results


@dataclasses.dataclass(eq=False)
class Function:
    """The whole program, or a region such as a loop's body. That may use outer variables."""

    parameters: list[Var]
    body: list[Operation]
    results: list[Var]

    def walk(self) -> Iterator[Operation]:
        for operation in self.body:
            yield operation
            for region in operation.regions:
                yield from region.walk()


@dataclasses.dataclass(frozen=True)
class Module:
    """``original`` owns the MLIR operations, which live only as long as it does."""

    name: str
    main: Function
    donated: list[int]
    original: Any
