"""What inference needs to know of a loss that is half the deviance of an exponential family."""

import math

import numpy as np
from scipy.special import betaln, gammaln, xlogy

from schuss.data.blocks import Array
from schuss.formulas.losses import Binomial, Gamma, LogLoss, Loss, NegativeBinomial, Poisson, SquaredError, Tweedie

MAX_TABULATED_COUNT = 1024


def has_estimated_dispersion(loss: Loss) -> bool:
    """Return whether the family has a free dispersion, as opposed to a dispersion of 1."""
    return isinstance(loss, SquaredError | Gamma | Tweedie)


def has_canonical_link(loss: Loss) -> bool:
    """Return whether the curvature is independent of the target, so that the Hessian is the expected information."""
    return isinstance(loss, SquaredError | LogLoss | Binomial | Poisson)


def compute_expected_curvature(loss: Loss, scores: Array) -> Array:
    """Return the expectation over the target of the curvature of a ``loss`` whose link is not canonical."""
    if isinstance(loss, Tweedie):
        return np.asarray(np.exp((2 - loss.power) * scores))
    if isinstance(loss, NegativeBinomial):
        return np.asarray(1 / (np.exp(-scores) + loss.dispersion))
    return np.ones_like(scores)


def compute_saturated_terms(loss: Loss, target: Array, precision: Array | float, dispersion: float) -> Array | float:
    """Return each row's log-likelihood at a mean equal to its ``target``, or NaN if that has no closed form.

    ``precision`` divides the ``dispersion``. The normal density omits ``-log(2 pi dispersion) / 2``.
    """
    if isinstance(loss, SquaredError):
        return np.asarray(np.log(precision) / 2)
    if isinstance(loss, Poisson):
        return precision * _compute_poisson_terms(target)
    if isinstance(loss, Binomial):  # the precision is the number of trials
        outcomes = np.array([target, 1 - target])
        return np.asarray(
            gammaln(precision + 1)
            + (xlogy(precision * outcomes, outcomes) - gammaln(precision * outcomes + 1)).sum(axis=0)
        )
    if isinstance(loss, NegativeBinomial):
        size = 1 / loss.dispersion
        terms = xlogy(target, target / (target + size)) - size * np.log1p(target / size)
        return np.asarray(precision * (terms - betaln(size, target + 1) - np.log(target + size)))
    if isinstance(loss, Gamma):
        shape = precision / dispersion
        return np.asarray(shape * (np.log(shape) - 1) - gammaln(shape) - np.log(target))
    return 0.0 if isinstance(loss, LogLoss) else math.nan


def _compute_poisson_terms(target: Array) -> Array:
    """Return ``y log(y) - y - log(y!)``. A table of small counts is ten times as fast as the functions."""
    counts = target.astype(np.intp)
    is_tabulated = target.max() < MAX_TABULATED_COUNT and (counts == target).all()
    values = np.arange(counts.max() + 1.0) if is_tabulated else target
    terms: Array = xlogy(values, values) - values - gammaln(values + 1)
    return terms[counts] if is_tabulated else terms


def compute_log_likelihood(
    loss: Loss, saturated_sum: float, deviance: float, observation_count: float, dispersion: float
) -> float:
    """Return the log-likelihood, from the sum of `compute_saturated_terms` at the same ``dispersion``.

    A free dispersion is ``deviance / observation_count``, as in R. For least squares that maximizes the likelihood.
    """
    if isinstance(loss, SquaredError):
        return saturated_sum - observation_count * float(np.log(2 * math.pi * deviance / observation_count) + 1) / 2
    return saturated_sum - float(np.divide(deviance, 2 * dispersion))
