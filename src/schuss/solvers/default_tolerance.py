"""The relative gap that the automatic solver aims for under ``tol="auto"``."""

import math

from schuss.data.blocks import Array
from schuss.formulas.losses import Binomial, KinkedLoss, LogLoss, NegativeBinomial, Poisson
from schuss.problem.problem import Problem
from schuss.solvers.config import AUTO_TOL
from schuss.solvers.convergence import StopReason, describe_convergence
from schuss.solvers.newton.solver import build_subsampled_newton
from schuss.solvers.state import TrainingState

MAX_COEFFICIENTS = 400
"""A model with more coefficients is fitted for prediction, and its default ``tol`` does not depend on the rows."""

STANDARD_ERRORS = 0.01
"""The default ``tol`` bounds each coefficient's distance from the optimum by this many standard errors."""

NONSMOOTH_SAMPLING_ERRORS = 0.3
MAX_NONSMOOTH_TOL = 1e-2

MIN_TOL = 1e-14
MIN_TAIL_FACTOR = 1e-4


def choose_default_tol(problem: Problem) -> float:
    """Return `AUTO_TOL`, or a smaller power of 10 where that would leave the coefficients visibly inexact.

    An absolute gap ``d`` on ``n`` rows of dispersion ``phi`` lets a coefficient be ``sqrt(2 n d / phi)`` standard
    errors off. The dispersion is 1 for the logistic and Poisson losses, and otherwise at least about the objective.
    """
    if problem.core_candidates is not None and isinstance(problem.loss, KinkedLoss):
        return _choose_nonsmooth_additive_tol(problem)
    tol = AUTO_TOL
    output_count, parameter_count = problem.shape
    is_smooth = not (isinstance(problem.loss, KinkedLoss) or problem.penalty.has_l1)
    if is_smooth and output_count * (parameter_count - 1) <= MAX_COEFFICIENTS:
        row_count = problem.effective_row_count
        if isinstance(problem.loss, LogLoss | Binomial | Poisson | NegativeBinomial):
            row_count = max(row_count * problem.initial_model.loss, problem.row_count)
        tol = STANDARD_ERRORS**2 / (2 * row_count)
    if problem.loss.has_linear_tails:
        tol *= _compute_tail_factor(problem)
    if tol >= AUTO_TOL:
        return AUTO_TOL
    return float(f"1e{math.floor(math.log10(max(tol, MIN_TOL)))}")


def _choose_nonsmooth_additive_tol(problem: Problem) -> float:
    """Return a power of 10 below the sampling error of the objective, which is about ``edf / rows``.

    The exact minimizer interpolates about ``edf`` rows, and its last digits cost a hundred times the rest of the fit.
    """
    curvatures = problem.feature_statistics.variance * problem.initial_model.curvature
    edf = float((curvatures / (curvatures + problem.penalty.l2[:-1] + 1e-300)).sum())
    tol = min(max(NONSMOOTH_SAMPLING_ERRORS * edf / problem.row_count, AUTO_TOL), MAX_NONSMOOTH_TOL)
    return float(f"1e{math.floor(math.log10(tol))}")


def certify_at_auto_tol(problem: Problem, state: TrainingState, params: Array) -> None:
    """Mark a run that stopped short of a stricter default ``tol`` as converged, if it is within `AUTO_TOL`."""
    if state.gap is None:
        newton = build_subsampled_newton(problem, AUTO_TOL, 0, cold=False)
        state.set_certificate(newton.compute_certificate(params))
    if state.gap is not None and state.gap <= AUTO_TOL:
        state.converged = True
        state.stop(StopReason.CONVERGED, describe_convergence(AUTO_TOL))


def _compute_tail_factor(problem: Problem) -> float:
    """Return the loss of a typical row over the mean loss, if a heavy tail makes that small, and otherwise 1."""
    loss = problem.loss
    dispersion = problem.target_dispersion.scale / problem.objective.target_transform.unit
    typical_residual = dispersion + getattr(loss, "epsilon", 0.0)
    typical_loss = loss.value(typical_residual, 0.0) + loss.value(-typical_residual, 0.0)
    if not problem.initial_model.loss > 2 * typical_loss > 0:
        return 1.0
    return max(typical_loss / problem.initial_model.loss, MIN_TAIL_FACTOR)
