"""How often 95% intervals contain the truth, on generated data. The additive cases run beside R's mgcv."""

import argparse
import dataclasses
import io
import shutil
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas
from scipy import special

import schuss
from benchmarks.harness.reporting import print_table, select_cases
from schuss.model.explanation.importance import rank_groups
from schuss.model.explanation.shapes import TermPanelBuilder

ROW_COUNT = 1000
GROUP_COUNT = 100
GROUPS = np.arange(ROW_COUNT) % GROUP_COUNT
TRUE_PARAMS = np.array([0.3, 0.5, -0.4, 0.0])

LINEAR_SIMULATIONS_PER_ADDITIVE = 100
TEST_ROW_COUNT = 500

type Sampler = Callable[[np.random.Generator, np.ndarray, np.ndarray], np.ndarray]
"""Draws the targets, given the features and the true scores."""


def _draw_clustered_noise(rng: np.random.Generator) -> np.ndarray:
    """Return standard normal values, with a correlation of 0.5 within each group."""
    return (rng.normal(size=GROUP_COUNT)[GROUPS] + rng.normal(size=ROW_COUNT)) / np.sqrt(2)


def _draw_heteroscedastic(rng: np.random.Generator, X: np.ndarray, scores: np.ndarray) -> np.ndarray:
    return rng.normal(scores, 0.3 + np.abs(X[:, 0]))


# Case -> the loss, the kind of covariance, and the sampler.
LINEAR_CASES: dict[str, tuple[str, str, Sampler]] = {
    "homoscedastic": ("mse", "classical", lambda rng, _, scores: rng.normal(scores)),
    "heteroscedastic": ("mse", "HC1", _draw_heteroscedastic),
    "heteroscedastic-HC3": ("mse", "HC3", _draw_heteroscedastic),
    "clustered": ("mse", "clustered", lambda rng, _, scores: scores + _draw_clustered_noise(rng)),
    "logistic": ("log_loss", "classical", lambda rng, _, scores: rng.random(len(scores)) < special.expit(scores)),
    "logistic-clustered": (
        "log_loss",
        "clustered",
        lambda rng, _, scores: special.ndtr(_draw_clustered_noise(rng)) < special.expit(scores),
    ),
    "overdispersed": ("poisson", "HC3", lambda rng, _, scores: rng.poisson(rng.gamma(2, np.exp(scores) / 2))),
}


class AdditiveCase(NamedTuple):
    """``scale`` multiplies the true score, which has a product of two columns if ``has_pair``."""

    loss: str
    row_count: int
    scale: float
    has_pair: bool = False


ADDITIVE_CASES = {
    "additive-squared": AdditiveCase("mse", 1000, 0.5),
    "additive-logistic": AdditiveCase("log_loss", 2000, 0.3),
    "additive-poisson": AdditiveCase("poisson", 1000, 0.15),
    "additive-pair": AdditiveCase("mse", 2000, 0.5, has_pair=True),
}

CURVES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "x0": lambda x: 2 * np.sin(np.pi * x) - 1.3,
    "x1": lambda x: np.exp(2 * x) - 3.2,
    "x2": lambda x: 0.2 * x**11 * (10 * (1 - x)) ** 6 + 10 * (10 * x) ** 3 * (1 - x) ** 10 - 3.4,
    "x3": np.zeros_like,
}
"""The test functions of Gu and Wahba (1991), about centered."""

INVERSE_LINKS = {"mse": lambda scores: scores, "log_loss": special.expit, "poisson": np.exp}

