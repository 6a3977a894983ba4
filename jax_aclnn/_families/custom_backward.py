"""The ``backward`` of `define`, when it is a Python function that calls other kernels."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jax_aclnn._core import arguments
from jax_aclnn._families.custom_rows import GRADIENT
from jax_aclnn._kernels.kernel import Kernel


class BackwardFunction:
    """Its parameters are connected by name, as those of a backward kernel are."""

    def __init__(self, owner: str, forward: Kernel, function: Callable[..., Any]) -> None:
        self._owner, self._function, self._constants = owner, function, forward.constants
        self._tensors = [p.name for p in forward.inputs if p.is_tensor]
        self.takes = list(inspect.signature(function).parameters)
        known = [p.name for p in forward.parameters] + [GRADIENT + p.name for p in forward.outputs]
        if unknown := [name for name in self.takes if name not in known]:
            raise ValueError(
                f"{owner}: nothing connects to the parameter {unknown[0]!r} of the backward "
                f"function. Name it {arguments.one_of(known)}."
            )

    def __call__(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The gradients that it gives for one example, by the name of their input."""
        values = {**values, **self._constants}
        given = self._function(**{name: values[name] for name in self.takes})
        if isinstance(given, Mapping):
            gradients = {name.removeprefix(GRADIENT): value for name, value in given.items()}
        else:
            # Where the first input is a list of tensors, a list is the gradient of that alone.
            is_one = isinstance(values[self._tensors[0]], list | tuple)
            given = given if isinstance(given, tuple if is_one else tuple | list) else (given,)
            gradients = dict(zip(self._tensors, given, strict=False))
        if len(gradients) < len(given) or not gradients.keys() <= set(self._tensors):
            raise TypeError(
                f"{self._owner}: the backward function must return the gradients of "
                f"{', '.join(self._tensors)}, as a tuple or list in that order, or as a dict."
            )
        gradients = {name: value for name, value in gradients.items() if value is not None}
        for name, gradient in gradients.items():
            found, wanted = (jax.tree.map(jax.numpy.shape, x) for x in (gradient, values[name]))
            if found != wanted:
                raise TypeError(
                    f"{self._owner}: the backward function gave the shape {found} for the "
                    f"gradient of {name}, which has the shape {wanted}."
                )
        return gradients
