"""The limited-memory BFGS method on centered columns, preconditioned by the Hessian of the null model.

An epoch is one step, which usually takes one pass. Least squares gets an exact line search at no further cost, which
makes the method equal to preconditioned conjugate gradients. The preconditioner's dense block is built at the start if
it is cheap, and otherwise once the progress shows that it will repay its cost.

References
----------
D. C. Liu and J. Nocedal. On the limited memory BFGS method for large scale optimization. Mathematical Programming 45,
503-528, 1989.
"""

from dataclasses import dataclass, field

import numpy as np

from schuss.backends.cpu.compilation import lazy_kernel
from schuss.data.blocks import Array
from schuss.problem.problem import Problem
from schuss.solvers import certified, costs
from schuss.solvers.certified import CertifiedSolver, EpochOutcome
from schuss.solvers.convergence import compute_absolute_tolerance
from schuss.solvers.lbfgs.preconditioner import Preconditioner, compute_block, plan_block
from schuss.solvers.newton.local_objective import Iterate, LocalObjective, ProblemScaling
from schuss.solvers.state import SolverState, TrainingState

MIN_PAIR_COUNT = 4
MAX_PAIR_COUNT = 24
PAIR_COST = 25
"""Further pairs save few steps, so one is kept for each time that a pass costs this much for each parameter."""

RATE_WINDOW = 5
STALL_WINDOW = 25
MAX_REMAINING_EPOCHS = 150


@dataclass
class LbfgsState(SolverState):
    """The iterate in local coordinates, and the latest steps and changes of the gradient, in a ring buffer."""

    tag = "lbfgs"

    params: Array
    value: float
    gradient: Array
    steps: Array
    gradient_changes: Array
    curvatures: Array
    """The inner product of each step and its change of the gradient."""
    pair_count: int = 0
    uses_block: bool = False
    gap_history: list[float] = field(default_factory=list)


@lazy_kernel
def _recursion_kernel(
    first: Array, second: Array, curvatures: Array, order: Array, weights: Array, vector: Array
) -> None:
    """Run one loop of the two-loop recursion on ``vector``, and replace each pair's ``weights`` by its multiplier."""
    for pair in order:
        first_vector = first[pair]
        second_vector = second[pair]
        total = 0.0
        for j in range(len(vector)):
            total += first_vector[j] * vector[j]
        multiplier = total / curvatures[pair] - weights[pair]
        weights[pair] = multiplier
        for j in range(len(vector)):
            vector[j] -= multiplier * second_vector[j]


def _interpolate(start: Array, change: Array, fraction: float) -> Array:
    """Return ``start + fraction * change``, without a temporary array."""
    result = change * fraction
    result += start
    return result


