"""Find the first row of the table in a delimited file, and decide whether it is a header."""

from collections.abc import Sequence
from typing import NamedTuple

from schuss.io.delimited.dialect import (
    HEADER_SEARCH_ROW_COUNT,
    MAX_NAME_LENGTH,
    NUMERIC_FIELD,
    CsvRow,
    count_expected_names,
)
from schuss.io.parsing.cells import DEFAULT_NA_VALUES
from schuss.io.table import TableHints, normalize_name


class TableStart(NamedTuple):
    """The index of the table's first row, below any title rows, and whether that row is a header."""

    row_index: int
    is_header: bool


class _HeaderVotes(NamedTuple):
    """The net votes for the first row being a header, from the numeric and from the categorical columns."""

    numeric: int
    categorical: int


def has_all_names(fields: Sequence[str], names: Sequence[str]) -> bool:
    """Return whether ``fields`` contain all ``names``, after normalization."""
    return {normalize_name(field[:MAX_NAME_LENGTH]) for field in fields}.issuperset(map(normalize_name, names))


def find_header(rows: list[CsvRow], width: int, hints: TableHints, header_option: bool | None) -> TableStart:
    """Find the start of a table of ``width`` columns. ``header_option`` overrides ``hints``, and both the content."""
    row_index, has_expected_names = _find_first_row(rows, width, hints)
    is_header = hints.has_header if header_option is None else header_option
    if is_header is None:
        is_header = has_expected_names or _looks_like_header(rows[row_index], rows[row_index + 1 :], hints)
    return TableStart(row_index, bool(is_header))


def find_optional_header(
    rows: list[CsvRow], width: int, names: Sequence[str], header_option: bool | None
) -> TableStart:
    """Like `find_header`, when the options supply ``names``. A header has all of them, or text above numbers."""
    if header_option is not False:
        for row_index, row in enumerate(rows[:HEADER_SEARCH_ROW_COUNT]):
            if has_all_names(row.fields, names):
                return TableStart(row_index, is_header=True)
    row_index, _ = _find_first_row(rows, width, TableHints(has_header=False))
    is_header = header_option
    if is_header is None:
        is_header = _count_header_votes(rows[row_index], rows[row_index + 1 :]).numeric > 0
    return TableStart(row_index, bool(is_header))


def _find_first_row(rows: list[CsvRow], width: int, hints: TableHints) -> tuple[int, bool]:
    """Return the index of the table's first row, and whether that row contains expected names."""
    rows = rows[:HEADER_SEARCH_ROW_COUNT]
    nonempty_counts = [sum(bool(field.strip()) for field in row.fields) for row in rows]
    name_counts = [count_expected_names(row, hints) for row in rows]
    if max(name_counts) and hints.has_header is not False:
        # A title row may contain an expected name too, so a tie goes to the first row that is as wide as the table.
        best_index = max(range(len(rows)), key=lambda index: (name_counts[index], min(nonempty_counts[index], width)))
        return best_index, True
    median_count = sorted(nonempty_counts)[len(rows) // 2]
    for index, row in enumerate(rows):
        has_number = any(NUMERIC_FIELD.fullmatch(field.strip()) for field in row.fields)
        is_data_row = len(row.fields) == width and (has_number or hints.has_header is False)
        if 2 * nonempty_counts[index] > median_count or is_data_row:
            return index, False
    return 0, False


def _looks_like_header(first_row: CsvRow, body: list[CsvRow], hints: TableHints) -> bool:
    """Return whether ``first_row`` has text above the numeric columns of ``body``.

    If those are undecided, it is a header if it differs from the levels below it, or if columns are requested by name.
    """
    if _is_range_header(first_row.fields, body):
        return True
    votes = _count_header_votes(first_row, body)
    if votes.numeric:
        return votes.numeric > 0
    return votes.categorical > 0 or not all(name.isdigit() for name in hints.names)


def _is_range_header(fields: list[str], body: list[CsvRow]) -> bool:
    """Return whether ``fields`` are the consecutive integers that pandas writes as the header of an array."""
    is_range = any(fields[1:] == [str(start + index) for index in range(len(fields) - 1)] for start in (0, 1, 2))
    if not is_range or fields[0] not in ("", "0", "1"):
        return False
    # A short range could be data, unless the other rows are mostly fractional.
    cells = [cell for row in body for cell in row.fields]
    return len(fields) > 4 or 2 * sum("." in cell for cell in cells) > len(cells)


def _count_header_votes(first_row: CsvRow, body: list[CsvRow]) -> _HeaderVotes:
    """Let each column vote: +1 if its first cell is unlike the cells below it, and -1 if it is like them."""
    numeric_votes = 0
    categorical_votes = 0
    full_rows = (row.fields for row in body if len(row.fields) >= len(first_row.fields) - 1)
    for first_cell, *cells in zip(first_row.fields, *full_rows, strict=False):
        values = [value for value in map(str.strip, cells) if value.lower() not in DEFAULT_NA_VALUES]
        if not values:
            continue
        first_value = first_cell.strip()
        is_missing = first_value.lower() in DEFAULT_NA_VALUES
        if 2 * sum(bool(NUMERIC_FIELD.fullmatch(value)) for value in values) > len(values):
            if NUMERIC_FIELD.fullmatch(first_value):
                numeric_votes -= 1
            elif not is_missing:
                numeric_votes += 1
            continue
        levels = set(map(str.lower, values))
        if first_value.lower() in levels:
            categorical_votes -= 1
        elif not is_missing and 3 * len(levels) <= len(values):
            categorical_votes += 1
    return _HeaderVotes(numeric_votes, categorical_votes)
