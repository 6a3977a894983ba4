"""Run JAX's tests/multiprocess on four processes of two emulated NPUs, and count the outcomes.

It needs a checkout of jax-ml/jax at the tag of the installed version. A test passes only if it does
in every process.
"""

import argparse
import os
import socket
import subprocess
import sys
from pathlib import Path

from jax_tests import COUNTED, ON_NPU, Result, read_report, summarise

# The others are for GPUs, for TPUs, or for JAX's own ways of moving data and code between hosts.
FILES = (
    "all_gather_test", "all_reduce_test", "all_to_all_test", "array_test", "axis_index_test",
    "device_id_test", "host_callback_test", "key_value_store_test", "multihost_utils_test",
    "pjit_test", "pmap_test", "thread_guard_test", "wait_barrier_test",
)  # fmt: skip
PROCESSES, DEVICES = 4, 2

# JAX's own starter would listen on every interface.
_WORKER = """
import sys, absl.flags, jax, pytest
from jax._src import test_multiprocess
address, count, number, *options = sys.argv[1:]
absl.flags.FLAGS(["", f"--num_processes={count}", f"--multiprocess_test_worker_id={number}"])
jax.config.update("jax_cpu_collectives_implementation", None)
jax.distributed.initialize(
    address, int(count), int(number), coordinator_bind_address=address,
    cluster_detection_method="deactivate",
)
pytest.main(options)
"""


def run(checkout: Path, name: str, reports: Path) -> dict[str, Result]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    environment = os.environ | ON_NPU | {"JAX_ACLNN_EMULATOR_DEVICES": str(DEVICES)}
    options = ["--noconftest", "-c", str(checkout / "pyproject.toml"), "-p", "no:cacheprovider"]
    options += ["--quiet", "--tb=short", str(checkout / "tests/multiprocess" / f"{name}.py")]
    paths, workers = [reports / f"{name}_{i}.xml" for i in range(PROCESSES)], []
    for number, path in enumerate(paths):
        path.unlink(missing_ok=True)
        command = [sys.executable, "-P", "-c", _WORKER, address, str(PROCESSES), str(number)]
        with path.with_suffix(".log").open("w") as log:
            command += [*options, f"--junitxml={path}"]
            workers.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
    for worker in workers:
        worker.wait()
    if not all(map(Path.exists, paths)):
        return {f"{name}.py": Result("crashed", f"see {reports}")}
    results = [each for path in paths for each in read_report(path).items()]
    return dict(sorted(results, key=lambda each: each[1].outcome in COUNTED[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("files", nargs="*", default=FILES, help="such as pjit_test")
    parser.add_argument("--reports", type=Path, default=Path("build/jax-tests"))
    arguments = parser.parse_args()
    arguments.reports.mkdir(parents=True, exist_ok=True)
    results: dict[str, Result] = {}
    for name in arguments.files:
        results |= run(arguments.checkout.resolve(), name, arguments.reports.resolve())
    print(summarise(results))
    sys.exit(any(result.outcome in ("failed", "crashed") for result in results.values()))


if __name__ == "__main__":
    main()
