"""Continue from the solver's result, until the information matrix is settled to seven digits.

BFGS steps from the exact Hessian at the start need only gradients. Exact Newton steps then finish, or find that some
estimates are infinite.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from schuss.backends.reductions import compute_loss_and_gradient
from schuss.data.blocks import Array
from schuss.errors import DataError, format_option
from schuss.formulas.losses import SquaredError
from schuss.inference.identification import (
    MAX_ACCURATE_INFLATION,
    Factorization,
    IdentifiedDesign,
    factorize_matrix,
    identify_design,
)
from schuss.inference.passes.design import Design
from schuss.inference.passes.row_sums import LikelihoodPoint, QueryRunner, sum_design_products, sum_newton_terms

MAX_SCORE_STEP = 2e-7
"""The estimate is final once a step changes no feature's term in the score by more than this."""

MAX_STEPS = 100
MAX_HALVINGS = 30

MIN_QUASI_NEWTON_STEP = 1e-4
"""From a shorter step, one Newton step reaches `MAX_SCORE_STEP`."""

MAX_QUASI_NEWTON_STEPS = 12
MAX_STEP_RATIO = 0.6

MAX_LEAST_SQUARES_STEPS = 3
MAX_LEAST_SQUARES_DECREMENT = 1e-8
VALUE_TOLERANCE = 1e-10
"""The relative rounding error allowed in the objective."""

# Toward an infinite estimate, each Newton step gains almost nothing and divides the curvature along it by e.
MAX_RECESSION_DECREMENT = 1e-2
MAX_RECESSION_CURVATURE_RATIO = 0.6
RECESSION_STEP_SIZE = 32.0

MIN_RELATIVE_DERIVATIVE = 1e-14
"""Times the mean target, or 1 for classes, this is `LikelihoodPoint.min_derivative` once a recession is found."""


class Iterate(NamedTuple):
    """The penalized half deviance at ``point``, with its gradient and Hessian in working coordinates."""

    point: LikelihoodPoint
    value: float
    gradient: Array
    hessian: Array


@dataclass(frozen=True, eq=False, repr=False)
class PenalizedLikelihood:
    """Half the summed deviance of the rows of ``executor``, plus ``sum(strengths * params^2) / 2``.

    ``mean_curvature`` is the null model's, for a row of weight 1. It relates the penalty to a Gram matrix.
    """

    executor: QueryRunner
    strengths: Array
    total_weight: float
    mean_curvature: float

    def build_penalty_matrix(self, point: LikelihoodPoint) -> Array:
        """Return the Hessian of the penalty in working coordinates."""
        return np.kron(_build_contrast_precision(point), point.design.project_penalty(self.strengths))

    def compute_penalty(self, point: LikelihoodPoint) -> float:
        return float(np.vdot(self._compute_penalty_gradient(point), point.params)) / 2

    def _compute_penalty_gradient(self, point: LikelihoodPoint) -> Array:
        return np.asarray(_build_contrast_precision(point) @ point.params * self.strengths)

    def evaluate_at(self, point: LikelihoodPoint, *, is_expected: bool = False) -> Iterate:
        """Take a pass. If ``is_expected``, the Hessian is the expected information plus the penalty's."""
        sums = self.executor.map_reduce(sum_newton_terms, point, is_expected)
        assert sums is not None  # a fit has rows
        value, gradient, hessian = sums
        if self.strengths.any():
            hessian = hessian + self.build_penalty_matrix(point)
        return self._add_penalty(Iterate(point, value, gradient, hessian))

    def move_to(self, iterate: Iterate, point: LikelihoodPoint) -> Iterate:
        """Take a cheaper pass, for the iterate at ``point`` with the Hessian of ``iterate``."""
        value, _, gradient = self.executor.map_reduce(compute_loss_and_gradient, point.evaluation_point)
        return self._add_penalty(Iterate(point, value, gradient[-len(point.params) :], iterate.hessian))

    def _add_penalty(self, iterate: Iterate) -> Iterate:
        """Add the penalty to the loss and to its stored gradient, which then becomes a working one."""
        point, value, gradient, hessian = iterate
        if self.strengths.any():
            value += self.compute_penalty(point)
            gradient = gradient + self._compute_penalty_gradient(point)
        return Iterate(point, value, point.design.project_rows(gradient).ravel(), hessian)

    def identify_features(self, point: LikelihoodPoint) -> IdentifiedDesign:
        """Apply `identify_design` under the rows' own weights, so that separation is not taken for collinearity."""

        def compute_gram(design: Design) -> Array:
            gram = self.executor.map_reduce(sum_design_products, dataclasses.replace(point, design=design))
            return np.asarray(gram + design.project_penalty(self.strengths / self.mean_curvature))

        return identify_design(point.design, compute_gram, self.total_weight)


