"""A table that is parsed once, and whose subsets are then read many times."""

import operator
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, Protocol

import numpy as np

from schuss.data.block_store import get_memory_budget
from schuss.data.blocks import Array
from schuss.data.spill_files import Spool
from schuss.features.batch_cache import BatchStatistics, FirstPass, limit_arrow_memory
from schuss.features.batch_reader import BatchReader, ParsedData, ReadRequest, map_batches, read_batches
from schuss.features.matrices import InputData
from schuss.features.table_batch import TableBatch
from schuss.io.table import Table, TableHints
from schuss.options import Settings

BUDGET_DIVISOR = 8
"""The stored batches get this part of the memory budget, beside what a fit to a subset takes."""


class StoredBatches(Protocol):
    """The parsed batches of one shard. A table in this process is one shard."""

    def iter_batches(self) -> Iterator[TableBatch]: ...


@dataclass(frozen=True, eq=False, repr=False)
class SubsetRequest(ReadRequest):
    """A request for the rows whose segment ``is_selected``."""

    is_selected: Array = field(kw_only=True)


@dataclass(frozen=True, eq=False, repr=False)
class SegmentedShard:
    """Stored batches, and the segment of each of their rows. The segment 0 is for rows that no subset has."""

    batches: StoredBatches
    segments: Array
    notes: Sequence[str] = ()

    def iter_batches(self, request: SubsetRequest, settings: Settings) -> Iterator[TableBatch]:
        """Yield the requested rows and columns, in order."""
        return map_batches(partial(_select_rows, request.names), self._iter_masks(request.is_selected), settings)

    def _iter_masks(self, is_selected: Array) -> Iterator[tuple[TableBatch, Array]]:
        start = 0
        for batch in self.batches.iter_batches():
            mask = is_selected.take(self.segments[start : start + batch.row_count])
            start += batch.row_count
            if mask.any():
                yield batch, mask

    def __sizeof__(self) -> int:
        """Return the size by which Dask schedules transfers."""
        return self.batches.__sizeof__() + self.segments.nbytes


def _select_rows(names: Sequence[str], masked_batch: tuple[TableBatch, Array]) -> TableBatch:
    batch, mask = masked_batch
    selected = replace(batch, columns={name: batch.columns[name] for name in names}).filter_rows(mask)
    columns = selected.columns.items()
    sums = {name: np.einsum("i->", values, dtype=float) for name, values in columns if name in batch.column_sums}  # type: ignore[arg-type]
    return replace(selected, column_sums=sums)


class ParsedTable(ABC):
    """The stored batches of ``data``, whose ``tables`` are open. ``statistics`` is the sum of ``profile_batch``."""

    statistics: BatchStatistics

    def __init__(
        self,
        data: InputData,
        reader: BatchReader,
        profile_batch: Callable[[TableBatch], BatchStatistics],
    ) -> None:
        self.data = data
        self.reader = reader
        self._first_pass = partial(_profile_and_keep, profile_batch)
        self._segmenters: Sequence[Callable[[StoredBatches], SegmentedShard]] = ()
        self._parse_rows()

    def _parse_rows(self) -> None:
        statistics = self.store_batches(self._first_pass)
        *items, self._float_names = statistics.items
        self.statistics = replace(statistics, items=items)

    def require_text(self, names: Collection[str]) -> None:
        """Parse the table again if some batch holds one of the columns ``names`` as floats."""
        if self._float_names.keys().isdisjoint(names):
            return
        request = self.reader.request
        request = replace(request, text_columns={*request.text_columns, *names})
        self.reader = BatchReader(self.reader.tables, request, self.reader.settings)
        self._parse_rows()
        if self._segmenters:
            self.assign_segments(self._segmenters)

    def assign_segments(self, segmenters: Sequence[Callable[[StoredBatches], SegmentedShard]]) -> None:
        """Replace each shard by the result of its function in ``segmenters``."""
        self._segmenters = segmenters
        self.replace_shards(segmenters)

    def build_request(self, reader: BatchReader, is_selected: Array) -> SubsetRequest:
        """Return the request that serves ``reader`` from the shards, and give it this table's parse options."""
        request = reader.request
        self.require_text(request.text_columns)
        reader.resolve_options(self.reader.parse_options, self.reader.decimal_hint)
        return SubsetRequest([*request.names, *request.arrays], is_selected=is_selected)

    @abstractmethod
    def store_batches(self, first_pass: FirstPass) -> BatchStatistics:
        """Replace the shards by the batches of ``reader``, and return the sum of ``first_pass``."""

    @abstractmethod
    def map_shards[Result](self, function: Callable[[Any], Result]) -> list[Result]:
        """Return ``function`` of each shard: `StoredBatches`, or after `assign_segments` a `SegmentedShard`."""

    @abstractmethod
    def replace_shards(self, functions: Sequence[Callable[[Any], Any]]) -> None:
        """Replace each shard by the result of its function, which stays where the shard is."""

    @abstractmethod
    def select_rows(self, is_selected: Array) -> InputData:
        """Return the rows whose segment ``is_selected``, as data for `schuss.train` and `Model.evaluate`."""