MGCV_SCRIPT = """
suppressMessages(library(mgcv))
arguments <- commandArgs(TRUE)
rows <- read.csv(file("stdin"))
formula <- y ~ s(x0) + s(x1) + s(x2, k = 20) + s(x3)
if (arguments[2] == "True") formula <- update(formula, ~ . + ti(x0, x1))
for (table in split(rows, rows$simulation)) {
  fit <- bam(formula, get(arguments[1])(), table[!is.na(table$y), ], discrete = TRUE)
  test <- table[is.na(table$y), ]
  prediction <- predict(fit, test, se.fit = TRUE)
  cat(mean(abs(prediction$fit - test$score) < qnorm(0.975) * prediction$se.fit), "\\n")
}
"""
MGCV_FAMILIES = {"mse": "gaussian", "log_loss": "binomial", "poisson": "poisson"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flag for the number of simulations."""
    help_text = f"simulations of each linear case; an additive case takes 1 in {LINEAR_SIMULATIONS_PER_ADDITIVE}"
    parser.add_argument("--simulations", type=int, default=10_000, help=help_text)


def run_benchmark(options: argparse.Namespace) -> None:
    """Print the percentage of the intervals that contain the truth."""
    names = select_cases(LINEAR_CASES | ADDITIVE_CASES, options.only)
    print_table(_measure_linear_case(name, options.simulations) for name in names if name in LINEAR_CASES)
    count = max(options.simulations // LINEAR_SIMULATIONS_PER_ADDITIVE, 1)
    print_table(_measure_additive_case(name, count, options.quick) for name in names if name in ADDITIVE_CASES)


def _measure_linear_case(name: str, simulation_count: int) -> dict[str, Any]:
    """Simulate a number that is correlated within groups, an independent number, and an indicator without effect."""
    loss, kind, draw_targets = LINEAR_CASES[name]
    rng = np.random.default_rng(0)
    hit_counts = np.zeros(len(TRUE_PARAMS))
    for _ in range(simulation_count):
        X = np.column_stack([_draw_clustered_noise(rng), rng.normal(size=ROW_COUNT), rng.random(ROW_COUNT) < 0.3])
        y = draw_targets(rng, X, TRUE_PARAMS[0] + X @ TRUE_PARAMS[1:])
        table = schuss.train(X, y, loss=loss, covariance=kind, groups=GROUPS).get_coefficient_table()
        hit_counts += (table["lower"] <= TRUE_PARAMS) & (table["upper"] >= TRUE_PARAMS)
    percentages = 100 * hit_counts / simulation_count
    columns = zip(("intercept", "correlated", "independent", "indicator"), percentages, strict=True)
    return {"case": name, "loss": loss, "covariance": kind} | {label: f"{value:.1f}" for label, value in columns}


def _generate_additive_rows(case: AdditiveCase, seed: int) -> pandas.DataFrame:
    """Return the training rows, and then test rows whose ``y`` is missing. Both have the true ``score``."""
    rng = np.random.default_rng(seed)
    rows = pandas.DataFrame(rng.random((case.row_count + TEST_ROW_COUNT, len(CURVES))), columns=list(CURVES))
    scores = sum(curve(rows[name].to_numpy()) for name, curve in CURVES.items())
    scores = case.scale * (scores + case.has_pair * 3 * np.cos(np.pi * rows.x0) * (2 * rows.x1 - 1))
    means = INVERSE_LINKS[case.loss](scores)
    draw_targets = {"mse": rng.normal, "log_loss": lambda p: rng.binomial(1, p), "poisson": rng.poisson}[case.loss]
    y = np.where(rows.index < case.row_count, draw_targets(means), np.nan)
    return rows.assign(y=y, score=scores, simulation=seed)


def _measure_additive_case(name: str, simulation_count: int, skips_peer: bool) -> dict[str, Any]:
    case = ADDITIVE_CASES[name]
    tables = [_generate_additive_rows(case, seed) for seed in range(simulation_count)]
    results = pandas.DataFrame(_measure_additive_fit(case, rows) for rows in tables).mean()
    if not skips_peer:
        results["mean, mgcv"] = _measure_mgcv(case, tables)
    return {"case": name, "rows": f"{case.row_count:,}"} | {key: f"{100 * value:.1f}" for key, value in results.items()}


def _measure_additive_fit(case: AdditiveCase, rows: pandas.DataFrame) -> dict[str, float]:
    """Return the coverage of the curves' bands and of the mean, and whether the column without effect is rejected."""
    training, test = rows[: case.row_count], rows[case.row_count :]
    model = schuss.train(training, "y", loss=case.loss, features=list(CURVES), model="additive", covariance="classical")
    plain_model = schuss.Model(model.encoder, dataclasses.replace(model.fit, inference=None))
    interval = model.predict_interval(test)
    means = INVERSE_LINKS[case.loss](test.score)
    return {
        "null term rejected at 5%": model.get_wald_table()["p_value"][3] < 0.05,
        "bands without covariance": _measure_bands(plain_model, case, training),
        "bands": _measure_bands(model, case, training),
        "mean": np.mean((interval["lower"] <= means) & (means <= interval["upper"])),
    }


def _measure_bands(model: schuss.Model, case: AdditiveCase, training: pandas.DataFrame) -> float:
    """Return the fraction of the plotted points of the curves with an effect whose bands contain the true effect."""
    groups = [entry for entry in rank_groups(model.encoder, model.fit) if entry.group.name in ("x0", "x1", "x2")]
    panels = TermPanelBuilder(model.encoder, model.fit, None).build_panels(groups)
    hits = []
    for entry, panel in zip(groups, panels, strict=True):
        curve = CURVES[entry.group.name]
        truth = case.scale * (curve(panel.shape.values) - curve(training[entry.group.name]).mean())
        effects, half_widths, _ = panel.shape.estimates
        hits.append(np.mean(np.abs(effects - truth) <= half_widths))
    return float(np.mean(hits))


def _measure_mgcv(case: AdditiveCase, tables: list[pandas.DataFrame]) -> float:
    """Return the coverage of mgcv's intervals for the mean. It is told of the true pair."""
    if shutil.which("Rscript") is None:
        sys.exit("The additive cases need R with mgcv, or --quick.")
    command = ["Rscript", "-e", MGCV_SCRIPT.strip(), MGCV_FAMILIES[case.loss], str(case.has_pair)]
    process = subprocess.run(
        command, input=pandas.concat(tables).to_csv(), stdout=subprocess.PIPE, text=True, check=True
    )
    return float(np.loadtxt(io.StringIO(process.stdout)).mean())
