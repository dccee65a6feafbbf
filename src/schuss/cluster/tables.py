"""Tables that the workers parse and encode. The calling process sees only column names and summary statistics."""

import copy
import dataclasses
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import NamedTuple, Protocol

from dask.delayed import Delayed
from distributed import Future

from schuss.backends.summaries import merge_results
from schuss.cluster.session import Inputs, Session
from schuss.cluster.worker_storage import EncodedShard, ParsedShard, ParseSummary, get_worker_budget
from schuss.features.batch_cache import BatchStatistics, FirstPass
from schuss.features.batch_reader import BatchReader, ReadRequest
from schuss.features.encoder import EncodedBatch
from schuss.features.inference.decimal_marks import DecimalHint
from schuss.features.table_batch import TableBatch
from schuss.io.arrow import release_unused_memory
from schuss.io.parsing.cells import ParseOptions
from schuss.io.sources import RemoteData
from schuss.io.table import DEFAULT_BATCH_BYTES
from schuss.options import Settings, get_option_names


def get_worker_settings(settings: Settings) -> Settings:
    """Return only the options that a task needs to read and store rows, with one thread. They are small to pickle."""
    names = [*get_option_names("file"), "case_sensitive", "memory", "seed", "defaults_version"]
    return Settings(**{name: getattr(settings, name) for name in names}, threads=1)


class ShardReader(Protocol):
    """One shard, before it is parsed."""

    @property
    def notes(self) -> Sequence[str]:
        """The notes of its tables, for the model's summary. They are complete once all batches have been read."""

    def iter_batches(self, request: ReadRequest, settings: Settings) -> Iterator[TableBatch]:
        """Parse the shard on the calling worker."""


class ReadPlan(NamedTuple):
    """The arguments of `ShardReader.iter_batches`, and a `ShardReader` as the input of each call."""

    request: ReadRequest
    settings: Settings
    inputs: Inputs


class ResolvedOptions(NamedTuple):
    """How the first rows of the data format their values. All shards are parsed accordingly."""

    parse_options: ParseOptions
    decimal_hint: DecimalHint | None


class ShardedDataset(RemoteData):
    """Rows in shards, each of which a worker can parse independently."""

    def __init__(self, session: Session) -> None:
        self.session = session

    @abstractmethod
    def build_shards(self, reader: BatchReader) -> Sequence[ShardReader | Delayed]:
        """Resolve the parse options of ``reader``, and return a `ShardReader`, possibly delayed, for each shard."""

    def plan_read(self, reader: BatchReader) -> ReadPlan:
        """Return what the tasks need to parse the shards as ``reader`` would."""
        inputs = [(shard,) for shard in self.build_shards(reader)]
        return ReadPlan(build_shard_request(reader), get_worker_settings(reader.settings), inputs)

    def cache_batches(self, reader: BatchReader, first_pass: FirstPass) -> "ParsedShards":
        """Parse all shards, and keep them on the workers. Appends their new notes to the last table of ``reader``."""
        plan = self.plan_read(reader)
        parse_shard = partial(_parse_shard, first_pass, plan.request, plan.settings)
        inputs = [(shard,) for shard in self.session.submit_calls("parse", parse_shard, plan.inputs)]
        summary = self.session.query_shards("summarize", _get_summary, inputs)
        statistics = summary.statistics or BatchStatistics(0, Counter(), [])
        statistics.require_rows()
        existing_notes = {note for table in reader.tables for note in table.notes}
        new_notes = dict.fromkeys(note for note in summary.notes if note not in existing_notes)
        reader.tables[-1].notes = [*reader.tables[-1].notes, *new_notes]
        return ParsedShards(self.session, inputs, statistics, plan.settings)


def build_shard_request(reader: BatchReader) -> ReadRequest:
    """Return the request for one shard, which uses the resolved options of ``reader`` and may have no rows."""
    return dataclasses.replace(
        reader.request,
        parse_options=reader.resolved_options,
        decimal_hint=reader.decimal_hint,
        arrays={},
        may_be_empty=True,
    )


def read_first_batch(reader: BatchReader) -> ResolvedOptions:
    """Read one small batch, from which ``reader`` infers its parse options and decimal mark. Mutates ``reader``."""
    first_table = copy.copy(reader.tables[0])
    first_table.batch_bytes = DEFAULT_BATCH_BYTES
    reader.tables = [first_table, *reader.tables[1:]]
    next(iter(reader), None)
    return ResolvedOptions(reader.parse_options, reader.decimal_hint)


class ParsedShards(NamedTuple):
    """A `BatchCache` on the workers. Each of ``inputs`` holds the future of one `ParsedShard`."""

    session: Session
    inputs: Inputs
    statistics: BatchStatistics
    settings: Settings

    def map_reduce(self, summarize: Callable[[TableBatch], BatchStatistics]) -> BatchStatistics | None:
        """Return the sum of ``summarize`` over all batches."""
        return self.session.query_shards("summarize", partial(_summarize_shard, summarize), self.inputs)

    def encode_and_store(self, encode: Callable[[TableBatch], EncodedBatch], row_count: int) -> list[Future]:
        """Return futures of `EncodedShard`, where a local `BatchCache` returns a `BlockSource`."""
        return self.session.submit_calls("encode", partial(_encode_shard, encode, self.settings), self.inputs)


def _parse_shard(first_pass: FirstPass, request: ReadRequest, settings: Settings, shard: ShardReader) -> ParsedShard:
    """Parse ``shard``, and store the rows that ``first_pass`` keeps."""
    parsed_shard = ParsedShard(get_worker_budget(settings))
    total = None
    for batch, statistics in map(first_pass, shard.iter_batches(request, settings)):
        total = merge_results(total, statistics)
        if batch.row_count:
            parsed_shard.add_batch(batch)
    parsed_shard.summary = ParseSummary(total, list(shard.notes))
    return parsed_shard


def _get_summary(shard: ParsedShard) -> ParseSummary:
    """Return the result of the first pass over ``shard``."""
    return shard.summary


def _summarize_shard(summarize: Callable[[TableBatch], BatchStatistics], shard: ParsedShard) -> BatchStatistics | None:
    """Return the sum of ``summarize`` over the batches of ``shard``, or None if it has none."""
    total: BatchStatistics | None = reduce(merge_results, map(summarize, shard.iter_batches()), None)
    return total


def _encode_shard(encode: Callable[[TableBatch], EncodedBatch], settings: Settings, shard: ParsedShard) -> EncodedShard:
    """Encode the batches of ``shard``."""
    release_unused_memory()  # that of the parsed shards that were already encoded
    return EncodedShard.from_blocks((encode(batch).block for batch in shard.iter_batches()), settings)
