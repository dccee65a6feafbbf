"""Computing the `ColumnProfile` of one batch of a column.

Strings are examined once for each distinct value. A ``row_counts`` argument holds the number of rows of each.
"""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from schuss.data.blocks import Array, Csr
from schuss.features.inference.names import DATE_NAME, UNNAMED, is_id_name, is_suggestive
from schuss.features.inference.profile import (
    MAX_PLACEHOLDER_COUNT,
    STRING_SAMPLE_SIZE,
    CellCounts,
    CellProperty,
    ColumnProfile,
    HashSample,
    build_hash_sample,
)
from schuss.io.arrow import count_spaces, find_indices, from_numpy, is_nonempty, match_regex, pc, to_numpy
from schuss.io.parsing.cells import BOOLEAN_STRINGS, DictionaryColumn, ParsedColumn
from schuss.io.parsing.dates import (
    POSIX_FIRST_YEAR,
    SECONDS_PER_DAY,
    convert_serial_dates,
    is_month_start,
    parse_compact_dates,
)
from schuss.io.parsing.numbers import (
    MAX_EXACT_INTEGER,
    NUMBER_PATTERNS,
    ParsedNumbers,
    get_singular,
    parse_attached_units,
    parse_numbers,
)
from schuss.io.parsing.periods import match_seasons, parse_short_months
from schuss.io.parsing.tokens import hash_strings_64, mix_bits

SERIAL_DATE_1990 = 32_874
SERIAL_DATE_2030 = 47_484
SECONDS_PER_HOUR = SECONDS_PER_DAY // 24
MAX_SAMPLED_LENGTH = 100
OTHER_DECIMAL_MARK = {".": ",", ",": "."}


def compute_profile(name: str, column: ParsedColumn, *, is_finite: bool = False) -> ColumnProfile:
    """Return the profile of one batch of the column ``name``. ``is_finite`` is whether it is known to have no NaN."""
    if isinstance(column, Csr):
        return ColumnProfile(Counter({"sparse": 1}))
    if isinstance(column, DictionaryColumn):
        return _profile_strings(name, column)
    return _profile_floats(name, column, is_finite)


def _profile_floats(name: str, values: Array, is_finite: bool) -> ColumnProfile:
    """Return the profile of parsed floats. Their values matter only under a suggestive name."""
    count = len(values) if is_finite else len(values) - int(np.count_nonzero(np.isnan(values)))
    counts: CellCounts = Counter({"nonempty": count, "present": count, "parsed_as_float": count})
    unit_counts = Counter({"": count})
    if is_finite and values.dtype == np.float32:
        counts["float32"] = count
    if not is_suggestive(name):
        return ColumnProfile(counts, unit_counts)
    values = values[~np.isnan(values)].astype(float, copy=False)
    counts += _count_name_evidence(name, values)
    counts["fraction"] = counts["with_time"] = int(np.count_nonzero(values != np.floor(values)))
    maximum = float(values.max(initial=-np.inf))
    if not is_id_name(name):
        return ColumnProfile(counts, unit_counts, maximum=maximum)
    counts["long_float"] = int(np.count_nonzero(np.abs(values) > MAX_EXACT_INTEGER))
    sample = build_hash_sample(mix_bits(values.view(np.uint64)), np.ones(count))
    return ColumnProfile(counts, unit_counts, value_sample=sample, maximum=maximum)


def _count_name_evidence(name: str, values: Array) -> CellCounts:
    """Count the evidence that numbers under a suggestive name are indicators, row numbers or dates."""
    masks: dict[CellProperty, Array] = {"zero_or_one": (values == 0) | (values == 1)}
    if UNNAMED.fullmatch(name):
        masks |= {"negative": values < 0, "increasing": np.diff(values, prepend=-np.inf) > 0}
    if DATE_NAME.search(name):
        masks |= {
            "serial_date": ~np.isnan(convert_serial_dates(values)),
            "compact_date": ~np.isnan(parse_compact_dates(values)),
            "before_1990": values < SERIAL_DATE_1990,
            "after_2030": values > SERIAL_DATE_2030,
            "round": values % 10 == 0,
            "cents": (np.round(values, 2) == values) & (values % 0.25 > 0),
        }
    return Counter({key: int(np.count_nonzero(mask)) for key, mask in masks.items()})


