"""Convert a sheet of an xlsx or ods workbook to CSV, so that the CSV reader infers its titles, header and types."""

import csv
import datetime
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple, TextIO
from xml.etree.ElementTree import ParseError

from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetVisibleEnum

from schuss.data.limits import MAX_SHEET_BYTES, MAX_SHEET_CELLS
from schuss.errors import DataError, format_option, format_suggestion
from schuss.io.delimited.dialect import HEADER_SEARCH_ROW_COUNT
from schuss.io.formats.ods import SheetMetadata, scan_sheets
from schuss.io.table import TYPED_DECIMAL_POINT, TableHints, normalize_name
from schuss.options import Settings

NONEMPTY_CELL_TAG = re.compile(rb"""\sr=["']([A-Za-z]{1,7})(\d{1,10})["'][^>]{0,150}(?<!/)>""")
MAX_CELL_TAG_BYTES = 200


class _MergedCell(NamedTuple):
    """A vertically merged cell. ``value`` is known once its first row has been read."""

    last_row: int
    column: int
    value: object = None


def write_sheet(name: str, path: Path, settings: Settings, hints: TableHints, output: TextIO) -> str:
    """Write one sheet of the workbook at ``path`` to ``output`` as CSV, and return its title."""
    is_legacy = hints.is_legacy(settings)
    try:
        ods_metadata = _scan_workbook(name, path)
        with path.open("rb") as file:
            workbook = CalamineWorkbook.from_filelike(file)
        title = _choose_sheet(name, workbook, settings.sheet, hints)
        sheet = workbook.get_sheet_by_name(title, load_merged_cells=not ods_metadata)
        rows: Iterable[list[Any]] = sheet.iter_rows(preserve_errors=not is_legacy) if sheet.height else ()
        if sheet.start is not None and not is_legacy:
            metadata = ods_metadata[title] if ods_metadata else SheetMetadata(merged_ranges=sheet.merged_cell_ranges)
            rows = _apply_metadata(rows, metadata, first_column=sheet.start[1])
        writer = csv.writer(output)
        skipped_count = settings.skip_rows or hints.options.get("skip_rows", 0)
        for index, row in enumerate(rows):
            cells = [_format_cell(cell, is_legacy) for cell in row]
            if index < skipped_count:  # `skip_rows` counts lines, so each of these rows must take one
                cells = [re.sub(r"[\r\n]", " ", cell) for cell in cells]
            writer.writerow(cells)
    except (CalamineError, ParseError) as error:
        raise DataError(f"Cannot read {name} as a workbook: {error}") from None
    return title


def _scan_workbook(name: str, path: Path) -> dict[str, SheetMetadata]:
    """Raise `DataError` if the workbook exceeds a size limit. Return the metadata of its sheets if it is ods."""
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_SHEET_BYTES:
            raise DataError(f"{name} unpacks to more than {MAX_SHEET_BYTES:,} bytes, the limit. Save it as CSV.")
        members = archive.namelist()
        ods_metadata = scan_sheets(archive.open("content.xml")) if "content.xml" in members else {}
        cell_counts = [metadata.cell_count for metadata in ods_metadata.values()]
        cell_counts += [_count_spanned_cells(archive.open(member)) for member in members if member.endswith(".xml")]
    if max(cell_counts, default=0) > MAX_SHEET_CELLS:
        raise DataError(f"A sheet of {name} spans more than {MAX_SHEET_CELLS:,} cells, the limit.")
    return ods_metadata


def _apply_metadata(rows: Iterable[list[Any]], metadata: SheetMetadata, first_column: int) -> Iterator[list[Any]]:
    """Insert the error cells, and copy each merged cell to the non-empty rows that it spans. Mutates ``rows``."""
    merges_by_row: dict[int, list[_MergedCell]] = defaultdict(list)
    for (first_row, column), (last_row, _) in metadata.merged_ranges:
        merges_by_row[first_row].append(_MergedCell(last_row, column - first_column))
    errors_by_row: dict[int, dict[int, str]] = defaultdict(dict)
    for (row_index, column), error in metadata.errors.items():
        errors_by_row[row_index][column - first_column] = error

    active_merges: list[_MergedCell] = []
    for row_index, row in enumerate(rows):
        if row_index in errors_by_row:
            row = [errors_by_row[row_index].get(column, cell) for column, cell in enumerate(row)]
        active_merges = [merge for merge in active_merges if merge.last_row >= row_index]
        if active_merges and any(cell != "" for cell in row):
            for merge in active_merges:
                row[merge.column] = merge.value
        for merge in merges_by_row.get(row_index, ()):
            if 0 <= merge.column < len(row):
                active_merges.append(merge._replace(value=row[merge.column]))
        yield row


def _count_spanned_cells(xml: IO[bytes]) -> int:
    """Return the area of an xlsx sheet from A1 to its last non-empty row and column. Calamine allocates all of it."""
    height = width = 0
    overlap = b""
    while chunk := xml.read(2**20):
        for letters, digits in NONEMPTY_CELL_TAG.findall(overlap + chunk):
            height = max(height, int(digits))
            width = max(width, _parse_column_letters(letters))
        overlap = chunk[-MAX_CELL_TAG_BYTES:]
    return height * width


@cache
def _parse_column_letters(letters: bytes) -> int:
    """Return the 1-based number of a column: 1 for ``A``, 27 for ``AA``."""
    return sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters.upper())))


def _find_sheet(workbook: CalamineWorkbook, name: str) -> str | None:
    """Return the first title that equals ``name`` after normalization, or None."""
    return next((title for title in workbook.sheet_names if normalize_name(title) == normalize_name(name)), None)


def _choose_sheet(file_name: str, workbook: CalamineWorkbook, requested: str | None, hints: TableHints) -> str:
    """Return the ``requested`` title, else the training file's, else the only visible one with the expected names."""
    if requested is not None:
        if (title := _find_sheet(workbook, requested)) is None:
            suggestion = format_suggestion(requested, workbook.sheet_names)
            raise DataError(f"{file_name} has no sheet {requested!r}. {suggestion}")
        return title
    if "sheet" in hints.options and (title := _find_sheet(workbook, hints.options["sheet"])) is not None:
        return title
    titles = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
    if len(titles) > 1:
        keys_by_title = {}
        for title in titles:
            sheet = workbook.get_sheet_by_name(title, load_merged_cells=False)
            if rows := sheet.to_python(nrows=HEADER_SEARCH_ROW_COUNT):
                keys_by_title[title] = {normalize_name(_format_cell(cell)) for row in rows for cell in row}
        expected_keys = set(map(normalize_name, hints.names))
        titles = [title for title, keys in keys_by_title.items() if keys >= expected_keys] or list(keys_by_title)
    if len(titles) != 1:
        listing = ", ".join(map(repr, workbook.sheet_names))
        raise DataError(f"{file_name} has the sheets {listing}. Choose one with {format_option('sheet')}.")
    return titles[0]


def _format_cell(cell: object, is_legacy: bool = False) -> str:
    """Format a cell as text. A duration becomes its number of seconds."""
    if isinstance(cell, datetime.timedelta) and not is_legacy:
        cell = cell.total_seconds()
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() else str(cell).replace(".", TYPED_DECIMAL_POINT)
    return cell.value if isinstance(cell, CellError) else str(cell)
