"""Chips, devices, determinism, traces, memory, threads and backends, as JAX's users meet them."""

import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import processes
import pytest

import jax_aclnn
from jax_aclnn._native import handler
from jax_aclnn.testing import emulator

pytestmark = pytest.mark.usefixtures("on_emulator")

# jit's fast path turns XLA's error into a ValueError.
FAILURES = (jax.errors.JaxRuntimeError, ValueError)
MIB = 2**20
X = np.float32([0.25, -2, 3])


def shrink(x=X):
    result = np.asarray(jax_aclnn.hardshrink(x))
    np.testing.assert_array_equal(result, np.where(np.abs(x) > 0.5, x, 0))


def launched():
    return [launch.kernel for launch in emulator.launches()]


def python(source, **environment):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("ASCEND", "JAX_ACLNN"))}
    return processes.run(source, environment=inherited | environment, timeout=120)


@pytest.mark.parametrize("soc", ["Ascend910A", "Ascend910B", "Ascend310P3"])
def test_a_chip_without_bfloat16_is_named_with_the_way_out(soc):
    with emulator.configured(soc=soc):
        with pytest.raises(FAILURES, match=f"(?s){soc} has no bfloat16.*float16 or float32"):
            shrink(X.astype(jnp.bfloat16))
        shrink(X.astype(np.float16))
        with jax_aclnn.backend("xla"):
            shrink(X.astype(jnp.bfloat16))


def test_a_kernel_that_the_chip_lacks_disables_only_itself():
    with emulator.configured(soc="Ascend310P3"):
        with pytest.raises(FAILURES) as raised:
            jax.block_until_ready(jax_aclnn.foreach_acos([X]))
        shrink()
    for text in ["Ascend310P3 probably lacks aclnnForeachAcos", "A2 A3 950", 'backend("xla")']:
        assert text in str(raised.value)


def test_a_chip_may_lack_only_the_backward_kernel():
    with emulator.configured(soc="Ascend910A"):
        assert jax_aclnn.mse_loss(X, X + 2) == 4
        with pytest.raises(FAILURES, match="Ascend910A probably lacks aclnnMseLossBackward"):
            jax.grad(jax_aclnn.mse_loss)(X, X).block_until_ready()


def test_the_vendors_list_does_not_stop_a_kernel_that_exists():
    (kernel,) = jax_aclnn.primitives.hardshrink_p.operator.forward_kernels
    assert "950" not in kernel.chips
    with emulator.configured(soc="Ascend950PR_9599"):
        shrink()
        assert launched() == [kernel.name]


def test_the_chosen_device_is_part_of_the_cache_key():
    function = jax.jit(jax_aclnn.hardshrink)
    with emulator.configured(devices=3):
        for index in (2, 0, 1, 2, None):
            with jax_aclnn.device(index):
                function(X).block_until_ready()
        assert [launch.device for launch in emulator.launches()] == [2, 0, 1, 2, 0]


def test_cpu_devices_spread_over_the_npus_unless_one_is_chosen():
    arrays = [jax.device_put(X, device) for device in jax.devices("cpu")[:4]]
    with emulator.configured(devices=3):
        for x in arrays:
            shrink(x)
        with jax_aclnn.device(1):
            shrink(arrays[2])
        assert [launch.device for launch in emulator.launches()] == [0, 1, 2, 0, 1]


def test_devices_that_do_not_exist():
    with jax_aclnn.device(1), pytest.raises(FAILURES, match=r"device 1 .* sees 1 NPU"):
        shrink()
    no_npu = "(?s)CANN sees no NPU.*Set JAX_ACLNN_EMULATOR_DEVICES"
    with emulator.configured(devices=0), pytest.raises(FAILURES, match=no_npu):
        shrink()
    with pytest.raises(ValueError, match="0 or more, but got -1"):
        jax_aclnn.device(-1)
    with pytest.raises(TypeError, match="str"):
        jax_aclnn.device("npu:0")
    shrink()


