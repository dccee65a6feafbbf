"""Contributions, importance, the design matrix and term plots agree with the model's predictions."""

import io

import numpy as np
import pandas as pd
import pytest
from model_data import VALUES, X
from policy_data import COLUMNS, FAMILIES, NEW_POLICIES, OPTIONS_BY_TARGET, PAIRS, POLICIES, train_model
from scipy import sparse, stats

import schuss

pytestmark = pytest.mark.filterwarnings("ignore::schuss.DataWarning")

for_each_family = pytest.mark.parametrize("family", FAMILIES)
for_each_target = pytest.mark.parametrize("target", OPTIONS_BY_TARGET)


def get_term_column(model, column):
    table = model.get_term_table()
    return dict(zip(table["term"], table[column], strict=True))


@for_each_family
@for_each_target
def test_contributions_sum_to_scores(family, target):
    model = train_model(family, target)
    contributions = model.explain_predictions(NEW_POLICIES)
    assert list(contributions) == ["(intercept)", *COLUMNS, *PAIRS] + ["(offset)"] * (target == "claims")
    np.testing.assert_allclose(sum(contributions.values()), model.decision_function(NEW_POLICIES), atol=1e-10)


@for_each_family
def test_contribution_depends_only_on_its_columns(family):
    model = train_model(family, "cost")
    before = model.explain_predictions(NEW_POLICIES)
    after = model.explain_predictions(NEW_POLICIES.assign(region="east"))
    changed = [name for name in before if not np.array_equal(before[name], after[name])]
    assert changed == ["region", "age:region", "region:garaged"]


@for_each_family
@for_each_target
def test_importance_is_deviation_of_centered_contribution(family, target):
    model = train_model(family, target)
    contributions = model.explain_predictions(POLICIES)
    weight = POLICIES["weight"] if target == "cost" else None
    importance = get_term_column(model, "importance")
    assert list(importance.values()) == sorted(importance.values(), reverse=True)
    for name in [*COLUMNS, *PAIRS]:
        np.testing.assert_allclose(np.average(contributions[name], 0, weight), 0, atol=1e-6)
        mean_square = np.average(contributions[name] ** 2, 0, weight).mean()
        assert importance[name] == pytest.approx(np.sqrt(mean_square), rel=1e-4, abs=1e-8), name


def test_uncentered_contribution_is_coefficient_times_value():
    model = schuss.train(X, VALUES)
    for rows in (X, sparse.csr_array(X)):
        contributions = model.explain_predictions(rows, center=False)
        assert (contributions.pop("(intercept)") == model.intercept).all()
        np.testing.assert_allclose(np.column_stack(list(contributions.values())), X * model.coef)


def test_explanation_of_very_wide_rows_is_refused():
    rows = sparse.random_array((40, 30_000), density=0.001, rng=0, format="csr")
    with pytest.raises(schuss.OptionError, match="up to 20,000 columns, but the model has 30,000"):
        schuss.train(rows, VALUES[:40], optimizer="sgd", epochs=1).explain_predictions(rows)


def test_colliding_names_stay_distinct():
    table = {"a": X[:, 0], "b": X[:, 1], "a:b": X[:, 2], "(intercept)": X[:, 0] ** 2}
    model = schuss.train(table, VALUES, interactions=[("a", "b")])
    contributions = model.explain_predictions(table)
    assert list(contributions) == ["(intercept)", "a", "b", "a:b", "(intercept)_", "a:b_"]
    np.testing.assert_allclose(sum(contributions.values()), model.predict(table))


@for_each_family
def test_date_is_one_term_whose_parts_may_cancel(family):
    rng = np.random.default_rng(0)
    days = rng.integers(365, size=2000)
    table = {"day": np.datetime64("2024-01-01") + days, "y": days % 30.5 / 10 + rng.normal(0, 0.1, 2000)}
    model = schuss.train(table, "y", model=family, interactions=None)
    (importance,) = model.get_term_table()["importance"]
    assert importance == pytest.approx(model.explain_predictions(table)["day"].std(), rel=0.15)
    assert [ax.get_title().split()[0] for ax in model.plot_terms().axes] == ["day", "day:month", "day:weekday"]


def test_edf_of_many_columns_is_near_trace_of_hat_matrix():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 400))
    model = schuss.train(X, rng.normal(size=100), loss="squared_error", alpha=2.0, standardize=False)
    eigenvalues = np.linalg.svdvals(X - X.mean(axis=0)) ** 2 / 100
    assert model.get_term_table()["edf"].sum() == pytest.approx((eigenvalues / (eigenvalues + 2)).sum(), rel=0.03)


@pytest.mark.parametrize("alpha", [0, 0.05])
def test_edf_of_one_category_is_trace_of_hat_matrix(alpha):
    model = schuss.train(POLICIES, "cost", features=["region"], alpha=alpha, loss="squared_error")
    design = np.c_[np.ones(len(POLICIES)), pd.get_dummies(POLICIES["region"])]
    gram = design.T @ design / len(design)
    expected = np.trace(np.linalg.pinv(gram + alpha * np.diag([0, 1, 1, 1, 1])) @ gram) - 1
    assert get_term_column(model, "edf") == {"region": pytest.approx(expected, rel=1e-3)}


