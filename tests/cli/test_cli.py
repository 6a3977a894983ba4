"""The commands pass on right kernels, and fail on wrong, idle or absent ones."""

import gc
import json
import math
import os
import re
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import processes
import pytest
from table import SAMPLES, long

import jax_aclnn
from jax_aclnn._cli import main, platform_checks
from jax_aclnn._cli.machine import Machine
from jax_aclnn._cli.outcomes import TOLERANCES, measured_difference
from jax_aclnn._core import lowering
from jax_aclnn._families import foreach_launch
from jax_aclnn._native import library
from jax_aclnn._npu.assumptions import ASSUMPTIONS, find_breach
from jax_aclnn.testing import emulator

pytestmark = pytest.mark.usefixtures("on_emulator")

# A kernel that hands its arguments, at most six pointers and integers, to another.
IMPOSTOR = """
#define FORWARD(from, to) \\
  int to(long, long, long, long, long, long); \\
  int from(long a, long b, long c, long d, long e, long f) {{ return to(a, b, c, d, e, f); }}
FORWARD({kernel}GetWorkspaceSize, {other}GetWorkspaceSize)
FORWARD({kernel}, {other})
"""
# A process loads CANN once. This one installs it piece by piece, between the commands.
WHILE_INSTALLING = """
import contextlib, io, json, os, runpy, sys
from jax_aclnn.testing import emulator

def run(line):
    sys.argv[1:], out, err = line.split(), io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            runpy.run_module("jax_aclnn", run_name="__main__")
        except SystemExit as end:
            return end.code, out.getvalue(), err.getvalue()

def commands():
    selftest = "selftest --backend ascend --dtype float32 --json sigmoid"
    return {"doctor": run("doctor"), "selftest": run(selftest)}

seen = {"no CANN": commands() | {"demo": run("demo --backend ascend")}}
libraries = emulator.install(os.environ["ASCEND_HOME_PATH"]) / "lib64"
for path in libraries.glob("libopapi*"):
    path.unlink()
seen["no kernels"] = commands()
(libraries / "libopapi_nn.so").symlink_to("libacl_rt.so")
seen["complete"] = commands()
print(json.dumps(seen))
"""


@pytest.fixture
def cli(capsys):
    def run(line):
        return main(line.split()), *capsys.readouterr()

    return run


@pytest.fixture
def selftest(cli):
    def run(line):
        code, out, _ = cli(f"selftest --backend emulator --json {line}")
        report = json.loads(out)
        assert report["ok"] == (code == 0)
        return code, {(r["operator"], r["dtype"], r["direction"]): r for r in report["results"]}

    return run


@pytest.fixture
def drops_programs(on_emulator):
    """A program on the npu platform holds its constants on the device while JAX caches it."""
    yield
    jax.clear_caches()
    gc.collect()


def statuses(results):
    return [result["status"] for result in results.values()]


@pytest.fixture
def swap_kernel(tmp_path, monkeypatch):
    """Overrides a kernel from a custom operator package."""

    def swap(kernel, other):
        path = tmp_path / "op_api/lib/libcust_opapi.so"
        path.parent.mkdir(parents=True)
        command = ["c++", "-shared", "-fPIC", "-o", path, "-xc", "-", "-xnone"]
        source = IMPOSTOR.format(kernel=kernel, other=other)
        subprocess.run([*command, library.path("emulator")], input=source, text=True, check=True)
        monkeypatch.setenv("ASCEND_CUSTOM_OPP_PATH", str(tmp_path))
        emulator.release()

    return swap


