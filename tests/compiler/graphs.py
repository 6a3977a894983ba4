"""Run single passes on small graphs. It needs no platform."""

import re
import textwrap

import jax
from jax.extend.mlir.dialects import stablehlo

from jax_aclnn._npu.compiler import PASSES
from jax_aclnn._npu.frontend import overrides
from jax_aclnn._npu.frontend.read import read
from jax_aclnn._npu.ir.printer import format_function
from jax_aclnn._npu.ir.verifier import verify
from jax_aclnn._npu.passes.pipeline import run_passes
from jax_aclnn._npu.plugin import private_jax


def like(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, jax.numpy.dtype(dtype))


def module_of(function, *args):
    overrides.install()
    traced = jax.jit(function, keep_unused=True).trace(*args)
    return read_module(traced.lower(lowering_platforms=("npu",)).compiler_ir())


def read_module(module):
    return read(private_jax.to_portable_artifact(module, stablehlo.get_current_version()))


def after(passes, function, *args):
    """The graph after these passes of the compiler's, which are named with spaces between them."""
    module, by_name = module_of(function, *args), {each.name: each for each in PASSES[::-1]}
    run_passes(module, [by_name[name] for name in ["remove_dead_code", *passes.split()]])
    verify(module.main)
    return module.main


def names(function):
    """Of the operations that compute, in order."""
    return [op.name for op in function.walk() if op.operands and not op.traits.is_view]


def assert_prints(function, expected):
    printed = re.sub(r", compare_type=\w+", "", format_function(function))
    assert printed == textwrap.dedent(expected).strip(), printed
