"""Coefficients without an estimate, reference levels, and the refusal of what has no valid error."""

import numpy as np
import pandas as pd
import pytest
from inference_data import FEATURES, generate_table, train_model
from numpy.testing import assert_allclose
from scipy import sparse

import schuss

TABLE = generate_table()


def get_table(model):
    return pd.DataFrame(model.get_coefficient_table()).set_index("feature")


def assert_same_estimates(table, expected):
    estimated = table[table.status == "estimated"]
    assert list(estimated.index) == list(expected.index)
    assert_allclose(estimated[["coefficient", "standard_error"]], expected[["coefficient", "standard_error"]], 1e-6)
    assert table[table.status != "estimated"].loc[:, "coefficient":"upper"].isna().all(axis=None)


@pytest.mark.parametrize("loss", ["mse", "poisson", "softmax"])
@pytest.mark.parametrize("kind", ["classical", "HC3", "clustered"])
def test_collinear_columns_are_named_and_removed(loss, kind):
    table = TABLE.assign(total=0.1 * TABLE.x - 3 * TABLE.year, coast=np.where(TABLE.region == "west", "sea", "land"))
    with pytest.warns(schuss.DataWarning, match="'total' is collinear with 'x', 'year'.*'coast=sea' is collinear"):
        model = train_model(table, loss, kind, features=[*FEATURES, "total", "coast"])
    expected = train_model(table, loss, kind)
    assert_same_estimates(get_table(model), get_table(expected))
    assert_allclose(model.predict_interval(table)["lower"], expected.predict_interval(table)["lower"], rtol=1e-6)
    assert np.isnan(model.predict_interval(table.assign(total=table.total + 5))["lower"]).all()
    assert "collinear" in model.summary()


def test_constant_columns_are_named():
    X = np.column_stack([np.zeros(400), TABLE.x, np.full(400, 0.1)])
    with pytest.warns(schuss.DataWarning, match=r"'x0' is 0 in every row.*'x2' is collinear with '\(intercept\)'"):
        model = schuss.train(X, TABLE.mse, covariance="HC1")
    assert list(get_table(model).status) == ["estimated", "collinear", "estimated", "collinear"]


def test_collinear_column_is_found_among_ill_conditioned_ones():
    X = np.vander(TABLE.exposure + 5, 6, increasing=True)[:, 1:]
    with pytest.warns(schuss.DataWarning, match="'x5' is collinear"):
        model = schuss.train(np.column_stack([X, X[:, 0] + X[:, 2]]), TABLE.mse, covariance="HC1")
    assert_same_estimates(get_table(model), get_table(schuss.train(X, TABLE.mse, covariance="HC1")))


@pytest.mark.parametrize(("loss", "value"), [("poisson", 0), ("tweedie", 0), ("log_loss", 1), ("softmax", "b")])
def test_separated_level_is_infinite_and_others_match_remaining_rows(loss, value):
    is_west = TABLE.region == "west"
    table = TABLE.assign(**{loss: TABLE[loss].mask(is_west, value)})
    with pytest.warns(schuss.ConvergenceWarning, match="region=west"):
        model = train_model(table, loss, "HC0")
    assert set(get_table(model).query("status == 'infinite'").index) == {"region=west"}
    assert_same_estimates(get_table(model), get_table(train_model(table[~is_west], loss, "HC0")))
    assert np.isnan(model.predict_interval(table)["lower"]).reshape(400, -1).any(axis=1).tolist() == is_west.tolist()
    assert np.isnan(model.get_wald_table()["p_value"]).tolist() == [False, False, True]
    assert not model.converged


def test_separated_reference_level_makes_all_its_contrasts_infinite():
    table = TABLE.assign(poisson=TABLE.poisson.mask(TABLE.region == "north", 0))
    with pytest.warns(schuss.ConvergenceWarning):
        model = train_model(table, "poisson", "classical")
    assert list(get_table(model).query("status == 'estimated'").index) == ["x", "year"]


def test_complete_separation_leaves_no_estimate():
    with pytest.warns(schuss.ConvergenceWarning):
        model = train_model(TABLE.assign(log_loss=TABLE.x > 0.2), "log_loss", "HC3")
    assert set(get_table(model).status) == {"infinite"}
    assert np.isnan(model.predict_interval(TABLE)["upper"]).all()
    assert "infinite" in model.summary()


def test_reference_is_the_level_of_max_weight():
    table = TABLE.assign(precision=np.where(TABLE.region == "west", 9.0, 1.0))
    model = train_model(table, "poisson", "HC1", weight="precision", exposure="exposure", reference_levels=None)
    levels = get_table(model).filter(like="region=", axis=0).rename(lambda name: name.removeprefix("region="))
    assert set(levels.index) == {"north", "south", "east", "centre"}
    assert model.coef[model.feature_names.index("region=west")] == model.alpha == 0
    assert_allclose(levels.rows, table.region.value_counts()[levels.index])
    assert_allclose(levels.exposure, table.groupby("region").exposure.sum()[levels.index])


