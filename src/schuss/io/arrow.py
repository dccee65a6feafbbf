"""Conversions between Arrow and NumPy, and vectorized string operations.

Arrow's conversions (`pa.array`, `pa.scalar`, `to_numpy`) import pandas if it is installed, which takes longer than
reading most files. These functions use the buffers directly.
"""

import importlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from schuss.data.blocks import Array

type StringArray = pa.StringArray
type ArrowColumn = pa.Array | pa.ChunkedArray

DTYPE_BY_TYPE_ID = {pa.from_numpy_dtype(code).id: np.dtype(code) for code in ("?", "f4", "f8", "i4", "i8", "u8")}


class _LazyComputeModule:
    """`pyarrow.compute`, imported on first use: the import takes longer than a fit to a small numeric file."""

    def __getattr__(self, name: str) -> Any:
        function = getattr(importlib.import_module("pyarrow.compute"), name)
        setattr(self, name, function)
        return function


pc = _LazyComputeModule()


def to_numpy(array: pa.Array, fill_value: float = 0) -> Array:
    """Convert a numeric or boolean array. Nulls become ``fill_value`` or False; numbers without nulls are a view."""
    dtype = DTYPE_BY_TYPE_ID[array.type.id]
    validity, data = array.buffers()
    if dtype.kind == "b":
        values = _unpack_bitmap(data, array)
        return values & _unpack_bitmap(validity, array) if array.null_count else values
    values = np.frombuffer(data or b"", dtype, len(array), array.offset * dtype.itemsize)
    return np.where(_unpack_bitmap(validity, array), values, fill_value) if array.null_count else values


def _unpack_bitmap(bitmap: pa.Buffer, array: pa.Array) -> Array:
    """Return the bits of one of the buffers of ``array`` as a boolean mask of shape ``(len(array),)``."""
    byte_offset, bit_offset = divmod(array.offset, 8)
    packed = np.frombuffer(bitmap or b"", np.uint8)[byte_offset:]
    return np.unpackbits(packed, count=bit_offset + len(array), bitorder="little").view(bool)[bit_offset:]


def from_numpy(values: Array) -> pa.Array:
    """Convert a one-dimensional numeric or boolean array. Contiguous numbers are not copied."""
    data = np.packbits(values, bitorder="little") if values.dtype == bool else np.ascontiguousarray(values)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(data)])


def to_string_array(texts: Iterable[str]) -> StringArray:
    """Convert Python strings. A lone surrogate becomes ``?``."""
    encoded = [text.encode(errors="replace") for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.StringArray.from_buffers(len(encoded), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded)))


def combine_chunks(column: ArrowColumn) -> pa.Array:
    """Return ``column`` as one contiguous array."""
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def get_offsets(texts: StringArray) -> Array:
    """Return the byte offset of each string in the data buffer, and the end of the last."""
    return np.frombuffer(texts.buffers()[1], np.int32, len(texts) + 1, 4 * texts.offset)


def get_data_bytes(texts: StringArray) -> bytes:
    """Return a copy of the data buffer. For a slice, it also holds the strings outside the slice."""
    return bytes(texts.buffers()[2] or b"")


def contains_text(texts: StringArray, substring: str) -> bool:
    """Return whether the concatenated ``texts`` contain ``substring``. This is far faster than a search of each."""
    if len(texts) == 0:
        return False
    offsets = get_offsets(texts)
    data = memoryview(texts.buffers()[2] or b"")
    return substring.encode() in bytes(data[offsets[0] : offsets[-1]])


def translate_bytes(texts: StringArray, translation_table: bytes) -> StringArray:
    """Apply `bytes.translate` to each string."""
    validity, offsets, _ = texts.buffers()
    data = pa.py_buffer(get_data_bytes(texts).translate(translation_table))
    return pa.StringArray.from_buffers(len(texts), offsets, data, validity, offset=texts.offset)


def count_spaces(texts: StringArray) -> Array:
    """Return the number of spaces in each string. Arrow's ``count_substring`` takes four times as long."""
    data = np.frombuffer(texts.buffers()[2] or b"", np.uint8)
    space_offsets = np.flatnonzero(data == ord(" "))
    return np.diff(space_offsets.searchsorted(get_offsets(texts)))


def match_regex(texts: StringArray, pattern: str) -> Array:
    """Return a mask of the strings that contain a match of the RE2 ``pattern``."""
    return to_numpy(pc.match_substring_regex(texts, pattern))


def extract_groups(texts: StringArray, pattern: str) -> list[StringArray]:
    """Return an array for each named group of the RE2 ``pattern``. A group that does not participate is empty."""
    return list(pc.extract_regex(texts, pattern).flatten())


def find_indices(texts: StringArray, choices: StringArray) -> Array:
    """Return the index of each string in ``choices``, or -1."""
    return to_numpy(pc.index_in(texts, value_set=choices), -1)


def is_nonempty(texts: StringArray) -> Array:
    """Return a mask of the strings that are neither empty nor null."""
    return to_numpy(pc.binary_length(texts)) > 0


def select_masked(array: pa.Array, mask: Array) -> pa.Array:
    """Return the elements of ``array`` where ``mask`` is true."""
    return array.filter(from_numpy(mask))


def set_nulls(array: pa.Array, mask: Array) -> pa.Array:
    """Return a copy of ``array`` with nulls where ``mask`` is true."""
    return pc.if_else(from_numpy(mask), pa.nulls(len(array), array.type), array)


def is_number_type(arrow_type: pa.DataType) -> bool:
    """Return whether ``arrow_type`` is a floating-point, integer or decimal type."""
    return bool(pa.types.is_floating(arrow_type) or pa.types.is_integer(arrow_type) or pa.types.is_decimal(arrow_type))


def release_unused_memory() -> None:
    """Return the memory that Arrow's allocator caches for the calling thread. No other thread can release it."""
    pa.default_memory_pool().release_unused()


EMPTY_STRING = to_string_array([""])[0]
