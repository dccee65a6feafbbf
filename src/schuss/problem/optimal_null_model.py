"""The optimal null model: the constant score, added to any offset, that minimizes the problem's loss."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from schuss.backends.cpu.loss_kernels import compute_loss_terms
from schuss.formulas.losses import Binomial, Gamma, LogLoss, NegativeBinomial, Perceptron, Poisson, Quantile, Tweedie
from schuss.problem.null_model import NullModel
from schuss.problem.problem import Problem
from schuss.problem.target_sample import SAMPLE_SIZE, TargetSample, compute_weighted_quantile, sample_targets

MAX_ITERATIONS = 200
RELATIVE_GAP = 1e-9
MIN_TAIL_ROWS = 500
"""The sample for a quantile has at least this many rows on each side of it."""


class Tangent(NamedTuple):
    """The value and derivative of a function of one variable at ``point``."""

    point: float
    value: float
    derivative: float


def fit_null_model(problem: Problem) -> NullModel:
    """Return the optimal null model. Its intercept may come from a sample; its loss always comes from all rows."""
    initial_model = problem.initial_model
    if _is_initial_model_optimal(problem):
        return initial_model
    if isinstance(problem.loss, Quantile):
        intercept = [_compute_target_quantile(problem, problem.loss.quantile)]
    else:
        sample = _collect_targets(problem)
        intercept = [_fit_intercept(problem, sample, output) for output in range(problem.data_fit.output_count)]
    candidate = problem.evaluate_null_model(np.array(intercept))
    return candidate if candidate.loss < initial_model.loss else initial_model


def _is_initial_model_optimal(problem: Problem) -> bool:
    """Return whether the closed form of `Problem.initial_model` minimizes the loss."""
    loss = problem.data_fit.loss
    if not problem.objective.fit_intercept or loss.is_multinomial or isinstance(loss, Poisson | Perceptron):
        return True
    is_deviance = isinstance(loss, LogLoss | Binomial | NegativeBinomial | Gamma | Tweedie)
    return not problem.targets.has_offset and (problem.is_least_squares or is_deviance)


def _compute_target_quantile(problem: Problem, quantile: float) -> float:
    """Return the weighted ``quantile`` of a sample of the targets minus their offsets."""
    sample_size = max(SAMPLE_SIZE, int(MIN_TAIL_ROWS / min(quantile, 1 - quantile)))
    sample = sample_targets(problem.executor, problem.objective.target_transform, problem.row_count, sample_size)
    return compute_weighted_quantile(sample.target - sample.offset, sample.weight, quantile)


def _collect_targets(problem: Problem) -> TargetSample:
    """Return one weighted row for each class if that represents the targets exactly, or else a sample."""
    target_transform = problem.objective.target_transform
    class_count = target_transform.class_count
    if class_count and not problem.targets.has_offset:
        return TargetSample(np.arange(float(class_count)), problem.targets.class_weights, np.zeros(class_count))
    return sample_targets(problem.executor, target_transform, problem.row_count)


def _fit_intercept(problem: Problem, sample: TargetSample, output: int) -> float:
    """Return the optimal constant score of one output. One-vs-rest outputs are independent binary problems."""
    loss = problem.loss
    target = sample.target if problem.data_fit.output_count == 1 else (sample.target == output).astype(float)

    def compute_tangent(score: float) -> Tangent:
        values, derivatives, _ = compute_loss_terms(loss, (sample.offset + score)[:, None], target)
        return Tangent(score, float(values[:, 0] @ sample.weight), float(derivatives[:, 0] @ sample.weight))

    if loss.link != "identity":
        return _minimize_convex(compute_tangent, start=float(problem.initial_model.intercept[output]), step=1.0)
    residuals = target - sample.offset
    median = compute_weighted_quantile(residuals, sample.weight, 0.5)
    return _minimize_convex(compute_tangent, start=median, step=float(residuals.std()))


def _minimize_convex(compute_tangent: Callable[[float], Tangent], start: float, step: float) -> float:
    """Minimize a convex function of one variable by Kelley's cutting-plane method.

    ``step`` doubles until the minimum is bracketed. The tangents at the ends of the bracket then intersect at a lower
    bound on the minimum, and at the next point.
    """
    left: Tangent | None = None
    right: Tangent | None = None
    best = current = compute_tangent(start)
    for _ in range(MAX_ITERATIONS):
        if current.derivative == 0 or not math.isfinite(current.value):
            break
        if current.derivative > 0:
            right = current
        else:
            left = current
        if left is None or right is None:
            point = current.point - step if left is None else current.point + step
            step *= 2
        else:
            height = left.value - right.value + right.derivative * (right.point - left.point)
            distance = height / (right.derivative - left.derivative)
            lower_bound = left.value + left.derivative * distance
            if best.value - lower_bound <= RELATIVE_GAP * best.value:
                break
            point = left.point + distance
        current = compute_tangent(point)
        if current.value < best.value:
            best = current
    return best.point
