"""The emulator's aclnnRmsNorm and aclnnRmsNormGrad."""

import numpy as np
from calling import ASCEND_950, Out, f32, fails_with, run


def test_the_sum_of_squares_overflows_before_it_is_divided():
    y, _ = run("RmsNorm", f32(1.5e19, 1.5e19), f32(1, 1), 0, Out((2,)), Out((1,)))
    assert y.tolist() == [0, 0]


def test_only_the_950_takes_the_gradient_of_no_rows():
    x, rstd, gamma = np.ones((0, 2), np.float32), np.ones((0, 1), np.float32), f32(1, 1)
    run("RmsNorm", x, gamma, 0, Out(x.shape), Out(rstd.shape))
    arguments = "RmsNormGrad", x, x, rstd, gamma, Out(x.shape), Out((2,))
    assert run(*arguments, soc=ASCEND_950)[1].tolist() == [0, 0]
    with fails_with(561002):
        run(*arguments)
