"""XLA's partitioner, borrowed. The answers come from NumPy, or from JAX on one CPU."""

import functools
import inspect
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import P, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, Mesh, NamedSharding
from on_cpus import collectives, operations, partitioned, plugin_inputs, run, shardings

import jax_aclnn
from jax_aclnn import _compat
from jax_aclnn._npu.codegen.target import Target
from jax_aclnn._npu.compiler import compile_stablehlo
from jax_aclnn._npu.errors import UnimplementedError
from jax_aclnn._npu.frontend.partition import early_stop, partition, protobuf, spmd
from jax_aclnn._npu.frontend.partition.tidy import groups_along
from jax_aclnn._npu.frontend.read import read
from jax_aclnn._npu.plugin import private_jax
from jax_aclnn._npu.select.selection import RULES

X = np.random.default_rng(0).uniform(-0.9, 0.9, (8, 12)).astype(np.float32)
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


def grid(order=(0, 1, 2, 3), kind=AxisType.Auto):
    devices = np.array(jax.devices("cpu"))[list(order)].reshape(2, 2)
    return Mesh(devices, ("a", "b"), axis_types=(kind, kind))


def put(x, *spec, mesh=None):
    return jax.device_put(x, NamedSharding(mesh or grid(), P(*spec)))


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1}"


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_gradient_on_a_shuffled_mesh(kind):
    mesh, w = grid((2, 0, 3, 1), kind), X.T[:, :4].copy()
    gradient = jax.jit(jax.grad(lambda w, x: ((x @ w) ** 2).sum()))
    with jax.set_mesh(mesh):
        program = partitioned(gradient, put(w, None, "b", mesh=mesh), put(X, "a", mesh=mesh))
    assert (program.devices, program.replicas, program.partitions) == ((2, 0, 3, 1), 1, 4)
    [reduction] = operations(program, "all_reduce")
    assert reduction["replica_groups"].tolist() == [[0, 2], [1, 3]]
    assert reduction.type.shape in ((12, 2), (2, 12))
    close(run(program, w, X)[0], 2 * X.T @ X @ w)


def test_each_collective_of_shard_map():
    def body(x):
        return (
            lax.psum(x, "a"),
            lax.all_gather(x, ("b", "a"), axis=1, tiled=True),
            lax.psum_scatter(x, "b", tiled=True),
            lax.all_to_all(x, "a", 0, 1, tiled=True),
            lax.ppermute(x, "b", [(0, 1)]) + lax.axis_index("a"),
        )

    specs = {"in_specs": P("a", "b"), "out_specs": P("a", "b"), "check_vma": False}
    mapped = jax.jit(jax.shard_map(body, mesh=grid(), **specs))
    program = partitioned(mapped, put(X, "a", "b"))
    assert list(collectives(program).values()) == [1] * 5
    assert operations(program, "all_gather")[0]["replica_groups"].tolist() == [[0, 2, 1, 3]]
    for ours, expected in zip(run(program, X), mapped(X), strict=True):
        close(ours, expected)


def test_pmap_with_groups_of_two_sizes():
    mapped = jax.pmap(lambda x: lax.psum(x, "i", axis_index_groups=[[2], [0, 1, 3]]), "i")
    with warnings.catch_warnings(action="ignore"):
        program = partitioned(jax.jit(mapped), X[:4])
    [reduction] = operations(program, "all_reduce")
    assert reduction["replica_groups"].tolist() == [[2, -1, -1], [0, 1, 3]]
    three = X[[0, 1, 3]].sum(0)
    close(run(program, X[:4])[0], [three, three, X[2], three])


def test_replicas_are_left_unpartitioned_and_cannot_also_be_sharded():
    artifact, options = plugin_inputs(jax.jit(jnp.negative), X)
    options = private_jax.parse_compile_options(options)
    options.num_replicas = 3
    options.device_assignment = type(options.device_assignment).create(np.array([[200], [0], [5]]))
    program = partition(artifact, options.SerializeAsString())
    assert (program.devices, program.replicas, program.partitions) == ((200, 0, 5), 3, 1)
    assert operations(program, "negate")[0].type.shape == X.shape
    options.num_partitions = 2
    with pytest.raises(UnimplementedError, match=r"3 replicas .* over 2 devices"):
        partition(artifact, options.SerializeAsString())


