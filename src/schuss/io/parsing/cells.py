"""Parse one batch of one column, before the column's type is inferred.

Plain numbers become a float64 array, or stay float32, with NaN for missing values. Anything else becomes a
`DictionaryColumn`, so that each distinct string is parsed only once.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa

from schuss.data.blocks import Array, Csr
from schuss.io.arrow import (
    EMPTY_STRING,
    StringArray,
    find_indices,
    from_numpy,
    get_offsets,
    is_nonempty,
    is_number_type,
    match_regex,
    pc,
    set_nulls,
    to_numpy,
    to_string_array,
)
from schuss.io.parsing.dates import DATE_PREFIX_PATTERN, POSIX_FIRST_YEAR, ParsedDatetimes, get_utc_offsets, parse_dates
from schuss.io.parsing.durations import ParsedDurations, parse_durations
from schuss.io.parsing.levels import fold_case, normalize_unicode, to_level_keys
from schuss.io.parsing.numbers import (
    CURRENCY_CODES,
    MAX_EXACT_INTEGER,
    ParsedNumbers,
    parse_attached_units,
    parse_numbers,
)
from schuss.io.parsing.periods import parse_periods
from schuss.io.parsing.tokens import tokenize_texts

DEFAULT_NA_VALUES = ("", "na", "n/a", "n.a.", "nan", "nat", "null", "<na>", "#n/a", "(null)", "\\n", "?")
"""The case-folded strings that denote a missing value in any column."""

NUMERIC_NA_VALUES = to_string_array(["none", "nil", "missing", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "."])
"""Strings that denote a missing number or date. In a categorical column they are levels."""

COMMON_NA_VALUES = "", "NA", "N/A", "n/a", "null", "NULL", "?"
"""The case-sensitive NA values that the direct conversions to float recognize."""

BOOLEAN_STRINGS = to_string_array(["false", "true", "no", "yes"])
INVISIBLE_CHARACTERS = "\0\N{ZERO WIDTH SPACE}\ufeff"
CAST_SAMPLE_SIZE = 64  # a failing cast is slow, so it is tried on this many values first
MIN_EXPANDED_INTEGER = 1e9  # Arrow may format a larger float with an exponent

NaLevels = Literal["none", "NA", "all"]
"""Which `DEFAULT_NA_VALUES` are levels of a categorical column. An empty cell never is."""


@dataclass(frozen=True)
class ParseOptions:
    """How a table formats its values. The fields are the options of the same names."""

    decimal: str = "."
    missing: tuple[str, ...] = ()
    date_format: str | None = None
    keep_default_missing: bool | None = None

    @cached_property
    def na_strings(self) -> StringArray:
        """The case-folded default and explicit NA values."""
        return fold_case(to_string_array([*DEFAULT_NA_VALUES, *(value.strip() for value in self.missing)]))

    @cached_property
    def explicit_na_strings(self) -> StringArray:
        """The case-folded strings that are missing values even where the default NA values are levels."""
        return fold_case(to_string_array(["", *(value.strip() for value in self.missing)]))

    @cached_property
    def na_numbers(self) -> Array:
        """The explicit NA values as numbers, such as -999, with NaN for the others."""
        texts = to_string_array(self.missing)
        return np.concatenate([parse_numbers(texts, mark).values for mark in {".", self.decimal}])

    def replace_na_numbers(self, values: Array) -> Array:
        """Return ``values`` with NaN for `na_numbers`."""
        if not self.missing:
            return values
        with np.errstate(over="ignore"):
            na_numbers = self.na_numbers.astype(values.dtype)  # float32 data holds a value such as -999.9 rounded
        return np.where(np.isin(values, na_numbers), np.nan, values)


class HashedTokens(NamedTuple):
    """The bucket indicators of each string's words and bigrams, and the counts of the most frequent of those."""

    buckets: Csr
    phrase_counts: Counter[str]


def _shared_property[Value](compute: Callable[["DictionaryColumn"], Value]) -> "cached_property[Value]":
    """Like `cached_property`, but computed once for all the columns that `DictionaryColumn.take` derives."""

    @wraps(compute)
    def get_value(column: "DictionaryColumn") -> Value:
        if compute.__name__ not in column._shared_values:
            column._shared_values[compute.__name__] = compute(column)
        value: Value = column._shared_values[compute.__name__]
        return value

    return cached_property(get_value)


