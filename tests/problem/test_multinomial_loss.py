"""The multinomial loss's formulas against SciPy and the explicit Hessian."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from schuss.backends.cpu.loss_kernels import compute_loss_terms
from schuss.formulas.losses import Hinge, LogLoss
from schuss.formulas.multinomial import (
    MultinomialLoss,
    center_score_changes,
    compute_log_softmax,
    compute_softmax,
    resolve_loss,
)

SCORES = np.vstack([np.random.default_rng(0).normal(0, 3, (50, 3)), [[-1000, -800, -900]] * 3])
LABELS = np.arange(len(SCORES)) % 3


def test_value_and_derivatives_are_exact_for_ordinary_and_extreme_scores():
    values, derivatives, _ = compute_loss_terms(MultinomialLoss(), SCORES, LABELS * 1.0)
    expected_values = -special.log_softmax(SCORES, axis=1)[np.arange(len(SCORES)), LABELS]
    assert_allclose(values[:, 0], expected_values, rtol=1e-9, atol=1e-15)
    assert_allclose(derivatives, special.softmax(SCORES, axis=1) - np.eye(3)[LABELS], atol=1e-15)


def test_probabilities_match_scipy():
    assert_allclose(compute_softmax(SCORES), special.softmax(SCORES, axis=1))
    assert_allclose(compute_log_softmax(SCORES), special.log_softmax(SCORES, axis=1), atol=1e-15)


def test_hessian_diagonal_and_product_match_the_explicit_hessian():
    probabilities = np.array([0.1, 0.7, 0.2])
    hessian = np.diag(probabilities) - np.outer(probabilities, probabilities)
    changes = np.array([1.0, -2.0, 0.5])
    intercept = np.array([0.3, 0.1, -1.0])
    expected_product = hessian @ (changes + intercept)
    center_score_changes(changes, intercept, probabilities)
    assert_allclose(probabilities * changes, expected_product)
    assert_allclose(MultinomialLoss().compute_hessian_diagonal(probabilities[None])[0], hessian.diagonal())


def test_hessian_diagonal_is_accurate_for_a_probability_that_rounds_to_1():
    diagonal = MultinomialLoss().compute_hessian_diagonal(np.array([[1.0, 1e-30, 2e-30]]))
    assert_allclose(diagonal, [[3e-30, 1e-30, 2e-30]])


@pytest.mark.parametrize(
    ("loss", "class_count", "expected"),
    [(LogLoss(), 2, LogLoss()), (LogLoss(), 3, MultinomialLoss()), (Hinge(), 3, Hinge())],
)
def test_only_the_log_loss_on_three_or_more_classes_is_multinomial(loss, class_count, expected):
    assert resolve_loss(loss, class_count) == expected
