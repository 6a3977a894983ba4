"""Compiled programs are stored, and loading one does not compile it again."""

import contextlib
import json
import shutil
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import processes
import pytest
from jax._src import compilation_cache
from jax.experimental import serialize_executable
from test_custom_calls import blocks, pick  # noqa: F401 (pick is a fixture)

import jax_aclnn
from jax_aclnn._npu.codegen.toolchain import COMPILER_VARIABLE
from jax_aclnn._npu.plugin import bridge
from jax_aclnn._npu.select.targets import FFI_HANDLERS
from jax_aclnn.testing import emulator

X = np.arange(16, dtype=np.float32).reshape(4, 4)


@pytest.fixture
def compilations(monkeypatch):
    """Lists the calls of our compiler."""
    calls, compile_stablehlo = [], bridge.compile_stablehlo

    def counted(*arguments):
        calls.append(arguments)
        return compile_stablehlo(*arguments)

    monkeypatch.setattr(bridge, "compile_stablehlo", counted)
    return calls


@pytest.fixture
def cache(tmp_path):
    def configure(settings):
        for name, value in settings.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()
        jax.jit(lambda: 0).lower().compile()  # The first program after a reset goes uncached.

    settings = {
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    before = {name: jax.config.values[name] for name in settings}
    configure(settings)
    yield tmp_path
    configure(before)


def compiled(function, *arguments):
    """JAX's caches in memory do not know a new function."""

    def stored(*arguments):
        return function(*arguments)

    return jax.jit(stored).lower(*arguments).compile()


def square(x):
    return jnp.maximum(2 * (x @ x) + 2, 0) / 2


def test_a_hit_skips_the_compiler_and_keeps_the_analyses(cache, compilations):
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[3::-1], "rows"), jax.P("rows"))
    for count, x in enumerate((X, jax.device_put(X, rows)), 1):
        first, second = compiled(square, x), compiled(square, x)
        assert len(compilations) == count
        np.testing.assert_array_equal(second(x), X @ X + 1)
        assert second.output_shardings == first.output_shardings
        assert second.cost_analysis() == first.cost_analysis()
        assert second.as_text() == first.as_text()


def test_host_operations_come_back_under_the_policy_of_the_day(cache, compilations, monkeypatch):
    def triangle(x):
        return jnp.linalg.qr(x.astype(jnp.float32), "r")

    x = (X + 9 * np.eye(4)).astype(jnp.bfloat16)
    monkeypatch.setenv("JAX_ACLNN_HOST_OPERATIONS", "warn")
    with pytest.warns(RuntimeWarning, match="no kernel for this qr"):
        compiled(triangle, x)
    expected = np.linalg.qr(x.astype(np.float32), "r")
    np.testing.assert_allclose(compiled(triangle, x)(x), expected, 1e-4)
    assert len(compilations) == 1
    monkeypatch.setenv("JAX_ACLNN_HOST_OPERATIONS", "error")
    with (
        pytest.warns(UserWarning, match="Error reading"),
        pytest.raises(jax.errors.JaxRuntimeError, match="is 'error'"),
    ):
        compiled(triangle, x)


def test_an_ffi_handler_is_found_by_its_name(pick, compilations, monkeypatch):  # noqa: F811
    x = blocks([1, 2, 3])
    stored = serialize_executable.serialize(compiled(lambda x: pick(x, [2, 0, 1]), x))
    assert FFI_HANDLERS["pick"].to_bytes(8, "little") not in stored[0]
    devices = {"execution_devices": jax.devices()[:1]}
    loaded = serialize_executable.deserialize_and_load(*stored, **devices)
    assert np.asarray(loaded(x))[:, 0].tolist() == [3, 1, 2] and len(compilations) == 1
    monkeypatch.delitem(FFI_HANDLERS, "pick")
    with pytest.raises(jax.errors.JaxRuntimeError, match="needs an FFI handler for pick"):
        serialize_executable.deserialize_and_load(*stored, **devices)


