"""Give the partitioned program one form, whichever jaxlib wrote it."""

import math
import re
from typing import Any

import numpy as np
from jax.extend.mlir import ir

from jax_aclnn._npu.errors import UnimplementedError
from jax_aclnn._npu.frontend.partition.editing import find, insert_before, replace
from jax_aclnn._npu.ir.attributes import by_name

_GROUPED_BY_CHANNEL = ("stablehlo.all_to_all", "stablehlo.collective_broadcast")
_GROUPED = (
    "stablehlo.all_reduce",
    "stablehlo.all_gather",
    "stablehlo.reduce_scatter",
    *_GROUPED_BY_CHANNEL,
)
_NAMED_GROUPS = re.compile(r"#stablehlo.replica_group_mesh_axes<mesh = (.*), axes = \[(.*)\]>")
_NAME = r'"((?:[^"\\]|\\.)*)"'


def tidy(module: ir.Module, replicas: int, partitions: int) -> None:
    """Leave only operations that JAX itself writes, and collectives.

    Each ``replica_groups`` becomes a table of the devices' positions, with a row for each group.
    A short row is padded with -1.
    """
    devices = replicas * partitions
    for op in find(module, ("mhlo.copy",)):
        replace(op, list(op.operands))
    for op in find(module, ("stablehlo.dot",)):
        _to_dot_general(op)
    for op in find(module, ("stablehlo.if",)):
        _to_case(op)
    for op in find(module, _GROUPED):
        has_channel = "channel_handle" in op.attributes
        lists_partitions = "use_global_device_ids" in op.attributes or (
            has_channel and op.name in _GROUPED_BY_CHANNEL
        )
        if partitions > 1 and not lists_partitions:
            # It lists the one replica, and a channel joins all of that replica's partitions.
            _set_groups(op, np.arange(devices).reshape((1, -1) if has_channel else (-1, 1)))
        elif 0 in op.attributes["replica_groups"].type.shape:
            _set_groups(op, np.arange(devices).reshape(1, -1))


def _to_dot_general(op: Any) -> None:
    last = op.operands[0].type.rank - 1
    numbers = f"lhs_contracting_dimensions = [{last}], rhs_contracting_dimensions = [0]"
    attributes = by_name(op.attributes)
    attributes["dot_dimension_numbers"] = ir.Attribute.parse(f"#stablehlo.dot<{numbers}>")
    types = [op.results[0].type]
    replace(op, insert_before(op, "stablehlo.dot_general", op.operands, types, attributes))


def _to_case(op: Any) -> None:
    index = insert_before(op, "stablehlo.convert", op.operands, [ir.Type.parse("tensor<i32>")], {})
    types, place = [result.type for result in op.results], ir.InsertionPoint(op)
    case = ir.Operation.create("stablehlo.case", types, index, regions=2, loc=op.location, ip=place)
    for number, branch in enumerate((op.regions[1], op.regions[0])):
        branch.blocks[0].append_to(case.regions[number])
    replace(op, list(case.results))


def list_named_groups(module: ir.Module) -> bool:
    """Make a table of each ``replica_groups`` that names axes of a mesh. True if there was any."""
    changed = False
    for op in find(module, _GROUPED):
        if isinstance(groups := op.attributes["replica_groups"], ir.DenseElementsAttr):
            continue
        if not (found := _NAMED_GROUPS.fullmatch(str(groups))):
            raise UnimplementedError(f"The npu platform cannot read the groups {groups}.")
        mesh, axes = found.groups()
        if mesh.startswith("@"):
            mesh = str(ir.SymbolTable(module.operation)[mesh[1:].strip('"')].attributes["mesh"])
        _set_groups(op, groups_along(mesh, axes))
        changed = True
    return changed


def _set_groups(op: Any, groups: np.ndarray) -> None:
    table: Any = np.ascontiguousarray(groups, np.int64)
    op.attributes["replica_groups"] = ir.DenseElementsAttr.get(table)


def groups_along(mesh: str, axes: str) -> np.ndarray:
    """The devices that differ only along these axes, from the printed forms of both.

    A part of an axis, written ``(a)b``, is the middle axis after reshaping it to ``(a, b, -1)``.
    """
    sizes = {name: int(size) for name, size in re.findall(_NAME + r"(?:=|, size = )(\d+)", mesh)}
    order = re.search(r"device_ids ?= ?(?:dense<)?\[([\d, ]+)\]", mesh)
    count = math.prod(sizes.values())
    positions = np.arange(count)
    ids = np.array(order[1].split(","), np.int64) if order else positions
    references = re.findall(_NAME + r"(?:, sub_axis_info = \((\d+)\)(\d+))?>", axes)
    is_understood = len(references) == axes.count("axis_ref<")
    is_understood &= ("device_ids" in mesh) == bool(order)
    if not is_understood or any(name not in sizes for name, _, _ in references):
        raise UnimplementedError(f"The npu platform cannot read the axes [{axes}] of {mesh}.")
    rank, first, group_size = np.zeros(count, np.int64), positions.copy(), 1
    for name, before, part in references:
        size = int(part or sizes[name])
        outer = math.prod(list(sizes.values())[: list(sizes).index(name)]) * int(before or 1)
        stride = count // (outer * size)
        coordinate = positions // stride % size
        rank, first = rank * size + coordinate, first - coordinate * stride
        group_size *= size
    return ids[np.lexsort((rank, first))].reshape(-1, group_size)
