"""Parse one chunk of a delimited file with Arrow, and locate its rows for error messages."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.csv

from schuss.data.blocks import Array
from schuss.errors import DataError, format_option
from schuss.io.arrow import to_numpy
from schuss.io.delimited.dialect import CsvRow
from schuss.io.delimited.layout import CsvLayout
from schuss.io.parsing.cells import COMMON_NA_VALUES
from schuss.io.table import RawBatch
from schuss.io.text_file import TextFile, count_lines

SCAN_BYTES = 2**16
"""The bytes that are searched for leading zeros at a time, so that the temporary arrays stay in the cache."""

INTEGER_SAMPLE_SIZE = 64


@dataclass(frozen=True, eq=False, repr=False)
class RowRange:
    """The whole rows in ``length`` characters from the offset ``start``. Lines are counted only for an error."""

    file: TextFile
    layout: CsvLayout
    start: int
    length: int
    is_sheet: bool = False

    def parse_text(
        self, text: str, column_indices: Sequence[int], float_indices: Collection[int], check_header: bool
    ) -> RawBatch:
        """Split ``text``, the content of this range, into the string columns at ``column_indices``.

        The columns at ``float_indices`` are parsed as floats if all their cells are finite or `COMMON_NA_VALUES`.
        """
        data = self._encode_text(text)
        if float_indices:
            with suppress(pa.ArrowInvalid):
                columns = self._read_columns(data, column_indices, float_indices)
                padded_indices = self._find_zero_padded_columns(data, dict(zip(column_indices, columns, strict=True)))
                if padded_indices:
                    columns = self._read_columns(data, column_indices, set(float_indices) - padded_indices)
                if not any(map(_has_infinity, columns)):
                    return RawBatch(columns, self.locate_row)
        if check_header:
            self._check_repeated_header(text)
        try:
            return RawBatch(self._read_columns(data, column_indices, ()), self.locate_row)
        except pa.ArrowInvalid as error:
            self._check_row_widths()
            raise DataError(f"Cannot read {self.file.name}: {error}") from None

    def _encode_text(self, text: str) -> bytes:
        """Return ``text`` as Arrow requires it: UTF-8, without padding, and ending in a line break."""
        separator = self.layout.dialect.separator
        text = self.layout.dialect.remove_padding(text)
        if self.layout.has_space_before_quotes:
            text = text.replace(f'{separator} "', f'{separator}"')
        return (text if text.endswith(("\n", "\r")) else text + "\n").encode()

    def _read_columns(
        self, data: bytes, column_indices: Sequence[int], float_indices: Collection[int]
    ) -> list[pa.Array]:
        """Parse ``data`` on the calling thread. Raise `pa.ArrowInvalid` for a ragged row or an invalid float."""
        dialect = self.layout.dialect
        width = len(self.layout.names)
        types = {str(index): pa.float64() if index in float_indices else pa.string() for index in column_indices}
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(data) + 1, column_names=[str(index) for index in range(width)]
            ),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.separator,
                quote_char='"' if dialect.is_quoted else False,
                newlines_in_values=True,
                ignore_empty_lines=width > 1,
                invalid_row_handler=lambda row: "error" if row.text.strip(dialect.separator + " \t") else "skip",
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=types, include_columns=list(types), null_values=COMMON_NA_VALUES
            ),
        )
        return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table]

    def _find_zero_padded_columns(self, data: bytes, columns: Mapping[int, pa.Array]) -> set[int]:
        """Return the indices of the integer ``columns`` that may have lost leading zeros when parsed as floats."""
        candidates = {index for index, column in columns.items() if _has_only_integers(column)}
        if not candidates:
            return candidates
        separator = ord(self.layout.dialect.separator)
        octets = np.frombuffer(data, np.uint8)
        offsets = _find_zero_padded_fields(octets, separator)
        if len(offsets) == 0:
            return set()
        field_ends = np.flatnonzero((octets == separator) | (octets == ord("\n")))
        width = len(self.layout.names)
        if len(field_ends) != width * len(columns[min(candidates)]):
            return candidates  # quoted separators or blank lines prevent locating a field by its index
        padded_indices = np.unique(field_ends.searchsorted(offsets) % width)
        return candidates.intersection(padded_indices.tolist())

    def _iter_rows(self) -> Iterator[CsvRow]:
        """Reread the range, and yield the rows that `parse_text` does not skip as blank."""
        text = self.file.read_excerpt(self.start, self.length).text
        width = len(self.layout.names)
        for row in self.layout.dialect.split_rows(text):
            if width in (1, len(row.fields)) or not row.is_blank:
                yield row

    def locate_line(self, line_index: int) -> str:
        """Describe the location of the line at the 0-based ``line_index`` within this range."""
        if not self.is_sheet:
            return self.file.describe_line(self.file.read_excerpt(self.start, 0).first_line + line_index)
        # A cell may span lines, so a sheet's rows are counted from the start of the file.
        text = self.file.read_excerpt(0, self.start + self.length).text
        stop_line = count_lines(text[: self.start]) + line_index
        row_number = 1 + sum(row.start_line < stop_line for row in self.layout.dialect.split_rows(text))
        return f"row {row_number} of {self.file.name}"

    def locate_row(self, row_index: int) -> str:
        """Describe the location of the row at the 0-based ``row_index`` within this range."""
        row = next(itertools.islice(self._iter_rows(), row_index, None), None)
        return self.locate_line(row.start_line if row else 0)

    def _check_repeated_header(self, text: str) -> None:
        """Raise `DataError` if a line of ``text`` equals the header."""
        header = self.layout.header_line
        if len(self.layout.names) == 1 or not any(map(str.isalpha, header)) or header not in text:
            return
        if match := re.search(rf"(?<![^\r\n])\ufeff?{re.escape(header)}(?![^\r\n])", text):
            raise DataError(
                f"The header is repeated in {self.locate_line(count_lines(text[: match.start()]))}, as if files had "
                "been concatenated. Remove that line, or pass the original files as a list or a pattern."
            )

    def _check_row_widths(self) -> None:
        """Raise `DataError` for the first row whose field count differs from the table's."""
        width = len(self.layout.names)
        separator = self.layout.dialect.separator
        for row in self._iter_rows():
            if len(row.fields) not in (0, width):
                raise DataError(
                    f"The table has {width} columns, but {self.locate_line(row.start_line)} has {len(row.fields)}: "
                    f"{separator.join(row.fields)[:80]!r}. A value that contains {separator!r} must be in quotes. If "
                    f"the inferred layout is wrong, set {format_option('separator')} or {format_option('skip_rows')}."
                ) from None


