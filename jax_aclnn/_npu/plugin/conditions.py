"""All that a compiled program depends on, apart from its source."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path

import jaxlib.version

from jax_aclnn._native import handler, library
from jax_aclnn._npu.codegen.settings import compiler_identity, has_compiler
from jax_aclnn._npu.environment import setting
from jax_aclnn._npu.passes.pipeline import DISABLE_VARIABLE
from jax_aclnn._npu.plugin.serialize import digest

REPLAY_VARIABLE = "JAX_ACLNN_REPLAY"
# Two hosts that are set up alike may still differ in these.
NATIVE_BUILD, KERNEL_COMPILER = "jax_aclnn's native library", "the vendor's compiler"


def may_replay() -> bool:
    return setting(REPLAY_VARIABLE, "0", "1", default="1") == "1"


def conditions(runtime: str) -> dict[str, str]:
    """As they are now on ``"cann"`` or the ``"emulator"``, by names that a user can read."""
    return _lasting_conditions(runtime) | {
        "the version of CANN's ops-nn": str(handler.package_version(runtime, "ops-nn")),
        REPLAY_VARIABLE: os.environ.get(REPLAY_VARIABLE) or "1",
        DISABLE_VARIABLE: os.environ.get(DISABLE_VARIABLE, ""),
        "the use of generated kernels": "on" if has_compiler(runtime) else "off",
        KERNEL_COMPILER: compiler_identity(runtime),
    }


def difference(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
    """The first, in words. It is empty if there is none."""
    names = (name for name in ours if ours[name] != theirs.get(name))
    return next((f"{x} is {ours[x]!r} here, but {theirs.get(x)!r} there" for x in names), "")


@functools.cache
def _lasting_conditions(runtime: str) -> dict[str, str]:
    """Our build goes by its contents, since a checkout changes without a new version."""
    machine, sources = handler.describe(runtime, ()), Path(__file__).parents[2].rglob("*.py")
    return {
        "jax_aclnn's build": digest(map(Path.read_bytes, sorted(sources))),
        NATIVE_BUILD: digest([library.path("handler").read_bytes()]),
        "jaxlib": jaxlib.version.__version__,
        "the runtime": runtime,
        "the chip": machine["soc"],
        "the version of CANN's ACL": ".".join(map(str, machine["acl_version"])),
    }
