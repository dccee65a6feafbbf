"""The damped proximal Newton solver: the one loop behind exact and subsampled Newton.

The loop repeats the update of `schuss.solvers.newton.iteration` until the estimated gap ``G`` of
`schuss.solvers.newton.certificate` satisfies ``G <= tol * (F - G)``, where ``F`` is the objective. That certificate is
a safeguarded estimate, not a proof.

An epoch is one iteration. The first also includes the warm-up on subsamples, and the last any polishing: on a tiny
problem with a smooth loss, iterations continue past ``tol`` until rounding errors dominate.
"""

import math
import time
from typing import NamedTuple

from schuss.data.blocks import Array
from schuss.formulas.losses import KinkedLoss
from schuss.problem.problem import Evaluation, Problem
from schuss.solvers.base import MAX_CALL_SECONDS, CheckpointHook, EpochTotals, StepResult
from schuss.solvers.config import AUTO_TOL
from schuss.solvers.convergence import Certificate, StopReason, compute_absolute_tolerance
from schuss.solvers.newton.certificate import compute_certificate, may_be_converged
from schuss.solvers.newton.core_hessian import CoreHessian
from schuss.solvers.newton.hessian import HessianFailure, HessianStrategy, QuadraticModel
from schuss.solvers.newton.incremental_hessian import IncrementalHessian
from schuss.solvers.newton.iteration import MAX_STALLED_STEPS, NewtonIteration
from schuss.solvers.newton.line_search import NOISE_FRACTION
from schuss.solvers.newton.local_objective import Iterate
from schuss.solvers.newton.state import NewtonState, ReplayState
from schuss.solvers.newton.subsampled_hessian import SubsampledHessian
from schuss.solvers.state import SolverState, TrainingState

MIN_POLISHING_REDUCTION = 4
"""Polishing continues while each step divides the predicted decrease by more than this."""

MIN_NORM_TOL = 1e-10
"""The minimum-norm solution replaces a certified one unless it raises the objective by more than this fraction."""

MAX_APPROXIMATION_STEPS = 100

MAX_FINAL_STEP_RATIO = 5
"""A step leaves about a tenth of its gap, so one that predicts this many tolerances ends within the tolerance."""


class EpochResult(NamedTuple):
    """The solution after an epoch, its certificate if one was computed, and a reason why no epoch can follow."""

    solution: Iterate
    certificate: Certificate | None = None
    stop_reason: StopReason | None = None


