"""Parse dates and times of day as seconds since 1970, and compute their calendar fields."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from schuss.data.blocks import Array
from schuss.io.arrow import (
    EMPTY_STRING,
    StringArray,
    extract_groups,
    from_numpy,
    is_nonempty,
    match_regex,
    pc,
    select_masked,
    set_nulls,
    to_numpy,
)
from schuss.io.parsing.numbers import parse_numeric_group

EPOCH = date(1970, 1, 1)
SECONDS_PER_HOUR = 3600
SECONDS_PER_DAY = 86_400
SECONDS_PER_YEAR = 365.2425 * SECONDS_PER_DAY
POSIX_FIRST_YEAR = 1969  # `strptime` maps two-digit years to 1969 through 2068

LOCAL_ZONE = "local"
"""A pseudo time zone: each time is used as written, without its UTC offset."""

NON_UTC_ZONE = "local, not UTC"
"""Like `LOCAL_ZONE`, for training data so far from UTC that a time in UTC cannot be a local time."""

# Spreadsheets store a date as a serial number of days since 1899-12-30.
EPOCH_SERIAL = 25_569
MIN_SERIAL = 10_000  # 1927
MAX_SERIAL = 70_000  # 2091

MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
CALENDAR_LEVELS = {"month": MONTHS, "weekday": WEEKDAYS, "hour": tuple(f"{hour:02}" for hour in range(24))}

DATE_PREFIX_PATTERN = "|".join([*WEEKDAYS, *MONTHS, r"[tq]\d"]).lower()
"""The letters with which a date, a period or a time may begin."""

FORMAT_SAMPLE_SIZE = 50  # `date_format` applies to a column if it matches one of this many values
CAST_SAMPLE_SIZE = 16  # a failing cast is slow, so it is tried on this many values first

_MONTH_NAME = rf"(?:{'|'.join(MONTHS).lower()})[a-z]*"
_DATE_FIELD = rf"(?:\d{{1,4}}(?:st|nd|rd|th)?|{_MONTH_NAME})"
_DATETIME = (
    rf"^(?:(?:{'|'.join(WEEKDAYS).lower()})[a-z]*,? )?"
    rf"(?P<date>{_DATE_FIELD}[-/., ]+{_DATE_FIELD}[-/., ]+\d{{1,4}})?"
    r"(?:(?:^|t|,? )(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:\.\d+)?))?"
    r" ?(?P<meridiem>[ap]m)?"
    r" ?(?P<zone>z|utc|gmt)?(?:(?P<sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)?$"
)
_DIGIT_BEFORE_SEPARATOR = r"\d(st|nd|rd|th)?[-/:., ]"  # a cheap necessary condition for `_DATETIME`


class ParsedDatetimes(NamedTuple):
    """One entry for each string, with NaN where it does not apply.

    Attributes
    ----------
    day_first, month_first
        The seconds since 1970 in UTC, under either interpretation of ``01/02/2024``.
    time_of_day
        The seconds since midnight in UTC of a time without a date.
    utc_offset
        The UTC offset that the string states, in seconds.
    short_year
        The year as written, if it has two digits.
    """

    day_first: Array
    month_first: Array
    time_of_day: Array
    utc_offset: Array
    short_year: Array


class _Timestamp(NamedTuple):
    """One parsed string. The fields are as in `ParsedDatetimes`."""

    seconds: float = np.nan
    utc_offset: float = np.nan
    short_year: float = np.nan


class _DayNumbers(NamedTuple):
    """The days since 1970 of one date under either field order, and its year if that has two digits."""

    day_first: float = np.nan
    month_first: float = np.nan
    short_year: float = np.nan


def parse_dates(texts: StringArray, folded: StringArray, date_format: str | None, first_year: int) -> ParsedDatetimes:
    """Parse ``texts`` by ``date_format`` where it matches, and otherwise by the common formats.

    ``folded`` is ``texts`` in lower case, and empty for missing values. A two-digit year is placed in the century that
    starts at ``first_year``.
    """
    result = ParsedDatetimes(*np.full((len(ParsedDatetimes._fields), len(texts)), np.nan))
    is_unparsed = is_nonempty(folded)
    if date_format and _matches_format(texts, date_format, first_year):
        timestamps = [_parse_with_format(text, date_format, first_year) or _Timestamp() for text in texts.to_pylist()]
        result.day_first[:], result.utc_offset[:], result.short_year[:] = np.transpose(timestamps)
        result.month_first[:] = result.day_first
        is_unparsed &= np.isnan(result.day_first)
    elif (iso_result := _parse_iso(set_nulls(texts, ~is_unparsed))) is not None:
        seconds, utc_offsets = iso_result
        return result._replace(day_first=seconds, month_first=seconds, utc_offset=utc_offsets)
    is_unparsed &= match_regex(folded, _DIGIT_BEFORE_SEPARATOR)
    if is_unparsed.any() and (mask := is_unparsed & match_regex(folded, _DATETIME)).any():
        parsed = _parse_common_formats(select_masked(folded, mask), date_format, first_year)
        for output, values in zip(result, parsed, strict=True):
            output[mask] = values
    return result


def _matches_format(texts: StringArray, date_format: str, first_year: int) -> bool:
    """Return whether ``date_format`` matches any of the first `FORMAT_SAMPLE_SIZE` ``texts``."""
    return any(_parse_with_format(text, date_format, first_year) for text in texts[:FORMAT_SAMPLE_SIZE].to_pylist())


def _parse_with_format(text: str, date_format: str, first_year: int) -> _Timestamp | None:
    """Parse ``text`` with `datetime.strptime`, or return None."""
    has_year = re.search("%[YyGcxFD]", date_format)
    try:
        if has_year:
            parsed = datetime.strptime(text, date_format)
        else:  # Python 3.15 rejects %d without a year. 1904 admits February 29; the default of `strptime` is 1900.
            parsed = datetime.strptime(f"1904|{text}", f"%Y|{date_format}")
            parsed = parsed.replace(year=1900, day=28 if (parsed.month, parsed.day) == (2, 29) else parsed.day)
        short_year = np.nan
        if "%y" in date_format:
            short_year = parsed.year % 100
            parsed = parsed.replace(year=expand_year(parsed.year % 100, first_year))
    except (ValueError, re.error):
        return None
    offset = parsed.utcoffset()
    seconds = parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
    return _Timestamp(seconds, np.nan if offset is None else offset.total_seconds(), short_year)


def _parse_iso(texts: StringArray) -> tuple[Array, Array] | None:
    """Return the seconds and UTC offsets if all ``texts`` are ISO 8601. Arrow's cast is 30 times as fast as a regex."""
    with suppress(pa.ArrowInvalid):
        return _cast_to_seconds(texts, None), np.full(len(texts), np.nan)
    with suppress(pa.ArrowInvalid):
        seconds = _cast_to_seconds(texts, "UTC")
        suffixes = pc.utf8_slice_codeunits(pc.coalesce(texts, EMPTY_STRING), -len("+00:00")).dictionary_encode()
        offsets = np.array([_parse_utc_offset(suffix) for suffix in suffixes.dictionary.to_pylist()], float)
        return seconds, offsets[to_numpy(suffixes.indices)]
    return None


