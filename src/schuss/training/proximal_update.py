"""The default update after the automatic solver: an online Laplace approximation, solved by proximal Newton.

It minimizes the loss of the new rows plus a quadratic model of the loss of all earlier rows. For least squares on
numeric columns that is recursive least squares, and equals a refit.
"""

import copy
import dataclasses
import functools

import numpy as np

from schuss.backends.summaries import Moments
from schuss.data.blocks import Array
from schuss.formulas.losses import KinkedLoss
from schuss.formulas.penalty import Penalty
from schuss.problem import outliers
from schuss.problem.null_model import NullModel
from schuss.problem.problem import Evaluation, Problem
from schuss.problem.statistics import FeatureStatistics
from schuss.solvers.base import CheckpointHook, StepResult
from schuss.solvers.config import AUTO_TOL
from schuss.solvers.default_tolerance import MIN_TOL
from schuss.solvers.newton.solver import NewtonSolver
from schuss.solvers.newton.subsampled_hessian import SubsampledHessian
from schuss.solvers.state import TrainingState
from schuss.training.curvature import CurvatureSummary
from schuss.training.quadratic_prior import PriorExecutor, QuadraticPrior

MAX_NEWTON_STEPS = 200

MAX_GAP_IN_ROWS = 0.01
"""With a smooth loss, the gap in the summed objective is at most this fraction of an average row's loss."""

NONSMOOTH_GAP_FRACTION = 0.01
"""With a non-smooth loss, the gap may be this fraction of the decrease that the update is expected to achieve."""


class ProximalUpdateSolver:
    """Solves the whole update in one epoch.

    ``old_penalty``, ``summary`` and ``old_statistics`` describe the earlier rows, and ``all_statistics`` those and the
    new ones.
    """

    name = "proximal Newton"

    def __init__(
        self,
        problem: Problem,
        old_penalty: Penalty,
        summary: CurvatureSummary,
        old_statistics: FeatureStatistics,
        all_statistics: FeatureStatistics,
        seed: int,
    ) -> None:
        self.problem = problem
        self.old_penalty = old_penalty
        self.summary = summary
        self.old_statistics = old_statistics
        self.all_statistics = all_statistics
        self.seed = seed
        self.evaluation: Evaluation | None = None

    def get_solution(self, state: TrainingState) -> Array:
        return state.params

    def get_cached_evaluation(self, state: TrainingState) -> Evaluation | None:
        return self.evaluation

    def run_epochs(self, state: TrainingState, max_epoch_count: int, save_checkpoint: CheckpointHook, /) -> StepResult:
        problem = self.problem
        if problem.loss.has_linear_tails and problem.loss.is_built_in():
            problem = outliers.clip_outliers(
                problem,
                functools.partial(outliers.replace_clip_range, problem),
                lambda clipped: self._run_newton(self._add_prior(clipped, state.params), state.params).params,
            )
        combined = self._add_prior(problem, state.params)
        result = self._run_newton(combined, state.params)
        state.params = result.params
        state.step += problem.row_count
        state.rows_read += result.rows_read
        if combined.penalty.is_nonsmooth:
            state.loss_gradient = combined.compute_value_and_gradient(state.params).gradient
        self.evaluation = self.problem.compute_value(state.params)
        return StepResult([self.evaluation.objective], [1.0])

    def _run_newton(self, combined: Problem, params: Array) -> TrainingState:
        """Minimize the objective of `_add_prior` from ``params``."""
        tol = self._compute_tol(combined)
        solver = NewtonSolver(SubsampledHessian(combined, self.seed, cold=False), tol, cold=False, polish=False)
        state = TrainingState(params)
        while state.epoch < MAX_NEWTON_STEPS:
            state.epoch += len(solver.run_epochs(state, MAX_NEWTON_STEPS - state.epoch, lambda: None).losses)
            if state.stop_code is not None or (state.gap is not None and state.gap <= tol):
                break
        return state

    def _compute_tol(self, combined: Problem) -> float:
        """Return the relative gap for the objective of `_add_prior`, whose value is the new rows' part of the loss."""
        total_weight = combined.total_weight
        new_fraction = self.problem.total_weight / total_weight
        if not isinstance(combined.loss, KinkedLoss):
            return max(min(AUTO_TOL * new_fraction, MAX_GAP_IN_ROWS / total_weight), MIN_TOL)
        # An update lowers the new rows' loss by about this fraction. More digits of a non-smooth optimum take many
        # steps, and the prior is too rough for them to matter.
        expected_decrease = min(combined.shape[1] / total_weight, 1.0)
        return max(max(AUTO_TOL, NONSMOOTH_GAP_FRACTION * expected_decrease) * new_fraction, MIN_TOL)

    def _add_prior(self, problem: Problem, params: Array) -> Problem:
        """Return the problem of the new rows and the earlier rows' quadratic model around ``params``."""
        prior = QuadraticPrior(problem, params, self.old_penalty, self.summary, self.old_statistics)
        total_weight = prior.weight + problem.total_weight
        # With a least weight of 0 the new rows never count as separable: the prior bounds the coefficients.
        targets = dataclasses.replace(problem.targets, moments=Moments(total_weight, 0.0, 0.0), min_weight=0.0)
        combined = Problem(PriorExecutor(problem.executor, prior), problem.loss, problem.objective, targets)

        statistics = copy.copy(self.all_statistics)
        entry_count = self.problem.feature_statistics.summary.entry_count
        statistics.summary = dataclasses.replace(statistics.summary, entry_count=entry_count)
        # A sketch of the earlier rows may have missed a column, whose coefficient must not be reset as constant.
        is_missed = (statistics.variance <= 0) & params[:, :-1].any(axis=0)
        statistics.variance = np.where(is_missed, problem.objective.scale**2 / total_weight, statistics.variance)
        combined.feature_statistics = statistics

        curvature = float(prior.curvature.mean()) or 1.0
        # The solver takes its first smoothing from this loss. At 0 its tolerance is purely relative.
        typical_loss = 0.0
        if isinstance(problem.loss, KinkedLoss):
            typical_loss = float(self.summary.estimate_typical_loss(problem.loss).sum())
        combined.initial_model = NullModel(params[:, -1], typical_loss, curvature, curvature)
        return combined