def test_shardings_and_donation_are_those_that_the_cpu_would_choose():
    step = jax.jit(lambda x, y, z: (x + 1, (y * 2).T, z.sum()), donate_argnums=(0, 2))
    arguments = put(X, "a"), put(X, "b", "a"), X
    with warnings.catch_warnings(action="ignore"):  # that `z` fits no result
        program, compiled = partitioned(step, *arguments), step.lower(*arguments).compile()
    expected = [*compiled.input_shardings[0], *compiled.output_shardings]
    ours = [sharding for side in shardings(program) for sharding in side]
    for left, right, rank in zip(ours, expected, (2, 2, 2, 2, 2, 0), strict=True):
        assert left._to_xla_hlo_sharding(rank) == right._to_xla_hlo_sharding(rank)
    donated = read(program.artifact).donated
    assert donated[0] == 0 and 1 not in donated


def test_a_program_with_no_collective_compiles_for_the_npu():
    program = partitioned(jax.jit(lambda x: jax_aclnn.log_sigmoid(x) * 2), put(X, "a", "b"))
    compiled = compile_stablehlo(program.artifact, Target())
    assert [each.shape for each in compiled.parameters] == [(4, 6)]


def test_our_kernels_keep_their_attributes_and_need_no_gather(on_emulator):
    def function(x, y):
        return jax_aclnn.log_sigmoid(x), jax_aclnn.layer_norm(y)

    arguments = put(X, "a", "b"), put(X, ("a", "b"))
    program = partitioned(jax.jit(function), *arguments, platform="cpu")
    assert collectives(program) == {}
    first, second = run(program, X, X)
    close(first, scipy.special.log_expit(X))
    close(second, (X - X.mean(1, keepdims=True)) / np.sqrt(X.var(1, keepdims=True) + 1e-5))


def test_a_foreign_call_keeps_its_results_aliases_and_attributes():
    values = {"i8": np.int8(-3), "u": np.uint64(2**62 + 1), "f": np.float32(0.1), "text": 'a"b'}

    def body(x):
        call = jax.ffi.ffi_call("foreign", [x, x], input_output_aliases={1: 1})
        return call(x + 1, x, **values, sizes=np.array([1, 2]))

    mapped = jax.shard_map(body, mesh=grid(), in_specs=P("a"), out_specs=P("a"), check_vma=False)
    [call] = operations(partitioned(jax.jit(mapped), put(X, "a")), "custom_call")
    assert [result.type.shape for result in call.results] == [(4, 12)] * 2
    [alias] = call["output_operand_aliases"]
    assert (alias["output_tuple_indices"], alias["operand_index"]) == ([1], 1)
    kept = dict(call.attributes.get("mhlo.backend_config") or call["backend_config"])
    assert kept.pop("sizes").tolist() == [1, 2] and kept.pop("text") == b'a"b'
    assert {k: (v, v.dtype) for k, v in kept.items()} == {
        k: (values[k], values[k].dtype) for k in ("i8", "u", "f")
    }


def test_a_users_partitioning_rule_is_followed():
    cumulate = custom_partitioning(lambda x: jnp.cumsum(x, 1))
    cumulate.def_partition(
        lambda mesh, shapes, result: (
            mesh, lambda x: jnp.cumsum(x, 1), result.sharding, (shapes[0].sharding,)
        ),
        sharding_rule="i j -> i j",
        need_replication_factors=("j",),
    )  # fmt: skip
    function = jax.jit(cumulate)
    lowered = function.lower(put(X, "a"))  # which keeps the rule alive
    program = partitioned(function, put(X, "a"), platform="cpu")
    assert lowered and collectives(program) == {}
    close(run(program, X)[0], X.cumsum(1))


