"""A whole kernel: its text for some plans, and its arguments for their instances.

Each block of a launch works on one instance. It finds out which from its own number.
"""

import contextlib
import functools
import hashlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_aclnn._npu.codegen import operations
from jax_aclnn._npu.codegen.mlir import Tile, Writer, where
from jax_aclnn._npu.codegen.plans import LARGEST_TILE, Loops, Plan
from jax_aclnn._npu.codegen.tile_loops import Arguments, TileLoops
from jax_aclnn._npu.ir.dtypes import is_float
from jax_aclnn._npu.ir.nests import REDUCTIONS, stores_parts
from jax_aclnn._npu.ir.program import Argument, Register
from jax_aclnn._npu.select import builder

PREFIX = "fused_"
# A core has 192 KiB. The later budgets are for when the vendor's compiler needs more than we think.
BUDGETS = 176 * 1024, 96 * 1024, 48 * 1024

_TILE_SIZES = LARGEST_TILE, 6144, 4096, 3072, 2048, 1536, 1024, 512, 256
# With more columns than this, a reduction down them would leave most cores idle.
_MOST_KEPT_COLUMNS = 512
_ATTRIBUTES = (
    'SyncBlockLockArgIdx = 0 : i64, WorkspaceArgIdx = 1 : i64, global_kernel = "local", '
    'mix_mode = "aiv", parallel_mode = "simd"'
)
_GRID = "%blocks", "%blocks_y", "%blocks_z", "%block", "%block_y", "%block_z"
_COST_OF_A_REDUCTION = 8
_UNREMARKABLE = ("load", "store", "scalar", "convert")


class Kernel(NamedTuple):
    """For each plan, ``tiles`` has the extents, and ``reads`` how often each load is repeated."""

    name: str
    text: str
    plans: tuple[Plan, ...]
    tiles: tuple[Mapping[int, int], ...]
    reads: tuple[Mapping[int, int], ...]


class _Field(NamedTuple):
    """One argument of an instance. ``number`` is that of an axis, a stride or a node."""

    kind: str
    number: int = 0


def _fields(plan: Plan) -> list[_Field]:
    """``end`` is the number of the first block that works on a later instance."""
    strides = sorted({stride for _, each in plan.strides for stride in each} - {0, 1})
    fields = [_Field("end"), *(_Field("size", axis) for axis in range(plan.rank))]
    fields += [_Field("stride", number) for number in range(len(strides))]
    for i, node in enumerate(plan.body):
        if node.name in ("load", "store", "scalar", "iota"):
            fields.append(_Field(node.name, i))
        if stores_parts(plan.body, i):
            fields.append(_Field("part_stride", i))
    return fields


def _slots(plan: Plan) -> Iterator[tuple[_Field, int]]:
    """The arguments in order, each with its instance."""
    for instance, field in itertools.product(range(plan.capacity), _fields(plan)):
        is_shared = field.kind in ("load", "scalar") and field.number in plan.shared
        if not (is_shared and instance):
            yield field, instance


def _name_of(plan_number: int, field: _Field, instance: int) -> str:
    return f"{field.kind}{field.number}_of_{plan_number}_{instance}"


def _type_of(plan: Plan, field: _Field) -> str:
    """The vendor's compiler cannot choose among memrefs, so a batch gets addresses."""
    if field.kind == "scalar" and is_float(plan.body[field.number].dtype):
        return "f32"
    if field.kind in ("load", "store") and plan.capacity == 1:
        return f"memref<?x{operations.stored_element(plan.body[field.number].dtype)}>"
    return "i64"


def arguments_of(
    plans: Sequence[Plan], instances: Sequence[Sequence[tuple[Loops, int]]]
) -> tuple[list[Argument], int]:
    """Each instance comes with its number of workers. Also returns the number of blocks."""
    arguments, blocks, counters = [], 0, {"in": itertools.count(), "out": itertools.count()}
    for number, (plan, given) in enumerate(zip(plans, instances, strict=True)):
        strides = [loops.pattern()[1] for loops, _ in given]
        for field, instance in _slots(plan):
            name, is_used = _name_of(number, field, instance), instance < len(given)
            value: Any
            if field.kind == "end":
                value = blocks = blocks + (given[instance][1] if is_used else 0)
            else:
                value = _value_of(field, given[instance][0], strides[instance]) if is_used else 0
            if _type_of(plan, field) == "f32":
                arguments.append(Argument(name, "f32", float(value)))
            elif isinstance(value, Register):
                arguments.append(Argument(name, "scalar", value))
            elif isinstance(value, int | np.generic):
                arguments.append(Argument(name, "i64", int(value)))
            else:
                side = "out" if field.kind == "store" else "in"
                name, tensor = f"{side}[{next(counters[side])}]", builder.tensor_of(value)
                arguments.append(Argument(name, "tensor", tensor, field.kind == "store"))
    return arguments, blocks


def _value_of(field: _Field, loops: Loops, strides: Sequence[int]) -> Any:
    kind, i = field
    if kind in ("load", "store"):
        return loops.views[i].view(*loops.extent_of(i))
    if kind == "iota":
        return loops.views[i].offset
    tables: dict[str, Any] = {
        "size": loops.shape, "stride": strides, "scalar": loops.scalars,
        "part_stride": loops.part_strides,
    }  # fmt: skip
    return tables[kind][i]


