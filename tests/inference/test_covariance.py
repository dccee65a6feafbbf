"""Standard errors and fit statistics against statsmodels, R's sandwich, NIST, and the formulas on dense matrices."""

import io
import re
import shutil
import subprocess
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from inference_data import KINDS, assert_same_statistics, build_design, generate_table, train_model
from numpy.testing import assert_allclose
from scipy import linalg, sparse, special

import schuss
from schuss.formulas.shuffling import hash_row_indices

TABLE = generate_table()
GROUP_CODES = pd.factorize(TABLE.firm)[0]

R_SCRIPT = """
table <- read.csv(file("stdin"))
table$region <- relevel(factor(table$region), "north")
control <- glm.control(epsilon = 1e-15, maxit = 200)
tweedie <- quasi(link = "log", variance = "mu")
tweedie$variance <- function(mu) mu^1.5
tweedie$dev.resids <- function(y, mu, wt) 4 * wt * (sqrt(y) - sqrt(mu))^2 / sqrt(mu)
families <- list(mse = gaussian(), log_loss = binomial(), binomial = binomial(), poisson = poisson(),
                 gamma = Gamma("log"), tweedie = tweedie, negative_binomial = NULL)
for (name in names(families)) {
  formula <- reformulate(c("x", "year", "region", if (name == "poisson") "offset(log(exposure))"), name)
  fit <- if (name == "negative_binomial") MASS::glm.nb(formula, table, weights = count, control = control)
         else glm(formula, families[[name]], table, weights = count, control = control)
  # R reports the weights of the previous iteration, so each refit starts from the optimum.
  if (name != "negative_binomial") for (i in 1:10) fit <- update(fit, start = coef(fit))
  covariances <- list(classical = vcov(fit), clustered = sandwich::vcovCL(fit, table$firm, type = "HC1"))
  for (kind in c("HC0", "HC1", "HC2", "HC3")) covariances[[kind]] <- sandwich::vcovHC(fit, kind)
  for (kind in names(covariances))
    cat(sprintf("%s,%s,%s,%.15g,%.15g,%.15g,%.15g\\n", name, kind, names(coef(fit)), coef(fit),
                sqrt(diag(covariances[[kind]])), deviance(fit), AIC(fit)), sep = "")
}
"""


@pytest.fixture(scope="module")
def r_results(tmp_path_factory):
    if shutil.which("Rscript") is None:
        pytest.skip("needs R")
    path = tmp_path_factory.mktemp("r") / "fit.R"
    path.write_text('if (!all(sapply(c("sandwich", "MASS"), requireNamespace))) quit(status = 3)\n' + R_SCRIPT)
    result = subprocess.run(["Rscript", path], input=TABLE.to_csv(), capture_output=True, text=True)
    if result.returncode == 3:
        pytest.skip("needs R's sandwich and MASS")
    assert result.returncode == 0, result.stderr
    names = ["loss", "kind", "feature", "coefficient", "standard_error", "deviance", "aic"]
    results = pd.read_csv(io.StringIO(result.stdout), names=names)
    features = results.feature.str.replace("region", "region=").str.lower()
    return results.assign(feature=features).set_index(["loss", "kind", "feature"]).sort_index()


def get_fit_options(kind):
    if kind == "clustered":
        return {"cov_type": "cluster", "cov_kwds": {"groups": GROUP_CODES}}
    return {"cov_type": "nonrobust" if kind == "classical" else kind}


def assert_table_matches(table, expected):
    assert_allclose(table["coefficient"], np.ravel(expected.params, "F"), rtol=1e-7)
    assert_allclose(table["standard_error"], np.ravel(expected.bse, "F"), rtol=1e-6)
    assert_allclose(table["statistic"], np.ravel(expected.tvalues, "F"), rtol=1e-6)
    assert_allclose(table["p_value"], np.ravel(expected.pvalues, "F"), rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, {"weight": "precision"}, {"standardize": False}, {"fit_intercept": False}])
def test_least_squares_matches_statsmodels(kind, options):
    if "fit_intercept" in options:
        options = options | {"reference_levels": None}
    model = train_model(TABLE, "mse", kind, **options)
    table = model.get_coefficient_table(confidence=0.9)
    design = build_design(TABLE, table["feature"])
    expected = sm.WLS(TABLE.mse, design, TABLE.get(options.get("weight"), 1.0)).fit(use_t=True, **get_fit_options(kind))
    assert design.shape[1] == 7
    assert_table_matches(table, expected)
    assert_allclose(np.column_stack([table["lower"], table["upper"]]), expected.conf_int(0.1), rtol=1e-6)
    assert_allclose(model.get_covariance_matrix(), expected.cov_params(), rtol=1e-6)
    assert_allclose(model.inference.dispersion, expected.scale)
    assert_allclose(model.inference.aic, expected.aic + 2)  # statsmodels does not count the variance
    wald = model.get_wald_table()
    expected_test = expected.wald_test(np.eye(7)[design.columns.str.startswith("region")], scalar=True)
    assert_allclose([wald["statistic"][-1], wald["p_value"][-1]], [expected_test.statistic, expected_test.pvalue], 1e-6)


