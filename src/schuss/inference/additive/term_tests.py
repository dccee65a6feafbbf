"""Test whether a penalized term is 0.

With ``V`` the posterior covariance of a term's parameters ``b``, the statistic is ``b' inv(V) b``. If the term is 0, it
is distributed as a sum of chi-squared variables, whose weights add up to the term's effective degrees of freedom. The
other terms count as random effects, and the strengths of the penalties as known.

References
----------
S. N. Wood. A simple test for random effects in regression models. Biometrika 100, 1005-1010, 2013.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from schuss.data.blocks import Array

MIN_TESTED_EDF = 0.01
"""A term with fewer degrees of freedom has been removed by its penalty, and its p-value is 1."""


class QuadraticForm(NamedTuple):
    """A ``statistic`` that is distributed as ``sum(weights * z^2)``, for independent standard normal ``z``."""

    statistic: float
    weights: Array

    def append_form(self, other: "QuadraticForm") -> "QuadraticForm":
        return QuadraticForm(self.statistic + other.statistic, np.concatenate([self.weights, other.weights]))


def build_core_form(params: Array, posterior_root: Array, covariance_root: Array, precision: Array) -> QuadraticForm:
    """Return the form of a term's core ``params``, whose prior has the matrix ``precision``.

    Each root times its transpose is the term's block: of the posterior covariance, and of the requested kind.
    """
    if not len(params):
        return QuadraticForm(0.0, params)
    vectors, singular_values, _ = linalg.svd(posterior_root, full_matrices=False)
    is_nonzero = singular_values > singular_values[0] * 1e-12
    vectors = vectors[:, is_nonzero]
    singular_values = singular_values[is_nonzero]
    whitening = (vectors / singular_values).T
    whitened_root = whitening @ covariance_root
    root = vectors * singular_values
    # A term that is 0 has none of the variance that its own prior contributes.
    null_covariance = whitened_root @ whitened_root.T - root.T @ precision @ root
    return QuadraticForm(float(np.square(whitening @ params).sum()), np.linalg.eigvalsh(null_covariance).clip(0))


def compute_test(form: QuadraticForm, residual_degrees: float | None) -> tuple[float, float, float]:
    """Return the degrees of freedom, the statistic and the p-value, by Pearson's three-moment approximation."""
    mean, second, third = (float(np.sum(form.weights**power)) for power in (1, 2, 3))
    if mean < MIN_TESTED_EDF:
        return mean, form.statistic, 1.0
    degrees = second**3 / third**2
    value = max(degrees + (form.statistic - mean) * math.sqrt(degrees / second), 0.0)
    if residual_degrees is None:
        return mean, form.statistic, float(special.chdtrc(degrees, value))
    return mean, form.statistic, float(special.fdtrc(degrees, residual_degrees, value / degrees))