@pytest.mark.usefixtures("drops_programs")
def test_demo(cli):
    code, whole, _ = cli("demo")
    assert code == 0
    out, on_platform = whole.split("whose arrays stay on NpuDevice(id=0, emulated)")
    assert re.search(r"\d+ launches, 0 bytes to the device, 0 bytes to the host", on_platform)
    assert (
        re.search(r"aclnnMm +3\n +aclnnAddmm +2\n", on_platform)
        and "aclnnSiluBackward" in on_platform
    )
    assert len(re.findall(r"(xla|emulator) +ok ", out)) == 10
    losses = np.float64(re.findall(r"^  \d+ +(\d\.\d+) +(\d\.\d+) ", out, re.MULTILINE))
    assert (np.diff(losses, axis=0) < 0).all() and (losses[-1] < losses[0] / 2).all()
    printed = {name: int(n) for name, n in re.findall(r"^  (aclnn\w+) +(\d+)$", out, re.MULTILINE)}
    shared_with_the_platform = re.findall(r"aclnn\w+", on_platform)
    counts = {k: n for k, n in emulator.call_counts().items() if k in printed}
    assert {k for k in printed if printed[k] != counts[k]} <= set(shared_with_the_platform)
    assert printed["aclnnNLLLoss2dBackward"] > 1
    assert "not evidence about hardware" in on_platform


@pytest.mark.parametrize(
    ("kernel", "other", "complaint"),
    [
        ("aclnnForeachAcos", "aclnnForeachAsin", "FAILED: foreach_acos is wrong on 'emulator'."),
        long("aclnnLogSoftmaxBackward", "aclnnSoftmaxBackward", "FAILED: the runs differ"),
    ],
)
@pytest.mark.usefixtures("drops_programs")
def test_demo_fails_on_a_wrong_kernel(cli, swap_kernel, kernel, other, complaint):
    swap_kernel(kernel, other)
    code, out, _ = cli("demo")
    assert code == 1
    assert complaint in out


@pytest.mark.long
def test_selftest_passes_every_operator_and_counts_its_launches(selftest):
    code, results = selftest("--dtype float32 [!p]*")
    assert {key: r["detail"] for key, r in results.items() if r["status"].isupper()} == {}
    assert code == 0
    assert {operator for operator, _, _ in results} == {sample.operator for sample in SAMPLES}
    for (operator, _, direction), result in results.items():
        has_no_kernel = operator.startswith("foreach_") and direction == "backward"
        assert result["status"] == ("jnp" if has_no_kernel else "pass")
        assert result["comparisons"] > (10 if has_no_kernel else 40)
    counts = emulator.call_counts()
    reported = results["nll_loss2d", "float32", "backward"]["launches"]
    assert reported == {"aclnnNLLLoss2dBackward": counts["aclnnNLLLoss2dBackward"]}


@pytest.mark.usefixtures("drops_programs")
def test_selftest_probes_every_assumption_of_the_platform(cli):
    code, out, _ = cli("selftest --backend emulator --json platform")
    found = {finding["name"]: finding["status"] for finding in json.loads(out)["platform"]}
    assert (code, found) == (0, dict.fromkeys([*ASSUMPTIONS, "training"], "pass"))


@pytest.mark.parametrize(
    ("kernel", "other", "assumption"),
    [
        ("aclnnSub", "aclnnAdd", "integers wrap"),
        ("aclnnLeTensor", "aclnnLtTensor", "integers compare exactly"),
        ("aclnnFloorDivide", "aclnnFmodTensor", "division is exact"),
        ("aclnnAmax", "aclnnAmin", "NaN spreads"),
        ("aclnnExpm1", "aclnnExp", "functions are accurate"),
    ],
)
@pytest.mark.usefixtures("drops_programs")
def test_a_probe_finds_a_chip_that_differs(swap_kernel, kernel, other, assumption):
    swap_kernel(kernel, other)
    breach = find_breach(ASSUMPTIONS[assumption], Machine.of("emulator").npu_devices()[0])
    assert re.search(r"\): element \d+ is \S+, not \S+", breach)


@pytest.mark.usefixtures("drops_programs")
def test_selftests_own_client_plans_for_the_cann_that_it_has():
    """Only CANN 9.1 gives a batch of half-precision products in float32."""
    x = np.full((2, 4, 4), 1 + 2**-10, np.float16)
    product = jax.jit(lambda x: jnp.matmul(x, x, preferred_element_type=np.float32))
    with emulator.configured(cann="8.5.0"):
        x = jax.device_put(x, Machine.of("emulator").npu_devices()[0])
        assert np.asarray(product(x))[0, 0, 0] == 4 * (1 + 2**-10) ** 2


