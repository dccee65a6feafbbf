"""Encode one Python value with a term, without the fixed cost of Arrow and NumPy calls.

Plain numbers, dates in ISO 8601 or with slashes, the training levels and free text are encoded here. Any other value
goes through `Term.encode_batch`, whose result is cached.
"""

import bisect
import functools
import re
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime, time
from typing import Any, NamedTuple

import numpy as np

from schuss.features.column_schema import ColumnSchema
from schuss.features.table_batch import TableBatch
from schuss.features.targets import format_row_number
from schuss.features.terms.base import NO_FEATURE, AnyTerm
from schuss.features.terms.hashed import HashedTerm
from schuss.features.terms.numeric import NumericTerm
from schuss.features.terms.one_hot import OneHotTerm
from schuss.features.terms.pair import PairTerm
from schuss.features.terms.spline import SplineTerm
from schuss.io.formats.frames import to_arrow_column
from schuss.io.parsing.cells import ParseOptions, parse_column
from schuss.io.parsing.dates import CALENDAR_LEVELS, LOCAL_ZONE, NON_UTC_ZONE, SECONDS_PER_YEAR
from schuss.io.parsing.numbers import MAX_EXACT_INTEGER
from schuss.io.parsing.tokens import hash_word_sequence, split_words

MAX_CACHED_CELLS = 1024  # for each term
MAX_CACHED_LENGTH = 100

NUMBER_TYPES = frozenset({float, int, np.float64, np.int64, np.int32})
ISO_DATETIME = re.compile(r"\d{4}-\d\d-\d\d([T ]([01]\d|2[0-3]):\d\d(:\d\d(\.\d{1,6})?)?(Z|[-+]\d\d:[0-5]\d)?)?", re.A)
SLASHED_DATETIME = re.compile(r"(\d\d?)/(\d\d?)/(\d{4})(?: (\d\d?):(\d\d)(?::(\d\d))?)?", re.A)


class UnsupportedCellError(Exception):
    """The value needs the table reader, which parses it in the context of its row, or says why it is invalid."""


class CellEntries(NamedTuple):
    """The feature indices and values of one cell, and the counts that `EncodedBatch` has for it."""

    indices: Sequence[int]
    values: Sequence[float]
    unseen_count: int = 0
    missing_count: int = 0
    out_of_range_count: int = 0


type CellEncoder = Callable[[Any], CellEntries]
"""A function of a cell's value, which is None if it is missing. It may raise `UnsupportedCellError` or `DataError`."""


def build_cell_encoder(term: AnyTerm, options: ParseOptions, unseen_index: int) -> CellEncoder:
    """Return the counterpart of ``term.encode_batch``. The value of a pair is the tuple of its two cells."""
    if isinstance(term, PairTerm):
        return _build_pair_encoder(term, options)
    (column,) = term.input_columns
    encode_as_batch: CellEncoder = functools.partial(_encode_as_batch, term, options, unseen_index)
    if column.kind == "text":
        return _build_text_encoder(term, options, encode_as_batch) if isinstance(term, HashedTerm) else encode_as_batch
    encode_cached = _cache_results(encode_as_batch)
    if isinstance(term, NumericTerm) and column.kind == "number":
        return _build_number_encoder(term, options, encode_cached)
    if isinstance(term, OneHotTerm) and column.kind == "category":
        return _build_level_encoder(term, options, encode_cached)
    is_date = column.kind in ("date", "datetime")
    if isinstance(term, NumericTerm | OneHotTerm) and is_date and not (options.date_format or options.missing):
        return _build_date_encoder(term, encode_cached)
    return encode_cached


def get_na_numbers(options: ParseOptions) -> set[float]:
    """Return the numbers that denote a missing value."""
    return set(options.na_numbers.tolist()) if options.missing else set()


