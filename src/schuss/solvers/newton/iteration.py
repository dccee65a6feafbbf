"""One iteration of the damped proximal Newton method, for any Hessian strategy.

The objective is ``F(w) = f(w) + l1 |w|``, where ``f`` is the mean loss plus the L2 term. At an iterate ``w`` with the
gradient ``g`` and a Hessian estimate ``H`` of ``f``::

    d = argmin  g'd + d'(H + damping * R)d / 2 + l1 |w + d|
    w <- w + step_size * d

``R`` is the diagonal of the Hessian at the null model, and a line search chooses ``step_size``. As in the
Levenberg-Marquardt method, the damping rises when the model fails, and decays when it succeeds. A non-smooth loss is
smoothed, by a width that shrinks whenever its bias dominates the gap.

References
----------
J. D. Lee, Y. Sun and M. A. Saunders. Proximal Newton-type methods for minimizing composite functions. SIAM Journal on
Optimization 24(3), 1420-1443, 2014.
"""

import math

from schuss.backends.queries import Subsample
from schuss.data.blocks import Array
from schuss.problem.problem import Problem
from schuss.solvers.convergence import compute_absolute_tolerance
from schuss.solvers.newton.hessian import HessianStrategy, NewtonStep, QuadraticModel
from schuss.solvers.newton.line_search import NOISE_FRACTION, ROUNDING_TOL, run_line_search
from schuss.solvers.newton.local_objective import Iterate, LocalObjective
from schuss.solvers.newton.state import NewtonState

MAX_DAMPING_INCREASES = 30
DEFAULT_DAMPING = 1e-8
MIN_DAMPING = 1e-18

MIN_UNDAMPED_STEP_SIZE = 0.01
"""A line search handles a step that is too long better than damping does, unless it must cut it below this."""

MAX_SMOOTHING_REDUCTION = 4
DEFAULT_SMOOTHING_TOL = 1e-8

MIN_NONSMOOTH_PROGRESS = 0.01
"""A step on a non-smooth loss has stalled unless its relative decrease exceeds this fraction of ``tol``."""

MAX_STALLED_STEPS = 8
MAX_FIRST_STAGE_STEPS = 6
MAX_STAGE_STEPS = 3


