"""The benchmark runs, covers every operator and compares like with like. Nothing is timed here."""

import dataclasses
import importlib
import json
from pathlib import Path

import jax
import pytest
from table import SAMPLES

import jax_aclnn

QUICK = ["--size", "64", "--rounds", "2", "--processes", "1", "--dtype", "float32"]


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    return lambda name: importlib.import_module(f"benchmarks.{name}")


@pytest.fixture
def run(load, tmp_path):
    def run(*arguments):
        load("runner").main([*QUICK, "--json", str(tmp_path / "rows.json"), *arguments])
        return json.loads((tmp_path / "rows.json").read_text())

    return run


def test_every_operator_has_a_case_whose_plain_form_gives_the_same_shapes(load):
    cases = load("cases").CASES.values()
    assert {case.operator for case in cases} == {s.operator for s in SAMPLES} | {"training_step"}
    for case in cases:
        if case.plain and not case.only_size:
            arguments = case.inputs(64)
            ours, plain = (jax.eval_shape(f, *arguments) for f in (case.ours, case.plain))
            assert [y.shape for y in jax.tree.leaves(ours)] == [
                y.shape for y in jax.tree.leaves(plain)
            ], case.name


def test_a_run_gives_a_table_and_json(run, capsys):
    results = run("log_sigmoid", "nll_loss2d[2]", "--peer", "jax", "memory", "--no-plot")
    assert [(row["case"], row["mode"]) for row in results["rows"]] == [
        (case, mode)
        for case in ("log_sigmoid", "nll_loss2d[2]")
        for mode in ("forward", "gradient", "eager")
    ]
    ratio = results["rows"][0]["ratio"]
    assert ratio.keys() == {"jax", "memory"}
    assert 0 < ratio["jax"]["low"] <= ratio["jax"]["median"] <= ratio["jax"]["high"]
    assert "geometric mean, 64 float32 gradient: jax" in capsys.readouterr().out


@pytest.mark.long
def test_fresh_processes_give_one_table_with_their_range(run, capfd):
    options = ["--mode", "forward", "--peer", "jax", "--no-plot", "--processes", "2"]
    [row] = run("--rounds", "1", "silu", *options)["rows"]
    ratio = row["ratio"]["jax"]
    assert ratio["low"] < ratio["median"] < ratio["high"]  # one round alone has no spread
    assert "range over 2 processes" in capfd.readouterr().out


def test_a_loss_is_reported_against_the_faster_peer(load):
    def row(case, **ratios):
        summaries = {
            peer: dict.fromkeys(("low", "median", "high"), r) for peer, r in ratios.items()
        }
        return {
            "case": case,
            "mode": "forward",
            "dtype": "float32",
            "size": 2**22,
            "ratio": summaries,
        }

    rows = [row("silu", jax=0.85, torch=0.5), row("mish", jax=0.9, torch=2, memory=0.1)]
    assert list(load("report")._losses(rows)) == [
        "slower than torch: silu float32 forward, 0.50 (0.50 to 0.50)"
    ]


def test_an_operator_with_no_written_case_gets_one_from_its_declaration(load):
    case = load("cases")._from_declaration("smooth_l1_loss")
    row = load("measure").measure(case, "gradient", "float32", 64, ["jax", "memory"], 1)
    assert row["ratio"].keys() == {"memory"}


def test_another_checkout_as_a_peer(run, tmp_path):
    package = tmp_path / "other/jax_aclnn"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("from jax_aclnn._core import silu")
    (package / "_core.py").write_text("from jax.nn import silu")
    options = ["--mode", "forward", "--peer", "jax", "--no-plot", "--baseline", str(package.parent)]
    rows = run("silu", "mish", *options)["rows"]
    assert [sorted(row["ratio"]) for row in rows] == [["baseline", "jax"], ["jax"]]


def test_the_backend_option_reaches_the_kernels(run):
    with jax_aclnn.trace() as calls:
        run(
            "hardshrink", "--backend", "emulator", "--mode", "forward", "--peer", "jax", "--no-plot"
        )
    assert calls


def test_pytorch_and_the_plot(run, tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("matplotlib")
    plot = tmp_path / "plot.png"
    results = run("foreach_lerp", "--mode", "gradient", "--peer", "torch", "--plot", str(plot))
    assert results["rows"][0]["ratio"].keys() == {"torch"}
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_a_peer_that_computes_something_else_is_refused(load):
    case = dataclasses.replace(load("cases").CASES["silu"], plain=jax.nn.relu)
    with pytest.raises(RuntimeError, match="silu: jax computes something else"):
        load("measure").measure(case, "forward", "float32", 64, ["jax"], 1)


def test_an_unknown_operator_is_refused(run, capsys):
    with pytest.raises(SystemExit):
        run("relu7", "--no-plot")
    assert "'relu7' matches none of mse_loss" in capsys.readouterr().err


def test_pytorchs_counts_are_those_that_the_npu_tests_assume(load):
    pytest.importorskip("torch")
    count, gpt = load("steps.torch_counts").count, load("steps.torch_models").gpt
    assert count(gpt, load("steps.workloads").THREE_LAYERS).launches == 121
    assert count(gpt, load("steps.workloads").GPT2_SMALL).bytes == pytest.approx(66e9, rel=0.01)


@pytest.mark.parametrize("name", ["llama_4_layers", "experts", "decode_int8", "gpt2_dropout"])
def test_pytorchs_large_models_do_the_matrix_work_that_the_limit_has(load, name):
    pytest.importorskip("torch")
    model = load("steps.large").MODELS[name]
    options = dict(model.options)
    options |= (
        {"config": options["config"]._replace(layers=1)} if "config" in options else {"layers": 1}
    )
    counts = load("steps.torch_counts").count(
        getattr(load("steps.torch_large"), model.peer), options
    )
    step, work = model.build(**options)
    # The backward kernel of flash attention computes the scores again.
    assert work <= counts.flops < 1.03 * work
    assert counts.peak_bytes >= 0.99 * load("steps.large").nbytes(step.arguments)


@pytest.mark.parametrize("name", ["decode", "llama", "resnet", "unet", "lstm"])
def test_pytorchs_models_run(load, name):
    pytest.importorskip("torch")
    workload = load("steps.workloads").WORKLOADS[name]
    build = getattr(load("steps.torch_models"), workload.peer)
    build(**workload.sizes)()
    assert load("steps.torch_counts").count(build, workload.sizes).bytes > 0
