"""Each coordinate system gives the same scores, and gradients follow the chain rule."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from schuss.problem.transform import ParameterTransform

RNG = np.random.default_rng(0)
X = RNG.normal(size=(7, 3))
PARAMS = RNG.normal(size=(2, 4))
SCORE_GRADIENT = RNG.normal(size=(7, 2))
SCALE = np.array([0.5, 2.0, 3.0])
OTHER_CENTER = np.array([4.0, 0.0, -1.0])


@pytest.fixture(params=[[1.0, -2.0, 0.0], [0.0, 0.0, 0.0]], ids=["centered", "uncentered"])
def transform(request):
    return ParameterTransform(np.array(request.param), SCALE, np.zeros(3, bool), True, 10.0, 4.0)


def compute_scores(features, params):
    return features @ params[:, :-1].T + params[:, -1]


def compute_gradient(features):
    return SCORE_GRADIENT.T @ np.c_[features, np.ones(len(features))]


def test_all_coordinate_systems_give_the_same_scores(transform):
    expected = compute_scores(X - transform.center, PARAMS)
    other = transform.with_center(OTHER_CENTER)
    coef, intercept = transform.to_user_units(PARAMS)
    assert_allclose(compute_scores(X, transform.to_stored(PARAMS)), expected)
    assert_allclose(compute_scores((X - transform.center) / SCALE, transform.to_standardized(PARAMS)), expected)
    assert_allclose(compute_scores(X - OTHER_CENTER, transform.convert_to(other, PARAMS)), expected)
    assert_allclose(X @ coef.T + intercept, 10 + 4 * expected)


def test_conversions_round_trip(transform):
    assert_allclose(transform.from_stored(transform.to_stored(PARAMS)), PARAMS)
    assert_allclose(transform.from_standardized(transform.to_standardized(PARAMS)), PARAMS)
    assert_allclose(transform.from_user_units(*transform.to_user_units(PARAMS)), PARAMS)


def test_gradients_equal_those_on_transformed_features(transform):
    gradient = compute_gradient(X - transform.center)
    other = transform.with_center(OTHER_CENTER)
    assert_allclose(transform.gradient_from_stored(compute_gradient(X)), gradient)
    assert_allclose(transform.convert_gradient_to(other, gradient), compute_gradient(X - OTHER_CENTER))
    assert_allclose(transform.gradient_to_standardized(gradient), compute_gradient((X - transform.center) / SCALE))


def test_results_do_not_alias_the_input(transform):
    results = [transform.to_stored(PARAMS), transform.from_stored(PARAMS), *transform.to_user_units(PARAMS)]
    assert not any(np.shares_memory(result, PARAMS) for result in results)


def test_stacks_convert_like_their_elements(transform):
    stack = np.stack([PARAMS, 2 * PARAMS])
    assert_allclose(transform.to_stored(stack), [transform.to_stored(params) for params in stack])


def test_frozen_features_and_an_unfitted_intercept_are_not_free():
    transform = ParameterTransform(np.zeros(3), SCALE, np.array([False, True, False]), fit_intercept=False)
    assert_array_equal(transform.free_mask, [True, False, True, False])
    assert_allclose(transform.inverse_scale, [2, 0, 1 / 3, 0])
