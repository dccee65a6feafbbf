"""The Hessian strategy of exact Newton, for a smooth loss on rows in memory that have few features or are few.

For a generalized linear model this is iteratively reweighted least squares. The Hessian ``sum_i c_i x_i x_i'`` covers
every row, and each pass revises only the terms whose second derivative ``c_i`` has changed. With very many rows for
each column it is thinned to every ``stride``-th tile of rows.

Whatever is hard, such as separable classes or an outlier that dominates the curvature, raises `HessianFailure` and is
left to subsampled Newton.
"""

import math
from typing import NamedTuple

from schuss.backends.queries import Subsample
from schuss.data.blocks import Array
from schuss.problem.problem import Problem
from schuss.solvers.convergence import compute_absolute_tolerance
from schuss.solvers.newton.certificate import MARGIN
from schuss.solvers.newton.gram_accumulator import GramMode, Revision
from schuss.solvers.newton.hessian import (
    SUBSAMPLE_GROWTH,
    HessianFailure,
    HessianStrategy,
    NewtonStep,
    build_stage_subsample,
)
from schuss.solvers.newton.incremental_model import REVISE_ALL, IncrementalQuadraticModel, RevisedHessian
from schuss.solvers.newton.linear_algebra import MIN_JITTER
from schuss.solvers.newton.local_objective import NO_GRADIENT, Iterate, LocalObjective, ProblemScaling, is_tiny
from schuss.solvers.newton.state import NewtonState

ROWS_PER_COLUMN = 800
"""At ``tol=1e-4``, a thinned Hessian keeps this many rows for each of at least ten columns."""

MIN_RARE_ROWS = 100
"""A thinned Hessian keeps about this many of the rows in which the rarest column is not zero."""

MAX_NARROW_WIDTH = 40
"""Up to this width, the outer products of all rows cost no more than two passes."""

MAX_CURVATURE_ERROR = 0.3
"""A stored curvature may be off by this fraction, which the certificate's margin covers."""

WARM_UP_CURVATURE_ERROR = 0.2
MIN_STAGE_SIZE = 500
MAX_STEPS = 40

MAX_SETBACKS = 3
"""The strategy fails after more failed certificates and stalled steps than this."""

REVISE_NONE = Revision(0.0, math.inf)
REVISE_STALE = Revision(1 - MAX_CURVATURE_ERROR, 1 + MAX_CURVATURE_ERROR)


def build_revision(max_error: float) -> Revision:
    """Return the revision that keeps each stored curvature within the fraction ``max_error`` of the true one."""
    return Revision(1 - max_error, 1 + max_error) if max_error < MAX_CURVATURE_ERROR else REVISE_STALE


class HessianPlan(NamedTuple):
    """How to form a problem's Hessian, and the cost of that for each row of the data, in float64 products."""

    stride: int
    mode: GramMode
    row_cost: float


def plan_hessian(problem: Problem, tol: float) -> HessianPlan:
    """Return the cheapest Hessian with which one step can still reach ``tol``."""
    width = problem.shape[1]
    statistics = problem.feature_statistics
    needs_full_accuracy = is_tiny(problem) or (problem.is_least_squares and width <= MAX_NARROW_WIDTH)
    min_row_count = ROWS_PER_COLUMN * max(width, 10) * math.sqrt(1e-4 / tol)
    stride = 1
    if problem.row_count >= 2 * min_row_count and not needs_full_accuracy:
        rare_row_count = problem.row_count * float(statistics.density.min(initial=1))
        stride = max(1, int(min(problem.row_count / min_row_count, rare_row_count / MIN_RARE_ROWS)))
    dense_cost = (width + 12) ** 2 / 2
    sparse_cost = 8 * (statistics.summary.entry_count / problem.row_count + 2) ** 2
    if problem.targets.is_sparse and sparse_cost < dense_cost:
        return HessianPlan(stride, GramMode.SPARSE, sparse_cost / stride)
    if needs_full_accuracy:
        return HessianPlan(stride, GramMode.FLOAT64, dense_cost)
    return HessianPlan(stride, GramMode.FLOAT32, dense_cost / 2 / stride)


def estimate_hessian_cost(problem: Problem, tol: float) -> float:
    """Return the cost of one Gram matrix for each row of the data, in float64 products."""
    return plan_hessian(problem, tol).row_cost


