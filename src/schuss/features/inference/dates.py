"""The rules for columns of dates: numeric encodings, periods, field order, century, time zone and resolution."""

import itertools
from collections.abc import Collection
from dataclasses import replace

from schuss.errors import DataError, format_option
from schuss.features.column_schema import ColumnSchema
from schuss.features.inference.evidence import ColumnEvidence
from schuss.features.inference.names import is_date_name
from schuss.features.inference.profile import CellCounts, ColumnProfile
from schuss.io.parsing.dates import LOCAL_ZONE, NON_UTC_ZONE, POSIX_FIRST_YEAR

MIN_ROUND_COUNT = 10  # fewer values can all be round by chance
MAX_ROUND_FRACTION = 0.9
MAX_CELLS_PER_DISTANT_DATE = 20  # more than one in this many before 1990, and as many after 2030, suggest amounts
NEAR_FUTURE = range(31, 40)  # two-digit years that are rare in either century


def are_serial_dates(name: str, counts: CellCounts) -> bool:
    """Return whether numbers in the range of a spreadsheet's serial dates are dates, and not amounts."""
    count = counts["present"]
    spans_too_long = MAX_CELLS_PER_DISTANT_DATE * min(counts["before_1990"], counts["after_2030"]) > count
    is_round = count >= MIN_ROUND_COUNT and counts["round"] > MAX_ROUND_FRACTION * count
    has_cents = 2 * counts["cents"] > count and not name.lower().endswith(("time", "timestamp"))
    return is_date_name(name) and not (spans_too_long or is_round or has_cents)


def are_compact_dates(column: ColumnEvidence) -> bool:
    """Return whether a feature with the name of a date holds only numbers such as 20240131."""
    counts = column.profile.counts
    return counts["compact_date"] == counts["present"] > 0 and not column.is_target and is_date_name(column.name)


def match_periods(column: ColumnEvidence) -> ColumnSchema | None:
    """Return the schema of weeks, months or quarters such as ``2024-Q1``, and otherwise None."""
    counts = column.profile.counts
    if column.declared_kind not in (None, "date") or column.is_target:
        return None
    is_declared = column.declared_kind == "date"
    period_count = counts["period"]
    if counts["season"] == period_count and not is_declared:
        period_count = 0
    if counts["short_month"] and (is_declared or _are_consecutive_months(column.profile)):
        period_count += counts["short_month"]
    if period_count <= counts["date"] or not column.profile.is_nearly_all(period_count + counts["date"]):
        return None
    return ColumnSchema(column.name, "date", day_first=choose_day_first(column.name, counts), resolution="period")


def _are_consecutive_months(profile: ColumnProfile) -> bool:
    """Return whether values such as ``Jan-18`` cover most months of consecutive years, and are not days or codes."""
    years = profile.two_digit_years
    run_count = sum((year + 1) % 100 not in years for year in years)
    are_days = set(range(1, 29)) <= years <= set(range(1, 32))
    return run_count == 1 and not are_days and profile.distinct_count > max(12, 6 * (len(years) - 1))


def choose_day_first(name: str, counts: CellCounts) -> bool | None:
    """Return the field order that parses more dates, or None if it has no effect. Raise `DataError` if it is a tie."""
    if counts["day_first"] != counts["month_first"]:
        return counts["day_first"] > counts["month_first"]
    if counts["ambiguous_order"]:
        raise DataError(
            f"The dates in column {name!r} could be day first or month first. "
            f"Say which with {format_option('date_format', '%d/%m/%Y')} or {format_option('date_format', '%m/%d/%Y')}."
        )
    return None


def add_calendar_rules(schema: ColumnSchema, profile: ColumnProfile) -> ColumnSchema:
    """Return the ``schema`` of dates or times with its ``time_zone``, ``first_year`` and ``resolution``."""
    counts = profile.counts
    first_year = _choose_first_year(schema.name, profile.two_digit_years)
    schema = replace(schema, time_zone=_choose_time_zone(profile), first_year=first_year)
    if schema.kind == "time":
        return replace(schema, resolution="minute" if counts["between_hours"] else "default")
    if counts["nonzero_offset"] and counts["date"]:
        schema = replace(schema, kind="datetime" if counts["with_local_time"] else "date")
    is_monthly = counts["month_start"] == counts["date"] > 0 and profile.distinct_count > 2
    return replace(schema, resolution="period") if is_monthly else schema


def _choose_time_zone(profile: ColumnProfile) -> str:
    """Return the zone of typed timestamps, or else the one that the written UTC offsets imply."""
    counts = profile.counts
    if len(profile.time_zones) == 1:
        return min(profile.time_zones)
    if counts["nonzero_offset"]:
        return LOCAL_ZONE if counts["near_utc"] else NON_UTC_ZONE
    return "UTC" if counts["utc"] else LOCAL_ZONE


def _choose_first_year(name: str, two_digit_years: Collection[int]) -> int:
    """Return the start of the century that keeps the years together: the middle of the longest run of absent ones."""
    if not two_digit_years:
        return POSIX_FIRST_YEAR
    years = sorted(two_digit_years)
    absent_runs = [range(year + 1, next_year) for year, next_year in itertools.pairwise([*years, years[0] + 100])]
    *shorter_runs, longest_run = sorted(absent_runs, key=len)
    is_decisive = len(longest_run) >= 3 + 2 * max(map(len, shorter_runs), default=0)
    if not is_decisive:
        if not set(NEAR_FUTURE).isdisjoint(years):
            raise DataError(
                f"The dates in column {name!r} have two-digit years that cover most of a century, so 35 could be 1935 "
                f"or 2035. Write the years with four digits, or leave the column out with {format_option('ignore')}."
            )
        longest_run = next(run for run in absent_runs if NEAR_FUTURE.start in run or NEAR_FUTURE.start + 100 in run)
    middle_year = (longest_run[len(longest_run) // 2] + 50) % 100
    return middle_year + (2000 if middle_year < NEAR_FUTURE.stop else 1900) - 50
