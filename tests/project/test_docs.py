"""The examples in the docstrings, the README and the manual run."""

import doctest
import inspect
import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jax_aclnn
from jax_aclnn._core.registry import FUNCTIONS

ROOT = Path(__file__).parents[2]
PUBLIC = {name: getattr(jax_aclnn, name) for name in jax_aclnn.__all__}
PUBLIC["testing"] = jax_aclnn.testing.check_operator
del PUBLIC["KernelCall"]  # a record, which the example of `trace` shows
del PUBLIC["use_npu"]  # it needs a new process; tests/npu runs the manual's example


def run_examples(text, name, namespace):
    test = doctest.DocTestParser().get_doctest(text, namespace, name, None, None)
    results = doctest.DocTestRunner().run(test)
    assert results.attempted and not results.failed


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring(name):
    namespace = {"jax": jax, "jnp": jnp, "jax_aclnn": jax_aclnn}
    run_examples(inspect.getdoc(PUBLIC[name]), name, namespace)


def test_the_generated_tables_are_current():
    up_to_date = runpy.run_path(str(ROOT / "tools/doc_tables.py"))["up_to_date"]
    pages = {path.name: path.read_text() for path in (ROOT / "docs").glob("*.md")}
    assert sum(text.count("<!-- generated: ") for text in pages.values()) == 6
    for name, text in pages.items():
        assert up_to_date(text) == text, f"docs/{name} is out of date: run `make tables`"


def test_the_readme_counts_the_operators():
    assert f"are {len(FUNCTIONS)} losses" in (ROOT / "README.md").read_text()


PAGES = "architecture", "define", "generated", "torch", "using-operators"


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_page(page, capsys):
    """The Python blocks run in order, and print what the text blocks after them show."""
    text, namespace = (ROOT / page).read_text(), {}
    blocks = re.findall(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", text, re.DOTALL)
    if page == "docs/architecture.md":  # the others are excerpts of the source
        blocks = blocks[:1]
    assert blocks
    for code, printed in blocks:
        exec(code, namespace)
        assert capsys.readouterr().out == printed
