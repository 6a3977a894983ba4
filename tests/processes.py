"""Run a Python program in a process of its own, without waiting for the slowest imports.

The process is forked from a server that has imported JAX's compiled dependencies, which is most of
a start. JAX itself, and this package, start afresh and see the program's environment.
"""

import ctypes
import multiprocessing
import os
import subprocess
import sys
import tempfile
import traceback
import types
import warnings
from pathlib import Path

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["ml_dtypes", "jaxlib.xla_client"])
# Puts a program's last argument first on the path, where an editable install's finder would win.
FIRST_ON_PATH = """import sys
sys.meta_path[:] = [finder for finder in sys.meta_path if isinstance(finder, type)]
sys.path.insert(0, sys.argv.pop())
"""


def run(program, arguments=(), *, environment, timeout=300):
    """As `subprocess.run` of `python -W error -c program`, with its output captured as text."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, name) for name in ("stdout", "stderr")]
        command = ["-c", *map(str, arguments)]
        variables = {name: str(value) for name, value in environment.items()}
        process = _SERVER.Process(target=_main, args=(program, command, variables, outputs))
        process.start()
        process.join(timeout)
        if process.is_alive():
            process.kill()
            raise subprocess.TimeoutExpired(program, timeout)
        return subprocess.CompletedProcess(command, process.exitcode, *map(Path.read_text, outputs))


def _main(program, command, environment, outputs):
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    warnings.simplefilter("error")
    sys.argv[:], sys.modules["__main__"], status = command, types.ModuleType("__main__"), 0
    try:
        exec(program, vars(sys.modules["__main__"]))
    except SystemExit as end:
        status = end.code or 0
    except BaseException:
        traceback.print_exc()
        status = 1
    # `multiprocessing` would skip what an interpreter and its libraries do at exit.
    ctypes.pythonapi.Py_Exit(status)
