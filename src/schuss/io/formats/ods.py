"""Scan an OpenDocument spreadsheet for what calamine does not report: merged cells, error cells and size."""

from dataclasses import dataclass, field
from typing import IO
from xml.etree.ElementTree import iterparse

TABLE_NS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
OFFICE_NS = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
CALCEXT_NS = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}"

type CellIndex = tuple[int, int]  # 0-based row and column, as calamine reports them


@dataclass
class SheetMetadata:
    """``cell_count`` is the area from A1 to the last non-empty row and column. Ranges include both corners."""

    cell_count: int = 0
    merged_ranges: list[tuple[CellIndex, CellIndex]] = field(default_factory=list)
    errors: dict[CellIndex, str] = field(default_factory=dict)


def scan_sheets(content: IO[bytes]) -> dict[str, SheetMetadata]:
    """Return the metadata of each sheet in ``content.xml``, by title."""
    metadata_by_title = {}
    metadata = SheetMetadata()
    row = column = 0
    height = width = 0
    is_row_empty = True
    for _, element in iterparse(content):
        if element.tag in (f"{TABLE_NS}table-cell", f"{TABLE_NS}covered-table-cell"):
            if (row_span := int(element.get(f"{TABLE_NS}number-rows-spanned", 1))) > 1:
                metadata.merged_ranges.append(((row, column), (row + row_span - 1, column)))
            if element.get(f"{CALCEXT_NS}value-type") == "error":
                metadata.errors[row, column] = "".join(element.itertext())
            column += int(element.get(f"{TABLE_NS}number-columns-repeated", 1))
            if len(element) or element.get(f"{OFFICE_NS}value-type"):
                is_row_empty = False
                width = max(width, column)
        elif element.tag == f"{TABLE_NS}table-row":
            row += int(element.get(f"{TABLE_NS}number-rows-repeated", 1))
            if not is_row_empty:
                height = row
            column = 0
            is_row_empty = True
            element.clear()
        elif element.tag == f"{TABLE_NS}table":
            metadata.cell_count = height * width
            metadata_by_title[element.get(f"{TABLE_NS}name", "")] = metadata
            metadata = SheetMetadata()
            row = height = width = 0
            element.clear()
    return metadata_by_title
