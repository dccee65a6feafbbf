"""Encode a user's data on the workers, for training or for scoring. This mirrors `schuss.features.datasets`."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from distributed import Future

from schuss.cluster.executor import ClusterExecutor
from schuss.cluster.files import FileDataset
from schuss.cluster.partitions import Partition, PartitionedDataset
from schuss.cluster.session import Inputs
from schuss.cluster.shuffle import shuffle_shards
from schuss.cluster.tables import ShardedDataset, ShardReader, get_worker_settings
from schuss.cluster.worker_storage import EncodedShard
from schuss.data.blocks import Array
from schuss.features.array_encoder import ArrayEncoder, build_array_encoder, select_weighted_rows
from schuss.features.batch_reader import ReadRequest
from schuss.features.datasets import encode_rows, needs_columns
from schuss.features.encoder import BatchObserver, EncodedBatch, Encoder
from schuss.features.encoder_fitting import encode_update_table, fit_table_encoder
from schuss.features.matrices import InputData, as_matrix, is_table
from schuss.features.new_rows import open_new_rows
from schuss.features.table_batch import TableBatch
from schuss.features.targets import (
    ClassDecision,
    Task,
    VectorArgument,
    choose_classes,
    find_candidate_classes,
    get_target_name,
)
from schuss.io.input_types import is_files
from schuss.options import ROW_OPTIONS, Settings
from schuss.solvers.config import SolverConfig

type BatchConsumer = Callable[[Iterator[EncodedBatch]], Any]

type _EncodedTable = tuple[Encoder, list[Future]]
"""What the table encoders return for a `ShardedDataset`: see `ParsedShards.encode_and_store`."""


class ShardPlan(NamedTuple):
    """A ``function`` to run on the workers, and its ``inputs`` for each shard."""

    function: Callable[..., Any]
    inputs: Inputs


class _PartitionSummary(NamedTuple):
    """The shape of an array partition, its number of rows of positive weight, and their distinct labels."""

    feature_count: int
    row_count: int
    used_row_count: int
    distinct_labels: Array


@contextmanager
def open_training_shards(
    data: InputData, target: VectorArgument, settings: Settings, task: Task
) -> Iterator[tuple[Encoder, ClusterExecutor]]:
    """Fit an encoder to ``data``, and yield it with the executor of the encoded shards."""
    is_stochastic = _uses_local_sgd(settings)
    dataset, target, settings = distribute_data(data, target, settings)
    if isinstance(dataset, PartitionedDataset) and not (_is_table(data) or needs_columns(settings)):
        encoder = _fit_array_encoder(dataset, target, settings, task)
        shards = _encode_array_shards(encoder, dataset, settings)
    else:
        encoder, shards = cast(_EncodedTable, fit_table_encoder(dataset, target, settings, task, ExitStack()))
    executor = _build_executor(encoder, shards, settings, is_stochastic)
    del shards  # after a shuffle, this reference would keep a second copy of the rows on the workers
    yield encoder, executor


@contextmanager
def open_update_shards(
    encoder: Encoder,
    data: InputData,
    target: VectorArgument,
    settings: Settings,
    extend_vocabulary: bool,
    observer: BatchObserver | None,
) -> Iterator[tuple[Encoder, ClusterExecutor]]:
    """Encode labeled rows, and yield the possibly extended encoder with the executor of the shards."""
    dataset, target, settings = distribute_data(data, target, settings)
    if isinstance(dataset, PartitionedDataset) and isinstance(encoder, ArrayEncoder) and not _is_table(data):
        shards = _encode_array_shards(encoder, dataset, settings)
    else:
        encoder, shards = cast(
            _EncodedTable,
            encode_update_table(encoder, dataset, target, settings, extend_vocabulary, ExitStack(), observer),
        )
    # Validation rows do not extend the vocabulary, and are never trained on.
    executor = _build_executor(encoder, shards, settings, is_stochastic=extend_vocabulary)
    del shards
    yield encoder, executor


def plan_scoring(
    encoder: Encoder,
    data: InputData,
    target: VectorArgument,
    settings: Settings,
    consume: BatchConsumer,
    labeled: bool,
    keep: Sequence[str],
) -> ShardPlan:
    """Return the calls that apply ``consume`` to the encoded batches of each shard of ``data``."""
    dataset, target, settings = distribute_data(data, target, settings)
    if isinstance(dataset, PartitionedDataset) and isinstance(encoder, ArrayEncoder) and not (_is_table(data) or keep):
        return _plan_array_encoding(encoder, dataset, labeled, consume)
    rows = open_new_rows(encoder, dataset, target, settings, labeled, keep, ExitStack())
    plan = dataset.plan_read(rows.reader)
    encode_batch = partial(rows.encoder.encode_batch, response=rows.response, scoring=True)
    return ShardPlan(partial(_consume_table_shard, encode_batch, plan.request, plan.settings, consume), plan.inputs)


def distribute_data(
    data: InputData, target: VectorArgument, settings: Settings
) -> tuple[ShardedDataset, VectorArgument, Settings]:
    """Return ``data`` as a sharded data set, and ``target`` and ``settings`` without references to Dask collections."""
    if isinstance(data, ShardedDataset):
        return data, target, settings
    if is_files(data):
        return FileDataset(settings.cluster, data, settings.defaults_version), target, settings
    arguments = {"target": target} | {role: getattr(settings, role) for role in ROW_OPTIONS}
    dataset = PartitionedDataset(settings.cluster, data, arguments)
    settings = dataclasses.replace(settings, **{role: dataset.arguments[role] for role in ROW_OPTIONS})
    return dataset, dataset.arguments["target"], settings


def _is_table(data: InputData) -> bool:
    """Like `is_table`, for a Dask collection too."""
    return is_table(getattr(data, "_meta", data))


def _uses_local_sgd(settings: Settings) -> bool:
    """Return whether a first fit takes mini-batch steps. Raise `OptionError` for incompatible options."""
    if settings.model == "mlp":
        return True
    config = SolverConfig.from_settings(settings, None)
    return (config.optimizer is not None and config.batch_size is not None) or settings.loss == "perceptron"


def _build_executor(encoder: Encoder, shards: list[Future], settings: Settings, is_stochastic: bool) -> ClusterExecutor:
    """Return the executor of ``shards``. For a stochastic optimizer, the rows are first shuffled across them."""
    if is_stochastic and settings.shuffle and len(shards) > 1:
        shards = shuffle_shards(settings.cluster, shards, get_worker_settings(settings))
    return ClusterExecutor(settings.cluster, shards, encoder.feature_count)


def _get_scalar_arguments(dataset: PartitionedDataset) -> dict[str, VectorArgument]:
    """Return the arguments that are the same for all rows, with None for those that the partitions supply."""
    return {role: None if np.ndim(value) else value for role, value in dataset.arguments.items()}


def _fit_array_encoder(dataset: PartitionedDataset, target: VectorArgument, settings: Settings, task: Task) -> Encoder:
    """Infer the classes and the feature count of an array from summaries of its partitions."""
    summarize = partial(_summarize_partition, _get_scalar_arguments(dataset), task)
    summaries = dataset.session.map_reduce("summarize", summarize, [(partition,) for partition in dataset.partitions])
    row_count = sum(summary.row_count for summary in summaries)
    used_row_count = sum(summary.used_row_count for summary in summaries)
    label_arrays = [summary.distinct_labels for summary in summaries if len(summary.distinct_labels)]
    distinct_labels = np.unique(np.concatenate(label_arrays or [np.empty(0)]))
    target_name = get_target_name(target)
    decision = ClassDecision(None, [])
    if used_row_count:
        decision = choose_classes(target_name, distinct_labels, used_row_count, task)
    return build_array_encoder(target_name, decision, settings, summaries[0].feature_count, row_count - used_row_count)


def _summarize_partition(
    scalar_arguments: Mapping[str, VectorArgument], task: Task, partition: Partition
) -> list[_PartitionSummary]:
    """Return the summary of ``partition`` in a list, so that merging concatenates the summaries."""
    with partition.locate_errors():
        X = as_matrix(partition.rows)
        row_count, feature_count = X.shape
        if _has_no_weighted_rows(partition):
            return [_PartitionSummary(feature_count, row_count, 0, np.empty(0))]
        _, labels, locate_row = select_weighted_rows(X, **{**scalar_arguments, **partition.vectors})
        distinct_labels = find_candidate_classes(labels, task, locate_row)
        return [_PartitionSummary(feature_count, row_count, len(labels), distinct_labels)]


def _has_no_weighted_rows(partition: Partition) -> bool:
    """Return whether ``partition`` is empty or has only weights of 0. For a whole array that would be an error."""
    return partition.rows.shape[0] == 0 or not np.any(partition.vectors.get("weight", 1))


def _encode_array_shards(encoder: Encoder, dataset: PartitionedDataset, settings: Settings) -> list[Future]:
    """Return a future of an `EncodedShard` for each partition of an array."""
    plan = _plan_array_encoding(encoder, dataset, True, partial(_store_batches, get_worker_settings(settings)))
    return dataset.session.submit_calls("encode", plan.function, plan.inputs)


def _store_batches(settings: Settings, batches: Iterator[EncodedBatch]) -> EncodedShard:
    """Store the rows of ``batches`` on the calling worker."""
    return EncodedShard.from_blocks((batch.block for batch in batches), settings)


def _plan_array_encoding(
    encoder: Encoder, dataset: PartitionedDataset, labeled: bool, consume: BatchConsumer
) -> ShardPlan:
    """Return the calls that apply ``consume`` to the encoded rows of each partition of an array."""
    function = partial(_consume_array_partition, encoder, _get_scalar_arguments(dataset), labeled, consume)
    return ShardPlan(function, [(partition,) for partition in dataset.partitions])


def _consume_array_partition(
    encoder: Encoder,
    scalar_arguments: Mapping[str, VectorArgument],
    labeled: bool,
    consume: BatchConsumer,
    partition: Partition,
) -> Any:
    """Encode ``partition``, and return the result of ``consume``."""
    with partition.locate_errors():
        if labeled and _has_no_weighted_rows(partition):
            return consume(iter(()))
        arguments = {**scalar_arguments, **partition.vectors}
        return consume(encode_rows(encoder, partition.rows, labeled=labeled, **arguments))


def _consume_table_shard(
    encode_batch: Callable[[TableBatch], EncodedBatch],
    request: ReadRequest,
    settings: Settings,
    consume: BatchConsumer,
    shard: ShardReader,
) -> Any:
    """Parse and encode ``shard``, and return the result of ``consume``."""
    return consume(map(encode_batch, shard.iter_batches(request, settings)))
