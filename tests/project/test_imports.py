"""The package's modules import each other one way only."""

import ast
import graphlib
from pathlib import Path

import pytest

import jax_aclnn

PACKAGE = Path(jax_aclnn.__file__).parent


def imports_by_module(package):
    """Every import statement counts, even inside a function or under `TYPE_CHECKING`."""
    paths = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts): path
        for path in package.rglob("*.py")
    }
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}

    def imported_by(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                for alias in node.names:
                    submodule = f"{node.module}.{alias.name}"
                    yield submodule if submodule in paths else node.module

    return {name: paths.keys() & imported_by(path) for name, path in paths.items()}


def circle_in(imports):
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return " imports ".join(reversed(error.args[1]))
    return None


def test_no_modules_import_each_other_in_a_circle():
    assert circle_in(imports_by_module(PACKAGE)) is None


@pytest.mark.parametrize(
    "statement",
    ["import package.a", "def f():\n from package import a", "if False:\n from package.a import x"],
)
def test_a_hidden_circle_is_found(statement, tmp_path):
    (package := tmp_path / "package").mkdir()
    (package / "a.py").write_text("from package import b")
    (package / "b.py").write_text(statement)
    assert "package.b imports package.a" in circle_in(imports_by_module(package))