@pytest.mark.usefixtures("drops_programs")
def test_selftest_reports_a_breach_and_a_chip_that_the_platform_refuses(cli, monkeypatch):
    monkeypatch.setattr(platform_checks, "find_breach", lambda *_: "it is not so")
    code, out, _ = cli("selftest --backend emulator platform")
    assert code == 1 and re.search(r"casts round +MISMATCH +aclnnCast.* But it is not so", out)
    with emulator.configured(soc="Ascend310P3"):
        code, out, _ = cli("selftest --backend emulator platform")
    assert code == 2 and re.search("refused .* written for Atlas A2 and A3", out)


def test_selftest_prints_a_table_and_a_progress_bar(cli):
    with emulator.configured(soc="Ascend950PR_9599"):
        code, out, err = cli("selftest --backend emulator hardshr* foreach_neg")
    assert code == 0
    assert re.search(r"float32 +float16 +bfloat16\n", out)
    assert re.search(r"\nforeach_neg( +pass +jnp){3} +\d+\nhardshrink( +pass){6} +\d+\n", out)
    assert "emulated Ascend950PR_9599" in out and "not evidence about hardware" in out
    assert re.findall(r"\] (\d/2)", err) == ["0/2", "1/2", "2/2"]


@pytest.mark.parametrize(
    ("soc", "operator", "expected"),
    [
        ("Ascend910A", "mse_loss_out", ["pass", "no kernel"]),
        ("Ascend310P3", "log_sigmoid", ["no kernel", "pass"]),
    ],
)
def test_what_a_chip_lacks_is_neither_a_pass_nor_a_failure(selftest, soc, operator, expected):
    with emulator.configured(soc=soc):
        code, results = selftest(f"{operator} --dtype float16 --dtype bfloat16")
    assert (code, statuses(results)) == (0, [*expected, "no dtype", "no dtype"])


def test_a_selftest_that_verified_nothing_fails(cli):
    with emulator.configured(soc="Ascend310P3"):
        code, out, err = cli("selftest --backend emulator --dtype float16 foreach_neg")
    assert code == 2
    assert "no kernel" in out and "nothing was verified" in err


@pytest.mark.parametrize(
    ("kernel", "other", "operator", "expected"),
    [
        ("aclnnSilu", "aclnnMish", "silu", ["MISMATCH", "pass"]),
        ("aclnnSiluBackward", "aclnnMishBackward", "silu", ["pass", "MISMATCH"]),
    ],
)
def test_selftest_finds_a_wrong_kernel(selftest, swap_kernel, kernel, other, operator, expected):
    swap_kernel(kernel, other)
    code, results = selftest(f"{operator} --dtype bfloat16")
    assert (code, statuses(results)) == (1, expected)
    (detail,) = (r["detail"] for r in results.values() if r["status"] == "MISMATCH")
    assert re.search(r"silu\(\), \w+, .*: element \d+ is \S+, not \S+", detail)


def test_selftest_finds_the_unwritten_tail_of_a_long_list(cli, monkeypatch):
    monkeypatch.setattr(foreach_launch, "_LONGEST_LIST", 256)
    code, out, _ = cli("selftest --backend emulator --dtype float32 foreach_neg")
    assert code == 1
    assert re.search(r"MISMATCH: foreach_neg, float32, forward\n  1 of \d+ .*long list", out)


def test_selftest_finds_kernels_that_never_ran(selftest, monkeypatch):
    monkeypatch.setattr(lowering, "_uses_kernels", lambda *_: False)
    code, results = selftest("sigmoid --dtype float32")
    assert (code, statuses(results)) == (1, ["NOT RUN", "NOT RUN"])


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [("aclnnSigmoid", ["ERROR", "pass"]), ("aclnnSigmoidBackward", ["pass", "ERROR"])],
)
def test_selftest_reports_a_failure_that_does_not_come_again(selftest, kernel, expected):
    emulator.fail_next(kernel, 507899)
    code, results = selftest("sigmoid --dtype float32")
    assert (code, statuses(results)) == (1, expected)
    assert any("injected failure" in result["detail"] for result in results.values())


