"""The objective in the Newton solver's local coordinates: on centered columns, optionally smoothed or subsampled."""

import dataclasses
import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from schuss.backends import reductions
from schuss.backends.block_operator import BlockOperator
from schuss.backends.queries import DiagonalMetric, EvaluationPoint, HessianSample, Subsample
from schuss.backends.sampled_hessian import compute_hessian, draw_sample
from schuss.data.blocks import Array
from schuss.formulas.losses import KinkedLoss
from schuss.problem.problem import Evaluation, Problem

TINY_WORK = 3e5
"""Up to this many products in a pass, every row enters the Hessian and polishing past ``tol`` is nearly free."""

SMALL_WORK = 20 * TINY_WORK
"""Up to this many products in a pass, extra passes of the line search cost less than extra Newton steps."""

ROW_COST = 15
"""The cost of evaluating one row's loss, in products."""

SUBSAMPLE_PRIOR_ROWS = 30.0
"""On a subsample, each coefficient gets the L2 penalty of this many typical rows that favor 0."""

MIN_RELATIVE_CURVATURE = 1e-19
"""Times the reference diagonal, a curvature that keeps steps finite and is too small to hide a real descent."""

NO_GRADIENT = np.zeros(0)


def is_tiny(problem: Problem) -> bool:
    """Return whether a pass takes at most `TINY_WORK` products."""
    entry_count = problem.feature_statistics.summary.entry_count
    return (entry_count + ROW_COST * problem.row_count) * problem.shape[0] <= TINY_WORK


class HessianSampling(NamedTuple):
    """The seed of a Hessian sample, and the probability of a row of average importance. None takes every row."""

    seed: int
    fraction: float | None


class ProblemScaling:
    """The local coordinates and the size of a problem, from its feature statistics.

    Local coordinates center every column at its mean if there is an intercept, which decouples the intercept from the
    coefficients. ``reference_diagonal`` is the diagonal of the loss's Hessian at the null model. It and ``free_mask``
    have an entry for each parameter of one output.
    """

    def __init__(self, problem: Problem) -> None:
        statistics = problem.feature_statistics
        fit_intercept = problem.objective.fit_intercept
        curvature = problem.initial_model.curvature
        self.problem = problem
        self.center = statistics.mean if fit_intercept else np.zeros(len(statistics.mean))
        self.transform = problem.transform.with_center(self.center)

        second_moments = statistics.variance if fit_intercept else statistics.variance + statistics.mean**2
        self.reference_diagonal = np.empty(len(second_moments) + 1)
        self.reference_diagonal[:-1] = second_moments * curvature
        self.reference_diagonal[-1] = curvature
        # A column that is constant in a sketch of the rows may still vary.
        self.free_mask = self.reference_diagonal > (0.0 if statistics.is_exact else -1.0)
        self.free_mask[:-1] &= ~problem.objective.frozen
        self.free_mask[-1] = fit_intercept
        self.free_columns = self.free_mask[:-1].nonzero()[0]

        self.output_count = problem.shape[0]
        self.variable_count = self.output_count * (len(self.free_columns) + 1)
        self.entry_count = statistics.summary.entry_count
        self.entries_per_row = self.entry_count / problem.row_count
        self.is_tiny = is_tiny(problem)
        self.is_small = self.entry_count * self.output_count <= SMALL_WORK
        self.has_checked_rows = False

    @cached_property
    def metric(self) -> DiagonalMetric:
        """A norm that is large for a row with rare values, unless the penalty dominates those columns."""
        curvatures = (self.reference_diagonal + self.problem.penalty.l2)[:-1]
        precision = self.free_mask[:-1] * self.problem.initial_model.curvature / (curvatures + (curvatures == 0))
        return DiagonalMetric(self.center, precision, self.problem.feature_statistics.has_no_zeros)

    @cached_property
    def gradient_scale(self) -> Array:
        """The factor that turns a sum over the rows into a mean, or 0 for a parameter that is not free."""
        return self.free_mask / self.problem.total_weight

    @cached_property
    def use_float32(self) -> bool:
        """Whether sampled Gram matrices are large, within float32's range, and penalized above its rounding errors."""
        if self.is_tiny or len(self.free_columns) < 100:
            return False
        diagonal = self.reference_diagonal[self.free_columns]
        relative_l2 = self.problem.penalty.l2[self.free_columns] / (diagonal + 1e-300)
        return bool(relative_l2.min() > 1e-5 and 1e-20 < diagonal.max() < 1e20)

    def build_sample(self, point: EvaluationPoint, sampling: HessianSampling) -> HessianSample:
        """Return the query for a sampled Hessian at ``point``."""
        return HessianSample(point, self.metric, sampling.seed, sampling.fraction, self.use_float32)

    def to_local(self, params: Array) -> Array:
        """Convert the training state's parameters, and project them onto the bounds.

        A constant column's contribution moves to the intercept.
        """
        local_params = self.problem.transform.convert_to(self.transform, params)
        local_params *= self.free_mask
        self.remove_class_shift(local_params)
        return self.problem.penalty.project(local_params)

    def from_local(self, params: Array) -> Array:
        """Convert local parameters to the coordinates of the training state."""
        return self.transform.convert_to(self.problem.transform, params)

    def remove_class_shift(self, params: Array) -> None:
        """Center a multinomial model's ``params`` over the classes, in place, except under an L1 term or a bound.

        A common shift changes no probability, so no Newton step removes it.
        """
        if self.problem.data_fit.is_multinomial:
            params -= params.sum(axis=0) / len(params) * ~self.problem.penalty.nonsmooth_mask

    def compute_squared_norm(self, step: Array) -> float:
        """Return the squared norm of ``step`` under the reference diagonal."""
        return float((np.square(step) @ self.reference_diagonal).sum())


