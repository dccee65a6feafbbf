"""In-memory tables with typed columns: data frames, mappings, lists of records and arrays."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from schuss.errors import DataError, format_option
from schuss.io.arrow import ArrowColumn, combine_chunks, from_numpy
from schuss.io.formats.arrow_types import list_leaf_columns
from schuss.io.input_types import is_arrow_dataset, is_arrow_stream
from schuss.io.table import RawBatch, ReadTask, Table, format_typed_value

MIN_BATCH_ROW_COUNT = 16

NUMERIC_BATCH_BYTES = 2**25
"""With nothing to parse, threads gain less than concatenating small batches would cost."""

CATEGORICAL_BATCH_BYTES = 2**24
"""For numbers and categories. Each batch profiles its levels again, which in small batches is half of the time."""

MAX_COPIED_ROW_COUNT = 2**16
"""Below this length, copying a float64 pandas frame is faster than extracting its columns one by one."""

MIN_PARALLEL_TEXT_BYTES = 6 * 2**20
PARALLEL_TEXT_BATCH_COUNT = 4
"""Above that size, parallel parsing of text pays, although each batch parses its distinct strings again."""


def to_arrow_column(values: Any, format_value: Callable[[object], str] = str) -> ArrowColumn:
    """Convert a column of any library. Mixed types, pandas periods and intervals become text by ``format_value``."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(getattr(values, "dtype", None), np.dtype) and values.dtype.kind in "iuf":
        values = np.asanyarray(values)  # Arrow is slow to inspect a pandas column
        if type(values) is np.ndarray and values.dtype == float and values.ndim == 1:
            return from_numpy(values)  # NaN already denotes a missing value; converting it to null takes a slow pass
    if hasattr(values, "to_arrow"):
        return values.to_arrow()
    with suppress(pa.ArrowException, OverflowError):
        column = pa.array(values, from_pandas=True)
        if "extension" not in str(column.type):
            return column
    return pa.array([None if value is None else format_value(value) for value in values], pa.string())


def build_typed_batch(
    source_name: str, names: Sequence[str], columns: Sequence[ArrowColumn], first_row: int
) -> RawBatch:
    """Return a batch whose rows are numbered from ``first_row``. Raise `DataError` for a nested column."""
    for name, column in zip(names, columns, strict=True):
        if pa.types.is_nested(column.type):
            raise DataError(
                f"The column {name!r} of {source_name} holds {column.type}, not single values. "
                f"Leave it out with {format_option('ignore', [name])}."
            )
    return RawBatch(list(map(combine_chunks, columns)), partial(_locate_row, source_name, first_row))


def _locate_row(source_name: str, first_row: int, row_index: int) -> str:
    """Describe the location of a row in a batch that starts at ``first_row``."""
    return f"row {first_row + row_index} of {source_name}"