def _cache_results(encode_cell: CellEncoder) -> CellEncoder:
    """Return ``encode_cell`` with a cache of its latest results."""
    encode_with_cache = functools.lru_cache(MAX_CACHED_CELLS, typed=True)(lambda cell, text: encode_cell(cell))

    def encode_cached(cell: Any) -> CellEntries:
        text = str(cell)  # distinguishes equal values, such as 0.0 and -0.0, or one instant in two time zones
        return encode_with_cache(cell, text) if len(text) <= MAX_CACHED_LENGTH else encode_cell(cell)

    return encode_cached


def _parse_cells(column: ColumnSchema, options: ParseOptions, cells: Sequence[object]) -> TableBatch:
    """Return a batch of one column."""
    parsed = parse_column(to_arrow_column(cells), options, column.needs_text)
    return TableBatch(len(cells), {column.name: parsed}, format_row_number)


_parse_shared_cells = functools.lru_cache(4)(_parse_cells)
"""The terms of one date share its parsed form."""


def _encode_as_batch(term: AnyTerm, options: ParseOptions, unseen_index: int, cell: object) -> CellEntries:
    (column,) = term.input_columns
    is_shared = column.kind in ("date", "datetime", "time") and type(cell) is str
    batch = _parse_shared_cells(column, options, (cell,)) if is_shared else _parse_cells(column, options, [cell])
    entries = term.encode_batch(batch, unseen_index)
    slots = [(np.ravel(index).item(), float(np.ravel(value).item())) for index, value in entries.slots]
    indices = [index for index, _ in slots if index != NO_FEATURE]
    values = [value for index, value in slots if index != NO_FEATURE]
    if entries.sparse_rows is not None:
        indices += entries.sparse_rows.indices.tolist()
        values += entries.sparse_rows.data.tolist()
    out_of_range_count = term.count_out_of_range(batch) if isinstance(term, NumericTerm) else 0
    return CellEntries(indices, values, entries.unseen_count, entries.missing_count, out_of_range_count)


def _build_basis(term: NumericTerm) -> Callable[[float], CellEntries]:
    """Return the function of a value that is present, in the unit of the features."""
    lower, upper = term.limits
    first_index = term.feature_indices[0]
    knots = term.knots if isinstance(term, SplineTerm) else ()
    is_level_outside = isinstance(term, SplineTerm) and not term.is_linear
    is_trend = term.is_trend

    def evaluate_basis(value: float) -> CellEntries:
        is_out_of_range = not lower <= value <= upper
        if is_out_of_range and is_trend:
            value = min(max(value, lower), upper)
        if len(knots) < 2:
            return CellEntries([first_index], [1.0 if knots else value], 0, 0, is_out_of_range)
        left = bisect.bisect(knots, value, 1, len(knots) - 1) - 1
        fraction = (value - knots[left]) / (knots[left + 1] - knots[left])
        if is_level_outside:
            fraction = min(max(fraction, 0.0), 1.0)
        index = first_index + left
        return CellEntries([index, index + 1], [1 - fraction, fraction], 0, 0, is_out_of_range)

    return evaluate_basis


def _build_number_encoder(term: NumericTerm, options: ParseOptions, encode_cached: CellEncoder) -> CellEncoder:
    evaluate_basis = _build_basis(term)
    na_numbers = get_na_numbers(options)
    max_magnitude = 1 if term.column.unit == "%" else MAX_EXACT_INTEGER - 1

    def encode_number(cell: Any) -> CellEntries:
        if type(cell) in NUMBER_TYPES and abs(cell) <= max_magnitude and cell not in na_numbers:
            return evaluate_basis(float(cell))
        if isinstance(cell, str):  # its decimal mark depends on the row's other cells
            raise UnsupportedCellError
        return encode_cached(cell)

    return encode_number


def _build_level_encoder(term: OneHotTerm, options: ParseOptions, encode_cached: CellEncoder) -> CellEncoder:
    level_indices = term.find_level_indices(_parse_cells(term.column, options, term.levels)).tolist()
    feature_by_name = {
        level: term.feature_indices[index]
        for level, index in zip(term.levels, level_indices, strict=True)
        if index >= 0
    }

    def encode_level(cell: Any) -> CellEntries:
        index = feature_by_name.get(str(cell) if type(cell) is int else cell)
        return encode_cached(cell) if index is None else CellEntries([index], [1.0])

    return encode_level


