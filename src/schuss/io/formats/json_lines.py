"""JSON Lines: one object on each line. The keys of nested objects become columns such as ``user.age``."""

import io
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.json

from schuss.errors import DataError
from schuss.io.arrow import ArrowColumn, to_numpy, to_string_array
from schuss.io.formats.frames import build_typed_batch
from schuss.io.parsing.numbers import MAX_EXACT_INTEGER
from schuss.io.table import (
    TYPED_DECIMAL_POINT,
    RawBatch,
    ReadTask,
    Table,
    TableHints,
    check_column_count,
    normalize_name,
)
from schuss.io.text_file import TextChunk, TextFile

SCHEMA_CHUNK_LENGTH = 2**20

type FieldPath = tuple[str, ...]


class _FlatColumns(NamedTuple):
    """The columns of one chunk, by dotted key."""

    columns: dict[str, ArrowColumn]
    row_count: int


class JsonLinesFile(Table):
    """A JSON Lines file. A key may first appear on any line, so opening it takes one pass to find the columns."""

    has_typed_numbers = True

    def __init__(self, file: TextFile, hints: TableHints) -> None:
        types, timestamp_paths = _scan_schema(file)
        super().__init__(file.name, list(types))
        self.file = file
        self.keys = list(types)
        self.types = dict(zip(self.columns, types.values(), strict=True))
        # Arrow converts a timestamp to UTC and discards its offset, unless the field is declared as a string.
        self.explicit_schema = pa.schema(_declare_string_fields(timestamp_paths))
        output_only_keys = set(map(normalize_name, hints.keep_columns)) - set(map(normalize_name, hints.names))
        self.verbatim_keys = {key for key in self.keys if normalize_name(key) in output_only_keys}

    def iter_stored_tasks(
        self, column_indices: Sequence[int], batch_bytes: int, numeric_indices: Collection[int] = ()
    ) -> Iterator[ReadTask]:
        keys = [self.keys[index] for index in column_indices]
        for chunk in self.file.iter_chunks(batch_bytes):
            yield partial(self._read_batch, chunk, keys)

    def _read_batch(self, chunk: TextChunk, keys: list[str]) -> RawBatch:
        """Parse ``chunk`` with Arrow, and with the slower `json` module where Arrow fails or loses digits."""
        table = _parse_with_arrow(self.file, chunk.text, self.explicit_schema)
        if table is None:
            columns, row_count = _parse_as_text(self.file, chunk, self.verbatim_keys)
        else:
            columns, row_count = _flatten_table(table)
            if inexact_keys := [key for key in keys if key in columns and self._loses_digits(key, columns[key])]:
                text_columns = _parse_as_text(self.file, chunk, self.verbatim_keys).columns
                columns.update({key: text_columns[key] for key in inexact_keys})
        selected = [columns[key] if key in columns else pa.nulls(row_count) for key in keys]
        batch = build_typed_batch(self.name, keys, selected, 0)
        return batch._replace(locate_row=partial(self.file.locate_record, chunk.first_line))

    def _loses_digits(self, key: str, column: pa.ChunkedArray) -> bool:
        """Return whether ``column`` has floats that must be copied verbatim, or that exceed `MAX_EXACT_INTEGER`."""
        if not pa.types.is_floating(column.type):
            return False
        if key in self.verbatim_keys:
            return True
        return any((np.abs(to_numpy(chunk)) >= MAX_EXACT_INTEGER).any() for chunk in column.chunks)


def _scan_schema(file: TextFile) -> tuple[dict[str, pa.DataType], set[FieldPath]]:
    """Return the first non-null type of each key, and the paths of the fields that Arrow infers as timestamps."""
    types: dict[str, pa.DataType] = {}
    timestamp_paths: set[FieldPath] = set()
    for chunk in file.iter_chunks(SCHEMA_CHUNK_LENGTH):
        table = _parse_with_arrow(file, chunk.text)
        if table is None:
            columns = _parse_as_text(file, chunk).columns
        else:
            columns = _flatten_table(table).columns
            timestamp_paths.update(_find_timestamp_paths(table.schema))
        for key, column in columns.items():
            if types.get(key, pa.null()) == pa.null():
                types[key] = pa.string() if pa.types.is_timestamp(column.type) else column.type
        check_column_count(file.name, len(types))
    return types, timestamp_paths


def _parse_with_arrow(file: TextFile, text: str, explicit_schema: pa.Schema | None = None) -> pa.Table | None:
    """Return ``text`` as a table, or None if a line is invalid or a column has mixed types."""
    # Reject very wide rows before Arrow allocates them. The count is halved, since strings can contain the pattern.
    mean_key_count = text.count('":') // (text.count("\n") + 1)
    check_column_count(f"A line of {file.name}", mean_key_count // 2)
    data = text.encode()
    with suppress(pa.ArrowException):
        return pyarrow.json.read_json(
            pa.py_buffer(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(explicit_schema),
        )
    return None


def _flatten_table(table: pa.Table) -> _FlatColumns:
    """Replace each struct, at any depth, by its fields."""
    row_count = table.num_rows
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return _FlatColumns(dict(zip(table.column_names, table.columns, strict=True)), row_count)


def _find_timestamp_paths(fields: Iterable[pa.Field]) -> Iterator[FieldPath]:
    """Yield the path of each timestamp field, at any depth."""
    for field in fields:
        if pa.types.is_timestamp(field.type):
            yield (field.name,)
        elif pa.types.is_struct(field.type):
            yield from ((field.name, *path) for path in _find_timestamp_paths(field.type))


def _declare_string_fields(paths: Collection[FieldPath]) -> list[pa.Field]:
    """Return the fields of a schema that has a string at each of ``paths``."""
    fields = []
    for name in sorted({path[0] for path in paths}):
        children = _declare_string_fields([path[1:] for path in paths if path[0] == name and path[1:]])
        fields.append(pa.field(name, pa.struct(children) if children else pa.string()))
    return fields


class _FloatLiteral(float):
    """A float that retains the ``text`` from which it was parsed."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


def _parse_as_text(file: TextFile, chunk: TextChunk, verbatim_keys: Collection[str] = ()) -> _FlatColumns:
    """Parse ``chunk`` into string columns. Numbers under ``verbatim_keys`` retain their original text."""
    decoder = json.JSONDecoder(parse_float=_FloatLiteral if verbatim_keys else None)
    records = []
    for line_number, line in enumerate(io.StringIO(chunk.text, newline=""), chunk.first_line):
        if not line.strip():
            continue
        try:
            records.append(dict(_flatten_record(decoder.decode(line))))
        except (ValueError, AttributeError, RecursionError):
            raise DataError(
                f"JSON Lines has one whole object on each line, but line {line_number} of {file.name} is {line[:60]!r}."
            ) from None
    keys = dict.fromkeys(key for record in records for key in record)
    check_column_count(file.name, len(keys))
    columns = {
        key: to_string_array(_format_value(record.get(key), key in verbatim_keys) for record in records) for key in keys
    }
    return _FlatColumns(columns, len(records))


def _format_value(value: object, is_verbatim: bool) -> str:
    """Format a JSON value as a cell. Null becomes an empty string."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, float):
        text = value.text if is_verbatim and isinstance(value, _FloatLiteral) else json.dumps(value)
        return text.replace(".", TYPED_DECIMAL_POINT)
    return json.dumps(value)


def _flatten_record(record: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield the dotted key and the value of each leaf of ``record``."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flatten_record(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