def _cast_to_seconds(texts: StringArray, time_zone: str | None) -> Array:
    """Cast ISO 8601 ``texts``, or raise `pa.ArrowInvalid`. They must state an offset if and only if ``time_zone``."""
    timestamp_type = pa.timestamp("us", time_zone)
    texts[:CAST_SAMPLE_SIZE].cast(timestamp_type)
    return to_numpy(texts.cast(timestamp_type).cast(pa.int64()), np.nan) / 1e6


def _parse_utc_offset(suffix: str) -> int:
    """Return the UTC offset in seconds at the end of an ISO 8601 string, or 0."""
    match = re.search(r"([-+])(\d\d):?(\d\d)?$", suffix)
    if match is None:
        return 0
    seconds = SECONDS_PER_HOUR * int(match[2]) + 60 * int(match[3] or 0)
    return -seconds if match[1] == "-" else seconds


def _parse_common_formats(texts: StringArray, date_format: str | None, first_year: int) -> ParsedDatetimes:
    """Parse ``texts`` that match `_DATETIME`. ``date_format`` only decides the order of day and month."""
    dates, hour, minute, second, meridiem, zone, sign, zone_hour, zone_minute = extract_groups(texts, _DATETIME)
    hours = parse_numeric_group(hour)
    hours = np.where(is_nonempty(meridiem), hours % 12 + 12 * match_regex(meridiem, "p"), hours)
    offset_minutes = 60 * parse_numeric_group(zone_hour) + parse_numeric_group(zone_minute)
    offsets = np.where(match_regex(sign, "-"), -60, 60) * offset_minutes
    seconds = SECONDS_PER_HOUR * hours + 60 * parse_numeric_group(minute) + parse_numeric_group(second) - offsets

    encoded_dates = dates.dictionary_encode()
    day_numbers = np.array([_parse_date(text, first_year) for text in encoded_dates.dictionary.to_pylist()])
    day_first, month_first, short_year = day_numbers[to_numpy(encoded_dates.indices)].T
    if date_format and (first_directive := re.match(r"%-?([dm])", date_format)):
        day_first = month_first = day_first if first_directive[1] == "d" else month_first
    return ParsedDatetimes(
        day_first=day_first * SECONDS_PER_DAY + seconds,
        month_first=month_first * SECONDS_PER_DAY + seconds,
        time_of_day=np.where(is_nonempty(dates), np.nan, seconds % SECONDS_PER_DAY),
        utc_offset=np.where(is_nonempty(zone) | is_nonempty(sign), offsets, np.nan),
        short_year=short_year,
    )


