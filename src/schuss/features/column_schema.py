"""A column's type and parsing rules. A cell that does not conform raises an error that names its location."""

from dataclasses import dataclass
from typing import Literal, NoReturn, Self, TypedDict

import numpy as np

from schuss.data.blocks import Array
from schuss.errors import DataError, format_option
from schuss.features.table_batch import TableBatch
from schuss.io.arrow import StringArray, find_indices, to_string_array
from schuss.io.parsing.cells import BOOLEAN_STRINGS, DictionaryColumn, NaLevels, ParseOptions
from schuss.io.parsing.dates import (
    LOCAL_ZONE,
    NON_UTC_ZONE,
    POSIX_FIRST_YEAR,
    SECONDS_PER_DAY,
    ParsedDatetimes,
    convert_serial_dates,
    get_utc_offsets,
    parse_compact_dates,
)
from schuss.io.parsing.durations import LAST_FIELD_UNIT, SECONDS_UNIT
from schuss.io.parsing.levels import pad_codes
from schuss.io.parsing.numbers import CURRENCY_SYMBOLS, get_singular
from schuss.io.parsing.periods import parse_short_months
from schuss.schema import check_field

ColumnKind = Literal["number", "boolean", "date", "datetime", "time", "category", "hashed", "text", "sparse"]
Resolution = Literal["default", "period", "minute"]

BOOLEAN_LITERALS = to_string_array([*BOOLEAN_STRINGS.to_pylist(), "0", "1"])
"""The strings that a boolean column may hold: false at even indices, and true at odd ones."""

MAX_QUOTED_LENGTH = 1000  # of a cell in an error message
EXCERPT_LENGTH = 60
MAX_CODE_WIDTH = 100
FIRST_YEARS = range(1800, 2101)


class ColumnRecord(TypedDict):
    """The saved form of `ColumnSchema`."""

    name: str
    kind: ColumnKind
    unit: str
    day_first: bool | None
    case_sensitive: bool
    na_levels: NaLevels
    code_width: int
    time_zone: str
    first_year: int
    resolution: Resolution