def test_deterministic_sets_both_options_for_its_own_kernels_only():
    x, labels = -np.ones((1, 2, 2, 2), np.float32), np.zeros((1, 2, 2), np.int32)
    step = jax.jit(jax.value_and_grad(jax_aclnn.nll_loss2d))
    jax.block_until_ready(step(x, labels))
    with jax_aclnn.deterministic():
        jax.block_until_ready(step(x, labels))
        with jax_aclnn.deterministic(False):
            jax.block_until_ready(step(x, labels))
    options = [(k.process_deterministic, k.context_deterministic) for k in emulator.launches()]
    assert options == [(0, 0)] * 2 + [(1, 1)] * 2 + [(0, 0)] * 2


def modes():
    return [launch.deterministic for launch in emulator.launches()]


@pytest.mark.parametrize("cann", ["9.0.0", "9.1.0"])
def test_from_cann_9_each_launch_has_its_own_mode(cann):
    with emulator.configured(cann=cann):
        for deterministic in (False, True, False):
            with jax_aclnn.deterministic(deterministic):
                shrink()
        assert modes() == [False, True, False]


def test_on_cann_8_5_deterministic_must_come_first_and_then_stays():
    with emulator.configured(cann="8.5.0"):
        shrink()
        with jax_aclnn.deterministic(), pytest.raises(FAILURES) as raised:
            shrink()
        shrink()
        assert modes() == [False, False]
    for text in ["CANN 8.5", "first", "9.0"]:
        assert text in str(raised.value)

    with emulator.configured(cann="8.5.0", devices=2):
        with jax_aclnn.deterministic():
            shrink()
        with jax_aclnn.device(1):
            jax_aclnn.silu(X).block_until_ready()
        with jax_aclnn.deterministic():
            jax_aclnn.silu(X).block_until_ready()
        assert modes() == [True, True, True]


@pytest.mark.parametrize(("cann", "mode"), [("9.0.0", False), ("9.1.0", True)])
def test_before_cann_9_1_the_first_generated_kernel_fixes_the_mode_of_them_all(cann, mode):
    with emulator.configured(cann=cann):
        jax.block_until_ready(jax_aclnn.foreach_abs([X]))
        with jax_aclnn.deterministic():
            jax.block_until_ready(jax_aclnn.foreach_acos([X]))
        assert modes() == [False, mode]


def test_a_cann_release_without_public_source_is_not_emulated():
    with pytest.raises(ValueError, match=r"8\.5\.0.*got '8\.3'"), emulator.configured(cann="8.3"):
        pass


def test_switches_work_inside_jit_and_reach_the_backward_kernel():
    def loss(x):
        with jax_aclnn.backend("xla"):
            x = jax_aclnn.sigmoid(x)
        with jax_aclnn.deterministic():
            x = jax_aclnn.silu(x)
        return jax_aclnn.mse_loss(x, 0.0)

    with jax_aclnn.trace() as calls:
        jax.block_until_ready(jax.jit(jax.value_and_grad(loss))(X))
    assert {call.kernel: call.deterministic for call in calls} == {
        "aclnnSilu": True,
        "aclnnSiluBackward": True,
        "aclnnMseLoss": False,
        "aclnnMseLossBackward": False,
    }


def test_a_trace_agrees_with_the_emulators_own_record():
    x = np.ones((30, 20), np.float16)
    with emulator.configured(devices=2), jax_aclnn.device(1), jax_aclnn.trace() as calls:
        assert jax_aclnn.mse_loss(x, x) == 0
    (call,), (launch,) = calls, emulator.launches()
    assert (call.kernel, call.library, call.device) == (launch.kernel, "emulator", 1)
    assert call.workspace_bytes == launch.workspace_bytes > 0
    assert call.seconds > 0
    assert call.inputs == (("self", "float16", (30, 20)), ("target", "float16", (30, 20)))
    assert str(call).endswith("target: float16[30, 20]) -> out: float16[]")


