"""A parsed table whose shards stay on a cluster's workers. Importing this module imports Dask."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from schuss.cluster.session import Inputs
from schuss.cluster.tables import ReadPlan, ShardedDataset, get_worker_settings
from schuss.data.blocks import Array
from schuss.features.batch_cache import BatchStatistics, FirstPass
from schuss.features.batch_reader import BatchReader
from schuss.features.matrices import InputData
from schuss.io.table import Table, TableHints
from schuss.options import Settings
from schuss.splitting.parsed_table import ParsedTable


class ClusterTable(ParsedTable):
    """A `ParsedTable` of a `ShardedDataset`. Each of ``inputs`` holds the future of one shard."""

    data: ShardedDataset
    inputs: Inputs

    def store_batches(self, first_pass: FirstPass) -> BatchStatistics:
        shards = self.data.cache_batches(self.reader, first_pass)
        self.inputs = shards.inputs
        return shards.statistics

    def map_shards[Result](self, function: Callable[[Any], Result]) -> list[Result]:
        return list(self.data.session.iter_results("summarize", function, self.inputs))

    def replace_shards(self, functions: Sequence[Callable[[Any], Any]]) -> None:
        inputs = [(function, shard) for function, (shard,) in zip(functions, self.inputs, strict=True)]
        self.inputs = [(shard,) for shard in self.data.session.submit_calls("split", operator.call, inputs)]

    def select_rows(self, is_selected: Array) -> InputData:
        return _ClusterSubset(self, is_selected)


class _ClusterSubset(ShardedDataset):
    """The rows of ``table`` whose segment ``is_selected``."""

    def __init__(self, table: ClusterTable, is_selected: Array) -> None:
        super().__init__(table.data.session)
        self.columns = table.reader.tables[0].columns
        self._table = table
        self._is_selected = is_selected

    def open_tables(self, settings: Settings, hints: TableHints) -> list[Table]:
        return list(self._table.reader.tables)

    def build_shards(self, reader: BatchReader) -> list[Any]:
        return [shard for (shard,) in self._table.inputs]

    def plan_read(self, reader: BatchReader) -> ReadPlan:
        request = self._table.build_request(reader, self._is_selected)  # this may replace the shards
        return ReadPlan(request, get_worker_settings(reader.settings), self._table.inputs)
