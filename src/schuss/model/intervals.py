"""Confidence intervals for new rows, in the units of the predictions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from schuss.data.blocks import Array
from schuss.features.encoder import EncodedBatch
from schuss.features.matrices import InputData
from schuss.formulas.links import apply_inverse_link
from schuss.inference.intervals import IntervalEstimator, compute_score_interval
from schuss.model.predictor import Predictor

INTERVAL_COLUMNS = ("prediction", "lower", "upper")


class IntervalBatch(NamedTuple):
    """Some rows, their scores, and their `INTERVAL_COLUMNS`, each in the shape (rows, outputs) of the scores."""

    batch: EncodedBatch
    scores: Array
    interval: dict[str, Array]


def iterate_intervals(
    predictor: Predictor, data: InputData, confidence: float, options: Mapping[str, Any], keep: Sequence[str] = ()
) -> Iterator[IntervalBatch]:
    """Yield the intervals a batch at a time. A classifier's are for its probabilities."""
    fit = predictor.fit
    estimator = IntervalEstimator.from_fit(predictor.encoder, fit, confidence)
    for batch, columns in predictor._replace(interval_estimator=estimator).score_rows(data, options, keep=keep):
        scores, margins = np.hsplit(columns, 2)
        interval = {
            name: apply_inverse_link(values, "proportion" if fit.link == "logit" else fit.link)
            for name, values in compute_score_interval(scores, margins).items()
        }
        yield IntervalBatch(batch, scores, interval)


def concatenate_intervals(intervals: Sequence[dict[str, Array]], output_count: int) -> dict[str, Array]:
    """Return the result of `Model.predict_interval`, given the ``interval`` of each batch."""
    empty = np.empty((0, output_count))
    columns = {name: np.concatenate([empty, *(interval[name] for interval in intervals)]) for name in INTERVAL_COLUMNS}
    return {name: column[:, 0] if column.shape[1] == 1 else column for name, column in columns.items()}