@lru_cache(2**16)
def _parse_date(text: str, first_year: int) -> _DayNumbers:
    """Parse a date of three fields, or an empty string."""
    if not text:
        return _DayNumbers()
    first, second, third = re.split(r"[-/., ]+", re.sub(r"(?<=\d)(st|nd|rd|th)", "", text))
    if first.isdigit() and len(first) == 4:
        days = _count_days(first, second, third)
        return _DayNumbers(days, days)
    year = third
    short_year = np.nan
    if len(third) == 2:
        short_year = int(third)
        year = str(expand_year(int(third), first_year))
    day_first = _count_days(year, second, first)
    month_first = _count_days(year, first, second)
    if first.isalpha():
        return _DayNumbers(month_first, month_first, short_year)
    if second.isalpha() or re.fullmatch(r"\d\d\.\d\d\.\d\d|\d+\. ?\d+\. ?\d{4}", text):  # dots imply day first
        return _DayNumbers(day_first, day_first, short_year)
    if re.fullmatch(r"\d+/\d+/\d+|\d+-\d+-\d+", text):
        return _DayNumbers(day_first, month_first, short_year)
    return _DayNumbers()


def expand_year(short_year: int, first_year: int) -> int:
    """Return the year that ends in ``short_year``, within the century that starts at ``first_year``."""
    return first_year + (short_year - first_year) % 100


def parse_month(text: str) -> int:
    """Return the number of a month that is written as digits or as an English name. Raise `ValueError` otherwise."""
    return int(text) if text.isdigit() else MONTHS.index(text[:3].title()) + 1


def _count_days(year: str, month: str, day: str) -> float:
    """Return the days since 1970, or NaN unless the fields are a valid date with a four-digit ``year``."""
    try:
        return (date(int(year), parse_month(month), int(day)) - EPOCH).days if len(year) == 4 else np.nan
    except ValueError:
        return np.nan


def get_utc_offsets(seconds: Array, time_zone: str) -> Array:
    """Return the UTC offset of ``time_zone`` at each timestamp, in seconds."""
    utc_seconds = np.nan_to_num(seconds).astype(np.int64)
    local_times = pc.local_timestamp(from_numpy(utc_seconds).cast(pa.timestamp("s", time_zone)))
    offsets: Array = to_numpy(local_times.cast(pa.int64())) - utc_seconds
    return offsets


def convert_serial_dates(numbers: Array) -> Array:
    """Return the seconds since 1970 of the ``numbers`` that could be spreadsheet dates, and NaN for the rest."""
    is_in_range = (numbers >= MIN_SERIAL) & (numbers < MAX_SERIAL)
    return np.where(is_in_range, np.round((numbers - EPOCH_SERIAL) * SECONDS_PER_DAY), np.nan)


def parse_compact_dates(numbers: Array) -> Array:
    """Return the seconds since 1970 of the ``numbers`` that are YYYYMMDD dates of 1900 to 2099, and otherwise NaN."""
    seconds = np.full(len(numbers), np.nan)
    mask = (numbers > 1900_00_00) & (numbers < 2100_00_00) & (numbers == np.floor(numbers))
    distinct, indices = np.unique(numbers[mask].astype(np.int64), return_inverse=True)
    days = [_count_days(text[:4], text[4:6], text[6:]) for text in map(str, distinct.tolist())]
    seconds[mask] = SECONDS_PER_DAY * np.array(days, float)[indices]
    return seconds


def compute_calendar_codes(seconds: Array, calendar_field: str) -> Array:
    """Return each timestamp's index in ``CALENDAR_LEVELS[calendar_field]``, or -1 for a missing value."""
    missing_mask = np.isnan(seconds)
    hours = np.floor(np.where(missing_mask, 0, seconds) / SECONDS_PER_HOUR).astype(np.int64)
    if calendar_field == "month":
        codes = hours.view("datetime64[h]").astype("datetime64[M]").view(np.int64) % 12
    elif calendar_field == "weekday":
        codes = (hours // 24 + EPOCH.weekday()) % 7
    else:
        codes = hours % 24
    return np.where(missing_mask, -1, codes)


def is_month_start(seconds: Array) -> Array:
    """Return a mask of the timestamps that are midnight on the first day of a month."""
    mask: Array = seconds % SECONDS_PER_DAY == 0
    days = (seconds[mask] // SECONDS_PER_DAY).astype(np.int64).view("datetime64[D]")
    mask[mask] = days == days.astype("datetime64[M]")
    return mask