def test_a_trace_holds_what_ran_and_not_what_was_traced():
    @jax.jit
    def function(x, flag):
        jax_aclnn.mish(x)  # never used
        x = jax.lax.fori_loop(0, 3, lambda _, x: jax_aclnn.silu(x), x)
        return jax.lax.cond(flag, jax_aclnn.sigmoid, jax_aclnn.gelu, x)

    with jax_aclnn.trace() as calls:
        function.lower(X, True).compile()
        shrink(X[:0])
    assert calls == []
    with jax_aclnn.trace() as calls:
        function(X, True).block_until_ready()
    assert [call.kernel for call in calls] == ["aclnnSilu"] * 3 + ["aclnnSigmoid"]


def test_a_trace_waits_for_its_own_work_and_leaves_out_earlier_work():
    large = jnp.ones(200_000)
    slow = jax.jit(lambda x: jax_aclnn.silu(jnp.sort(x)))
    slow(large).block_until_ready()
    results = [slow(large)]
    with jax_aclnn.trace() as calls:
        results += [slow(large), slow(large)]
    assert len(calls) == 2


def test_traces_nest_and_survive_failures_and_deleted_arrays():
    with jax_aclnn.trace() as outer:
        shrink()
        with pytest.raises(FAILURES, match="507899"), jax_aclnn.trace() as inner:
            kept = jax_aclnn.silu(X).block_until_ready()
            emulator.fail_next("aclnnHardshrink", 507899)
            shrink()
        kept.delete()
    assert [call.kernel for call in inner] == ["aclnnSilu"]
    assert [call.kernel for call in outer] == ["aclnnHardshrink", "aclnnSilu"]


def test_a_trace_may_stand_inside_jit():
    @jax.jit
    def function(x):
        with jax_aclnn.trace() as calls:
            y = jax_aclnn.hardshrink(x)
        assert calls == []
        return y

    np.testing.assert_array_equal(function(X), [0, -2, 3])


def test_the_steady_state_allocates_nothing_and_waits_once_a_call():
    shrink()
    emulator.clear_records()
    for _ in range(10):
        shrink()
    counts = emulator.call_counts()
    assert counts["aclrtSynchronizeStream"] == counts["aclnnHardshrink"] == 10
    assert (
        counts["aclrtMalloc"] == counts["aclrtFree"] == counts["aclrtCreateStreamWithConfig"] == 0
    )
    assert emulator.driver_queries() == 0


def test_independent_losses_neither_overlap_nor_use_a_second_stream():
    losses = jax.jit(lambda xs: [jax_aclnn.mse_loss(x, 0.0) for x in xs])
    xs = [np.full(5000, i, np.float32) for i in range(12)]

    def work(_):
        with jax_aclnn.backend("emulator"):
            return np.array(losses(xs))

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(work, range(20))), [np.arange(12) ** 2] * 20)
    assert emulator.violations() == []
    assert emulator.live_resources()["streams"] == 1


