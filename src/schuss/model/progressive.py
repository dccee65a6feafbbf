"""Progressive validation: a model's metrics on the rows of an update, before it has learned them."""

import dataclasses
from functools import partial

from schuss.backends.queries import Holdout
from schuss.data.blocks import BlockSource
from schuss.features.encoder import BatchObserver, EncodedBatch
from schuss.model.metrics import MetricAccumulator
from schuss.model.predictor import Predictor
from schuss.model.validation import accumulate_holdout
from schuss.options import Settings
from schuss.training.result import FitResult

ALL_ROWS = Holdout(seed=0, low=0.0, high=1.0)


class ProgressiveValidation(BatchObserver):
    """Scores the rows of one update with the ``previous`` model. Pass it to `open_encoded_data`."""

    def __init__(self, previous: Predictor) -> None:
        super().__init__(partial(_accumulate_batch, previous))
        self._previous_fit = previous.fit

    def attach_metrics(self, fit: FitResult, source: BlockSource, settings: Settings) -> FitResult:
        """Return the updated ``fit`` with its ``progressive_metrics``, and with the null model of the previous one."""
        previous_fit = self._previous_fit
        accumulator = self.total or accumulate_holdout(source, settings, previous_fit, ALL_ROWS)
        metrics = accumulator.compute_metrics(previous_fit)
        return dataclasses.replace(fit, progressive_metrics=metrics, null_intercept=previous_fit.null_intercept)


def _accumulate_batch(predictor: Predictor, batch: EncodedBatch) -> MetricAccumulator:
    accumulator, _ = predictor.accumulate_metrics([batch])
    return accumulator