class LbfgsSolver(CertifiedSolver):
    """See the module's docstring."""

    name = "L-BFGS"

    def __init__(self, problem: Problem, tol: float) -> None:
        super().__init__(problem, tol)
        self.scaling = ProblemScaling(problem)
        self.plan = plan_block(self.scaling, tol)
        self.block: Array | None = None
        self.set_penalty(problem)

    def set_penalty(self, problem: Problem) -> None:
        """Prepare for a ``problem`` that differs only in its penalty. The block is kept."""
        self.problem = problem
        self.gap_bound = certified.L2GapBound(problem)
        self.objective = LocalObjective(self.scaling, problem=problem)
        self.preconditioner = Preconditioner(self.scaling, problem.penalty.l2, self.plan.columns, self.block)

    def get_params(self, state: TrainingState) -> Array:
        assert isinstance(state.solver_state, LbfgsState)
        return self.scaling.from_local(state.solver_state.params)

    def run_epoch(self, state: TrainingState) -> EpochOutcome:
        pass_count = int(state.solver_state is None)
        lbfgs = state.solver_state = state.get_solver_state(LbfgsState) or self._initialize_state(state.params)
        if lbfgs.uses_block and self.block is None:
            self.block = compute_block(self.scaling, self.plan)
            self.set_penalty(self.problem)
        iterate, step_size, trial_count = self._search_line(lbfgs, self._compute_direction(lbfgs))
        if step_size:
            self._store_pair(lbfgs, iterate)
        gap = self.gap_bound.compute_gap(lbfgs.gradient)
        target_gap = compute_absolute_tolerance(self.problem, lbfgs.value, self.tol)
        if gap <= target_gap and self.problem.is_least_squares:
            # The exact line search accumulates rounding errors, which must not enter the certificate.
            lbfgs.params, lbfgs.value, _, lbfgs.gradient, *_ = self.objective.evaluate_at(lbfgs.params)
            gap = self.gap_bound.compute_gap(lbfgs.gradient)
            pass_count += 1
        lbfgs.gap_history.append(min(gap, 1e300) if gap >= 0 else 1e300)
        is_stalled = self._review_progress(lbfgs, target_gap) or not step_size
        return EpochOutcome(lbfgs.value, gap, step_size, pass_count + trial_count, is_stalled)

    def _initialize_state(self, params: Array) -> LbfgsState:
        iterate = self.objective.evaluate_at(self.scaling.to_local(params))
        affordable_count = int(costs.estimate_pass_cost(self.problem) / (PAIR_COST * params.size))
        capacity = min(max(affordable_count, MIN_PAIR_COUNT), MAX_PAIR_COUNT)
        steps, gradient_changes = np.zeros((2, capacity, params.size))
        lbfgs = LbfgsState(iterate.params, iterate.value, iterate.gradient, steps, gradient_changes, np.ones(capacity))
        lbfgs.uses_block = self.block is not None or self.plan.is_initial
        return lbfgs

    def _compute_direction(self, lbfgs: LbfgsState) -> Array:
        """Return the estimate of the inverse Hessian times the gradient."""
        capacity = len(lbfgs.curvatures)
        order = np.arange(max(lbfgs.pair_count - capacity, 0), lbfgs.pair_count) % capacity
        weights = np.zeros(capacity)
        run_loop = _recursion_kernel()
        vector = lbfgs.gradient.copy()
        run_loop(lbfgs.steps, lbfgs.gradient_changes, lbfgs.curvatures, order[::-1].copy(), weights, vector.ravel())
        direction = self.preconditioner.solve(vector)
        if len(order):
            change = lbfgs.gradient_changes[order[-1]].reshape(vector.shape)
            direction *= lbfgs.curvatures[order[-1]] / np.vdot(change, self.preconditioner.solve(change))
        run_loop(lbfgs.gradient_changes, lbfgs.steps, lbfgs.curvatures, order, weights, direction.ravel())
        return direction

    def _search_line(self, lbfgs: LbfgsState, direction: Array) -> tuple[Iterate, float, int]:
        """Step against ``direction``. Return the iterate, the step size or 0 after a failure, and the passes taken."""
        descent_rate = float(np.vdot(lbfgs.gradient, direction))
        # No loss is negative, so a quadratic cannot decrease by more than the objective.
        step_size = min(1.0, 2 * lbfgs.value / descent_rate) if descent_rate > 0 else 0.0
        for trial_count in range(1, certified.MAX_LINE_SEARCH_TRIALS + 1):
            trial = self.objective.evaluate_at(_interpolate(lbfgs.params, direction, -step_size))
            linear_decrease = step_size * descent_rate
            if self.problem.is_least_squares and (rate_change := descent_rate - np.vdot(trial.gradient, direction)) > 0:
                factor = float(descent_rate / rate_change)
                value = max(lbfgs.value - factor * linear_decrease / 2, 0.0)
                gradient = _interpolate(lbfgs.gradient, trial.gradient - lbfgs.gradient, factor)
                step_size *= factor
                params = _interpolate(lbfgs.params, direction, -step_size)
                return Iterate(params, value, value, gradient), step_size, trial_count
            if certified.is_sufficient_decrease(lbfgs.value, trial.value, linear_decrease):
                return trial, step_size, trial_count
            step_size *= certified.compute_backtracking_factor(lbfgs.value, trial.value, linear_decrease)
        return trial, 0.0, trial_count

    def _store_pair(self, lbfgs: LbfgsState, iterate: Iterate) -> None:
        """Move to ``iterate``, and store the step. One without curvature clears the earlier ones instead."""
        index = lbfgs.pair_count % len(lbfgs.curvatures)
        step = np.subtract(iterate.params.ravel(), lbfgs.params.ravel(), out=lbfgs.steps[index])
        change = np.subtract(iterate.gradient.ravel(), lbfgs.gradient.ravel(), out=lbfgs.gradient_changes[index])
        lbfgs.curvatures[index] = step @ change
        lbfgs.pair_count = lbfgs.pair_count + 1 if lbfgs.curvatures[index] > 0 else 0
        lbfgs.params, lbfgs.value, _, lbfgs.gradient, *_ = iterate

    def _review_progress(self, lbfgs: LbfgsState, target_gap: float) -> bool:
        """Switch to the block if it would now pay. Return whether the solver is too slow to continue."""
        history = lbfgs.gap_history
        is_block_due = not lbfgs.uses_block and len(history) > max(RATE_WINDOW, self.plan.cost / 2)
        if is_block_due and certified.estimate_remaining_epochs(history, target_gap, RATE_WINDOW) > 2 * self.plan.cost:
            lbfgs.uses_block = True
            lbfgs.pair_count = 0
            history.clear()
        if len(history) <= STALL_WINDOW + RATE_WINDOW:
            return False
        return certified.estimate_remaining_epochs(history, target_gap, STALL_WINDOW) > MAX_REMAINING_EPOCHS
