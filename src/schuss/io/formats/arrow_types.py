"""Decode Arrow types to flat columns: structs, UUIDs, pandas periods and other extension types."""

import json
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from schuss.io.arrow import ArrowColumn, StringArray, combine_chunks, pc, to_numpy, to_string_array
from schuss.io.table import normalize_name

UUID_EXTENSION = "arrow.uuid"
PERIOD_EXTENSION = "pandas.period"
PERIOD_UNITS = {"Y": "Y", "A": "Y", "M": "M", "D": "D", "h": "h", "H": "h", "min": "m", "T": "m", "s": "s", "S": "s"}
WEEKDAYS = "SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"


class LeafColumn(NamedTuple):
    """A column of scalars: the top-level column ``root``, or the struct field at ``indices`` within it."""

    name: str
    root: str
    indices: tuple[int, ...]
    type: pa.DataType  # after decoding
    extension: str = ""
    extension_metadata: bytes = b""

    def extract_values(self, column: ArrowColumn) -> ArrowColumn:
        """Return this leaf's decoded values, given its top-level ``column``."""
        if not (self.indices or self.extension):
            return column
        column = combine_chunks(column)
        for index in self.indices:
            column = column.flatten()[index]
        column = getattr(column, "storage", column)
        if self.extension == UUID_EXTENSION:
            return _format_uuids(column)
        if self.extension == PERIOD_EXTENSION:
            return _format_periods(column, json.loads(self.extension_metadata)["freq"])
        return column


def list_leaf_columns(
    schema: pa.Schema, ignored: Collection[str] = (), *, decode_periods: bool = True
) -> list[LeafColumn]:
    """Return the columns of ``schema``, with each struct that is not ``ignored`` replaced by its fields."""
    ignored_keys = set(map(normalize_name, ignored))

    def visit_field(field: pa.Field, name: str, root: str, indices: tuple[int, ...]) -> Iterator[LeafColumn]:
        extension, metadata = _get_extension(field)
        storage_type = getattr(field.type, "storage_type", field.type)
        if pa.types.is_struct(field.type) and normalize_name(name) not in ignored_keys:
            for index, child in enumerate(field.type):
                yield from visit_field(child, f"{name}.{child.name}", root, (*indices, index))
        elif extension == UUID_EXTENSION or (extension == PERIOD_EXTENSION and decode_periods):
            yield LeafColumn(name, root, indices, pa.string(), extension, metadata)
        else:
            yield LeafColumn(name, root, indices, storage_type, "other" if extension else "")

    return [leaf for field in schema for leaf in visit_field(field, field.name, field.name, ())]


def _get_extension(field: pa.Field) -> tuple[str, bytes]:
    """Return the name and metadata of a field's extension type, whether or not that type is registered."""
    if isinstance(field.type, pa.ExtensionType):
        return field.type.extension_name, field.type.__arrow_ext_serialize__()
    if isinstance(field.type, pa.BaseExtensionType):
        return field.type.extension_name, b""
    metadata = field.metadata or {}
    return metadata.get(b"ARROW:extension:name", b"").decode(), metadata.get(b"ARROW:extension:metadata", b"")


def _format_uuids(column: pa.Array) -> StringArray:
    """Return 16-byte values in the canonical form of a UUID."""
    count = column.offset + len(column)
    validity, values = column.buffers()
    digits = np.frombuffer(memoryview(values or b"")[: 16 * count].hex().encode(), np.uint8).reshape(count, 32)
    characters = np.insert(digits, [8, 12, 16, 20], ord("-"), axis=1)
    buffers = [validity, pa.py_buffer(characters.tobytes())]
    return pa.Array.from_buffers(pa.binary(36), len(column), buffers, offset=column.offset).cast(pa.string())


def _format_periods(ordinals: pa.Array, frequency: str) -> StringArray:
    """Format pandas periods, which are stored as ``ordinals`` since 1970, as pandas does."""
    unit, _, anchor = frequency.lstrip("0123456789").partition("-")
    distinct = pc.dictionary_encode(ordinals)
    values = to_numpy(distinct.dictionary)
    if unit == "Q":
        texts = [f"{1970 + value // 4}Q{value % 4 + 1}" for value in values.tolist()]
    elif unit == "W":
        ends = (7 * values + WEEKDAYS.index(anchor or "SUN") - 4).astype("datetime64[D]")
        texts = [f"{end - np.timedelta64(6, 'D')}/{end}" for end in ends]
    elif unit in PERIOD_UNITS:
        starts = values.astype(f"datetime64[{PERIOD_UNITS[unit]}]")
        texts = [str(start).replace("T", " ") + ":00" * (PERIOD_UNITS[unit] == "h") for start in starts]
    else:
        texts = list(map(str, values))
    return to_string_array(texts).take(distinct.indices)