def test_a_program_with_a_callback_runs_but_is_not_stored(cache):
    with pytest.warns(UserWarning, match="calls back into Python"):
        program = compiled(lambda x: jax.pure_callback(np.flipud, x, x), X)
    np.testing.assert_array_equal(program(X), X[::-1])
    assert not list(cache.glob("*stored*"))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("JAX_ACLNN_DISABLE_PASSES", "all"),
        ("JAX_ACLNN_REPLAY", "0"),
        ("JAX_ACLNN_GENERATED_KERNELS", "0"),
        ("CANN", ""),
    ],
)
def test_a_change_within_the_process_is_a_miss(name, value, cache, compilations, monkeypatch):
    compiled(square, X)
    monkeypatch.setenv(name, value)
    with (
        contextlib.nullcontext() if value else emulator.configured(cann="8.5.0", devices=8),
        pytest.warns(
            UserWarning, match=f"(?i)compiled again: .*{name.removeprefix('JAX_ACLNN_')[:7]}"
        ),
    ):
        compiled(square, X)
    assert len(compilations) == 2


def test_another_compiler_of_kernels_is_a_miss(cache, compilations, monkeypatch, tmp_path):
    (compiler := tmp_path / "compiler").touch(0o700)
    monkeypatch.setenv(COMPILER_VARIABLE, str(compiler))
    for _ in range(2):
        compiled(jnp.matmul, X, X)
    compiler.write_text("a new release")
    with pytest.warns(UserWarning, match="compiled again: the vendor's compiler"):
        compiled(jnp.matmul, X, X)
    assert len(compilations) == 2


def test_a_damaged_entry_is_a_miss(cache, compilations):
    compiled(square, X)
    [path] = cache.glob("*stored*-cache")
    packed = path.read_bytes()
    whole = compilation_cache.decompress_executable(packed)
    start = whole.index(b"[{") - 40  # Before that are JAX's own bytes.
    places = start, start + 35, start + 50, (start + len(whole)) // 2, len(whole) - 1
    damaged = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in places]
    damaged += [whole[:start], whole[: start + 3], whole[:-1], whole + b"0"]
    entries = [packed[:-9], b"", *map(compilation_cache.compress_executable, damaged)]
    for count, entry in enumerate(entries, 2):
        path.write_bytes(entry)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            np.testing.assert_array_equal(compiled(square, X)(X), X @ X + 1)
        assert len(compilations) == count and "Error reading" in str(caught[0].message)


COUNTING = """
import jax, numpy as np
from jax_aclnn._npu.plugin import bridge
calls, compile_stablehlo = [], bridge.compile_stablehlo
bridge.compile_stablehlo = lambda *arguments: calls.append(0) or compile_stablehlo(*arguments)
print([jax.jit(lambda x: x @ x)(np.arange(4.0)).item(), len(calls)])
"""


@pytest.fixture
def count_in_new_process(run_python, tmp_path):
    def count(*path, **settings):
        settings |= {"JAX_PLATFORMS": "npu,cpu", "JAX_ACLNN_BACKEND": "emulator"}
        settings["JAX_COMPILATION_CACHE_DIR"] = tmp_path / "cache"
        settings["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = 0
        program = processes.FIRST_ON_PATH + COUNTING if path else COUNTING
        result, calls = json.loads(run_python(program, *path, **settings))
        assert result == 14
        return calls

    return count


def test_another_process_hits(count_in_new_process):
    assert [count_in_new_process(), count_in_new_process()] == [1, 0]


@pytest.mark.long
def test_each_build_chip_and_setting_has_entries_of_its_own(count_in_new_process, tmp_path):
    count, elsewhere = count_in_new_process, tmp_path / "elsewhere"
    shutil.copytree(Path(jax_aclnn.__file__).parent, elsewhere / "jax_aclnn")
    assert [count(), count(elsewhere), count(JAX_ENABLE_COMPILATION_CACHE=0)] == [1, 0, 1]
    with (elsewhere / "jax_aclnn/_npu/compiler.py").open("a") as source:
        source.write("# Another build.\n")
    assert count(elsewhere) == count(JAX_ACLNN_EMULATOR_SOC="Ascend910_9391") == 1
    assert [count(JAX_ACLNN_REPLAY=0), count(JAX_ACLNN_REPLAY=0), count()] == [1, 0, 0]
