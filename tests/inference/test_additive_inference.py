"""An additive model's covariance against the formulas on dense matrices, and through each interface."""

import numpy as np
import pandas as pd
import pytest
from inference_data import FEATURES, KINDS, assert_same_statistics, generate_table
from numpy.testing import assert_allclose
from scipy import special

import schuss
from schuss import archive
from schuss.inference.additive import estimation
from schuss.inference.additive.term_tests import QuadraticForm, compute_test
from schuss.model.explanation.shapes import TermPanelBuilder, rank_groups

TABLE = generate_table()


def train_additive(table, target, covariance, **options):
    defaults = {"features": FEATURES, "groups": "firm", "interactions": ["x:region"]}
    loss = "log_loss" if target == "softmax" else target
    return schuss.train(table, target, loss=loss, model="additive", covariance=covariance, **defaults | options)


def build_dense_problem(model, table):
    """Return the rows in the solver's basis, and each parameter's prior precision, the intercept last."""
    additive = model.fit.additive
    design = model.transform(table) @ additive.basis.to_features(np.eye(additive.basis.parameter_count)).T
    objective = model.fit.objective_spec
    precisions = objective.penalty_factors / additive.dispersion / objective.target_transform.unit**2
    return np.column_stack([design, np.ones(len(table))]), np.append(precisions, 0.0)


def compute_score_errors(model, table):
    interval = model.predict_interval(table)
    degrees = model.inference.degrees_of_freedom
    if degrees is None:
        return np.log(interval["upper"] / interval["prediction"]) / special.ndtri(0.975)
    return (interval["upper"] - interval["prediction"]) / special.stdtrit(degrees, 0.975)


@pytest.mark.parametrize(("loss", "kind"), [*(("poisson", kind) for kind in KINDS), ("mse", "HC1"), ("gamma", "HC3")])
def test_intervals_match_dense_sandwich(loss, kind, monkeypatch):
    monkeypatch.setattr(estimation, "MIN_CORE_EDF", 0.0)
    exposure = "exposure" if loss == "poisson" else None
    model = train_additive(TABLE, loss, kind, weight="precision", exposure=exposure)
    design, precisions = build_dense_problem(model, TABLE)
    weight, means = TABLE.precision.to_numpy(), model.predict(TABLE)
    dispersion = model.inference.dispersion
    curvatures = weight * (means if loss == "poisson" else 1)
    penalty = np.diag(dispersion * precisions)
    bread = np.linalg.inv(design.T * curvatures @ design + penalty)
    residuals = weight * (TABLE[loss].to_numpy() - means) / (means if loss == "gamma" else 1)
    # The objective is stationary only under the right penalty.
    params = np.append(model.fit.state.params[0, :-1] * model.fit.objective_spec.target_transform.unit, 0.0)
    gradient = penalty @ params - design.T @ residuals
    assert gradient @ bread @ gradient < 0.01 * dispersion
    leverages = curvatures * np.einsum("ij,ij->i", design @ bread, design)
    scores = pd.DataFrame(design * (residuals / (1 - leverages) ** {"HC2": 0.5, "HC3": 1}.get(kind, 0))[:, None])
    sums = (scores.groupby(TABLE.firm).sum() if kind == "clustered" else scores).to_numpy()
    degrees = 400 - model.inference.parameter_count
    correction = {"HC1": 400 / degrees, "clustered": 40 / 39 * 399 / degrees}.get(kind, 1)
    covariance = bread @ (correction * sums.T @ sums + dispersion * penalty) @ bread
    covariance = dispersion * bread if kind == "classical" else covariance
    expected = np.sqrt(np.einsum("ij,ij->i", design @ covariance, design))
    assert_allclose(compute_score_errors(model, TABLE), expected, rtol=1e-4)
    assert model.inference.parameter_count >= leverages.sum() - 1e-3
    assert "Bayesian" in model.inference.label


def test_small_core_approximates_the_whole_covariance(monkeypatch):
    expected = compute_score_errors(train_additive(TABLE, "mse", "classical"), TABLE)
    monkeypatch.setattr(estimation, "CORE_SIZE_RANGE", (3, 3))
    model = train_additive(TABLE, "mse", "classical")
    assert_allclose(np.median(compute_score_errors(model, TABLE) / expected), 1, atol=0.25)
    assert "count as independent" in model.summary()


def test_unseen_level_has_a_wider_interval():
    model = train_additive(TABLE, "mse", "classical", interactions=None)
    with pytest.warns(schuss.DataWarning):
        errors = compute_score_errors(model, TABLE.assign(region="unseen"))
    assert (errors > compute_score_errors(model, TABLE)).all()


