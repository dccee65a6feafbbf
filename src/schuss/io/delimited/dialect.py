"""Infer how the lines of a delimited file split into fields: the separator, the quoting and whitespace alignment."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

from schuss.data.limits import MAX_ROW_BYTES
from schuss.errors import OptionError, format_option
from schuss.io.file_options import WHITESPACE_ALIGNED
from schuss.io.table import TableHints, normalize_name
from schuss.options import Settings

SEPARATORS = "\t;|,"  # a tie goes to the earlier separator, which is less likely to occur within a value
SEPARATOR_ALIASES = {"\\t": "\t", "tab": "\t", "space": " "}
NUMERIC_FIELD = re.compile(r"[-+(\N{MINUS SIGN}$€£]{0,2}[.,]?\d[\d.,:/ -]*(?:[eE][-+]?\d+)?[%)]?")
SEVERAL_NUMBERS = re.compile(r"\s*(?:[-+]?[.,]?\d[\d.,eE+-]*+|\?|NA)(?: +(?:[-+]?[.,]?\d[\d.,eE+-]*+|\?|NA))+\s*")
PADDING_PATTERN = r"(?<![^ \r\n]) ++| ++(?![^\r\n])"  # spaces at either end of a line, or after another space
QUOTED_FIELD_PATTERN = r'(?<![^ \r\n])"(?:[^"]++|"")*+"'

SAMPLE_ROW_COUNT = 60
HEADER_SEARCH_ROW_COUNT = 30
MAX_NAME_LENGTH = 500  # longer fields are truncated before they are normalized and cached
MIN_ALIGNED_REGULARITY = 0.8

# A dialect that gives several columns scores its regularity, which is at most 1, plus these bonuses.
NAMES_BONUS = 1.0
TRAINING_DIALECT_BONUS = 0.01
# A dialect that gives one column is always regular, so it gets a fixed score.
SINGLE_COLUMN_SCORE = 0.25
SINGLE_COLUMN_COMMA_BONUS = 0.1


class CsvRow(NamedTuple):
    """The fields of a row, and the 0-based half-open range of its lines."""

    fields: list[str]
    start_line: int
    stop_line: int

    @property
    def is_blank(self) -> bool:
        return not any(map(str.strip, self.fields))


class CsvDialect(NamedTuple):
    """How lines split into fields. If ``is_aligned``, any run of spaces and tabs is one ``separator``, a space."""

    separator: str
    is_quoted: bool
    is_aligned: bool = False

    def remove_padding(self, text: str) -> str:
        """Return ``text`` with exactly one separator between fields. Line numbers are unchanged."""
        if not self.is_aligned:
            return text
        text = text.replace("\t", " ")
        if self.is_quoted and '"' in text:
            return re.sub(f"({QUOTED_FIELD_PATTERN})|{PADDING_PATTERN}", r"\1", text)
        return re.sub(PADDING_PATTERN, "", text)

    def split_rows(self, text: str, *, strict: bool = False) -> Iterator[CsvRow]:
        """Parse ``text`` with the `csv` module, which unlike Arrow accepts ragged rows and reports line numbers."""
        csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_BYTES))
        quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE
        reader = csv.reader(
            io.StringIO(self.remove_padding(text), newline=""),
            delimiter=self.separator,
            quoting=quoting,
            skipinitialspace=self.separator != " ",
            strict=strict,
        )
        start_line = 0
        for fields in reader:
            yield CsvRow(fields, start_line, reader.line_num)
            start_line = reader.line_num


class _ScoredDialect(NamedTuple):
    """The first non-blank ``rows`` under one dialect. ``regularity`` is the fraction that have the modal width."""

    dialect: CsvDialect
    rows: list[CsvRow]
    score: float = -1
    regularity: float = 0
    has_expected_names: bool = False


def infer_dialect(head: str, settings: Settings, hints: TableHints) -> tuple[CsvDialect, list[CsvRow]]:
    """Return the best-scoring dialect for the file's ``head`` that the options allow, and the first non-blank rows."""
    separator = _parse_separator(settings.separator)
    may_be_aligned = separator in (None, " ") and not hints.is_legacy(settings)
    aligned_dialect = CsvDialect(" ", settings.quoting is not False, is_aligned=True)
    dialects = _list_delimited_dialects(head, separator, settings.quoting, hints)
    if may_be_aligned and (separator or WHITESPACE_ALIGNED in hints.options):
        dialects.insert(0, aligned_dialect)
    best = max((_score_dialect(head, dialect, hints) for dialect in dialects), key=lambda scored: scored.score)
    if may_be_aligned and separator is None and best.rows and _may_be_undersplit(best, hints):
        aligned = _score_dialect(head, aligned_dialect, hints)
        if _is_aligned_table(aligned):
            best = aligned
    return best.dialect, best.rows


def _parse_separator(option: str | None) -> str | None:
    """Return the character that the option ``separator`` names, or None if it is not set."""
    if option is None:
        return None
    separator = SEPARATOR_ALIASES.get(option, option)
    if len(separator) != 1 or not separator.isascii() or separator in '"\r\n\0':
        raise OptionError(
            f"{format_option('separator')} must be one character, such as ';' or 'tab', not {separator!r}."
        )
    return separator


