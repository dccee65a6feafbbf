"""The vectorizable `exp` and `log` of the CPU kernels."""

import numba
import numpy as np

from schuss.backends.cpu import elementary  # noqa: F401 - registers the vectorized versions
from schuss.formulas.elementary import exp, log


def test_exp_and_log_are_accurate_to_rounding():
    compute_exp_and_log = numba.njit(lambda x: (exp(x), log(exp(x))))
    x = np.random.default_rng(0).uniform(-700, 700, 2000)
    powers, logarithms = np.array([compute_exp_and_log(value) for value in x]).T
    np.testing.assert_allclose(powers, np.exp(x), rtol=5e-16)
    np.testing.assert_allclose(logarithms, np.log(powers), rtol=5e-16)
    assert [compute_exp_and_log(value)[0] for value in (-1e3, 1e3)] == [0, np.inf]
