"""The reader of delimited files. It cuts the text into chunks of whole rows, which `row_range` parses in parallel."""

import copy
import re
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import TextIO

from schuss.data.limits import MAX_ROW_BYTES
from schuss.errors import DataError, format_option
from schuss.io.delimited.dialect import NUMERIC_FIELD
from schuss.io.delimited.layout import ROW_NAMES_COLUMN, CsvLayout, infer_layout
from schuss.io.delimited.row_range import RowRange
from schuss.io.delimited.totals import TOTAL_LABEL, is_sum_of_rows
from schuss.io.file_options import RENAMED_COLUMNS, WHITESPACE_ALIGNED
from schuss.io.table import DECIMAL_SAMPLE_ROWS, TYPED_DECIMAL_POINT, ReadTask, Table, TableHints
from schuss.io.text_file import TextFile, find_last_line_start
from schuss.options import Settings

UNCLOSED_FIELD = re.compile(r'"(?:[^"]++|"")*+')
MIN_FIRST_CHUNK_LENGTH = 2**18
MIN_LAST_CHUNK_LENGTH = 2**17

# The last row is compared with at most this many characters, and this many rows, before it.
TOTAL_CONTEXT_LENGTH = 2**12
TOTAL_CONTEXT_ROW_COUNT = 50


class UnclosedQuoteError(DataError):
    """The text ends, or a row exceeds `MAX_ROW_BYTES`, within a quoted field."""