@pytest.mark.parametrize(
    "how", ["automatic", "explicit", "manual", "half manual", "without shardy"]
)
def test_special_functions_and_top_k_stay_whole_and_split(how):
    def function(x):
        return lax.erf_inv(x), lax.erf(x), jnp.arcsinh(x), *lax.top_k(x, 3)

    mesh = grid(kind=AxisType.Explicit if how == "explicit" else AxisType.Auto)
    if "manual" in how:
        names = {"a"} if how == "half manual" else {"a", "b"}
        spec = P(tuple(sorted(names)))
        function = jax.shard_map(
            function, mesh=mesh, in_specs=spec, out_specs=spec, axis_names=names
        )
    with jax._src.config.use_shardy_partitioner(how != "without shardy"), jax.set_mesh(mesh):
        program = partitioned(jax.jit(function), put(X, ("a", "b"), mesh=mesh))
    whole = operations(program, "erf_inv", "erf", "asinh", "top_k")
    assert [op.operands[0].type.shape for op in whole] == [(2, 12)] * 4
    assert collectives(program) == {}
    order = np.argsort(-X)[:, :3]
    expected = scipy.special.erfinv(X), scipy.special.erf(X), np.arcsinh(X)
    expected += np.take_along_axis(X, order, 1), order
    for ours, theirs in zip(run(program, X), expected, strict=True):
        close(ours, theirs)


def test_uneven_scalar_and_empty_operands_and_a_split_last_axis():
    def function(x):
        return lax.erf_inv(x[:7, :5]), lax.erf(x[1, 1]), lax.erf(x[:0]), lax.top_k(x, 7)[0]

    program = partitioned(jax.jit(function), put(X, "a", "b"))
    expected = scipy.special.erfinv(X[:7, :5]), scipy.special.erf(X[1, 1]), X[:0]
    for ours, theirs in zip(run(program, X), (*expected, -np.sort(-X)[:, :7]), strict=True):
        close(ours, theirs)


def test_loops_branches_and_sorts_come_back_without_tuples():
    def function(x):
        total, rows = lax.scan(lambda c, row: (c + row.sum(), row * c), 1.0, x)
        pair = lax.cond(total > 0, lambda: (x, -x), lambda: (-x, x))
        return rows, *pair, jnp.argsort(x, 0), x.argmax(0), jnp.roll(x, 3, 0)

    program = partitioned(jax.jit(function), put(X, "a", "b"))
    assert not operations(program, "tuple", "get_tuple_element", "copy")
    for ours, expected in zip(run(program, X), jax.jit(function)(X), strict=True):
        close(ours, expected)


def test_groups_whose_order_would_be_lost_are_never_used(monkeypatch):
    """JAX 0.10 names this all-reduce's groups by a transposed mesh, unless it is told not to."""
    monkeypatch.setattr(spmd, "_NAME_GROUPS_BY_AXES", "xla_flag_that_is_gone")
    function = jax.jit(lambda x: lax.scan(lambda c, row: (c + row.sum(), row * c), 1.0, x)[1])
    if jax.__version_info__[:2] == (0, 10):
        with pytest.raises(UnimplementedError, match="a mesh whose order is lost"):
            partitioned(function, put(X, "a", "b"))
    else:
        close(run(partitioned(function, put(X, "a", "b")), X)[0], function(X))


@pytest.mark.parametrize(
    ("window", "stride", "axis", "is_misplaced"),
    [(2, 1, 0, True), (4, 2, 0, True), (3, 2, 0, False), (2, 1, 1, False)],
)
def test_a_pooling_gradient_is_right_or_refused(window, stride, axis, is_misplaced):
    def loss(x):
        return (
            lax.reduce_window(x, -jnp.inf, lax.max, (window, 1), (stride, 1), "VALID") ** 2
        ).sum()

    x, gradient = np.concatenate([X, -X]), jax.jit(jax.grad(loss))
    split = put(x, *[None] * axis, "a")
    if is_misplaced and jax.__version_info__ < (0, 12):
        with pytest.raises(
            UnimplementedError, match=f"window of {window} and a stride of {stride}"
        ):
            partitioned(gradient, split)
    else:
        close(run(partitioned(gradient, split), x)[0], gradient(x))


