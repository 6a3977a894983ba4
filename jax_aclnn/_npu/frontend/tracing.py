"""Turns an ordinary JAX function into a graph, so that a pass can say what it wants in jnp."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.mlir.dialects import stablehlo

from jax_aclnn import _settings
from jax_aclnn._core.lowering import standard_promotion
from jax_aclnn._npu.frontend.read import read
from jax_aclnn._npu.ir.graph import Function
from jax_aclnn._npu.ir.program import ArrayType
from jax_aclnn._npu.plugin import private_jax


@functools.lru_cache(512)
def trace(function: Callable[..., Any], types: tuple[ArrayType, ...], **static: Any) -> Function:
    """For one device. Our operators become their kernels, with their repairs."""
    # The compiler runs under whatever settings the user's call had.
    with (
        _settings.using(_settings.Settings()),
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
        jax.enable_x64(True),
        jax.disable_jit(False),
        jax.default_matmul_precision(None),
        standard_promotion(),
    ):
        jitted = jax.jit(functools.partial(function, **static), keep_unused=True)
        traced = jitted.trace(*(jax.ShapeDtypeStruct(*each) for each in types))
        module = private_jax.lower_with_constants(traced, "npu").compiler_ir()
    return read(private_jax.to_portable_artifact(module, stablehlo.get_current_version())).main
