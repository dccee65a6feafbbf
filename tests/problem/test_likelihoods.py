"""Proportions, the negative binomial and ``target_transform``, against statsmodels and equivalent plain fits."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn import metrics

import schuss

RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 3))
SCORES = X @ [0.6, -0.4, 0.2]
TRIALS = RNG.integers(1, 12, len(X))
SUCCESSES = RNG.binomial(TRIALS, expit(SCORES - 0.5))
EXPOSURES = RNG.uniform(0.5, 3, len(X))
COUNTS = RNG.poisson(EXPOSURES * np.exp(SCORES) * RNG.gamma(2, 0.5, len(X)))
AMOUNTS = np.exp(3 + SCORES + RNG.normal(0, 0.4, len(X)))


def stack_parameters(model):
    return np.append(model.intercept, model.coef)


def make_table(**columns):
    return pd.DataFrame(X, columns=["a", "b", "c"]).assign(**columns)


def test_proportions_match_statsmodels():
    proportions = SUCCESSES / TRIALS
    model = schuss.train(X, proportions, loss="log_loss", weight=TRIALS, alpha=0)
    expected = sm.GLM(np.c_[SUCCESSES, TRIALS - SUCCESSES], sm.add_constant(X), sm.families.Binomial()).fit(tol=1e-12)
    assert_allclose(stack_parameters(model), expected.params, rtol=1e-7)
    assert_allclose(model.predict(X), expected.mu, rtol=1e-7)
    assert_allclose(model.predict_proba(X), np.c_[1 - expected.mu, expected.mu], rtol=1e-7)
    results = model.evaluate(X, proportions, weight=TRIALS)
    assert results["deviance"] * TRIALS.sum() == pytest.approx(expected.deviance, rel=1e-8)
    assert results["null_deviance"] * TRIALS.sum() == pytest.approx(expected.null_deviance, rel=1e-8)


def test_proportions_in_a_file_equal_one_row_for_each_trial(command, tmp_path):
    make_table(rate=SUCCESSES / TRIALS, trials=TRIALS).to_csv(tmp_path / "rates.csv", index=False)
    result = command("train", "rates.csv", "-t", "rate", "--loss", "log_loss", "--weight", "trials", "-o", "m.schuss")
    assert "taken as a proportion" in result.stdout
    rows = np.r_[X.repeat(SUCCESSES, axis=0), X.repeat(TRIALS - SUCCESSES, axis=0)]
    expected = schuss.train(rows, np.arange(len(rows)) < SUCCESSES.sum())
    assert_allclose(stack_parameters(schuss.load(tmp_path / "m.schuss")), stack_parameters(expected), rtol=1e-6)


@pytest.mark.parametrize("level_proportion", [0.0, 1.0])
def test_level_with_an_extreme_proportion_is_named(level_proportion):
    is_rare = np.arange(len(X)) < 20
    table = make_table(kind=np.where(is_rare, "rare", "usual"), rate=np.where(is_rare, level_proportion, expit(SCORES)))
    with pytest.warns(schuss.ConvergenceWarning, match="no finite estimate for 'kind=rare'"):
        schuss.train(table, "rate", loss="log_loss", alpha=0)


def test_invalid_proportions_raise_data_error():
    with pytest.raises(schuss.DataError, match="'hinge' is one for classes"):
        schuss.train(X, expit(SCORES), loss="hinge")
    with pytest.raises(schuss.DataError, match="continuous"):
        schuss.train(X, 2 * expit(SCORES), loss="log_loss")
    with pytest.raises(schuss.DataError, match="proportions from 0 to 1"):
        schuss.train(X, expit(SCORES), loss="log_loss").update(X, SUCCESSES)


def test_negative_binomial_matches_statsmodels(tmp_path):
    schuss.train(X, COUNTS, loss="negative_binomial", exposure=EXPOSURES, alpha=0).save(tmp_path / "model")
    model = schuss.load(tmp_path / "model")
    expected = sm.NegativeBinomial(COUNTS, sm.add_constant(X), exposure=EXPOSURES).fit(method="newton", disp=False)
    assert model.converged
    assert_allclose([*stack_parameters(model), model.dispersion], expected.params, rtol=1e-6)
    assert f"dispersion {model.dispersion:.4g} (estimated)" in model.summary()
    dispersion = model.dispersion
    assert model.update(X, COUNTS, exposure=EXPOSURES).dispersion == dispersion


def test_negative_binomial_with_a_given_dispersion_matches_the_glm():
    model = schuss.train(X, COUNTS, loss="negative_binomial", dispersion=0.3, alpha=0)
    expected = sm.GLM(COUNTS, sm.add_constant(X), sm.families.NegativeBinomial(alpha=0.3)).fit(tol=1e-13)
    assert_allclose(stack_parameters(model), expected.params, rtol=1e-6)
    assert model.evaluate(X, COUNTS)["deviance"] * len(X) == pytest.approx(expected.deviance, rel=1e-8)
    with pytest.raises(schuss.OptionError, match="belongs to: negative_binomial"):
        schuss.train(X, COUNTS, loss="poisson", dispersion=0.3)


def test_negative_binomial_weights_equal_repeated_rows():
    weighted = schuss.train(X, COUNTS, loss="negative_binomial", weight=TRIALS)
    repeated = schuss.train(X.repeat(TRIALS, axis=0), COUNTS.repeat(TRIALS), loss="negative_binomial")
    assert weighted.dispersion == pytest.approx(repeated.dispersion, rel=1e-5)


def test_negative_binomial_of_underdispersed_counts_is_poisson():
    counts = np.round(np.exp(1 + SCORES))
    model = schuss.train(X, counts, loss="negative_binomial")
    assert model.converged
    assert model.dispersion < 1e-6
    assert_allclose(model.coef, schuss.train(X, counts, loss="poisson").coef, rtol=1e-5)


@pytest.mark.parametrize("loss", ["mse", "quantile"])
@pytest.mark.parametrize(("name", "function", "inverse"), [("log", np.log, np.exp), ("log1p", np.log1p, np.expm1)])
def test_target_transform_equals_a_transformed_target(tmp_path, loss, name, function, inverse):
    schuss.train(make_table(y=AMOUNTS)[:400], "y", loss=loss, target_transform=name).save(tmp_path / "model")
    model = schuss.load(tmp_path / "model")
    expected = schuss.train(make_table(y=function(AMOUNTS))[:400], "y", loss=loss)
    predictions = inverse(expected.predict(make_table()))
    assert_allclose(model.predict(make_table()), predictions, rtol=1e-9)
    results = model.evaluate(make_table(y=AMOUNTS))
    assert results["rmse"] == pytest.approx(metrics.root_mean_squared_error(AMOUNTS, predictions))
    assert results["rmsle"] == pytest.approx(metrics.root_mean_squared_log_error(AMOUNTS, predictions))
    if loss == "quantile":
        assert results["pinball"] == pytest.approx(metrics.mean_pinball_loss(AMOUNTS, predictions))
    model.update(make_table(y=AMOUNTS)[400:])
    expected.update(make_table(y=function(AMOUNTS))[400:])
    assert_allclose(stack_parameters(model), stack_parameters(expected), rtol=1e-9)


def test_validation_metrics_are_in_the_units_of_the_target():
    model = schuss.train(X[:400], AMOUNTS[:400], target_transform="log", validation=(X[400:], AMOUNTS[400:]))
    errors = model.predict(X[400:]) - AMOUNTS[400:]
    assert model.validation_metrics["mae"] == pytest.approx(np.abs(errors).mean())
    assert "on the log scale" in model.summary()


def test_invalid_target_transform_is_refused():
    with pytest.raises(schuss.DataError, match=r"above 0, but one is 0\. Use .*log1p"):
        schuss.train(X, COUNTS, target_transform="log")
    with pytest.raises(schuss.DataError, match="above -1, but one is -1"):
        schuss.train(X, COUNTS, target_transform="log1p").update(X, COUNTS - 1)
    for loss in ("poisson", "log_loss"):
        with pytest.raises(schuss.OptionError, match=f"identity link.*not '{loss}'"):
            schuss.train(X, COUNTS > 0, loss=loss, target_transform="log1p")


@pytest.mark.parametrize(("option", "value"), [("loss", "negative_binomial"), ("target_transform", "log1p")])
def test_streamed_command_equals_the_fit_in_memory(command, tmp_path, option, value):
    table = pd.concat([make_table(y=COUNTS)] * 25)
    table.to_csv(tmp_path / "rows.csv", index=False)
    flags = f"--{option.replace('_', '-')}", value, "--unpenalized", "a", "--monotonic", "b=increasing"
    result = command("train", "rows.csv", "-t", "y", "--alpha", "0.1", "--memory", "1MB", "-o", "m.schuss", *flags)
    assert result.returncode == 0
    streamed = schuss.load(tmp_path / "m.schuss")
    expected = schuss.train(table, "y", alpha=0.1, unpenalized=["a"], monotonic={"b": "increasing"}, **{option: value})
    assert (streamed.solver, expected.solver) == ("stochastic Newton", "exact Newton")
    assert streamed.coef[1] == 0
    assert_allclose(stack_parameters(streamed), stack_parameters(expected), atol=1e-3)