def test_operations_keep_their_source_lines():
    lines = {}

    def body(x):
        lines["cosine"] = next_line()
        return lax.cos(x)

    def function(x):
        lines["tanh"] = next_line()
        x = jnp.tanh(x)
        lines["erf_inv"] = next_line()
        x = lax.erf_inv(x)
        lines["select"] = next_line()
        x = jnp.where(x > 0, x, 0)
        lines["custom_call"] = next_line()
        x = jax_aclnn.log_sigmoid(x)
        x = jax.shard_map(body, mesh=grid(), in_specs=P("a"), out_specs=P("a"))(x)
        lines["all_reduce"] = next_line()
        return x.sum()

    program = partitioned(jax.jit(function), put(X, "a"))
    assert {name: operations(program, name)[0].source for name in lines} == lines


def test_a_callback_with_no_result_survives():
    program = partitioned(jax.jit(lambda x: jax.debug.callback(print, x.sum())), put(X, "a"))
    [call] = operations(program, "custom_call")
    assert call.has_effects and not call.results and collectives(program) == {"all_reduce": 1}


def test_a_callback_runs_on_the_first_device_only():
    function = jax.jit(
        lambda x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct((), x.dtype), x.sum())
    )
    program = partitioned(function, put(X, "a"))
    assert {op.name for op in operations(program)} <= RULES.keys()
    [test], [case] = operations(program, "compare"), operations(program, "case")
    assert test["comparison_direction"] == "EQ"
    calls = [any(op.name == "custom_call" for op in branch.walk()) for branch in case.regions]
    assert calls == [False, True]


def test_plain_matrix_products_have_a_rule_and_keep_their_precision():
    def function(x):
        return jnp.dot(x, x.T + 1, precision="highest"), x @ x[0], x[:, 0] @ x, x[0] @ x[1]

    program = partitioned(jax.jit(function), put(X, "a", "b"))
    products = operations(program, "dot_general")
    assert len(products) == 4 and products[0]["precision_config"] == ("HIGHEST", "HIGHEST")
    for ours, expected in zip(
        run(program, X), (X @ (X.T + 1), X @ X[0], X[:, 0] @ X, X[0] @ X[1]), strict=True
    ):
        close(ours, expected)


def test_two_threads_get_their_own_programs_and_leave_no_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    functions = {"sine": jnp.sin, "cosine": jnp.cos, "tanh": jnp.tanh, "abs": jnp.abs}
    inputs = [plugin_inputs(jax.jit(lambda x, f=f: f(x)), put(X, "a")) for f in functions.values()]
    with ThreadPoolExecutor(2) as pool:
        programs = list(pool.map(lambda pair: partition(*pair), inputs * 2))
    assert [[op.name for op in operations(p)] for p in programs] == [[f] for f in functions] * 2
    assert list(tmp_path.iterdir()) == []


def test_the_cpus_compiler_stops_early(monkeypatch):
    compile_for_cpus, errors = private_jax.compile_for_cpus, []

    def watch(*arguments):
        with pytest.raises(jax.errors.JaxRuntimeError) as caught:
            compile_for_cpus(*arguments)
        errors.append(str(caught.value))
        raise caught.value

    monkeypatch.setattr(private_jax, "compile_for_cpus", watch)
    partitioned(jax.jit(jnp.sin), put(X, "a"))
    assert early_stop.caused(errors[-1])


