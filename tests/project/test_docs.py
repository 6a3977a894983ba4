"""The examples in the docstrings, the README and the manual run."""

import doctest
import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jax_aclnn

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


@pytest.mark.parametrize("page", ["README.md", "docs/define.md", "docs/transformations.md"])
def test_page(page, capsys):
    """The Python blocks run in order, and print what the text blocks after them show."""
    text, namespace = (ROOT / page).read_text(), {}
    blocks = re.findall(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", text, re.DOTALL)
    assert blocks
    for code, printed in blocks:
        exec(code, namespace)
        assert capsys.readouterr().out == printed
