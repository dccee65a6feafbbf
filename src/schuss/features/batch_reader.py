"""Parsing tables into batches, on several threads and in order."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa

from schuss.data.block_store import get_memory_budget
from schuss.data.blocks import Csr
from schuss.errors import DataError
from schuss.features.batch_parser import BatchParser, PendingBatches, RawColumn, can_concatenate
from schuss.features.inference.decimal_marks import DecimalHint
from schuss.features.table_batch import TableBatch
from schuss.io.arrow import to_numpy
from schuss.io.parsing.cells import DictionaryColumn, ParseOptions, parse_column
from schuss.io.sources import IndirectData
from schuss.io.table import DECIMAL_SAMPLE_ROWS, RawBatch, Table
from schuss.io.text_file import translate_read_errors
from schuss.options import Settings
from schuss.parallel import count_cores, parallel_imap

MAX_THREAD_COUNT = 16
BUDGET_BYTES_PER_THREAD = 2**26
"""For each thread beyond the first two. One holds 10 to 20 MB in its batches and its allocator."""

# The upper bound on the size of a batch is a fraction of the memory budget, clipped to this range.
BATCHES_PER_BUDGET = 100
MIN_BATCH_BYTES = 2**16
MAX_BATCH_BYTES = 2**27

MIN_BATCH_BYTES_PER_COLUMN = 2**14
"""Each column of a batch has a fixed cost in Python, so a wide table is read in larger batches."""


def map_batches[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], settings: Settings
) -> Iterator[Result]:
    """Map lazily and in order, on as many threads as the memory budget allows for their batches."""
    max_thread_count = min(MAX_THREAD_COUNT, 2 + get_memory_budget(settings) // BUDGET_BYTES_PER_THREAD)
    return parallel_imap(function, items, min(settings.threads or count_cores(), max_thread_count))


@dataclass(frozen=True, eq=False, repr=False)
class ReadRequest:
    """What to read from some tables.

    Attributes
    ----------
    names
        The columns to parse.
    text_columns
        The columns that stay strings even if they look like numbers.
    keep
        The columns to pass through verbatim.
    arrays
        Additional columns that the caller gave as arrays, with one value for each row of all the tables.
    parse_options, decimal_hint
        How the training table wrote its values, if there was one.
    expansion
        Divides the size of a batch, for an encoder whose rows have that many times the usual entries.
    """

    names: Sequence[str]
    text_columns: Collection[str] = ()
    keep: Sequence[str] = ()
    arrays: Mapping[str, pa.Array] = field(default_factory=dict)
    parse_options: ParseOptions | None = None
    may_be_empty: bool = False
    expansion: int = 1
    decimal_hint: DecimalHint | None = None


class BatchReader:
    """An iterable of the batches of some tables.

    Once iteration has begun, ``parse_options`` are those of the first table, and ``decimal_mark`` is that of the
    current one, or None if its first rows parse the same under both marks. ``resolved_options`` is None until training
    or the first table has determined the ``parse_options``.
    """

    def __init__(self, tables: Sequence[Table], request: ReadRequest, settings: Settings) -> None:
        self.tables = tables
        self.request = request
        self.settings = settings
        self.parse_options = _apply_settings(request.parse_options or ParseOptions(), settings)
        self.resolved_options = None if request.parse_options is None else self.parse_options
        self.decimal_mark: str | None = None
        self.decimal_hint = request.decimal_hint
        self.has_more_tables = len(tables) > 1

    def resolve_options(self, parse_options: ParseOptions, decimal_hint: DecimalHint | None) -> None:
        """Record how the first table writes its values, for the tables that follow it."""
        self.parse_options = self.resolved_options = parse_options
        self.decimal_hint = decimal_hint

    def __iter__(self) -> Iterator[TableBatch]:
        arrays = self.request.arrays
        row_count = 0
        for batch in map_batches(lambda task: task(), self._iter_tasks(), self.settings):
            rows = slice(row_count, row_count + batch.row_count)
            row_count += batch.row_count
            # If an array is too short, the rest of the table is only counted, for the error message.
            if batch.row_count and all(len(array) >= row_count for array in arrays.values()):
                array_columns = {
                    name: parse_column(array[rows], ParseOptions(), name in self.request.text_columns)
                    for name, array in arrays.items()
                }
                yield replace(batch, columns={**batch.columns, **array_columns})
        if row_count == 0 and not self.request.may_be_empty:
            raise DataError(f"{self.tables[0].name} has no rows.")
        for name, array in arrays.items():
            if len(array) != row_count:
                raise DataError(
                    f"The data has {row_count:,} rows, but the {name.strip('()')} has {len(array):,} values."
                )

    def _iter_tasks(self) -> Iterator[Callable[[], TableBatch]]:
        """Yield a task for each batch. The first batch of each table is read here, to choose its decimal mark."""
        names = [*self.request.names, *self.request.keep]
        max_bytes = min(max(get_memory_budget(self.settings) // BATCHES_PER_BUDGET, MIN_BATCH_BYTES), MAX_BATCH_BYTES)
        indices_by_table = [table.find_columns(names) for table in self.tables]  # fail before any table is read
        pending = PendingBatches()
        for table, indices in zip(self.tables, indices_by_table, strict=True):
            batch_bytes = min(max(table.batch_bytes, len(names) * MIN_BATCH_BYTES_PER_COLUMN), max_bytes)
            batch_bytes = max(batch_bytes // self.request.expansion, min(batch_bytes, MIN_BATCH_BYTES))
            distinct_indices = list(dict.fromkeys(indices)) or [0]
            raw_index_by_table_index = {index: raw_index for raw_index, index in enumerate(distinct_indices)}
            raw_indices = [raw_index_by_table_index[index] for index in indices]
            with translate_read_errors(table.name):
                float_indices = self._find_float_columns(names, indices)
                read_tasks = table.iter_read_tasks(distinct_indices, batch_bytes, float_indices)
                if (first_task := next(read_tasks, None)) is None:
                    continue
                raw_batch = first_task()
                parser = self._build_parser(table, raw_batch, raw_indices)
                if self.resolved_options is None:
                    self.resolve_options(parser.parse_options, self._build_hint(parser, raw_batch))
                if len(self.tables) > 1 and can_concatenate(raw_batch):
                    yield from pending.add_batch(parser, raw_batch, batch_bytes)
                else:
                    yield from pending.flush_batches()
                    yield partial(parser.parse_batch, raw_batch)
                for read_task in read_tasks:
                    yield from pending.flush_batches()
                    yield partial(parser.read_and_parse, read_task)
        yield from pending.flush_batches()

    def _find_float_columns(self, names: Sequence[str], indices: Sequence[int]) -> set[int]:
        """Return the indices of the columns that the table may itself parse as floats with a decimal point."""
        if (self.settings.decimal or self.parse_options.decimal) != ".":
            return set()
        text_names = {*self.request.text_columns, *self.request.keep}
        return set(indices) - {index for name, index in zip(names, indices, strict=True) if name in text_names}

    def _build_parser(self, table: Table, raw_batch: RawBatch, raw_indices: list[int]) -> BatchParser:
        """Return the parser of ``table``, with the decimal mark that its first batch shows. Sets ``decimal_mark``."""
        hint = self.decimal_hint
        if hint is not None and self.settings.defaults_version < 2:
            hint = hint._replace(separator=table.separator, is_explicit=True)
        parser = BatchParser(self.request, raw_indices, self.parse_options, table, hint)
        columns = parser.select_columns(raw_batch)
        self.decimal_mark = self.settings.decimal or parser.choose_mark(columns, DECIMAL_SAMPLE_ROWS)
        may_be_point = self.decimal_mark is None and self.parse_options.decimal == "."
        if may_be_point and (table.separator == "," or any(map(_has_parsed_fraction, columns.values()))):
            self.decimal_mark = "."
        parse_options = replace(self.parse_options, decimal=self.decimal_mark or self.parse_options.decimal)
        return replace(parser, parse_options=parse_options, is_mark_known=self.decimal_mark is not None)

    def _build_hint(self, parser: BatchParser, raw_batch: RawBatch) -> DecimalHint:
        """Describe the first table's numbers for the tables that follow it."""
        magnitudes = {}
        for name, raw_column in parser.select_columns(raw_batch).items():
            if self.has_more_tables and not isinstance(raw_column, Csr):
                column = parser.parse_raw_column(name, raw_column[:DECIMAL_SAMPLE_ROWS])
                if isinstance(column, DictionaryColumn):
                    values = column.numbers.values[column.codes]
                else:
                    values = np.asarray(column)
                if (is_finite := np.isfinite(values)).any():
                    magnitudes[name] = float(np.abs(values[is_finite]).mean())
        is_explicit = self.settings.decimal is not None
        return DecimalHint(parser.parse_options.decimal, parser.table.separator, magnitudes, is_explicit)


