"""Files on a cluster. The workers list, open and split them, so the calling process needs no access to them."""

import dataclasses
import itertools
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from distributed import get_worker

from schuss.cluster.file_ranges import choose_shard_count, split_table
from schuss.cluster.session import Session
from schuss.cluster.tables import (
    ParsedShards,
    ResolvedOptions,
    ShardedDataset,
    build_shard_request,
    get_worker_settings,
    read_first_batch,
)
from schuss.errors import DataError, ResourceError
from schuss.features.batch_cache import FirstPass
from schuss.features.batch_reader import BatchReader, ReadRequest
from schuss.features.table_batch import TableBatch
from schuss.io.delimited.reader import DelimitedFile, UnclosedQuoteError
from schuss.io.paths import InputFile, expand_paths
from schuss.io.sources import open_input_file
from schuss.io.table import DEFAULT_BATCH_BYTES, Table, TableHints
from schuss.options import Settings

MAX_SHARD_COUNT = 512
"""With more files than this, a shard holds several."""

SHARED_PATH_ADVICE = "Every worker needs the same file under the same path, as on a shared disk."

type PathPattern = str | os.PathLike[str]


class SharedFile(NamedTuple):
    """A file as the worker that listed it saw it."""

    path: str
    byte_count: int
    partition_keys: Collection[str] = ()

    def check_visible(self) -> None:
        """Raise `ResourceError` unless the calling worker sees a file of this size at this path."""
        if not os.path.isfile(self.path):
            raise ResourceError(
                f"The worker {get_worker().address} cannot see the file {self.path}. {SHARED_PATH_ADVICE}"
            )
        if os.path.getsize(self.path) != self.byte_count:
            raise ResourceError(
                f"{self.path} has changed, or differs on the worker {get_worker().address}. {SHARED_PATH_ADVICE}"
            )


class FileSplit(NamedTuple):
    """Some or all rows of a file. All splits of a file use the ``decimal_mark`` that is inferred from its start."""

    file: SharedFile
    table: Table
    decimal_mark: str | None = None

    def open_reader(self, request: ReadRequest, settings: Settings) -> BatchReader:
        """Return a reader of these rows on the calling worker."""
        self.file.check_visible()
        settings = dataclasses.replace(settings, decimal=self.decimal_mark or settings.decimal)
        return BatchReader([self.table], request, settings)


class FileShard:
    """A `ShardReader` of consecutive file splits."""

    def __init__(self, splits: Sequence[FileSplit]) -> None:
        self.splits = splits
        self.notes: list[str] = []

    def iter_batches(self, request: ReadRequest, settings: Settings) -> Iterator[TableBatch]:
        for split in self.splits:
            yield from split.open_reader(request, settings)
            self.notes += split.table.notes


