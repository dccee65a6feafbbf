"""Write columns as CSV that a spreadsheet reads back with the same types.

Arrow's writer quotes every string and does not escape formulas, so the rows are joined here.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from schuss.data.blocks import Array
from schuss.errors import escape_control_characters
from schuss.io.arrow import ArrowColumn, StringArray, combine_chunks, from_numpy, pc, to_string_array

FORMULA_PATTERN = r"(?s)^\s*[=+@-].|^[\t\r]"  # the start of a cell that a spreadsheet may evaluate
SIGNED_NUMBER_PATTERN = r"^\s*[+-][$€£]?[.,]?\d[\d.,]*([eE][+-]?\d+)?%?\s*$"
NEEDS_QUOTES_PATTERN = r'[,"\r\n;\t]'  # some spreadsheets also split at semicolons and tabs


class CodedColumn(NamedTuple):
    """A column whose values are ``labels[codes]``."""

    codes: Array
    labels: Sequence[object]


type OutputColumn = Array | CodedColumn | ArrowColumn


def format_csv_header(names: Sequence[str], *, for_terminal: bool = False) -> memoryview:
    """Return the header line as UTF-8."""
    return format_csv_rows([to_string_array([name]) for name in names], for_terminal=for_terminal)


def format_csv_rows(columns: Sequence[OutputColumn], *, for_terminal: bool = False) -> memoryview:
    """Return the rows of ``columns`` as UTF-8.

    Floats get the shortest representation that round-trips. ``for_terminal`` escapes control characters.
    """
    comma, newline, empty = to_string_array([",", "\n", ""])
    operands = []
    for column in columns:
        operands += [_format_column(column, for_terminal), comma]
    operands[-1] = newline
    lines = pc.binary_join_element_wise(*operands, empty, null_handling="replace")
    if len(lines) == 0:
        return memoryview(b"")
    byte_count = pc.sum(pc.binary_length(lines)).as_py()
    return memoryview(lines.buffers()[2])[:byte_count]


def _format_column(column: OutputColumn, for_terminal: bool) -> StringArray:
    """Return the CSV field of each value."""
    if isinstance(column, np.ndarray):
        return from_numpy(column).cast(pa.string())
    if isinstance(column, CodedColumn):
        return _format_column(to_string_array(map(str, column.labels)), for_terminal).take(from_numpy(column.codes))
    if for_terminal:
        column = to_string_array([escape_control_characters(text or "") for text in column.to_pylist()])
    texts = combine_chunks(column).cast(pa.string())
    return _quote_fields(_escape_formulas(texts))


def _escape_formulas(texts: StringArray) -> StringArray:
    """Prefix an apostrophe to the strings that a spreadsheet would evaluate. Signed numbers are unchanged."""
    is_formula = pc.match_substring_regex(texts, FORMULA_PATTERN)
    if not pc.any(is_formula).as_py():
        return texts
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(texts, SIGNED_NUMBER_PATTERN))
    apostrophe, empty = to_string_array(["'", ""])
    return pc.if_else(is_formula, pc.binary_join_element_wise(apostrophe, texts, empty), texts)


def _quote_fields(texts: StringArray) -> StringArray:
    """Quote the strings that contain a separator, a quote or a line break, as RFC 4180 specifies."""
    needs_quotes = pc.match_substring_regex(texts, NEEDS_QUOTES_PATTERN)
    if not pc.any(needs_quotes).as_py():
        return texts
    quote, empty = to_string_array(['"', ""])
    escaped = pc.replace_substring(texts, '"', '""')
    return pc.if_else(needs_quotes, pc.binary_join_element_wise(quote, escaped, quote, empty), texts)