def _build_contrast_precision(point: LikelihoodPoint) -> Array:
    """Return the quadratic form in the contrasts that equals the least sum of squares of all classes' coefficients."""
    count = len(point.params)
    return np.eye(count) - (1 / (count + 1) if point.data_fit.is_multinomial else 0.0)


class Optimum(NamedTuple):
    """The minimizer, its value, and the factor of its Hessian, whose null vectors lead to infinite estimates.

    ``gap`` is the decrease that the last Newton step predicted.
    """

    point: LikelihoodPoint
    value: float
    gap: float
    factorization: Factorization
    identified: IdentifiedDesign


def find_optimum(likelihood: PenalizedLikelihood, point: LikelihoodPoint) -> Optimum:
    """Minimize ``likelihood`` from ``point``, with the coefficients of collinear features at 0."""
    iterate = likelihood.evaluate_at(point)
    factorization = factorize_matrix(iterate.hessian)
    identified = IdentifiedDesign(point.design, np.zeros(0, int), np.zeros((0, point.params.shape[1])))
    if factorization.max_inflation > MAX_ACCURATE_INFLATION:
        identified = likelihood.identify_features(point)
        params = point.params.copy()
        for index, null_vector in zip(identified.collinear_indices, identified.null_vectors, strict=True):
            params -= np.outer(params[:, index], null_vector)
        params[:, identified.collinear_indices] = 0
        iterate = likelihood.evaluate_at(dataclasses.replace(point, design=identified.design, params=params))
        factorization = factorize_matrix(iterate.hessian)
    if isinstance(point.data_fit.loss, SquaredError):
        iterate = _solve_least_squares(likelihood, iterate, factorization)
    else:
        iterate, factorization = _run_newton(likelihood, iterate, factorization)
    step = _compute_step(iterate, factorization)
    gap = abs(float(step @ iterate.gradient)) / 2
    return Optimum(_apply_step(iterate.point, step), iterate.value, gap, factorization, identified)


def _compute_step(iterate: Iterate, factorization: Factorization) -> Array:
    """Return the Newton step in working coordinates."""
    step: Array = -factorization.factor @ (iterate.gradient @ factorization.factor)
    return step


def _apply_step(point: LikelihoodPoint, step: Array) -> LikelihoodPoint:
    return point.with_params(point.params + point.design.to_stored(step.reshape(len(point.params), -1)))


def _measure_step(point: LikelihoodPoint, step: Array) -> float:
    """Return the largest typical change that ``step`` makes to one feature's term in the score."""
    return float(np.abs(step.reshape(len(point.params), -1) * point.design.working_scale).max(initial=0.0))


def _solve_least_squares(likelihood: PenalizedLikelihood, iterate: Iterate, factorization: Factorization) -> Iterate:
    """Return an iterate one step from the optimum. A step is exact but for rounding errors, which the next removes."""
    for _ in range(MAX_LEAST_SQUARES_STEPS):
        step = _compute_step(iterate, factorization)
        if -step @ iterate.gradient <= MAX_LEAST_SQUARES_DECREMENT * iterate.value:
            break
        iterate = likelihood.move_to(iterate, _apply_step(iterate.point, step))
    return iterate


