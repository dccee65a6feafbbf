"""Choosing the decimal mark of a table's text cells.

``1,5`` and ``1,200.5`` show the mark. ``1,250`` and ``1.250`` are ambiguous, and the two interpretations differ by a
factor of 1,000, so an earlier table's mark is applied to them only if that table's magnitudes do not contradict it.
"""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple, NoReturn

import numpy as np
import pyarrow as pa

from schuss.data.blocks import Array
from schuss.errors import DataError, format_option
from schuss.io.arrow import StringArray, from_numpy, get_data_bytes, match_regex, pc
from schuss.io.parsing.numbers import parse_numbers
from schuss.io.table import Table

MAX_SAMPLE_SIZE = 2000
MIDPOINT_RATIO = math.sqrt(1000)  # the geometric mean of the two interpretations, relative to the smaller


class DecimalHint(NamedTuple):
    """How the training table, or the first of several files, wrote its numbers.

    ``magnitudes`` has the absolute mean of each numeric column. ``is_explicit`` is true if an option set the mark.
    """

    mark: str
    separator: str
    magnitudes: Mapping[str, float]
    is_explicit: bool = False


class _Sample(NamedTuple):
    """Cells that contain a point or a comma, and masks of those that are numbers under each mark."""

    cells: StringArray
    parses_with_point: Array
    parses_with_comma: Array

    @property
    def ambiguous_cells(self) -> StringArray:
        return self.cells.filter(from_numpy(self.parses_with_point & self.parses_with_comma))


def _sample_marked_cells(cells: StringArray) -> _Sample:
    """Return up to `MAX_SAMPLE_SIZE` evenly spaced, normalized ``cells`` with a point or comma before a digit."""
    indices = np.flatnonzero(match_regex(cells, r"^.{0,24}[.,]\d.{0,24}$"))
    cells = pc.utf8_trim_whitespace(cells.take(from_numpy(indices[:: 1 + len(indices) // MAX_SAMPLE_SIZE])))
    cells = pc.utf8_lower(pc.utf8_normalize(cells, "NFKD"))
    cells = pc.replace_substring_regex(cells, r"(\d)([a-df-zμ][a-z/]{0,7})$", r"\1 \2")  # 1,5kg shows its mark too
    parses_with_point = ~np.isnan(parse_numbers(cells, ".").values)
    parses_with_comma = ~np.isnan(parse_numbers(cells, ",").values)
    parses_with_comma &= ~match_regex(cells, r"[$£].*,\d{3}\b|^\d+(\.\d+){3}$")  # dollars, pounds and IP addresses
    return _Sample(cells, parses_with_point, parses_with_comma)


def choose_decimal_mark(
    columns: Mapping[str, StringArray], table: Table, hint: DecimalHint | None, non_numeric: Collection[str] = ()
) -> str | None:
    """Return the decimal mark of some rows of ``table``, or None if they parse the same under both.

    Raise `DataError` if the mark matters and nothing shows it. Columns that a model knows to be ``non_numeric`` may
    show the mark, but are never the cause of an error.
    """
    if not columns:
        return None
    cells = pa.concat_arrays(list(columns.values()))
    text = get_data_bytes(cells)
    expects_comma = table.separator == ";" or (hint is not None and hint.mark == ",")
    if b"," not in text and not (b"." in text and expects_comma):
        return "." if b"." in text else None
    sample = _sample_marked_cells(cells)
    point_count = np.count_nonzero(sample.parses_with_point & ~sample.parses_with_comma)
    comma_count = np.count_nonzero(sample.parses_with_comma & ~sample.parses_with_point)
    if comma_count > max(int(point_count), 0 if expects_comma else 1):  # otherwise a single 1,5 is more likely a typo
        return ","
    if point_count:
        return "."
    ambiguous = sample.ambiguous_cells
    if len(ambiguous) == 0:
        return None
    if hint is not None:
        return _apply_hint({name: columns[name] for name in columns if name not in non_numeric}, table, hint)
    if table.separator != "," and (is_unresolved := match_regex(ambiguous, "[.,]" if expects_comma else ",")).any():
        _raise_ambiguous_mark(table, ambiguous[int(is_unresolved.argmax())].as_py())
    return None


def _apply_hint(columns: Mapping[str, StringArray], table: Table, hint: DecimalHint) -> str | None:
    """Return the one mark under which the ambiguous cells of all ``columns`` agree with ``hint``."""
    if hint.is_explicit and table.separator == hint.separator:
        return hint.mark
    chosen_mark = None
    for name, column in columns.items():
        ambiguous = _sample_marked_cells(column).ambiguous_cells
        for symbol in ".,":
            cells = ambiguous.filter(from_numpy(match_regex(ambiguous, f"[{symbol}]")))
            if len(cells) == 0:
                continue
            mark = _resolve_symbol(symbol, cells, column, table.separator, hint.magnitudes.get(name), hint)
            if mark is None or chosen_mark not in (None, mark):
                _raise_ambiguous_mark(table, cells[0].as_py())
            chosen_mark = mark
    return chosen_mark


def _resolve_symbol(
    symbol: str, cells: StringArray, column: StringArray, separator: str, magnitude: float | None, hint: DecimalHint
) -> str | None:
    """Return the decimal mark for the ambiguous ``cells`` of ``column``, which all contain ``symbol``, or None."""
    small_magnitude = float(np.median(np.abs(parse_numbers(cells, symbol).values)))
    is_large = magnitude is not None and magnitude > MIDPOINT_RATIO * small_magnitude
    same_separator = separator == hint.separator
    if symbol == hint.mark:
        is_conventional = same_separator or (symbol == "." and separator != ";")
        return symbol if is_conventional or not is_large else None
    if symbol == "." and separator == "," and not (same_separator and is_large):
        return None if is_large else "."
    # Under the hint, `symbol` groups thousands. A skewed column has a small mean, but most of its cells have no group.
    if is_large:
        return hint.mark
    is_conventional = (hint.mark == "," and same_separator) or (hint.mark == "." and separator == ",")
    if magnitude is None:
        return hint.mark if is_conventional else None
    is_minority = 2 * np.count_nonzero(match_regex(column, r"[.,]\d")) < np.count_nonzero(match_regex(column, r"\d"))
    return hint.mark if is_conventional and same_separator and is_minority else None


def check_unambiguous_cells(cells: StringArray, table: Table) -> None:
    """Raise `DataError` if any of ``cells`` has a different value under each mark."""
    if len(ambiguous := _sample_marked_cells(cells).ambiguous_cells):
        _raise_ambiguous_mark(table, ambiguous[0].as_py())


def _raise_ambiguous_mark(table: Table, cell: str) -> NoReturn:
    """Raise `DataError` for the ambiguous ``cell`` of ``table``."""
    raise DataError(
        f"{table.name} has numbers such as {cell!r}, and nothing shows whether that is a decimal mark or a thousands "
        f"separator. Set {format_option('decimal', ',')} or {format_option('decimal', '.')}."
    )
