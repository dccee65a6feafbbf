"""The term of a number, a boolean, the trend of a date, or a time of day."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from schuss.data.blocks import Array
from schuss.errors import DataError
from schuss.features.table_batch import TableBatch
from schuss.features.terms.base import SingleColumnTerm, Slot, TermEntries, TermRecord
from schuss.io.parsing.dates import SECONDS_PER_YEAR
from schuss.schema import check_field, parse_record

MAX_RANGE_MULTIPLE = 10
"""A number is far out of range if it is this many times the training range beyond either end of it."""

MIN_EXTRAPOLATED_YEARS = 364 / 365.2425
"""A trend is extrapolated only if the training dates span a year, as 1 January to 31 December does."""

SECONDS_PER_HOUR = 3600


@dataclass(frozen=True, eq=False, repr=False)
class NumericStatistics:
    """The weighted sum, total weight and range of the values that are present, and the number of missing ones."""

    weighted_sum: float
    total_weight: float
    minimum: float
    maximum: float
    missing_count: int = 0

    def __add__(self, other: "NumericStatistics") -> "NumericStatistics":
        return NumericStatistics(
            self.weighted_sum + other.weighted_sum,
            self.total_weight + other.total_weight,
            min(self.minimum, other.minimum),
            max(self.maximum, other.maximum),
            self.missing_count + other.missing_count,
        )


class NumericTermRecord(TermRecord):
    fill_value: float
    value_range: tuple[float, float] | None


@dataclass(frozen=True, eq=False, repr=False)
class NumericTerm(SingleColumnTerm):
    """One feature for a number, a boolean, a date in years or a time in hours.

    A missing value is imputed with ``fill_value``, the training mean, and sets an indicator feature if training had
    missing values. ``value_range`` is the minimum and maximum of the training rows. It is None in a format 1 model,
    which extrapolates without limit.
    """

    type_tag: ClassVar[str] = "numeric"

    fill_value: float = 0.0
    value_range: tuple[float, float] | None = None

    @property
    def is_trend(self) -> bool:
        return self.column.kind in ("date", "datetime")

    @cached_property
    def limits(self) -> tuple[float, float]:
        """The interval outside which a value is far out of range, and a date's trend is constant."""
        minimum, maximum = self.value_range or (-np.inf, np.inf)
        span = maximum - minimum
        if self.is_trend:
            margin = span / 2 if span >= MIN_EXTRAPOLATED_YEARS else 0
        else:
            margin = MAX_RANGE_MULTIPLE * span if span and self.column.kind == "number" else np.inf
        return minimum - margin, maximum + margin

    def get_feature_names(self) -> list[str]:
        suffix = ":years" if self.is_trend else ":hours" if self.column.kind == "time" else ""
        return [self.label + suffix, f"{self.label}=(missing)"][: len(self.feature_indices)]

    def compute_statistics(self, batch: TableBatch, weights: Array | None) -> NumericStatistics:
        if weights is None and self._is_finite_in(batch) and not self.column.unit:
            values = self.column.parse_values(batch, keep_float32=True)
            return NumericStatistics(batch.column_sums[self.column.name], batch.row_count, *compute_range(values))
        values = self._compute_values(batch)
        is_present = ~np.isnan(values)
        if not is_present.all():
            values = values[is_present]
            weights = None if weights is None else weights[is_present]
        weighted_sum = values.sum() if weights is None else (values * weights).sum()
        total_weight = len(values) if weights is None else weights.sum()
        return NumericStatistics(weighted_sum, total_weight, *compute_range(values), batch.row_count - len(values))

    def extend_vocabulary(self, statistics: NumericStatistics, first_index: int) -> Self:
        """A fitted term keeps its features and its ``fill_value``, and only widens its ``value_range``."""
        if self.feature_indices:
            if self.value_range is None:
                return self
            minimum, maximum = self.value_range
            return replace(self, value_range=(min(minimum, statistics.minimum), max(maximum, statistics.maximum)))
        feature_indices = [first_index, first_index + 1] if statistics.missing_count else [first_index]
        if not statistics.total_weight:
            return replace(self, feature_indices=feature_indices)
        mean = float(statistics.weighted_sum / statistics.total_weight)
        value_range = statistics.minimum, statistics.maximum
        return type(self)(self.column, feature_indices, mean, value_range)

    def encode_batch(self, batch: TableBatch, unseen_index: int) -> TermEntries:
        value_index = self.feature_indices[0]
        if self._is_finite_in(batch):
            return TermEntries([Slot(value_index, self.column.parse_values(batch, keep_float32=True))])
        values = self._compute_values(batch)
        if self.is_trend:
            values = np.clip(values, *self.limits)
        missing_mask = np.isnan(values)
        missing_count = int(np.count_nonzero(missing_mask))
        if not missing_count:
            return TermEntries([Slot(value_index, values)])
        if np.isnan(self.fill_value):
            raise DataError(
                f"The column {self.label!r} has a missing value in {batch.locate_row(int(missing_mask.argmax()))}, "
                "which a model trained on an array cannot impute."
            )
        slots = [Slot(value_index, np.where(missing_mask, self.fill_value, values))]
        if len(self.feature_indices) > 1:
            slots.append(Slot(self.feature_indices[1], missing_mask))
        return TermEntries(slots, missing_count=missing_count)

    def count_out_of_range(self, batch: TableBatch) -> int:
        """Return the number of values in ``batch`` that are outside `limits`."""
        lower, upper = self.limits
        if upper == np.inf:
            return 0
        values = self._compute_values(batch)
        return int(np.count_nonzero(values < lower) + np.count_nonzero(values > upper))

    def _is_finite_in(self, batch: TableBatch) -> bool:
        """Return whether the column holds numbers that are known to be finite throughout ``batch``."""
        return self.column.name in batch.column_sums and not self.column.needs_text

    def _compute_values(self, batch: TableBatch) -> Array:
        """Return each row's value in the feature's unit, with NaN for a missing value."""
        if self.column.kind == "time":
            return self.column.parse_local_seconds(batch) / SECONDS_PER_HOUR
        values = self.column.parse_values(batch)
        return values / SECONDS_PER_YEAR if self.is_trend else values

    def to_dict(self) -> NumericTermRecord:
        return {**self._build_common_record(), "fill_value": self.fill_value, "value_range": self.value_range}

    @classmethod
    def from_dict(cls, value: object, path: str) -> Self:
        record = parse_record(value, NumericTermRecord, path)
        feature_indices = record["feature_indices"]
        check_field(f"{path}.feature_indices", feature_indices, len(feature_indices) in (1, 2), "1 or 2 indices")
        return cls._restore_numeric_term(record, path)

    @classmethod
    def _restore_numeric_term(cls, record: NumericTermRecord, path: str, **fields: object) -> Self:
        """Return the term that has the keys of `NumericTermRecord` from ``record``, and the subclass's ``fields``."""
        fill_value = record["fill_value"]
        value_range = record["value_range"]
        is_interval = value_range is None or -math.inf < value_range[0] <= value_range[1] < math.inf
        check_field(f"{path}.fill_value", fill_value, math.isfinite(fill_value), "a finite number")
        check_field(f"{path}.value_range", value_range, is_interval, "a finite minimum and maximum")
        return cls._restore_term(record, path, fill_value=fill_value, value_range=value_range, **fields)


def compute_range(values: Array) -> tuple[float, float]:
    """Return the minimum and maximum, which are infinity and -infinity if there are no ``values``."""
    return float(values.min(initial=np.inf)), float(values.max(initial=-np.inf))
