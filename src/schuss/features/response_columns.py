"""The columns of a table that are not features: the target, weight, offset, exposure and groups."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from schuss.data.blocks import Array
from schuss.data.limits import MAX_CLASSES
from schuss.errors import DataError
from schuss.features.column_schema import ColumnKind, ColumnSchema
from schuss.features.groups import compute_column_keys
from schuss.features.table_batch import TableBatch
from schuss.features.targets import (
    MAX_AMBIGUOUS_CLASS_COUNT,
    Outcome,
    Task,
    VectorArgument,
    as_weights,
    compute_total_offset,
    find_distinct_labels,
)
from schuss.features.terms.one_hot import OneHotTerm
from schuss.io.arrow import is_nonempty
from schuss.io.formats.frames import to_arrow_column
from schuss.io.parsing.cells import DictionaryColumn
from schuss.io.parsing.levels import build_keys, find_levels

# The reasons for skipping a row, as they appear in messages.
MISSING_TARGET = "no target"
ZERO_WEIGHT = "a weight of 0"


def is_column_name(value: object) -> bool:
    """Return whether ``value`` names a column. An integer names a column of a table without a header."""
    return isinstance(value, str | int | np.integer)


def get_target_kind(outcome: Outcome) -> ColumnKind:
    """Return the column kind that the type of the classes implies, or ``"number"`` for regression."""
    if outcome.classes is None or outcome.classes.dtype.kind in "iuf":
        return "number"
    return "boolean" if outcome.classes.dtype.kind == "b" else "category"


@dataclass(frozen=True, eq=False, repr=False)
class ResponseColumns:
    """Each field is a column's schema, a constant, or None. An array is read as a column such as ``(target)``."""

    target: ColumnSchema | None = None
    weight: ColumnSchema | float | None = None
    offset: ColumnSchema | float | None = None
    exposure: ColumnSchema | float | None = None
    groups: ColumnSchema | None = None

    @classmethod
    def from_arguments(
        cls, target_schema: ColumnSchema, **arguments: VectorArgument
    ) -> tuple[Self, dict[str, pa.Array]]:
        """Return the columns that ``arguments`` describe, and those given as arrays, by column name.

        The target gets the parsing rules of ``target_schema``.
        """
        fields: dict[str, Any] = {}
        arrays = {}
        for role, value in arguments.items():
            if value is None:
                continue
            schema = target_schema if role == "target" else ColumnSchema("", "number")
            if role == "groups":
                schema = ColumnSchema("", "category", case_sensitive=True)
            if isinstance(value, str) or (role == "target" and is_column_name(value)):
                fields[role] = replace(schema, name=str(value))
            elif role not in ("target", "groups") and np.ndim(value) == 0:
                fields[role] = float(value)
            else:
                fields[role] = replace(schema, name=f"({role})")
                arrays[f"({role})"] = to_arrow_vector(value, role)
        return cls(**fields), arrays

    @property
    def schemas(self) -> list[ColumnSchema]:
        """The fields that are columns, the target first."""
        fields = (self.target, self.weight, self.offset, self.exposure, self.groups)
        return [field for field in fields if isinstance(field, ColumnSchema)]

    def filter_usable_rows(self, batch: TableBatch) -> tuple[TableBatch, Counter[str]]:
        """Return the rows that have a target and a positive weight, and the counts of the others by reason."""
        labeled = batch.filter_rows(self._find_labeled_rows(batch))
        skipped_counts = Counter({MISSING_TARGET: batch.row_count - labeled.row_count})
        weights = self.parse_weights(labeled)
        usable = labeled if weights is None else labeled.filter_rows(weights > 0)
        skipped_counts[ZERO_WEIGHT] = labeled.row_count - usable.row_count
        return usable, +skipped_counts

    def _find_labeled_rows(self, batch: TableBatch) -> Array:
        """Return a mask of the rows whose target is not missing."""
        assert self.target is not None
        column = batch.columns[self.target.name]
        if not isinstance(column, DictionaryColumn):
            is_present: Array = ~np.isnan(self.target.parse_values(batch))
            return is_present
        if self.target.kind == "category":
            is_present = is_nonempty(column.folded) | column.find_na_levels(self.target.na_levels)
        else:
            is_present = ~column.numeric_missing_mask
        return is_present[column.codes]

    def parse_weights(self, batch: TableBatch) -> Array | None:
        """Return each row's weight, or None if there are no weights."""
        if self.weight is None:
            return None
        return as_weights(_parse_field(self.weight, batch), batch.row_count, batch.locate_row)

    def parse_offsets(self, batch: TableBatch) -> Array | None:
        """Return each row's ``offset + log(exposure)``, or None if there is neither."""
        offset = _parse_field(self.offset, batch)
        exposure = _parse_field(self.exposure, batch)
        return compute_total_offset(offset, exposure, batch.row_count, batch.locate_row)

    def parse_groups(self, batch: TableBatch) -> Array | None:
        """Return each row's group key, or None if there are no groups."""
        if self.groups is None:
            return None
        return compute_column_keys(self.groups, self.groups.get_dictionary(batch), batch.locate_row)

    def encode_target(self, batch: TableBatch, outcome: Outcome) -> Array | None:
        """Return each row's target value or class index as float64, or None if the rows are unlabeled."""
        target = self.target
        if target is None:
            return None
        if target.kind != "category":
            values = target.parse_values(batch, keep_float32=outcome.classes is not None)
            return outcome.encode_target(_match_precision(values, outcome.classes), batch.locate_row)
        assert outcome.classes is not None
        column = target.get_dictionary(batch)
        class_keys = build_keys(map(str, outcome.classes.tolist()), target.case_sensitive, target.code_width)
        class_indices = find_levels(target.get_keys(column), class_keys, target.case_sensitive)[column.codes]
        if (class_indices < 0).any():
            row_index = int(class_indices.argmin())
            label = column.distinct_values[int(column.codes[row_index])].as_py()
            outcome.raise_unknown_class(label, batch.locate_row(row_index))
        return class_indices.astype(np.float64)

    def count_labels(self, batch: TableBatch, task: Task) -> Counter[Any]:
        """Return the target's distinct values in ``batch``, or enough numbers to show that they are not classes."""
        assert self.target is not None
        if self.target.kind == "category":
            return OneHotTerm(self.target).compute_statistics(batch, None)
        max_count = MAX_CLASSES if task == "classification" else MAX_AMBIGUOUS_CLASS_COUNT
        return Counter(find_distinct_labels(self.target.parse_values(batch), max_count)[: max_count + 1].tolist())