class NewtonIteration:
    """The current iterate, and the operations that advance it: `compute_step`, then `take_step`.

    `start_at`, `warm_up` or `restore` sets the first iterate. ``problem`` may differ from the strategy's in its
    penalty. Polishing aims at the absolute ``target_gap``.
    """

    objective: LocalObjective
    iterate: Iterate
    step: NewtonStep

    def __init__(
        self, hessian: HessianStrategy, problem: Problem, tol: float | None, target_gap: float = math.inf
    ) -> None:
        self.hessian = hessian
        self.scaling = hessian.scaling
        self.state = hessian.state
        self.problem = problem
        self.tol = tol
        self.target_gap = target_gap
        self.noise = NOISE_FRACTION * problem.initial_model.loss

    def start_at(self, params: Array, stage: int = 0) -> None:
        """Evaluate the local ``params`` on the rows of a warm-up ``stage``, or by default on all rows."""
        self.state.reset_progress()
        self.set_objective(self.hessian.begin_stage(stage))
        self.iterate = self.evaluate_at(params)

    def restore(self, state: NewtonState) -> None:
        """Continue from a checkpointed ``state``. The pass that recovers its gradient does not count as rows read."""
        assert state.params is not None
        assert state.trial_params is not None
        self.state = self.hessian.state = state
        self.set_objective(None)
        self.iterate = self.objective.evaluate_at(state.params)
        self.step = NewtonStep(state.trial_params, state.predicted_decrease)

    def warm_up(self, initial_params: Array, stage_count: int) -> None:
        """Step on subsamples of growing size, each until its sampling error dominates; then evaluate on all rows."""
        params = initial_params
        for stage in range(stage_count, -1, -1):
            self.start_at(params, stage)
            if stage < stage_count and not self.iterate.unsmoothed_value <= 2 * self.problem.initial_model.loss:
                self.iterate = self.evaluate_at(initial_params)  # the earlier subsamples missed an outlier
            if stage:
                params = self._minimize_subsample(MAX_FIRST_STAGE_STEPS if stage == stage_count else MAX_STAGE_STEPS)

    def _minimize_subsample(self, max_step_count: int) -> Array:
        """Return parameters within about the sampling error of the current subsample's minimum."""
        sampling_error = min(max(self.scaling.variable_count / (2 * self.objective.row_count), 0.04), 0.3)
        for _ in range(max_step_count):
            value = self.iterate.value
            self.compute_step()
            if self.step.predicted_decrease < value * sampling_error:
                return self.step.trial_params  # so small a step is safe to leave for the next stage to check
            self.take_step()
        return self.iterate.params

    def set_objective(self, subsample: Subsample | None) -> None:
        """Rebuild the objective on ``subsample``, with the current smoothing."""
        self.objective = LocalObjective(self.scaling, self.state.smoothing, subsample, self.problem)

    def set_penalty(self, problem: Problem) -> None:
        """Continue on ``problem``, which has another L2 penalty, without a pass."""
        old_penalty = self.objective.penalty
        self.problem = problem
        self.set_objective(self.objective.subsample)
        iterate = self.iterate
        penalty = self.objective.penalty
        change = penalty.compute_value(iterate.params) - old_penalty.compute_value(iterate.params)
        self.iterate = iterate._replace(
            value=iterate.value + change,
            unsmoothed_value=iterate.unsmoothed_value + change,
            gradient=iterate.gradient + (penalty.l2 - old_penalty.l2) * iterate.params,
        )

    def evaluate_at(self, params: Array) -> Iterate:
        """Take one pass of the current objective."""
        return self.hessian.evaluate_at(self.objective, params)

    def set_step(self, step: NewtonStep) -> None:
        """Make ``step`` the one that `take_step` takes."""
        self.step = step
        self.state.params = self.iterate.params
        self.state.trial_params = step.trial_params
        self.state.predicted_decrease = step.predicted_decrease

    def compute_step(self) -> QuadraticModel:
        """Set the next step and return its model, after reducing the smoothing if that is due."""
        model, step = self.solve_model()
        if self.objective.is_smoothed and self._reduce_smoothing(model, step):
            self.set_objective(self.objective.subsample)
            self.iterate = self.evaluate_at(self.iterate.params)
            model, step = self.solve_model()
        self.state.previous_model_decrease = self.state.model_decrease
        self.state.model_decrease = step.predicted_decrease
        self.set_step(step)
        return model

    def solve_model(self) -> tuple[QuadraticModel, NewtonStep]:
        """Build the model at the iterate, and minimize it with enough damping for a plausible decrease."""
        state = self.state
        value = self.iterate.value
        if not self.hessian.retains_damping:
            state.damping = 0.0
        model = self.hessian.build_model(self.objective, self.iterate)
        step = model.solve(state.damping)
        for _ in range(MAX_DAMPING_INCREASES):
            # No loss is negative, so a model that decreases by more than the objective lacks curvature.
            if step.predicted_decrease <= 1.001 * value + self.noise or value <= 0:
                break
            self._increase_damping(step, min(value / step.predicted_decrease, 0.5))
            step = model.solve(state.damping)
        state.model_count += 1
        self.hessian.record_model(model)
        return model, step

    def _increase_damping(self, step: NewtonStep, step_size: float) -> None:
        """Add the damping that would shorten ``step`` to about ``step_size`` times its length, and at least double."""
        damping = self.state.damping
        squared_norm = self.scaling.compute_squared_norm(step.trial_params - self.iterate.params)
        increment = 0.0
        if squared_norm > 0 and step_size > 0:
            increment = (1 / step_size - 1) * 2 * step.predicted_decrease / squared_norm
        self.state.damping = max(damping + increment if 0 < increment < math.inf else DEFAULT_DAMPING, 2 * damping)

    def _reduce_smoothing(self, model: QuadraticModel, step: NewtonStep) -> bool:
        """Reduce the smoothing if its bias is too large and exceeds the smoothed gap. Return whether it changed."""
        value = self.iterate.unsmoothed_value
        bias = self.iterate.smoothing_bias
        if self.objective.subsample is None:
            max_bias = compute_absolute_tolerance(self.problem, value, self.tol or DEFAULT_SMOOTHING_TOL) / 2
        else:
            max_bias = value * self.scaling.variable_count / self.objective.row_count
        if not (bias > max_bias > 0 and step.predicted_decrease < bias / 4):
            return False
        # A damped step understates the smoothed gap, which less smoothing would only make harder to close.
        if self.state.damping and not model.solve(0.0).predicted_decrease < bias:
            return False
        self.state.smoothing /= min(MAX_SMOOTHING_REDUCTION, max(1.5, 1.3 * math.sqrt(bias / max_bias)))
        return True

    def take_step(self, *, is_polishing: bool = False) -> None:
        """Run the line search along the step, adapt the damping, and move the iterate.

        A polishing step is too small for the objective to confirm, so it does not count as stalled.
        """
        state = self.state
        step = self.step
        trial = self.hessian.evaluate_step(self.objective, self.iterate, step, self.target_gap)
        iterate, step_size = run_line_search(
            self.evaluate_at, self.objective, self.iterate, trial, step.predicted_decrease
        )
        actual_decrease = self.iterate.value - iterate.value
        if actual_decrease > self.iterate.value * self._get_min_progress(iterate):
            state.stalled_step_count = 0
        elif not is_polishing:
            state.stalled_step_count += 1
        if step_size < MIN_UNDAMPED_STEP_SIZE:
            self._increase_damping(step, 30 * step_size)
        elif state.damping > MIN_DAMPING:
            state.damping /= 10 if step_size >= 1 else 5
        else:
            state.damping = 0.0
        state.step_count += 1
        state.step_size = step_size
        self.hessian.record_step(self.objective, actual_decrease, step.predicted_decrease)
        self.iterate = iterate

    def _get_min_progress(self, iterate: Iterate) -> float:
        """Return the relative decrease below which a step to ``iterate`` has stalled."""
        min_progress = self.hessian.get_min_progress(iterate)
        if min_progress is not None:
            return min_progress
        # With almost no smoothing, rounding errors in the Hessian hide a weak penalty, and every step is minute.
        if self.objective.is_smoothed and self.tol:
            return max(MIN_NONSMOOTH_PROGRESS * self.tol, ROUNDING_TOL)
        return ROUNDING_TOL
