"""Each way in which a generated kernel can fail gives the same answers, and one warning.

A shell script stands in for the vendor's compiler. The emulator takes a kernel's text for its
binary, so a script that copies the text is a correct compiler, and one that edits it a faulty one.
"""

import collections
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import generated_cases
import jax
import pytest
from against_cpu import array, assert_same, on_cpu

import jax_aclnn
from jax_aclnn._cli import platform_checks
from jax_aclnn._cli.machine import Machine
from jax_aclnn._npu.codegen import build, samples, settings, toolchain
from jax_aclnn.testing import emulator

COPY = "cp kernel.mlir kernel.o"
X, Y = array((40, 50)), array((40, 50), seed=1)


def difference(x, y):
    return abs(x - y) * 3


def two_kernels(x, y):
    return difference(x, y), jax.numpy.maximum(x @ y.T * 2, 1)


def for_differences(command):
    """Every other kernel is compiled correctly, the probe among them."""
    return f"if grep -q arith.subf kernel.mlir; then {command}; else {COPY}; fi"


def native(body):
    """A binary for this host, whose result is a fault on the device unless it is null."""
    name = r"$(sed -n 's/^func.func @\(\w*\).*/\1/p' kernel.mlir)"
    return f'echo "const char* {name}() {{ {body}; }}" | cc -shared -fPIC -x c - -o kernel.o'


class Toolkit:
    def __init__(self, folder):
        self.compiler, self.cache, self._log = (folder / x for x in ("a compiler", "cache", "log"))
        self._log.touch()

    def install(self, command):
        self.compiler.write_text(
            f"#!/bin/sh\nhead -1 kernel.mlir >>'{self._log}'\necho \"$@\" >'{self._log}.options'\n"
            f"{command}\n"
        )
        self.compiler.chmod(0o755)

    def compiled(self):
        """The names of the kernels that it was given since the last time."""
        lines = self._log.read_text().splitlines()
        self._log.write_text("")
        return [line.removeprefix("func.func @").rstrip("(") for line in lines]


@pytest.fixture(autouse=True)
def toolkit(tmp_path, monkeypatch):
    made = Toolkit(tmp_path)
    made.install(COPY)
    monkeypatch.setenv("JAX_ACLNN_KERNEL_COMPILER", str(made.compiler))
    monkeypatch.setenv("JAX_ACLNN_KERNEL_CACHE", str(made.cache))
    # A sixth of the work, and still several tiles for some cores.
    monkeypatch.setattr(samples, "TILES_FOR_A_CORE", 1)
    return made


def as_a_new_process():
    settings._target.cache_clear()


def run(function=difference, arguments=(X, Y)):
    """Compiles it anew and checks its answers. Returns the generated kernels, and the warnings."""
    with warnings.catch_warnings(record=True) as caught, jax_aclnn.trace() as calls:
        warnings.simplefilter("always")
        results = jax.device_get(jax.jit(lambda *arrays: function(*arrays))(*arguments))
    assert_same(results, on_cpu(function, *arguments))
    generated = [call.kernel for call in calls if call.kernel.startswith("fused_")]
    assert not any(each.lineno for each in caught), "no line of ours may be printed with it"
    return generated, [str(each.message) for each in caught]


def test_a_kernel_is_compiled_once_for_all_lengths_and_processes(toolkit):
    [kernel], said = run()
    assert toolkit.compiled() == [build.known_kernel()[0].name, kernel] and said == []
    assert "--target=Ascend910B1" in (toolkit.cache.parent / "log.options").read_text()
    assert run(arguments=(array((7, 3001)), array((7, 3001), seed=1))) == ([kernel], [])
    as_a_new_process()
    assert run() == ([kernel], []) and toolkit.compiled() == []


def test_another_compiler_or_chip_has_verdicts_of_its_own(toolkit, monkeypatch):
    run()
    first = toolkit.compiled()
    toolkit.install(f"{COPY} # a later release")
    as_a_new_process()
    run()
    assert toolkit.compiled() == first
    describe = settings.handler.describe
    monkeypatch.setattr(
        settings.handler, "describe", lambda *x: describe(*x) | {"soc": "Ascend910B2"}
    )
    as_a_new_process()
    run()
    assert toolkit.compiled() == first


