"""Score and evaluate new rows a batch at a time, in this process or on a cluster's workers."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from schuss import cluster
from schuss.backends import scoring
from schuss.data.blocks import Array, Block, Matrix, check_finite
from schuss.data.device import to_host
from schuss.errors import DataError, OptionError, format_suggestion
from schuss.features.datasets import encode_rows
from schuss.features.encoder import EncodedBatch, Encoder
from schuss.features.matrices import InputData
from schuss.features.targets import VectorArgument
from schuss.model.data_warnings import AnomalyCounts, ScoredBatch, record_anomalies, warn_absent_weight, warn_anomalies
from schuss.model.metrics import MetricAccumulator, Metrics
from schuss.model.outputs import check_threshold
from schuss.options import Settings, check_option, get_option_names
from schuss.training.result import FitResult

if TYPE_CHECKING:
    from schuss.inference.intervals import IntervalEstimator

PREDICTION_OPTIONS = ("offset", "exposure", "cluster", *get_option_names("file"))

type FeatureMap = Callable[[Matrix], Matrix]
"""A picklable function of encoded rows, whose result has the same number of rows."""


class Predictor(NamedTuple):
    """An encoder and a fit. ``scoring_coef`` multiplies the encoded rows; see `Encoder.get_scoring_coef`.

    The ``options`` of every method are the user's, unchecked.
    """

    encoder: Encoder
    fit: FitResult
    scoring_coef: Array
    interval_estimator: "IntervalEstimator | None" = None
    """If given, the columns of its margins follow those of the scores."""

    @classmethod
    def from_fit(cls, encoder: Encoder, fit: FitResult) -> Self:
        """Return the predictor of ``fit``."""
        return cls(encoder, fit, encoder.get_scoring_coef(fit.coef if fit.network is None else fit.network.sparse_coef))

    def score_raw_matrix(self, data: InputData) -> Array | None:
        """Return the scores of a matrix that needs no encoding, or None if it does or a score is not finite."""
        X = self.encoder.get_raw_matrix(data)
        if X is None:
            return None
        if self.fit.network is None:
            scores = scoring.compute_scores(X, self.scoring_coef, self.fit.intercept)
        elif isinstance(X, np.ndarray):
            scores = self.fit.network.compute_scores(X, self.scoring_coef, None)
        else:
            return None
        return scores if np.isfinite(scores).all() else None

    def score_block(self, block: Block) -> Array:
        """Return the scores of rows that were encoded for training."""
        if self.fit.network is not None:
            return self.fit.network.score_block(block)
        return scoring.compute_scores(block.X, self.fit.coef, self.fit.intercept, block.offset)

    def score_rows(
        self,
        data: InputData,
        options: Mapping[str, Any],
        *,
        labeled: bool = False,
        target: VectorArgument = None,
        weight: VectorArgument = None,
        keep: Sequence[str] = (),
        map_features: FeatureMap | None = None,
    ) -> Iterator[ScoredBatch]:
        """Yield batches and their scores, in order.

        The result of ``map_features`` replaces each batch's features. Without it, batches from a cluster have none.
        """
        _check_options(options)
        if weight is not None:
            options = {**options, "weight": weight}
        batches: Iterable[ScoredBatch]
        if options.get("cluster") is None:
            encoded = encode_rows(self.encoder, data, labeled=labeled, target=target, keep=keep, **options)
            batches = self._score_batches(encoded)
            if map_features is not None:
                batches = _replace_features(batches, map_features)
        else:
            settings = Settings.parse(dict(options))
            score_shard = functools.partial(self._score_shard, map_features=map_features or _drop_features)
            shards = cluster.map_shards(
                self.encoder, data, settings, score_shard, labeled=labeled, target=target, keep=keep
            )
            batches = itertools.chain.from_iterable(shards)
        anomaly_counts: AnomalyCounts = []
        yield from record_anomalies(batches, anomaly_counts)
        warn_anomalies(self.encoder, anomaly_counts, stacklevel=5)

    def evaluate_rows(
        self,
        data: InputData,
        target: VectorArgument,
        weight: VectorArgument,
        options: Mapping[str, Any],
        threshold: float | None = None,
    ) -> Metrics:
        """Return the result of `Model.evaluate`."""
        _check_options(options)
        check_threshold(self.fit, threshold)
        if options.get("cluster") is None:
            batches = encode_rows(self.encoder, data, labeled=True, target=target, weight=weight, **options)
            accumulator, anomaly_counts = self.accumulate_metrics(batches, threshold)
        else:
            settings = Settings.parse({**options, "weight": weight})
            accumulator, anomaly_counts = self.accumulate_metrics_on_cluster(data, target, settings, threshold)
        warn_anomalies(self.encoder, anomaly_counts, stacklevel=4)
        metrics = accumulator.compute_metrics(self.fit)
        if not accumulator.is_weighted:
            warn_absent_weight(self.encoder, "the metrics are", stacklevel=4)
        return metrics

    def accumulate_metrics(
        self, batches: Iterable[EncodedBatch], threshold: float | None = None
    ) -> tuple[MetricAccumulator, AnomalyCounts]:
        """Score labeled batches, and return the sums of their metrics and their anomalies."""
        accumulator = MetricAccumulator(threshold)
        anomaly_counts: AnomalyCounts = []
        for batch, scores in record_anomalies(self._score_batches(batches), anomaly_counts):
            accumulator.skipped_row_count += batch.skipped_row_count
            accumulator.add_rows(batch.block, scores, self.fit)
        return accumulator, anomaly_counts

    def accumulate_metrics_on_cluster(
        self, data: InputData, target: VectorArgument, settings: Settings, threshold: float | None = None
    ) -> tuple[MetricAccumulator, AnomalyCounts]:
        """Run `accumulate_metrics` on each shard of ``data``, and add up the results."""
        accumulate = functools.partial(self.accumulate_metrics, threshold=threshold)
        accumulator, anomaly_counts = cluster.map_reduce_shards(
            self.encoder, data, settings, accumulate, labeled=True, target=target
        )
        return accumulator, anomaly_counts

    def _score_batches(self, batches: Iterable[EncodedBatch]) -> Iterator[ScoredBatch]:
        """Yield each batch with its finite scores, which are on the host if the batch is labeled."""
        for batch in batches:
            block = batch.block
            is_labeled = block.target is not None
            # The metrics run on the thread pool next, where idle BLAS threads would spin.
            avoid_blas_threads = is_labeled and len(self.scoring_coef) == 1
            if self.fit.network is not None:
                scores = self.fit.network.compute_scores(block.X, self.scoring_coef, block.offset)
            else:
                scores = scoring.compute_scores(
                    block.X, self.scoring_coef, self.fit.intercept, block.offset, avoid_blas_threads=avoid_blas_threads
                )
            if np.count_nonzero(np.isfinite(scores)) < scores.size:
                check_finite(block)
                raise DataError("A row has feature values so large that its score overflows.")
            if self.interval_estimator is not None:
                scores = np.hstack([to_host(scores), self.interval_estimator.compute_margins(block, scores)])
            yield batch, to_host(scores) if is_labeled else scores

    def _score_shard(self, batches: Iterable[EncodedBatch], map_features: FeatureMap) -> list[ScoredBatch]:
        """Score batches on a worker, and keep only what ``map_features`` makes of their features."""
        return list(_replace_features(self._score_batches(batches), map_features))


def _replace_features(batches: Iterable[ScoredBatch], map_features: FeatureMap) -> Iterator[ScoredBatch]:
    for batch, scores in batches:
        yield batch._replace(block=dataclasses.replace(batch.block, X=map_features(batch.block.X))), scores


def _drop_features(X: Matrix) -> Matrix:
    return np.empty((X.shape[0], 0))


def _check_options(options: Mapping[str, object]) -> None:
    """Raise `OptionError` for an option that is invalid, or is not one of `PREDICTION_OPTIONS`."""
    for name, value in options.items():
        if name not in PREDICTION_OPTIONS:
            raise OptionError(f"Unknown option {name!r} for new rows. {format_suggestion(name, PREDICTION_OPTIONS)}")
        check_option(name, value)
