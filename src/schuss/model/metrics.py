"""The weighted metrics of `Model.evaluate`, accumulated a chunk at a time in bounded memory."""

import itertools
import math
from collections import defaultdict

import numpy as np

from schuss.data.blocks import Array, Block
from schuss.errors import DataError
from schuss.model import outputs
from schuss.model.accumulators import AucAccumulator, ClassCountAccumulator, VarianceAccumulator
from schuss.model.metric_terms import NULL_PREFIX, sum_metric_terms
from schuss.parallel import parallel_map
from schuss.training.result import FitResult

type Metrics = dict[str, float]

METRIC_LABELS = {
    "rmse": "RMSE",
    "r2": "R2",
    "mae": "MAE",
    "deviance": "deviance",
    "pinball": "pinball loss",
    "log_loss": "log loss",
    "accuracy": "accuracy",
    "auc": "AUC",
    "deviance_explained": "deviance explained",
    "rmsle": "RMSLE",
    "gini": "Gini",
    "average_precision": "average precision",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
}
"""Every metric's name in text, in the order of the result of `Model.evaluate`."""

CHUNK_SIZE = 2**16
"""The rows of one task, whose working arrays stay in the cache."""

MAX_PENDING_CHUNKS = 32
"""The chunks whose results are in memory at once."""

LOG_RATE_DECIMALS = 10
"""Subtracting the offset from a score leaves a rounding error, which would break the ties between equal rates."""


class MetricAccumulator:
    """The sums from which the metrics are computed. Accumulators of disjoint rows can be added.

    ``threshold`` is as in `schuss.model.outputs.apply_threshold`.
    """

    def __init__(self, threshold: float | None = None) -> None:
        self.threshold = threshold
        self.row_count = 0
        self.skipped_row_count = 0
        self.is_weighted = False
        self._has_negative_target = False
        self._sums: dict[str, float] = defaultdict(float)
        self._target_variance = VarianceAccumulator()
        self._auc = AucAccumulator()
        self._class_counts = ClassCountAccumulator()

    def __add__(self, other: "MetricAccumulator") -> "MetricAccumulator":
        total = MetricAccumulator(self.threshold)
        total._merge_from(self)
        total._merge_from(other)
        return total

    def add_rows(self, block: Block, scores: Array, fit: FitResult) -> None:
        """Include the labeled rows of ``block``, whose ``scores`` have shape (rows, outputs) and include the offset."""

        def accumulate_chunk(start: int) -> MetricAccumulator:
            stop = start + CHUNK_SIZE
            accumulator = MetricAccumulator(self.threshold)
            accumulator._fill_from_chunk(block.slice_rows(start, stop), scores[start:stop], fit)
            return accumulator

        for starts in itertools.batched(range(0, len(scores), CHUNK_SIZE), MAX_PENDING_CHUNKS):
            for accumulator in parallel_map(accumulate_chunk, starts):
                self._merge_from(accumulator)

    def compute_metrics(self, fit: FitResult) -> Metrics:
        """Return the result of `Model.evaluate`."""
        if self.row_count == 0:
            raise DataError("There are no rows with a target to evaluate.")
        values = {name: total / self._target_variance.total_weight for name, total in self._sums.items()}
        if outputs.is_classifier(fit):
            values |= self._compute_classification_metrics()
        else:
            values |= self._compute_regression_metrics(values)
        for name in ("deviance", "log_loss"):
            if (null_value := values.get(NULL_PREFIX + name)) is not None:
                values["deviance_explained"] = 1 - values[name] / null_value if null_value else math.nan

        metrics: Metrics = {"rows": self.row_count}
        if self.skipped_row_count:
            metrics["skipped"] = self.skipped_row_count
        names = (prefix + name for name in METRIC_LABELS for prefix in ("", NULL_PREFIX))
        return metrics | {name: values[name] for name in names if name in values}

    def _compute_regression_metrics(self, means: Metrics) -> Metrics:
        """Return the metrics that are not weighted ``means`` themselves."""
        sum_of_squares = self._target_variance.sum_of_squares
        metrics = {"r2": 1 - self._sums["mse"] / sum_of_squares if sum_of_squares else math.nan}
        for name in ("mse",) if self._has_negative_target else ("mse", "msle"):
            for prefix in ("", NULL_PREFIX):
                if prefix + name in means:
                    metrics[f"{prefix}r{name}"] = math.sqrt(means[prefix + name])
        if self._auc.histograms and not self._has_negative_target:
            metrics["gini"] = 2 * self._auc.compute_auc() - 1
        return metrics

    def _compute_classification_metrics(self) -> Metrics:
        """Return the metrics that are not weighted means."""
        metrics = self._class_counts.compute_metrics()
        if self._auc.histograms:
            metrics["auc"] = self._auc.compute_auc()
            metrics["gini"] = 2 * metrics["auc"] - 1
            metrics["average_precision"] = self._auc.compute_average_precision()
        return metrics

    def _fill_from_chunk(self, block: Block, scores: Array, fit: FitResult) -> None:
        """Set this empty accumulator to the sums over a non-empty ``block``."""
        target = block.target
        assert target is not None
        weight = 1.0 if block.weight is None else block.weight
        self.row_count = block.row_count
        self.is_weighted = block.weight is not None
        self._target_variance.add_values(target, block.weight)
        self._sums.update(sum_metric_terms(block, scores, fit, self.threshold))
        if outputs.is_classifier(fit):
            predicted = outputs.apply_threshold(scores, fit, self.threshold)
            self._class_counts.add_rows(target, predicted, block.weight, max(scores.shape[1], 2))
            if scores.shape[1] == 1:
                self._auc.add_scores(scores[:, 0], target, weight)
            return
        self._has_negative_target = "msle" not in self._sums
        if fit.link == "log":
            # The area under the Lorenz curve is an AUC whose negatives are the exposures and positives the targets.
            offset = np.zeros(len(target)) if block.offset is None else block.offset
            log_rates = np.round(scores[:, 0] - offset, LOG_RATE_DECIMALS)
            self._auc.add_weights(log_rates, weight * np.exp(offset), weight * target)

    def _merge_from(self, other: "MetricAccumulator") -> None:
        if other.row_count:
            self._target_variance.merge_from(other._target_variance)
            self._auc.merge_from(other._auc)
            self._class_counts.merge_from(other._class_counts)
        self.row_count += other.row_count
        self.skipped_row_count += other.skipped_row_count
        self.is_weighted |= other.is_weighted
        self._has_negative_target |= other._has_negative_target
        for name, total in other._sums.items():
            self._sums[name] += total