@dataclass(frozen=True, eq=False, repr=False)
class DictionaryColumn:
    """A dictionary-encoded text column: row ``i`` is ``distinct_values[codes[i]]``.

    The properties and methods return one entry for each distinct value, not for each row. ``time_zone`` is set for a
    column of typed timestamps, whose distinct values are in UTC.
    """

    codes: Array
    distinct_values: StringArray
    parse_options: ParseOptions
    time_zone: str | None = None
    _datetimes_by_first_year: dict[int, ParsedDatetimes] = field(default_factory=dict)
    _shared_values: dict[str, Any] = field(default_factory=dict)

    def take(self, row_indices: Array) -> Self:
        """Return the rows at ``row_indices``. They share this column's dictionary and cached properties."""
        return replace(self, codes=self.codes[row_indices])

    @_shared_property
    def folded(self) -> StringArray:
        """The case-folded values. A missing value is empty."""
        folded = fold_case(self.distinct_values)
        missing_mask = find_indices(folded, self.parse_options.na_strings) >= 0
        return pc.coalesce(set_nulls(folded, missing_mask), EMPTY_STRING) if missing_mask.any() else folded

    @_shared_property
    def keys(self) -> StringArray:
        """The case-insensitive level keys. A missing value is empty."""
        return to_level_keys(self.folded)

    def find_na_levels(self, na_levels: NaLevels) -> Array:
        """Return a mask of the default NA values that are levels. The option ``keep_default_missing`` overrides."""
        if self.parse_options.keep_default_missing is not None:
            na_levels = "none" if self.parse_options.keep_default_missing else "all"
        if na_levels == "none" or not (mask := ~is_nonempty(self.folded)).any():
            return np.zeros(len(self.distinct_values), bool)
        folded = fold_case(self.distinct_values)
        if na_levels == "NA":
            mask &= find_indices(folded, to_string_array(["na"])) >= 0
        return mask & (find_indices(folded, self.parse_options.explicit_na_strings) < 0)

    def get_keys(self, case_sensitive: bool, na_levels: NaLevels) -> StringArray:
        """Return the level keys. A missing value is empty."""
        is_na_level = self.find_na_levels(na_levels)
        if not (case_sensitive or is_na_level.any()):
            return self.keys
        normalized = normalize_unicode(self.distinct_values) if case_sensitive else fold_case(self.distinct_values)
        is_level = is_nonempty(self.folded) | is_na_level
        return to_level_keys(pc.if_else(from_numpy(is_level), normalized, EMPTY_STRING))

    @_shared_property
    def has_digits(self) -> bool:
        """Whether any value could be a number or a date. This cheap test spares most columns the full patterns."""
        pattern = rf"^(?:\d|(?:[^a-z]|{CURRENCY_CODES}|{DATE_PREFIX_PATTERN}).*\d)"
        return bool(match_regex(self.folded, r"\d" if self.parse_options.date_format else pattern).any())

    @_shared_property
    def numbers(self) -> ParsedNumbers:
        """The values as formatted numbers."""
        if not self.has_digits:
            return ParsedNumbers(np.full(len(self.folded), np.nan), np.zeros(len(self.folded), int), [""])
        return parse_numbers(self.folded, self.parse_options.decimal)

    @_shared_property
    def numbers_with_units(self) -> ParsedNumbers:
        """Like `numbers`, but also with attached units. In most columns such values are codes, like ``12b``."""
        return parse_attached_units(self.folded, self.parse_options.decimal, self.numbers)

    @_shared_property
    def durations(self) -> ParsedDurations:
        """The values as durations."""
        return parse_durations(self.folded)

    @_shared_property
    def periods(self) -> Array:
        """The start of each week, month or quarter with a four-digit year, in seconds since 1970, or NaN."""
        return parse_periods(self.folded)

    def parse_datetimes(self, first_year: int = POSIX_FIRST_YEAR) -> ParsedDatetimes:
        """Return the values as dates and times, with two-digit years in the century that starts at ``first_year``."""
        if first_year not in self._datetimes_by_first_year:
            parsed = parse_dates(self.distinct_values, self.folded, self.parse_options.date_format, first_year)
            if self.time_zone:
                parsed = parsed._replace(utc_offset=get_utc_offsets(parsed.day_first, self.time_zone))
            self._datetimes_by_first_year[first_year] = parsed
        return self._datetimes_by_first_year[first_year]

    @_shared_property
    def hashed_tokens(self) -> HashedTokens:
        """The values as hashed bags of words and bigrams."""
        tokens = tokenize_texts(self.folded)
        return HashedTokens(tokens.hash_ngrams(), tokens.count_frequent_phrases())

    @_shared_property
    def numeric_missing_mask(self) -> Array:
        """A mask of the values that are missing in a column of numbers or dates."""
        mask: Array = ~is_nonempty(self.folded) | (find_indices(self.folded, NUMERIC_NA_VALUES) >= 0)
        if self.parse_options.missing:
            mask |= np.isin(self.numbers.values, self.parse_options.na_numbers)
        return mask


ParsedColumn = Array | DictionaryColumn | Csr  # the features of a LIBSVM file are one sparse column


