"""The rules for numeric columns: plain numbers, numbers with a unit, and durations."""

import re
from collections import Counter

from schuss.errors import DataError, format_option
from schuss.features.column_schema import ColumnSchema
from schuss.features.inference.evidence import ColumnEvidence
from schuss.features.inference.names import is_duration_name
from schuss.features.inference.profile import MAX_PLACEHOLDER_COUNT, ColumnProfile
from schuss.io.parsing.durations import LAST_FIELD_UNIT, SECONDS_UNIT
from schuss.io.parsing.numbers import COMMON_UNITS, UNIT_SYMBOLS

MAX_NUMERIC_LEVEL_COUNT = 30  # more distinct numbers are a quantity however often they recur
MAX_UNIT_COUNT = 5  # more distinct suffixes are words or the letters of codes, not units
ORDINAL_LABEL = re.compile(r"[1-6]G|\d+0s")  # network generations and decades, which resemble grams and seconds
MAX_ORDINAL_LABEL_COUNT = 12


def choose_unit(unit_counts: Counter[str]) -> str:
    """Return the most frequent unit: a symbol however rare, or a word that outnumbers the bare numbers."""
    bare_count = unit_counts[""]
    candidates = [
        (count, unit) for unit, count in unit_counts.items() if unit and (unit in UNIT_SYMBOLS or count > bare_count)
    ]
    return max(candidates, default=(0, ""))[1]


def are_numbers(profile: ColumnProfile, unit: str) -> bool:
    """Return whether nearly all values are numbers in ``unit``, or most are and the rest are a few placeholders."""
    number_count = profile.counts["invalid_number"]
    number_count += sum(count for key, count in profile.unit_counts.items() if key == unit or key in UNIT_SYMBOLS)
    if profile.is_nearly_all(number_count):
        return True
    word_count = len(profile.word_hashes)
    is_varied = profile.distinct_count - word_count > min(MAX_NUMERIC_LEVEL_COUNT, max(4, number_count / 2))
    return is_varied and 2 * number_count > profile.counts["present"] and 0 < word_count <= MAX_PLACEHOLDER_COUNT


def match_durations(column: ColumnEvidence) -> ColumnSchema | None:
    """Return the schema of durations, or None if the values are not durations or are probably times of day."""
    profile = column.profile
    counts = profile.counts
    if column.declared_kind not in (None, "number") or not (column.is_duration or counts["compound_duration"]):
        return None
    if column.is_duration:
        return ColumnSchema(column.name, "number", SECONDS_UNIT)
    if column.declared_kind is None:
        if not profile.is_nearly_all(counts["duration"]):
            return None
        may_be_times = counts["time_of_day"] + counts["end_of_day"] >= counts["duration"]
        is_within_first_hour = counts["first_hour"] == counts["time_of_day"] and profile.distinct_count > 1
        if may_be_times and not (is_within_first_hour or is_duration_name(column.name)):
            return None
    unit = LAST_FIELD_UNIT if counts["two_fields"] == counts["duration"] else SECONDS_UNIT
    return ColumnSchema(column.name, "number", unit)


def match_units(column: ColumnEvidence) -> ColumnSchema | None:
    """Return the schema of numbers whose unit is a word, as in ``12kg``, or None. Raise `DataError` for mixed units."""
    profile = column.profile
    unit_counts = Counter({unit: count for unit, count in profile.attached_unit_counts.items() if unit[:1].isalpha()})
    is_majority = unit_counts.total() > profile.unit_counts[""]
    if column.declared_kind not in (None, "number") or not is_majority or len(unit_counts) > MAX_UNIT_COUNT:
        return None
    if column.declared_kind is None and not _are_measurements(profile, unit_counts):
        return None
    if len(unit_counts) > 1:
        max_level_count = min(MAX_NUMERIC_LEVEL_COUNT, max(3, profile.counts["present"] / 2))
        if column.declared_kind is None and profile.distinct_count <= max_level_count:
            return None  # a few recurring sizes, such as 330 ml and 1.5 l
        listing = ", ".join(f"{count:,} in {unit!r}" for unit, count in unit_counts.most_common())
        raise DataError(
            f"The column {column.name!r} holds numbers in different units: {listing}. Convert them to one unit, "
            f"or train with the column under {format_option('categorical')} or {format_option('ignore')}."
        )
    (singular_unit,) = unit_counts
    written_unit = choose_unit(profile.unit_counts)
    return ColumnSchema(
        column.name, "number", written_unit if written_unit.startswith(singular_unit) else singular_unit
    )


def _are_measurements(profile: ColumnProfile, unit_counts: Counter[str]) -> bool:
    """Return whether numbers with the suffixes in ``unit_counts`` are measurements, rather than codes or labels."""
    are_few = profile.distinct_count <= MAX_ORDINAL_LABEL_COUNT
    if are_few and all(map(ORDINAL_LABEL.fullmatch, profile.sampled_strings)):
        return False
    are_mostly_fractions = 2 * profile.counts["measurement_fraction"] > unit_counts.total()
    is_plausible = are_mostly_fractions or COMMON_UNITS.issuperset(unit_counts)
    return is_plausible and profile.is_nearly_all(unit_counts.total() + profile.unit_counts[""])