def get_batch_row_count(batch_bytes: int, column_count: int) -> int:
    """Return the number of rows in a batch of ``batch_bytes``, at 8 bytes for each value."""
    return max(MIN_BATCH_ROW_COUNT, batch_bytes // (8 * column_count + 8))


class InMemoryTable(Table):
    """Columns in memory. Messages number the rows from 0."""

    has_typed_numbers = True

    def __init__(self, names: Sequence[object], columns: Sequence[Any], *, has_header: bool = True) -> None:
        super().__init__("The data", names)
        self.has_header = has_header
        self.arrays = [to_arrow_column(column, format_typed_value) for column in columns]
        self.types = {name: array.type for name, array in zip(self.columns, self.arrays, strict=True)}
        if not self.arrays:
            raise DataError("The data has no columns.")
        if len({len(array) for array in self.arrays}) > 1:
            raise DataError("The columns of the data differ in length.")
        if all(isinstance(array, pa.NumericArray) for array in self.arrays):
            self.batch_bytes = NUMERIC_BATCH_BYTES
        elif all(isinstance(array, pa.NumericArray | pa.DictionaryArray) for array in self.arrays):
            self.batch_bytes = CATEGORICAL_BATCH_BYTES

    def iter_stored_tasks(
        self, column_indices: Sequence[int], batch_bytes: int, numeric_indices: Collection[int] = ()
    ) -> Iterator[ReadTask]:
        names = [self.columns[index] for index in column_indices]
        arrays = [self.arrays[index] for index in column_indices]
        row_count = len(arrays[0])
        text_bytes = sum(array.nbytes for array in arrays if not isinstance(array, pa.NumericArray))
        min_batch_count = text_bytes // (4 * batch_bytes) + 1
        if text_bytes > MIN_PARALLEL_TEXT_BYTES:
            min_batch_count = max(min_batch_count, PARALLEL_TEXT_BATCH_COUNT)
        stride = min(get_batch_row_count(batch_bytes, len(arrays)), 1 + row_count // min_batch_count)
        for start in range(0, row_count, stride):
            slices = arrays if stride >= row_count else [array[start : start + stride] for array in arrays]
            yield partial(build_typed_batch, "the data", names, slices, start)

    def to_arrow_table(self) -> pa.Table:
        """Return the columns as an Arrow table, without a copy."""
        return pa.Table.from_arrays(self.arrays, self.columns)

    def copy_schema(self) -> "InMemoryTable":
        """Return a table with the same names and types, and no rows."""
        empty_arrays = [pa.nulls(0, array.type) for array in self.arrays]
        return InMemoryTable(self.columns, empty_arrays, has_header=self.has_header)


def open_frame(data: Any, model_column_count: int | None = None, ignored: Collection[str] = ()) -> InMemoryTable:
    """Open a data frame, a mapping of columns, a list of records or an array.

    ``model_column_count``, the number of a model's input columns, decides whether one-dimensional ``data`` is a row or
    a column. An Arrow struct becomes a column for each of its fields, unless its name is in ``ignored``.
    """
    if hasattr(data, "divisions") and hasattr(data, "dask"):
        raise DataError(f"A Dask DataFrame needs {format_option('cluster')}. Without one, pass data.compute().")
    is_pandas = hasattr(data, "iloc")
    if is_pandas and data.ndim == 1 and len(data) and model_column_count and isinstance(data.index[0], str):
        data = data.to_dict()  # one row, indexed by column name
    if isinstance(data, Mapping):
        return InMemoryTable(list(data), [[value] if np.ndim(value) == 0 else value for value in data.values()])
    if isinstance(data, list | tuple) and data and all(isinstance(record, Mapping) for record in data):
        names = list(dict.fromkeys(name for record in data for name in record))
        return InMemoryTable(names, [[record.get(name) for record in data] for name in names])
    if is_pandas and data.ndim == 2:
        return _open_pandas_frame(data)
    if hasattr(data, "schema") or is_arrow_stream(data):
        return _open_arrow_frame(data, ignored)
    return _open_array(data, model_column_count)


def _open_pandas_frame(frame: Any) -> InMemoryTable:
    """Open a pandas DataFrame, without its index."""
    if len(frame) < MAX_COPIED_ROW_COUNT and set(frame.dtypes.tolist()) == {np.dtype(float)}:
        columns = list(frame.to_numpy().T)
    else:
        columns = [column for _, column in frame.items()]
    return InMemoryTable(frame.columns.tolist(), columns)


def _open_arrow_frame(frame: Any, ignored: Collection[str]) -> InMemoryTable:
    """Open an object that converts to an Arrow table, and flatten the structs that are not ``ignored``."""
    table = _collect_arrow_table(frame)
    leaves = list_leaf_columns(table.schema, ignored)
    root_indices = [table.schema.get_all_field_indices(leaf.root)[0] for leaf in leaves]
    columns = [leaf.extract_values(table.column(index)) for leaf, index in zip(leaves, root_indices, strict=True)]
    return InMemoryTable([leaf.name for leaf in leaves], columns)


def _collect_arrow_table(frame: Any) -> pa.Table:
    """Load an Arrow dataset, a lazy frame or an Arrow stream into memory."""
    if is_arrow_dataset(frame):
        return frame.to_table()
    try:
        return pa.table(frame.collect() if hasattr(type(frame), "collect") else frame)
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise DataError(f"Cannot read the {type(frame).__name__} as an Arrow table: {error}") from None


def _open_array(data: Any, model_column_count: int | None) -> InMemoryTable:
    """Open an array-like. Unless it is a structured array, its columns are named ``x0``, ``x1`` and so on."""
    array = data.toarray() if hasattr(data, "toarray") else np.asarray(data, None if hasattr(data, "dtype") else object)
    if array.dtype.names:
        return InMemoryTable(array.dtype.names, [array[name] for name in array.dtype.names])
    if array.ndim == 1:
        array = array[:, None] if model_column_count in (None, 1) else array[None, :]
    if array.ndim != 2:
        raise DataError(f"The data must have rows and columns, but its shape is {array.shape}.")
    return InMemoryTable([f"x{index}" for index in range(array.shape[1])], list(array.T), has_header=False)
