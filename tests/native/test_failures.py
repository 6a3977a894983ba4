"""Every CANN call of every operator fails in turn, and Python hears of it."""

import itertools
import re
from collections import Counter

import jax
import numpy as np
import pytest

import jax_aclnn
from jax_aclnn import primitives
from jax_aclnn._core.registry import all_operators
from jax_aclnn._core.samples import Draw
from jax_aclnn.testing import emulator

pytestmark = pytest.mark.usefixtures("on_emulator")

INJECTED, INJECTED_TEXT = 507899, "ACL_ERROR_RT_DRV_INTERNAL_ERROR (507899)"
# jit's fast path turns XLA's error into a ValueError.
FAILURES = (jax.errors.JaxRuntimeError, ValueError)
OPERATORS = {operator.name: operator for operator in all_operators()}
KERNELS = {
    (name, direction): kernels
    for name, operator in OPERATORS.items()
    for direction in ("forward", "backward")
    if (kernels := getattr(operator, f"{direction}_kernels"))
}


def programs_for(name, direction):
    """Programs that between them launch every kernel of the primitive."""
    samples = OPERATORS[name].samples[:1]
    if name == "foreach_norm":
        samples = [s for s in OPERATORS[name].samples if s.options.get("ord", 2) in (2, 3)]
        yield lambda: jax.device_get(jax.vmap(jax_aclnn.foreach_norm)([np.eye(2, dtype="f")]))
    for sample in samples:
        first, *others = sample.arrays(Draw())

        def forward(x, sample=sample, others=others):
            return getattr(jax_aclnn, sample.operator)(x, *others, **sample.options)

        def backward(x, forward=forward):
            return jax.grad(lambda x: forward(x).sum())(x)

        compiled = jax.jit({"forward": forward, "backward": backward}[direction])
        yield lambda compiled=compiled, first=first: jax.device_get(compiled(first))


def check_message(message, function, launches):
    kernel = re.search(r"(aclnn\w+): ", message)[1]
    launch = next(call for call in launches if call.kernel == kernel)
    for tensor in (*launch.inputs, *launch.outputs):
        assert f"{tensor.dtype}[{','.join(map(str, tensor.shape))}]" in message
    if function.startswith("aclnn"):
        phase = 1 if function.endswith("GetWorkspaceSize") else 2
        assert f"{kernel}: phase {phase} ({function}) returned {INJECTED_TEXT}" in message
    elif function.startswith("aclCreate") or function == "aclrtGetSocName":
        assert f"{kernel}: {function} returned NULL" in message
    else:
        assert re.search(f"{kernel}: {function}.* returned {re.escape(INJECTED_TEXT)}", message)
    assert f"[emulator] {function}: injected failure" in message
    assert re.search(r"\n  fix: \w", message)


def fail_each_call(run):
    """Returns the functions that were made to fail."""
    with jax_aclnn.trace() as launches:
        expected = run()
    kernels = Counter(call.kernel for call in launches)
    failed = set()
    for n in itertools.count(1):
        emulator.assert_clean()  # also empties the pool, so that allocations are among the calls
        emulator.clear_records()
        emulator.fail_call(n, INJECTED)
        try:
            run()
        except FAILURES as error:
            message = str(error)
        else:
            assert emulator.cancel_failures() == 1, f"{emulator.calls()[n - 1]} failed unheard"
            return failed
        function = emulator.calls()[n - 1]
        failed.add(function)
        assert Counter(launch.kernel for launch in emulator.launches()) <= kernels, "ran again"
        check_message(message, function, launches)
        assert not {"descriptors", "executors", "queued_tasks"} & set(emulator.live_resources())
        jax.tree.map(np.testing.assert_array_equal, run(), expected)


@pytest.mark.parametrize(("name", "direction"), KERNELS)
def test_each_cann_call_fails_in_turn(name, direction):
    failed = set().union(*map(fail_each_call, programs_for(name, direction)))
    for kernel in KERNELS[name, direction]:
        assert {f"{kernel.name}GetWorkspaceSize", kernel.name} <= failed
    assert {"aclrtMalloc", "aclrtMemcpy", "aclCreateTensor", "aclrtSynchronizeStream"} <= failed


X = np.float32([0.25, -2, 3])
EAGER_CALLS = {
    "activation": lambda: jax_aclnn.leaky_relu(X, 0.125),
    "loss": lambda: jax_aclnn.mse_loss(X, -X),
    "class loss": lambda: jax_aclnn.cross_entropy(X[None], np.int32([1])),
    "softmax": lambda: jax_aclnn.softmax(X),
    "gradient": lambda: jax.grad(jax_aclnn.mse_loss)(X, -X),
    "vmap": lambda: jax.vmap(jax_aclnn.silu)(X),
    "primitive": lambda: primitives.log_sigmoid_p.bind(X),
    "foreach of one tree": lambda: jax_aclnn.foreach_abs([X, X[:2]]),
    "foreach of two trees": lambda: jax_aclnn.foreach_add({"w": X}, {"w": X}),
    "foreach_norm": lambda: jax_aclnn.foreach_norm([X]),
}


@pytest.mark.parametrize("name", EAGER_CALLS)
def test_each_cann_call_of_an_eager_call_fails_in_turn(name):
    assert "aclrtSynchronizeStream" in fail_each_call(lambda: jax.device_get(EAGER_CALLS[name]()))


def test_each_call_fails_in_deterministic_mode_and_the_mode_is_put_back():
    (run,) = programs_for("nll_loss2d", "forward")
    with jax_aclnn.deterministic():
        assert {"aclrtSetSysParamOpt", "aclrtCtxSetSysParamOpt"} <= fail_each_call(run)
    emulator.reset()  # one of those failures was that of putting the mode back
    with jax_aclnn.deterministic():
        emulator.fail_next("aclnnNLLLoss2d", INJECTED)
        with pytest.raises(FAILURES, match="507899"):
            run()
    run()
    last = emulator.launches()[-1]
    assert (last.process_deterministic, last.context_deterministic) == (0, 0)


@pytest.mark.parametrize(
    ("function", "status", "texts"),
    [
        ("aclnnSiluGetWorkspaceSize", 161002, ["ACLNN_ERR_PARAM_INVALID", "Try float32"]),
        ("aclnnSiluGetWorkspaceSize", 561107, ["OPP_PATH_NOT_FOUND", "set_env.sh"]),
        ("aclrtSynchronizeStream", 507015, ["AICORE_EXCEPTION", "~/ascend/log"]),
        ("aclnnSilu", 123456, ["an unlisted status", "jax_aclnn doctor"]),
    ],
)
def test_the_fix_follows_the_status(function, status, texts):
    emulator.fail_next(function, status)
    with pytest.raises(FAILURES) as raised:
        jax_aclnn.silu(np.ones((2, 3), jax.numpy.bfloat16)).block_until_ready()
    for text in [f"({status})", "self=bfloat16[2,3]", *texts]:
        assert text in str(raised.value)


def test_a_failure_ends_a_loop_and_the_loop_runs_again():
    @jax.jit
    def repeat(x):
        return jax.lax.fori_loop(0, 20, lambda _, x: jax_aclnn.leaky_relu(x, 0.5), x)

    x = np.float32([-(2**20), 3])
    repeat(x).block_until_ready()
    emulator.clear_records()
    emulator.fail_call(60, INJECTED)
    with pytest.raises(FAILURES, match="injected failure"):
        repeat(x).block_until_ready()
    assert 0 < len(emulator.launches()) < 20
    np.testing.assert_array_equal(repeat(x), [-1, 3])
