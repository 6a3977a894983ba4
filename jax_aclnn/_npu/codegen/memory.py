"""Copies between device memory and a core's tiles."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax_aclnn._npu.codegen.mlir import BITS, Tile, tensor_type
from jax_aclnn._npu.ir.program import Shape


class Window(NamedTuple):
    """The part of an array that one tile covers. The last stride is 1.

    Attributes:
        pointer: A memref argument, or an address as an integer.
        offset: In elements.
        shape: The tile's.
        sizes: How much of the tile is inside the array.
    """

    pointer: Tile
    element: str
    offset: Tile
    shape: Shape
    sizes: tuple[Tile | int, ...]
    strides: tuple[Tile | int, ...]


def _listed(items: Sequence[object]) -> str:
    return f"[{', '.join(map(str, items))}]"


def _in_type(items: Sequence[Tile | int]) -> list[str]:
    return ["?" if isinstance(each, Tile) else str(each) for each in items]


def _memref(sizes: Sequence[Tile | int], element: str, layout: str = "") -> str:
    return f"memref<{'x'.join([*_in_type(sizes), element])}{layout}>"


def _corner(window: Window) -> str:
    rank = len(window.shape)
    return f"{[0] * rank} {_listed(window.sizes)} {[1] * rank}"


def _view(window: Window) -> tuple[str, str]:
    """Its name and its type."""
    pointer, element, offset, shape, sizes, strides = window
    writer, flat = pointer.writer, f"memref<?x{element}>"
    base = pointer.name
    if pointer.element == "i64":
        address = pointer + offset.cast("index_cast", "i64") * (BITS[element] // 8)
        length, offset = offset.like(strides[0]) * shape[0], offset.like(0)
        base = writer.define(f"hivm.hir.pointer_cast({address}) [{length}] : {flat}")
        writer.write(f"annotation.mark {base} {{address_space = #hivm.address_space<gm>}} : {flat}")
    layout = f", strided<{_listed(_in_type(strides))}, offset: ?>"
    whole, inside = _memref(shape, element, layout), _memref(sizes, element, layout)
    tile = writer.define(
        f"memref.reinterpret_cast {base} to offset: [{offset}], sizes: {[*shape]}, "
        f"strides: {_listed(strides)} : {flat} to {whole}"
    )
    writer.transfer_bytes += math.prod(shape) * BITS[element] // 8
    return writer.define(f"memref.subview {tile}{_corner(window)} : {whole} to {inside}"), inside


def load(window: Window) -> Tile:
    """What lies outside the array is left undefined."""
    scalars = (*window.sizes, *window.strides)
    return window.pointer.writer.once(_load, window, window.pointer, window.offset, *scalars)


def _load(window: Window, *operands: Tile | int) -> Tile:
    writer, element, shape = window.pointer.writer, window.element, window.shape
    source, source_type = _view(window)
    whole = _memref(shape, element)
    inside = _memref(window.sizes, element, f", strided<{[*shape[1:], 1]}>")
    buffer = writer.define(f"memref.alloc() : {whole}")
    target = writer.define(f"memref.subview {buffer}{_corner(window)} : {whole} to {inside}")
    writer.write(f"memref.copy {source}, {target} : {source_type} to {inside}")
    name = writer.define(f"bufferization.to_tensor {buffer} restrict writable : {whole}")
    return Tile(writer, name, element, shape, writer.depth)


def store(x: Tile, window: Window) -> None:
    writer, inside = x.writer, tensor_type(_in_type(window.sizes), window.element)
    target, target_type = _view(window)
    part = writer.define(f"tensor.extract_slice {x}{_corner(window)} : {x.type} to {inside}")
    writer.write(
        f"bufferization.materialize_in_destination {part} in writable {target} "
        f": ({inside}, {target_type}) -> ()",
        [x],
    )