def test_explain_compiles_nothing(toolkit):
    [launch] = jax_aclnn.explain(difference, X, Y).launches
    assert launch.ir and toolkit.compiled() == []


def test_the_switch(toolkit, monkeypatch):
    monkeypatch.setenv("JAX_ACLNN_GENERATED_KERNELS", "0")
    assert run() == ([], []) and toolkit.compiled() == [] and not toolkit.cache.exists()
    monkeypatch.setenv("JAX_ACLNN_GENERATED_KERNELS", "no")
    with pytest.raises(jax.errors.JaxRuntimeError, match="GENERATED_KERNELS is 'no', but must be"):
        run()


NOTHING_WORKS = {
    "no compiler": (None, "which is no program"),
    "a refusal": ("echo 'loc(x): error: no such dialect' >&2; exit 1", "error: no such dialect"),
    "no back end": ("exit 0", "gave no binary"),
    "a crash of the compiler": ("kill -SEGV $$", "status -11"),
    "a binary that does not load": ("echo nonsense >kernel.o", "rtDevBinaryRegister"),
    "a wrong answer": ("sed s/arith.addf/arith.subf/ kernel.mlir >kernel.o", "elements differ"),
    "another block of arguments": (
        "sed 's/%blocks: i32/%more: i64, &/' kernel.mlir >kernel.o",
        "rtKernelLaunch",
    ),
    "a fault on the device": (native('return \\"a bad address\\"'), "a bad address"),
    "a crash in the child": (native("__builtin_trap()"), "the process that ran it ended"),
}


@pytest.mark.parametrize("name", NOTHING_WORKS)
def test_if_the_first_kernel_fails_nothing_is_generated(name, toolkit, monkeypatch):
    command, cause = NOTHING_WORKS[name]
    toolkit.install(command) if command else toolkit.compiler.unlink()
    generated, [warning] = run(two_kernels)
    assert generated == [] and "has no generated kernels" in warning and cause in warning
    assert run() == ([], []) and len(toolkit.compiled()) == bool(command)
    launches = jax_aclnn.explain(two_kernels, X, Y).launches
    monkeypatch.setenv("JAX_ACLNN_GENERATED_KERNELS", "0")
    assert launches == jax_aclnn.explain(two_kernels, X, Y).launches


def test_a_compiler_that_hangs_is_given_up(toolkit, monkeypatch):
    monkeypatch.setattr(toolchain, "_MOST_SECONDS", 0.1)
    toolkit.install("exec sleep 60")
    generated, [warning] = run()
    assert generated == [] and "timed out" in warning


def edited(script):
    return f"sed '{script}' kernel.mlir >kernel.o"


ONE_FAILS = {
    "a refusal": ("echo 'error: not this one' >&2; exit 1", "not this one"),
    "a wrong operation": (edited("s/arith.subf/arith.addf/"), "elements differ"),
    "wrong only for negative numbers": (edited("s/math.absf/math.sqrt/"), "elements differ"),
    "a binary that does not load": (edited("/materialize_in/d"), "rtDevBinaryRegister"),
    "a fault on the device": (native('return \\"a bad address\\"'), "a bad address"),
}


@pytest.mark.parametrize("name", ONE_FAILS)
def test_a_kernel_that_fails_leaves_the_others(name, toolkit):
    command, cause = ONE_FAILS[name]
    toolkit.install(for_differences(command))
    [kernel], [warning] = run(two_kernels)
    assert "maximum" in kernel and "takes separate launches" in warning and cause in warning
    assert run(two_kernels) == ([kernel], [])
    planned = jax_aclnn.explain(two_kernels, X, Y).launches
    assert [each.kernel for each in planned if each.ir] == [kernel]
    assert all(each.kind == "device_fault" and "fault" in name for each in emulator.violations())
    emulator.clear_records()


