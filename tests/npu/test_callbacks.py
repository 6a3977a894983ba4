"""The user's Python inside a program. It works even though host operations are errors here."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from against_cpu import array, check
from jax import lax
from jax.experimental import checkify, io_callback

import jax_aclnn


def test_debug_print_in_a_loop_and_a_branch(capsys):
    def step(total, x):
        lax.cond(x > 1, lambda: jax.debug.print("{} big", x, ordered=True), lambda: None)
        jax.debug.print("sum {total}", total=total + x, ordered=True)
        return total + x, None

    jax.jit(lambda xs: lax.scan(step, 0, xs))(jnp.arange(1, 3))
    jax.debug.print("eager {}", jnp.ones(2, jnp.bfloat16))
    jax.effects_barrier()
    assert capsys.readouterr().out == "sum 1\n2 big\nsum 3\neager [1 1]\n"


def test_pure_callback_under_vmap():
    def sort(x):
        return jax.pure_callback(
            lambda x: (np.sort(x), x[:0]), (x, x[:0]), x, vmap_method="sequential"
        )

    check(jax.vmap(lambda x: sort(x * 2)), array((3, 5)))


def test_io_callback_runs_once_for_each_call_in_order():
    seen = []

    def note(x):
        seen.append(int(x))
        return x + 1

    @jax.jit
    def run(x):
        io_callback(note, x, x * 10, ordered=True)  # its result is unused
        return lax.fori_loop(0, 2, lambda _, x: io_callback(note, x, x, ordered=True), x)

    assert run(run(jnp.int32(1))) == 5
    assert seen == [10, 1, 2, 30, 3, 4]
    report = jax_aclnn.explain(run, jnp.int32(1))
    assert not report.host_operations
    assert [wait.name for wait in report.synchronisations] == ["callback"] * 2


def test_a_callback_may_use_the_npu():
    double = jax.jit(lambda x: x * 2)

    def on_npu(x):
        return np.asarray(double(jax.device_put(x, jax.devices()[0])))

    assert jax.jit(lambda x: jax.pure_callback(on_npu, x, x + 1) + 1)(1.0) == 5


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x: {}["absent"], "KeyError: 'absent'"), (lambda x: np.ones(3), "output shape")],
)
def test_a_failure_names_its_cause(function, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"(?s){message}.*test_callbacks.py"):
        jax.jit(lambda x: jax.pure_callback(function, x, x))(1.0)
    assert jnp.ones(2).sum() == 2


def test_a_function_lives_as_long_as_its_program():
    class Function:
        def __call__(self, x):
            return x

    function = Function()
    alive = weakref.ref(function)
    compiled = jax.jit(lambda x, f=function: jax.pure_callback(f, x, x)).lower(1.0).compile()
    del function
    jax.clear_caches()
    gc.collect()
    assert compiled(3.0) == 3
    del compiled
    for n in range(2):  # a later compilation lets go of it
        jax.clear_caches()
        gc.collect()
        jax.jit(lambda x, n=n: x + n)(1)
    assert alive() is None


def test_checkify():
    def run(x, i):
        checkify.check(i >= 0, "{} is negative", i)
        checkify.debug_check(i < 9, "too large")
        return jnp.log(x)[i]

    checked = jax.jit(checkify.checkify(run, checkify.all_checks))
    assert checked(jnp.ones(2), 1)[0].get() is None
    assert "-1 is negative" in checked(jnp.ones(2), -1)[0].get()
    assert "out-of-bounds" in checked(jnp.ones(2), 5)[0].get()
    assert "nan generated" in checked(-jnp.ones(2), 0)[0].get()
    assert jax.jit(lambda x: checkify.debug_check(x < 0, "unchecked") or x)(1) == 1