def _match_precision(values: Array, classes: Array | None) -> Array:
    """Return ``values`` as float64. If they or the ``classes`` were float32, a value of 0.1 becomes the class 0.1."""
    if classes is None or classes.dtype.kind != "f":
        return values.astype(float, copy=False)
    with np.errstate(over="ignore"):
        float32_classes = classes.astype(np.float32)
        float32_values = values.astype(np.float32)
    were_classes_float32 = (float32_classes == classes).all() and (classes % 1).any()
    if values.dtype != np.float32 and not were_classes_float32:
        return values
    indices = float32_classes[:-1].searchsorted(float32_values)
    return np.where(float32_classes[indices] == float32_values, classes[indices], values)


def _parse_field(field: ColumnSchema | float | None, batch: TableBatch) -> Array | float | None:
    """Return the values of a column, and a constant or None unchanged."""
    return field.parse_values(batch) if isinstance(field, ColumnSchema) else field


def to_arrow_vector(values: VectorArgument, role: str) -> pa.Array:
    """Return ``values``, of shape (rows,) or (rows, 1), as a contiguous Arrow array."""
    shape = np.shape(values)
    if len(shape) != 1:
        if shape[1:] != (1,):
            raise DataError(f"The {role} must hold one value for each row, but its shape is {shape}.")
        values = np.asarray(values)[:, 0]
    column = to_arrow_column(values)
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
