"""Serve blocks on the GPU: in place if they are already there, copied once, or streamed within a memory budget."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import cupy
import numpy as np

from schuss.data.blocks import Array, Block, BlockSource, Csr, Matrix, check_finite
from schuss.data.device import get_device
from schuss.errors import DataError, ResourceError, format_option
from schuss.options import Settings, parse_bytes

FREE_MEMORY_FRACTION = 0.8
BLOCKS_IN_BUDGET = 8
"""Four threads each hold a streamed block and its workspace; the rest of the budget is for the Hessian's samples."""

STRIPE_COUNT = 64
"""A streamed block that is to be shuffled consists of this many separate row ranges, since the rows may be sorted."""


def _estimate_bytes(block: Block, output_count: int) -> int:
    """Return the approximate size of a block and its workspace on the device."""
    X = block.X
    itemsize = X.data.itemsize + X.indices.itemsize if isinstance(X, Csr) else X.itemsize
    return block.entry_count * itemsize + block.row_count * 8 * (12 + 7 * output_count)


def _concatenate_on_device(chunks: Sequence[Array]) -> Array:
    """Concatenate host arrays into a device array, with no intermediate copy on the host."""
    out = cupy.empty((sum(map(len, chunks)), *chunks[0].shape[1:]), chunks[0].dtype)
    start = 0
    for chunk in chunks:
        out[start : start + len(chunk)].set(chunk)
        start += len(chunk)
    return out  # type: ignore[no-any-return]


def _concatenate_matrices(chunks: Sequence[Any]) -> Matrix:
    if not isinstance(chunks[0], Csr):
        return _concatenate_on_device(chunks)
    data = []
    indices = []
    indptr = [np.zeros(1, chunks[0].indptr.dtype)]
    entry_count = 0
    for X in chunks:
        entries = slice(int(X.indptr[0]), int(X.indptr[-1]))
        data.append(X.data[entries])
        indices.append(X.indices[entries])
        indptr.append(X.indptr[1:] + (entry_count - entries.start))
        entry_count += entries.stop - entries.start
    data_array, index_array, indptr_array = map(_concatenate_on_device, (data, indices, indptr))
    return Csr(data_array, index_array, indptr_array, chunks[0].column_count)


class DeviceSource:
    """Another source's rows on the current device, within ``memory_budget`` bytes."""

    def __init__(self, source: BlockSource, settings: Settings, output_count: int) -> None:
        self.source = source
        self.feature_count = source.feature_count
        self.block_sizes = source.block_sizes
        self.is_resident = source.is_resident
        self.device = cupy.cuda.Device()
        self.stream = cupy.cuda.Stream(non_blocking=True)
        self.boundaries: list[int] | None = None
        self.memory_budget = 0
        if source.is_resident and get_device(source.load_block(0).X):
            return
        cupy.get_default_memory_pool().free_all_blocks()
        available_bytes = FREE_MEMORY_FRACTION * self.device.mem_info[0]
        self.memory_budget = int(min(available_bytes, parse_bytes(settings.memory) or available_bytes))
        if source.is_resident:
            required_bytes = _estimate_bytes(source.load_block(0), output_count)
            if required_bytes > self.memory_budget:
                self._split_into_blocks(required_bytes, STRIPE_COUNT if settings.shuffle else 1)

    def _split_into_blocks(self, required_bytes: int, max_stripe_count: int) -> None:
        """Divide the source's only block into row ranges, which are assigned to the streamed blocks in turn."""
        row_count = self.source.block_sizes[0]
        block_count = min(row_count, math.ceil(required_bytes * BLOCKS_IN_BUDGET / self.memory_budget))
        stripe_count = min(max_stripe_count, row_count // block_count)
        self.boundaries = np.linspace(0, row_count, block_count * stripe_count + 1).round().astype(int).tolist()
        self.block_sizes = np.diff(self.boundaries).reshape(stripe_count, block_count).sum(axis=0).tolist()
        self.is_resident = False

    def load_block(self, index: int) -> Block:
        self.device.use()  # the current device is a property of each thread
        if self.boundaries is None:
            chunks = [self.source.load_block(index)]
        else:
            row_ranges = list(itertools.pairwise(self.boundaries))[index :: len(self.block_sizes)]
            chunks = [self.source.load_block(0).slice_rows(*row_range) for row_range in row_ranges]
        vectors = [[getattr(chunk, name) for chunk in chunks] for name in ("target", "weight", "offset")]
        if get_device(chunks[0].X):
            return Block(chunks[0].X, *(None if vector is None else cupy.asarray(vector) for (vector,) in vectors))
        # The copy has its own stream, so that it overlaps other threads' kernels. It bypasses CuPy's memory pool, so
        # that the memory is released with the block.
        with self.stream, cupy.cuda.using_allocator(None):
            X = _concatenate_matrices([chunk.X for chunk in chunks])
            block = Block(X, *(None if parts[0] is None else _concatenate_on_device(parts) for parts in vectors))
            self.stream.synchronize()
        return block


@contextlib.contextmanager
def open_device_source(source: BlockSource, settings: Settings, output_count: int) -> Iterator[DeviceSource]:
    """Serve a source on the device that holds it, or else on the current device."""
    with (source.is_resident and get_device(source.load_block(0).X)) or cupy.cuda.Device():
        device_source = DeviceSource(source, settings, output_count)
        try:
            yield device_source
        except DataError:
            if device_source.boundaries is not None:
                check_finite(source.load_block(0))  # reports the row's index in the user's array
            raise
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise ResourceError(
                f"The GPU ran out of memory ({error}). Pass host data, with a lower {format_option('memory')}."
            ) from None