class Iterate(NamedTuple):
    """Local parameters, the objective there, and the gradient of all but its L1 term, or `NO_GRADIENT`.

    ``value`` is for the smoothed loss, if it is smoothed. A pass of `LocalObjective.evaluate_at` also records its
    ``point``, under which the executor caches the rows' curvatures, and the ``hessian`` if it formed one.
    """

    params: Array
    value: float
    unsmoothed_value: float
    gradient: Array
    point: EvaluationPoint | None = None
    hessian: Array | None = None

    @property
    def smoothing_bias(self) -> float:
        return self.value - self.unsmoothed_value


def _compute_gradient_and_hessian(
    operator: BlockOperator, sample: HessianSample, columns: Array | None
) -> tuple[float, float, Array, Array | None]:
    """Return a block's loss, unsmoothed loss, gradient and sampled Hessian. Without ``columns``, only draw its rows."""
    sums = reductions.compute_loss_and_gradient(operator, sample.point)
    if columns is None:
        draw_sample(operator, sample)
        return *sums, None
    return *sums, compute_hessian(operator, sample, columns)


class LocalObjective:
    """The function that one Newton step minimizes.

    Parameters
    ----------
    scaling
        Defines the coordinates.
    smoothing
        The width to which a non-smooth loss is smoothed.
    subsample
        The rows of a warm-up stage, or None for all rows.
    problem
        Replaces ``scaling.problem``, from which it may differ only in its penalty.
    """

    def __init__(
        self,
        scaling: ProblemScaling,
        smoothing: float = 0.0,
        subsample: Subsample | None = None,
        problem: Problem | None = None,
    ) -> None:
        self.scaling = scaling
        self.subsample = subsample
        self.problem = problem = problem or scaling.problem
        self.row_count = problem.row_count * (subsample.fraction if subsample else 1.0)
        self.data_fit = problem.data_fit
        self.is_smoothed = False
        if isinstance(problem.loss, KinkedLoss):
            self.data_fit = dataclasses.replace(
                self.data_fit, loss=dataclasses.replace(problem.loss, smoothing=smoothing)
            )
            self.is_smoothed = True
        self.penalty = problem.penalty
        if subsample is not None:
            row_curvature = scaling.reference_diagonal[:-1] / np.maximum(problem.feature_statistics.density, 1e-300)
            prior_weight = SUBSAMPLE_PRIOR_ROWS * (1 - subsample.fraction) / self.row_count
            self.penalty = self.penalty.add_l2(np.append(row_curvature * prior_weight, 0.0))

    @cached_property
    def min_diagonal(self) -> Array:
        """The L2 term, plus the curvature that keeps steps finite."""
        diagonal: Array = self.penalty.l2 + MIN_RELATIVE_CURVATURE * self.scaling.reference_diagonal
        return diagonal

    def compute_added_diagonal(self, damping: float) -> Array:
        """Return the diagonal that a quadratic model adds to the Hessian of the loss: the L2 term and the damping."""
        return self.min_diagonal + damping * self.scaling.reference_diagonal if damping else self.min_diagonal

    def build_point(self, params: Array) -> EvaluationPoint:
        """Return the query for the loss at the local ``params``."""
        return EvaluationPoint(self.data_fit, self.scaling.transform.to_stored(params), self.subsample)

    def evaluate_at(
        self, params: Array, sampling: HessianSampling | None = None, *, forms_hessian: bool = True
    ) -> Iterate:
        """Take one pass. With ``sampling`` it also draws a sample, and may form its Hessian in all free columns."""
        scaling = self.scaling
        executor = self.problem.executor
        point = self.build_point(params)
        hessian = None
        if sampling is None:
            loss, unsmoothed_loss, gradient = executor.map_reduce(reductions.compute_loss_and_gradient, point)
        else:
            loss, unsmoothed_loss, gradient, hessian = executor.map_reduce(
                _compute_gradient_and_hessian,
                scaling.build_sample(point, sampling),
                scaling.free_columns if forms_hessian else None,
            )
        if not (scaling.has_checked_rows or math.isfinite(loss + gradient.sum())):
            self.problem.check_rows()
            scaling.has_checked_rows = True
        weight = self.problem.total_weight
        penalty = self.penalty.compute_value(params)
        gradient = self.normalize_gradient(gradient)
        gradient += self.penalty.compute_l2_gradient(params)
        return Iterate(params, loss / weight + penalty, unsmoothed_loss / weight + penalty, gradient, point, hessian)

    def normalize_gradient(self, gradient_sum: Array) -> Array:
        """Convert a gradient summed over the stored rows, in place, to the mean gradient in local coordinates."""
        gradient = self.scaling.transform.gradient_from_stored(gradient_sum)
        gradient *= self.scaling.gradient_scale
        return gradient

    def to_evaluation(self, iterate: Iterate) -> Evaluation:
        """Return an iterate of a smooth loss on all rows in the terms of `Problem.compute_value_and_gradient`."""
        gradient = iterate.gradient
        if gradient.size:
            gradient = gradient - self.penalty.compute_l2_gradient(iterate.params)
            gradient = self.scaling.transform.convert_gradient_to(self.problem.transform, gradient)
        loss = max(iterate.unsmoothed_value - self.penalty.compute_value(iterate.params), 0.0)
        return Evaluation(iterate.unsmoothed_value, loss, gradient)
