"""Infer the layout of a delimited file from its first lines: dialect, title rows, column names and numeric columns."""

import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from schuss.errors import DataError, format_option
from schuss.io.delimited.dialect import NUMERIC_FIELD, CsvDialect, CsvRow, get_modal_width, infer_dialect
from schuss.io.delimited.header import find_header, find_optional_header, has_all_names
from schuss.io.file_options import RENAMED_COLUMNS, get_column_names
from schuss.io.parsing.cells import COMMON_NA_VALUES
from schuss.io.table import TYPED_DECIMAL_POINT, TableHints, check_column_count, normalize_name
from schuss.io.text_file import HEAD_LENGTH, TextFile, count_lines
from schuss.options import Settings

ROW_NAMES_COLUMN = "row_id"
"""The name of a first column that the header omits, as in R's output."""

MIN_HEAD_LINE_COUNT = 8
MAX_HEAD_LENGTH = 2**20
MAX_EXACT_DIGIT_COUNT = 15  # of an integer in float64


class CsvLayout(NamedTuple):
    """The structure of a delimited file.

    Attributes
    ----------
    has_space_before_quotes
        Whether a space may stand between a separator and an opening quote.
    has_header
        Whether the columns have names, from a header row or from the option ``column_names``.
    title_row_count
        The number of non-blank rows that were detected above the table.
    skipped_line_count
        The number of lines before the first data row.
    numeric_indices
        The columns whose first rows are plain numbers.
    header_line
        The text of the header row, or an empty string.
    renamed_columns
        None unless ``column_names`` is set. Then it maps the header's names, if there are any, to those.
    mean_line_length
        The mean length of the sampled lines, in characters.
    """

    dialect: CsvDialect
    has_space_before_quotes: bool
    names: list[str]
    has_header: bool
    title_row_count: int
    skipped_line_count: int
    numeric_indices: set[int]
    header_line: str
    has_row_names: bool
    renamed_columns: Mapping[str, str] | None
    mean_line_length: float


def infer_layout(file: TextFile, settings: Settings, hints: TableHints) -> CsvLayout:
    """Infer what the options leave open. The training file's ``skip_rows`` applies only if this file needs it."""
    inherited_count = hints.options.get("skip_rows")
    if settings.skip_rows is not None or not inherited_count:
        return _infer_layout_after(file, settings.skip_rows or 0, settings, hints)
    unskipped = _infer_layout_after(file, 0, settings, hints)
    if unskipped.header_line and has_all_names(unskipped.names, hints.names):
        return unskipped
    try:
        skipped = _infer_layout_after(file, inherited_count, settings, hints)
    except DataError:
        return unskipped
    starts_with_data = (
        not (unskipped.header_line or skipped.header_line)
        and len(unskipped.names) == len(skipped.names)
        and len(unskipped.numeric_indices) > 0
        and unskipped.numeric_indices >= skipped.numeric_indices
    )
    return unskipped if starts_with_data else skipped


def _infer_layout_after(file: TextFile, line_count: int, settings: Settings, hints: TableHints) -> CsvLayout:
    """Infer the layout from the text after the first ``line_count`` lines."""
    with file.open() as stream:
        if not all(file.read_line(stream) for _ in range(line_count)):
            raise DataError(f"{file.name} has fewer lines than {format_option('skip_rows', line_count)}.")
        head = file.read_chunk(stream, HEAD_LENGTH)
        while count_lines(head) < MIN_HEAD_LINE_COUNT and len(head) < MAX_HEAD_LENGTH:
            if not (line := file.read_line(stream)):
                break
            head += line
    layout = _infer_head_layout(file.name, head.replace(TYPED_DECIMAL_POINT, "."), settings, hints)
    return layout._replace(skipped_line_count=layout.skipped_line_count + line_count)


