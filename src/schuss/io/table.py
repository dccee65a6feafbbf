"""The interface of all readers, and the lookup of columns by name."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from decimal import Decimal
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from schuss.data.blocks import Csr
from schuss.data.limits import MAX_COLUMNS
from schuss.errors import DataError, format_option, format_suggestion
from schuss.io.arrow import from_numpy, to_string_array
from schuss.io.locations import RowLocator
from schuss.options import Settings

DEFAULT_BATCH_BYTES = 2**22
MAX_LISTED_NAMES = 10

DECIMAL_SAMPLE_ROWS = 2000
"""The number of leading rows from which a table's decimal mark is inferred."""

TYPED_DECIMAL_POINT = "\N{DECIMAL SEPARATOR KEY SYMBOL}"
"""The decimal point of a typed number that was formatted into a text column. It parses under either decimal mark."""


class RawBatch(NamedTuple):
    """Consecutive unparsed rows: an Arrow array for each requested column, or a `Csr` for LIBSVM features."""

    columns: list[Any]
    locate_row: RowLocator


ReadTask = Callable[[], RawBatch]
"""The expensive, thread-safe part of reading one batch."""


class TableHints(NamedTuple):
    """What the caller knows about a table before it is opened. Readers use it to infer the layout.

    Attributes
    ----------
    names
        Columns that the table should have.
    separator, has_header, options
        The layout and the inherited file options of the training file, if there is a model.
    is_labeled
        False for rows to predict. None of those may be skipped, not even a row of totals.
    keep_columns
        Columns to copy verbatim to the output.
    version
        The model's `Settings.defaults_version`.
    """

    names: Sequence[str] = ()
    separator: str | None = None
    has_header: bool | None = None
    is_labeled: bool = True
    options: Mapping[str, Any] = {}
    keep_columns: Sequence[str] = ()
    version: int = 2

    def is_legacy(self, settings: Settings) -> bool:
        """Return whether cells must be read by the rules of a format 1 model or checkpoint."""
        return min(self.version, settings.defaults_version) < 2


def format_typed_value(value: object) -> str:
    """Format a value of a mixed-type column as text, with `TYPED_DECIMAL_POINT` in real numbers."""
    is_real = isinstance(value, float | np.floating | Decimal)
    return str(value).replace(".", TYPED_DECIMAL_POINT) if is_real else str(value)


