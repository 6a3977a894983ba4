"""A Griffe extension that gives JAX's type aliases their names back, which inspection expands."""

import collections.abc
import inspect
import typing
from typing import Any

import griffe
import jax.typing


class NameAliases(griffe.Extension):
    def on_function_instance(self, *, node: Any, func: griffe.Function, **_: Any) -> None:
        for name, parameter in inspect.signature(node.obj, eval_str=True).parameters.items():
            if spelling := _spelling(parameter.annotation):
                func.parameters[name].annotation = spelling


def _spelling(annotation: Any) -> str | None:
    if annotation == collections.abc.Sequence[jax.typing.DTypeLike]:
        return "Sequence[DTypeLike]"
    members, array_like = typing.get_args(annotation), typing.get_args(jax.typing.ArrayLike)
    if all(member in members for member in array_like):
        others = [member.__name__ for member in members if member not in array_like]
        return " | ".join(["ArrayLike", *others]).replace("NoneType", "None")
    return annotation.__name__ if isinstance(annotation, typing.TypeVar) else None
