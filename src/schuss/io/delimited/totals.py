"""Distinguish a row of totals from a data row with the same label, such as the brand Total."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from schuss.data.blocks import Array
from schuss.errors import DataError
from schuss.io.arrow import StringArray, match_regex, pc, to_string_array
from schuss.io.locations import RowLocator
from schuss.io.parsing.cells import DictionaryColumn, ParseOptions, parse_column
from schuss.io.table import TYPED_DECIMAL_POINT, Table

TOTAL_LABEL = re.compile(r"(?i)[\W_]*((?:grand )?totals?|sum)[: ]*")
SUBTOTAL_LABEL_PATTERN = r"(?i)\b(sub-?)?totals?\b|^\W*sum\W*$"
MAX_ROUNDING_FRACTION = 0.01
FLOAT_TOLERANCE = 1e-9


class _ColumnSums(NamedTuple):
    """Sums over a table, one for each column. Detail rows are those without a total or subtotal label."""

    row_count: int
    sums: Array
    detail_sums: Array
    detail_nonzero_counts: Array
    first_labeled_row: tuple[RowLocator, int] | None


def is_sum_of_rows(table: Table, fields: Sequence[str], label_index: int, decimal_marks: Iterable[str]) -> bool:
    """Return whether some number in ``fields``, the last row of ``table``, is the sum of its column's other rows.

    This reads the whole table once for each of the ``decimal_marks`` that it tries. Raise `DataError` if the number is
    the sum of the unlabeled rows only, since the table then has subtotals.
    """
    for decimal_mark in decimal_marks:
        totals = _parse_values(to_string_array(fields), decimal_mark)
        column_indices = np.flatnonzero(np.isfinite(totals) & (totals != 0)).tolist()
        if not column_indices:
            continue
        totals = totals[column_indices]
        observed = _sum_columns(table, label_index, column_indices, decimal_mark)
        addend_count = observed.row_count - 1

        # The total is rounded once. The rounding errors of the addends grow as the square root of their count.
        units = np.array([_get_last_digit_value(fields[index], decimal_mark) for index in column_indices])
        addend_errors = np.minimum(math.sqrt(max(addend_count, 0)) * units, MAX_ROUNDING_FRACTION * np.abs(totals))
        tolerances = units / 2 + addend_errors + FLOAT_TOLERANCE * np.abs(totals)

        # An indicator column with a single other 1 matches trivially.
        is_informative = observed.detail_nonzero_counts >= min(addend_count, 2)
        matches_all_rows = np.abs(observed.sums - 2 * totals) <= tolerances  # the sums include the last row
        if (is_informative & matches_all_rows).any():
            return True
        matches_detail_rows = np.abs(observed.detail_sums - totals) <= tolerances
        if observed.first_labeled_row and (is_informative & matches_detail_rows).any():
            locate_row, row_index = observed.first_labeled_row
            raise DataError(
                f"The table has subtotals among its rows, the first in {locate_row(row_index)}. Remove them."
            )
    return False


def _sum_columns(table: Table, label_index: int, column_indices: list[int], decimal_mark: str) -> _ColumnSums:
    """Sum the columns at ``column_indices`` in one pass. Cells that are not numbers count as 0."""
    sums, detail_sums, nonzero_counts = np.zeros((3, len(column_indices)))
    row_count = 0
    first_labeled_row = None
    for read_batch in table.iter_stored_tasks([label_index, *column_indices], table.batch_bytes):
        batch = read_batch()
        is_labeled = match_regex(batch.columns[0], SUBTOTAL_LABEL_PATTERN)
        values = np.nan_to_num([_parse_values(column, decimal_mark) for column in batch.columns[1:]])
        sums += values.sum(axis=1)
        detail_sums += values[:, ~is_labeled].sum(axis=1)
        nonzero_counts += np.count_nonzero(values[:, ~is_labeled], axis=1)
        row_count += len(is_labeled)
        if first_labeled_row is None and is_labeled.any():
            first_labeled_row = batch.locate_row, int(is_labeled.argmax())
    return _ColumnSums(row_count, sums, detail_sums, nonzero_counts, first_labeled_row)


def _parse_values(texts: StringArray, decimal_mark: str) -> Array:
    """Return the number in each string, or NaN."""
    texts = pc.replace_substring(texts, TYPED_DECIMAL_POINT, decimal_mark)
    column = parse_column(texts, ParseOptions(decimal_mark), as_text=False)
    return np.asarray(column.numbers.values[column.codes] if isinstance(column, DictionaryColumn) else column)


def _get_last_digit_value(number: str, decimal_mark: str) -> float:
    """Return the value of one unit in the last digit of ``number``: 0.01 for ``3.25``, and for ``3%``."""
    fraction = re.search(rf"[{decimal_mark}{TYPED_DECIMAL_POINT}](\d+)", number)
    digit_count = len(fraction[1]) if fraction else 0
    if "%" in number:
        digit_count += 2
    return 10.0**-digit_count