@functools.lru_cache(4096)
def generate(plans: tuple[Plan, ...], budget: int) -> Kernel | None:
    """With the largest tiles that seem to fit the budget. None if a nest cannot do with any."""
    tilings = [_fit(plan, budget) for plan in plans]
    if not all(tilings):
        return None
    writer, start, reads = Writer(), None, []
    for number, (plan, extents) in enumerate(zip(plans, tilings, strict=True)):
        ends = [_argument(writer, plan, number, _Field("end"), i) for i in range(plan.capacity)]
        block = _block_number(writer)
        first = block.like(0) if start is None else start
        is_mine = (first <= block) & (block < ends[-1]) if len(plans) > 1 else None
        with writer.only_if(is_mine) if is_mine else contextlib.nullcontext():
            loops = TileLoops(writer, plan, extents, _choose(writer, plan, number, [first, *ends]))
            loops.write()
        start = ends[-1]
        reads.append(loops.reads)

    parameters = ["%lock: memref<?xi8>", "%workspace: memref<?xi8>"]
    for number, plan in enumerate(plans):
        parameters += [
            f"%{_name_of(number, *each)}: {_type_of(plan, each[0])}" for each in _slots(plan)
        ]
    parameters += [f"{name}: i32" for name in _GRID]
    text = "(\n    " + ",\n    ".join(parameters) + f"\n) attributes {{{_ATTRIBUTES}}} {{\n"
    text += f"{writer.text}  return\n}}\n"
    name = f"{PREFIX}{_summary(plans)}_{hashlib.sha256(text.encode()).hexdigest()[:12]}"
    return Kernel(name, f"func.func @{name}{text}", plans, tuple(tilings), tuple(reads))


def _summary(plans: Sequence[Plan]) -> str:
    """The names of its three dearest operations, for people who read a profile."""
    costs = {}
    for node in (node for plan in plans for node in plan.body if node.name not in _UNREMARKABLE):
        if node.name in REDUCTIONS:
            costs[f"reduce_{node.attribute}".replace("reduce_arg", "arg")] = _COST_OF_A_REDUCTION
        else:
            costs[node.name] = 0 if node.name == "iota" else operations.RULES[node.name].cost
    return "_".join(sorted(costs, key=lambda name: -costs[name])[:3]) or "copy"


def _block_number(writer: Writer) -> Tile:
    return writer.argument("%block", "i32").cast("index_cast", "index")


def _argument(writer: Writer, plan: Plan, number: int, field: _Field, instance: int) -> Tile:
    x = writer.argument(f"%{_name_of(number, field, instance)}", _type_of(plan, field))
    return x if field.kind in ("load", "store", "scalar") else x.cast("index_cast", "index")


def _choose(writer: Writer, plan: Plan, number: int, starts: Sequence[Tile]) -> Arguments:
    """``starts`` has the first block of each instance, and then the block after the last."""
    block = _block_number(writer)

    def own(choices: Sequence[Tile]) -> Tile:
        chosen = choices[0]
        for start, choice in zip(starts[1:], choices[1:], strict=False):
            chosen = where(start <= block, choice, chosen)
        return chosen

    choices: dict[_Field, list[Tile]] = {}
    for field, instance in _slots(plan):
        choices.setdefault(field, []).append(_argument(writer, plan, number, field, instance))
    chosen = {field: own(each) for field, each in choices.items()}

    def of_kind(*kinds: str) -> dict[int, Tile]:
        return {field.number: x for field, x in chosen.items() if field.kind in kinds}

    first = own(starts[:-1])
    return Arguments(
        [*of_kind("size").values()],
        [*of_kind("stride").values()],
        of_kind("load", "store", "scalar", "iota"),
        of_kind("part_stride"),
        block - first,
        chosen[_Field("end")] - first,
    )


def _tilings(plan: Plan) -> Iterator[dict[int, int]]:
    """From the largest."""
    column, swept = plan.rank - 1, plan.axes_of("reduce")
    stores = (strides for i, strides in plan.strides if stores_parts(plan.body, i))
    needs_whole_rows = column in swept and any(strides[-1] for strides in stores)
    most_columns = _MOST_KEPT_COLUMNS if swept and column not in swept else LARGEST_TILE
    sizes = sorted({*_TILE_SIZES, plan.width} - {0}, reverse=True)
    for size in sizes:
        columns = min(plan.width or size, size, most_columns)
        rows = min(plan.height, size // columns)
        if columns == plan.width or not needs_whole_rows:
            yield {column: columns} if rows == 1 else {column - 1: rows, column: columns}


def _fit(plan: Plan, budget: int) -> dict[int, int]:
    """Empty if no tile will do."""
    single, most_elements = plan._replace(capacity=1), LARGEST_TILE
    for extents in _tilings(plan):
        if (elements := math.prod(extents.values())) > most_elements:
            continue
        writer = Writer()
        ends = [writer.constant(0), _argument(writer, single, 0, _Field("end"), 0)]
        TileLoops(writer, single, extents, _choose(writer, single, 0, ends)).write()
        if (needed := writer.peak_bytes()) <= budget:
            return extents
        most_elements = elements * budget // needed
    return {}
