"""Queries about the Hessian of an importance sample of a block's rows, on any backend."""

import dataclasses
from typing import NamedTuple

import numpy as np

from schuss.backends.block_operator import SAMPLE_CACHE_NAME, BlockOperator, SampledRows
from schuss.backends.queries import DataFit, HessianSample
from schuss.data.blocks import Array

TANGENT_DISTANCE = 30.0
"""The multiple of the relaxation step at which a flattening row's loss is taken to be linear."""


class _Relaxation(NamedTuple):
    """The effect of a relaxation step on the sampled rows. Each array has a row for each of them."""

    is_flattening: Array
    """Whether the curvature falls below half: for each output, or in one column for the multinomial loss."""
    scores: Array
    score_changes: Array


def multiply_hessian(operator: BlockOperator, sample: HessianSample, vector: Array) -> Array:
    """Return the sample's Hessian times ``vector``, which has the shape of the parameters."""
    return operator.multiply_hessian(_get_sampled_rows(operator, sample), vector, sample.point.data_fit.loss)


def draw_sample(operator: BlockOperator, sample: HessianSample) -> None:
    """Cache the rows of ``sample``, which a streamed block would otherwise need another forward pass to draw."""
    _get_sampled_rows(operator, sample)


def compute_hessian(operator: BlockOperator, sample: HessianSample, columns: Array) -> Array:
    """Return the sample's Hessian in the centered ``columns`` and the intercept, with a block for each output."""
    data_fit = sample.point.data_fit
    sampled = _get_sampled_rows(operator, sample)
    weights = _compute_diagonal_weights(sampled, data_fit)
    size = len(columns) + 1
    hessian = np.zeros((data_fit.output_count * size, data_fit.output_count * size))
    if data_fit.is_multinomial:
        # The term -p p' fills every block. The diagonal blocks are then overwritten without its cancellation.
        roots = operator.xp.sqrt(sampled.weight)[:, None] * sampled.curvature
        hessian -= operator.compute_cross_products(sampled.rows, roots, columns, sample)
    for output in range(data_fit.output_count):
        block = slice(output * size, (output + 1) * size)
        hessian[block, block] = operator.compute_gram(sampled.rows, weights[:, output], columns, sample)
    return hessian


def sketch_hessian(
    operator: BlockOperator, sample: HessianSample, columns: Array, row_fraction: float
) -> tuple[Array, Array]:
    """Return an estimate of each output's Hessian in the centered ``columns``, and its diagonal in all columns.

    Each estimate comes from about ``row_fraction`` of the block's rows, drawn by importance from the sample.
    """
    xp = operator.xp
    sampled = _get_sampled_rows(operator, sample)
    weights = _compute_diagonal_weights(sampled, sample.point.data_fit)
    expected_count = row_fraction * operator.block.row_count
    uniform = operator.draw_uniform(sample.seed, len(sampled.rows))
    squared_norms = operator.compute_squared_norms(sampled.rows, sample.metric)
    squared_norms += squared_norms.sum() / max(len(squared_norms), 1) + 1
    grams = []
    for weight in weights.T:
        importance = weight * squared_norms
        probability = xp.minimum(importance * (expected_count / (float(importance.sum()) or 1.0)), 1.0)
        selected = xp.flatnonzero(uniform < probability)
        selected_weights = weight[selected] / probability[selected]
        grams.append(operator.compute_gram(sampled.rows[selected], selected_weights, columns, sample))
    return np.stack(grams), operator.compute_gram_diagonal(sampled.rows, weights, sample.metric)


