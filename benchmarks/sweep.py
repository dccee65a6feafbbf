"""Correctness of ``model.converged``: train on generated problems, and check each claim against the oracle."""

import dataclasses
import sys
import warnings
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import joblib
import numpy as np
from scipy import optimize, sparse
from threadpoolctl import threadpool_limits

import schuss
from benchmarks.harness.reporting import print_table
from benchmarks.harness.result_cache import ResultCache
from benchmarks.harness.timing import time_call
from benchmarks.reference.objective import Objective
from benchmarks.reference.oracle import minimize_objective
from benchmarks.reference.problems import Problem, generate_problem
from benchmarks.reference.standardization import build_standardized_objective

TOL = 1e-4
MIN_NULL_LOSS_FRACTION = 1e-9  # the gap is relative to at least this fraction of the null model's loss
MIN_CORRECT_FRACTION = 0.99
CORRECT_VERDICTS = ("converged", "separable")
ALLOWED_VERDICTS = (*CORRECT_VERDICTS, "not converged")


class Reference(NamedTuple):
    """The oracle's minimum of a problem, and the loss of its null model."""

    minimum: float
    null_loss: float


def add_arguments(parser: ArgumentParser) -> None:
    """Add the flags that select a range of seeds. ``--only`` lists seeds explicitly."""
    parser.add_argument("--count", type=int, default=2000, help="number of problems")
    parser.add_argument("--first", type=int, default=0, help="seed of the first problem")


def run_benchmark(options: Namespace) -> None:
    """List the unsolved problems and count the verdicts. Fail on a false claim, or if under 99% are solved."""
    seeds = [int(seed) for seed in options.only or range(options.first, options.first + options.count)]
    cache = ResultCache(options.cache / "sweep.json")
    rows = []

    def generate_reported_rows() -> Iterator[dict[str, Any]]:
        for seed in seeds:
            problem = generate_problem(seed)
            resolved = resolve_estimated_alpha(problem)
            key = f"{seed} {joblib.hash(tuple(resolved))}"
            minimum, null_loss = cache.get_or_compute(key, partial(compute_reference, resolved))
            row = {"Seed": seed, **check_fit(problem, minimum, null_loss), "Problem": describe_problem(problem)}
            rows.append(row)
            if options.only or row["Verdict"] not in CORRECT_VERDICTS:
                yield row

    print_table(generate_reported_rows())
    _print_summary(rows)
    correct_count = sum(row["Verdict"] in CORRECT_VERDICTS for row in rows)
    error_count = sum(row["Verdict"] not in ALLOWED_VERDICTS for row in rows)
    if error_count or correct_count < MIN_CORRECT_FRACTION * len(rows):
        sys.exit(
            f"The sweep failed: {correct_count} of {len(rows)} problems were solved, "
            f"and {error_count} had a false claim, a divergence or an error."
        )


def _print_summary(rows: list[dict[str, Any]]) -> None:
    """Print the verdict counts, the slowest seeds, and the seeds on which the oracle is inaccurate."""
    verdict_counts = Counter(row["Verdict"] for row in rows)
    print_table(
        {"Verdict": verdict, "Problems": count, "Fraction": f"{count / len(rows):.2%}"}
        for verdict, count in verdict_counts.most_common()
    )
    total_seconds = sum(row["Seconds"] for row in rows)
    slowest_rows = sorted(rows, key=lambda row: -row["Seconds"])[:5]
    slowest_seeds = ", ".join(f"{row['Seed']} ({row['Seconds']:.2g} s)" for row in slowest_rows)
    print(f"Training took {total_seconds:.1f} s; the slowest seeds: {slowest_seeds}")
    below_oracle_seeds = [row["Seed"] for row in rows if row["Gap"] < -TOL / 10]
    print(f"Seeds where schuss's objective is below the oracle's by over tol / 10: {below_oracle_seeds}")


def describe_problem(problem: Problem) -> str:
    """Return the non-default traits of ``problem`` on one line."""
    alpha = problem.options["alpha"]
    traits = problem.traits | {
        "shape": "x".join(map(str, problem.X.shape)),
        "alpha": alpha if alpha == "auto" else f"{alpha:.1e}",
    }
    return " ".join(f"{name}={value}" for name, value in traits.items() if value not in (None, "none", "even", "unit"))