@lru_cache(2**16)
def normalize_name(name: str) -> str:
    """Return the lookup key of a column name: case-folded, without whitespace and underscores."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", name).casefold())


def check_column_count(source_name: str, column_count: int) -> None:
    """Raise `DataError` if ``column_count`` exceeds `MAX_COLUMNS`."""
    if column_count > MAX_COLUMNS:
        raise DataError(
            f"{source_name} has {column_count:,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Wider data can be given as an array, a sparse matrix or a LIBSVM file."
        )


class Table(ABC):
    """One file or data frame.

    Attributes
    ----------
    name
        The table's name in messages.
    columns
        The column names, followed by those of the partition columns.
    batch_bytes
        The preferred size of a batch.
    types
        The Arrow type of each column, if the format stores types.
    notes
        Remarks on the layout, for the model's summary.
    options
        The file options that new rows inherit.
    partition_values
        The constant value of each partition column, from the file's path.
    declared_categories
        Categorical columns whose entry in ``types`` is not a dictionary type.
    is_temporary
        Whether the table reads a converted copy, which other processes cannot open.
    has_typed_numbers
        Whether text columns may contain `TYPED_DECIMAL_POINT`.
    may_start_small
        Whether the first batches may be smaller than requested, so that even a short file is parsed in parallel.
    """

    separator = ","
    has_header = True
    batch_bytes = DEFAULT_BATCH_BYTES
    types: Mapping[str, pa.DataType] = {}
    notes: Sequence[str] = ()
    options: Mapping[str, Any] = {}
    partition_values: Sequence[str] = ()
    declared_categories: Collection[str] = ()
    is_temporary = False
    has_typed_numbers = False
    may_start_small = True

    def __init__(self, name: str, columns: Sequence[object]) -> None:
        check_column_count(name, len(columns))
        self.name = name
        self.columns = [str(column).strip() or f"unnamed {number}" for number, column in enumerate(columns, 1)]

    @abstractmethod
    def iter_stored_tasks(
        self, column_indices: Sequence[int], batch_bytes: int, numeric_indices: Collection[int] = ()
    ) -> Iterator[ReadTask]:
        """Yield, in row order, tasks that each read about ``batch_bytes`` of the columns at ``column_indices``.

        The caller does not need the text of the columns at ``numeric_indices``, so they may be returned as floats.
        """

    def iter_read_tasks(
        self, column_indices: Sequence[int], batch_bytes: int, numeric_indices: Collection[int] = ()
    ) -> Iterator[ReadTask]:
        """Like `iter_stored_tasks`, but ``column_indices`` may include partition columns."""
        stored_count = len(self.columns) - len(self.partition_values)
        if max(column_indices) < stored_count:
            return self.iter_stored_tasks(column_indices, batch_bytes, numeric_indices)
        # At least one stored column is read, to count the rows.
        stored_indices = [index for index in column_indices if index < stored_count] or [0]
        constants = dict(enumerate(self.partition_values, stored_count))
        tasks = self.iter_stored_tasks(stored_indices, batch_bytes, numeric_indices)
        return (partial(_read_with_constants, task, stored_indices, constants, column_indices) for task in tasks)

    def add_partition_columns(self, values: Mapping[str, str]) -> None:
        """Append a constant column for each key of ``values`` that the file does not store."""
        new_values = {name: value for name, value in values.items() if not self.has_column(name)}
        self.partition_values = list(new_values.values())
        self.rename_columns([*self.columns, *new_values])

    @cached_property
    def _indices_by_key(self) -> Mapping[str, list[int]]:
        """The indices of the columns that share each normalized name."""
        indices = defaultdict(list)
        for index, column in enumerate(self.columns):
            indices[normalize_name(column)].append(index)
        return indices

    def rename_columns(self, columns: list[str]) -> None:
        """Replace all column names."""
        self.columns = columns
        vars(self).pop("_indices_by_key", None)

    def has_column(self, name: str) -> bool:
        """Return whether some column matches ``name`` after `normalize_name`."""
        return normalize_name(name) in self._indices_by_key

    def find_columns(self, names: Sequence[str]) -> list[int]:
        """Return the index of each named column. An exact match takes precedence over a normalized one."""
        if absent_names := [name for name in names if not self.has_column(name)]:
            raise DataError(self._describe_absent_columns(absent_names, names))
        return [self._find_column(name) for name in names]

    def _find_column(self, name: str) -> int:
        """Return the index of the existing column ``name``. Raise `DataError` if it is ambiguous."""
        candidates = self._indices_by_key[normalize_name(name)]
        indices = [index for index in candidates if self.columns[index] == name] or candidates
        if len(indices) > 1:
            raise DataError(f"{self.name} has {len(indices)} columns named {name!r}. Rename or remove all but one.")
        return indices[0]

    def _describe_absent_columns(self, absent_names: Sequence[str], requested_names: Sequence[str]) -> str:
        """Return the error message for ``absent_names``, with the likely remedy."""
        listing = ", ".join(map(repr, absent_names[:MAX_LISTED_NAMES]))
        if len(absent_names) > MAX_LISTED_NAMES:
            listing += f" and {len(absent_names) - MAX_LISTED_NAMES:,} more"
        if self.has_header:
            requested_keys = set(map(normalize_name, requested_names))
            unused_names = [name for name in self.columns if normalize_name(name) not in requested_keys]
            remedy = format_suggestion(absent_names[0], unused_names or self.columns)
            if absent_names[0].isdigit():
                option = format_option("header", False)
                remedy += f" If its first row is data and not names, {option} numbers the columns."
        else:
            remedy = (
                f"It seems to have no header, so its columns are named 1 to {len(self.columns)}. "
                f"Name them with {format_option('column_names')}, or set {format_option('header', True)}."
            )
        if len(self.columns) == 1:
            option = format_option("separator")
            remedy += f" If it has more than one column, set {option} to the character between them."
        return f"{self.name} has no column {listing}. {remedy}"


def _read_with_constants(
    read_batch: ReadTask, stored_indices: Sequence[int], constants: Mapping[int, str], column_indices: Sequence[int]
) -> RawBatch:
    """Read the columns at ``stored_indices``, add the ``constants``, and return those at ``column_indices``."""
    batch = read_batch()
    columns = dict(zip(stored_indices, batch.columns, strict=True))
    first_column = batch.columns[0]
    row_count = first_column.shape[0] if isinstance(first_column, Csr) else len(first_column)
    zeros = from_numpy(np.zeros(row_count, np.int32))
    for index, value in constants.items():
        columns[index] = to_string_array([value]).take(zeros)
    return batch._replace(columns=[columns[index] for index in column_indices])
