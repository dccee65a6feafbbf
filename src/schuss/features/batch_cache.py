"""Parsed batches, cached so that fitting an encoder can make several passes over a table that it parses once."""

import operator
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import reduce
from typing import Any, Protocol, cast

import pyarrow as pa

from schuss.data.block_store import get_memory_budget, store_blocks
from schuss.data.blocks import BlockSource
from schuss.data.large_arrays import release_free_memory
from schuss.data.spill_files import Spool
from schuss.errors import DataError
from schuss.features.batch_reader import BatchReader, map_batches, read_batches
from schuss.features.encoder import EncodedBatch
from schuss.features.matrices import InputData
from schuss.features.table_batch import TableBatch
from schuss.io.sources import RemoteData
from schuss.options import Settings

MIN_ARROW_POOL_BUDGET = 400 * 10**6


@dataclass(frozen=True, eq=False, repr=False)
class BatchStatistics:
    """The result of a pass over some batches. Results are merged with ``+``.

    ``row_count`` counts the usable rows, and ``skipped_counts`` the others by reason. ``items`` has one summary for
    each column or term, of any type that supports ``+``.
    """

    row_count: int
    skipped_counts: Counter[str]
    items: list[Any]

    def __add__(self, other: "BatchStatistics") -> "BatchStatistics":
        items = list(map(operator.add, self.items, other.items))
        return BatchStatistics(self.row_count + other.row_count, self.skipped_counts + other.skipped_counts, items)

    def require_rows(self) -> None:
        """Raise `DataError` if no row is usable."""
        if self.row_count == 0:
            reasons = " and ".join(f"{count:,} have {reason}" for reason, count in self.skipped_counts.items())
            raise DataError(f"There are no rows to learn from{reasons and f': {reasons}'}.")


FirstPass = Callable[[TableBatch], tuple[TableBatch, BatchStatistics]]
"""Maps a batch that has just been parsed to the rows to cache, and their statistics."""


class BatchCache(Protocol):
    """The batches of a reader, in this process or on a cluster's workers."""

    @property
    def statistics(self) -> BatchStatistics:
        """The result of the `FirstPass`."""

    def map_reduce(self, summarize: Callable[[TableBatch], BatchStatistics], /) -> BatchStatistics:
        """Return the sum of ``summarize`` over the batches."""

    def encode_and_store(self, encode: Callable[[TableBatch], EncodedBatch], row_count: int, /) -> BlockSource:
        """Encode the batches, which yield ``row_count`` rows, and release them."""


class _RemoteBatches(Protocol):
    """What `RemoteData` provides for fitting an encoder."""

    def cache_batches(self, reader: BatchReader, first_pass: FirstPass, /) -> BatchCache: ...


def cache_batches(data: InputData, reader: BatchReader, first_pass: FirstPass, stack: ExitStack) -> BatchCache:
    """Parse the batches of ``reader`` where ``data`` is, and cache them until ``stack`` closes."""
    if isinstance(data, RemoteData):
        return cast(_RemoteBatches, data).cache_batches(reader, first_pass)
    return LocalBatchCache(read_batches(data, reader), reader.settings, first_pass, stack)


def limit_arrow_memory(settings: Settings, stack: ExitStack) -> None:
    """Under a small memory budget, make Arrow use the system's allocator until ``stack`` closes.

    Its default allocator keeps tens of megabytes for each thread, which another thread cannot release.
    """
    pool = pa.default_memory_pool()
    if get_memory_budget(settings) < MIN_ARROW_POOL_BUDGET and pool.backend_name != "system":
        pa.set_memory_pool(pa.system_memory_pool())
        stack.callback(pa.set_memory_pool, pool)


class LocalBatchCache:
    """A `BatchCache` that uses up to a quarter of the memory budget, and spills the rest to disk."""

    def __init__(
        self, batches: Iterable[TableBatch], settings: Settings, first_pass: FirstPass, stack: ExitStack
    ) -> None:
        self._settings = settings
        self._stack = stack
        limit_arrow_memory(settings, stack)
        self._spool: Spool[TableBatch] = Spool(get_memory_budget(self._settings) // 4, stack)
        self.statistics = reduce(operator.add, map(self._add_batch, map_batches(first_pass, batches, settings)))
        self.statistics.require_rows()

    def _add_batch(self, result: tuple[TableBatch, BatchStatistics]) -> BatchStatistics:
        """Cache the batch of a `FirstPass` result, and return its statistics."""
        batch, statistics = result
        if batch.row_count:
            self._spool.add_batch(batch)
        return statistics

    def map_reduce(self, summarize: Callable[[TableBatch], BatchStatistics]) -> BatchStatistics:
        return reduce(operator.add, map_batches(summarize, self._spool.iter_batches(), self._settings))

    def encode_and_store(self, encode: Callable[[TableBatch], EncodedBatch], row_count: int) -> BlockSource:
        batches = map_batches(encode, self._spool.iter_batches(consume=True), self._settings)
        blocks = (batch.block for batch in batches if batch.block.row_count)
        source = store_blocks(blocks, row_count, self._settings, self._stack)
        if self._spool.segments or not source.is_resident:  # the solver could not reuse what the allocators hold
            pa.default_memory_pool().release_unused()
            release_free_memory()
        return source
