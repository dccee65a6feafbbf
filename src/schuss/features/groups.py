"""The option ``groups`` as a 64-bit key for each row. A key depends only on its value, so all shards agree on it."""

from typing import TYPE_CHECKING

import numpy as np

from schuss.data.blocks import Array
from schuss.errors import DataError, format_option
from schuss.io.locations import RowLocator

if TYPE_CHECKING:
    from schuss.features.column_schema import ColumnSchema
    from schuss.io.parsing.cells import DictionaryColumn


def compute_column_keys(schema: "ColumnSchema", column: "DictionaryColumn", locate_row: RowLocator) -> Array:
    """Return the uint64 key of each row of a table's column, or raise `DataError` for a missing value."""
    from schuss.io.arrow import is_nonempty
    from schuss.io.parsing.tokens import hash_strings_64

    level_keys = schema.get_keys(column)
    _check_present(is_nonempty(level_keys)[column.codes], locate_row)
    keys: Array = hash_strings_64(level_keys)[column.codes]
    return keys


def compute_vector_keys(values: Array, locate_row: RowLocator) -> Array:
    """Return the uint64 key of each of ``values``, or raise `DataError` for a missing value."""
    if values.dtype.kind in "biu":
        return values.astype(np.uint64)
    if values.dtype.kind == "f":
        _check_present(~np.isnan(values), locate_row)
        keys: Array = (values.astype(float) + 0.0).view(np.uint64)  # the sum turns -0.0 into 0.0
        return keys
    from schuss.features.column_schema import ColumnSchema
    from schuss.io.formats.frames import to_arrow_column
    from schuss.io.parsing.cells import DictionaryColumn, ParseOptions, parse_column

    column = parse_column(to_arrow_column(values), ParseOptions(keep_default_missing=False), as_text=True)
    assert isinstance(column, DictionaryColumn)
    return compute_column_keys(ColumnSchema("", "category", case_sensitive=True), column, locate_row)


def _check_present(is_present: Array, locate_row: RowLocator) -> None:
    if not is_present.all():
        raise DataError(
            f"{format_option('groups')} has a missing value in {locate_row(int(is_present.argmin()))}, but every row "
            f"needs a group. If a value such as NA is a group, use {format_option('keep_default_missing', False)}."
        )