def _run_quasi_newton(likelihood: PenalizedLikelihood, iterate: Iterate, factorization: Factorization) -> Iterate:
    """Take BFGS steps from the Hessian of ``iterate`` while they shrink fast. Return the last point's exact iterate."""
    factor = factorization.factor
    start = iterate
    step = _compute_step(iterate, factorization)
    size = _measure_step(iterate.point, step)
    for _ in range(MAX_QUASI_NEWTON_STEPS):
        trial = likelihood.move_to(iterate, _apply_step(iterate.point, step))
        change = trial.gradient - iterate.gradient
        curvature = step @ change
        if not (curvature > 0 and _is_descent(likelihood, iterate, trial)):
            break
        # The BFGS update of the inverse Hessian, in product form.
        direction = -(iterate.gradient @ factor)
        direction /= math.sqrt(curvature * (direction @ direction))
        factor = factor + np.outer(step, direction - change @ factor / curvature)
        iterate = trial
        step = -factor @ (iterate.gradient @ factor)
        previous_size, size = size, _measure_step(iterate.point, step)
        if size > MAX_STEP_RATIO * previous_size:
            break
        if size * size <= MAX_SCORE_STEP * previous_size / 4:  # the step after this one should be below the limit
            return likelihood.evaluate_at(_apply_step(iterate.point, step))
    return start if iterate is start else likelihood.evaluate_at(iterate.point)


def _run_newton(
    likelihood: PenalizedLikelihood, iterate: Iterate, factorization: Factorization
) -> tuple[Iterate, Factorization]:
    """Return an iterate one negligible step from the optimum, and the factor of its Hessian.

    The steps are damped. Along a recession they are extended, until the separated rows have no weight.
    """
    if _measure_step(iterate.point, _compute_step(iterate, factorization)) > MIN_QUASI_NEWTON_STEP:
        iterate = _run_quasi_newton(likelihood, iterate, factorization)
        factorization = factorize_matrix(iterate.hessian)
    is_receding = False
    previous_size = math.inf
    for _ in range(MAX_STEPS):
        step = _compute_step(iterate, factorization)
        size = _measure_step(iterate.point, step)
        # Rounding errors of ill-conditioned features can keep the steps above the limit.
        is_stalled = previous_size / 2 < size < math.sqrt(MAX_SCORE_STEP) and not is_receding
        if size <= MAX_SCORE_STEP or is_stalled:
            return iterate, factorization
        previous_size = size
        if is_receding:
            min_derivative = MIN_RELATIVE_DERIVATIVE * likelihood.mean_curvature
            iterate = iterate._replace(point=dataclasses.replace(iterate.point, min_derivative=min_derivative))
        decrement = -float(step @ iterate.gradient)
        iterate = _search_line(likelihood, iterate, step * (RECESSION_STEP_SIZE if is_receding else 1.0))
        curvature_ratio = float(step @ iterate.hessian @ step / decrement)
        is_small_gain = decrement < MAX_RECESSION_DECREMENT * max(1.0, likelihood.mean_curvature)
        is_receding = not is_receding and is_small_gain and curvature_ratio < MAX_RECESSION_CURVATURE_RATIO
        factorization = factorize_matrix(iterate.hessian)
    raise _build_convergence_error()


def _search_line(likelihood: PenalizedLikelihood, iterate: Iterate, step: Array) -> Iterate:
    """Return the first iterate that does not raise the objective, halving ``step`` each time."""
    for _ in range(MAX_HALVINGS):
        trial = likelihood.evaluate_at(_apply_step(iterate.point, step))
        if _is_descent(likelihood, iterate, trial):
            return trial
        step = step / 2
    raise _build_convergence_error()


def _is_descent(likelihood: PenalizedLikelihood, iterate: Iterate, trial: Iterate) -> bool:
    """Return whether the objective at ``trial`` is at most that at ``iterate``, up to rounding errors."""
    magnitude = abs(iterate.value) + likelihood.total_weight * likelihood.mean_curvature * 1e-3
    return trial.value <= iterate.value + VALUE_TOLERANCE * magnitude


def _build_convergence_error() -> DataError:
    return DataError(
        f"{format_option('covariance')} needs the exact optimum, which Newton's method did not reach. "
        f"Remove nearly collinear or extreme columns, or give {format_option('alpha')} a positive value."
    )
