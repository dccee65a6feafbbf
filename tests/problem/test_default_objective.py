"""The defaults of ``alpha``, ``epsilon``, ``tol`` and ``loss``, the null model, and coefficients with no estimate."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import expit
from sklearn.linear_model import QuantileRegressor

import schuss
from benchmarks.reference.objective import Objective
from benchmarks.reference.problems import generate_problem

pytestmark = pytest.mark.filterwarnings("error::schuss.ConvergenceWarning")

ROBUST_LOSSES = ["huber", "epsilon_insensitive", "quantile"]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def make_outlier_data(rng, outlier, row_count=500, outlier_count=5):
    X = rng.normal(size=(row_count, 2)).round(3)
    y = (100 + X @ [3, -2] + rng.normal(size=row_count)).round(3)
    y[:outlier_count] = outlier
    return X, y


def write_table(path, X, y):
    pd.DataFrame(X).add_prefix("x").assign(y=y).to_csv(path, index=False)
    return path


class TestAutomaticAlpha:
    def test_frequency_weights_equal_repeated_rows(self):
        table = pd.DataFrame({"dose": ["low", "low", "high", "high"], "y": [0, 1, 0, 1], "n": [9900, 100, 100, 9900]})
        model = schuss.train(table, "y", weight="n")
        repeated = schuss.train(table.loc[table.index.repeat(table.n)].drop(columns="n"), "y")
        assert_allclose(model.predict_proba(table)[:, 1], [0.01, 0.01, 0.99, 0.99], atol=5e-4)
        assert_allclose(model.predict_proba(table), repeated.predict_proba(table), atol=1e-5)

    def test_frequency_weights_count_toward_unpenalized_least_squares(self, rng):
        X = rng.normal(size=(5, 3))
        y = rng.normal(size=5)
        counts = np.arange(10, 15)
        repeated = schuss.train(X.repeat(counts, axis=0), y.repeat(counts))
        assert_allclose(schuss.train(X, y, weight=counts).coef, repeated.coef)

    def test_normalized_weights_do_not_strengthen_the_penalty(self, rng):
        X = rng.normal(size=(200, 2))
        y = rng.random(200) < 0.5
        assert schuss.train(X, y, weight=np.full(200, 1 / 200)).alpha == 1 / 200

    def test_rates_equal_counts_with_an_exposure(self, rng):
        X = rng.integers(2, size=(1000, 1))
        population = rng.integers(10**5, 10**6, 1000)
        cases = rng.poisson(population * 1e-4 * np.exp(X[:, 0]))
        counts = schuss.train(X, cases, exposure=population)
        assert counts.coef[0] == pytest.approx(1, abs=0.02)
        assert_allclose(schuss.train(X, cases / population, loss="poisson", weight=population).coef, counts.coef, 1e-5)
        for weight in (None, population / population.sum()):
            assert_allclose(schuss.train(X, cases / population, loss="poisson", weight=weight).coef, counts.coef, 0.02)

    def test_rare_counts_keep_a_penalty_of_one_row(self, rng):
        assert schuss.train(rng.normal(size=(500, 2)), rng.poisson(0.05, 500), loss="poisson").alpha == 1 / 500

    @pytest.mark.parametrize("options", [{"loss": "gamma"}, {"loss": "tweedie"}, {"loss": "tweedie", "power": 1.2}])
    def test_coefficients_do_not_depend_on_the_target_unit(self, rng, options):
        X = rng.normal(size=(100, 2))
        y = rng.gamma(2, np.exp(X @ [1, -0.5]))
        for unit in (1e-6, 1e6):
            assert_allclose(schuss.train(X, y * unit, **options).coef, schuss.train(X, y, **options).coef, rtol=1e-6)


class TestOutliers:
    @pytest.mark.parametrize("loss", ROBUST_LOSSES)
    @pytest.mark.parametrize("outlier", [1e4, 999_999_999, -9.97e36])
    def test_robust_losses_ignore_the_size_of_outliers(self, rng, loss, outlier):
        model = schuss.train(*make_outlier_data(rng, outlier), loss=loss)
        assert model.converged
        assert_allclose(model.coef, [3, -2], atol=0.2)

    @pytest.mark.parametrize("loss", ROBUST_LOSSES)
    @pytest.mark.parametrize("options", [{"alpha": 0}, {"alpha": "cv"}, {"standardize": False}, {"optimizer": "adam"}])
    def test_other_options_keep_the_fit_robust(self, rng, loss, options):
        assert_allclose(schuss.train(*make_outlier_data(rng, 1e9), loss=loss, **options).coef, [3, -2], atol=0.2)

    @pytest.mark.parametrize("loss", ROBUST_LOSSES)
    def test_streamed_rows_give_the_same_fit(self, rng, loss, tmp_path):
        path = write_table(tmp_path / "rows.csv", *make_outlier_data(rng, 1e12, 60_000, 6000))
        streamed, resident = (schuss.train(path, "y", loss=loss, memory=memory) for memory in ("1MB", None))
        assert_allclose(streamed.coef, [3, -2], atol=0.05)
        assert_allclose(streamed.coef, resident.coef, atol=0.05)
        assert streamed.fit.loss.get_parameters() == pytest.approx(resident.fit.loss.get_parameters())

    @pytest.mark.parametrize("loss", ROBUST_LOSSES)
    def test_estimator_ignores_outliers(self, rng, loss):
        assert_allclose(schuss.SGDRegressor(loss).fit(*make_outlier_data(rng, 1e9)).coef_, [3, -2], atol=0.2)

    def test_reported_loss_includes_the_outliers(self, rng):
        X, y = make_outlier_data(rng, 1e9)
        model = schuss.train(X, y, loss="quantile")
        assert model.fit.mean_loss == pytest.approx(np.abs(y - model.predict(X)).mean() / 2)

    def test_extreme_targets_that_features_explain_are_fitted(self, rng):
        X = np.exp(4 * rng.normal(size=(400, 1)))
        y = 3 * X[:, 0] + rng.normal(size=400)
        expected = QuantileRegressor(alpha=0).fit(X, y)
        assert_allclose(schuss.train(X, y, loss="quantile").predict(X), expected.predict(X), rtol=1e-3, atol=0.1)

    @pytest.mark.parametrize(("row_count", "shift"), [(500, 0), (12_001, 0), (12_001, -101)])
    def test_epsilon_is_a_tenth_of_the_robust_deviation(self, rng, row_count, shift):
        X, y = make_outlier_data(rng, 1e9, row_count)
        y += shift + rng.normal(size=row_count)
        model = schuss.train(X, y, loss="huber", standardize=False)
        assert model.fit.loss.epsilon == pytest.approx(stats.median_abs_deviation(y, scale="normal") / 10, rel=1e-5)

    def test_mostly_constant_target_has_a_positive_epsilon(self, rng):
        X = (rng.random((300, 1)) < 0.2) * 1.0
        model = schuss.train(X, X[:, 0] * rng.normal(50, 1, 300), loss="huber", alpha=0)
        assert model.coef[0] == pytest.approx(50, abs=1)


class TestDefaultTol:
    @pytest.mark.parametrize(
        ("loss", "family"),
        [("poisson", sm.families.Poisson()), ("log_loss", sm.families.Binomial()), ("mse", sm.families.Gaussian())],
    )
    @pytest.mark.parametrize("memory", [None, "1MB"])
    def test_coefficients_are_within_a_hundredth_of_a_standard_error(self, rng, loss, family, memory, tmp_path):
        X = np.c_[rng.normal(size=(60_000, 2)), rng.random((60_000, 3)) < [0.3, 0.03, 0.003]].round(3)
        y = rng.poisson(np.exp(X @ [0.3, -0.2, 0.5, 1, -1] - 2))
        y = np.minimum(y, 1) if loss == "log_loss" else y
        expected = sm.GLM(y, sm.add_constant(X), family).fit(tol=1e-12)
        data = (write_table(tmp_path / "rows.csv", X, y), "y") if memory else (X, y)
        model = schuss.train(*data, loss=loss, alpha=0, memory=memory)
        assert np.abs((np.r_[model.intercept, model.coef] - expected.params) / expected.bse).max() < 0.01

    def test_insurance_relativities_do_not_depend_on_the_seed(self, shared_data):
        table = pd.read_csv(shared_data / "fremtpl2" / "freMTPL2freq.csv.gz")[::4]
        features = table[["ClaimNb", "Exposure", "BonusMalus", "Area", "VehBrand", "Region"]].assign(
            age=pd.cut(table.DrivAge, [17, 21, 26, 31, 41, 51, 71, 101]).astype(str),
            density=np.log(table.Density),
        )
        first, second = (schuss.train(features, "ClaimNb", exposure="Exposure", alpha=0, seed=seed) for seed in (0, 1))
        assert_allclose(first.predict(features), second.predict(features), rtol=1e-4)

    @pytest.mark.parametrize("options", [{"tol": 1e-4}, {"l1_ratio": 0.5}, {"loss": "hinge"}])
    def test_other_fits_stop_at_the_base_tol(self, rng, options):
        X = rng.normal(size=(30_000, 4))
        model = schuss.train(X, rng.random(30_000) < expit(X[:, 0]), **options)
        assert "tol=0.0001" in model.stop_reason

    def test_problem_that_stalls_at_the_stricter_tol_is_solved_to_the_base_tol(self):
        X, y, options, _ = generate_problem(1982)
        with warnings.catch_warnings(action="ignore", category=schuss.ConvergenceWarning):
            assert schuss.train(X, y, **options).gap <= 1e-4

    def test_fit_converges_within_the_epochs_of_the_base_tol(self, rng):
        X = rng.normal(size=(100_000, 4))
        y = rng.random(100_000) < expit(X[:, 0])
        epochs = schuss.train(X, y, tol=1e-4).fit.epochs
        assert schuss.train(X, y, epochs=epochs).converged


class TestExposure:
    @pytest.mark.parametrize("max_claims", [1, 5])
    def test_automatic_loss_is_poisson(self, rng, max_claims, command, tmp_path):
        years = rng.uniform(0.1, 1, 600).round(2)
        claims = np.minimum(rng.poisson(years), max_claims)
        table = pd.DataFrame({"age": rng.integers(18, 80, 600), "years": years, "claims": claims})
        table.to_csv(tmp_path / "policies.csv", index=False)
        result = json.loads(command("train", "policies.csv", "--target", "claims", "--exposure", "years", "--json")[1])
        assert (result["loss"], result["classes"]) == ("poisson", None)
        assert schuss.train(table, "claims", exposure="years").predict(table).sum() == pytest.approx(claims.sum())

    def test_offset_or_explicit_log_loss_keeps_classification(self, rng):
        X = rng.normal(size=(100, 1))
        y = rng.integers(2, size=100)
        amounts = rng.uniform(0.1, 1, 100)
        assert schuss.train(X, y, offset=amounts).fit.loss_name == "log_loss"
        assert schuss.train(X, y, exposure=amounts, loss="log_loss").classes.tolist() == [0, 1]


class TestUnboundedCoefficients:
    @pytest.fixture
    def table(self, rng):
        x = rng.normal(size=300).round(3)
        return pd.DataFrame({"x": x, "z": (rng.random(300) < 0.1) * 1, "y": x + rng.logistic(size=300) > 0})

    @pytest.mark.parametrize("coding", ["indicator", "complement", "two values", "amount"])
    @pytest.mark.parametrize("options", [{}, {"tol": 1e-4}])
    def test_separating_column_is_named(self, rng, table, coding, options):
        z = table.z
        codings = {"indicator": z, "complement": 1 - z, "two values": z + 1, "amount": z * rng.uniform(1, 9, 300)}
        with pytest.warns(schuss.ConvergenceWarning, match="no finite estimate for 'z', since"):
            model = schuss.train(table.assign(z=codings[coding], y=table.y | (z == 1)), "y", alpha=0, **options)
        assert not model.converged

    @pytest.mark.parametrize("level_count", [4, 450])
    def test_level_with_only_zero_counts_is_named(self, rng, level_count):
        levels = np.arange(level_count * 20) % level_count
        counts = rng.poisson(3, len(levels)) * (levels != 2)
        table = pd.DataFrame({"town": [f"town {level}" for level in levels], "y": counts})
        with pytest.warns(schuss.ConvergenceWarning, match="no finite estimate for 'town=town 2', since"):
            schuss.train(table, "y", loss="poisson", alpha=0, categorical=["town"])

    def test_estimator_names_the_column_index(self, table):
        estimator = schuss.SGDClassifier("log_loss", penalty=None)
        with pytest.warns(schuss.ConvergenceWarning, match="no finite estimate for column 1"):
            estimator.fit(table[["x", "z"]], table.y | (table.z == 1))

    def test_large_finite_coefficients_do_not_warn(self, table):
        separated = table.assign(y=table.y | (table.z == 1))
        assert schuss.train(separated, "y").converged
        separated.loc[separated.z.idxmax(), "y"] = False
        assert schuss.train(separated, "y", alpha=0).converged
        separated.loc[separated.y.idxmax(), "x"] = 1e6
        assert schuss.train(separated, "y", alpha=0).converged


class TestNullModel:
    @pytest.mark.parametrize("row_count", [1000, 40_000])
    def test_noise_explains_nothing_of_a_quantile(self, rng, row_count):
        X = rng.normal(size=(row_count, 1))
        y = np.exp(1.5 * rng.normal(size=row_count))
        fit = schuss.train(X, y, loss="quantile", quantile=0.1).fit
        assert fit.explained == pytest.approx(0, abs=0.005)
        assert fit.null_intercept[0] == pytest.approx(np.quantile(y, 0.1), rel=0.1)

    @pytest.mark.parametrize(
        "loss", [*ROBUST_LOSSES, "squared_epsilon_insensitive", "mse", "gamma", "tweedie", "log_loss", "hinge"]
    )
    @pytest.mark.parametrize("has_offset", [False, True])
    def test_null_loss_is_that_of_the_best_constant(self, rng, loss, has_offset, tmp_path):
        X = rng.normal(size=(300, 1))
        y = rng.lognormal(size=300)
        y = (y > 3) * 1 if loss in ("log_loss", "hinge") else y
        options = {"loss": loss, "weight": rng.random(300), "offset": rng.normal(1, 1, 300) if has_offset else None}
        options |= {"epsilon": 0.2} if "epsilon" in loss or loss == "huber" else {}
        objective = Objective(X, y, **options)
        expected = optimize.minimize_scalar(lambda score: objective([0], [score]), tol=1e-10).fun
        schuss.train(X, y, **options).save(tmp_path / "model")
        assert schuss.load(tmp_path / "model").fit.null_loss == pytest.approx(expected, rel=1e-6)
