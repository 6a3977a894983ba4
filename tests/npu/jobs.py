"""Start a job of several processes on this machine, which talk over its loopback interface."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import processes

# `report(x)` adds to what the test gets from this process.
START = """
import json, os, sys, time
import jax, jax.numpy as jnp, numpy as np
address, count, me = sys.argv[1], *map(int, sys.argv[2:4])
jax.config.update("jax_cpu_collectives_implementation", None)
jax.distributed.initialize(
    address, count, me, coordinator_bind_address=address, cluster_detection_method="deactivate",
    shutdown_timeout_seconds=30,
)
import jax_aclnn
from jax_aclnn.testing import emulator

def report(value):
    print("REPORT", json.dumps(value), flush=True)

def error_of(action):
    try:
        jax.block_until_ready(action())
    except (RuntimeError, ValueError) as error:
        return str(error)

def sharded(x):
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "i"), jax.P("i"))
    return jax.make_array_from_callback(x.shape, rows, x.__getitem__)
"""


def unused_address():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return f"127.0.0.1:{unused.getsockname()[1]}"


def start(program, count, *arguments, devices=1, each=(), **settings):
    """Returns the finished processes. `each` has more settings for the first few."""
    address = unused_address()
    inherited = {name: x for name, x in os.environ.items() if not name.startswith("JAX_")}
    settings |= {"JAX_PLATFORMS": "npu,cpu", "JAX_ACLNN_BACKEND": "emulator"}
    settings["JAX_ACLNN_EMULATOR_DEVICES"] = devices

    def run(number):
        own = each[number] if number < len(each) else {}
        given = address, count, number, *arguments
        return processes.run(program, given, environment=inherited | settings | own, timeout=200)

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(run, range(count)))


def reports_of(done):
    lines = (line for line in done.stdout.splitlines() if line.startswith("REPORT"))
    return [json.loads(line.removeprefix("REPORT")) for line in lines]


def run(program, count, *arguments, **options):
    """Each process's reports. All must succeed, with no breach of CANN's protocol."""
    ending = "\nassert not emulator.violations(), emulator.violations()"
    finished = start(START + program + ending, count, *arguments, **options)
    assert [each.returncode for each in finished] == [0] * count, "".join(
        x.stderr for x in finished
    )
    return list(map(reports_of, finished))
