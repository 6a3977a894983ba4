"""What a `fusion` operation holds: loop nests, each a function of scalars run at every position."""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_aclnn._npu.ir.index_maps import IndexMap


class Node(NamedTuple):
    """One step of a nest's body. It knows no shape, so equal layers have equal bodies.

    ``name`` is that of an elementwise operation, or one of these:

    - ``quotient``: of an integer and the constant that is its attribute.
    - ``scalar``: a number that is given at launch.
    - ``load`` and ``store``: of the element that its access names.
    - ``iota``: the position that its access names.
    - ``reduce``: combines along the axes where its access has a stride. The nest can read the
      result. All of a nest's have the same axes, which it *sweeps*.
    - ``partial_reduce``: the same, but each core combines only its own part, and stores that.

    Attributes:
        operands: Positions of earlier nodes.
        attribute: Such as the direction of a comparison, or the combiner of a reduction.
    """

    name: str
    dtype: np.dtype
    operands: tuple[int, ...] = ()
    attribute: Any = None


Body = tuple[Node, ...]
REDUCTIONS = ("reduce", "partial_reduce")


class Access(NamedTuple):
    """``array`` counts the fusion's operands for a load, and its results for a store."""

    positions: IndexMap
    array: int = -1


class Nest(NamedTuple):
    """``accesses`` and ``scalars`` are by the position of their node.

    Attributes:
        parts: How many cores share a ``partial_reduce``. Its result has a row for each.
    """

    body: Body
    accesses: dict[int, Access]
    scalars: dict[int, Any]
    parts: int

    def __str__(self) -> str:
        lines = []
        for i, (name, dtype, operands, attribute) in enumerate(self.body):
            words = [f"${operand}" for operand in operands]
            words += [str(each) for each in (attribute, self.scalars.get(i)) if each is not None]
            if access := self.accesses.get(i):
                (shape, strides, offset), array = access
                words += [f"#{array}"] * (array >= 0) + [f"{[*shape]} by {[*strides]} + {offset}"]
            lines.append(f"${i}: {dtype} = {name}({', '.join(words)})")
        return "\n".join(lines)


def stored_node(body: Sequence[Node], store: int) -> Node:
    return body[body[store].operands[0]]


def stores_parts(body: Sequence[Node], node: int) -> bool:
    """Whether it is the store of a ``partial_reduce``."""
    return body[node].name == "store" and stored_node(body, node).name == "partial_reduce"


def ancestors_of(body: Sequence[Node], node: int, stops: Container[str] = ()) -> set[int]:
    """It and the nodes from which it is computed, back to those that are named in ``stops``."""
    found = {node}
    for i in range(node, -1, -1):
        if i in found and body[i].name not in stops:
            found.update(body[i].operands)
    return found


def inputs_of(body: Sequence[Node], node: int) -> set[int]:
    """The nodes from which it is computed at the same position, with no reduction between."""
    return ancestors_of(body, node, stops=REDUCTIONS)
