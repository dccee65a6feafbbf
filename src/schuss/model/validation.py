"""Open the rows of the ``validation`` option, and compute a fitted model's metrics on them."""

import contextlib
import dataclasses
import functools
import itertools
import numbers
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from schuss.backends import scoring
from schuss.backends.queries import Holdout
from schuss.cluster import open_distributed_encoded_data
from schuss.data.blocks import Block, BlockSource
from schuss.data.device import to_host
from schuss.features.datasets import DatasetContext, encode_rows, open_update_data
from schuss.features.encoder import BatchObserver, Encoder
from schuss.features.matrices import InputData
from schuss.features.targets import VectorArgument
from schuss.formulas.shuffling import hash_row_indices
from schuss.io.replay import make_replayable
from schuss.model.data_warnings import warn_absent_weight
from schuss.model.metrics import MetricAccumulator, Metrics
from schuss.model.predictor import Predictor
from schuss.options import ROW_OPTIONS, Settings, get_option_names
from schuss.splitting.row_subset import RowSubset
from schuss.training.result import FitResult

if TYPE_CHECKING:
    from schuss.backends.block_operator import BlockOperator
    from schuss.backends.executor import Executor


class ValidationSet(NamedTuple):
    """A separate validation set: its encoded rows, and the arguments with which to read it again."""

    source: BlockSource
    data: InputData
    target: VectorArgument
    settings: Settings


def open_encoded_data(
    encoder: Encoder,
    data: InputData,
    target: VectorArgument,
    settings: Settings,
    *,
    extend_vocabulary: bool,
    observer: BatchObserver | None = None,
) -> DatasetContext:
    """Encode labeled rows with a fitted ``encoder``, in this process or on the connected cluster of ``settings``."""
    if settings.cluster is None:
        return open_update_data(encoder, data, target, settings, extend_vocabulary=extend_vocabulary, observer=observer)
    return open_distributed_encoded_data(
        encoder, data, target, settings, extend_vocabulary=extend_vocabulary, observer=observer
    )


def open_validation(encoder: Encoder, settings: Settings) -> contextlib.AbstractContextManager[ValidationSet | None]:
    """Return a context for the separate validation set, or for None if ``validation`` is unset or a fraction."""
    if settings.validation is None or isinstance(settings.validation, numbers.Real):
        return contextlib.nullcontext()
    return _open_validation_set(encoder, settings)


@contextlib.contextmanager
def _open_validation_set(encoder: Encoder, settings: Settings) -> Iterator[ValidationSet]:
    validation = settings.validation
    if not isinstance(validation, RowSubset):
        data, target = validation if isinstance(validation, tuple) and len(validation) == 2 else (validation, None)
        # A weight, offset or exposure that is given as an array belongs to the training rows.
        unset = {name: None for name in ROW_OPTIONS if not isinstance(getattr(settings, name), str)}
        validation = RowSubset(data, target, unset)
    data, target, row_options = validation
    settings = dataclasses.replace(settings, **row_options)
    with contextlib.ExitStack() as stack:
        if settings.cluster is None:
            data = make_replayable(data, stack)
        _, source = stack.enter_context(open_encoded_data(encoder, data, target, settings, extend_vocabulary=False))
        yield ValidationSet(source, data, target, settings)


def compute_validation_metrics(
    encoder: Encoder, fit: FitResult, settings: Settings, training_source: BlockSource, validation: ValidationSet | None
) -> Metrics | None:
    """Return the result of `Model.evaluate` on the validation rows, or None if there are none."""
    if settings.validation is None:
        return None
    if validation is None:
        holdout = fit.objective_spec.target_transform.holdouts[0]
        return accumulate_holdout(training_source, settings, fit, holdout).compute_metrics(fit)
    accumulator = _accumulate_validation_set(Predictor.from_fit(encoder, fit), validation)
    if isinstance(encoder.outcome.weight, str) and not accumulator.is_weighted:
        warn_absent_weight(encoder, "the validation metrics are", stacklevel=4)
    return accumulator.compute_metrics(fit)


def check_update_weights(encoder: Encoder, source: BlockSource, settings: Settings) -> None:
    """Warn if the rows of an update lack the weights that the training rows had."""
    if not encoder.outcome.weight or settings.weight is not None:
        return
    if settings.cluster is None:
        is_weighted = source.load_block(0).weight is not None
    else:
        is_weighted = cast("Executor", source).map_reduce(_has_weights)
    if not is_weighted:
        warn_absent_weight(encoder, "the update is", stacklevel=4)


def _has_weights(operator: "BlockOperator") -> bool:
    return operator.block.weight is not None


def _accumulate_validation_set(predictor: Predictor, validation: ValidationSet) -> MetricAccumulator:
    """Read the validation data again: unlike rows read for scoring, its source does not encode unseen levels."""
    settings = validation.settings
    if settings.cluster is not None:
        settings = dataclasses.replace(settings, cluster=settings.cluster.client)
        return predictor.accumulate_metrics_on_cluster(validation.data, validation.target, settings)[0]
    names = settings.explicit_options & {*get_option_names("file"), "offset", "exposure"}
    options = {name: getattr(settings, name) for name in names}
    batches = encode_rows(
        predictor.encoder, validation.data, labeled=True, target=validation.target, weight=settings.weight, **options
    )
    return predictor.accumulate_metrics(batches)[0]


def accumulate_holdout(source: BlockSource, settings: Settings, fit: FitResult, holdout: Holdout) -> MetricAccumulator:
    """Accumulate the metrics of ``fit`` over the rows of ``source`` that are inside ``holdout``."""
    if settings.cluster is not None:
        # A source on a cluster is its own executor.
        return cast("Executor", source).map_reduce(functools.partial(_accumulate_operator, fit=fit, holdout=holdout))
    accumulator = MetricAccumulator()
    for block_index, first_row in enumerate(itertools.accumulate(source.block_sizes[:-1], initial=0)):
        accumulator += _accumulate_block(source.load_block(block_index), first_row, fit, holdout)
    return accumulator


def _accumulate_operator(operator: "BlockOperator", fit: FitResult, holdout: Holdout) -> MetricAccumulator:
    return _accumulate_block(operator.block, operator.first_row, fit, holdout)


def _accumulate_block(block: Block, first_row: int, fit: FitResult, holdout: Holdout) -> MetricAccumulator:
    """Accumulate the metrics over the held-out rows of a block that starts at ``first_row`` of its source."""
    if fit.network is None:
        if fit.additive is None:
            scores = to_host(scoring.compute_scores(block.X, fit.coef, fit.intercept, block.offset))
        else:
            from schuss.additive.summaries import score_codes

            scores = score_codes(block, fit)
        # The scores stand in for the features, which the metrics do not read.
        holdout_block = Block(scores, *map(to_host, (block.target, block.weight, block.offset)))
    else:
        holdout_block = block  # a network's scores cost more than a copy of the held-out rows
    if holdout.high - holdout.low < 1:
        hashes = hash_row_indices(np.arange(first_row, first_row + block.row_count, dtype=float), holdout.seed)
        holdout_block = holdout_block.take_rows(np.flatnonzero((holdout.low <= hashes) & (hashes < holdout.high)))
    if fit.network is not None:
        holdout_block = dataclasses.replace(holdout_block, X=fit.network.score_block(holdout_block))
    accumulator = MetricAccumulator()
    accumulator.add_rows(holdout_block, np.asarray(holdout_block.X), fit)
    return accumulator
