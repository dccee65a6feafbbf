"""Streaming statistics that merge across chunks of rows in bounded memory: a variance, class counts and ROC AUC."""

import math
from typing import NamedTuple

import numpy as np

from schuss.data.blocks import Array

MAX_DISTINCT_SCORES = 2**21


def compute_weighted_sum(values: Array, weight: Array | None) -> float:
    """Return ``values @ weight`` without BLAS, whose threads would compete with the pool's."""
    return float(values.sum() if weight is None else np.einsum("i,i", values, weight))


class VarianceAccumulator:
    """The total weight, mean and sum of squared deviations of a stream, merged as by Chan, Golub and LeVeque."""

    def __init__(self) -> None:
        self.total_weight = 0.0
        self.mean = 0.0
        self.sum_of_squares = 0.0

    def add_values(self, values: Array, weight: Array | None) -> None:
        """Include a non-empty chunk of values."""
        total_weight = float(len(values) if weight is None else weight.sum())
        # Shifting by the first value makes the mean of constant values exact.
        mean = float(values[0] + compute_weighted_sum(values - values[0], weight) / total_weight)
        self._add_moments(total_weight, mean, compute_weighted_sum((values - mean) ** 2, weight))

    def merge_from(self, other: "VarianceAccumulator") -> None:
        """Include the values of ``other``, which must not be empty."""
        self._add_moments(other.total_weight, other.mean, other.sum_of_squares)

    def _add_moments(self, total_weight: float, mean: float, sum_of_squares: float) -> None:
        fraction = total_weight / (self.total_weight + total_weight)
        self.sum_of_squares += sum_of_squares + (mean - self.mean) ** 2 * self.total_weight * fraction
        self.mean += (mean - self.mean) * fraction
        self.total_weight += total_weight


class ClassCountAccumulator:
    """The total weight of each class's actual rows, predicted rows and true positives."""

    def __init__(self) -> None:
        self.totals: Array = np.zeros((3, 1))

    def add_rows(self, target: Array, predicted: Array, weight: Array | None, class_count: int) -> None:
        """Include rows whose ``target`` and ``predicted`` values are class indices."""
        actual = target.astype(np.intp)
        is_correct = actual == predicted
        columns = (actual, weight), (predicted, weight), (actual, is_correct if weight is None else is_correct * weight)
        self.totals = self.totals + [np.bincount(indices, weights, class_count) for indices, weights in columns]

    def merge_from(self, other: "ClassCountAccumulator") -> None:
        """Include the rows of ``other``."""
        self.totals = self.totals + other.totals

    def compute_metrics(self) -> dict[str, float]:
        """Return the precision, recall and F1 of the second of two classes, or their macro averages over more.

        The average covers the classes that occur or are predicted, and counts an undefined ratio as 0.
        """
        is_binary = self.totals.shape[1] == 2
        actual, predicted, correct = self.totals[:, [1] if is_binary else self.totals.any(axis=0)]
        with np.errstate(invalid="ignore"):
            ratios = np.array([correct / predicted, correct / actual, 2 * correct / (actual + predicted)])
        means = ratios[:, 0] if is_binary else np.nan_to_num(ratios).mean(axis=1)
        return dict(zip(("precision", "recall", "f1"), means.tolist(), strict=True))


class ScoreHistogram(NamedTuple):
    """The weight of the negative and of the positive rows at each key. Keys are integers that sort as scores do."""

    keys: Array
    negative_weights: Array
    positive_weights: Array


class AucAccumulator:
    """The area under the ROC curve of a stream of binary scores.

    It is exact up to `MAX_DISTINCT_SCORES`. Beyond that, the lowest bits of the scores are dropped until the histogram
    fits again, and scores that have become equal count as ties.
    """

    def __init__(self) -> None:
        self.histograms: list[ScoreHistogram] = []
        self._pending_count = 0
        self._dropped_bit_count = 0

    def add_scores(self, scores: Array, target: Array, weight: Array | float) -> None:
        """Include rows whose ``target`` is 0 or 1."""
        self.add_weights(scores, weight * (1 - target), weight * target)

    def add_weights(self, scores: Array, negative_weights: Array, positive_weights: Array) -> None:
        """Include rows that each count as a negative and as a positive, with these weights."""
        magnitudes = np.abs(scores).view(np.int64)  # the bits of positive floats sort as the floats do
        keys = np.where(scores < 0, -magnitudes, magnitudes) >> self._dropped_bit_count
        self._append_histogram(ScoreHistogram(keys, negative_weights, positive_weights))

    def merge_from(self, other: "AucAccumulator") -> None:
        """Include the rows of ``other``, at the lower of the two precisions."""
        for histogram in other.histograms:
            if (shift := other._dropped_bit_count - self._dropped_bit_count) > 0:
                self.histograms = [each._replace(keys=each.keys >> shift) for each in self.histograms]
                self._dropped_bit_count = other._dropped_bit_count
            shift = self._dropped_bit_count - other._dropped_bit_count
            self._append_histogram(histogram._replace(keys=histogram.keys >> shift))

    def compute_auc(self) -> float:
        """Return the probability that a positive row scores above a negative one, or NaN if a class is absent."""
        histogram = self._get_sorted_histogram()
        pair_weight = float(histogram.negative_weights.sum() * histogram.positive_weights.sum())
        if not pair_weight:
            return math.nan
        # A tie counts as half a correctly ordered pair.
        negative_weight_below = histogram.negative_weights.cumsum() - histogram.negative_weights / 2
        return compute_weighted_sum(negative_weight_below, histogram.positive_weights) / pair_weight

    def compute_average_precision(self) -> float:
        """Return the mean, over the positive rows, of the precision at their scores, or NaN if there is none."""
        histogram = self._get_sorted_histogram()
        positive_weights = histogram.positive_weights[::-1]
        true_positive_weights = positive_weights.cumsum()
        if not true_positive_weights[-1]:
            return math.nan
        precisions = true_positive_weights / (true_positive_weights + histogram.negative_weights[::-1].cumsum())
        return compute_weighted_sum(precisions, positive_weights) / float(true_positive_weights[-1])

    def _get_sorted_histogram(self) -> ScoreHistogram:
        if self._pending_count:
            self._compact_histograms()
        return self.histograms[0]

    def _append_histogram(self, histogram: ScoreHistogram) -> None:
        self.histograms.append(histogram)
        self._pending_count += len(histogram.keys)
        if self._pending_count > MAX_DISTINCT_SCORES:
            self._compact_histograms()

    def _compact_histograms(self) -> None:
        """Replace the histograms by one with sorted, distinct keys, at most `MAX_DISTINCT_SCORES` of them."""
        fields = list(zip(*self.histograms, strict=True))
        order = np.concatenate(fields[0]).argsort()
        keys, negative_weights, positive_weights = (np.concatenate(field).take(order) for field in fields)
        while np.count_nonzero(is_new_key := keys[1:] != keys[:-1]) >= MAX_DISTINCT_SCORES:
            keys >>= 1
            self._dropped_bit_count += 1
        if not is_new_key.all():
            starts = np.flatnonzero(np.concatenate([[True], is_new_key]))
            keys = keys[starts]
            negative_weights = np.add.reduceat(negative_weights, starts)
            positive_weights = np.add.reduceat(positive_weights, starts)
        self.histograms = [ScoreHistogram(keys, negative_weights, positive_weights)]
        self._pending_count = 0