class NewtonSolver:
    """Minimize the problem of a Hessian strategy.

    Parameters
    ----------
    hessian
        Takes the passes and builds the quadratic models. If it fails, `run_epochs` reports ``is_stalled``.
    tol
        The relative gap to certify. None runs every epoch, and still reports a gap below `AUTO_TOL`.
    cold
        Whether the start is the null model, which is far enough from the minimum to warm up on subsamples.
    polish
        Whether to continue past ``tol`` on a tiny problem with a smooth loss.
    """

    def __init__(self, hessian: HessianStrategy, tol: float | None, *, cold: bool, polish: bool = True) -> None:
        problem = hessian.scaling.problem
        target_gap = math.inf
        if polish and tol is not None and hessian.scaling.is_tiny and not isinstance(problem.loss, KinkedLoss):
            target_gap = NOISE_FRACTION * problem.initial_model.loss
        self.name = hessian.name
        self.hessian = hessian
        self.problem = problem
        self.tol = tol
        self.cold = cold
        self.iteration = NewtonIteration(hessian, problem, tol, target_gap)
        self.last_epoch: EpochResult | None = None
        self._step_offset = 0
        self._row_offset = 0

    def get_solution(self, state: TrainingState) -> Array:
        return state.params

    def get_cached_evaluation(self, state: TrainingState) -> Evaluation | None:
        if self.last_epoch is None or self.iteration.objective.is_smoothed:
            return None
        return self.iteration.objective.to_evaluation(self.last_epoch.solution)

    def run_epochs(self, state: TrainingState, max_epoch_count: int, save_checkpoint: CheckpointHook, /) -> StepResult:
        """Run epochs until one has a certificate or a stop reason, or `MAX_CALL_SECONDS` have passed."""
        losses: list[float] = []
        step_sizes: list[float] = []
        totals: list[EpochTotals] = []
        deadline = time.perf_counter() + MAX_CALL_SECONDS
        is_stalled = False
        try:
            if self.last_epoch is None:
                self._start(state)
            for _ in range(max_epoch_count):
                epoch = self.last_epoch = self._run_epoch()
                losses.append(epoch.solution.unsmoothed_value)
                step_sizes.append(self.hessian.state.step_size)
                totals.append(self._get_totals())
                if epoch.certificate or epoch.stop_reason or totals[-1].clock > deadline:
                    break
        except HessianFailure:
            is_stalled = True
        if totals:
            self._update_training_state(state, epoch, totals[-1])
        return StepResult(losses, step_sizes, totals=totals, is_stalled=is_stalled)

    def _start(self, state: TrainingState) -> None:
        """Set the first iterate, from the checkpointed solver state if there is one."""
        saved_state = state.solver_state
        if isinstance(saved_state, NewtonState):
            self.iteration.restore(saved_state)
        elif isinstance(saved_state, ReplayState):
            self._warm_up(saved_state.initial_params)
            for _ in range(state.epoch):
                self._run_epoch()
        else:
            saved_state = None  # an earlier version may have selected another solver
        self._step_offset = state.step - self.hessian.state.model_count
        self._row_offset = state.rows_read - round(self.hessian.rows_read)
        if saved_state is None:
            newton_state = self.hessian.state
            state.solver_state = newton_state if isinstance(newton_state, SolverState) else ReplayState(state.params)
            self._warm_up(state.params)

    def _warm_up(self, params: Array) -> None:
        """Set the first iterate from ``params``, which are in the coordinates of the training state."""
        stage_count = self.hessian.count_warm_up_stages() if self.cold else 0
        self.iteration.warm_up(self.hessian.scaling.to_local(params), stage_count)

    def _run_epoch(self) -> EpochResult:
        """Take the pending step, compute the next, and test for convergence."""
        iteration = self.iteration
        state = iteration.state
        tol = self.tol or AUTO_TOL
        is_polishing = False
        while True:
            if state.trial_params is not None:
                iteration.take_step(is_polishing=is_polishing)
            model = iteration.compute_step()
            if self.problem.is_separated(iteration.iterate.unsmoothed_value):
                return EpochResult(iteration.iterate, None, StopReason.SEPARABLE)
            is_near_minimum = may_be_converged(model, iteration.step, tol)
            is_polishing = is_near_minimum and self._needs_polishing(model)
            if not is_polishing and (is_near_minimum or state.step_count >= self.hessian.first_epoch_step_count):
                break

        certificate = None
        if is_near_minimum:
            certificate, refined_step = compute_certificate(model, iteration.step, tol)
            if certificate.gap <= tol:
                return EpochResult(self._select_solution(model), certificate)
            state.failed_certificate_count += 1
            state.damping /= 100
            if refined_step is not None and refined_step.predicted_decrease <= iteration.iterate.value:
                iteration.set_step(refined_step)
            if not certificate.gap <= 1:
                certificate = None  # the model is local, so it says nothing about so large a gap
        is_stalled = self.tol is not None and state.stalled_step_count > MAX_STALLED_STEPS
        return EpochResult(iteration.iterate, certificate, StopReason.NO_PROGRESS if is_stalled else None)

    def _needs_polishing(self, model: QuadraticModel) -> bool:
        """Return whether steps still converge quickly, and the solution would otherwise miss the target gap."""
        iteration = self.iteration
        previous_decrease = iteration.state.previous_model_decrease
        gap = iteration.state.model_decrease
        if not iteration.target_gap < gap < previous_decrease / MIN_POLISHING_REDUCTION:
            return False
        # A further step would reduce the gap by at least the same factor as the last one.
        return not model.looks_ahead or gap * gap > iteration.target_gap * min(previous_decrease, model.iterate.value)

    def _select_solution(self, model: QuadraticModel) -> Iterate:
        """Return the certified solution: that of least norm, if collinear columns without a penalty give many."""
        solution = model.get_solution(self.iteration.step)
        if self.problem.objective.penalizes_all_features or self.problem.penalty.is_nonsmooth:
            return solution
        if (params := model.compute_min_norm_params(solution.params)) is None:
            return solution
        candidate = self.iteration.evaluate_at(params)
        max_increase = compute_absolute_tolerance(self.problem, solution.unsmoothed_value, MIN_NORM_TOL)
        return candidate if candidate.unsmoothed_value <= solution.unsmoothed_value + max_increase else solution

    def _get_totals(self) -> EpochTotals:
        """Return the run's step count, which counts quadratic models, its rows read, and the time."""
        return EpochTotals(
            self._step_offset + self.hessian.state.model_count,
            self._row_offset + round(self.hessian.rows_read),
            time.perf_counter(),
        )

    def _update_training_state(self, state: TrainingState, epoch: EpochResult, totals: EpochTotals) -> None:
        """Write the outcome of the last finished epoch to ``state``."""
        state.params = self.hessian.scaling.from_local(epoch.solution.params)
        state.step = totals.step
        state.rows_read = totals.rows_read
        state.set_certificate(epoch.certificate)
        if epoch.stop_reason is not None:
            state.stop(epoch.stop_reason)

    def compute_certificate(self, params: Array) -> Certificate | None:
        """Return the certificate for ``params`` from another solver, or None if they are clearly not within ``tol``."""
        assert self.tol is not None
        iteration = self.iteration
        iteration.state.smoothing = self.problem.initial_model.loss * math.sqrt(self.tol) / 10
        # The result must not depend on earlier calls, which a resumed run has not made.
        iteration.state.damping = 0.0
        iteration.state.model_count = 0
        iteration.start_at(self.hessian.scaling.to_local(params))
        model, step = iteration.solve_model()
        if self.problem.is_separated(model.iterate.unsmoothed_value) or not may_be_converged(model, step, self.tol):
            return None
        return compute_certificate(model, step, self.tol).certificate


