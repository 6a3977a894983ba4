"""Writes MLIR in the forms that Triton-Ascend hands to the vendor's compiler.

An operation goes into the outermost loop that has its operands, and is written there only once.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jax_aclnn._npu.ir.program import Shape

Result = TypeVar("Result")

BITS = {"i1": 1, "i8": 8, "i16": 16, "f16": 16, "bf16": 16, "i32": 32, "f32": 32, "i64": 64}
# The vector unit takes one operand of these as a scalar, so a fill for them needs no buffer.
_TAKE_SCALARS = ("addf", "mulf", "maximumf", "minimumf", "addi", "muli", "shli", "shrsi")


def tensor_type(shape: Sequence[Any], element: str) -> str:
    return f"tensor<{''.join(f'{size}x' for size in shape)}{element}>"


def _binary(
    for_floats: str, for_integers: str, is_reflected: bool = False
) -> Callable[..., "Tile"]:
    def apply(x: "Tile", other: "Tile | float") -> "Tile":
        name, y = for_floats if x.is_float else for_integers, x.like(other)
        return y.apply(f"arith.{name}", x) if is_reflected else x.apply(f"arith.{name}", y)

    return apply


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Tile:
    """A tensor in a core's own memory, or a scalar if it has no ``shape``. Integers are signed.

    Attributes:
        depth: How many loops are around it.
        scalar: What it is filled with, if it is.
    """

    writer: "Writer"
    name: str
    element: str
    shape: Shape
    depth: int
    scalar: "Tile | None" = None

    def __str__(self) -> str:
        return self.name

    @property
    def type(self) -> str:
        return tensor_type(self.shape, self.element) if self.shape else self.element

    @property
    def is_float(self) -> bool:
        return "f" in self.element

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * BITS[self.element] // 8 if self.shape else 0

    def like(self, number: "Tile | float", element: str = "") -> "Tile":
        if isinstance(number, Tile):
            return number
        return self.writer.constant(number, element or self.element).fill(self.shape)

    def apply(self, name: str, *others: "Tile") -> "Tile":
        operands = [self, *others]
        scalars = [x.scalar for x in operands if x.scalar]
        if self.element == "i32" and len(scalars) == len(operands):
            return scalars[0].apply(name, *scalars[1:]).fill(self.shape)
        text = f"{name} {', '.join(map(str, operands))} : {self.type}"
        takes_scalar = name.removeprefix("arith.") in _TAKE_SCALARS
        buffers = [x for x in operands if not (takes_scalar and x.scalar)]
        return self.writer.add(text, self.element, self.shape, operands, buffers)

    def cast(self, name: str, element: str) -> "Tile":
        # CANN 8.5 would narrow a float before it fills, and then round ties away from 0. It sees
        # through any identity of one step.
        is_filled = self.scalar and name != "bitcast"
        x = self * -1 * -1 if is_filled and self.is_float else self
        result = tensor_type(self.shape, element) if self.shape else element
        text = f"arith.{name} {x} : {self.type} to {result}"
        y = self.writer.add(text, element, self.shape, [x])
        return y * -1 * -1 if is_filled and name == "sitofp" else y

    def compare(self, predicate: str, other: "Tile | float") -> "Tile":
        x, y = self, self.like(other)
        # CANN 9.0 would compare the scalars, and then refuse to select by the result.
        if x.scalar and y.scalar and x.is_float:
            x = x * -1 * -1
        elif x.scalar and y.scalar and len(x.shape) == 1:
            x += x.writer.arange(x.shape[0]) >> 31
        text = f"arith.cmp{'f' if x.is_float else 'i'} {predicate}, {x}, {y} : {x.type}"
        return x.writer.add(text, "i1", x.shape, [x, y])

    def fill(self, shape: Shape) -> "Tile":
        if not shape:
            return self
        result = tensor_type(shape, self.element)
        text = f"linalg.fill ins({self} : {self.element}) outs(EMPTY : {result}) -> {result}"
        return self.writer.add(text, self.element, shape, [self], scalar=self)

    def first(self) -> "Tile":
        """The first element of a vector, as a scalar."""
        zero = self.writer.constant(0)
        text = f"tensor.extract {self}[{zero}] : {self.type}"
        return self.writer.add(text, self.element, (), [self, zero])

    def broadcast(self, shape: Shape, new_axis: int) -> "Tile":
        result = tensor_type(shape, self.element)
        text = (
            f"linalg.broadcast ins({self} : {self.type}) outs(EMPTY : {result}) "
            f"dimensions = [{new_axis}]"
        )
        return self.writer.add(text, self.element, shape, [self])

    def reduce(self, name: str, axis: int, identity: float) -> "Tile":
        """With ``arith.<name>``. A vector gives a scalar."""
        writer, element = self.writer, self.element
        shape = self.shape[:axis] + self.shape[axis + 1 :]
        start, result = writer.constant(identity, element), tensor_type(shape, element)
        text = f"linalg.fill ins({start} : {element}) outs(EMPTY : {result}) -> {result}"
        initial = writer.add(text, element, shape, [start, self], [])
        text = (
            f"linalg.reduce ins({self} : {self.type}) outs({initial} : {result}) "
            f"dimensions = [{axis}] (%in: {element}, %init: {element}) {{\n"
            f"  %combined = arith.{name} %in, %init : {element}\n"
            f"  linalg.yield %combined : {element}\n}}"
        )
        total = writer.add(text, element, shape, [self, initial], scratch=self.nbytes // 2)
        if shape:
            return total
        return writer.add(f"tensor.extract {total}[] : {result}", element, (), [total])

    __add__ = __radd__ = _binary("addf", "addi")
    __mul__ = __rmul__ = _binary("mulf", "muli")
    __sub__, __rsub__ = _binary("subf", "subi"), _binary("subf", "subi", is_reflected=True)
    __truediv__, __rtruediv__ = _binary("divf", ""), _binary("divf", "", is_reflected=True)
    __floordiv__, __mod__ = _binary("", "divsi"), _binary("", "remsi")
    __and__, __or__ = _binary("", "andi"), _binary("", "ori")
    __lshift__, __rshift__ = _binary("", "shli"), _binary("", "shrsi")
    maximum, minimum = _binary("maximumf", "maxsi"), _binary("minimumf", "minsi")

    def __neg__(self) -> "Tile":
        return self * -1

    def __abs__(self) -> "Tile":
        return self.apply("math.absf") if self.is_float else self.maximum(-self)

    def __invert__(self) -> "Tile":
        return self.apply("arith.xori", self.like(-1))

    def __xor__(self, other: "Tile | int") -> "Tile":
        # The vector unit has no such instruction, and the vendor's expansion takes four.
        if self.element == "i32":
            return (self | other) - (self & other)
        return self.apply("arith.xori", self.like(other))

    def __lt__(self, other: "Tile | float") -> "Tile":
        # CANN 8.5 orders integers in a scalar loop.
        if self.shape and not self.is_float:
            return self.maximum(other).compare("ne", self)
        return self.compare("olt" if self.is_float else "slt", other)

    def __le__(self, other: "Tile | float") -> "Tile":
        if self.shape and not self.is_float:
            return self.minimum(other).compare("eq", self)
        return self.compare("ole" if self.is_float else "sle", other)

    def __gt__(self, other: "Tile | float") -> "Tile":
        return self.like(other) < self

    def __ge__(self, other: "Tile | float") -> "Tile":
        return self.like(other) <= self

    def equals(self, other: "Tile | float") -> "Tile":
        return self.compare("oeq" if self.is_float else "eq", other)

    def differs(self, other: "Tile | float") -> "Tile":
        return self.compare("une" if self.is_float else "ne", other)


def where(condition: Tile, x: Tile | float, y: Tile | float, element: str = "f32") -> Tile:
    """``element`` is the result's, if both choices are numbers."""
    element = next((each.element for each in (x, y) if isinstance(each, Tile)), element)
    x, y = condition.like(x, element), condition.like(y, element)
    if element == "i1":
        return (condition & x) | (~condition & y)
    types = f"{condition.type}, {x.type}" if x.shape else x.type
    text = f"arith.select {condition}, {x}, {y} : {types}"
    return x.writer.add(text, element, x.shape, [condition, x, y])