@pytest.mark.parametrize("kind", ["classical", "HC0", "clustered"])
@pytest.mark.parametrize("loss", ["log_loss", "poisson"])
def test_canonical_glm_matches_statsmodels(loss, kind):
    is_poisson = loss == "poisson"
    model = train_model(TABLE, loss, kind, exposure="exposure" if is_poisson else None)
    table = model.get_coefficient_table()
    design = build_design(TABLE, table["feature"])
    family = sm.families.Poisson() if is_poisson else sm.families.Binomial()
    offset = np.log(TABLE.exposure) * is_poisson
    expected = sm.GLM(TABLE[loss], design, family, offset=offset).fit(tol=1e-13, **get_fit_options(kind))
    assert_table_matches(table, expected)
    assert_allclose(table["exp_lower"], np.exp(expected.conf_int()[0]), rtol=1e-5)
    inference = model.inference
    assert_allclose([inference.deviance, inference.aic], [expected.deviance, expected.aic], rtol=1e-9)
    assert_allclose(inference.null_deviance, expected.null_deviance, rtol=1e-6)
    assert_allclose(inference.pearson_dispersion, expected.pearson_chi2 / expected.df_resid, rtol=1e-6)
    expected_test = expected.wald_test(np.eye(7)[3:], scalar=True)
    assert_allclose(model.get_wald_table()["p_value"][-1], expected_test.pvalue, rtol=1e-5)
    interval = model.predict_interval(TABLE, confidence=0.8)
    expected_interval = expected.get_prediction(design, offset=offset).summary_frame(0.2)
    assert_allclose(pd.DataFrame(interval), expected_interval[["mean", "mean_ci_lower", "mean_ci_upper"]], rtol=1e-6)


@pytest.mark.parametrize("loss", ["mse", "log_loss", "binomial", "poisson", "negative_binomial", "gamma", "tweedie"])
def test_weighted_glm_matches_r(r_results, loss):
    for kind in KINDS:
        model = train_model(TABLE, loss, kind, weight="count", exposure="exposure" if loss == "poisson" else None)
        table = model.get_coefficient_table()
        expected = r_results.loc[loss, kind].loc[table["feature"]]
        assert_allclose(table["coefficient"], expected.coefficient, rtol=1e-6, err_msg=kind)
        assert_allclose(table["standard_error"], expected.standard_error, rtol=1e-6, err_msg=kind)
    assert_allclose(model.inference.deviance, expected.deviance, rtol=1e-6)
    if loss == "tweedie":
        assert model.inference.aic is None
    elif loss != "gamma":  # R's gamma likelihood takes the weights as frequencies
        assert_allclose(model.inference.aic, expected.aic, rtol=1e-8)


def test_gamma_likelihood_matches_statsmodels():
    model = train_model(TABLE, "gamma", "classical", weight="precision")
    family = sm.families.Gamma(sm.families.links.Log())
    dispersion = model.inference.deviance / len(TABLE)
    expected = family.loglike(TABLE.gamma, model.predict(TABLE), TABLE.precision, scale=dispersion)
    assert_allclose(model.inference.aic, 2 * (8 - expected), rtol=1e-8)


@pytest.mark.parametrize("kind", ["classical", "HC0"])
def test_softmax_matches_statsmodels(kind):
    model = train_model(TABLE, "softmax", kind)
    table = model.get_coefficient_table()
    oracle = sm.MNLogit(TABLE.softmax, build_design(TABLE, table["feature"]))
    expected = oracle.fit(disp=False, **get_fit_options(kind))
    assert list(table["class"]) == ["b"] * 7 + ["c"] * 7
    assert_table_matches(table, expected)
    assert_allclose(model.inference.aic, expected.aic)
    assert_allclose(model.predict_proba(TABLE), expected.predict(), rtol=1e-7)