def test_a_jaxlib_that_yields_no_program_is_named_and_one_device_still_works(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(spmd, "_PASS", "a-pass-that-was-renamed")
    with pytest.raises(
        UnimplementedError, match=f"JAX {jax.__version__} does not yield .* no dump"
    ):
        partitioned(jax.jit(jnp.cos), put(X, "a"))
    assert list(tmp_path.iterdir()) == []
    artifact, options = plugin_inputs(jax.jit(jnp.cos), jax.device_put(X, jax.devices("cpu")[3]))
    program = partition(artifact, options)
    assert program.artifact is artifact and program.devices == (3,)


@pytest.mark.parametrize("dump", [b"", b"\x0a\x05ab", b"\x0a\x02ab", b"\xff"])
def test_a_dump_that_cannot_be_read(dump, monkeypatch):
    monkeypatch.setattr(spmd, "_dump_after_partitioning", lambda *_: dump)
    with pytest.raises(UnimplementedError, match="dump could not be read"):
        partitioned(jax.jit(jnp.tan), put(X, "a"))


@pytest.mark.parametrize("error", [AttributeError("renamed"), ValueError("misread")])
def test_any_failure_on_an_untried_jaxlib_names_the_tried_ones(error, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr(_compat, "TRIED_JAXLIBS", ((0, 7, 0), (0, 7, 2)))
    monkeypatch.setattr(private_jax, "compile_for_cpus", fail)
    with pytest.raises(UnimplementedError, match=rf"(?s){error}.*tried with 0\.7\.0 to 0\.7\.2"):
        partitioned(jax.jit(jnp.sinh), put(X, "a"))


def test_the_partitioners_own_refusal_is_passed_on():
    def refuse(*_):
        raise RuntimeError("no such split")

    double = custom_partitioning(lambda x: x * 2)
    double.def_partition(refuse, sharding_rule="i j -> i j")
    function = jax.jit(double)
    lowered = function.lower(put(X, "a"))  # which keeps the rule alive
    with pytest.raises(ValueError, match=r"(?s)could not partition.*no such split"):
        partitioned(function, put(X, "a"), platform="cpu")
    assert lowered


def test_fields_of_other_kinds_are_skipped():
    message = b"\x08\x96\x01" + b"\x15abcd" + b"\x19abcdefgh" + b"\x0a\x01x\x22\x02\xac\x02"
    assert list(protobuf.fields(message, 1)) == [b"x"]
    assert list(protobuf.integers(*protobuf.fields(message, 4))) == [300]


@pytest.mark.parametrize(
    ("mesh", "axes", "groups"),
    [
        ('<["a"=2, "b"=3]>', ['"a"'], [[0, 3], [1, 4], [2, 5]]),
        ('<["a"=2, "b"=3]>', ['"b"', '"a"'], [[0, 3, 1, 4, 2, 5]]),
        ('<["a"=2, "b"=2], device_ids=[3, 0, 2, 1]>', ['"b"'], [[3, 0], [2, 1]]),
        ('<["a"=8]>', ['"a", sub_axis_info = (2)2'], [[0, 2], [1, 3], [4, 6], [5, 7]]),
        ('<["a"=2]>', [], [[0], [1]]),
    ],
)
def test_groups_that_are_named_by_axes(mesh, axes, groups):
    text = ", ".join(f"#stablehlo.axis_ref<name = {axis}>" for axis in axes)
    assert groups_along(mesh, text).tolist() == groups


def test_axes_in_an_unknown_form_are_refused():
    with pytest.raises(UnimplementedError, match="cannot read the axes"):
        groups_along('<["a"=2]>', '#stablehlo.axis_ref<name = "a", stride = 2>')


@pytest.mark.long
@pytest.mark.parametrize("plan", ["fully sharded", "tensor"])
def test_a_step_of_the_gpt_example(plan, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    import gpt
    import optax

    model = gpt.GPT(layers=1)
    tokens = np.random.default_rng(0).integers(128, size=(8, 33), dtype=np.int32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), tokens[:, :-1])
    draw = np.random.default_rng(1).normal
    params = jax.tree.map(lambda x: draw(0, 0.2, x.shape).astype(x.dtype), shapes)

    def place(x):
        split = {"fully sharded": (("a", "b"),), "tensor": (None, "b")[-x.ndim :]}
        return put(x, *split[plan])

    def step(params, tokens):
        loss, gradients = jax.value_and_grad(
            lambda p: gpt.next_token_loss(model, p, None, tokens)[0]
        )(params)
        return loss, optax.apply_updates(params, gradients)

    batch = put(tokens, "a" if plan == "tensor" else ("a", "b"))
    program = partitioned(jax.jit(step), jax.tree.map(place, params), batch)
    expected = jax.tree.leaves(jax.jit(step)(params, tokens))
    for ours, theirs in zip(run(program, params, tokens), expected, strict=True):
        close(ours, theirs)
