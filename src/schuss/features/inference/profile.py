"""A mergeable sketch of a column's cells. `profiling` computes it, and the rules of type inference read it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from schuss.data.blocks import Array

MAX_LEVELS = 20_000  # a category with more is hashed
HASH_SAMPLE_SIZE = MAX_LEVELS + 1
STRING_SAMPLE_SIZE = 64
MAX_PLACEHOLDER_COUNT = 3  # so few distinct words among many distinct numbers stand for missing values, not codes
NEARLY_ALL_FRACTION = 0.95

CellProperty = Literal[
    "sparse",  # counts batches, not cells
    "nonempty",  # not an NA value
    "present",  # nonempty, and not a placeholder such as "-" or "none" either
    "na",  # the NA value "NA", which may be a level
    "spaces",  # counts the spaces in the cells
    "boolean",
    # Numbers.
    "parsed_as_float",  # so its string is lost
    "float32",
    "fraction",  # not an integer
    "measurement_fraction",  # the same, including numbers with a unit attached
    "invalid_number",  # infinite, or with the other decimal mark
    "zero_padded",
    "long_integer",  # a string of digits that float64 cannot hold exactly
    "long_float",  # a float beyond the exact integers
    # Numbers under a suggestive name.
    "zero_or_one",
    "negative",
    "increasing",  # greater than the previous cell
    "serial_date",  # in the range of a spreadsheet's serial dates
    "compact_date",  # such as 20240131
    "before_1990",
    "after_2030",
    "round",  # a multiple of 10
    "cents",  # has two decimals, and is not a multiple of 0.25
    # Dates and times.
    "date",
    "day_first",  # valid in that order
    "month_first",
    "ambiguous_order",  # a different date in each order
    "month_start",
    "with_time",  # not at midnight UTC
    "with_local_time",
    "time_of_day",  # a time without a date
    "between_hours",
    "first_hour",  # a time before 01:00
    "end_of_day",  # 24:00
    "utc",  # has the UTC offset 0
    "near_utc",  # has an offset of at most one hour
    "nonzero_offset",
    "period",  # a week, month or quarter with a four-digit year
    "season",  # a period that could also be two consecutive years, such as 2008-09
    "short_month",  # such as Jan-18, which could also be a day
    # Durations.
    "duration",
    "compound_duration",
    "two_fields",
]
CellCounts = Counter[CellProperty]


class HashSample(NamedTuple):
    """A bottom-k sketch: the `HASH_SAMPLE_SIZE` smallest distinct 64-bit hashes, sorted, and each one's row count."""

    hashes: Array
    row_counts: Array


EMPTY_HASHES = np.empty(0, np.uint64)
EMPTY_SAMPLE = HashSample(EMPTY_HASHES, EMPTY_HASHES)


def build_hash_sample(hashes: Array, row_counts: Array) -> HashSample:
    """Return the sketch of ``hashes``, which may have duplicates, and which stand for ``row_counts`` rows each."""
    if len(hashes) == 0:
        return HashSample(hashes, row_counts)
    distinct, inverse = np.unique(hashes, return_inverse=True)
    totals = np.bincount(inverse, row_counts)
    return HashSample(distinct[:HASH_SAMPLE_SIZE].copy(), totals[:HASH_SAMPLE_SIZE].copy())


@dataclass(frozen=True, eq=False, repr=False)
class ColumnProfile:
    """Counts and samples of a column's cells. Profiles merge with ``+``, independently of how the rows were split.

    Attributes
    ----------
    counts
        The number of cells that have each property.
    unit_counts, attached_unit_counts
        The number of numbers by unit. The second includes units attached to the digits, and uses the singular.
    value_sample
        The sketch of the case-folded values, which is complete up to `MAX_LEVELS` of them.
    word_hashes
        The smallest hashes of the values that are not numbers, enough to show more than `MAX_PLACEHOLDER_COUNT`.
    sampled_strings
        Every case variant of the `STRING_SAMPLE_SIZE` values of smallest hash, with that hash.
    digit_widths, two_digit_years, time_zones
        The distinct lengths of the strings of digits, two-digit years, and zones of typed timestamps.
    maximum
        The largest number, if the name is suggestive.
    """

    counts: CellCounts = field(default_factory=Counter)
    unit_counts: Counter[str] = field(default_factory=Counter)
    attached_unit_counts: Counter[str] = field(default_factory=Counter)
    value_sample: HashSample = field(default_factory=lambda: EMPTY_SAMPLE)
    word_hashes: Array = field(default_factory=lambda: EMPTY_HASHES)
    sampled_strings: dict[str, int] = field(default_factory=dict)
    digit_widths: frozenset[int] = frozenset()
    two_digit_years: frozenset[int] = frozenset()
    time_zones: frozenset[str] = frozenset()
    maximum: float = -np.inf

    def __add__(self, other: "ColumnProfile") -> "ColumnProfile":
        hashes = np.concatenate([self.value_sample.hashes, other.value_sample.hashes])
        row_counts = np.concatenate([self.value_sample.row_counts, other.value_sample.row_counts])
        word_hashes = self.word_hashes
        if len(other.word_hashes):
            word_hashes = np.union1d(word_hashes, other.word_hashes)[: MAX_PLACEHOLDER_COUNT + 1]
        strings = self.sampled_strings | other.sampled_strings
        string_hashes = set(sorted(set(strings.values()))[:STRING_SAMPLE_SIZE])
        return ColumnProfile(
            counts=self.counts + other.counts,
            unit_counts=self.unit_counts + other.unit_counts,
            attached_unit_counts=self.attached_unit_counts + other.attached_unit_counts,
            value_sample=build_hash_sample(hashes, row_counts),
            word_hashes=word_hashes,
            sampled_strings={string: value for string, value in strings.items() if value in string_hashes},
            digit_widths=self.digit_widths | other.digit_widths,
            two_digit_years=self.two_digit_years | other.two_digit_years,
            time_zones=self.time_zones | other.time_zones,
            maximum=max(self.maximum, other.maximum),
        )

    @property
    def distinct_count(self) -> float:
        """The number of distinct values: exact up to `MAX_LEVELS`, and above it the k-minimum-values estimate."""
        hashes = self.value_sample.hashes
        return len(hashes) if len(hashes) < HASH_SAMPLE_SIZE else HASH_SAMPLE_SIZE * 2.0**64 / float(hashes[-1])

    @property
    def are_all_distinct(self) -> bool:
        """Whether several values were sampled, and each occurs in one row."""
        row_counts = self.value_sample.row_counts
        return bool(len(row_counts) > 1 and row_counts.max() == 1)

    @property
    def mean_word_count(self) -> float:
        """The mean number of words in the nonempty cells, of which there must be one."""
        return 1 + self.counts["spaces"] / self.counts["nonempty"]

    @property
    def has_fixed_width_codes(self) -> bool:
        """Whether all the strings of digits have one length, to which at least one is zero-padded."""
        return self.counts["zero_padded"] > 0 and len(self.digit_widths) == 1

    def is_nearly_all(self, count: int) -> bool:
        """Return whether ``count`` is `NEARLY_ALL_FRACTION` of the values that are present, or all but one."""
        present_count = self.counts["present"]
        return count > 0 and (count >= NEARLY_ALL_FRACTION * present_count or count == present_count - 1)