@pytest.mark.parametrize(
    ("result", "reference", "saturates", "is_close"),
    [
        ([math.nan, math.inf, 0], [math.nan, math.inf, -0.0], False, True),
        ([1, math.nan], [1, 2], False, False),
        ([1, 2], [1, math.nan], False, False),
        ([1, 6e4], [1, math.inf], False, False),
        ([1, -math.inf], [1, math.inf], False, False),
        ([1, math.inf], [1, 1e6], False, True),
        ([0, 0], [1e-4, -1e-4], False, False),
        ([1, 0, 6e4], [1, math.nan, math.inf], True, True),
        ([2, 0], [1, math.nan], True, False),
    ],
)
def test_comparison(result, reference, saturates, is_close):
    found = measured_difference(jnp.float16(np.array(result)), np.float32(reference), saturates)
    assert (found.size <= TOLERANCES["float16"]) == is_close


@pytest.mark.parametrize("line", ["selftest", "selftest --backend emulator relu", "train", ""])
def test_a_wrong_command_line_gets_the_usage(capsys, line):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    assert "usage: python -m jax_aclnn" in capsys.readouterr().err


@pytest.mark.parametrize("line", ["demo", "selftest --backend emulator"])
def test_no_device(cli, line):
    with emulator.configured(devices=0):
        code, out, err = cli(line)
    assert (code, out) == (2, "")
    assert "'emulator' backend cannot run. CANN sees no NPU" in err


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("ASCEND", "JAX_ACLNN"))}
    root = tmp_path_factory.mktemp("cli") / "cann"
    process = processes.run(WHILE_INSTALLING, environment=inherited | {"ASCEND_HOME_PATH": root})
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_without_cann_demo_and_selftest_fail(seen):
    code, out, err = seen["no CANN"]["selftest"]
    report = json.loads(out)
    assert (code, report["ok"], report["results"]) == (2, False, [])
    assert "CANN was not found" in report["error"] and report["error"] in err
    code, _, err = seen["no CANN"]["demo"]
    assert code == 2 and "CANN was not found" in err


def test_without_cann_doctor_says_what_to_do(seen):
    code, out, _ = seen["no CANN"]["doctor"]
    assert code == 0
    for pattern in [
        f"jax_aclnn +{jax_aclnn.__version__}",
        r"built for 0\.\d+; jaxlib offers 0\.\d+\n +jaxlib +accepts it",
        r"searched +\S+/cann\n +root +not found",
        "(?s)What to do next.*set_env.sh.*jax_aclnn demo",
    ]:
        assert re.search(pattern, out)


def test_a_missing_operator_package_is_not_put_down_to_the_chip(seen):
    _, out, _ = seen["no kernels"]["doctor"]
    assert re.search(r"loaded +\S+/libacl_rt.so", out) and re.search("aclnnSilu +MISSING", out)
    assert re.search(r"(\d+) of \1 kernels are in no library. Install", out)
    code, out, _ = seen["no kernels"]["selftest"]
    assert (code, [r["status"] for r in json.loads(out)["results"]]) == (1, ["ERROR", "ERROR"])


def test_a_complete_imitation_cann(seen):
    _, out, _ = seen["complete"]["doctor"]
    assert "MISSING" not in out and "Run `python -m jax_aclnn selftest --backend ascend`" in out
    assert re.search(r"generated kernels +for 48 vector cores, by \S+/bishengir-compile\n", out)
    code, out, _ = seen["complete"]["selftest"]
    assert (code, [r["status"] for r in json.loads(out)["results"]]) == (0, ["pass", "pass"])


def test_doctor_names_the_chip_and_what_it_lacks(cli):
    with emulator.configured(soc="Ascend310P3", devices=2):
        code, out, _ = cli("doctor --backend emulator")
    assert code == 0
    assert "2 x emulated Ascend310P3 (310P)" in out and "bfloat16" not in out
    assert re.search(r"aclnnForeachAcos +\S+ +not listed for the 310P\n", out)
    assert re.search(r"aclnnMseLoss +libjax_aclnn_emulator.so\n", out)
    assert "selftest --backend emulator" in out
    assert re.search(r"can start .* written for Atlas A2 and A3", out)
