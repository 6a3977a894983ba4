"""Carry source lines through a jaxlib whose Shardy mixes up the stack frames.

An operation's name does survive, and inlining puts the caller's before it. So the name is replaced
by the number of its location.
"""

import functools
import re
from typing import Any

from jax.extend.mlir import ir

from jax_aclnn._npu.frontend.sources import scope_of, source_of


def number(module: ir.Module) -> list[str]:
    """Returns the locations, by number."""
    numbers: dict[str, int] = {}

    def visit(op: Any) -> Any:
        op.location = ir.Location.name(f"line{numbers.setdefault(str(op.location), len(numbers))}")
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return list(numbers)


def restore(module: ir.Module, locations: list[str]) -> None:
    @functools.cache
    def locate(names: str) -> Any:
        source = ""
        numbers = re.findall(r"line(\d+)", names.partition(";")[0])
        for depth, found in enumerate(numbers, 1):
            source = source_of(locations[int(found)], source, is_call=depth < len(numbers))
        file, _, line = source.rpartition(":")
        place = ir.Location.file(file, int(line), 0) if source else ir.Location.unknown()
        return ir.Location.name(f"{scope_of(source)}/", place)

    def visit(op: Any) -> Any:
        # The body of a `shard_map` becomes a function, but has lines of its own.
        is_manual = op.name == "func.call" and "manual_computation" in str(op.attributes["callee"])
        op.location = locate("" if is_manual else str(op.location))
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
