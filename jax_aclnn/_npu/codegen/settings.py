"""The target for CANN or for the emulator, as the environment has it now."""

import functools
import os
from pathlib import Path

from jax_aclnn._native import handler
from jax_aclnn._npu.codegen.build import KernelBuilder
from jax_aclnn._npu.codegen.cache import cache_folder
from jax_aclnn._npu.codegen.target import SWITCH_VARIABLE, Target
from jax_aclnn._npu.codegen.toolchain import COMPILER_VARIABLE, CompileError, find_compiler
from jax_aclnn._npu.environment import setting

# The largest A2 and A3 have as many.
USUAL_CORES = 48


def is_switched_on() -> bool:
    return setting(SWITCH_VARIABLE, "0", "1", default="1") == "1"


def target_for(runtime: str | None) -> Target:
    """``runtime`` is "cann" or "emulator", or None for a chip that is only planned for."""
    if not is_switched_on():
        return Target()
    if runtime is None:
        return Target(USUAL_CORES)
    return _target(runtime, os.environ.get(COMPILER_VARIABLE), cache_folder())


def has_compiler(runtime: str) -> bool:
    """It stays the same when a kernel fails."""
    target = target_for(runtime)
    return bool(target.cores or target.build)


def compiler_identity(runtime: str) -> str:
    """That of the vendor's compiler, if it is used."""
    build = target_for(runtime).build
    return build.compiler.identity if isinstance(build, KernelBuilder) else ""


def describe_generation(runtime: str) -> str:
    """For people. It compiles and runs nothing."""
    if not is_switched_on():
        return f"none: {SWITCH_VARIABLE} is 0."
    target = target_for(runtime)
    if not target.cores:
        return f"none: {target.excuse}"
    if not isinstance(target.build, KernelBuilder):
        return "interpreted by the emulator"
    return f"for {target.cores} vector cores, by {target.build.compiler.path}"


@functools.cache
def _target(runtime: str, chosen_compiler: str | None, folder: Path) -> Target:
    machine = handler.describe(runtime, ())
    if not (cores := machine["vector_cores"]):
        return Target(excuse="this CANN lacks the calls that launch them.")
    if runtime == "emulator" and not chosen_compiler:
        return Target(cores)
    try:
        compiler = find_compiler(machine["root"], machine["soc"])
    except CompileError as error:
        return Target(excuse=str(error))
    return Target(cores, KernelBuilder(runtime, compiler, cores, folder))