def _profile_strings(name: str, column: DictionaryColumn) -> ColumnProfile:
    """Return the profile of strings. Each parser runs only if the cheaper ones leave cells unexplained."""
    row_counts = np.bincount(column.codes, minlength=len(column.distinct_values))
    nonempty_counts = row_counts * is_nonempty(column.folded)
    present_counts = nonempty_counts * ~column.numeric_missing_mask
    values = column.numbers.values
    number_counts = present_counts * ~np.isnan(values)
    has_non_numbers = number_counts.sum() < present_counts.sum()

    counts: CellCounts = Counter({"nonempty": int(nonempty_counts.sum()), "present": int(present_counts.sum())})
    counts["fraction"] = counts["with_time"] = int(number_counts @ (values % 1 > 0))
    if counts["nonempty"] < len(column.codes):
        counts["na"] = int(row_counts @ column.find_na_levels("NA"))
    unit_counts = _count_units(column.numbers, present_counts)
    attached_unit_counts: Counter[str] = Counter()
    digit_widths: frozenset[int] = frozenset()
    two_digit_years: frozenset[int] = frozenset()
    if number_counts.any():
        digit_widths = _count_digit_codes(column, number_counts, counts)
        if is_suggestive(name):
            counts += _count_name_evidence(name, values[column.codes][(number_counts > 0)[column.codes]])
    if has_non_numbers:
        counts["boolean"] = int(present_counts @ (find_indices(column.keys, BOOLEAN_STRINGS) >= 0))
        counts["spaces"] = int(nonempty_counts @ count_spaces(column.keys))
    if column.has_digits:
        attached_unit_counts = _count_measurements(column, present_counts, counts)
        if has_non_numbers or column.parse_options.date_format:
            counts["invalid_number"] = int((present_counts - number_counts) @ _find_invalid_numbers(column))
            two_digit_years = _count_dates(column, present_counts, counts)
        if counts["date"] < counts["present"] and unit_counts[""] < counts["present"]:
            two_digit_years |= _count_periods(column, present_counts, counts)
            _count_durations(column, present_counts, counts)

    value_sample, word_hashes, sampled_strings = _sample_strings(column, nonempty_counts, present_counts, number_counts)
    return ColumnProfile(
        counts=counts,
        unit_counts=unit_counts,
        attached_unit_counts=attached_unit_counts,
        value_sample=value_sample,
        word_hashes=word_hashes,
        sampled_strings=sampled_strings,
        digit_widths=digit_widths,
        two_digit_years=two_digit_years,
        time_zones=frozenset([column.time_zone] if column.time_zone else []),
        maximum=float(values[number_counts > 0].max(initial=-np.inf)),
    )


def _sample_strings(
    column: DictionaryColumn, nonempty_counts: Array, present_counts: Array, number_counts: Array
) -> tuple[HashSample, Array, dict[str, int]]:
    """Return the ``value_sample``, ``word_hashes`` and ``sampled_strings`` of a `ColumnProfile`."""
    is_used = nonempty_counts > 0
    hashes = hash_strings_64(column.keys.filter(from_numpy(is_used)))
    sample = build_hash_sample(hashes, nonempty_counts[is_used])
    is_word = (present_counts > number_counts)[is_used]
    word_hashes = sample.hashes if is_word.all() else np.unique(hashes[is_word])
    max_hash = sample.hashes[:STRING_SAMPLE_SIZE].max(initial=0)
    is_sampled = (hashes <= max_hash) & (present_counts > 0)[is_used]
    strings = column.distinct_values.take(from_numpy(np.flatnonzero(is_used)[is_sampled])).to_pylist()
    prefixes = (string[:MAX_SAMPLED_LENGTH] for string in strings)
    sampled_strings = dict(zip(prefixes, hashes[is_sampled].tolist(), strict=True))
    return sample, word_hashes[: MAX_PLACEHOLDER_COUNT + 1].copy(), sampled_strings


def _find_invalid_numbers(column: DictionaryColumn) -> Array:
    """Return a mask of the infinities and of numbers with the other decimal mark, which are errors, never levels."""
    pattern = NUMBER_PATTERNS[OTHER_DECIMAL_MARK[column.parse_options.decimal]]
    return match_regex(column.folded, pattern + r"|^[-+]?inf(inity)?$")


def _count_measurements(column: DictionaryColumn, row_counts: Array, counts: CellCounts) -> Counter[str]:
    """Return `ColumnProfile.attached_unit_counts`, and add to ``counts`` the non-integers among those numbers."""
    measurements = _parse_with_either_mark(column)
    counts["measurement_fraction"] = int(row_counts @ (measurements.values % 1 > 0))
    unit_counts: Counter[str] = Counter()
    for unit, count in _count_units(measurements, row_counts).items():
        unit_counts[get_singular(unit)] += count
    return unit_counts


def _parse_with_either_mark(column: DictionaryColumn) -> ParsedNumbers:
    """Return ``column.numbers_with_units``, plus those with the other decimal mark, which are errors, never levels."""
    mark = column.parse_options.decimal
    other_mark = OTHER_DECIMAL_MARK[mark]
    mask = np.isnan(column.numbers_with_units.values)
    if mask.any():
        mask &= match_regex(column.folded, rf"^-?\d+[{other_mark}]\d+ ?[a-z]")
    if not mask.any():
        return column.numbers_with_units
    strings = pc.if_else(from_numpy(mask), pc.replace_substring(column.folded, other_mark, mark), column.folded)
    return parse_attached_units(strings, mark, parse_numbers(strings, mark))


