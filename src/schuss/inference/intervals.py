"""Confidence intervals for the predicted mean. Each is formed on the score, and its ends are mapped by the link."""

import math
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse, special

from schuss.backends.scoring import compute_scores
from schuss.data.blocks import Array, Block, Matrix
from schuss.data.device import to_host, to_scipy_or_numpy
from schuss.features.encoder import Encoder
from schuss.inference.result import Inference
from schuss.inference.tables import compute_critical_value, get_inference
from schuss.training.result import FitResult

CHUNK_VALUES = 2**20

MAX_NULL_COMPONENT = 1e-3
"""A row with a larger score along a null direction has a mean that the training rows do not determine."""


class IntervalEstimator(NamedTuple):
    """The covariance factor and then the null directions of an `Inference`, as coefficients of encoded new rows.

    For an additive model, they are those of the rows times ``feature_map``, and ``outer_variances`` is its core's.
    """

    coef: Array
    intercept: Array
    rank: int
    contrast_count: int
    critical_value: float
    feature_map: sparse.csr_array | None = None
    outer_variances: Array | None = None

    @classmethod
    def from_fit(cls, encoder: Encoder, fit: FitResult, confidence: float) -> Self:
        inference = get_inference(fit, "predict_interval")
        critical_value = compute_critical_value(inference, confidence)
        rank, contrast_count, width = inference.factor.shape
        vectors = np.concatenate([inference.factor, inference.null_directions]).reshape(-1, width)
        fields = vectors[:, -1].copy(), rank, contrast_count, critical_value
        if (core := inference.core) is None:
            # The coefficient of an unseen level is linear in the fitted ones. SciPy reads the transpose without a copy.
            return cls(np.asfortranarray(encoder.get_scoring_coef(vectors[:, :-1])), *fields)
        feature_map = _append_unseen_levels(encoder, core.feature_map[:-1, :-1])
        return cls(np.ascontiguousarray(vectors[:, :-1]), *fields, feature_map, core.outer_variances)

    def compute_margins(self, block: Block, scores: Array) -> Array:
        """Return the intervals' half-widths in the shape of ``scores``; for a softmax, on each class's log-odds."""
        scores = to_host(scores)
        margins = np.zeros(scores.shape)
        if not len(self.coef):  # an exact fit
            return margins
        chunk_size = max(CHUNK_VALUES // len(self.coef), 1)
        for start in range(0, block.row_count, chunk_size):
            rows = slice(start, min(start + chunk_size, block.row_count))
            margins[rows] = self._compute_errors(block.slice_rows(rows.start, rows.stop).X, scores[rows])
        return self.critical_value * margins

    def _compute_errors(self, X: Matrix, scores: Array) -> Array:
        variances = np.zeros(scores.shape)
        if self.feature_map is not None and self.outer_variances is not None:
            features = sparse.csr_array(to_scipy_or_numpy(X))
            # The variance between two knots is at most that of the knots, interpolated. Counts of words are squared.
            variances += abs(features).maximum(features * features) @ self.outer_variances.T
            X = (features @ self.feature_map).toarray()
        changes = to_host(compute_scores(X, self.coef, self.intercept)).reshape(X.shape[0], -1, self.contrast_count)
        if self.contrast_count > 1:
            gradients = _compute_log_odds_gradients(scores)
            changes = changes @ gradients.mT[:, 1:]
            variances = np.matvec(np.square(gradients), variances)
        deviations = changes[:, : self.rank]
        variances += np.einsum("irk,irk->ik", deviations, deviations)
        is_unidentified = (np.abs(changes[:, self.rank :]) > MAX_NULL_COMPONENT).any(axis=1)
        return np.where(is_unidentified, np.nan, np.sqrt(variances))


def _append_unseen_levels(encoder: Encoder, feature_map: sparse.csr_array) -> sparse.csr_array:
    """Apply `Encoder.get_scoring_coef` to the columns of ``feature_map``, a few at a time."""
    columns = feature_map.T.tocsr()
    unseen = [
        encoder.get_scoring_coef(columns[part].toarray())[:, encoder.feature_count :]
        for part in np.array_split(np.arange(columns.shape[0]), math.prod(columns.shape) // CHUNK_VALUES + 1)
    ]
    return sparse.vstack([feature_map, sparse.csr_array(np.concatenate(unseen).T)], format="csr")


def compute_effect_errors(fit: FitResult, inference: Inference, indices: Array, weights: Array) -> Array:
    """Return the standard errors of ``fit.coef[:, indices] @ weights.T``, or NaN for those that are not identified."""
    factor = inference.select_factor(indices)
    directions = inference.null_directions[:, :, indices] if inference.core is None else factor[:0]
    changes = np.concatenate([factor, directions]) @ weights.T
    if len(fit.coef) > 1:
        changes = np.pad(changes, ((0, 0), (1, 0), (0, 0)))
        if inference.is_bayesian:  # the classes' coefficients then sum to 0
            changes -= changes.mean(axis=1, keepdims=True)
    variances = np.square(changes[: len(factor)]).sum(axis=0)
    if inference.core is not None:
        variances += inference.core.outer_variances[:, indices] @ np.square(weights).T
    return np.where((np.abs(changes[len(factor) :]) > MAX_NULL_COMPONENT).any(axis=0), np.nan, np.sqrt(variances))


def _mask_own_class(scores: Array) -> Array:
    """Return each row's scores for each class, of shape (rows, classes, classes), with its own as minus infinity."""
    return np.where(np.eye(scores.shape[1], dtype=bool), -np.inf, scores[:, None, :])


def _compute_log_odds_gradients(scores: Array) -> Array:
    """Return the gradient in the scores of each class's log-odds against all others: (rows, classes, classes)."""
    return np.asarray(np.eye(scores.shape[1]) - special.softmax(_mask_own_class(scores), axis=2))


def compute_score_interval(scores: Array, margins: Array) -> dict[str, Array]:
    """Return ``prediction``, ``lower`` and ``upper`` before the inverse link, each in the shape of ``scores``."""
    if scores.shape[1] > 1:
        scores = np.column_stack(
            [own - special.logsumexp(np.delete(scores, index, axis=1), axis=1) for index, own in enumerate(scores.T)]
        )
    return {"prediction": scores, "lower": scores - margins, "upper": scores + margins}
