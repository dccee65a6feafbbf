"""`Penalty` against its definition, its scalar formulas and the optimality conditions of its proximal step."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from schuss.formulas.penalty import Penalty, apply_cumulative_l1, compute_elastic_net, soft_threshold

ALPHA = 0.7
SCALE = np.array([0.5, 2.0, 3.0])
PARAMS = np.array([[1.5, 0.0, -0.2, 4.0], [-3.0, 0.1, 0.0, -1.0]])

for_each_l1_ratio = pytest.mark.parametrize("l1_ratio", [0.0, 0.3, 1.0])


@for_each_l1_ratio
def test_value_is_the_elastic_net_of_the_standardized_coefficients(l1_ratio):
    penalty = Penalty.create_elastic_net(ALPHA, l1_ratio, SCALE)
    coef = PARAMS[:, :-1] * SCALE
    expected_l1 = ALPHA * l1_ratio * np.abs(coef).sum()
    expected = expected_l1 + ALPHA * (1 - l1_ratio) / 2 * np.square(coef).sum()
    assert penalty.has_l1 == (l1_ratio > 0)
    assert penalty.compute_value(PARAMS) == pytest.approx(expected)
    assert penalty.compute_l1_value(PARAMS) == pytest.approx(expected_l1)
    assert penalty.scale_by(3.0).compute_value(PARAMS) == pytest.approx(3 * expected)
    assert compute_elastic_net(PARAMS, penalty.l1, penalty.l2).sum() == pytest.approx(expected)


@for_each_l1_ratio
def test_proximal_step_has_a_zero_subgradient(l1_ratio):
    penalty = Penalty.create_elastic_net(ALPHA, l1_ratio, SCALE)
    step_size = 0.4
    result = penalty.apply_prox(PARAMS, step_size)
    smooth_gradient = (result - PARAMS) / step_size + penalty.compute_l2_gradient(result)
    assert_allclose(penalty.compute_min_norm_subgradient(result, smooth_gradient), 0, atol=1e-14)


def test_zero_penalty_ignores_overflow():
    assert Penalty.create_zero(2).compute_value(np.array([[1e300, 0.0]])) == 0


@pytest.mark.parametrize("weight", [-2.0, -0.3, 0.0, 0.3, 2.0])
def test_cumulative_l1_without_decay_is_soft_thresholding(weight):
    assert apply_cumulative_l1(weight, 0.5, 7.0, 7.0, decay=0.0)[0] == soft_threshold(weight, 0.5)