@dataclass(frozen=True)
class ColumnSchema:
    """A column's name, type and parsing rules.

    Attributes
    ----------
    unit
        The symbol or word that a number may carry.
    day_first
        The field order of ``01/02/2024``, or None if no training date determined it.
    case_sensitive, na_levels
        Whether letter case distinguishes levels, and which NA values are levels.
    code_width
        The number of digits of zero-padded codes, or 0.
    time_zone
        The zone of the month, weekday and hour of a time with a UTC offset. `LOCAL_ZONE` and `NON_UTC_ZONE` take each
        time as written, and the latter rejects one in UTC.
    first_year
        The start of the century of two-digit years.
    resolution
        ``"period"`` for dates that stand for weeks, months or quarters; ``"minute"`` for times between full hours.
    """

    name: str
    kind: ColumnKind
    unit: str = ""
    day_first: bool | None = None
    case_sensitive: bool = False
    na_levels: NaLevels = "none"
    code_width: int = 0
    time_zone: str = "UTC"
    first_year: int = POSIX_FIRST_YEAR
    resolution: Resolution = "default"

    @property
    def needs_text(self) -> bool:
        """Whether the column must be read as strings, even if its cells look like numbers."""
        return self.kind not in ("number", "sparse")

    def get_dictionary(self, batch: TableBatch) -> DictionaryColumn:
        """Return the column's strings. A batch in which all are missing may have been parsed as floats."""
        column = batch.columns[self.name]
        if isinstance(column, DictionaryColumn):
            return column
        return DictionaryColumn(np.zeros(batch.row_count, np.int32), to_string_array([""]), ParseOptions())

    def get_keys(self, column: DictionaryColumn) -> StringArray:
        """Return the level key of each distinct value, which is empty for a missing value."""
        return pad_codes(column.get_keys(self.case_sensitive, self.na_levels), self.code_width)

    def parse_values(self, batch: TableBatch, *, keep_float32: bool = False) -> Array:
        """Return each row's number, boolean (0 or 1) or time in seconds as float64, with NaN for a missing value."""
        column = batch.columns[self.name]
        if isinstance(column, np.ndarray):
            if self.unit == "%" and (is_above_one := np.abs(column) > 1).any():
                row_index = int(is_above_one.argmax())
                self._raise_invalid_cell(batch.locate_row(row_index), f"{column[row_index]:g}")
            return column if keep_float32 else column.astype(float, copy=False)
        column = self.get_dictionary(batch)
        parse = {"number": self._parse_numbers, "boolean": self._parse_booleans}.get(self.kind, self._parse_seconds)
        values = np.where(column.numeric_missing_mask, np.nan, parse(column))
        is_invalid = np.isnan(values) & ~column.numeric_missing_mask
        if is_invalid.any() and (is_invalid_row := is_invalid[column.codes]).any():
            row_index = int(is_invalid_row.argmax())
            text = column.distinct_values[int(column.codes[row_index])].as_py()
            self._raise_invalid_cell(batch.locate_row(row_index), text)
        row_values: Array = values[column.codes]
        return row_values

    def parse_local_seconds(self, batch: TableBatch) -> Array:
        """Return `parse_values` for dates or times, shifted from UTC to ``time_zone``."""
        seconds = self.parse_values(batch)
        if self.time_zone == "UTC":
            return seconds
        column = self.get_dictionary(batch)
        offsets = column.parse_datetimes(self.first_year).utc_offset[column.codes]
        if self.time_zone == NON_UTC_ZONE and (is_utc := offsets == 0).any():
            location = batch.locate_row(int(is_utc.argmax()))
            raise DataError(
                f"The column {self.name!r} held local times with a UTC offset in training, but {location} is in UTC, "
                "so its local hour is unknown. Convert it to local time."
            )
        if self.time_zone not in (LOCAL_ZONE, NON_UTC_ZONE):  # a time without an offset is already local
            offsets = np.where(np.isnan(offsets), 0, get_utc_offsets(seconds, self.time_zone))
        local_seconds: Array = seconds + np.nan_to_num(offsets)
        return local_seconds % SECONDS_PER_DAY if self.kind == "time" else local_seconds

    def _parse_numbers(self, column: DictionaryColumn) -> Array:
        """Return each distinct value as a number, or NaN if it is not one or has another unit."""
        values, unit_indices, units = column.numbers_with_units if self.unit[:1].isalpha() else column.numbers
        allowed_units = ("", get_singular(self.unit))
        is_allowed = [
            get_singular(unit) in allowed_units or (not self.unit and unit in CURRENCY_SYMBOLS) for unit in units
        ]
        values = np.where(np.array(is_allowed)[unit_indices], values, np.nan)
        if self.unit == "%":  # a bare 15 might be 15% or 1500%
            is_bare = np.array([unit != "%" for unit in units])[unit_indices]
            values[is_bare & (np.abs(values) > 1)] = np.nan
        if self.unit in (SECONDS_UNIT, LAST_FIELD_UNIT):
            durations = column.durations
            is_duration = np.isnan(values) & (durations.has_two_fields | (self.unit == SECONDS_UNIT))
            values = np.where(is_duration, durations.values, values)
        return values

    def _parse_booleans(self, column: DictionaryColumn) -> Array:
        """Return each distinct value as 0 or 1, or NaN if it is not a boolean."""
        indices = find_indices(column.keys, BOOLEAN_LITERALS)
        return np.where(indices >= 0, indices % 2, np.nan)

    def _parse_seconds(self, column: DictionaryColumn) -> Array:
        """Return each distinct value in seconds since the epoch, or since midnight for a time; NaN if it is invalid."""
        datetimes = column.parse_datetimes(self.first_year)
        if self.kind == "time":
            return datetimes.time_of_day
        numbers = column.numbers.values
        fallback = np.fmax(convert_serial_dates(numbers), parse_compact_dates(numbers))
        if self.resolution == "period":
            periods = np.fmax(column.periods, parse_short_months(column.folded, self.first_year).seconds)
            fallback = np.where(np.isnan(periods), fallback, periods)
        seconds = self._select_field_order(datetimes)
        return np.where(np.isnan(seconds), fallback, seconds)

    def _select_field_order(self, datetimes: ParsedDatetimes) -> Array:
        """Return the day-first or the month-first interpretation, with NaN where the order is undetermined."""
        day_first = datetimes.day_first
        month_first = datetimes.month_first
        if self.day_first is not None:
            return day_first if self.day_first else month_first
        # Training did not determine the order, so this batch must.
        has_day_first = (np.isnan(month_first) > np.isnan(day_first)).any()
        has_month_first = (np.isnan(day_first) > np.isnan(month_first)).any()
        if has_day_first == has_month_first:
            return np.where(np.abs(day_first - month_first) > 0, np.nan, np.fmax(day_first, month_first))
        return day_first if has_day_first else month_first

    def _raise_invalid_cell(self, location: str, text: str) -> NoReturn:
        """Raise `DataError` for the cell ``text``, with the remedies that apply to this type."""
        expected = {"number": "numbers", "boolean": "true or false", "time": "times of day"}.get(self.kind, "dates")
        advice = ""
        if self.unit == "%":
            advice = " Other cells have a % sign; if those are the invalid ones, correct them."
        elif self.kind == "number" and ("," in text or "." in text):
            advice = f" If the decimal mark was inferred wrongly, set {format_option('decimal')}."
        elif expected == "dates":
            advice = f" If it is a date, give its format with {format_option('date_format')}."
        if self.unit:
            expected += f" in {self.unit}"
        if len(text) > MAX_QUOTED_LENGTH:
            problem = f"{len(text):,} characters that start with {text[:EXCERPT_LENGTH]!r}. Correct the cell"
        else:
            problem = f"{text!r}. Correct the cell, or declare it a missing value with {format_option('missing')}"
        raise DataError(
            f"The column {self.name!r} holds {expected}, but {location} has {problem}, or train with the "
            f"column under {format_option('categorical')} or {format_option('ignore')}.{advice}"
        )

    def to_dict(self) -> ColumnRecord:
        return ColumnRecord(
            name=self.name,
            kind=self.kind,
            unit=self.unit,
            day_first=self.day_first,
            case_sensitive=self.case_sensitive,
            na_levels=self.na_levels,
            code_width=self.code_width,
            time_zone=self.time_zone,
            first_year=self.first_year,
            resolution=self.resolution,
        )

    @classmethod
    def from_dict(cls, record: ColumnRecord, path: str) -> Self:
        """Invert `to_dict`, or raise `ModelFileError`. ``path`` locates the record in error messages."""
        code_width = record["code_width"]
        first_year = record["first_year"]
        time_zone = record["time_zone"]
        check_field(f"{path}.code_width", code_width, 0 <= code_width <= MAX_CODE_WIDTH, f"0 to {MAX_CODE_WIDTH}")
        check_field(f"{path}.first_year", first_year, first_year in FIRST_YEARS, "1800 to 2100")
        check_field(f"{path}.time_zone", time_zone, _is_time_zone(time_zone), "the name of a time zone")
        return cls(
            name=record["name"],
            kind=record["kind"],
            unit=record["unit"],
            day_first=record["day_first"],
            case_sensitive=record["case_sensitive"],
            na_levels=record["na_levels"],
            code_width=code_width,
            time_zone=time_zone,
            first_year=first_year,
            resolution=record["resolution"],
        )


def _is_time_zone(name: str) -> bool:
    """Return whether ``name`` is a valid `ColumnSchema.time_zone`."""
    if name in ("UTC", LOCAL_ZONE, NON_UTC_ZONE):
        return True
    try:
        get_utc_offsets(np.zeros(1), name)
    except ValueError:
        return False
    return bool(name)
