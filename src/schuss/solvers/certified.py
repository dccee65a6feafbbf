"""What the L-BFGS, row-space and coordinate descent solvers share: the loop over short epochs, and a duality gap."""

import math
import time
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np

from schuss.data.blocks import Array
from schuss.problem.problem import Evaluation, Problem
from schuss.solvers.base import MAX_CALL_SECONDS, CheckpointHook, EpochTotals, StepResult
from schuss.solvers.convergence import DUALITY_GAP, build_certificate
from schuss.solvers.state import TrainingState

MIN_CURVATURE_FRACTION = 0.01
"""The loss's curvature in the intercept is assumed to be at least this fraction of the null model's."""

SUFFICIENT_DECREASE = 1e-4
"""The constant of the Armijo condition."""

ROUNDING_TOL = 1e-14
"""The objective may rise by this fraction in a step, since a pass cannot confirm a smaller change."""

MAX_LINE_SEARCH_TRIALS = 25


class EpochOutcome(NamedTuple):
    """The objective after an epoch, and a bound on its absolute gap."""

    objective: float
    gap: float
    step_size: float
    pass_count: int
    is_stalled: bool = False


class CertifiedSolver(ABC):
    """A `Solver` whose epochs each end with a duality gap. It needs a fallback, in case it stalls."""

    name: ClassVar[str]

    def __init__(self, problem: Problem, tol: float) -> None:
        self.problem = problem
        self.tol = tol
        self._evaluation: Evaluation | None = None

    @abstractmethod
    def set_penalty(self, problem: Problem) -> None:
        """Prepare for a new state on a ``problem`` that differs only in ``alpha``, and keep what can be reused."""

    @abstractmethod
    def run_epoch(self, state: TrainingState) -> EpochOutcome:
        """Take one step. The iterate is in ``state.solver_state`` or, while that is None, in ``state.params``."""

    @abstractmethod
    def get_params(self, state: TrainingState) -> Array:
        """Return the centered parameters of the iterate in ``state.solver_state``."""

    def get_solution(self, state: TrainingState) -> Array:
        return state.params

    def get_cached_evaluation(self, state: TrainingState) -> Evaluation | None:
        return self._evaluation

    def run_epochs(self, state: TrainingState, max_epoch_count: int, save_checkpoint: CheckpointHook, /) -> StepResult:
        """Run epochs until one is certified or stalls, or `MAX_CALL_SECONDS` have passed."""
        losses = []
        step_sizes = []
        totals = []
        is_stalled = False
        deadline = time.perf_counter() + MAX_CALL_SECONDS
        for _ in range(max_epoch_count):
            outcome = self.run_epoch(state)
            state.step += 1
            state.rows_read += outcome.pass_count * self.problem.row_count
            losses.append(outcome.objective)
            step_sizes.append(outcome.step_size)
            totals.append(EpochTotals(state.step, state.rows_read, time.perf_counter()))
            certificate = build_certificate(self.problem, outcome.objective, outcome.gap, DUALITY_GAP)
            if certificate.gap <= self.tol:
                state.set_certificate(certificate)
                break
            is_stalled = outcome.is_stalled
            if is_stalled or totals[-1].clock > deadline:
                break
        state.params = self.get_params(state)
        mean_loss = max(outcome.objective - self.problem.penalty.compute_value(state.params), 0.0)
        self._evaluation = Evaluation(outcome.objective, mean_loss, np.zeros(0))
        return StepResult(losses, step_sizes, totals, is_stalled)


class L2GapBound:
    """The duality gap ``sum(gradient^2 / l2) / 2`` of an L2 penalty, plus what moving the intercept could gain.

    To offset a change of the intercept, the coefficients must change too, which together with the loss's curvature
    bounds the curvature in the intercept from below.
    """

    def __init__(self, problem: Problem) -> None:
        self.inverse_l2 = 1 / problem.penalty.l2[:-1]
        self.offset_cost = float(problem.feature_statistics.variance @ self.inverse_l2)
        self.min_curvature = MIN_CURVATURE_FRACTION * problem.initial_model.curvature

    def compute_gap(self, gradient: Array) -> float:
        """Return the bound for the ``gradient`` of the objective on centered columns."""
        coef_root = math.sqrt((np.square(gradient[:, :-1]) @ self.inverse_l2).sum())
        squared_intercept_gradient = float(gradient[:, -1] @ gradient[:, -1])
        total = coef_root + math.sqrt(squared_intercept_gradient * self.offset_cost)
        return (total * total + squared_intercept_gradient / self.min_curvature) / 2


def is_sufficient_decrease(start_value: float, value: float, linear_decrease: float) -> bool:
    """Return whether ``value`` meets the Armijo condition, to within rounding errors."""
    return value <= start_value * (1 + ROUNDING_TOL) - SUFFICIENT_DECREASE * linear_decrease


def compute_backtracking_factor(start_value: float, value: float, linear_decrease: float) -> float:
    """Return the fraction of a rejected step that minimizes the interpolating parabola, from 0.1 to 0.5."""
    factor = linear_decrease / (2 * (value - start_value + linear_decrease) or math.inf)
    return min(factor, 0.5) if factor > 0.1 else 0.1  # also for NaN


def estimate_remaining_epochs(gap_history: list[float], target_gap: float, window: int) -> float:
    """Extrapolate the linear rate at which the least gap fell over the last ``window`` epochs to ``target_gap``."""
    previous_gap = min(gap_history[:-window])
    gap = min(gap_history)
    if not 0 < gap < previous_gap or not target_gap > 0:
        return math.inf
    return window * math.log(gap / target_gap) / math.log(previous_gap / gap)