class DelimitedFile(Table):
    """A file of delimited fields. Messages locate rows by line number, or by row number if ``is_sheet``."""

    def __init__(self, file: TextFile, settings: Settings, hints: TableHints, *, is_sheet: bool = False) -> None:
        layout = infer_layout(file, settings, hints)
        super().__init__(file.name, layout.names)
        self.file = file
        self.layout = layout
        self.is_sheet = is_sheet
        self.may_end_with_total = hints.is_labeled
        self.is_legacy = hints.is_legacy(settings)
        self.separator = layout.dialect.separator
        self.has_header = layout.has_header
        self.has_typed_numbers = is_sheet
        self.notes = self._describe_layout()
        self.options = {WHITESPACE_ALIGNED: True} if layout.dialect.is_aligned else {}
        if layout.renamed_columns is not None:
            self.options = {**self.options, RENAMED_COLUMNS: layout.renamed_columns}
        self._valid_quoting = _compile_valid_quoting(layout)
        self._whole_table: DelimitedFile | None = None

    def _describe_layout(self) -> list[str]:
        """Return a note for each adjustment that the layout makes to the file's rows or names."""
        notes = []
        if self.layout.title_row_count:
            notes.append(f"Rows skipped above the table in {self.name}: {self.layout.title_row_count}.")
        if self.layout.has_row_names:
            notes.append(
                f"The header of {self.name} omits the first column, which is read as row names ({ROW_NAMES_COLUMN})."
            )
        if self.layout.renamed_columns:
            notes.append(f"The header of {self.name} was replaced by {format_option('column_names')}.")
        return notes

    def select_range(self, file_range: TextFile, *, is_first: bool, is_last: bool) -> "DelimitedFile":
        """Return a table that reads only ``file_range``, a range of whole rows of this table's file."""
        table = copy.copy(self)
        table._whole_table = self
        table.file = file_range
        table.may_end_with_total = self.may_end_with_total and is_last
        if not is_first:
            table.layout = self.layout._replace(skipped_line_count=0)
        return table

    def iter_stored_tasks(
        self, column_indices: Sequence[int], batch_bytes: int, numeric_indices: Collection[int] = ()
    ) -> Iterator[ReadTask]:
        """Yield a task for each chunk of rows.

        Chunks of mostly numeric columns start small and grow, so that even a short file is parsed in parallel.
        Other chunks are always large, since each one parses its distinct strings again.
        """
        float_indices = set() if self.is_sheet else self.layout.numeric_indices.intersection(numeric_indices)
        first_length = batch_bytes
        if self.may_start_small and 4 * len(float_indices) > 3 * len(column_indices):
            decimal_sample_length = int(2 * DECIMAL_SAMPLE_ROWS * self.layout.mean_line_length)
            first_length = min(batch_bytes, max(MIN_FIRST_CHUNK_LENGTH, decimal_sample_length))
        with self.file.open() as stream:

            def read_next_chunk(offset: int) -> str:
                return self._read_rows(stream, min(batch_bytes, max(2 * first_length, offset // 2)), offset)

            offset = sum(len(self.file.read_line(stream)) for _ in range(self.layout.skipped_line_count))
            chunk = self._read_rows(stream, first_length, offset)
            if self._may_have_decimal_comma(chunk):
                float_indices = set()
            min_length = min(batch_bytes, MIN_LAST_CHUNK_LENGTH)
            while chunk:
                next_chunk = read_next_chunk(offset + len(chunk))
                # Merge a short last chunk into this one. Merge blank rows too: they count only if data follows.
                while next_chunk and (len(next_chunk) < min_length or self._find_data_end(next_chunk) == 0):
                    chunk += next_chunk
                    next_chunk = read_next_chunk(offset + len(chunk))
                text = chunk if next_chunk else self._remove_total_row(chunk[: self._find_data_end(chunk)])
                if text:
                    rows = RowRange(self.file, self.layout, offset, len(text), self.is_sheet)
                    yield partial(rows.parse_text, text, column_indices, float_indices, check_header=not self.is_legacy)
                offset += len(chunk)
                chunk = next_chunk

    def _may_have_decimal_comma(self, chunk: str) -> bool:
        """Return whether the decimal mark could be a comma, so that it must be inferred from the numbers' text."""
        return self.separator == ";" or ('"' if self.separator == "," else ",") in chunk

    def _read_rows(self, stream: TextIO, min_length: int, offset: int) -> str:
        """Read at least ``min_length`` characters, up to a line break outside quotes. ``stream`` is at ``offset``."""
        chunk = self.file.read_chunk(stream, min_length)
        if not (self.layout.dialect.is_quoted and '"' in chunk):
            return chunk
        quote_index = self._find_unclosed_quote(chunk)
        open_field = chunk[quote_index:]
        open_length = len(open_field)
        segments = [chunk]
        while open_field:
            line = self.file.read_line(stream)
            if not (UNCLOSED_FIELD.fullmatch(open_field) and line and open_length <= MAX_ROW_BYTES):
                location = RowRange(self.file, self.layout, offset + quote_index, 0).locate_line(0)
                raise UnclosedQuoteError(
                    f"A quote opens in {location}, and does not close at the end of a field within "
                    f"{MAX_ROW_BYTES:,} bytes, the limit of a row. "
                    f"If quotes are plain text in this file, set {format_option('quoting', False)}."
                )
            segments.append(line)
            open_length += len(line)
            continuation = '"\n' + line  # the prefix stands for the open field, which is not scanned again
            open_field = continuation[self._find_unclosed_quote(continuation) :]
        return "".join(segments)

    def _find_unclosed_quote(self, text: str) -> int:
        """Return the index of the first opening quote that is not properly closed, or ``len(text)``."""
        match = self._valid_quoting.match(text)
        return match.end() if match else 0

    def _find_data_end(self, chunk: str) -> int:
        """Return the end of the last row that has more than separators and whitespace, or 0."""
        end = len(chunk.rstrip(self.separator + " \t\r\n\x1a"))  # 0x1A is the end-of-file mark of DOS
        if end == 0:
            return 0
        return end + len(re.split(r"[\r\n\x1a]", chunk[end:], maxsplit=1)[0])

    def _remove_total_row(self, chunk: str) -> str:
        """Return the file's last ``chunk`` without its last row if that is a row of totals, which adds a note."""
        start = find_last_line_start(chunk)
        is_within_quotes = chunk.count('"', start) % 2
        if not (start and self.may_end_with_total) or is_within_quotes or not self._is_total_row(chunk, start):
            return chunk
        self.notes = [*dict.fromkeys([*self.notes, f"The row of totals at the end of {self.name} was left out."])]
        return chunk[: self._find_data_end(chunk[:start])]

    def _is_total_row(self, chunk: str, start: int) -> bool:
        """Return whether the row at ``chunk[start:]`` is labeled as a total, and cannot be data or is a sum."""
        last_row = next(self.layout.dialect.split_rows(chunk[start:]), None)
        fields = last_row.fields if last_row else []
        label_index = next((index for index, field in enumerate(fields[:-1]) if re.search(r"\w", field)), None)
        if label_index is None or not (label := TOTAL_LABEL.fullmatch(fields[label_index])):
            return False
        if self.is_legacy:
            return label[1] not in chunk[:start]
        has_only_label = not "".join(fields[label_index + 1 :]).strip()
        if has_only_label or len(fields) != len(self.layout.names):
            return True
        if self._is_numeric_column(chunk, start, label_index):
            return True
        whole_table = copy.copy(self._whole_table or self)
        whole_table.may_end_with_total = False
        decimal_marks = ".," if self._may_have_decimal_comma(chunk) else "."
        return is_sum_of_rows(whole_table, fields, label_index, decimal_marks)

    def _is_numeric_column(self, chunk: str, stop: int, column_index: int) -> bool:
        """Return whether the column at ``column_index`` has only numbers in the last rows of ``chunk[:stop]``."""
        start = max(chunk.rfind("\n", 0, max(stop - TOTAL_CONTEXT_LENGTH, 0)), 0)
        rows = list(self.layout.dialect.split_rows(chunk[start:stop]))[1:][-TOTAL_CONTEXT_ROW_COUNT:]
        cells = [row.fields[column_index].strip() for row in rows if len(row.fields) == len(self.layout.names)]
        values = [cell.replace(TYPED_DECIMAL_POINT, ".") for cell in cells if cell]
        return bool(values) and all(map(NUMERIC_FIELD.fullmatch, values))


def _compile_valid_quoting(layout: CsvLayout) -> re.Pattern[str]:
    """Return a pattern that matches up to the first opening quote without a valid closing quote."""
    delimiters = re.escape(layout.dialect.separator) + (r"\t\r\n" if layout.dialect.is_aligned else r"\r\n")
    not_after_padding = rf"(?<![{delimiters}] )" if layout.has_space_before_quotes else ""
    alternatives = [
        r'[^"]++',
        rf'(?<=[^{delimiters}]){not_after_padding}"',  # a literal quote within an unquoted field
        rf'"(?:[^"]++|"")*+"(?= *(?:[{delimiters}]|\Z))',  # a quoted field
        r'"(?:[^"\r\n]++|"")*+"',  # a quoted prefix of a field, on one line
    ]
    return re.compile(f"(?:{'|'.join(alternatives)})*+")
