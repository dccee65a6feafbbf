"""The Newton certificate: a safeguarded estimate of the optimality gap from the Newton decrement. It is not a proof.

Let ``D`` be the largest decrease of the quadratic model at an iterate: for a smooth objective, half the squared
Newton decrement ``g' H^-1 g``. An iterate with objective ``F`` is certified if ``G <= tol * (F - G)``, where::

    G = (sqrt(MARGIN * (D + remainder) + offset) + sqrt(bias))^2

Each term guards against a way in which ``D`` could understate the gap:

- ``remainder`` bounds what an inexact minimization of the model has left.
- Some rows, such as an outlier, lose their curvature along the step. ``D`` is that of a relaxed model without their
  curvature, which starts ``offset`` below the objective.
- `MARGIN` covers the sampling error, and a change of the remaining curvature by up to half.
- ``bias`` is how far a smoothed loss lies above the exact one. The Newton step's derivatives are a dual point whose
  duality gap has the form above.

References
----------
S. Boyd and L. Vandenberghe. Convex Optimization, Algorithm 9.5. Cambridge University Press, 2004.
"""

import math
from typing import NamedTuple

import numpy as np

from schuss.backends.block_operator import BlockOperator
from schuss.backends.queries import EvaluationPoint
from schuss.data.blocks import Array
from schuss.solvers.convergence import (
    NEWTON_DECREMENT,
    PERFECT_FIT,
    Certificate,
    build_certificate,
    compute_absolute_tolerance,
)
from schuss.solvers.newton.hessian import NewtonStep, QuadraticModel
from schuss.solvers.newton.local_objective import Iterate

MARGIN = 2.5

FITTED_FRACTION = 0.1
"""One-vs-rest outputs whose objectives sum to at most this fraction of the tolerance need no quadratic model."""


class CertificateResult(NamedTuple):
    """A certificate, whose gap may exceed ``tol``, and a more accurate Newton step if computing it produced one."""

    certificate: Certificate
    refined_step: NewtonStep | None = None


def may_be_converged(model: QuadraticModel, step: NewtonStep, tol: float) -> bool:
    """Return False if ``step`` already shows that `compute_certificate`, which reads rows, would fail."""
    value = model.iterate.unsmoothed_value
    max_gap = compute_absolute_tolerance(model.objective.problem, value, tol)
    bound = model.predict_bound(step)
    return value <= max_gap or (bound < max_gap and bound < _compute_max_decrease(model.iterate, max_gap))


def compute_certificate(model: QuadraticModel, step: NewtonStep, tol: float) -> CertificateResult:
    """Return the certificate at the model's iterate. ``step`` is a result of ``model.solve``."""
    objective = model.objective
    value = model.iterate.unsmoothed_value
    max_gap = compute_absolute_tolerance(objective.problem, value, tol)
    if value <= max_gap:  # this is a proof, since no loss is negative
        return CertificateResult(build_certificate(objective.problem, value, value, PERFECT_FIT))
    result = _bound_gap(model, step.trial_params, max_gap)
    is_one_vs_rest = objective.scaling.output_count > 1 and not objective.data_fit.is_multinomial
    if result.certificate.gap > tol and is_one_vs_rest:
        certificate = _bound_gap_without_fitted_outputs(model, step, max_gap)
        if certificate is not None and certificate.gap < result.certificate.gap:
            return CertificateResult(certificate)
    return result


def _compute_max_decrease(iterate: Iterate, max_gap: float) -> float:
    """Return the largest ``D + remainder`` for which ``G`` is at most the absolute ``max_gap``."""
    root = math.sqrt(max_gap) - math.sqrt(max(iterate.smoothing_bias, 0.0))
    return max(root, 0.0) ** 2 / MARGIN


def _bound_gap(
    model: QuadraticModel, trial_params: Array, max_gap: float, excluded_gap: float = 0.0
) -> CertificateResult:
    """Return the certificate for ``G`` plus ``excluded_gap``, the gap of any outputs that ``model`` excludes."""
    iterate = model.iterate
    relaxed_model, offset = model.relax(trial_params)
    max_decrease = max(_compute_max_decrease(iterate, max_gap) - offset / MARGIN, 1e-300)
    step = relaxed_model.solve(0.0, max_decrease, trial_params)
    smoothed_gap = MARGIN * (max(step.predicted_decrease, 0.0) + step.remainder) + max(offset, 0.0)
    gap = (math.sqrt(smoothed_gap) + math.sqrt(max(iterate.smoothing_bias, 0.0))) ** 2 + excluded_gap
    certificate = build_certificate(model.objective.problem, iterate.unsmoothed_value, gap, NEWTON_DECREMENT)
    return CertificateResult(certificate, step if relaxed_model is model else None)


def _bound_gap_without_fitted_outputs(model: QuadraticModel, step: NewtonStep, max_gap: float) -> Certificate | None:
    """Return the certificate in which each one-vs-rest output with an objective near 0 has that objective as its gap.

    A separable class has no smoothed minimizer, so its quadratic model bounds nothing. No loss is negative, so its
    objective does. Return None if there is no such output.
    """
    iterate = model.iterate
    problem = model.objective.problem
    point = EvaluationPoint(problem.data_fit, model.objective.scaling.transform.to_stored(iterate.params))
    losses = problem.executor.map_reduce(sum_output_losses, point)
    values = losses / problem.total_weight + problem.penalty.compute_values(iterate.params)
    is_fitted = values <= FITTED_FRACTION * max_gap / len(values)
    if not is_fitted.any():
        return None
    # With this gradient the excluded outputs are stationary, and the Hessian does not couple them to the others.
    gradient = np.where(is_fitted[:, None], -problem.penalty.compute_l1_subgradient(iterate.params), iterate.gradient)
    trial_params = np.where(is_fitted[:, None], iterate.params, step.trial_params)
    excluded_gap = float(values[is_fitted].sum())
    return _bound_gap(model.with_gradient(gradient), trial_params, max_gap, excluded_gap).certificate


def sum_output_losses(operator: BlockOperator, point: EvaluationPoint) -> Array:
    """Return the weighted sum of the loss over a block's rows, for each output."""
    _, weight, offset, rows = operator.transform_targets(point.data_fit.target_transform)
    scores = operator.compute_scores(rows, point.params)
    if offset is not None:
        scores += offset[rows, None]
    losses, _, _ = operator.compute_loss_terms(point.data_fit, rows, scores)
    return operator.to_host(losses.sum(axis=0) if weight is None else weight[rows] @ losses)
