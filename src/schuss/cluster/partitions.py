"""Dask collections on a cluster, with one shard per partition. In-memory frames and arrays are partitioned and sent.

A role is ``target``, ``weight``, ``offset`` or ``exposure``.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import dask
import numpy as np
from dask.delayed import Delayed

from schuss.cluster.file_ranges import choose_shard_count
from schuss.cluster.session import Session
from schuss.cluster.tables import (
    ResolvedOptions,
    ShardedDataset,
    build_shard_request,
    get_worker_settings,
    read_first_batch,
)
from schuss.data.blocks import Array, Block, Csr
from schuss.errors import DataError
from schuss.features.batch_reader import BatchReader, ReadRequest
from schuss.features.column_schema import ColumnSchema
from schuss.features.matrices import InputData, as_matrix, is_table
from schuss.features.response_columns import ResponseColumns
from schuss.features.table_batch import TableBatch
from schuss.features.targets import VectorArgument, as_vector
from schuss.io.formats.frames import open_frame
from schuss.io.locations import RowLocator
from schuss.io.table import Table, TableHints
from schuss.options import Settings


class Partition:
    """The ``rows`` of one partition, on a worker. ``vectors`` has the roles that were given as one value per row."""

    def __init__(self, index: int, roles: Sequence[str], rows: InputData, *vectors: VectorArgument) -> None:
        self.index = index
        self.rows = rows
        self.vectors = dict(zip(roles, vectors, strict=True))

    def open_reader(self, column_names: list[str], request: ReadRequest, settings: Settings) -> BatchReader:
        """Return a reader of the rows as a table. ``column_names`` apply if they have no names of their own."""
        table = open_frame(self.rows)
        if not table.has_header:
            table.rename_columns(column_names)
        _, arrays = ResponseColumns.from_arguments(ColumnSchema("", "category"), **self.vectors)
        return BatchReader([table], dataclasses.replace(request, arrays=arrays), settings)

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Add this partition's index to a `DataError`, whose row number is relative to the partition."""
        try:
            yield
        except DataError as error:
            raise DataError(f"{error} This is in partition {self.index}, counting from 0.") from None


class _PartitionShard:
    """A `ShardReader` of one partition, under the column names that the calling process assigned."""

    notes: Sequence[str] = ()

    def __init__(self, column_names: list[str], partition: Partition) -> None:
        self.column_names = column_names
        self.partition = partition

    def iter_batches(self, request: ReadRequest, settings: Settings) -> Iterator[TableBatch]:
        for batch in self.partition.open_reader(self.column_names, request, settings):
            locate_row = partial(_locate_partition_row, batch.locate_row, self.partition.index)
            yield dataclasses.replace(batch, locate_row=locate_row)


def _locate_partition_row(locate_row: RowLocator, partition_index: int, row_index: int) -> str:
    """Extend a row's location with its partition."""
    return f"{locate_row(row_index)}'s partition {partition_index}"


class PartitionedDataset(ShardedDataset):
    """A Dask collection or in-memory ``data``. ``arguments`` maps each role to a column name, a number or a vector.

    Attributes
    ----------
    partitions
        A delayed `Partition` for each partition of ``data``.
    arguments
        The ``arguments``, with each Dask collection replaced by an empty one of the same name and type.
    """

    def __init__(self, session: Session, data: InputData, arguments: Mapping[str, VectorArgument]) -> None:
        super().__init__(session)
        vectors = {role: value for role, value in arguments.items() if dask.is_dask_collection(value) or np.ndim(value)}
        if dask.is_dask_collection(data):
            if hasattr(data, "rechunk"):
                data = data.rechunk(dict.fromkeys(range(1, data.ndim), -1))  # a partition holds whole rows
            partition_lists = [_list_partitions(data)]
            partition_lists += [_align_partitions(data, vector, role) for role, vector in vectors.items()]
        else:
            partition_lists = _partition_local_data(data, vectors)
        self._collections = data, vectors  # a persisted collection stays on the workers only while it is referenced
        delay_partition = dask.delayed(Partition, pure=False)
        self.partitions: list[Delayed] = [
            delay_partition(index, list(vectors), *values)
            for index, values in enumerate(zip(*partition_lists, strict=True))
        ]
        self.arguments: dict[str, VectorArgument] = {
            role: getattr(value, "_meta", value) for role, value in arguments.items()
        }

    def open_tables(self, settings: Settings, hints: TableHints) -> list[Table]:
        return [self.session.run_call("open", _get_schema, self.partitions[0])]

    def build_shards(self, reader: BatchReader) -> list[Delayed]:
        (table,) = reader.tables
        table.find_columns([*reader.request.names, *reader.request.keep])
        if reader.resolved_options is None:
            settings = get_worker_settings(reader.settings)
            infer_options = partial(_infer_options, table.columns, build_shard_request(reader), settings)
            reader.resolve_options(*self.session.run_call("infer", infer_options, self.partitions[0]))
        delay_shard = dask.delayed(partial(_PartitionShard, table.columns), name="schuss-shard", pure=False)
        return list(map(delay_shard, self.partitions))