def _has_infinity(column: pa.Array) -> bool:
    """Return whether ``column`` was parsed as floats and has an infinite value."""
    return isinstance(column, pa.DoubleArray) and bool(np.isinf(to_numpy(column)).any())


def _has_only_integers(column: pa.Array) -> bool:
    """Return whether ``column`` was parsed as floats and its first `INTEGER_SAMPLE_SIZE` values have no fraction."""
    if not isinstance(column, pa.DoubleArray):
        return False
    values = to_numpy(column[:INTEGER_SAMPLE_SIZE], np.nan)
    return not (values > np.floor(values)).any()


def _find_zero_padded_fields(octets: Array, separator: int) -> Array:
    """Return the byte offsets of the fields that start with a zero and another digit."""
    padded = np.concatenate((octets[-1:], octets))  # the final line break precedes the first field
    offsets = []
    for start in range(0, len(octets), SCAN_BYTES):
        window = padded[start : start + SCAN_BYTES + 2]
        previous = window[:-2]
        is_match = (previous == separator) | (previous == ord("\n")) | (previous == ord("\r"))
        is_match &= window[1:-1] == ord("0")
        is_match &= window[2:] - np.uint8(ord("0")) < 10
        offsets.append(start + np.flatnonzero(is_match))
    return np.concatenate(offsets)
