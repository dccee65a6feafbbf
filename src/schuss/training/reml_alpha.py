"""``alpha="auto"`` with few rows for each coefficient: the L2 strength that maximizes the restricted likelihood.

Each round diagonalizes the quadratic model of the loss at the current minimizer. The minimizer, its effective degrees
of freedom and its loss are then known at every ``alpha``, so the Fellner-Schall iteration reads no rows. For least
squares that model is exact, and one round suffices.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from schuss.backends.block_operator import BlockOperator
from schuss.backends.queries import EvaluationPoint
from schuss.data.blocks import Array
from schuss.formulas.losses import Binomial, LogLoss, NegativeBinomial, Poisson
from schuss.formulas.reml import compute_fellner_schall_strength
from schuss.options import Settings
from schuss.problem.problem import Problem
from schuss.solvers.newton.cholesky_model import CholeskyModel
from schuss.solvers.newton.local_objective import HessianSampling, LocalObjective, ProblemScaling
from schuss.solvers.selection import approximate_solution

MAX_ROWS_PER_COEFFICIENT = 20
"""With more rows, the prior of one row is as accurate."""

MAX_COEFFICIENTS = 1000

MIN_ROWS = 10
"""Fewer rows cannot tell the signal from the noise."""

MIN_RELATIVE_ALPHA = 1e-4
"""Times the prior of one row, the least ``alpha``. It keeps a perfect fit well conditioned."""

MAX_RELATIVE_ALPHA = 1e3
"""Times the largest eigenvalue, the greatest ``alpha``. It stands for infinity, where the features explain nothing."""

MAX_ROUNDS = 8
ROUND_LOG_TOL = 0.25
"""Rounds end when one changes the logarithm of ``alpha`` by less than this. The next would change it far less."""

MAX_UPDATES = 200
UPDATE_LOG_TOL = 1e-3
MINIMIZER_TOL = 1e-3

NULL_EIGENVALUE = 1e-10
"""A direction of the unpenalized parameters, scaled to a unit diagonal, is redundant below this curvature."""


def should_estimate_alpha(problem: Problem, settings: Settings) -> bool:
    """Return whether ``alpha="auto"`` means `estimate_alpha`, for a ``problem`` that has the default of one row."""
    if not (isinstance(settings.alpha, str) and settings.alpha == "auto" and problem.objective.alpha):
        return False
    coefficient_count = problem.shape[0] * (problem.shape[1] - 1)
    loss = problem.loss
    return (
        problem.effective_row_count < MAX_ROWS_PER_COEFFICIENT * coefficient_count
        and problem.row_count >= MIN_ROWS
        and coefficient_count <= MAX_COEFFICIENTS
        and (problem.is_least_squares or loss.link in ("logit", "log", "proportion"))
        and loss.is_built_in()
        and not problem.objective.l1_ratio
        and settings.model == "linear"
        and settings.defaults_version >= 2
    )


class RidgeSpectrum(NamedTuple):
    """The quadratic model of the mean loss, minimized over the unpenalized parameters.

    In the coordinates ``z`` in which the penalty is ``alpha / 2 * |z|^2`` and the Hessian is diagonal, the model is
    ``null_loss - projections @ z + eigenvalues @ z^2 / 2``. The local parameters are ``origin + basis @ z``.
    """

    eigenvalues: Array
    projections: Array
    null_loss: float
    unpenalized_rank: int
    origin: Array
    basis: Array

    def compute_minimizer(self, alpha: float) -> Array:
        """Return the ``z`` that minimizes the model plus the penalty."""
        minimizer: Array = self.projections / (self.eigenvalues + alpha)
        return minimizer

    def compute_edf(self, alpha: float) -> float:
        """Return the effective degrees of freedom of the penalized parameters."""
        return float((self.eigenvalues / (self.eigenvalues + alpha)).sum())


def estimate_alpha(problem: Problem, params: Array, seed: int) -> tuple[Problem, Array]:
    """Return ``problem`` at the estimated ``alpha``, and approximately its minimizer. ``params`` is the start."""
    default_alpha = problem.objective.alpha
    is_model_exact = problem.is_least_squares and not problem.penalty.has_bounds
    scaling = ProblemScaling(problem)
    for _ in range(MAX_ROUNDS):
        previous_alpha = problem.objective.alpha
        if not is_model_exact:
            params = approximate_solution(problem, params, MINIMIZER_TOL, seed)
        spectrum = _compute_spectrum(LocalObjective(scaling, problem=problem), scaling.to_local(params))
        if not spectrum.eigenvalues.any():
            break
        dispersion = (
            None if problem.is_least_squares else _estimate_dispersion(problem, params, spectrum, default_alpha)
        )
        min_alpha = MIN_RELATIVE_ALPHA * default_alpha
        alpha = _iterate_updates(spectrum, problem.effective_row_count, dispersion, previous_alpha, min_alpha)
        problem = problem.with_objective(alpha=alpha)
        if is_model_exact:
            local_params = spectrum.origin + spectrum.basis @ spectrum.compute_minimizer(alpha)
            return problem, scaling.from_local(local_params.reshape(params.shape))
        if abs(math.log(alpha / previous_alpha)) <= ROUND_LOG_TOL:
            break
    return problem, params


def _iterate_updates(
    spectrum: RidgeSpectrum, row_count: float, dispersion: float | None, alpha: float, min_alpha: float
) -> float:
    """Return the fixed point of the update from ``alpha``. A ``dispersion`` of None is that of least squares."""
    max_alpha = MAX_RELATIVE_ALPHA * float(spectrum.eigenvalues.max())
    for _ in range(MAX_UPDATES):
        minimizer = spectrum.compute_minimizer(alpha)
        squared_norm = float(minimizer @ minimizer)
        edf = spectrum.compute_edf(alpha)
        if dispersion is None:
            loss = spectrum.null_loss - (float(spectrum.projections @ minimizer) + alpha * squared_norm) / 2
            row_dispersion = 2 * loss / max(row_count - spectrum.unpenalized_rank - edf, 1e-9)
        else:
            row_dispersion = dispersion / row_count
        previous_alpha = alpha
        alpha = max(min(compute_fellner_schall_strength(row_dispersion, edf, squared_norm), max_alpha), min_alpha)
        if abs(math.log(alpha / previous_alpha)) <= UPDATE_LOG_TOL:
            break
    return alpha


def _compute_spectrum(objective: LocalObjective, params: Array) -> RidgeSpectrum:
    """Diagonalize the model at the local ``params``. A coefficient that a bound holds at 0 stays there."""
    scaling = objective.scaling
    penalty = objective.penalty
    iterate = objective.evaluate_at(params)
    assert iterate.point is not None
    columns = scaling.free_columns
    columns = columns[(params.any(axis=0) | ~penalty.nonsmooth_mask)[columns]]
    sample = scaling.build_sample(iterate.point, HessianSampling(0, None))
    model = CholeskyModel(objective, iterate, dataclasses.replace(sample, use_float32=False), columns)

    strengths = penalty.l2[model.column_indices] / objective.problem.objective.alpha
    is_penalized = strengths > 0
    scale = 1 / np.sqrt(np.where(is_penalized, strengths, model.matrix.diagonal() + 1e-300))
    hessian = model.matrix * scale * scale[:, None]
    x = model.gather_values(params) / scale
    gradient = model.gather_values(iterate.gradient - penalty.compute_l2_gradient(params)) * scale
    response = hessian @ x - gradient
    loss_at_zero = iterate.value - penalty.compute_value(params) + float(x @ (response - gradient)) / 2

    # Eliminate the unpenalized parameters. `root @ root.T` is the pseudo-inverse of their block.
    block_eigenvalues, block_vectors = np.linalg.eigh(hessian[np.ix_(~is_penalized, ~is_penalized)])
    is_identified = block_eigenvalues > NULL_EIGENVALUE
    root = block_vectors[:, is_identified] / np.sqrt(block_eigenvalues[is_identified])
    coupling = hessian[np.ix_(is_penalized, ~is_penalized)] @ root
    block_response = response[~is_penalized] @ root
    eigenvalues, vectors = np.linalg.eigh(hessian[np.ix_(is_penalized, is_penalized)] - coupling @ coupling.T)

    origin = np.zeros(params.size)
    basis = np.zeros((params.size, len(eigenvalues)))
    unpenalized_indices = model.flat_indices[~is_penalized]
    origin[unpenalized_indices] = scale[~is_penalized] * (root @ block_response)
    basis[unpenalized_indices] = -scale[~is_penalized, None] * (root @ (coupling.T @ vectors))
    basis[model.flat_indices[is_penalized]] = scale[is_penalized, None] * vectors
    return RidgeSpectrum(
        eigenvalues=eigenvalues.clip(0),
        projections=(response[is_penalized] - coupling @ block_response) @ vectors,
        null_loss=loss_at_zero - float(block_response @ block_response) / 2,
        unpenalized_rank=root.shape[1],
        origin=origin,
        basis=basis,
    )


def _estimate_dispersion(problem: Problem, params: Array, spectrum: RidgeSpectrum, default_alpha: float) -> float:
    """Return the loss over the negative log likelihood: the variance of the rows' derivatives over their curvature."""
    if isinstance(problem.loss, LogLoss | Binomial):
        return 1.0
    row_count = problem.effective_row_count
    point = EvaluationPoint(problem.data_fit, problem.transform.to_stored(params))
    squared_derivative, curvature = problem.executor.map_reduce(_sum_information, point)
    residual_count = row_count - spectrum.unpenalized_rank - spectrum.compute_edf(problem.objective.alpha)
    dispersion = squared_derivative / curvature * row_count / max(residual_count, 1.0)
    if isinstance(problem.loss, Poisson | NegativeBinomial):
        # The default is the likelihood's own dispersion over the rows: 1 for counts, and less for rates.
        return max(dispersion, default_alpha * row_count)
    return dispersion


def _sum_information(operator: BlockOperator, point: EvaluationPoint) -> tuple[float, float]:
    """Return the weighted sums of the loss's squared derivative and of its curvature."""
    _, weight, offset, rows = operator.transform_targets(point.data_fit.target_transform)
    if not len(rows):
        return 0.0, 0.0
    scores = operator.compute_scores(rows, point.params)
    if offset is not None:
        scores += offset[rows, None]
    _, derivatives, curvatures = operator.compute_loss_terms(point.data_fit, rows, scores)
    weights = 1.0 if weight is None else weight[rows, None]
    return float((weights * derivatives**2).sum()), float((weights * curvatures).sum())