def _get_schema(partition: Partition) -> Table:
    """Return a table with the columns of ``partition`` and no rows."""
    return open_frame(partition.rows).copy_schema()


def _infer_options(
    column_names: list[str], request: ReadRequest, settings: Settings, partition: Partition
) -> ResolvedOptions:
    """Infer the parse options from the start of ``partition``."""
    return read_first_batch(partition.open_reader(column_names, request, settings))


def _list_partitions(collection: Any) -> list[Delayed]:
    """Return the partitions of a Dask DataFrame, Series or array."""
    if not hasattr(collection, "npartitions") or not hasattr(collection, "ndim"):
        raise DataError(f"A cluster takes a Dask DataFrame or array, not a {type(collection).__name__}.")
    partitions = collection.to_delayed()
    return list(partitions.ravel() if hasattr(partitions, "ravel") else partitions)


def _align_partitions(data: InputData, vector: VectorArgument, role: str) -> list[Delayed]:
    """Return ``vector`` partitioned like the Dask collection ``data``. It is rechunked if both have known lengths."""
    row_counts = getattr(data, "chunks", [[np.nan]])[0]
    is_dask_series = hasattr(vector, "divisions")
    if not (np.isnan(row_counts).any() or is_dask_series or np.isnan(np.shape(vector)).any()):
        from dask.array import asarray

        if len(vector) != len(data):
            raise DataError(f"The data has {len(data):,} rows, but the {role} has {len(vector):,} values.")
        vector = asarray(vector if dask.is_dask_collection(vector) else np.asarray(vector)).rechunk({0: row_counts})
    if getattr(vector, "npartitions", None) != data.npartitions:
        raise DataError(f"The {role} must be a column's name, or a Dask collection partitioned as the data is.")
    return _list_partitions(vector)


def _partition_local_data(data: InputData, vectors: Mapping[str, VectorArgument]) -> list[list[Delayed]]:
    """Return the partitions of the in-memory ``data``, and then those of each of ``vectors``."""
    if is_table(data):
        table = open_frame(data).to_arrow_table()
        row_count = len(table)
        byte_count = table.nbytes
        take_rows = table.take
    else:
        block = Block(as_matrix(data))
        row_count = block.row_count
        byte_count = 8 * block.entry_count
        take_rows = partial(_take_matrix_rows, block)
    partition_count = max(min(choose_shard_count(byte_count), row_count), 1)
    bounds = np.linspace(0, row_count, partition_count + 1).astype(int)
    index_ranges = list(itertools.starmap(np.arange, itertools.pairwise(bounds)))
    take_functions = [take_rows, *(as_vector(vector, role, row_count).take for role, vector in vectors.items())]
    return [
        [dask.delayed(take(row_indices), traverse=False, pure=False) for row_indices in index_ranges]
        for take in take_functions
    ]


def _take_matrix_rows(block: Block, row_indices: Array) -> InputData:
    """Return rows of ``block`` as a NumPy or SciPy array, which the encoders accept as user data."""
    X = block.take_rows(row_indices).X
    if not isinstance(X, Csr):
        return X
    from scipy.sparse import csr_array

    return csr_array((X.data, X.indices, X.indptr), shape=X.shape)