def parse_column(column: pa.Array | Csr, options: ParseOptions, as_text: bool) -> ParsedColumn:
    """Convert ``column`` to floats if that loses nothing, and otherwise, or if ``as_text``, to a dictionary."""
    if isinstance(column, Csr):
        return column
    if isinstance(column, pa.DictionaryArray):
        if "string" in str(column.type):
            return _parse_dictionary(column, options, as_text)
        column = column.dictionary_decode()
    if isinstance(column, pa.DurationArray):
        column = pc.divide(column, pa.scalar(1, pa.duration("s")))
    time_zone = None
    if isinstance(column, pa.TimestampArray):
        time_zone = column.type.tz
        column = column.cast(pa.timestamp("us"), safe=False)
    if is_number_type(column.type):
        is_float = isinstance(column, pa.DoubleArray | pa.FloatArray)
        floats = column if is_float else column.cast(pa.float64(), safe=False)
        values = options.replace_na_numbers(to_numpy(floats, np.nan))
        if not (as_text or _has_inexact_integers(column.type, values) or np.count_nonzero(np.isinf(values))):
            return values
        options = replace(options, decimal=".")
        if is_float:
            column = set_nulls(column, np.isnan(to_numpy(column)))
    texts = cast_to_strings(column)
    if not as_text and (numbers := _parse_plain_numbers(texts, options.decimal)) is not None:
        return options.replace_na_numbers(numbers)
    encoded = (pc.coalesce(texts, EMPTY_STRING) if texts.null_count else texts).dictionary_encode()
    distinct_values = pc.utf8_trim(pc.utf8_trim_whitespace(encoded.dictionary), INVISIBLE_CHARACTERS)
    return DictionaryColumn(to_numpy(encoded.indices), distinct_values, options, time_zone)


def _parse_dictionary(column: pa.DictionaryArray, options: ParseOptions, as_text: bool) -> Array | DictionaryColumn:
    """Parse each string that occurs in ``column`` once, in the order of first occurrence."""
    used = column.indices.dictionary_encode(null_encoding="encode")
    parsed = parse_column(cast_to_strings(column.dictionary).take(used.dictionary), options, as_text)
    assert not isinstance(parsed, Csr)
    return parsed.take(to_numpy(used.indices))


def _has_inexact_integers(arrow_type: pa.DataType, values: Array) -> bool:
    """Return whether converting integers of ``arrow_type`` to the floats ``values`` may have merged distinct ones."""
    is_wide_integer = arrow_type in (pa.int64(), pa.uint64()) or getattr(arrow_type, "scale", None) == 0
    return bool(is_wide_integer and np.count_nonzero(np.abs(values) >= MAX_EXACT_INTEGER))


def cast_to_strings(column: pa.Array) -> StringArray:
    """Format ``column`` as text. A float that is an exact integer is written in full, never with an exponent."""
    if pa.types.is_dictionary(column.type):
        return cast_to_strings(column.dictionary).take(column.indices)
    texts = column.cast(pa.string())
    if isinstance(column, pa.DoubleArray):
        values = to_numpy(column)
        magnitudes = np.abs(values)
        mask = (magnitudes >= MIN_EXPANDED_INTEGER) & (magnitudes <= MAX_EXACT_INTEGER) & (values == np.floor(values))
        if mask.any():
            integers = from_numpy(values[mask].astype(np.int64))
            return pc.replace_with_mask(texts, from_numpy(mask), integers.cast(pa.string()))
    return texts


def _parse_plain_numbers(texts: StringArray, decimal_mark: str) -> Array | None:
    """Return the values if each is a finite plain number or in `COMMON_NA_VALUES`, and otherwise None.

    The result is None too if all values are missing, or if they may be codes.
    """
    first_text = (len(texts) and texts[0].as_py()) or ""
    if first_text[:1].isalpha() and first_text.strip().lower() not in DEFAULT_NA_VALUES:
        return None  # much faster than a failing cast
    for should_clean in (False, True):
        with suppress(pa.ArrowInvalid):
            _cast_to_floats(texts[:CAST_SAMPLE_SIZE], decimal_mark, should_clean)
            values = _cast_to_floats(texts, decimal_mark, should_clean)
            is_plain = not (np.isinf(values).any() or np.isnan(values).all() or _has_digit_codes(texts, values))
            return values if is_plain else None
    return None


def _cast_to_floats(texts: StringArray, decimal_mark: str, should_clean: bool) -> Array:
    """Cast ``texts``, or raise `pa.ArrowInvalid`. ``should_clean`` first trims them and removes NA values."""
    if should_clean:
        texts = pc.ascii_trim_whitespace(texts)
        texts = set_nulls(texts, find_indices(texts, to_string_array(COMMON_NA_VALUES)) >= 0)
    if decimal_mark == ",":
        texts = pc.replace_substring(texts, ".", "!")  # a point is a thousands separator, and must fail the cast
        texts = pc.replace_substring(texts, ",", ".")
    return to_numpy(texts.cast(pa.float64()), np.nan)


def _has_digit_codes(texts: StringArray, values: Array) -> bool:
    """Return whether ``values`` are integers, of which one does not reproduce its text: zero-padded, or too long."""
    has_fractions = np.count_nonzero(values != np.floor(values)) > np.count_nonzero(np.isnan(values))
    if has_fractions:
        return False
    offsets = get_offsets(texts)
    data = np.frombuffer(texts.buffers()[2] or b"", np.uint8)
    first_bytes = data[offsets[:-1][np.diff(offsets) > 1]]
    is_possible = np.isin(first_bytes, list(b"0 ")).any() or (np.abs(values) >= MAX_EXACT_INTEGER).any()
    return bool(is_possible and match_regex(texts, r"^\s*(0\d+|-?\d{16,})\s*$").any())
