"""Additive fits against mgcv, scikit-learn and the truth of generated tables."""

import shutil
import subprocess

import numpy as np
import pytest
from additive_data import compute_basis_columns, get_pair_labels, make_table
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import r2_score

import schuss

pytestmark = pytest.mark.filterwarnings("ignore::schuss.DataWarning", "error::schuss.ConvergenceWarning")

# Each penalty is one variance component, known only up to its strength. Prints the means, then each column's edf.
MGCV_SCRIPT = """
if (!requireNamespace("mgcv", quietly = TRUE)) quit(status = 3)
arguments <- commandArgs(TRUE)
rows <- as.matrix(read.table(arguments[1]))
columns <- read.table(arguments[2], col.names = c("component", "shape"))
y <- rows[, 1]
X <- rows[, -1]
penalties <- lapply(unique(columns$component), function(k) diag(columns$shape * (columns$component == k)))
model <- mgcv::gam(y ~ X, family = arguments[3], paraPen = list(X = penalties), method = "REML", optimizer = "efs",
                   scale = as.numeric(arguments[4]), control = list(efs.tol = 1e-4))
cat(fitted(model), model$edf[-1], sep = "\\n")
"""


def draw_target(loss, score, rng):
    if loss == "poisson":
        return rng.poisson(np.exp(score / 2)).astype(float)
    return score + rng.normal(size=len(score)) if loss == "mse" else (score > rng.logistic(size=len(score))) * 1.0


@pytest.mark.parametrize(("loss", "family"), [("mse", "gaussian"), ("log_loss", "binomial"), ("poisson", "poisson")])
def test_fitted_values_and_edf_match_mgcv(loss, family, tmp_path):
    if shutil.which("Rscript") is None:
        pytest.skip("needs R")
    table, _, rng = make_table(1500)
    table = table[["x", "z", "kind"]]
    effects = table.kind.map(dict(zip("abcdef", rng.normal(size=6), strict=True)))
    target = draw_target(loss, (np.sin(2 * table.x) + table.z**2 / 2 + table.z + effects).to_numpy(), rng)
    model = schuss.train(table, target, model="additive", loss=loss, interactions=None)
    fit = model.fit
    tables = fit.additive.basis.tables
    components = 2 * fit.additive.basis.table_by_parameter
    components[[each.parameter_indices[-1] for each in tables[:2]]] += 1  # a spline's line
    shapes = fit.objective_spec.penalty_factors.copy()
    for component in np.unique(components):
        shapes[components == component] /= shapes[components == component].min()
    paths = [tmp_path / name for name in ("fit.R", "rows.txt", "columns.txt")]
    paths[0].write_text(MGCV_SCRIPT)
    np.savetxt(paths[1], np.column_stack([target, compute_basis_columns(model, table)]))
    np.savetxt(paths[2], np.column_stack([components, shapes]))
    scale = fit.additive.dispersion * (fit.objective_spec.target_transform.unit**2 / 2 if loss == "mse" else 1)
    result = subprocess.run(["Rscript", *paths, family, str(scale)], capture_output=True, text=True)
    if result.returncode == 3:
        pytest.skip("needs R's mgcv")
    assert result.returncode == 0, result.stderr
    expected_means, expected_edf = np.split(np.array(result.stdout.split(), float), [len(table)])
    means = model.predict_proba(table)[:, 1] if loss == "log_loss" else model.predict(table)
    assert np.abs(means - expected_means).max() < 0.01 * np.ptp(expected_means)
    assert np.std(means - expected_means) < 0.01 * np.std(expected_means)
    np.testing.assert_allclose(fit.additive.edf, [expected_edf[each.parameter_indices].sum() for each in tables], 0.01)


@pytest.mark.parametrize("class_count", [2, 3])
def test_certified_fit_is_the_ridge_optimum_in_its_basis(class_count):
    table, score, rng = make_table(700)
    labels = np.digitize(score + rng.logistic(size=len(score)), [0, 1.5][: class_count - 1])
    weights = rng.uniform(0.5, 1.5, len(score))
    model = schuss.train(table, labels, model="additive", loss="log_loss", weight=weights, tol=1e-10)
    assert model.converged
    assert get_pair_labels(model)
    scaled = compute_basis_columns(model, table) / np.sqrt(model.fit.objective_spec.penalty_factors)
    reference = LogisticRegression(solver="newton-cg", tol=1e-10).fit(scaled, labels, weights / weights.mean())
    np.testing.assert_allclose(model.predict_proba(table), reference.predict_proba(scaled), atol=1e-4)


