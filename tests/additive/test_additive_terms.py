"""The shapes that terms may take, and the options that choose them."""

import numpy as np
import pandas as pd
import pytest
from additive_data import add_text, get_pair_labels, make_table

import schuss

pytestmark = pytest.mark.filterwarnings("ignore::schuss.DataWarning", "error::schuss.ConvergenceWarning")

TABLE, SCORE, _ = make_table(2000)
TARGET = SCORE + np.random.default_rng(5).normal(size=len(SCORE))


def score_grid(model, column, values, row_count=60):
    """Return the scores of some rows, with shape (values, rows), as ``column`` takes each of ``values``."""
    rows = make_table(row_count, seed=2)[0]
    grid = pd.concat([rows.assign(**{column: value}) for value in values])
    return model.decision_function(grid).reshape(len(values), row_count)


def test_curves_are_level_outside_the_training_range():
    model = schuss.train(TABLE, TARGET, model="additive")
    scores = score_grid(model, "u", [-1e9, TABLE.u.min(), TABLE.u.max(), 1e9])
    np.testing.assert_array_equal(scores[[0, 3]], scores[[1, 2]])
    assert np.abs(scores[1] - scores[2]).mean() > 1


def test_curve_follows_the_tails():
    rng = np.random.default_rng(0)
    x, new_x = rng.normal(size=(2, 2000, 1))
    model = schuss.train(x, 2 * np.sin(2 * x[:, 0]) + rng.normal(0, 0.2, len(x)), model="additive")
    assert np.std(model.predict(new_x) - 2 * np.sin(2 * new_x[:, 0])) < 0.1


def test_linear_features_are_lines_that_continue():
    model = schuss.train(TABLE, TARGET, model="additive", linear_features=["u", "v"], interactions=["u:v"])
    slopes = np.diff(score_grid(model, "u", [-20, -10, 0, 10, 20]), axis=0) / 10
    np.testing.assert_allclose(slopes, slopes[[0] * 4], atol=1e-9)
    assert np.polyfit(make_table(60, seed=2)[0].v, slopes[0], 1)[0] == pytest.approx(0.7, abs=0.06)


@pytest.mark.parametrize("interactions", [None, "auto", ["x:kind", "x:gaps", "x:z"]])
@pytest.mark.parametrize("loss", ["mse", "log_loss"])
def test_monotonic_holds_for_every_row(interactions, loss):
    monotonic = {"x": "increasing", "z": "decreasing", "gaps": "decreasing"}
    target = TARGET - 2 * TABLE.z.to_numpy()
    model = schuss.train(
        TABLE,
        target > 0 if loss == "log_loss" else target,
        model="additive",
        monotonic=monotonic,
        interactions=interactions,
    )
    assert model.converged
    grid = np.linspace(-5, 5, 101)
    steps = {column: np.diff(score_grid(model, column, grid), axis=0) for column in monotonic}
    assert steps["x"].min() > -1e-12
    assert max(steps["z"].max(), steps["gaps"].max()) < 1e-12
    assert steps["x"].sum(axis=0).mean() > 0.5 > -3 > steps["z"].sum(axis=0).mean()
    if interactions:
        assert "x:kind" in get_pair_labels(model)


def test_named_pairs_are_fitted_and_auto_adds_to_them():
    assert get_pair_labels(schuss.train(TABLE, TARGET, model="additive", interactions=None)) == []
    named = schuss.train(TABLE, TARGET, model="additive", interactions=["z:count"])
    assert get_pair_labels(named) == ["z:count"]
    assert not named.fit.additive.has_selected_pairs
    both = schuss.train(TABLE, TARGET, model="additive", interactions=["v:u", "auto"])
    assert get_pair_labels(both)[:2] == ["v:u", "x:kind"]
    assert "u:v" not in get_pair_labels(both)


def test_named_pairs_of_a_linear_model_are_products():
    table = TABLE[["u", "v", "kind"]]
    model = schuss.train(table, TARGET, interactions=["u:v", "u:kind"], alpha=0)
    indicators = pd.get_dummies(table.kind).to_numpy(float)
    X = np.column_stack([table.v, table.u * table.v, indicators, indicators * table[["u"]].to_numpy()])
    np.testing.assert_allclose(model.predict(table), X @ np.linalg.lstsq(X, TARGET)[0], atol=1e-5)


def test_every_level_of_a_large_category_gets_a_shrunken_effect():
    rng = np.random.default_rng(0)
    effects = rng.normal(size=1500)
    codes = rng.integers(0, len(effects), 6000)
    target = effects[codes] + rng.normal(size=len(codes))
    table = pd.DataFrame({"shop": [f"s{code}" for code in codes]})
    model = schuss.train(table, target, model="additive", categorical=["shop"])
    counts = np.bincount(codes)[codes]
    best_linear_prediction = np.bincount(codes, target)[codes] / (counts + 1)
    assert np.std(model.predict(table) - best_linear_prediction) < 0.03


def test_text_and_dates():
    rng = np.random.default_rng(0)
    days = rng.integers(0, 1000, len(TABLE))
    table = add_text(TABLE, rng).assign(day=pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"))
    added = table.note.str.contains("good").to_numpy() + np.abs(days / 250 - 2)
    model = schuss.train(table, TARGET + added, model="additive")
    assert np.std(model.predict(table) - SCORE - added) < 0.4


@pytest.mark.parametrize("row_count", [2, 5, 30])
def test_few_rows(row_count):
    model = schuss.train(TABLE[:row_count], TARGET[:row_count], model="additive", loss="mse")
    assert model.converged
    assert np.abs(model.predict(TABLE)).max() <= 2 * np.abs(TARGET[:row_count]).max()


def test_constant_and_exact_targets():
    X = TABLE[["x", "z"]].to_numpy()
    np.testing.assert_allclose(schuss.train(X, np.full(len(X), 3.0), model="additive", loss="mse").predict(X), 3)
    np.testing.assert_allclose(schuss.train(X, X @ [2, -1], model="additive").predict(X), X @ [2, -1], atol=0.02)


@pytest.mark.parametrize("factor", [1e-30, 1e30])
def test_units_do_not_matter(factor):
    expected = schuss.train(TABLE, TARGET, model="additive", interactions=["u:v"]).predict(TABLE)
    table = TABLE.assign(u=TABLE.u * factor, x=TABLE.x + 1e6)
    model = schuss.train(table, TARGET * factor, model="additive", loss="mse", interactions=["u:v"])
    np.testing.assert_allclose(model.predict(table) / factor, expected, atol=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": 0.1}, "does not support `alpha=0.1"),
        ({"alpha": "cv"}, "estimated from the data"),
        ({"optimizer": "adam"}, "Newton"),
        ({"device": "cuda"}, "CPU only"),
        ({"loss": "perceptron"}, "perceptron"),
        ({"interactions": ["x:kinds"]}, "'kinds', which is not a feature"),
        ({"interactions": ["x:x"]}, "two different columns"),
        ({"monotonic": {"kind": "increasing"}}, "no order"),
        ({"linear_features": ["kind"]}, "not read as numbers"),
        ({"model": "linear", "linear_features": ["x"]}, "needs `model='additive'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(schuss.OptionError, match=message):
        schuss.train(TABLE, TARGET, **{"model": "additive"} | options)
