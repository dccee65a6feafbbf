"""Combine the sums over the rows at an optimum into a covariance.

With ``B`` the inverse of the expected information plus the penalty's Hessian ``S``, and ``phi`` the dispersion, the
classical covariance is ``phi B``. The others are ``B (c M + phi S) B``, where ``M`` sums the outer products of the
scores of the rows or groups, and ``c`` is the small-sample correction. Under a penalty both are Bayesian.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from schuss.data.blocks import Array
from schuss.errors import DataError, format_option
from schuss.formulas.losses import SquaredError
from schuss.inference.diagnostics import Diagnosis, describe_reliability
from schuss.inference.passes.group_sums import sum_group_products
from schuss.inference.passes.likelihoods import compute_log_likelihood, has_estimated_dispersion
from schuss.inference.passes.row_sums import LikelihoodPoint, SummaryRequest, sum_summary_terms
from schuss.inference.refinement import PenalizedLikelihood
from schuss.inference.result import Inference

LEVERAGE_POWERS = {"HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}


class CovarianceRequest(NamedTuple):
    """What `compute_inference` needs besides the optimum. ``memory_budget`` is in bytes.

    ``estimated_parameter_count`` counts the loss's own parameters that were fitted, for the AIC. An additive model
    has its own ``dispersion``, and ``min_parameter_count`` includes the degrees of freedom outside its core.
    """

    kind: str
    row_count: int
    observation_count: float
    has_exposure: bool
    null_deviance: float | None
    estimated_parameter_count: int
    memory_budget: int
    dispersion: float | None = None
    min_parameter_count: float = 0.0


def compute_inference(
    likelihood: PenalizedLikelihood,
    point: LikelihoodPoint,
    value: float,
    factor: Array,
    diagnosis: Diagnosis,
    request: CovarianceRequest,
) -> Inference:
    """Return the covariance and the statistics at the minimizer ``point``, where ``likelihood`` has this ``value``.

    ``factor @ factor.T`` is ``B``. This takes a pass, and clustered errors take at least one more.
    """
    loss = point.data_fit.loss
    observation_count = request.observation_count
    is_bayesian = bool(likelihood.strengths.any())
    penalty = factor.T @ likelihood.build_penalty_matrix(point) @ factor if is_bayesian else np.zeros((1, 1))
    parameter_count = max(len(factor) - float(np.trace(penalty)), request.min_parameter_count)
    residual_degrees = observation_count - parameter_count
    _check_residual_degrees(observation_count, parameter_count)

    is_free = has_estimated_dispersion(loss)
    penalty_value = likelihood.compute_penalty(point)
    likelihood_dispersion = 2 * (value - penalty_value) / observation_count if is_free else 1.0
    power = LEVERAGE_POWERS.get(request.kind)
    information_factor = _convert_to_stored(point, factor.T) if power else None
    summary_request = SummaryRequest(likelihood_dispersion, request.has_exposure, power, information_factor)
    sums = likelihood.executor.map_reduce(sum_summary_terms, point, summary_request)
    assert sums is not None  # a fit has rows
    pearson_dispersion = sums.pearson / residual_degrees
    dispersion = request.dispersion or (pearson_dispersion if is_free else 1.0)

    products = sums.score_products
    group_count = None
    correction = observation_count / residual_degrees if request.kind == "HC1" else 1.0
    if request.kind == "clustered":
        products, group_count = sum_group_products(likelihood.executor, point, request.row_count, request.memory_budget)
        _check_group_count(group_count)
        correction = group_count / (group_count - 1) * (observation_count - 1) / residual_degrees
    if products is None:
        covariance_factor = factor * math.sqrt(dispersion)
    else:
        covariance_factor = factor @ _compute_root(correction * factor.T @ products @ factor + dispersion * penalty)

    deviance = max(2 * sums.value, 0.0)
    log_likelihood = compute_log_likelihood(
        loss, sums.saturated_log_likelihood, deviance, observation_count, likelihood_dispersion
    )
    if point.data_fit.target_transform.class_weights is not None:
        log_likelihood = math.nan
    t_degrees = residual_degrees if group_count is None else float(group_count - 1)
    return Inference(
        kind=request.kind,
        is_bayesian=is_bayesian,
        is_conditional=False,
        observation_count=observation_count,
        parameter_count=parameter_count,
        group_count=group_count,
        degrees_of_freedom=t_degrees if isinstance(loss, SquaredError) else None,
        dispersion=dispersion,
        pearson_dispersion=_keep_finite(pearson_dispersion),
        deviance=deviance,
        null_deviance=request.null_deviance,
        log_likelihood=_keep_finite(log_likelihood),
        aic=_keep_finite(2 * (parameter_count + is_free + request.estimated_parameter_count - log_likelihood)),
        notes=diagnosis.notes + describe_reliability(group_count, sums.exact_row_count),
        factor=_convert_to_stored(point, covariance_factor.T),
        null_directions=diagnosis.null_directions,
        status=diagnosis.status,
        totals=sums.totals,
    )


def _convert_to_stored(point: LikelihoodPoint, vectors: Array) -> Array:
    """Return flattened working ``vectors`` as stored parameters of shape (len(vectors), contrasts, features + 1)."""
    return point.design.to_stored(vectors.reshape(len(vectors), len(point.params), point.design.size))


def _compute_root(matrix: Array) -> Array:
    """Return ``R`` with ``R R' = matrix``, by pivoted Cholesky. With few groups the matrix is singular."""
    if not matrix.size:
        return matrix
    upper, pivots, rank, _ = lapack.dpstrf(matrix)
    root = np.empty((len(matrix), rank))
    root[pivots - 1] = np.triu(upper[:rank]).T
    return root


def _keep_finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _check_residual_degrees(observation_count: float, parameter_count: float) -> None:
    if observation_count <= parameter_count:
        raise DataError(
            f"{format_option('covariance')} needs more observations than coefficients, but the features can fit all "
            f"{observation_count:,.10g} observations exactly. "
            f"Use fewer columns, or a positive {format_option('alpha')}."
        )


def _check_group_count(group_count: int) -> None:
    if group_count < 2:
        raise DataError(f"Clustered errors need at least 2 groups, but {format_option('groups')} has a single value.")