class IncrementalHessian(HessianStrategy):
    """Chooses the thinning and the revisions, finishes least squares in closed form, and decides when to fail."""

    name = "exact Newton"
    retains_damping = False
    first_epoch_step_count = 1

    def __init__(self, problem: Problem, tol: float, seed: int) -> None:
        self.problem = problem
        self.tol = tol
        self.seed = seed
        self.scaling = ProblemScaling(problem)
        self.state = NewtonState()
        self.plan = plan_hessian(problem, tol)
        self.revised_hessian = RevisedHessian(self.scaling, self.plan.stride, self.plan.mode)
        self._stage = 0
        self._revision = REVISE_ALL
        self._closed_form_bound = math.inf

    @property
    def rows_read(self) -> float:
        return self.revised_hessian.rows_read

    def count_warm_up_stages(self) -> int:
        if self.problem.is_least_squares and self.plan.stride == 1:
            return 0  # the first step is exact
        width = self.problem.shape[1]
        min_size = max(MIN_STAGE_SIZE, 20 * width, 2 * width**2 / max(self.scaling.entries_per_row, 1))
        return int(math.log(max(self.problem.row_count / min_size, 1), SUBSAMPLE_GROWTH))

    def begin_stage(self, stage: int) -> Subsample | None:
        if stage != self._stage:
            self.revised_hessian.reset(max(1, self.plan.stride // SUBSAMPLE_GROWTH ** max(stage - 1, 0)))
            self._stage = stage
        self._revision = REVISE_STALE
        return build_stage_subsample(self.seed, stage)

    def evaluate_at(self, objective: LocalObjective, params: Array) -> Iterate:
        return self.revised_hessian.run_pass(objective, params, self._revision)

    def build_model(self, objective: LocalObjective, iterate: Iterate) -> IncrementalQuadraticModel:
        if objective.subsample is None and (
            not math.isfinite(iterate.value) or objective.problem.is_separated(iterate.value)
        ):
            raise HessianFailure
        step = NewtonStep(iterate.params, 0.0, self._closed_form_bound) if iterate.gradient is NO_GRADIENT else None
        return IncrementalQuadraticModel(self.revised_hessian, objective, iterate, self.revised_hessian.stride, step)

    def evaluate_step(
        self, objective: LocalObjective, iterate: Iterate, step: NewtonStep, target_gap: float
    ) -> Iterate:
        if objective.subsample is not None:
            self._revision = build_revision(WARM_UP_CURVATURE_ERROR)
            return self.evaluate_at(objective, step.trial_params)
        self._check_progress(iterate, step)
        if self.problem.is_least_squares:
            if (minimum := self._solve_in_closed_form(objective, iterate, step, target_gap)) is not None:
                return minimum
            self._revision = REVISE_NONE
        else:
            # Newton's method about squares the relative gap. Curvatures with a relative error e leave e^2 of it.
            gap = step.predicted_decrease
            next_gap = gap * min(10 * gap / (iterate.value + 1e-300), 1.0) + 1e-300
            self._revision = build_revision(math.sqrt(target_gap / next_gap))
        if self.revised_hessian.stride > 1 and self._is_thinning_misleading():
            if self.problem.shape[1] > MAX_NARROW_WIDTH:
                raise HessianFailure  # importance sampling costs less than all these rows
            self.revised_hessian.reset(1)
            self._revision = REVISE_ALL
        return self.evaluate_at(objective, step.trial_params)

    def _check_progress(self, iterate: Iterate, step: NewtonStep) -> None:
        """Raise `HessianFailure` if steps have been too many or fruitless, or another one is impossible."""
        state = self.state
        if (
            state.step_count >= MAX_STEPS
            or state.failed_certificate_count + state.stalled_step_count > MAX_SETBACKS
            or not math.isfinite(step.predicted_decrease)
            or iterate.gradient is NO_GRADIENT
        ):
            raise HessianFailure

    def _is_thinning_misleading(self) -> bool:
        """Return whether convergence is slower than a representative set of rows would make it."""
        state = self.state
        is_slow = state.step_size < 1 or state.model_decrease > state.previous_model_decrease / 10
        return is_slow or state.failed_certificate_count > 0

    def _solve_in_closed_form(
        self, objective: LocalObjective, iterate: Iterate, step: NewtonStep, target_gap: float
    ) -> Iterate | None:
        """Return the end of a least-squares ``step`` without a pass, unless rounding errors could be significant."""
        hessian = self.revised_hessian
        scaling = self.scaling
        if hessian.stride > 1 or hessian.mode is GramMode.FLOAT32 or not hessian.min_eigenvalue:
            return None
        # Columns far from 0, in standard deviations, lose digits of the gradient.
        weighted_center = scaling.center * scaling.free_mask[:-1] / (scaling.reference_diagonal[:-1] + 1e-300)
        distance = math.sqrt(scaling.center.dot(weighted_center) * self.problem.initial_model.curvature)
        relative_error = (2 * MIN_JITTER + 1e-15 * distance) / hessian.min_eigenvalue
        decrease = step.predicted_decrease
        value = iterate.value - decrease
        bound = relative_error * relative_error * decrease + step.remainder
        max_bound = min(compute_absolute_tolerance(objective.problem, value, self.tol) / MARGIN, target_gap)
        if not (relative_error * decrease <= 1e-9 * value and bound < max_bound):
            return None
        self._closed_form_bound = bound
        return Iterate(step.trial_params, value, value, NO_GRADIENT)