def _infer_head_layout(file_name: str, head: str, settings: Settings, hints: TableHints) -> CsvLayout:
    """Infer the layout of a file that starts with ``head``."""
    column_names = get_column_names(settings)
    inherited_renames = hints.options.get(RENAMED_COLUMNS)
    model_names = hints.names
    is_header_optional = bool(column_names) or inherited_renames == {}
    if is_header_optional:
        hints = hints._replace(has_header=False)
    elif inherited_renames:
        hints = hints._replace(names=[*model_names, *inherited_renames])

    dialect, rows = infer_dialect(head, settings, hints)
    if not rows:
        raise DataError(f"{file_name} is empty.")
    width = get_modal_width(rows)
    check_column_count(file_name, max(len(row.fields) for row in rows))

    if is_header_optional:
        first_index, is_header = find_optional_header(rows, width, column_names or model_names, settings.header)
    else:
        first_index, is_header = find_header(rows, width, hints, settings.header)
    first_row = rows[first_index]
    body = rows[first_index + is_header :]
    lines = io.StringIO(head, newline="").readlines()
    first_line = lines[first_row.start_line]

    has_row_names = is_header and _has_row_names(first_row, body, dialect, lines)
    if is_header:
        names = [ROW_NAMES_COLUMN, *first_row.fields] if has_row_names else _fit_header(first_row.fields, body)
        if dialect.separator == " " and names[0] == "#" and len(names) == width + 1:
            names = names[1:]  # the header that numpy.savetxt writes
    else:
        names = [str(number) for number in range(1, width + 1)]

    renamed_columns: dict[str, str] | None = None
    if column_names:
        renamed_columns = {}
        is_already_named = is_header and settings.header is None and has_all_names(names, column_names)
        if not is_already_named:
            new_names = _fit_column_names(file_name, column_names, len(names), body)
            if is_header:
                renamed_columns = dict(zip(names, new_names, strict=True))
            names = new_names
    elif inherited_renames and is_header and not has_all_names(names, model_names):
        new_name_by_key = {normalize_name(old): new for old, new in inherited_renames.items()}
        names = [new_name_by_key.get(normalize_name(name), name) for name in names]

    has_space_after_separator = dialect.separator != " " and f"{dialect.separator} " in first_line
    return CsvLayout(
        dialect=dialect,
        has_space_before_quotes=dialect.is_quoted and has_space_after_separator,
        names=names,
        has_header=is_header or bool(column_names),
        title_row_count=first_index,
        skipped_line_count=first_row.stop_line if is_header else first_row.start_line,
        numeric_indices=_find_numeric_columns(body),
        header_line=first_line.rstrip("\r\n") if is_header else "",
        has_row_names=has_row_names,
        renamed_columns=renamed_columns,
        mean_line_length=len(head) / (1 + count_lines(head)),
    )


def _fit_header(header: list[str], body: list[CsvRow]) -> list[str]:
    """Pad or truncate ``header`` to the width of ``body``, if the two differ only by trailing separators."""
    width = get_modal_width(body) if body else len(header)
    longer_rows = [header] if width < len(header) else [row.fields for row in body if len(row.fields) == width]
    common_width = min(width, len(header))
    if any(field.strip() for fields in longer_rows for field in fields[common_width:]):
        return header
    return (header + [""] * width)[:width]


def _fit_column_names(file_name: str, column_names: list[str], width: int, body: list[CsvRow]) -> list[str]:
    """Pad ``column_names`` to ``width``. Only trailing columns that are empty in ``body`` may lack a name."""
    name_count = len(column_names)
    if name_count > width or any("".join(row.fields[name_count:]).strip() for row in body):
        raise DataError(f"{file_name} has {width:,} columns, but {format_option('column_names')} has {name_count:,}.")
    return column_names + [""] * (width - name_count)


def _has_row_names(header: CsvRow, body: list[CsvRow], dialect: CsvDialect, lines: list[str]) -> bool:
    """Return whether each row of ``body`` starts with a distinct name, for which ``header`` has no field.

    In a comma-separated file the names must be quoted, since an unquoted decimal comma also adds a field to every row.
    """
    has_extra_field = {len(row.fields) for row in body} == {len(header.fields) + 1}
    if not has_extra_field or not any(row.fields[-1].strip() for row in body):
        return False
    row_names = [row.fields[0] for row in body]
    if len(set(row_names)) < len(row_names):
        return False
    if all(lines[row.start_line].startswith('"') for row in [header, *body]):
        return True
    are_row_numbers = row_names == [str(number) for number in range(1, len(body) + 1)]
    return dialect.separator != "," and (are_row_numbers or not any(map(NUMERIC_FIELD.fullmatch, row_names)))


def _find_numeric_columns(body: list[CsvRow]) -> set[int]:
    """Return the indices of the columns of plain numbers, except possible codes, whose text must be preserved."""
    indices = set()
    for index, cells in enumerate(zip(*(row.fields for row in body), strict=False)):
        with suppress(ValueError):
            values = [float(cell) for cell in set(cells).difference(COMMON_NA_VALUES)]
            if values and not _may_be_codes(cells):
                indices.add(index)
    return indices


def _may_be_codes(cells: Sequence[str]) -> bool:
    """Return whether ``cells`` are digit strings that are zero-padded, of one width, or too long for float64."""
    values = {cell.strip() for cell in cells}.difference(COMMON_NA_VALUES)
    if not all(value.lstrip("-").isdigit() for value in values):
        return False
    widths = set(map(len, values))
    is_zero_padded = any(len(value) > 1 and value.startswith("0") for value in values)
    is_fixed_width = len(widths) == 1 and widths != {1}
    return is_zero_padded or is_fixed_width or max(widths) > MAX_EXACT_DIGIT_COUNT