def test_terms_are_tested_and_selected_pairs_are_labelled():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.uniform(-1, 1, (300, 3)), columns=["a", "b", "noise"])
    table["y"] = np.cos(3 * table.a) + table.b + 2 * table.a * table.b + rng.normal(0, 0.3, 300)
    model = schuss.train(table, "y", model="additive", covariance="classical")
    p_values = pd.DataFrame(model.get_wald_table()).set_index("term").p_value
    assert p_values[["a", "b"]].max() < 1e-10
    assert p_values["noise"] > 0.05
    assert np.isnan(p_values["a:b"])
    assert "conditional on the selected pairs" in model.summary()
    named = schuss.train(table, "y", model="additive", covariance="classical", interactions=["a:b"])
    assert named.get_wald_table()["p_value"][-1] < 1e-10
    assert not named.inference.is_conditional


def test_three_moment_approximation_matches_simulation():
    weights = 0.9 / np.arange(1, 20) ** 2
    draws = np.random.default_rng(0).chisquare(1, (50_000, len(weights))) @ weights
    assert_allclose(compute_test(QuadraticForm(np.quantile(draws, 0.95), weights), None)[2], 0.05, atol=0.005)


@pytest.mark.parametrize("family", ["linear", "additive"])
@pytest.mark.parametrize("target", ["mse", "softmax"])
def test_plotted_intervals_follow_the_covariance(family, target):
    model = schuss.train(TABLE, target, features=["x", "region"], model=family, interactions=None, covariance="HC1")
    table = pd.DataFrame(model.get_coefficient_table())
    panels = TermPanelBuilder(model.encoder, model.fit, None).build_panels(rank_groups(model.encoder, model.fit))
    levels = next(panel.shape for panel in panels if panel.title.startswith("region"))
    covariance = model.get_covariance_matrix()
    assert_allclose(np.sqrt(covariance.diagonal()), table.standard_error)
    fractions = TABLE.region.value_counts(normalize=True).rename("region={}".format)
    weights = (table.feature == f"region={levels.labels[0]}") - table.feature.map(fractions).fillna(0)
    if target == "softmax":  # the last class: against the first, or under a penalty against the mean of all
        weights *= (table["class"] == "c") - (1 / 3 if family == "additive" else 0)
    critical_value = (table.upper - table.coefficient)[0] / table.standard_error[0]
    expected = critical_value * np.sqrt(weights @ covariance @ weights)
    assert_allclose(levels.estimates.half_widths[-1, 0], expected, rtol=1e-3)


@pytest.mark.parametrize("covariance", ["classical", None])
def test_band_of_a_removed_curve_is_that_of_the_mean(covariance):
    table = pd.DataFrame({"x": np.linspace(0, 1, 200), "y": np.tile([1.0, -2.0, -2.0, 1.0], 50)})
    model = schuss.train(table, "y", loss="mse", model="additive", covariance=covariance)
    [panel] = TermPanelBuilder(model.encoder, model.fit, None).build_panels(rank_groups(model.encoder, model.fit))
    assert_allclose(panel.shape.estimates.half_widths, 1.96 * table.y.sem(), rtol=0.05)


def test_streamed_covariance_is_close_to_the_in_memory_one(tmp_path):
    generate_table(30_000).drop(columns=["softmax", "gamma", "tweedie"]).to_csv(tmp_path / "rows.csv", index=False)
    streamed, expected = (
        train_additive(tmp_path / "rows.csv", "mse", "clustered", interactions=None, **options)
        for options in ({"memory": "2MB"}, {})
    )
    assert_allclose(compute_score_errors(streamed, TABLE), compute_score_errors(expected, TABLE), rtol=0.02)


def test_saved_model_keeps_its_covariance(tmp_path):
    path = tmp_path / "m.schuss"
    model = train_additive(TABLE, "softmax", "HC1")
    model.save(path)
    loaded = schuss.load(path)
    assert_same_statistics(loaded, model, rtol=1e-15)
    assert loaded.summary() == model.summary()
    assert_allclose(loaded.predict_interval(TABLE)["upper"], model.predict_interval(TABLE)["upper"], rtol=1e-12)
    record, arrays = archive.read_archive(path, "model")
    archive.write_archive(
        path, "model", record, arrays | {"inference.core.columns": arrays["inference.core.columns"] + 10**6}
    )
    with pytest.raises(schuss.ModelFileError, match=r"inference\.core\.columns"):
        schuss.load(path)


def test_reference_levels_are_refused():
    with pytest.raises(schuss.OptionError, match="terms are centered"):
        train_additive(TABLE, "mse", "HC1", reference_levels={"region": "east"})