class ParsedData(IndirectData):
    """Rows in this process that are already parsed, such as a fold's."""

    columns: Sequence[str]

    @abstractmethod
    def iter_batches(self, reader: BatchReader) -> Iterable[TableBatch]:
        """Return the batches that ``reader`` requests, and resolve its options."""


def read_batches(data: object, reader: BatchReader) -> Iterable[TableBatch]:
    """Return the batches of a ``reader`` of the tables of ``data``."""
    return data.iter_batches(reader) if isinstance(data, ParsedData) else reader


def _apply_settings(parse_options: ParseOptions, settings: Settings) -> ParseOptions:
    """Return ``parse_options`` with the NA values of ``settings`` added, and with its date format."""
    na_values = () if settings.missing is None else settings.missing
    if isinstance(na_values, str) or not isinstance(na_values, Iterable):
        na_values = [na_values]
    return replace(
        parse_options,
        missing=tuple(dict.fromkeys([*parse_options.missing, *map(str, na_values)])),
        date_format=settings.date_format or parse_options.date_format,
        keep_default_missing=settings.keep_default_missing,
    )


def _has_parsed_fraction(column: RawColumn) -> bool:
    """Return whether the table has parsed a non-integer among the first rows of ``column``."""
    return isinstance(column, pa.DoubleArray) and bool((to_numpy(column[:DECIMAL_SAMPLE_ROWS]) % 1 > 0).any())