def _list_delimited_dialects(
    head: str, explicit_separator: str | None, quoting: bool | None, hints: TableHints
) -> list[CsvDialect]:
    """Return the candidate dialects without alignment, in order of preference."""
    dialects = []
    for separator in explicit_separator or dict.fromkeys(SEPARATORS + (hints.separator or "")):
        if quoting is not None:
            dialects.append(CsvDialect(separator, quoting))
            continue
        if "quoting" in hints.options and separator == hints.separator:
            dialects.append(CsvDialect(separator, hints.options["quoting"]))
        dialects.append(CsvDialect(separator, separator != "\t" or _has_valid_quotes(head)))
    return dialects


def _score_dialect(head: str, dialect: CsvDialect, hints: TableHints) -> _ScoredDialect:
    """Split ``head`` by ``dialect``, and score the result by its regularity and its agreement with ``hints``."""
    nonblank_rows = (row for row in dialect.split_rows(head) if not row.is_blank)
    rows = list(itertools.islice(nonblank_rows, SAMPLE_ROW_COUNT))
    if not rows:
        return _ScoredDialect(dialect, rows)
    width = get_modal_width(rows)
    regularity = sum(len(row.fields) == width for row in rows) / len(rows)
    was_aligned = WHITESPACE_ALIGNED in hints.options
    is_training_dialect = dialect.separator == hints.separator and dialect.is_aligned == was_aligned
    if width > 1:
        score = regularity + TRAINING_DIALECT_BONUS * is_training_dialect
    else:
        score = SINGLE_COLUMN_SCORE + SINGLE_COLUMN_COMMA_BONUS * (dialect.separator == ",")
        if is_training_dialect and len(hints.names) == 1 and hints.has_header is False:
            score += NAMES_BONUS  # the model's only input column, without the target
    header_candidates = (row for row in rows[:HEADER_SEARCH_ROW_COUNT] if (len(row.fields) > 1) == (width > 1))
    has_expected_names = any(count_expected_names(row, hints) for row in header_candidates)
    return _ScoredDialect(dialect, rows, score + NAMES_BONUS * has_expected_names, regularity, has_expected_names)


def _may_be_undersplit(scored: _ScoredDialect, hints: TableHints) -> bool:
    """Return whether whitespace may separate further fields: there is one column, or one holds aligned numbers."""
    if scored.has_expected_names:
        return False
    if get_modal_width(scored.rows) == 1:
        return scored.score < NAMES_BONUS
    return scored.dialect.separator != hints.separator and any(
        _matches_majority(SEVERAL_NUMBERS, column) and any("  " in cell.strip() for cell in column)
        for column in _iter_columns(scored.rows)
    )


def _is_aligned_table(scored: _ScoredDialect) -> bool:
    """Return whether splitting at whitespace gives several columns, with the expected names or regular and numeric."""
    is_regular = scored.regularity >= MIN_ALIGNED_REGULARITY or scored.has_expected_names
    if not is_regular or get_modal_width(scored.rows) <= 1:
        return False
    columns = _iter_columns(scored.rows)
    return scored.has_expected_names or any(_matches_majority(NUMERIC_FIELD, column) for column in columns)


def _iter_columns(rows: list[CsvRow]) -> Iterator[tuple[str, ...]]:
    """Transpose the ``rows`` that have the modal width."""
    width = get_modal_width(rows)
    return zip(*(row.fields for row in rows if len(row.fields) == width), strict=True)


def _matches_majority(pattern: re.Pattern[str], cells: tuple[str, ...]) -> bool:
    """Return whether ``pattern`` fully matches more than half of ``cells``."""
    return 2 * sum(bool(pattern.fullmatch(cell)) for cell in cells) > len(cells)


def _has_valid_quotes(head: str) -> bool:
    """Return whether a tab-separated file uses quotes as CSV does. In many, quotes are literal characters."""
    if '"' not in head:
        return True
    try:
        # The appended row closes a quoted field that the end of ``head`` truncates.
        return all(CsvDialect("\t", is_quoted=True).split_rows(head + '\n"x"\t""', strict=True))
    except csv.Error:
        return False


def get_modal_width(rows: list[CsvRow]) -> int:
    """Return the most frequent field count. A tie goes to the larger, since title rows have few fields."""
    width_counts = Counter(len(row.fields) for row in rows)
    return max(width_counts, key=lambda width: (width_counts[width], width))


def count_expected_names(row: CsvRow, hints: TableHints) -> int:
    """Count the ``hints.names`` in ``row``, except those that may be column numbers."""
    column_numbers = () if hints.has_header else {str(number) for number in range(1, len(row.fields) + 1)}
    keys = {normalize_name(name) for name in hints.names if name not in column_numbers}
    if not keys:
        return 0
    return len(keys.intersection(normalize_name(field[:MAX_NAME_LENGTH]) for field in set(row.fields)))
