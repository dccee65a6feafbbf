"""Deliver shuffled rows to the epoch kernel in chunks, hiding the latency of their cache misses.

A shuffled epoch over data larger than the cache mostly waits on memory. The kernel prefetches rows some distance ahead,
and their targets are gathered into epoch order beforehand.

The steps are sequential, but a second core doubles the memory requests in flight. If a background thread is available,
it copies upcoming chunks into a ring buffer, and skips those that it could not finish in time. The kernel never waits
for it, and a copy holds the same values as the data, so results are bitwise independent of the timing. The ring saves
20% to 35% on four of the six inputs of the ``epoch`` benchmark.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from schuss.backends.cpu.compilation import lazy_kernel, register_inline
from schuss.backends.cpu.epochs.arguments import Chunk
from schuss.backends.cpu.intrinsics import load_acquire, store_release
from schuss.backends.cpu.loss_kernels import TargetVectors
from schuss.backends.cpu.row_access import KernelMatrix, as_readonly, copy_row
from schuss.backends.cpu.tiles import prefetch_position
from schuss.data.blocks import Array
from schuss.parallel import Submit, run_in_background

PREFETCH_BYTES_IN_FLIGHT = 2400
MAX_PREFETCH_DISTANCE = 16
"""Bounds on how far ahead to prefetch, in bytes and in rows. Memory drops the requests that it has no capacity for."""

MAX_SHORT_ROW_BYTES = 266
"""Rows up to this size arrive from the ring in time without a prefetch."""

SLOT_COUNT = 8

MIN_LOOKAHEAD = 3
"""Chunks by which a copy must precede the kernel, which consumes a copied chunk faster than one is copied."""

FULL_RING_SLEEP_SECONDS = 1e-4
"""About the time in which the kernel consumes one chunk."""

FINISHED = 2**62
"""A chunk index past the end of any run."""


class Ring(NamedTuple):
    """`SLOT_COUNT` slots, each for a copy of one chunk. Chunk ``c`` uses slot ``c % SLOT_COUNT``."""

    X: KernelMatrix
    slot_rows: Array
    """(slots, chunk_size + 1): each slot's row indices in ``X``. The extra row absorbs a sparse slot's free space."""
    slot_chunks: Array
    """(SLOT_COUNT,): the chunk that each slot holds, or -1. Only the background thread writes it during a run."""
    current_chunk: Array
    """(1,): the chunk that the kernel has reached. Only the kernel's thread writes it."""
    prefetch_distance: int


class ChunkSource(NamedTuple):
    """The rows of a run of epochs, from which the kernel takes chunks of ``chunk_size`` rows."""

    X: KernelMatrix
    order: Array
    """(epoch_count, row_count): each epoch's row indices. Unshuffled epochs share a single row."""
    chunk_size: int
    prefetch_distance: int
    targets: TargetVectors
    """Indexed like ``order.ravel()`` if ``prefetch_distance`` is positive, and otherwise like the rows of ``X``."""
    chunk_positions: Array
    """The integers from 0 to ``chunk_size``, if ``prefetch_distance`` is positive."""
    ring: Ring


