"""A scalar for each member, the dtype of a norm, and how a long launch prints."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from table import assert_close

import jax_aclnn as ja
from jax_aclnn.testing import check_operator

TREE = {"a": np.float32([1, 2]), "b": np.array([[4.0]], jnp.bfloat16), "c": np.float32(8)}


@pytest.mark.parametrize("form", [list, np.float32, lambda v: dict(zip(TREE, v, strict=True))])
def test_each_member_has_its_own_scalar_whatever_its_dtype(form, backend):
    result = ja.foreach_addcdiv(TREE, TREE, TREE, form([1.0, 2.0, 3.0]))
    assert_close(result, {"a": np.float32([2, 3]), "b": np.float32([[6]]), "c": np.float32(11)})
    assert result["b"].dtype == jnp.bfloat16


def test_a_flat_list_of_scalars_follows_the_sorted_keys():
    ones = {"weight": np.float32(1), "bias": np.float32(1)}
    assert ja.foreach_addcmul(ones, ones, ones, [10.0, 20.0]) == {"bias": 11, "weight": 21}


def test_those_scalars_may_be_mapped_and_differentiated(on_emulator):
    members = [np.float32([1, 2]), np.float32([[3]])]
    check_operator(ja.foreach_addcmul, members, members, members, np.float32([0.5, -2]))


def test_more_scalars_than_one_launch_takes(on_emulator):
    ones = [np.ones(1, np.float32)] * 53
    results = ja.foreach_addcmul(ones, ones, ones, np.arange(53.0, dtype=np.float32))
    assert_close(np.concatenate(results), np.arange(1, 54))


@pytest.mark.parametrize("value", [[1.0, 2.0], np.ones((3, 1)), {"x": 1, "y": 2, "z": 3}])
def test_the_wrong_number_of_scalars(value):
    with pytest.raises(ja.AclnnError, match="one for each of the 3 members"):
        ja.foreach_addcmul(TREE, TREE, TREE, value)


def test_a_float16_norm_in_float32(backend):
    members = [np.full(4, 6e4, np.float16)]
    assert ja.foreach_norm(members) == [np.inf]
    [norm] = ja.foreach_norm(members, dtype=jnp.float32)
    assert (norm, norm.dtype) == (1.2e5, np.float32)
    with pytest.raises(ja.AclnnError, match="dtype is int32"):
        ja.foreach_norm(members, dtype="int32")


def test_a_power_has_finite_slopes_at_0():
    x, y = np.float32([0, 0, -2]), np.float32([0, 2, 2])
    slopes = jax.grad(lambda x, y: ja.foreach_pow([x], [y])[0].sum(), (0, 1))(x, y)
    assert_close(slopes, (np.array([0, 0, -4]), np.array([0, 0, np.nan])))


def test_a_long_launch_prints_short(on_emulator):
    members = [np.ones(2, np.float32)] * 40
    with ja.trace() as calls:
        results = ja.foreach_neg(members)
    assert len(results) == len(calls[0].inputs) == 40
    for launch in (calls[0], ja.explain(ja.foreach_neg, members).launches[0]):
        assert "40 in all" in str(launch) and len(str(launch)) < 160