@pytest.mark.parametrize(("row_count", "column_count"), [(300, 30), (500, 10), (3000, 10)])
def test_pure_noise_is_not_fitted(row_count, column_count):
    scores = []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(row_count + 2000, column_count))
        y = rng.normal(size=len(X))
        model = schuss.train(X[:row_count], y[:row_count], model="additive")
        scores.append(r2_score(y[row_count:], model.predict(X[row_count:])))
    assert np.mean(scores) > -0.02


@pytest.mark.parametrize("loss", ["mse", "log_loss", "poisson"])
def test_true_pairs_rank_first(loss):
    table, score, rng = make_table(5000)
    model = schuss.train(table, draw_target(loss, score, rng), model="additive", loss=loss)
    assert [name for name in model.get_term_table()["term"] if ":" in name][:2] == ["u:v", "x:kind"]


LOSS_CASES = {
    "huber": lambda score, rng: np.where(rng.random(len(score)) < 0.01, 1e6, score + rng.normal(size=len(score))),
    "quantile": lambda score, rng: score + rng.standard_t(2, len(score)),
    "gamma": lambda score, rng: rng.gamma(2, 1e4 * np.exp(score)),
    "tweedie": lambda score, rng: rng.gamma(rng.poisson(np.exp(score / 2)), 1e3 * np.exp(score / 2)),
    "negative_binomial": lambda score, rng: rng.negative_binomial(2, 2 / (2 + np.exp(score))),
    "hinge": lambda score, rng: score + rng.normal(size=len(score)) > 0,
}


@pytest.mark.parametrize("loss", LOSS_CASES)
def test_other_losses_recover_the_score(loss):
    table, score, rng = make_table(3000)
    new_table, new_score, _ = make_table(2000, seed=1)
    target = LOSS_CASES[loss](score, rng)
    correlations = {
        family: np.corrcoef(
            schuss.train(table, target, model=family, loss=loss).decision_function(new_table), new_score
        )
        for family in ("linear", "additive")
    }
    assert correlations["additive"][0, 1] > 0.93 > 0.7 > correlations["linear"][0, 1]


def test_importance_is_the_deviation_of_the_contribution():
    table, score, rng = make_table(1000)
    weights = rng.integers(1, 4, len(score))
    model = schuss.train(table, score + rng.normal(size=len(score)), model="additive", weight=weights)
    features = model.transform(table)
    for term, importance in zip(model.encoder.terms, model.fit.additive.importance, strict=True):
        indices = list(term.feature_indices)
        contributions = features[:, indices] @ model.coef[indices]
        assert importance == pytest.approx(np.cov(contributions, aweights=weights, ddof=0) ** 0.5, abs=1e-6)


def test_frequency_weights_are_close_to_repeated_rows():
    table, score, rng = make_table(600)
    table = table[["count", "kind"]].assign(x=table.x.round())
    target = score + rng.normal(size=len(score))
    counts = rng.integers(1, 4, len(score))
    options = {"model": "additive", "interactions": None}
    weighted = schuss.train(table, target, weight=counts, weight_type="frequency", **options)
    repeated = schuss.train(table.loc[table.index.repeat(counts)], target.repeat(counts), **options)
    np.testing.assert_allclose(weighted.predict(table), repeated.predict(table), atol=0.02)


def test_exposure_is_an_offset():
    table, score, rng = make_table(4000)
    table["years"] = rng.uniform(0.1, 3, len(score))
    model = schuss.train(table, rng.poisson(table.years * np.exp(score / 2)), model="additive", exposure="years")
    rates = model.predict(table.assign(years=1.0))
    np.testing.assert_allclose(model.predict(table), rates * table.years)
    assert r2_score(score / 2, np.log(rates)) > 0.9