@pytest.mark.parametrize("kind", ["HC1", "HC2", "HC3", "clustered"])
def test_softmax_matches_dense_sandwich(kind):
    model = train_model(TABLE, "softmax", kind)
    design = build_design(TABLE, model.get_coefficient_table()["feature"]).to_numpy()
    probabilities = model.predict_proba(TABLE)[:, 1:]
    residuals = probabilities - (TABLE.softmax.to_numpy()[:, None] == ["b", "c"])
    hessians = [np.diag(row) - np.outer(row, row) for row in probabilities]
    rows = [np.kron(np.eye(2), row) for row in design]
    bread = np.linalg.inv(sum(row.T @ hessian @ row for row, hessian in zip(rows, hessians, strict=True)))
    scores = []
    for row, hessian, residual in zip(rows, hessians, residuals, strict=True):
        complement = np.eye(2) - hessian @ row @ bread @ row.T
        scores.append(
            row.T @ np.linalg.solve({"HC2": linalg.sqrtm(complement), "HC3": complement}.get(kind, np.eye(2)), residual)
        )
    sums = pd.DataFrame(scores).groupby(GROUP_CODES if kind == "clustered" else np.arange(400)).sum().to_numpy()
    correction = {"HC1": 400 / 386, "clustered": 40 / 39 * 399 / 386}.get(kind, 1)
    expected = correction * bread @ sums.T @ sums @ bread
    assert_allclose(model.get_coefficient_table()["standard_error"], np.sqrt(expected.diagonal()), rtol=1e-6)


def test_softmax_interval_follows_delta_method():
    model = train_model(TABLE, "softmax", "classical")
    table = model.get_coefficient_table()
    design = build_design(TABLE[:5], table["feature"]).to_numpy()

    def compute_log_odds(params):
        return special.logit(special.softmax(np.pad(design @ params.reshape(2, -1).T, ((0, 0), (1, 0))), axis=1))

    params = table["coefficient"]
    jacobian = (
        np.stack([compute_log_odds(params + step) - compute_log_odds(params - step) for step in 1e-8 * np.eye(14)], -1)
        / 2e-8
    )
    errors = np.sqrt(np.einsum("ika,ab,ikb->ik", jacobian, model.get_covariance_matrix(), jacobian))
    interval = model.predict_interval(TABLE[:5])
    assert_allclose(interval["prediction"], model.predict_proba(TABLE[:5]))
    assert_allclose(interval["upper"], special.expit(compute_log_odds(params) + 1.959964 * errors), rtol=1e-4)


@pytest.mark.parametrize("loss", ["mse", "log_loss", "softmax", "poisson", "negative_binomial", "gamma", "tweedie"])
def test_frequency_weights_equal_repeated_rows(loss):
    repeated = TABLE.loc[TABLE.index.repeat(TABLE["count"])]
    for kind in ["classical", "HC1", "HC3", "clustered"]:
        weighted = train_model(TABLE, loss, kind, weight="count", weight_type="frequency")
        expected = train_model(repeated, loss, kind)
        for name in ("coefficient", "standard_error", "lower", "rows"):
            assert_allclose(weighted.get_coefficient_table()[name], expected.get_coefficient_table()[name], rtol=1e-6)
        assert_same_statistics(weighted, expected, rtol=1e-6)


@pytest.mark.parametrize("kind", ["classical", "HC1"])
@pytest.mark.parametrize("loss", ["mse", "squared_error", "poisson"])
def test_penalized_covariance_is_bayesian(loss, kind):
    X = TABLE[["x", "year", "exposure"]].to_numpy()
    y = TABLE["poisson" if loss == "poisson" else "mse"].to_numpy()
    weight = TABLE.precision.to_numpy()
    model = schuss.train(X, y, loss=loss, weight=weight, alpha=0.3, covariance=kind)
    plain = schuss.train(X, y, loss=loss, weight=weight, alpha=0.3, tol=1e-13)
    assert_allclose([*model.coef, model.objective], [*plain.coef, plain.objective], rtol=1e-5)
    design = sm.add_constant(X)
    means = model.predict(X)
    variances = np.cov(design.T, aweights=weight, ddof=0).diagonal()
    penalty = np.diag(0.3 * variances * weight.sum() / (2 if loss == "mse" else 1))
    information = design.T * weight * (means if loss == "poisson" else 1) @ design
    bread = np.linalg.inv(information + penalty)
    edf = np.trace(bread @ information)
    dispersion = 1 if loss == "poisson" else weight @ (y - means) ** 2 / (400 - edf)
    meat = design.T * (weight * (y - means)) ** 2 @ design * 400 / (400 - edf)
    expected = dispersion * bread if kind == "classical" else bread @ (meat + dispersion * penalty) @ bread
    assert_allclose(model.get_covariance_matrix(), expected, rtol=1e-6)
    assert_allclose(model.inference.parameter_count, edf)
    assert "Bayesian" in model.summary()


