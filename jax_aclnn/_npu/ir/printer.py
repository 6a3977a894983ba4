"""A graph as text, for dumps and tests."""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jax_aclnn._npu.ir.constants import distinct
from jax_aclnn._npu.ir.graph import Function, Operation, Var, combiner_name

_MOST_ELEMENTS = 8


def format_function(function: Function, with_sources: bool = False) -> str:
    return "\n".join(_Printer(with_sources).function(function))


def format_operation(op: Operation) -> str:
    return "\n".join(_Printer(with_sources=True).operation(op))


def _format_attribute(value: Any) -> str:
    if isinstance(value, np.ndarray):
        elements = distinct(value).squeeze()
        return str(elements).replace("\n", "") if elements.size <= _MOST_ELEMENTS else "..."
    if isinstance(value, Mapping):
        return "{" + ", ".join(_format_attributes(value)) + "}"
    return str(list(value)) if type(value) is tuple else str(value)


def _format_attributes(attributes: Mapping[str, Any]) -> list[str]:
    pairs = ((name, _format_attribute(attributes[name])) for name in sorted(attributes))
    return [f"{name}={text}" for name, text in pairs if text not in ("[]", "{}", "")]


def _literal(var: Var) -> str:
    """A scalar constant is printed where it is used."""
    op = var.made_by("constant")
    return str(op["value"]) if op and not var.type.shape else ""


class _Printer:
    def __init__(self, with_sources: bool) -> None:
        self._with_sources = with_sources
        self._numbers: dict[Var, int] = collections.defaultdict(itertools.count().__next__)

    def _names(self, variables: Sequence[Var], with_types: bool = False) -> list[str]:
        if with_types:
            return [f"%{self._numbers[var]}: {var.type}" for var in variables]
        return [_literal(var) or f"%{self._numbers[var]}" for var in variables]

    def function(self, function: Function) -> Iterator[str]:
        yield f"({', '.join(self._names(function.parameters, with_types=True))}) {{"
        for op in function.body:
            if not any(map(_literal, op.results)):
                yield from (f"  {line}" for line in self.operation(op))
        yield f"  return {', '.join(self._names(function.results))}"
        yield "}"

    def operation(self, op: Operation) -> Iterator[str]:
        combiner = combiner_name(op.regions[0]) if len(op.regions) == 1 else None
        attributes = {**op.attributes, "body": combiner or "", "nests": ""}
        arguments = ", ".join([*self._names(op.operands), *_format_attributes(attributes)])
        results = ", ".join(self._names(op.results, with_types=True))
        comment = f"  # {op.source}" if self._with_sources and op.source else ""
        yield f"{results} = {op.name}({arguments}){comment}".removeprefix(" = ")
        for nest in op.attributes.get("nests", ()):
            yield from (f"    {line}" for line in ["loop:", *str(nest).split("\n")])
        for region in () if combiner else op.regions:
            yield from (f"  {line}" for line in self.function(region))
