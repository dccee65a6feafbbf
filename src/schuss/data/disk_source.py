"""Blocks in one temporary file, which are appended to a few rows at a time and loaded by memory map."""

import mmap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO

import numpy as np

from schuss.data.blocks import Array, Block, flatten_block, unflatten_block


@dataclass
class _Extent:
    """The file range of one array of one block. ``offset`` is in bytes, ``capacity`` and ``length`` in items."""

    offset: int
    dtype: np.dtype[np.generic]
    capacity: int
    length: int = 0


class DiskSource:
    """A `BlockSource` whose blocks are in ``file``, with one extent for each array of `flatten_block`."""

    is_resident = False

    def __init__(self, feature_count: int, file: IO[bytes]) -> None:
        self.feature_count = feature_count
        self.file = file
        self.block_sizes: list[int] = []
        self._extents: list[dict[str, _Extent]] = []
        self._end_offset = 0

    def append_rows(self, index: int | None, rows: Block, capacities: Mapping[str, int]) -> int:
        """Append ``rows`` to block ``index``, or to a new block if it is None or full. Return the index used.

        A new block reserves ``capacities[name]`` items for each array, or as many as ``rows`` needs.
        """
        arrays = flatten_block(rows)
        if index is None or not self._has_capacity(index, arrays):
            index = len(self.block_sizes)
            self.block_sizes.append(0)
            extents = {name: self._allocate_extent(array, capacities[name]) for name, array in arrays.items()}
            self._extents.append(extents)
        for name, extent in self._extents[index].items():
            self.file.seek(extent.offset + extent.length * extent.dtype.itemsize)
            self.file.write(np.ascontiguousarray(arrays[name], extent.dtype).data)
            extent.length += len(arrays[name])
        self.block_sizes[index] += rows.row_count
        return index

    def load_block(self, index: int) -> Block:
        arrays = {name: self._map_extent(extent) for name, extent in self._extents[index].items()}
        return unflatten_block(arrays, self.feature_count)

    def _has_capacity(self, index: int, arrays: Mapping[str, Array]) -> bool:
        """Return whether ``arrays`` can be appended to block ``index``."""
        extents = self._extents[index]
        return all(extent.length + len(arrays[name]) <= extent.capacity for name, extent in extents.items())

    def _allocate_extent(self, array: Array, capacity: int) -> _Extent:
        """Reserve an extent at the end of the file, padded so that the next one can be mapped too."""
        extent = _Extent(self._end_offset, array.dtype, max(capacity, len(array)))
        byte_count = extent.capacity * array.itemsize
        self._end_offset += byte_count + -byte_count % mmap.ALLOCATIONGRANULARITY
        return extent

    def _map_extent(self, extent: _Extent) -> Array:
        """Return the items of ``extent`` as a memory-mapped array."""
        if extent.length == 0:
            return np.empty(0, extent.dtype)
        # A private map is writable, so the kernels compiled for ordinary arrays accept it too.
        byte_count = extent.length * extent.dtype.itemsize
        buffer = mmap.mmap(self.file.fileno(), byte_count, access=mmap.ACCESS_COPY, offset=extent.offset)
        return np.frombuffer(buffer, extent.dtype)
