"""Write batches of columns to a file, in the format that its extension names: CSV, compressed CSV or Parquet."""

import bz2
import gzip
import lzma
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from schuss.errors import DataError, OptionError
from schuss.io.arrow import combine_chunks, from_numpy, to_string_array
from schuss.io.csv_writer import CodedColumn, OutputColumn, format_csv_header, format_csv_rows

type NamedColumns = Sequence[tuple[str, OutputColumn]]

PARQUET_EXTENSIONS = (".parquet", ".pq")
UNSUPPORTED_EXTENSIONS = (".xlsx", ".json", ".jsonl", ".tsv", ".zip", ".schuss", ".feather", ".arrow")

# Digits compress hardly better at the higher levels, which take several times as long.
COMPRESSORS: dict[str, Callable[[BinaryIO], AbstractContextManager[Any]]] = {
    ".gz": lambda file: gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0),
    ".bz2": lambda file: bz2.BZ2File(file, "wb"),
    ".xz": lambda file: lzma.LZMAFile(file, "wb", preset=1),  # noqa: SIM115
    # Arrow closes the file object that it writes to.
    ".zst": lambda file: pa.CompressedOutputStream(open(file.fileno(), "wb", closefd=False), "zstd"),  # noqa: SIM115
}

ROW_GROUP_BYTES = 2**25
"""Batches are buffered up to this size, since small row groups slow every reader down."""


def is_parquet_path(path: str) -> bool:
    """Return whether `write_table` writes Parquet to ``path``."""
    return Path(path).suffix.lower() in PARQUET_EXTENSIONS


def check_table_path(path: str) -> None:
    """Raise `OptionError` if the extension of ``path`` names a format that `write_table` does not write."""
    extension = Path(path).suffix.lower()
    inner_extension = Path(Path(path).stem).suffix.lower()
    if extension in COMPRESSORS and inner_extension in (*PARQUET_EXTENSIONS, *UNSUPPORTED_EXTENSIONS):
        extension = inner_extension + extension
    elif extension not in UNSUPPORTED_EXTENSIONS:
        return
    compressed = ", ".join(f".csv{suffix}" for suffix in COMPRESSORS)
    raise OptionError(f"Output format {extension!r} is not supported. Use .csv, {compressed} or .parquet.")


def write_table(file: BinaryIO, path: str, batches: Iterable[NamedColumns]) -> int:
    """Write ``batches`` to ``file`` in the format of ``path``, by default CSV, and return the row count."""
    if is_parquet_path(path):
        return _write_parquet(file, batches)
    with COMPRESSORS.get(Path(path).suffix.lower(), nullcontext)(file) as stream:
        return _write_csv(stream, batches, for_terminal=file.isatty())


def _write_csv(file: BinaryIO, batches: Iterable[NamedColumns], for_terminal: bool) -> int:
    """Write nothing, not even the header, until the first batch has been computed."""
    row_count = 0
    for batch_index, batch in enumerate(batches):
        names, columns = zip(*batch, strict=True)
        if batch_index == 0:
            file.write(format_csv_header(names, for_terminal=for_terminal))
        file.write(format_csv_rows(columns, for_terminal=for_terminal))
        row_count += len(columns[0].codes if isinstance(columns[0], CodedColumn) else columns[0])
    return row_count


def _write_parquet(file: BinaryIO, batches: Iterable[NamedColumns]) -> int:
    from pyarrow import parquet

    row_count = 0
    with ExitStack() as stack:
        writer = None
        for table in _generate_row_groups(batches):
            writer = writer or stack.enter_context(parquet.ParquetWriter(file, table.schema))
            writer.write_table(table)
            row_count += table.num_rows
    return row_count


def _generate_row_groups(batches: Iterable[NamedColumns]) -> Iterator[pa.Table]:
    """Yield tables of about `ROW_GROUP_BYTES`, all with the schema of the first batch."""
    schema = None
    pending: list[pa.RecordBatch] = []
    pending_bytes = 0
    for batch in batches:
        arrays = [_convert_to_arrow(column) for _, column in batch]
        schema = schema or _build_schema([name for name, _ in batch], arrays)
        pending.append(pa.RecordBatch.from_arrays(list(map(_cast_losslessly, arrays, schema)), schema=schema))
        pending_bytes += pending[-1].nbytes
        if pending_bytes >= ROW_GROUP_BYTES:
            yield pa.Table.from_batches(pending)
            pending = []
            pending_bytes = 0
    if pending:
        yield pa.Table.from_batches(pending)


def _build_schema(names: list[str], arrays: list[pa.Array]) -> pa.Schema:
    if duplicates := [name for index, name in enumerate(names) if name in names[:index]]:
        raise OptionError(f"The output would have two columns named {duplicates[0]!r}. Leave one out, or write CSV.")
    return pa.schema(zip(names, (array.type for array in arrays), strict=True))


def _convert_to_arrow(column: OutputColumn) -> pa.Array:
    """Return ``column`` as one array. Labels that are numbers or booleans keep that type."""
    if isinstance(column, CodedColumn):
        labels = np.asarray(column.labels)
        values = from_numpy(labels) if labels.dtype.kind in "biuf" else to_string_array(map(str, column.labels))
        return values.take(from_numpy(column.codes))
    return from_numpy(column) if isinstance(column, np.ndarray) else combine_chunks(column)


def _cast_losslessly(array: pa.Array, field: pa.Field) -> pa.Array:
    """Return ``array`` with the type of ``field``, or raise `DataError` if that would change a value."""
    if array.type == field.type:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), field.type)
    with suppress(pa.ArrowException):
        converted = array.cast(field.type)
        if converted.cast(array.type).equals(array):
            return converted
    raise DataError(
        f"The column {field.name!r} holds {field.type} in the first rows and {array.type} in later ones, but a Parquet "
        "column has one type. Write CSV, or predict each file separately."
    )