class _Statement(NamedTuple):
    """``scratch`` counts the bytes that it needs meanwhile."""

    text: str
    results: Sequence[Tile] = ()
    buffers: Sequence[Tile] = ()
    scratch: int = 0


@dataclasses.dataclass
class _Block:
    statements: list[_Statement] = dataclasses.field(default_factory=list)
    known: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    @property
    def text(self) -> str:
        lines = (line for each in self.statements for line in each.text.split("\n"))
        return "".join(f"  {line}\n" for line in lines)

    def peak_bytes(self, depth: int) -> int:
        """The most that its own tiles take at once."""
        live: dict[Tile, int] = {}
        peak = 0
        for each in reversed(self.statements):
            live |= {x: x.nbytes for x in each.buffers if x.depth == depth}
            peak = max(peak, sum(live.values()) + each.scratch)
            for result in each.results:
                live.pop(result, None)
        return peak


class Writer:
    """Collects the body of one function.

    Attributes:
        depth: How many loops and branches are open.
        floor: Nothing is moved out further than this depth.
        transfer_bytes: What the tiles take that are copied in or out. Each has two buffers of its
            own, so that copies overlap the arithmetic.
    """

    def __init__(self) -> None:
        self._blocks, self._numbers = [_Block()], itertools.count()
        self.floor = self.transfer_bytes = 0

    @property
    def depth(self) -> int:
        return len(self._blocks) - 1

    @property
    def text(self) -> str:
        return self._blocks[0].text

    def peak_bytes(self) -> int:
        """An estimate of what the vendor's compiler will need for the open block."""
        return 2 * self.transfer_bytes + self._blocks[-1].peak_bytes(self.depth)

    def name(self) -> str:
        return f"%{next(self._numbers)}"

    def argument(self, name: str, element: str) -> Tile:
        return Tile(self, name, element, (), 0)

    def add(
        self,
        text: str,
        element: str,
        shape: Shape,
        operands: Sequence[Tile],
        buffers: Sequence[Tile] | None = None,
        scratch: int = 0,
        scalar: Tile | None = None,
    ) -> Tile:
        """A pure operation. ``EMPTY`` in its text stands for a new tensor of the result's type."""
        depth = max([self.floor, *(x.depth for x in operands)])
        block = self._blocks[depth]
        if text not in block.known:
            lines = [text]
            if "EMPTY" in text:
                empty = self.name()
                lines = [f"{empty} = tensor.empty() : {tensor_type(shape, element)}"]
                lines.append(text.replace("EMPTY", empty))
            result = block.known[text] = Tile(self, self.name(), element, shape, depth, scalar)
            lines[-1] = f"{result} = {lines[-1]}"
            buffers = operands if buffers is None else buffers
            block.statements.append(_Statement("\n".join(lines), [result], buffers, scratch))
        return block.known[text]

    def once(self, function: Callable[..., Result], *operands: Any) -> Result:
        """Treats all that a function writes as one pure operation."""
        depth = max([self.floor, *(x.depth for x in operands if isinstance(x, Tile))])
        block, key = self._blocks[depth], (function, *operands)
        if key not in block.known:
            inner, self._blocks = self._blocks[depth + 1 :], self._blocks[: depth + 1]
            block.known[key] = function(*operands)
            self._blocks += inner
        return block.known[key]

    def write(self, text: str, buffers: Sequence[Tile] = ()) -> None:
        self._blocks[-1].statements.append(_Statement(text, (), buffers))

    def define(self, text: str) -> str:
        """For what is no `Tile`, such as a view of memory. Returns its name."""
        self.write(f"{(name := self.name())} = {text}")
        return name

    def constant(self, number: float, element: str = "index") -> Tile:
        if element == "i1":
            text = "true" if number else "false"
        elif "f" not in element:
            text = f"{(int(number) + 2**31) % 2**32 - 2**31} : {element}"
        elif math.isfinite(number):
            text = f"{np.format_float_scientific(np.float32(number), min_digits=1)} : {element}"
        else:
            text = f"0x{np.float32(number).view(np.uint32):08X} : {element}"
        return self.add(f"arith.constant {text}", element, (), [])

    def arange(self, size: int) -> Tile:
        result = tensor_type([size], "i32")
        text = (
            "linalg.generic {indexing_maps = [affine_map<(d0) -> (d0)>], "
            f'iterator_types = ["parallel"]}} outs(EMPTY : {result}) {{\n'
            "^bb0(%unused: i32):\n"
            "  %position = linalg.index 0 : index\n"
            "  %element = arith.index_cast %position : index to i32\n"
            f"  linalg.yield %element : i32\n}} -> {result}"
        )
        return self.add(text, "i32", (size,), [])

    def loop(
        self,
        bounds: Sequence[Tile | int],
        step: Callable[..., Sequence[Tile]],
        initial: Sequence[Tile] = (),
    ) -> list[Tile]:
        """``carries = step(i, *carries)`` for each ``i`` in ``range(*bounds)``."""
        start, stop, stride = (x if isinstance(x, Tile) else self.constant(x) for x in bounds)
        self._blocks.append(_Block())
        counter = Tile(self, self.name(), "index", (), self.depth)
        carries = [Tile(self, self.name(), x.element, x.shape, self.depth) for x in initial]
        yielded = step(counter, *carries)
        head = f"scf.for {counter} = {start} to {stop} step {stride}"
        if initial:
            types = ", ".join(x.type for x in initial)
            self.write(f"scf.yield {', '.join(map(str, yielded))} : {types}", yielded)
            pairs = ", ".join(map("{} = {}".format, carries, initial))
            head += f" iter_args({pairs}) -> ({types})"
        block = self._blocks.pop()
        results = [Tile(self, self.name(), x.element, x.shape, self.depth) for x in initial]
        head = f"{', '.join(map(str, results))} = {head}" if results else head
        outer = [x for each in block.statements for x in each.buffers if x.depth <= self.depth]
        text, scratch = f"{head} {{\n{block.text}}}", block.peak_bytes(self.depth + 1)
        statement = _Statement(text, results, [*outer, *initial], scratch)
        self._blocks[-1].statements.append(statement)
        return results

    @contextlib.contextmanager
    def only_if(self, condition: Tile) -> Iterator[None]:
        self._blocks.append(_Block())
        outer, self.floor = self.floor, self.depth
        yield
        self.floor, block = outer, self._blocks.pop()
        self.write(f"scf.if {condition} {{\n{block.text}}}")
