"""The metrics that are weighted means over the rows, for a model and for its null model."""

import math
from collections.abc import Iterator

import numpy as np

from schuss.data.blocks import Array, Block
from schuss.formulas.losses import Quantile
from schuss.model import outputs
from schuss.model.accumulators import compute_weighted_sum
from schuss.training.result import FitResult

NULL_PREFIX = "null_"

LOG_EPSILON = math.log(np.finfo(float).eps)


def sum_metric_terms(block: Block, scores: Array, fit: FitResult, threshold: float | None) -> dict[str, float]:
    """Return the weighted sum of each metric's terms. Those of the null model have the prefix `NULL_PREFIX`."""
    assert block.target is not None
    is_classifier = outputs.is_classifier(fit)
    # Computed once, since the logarithms take most of the time.
    log_target = None if is_classifier or block.target.min() < 0 else np.log1p(block.target)
    rows_by_prefix = {"": (block, scores)}
    if fit.null_intercept is not None:
        rows_by_prefix[NULL_PREFIX] = _score_null_model(block, np.array([fit.null_intercept]), is_classifier)
    sums = {}
    for prefix, (rows, row_scores) in rows_by_prefix.items():
        assert rows.target is not None
        if is_classifier:
            named_terms = _generate_classification_terms(row_scores, rows.target, fit, threshold)
        else:
            named_terms = _generate_regression_terms(row_scores, rows.target, log_target, fit)
        for name, terms in named_terms:
            sums[prefix + name] = compute_weighted_sum(terms, rows.weight)
    return sums


def _score_null_model(block: Block, intercept: Array, is_classifier: bool) -> tuple[Block, Array]:
    """Return rows equivalent to ``block`` under the null model, and its scores. A regression's may be one row."""
    if block.offset is not None:
        return block, intercept + block.offset[:, None]
    if not is_classifier:
        return block, intercept
    assert block.target is not None
    class_weights = np.bincount(block.target.astype(np.intp), block.weight).astype(float)
    class_indices = np.flatnonzero(class_weights)
    scores = intercept.repeat(len(class_indices), axis=0)
    return Block(scores, class_indices, class_weights[class_indices]), scores


def _generate_regression_terms(
    scores: Array, target: Array, log_target: Array | None, fit: FitResult
) -> Iterator[tuple[str, Array]]:
    """Yield each regression metric's name, and its term for each row. One row of ``scores`` stands for all."""
    predictions = outputs.predict_values(scores, fit.link)
    residuals = predictions - target
    yield "mse", residuals * residuals
    yield "mae", np.abs(residuals)
    if isinstance(fit.loss, Quantile):
        yield "pinball", np.maximum(residuals, 0) - fit.loss.quantile * residuals
    if fit.loss is not None and fit.loss.is_built_in() and fit.link in ("log", "proportion"):
        from schuss.backends.cpu.loss_kernels import compute_loss_terms  # imports Numba

        row_scores = scores if len(scores) == len(target) else scores.repeat(len(target), axis=0)
        yield "deviance", 2 * compute_loss_terms(fit.loss, row_scores, target)[0][:, 0]
    if log_target is not None:
        log_residuals = np.log1p(np.maximum(predictions, 0)) - log_target
        yield "msle", log_residuals * log_residuals


def _generate_classification_terms(
    scores: Array, target: Array, fit: FitResult, threshold: float | None
) -> Iterator[tuple[str, Array]]:
    """Yield each classification metric's name, and its term for each row. ``target`` holds class indices."""
    if outputs.has_probabilities(fit):
        log_probabilities = outputs.compute_log_probabilities(scores, fit.link)
        log_likelihoods = log_probabilities[np.arange(len(target)), target.astype(np.intp)]
        # The modified Huber loss can give a probability of 0, which scikit-learn replaces by machine epsilon.
        yield "log_loss", -np.where(np.isinf(log_likelihoods), LOG_EPSILON, log_likelihoods)
    yield "accuracy", outputs.apply_threshold(scores, fit, threshold) == target