def resolve_estimated_alpha(problem: Problem, model: Any = None) -> Problem:
    """Return ``problem`` at the ``alpha`` of ``model``, or of a new fit, if "auto" estimates it by REML.

    The certificate is for the objective at that estimate, which no formula gives.
    """
    if problem.options["alpha"] != "auto":
        return problem
    if model is None:
        with warnings.catch_warnings(action="ignore", category=schuss.ConvergenceWarning):
            model = schuss.train(problem.X, problem.y, epochs=1, **problem.options)
    if "alpha" not in model.fit.estimated_options:
        return problem
    return problem._replace(options=problem.options | {"alpha": model.alpha})


def compute_reference(problem: Problem) -> Reference:
    """Minimize ``problem`` and its null model with the oracle."""
    problem = resolve_estimated_alpha(problem)
    objective = build_standardized_objective(problem.X, problem.y, problem.options).objective
    null_objective = dataclasses.replace(objective, X=np.zeros((len(objective.y), 1)), alpha=0.0)
    with threadpool_limits(1):
        minimum = objective(*minimize_objective(objective))
        null_loss = null_objective(*minimize_objective(null_objective, tol=1e-3))
    return Reference(minimum, null_loss)


def check_fit(problem: Problem, minimum: float, null_loss: float) -> dict[str, Any]:
    """Train on ``problem``, and return a table row that compares the model's claims with the oracle's ``minimum``."""
    try:
        with warnings.catch_warnings(action="ignore", category=schuss.ConvergenceWarning):
            seconds, model = time_call(lambda: schuss.train(problem.X, problem.y, **problem.options))
    except Exception as error:  # one exception must not abort the remaining problems
        verdict = "diverged" if isinstance(error, schuss.DivergenceError) else "crashed"
        return {"Verdict": verdict, "Gap": np.nan, "Claimed": None, "Seconds": 0.0, "Termination": repr(error)}
    standardized = build_standardized_objective(problem.X, problem.y, resolve_estimated_alpha(problem, model).options)
    value = standardized.compute_value(model.coef, model.intercept)
    gap = (value - minimum) / max(minimum, MIN_NULL_LOSS_FRACTION * null_loss)
    if model.converged:
        verdict = "converged" if gap <= TOL else "falsely converged"
    elif "separable" in model.stop_reason or "no finite estimate" in model.stop_reason:
        verdict = "separable" if is_separable(standardized.objective) else "falsely separable"
    else:
        verdict = "not converged" if np.isfinite(gap) else "diverged"
    termination = f"{model.solver}, {model.to_dict()['epochs']} epochs: {model.stop_reason}"
    return {"Verdict": verdict, "Gap": float(gap), "Claimed": model.gap, "Seconds": seconds, "Termination": termination}


def is_separable(objective: Objective) -> bool:
    """Return whether an unpenalized loss has no minimizer: a direction increases one margin and decreases none.

    For counts, the margin is the negated score of a row whose target is 0, and all other scores must stay constant.
    """
    if objective.loss not in ("log_loss", "poisson", "tweedie") or objective.alpha:
        return False
    y = objective.y
    X = np.c_[objective.X, np.ones((len(y), int(objective.fit_intercept)))]
    X = X / np.maximum(np.abs(X).max(axis=0), 1e-300)
    if objective.loss == "log_loss":
        class_count = y.max() + 1
        one_hot = np.eye(class_count)
        contrasts = [one_hot[y] - one_hot[(y + shift) % class_count] for shift in range(1, class_count)]
        blocks = [[sparse.csr_array(X * signs[:, None]) for signs in contrast.T] for contrast in contrasts]
        margins = sparse.block_array(blocks)
    else:
        margins = sparse.csr_array(np.r_[-X, X[y > 0]])
    # Maximize the sum of the margins, each in [0, 1]. The optimum is either 0 or at least 1.
    result = optimize.milp(-margins.sum(axis=0), bounds=(-np.inf, np.inf), constraints=(margins, 0, 1))
    return bool(result.success and result.fun < -0.5)
