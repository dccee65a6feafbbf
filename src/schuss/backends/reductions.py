"""The standard queries: functions of one `BlockOperator`, whose results `Executor.map_reduce` adds up.

Each is a module-level function, so it can be pickled for a cluster and recognized by identity. `sampled_hessian` has
the queries about the Hessian.
"""

import numpy as np

from schuss.backends.block_operator import CHUNK_SIZE, BlockOperator
from schuss.backends.queries import DataFit, DiagonalMetric, EvaluationPoint, Subsample, TargetTransform
from schuss.backends.summaries import ColumnSummary, Moments, SumAndMax, TargetSummary
from schuss.data.blocks import Array

MAX_LOG_EXPOSURE = 600
"""Offsets are clipped to this before ``exp``, so that the sum over the rows stays finite."""


def summarize_targets(operator: BlockOperator, target_transform: TargetTransform) -> TargetSummary | None:
    """Summarize the transformed targets of the rows of positive weight, or return None if there are no such rows."""
    target, weight, offset, rows = operator.transform_targets(target_transform)
    if not len(rows):
        return None
    if len(rows) < len(target):
        target = target.take(rows)
        weight = None if weight is None else weight.take(rows)
        offset = None if offset is None else offset.take(rows)
    total_weight = float(len(rows) if weight is None else weight.sum())
    class_count = target_transform.class_count
    if class_count:
        min_target = 0.0
        max_target = class_count - 1.0
        class_weights = _sum_class_weights(operator, target, weight, total_weight, class_count)
    else:
        # On short arrays, argmin and argmax are faster than min and max.
        min_target = float(target[target.argmin()])
        max_target = float(target[target.argmax()])
        class_weights = np.zeros(0)
    if class_count or not min_target < max_target:
        moments = Moments(total_weight, min_target, 0.0)
    else:
        moments = _compute_moments(target, weight, total_weight)
    xp = operator.xp
    return TargetSummary(
        row_count=len(rows),
        moments=moments,
        min_target=min_target,
        max_target=max_target,
        min_weight=1.0 if weight is None else float(weight.min()),
        class_weights=class_weights,
        exposure=total_weight
        if offset is None
        else _sum_weighted(xp.exp(xp.minimum(offset, MAX_LOG_EXPOSURE)), weight),
        is_sparse=operator.is_sparse,
        has_offset=offset is not None,
    )


def _sum_weighted(values: Array, weight: Array | None) -> float:
    return float(values.sum() if weight is None else values @ weight)


def _sum_class_weights(
    operator: BlockOperator, target: Array, weight: Array | None, total_weight: float, class_count: int
) -> Array:
    """Return each class's total weight, on the host."""
    if class_count != 2:
        return operator.to_host(operator.xp.bincount(target.astype(np.int32), weight, class_count)).astype(float)
    positive_weight = float(target @ (target if weight is None else weight))
    negative_weight = total_weight - positive_weight if weight is None else _sum_weighted(1 - target, weight)
    return np.array([negative_weight, positive_weight])


def _compute_moments(values: Array, weight: Array | None, total_weight: float) -> Moments:
    """Return the weighted mean and scatter, by the two-pass algorithm."""
    mean = _sum_weighted(values, weight) / total_weight
    scatter = 0.0
    for start in range(0, len(values), CHUNK_SIZE):
        chunk = slice(start, start + CHUNK_SIZE)
        deviation = values[chunk] - mean
        scatter += float(deviation @ (deviation if weight is None else deviation * weight[chunk]))
    return Moments(total_weight, mean, scatter)


def summarize_features(operator: BlockOperator, target_transform: TargetTransform) -> ColumnSummary:
    """Return the weighted moments of each feature."""
    return operator.summarize_features(target_transform)


def sketch_features(operator: BlockOperator, target_transform: TargetTransform, subsample: Subsample) -> ColumnSummary:
    """Estimate `summarize_features` from ``subsample``, on a backend where that saves time."""
    return operator.sketch_features(target_transform, subsample)


def summarize_squared_norms(
    operator: BlockOperator, target_transform: TargetTransform, metric: DiagonalMetric, intercept_term: float
) -> SumAndMax:
    """Return the sum and the maximum over the rows of ``weight * (squared norm + intercept_term)``."""
    targets = operator.transform_targets(target_transform)
    squared_norms = operator.compute_squared_norms(targets.rows, metric) + intercept_term
    if targets.weight is not None:
        squared_norms = squared_norms * targets.weight[targets.rows]
    return SumAndMax(float(squared_norms.sum()), float(squared_norms.max()) if len(squared_norms) else 0.0)


def evaluate_null_model(operator: BlockOperator, data_fit: DataFit, intercept: Array) -> tuple[float, float, SumAndMax]:
    """Return the sums of the loss, its squared derivative and its curvature, for a model with only an intercept."""
    return operator.evaluate_null_model(data_fit, intercept)


def compute_loss(operator: BlockOperator, point: EvaluationPoint) -> float:
    """Return the sum of the loss, which is not finite if any row holds NaN or infinity."""
    return operator.compute_loss(point)


def compute_loss_and_gradient(operator: BlockOperator, point: EvaluationPoint) -> tuple[float, float, Array]:
    """Return the sums of the loss, of the loss without smoothing, and of the loss's gradient."""
    forward = operator.get_forward_pass(point)
    return forward.loss * forward.weight, forward.unsmoothed_loss * forward.weight, forward.gradient * forward.weight
