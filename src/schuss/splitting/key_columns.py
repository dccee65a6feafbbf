"""The few columns that decide a split: the response, the time and the fold labels."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from schuss.backends.summaries import merge_results
from schuss.data.blocks import Array
from schuss.features.batch_cache import BatchStatistics
from schuss.features.inference.profiling import compute_profile
from schuss.features.response_columns import ResponseColumns
from schuss.features.table_batch import TableBatch
from schuss.splitting.parsed_table import ParsedTable, SegmentedShard, StoredBatches
from schuss.splitting.splitters import Assigner, Assignment, Splitter

ROW_INDEX_COLUMN = " row index"  # a table's names never start with a space


@dataclass(frozen=True, eq=False, repr=False)
class KeyColumns:
    """Selects the ``response`` and the columns ``extra_names`` from the rows that have a target and a weight."""

    response: ResponseColumns
    extra_names: list[str]

    def profile_batch(self, batch: TableBatch) -> BatchStatistics:
        """Return the profiles of the target and of ``extra_names``."""
        usable, skipped_counts = self._select_usable_rows(batch)
        names = [self.response.schemas[0].name, *self.extra_names]
        profiles = [compute_profile(name, usable.columns[name]) for name in names]
        return BatchStatistics(usable.row_count, skipped_counts, profiles)

    def summarize_shards(self, table: ParsedTable, summarize_batch: Any) -> list[Any]:
        """Return the sum of ``summarize_batch`` over the usable rows of each shard."""
        return table.map_shards(partial(self._summarize_shard, summarize_batch))

    def apply_splitter(self, table: ParsedTable, splitter: Splitter) -> Assignment:
        """Assign the rows of ``table`` to the segments of ``splitter``."""
        assignment = splitter.plan_assignment(self.summarize_shards(table, splitter.summarize_batch))
        dtype = np.min_scalar_type(len(assignment.labels))
        table.assign_segments([partial(self._segment_shard, assigner, dtype) for assigner in assignment.assigners])
        return assignment

    def _select_usable_rows(self, batch: TableBatch) -> tuple[TableBatch, Counter[str]]:
        names = [*(schema.name for schema in self.response.schemas), *self.extra_names]
        columns = {name: batch.columns[name] for name in names}
        columns[ROW_INDEX_COLUMN] = np.arange(batch.row_count)
        return self.response.filter_usable_rows(replace(batch, columns=columns))

    def _summarize_shard(self, summarize_batch: Any, shard: StoredBatches) -> Any:
        summaries = (summarize_batch(self._select_usable_rows(batch)[0]) for batch in shard.iter_batches())
        return reduce(merge_results, summaries, None)

    def _segment_shard(self, assigner: Assigner, dtype: np.dtype[Any], shard: StoredBatches) -> SegmentedShard:
        """Return ``shard`` with the segments of ``assigner`` for its usable rows, and 0 for the others."""
        batch_segments: list[Array] = [np.zeros(0, dtype)]
        row_indices: Any = None

        def generate_usable_rows() -> Iterator[TableBatch]:
            nonlocal row_indices
            for batch in shard.iter_batches():
                usable, _ = self._select_usable_rows(batch)
                row_indices = usable.columns[ROW_INDEX_COLUMN]
                batch_segments.append(np.zeros(batch.row_count, dtype))
                yield usable

        for segments in assigner(generate_usable_rows()):
            batch_segments[-1][row_indices] = segments
        return SegmentedShard(shard, np.concatenate(batch_segments))