@for_each_family
@for_each_target
def test_design_matrix_reproduces_scores(family, target):
    model = train_model(family, target)
    design = model.transform(NEW_POLICIES[COLUMNS])
    assert design.shape == (len(NEW_POLICIES), len(model.feature_names))
    offset = np.log(NEW_POLICIES["exposure"].to_numpy()) if target == "claims" else 0
    scores = design @ model.coef.T + model.intercept + offset
    np.testing.assert_allclose(scores, model.decision_function(NEW_POLICIES), atol=1e-10)


def test_summary_does_not_rank_rare_level_first():
    table = POLICIES.assign(roof=["thatch"] + ["tile", "slate"] * 749 + ["tile"])
    table.loc[0, "cost"] += 3
    model = schuss.train(table, "cost", features=[*COLUMNS, "roof"], alpha=1e-6)
    assert model.feature_names[np.abs(model.fit.effects).argmax()] == "roof=thatch"
    terms, features = model.summary(top=2).split("\n\n")[-2:]
    assert terms.splitlines()[1].split()[0] == "age"
    assert "roof" not in terms + features


@for_each_family
def test_plotted_effects_are_contributions(family):
    model = train_model(family, "cost")
    curve_axes, level_axes, pair_axes = model.plot_terms(["age", "region", "region:garaged"]).axes
    row = NEW_POLICIES.iloc[[10]]

    def explain_values(name, **columns):
        rows = pd.DataFrame(columns).merge(row.drop(columns=list(columns)), how="cross")
        return model.explain_predictions(rows)[name]

    ages, effects = curve_axes.lines[0].get_data()
    np.testing.assert_allclose(effects, explain_values("age", age=ages), atol=1e-10)
    levels = [label.get_text() for label in level_axes.get_yticklabels()]
    np.testing.assert_allclose(level_axes.lines[0].get_xdata(), explain_values("region", region=levels), atol=1e-10)
    levels = [label.get_text() for label in pair_axes.get_xticklabels()]
    expected = explain_values("region:garaged", region=levels * 2, garaged=np.repeat([False, True], 4))
    np.testing.assert_allclose(pair_axes.images[0].get_array().ravel(), expected, atol=1e-10)


@for_each_family
def test_loaded_multiclass_model_plots_every_term(family, tmp_path):
    train_model(family, "tier").save(tmp_path / "model")
    model = schuss.load(tmp_path / "model")
    titles = [ax.get_title().split()[0] for ax in model.plot_terms().axes]
    assert titles == model.get_term_table()["term"].tolist()
    with pytest.raises(schuss.OptionError, match=r"no term 'regoin'\. Did you mean 'region'"):
        model.plot_terms("regoin")


@pytest.mark.parametrize("target", ["claims", "tier"])
def test_predict_command_writes_contributions(command, tmp_path, target):
    model = train_model("linear", target)
    model.save(tmp_path / "model")
    result = command("predict", "model", "-", "--explain", "--keep", "age", stdin=NEW_POLICIES.to_csv(index=False))
    output = pd.read_csv(io.StringIO(result.stdout))
    assert list(output)[:2] == ["actual(age)", target]
    expected = np.column_stack(list(model.explain_predictions(NEW_POLICIES).values()))
    np.testing.assert_allclose(output.iloc[:, 2:], expected, atol=1e-12)
    assert ("age(low)" if target == "tier" else "(offset)") in output


def test_level_with_infinite_estimate_is_neither_ranked_nor_plotted():
    rows = POLICIES.assign(claims=POLICIES["claims"].where(POLICIES["region"] != "west", 0))
    with pytest.warns(schuss.ConvergenceWarning):
        model = schuss.train(rows, "claims", features=["region"], loss="poisson", covariance="classical")
    rows = rows[rows["region"] != "west"]
    expected = np.log(rows.groupby("region")["claims"].transform("mean")).std(ddof=0)
    assert get_term_column(model, "importance") == {"region": pytest.approx(expected, rel=1e-4)}
    (ax,) = model.plot_terms().axes
    assert {label.get_text() for label in ax.get_yticklabels()} == {"north", "south", "east"}
    assert ax.get_ylabel() == "1 more: no finite estimate"


def test_band_of_additive_line_matches_least_squares():
    model = schuss.train(POLICIES, "cost", model="additive", features=["age"], linear_features=["age"])
    (ax,) = model.plot_terms().axes
    ages, effects = ax.lines[0].get_data()
    upper_limits = pd.DataFrame(ax.collections[0].get_paths()[0].vertices).groupby(0)[1].max()
    slope_error = stats.linregress(POLICIES["age"], POLICIES["cost"]).stderr
    np.testing.assert_allclose(upper_limits - effects, 1.96 * slope_error * abs(ages - POLICIES["age"].mean()), 0.02)


def test_additive_summary_has_terms_and_no_knots():
    model = train_model("additive", "cost")
    headline, *_ = model.summary().splitlines()
    assert headline == "Additive model of cost from 4 columns and 3 pairs, trained on 1,500 rows"
    _, *rows = model.summary().split("\n\n")[-1].splitlines()
    assert [row.split()[0] for row in rows] == model.get_term_table()["term"].tolist()


def test_additive_model_does_not_claim_mean_imputation():
    model = train_model("additive", "cost")
    assert "Missing values given an effect of their own: income" in model.summary()
    with pytest.warns(schuss.DataWarning, match="own effect if training had any.*1 in 'income'"):
        model.predict({"age": 40, "income": None, "region": "north", "garaged": True})
