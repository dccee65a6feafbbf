"""The encoder of tables: one list of terms, whatever file or frame the rows come from."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NotRequired, Self, TypedDict

import numpy as np
from numpy.typing import DTypeLike

from schuss.data.blocks import Array, Block, Matrix
from schuss.features.column_schema import ColumnRecord, ColumnSchema
from schuss.features.display_names import DisplayNames
from schuss.features.encoder import EncodedBatch, Encoder
from schuss.features.inference.decimal_marks import DecimalHint
from schuss.features.matrices import InputData, is_pandas_frame, is_real_matrix
from schuss.features.response_columns import ResponseColumns, get_target_kind
from schuss.features.table_batch import TableBatch
from schuss.features.targets import Outcome, OutcomeRecord
from schuss.features.terms.assembly import assemble_dense_matrix, assemble_sparse_matrix
from schuss.features.terms.base import NO_FEATURE, AnyTerm, TermEntries
from schuss.features.terms.codes import encode_codes
from schuss.features.terms.numeric import NumericTerm
from schuss.features.terms.one_hot import OneHotTerm
from schuss.features.terms.pair import PairTerm
from schuss.features.terms.registry import term_from_dict
from schuss.io.file_options import check_saved_options
from schuss.io.parsing.cells import ParseOptions
from schuss.io.table import Table
from schuss.options import Settings
from schuss.schema import check_field, parse_record

MAX_DENSE_FEATURES_PER_TERM = 2
"""With more features than this for each term, most entries are 0, and the matrix is stored as sparse."""


class SourceFormatRecord(TypedDict):
    """The saved form of `SourceFormat`."""

    column_names: list[str]
    has_header: bool
    separator: str
    decimal: str
    missing: list[str]
    date_format: str | None
    file_options: dict[str, Any]
    defaults_version: int


@dataclass(frozen=True)
class SourceFormat:
    """The layout of the training table and the `Settings.defaults_version` of training, which new files inherit."""

    column_names: Sequence[str] = ()
    has_header: bool = True
    separator: str = ","
    parse_options: ParseOptions = field(default_factory=ParseOptions)
    file_options: Mapping[str, Any] = field(default_factory=dict)
    defaults_version: int = 2

    @classmethod
    def from_table(cls, table: Table, parse_options: ParseOptions, settings: Settings) -> Self:
        options = dict(table.options)
        return cls(table.columns, table.has_header, table.separator, parse_options, options, settings.defaults_version)

    def to_dict(self) -> SourceFormatRecord:
        return SourceFormatRecord(
            column_names=list(self.column_names),
            has_header=self.has_header,
            separator=self.separator,
            decimal=self.parse_options.decimal,
            missing=list(self.parse_options.missing),
            date_format=self.parse_options.date_format,
            file_options=dict(self.file_options),
            defaults_version=self.defaults_version,
        )

    @classmethod
    def from_dict(cls, record: SourceFormatRecord) -> Self:
        """Invert `to_dict`. The values are validated as the options of the same names are."""
        Settings.parse(
            {"decimal": record["decimal"], "date_format": record["date_format"], "separator": record["separator"]}
        )
        return cls(
            column_names=record["column_names"],
            has_header=record["has_header"],
            separator=record["separator"],
            parse_options=ParseOptions(record["decimal"], tuple(record["missing"]), record["date_format"]),
            file_options=check_saved_options(record["file_options"]),
            defaults_version=record["defaults_version"],
        )


class TableEncoderRecord(TypedDict):
    """The saved form of `TableEncoder`. Each of ``terms`` has the record type that its ``type`` names."""

    type: Literal["table"]
    outcome: OutcomeRecord
    target: ColumnRecord
    terms: list[Any]
    source_format: SourceFormatRecord
    notes: list[str]
    is_additive: NotRequired[bool]


@dataclass(frozen=True, eq=False, repr=False)
class TableEncoder(Encoder):
    """Finds its columns by name, and encodes them with ``terms``. ``target`` has the target's parsing rules.

    If it ``is_additive``, rows for training are not expanded into features: see `schuss.features.terms.codes`.
    """

    outcome: Outcome
    target: ColumnSchema
    terms: Sequence[AnyTerm]
    source_format: SourceFormat
    notes: list[str]
    is_additive: bool = False

    @cached_property
    def feature_count(self) -> int:  # type: ignore[override]
        return sum(len(term.feature_indices) for term in self.terms)

    @cached_property
    def column_schemas(self) -> list[ColumnSchema]:
        """The distinct input columns of the terms, in order."""
        return list(dict.fromkeys(column for term in self.terms for column in term.input_columns))

    @cached_property
    def feature_names(self) -> Sequence[str]:
        names = [""] * self.feature_count
        for term in self.terms:
            for index, name in zip(term.feature_indices, term.get_feature_names(), strict=True):
                names[index] = name
        return names

    @cached_property
    def display_names(self) -> DisplayNames:
        return DisplayNames(self.terms)

    def list_user_text(self) -> list[str]:
        return [self.target_name, *self.display_names.list_user_text()]

    @cached_property
    def decimal_hint(self) -> DecimalHint:
        """The training table's decimal mark and magnitudes, which resolve ambiguous numbers in new rows."""
        magnitudes = {
            term.column.name: abs(term.fill_value)
            for term in self._numeric_terms
            if term.column.kind == "number" and np.isfinite(term.fill_value)
        }
        source = self.source_format
        return DecimalHint(source.parse_options.decimal, source.separator, magnitudes, "decimal" in source.file_options)

    @cached_property
    def is_dense(self) -> bool:
        """Whether the design matrix is stored as a dense array."""
        if any(term.is_sparse for term in self.terms):
            return False
        return self.feature_count <= MAX_DENSE_FEATURES_PER_TERM * len(self.terms)

    @cached_property
    def expansion(self) -> int:
        """About how many times more entries a row has for scoring than for a linear model without pairs."""
        pair_count = sum(isinstance(term, PairTerm) for term in self.terms)
        entries_per_margin = 2 if self.is_additive else 1
        return entries_per_margin + pair_count * entries_per_margin**2 // (len(self.terms) - pair_count or 1)

    @cached_property
    def _numeric_terms(self) -> list[NumericTerm]:
        return [term for term in self.terms if isinstance(term, NumericTerm)]

    @cached_property
    def _one_hot_terms(self) -> list[OneHotTerm]:
        return [term for term in self.terms if isinstance(term, OneHotTerm)]

    def encode_batch(
        self, batch: TableBatch, response: ResponseColumns, *, scoring: bool = False, dtype: DTypeLike = np.float64
    ) -> EncodedBatch:
        """Encode one batch; a pure function. A dense matrix is stored as ``dtype``, which must be exact for it.

        For ``scoring``, the matrix has an additional feature for the unseen levels of each one-hot term, and values
        that are out of range are counted.
        """
        skipped_counts: Counter[str] = Counter()
        if response.target is not None:
            batch, skipped_counts = response.filter_usable_rows(batch)
        unseen_terms = self._one_hot_terms if scoring else []
        unseen_indices: dict[AnyTerm, int] = {term: i for i, term in enumerate(unseen_terms, self.feature_count)}
        if self.is_additive and not scoring:
            entries = {}
            X = encode_codes(self.terms, batch, self.feature_count)
        else:
            entries = {term: term.encode_batch(batch, unseen_indices.get(term, NO_FEATURE)) for term in self.terms}
            X = self._assemble_matrix(list(entries.values()), batch.row_count, len(unseen_terms), dtype)
        target = response.encode_target(batch, self.outcome)
        range_terms = self._numeric_terms if scoring else []
        return EncodedBatch(
            Block(
                X, target, response.parse_weights(batch), response.parse_offsets(batch), response.parse_groups(batch)
            ),
            passthrough_columns=batch.passthrough_columns,
            unseen_counts={term.label: entry.unseen_count for term, entry in entries.items() if entry.unseen_count},
            skipped_row_count=skipped_counts.total(),
            missing_counts={term.label: entry.missing_count for term, entry in entries.items() if entry.missing_count},
            out_of_range_counts={
                term.label: count for term in range_terms if (count := term.count_out_of_range(batch))
            },
        )

    def _assemble_matrix(
        self, entries: Sequence[TermEntries], row_count: int, extra_feature_count: int, dtype: DTypeLike
    ) -> Matrix:
        """Return the matrix of ``entries``, with ``extra_feature_count`` columns after the fitted features."""
        slots = [slot for entry in entries for slot in entry.slots]
        column_count = self.feature_count + extra_feature_count
        if self.is_dense:
            return assemble_dense_matrix(slots, row_count, column_count, dtype)
        sparse_rows = [entry.sparse_rows for entry in entries if entry.sparse_rows is not None]
        return assemble_sparse_matrix(slots, sparse_rows, row_count, column_count)

    def get_scoring_coef(self, coef: Array) -> Array:
        """Append the coefficient of each one-hot term's unseen levels, which is the mean of its fitted ones."""
        if not self._one_hot_terms:
            return coef
        return np.column_stack([coef, *(term.compute_mean_coef(coef) for term in self._one_hot_terms)])

    def get_raw_matrix(self, data: InputData) -> Array | None:
        names = self._identity_column_names
        if names is None or not is_pandas_frame(data):
            return None
        frame_names = data.columns.tolist()
        if not (len(data) and set(names) <= set(frame_names)):
            return None
        X: Array = (data if frame_names == names else data[names]).to_numpy()
        if not is_real_matrix(X, self.feature_count):
            return None
        lower, upper = self._limits
        return None if np.count_nonzero((X.min(axis=0) < lower) | (X.max(axis=0) > upper)) else X

    @cached_property
    def _identity_column_names(self) -> list[str] | None:
        """The names of the input columns if the design matrix is just their numbers, in order, and otherwise None."""
        if self.source_format.parse_options.missing or self.outcome.offset or self.outcome.exposure:
            return None
        is_identity = all(
            type(term) is NumericTerm
            and term.column == ColumnSchema(term.label, "number")
            and list(term.feature_indices) == [index]
            for index, term in enumerate(self.terms)
        )
        return [term.label for term in self.terms] if is_identity else None

    @cached_property
    def _limits(self) -> Array:
        """The lower and upper `NumericTerm.limits`, of shape (2, numeric terms)."""
        return np.transpose([term.limits for term in self._numeric_terms])

    def to_dict(self) -> TableEncoderRecord:
        return TableEncoderRecord(
            type="table",
            outcome=self.outcome.to_dict(),
            target=self.target.to_dict(),
            terms=[term.to_dict() for term in self.terms],
            source_format=self.source_format.to_dict(),
            notes=self.notes,
            is_additive=self.is_additive,
        )

    @classmethod
    def from_dict(cls, value: object, path: str) -> Self:
        """Invert `to_dict`, or raise `ModelFileError`. ``path`` locates the record in error messages."""
        record = parse_record(value, TableEncoderRecord, path)
        outcome = Outcome.from_dict(record["outcome"], f"{path}.outcome")
        target = ColumnSchema.from_dict(record["target"], f"{path}.target")
        target_kinds = {get_target_kind(outcome), "boolean" if outcome.classes is None else "category"}
        check_field(f"{path}.target.kind", target.kind, target.kind in target_kinds, " or ".join(sorted(target_kinds)))
        terms = [term_from_dict(term, f"{path}.terms[{index}]") for index, term in enumerate(record["terms"])]
        indices = sorted(index for term in terms for index in term.feature_indices)
        is_permutation = bool(terms) and indices == list(range(len(indices)))
        check_field(f"{path}.terms[*].feature_indices", indices, is_permutation, "consecutive indices from 0")
        source_format = SourceFormat.from_dict(record["source_format"])
        return cls(outcome, target, terms, source_format, record["notes"], record.get("is_additive", False))
