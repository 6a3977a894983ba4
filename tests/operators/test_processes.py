"""Several processes: `jax.distributed`, and the persistent compilation cache."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from scipy.special import log_expit, log_softmax
from table import assert_close, numerical_gradients

TRAINING_STEP = """
import json, sys, jax, numpy as np, jax_aclnn
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
mesh = jax.make_mesh((4,), ("batch",), (jax.sharding.AxisType.Auto,))
w, x, labels = map(np.array, json.loads(sys.argv[3]), ("float32", "float32", "int32"))
x, labels = (
    jax.make_array_from_callback(a.shape, jax.NamedSharding(mesh, jax.P("batch")), a.__getitem__)
    for a in (x, labels)
)

@jax.jit
def step(w, x, labels):
    loss = lambda w: jax_aclnn.cross_entropy(jax_aclnn.log_sigmoid(x @ w), labels)
    value, gradient = jax.value_and_grad(loss)(w)
    return value, jax_aclnn.foreach_sub(w, gradient, 0.5)

results = {}
for name in ("xla", "emulator"):
    with jax_aclnn.backend(name):
        results[name] = [y.tolist() for y in step(w, x, labels)]
print(json.dumps(results))
"""


def test_a_data_parallel_step_in_two_processes(run_python):
    random = np.random.default_rng(0)
    w, x = random.normal(size=(5, 3)), random.normal(size=(8, 5))
    labels = np.array([0, 1, 2, 0, -100, -100, -100, 1])

    def loss(w):
        return -log_softmax(log_expit(x @ w), 1)[labels >= 0, labels[labels >= 0]].mean()

    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    data = json.dumps([w.tolist(), x.tolist(), labels.tolist()])
    with ThreadPoolExecutor() as pool:
        outputs = list(
            pool.map(
                lambda i: run_python(TRAINING_STEP, address, i, data, JAX_PLATFORMS="cpu"), (0, 1)
            )
        )
    gradient = 2 * numerical_gradients(loss, (w,))[0]  # `weighted_sum` halves a scalar
    for output in outputs:
        for value, updated in json.loads(output.splitlines()[-1]).values():
            assert_close((value, np.array(updated)), (loss(w), w - 0.5 * gradient))


CACHED = """
import jax, numpy as np, jax_aclnn
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
loss = jax.jit(jax.grad(lambda x: jax_aclnn.mse_loss(jax_aclnn.hardshrink(x), 0)))
for name in ("xla", "emulator"):
    with jax_aclnn.backend(name):
        print(*np.asarray(loss(np.float32([0.25, 3]))))
print(sum(hits))
"""


def test_the_persistent_cache_hits_on_a_second_run(tmp_path, run_python):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    for hits in ("0", "2"):
        assert run_python(CACHED, **settings).splitlines() == ["0.0 3.0", "0.0 3.0", hits]