def _profile_and_keep(
    profile_batch: Callable[[TableBatch], BatchStatistics], batch: TableBatch
) -> tuple[TableBatch, BatchStatistics]:
    """Return all of ``batch``, and its profile with one more item, which names the columns of floats."""
    statistics = profile_batch(batch)
    float_names = Counter(name for name, column in batch.columns.items() if isinstance(column, np.ndarray))
    return batch, replace(statistics, items=[*statistics.items, float_names])


class LocalTable(ParsedTable):
    """A `ParsedTable` in this process. It spills to temporary files, which last until ``stack`` closes."""

    def __init__(
        self,
        data: InputData,
        reader: BatchReader,
        profile_batch: Callable[[TableBatch], BatchStatistics],
        stack: ExitStack,
    ) -> None:
        self._stack = stack.enter_context(ExitStack())
        self.shard: Any = None
        for table in reader.tables:
            table.may_start_small = False  # every pass over every subset pays a fixed cost for each batch
        super().__init__(data, reader, profile_batch)

    def store_batches(self, first_pass: FirstPass) -> BatchStatistics:
        settings = self.reader.settings
        self._stack.close()
        limit_arrow_memory(settings, self._stack)
        self.shard = Spool(get_memory_budget(settings) // BUDGET_DIVISOR, self._stack)
        results = map_batches(first_pass, read_batches(self.data, self.reader), settings)
        statistics: BatchStatistics = reduce(operator.add, map(self._add_batch, results))
        statistics.require_rows()
        return statistics

    def _add_batch(self, result: tuple[TableBatch, BatchStatistics]) -> BatchStatistics:
        batch, statistics = result
        self.shard.add_batch(batch)
        return statistics

    def map_shards[Result](self, function: Callable[[Any], Result]) -> list[Result]:
        return [function(self.shard)]

    def replace_shards(self, functions: Sequence[Callable[[Any], Any]]) -> None:
        (function,) = functions
        self.shard = function(self.shard)

    def select_rows(self, is_selected: Array) -> InputData:
        return _LocalSubset(self, is_selected)


class _LocalSubset(ParsedData):
    """The rows of ``table`` whose segment ``is_selected``."""

    def __init__(self, table: LocalTable, is_selected: Array) -> None:
        self.columns = table.reader.tables[0].columns
        self._table = table
        self._is_selected = is_selected

    def open_tables(self, settings: Settings, hints: TableHints) -> list[Table]:
        return list(self._table.reader.tables)

    def iter_batches(self, reader: BatchReader) -> Iterable[TableBatch]:
        request = self._table.build_request(reader, self._is_selected)
        shard: SegmentedShard = self._table.shard
        return shard.iter_batches(request, self._table.reader.settings)
