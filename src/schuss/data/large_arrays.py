"""Compute arrays with an entry for each of millions of features, without temporary arrays of that size."""

import mmap
import sys
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import DTypeLike

from schuss.data.blocks import Array

CHUNK_SIZE = 2**16
"""The values in one chunk, whose temporary arrays stay in the cache."""

MAX_SMALL_SIZE = 2**18
"""Up to this many values, the page faults of a new mapping cost more than its untouched pages save."""


def allocate_zeros(length: int, dtype: DTypeLike = float) -> Array:
    """Return zeros whose pages take no memory until they are written. `numpy.zeros` may clear recycled pages."""
    if length <= MAX_SMALL_SIZE:
        return np.zeros(length, dtype)
    return np.frombuffer(mmap.mmap(-1, length * np.dtype(dtype).itemsize, access=mmap.ACCESS_COPY), dtype)


def iter_chunks(length: int, width: int = 1) -> Iterator[slice]:
    """Yield slices that cover ``range(length)``, for arrays with ``width`` values at each index."""
    step = max(CHUNK_SIZE // width, 1)
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def map_chunks(function: Callable[[slice], Sequence[Array]], length: int, width: int = 1) -> Sequence[Array]:
    """Return the vectors ``function(slice(0, length))``, computed by chunk. Chunks of zeros take no memory.

    >>> map_chunks(lambda chunk: [np.arange(chunk.start, chunk.stop)], 1_000_000)[0].sum().item()
    499999500000
    """
    if length * width <= MAX_SMALL_SIZE:
        return function(slice(0, length))
    results: list[Array] = []
    for chunk in iter_chunks(length, width):
        chunk_results = function(chunk)
        results = results or [allocate_zeros(length, values.dtype) for values in chunk_results]
        for result, values in zip(results, chunk_results, strict=True):
            if values.any():
                result[chunk] = values
    return results


def stack_vectors(vectors: Sequence[Array]) -> Array:
    """Return ``numpy.stack(vectors)`` for vectors of floats. A row of zeros takes no memory."""
    matrix = allocate_zeros(len(vectors) * len(vectors[0])).reshape(len(vectors), len(vectors[0]))
    for row, vector in zip(matrix, vectors, strict=True):
        if vector.any():
            row[:] = vector
    return matrix


def release_free_memory() -> None:
    """Return the memory that the GNU C library's allocator holds for reuse to the system."""
    if sys.platform == "linux":
        import ctypes

        if trim_heap := getattr(ctypes.CDLL(None), "malloc_trim", None):  # musl has none, and retains little
            trim_heap(0)
