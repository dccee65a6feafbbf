"""Cut rows into consecutive segments, in the order of their time or of their group's hash. Ties stay together."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from schuss.backends.summaries import merge_results
from schuss.data.blocks import Array
from schuss.errors import DataError, format_option
from schuss.features.column_schema import ColumnSchema
from schuss.features.inference.column_types import infer_schema
from schuss.features.inference.evidence import ColumnEvidence
from schuss.features.response_columns import ResponseColumns
from schuss.features.table_batch import TableBatch
from schuss.options import Settings
from schuss.splitting.splitters import Assignment, check_fold_count, hash_groups

MAX_DISTINCT_KEYS = 2**18


@dataclass(frozen=True, eq=False)
class KeyHistogram:
    """The row count of each int64 key, sorted. Low bits are dropped to leave at most `MAX_DISTINCT_KEYS` keys."""

    keys: Array
    counts: Array
    dropped_bit_count: int = 0

    def __add__(self, other: "KeyHistogram") -> "KeyHistogram":
        bit_count = max(self.dropped_bit_count, other.dropped_bit_count)
        keys = np.concatenate([each.keys >> (bit_count - each.dropped_bit_count) for each in (self, other)])
        return KeyHistogram(keys, np.concatenate([self.counts, other.counts]), bit_count).compact()

    def compact(self) -> "KeyHistogram":
        """Return the histogram of keys that may be unsorted, and may have duplicates."""
        if len(self.keys) == 0:
            return self
        order = self.keys.argsort(kind="stable")
        keys = self.keys[order]
        bit_count = self.dropped_bit_count
        while np.count_nonzero(is_new_key := keys[1:] != keys[:-1]) >= MAX_DISTINCT_KEYS:
            keys >>= 1
            bit_count += 1
        starts = np.flatnonzero(np.concatenate([[True], is_new_key]))
        return KeyHistogram(keys[starts], np.add.reduceat(self.counts[order], starts), bit_count)

    def find_cuts(self, row_counts: Sequence[int]) -> Array:
        """Return increasing keys, each with about as many rows below it as ``row_counts`` gives, and at least one."""
        counts_below = self.counts.cumsum() - self.counts
        cut_indices = [0]
        for index, row_count in enumerate(row_counts):
            # Each later cut needs a key of its own.
            first_index = cut_indices[-1] + 1
            candidates = counts_below[first_index : len(self.keys) - len(row_counts) + index + 1]
            cut_indices.append(first_index + int(np.abs(candidates - row_count).argmin()))
        cuts: Array = self.keys[cut_indices[1:]] << self.dropped_bit_count
        return cuts


@dataclass(frozen=True)
class OrderedSplitter(ABC):
    """Makes ``test_count`` segments of about ``test_fraction`` of the rows each, after one of all the earlier rows."""

    test_count: int
    test_fraction: float

    @property
    @abstractmethod
    def key_noun(self) -> str:
        """The plural noun for distinct keys, in messages."""

    @abstractmethod
    def compute_keys(self, batch: TableBatch) -> Array:
        """Return the int64 key by which each row is ordered."""

    @abstractmethod
    def describe_cuts(self, cuts: Array) -> str:
        """Return `Assignment.description`, given the first key of each test segment."""

    def summarize_batch(self, batch: TableBatch) -> KeyHistogram:
        return KeyHistogram(*np.unique(self.compute_keys(batch), return_counts=True)).compact()

    def plan_assignment(self, summaries: Sequence[KeyHistogram]) -> Assignment:
        histogram = reduce(merge_results, summaries)
        check_fold_count(self.test_count + 1, len(histogram.keys), self.key_noun)
        row_count = int(histogram.counts.sum())
        test_size = int(round(row_count * self.test_fraction, 6))  # a product such as 99.999...9 is 100
        cuts = histogram.find_cuts([row_count - index * test_size for index in range(self.test_count, 0, -1)])
        assigners = [partial(self._assign_rows, cuts)] * len(summaries)
        return Assignment(assigners, range(self.test_count + 1), self.describe_cuts(cuts))

    def _assign_rows(self, cuts: Array, batches: Iterable[TableBatch]) -> Iterator[Array]:
        for batch in batches:
            yield cuts.searchsorted(self.compute_keys(batch), "right") + 1


@dataclass(frozen=True)
class GroupHoldoutSplitter(OrderedSplitter):
    """Holds out random groups."""

    response: ResponseColumns
    seed: int

    @property
    def key_noun(self) -> str:
        return "groups"

    def compute_keys(self, batch: TableBatch) -> Array:
        return hash_groups(self.response, self.seed, batch).view(np.int64)

    def describe_cuts(self, cuts: Array) -> str:
        return "Whole groups are held out."


@dataclass(frozen=True)
class TimeSplitter(OrderedSplitter):
    """Orders the rows by a ``column`` of dates or numbers."""

    column: ColumnSchema

    @property
    def key_noun(self) -> str:
        return f"distinct values of {self.column.name!r}"

    def compute_keys(self, batch: TableBatch) -> Array:
        times = self.column.parse_values(batch)
        if (missing_mask := np.isnan(times)).any():
            location = batch.locate_row(int(missing_mask.argmax()))
            raise DataError(f"{format_option('time')} has a missing value in {location}, but every row needs a time.")
        magnitudes = np.abs(times).view(np.int64)  # the bits of positive floats sort as the floats do
        return np.where(times < 0, -magnitudes, magnitudes)

    def describe_cuts(self, cuts: Array) -> str:
        times = np.sign(cuts) * np.abs(cuts).view(float)
        if self.column.kind == "number":
            starts = [f"{time:.15g}" for time in times]
        else:
            unit = "D" if self.column.kind == "date" else "s"
            starts = [str(time) for time in times.astype("datetime64[s]").astype(f"datetime64[{unit}]")]
        return f"Each fold is tested on a period, and trained on the rows before it. They start at {', '.join(starts)}."


def infer_time_schema(column: ColumnEvidence, settings: Settings) -> ColumnSchema:
    """Return the schema of the option ``time``, or raise `DataError` if its values are neither dates nor numbers."""
    decision = infer_schema(column._replace(is_required=True), settings)
    if isinstance(decision, ColumnSchema) and decision.kind in ("date", "datetime", "number"):
        return decision
    if column.profile.is_nearly_all(column.profile.unit_counts[""]):  # numbers that as a feature would be codes
        return ColumnSchema(column.name, "number")
    raise DataError(
        f"{format_option('time')} needs dates or numbers, but the column {column.name!r} holds neither. "
        f"If it holds dates, give their format with {format_option('date_format')}."
    )
