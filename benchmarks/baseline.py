"""Another checkout of jax_aclnn as a peer, which shows what a change costs."""

import importlib.machinery
import importlib.util
import sys
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks.cases import Case, Function


def _take_modules() -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name.partition(".")[0] == "jax_aclnn"]
    return {name: sys.modules.pop(name) for name in names}


def load(checkout: Path) -> ModuleType:
    """Import it beside the jax_aclnn that is already imported, which stays as it is."""
    ours = _take_modules()
    spec: Any = importlib.machinery.PathFinder.find_spec("jax_aclnn", [str(checkout)])
    # An editable install's finder would otherwise serve the submodules from this checkout.
    sys.meta_path.insert(0, importlib.machinery.PathFinder)
    try:
        sys.modules["jax_aclnn"] = package = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
    finally:
        del sys.meta_path[0]
        _take_modules()
        sys.modules.update(ours)
    return package


def form_of(case: Case, package: ModuleType) -> Function | None:
    function = getattr(package, case.operator, None)
    return function and partial(function, **getattr(case.ours, "keywords", {}))
