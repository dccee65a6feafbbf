"""A bracketing line search for the strong Wolfe conditions, with a step size for each independent output."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from schuss.data.blocks import Array
from schuss.solvers.newton.local_objective import Iterate, LocalObjective

ROUNDING_TOL = 1e-13
"""A relative change of the objective that is too small for a pass to confirm."""

NOISE_FRACTION = 1e-23
"""A decrease below this fraction of the null model's loss is a rounding error."""

SUFFICIENT_DECREASE = 0.05
"""The constant of the Armijo condition."""

MAX_DERIVATIVE_RATIO = 0.3
"""The constant of the curvature condition: the directional derivative relative to its initial magnitude."""

MAX_EXTRAPOLATION = 8.0
MAX_TRIALS = 40


class LineSearchResult(NamedTuple):
    """The accepted iterate, and the smallest step size of any output."""

    iterate: Iterate
    step_size: float


class _Bracket:
    """An interval of step sizes in which the directional derivative of one subproblem changes sign."""

    def __init__(self, initial_derivative: float) -> None:
        self.descent_rate = max(-initial_derivative, 0.0)
        self.step_size = 1.0
        self.low = 0.0
        self.low_derivative = -self.descent_rate
        self.high = math.inf
        self.high_derivative = math.inf

    def is_stationary(self, derivative: float, noise: float, max_step_size: float) -> bool:
        """Return whether the curvature condition holds, or the step descends and cannot grow."""
        if derivative <= 0 and self.step_size >= max_step_size:
            return True
        return abs(derivative) <= MAX_DERIVATIVE_RATIO * self.descent_rate + noise

    def narrow(self, derivative: float, max_step_size: float) -> None:
        """Record the derivative at the current step size, and choose the next by a safeguarded secant step."""
        if derivative <= 0:
            self.low = self.step_size
            self.low_derivative = derivative
        else:
            self.high = self.step_size
            self.high_derivative = derivative
        if self.high == math.inf:
            self.step_size = min(2 * self.step_size, max_step_size)
            return
        secant_fraction = self.low_derivative / (self.low_derivative - self.high_derivative)
        fraction = min(max(0.3 if self.low else 0.1, secant_fraction), 0.7)
        self.step_size = self.low + (self.high - self.low) * fraction


def _sum_by_subproblem(objective: LocalObjective, terms: Array) -> list[float]:
    """Sum terms shaped like the parameters: all together for a multinomial loss, and otherwise for each output."""
    sums: list[float] = terms.sum(axis=1).tolist()
    return [sum(sums)] if objective.data_fit.is_multinomial else sums


def _build_brackets(objective: LocalObjective, start: Iterate, trial_params: Array) -> list[_Bracket]:
    """Return a bracket for each subproblem, from the change that the linearized loss predicts for the full step."""
    changes = start.gradient * (trial_params - start.params)
    if objective.penalty.has_l1:
        changes += objective.penalty.compute_l1_change(start.params, trial_params)
    return [_Bracket(change) for change in _sum_by_subproblem(objective, changes)]


def run_line_search(
    evaluate_at: Callable[[Array], Iterate],
    objective: LocalObjective,
    start: Iterate,
    trial: Iterate,
    predicted_decrease: float,
) -> LineSearchResult:
    """Run the line search from ``start`` to ``trial``, the evaluated full step.

    The full step is accepted if it meets the Armijo condition. Otherwise the search also requires the curvature
    condition: backtracking alone would stop short of the non-smooth point that spoiled the step, and the next model
    would again miss it. Step sizes depend only on derivatives, so all one-vs-rest outputs share the same passes.
    """
    noise = ROUNDING_TOL * start.value
    # Near a smoothed non-smooth point Newton steps are short, so there the full step needs both conditions too.
    is_strict = objective.is_smoothed and objective.scaling.is_small
    # The initial derivative is at most twice the model's decrease, so this test implies the Armijo condition.
    if not is_strict and trial.value <= start.value - 2 * SUFFICIENT_DECREASE * predicted_decrease + noise:
        return LineSearchResult(trial, 1.0)

    trial_params = trial.params
    direction = trial_params - start.params
    brackets = _build_brackets(objective, start, trial_params)
    max_step_size = MAX_EXTRAPOLATION if is_strict and not objective.penalty.is_nonsmooth else 1.0
    for trial_index in range(MAX_TRIALS):
        linear_decrease = sum(bracket.step_size * bracket.descent_rate for bracket in brackets)
        is_sufficient = trial.value <= start.value - SUFFICIENT_DECREASE * linear_decrease + noise
        if is_sufficient and not (trial_index or is_strict):
            return LineSearchResult(trial, 1.0)
        subgradient = trial.gradient + objective.penalty.compute_l1_subgradient(trial.params)
        derivatives = dict(zip(brackets, _sum_by_subproblem(objective, subgradient * direction), strict=True))
        pending = [each for each in brackets if not each.is_stationary(derivatives[each], noise, max_step_size)]
        if is_sufficient and not pending:
            return LineSearchResult(trial, min(bracket.step_size for bracket in brackets))
        # If all are stationary and the decrease is insufficient, some have passed their minimum.
        pending = pending or [bracket for bracket in brackets if not derivatives[bracket] <= 0]
        for bracket in brackets:
            if derivatives[bracket] <= 0:
                bracket.low = bracket.step_size
        if not pending:
            break
        for bracket in pending:
            bracket.narrow(derivatives[bracket], max_step_size)
        step_sizes = np.array([[bracket.step_size] for bracket in brackets])
        trial = evaluate_at(np.where(step_sizes == 1, trial_params, start.params + step_sizes * direction))
    # By convexity, the objective decreases all the way to any point where its derivative is still negative.
    step_sizes = np.array([[bracket.low] for bracket in brackets])
    return LineSearchResult(evaluate_at(start.params + step_sizes * direction), float(step_sizes.min()))
