"""`AdditiveRegressor` and `AdditiveClassifier` follow scikit-learn's conventions, and fit what `schuss.train` does."""

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import cross_val_score
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, parametrize_with_checks

import schuss
from schuss import AdditiveClassifier, AdditiveRegressor


def generate_frame(row_count=400):
    """Return a frame with a category and missing values, and a target that is not linear in its number."""
    rng = np.random.default_rng(0)
    age = rng.uniform(-3, 3, row_count)
    region = rng.choice(["north", "south", None], row_count)
    y = age**2 + 2 * (region == "south") + rng.normal(0, 0.3, row_count)
    age[:5] = np.nan
    return pd.DataFrame({"age": age, "region": pd.Categorical(region)}), y


@parametrize_with_checks([AdditiveClassifier(), AdditiveRegressor()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator_type", [AdditiveClassifier, AdditiveRegressor])
def test_feature_names_are_stored_and_checked(estimator_type):
    check_dataframe_column_names_consistency(estimator_type.__name__, estimator_type())


@pytest.mark.filterwarnings("ignore::schuss.DataWarning")
def test_parameters_are_options_of_train():
    X, y = generate_frame()
    options = {"monotonic": {"age": "increasing"}, "interactions": ["age:region"], "loss": "huber"}
    expected = schuss.train(X, y, model="additive", **options).predict(X)
    np.testing.assert_allclose(AdditiveRegressor(**options).fit(X, y).predict(X), expected)


def test_frame_with_categories_and_missing_values_is_cross_validated():
    X, y = generate_frame()
    assert cross_val_score(AdditiveRegressor(), X, y, cv=2).min() > 0.9
    assert cross_val_score(AdditiveClassifier(), X, np.where(y > 3, "NA", "low"), cv=2).min() > 0.9


@pytest.mark.filterwarnings("ignore::schuss.DataWarning")
@pytest.mark.parametrize(
    ("weight_type", "scale", "expected_type"),
    [("auto", 0.5, "precision"), ("auto", 100, "frequency"), ("precision", 1, "precision")],
)
def test_only_whole_weights_count_rows(weight_type, scale, expected_type):
    X, y = generate_frame()
    weight = scale * np.tile([1, 2], 200)
    expected = schuss.train(X, y, model="additive", interactions=None, weight=weight, weight_type=expected_type)
    estimator = AdditiveRegressor(interactions=None, weight_type=weight_type).fit(X, y, weight)
    np.testing.assert_allclose(estimator.predict(X), expected.predict(X))