@pytest.mark.parametrize("megabytes", [0, 1])
def test_the_pool_keeps_no_more_than_its_bound(monkeypatch, megabytes):
    monkeypatch.setenv("JAX_ACLNN_POOL_MB", str(megabytes))
    emulator.release()
    held = []
    for size in (50_000, 100_000, 300_000, 70_000):
        shrink(np.ones(size, np.float32))
        held.append(emulator.live_resources().get("device_bytes", 0))
    assert megabytes * MIB / 2 <= max(held) <= megabytes * MIB
    pool = handler.describe("emulator", [])["pool"]
    assert pool == {"cached_bytes": held[-1], "limit_bytes": megabytes * MIB}


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("JAX_ACLNN_POOL_MB", "1G"),
        ("JAX_ACLNN_EMULATOR_DEVICES", "two"),
        ("JAX_ACLNN_EMULATOR_DEVICES", "-1"),
        ("JAX_ACLNN_EMULATOR_SOC", "A2"),
    ],
)
def test_a_bad_variable_is_named_with_an_example_that_cures_it(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    emulator.reset()
    with pytest.raises(FAILURES, match=f'{variable} is "{value}"') as raised:
        shrink()
    assert "npu-smi" not in str(raised.value)
    monkeypatch.setenv(variable, re.search(r"such as (\w+)", str(raised.value))[1])
    shrink()
    monkeypatch.undo()
    emulator.reset()


def test_the_doctor_names_a_bad_variable_with_an_example_that_cures_it():
    def advice(**environment):
        doctor = "from jax_aclnn._cli import main; main(['doctor', '--backend', 'emulator'])"
        process = python(doctor, **environment)
        assert process.stderr == ""
        return process.stdout.split("What to do next")[1]

    cures = {}
    for variable, value in [
        ("JAX_ACLNN_POOL_MB", "1G"),
        ("JAX_ACLNN_EMULATOR_DEVICES", "two"),
        ("JAX_ACLNN_EMULATOR_SOC", "A2"),
    ]:
        before = advice(**{variable: value})
        assert f'{variable} is "{value}"' in before
        assert "npu-smi" not in before
        cures[variable] = re.search(r"such as (\w+)", before)[1]
    after = advice(**cures)
    assert not any(variable in after for variable in cures)
    assert "selftest" in after


def test_out_of_memory_empties_the_pool_and_tries_once_more():
    with emulator.configured(memory=MIB):
        shrink(np.ones(70_000, np.float32))
        assert emulator.live_resources()["device_bytes"] > MIB / 2
        emulator.clear_records()
        shrink(np.ones(100_000, np.float32))
        assert emulator.call_counts()["aclrtFree"] == 2

        emulator.clear_records()
        with pytest.raises(FAILURES, match=r"(?s)RESOURCE_EXHAUSTED.*1200000 bytes.*207001.*smi"):
            shrink(np.ones(300_000, np.float32))
        assert emulator.call_counts()["aclrtMalloc"] == 2
        shrink()


def test_threads_keep_their_own_settings_and_results():
    barrier = threading.Barrier(8)

    def work(thread):
        name = "emulator" if thread < 6 else "xla"
        with (
            jax_aclnn.backend(name),
            jax_aclnn.device(thread % 2),
            jax_aclnn.deterministic(thread % 2 == 1),
        ):
            barrier.wait(60)
            for i in range(50):
                shrink(np.full((3, 2000)[i % 2], 1000 * thread + i, np.float32))

    with emulator.configured(devices=2), jax_aclnn.trace() as calls, ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    seen = sorted((launch.device, launch.process_deterministic) for launch in emulator.launches())
    assert seen == [(0, 0)] * 150 + [(1, 1)] * 150
    assert len(calls) == 300


def test_one_jitted_function_follows_the_backend():
    function = jax.jit(lambda x: jax.jit(jax_aclnn.hardshrink)(x) + 1)
    for name, launches in [("xla", 0), ("emulator", 1), ("auto", 0), ("emulator", 1), ("xla", 0)]:
        emulator.clear_records()
        with jax_aclnn.backend(name):
            np.testing.assert_array_equal(function(X), [1, -1, 4])
        assert len(launched()) == launches


def test_the_backend_is_put_back_after_an_exception():
    with pytest.raises(KeyError), jax_aclnn.backend("xla"):
        raise KeyError
    shrink()
    assert launched() == ["aclnnHardshrink"]


def test_an_unknown_backend_is_refused_at_once():
    with pytest.raises(ValueError, match=r"'npu'.*'auto', 'xla', 'ascend', 'emulator'"):
        jax_aclnn.backend("npu")


@pytest.mark.parametrize(
    ("name", "platform", "library"),
    [
        ("auto", "cpu", None),
        ("auto", "npu", "cann"),
        ("auto", "cuda", None),
        ("xla", "cpu", None),
        ("xla", "npu", None),
        ("xla", "tpu", None),
        ("ascend", "cpu", "cann"),
        ("ascend", "npu", "cann"),
        ("emulator", "cpu", "emulator"),
    ],
)
def test_what_each_backend_lowers_to(name, platform, library):
    with jax_aclnn.backend(name):
        text = jax.jit(jax_aclnn.silu).trace(X).lower(lowering_platforms=(platform,)).as_text()
    assert ("@jax_aclnn.v1.aclnnSilu(" in text) == (library is not None)
    assert library is None or f'library = "{library}"' in text


@pytest.mark.parametrize(
    ("name", "platform"), [("ascend", "cuda"), ("emulator", "npu"), ("emulator", "tpu")]
)
def test_a_backend_never_falls_back_on_another_platform(name, platform):
    with jax_aclnn.backend(name), pytest.raises(RuntimeError, match=f"'{name}'.*for {platform}"):
        jax.jit(jax_aclnn.silu).trace(X).lower(lowering_platforms=(platform,))


@pytest.mark.parametrize(
    ("variable", "value"), [("JAX_ACLNN_BACKEND", "cann"), ("JAX_ACLNN_DEVICE", "-1")]
)
def test_a_bad_environment_variable_is_named(variable, value):
    process = python("import jax_aclnn; jax_aclnn.silu(1.0)", **{variable: value})
    assert re.search(f"ValueError: .*{variable}", process.stderr)
    assert repr(value) in process.stderr


def test_ascend_raises_until_cann_is_there_and_then_runs_on_it(tmp_path):
    process = python(
        f"""if True:
        import numpy as np, jax, jax_aclnn
        from jax_aclnn.testing import emulator
        step = jax.jit(jax.value_and_grad(lambda x: jax_aclnn.mse_loss(x, 0.0)))
        try:
            jax.block_until_ready(step(np.float32([1, 3])))
        except jax.errors.JaxRuntimeError as error:
            print(repr(str(error)))
        emulator.install({str(tmp_path / "cann")!r})
        with jax_aclnn.trace() as calls:
            print(*step(np.float32([1, 3])))
        print(sorted((call.kernel, call.library, call.device) for call in calls))
        """,
        ASCEND_HOME_PATH=tmp_path / "cann",
        JAX_ACLNN_BACKEND="ascend",
        JAX_ACLNN_DEVICE=1,
        JAX_ACLNN_EMULATOR_DEVICES=2,
    )
    assert (process.returncode, process.stderr) == (0, "")
    error, results, calls = process.stdout.splitlines()
    for text in ["CANN was not found", str(tmp_path), "set_env.sh", 'backend("xla")']:
        assert text in error
    assert results == "5.0 [1. 3.]"
    assert calls == str([("aclnnMseLoss", "cann", 1), ("aclnnMseLossBackward", "cann", 1)])


def test_an_unset_operator_path_is_named_and_setting_it_cures_the_error(tmp_path):
    root = emulator.install(tmp_path / "cann")
    (root / "opp_latest").unlink()
    program = "import jax_aclnn; print(jax_aclnn.mse_loss(3.0, 1.0))"
    environment = {"ASCEND_HOME_PATH": root, "JAX_ACLNN_BACKEND": "ascend"}
    error = python(program, **environment).stderr
    assert re.search(r"fix: ASCEND_OPP_PATH is unset.*set it to <CANN's root>/opp", error)
    assert python(program, **environment, ASCEND_OPP_PATH=root / "opp").stdout == "4.0\n"


def test_exit_is_clean_with_work_in_flight_and_leaves_cann_to_others(tmp_path):
    process = python(
        """if True:
        import atexit, jax, jax.numpy as jnp, jax_aclnn
        from jax_aclnn.testing import emulator

        @atexit.register
        def report():
            ending = [name for name in emulator.call_counts() if "Final" in name or "Reset" in name]
            print(ending, emulator.violations())

        repeat = jax.jit(lambda x: jax.lax.fori_loop(0, 50, lambda _, x: jax_aclnn.silu(x), x))
        x = repeat(jnp.ones(20_000)).block_until_ready()
        jax_aclnn.trace().__enter__()
        for _ in range(5):
            x = repeat(x)
        """,
        ASCEND_HOME_PATH=emulator.install(tmp_path / "latest", "8.3"),
        JAX_ACLNN_BACKEND="ascend",
    )
    assert (process.returncode, process.stdout, process.stderr) == (0, "[] []\n", "")