@register_inline
def count_chunks_per_epoch(source: ChunkSource) -> int:
    """Return the number of chunks in an epoch. The last may be short."""
    row_count: int = source.order.shape[1]
    return -(-row_count // source.chunk_size)


@register_inline
def get_chunk(source: ChunkSource, chunk_index: int) -> Chunk:
    """Return the chunk at ``chunk_index``, from the ring if it has been copied. This frees earlier chunks' slots."""
    epoch_size = source.order.shape[1]
    chunks_per_epoch = count_chunks_per_epoch(source)
    epoch = chunk_index // chunks_per_epoch
    start = chunk_index % chunks_per_epoch * source.chunk_size
    row_count = min(source.chunk_size, epoch_size - start)
    rows = source.order[epoch % len(source.order), start:]
    if not source.prefetch_distance:
        return Chunk(source.X, rows, source.targets, rows[:row_count], source.prefetch_distance)

    first = epoch * epoch_size + start
    target, weight, offset = source.targets
    targets = TargetVectors(target[first:], weight[first:], offset[first:])
    target_indices = source.chunk_positions[:row_count]
    ring = source.ring
    slot = chunk_index % SLOT_COUNT
    store_release(ring.current_chunk, 0, chunk_index)
    if load_acquire(ring.slot_chunks, slot) == chunk_index:
        return Chunk(ring.X, ring.slot_rows[slot, :row_count], targets, target_indices, ring.prefetch_distance)
    return Chunk(source.X, rows, targets, target_indices, source.prefetch_distance)


@lazy_kernel
def _fill_ring_kernel(source: ChunkSource, storage: KernelMatrix, chunk_index: int) -> int:
    """Copy chunks from ``chunk_index`` on into ``storage``, the writable view of the ring's matrix.

    Return the first chunk for which no slot is free, or `FINISHED`.
    """
    ring = source.ring
    chunks_per_epoch = count_chunks_per_epoch(source)
    while True:
        current_chunk = load_acquire(ring.current_chunk, 0)
        chunk_index = max(chunk_index, current_chunk + MIN_LOOKAHEAD)
        if chunk_index >= chunks_per_epoch * len(source.order):
            return FINISHED
        if chunk_index - current_chunk >= SLOT_COUNT:
            return chunk_index
        rows = source.order[chunk_index // chunks_per_epoch, chunk_index % chunks_per_epoch * source.chunk_size :]
        slot = chunk_index % SLOT_COUNT
        slot_start = ring.slot_rows[slot, 0]
        slot_stop = slot_start + source.chunk_size + 1
        is_complete = True
        for i in range(min(source.chunk_size, len(rows))):
            prefetch_position(source.X, rows, i + source.prefetch_distance)
            is_complete = is_complete and copy_row(source.X, rows[i], storage, slot_start + i, slot_stop)
        if is_complete:
            store_release(ring.slot_chunks, slot, chunk_index)
        chunk_index += 1


@lazy_kernel
def _gather_kernel(vector: Array, indices: Array, out: Array) -> None:
    """Set ``out[i] = vector[indices[i]]``. `numpy.take` would first copy ``indices`` to 64 bits."""
    for i in range(len(indices)):
        out[i] = vector[indices[i]]


def _allocate_ring_storage(X: KernelMatrix, chunk_size: int) -> KernelMatrix:
    """Return a matrix like ``X`` with ``chunk_size + 1`` rows a slot. A sparse slot fits twice the mean entry count."""
    row_count = SLOT_COUNT * (chunk_size + 1)
    if not isinstance(X, tuple):
        return np.empty((row_count, X.shape[1]), X.dtype)
    data, indices, indptr = X
    slot_entry_count = 2 * chunk_size * int(indptr[-1] - indptr[0]) // (len(indptr) - 1)
    slot_starts = np.arange(row_count + 1) // (chunk_size + 1) * slot_entry_count
    entry_count = SLOT_COUNT * slot_entry_count
    return np.empty(entry_count, data.dtype), np.empty(entry_count, indices.dtype), slot_starts.astype(indptr.dtype)


def _view_readonly(X: KernelMatrix) -> KernelMatrix:
    """Return a view of ``X`` that has the same Numba type as the data."""
    if not isinstance(X, tuple):
        return as_readonly(X)
    data, indices, indptr = X
    return as_readonly(data), as_readonly(indices), as_readonly(indptr)


class ChunkLoader:
    """Builds each run's `ChunkSource` for one block, and reuses its buffers between runs.

    Parameters
    ----------
    targets
        Indexed like the rows of ``X``. With prefetching, they may have any numeric dtype.
    prefetched_row_bytes
        The mean size of a row, or 0 for no prefetching.
    submit
        Runs a function on the background thread, or None for no ring. It requires prefetching.
    """

    def __init__(
        self,
        X: KernelMatrix,
        layout: str,
        targets: TargetVectors,
        chunk_size: int,
        prefetched_row_bytes: float,
        submit: Submit | None,
    ) -> None:
        self._X = X
        self._layout = layout
        self._targets = targets
        self._chunk_size = chunk_size
        self._submit = submit
        self._prefetch_distance = 0
        if prefetched_row_bytes:
            distance = PREFETCH_BYTES_IN_FLIGHT / prefetched_row_bytes + 1
            self._prefetch_distance = int(min(distance, MAX_PREFETCH_DISTANCE))
        self._chunk_positions = np.arange(chunk_size if prefetched_row_bytes else 0, dtype=np.uint32)
        self._gathered_targets: TargetVectors | None = None
        # Without a background thread, the ring has no slots and its matrix only has to be of the right type.
        self._ring_storage = _allocate_ring_storage(X, chunk_size) if submit else X
        slot_row_count = SLOT_COUNT * (chunk_size + 1) if submit else 0
        self._ring = Ring(
            X=_view_readonly(self._ring_storage) if submit else X,
            slot_rows=np.arange(slot_row_count, dtype=np.uint32).reshape(-1, chunk_size + 1),
            slot_chunks=np.empty(SLOT_COUNT, np.int64),
            current_chunk=np.empty(1, np.int64),
            prefetch_distance=self._prefetch_distance if prefetched_row_bytes > MAX_SHORT_ROW_BYTES else 0,
        )

    @contextlib.contextmanager
    def open_source(self, order: Array) -> Iterator[ChunkSource]:
        """Yield the source of the epochs in ``order``. The background thread fills the ring until the block exits."""
        ring = self._ring
        ring.slot_chunks.fill(-1)
        ring.current_chunk.fill(-1)
        targets = self._gather_targets(order.ravel()) if self._prefetch_distance else self._targets
        source = ChunkSource(
            self._X, order, self._chunk_size, self._prefetch_distance, targets, self._chunk_positions, ring
        )
        if self._submit is None:
            yield source
            return
        with run_in_background(self._submit, self._fill_ring, source):
            try:
                yield source
            finally:
                ring.current_chunk[0] = FINISHED

    def _fill_ring(self, source: ChunkSource) -> None:
        """Copy chunks until the run ends, and sleep whenever the ring is full."""
        fill_ring = _fill_ring_kernel(self._layout)
        chunk_index = 0
        while (chunk_index := fill_ring(source, self._ring_storage, chunk_index)) != FINISHED:
            time.sleep(FULL_RING_SLEEP_SECONDS)

    def _gather_targets(self, rows: Array) -> TargetVectors:
        """Return the targets in the order of ``rows``. In a pass of their own, the rows do not evict them."""
        if self._gathered_targets is None or len(self._gathered_targets.target) < len(rows):
            buffers = (np.empty(len(rows) if len(vector) else 0) for vector in self._targets)
            self._gathered_targets = TargetVectors._make(buffers)
        for vector, out in zip(self._targets, self._gathered_targets, strict=True):
            if len(vector):
                _gather_kernel(vector.dtype.char)(vector, rows, out)
        return TargetVectors._make(map(as_readonly, self._gathered_targets))
