"""Parsing the raw batches of a table, or of several small tables at once."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from schuss.data.blocks import Csr
from schuss.errors import DataError, format_option
from schuss.features.encoder import TypedName
from schuss.features.inference.decimal_marks import DecimalHint, check_unambiguous_cells, choose_decimal_mark
from schuss.features.table_batch import TableBatch
from schuss.io.arrow import contains_text, pc
from schuss.io.parsing.cells import ParsedColumn, ParseOptions, cast_to_strings, parse_column
from schuss.io.raw_batches import concatenate_raw_batches
from schuss.io.table import DECIMAL_SAMPLE_ROWS, TYPED_DECIMAL_POINT, RawBatch, ReadTask, Table

if TYPE_CHECKING:
    from schuss.features.batch_reader import ReadRequest

type RawColumn = pa.Array | Csr

BYTES_PER_ARRAY = 256  # beside its buffers


def _is_string_column(column: RawColumn) -> bool:
    """Return whether ``column`` holds strings, dictionary-encoded or not."""
    return not isinstance(column, (pa.NumericArray, Csr)) and "string" in str(column.type)


@dataclass(frozen=True, eq=False, repr=False)
class BatchParser:
    """Parses the raw batches of one table, on any thread."""

    request: "ReadRequest"
    raw_indices: list[int]  # in a raw batch, of `request.names` and then of `request.keep`
    parse_options: ParseOptions
    table: Table
    decimal_hint: DecimalHint | None
    is_mark_known: bool = False

    def read_and_parse(self, read_task: ReadTask) -> TableBatch:
        return self.parse_batch(read_task())

    def parse_batch(self, raw_batch: RawBatch) -> TableBatch:
        raw_columns = self.select_columns(raw_batch)
        if not self.is_mark_known:
            self._check_decimal_mark(raw_columns)
        columns = {}
        column_sums = {}
        for name, raw_column in raw_columns.items():
            column = columns[name] = self.parse_raw_column(name, raw_column)
            if isinstance(column, np.ndarray) and math.isfinite(total := np.einsum("i->", column, dtype=float)):
                column_sums[name] = total
        passthrough_columns = {
            str(name): self._convert_passthrough(name, raw_batch.columns[index])
            for name, index in zip(self.request.keep, self.raw_indices[len(self.request.names) :], strict=True)
        }
        first_column = raw_batch.columns[0]
        row_count = first_column.shape[0] if isinstance(first_column, Csr) else len(first_column)
        return TableBatch(row_count, columns, raw_batch.locate_row, passthrough_columns, column_sums)

    def _convert_passthrough(self, name: str, column: pa.Array) -> pa.Array:
        """Return a column of ``request.keep`` as text, or for a `TypedName` in the type that the table gives it."""
        column = self._replace_typed_points(column, ".")
        if not isinstance(name, TypedName):
            return cast_to_strings(column)
        if column.null_count < len(column):
            return column
        (index,) = self.table.find_columns([name])
        return pa.nulls(len(column), self.table.types.get(self.table.columns[index], column.type))

    def select_columns(self, raw_batch: RawBatch) -> dict[str, RawColumn]:
        """Return the columns to parse, by name."""
        names = self.request.names
        return {name: raw_batch.columns[index] for name, index in zip(names, self.raw_indices, strict=False)}

    def parse_raw_column(self, name: str, column: RawColumn) -> ParsedColumn:
        try:
            column = self._replace_typed_points(column, self.parse_options.decimal)
            return parse_column(column, self.parse_options, name in self.request.text_columns)
        except pa.ArrowException as error:
            advice = format_option("ignore", [name])
            raise DataError(f"Cannot read the column {name!r} ({error}). Leave it out with {advice}.") from None

    def choose_mark(self, columns: Mapping[str, RawColumn], row_count: int | None = None) -> str | None:
        """Apply `choose_decimal_mark` to the first ``row_count`` rows of the string columns."""
        strings = {
            name: cast_to_strings(column[:row_count]) for name, column in columns.items() if _is_string_column(column)
        }
        return choose_decimal_mark(strings, self.table, self.decimal_hint, self.request.text_columns)

    def _check_decimal_mark(self, columns: Mapping[str, RawColumn]) -> None:
        """Raise `DataError` for ambiguous numbers in any batch that contradicts the mark in use."""
        if self.choose_mark(columns) in (None, self.parse_options.decimal):
            return
        for name, column in columns.items():
            if name not in self.request.text_columns and _is_string_column(column):
                check_unambiguous_cells(cast_to_strings(column), self.table)

    def _replace_typed_points(self, column: RawColumn, decimal_mark: str) -> RawColumn:
        """Return ``column`` with ``decimal_mark`` in place of each `TYPED_DECIMAL_POINT`."""
        may_have_typed_points = self.table.has_typed_numbers and isinstance(column, pa.StringArray)
        if may_have_typed_points and contains_text(column, TYPED_DECIMAL_POINT):
            return pc.replace_substring(column, TYPED_DECIMAL_POINT, decimal_mark)
        return column


def can_concatenate(raw_batch: RawBatch) -> bool:
    """Return whether the batch has so few rows that its decimal mark was chosen on all of them, in plain arrays.

    The union of several dictionaries may overflow the type of their indices.
    """
    columns = raw_batch.columns
    is_plain = not any(isinstance(column, Csr | pa.DictionaryArray) for column in columns)
    return is_plain and len(columns[0]) <= DECIMAL_SAMPLE_ROWS


class PendingBatches:
    """The small batches of consecutive tables that parse alike, which become one task."""

    def __init__(self) -> None:
        self._parser: BatchParser | None = None
        self._key: object = None
        self._batches: list[RawBatch] = []
        self._byte_count = 0

    def add_batch(self, parser: BatchParser, batch: RawBatch, max_bytes: int) -> Iterator[Callable[[], TableBatch]]:
        """Append ``batch``. First yield the task of the earlier ones if it cannot join them."""
        types = [column.type for column in batch.columns]
        key = parser.parse_options, parser.raw_indices, parser.table.has_typed_numbers, parser.table.types, types
        if key != self._key or self._byte_count >= max_bytes:
            yield from self.flush_batches()
            self._parser = replace(parser, is_mark_known=True)
            self._key = key
        self._batches.append(batch)
        self._byte_count += sum(column.get_total_buffer_size() + BYTES_PER_ARRAY for column in batch.columns)

    def flush_batches(self) -> Iterator[Callable[[], TableBatch]]:
        """Yield the task that parses the batches so far, if there are any, and forget them."""
        if self._parser is not None:
            task = partial(self._parser.read_and_parse, partial(concatenate_raw_batches, self._batches))
            self._parser = self._key = None
            self._batches = []
            self._byte_count = 0
            yield task