def linearize_flat_rows(operator: BlockOperator, sample: HessianSample) -> tuple[int, float, Array]:
    """Replace the loss of each row that ``sample.relaxation_step`` flattens by its tangent far along that step.

    Return the number of such rows, the sum of their losses minus the tangents, and the change in the gradient.
    """
    data_fit = sample.point.data_fit
    sampled = _get_sampled_rows(operator, dataclasses.replace(sample, relaxation_step=None))
    relaxation = _get_relaxation(operator, sampled, sample)
    selected = operator.xp.flatnonzero(relaxation.is_flattening.any(axis=1))
    if not len(selected):
        return 0, 0.0, np.zeros_like(sample.point.params)
    rows = sampled.rows[selected]
    weight = sampled.weight[selected, None]
    scores = relaxation.scores[selected]
    changes = TANGENT_DISTANCE * relaxation.score_changes[selected] * relaxation.is_flattening[selected]
    value, derivative, _ = operator.compute_loss_terms(data_fit, rows, scores)
    far_value, far_derivative, _ = operator.compute_loss_terms(data_fit, rows, scores + changes)
    loss_decrease = float((weight * (value - far_value + far_derivative * changes)).sum())
    return len(selected), loss_decrease, operator.accumulate_rows(rows, weight * (far_derivative - derivative))


def _get_sampled_rows(operator: BlockOperator, sample: HessianSample) -> SampledRows:
    """Return the cached rows of ``sample``, with no curvature where its relaxation step flattens them."""
    key = sample.point.cache_key, sample.seed, sample.fraction
    sampled = operator.get_or_compute(SAMPLE_CACHE_NAME, key, lambda: _draw_rows(operator, sample))
    if sample.relaxation_step is None:
        return sampled
    is_flattening = _get_relaxation(operator, sampled, sample).is_flattening
    return operator.get_or_compute(
        "relaxed sample", sample.cache_key, lambda: sampled._replace(curvature=sampled.curvature * ~is_flattening)
    )


def _draw_rows(operator: BlockOperator, sample: HessianSample) -> SampledRows:
    """Draw ``sample`` from the rows of the forward pass at its point."""
    point = sample.point
    forward = operator.get_forward_pass(point)
    rows = forward.rows
    weight = operator.transform_targets(point.data_fit.target_transform).weight
    if sample.fraction is None or not len(rows):
        sampled = SampledRows(rows, operator.xp.ones(len(rows)) if weight is None else weight[rows], forward.curvature)
    else:
        key = sample.metric.cache_key, point.subsample, point.data_fit.target_transform
        squared_norms = operator.get_or_compute(
            "squared norms", key, lambda: operator.compute_squared_norms(rows, sample.metric)
        )
        sampled = operator.draw_by_importance(SampledRows(rows, squared_norms, forward.curvature), weight, sample)
    return sampled._replace(weight=sampled.weight * forward.weight)


def _get_relaxation(operator: BlockOperator, sampled: SampledRows, sample: HessianSample) -> _Relaxation:
    """Return the cached effect of ``sample.relaxation_step`` on the ``sampled`` rows."""

    def compute_relaxation() -> _Relaxation:
        assert sample.relaxation_step is not None
        data_fit = sample.point.data_fit
        scores = operator.compute_scores(sampled.rows, sample.point.params)
        offset = operator.transform_targets(data_fit.target_transform).offset
        if offset is not None:
            scores += offset[sampled.rows, None]
        score_changes = operator.compute_scores(sampled.rows, sample.relaxation_step)
        _, _, new_curvature = operator.compute_loss_terms(data_fit, sampled.rows, scores + score_changes)
        before = data_fit.loss.compute_hessian_diagonal(sampled.curvature)
        after = data_fit.loss.compute_hessian_diagonal(new_curvature)
        if data_fit.is_multinomial:
            before = before.sum(axis=1, keepdims=True)
            after = after.sum(axis=1, keepdims=True)
        return _Relaxation(after < before / 2, scores, score_changes)

    return operator.get_or_compute("relaxation", sample.cache_key, compute_relaxation)


def _compute_diagonal_weights(sampled: SampledRows, data_fit: DataFit) -> Array:
    """Return each row's weight in each output's diagonal block of the Hessian, of shape (rows, outputs)."""
    weights: Array = sampled.weight[:, None] * data_fit.loss.compute_hessian_diagonal(sampled.curvature)
    return weights