@pytest.mark.parametrize(
    ("function", "script"),
    [
        (lambda x, y: (x - y).sum(1), "s/constant 0.0e+00/constant 1.0e+00/"),
        (lambda x, y: jax.numpy.maximum(x - y, x), "s/arith.maximumf/arith.minimumf/"),
        (lambda x, y: (x - y).astype("int32") >> 3, "s/constant 3 : i32/constant 2 : i32/"),
        (lambda x, y: jax.numpy.floor(jax.numpy.exp(x - y)), "s/math.exp/math.sqrt/"),
    ],
    ids=["a reduction's start", "a maximum", "integers", "a function"],
)
def test_the_check_finds_other_errors(function, script, toolkit):
    toolkit.install(for_differences(edited(script)))
    generated, [warning] = run(function)
    assert generated == [] and "elements differ" in warning


@pytest.mark.long
@pytest.mark.parametrize(("shape", "dtype"), [((8192, 3072), "bfloat16"), ((256, 128), "float32")])
def test_a_step_that_rounds_the_other_way_is_no_error(shape, dtype, toolkit, monkeypatch):
    """That happens where no nudge shows it.

    In bfloat16 the nudges of a sum's terms cancel. In float32 the slope is flat in its gate.
    """

    def gradients(x, cotangent):
        [dx] = jax.vjp(jax.nn.gelu, x)[1](cotangent)
        return dx, jax.lax.reduce_sum(dx, (0,))

    monkeypatch.setattr(samples, "TILES_FOR_A_CORE", 3)
    jax.jit(gradients).lower(*[jax.ShapeDtypeStruct(shape, dtype)] * 2).compile()
    assert any("reduce_add_logistic" in name for name in toolkit.compiled())


def test_the_check_finds_a_race(monkeypatch):
    def with_a_flipped_bit(trial):
        results = usual(trial)
        if trial.runs > 1:
            results[-1][0] = bytes([results[-1][0][0] ^ 1]) + results[-1][0][1:]
        return results

    usual = build.trial.run
    monkeypatch.setattr(build.trial, "run", with_a_flipped_bit)
    generated, [warning] = run()
    assert generated == [] and "different answers from run to run" in warning


def test_a_wrong_kernel_is_remembered_until_its_file_is_deleted(toolkit):
    toolkit.install(for_differences(ONE_FAILS["a wrong operation"][0]))
    _, said = run()
    kernel = toolkit.compiled()[-1]
    as_a_new_process()
    assert run() == ([], said) and toolkit.compiled() == []
    [entry] = toolkit.cache.glob(f"{kernel}.*")
    assert f"Delete {entry} " in said[0]
    entry.unlink()
    as_a_new_process()
    assert run() == ([], said) and toolkit.compiled() == [kernel]


def test_a_failure_that_may_pass_is_not_remembered(toolkit, tmp_path):
    toolkit.install(for_differences(f"test -e '{tmp_path}/mended' && {COPY}"))
    assert run()[0] == []
    (tmp_path / "mended").touch()
    as_a_new_process()
    [_], said = run()
    assert said == []


def test_tiles_that_do_not_fit_are_made_smaller(toolkit):
    refusal = "echo 'error: ub overflow, requires 9999999 bits' >&2; exit 1"
    [usual] = jax_aclnn.explain(difference, X, Y).launches
    toolkit.install(f"if grep -q {usual.kernel} kernel.mlir; then {refusal}; else {COPY}; fi")
    [kernel], said = run()
    assert toolkit.compiled()[1:] == [usual.kernel, kernel] and said == []
    toolkit.install(for_differences(refusal))
    as_a_new_process()
    generated, [warning] = run()
    assert generated == [] and "ub overflow" in warning


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[:-9], lambda x: x.replace(b"arith.subf", b"arith.addf")],
    ids=["empty", "cut short", "changed"],
)
def test_a_damaged_entry_is_made_again(damage, toolkit):
    [kernel], _ = run()
    [entry] = toolkit.cache.glob(f"{kernel}.*")
    whole, _ = entry.read_bytes(), toolkit.compiled()
    entry.write_bytes(damage(whole))
    as_a_new_process()
    assert run() == ([kernel], []) and toolkit.compiled() == [kernel]
    assert entry.read_bytes() == whole