@pytest.mark.parametrize("loss", ["poisson", "softmax"])
def test_solver_keeps_reference_levels_at_zero(loss):
    coefficients = []
    train_model(TABLE, loss, "HC1", callback=lambda record: coefficients.append(np.atleast_2d(record["coef"])))
    index = train_model(TABLE, loss, "HC1").feature_names.index("region=north")
    assert coefficients[-1].any()
    assert not coefficients[-1][:, index].any()


def test_estimates_do_not_depend_on_the_solver_converging():
    model = train_model(TABLE, "gamma", "HC1", epochs=1)
    assert model.converged
    assert model.gap < 1e-12
    assert_same_estimates(get_table(model), get_table(train_model(TABLE, "gamma", "HC1")))


def test_reference_level_changes_no_prediction_or_test():
    north = train_model(TABLE, "gamma", "HC1")
    east = train_model(TABLE, "gamma", "HC1", reference_levels={"region": "East"})
    new_rows = TABLE.assign(region=TABLE.region.replace("west", "unseen"))
    assert "region=east" not in get_table(east).index
    with pytest.warns(schuss.DataWarning):
        assert_allclose(*(pd.DataFrame(model.predict_interval(new_rows)) for model in (north, east)), rtol=1e-6)
    assert_allclose(north.get_wald_table()["statistic"], east.get_wald_table()["statistic"], rtol=1e-6)


def test_groups_are_not_a_feature_unless_listed():
    table = TABLE[["x", "firm", "mse"]]
    assert schuss.train(table, "mse", groups="firm").feature_names == ["x"]
    assert schuss.train(table, "mse", groups=table.firm).feature_names == ["x"]
    model = schuss.train(table, "mse", groups="firm", features=["x", "firm"], covariance="clustered")
    assert len(model.feature_names) == 41
    assert np.isnan(model.get_wald_table()["p_value"]).tolist() == [False, True]


def test_rows_of_leverage_one_are_reported():
    table = TABLE.assign(region=TABLE.region.mask(TABLE.index == 0, "island"))
    model = train_model(table, "mse", "HC3")
    assert "leverage 1" in model.summary()
    assert_allclose(
        get_table(model).standard_error["x"], get_table(train_model(table[1:], "mse", "HC3")).standard_error["x"]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l1_ratio": 0.5}, "L1 penalty"),
        ({"loss": "quantile"}, "loss 'quantile'"),
        ({"loss": "huber"}, "loss 'huber'"),
        ({"loss": "hinge"}, "loss 'hinge'"),
        ({"monotonic": {"x": "increasing"}}, "sign bounds"),
        ({"optimizer": "adam"}, "exact optimum"),
        ({"validation": 0.2, "patience": 2}, "stops early"),
        ({"model": "mlp"}, "mlp"),
        ({"class_weight": "balanced"}, "class_weight"),
        ({"covariance": "clustered"}, "needs `groups`"),
        ({"covariance": "hc1"}, "Did you mean 'HC1'"),
        ({"covariance": None, "reference_levels": {"region": "east"}}, "needs `covariance`"),
        ({"reference_levels": {"x": 1}}, "not a category"),
        ({"reference_levels": {"region": "nort"}}, "no training row has.*north"),
    ],
)
def test_invalid_options_are_refused_by_name(options, message):
    with pytest.raises(schuss.OptionError, match=message):
        schuss.train(TABLE, "log_loss", features=FEATURES, **{"covariance": "classical"} | options)


def test_too_many_coefficients_are_refused():
    with pytest.raises(schuss.OptionError, match="limited to 5,000 coefficients"):
        schuss.train(sparse.eye_array(400, 6000, format="csr"), TABLE.mse, covariance="HC1")
    with pytest.raises(schuss.ResourceError, match=r"301 coefficients.*budget is 2.0 MB"):
        schuss.train(sparse.eye_array(400, 300, format="csr"), TABLE.mse, covariance="HC1", memory="2MB")


def test_insufficient_data_is_refused():
    with pytest.raises(schuss.DataError, match="more observations than coefficients"):
        schuss.train([[1.0], [2.0]], [1.5, 2.7], loss="mse", covariance="classical")
    with pytest.raises(schuss.DataError, match="at least 2 groups"):
        train_model(TABLE.assign(firm="one"), "mse", "clustered")
    with pytest.raises(schuss.DataError, match="missing value in row 7"):
        train_model(TABLE.assign(firm=TABLE.firm.mask(TABLE.index == 7)), "mse", "clustered")


def test_update_discards_the_covariance():
    model = train_model(TABLE, "mse", "HC1")
    with pytest.raises(schuss.OptionError, match="An update cannot"):
        model.update(TABLE, covariance="HC1")
    with pytest.warns(schuss.DataWarning, match="standard errors"):
        model.update(TABLE)
    with pytest.raises(schuss.OptionError, match=r"predict_interval needs.*covariance"):
        model.predict_interval(TABLE)
