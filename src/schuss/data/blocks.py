"""Blocks of the design matrix, and the sources that serve them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from schuss.errors import DataError

Array = NDArray[Any]

MIN_SCIPY_ENTRY_COUNT = 2**20
"""SciPy copies sparse rows three times as fast as NumPy, which repays its import above this number of entries."""

FINITE_CHECK_CHUNK_SIZE = 2**20


class Csr(NamedTuple):
    """A compressed sparse row matrix without duplicate entries.

    Row ``i`` is ``data[indptr[i]:indptr[i + 1]]``. ``indptr`` need not start at 0, so a range of rows is a view.
    """

    data: Array
    indices: Array
    indptr: Array
    column_count: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.indptr) - 1, self.column_count

    @property
    def entry_range(self) -> slice:
        """The part of ``data`` and ``indices`` that belongs to these rows."""
        return slice(int(self.indptr[0]), int(self.indptr[-1]))

    def take_rows(self, row_indices: Array) -> "Csr":
        """Return a copy of the rows at ``row_indices``, which must be on the same device as the matrix."""
        starts = self.indptr[row_indices]
        lengths = self.indptr[row_indices + 1] - starts
        indptr = np.zeros(len(row_indices) + 1, starts.dtype, like=starts)
        indptr[1:] = lengths.cumsum()
        if isinstance(starts, np.ndarray) and indptr[-1] > MIN_SCIPY_ENTRY_COUNT:
            from scipy.sparse import csr_array

            entries = self.entry_range
            arrays = self.data[entries], self.indices[entries], self.indptr - entries.start
            selected = csr_array(arrays, shape=self.shape)[row_indices]
            indices = selected.indices.astype(self.indices.dtype, copy=False)
            return Csr(selected.data, indices, indptr, self.column_count)
        entry_indices = np.repeat((starts - indptr[:-1]).astype(np.intp), lengths)
        entry_indices += np.arange(int(indptr[-1]), like=starts)
        return Csr(self.data.take(entry_indices), self.indices.take(entry_indices), indptr, self.column_count)


Matrix = Array | Csr


@dataclass(frozen=True, eq=False, repr=False)
class Block:
    """Consecutive rows of the design matrix, in the user's units. The arrays are read-only by convention.

    ``X`` holds float32 or float64, C-ordered or as `Csr`. The vectors are float64. ``target`` is a number or a class
    index. ``weight`` is positive, and ``offset`` includes the logarithm of any exposure. ``groups`` is the
    exception: a uint64 key for each row, which stays on the host.
    """

    X: Matrix
    target: Array | None = None
    weight: Array | None = None
    offset: Array | None = None
    groups: Array | None = None

    @property
    def row_count(self) -> int:
        return int(self.X.shape[0])

    @property
    def entry_count(self) -> int:
        """The number of stored values of ``X``."""
        return int(self.X.indptr[-1] - self.X.indptr[0]) if isinstance(self.X, Csr) else int(self.X.size)

    def slice_rows(self, start: int, stop: int) -> "Block":
        """Return a view of the rows from ``start`` up to ``stop``."""
        X = self.X._replace(indptr=self.X.indptr[start : stop + 1]) if isinstance(self.X, Csr) else self.X[start:stop]
        return self._build_subset(X, slice(start, stop))

    def take_rows(self, row_indices: Array) -> "Block":
        """Return a copy of the rows at ``row_indices``."""
        X = self.X.take_rows(row_indices) if isinstance(self.X, Csr) else self.X.take(row_indices, axis=0)
        return self._build_subset(X, row_indices)

    def _build_subset(self, X: Matrix, rows: Array | slice) -> "Block":
        """Return a block of ``X`` and the ``rows`` of each vector."""
        vectors = (self.target, self.weight, self.offset, self.groups)
        return Block(X, *(None if vector is None else vector[rows] for vector in vectors))


def flatten_block(block: Block) -> dict[str, Array]:
    """Return the block as named 1-D arrays. Row lengths replace ``indptr``, so that arrays can be concatenated."""
    vectors = {"target": block.target, "weight": block.weight, "offset": block.offset, "groups": block.groups}
    arrays = {name: vector for name, vector in vectors.items() if vector is not None}
    X = block.X
    if not isinstance(X, Csr):
        return arrays | {"X": X.reshape(-1)}
    entries = X.entry_range
    return arrays | {"data": X.data[entries], "indices": X.indices[entries], "lengths": X.indptr[1:] - X.indptr[:-1]}


def unflatten_block(arrays: dict[str, Array], feature_count: int) -> Block:
    """Invert `flatten_block`."""
    X: Matrix
    if "X" in arrays:
        X = arrays["X"].reshape(-1, feature_count)
    else:
        indptr = np.zeros(len(arrays["lengths"]) + 1, np.int32 if len(arrays["data"]) < 2**31 else np.int64)
        np.cumsum(arrays["lengths"], dtype=indptr.dtype, out=indptr[1:])
        X = Csr(arrays["data"], arrays["indices"], indptr, feature_count)
    return Block(X, arrays.get("target"), arrays.get("weight"), arrays.get("offset"), arrays.get("groups"))


def check_finite(block: Block, first_row: int = 0) -> None:
    """Raise `DataError` for the first NaN or infinity in ``block.X``. ``first_row`` is the index of its first row."""
    X = block.X
    values = X.data[X.entry_range] if isinstance(X, Csr) else X.reshape(-1)
    for start in range(0, len(values), FINITE_CHECK_CHUNK_SIZE):
        is_finite = np.isfinite(values[start : start + FINITE_CHECK_CHUNK_SIZE])
        if is_finite.all():
            continue
        index = start + int(is_finite.argmin())
        if isinstance(X, Csr):
            entry_index = index + X.indptr[0]
            row = int(X.indptr.searchsorted(entry_index, "right")) - 1
            column = int(X.indices[entry_index])
        else:
            row, column = divmod(index, X.shape[1])
        raise DataError(
            f"The data has {'NaN' if np.isnan(values[index]) else 'infinity'} in row {first_row + row}, "
            f"column {column} (counting from 0). An array must hold finite numbers; in a data frame or a file, "
            "missing values are imputed."
        )


class BlockSource(Protocol):
    """Blocks of one feature count and format that can be loaded repeatedly, in any order, from any thread."""

    @property
    def block_sizes(self) -> Sequence[int]:
        """The row count of each block."""

    @property
    def feature_count(self) -> int:
        """The column count of every block."""

    @property
    def is_resident(self) -> bool:
        """Whether all the blocks may be held in memory at once."""

    def load_block(self, index: int) -> Block:
        """Return the block at ``index``."""


@dataclass(frozen=True, eq=False, repr=False)
class MemorySource:
    """A `BlockSource` of one block that is already in memory."""

    block: Block
    is_resident = True

    @property
    def block_sizes(self) -> Sequence[int]:
        return (self.block.row_count,)

    @property
    def feature_count(self) -> int:
        return int(self.block.X.shape[1])

    def load_block(self, index: int) -> Block:
        return self.block