def test_a_cache_that_cannot_be_written_costs_only_time(toolkit):
    toolkit.cache.write_text("a file, where the folder should be")
    [_], [warning] = run()
    assert "JAX_ACLNN_KERNEL_CACHE" in warning and run(two_kernels)[1] == []


def test_a_long_compilation_shows_its_progress(toolkit, monkeypatch, capsys):
    monkeypatch.setattr(build, "SECONDS_BETWEEN_REPORTS", 0.05)
    toolkit.install(for_differences(f"sleep 0.2; {COPY}"))
    run()
    assert (
        f"compiled 0 of 1 new kernels. They are kept in {toolkit.cache}" in capsys.readouterr().err
    )


def test_threads_compile_while_another_trains(toolkit):
    def work(factor):
        step = jax.jit(lambda x, y: difference(x, y) if factor % 2 else x * factor + y)
        return [jax.device_get(step(X, Y)) for _ in range(4)][-1]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(2, 6)))
    assert_same(results, [X * 2 + Y, difference(X, Y), X * 4 + Y, difference(X, Y)])
    assert set(collections.Counter(toolkit.compiled()).values()) == {1}


def start_process():
    program = """
import jax, numpy as np
x = np.arange(2000, dtype="float32")
print(jax.jit(lambda x, y: abs(x - y) * 3)(x, 2 * x)[5])
"""
    chosen = {"JAX_PLATFORMS": "npu,cpu", "JAX_ACLNN_BACKEND": "emulator"}
    options = {"env": os.environ | chosen, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-P", "-c", program], text=True, **options)


@pytest.mark.long
def test_processes_that_start_together_compile_each_kernel_once(toolkit):
    toolkit.install(f"sleep 1; {COPY}")
    for process in [start_process() for _ in range(3)]:
        output, errors = process.communicate()
        assert output == "15.0\n" and "Warning" not in errors
    assert sorted(collections.Counter(toolkit.compiled()).values()) == [1, 1]


@pytest.mark.long
def test_a_kernel_whose_check_ended_a_process_is_not_tried_again(toolkit):
    toolkit.install(for_differences(native("__builtin_trap()")))
    assert start_process().communicate()[0] == ""
    output, errors = start_process().communicate()
    assert output == "15.0\n" and "a process ended while it was checking this kernel" in errors


def test_the_compiler_is_found_in_cann_and_then_on_the_path(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_ACLNN_KERNEL_COMPILER")
    monkeypatch.setenv("PATH", str(tmp_path / "elsewhere"))
    with pytest.raises(toolchain.CompileError, match="comes with CANN's toolkit"):
        toolchain.find_compiler(str(tmp_path), "Ascend910B1")
    for folder in ("elsewhere", "tools/bishengir/bin"):
        (program := tmp_path / folder / "bishengir-compile").parent.mkdir(parents=True)
        program.touch(0o755)
        assert toolchain.find_compiler(str(tmp_path), "Ascend910B1").path == program


@pytest.mark.long
@pytest.mark.parametrize(
    ("command", "status"),
    [(COPY, "pass"), (edited("s/math.exp/math.sqrt/"), "NOT RUN"), (None, "off")],
    ids=["correct", "faulty", "missing"],
)
def test_selftest_tells_whether_generated_kernels_ran(command, status, toolkit, monkeypatch):
    toolkit.install(command) if command else toolkit.compiler.unlink()
    name = "generated kernels hold"
    monkeypatch.setattr(platform_checks, "ASSUMPTIONS", {name: platform_checks.ASSUMPTIONS[name]})
    assert next(platform_checks.check_platform(Machine.of("emulator"))).status == status
    assert not toolkit.cache.exists()


@pytest.mark.long
@pytest.mark.parametrize("name", generated_cases.CASES)
def test_the_separate_launches_of_any_kernel_are_right(name, toolkit):
    probe = build.known_kernel()[0].name
    toolkit.install(f"grep -q {probe} kernel.mlir && {COPY}")
    with pytest.warns(UserWarning, match="takes separate launches"):
        generated_cases.CASES[name].check_answers()
    assert not any(x.kernel.startswith("fused_") for x in emulator.launches())
