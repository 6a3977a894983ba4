"""The contract of the passes: the rewriter, the verifier, the switches and the dump."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from graphs import after, like, module_of, names, read_module

import jax_aclnn
from jax_aclnn._npu.compiler import PASSES
from jax_aclnn._npu.ir.constants import value_of
from jax_aclnn._npu.ir.graph import Function, Operation, Var
from jax_aclnn._npu.ir.program import ArrayType
from jax_aclnn._npu.ir.traits import TRAITS
from jax_aclnn._npu.ir.verifier import InvalidGraphError, verify
from jax_aclnn._npu.ir.writer import to_stablehlo
from jax_aclnn._npu.passes import pipeline
from jax_aclnn._npu.passes.pipeline import Pass, run_passes
from jax_aclnn._npu.select.selection import RULES


def launches(function, *args):
    return len(jax_aclnn.explain(lambda *args: function(*args), *args).launches)


def test_passes_can_be_left_out(monkeypatch):
    function = lambda x: jax.nn.softmax(jax.nn.gelu(x))  # noqa: E731
    counts = []
    monkeypatch.setenv("JAX_ACLNN_GENERATED_KERNELS", "0")
    for disabled in ("", "fuse_gelu", "fuse_gelu, fuse_softmax", "all"):
        monkeypatch.setenv("JAX_ACLNN_DISABLE_PASSES", disabled)
        counts.append(launches(function, like(2, 3)))
    assert 2 == counts[0] < counts[1] < counts[2] <= counts[3]


@pytest.mark.parametrize("name", ["fuse_gleu", "remove_dead_code"])
def test_only_an_optional_pass_can_be_named(name, monkeypatch):
    monkeypatch.setenv("JAX_ACLNN_DISABLE_PASSES", name)
    with pytest.raises(ValueError, match=f"names '{name}', but takes 'all' or .*fuse_gelu"):
        launches(jnp.sin, like(2))


def test_the_dump_has_the_graph_after_each_pass(tmp_path, monkeypatch):
    def function(x):
        return jax.nn.gelu(x)

    function.__name__ = "../up and/away"
    monkeypatch.setenv("JAX_ACLNN_DUMP", str(tmp_path / "dump"))
    for _ in range(2):
        jax_aclnn.explain(function, like(2))
    assert [each.name for each in tmp_path.iterdir()] == ["dump"]
    folder, _ = (tmp_path / "dump").iterdir()
    texts = {file.stem[3:]: file.read_text() for file in sorted(folder.iterdir())}
    ran = (each.name for each in PASSES if each.with_generated_kernels is not False)
    assert list(texts) == list(dict.fromkeys(["read", *ran]))
    assert "tanh(" in texts["read"] and "tanh(" not in texts["fuse_gelu"]
    assert "test_pipeline.py:" in texts["fuse_gelu"]


def test_a_dump_folder_that_cannot_be_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAX_ACLNN_DUMP", str(tmp_path / "file"))
    with pytest.raises(ValueError, match="JAX_ACLNN_DUMP must name a folder"):
        launches(jnp.sin, like(2))


def test_the_verifier_names_the_pass_that_broke_a_type(monkeypatch):
    def add_wrongly(graph):
        for op in graph.operations("sine"):
            other = graph.constant(np.ones(3, np.float32))
            graph.replace_operation(op, graph.add("add", [*op.operands, other], [op.type]))

    monkeypatch.setattr(pipeline, "ALWAYS_VERIFY", True)
    with pytest.raises(InvalidGraphError, match=r"(?s)pass add_wrongly broke.*stablehlo\.add"):
        run_passes(module_of(jnp.sin, like(2)), [Pass(add_wrongly)])


def test_the_verifier_checks_the_order():
    main = after("", lambda x: jnp.sin(-x), like(2))
    with pytest.raises(InvalidGraphError, match=r"before it is defined: .*sine"):
        verify(Function(main.parameters, main.body[::-1], main.results))


def test_only_the_rewriter_edits_a_graph():
    with pytest.raises(dataclasses.FrozenInstanceError):
        after("", jnp.sin, like(2)).body[0].name = "cosine"


def test_every_operation_with_a_rule_has_traits():
    assert RULES.keys() <= TRAITS.keys()
    ours = {name for name in TRAITS if TRAITS[name].dialect == "aclnn"}
    # The first goes to the host, the second is always part of a fusion, and the third is a mark.
    assert ours - RULES.keys() == {"on_host", "partial_reduce", "to_device"}


def use_silu(graph):
    for op in graph.operations("sine"):
        graph.replace_operation(op, graph.call(jax_aclnn.silu, *op.operands))


def test_a_replacement_is_a_jax_function_whatever_the_users_settings():
    function = lambda x: jax.lax.fori_loop(0, 2, lambda i, x: jnp.sin(x), x)  # noqa: E731
    module = module_of(function, like(2, 7))
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("i",))
    with jax_aclnn.backend("xla"), jax.set_mesh(mesh), jax.disable_jit():
        run_passes(module, [Pass(use_silu)])
    verify(module.main)
    assert {"custom_call", "select"} <= set(names(module.main))  # the kernel and its repair
    assert "sine" not in names(module.main)


@pytest.mark.parametrize("dtype", ["bfloat16", "complex64", "float32", "bool", "uint8"])
@pytest.mark.parametrize("length", [0, 1, 100, 101, 20_000])
def test_constants_keep_their_bits(length, dtype):
    dtype = jnp.dtype(dtype)
    data = np.random.default_rng(0).bytes(length * dtype.itemsize)
    elements = (
        np.frombuffer(data, "uint8") > 99 if dtype.kind == "b" else np.frombuffer(data, dtype)
    )
    result = Var(ArrayType((length,), dtype))
    constant = Operation("constant", [], [result], {"value": elements}, [], "")
    written = to_stablehlo(Function([], [constant], [result]))
    [result] = read_module(written).main.results
    assert value_of(result).tobytes() == elements.tobytes()