def build_exact_newton(problem: Problem, tol: float, seed: int, *, cold: bool) -> NewtonSolver:
    """Return the solver with the incremental Hessian, for a smooth loss on rows in memory. It needs a fallback."""
    return NewtonSolver(IncrementalHessian(problem, tol, seed), tol, cold=cold)


def build_subsampled_newton(problem: Problem, tol: float | None, seed: int, *, cold: bool) -> NewtonSolver:
    """Return the solver with the subsampled Hessian, which takes any problem."""
    strategy = SubsampledHessian if problem.core_candidates is None else CoreHessian
    return NewtonSolver(strategy(problem, seed, cold=cold), tol, cold=cold)


def approximate_minimizer(hessian: HessianStrategy, problem: Problem, params: Array, tol: float) -> Array:
    """Return parameters within about ``tol`` of the minimum, without the passes that would certify them.

    ``problem`` may differ from the strategy's in its penalty, so that one Hessian serves a path of penalties. Raises
    `HessianFailure` if the strategy does.
    """
    iteration = NewtonIteration(hessian, problem, tol)
    iteration.warm_up(hessian.scaling.to_local(params), 0)
    max_stalled_step_count = MAX_STALLED_STEPS if iteration.objective.is_smoothed else 0
    for _ in range(MAX_APPROXIMATION_STEPS):
        iteration.compute_step()
        gap = iteration.step.predicted_decrease + iteration.iterate.smoothing_bias
        max_gap = compute_absolute_tolerance(problem, iteration.iterate.unsmoothed_value, tol)
        if not iteration.state.damping and gap <= MAX_FINAL_STEP_RATIO * max_gap:
            return hessian.scaling.from_local(iteration.step.trial_params)
        iteration.take_step()
        if iteration.state.stalled_step_count > max_stalled_step_count:
            break
    return hessian.scaling.from_local(iteration.iterate.params)