def _build_text_encoder(term: HashedTerm, options: ParseOptions, encode_as_batch: CellEncoder) -> CellEncoder:
    na_word_sequences = set(map(split_words, options.na_strings.to_pylist()))

    def encode_text(cell: Any) -> CellEntries:
        words = split_words(cell) if type(cell) is str else ()
        if not words or words in na_word_sequences:
            return encode_as_batch(cell)
        indices = [index for index in term.find_features(hash_word_sequence(words)).tolist() if index != NO_FEATURE]
        return CellEntries(indices, [1.0] * len(indices))

    return encode_text


def _build_date_encoder(term: NumericTerm | OneHotTerm, encode_cached: CellEncoder) -> CellEncoder:
    encode_datetime = _build_trend_encoder(term) if isinstance(term, NumericTerm) else _build_calendar_encoder(term)

    def encode_date(cell: Any) -> CellEntries:
        moment = _parse_datetime(cell, term.column)
        entries = None if moment is None else encode_datetime(moment)
        return entries or encode_cached(cell)

    return encode_date


def _build_trend_encoder(term: NumericTerm) -> Callable[[datetime], CellEntries | None]:
    evaluate_basis = _build_basis(term)
    return lambda moment: evaluate_basis(moment.timestamp() / SECONDS_PER_YEAR)


def _build_calendar_encoder(term: OneHotTerm) -> Callable[[datetime], CellEntries | None]:
    """Return a function whose result is None for a month, weekday or hour that training did not have."""
    field = term.calendar_field
    entries_by_code = {
        CALENDAR_LEVELS[field].index(level): CellEntries([index], [1.0])
        for level, index in zip(term.levels, term.feature_indices, strict=True)
        if level in CALENDAR_LEVELS[field]
    }

    def encode_calendar_field(moment: datetime) -> CellEntries | None:
        code = moment.month - 1 if field == "month" else moment.weekday() if field == "weekday" else moment.hour
        return entries_by_code.get(code)

    return encode_calendar_field


def _parse_datetime(cell: Any, column: ColumnSchema) -> datetime | None:
    """Return ``cell`` in the column's time zone, or None if it has another format or needs that zone's rules."""
    try:
        moment = _parse_datetime_text(cell, column.day_first) if type(cell) is str else cell
        if not isinstance(moment, datetime):
            return datetime.combine(cell, time(), UTC) if type(cell) is date else None
        if moment.tzinfo is None:
            return moment.replace(tzinfo=UTC)
        if column.time_zone == "UTC":
            return moment.astimezone(UTC)
    except (ValueError, OverflowError):
        return None
    is_as_written = column.time_zone == LOCAL_ZONE or (column.time_zone == NON_UTC_ZONE and moment.utcoffset())
    return moment if is_as_written else None


def _parse_datetime_text(text: str, day_first: bool | None) -> datetime | None:
    """Return None for another format, and raise `ValueError` for a field that is out of range."""
    if ISO_DATETIME.fullmatch(text):
        return datetime.fromisoformat(text)
    if day_first is None or (match := SLASHED_DATETIME.fullmatch(text)) is None:
        return None
    first, second, year, hours, minutes, seconds = map(int, match.groups("0"))
    day, month = (first, second) if day_first else (second, first)
    return datetime(year, month, day, hours, minutes, seconds)


def _build_pair_encoder(pair: PairTerm, options: ParseOptions) -> CellEncoder:
    encode_first = build_cell_encoder(pair.first, options, NO_FEATURE)
    encode_second = build_cell_encoder(pair.second, options, NO_FEATURE)
    first_index = pair.feature_indices[0]
    stride = pair.shape[1]

    def encode_pair(cells: tuple[Any, Any]) -> CellEntries:
        first = encode_first(cells[0])
        second = encode_second(cells[1])
        indices = [first_index + row * stride + column for row in first.indices for column in second.indices]
        return CellEntries(indices, [left * right for left in first.values for right in second.values])

    return encode_pair
