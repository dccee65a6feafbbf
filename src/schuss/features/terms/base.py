"""The protocol of terms, and the matrix entries that they produce."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypedDict

import numpy as np

from schuss.data.blocks import Array, Csr
from schuss.features.column_schema import ColumnRecord, ColumnSchema
from schuss.features.table_batch import TableBatch
from schuss.schema import check_field

NO_FEATURE = -1
"""The feature index of an entry that is omitted from the matrix."""


class Slot(NamedTuple):
    """At most one entry for each row: its feature index or `NO_FEATURE`, and its value. Either may be a scalar."""

    feature_indices: Array | int
    values: Array | float


class TermEntries(NamedTuple):
    """A term's entries for one batch, and the counts of its unseen and its imputed values.

    ``sparse_rows`` is for a term whose entry count varies by row. Its indices are those of the design matrix.
    """

    slots: list[Slot]
    sparse_rows: Csr | None = None
    unseen_count: int = 0
    missing_count: int = 0


class Term[Statistics](Protocol):
    """An immutable mapping from one or more input columns to some features of the design matrix.

    A term starts with no features. `compute_statistics` summarizes a batch, the summaries of all batches are added with
    ``+``, and `extend_vocabulary` turns their sum into features. An update repeats these steps on the fitted term.
    """

    type_tag: ClassVar[str]
    """The ``type`` of the saved record, and the key in `registry.TERM_TYPES`."""

    is_sparse: ClassVar[bool]
    """Whether the term produces `TermEntries.sparse_rows`, which makes the design matrix sparse."""

    @property
    def input_columns(self) -> Sequence[ColumnSchema]:
        """The columns that the term reads."""

    @property
    def label(self) -> str:
        """The term's name in messages."""

    @property
    def feature_indices(self) -> Sequence[int]:
        """The term's columns of the design matrix. After an update they need not be consecutive."""

    def get_feature_names(self) -> Sequence[str]:
        """Return a name for each of `feature_indices`."""

    def get_display_names(self) -> Mapping[int, str]:
        """Return, by feature index, the names that replace feature names in summaries and plots."""

    def compute_statistics(self, batch: TableBatch, weights: Array | None) -> Statistics:
        """Return the summary of ``batch``, whose sum over batches does not depend on how the rows are split."""

    def extend_vocabulary(self, statistics: Statistics, first_index: int) -> Self:
        """Return the term with features for what is new in ``statistics``, numbered from ``first_index``."""

    def encode_batch(self, batch: TableBatch, unseen_index: int) -> TermEntries:
        """Return the entries of ``batch``. ``unseen_index`` is the feature for unseen levels, or `NO_FEATURE`."""

    def to_dict(self) -> Mapping[str, object]:
        """Return the saved form."""

    @classmethod
    def from_dict(cls, value: object, path: str) -> Self:
        """Invert `to_dict`, or raise `ModelFileError`. ``path`` locates the record in error messages."""


AnyTerm = Term[Any]


class TermRecord(TypedDict):
    """The keys that the saved form of every term but a hashed one has."""

    type: str
    columns: list[ColumnRecord]
    feature_indices: list[int]


@dataclass(frozen=True, eq=False, repr=False)
class SingleColumnTerm:
    """The common part of the terms that have one input column."""

    type_tag: ClassVar[str]
    is_sparse: ClassVar[bool] = False

    column: ColumnSchema
    feature_indices: Sequence[int] = ()

    @property
    def input_columns(self) -> Sequence[ColumnSchema]:
        return (self.column,)

    @property
    def label(self) -> str:
        return self.column.name

    def get_display_names(self) -> Mapping[int, str]:
        return {}

    def _append_indices(self, first_index: int, count: int) -> list[int]:
        """Return `feature_indices` followed by ``count`` consecutive indices from ``first_index``."""
        return [*self.feature_indices, *range(first_index, first_index + count)]

    def _build_common_record(self) -> TermRecord:
        """Return the keys of `TermRecord`."""
        return TermRecord(
            type=self.type_tag,
            columns=[self.column.to_dict()],
            feature_indices=list(self.feature_indices),
        )

    @classmethod
    def _restore_term(cls, record: TermRecord, path: str, **fields: object) -> Self:
        """Return the term that has the keys of `TermRecord` from ``record``, and the subclass's ``fields``."""
        columns = record["columns"]
        check_field(f"{path}.columns", columns, len(columns) == 1, "one column")
        column = ColumnSchema.from_dict(columns[0], f"{path}.columns[0]")
        return cls(column, record["feature_indices"], **fields)


def drop_unseen_entries(rows: Csr) -> tuple[Csr, int]:
    """Return ``rows`` without the entries whose index is `NO_FEATURE`, and the number of those."""
    mask = rows.indices >= 0
    if mask.all():
        return rows, 0
    cumulative_counts = np.concatenate([[0], np.cumsum(mask)])
    filtered = Csr(rows.data[mask], rows.indices[mask], cumulative_counts[rows.indptr], rows.column_count)
    return filtered, int(len(mask) - cumulative_counts[-1])
