"""Run JAX's own tests on the emulated npu platform, and count what becomes of them.

It needs a checkout of jax-ml/jax at the tag of the installed version. A test that needs a host
operation is counted apart. One that does not pass counts only if it passes on the CPU.
"""

import argparse
import collections
import os
import re
import subprocess
import sys
import xml.etree.ElementTree as ElementTree
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

FILES = (
    "lax_test", "lax_numpy_test", "lax_numpy_indexing_test", "lax_numpy_reducers_test",
    "lax_numpy_operators_test", "lax_control_flow_test", "lax_autodiff_test", "lax_vmap_test",
    "batching_test", "nn_test", "random_test", "image_test",
)  # fmt: skip
# These are run only when named, and on eight devices.
SHARDED_FILES = "shard_map_test", "pmap_test"
ON_NPU = {
    "JAX_PLATFORMS": "npu,cpu",
    "JAX_ACLNN_BACKEND": "emulator",
    "JAX_ACLNN_HOST_OPERATIONS": "error",
}
SECONDS_FOR_A_TEST = 300

# The first pattern that a failure's message matches gives its outcome.
FAILURES = {
    "crashed": r"worker '\w+' crashed",
    "refused": r"UNIMPLEMENTED",
    "failed": r"",
}
PASSES = "passed", "on the host"
COUNTED = (*PASSES, "refused", "failed", "crashed")


class Result(NamedTuple):
    outcome: str
    message: str = ""


def read_report(report: Path) -> dict[str, Result]:
    """By pytest's name for each test, less its folder."""
    results = {}
    for case in ElementTree.parse(report).iter("testcase"):
        *_, file, test_class = ["", *case.attrib["classname"].split(".")]
        result = Result("passed" if case.find("skipped") is None else "skipped")
        for problem in (*case.findall("failure"), *case.findall("error")):
            text = problem.get("message", "") + (problem.text or "")
            outcome = next(name for name, pattern in FAILURES.items() if re.search(pattern, text))
            result = Result(outcome, problem.get("message", "").partition("\n")[0])
        results[f"{file}.py::{test_class}::{case.attrib['name']}"] = result
    return results


def run(
    checkout: Path, tests: Iterable[str], environment: Mapping[str, str], report: Path
) -> dict[str, Result]:
    listing = report.with_suffix(".txt")
    listing.write_text("".join(f"{checkout / 'tests' / test}\n" for test in tests))
    # The checkout's conftest.py would put its own `jax` folder ahead of the installed package.
    options = ["--noconftest", "-c", str(checkout / "pyproject.toml"), "-p", "no:cacheprovider"]
    options += ["--numprocesses=auto", "--max-worker-restart=100", "--quiet", "--tb=line", "-rN"]
    options += ["-W", "ignore::RuntimeWarning:jax_aclnn._npu.select.host"]
    options += ["-o", f"faulthandler_timeout={SECONDS_FOR_A_TEST}"]
    options += ["-o", "faulthandler_exit_on_timeout=true", f"--junitxml={report}"]
    with report.with_suffix(".log").open("w") as log:
        command = [sys.executable, "-P", "-m", "pytest", *options, f"@{listing}"]
        status = subprocess.call(command, env=os.environ | environment, stdout=log, stderr=log)
    if status not in (0, 1):
        sys.exit(f"pytest ended with status {status}. See {log.name}.")
    return read_report(report)


def summarise(results: Mapping[str, Result]) -> str:
    columns = (*COUNTED, "skipped", "not on cpu")
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for test, result in sorted(results.items()):
        counts[test.partition(".py")[0]][result.outcome] += 1
    total = counts["all"] = sum(counts.values(), collections.Counter())
    rows = [["file", *columns]]
    rows += [[file, *(str(each[name]) for name in columns)] for file, each in counts.items()]
    lines = [row[0].ljust(26) + "".join(cell.rjust(12) for cell in row[1:]) for row in rows]
    share = sum(total[name] for name in PASSES) / max(1, sum(total[name] for name in COUNTED))
    lines += ["", f"{share:.1%} pass, of those that pass on the CPU.", ""]
    lines += [
        f"{result.outcome}: {test}: {result.message[:200]}"
        for test, result in sorted(results.items())
        if result.outcome in FAILURES
    ]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("files", nargs="*", default=FILES, help="such as lax_test; default: twelve")
    parser.add_argument("--cases", default="10", help="JAX's samples for each test (default 10)")
    parser.add_argument("--reports", type=Path, default=Path("build/jax-tests"))
    arguments = parser.parse_args()
    checkout, reports = arguments.checkout.resolve(), arguments.reports.resolve()
    files = [f"{name}.py" for name in arguments.files]
    if missing := [file for file in files if not (checkout / "tests" / file).exists()]:
        parser.error(f"{checkout} has no tests/{missing[0]}. Name a checkout of jax-ml/jax.")
    reports.mkdir(parents=True, exist_ok=True)

    sampling = {"JAX_NUM_GENERATED_CASES": arguments.cases}
    devices = {"JAX_ACLNN_EMULATOR_DEVICES": "8" if {*arguments.files} & {*SHARDED_FILES} else "1"}
    results = run(checkout, files, ON_NPU | devices | sampling, reports / "npu.xml")
    if refused := [test for test, result in results.items() if result.outcome == "refused"]:
        allowed = ON_NPU | devices | sampling | {"JAX_ACLNN_HOST_OPERATIONS": "warn"}
        for test, result in run(checkout, refused, allowed, reports / "host.xml").items():
            results[test] = Result("on the host") if result.outcome == "passed" else result
    if doubtful := [test for test, result in results.items() if result.outcome in FAILURES]:
        on_cpu = run(checkout, doubtful, {"JAX_PLATFORMS": "cpu"} | sampling, reports / "cpu.xml")
        results |= {t: Result("not on cpu") for t in doubtful if on_cpu[t].outcome != "passed"}
    print(summarise(results))
    sys.exit(any(result.outcome in ("failed", "crashed") for result in results.values()))


if __name__ == "__main__":
    main()
