"""The null model, which has only an intercept: a closed-form choice of it, and the loss and curvature there."""

import math
from typing import NamedTuple

import numpy as np

from schuss.backends import reductions
from schuss.backends.executor import Executor
from schuss.backends.queries import DataFit
from schuss.backends.summaries import SumAndMax, TargetSummary
from schuss.data.blocks import Array
from schuss.formulas.losses import Link, Loss, MeanSquaredError, SquaredError
from schuss.formulas.multinomial import compute_class_variance, compute_log_softmax

MIN_CLASS_FRACTION = 1e-12
"""The fraction assumed for a class of weight 0, which keeps its intercept finite."""

MIN_RATE = 1e-300


class NullModel(NamedTuple):
    """A model with only an intercept. Solvers take their initial step sizes and scales from it."""

    intercept: Array
    loss: float
    """The weighted mean loss."""
    curvature: float
    """A typical second derivative of the loss. It is positive even for a piecewise linear loss."""
    max_curvature: float
    """A conservative counterpart of `curvature`, for step sizes."""


class LossSums(NamedTuple):
    """Weighted sums over the rows and outputs. The maximum in ``curvature`` is not weighted."""

    value: float
    squared_derivative: float
    curvature: SumAndMax


def is_squared_loss(loss: Loss) -> bool:
    """Return whether ``loss`` is a multiple of the squared error, whose Hessian is constant."""
    return isinstance(loss, (MeanSquaredError, SquaredError))


def compute_initial_intercept(link: Link, targets: TargetSummary, output_count: int) -> Array:
    """Return the link function of the mean target, or 0 for a margin loss, with shape ``(output_count,)``."""
    total_weight = targets.moments.weight
    if link == "margin":
        return np.zeros(output_count)
    if link == "logit":
        logs = [math.log(max(weight / total_weight, MIN_CLASS_FRACTION)) for weight in targets.class_weights.tolist()]
        if len(logs) == 2:
            return np.array([logs[1] - logs[0]])
        mean_log = sum(logs) / len(logs)
        return np.array([log - mean_log for log in logs])
    if link == "proportion":
        proportion = min(max(targets.moments.mean, MIN_CLASS_FRACTION), 1 - MIN_CLASS_FRACTION)
        return np.array([math.log(proportion / (1 - proportion))])
    if link == "log":
        rate = targets.moments.mean * total_weight / (targets.exposure or 1.0)
        return np.array([math.log(max(rate, MIN_RATE))])
    return np.array([targets.moments.mean])


def evaluate_intercept(executor: Executor, data_fit: DataFit, targets: TargetSummary, intercept: Array) -> NullModel:
    """Evaluate the model with this ``intercept``. It reads the rows only if ``targets`` does not suffice."""
    loss = data_fit.loss
    total_weight = targets.moments.weight
    has_classes = len(targets.class_weights) > 0
    if is_squared_loss(loss) and not (targets.has_offset or has_classes):
        curvature = loss.curvature(0.0, 0.0)
        bias = float(intercept[0]) - targets.moments.mean
        mean_loss = curvature / 2 * (targets.moments.scatter / total_weight + bias * bias)
        return NullModel(intercept, mean_loss, curvature, curvature)
    if not has_classes or targets.has_offset or not loss.is_built_in():
        sums = LossSums(*executor.map_reduce(reductions.evaluate_null_model, data_fit, intercept))
    elif loss.is_multinomial:
        sums = _sum_multinomial_terms(intercept, targets.class_weights)
    else:
        sums = _sum_binary_terms(loss, intercept.tolist(), targets.class_weights.tolist())
    # The parabola with the loss's value and derivative and a minimum of 0 has this curvature, even for a linear loss.
    parabola_curvature = sums.squared_derivative / (2 * sums.value) if sums.value > 0 else 0.0
    mean_curvature = sums.curvature.total / (total_weight * len(intercept))
    return NullModel(
        intercept,
        loss=sums.value / total_weight,
        curvature=mean_curvature or parabola_curvature or 1.0,
        max_curvature=max(sums.curvature.maximum, parabola_curvature) or 1.0,
    )


def _sum_multinomial_terms(scores: Array, class_weights: Array) -> LossSums:
    """Return the multinomial loss's sums for constant ``scores``, from the total weight of each class."""
    total_weight = float(class_weights.sum())
    log_probabilities = compute_log_softmax(scores[None])[0]
    probabilities = np.exp(log_probabilities)
    variances = compute_class_variance(probabilities)
    squared_derivative = class_weights @ (1 - probabilities) ** 2 + (total_weight - class_weights) @ probabilities**2
    curvature = SumAndMax(total_weight * float(variances.sum()), float(variances.max()))
    return LossSums(-float(class_weights @ log_probabilities), float(squared_derivative), curvature)


def _sum_binary_terms(loss: Loss, scores: list[float], class_weights: list[float]) -> LossSums:
    """Return a binary or one-vs-rest loss's sums for constant ``scores``, from the total weight of each class."""
    if len(scores) == 1:
        weight_pairs = [(class_weights[1], class_weights[0])]
    else:
        total_weight = sum(class_weights)
        weight_pairs = [(weight, total_weight - weight) for weight in class_weights]
    value = squared_derivative = total_curvature = max_curvature = 0.0
    for score, (positive_weight, negative_weight) in zip(scores, weight_pairs, strict=True):
        for target, weight in ((1.0, positive_weight), (-1.0, negative_weight)):
            curvature = loss.curvature(score, target)
            value += weight * loss.value(score, target)
            squared_derivative += weight * loss.slope(score, target) ** 2
            total_curvature += weight * curvature
            if weight > 0:
                max_curvature = max(max_curvature, curvature)
    return LossSums(value, squared_derivative, SumAndMax(total_curvature, max_curvature))