def test_penalized_softmax_covariance_is_that_of_contrasts():
    X = TABLE[["x", "exposure"]].to_numpy()
    model = schuss.train(X, TABLE.softmax, alpha=0.1, covariance="classical")
    assert_allclose(model.coef, schuss.train(X, TABLE.softmax, alpha=0.1, tol=1e-13).coef, atol=1e-6)
    design = sm.add_constant(X)
    rows = zip(model.predict_proba(X), design, strict=True)
    hessian = sum(np.kron(np.diag(p) - np.outer(p, p), np.outer(x, x)) for p, x in rows)
    hessian += np.kron(np.eye(3), np.diag(0.1 * 400 * design.var(axis=0)))
    contrasts = np.kron([[-1, 1, 0], [-1, 0, 1]], np.eye(3))
    expected = contrasts @ np.linalg.pinv(hessian, 1e-12) @ contrasts.T
    assert_allclose(model.get_covariance_matrix(), expected, rtol=1e-6)


@pytest.mark.parametrize("convert", [np.asfortranarray, sparse.csr_array, lambda X: X.astype(np.float32)])
def test_arrays_match_statsmodels(convert):
    X = TABLE[["x", "year", "count"]].to_numpy(np.float32).astype(float)
    X[::3, 0] = 0
    model = schuss.train(convert(X), TABLE.log_loss.to_numpy(), covariance="clustered", groups=GROUP_CODES)
    expected = sm.Logit(TABLE.log_loss, sm.add_constant(X)).fit(disp=False, **get_fit_options("clustered"))
    assert_table_matches(model.get_coefficient_table(), expected)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_sparse_rows_with_many_numbers_match_statsmodels(fit_intercept):
    rng = np.random.default_rng(2)
    numbers = rng.normal(3, 1, (400, 13)) * (rng.random((400, 13)) < 0.9)
    indicators = rng.random((400, 9)) < 0.2
    X = rng.permutation(np.column_stack([numbers, indicators]), axis=1)
    model = schuss.train(sparse.csr_array(X), TABLE.log_loss.to_numpy(), covariance="HC0", fit_intercept=fit_intercept)
    expected = sm.Logit(TABLE.log_loss, sm.add_constant(X) if fit_intercept else X).fit(disp=False, cov_type="HC0")
    assert_table_matches(model.get_coefficient_table(), expected)


def test_held_out_rows_are_not_counted():
    options = {"groups": None, "weight": "count", "weight_type": "frequency"}
    model = train_model(TABLE, "mse", "HC1", validation=0.3, **options)
    training_rows = TABLE[hash_row_indices(np.arange(400.0), 0) >= 0.3]
    expected = train_model(training_rows, "mse", "HC1", **options)
    assert_allclose(model.get_covariance_matrix(), expected.get_covariance_matrix(), rtol=1e-8)


@pytest.mark.parametrize(
    ("name", "degree"), [("Norris", 1), ("Pontius", 2), ("NoInt1", 1), ("Longley", 1), ("Wampler1", 5)]
)
def test_nist_certified_values(shared_data, name, degree):
    text = (shared_data / "nist_strd" / f"{name}.dat").read_text()
    certified = np.array(re.findall(r"(?m)^\s+B\d+\s+(\S+)\s+(\S+)\s*$", text), float)
    data = np.loadtxt(text.splitlines()[60:])
    X = np.hstack([data[:, 1:] ** power for power in range(1, degree + 1)])
    model = schuss.train(X, data[:, 0], loss="mse", covariance="classical", fit_intercept=name != "NoInt1")
    table = model.get_coefficient_table()
    assert_allclose(table["coefficient"], certified[:, 0], rtol=1e-7)
    assert_allclose(table["standard_error"], certified[:, 1], rtol=1e-7, atol=1e-8 * (name == "Wampler1"))


def test_ill_conditioned_polynomial_matches_exact_arithmetic():
    rng = np.random.default_rng(1)
    design = np.vander(rng.uniform(-9, -3, 80), 11, increasing=True)
    y = np.sin(design[:, 1]) + rng.normal(0, 0.01, 80)
    table = schuss.train(design[:, 1:], y, covariance="classical").get_coefficient_table()
    exact = np.vectorize(Fraction)(np.column_stack([design, y]))
    reduced = np.hstack([exact.T @ exact, np.eye(12, dtype=int).astype(object)])
    for index in range(11):  # Gauss-Jordan elimination
        reduced[index] /= reduced[index, index]
        others = np.arange(12) != index
        reduced[others] -= np.outer(reduced[others, index], reduced[index])
    errors = np.sqrt((reduced[:11, 12:].diagonal() * reduced[11, 11] / 69).astype(float))
    assert_allclose(table["standard_error"], errors, rtol=1e-6)
    assert_allclose(table["statistic"], reduced[:11, 11].astype(float) / errors, atol=1e-5)
