"""The additive model's peers: the Explainable Boosting Machine, and mgcv's ``bam``."""

import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas

from benchmarks.cases.tables import Table
from benchmarks.harness.commands import run_command
from benchmarks.harness.timing import Timing

# Prints the seconds of the fit alone, and then the test rows' means.
BAM_SCRIPT = """
arguments <- commandArgs(TRUE)
suppressMessages(library(mgcv))
train <- read.csv(arguments[1], stringsAsFactors = TRUE)
test <- read.csv(arguments[2], stringsAsFactors = TRUE)
formula <- as.formula(arguments[3])
fit <- function(rows) bam(formula, poisson, rows, discrete = TRUE, nthreads = as.integer(arguments[4]))
invisible(fit(train[seq(1, nrow(train), 20), ]))
seconds <- system.time(model <- fit(train))[["elapsed"]]
cat(seconds, predict(model, test, type = "response"), sep = "\\n")
"""


def fit_ebm(train: Table) -> Callable[[pandas.DataFrame], np.ndarray]:
    """Fit an EBM with its defaults on all cores, and return its function from features to means."""
    from interpret import glassbox

    if train.loss == "log_loss":
        classifier = glassbox.ExplainableBoostingClassifier(n_jobs=-1).fit(train.features, train.target)
        return lambda features: classifier.predict_proba(features)[:, 1]
    objective = {"mse": "rmse", "poisson": "poisson_deviance"}[train.loss]
    regressor = glassbox.ExplainableBoostingRegressor(objective=objective, n_jobs=-1)
    return regressor.fit(train.features, train.target).predict


def time_bam(train: Table, test: Table, thread_count: int) -> Timing:
    """Time a Poisson ``bam`` with a default smooth of each number and a factor for each category; return the means."""
    if shutil.which("Rscript") is None:
        sys.exit("This case needs R with the package mgcv.")
    numbers = train.features.select_dtypes("number").columns
    formula = "target ~ " + " + ".join(f"s({name})" if name in numbers else name for name in train.features)
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, name) for name in ("bam.R", "train.csv", "test.csv")]
        paths[0].write_text(BAM_SCRIPT)
        for path, table in zip(paths[1:], (train, test), strict=True):
            table.features.assign(target=table.target).to_csv(path, index=False)
        seconds, *means = map(float, run_command("Rscript", *paths, formula, thread_count).split())
    return Timing(seconds, np.array(means))