class FileDataset(ShardedDataset):
    """The files that ``data``, one pattern or several, matches on the workers."""

    def __init__(self, session: Session, data: PathPattern | Sequence[PathPattern], defaults_version: int) -> None:
        super().__init__(session)
        patterns = [data] if isinstance(data, str | os.PathLike) else data
        if "-" in patterns:
            raise DataError("A cluster's workers cannot read standard input. Give files that they can read.")
        absolute_patterns = [os.path.abspath(os.path.expanduser(pattern)) for pattern in patterns]
        self.files = session.run_call("list", partial(_list_files, absolute_patterns, defaults_version))
        self._verifies_boundaries = True

    def open_tables(self, settings: Settings, hints: TableHints) -> list[Table]:
        worker_settings = dataclasses.replace(get_worker_settings(settings), ignore=settings.ignore)
        inputs = [(group,) for group in _group_evenly(self.files, self.session.get_target_task_count())]
        table_groups = self.session.iter_results("open", partial(_open_files, worker_settings, hints), inputs)
        return list(itertools.chain.from_iterable(table_groups))

    def build_shards(self, reader: BatchReader) -> list[FileShard]:
        if reader.request.arrays:
            raise DataError("With files on a cluster, the target, weight, offset and exposure must be their columns.")
        for table in reader.tables:
            table.find_columns([*reader.request.names, *reader.request.keep])
        whole_files = list(map(FileSplit, self.files, reader.tables))
        settings = get_worker_settings(reader.settings)
        if reader.resolved_options is None:
            infer_options = partial(_infer_options, whole_files[0], build_shard_request(reader), settings)
            reader.resolve_options(*self.session.run_call("infer", infer_options))
        splits = self._split_large_files(whole_files, build_shard_request(reader), settings)
        return list(map(FileShard, _group_evenly(splits, MAX_SHARD_COUNT)))

    def _split_large_files(
        self, whole_files: list[FileSplit], request: ReadRequest, settings: Settings
    ) -> list[FileSplit]:
        """Return the rows in order, with each file split in proportion to its size."""
        total_bytes = sum(file.byte_count for file in self.files)
        shards_per_byte = choose_shard_count(total_bytes) / max(total_bytes, 1)
        split_counts = [round(file.byte_count * shards_per_byte) for file in self.files]
        large_indices = [index for index, count in enumerate(split_counts) if count > 1]
        inputs = [(FileShard([whole_files[index]]), split_counts[index]) for index in large_indices]
        results = self.session.iter_results("split", partial(_split_file, request, settings), inputs)
        splits_by_file = [[whole_file] for whole_file in whole_files]
        for index, splits in zip(large_indices, results, strict=True):
            if not self._verifies_boundaries or self._has_valid_boundaries(splits):
                splits_by_file[index] = splits
        return list(itertools.chain.from_iterable(splits_by_file))

    def _has_valid_boundaries(self, splits: Sequence[FileSplit]) -> bool:
        """Return whether no split ends within a quoted field, as one can if the field's text looks like rows."""
        if len(splits) == 1 or not isinstance(splits[0].table, DelimitedFile):
            return True
        return all(self.session.iter_results("check", _closes_all_quotes, [(FileShard([split]),) for split in splits]))

    def cache_batches(self, reader: BatchReader, first_pass: FirstPass) -> ParsedShards:
        """Parse optimistically. Unlike scoring this can restart, so boundaries are verified only after a failure."""
        self._verifies_boundaries = False
        with suppress(UnclosedQuoteError):
            return super().cache_batches(reader, first_pass)
        self._verifies_boundaries = True
        return super().cache_batches(reader, first_pass)


def _group_evenly[Item](items: Sequence[Item], max_group_count: int) -> list[list[Item]]:
    """Split ``items`` into up to ``max_group_count`` consecutive groups of nearly equal length."""
    bounds = np.linspace(0, len(items), min(max_group_count, len(items)) + 1).astype(int).tolist()
    return [list(items[start:stop]) for start, stop in itertools.pairwise(bounds)]


def _list_files(patterns: Sequence[str], defaults_version: int) -> list[SharedFile]:
    """Expand ``patterns`` on the calling worker."""
    try:
        files = expand_paths(patterns, defaults_version)
    except DataError as error:
        raise DataError(f"{error} The worker {get_worker().address} looked for it. {SHARED_PATH_ADVICE}") from None
    for file in files:
        if not os.path.isfile(file.path):
            raise DataError(f"{file.path} is not a regular file, which a cluster needs.")
    return [SharedFile(file.path, os.path.getsize(file.path), file.partition_keys) for file in files]


def _open_files(settings: Settings, hints: TableHints, files: Sequence[SharedFile]) -> list[Table]:
    """Open ``files`` on the calling worker. Raise `DataError` for a format that needs a temporary copy."""
    for file in files:
        file.check_visible()
    with ExitStack() as stack:
        tables = [open_input_file(InputFile(file.path, file.partition_keys), settings, hints, stack) for file in files]
    for table in tables:
        if table.is_temporary:
            raise DataError(
                f"{table.name} is a workbook or ARFF file, which a cluster does not read. Convert it to CSV."
            )
    return tables


def _infer_options(first_file: FileSplit, request: ReadRequest, settings: Settings) -> ResolvedOptions:
    """Infer the parse options from the start of ``first_file``."""
    reader = first_file.open_reader(request, settings)
    reader.has_more_tables = True  # so that it computes the decimal hint for the other files
    return read_first_batch(reader)


def _split_file(request: ReadRequest, settings: Settings, shard: FileShard, max_count: int) -> list[FileSplit]:
    """Split the single file of ``shard`` into up to ``max_count`` ranges of rows."""
    (whole_file,) = shard.splits
    reader = whole_file.open_reader(request, settings)
    read_first_batch(reader)
    tables = split_table(whole_file.table, max_count)
    return [FileSplit(whole_file.file, table, reader.decimal_mark) for table in tables]


def _closes_all_quotes(shard: FileShard) -> bool:
    """Scan the single split of ``shard`` without parsing it, and return whether it ends outside quotes."""
    (split,) = shard.splits
    split.file.check_visible()
    try:
        for _ in split.table.iter_stored_tasks([0], DEFAULT_BATCH_BYTES):
            pass
    except UnclosedQuoteError:
        return False
    return True
