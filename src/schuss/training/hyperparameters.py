"""Estimate the hyperparameters that a run holds fixed: ``alpha`` by REML, and the negative binomial's ``dispersion``.

The estimates depend only on the rows and the options, so a resumed run repeats them.
"""

from typing import NamedTuple

import numpy as np

from schuss.data.blocks import Array
from schuss.options import Settings
from schuss.problem.problem import Problem
from schuss.training.dispersion import fit_dispersion, should_estimate_dispersion
from schuss.training.reml_alpha import estimate_alpha, should_estimate_alpha


class Estimates(NamedTuple):
    """The names of the options that were estimated and, if there are any, approximately the minimizer."""

    names: tuple[str, ...]
    params: Array
    is_exact: bool = False
    """Whether ``params`` came from a closed form, and so may need no further step."""


NO_ESTIMATES = Estimates((), np.zeros(0))


def estimate_hyperparameters(problem: Problem, settings: Settings) -> tuple[Problem, Estimates]:
    """Return ``problem`` with the estimate of each hyperparameter that ``settings`` leave to the data."""
    estimates_alpha = should_estimate_alpha(problem, settings)
    estimates_dispersion = should_estimate_dispersion(settings)
    if not (estimates_alpha or estimates_dispersion):
        return problem, NO_ESTIMATES
    names = []
    seed = int(settings.seed)
    params = np.zeros(problem.shape)
    params[:, -1] = problem.initial_model.intercept
    if estimates_dispersion:
        problem, params = fit_dispersion(problem, params, seed)
        names.append("dispersion")
    if estimates_alpha:
        problem, params = estimate_alpha(problem, params, seed)
        names.append("alpha")
    if estimates_alpha and estimates_dispersion:
        problem, params = fit_dispersion(problem, params, seed)
    return problem, Estimates(tuple(names), params, is_exact=problem.is_least_squares)