def _count_units(numbers: ParsedNumbers, row_counts: Array) -> Counter[str]:
    """Return the number of rows that hold a number in each unit. Bare numbers have the unit ``""``."""
    totals = np.bincount(numbers.unit_indices, row_counts * ~np.isnan(numbers.values), len(numbers.units))
    unit_counts: Counter[str] = Counter()
    for unit, count in zip(numbers.units, totals.tolist(), strict=True):
        unit_counts[unit] += int(count)
    return +unit_counts


def _count_digit_codes(column: DictionaryColumn, row_counts: Array, counts: CellCounts) -> frozenset[int]:
    """Add to ``counts`` the integers that are zero-padded or too long for a float. Return the lengths of all."""
    is_digits = to_numpy(pc.ascii_is_decimal(pc.ascii_ltrim(column.folded, "-"))) & (row_counts > 0)
    widths = to_numpy(pc.binary_length(column.folded))
    masks: dict[CellProperty, Array] = {
        "zero_padded": is_digits & (widths > 1) & to_numpy(pc.starts_with(column.folded, "0")),
        "long_integer": is_digits & (np.abs(column.numbers.values) >= MAX_EXACT_INTEGER),
    }
    counts.update(_count_rows(masks, row_counts))
    return frozenset(np.unique(widths[is_digits]).tolist())


def _count_dates(column: DictionaryColumn, row_counts: Array, counts: CellCounts) -> frozenset[int]:
    """Add to ``counts`` the evidence of dates and times. Return the distinct two-digit years."""
    day_first, month_first, time_of_day, utc_offset, two_digit_year = column.parse_datetimes()
    seconds = np.fmax(day_first, month_first)
    masks: dict[CellProperty, Array] = {"date": ~np.isnan(seconds), "time_of_day": ~np.isnan(time_of_day)}
    if not any(map(np.any, masks.values())):
        return frozenset()
    local_seconds = np.fmax(seconds, time_of_day) + np.nan_to_num(utc_offset)
    masks |= {
        "day_first": ~np.isnan(day_first),
        "month_first": ~np.isnan(month_first),
        "ambiguous_order": np.abs(day_first - month_first) > 0,
        "with_time": seconds % SECONDS_PER_DAY > 0,
        "with_local_time": local_seconds % SECONDS_PER_DAY > 0,
        "between_hours": local_seconds % SECONDS_PER_HOUR > 0,
        "first_hour": time_of_day < SECONDS_PER_HOUR,
        "month_start": is_month_start(local_seconds) | is_month_start(np.fmin(day_first, month_first)),
        "utc": utc_offset == 0,
        "near_utc": np.abs(utc_offset) <= SECONDS_PER_HOUR,
        "nonzero_offset": np.abs(utc_offset) > 0,
    }
    counts.update(_count_rows(masks, row_counts))
    return frozenset(np.unique(two_digit_year[(row_counts > 0) & ~np.isnan(two_digit_year)]).astype(int).tolist())


def _count_periods(column: DictionaryColumn, row_counts: Array, counts: CellCounts) -> frozenset[int]:
    """Add to ``counts`` the evidence of periods, and return their distinct two-digit years."""
    short_years = parse_short_months(column.folded, POSIX_FIRST_YEAR).short_year
    masks: dict[CellProperty, Array] = {"period": ~np.isnan(column.periods), "short_month": ~np.isnan(short_years)}
    if masks["period"].any():
        masks["season"] = match_seasons(column.folded)
    counts.update(_count_rows(masks, row_counts))
    return frozenset(short_years[masks["short_month"] & (row_counts > 0)].astype(int).tolist())


def _count_durations(column: DictionaryColumn, row_counts: Array, counts: CellCounts) -> None:
    """Add to ``counts`` the evidence of durations."""
    durations = column.durations
    masks: dict[CellProperty, Array] = {
        "duration": ~np.isnan(durations.values),
        "compound_duration": durations.is_compound,
        "two_fields": durations.has_two_fields,
    }
    if counts["time_of_day"]:
        masks["end_of_day"] = match_regex(column.folded, "^24:00(:00)?$")
    counts.update(_count_rows(masks, row_counts))


def _count_rows(masks: Mapping[CellProperty, Array], row_counts: Array) -> dict[CellProperty, int]:
    """Return the number of rows that have each property, given its mask over the distinct values."""
    return {key: int(row_counts @ mask) for key, mask in masks.items()}
