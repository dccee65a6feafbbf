"""The term of the features of a LIBSVM file, which pass through unchanged."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from schuss.data.blocks import Array, Csr
from schuss.errors import DataError
from schuss.features.table_batch import TableBatch
from schuss.features.terms.base import NO_FEATURE, SingleColumnTerm, TermEntries, TermRecord, drop_unseen_entries
from schuss.schema import check_field, parse_record


@dataclass(frozen=True, eq=False, repr=False)
class IndexRange:
    """The lowest and highest feature index in some rows of a LIBSVM file."""

    minimum: int
    maximum: int

    def __add__(self, other: "IndexRange") -> "IndexRange":
        return IndexRange(min(self.minimum, other.minimum), max(self.maximum, other.maximum))


class SparseTermRecord(TermRecord):
    index_base: int | None


@dataclass(frozen=True, eq=False, repr=False)
class SparseTerm(SingleColumnTerm):
    """A feature for each index of a LIBSVM file. It is always its encoder's only term.

    ``index_base`` is the file's index of the first feature: 1, or 0 if that occurred in training.
    """

    type_tag: ClassVar[str] = "sparse"
    is_sparse: ClassVar[bool] = True

    index_base: int | None = None

    def get_feature_names(self) -> list[str]:
        return [str((self.index_base or 0) + index) for index in self.feature_indices]

    def compute_statistics(self, batch: TableBatch, weights: Array | None) -> IndexRange:
        indices = self._get_rows(batch).indices
        return IndexRange(int(indices.min(initial=1)), int(indices.max(initial=0)))

    def extend_vocabulary(self, statistics: IndexRange, first_index: int) -> Self:
        index_base = statistics.minimum if self.index_base is None else self.index_base
        feature_count = max(len(self.feature_indices), statistics.maximum + 1 - index_base)
        return replace(self, feature_indices=range(feature_count), index_base=index_base)

    def encode_batch(self, batch: TableBatch, unseen_index: int) -> TermEntries:
        rows = self._get_rows(batch)
        indices = rows.indices - (self.index_base or 0)
        if indices.min(initial=0) < 0:
            location = batch.locate_row(int(rows.indptr.searchsorted(indices.argmin(), "right")) - 1)
            raise DataError(f"The model's features are numbered from 1, but {location} has a feature 0.")
        indices = np.where(indices < len(self.feature_indices), indices, NO_FEATURE)
        rows, unseen_count = drop_unseen_entries(rows._replace(indices=indices))
        return TermEntries([], rows, unseen_count)

    def _get_rows(self, batch: TableBatch) -> Csr:
        """Return the features of ``batch``, with the file's indices."""
        rows = batch.columns[self.column.name]
        if not isinstance(rows, Csr):
            raise DataError("LIBSVM files cannot be mixed with tables.")
        return rows

    def to_dict(self) -> SparseTermRecord:
        return {**self._build_common_record(), "index_base": self.index_base}

    @classmethod
    def from_dict(cls, value: object, path: str) -> Self:
        record = parse_record(value, SparseTermRecord, path)
        index_base = record["index_base"]
        check_field(f"{path}.index_base", index_base, index_base in (0, 1), "0 or 1")
        return cls._restore_term(record, path, index_base=index_base)
