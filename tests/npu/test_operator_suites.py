"""The operators' generic suites again, with the platform under them."""

import pytest
import table
from operators.test_cases import (
    TestExamples,
    TestForeach,
    TestHardshrink,
    TestLogSigmoid,
    TestMseLoss,
    TestNllLoss2d,
    TestOtherActivations,
    TestOtherLosses,
)
from operators.test_differentiation import (
    test_an_option_may_be_traced_mapped_and_differentiated,
    test_check_grads,
    test_control_flow,
    test_every_mix_of_modes,
    test_linear_foreach_operators_transpose,
)
from operators.test_modes import (
    test_checkify_names_a_label_out_of_range,
    test_disable_jit_with_debug_nans,
    test_x64_with_strict_promotion_and_leak_checks,
)
from operators.test_operators import (
    TestEverySample as EverySample,
    run,
    test_pairwise_losses_broadcast,
    test_scalar_empty_and_rank_eight_shapes,
    with_overflow,
)
from operators.test_training import (
    test_a_classifier_trained_by_adam_in_foreach_operators,
    test_equinox,
    test_flax_nnx,
)
from operators.test_vmap import (
    test_a_bad_label_spoils_only_its_own_example,
    test_an_empty_batch,
    test_per_example_gradients_with_any_arguments_shared,
    test_the_gradient_of_nested_maps_past_rank_eight,
)
from table import TOLERANCES, assert_close, every_sample, slack

import jax_aclnn
from jax_aclnn._core.samples import EDGES

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("backend")]

# The rest of that class is about the emulator's other chips, and its count of leaks.
values_and_gradients = EverySample().test_values_and_gradients
del EverySample


@every_sample
@pytest.mark.parametrize("name", ["emulator", "xla"])
def test_values_gradients_and_edges(sample, name):
    """Under "xla" the jnp formula itself is compiled to launches."""
    with jax_aclnn.backend(name):
        values_and_gradients(sample, TOLERANCES, name)
        for dtype, args, (result, _) in run(sample, edges=EDGES):
            expected = with_overflow(table.reference_of(sample)(*args), dtype)
            assert_close(result, expected, TOLERANCES[dtype], 1e-6 + slack(sample, name, dtype))
