"""The notes of a model's summary, which report how a table was read and what was dropped."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from schuss.errors import format_option
from schuss.features.column_schema import ColumnSchema
from schuss.features.inference.evidence import Decision
from schuss.features.inference.profile import ColumnProfile
from schuss.features.terms.base import AnyTerm
from schuss.features.terms.numeric import NumericTerm
from schuss.features.terms.one_hot import MISSING_LEVEL, OneHotTerm
from schuss.io.parsing.cells import ParseOptions
from schuss.io.parsing.dates import LOCAL_ZONE, NON_UTC_ZONE, expand_year
from schuss.io.parsing.levels import find_case_variants
from schuss.io.table import Table

COLUMN_HEADINGS = {
    "number": "Numbers",
    "boolean": "True or false",
    "category": "Categories (with their levels)",
    "hashed": "Categories with very many levels, hashed (with their buckets)",
    "date": "Dates, as a trend, month and weekday",
    "datetime": "Dates, as a trend, month, weekday and hour",
    "period": "Dates of weeks, months or quarters, as a trend and month",
    "time": "Times, by the hour",
    "minute": "Times, by the hour and as a number of hours",
    "text": "Free text, as hashed words and pairs (with their buckets)",
    "imputed": "Missing values filled with the mean, and marked",
    "missing_effect": "Missing values given an effect of their own",
    "missing_level": "Missing values taken as a level",
    "id": f"Left out as ids (list them under {format_option('features')}, {format_option('numeric')} or "
    f"{format_option('categorical')} to use them)",
    "empty": "Left out as empty",
    "extra": "Left out as not in the first file",
}
RULE_HEADINGS = {
    "codes": f"Numbers read as codes (list them under {format_option('numeric')} if they are quantities)",
    "merged": f"Levels merged despite letter case ({format_option('case_sensitive', True)} separates them)",
    "separate": f"Levels kept apart by letter case ({format_option('case_sensitive', False)} merges them)",
    "na": f"NA read as a level ({format_option('keep_default_missing', True)} makes it a missing value)",
    "years": "Two-digit years",
    "zone": "Local time",
}
UPDATE_PREFIX = "Last update: "
MAX_VARIANT_GROUPS = 3
MAX_LISTED_NAMES = 100


def describe_columns(
    terms: Sequence[AnyTerm], statistics: Sequence[Any], decisions: Mapping[str, Decision], tables: Sequence[Table]
) -> list[str]:
    """Return the notes that list the columns by type, those with missing values, and those that were dropped."""
    items: dict[str, list[str]] = defaultdict(list)
    for term, term_statistics in zip(terms, statistics, strict=True):
        for column in term.input_columns:
            heading: str = column.kind if column.resolution == "default" else column.resolution
            items[heading].append(_format_column(column, len(term.feature_indices)))
        if isinstance(term, NumericTerm) and term_statistics.missing_count:
            heading = "missing_effect" if term.type_tag == "spline" else "imputed"
            items[heading].append(f"{term.column.name} ({term_statistics.missing_count:,})")
        if isinstance(term, OneHotTerm) and term_statistics[MISSING_LEVEL]:
            items["missing_level"].append(f"{term.column.name} ({term_statistics[MISSING_LEVEL]:,.0f})")
    for name, decision in decisions.items():
        if isinstance(decision, str) and not (decision == "empty" and name.startswith("unnamed")):
            items[decision].append(name)
    items["extra"] = [name for table in tables[1:] for name in table.columns if not tables[0].has_column(name)]
    return _format_notes(COLUMN_HEADINGS, items)


def _format_column(column: ColumnSchema, feature_count: int) -> str:
    """Return the column's name, with its number of levels or buckets, or with its unit."""
    if column.kind in ("category", "hashed", "text"):
        return f"{column.name} ({feature_count:,})"
    return f"{column.name} (in {column.unit})" if column.unit else column.name


def describe_tables(tables: Sequence[Table], parse_options: ParseOptions, skipped_counts: Counter[str]) -> list[str]:
    """Return the readers' own notes, the decimal mark, and the counts of the rows that were skipped."""
    notes = [note for table in tables for note in table.notes]
    if parse_options.decimal == ",":
        notes.append("Numbers have a decimal comma.")
    return notes + [f"Rows left out for {reason}: {count:,}." for reason, count in skipped_counts.items()]


def describe_rules(
    terms: Sequence[AnyTerm], statistics: Sequence[Any], profiles: Mapping[str, ColumnProfile]
) -> list[str]:
    """Return the notes on the parsing rules that were inferred for codes, levels and dates."""
    items: dict[str, list[str]] = defaultdict(list)
    for term, term_statistics in zip(terms, statistics, strict=True):
        for column in term.input_columns:
            name = column.name
            profile = profiles.get(name) or ColumnProfile()
            is_category = isinstance(term, OneHotTerm) and column.kind == "category"
            if is_category and (groups := find_case_variants(term_statistics)):
                items["separate" if column.case_sensitive else "merged"].append(f"{name} ({_format_variants(groups)})")
            if column.kind == "hashed" and column.case_sensitive:
                items["separate"].append(name)
            if column.kind in ("category", "hashed") and 0 < profile.counts["present"] == profile.unit_counts[""]:
                items["codes"].append(name)
            if column.na_levels != "none" and profile.counts["na"]:
                items["na"].append(name)
            if column.kind in ("date", "datetime") and profile.two_digit_years:
                years = [expand_year(year, column.first_year) for year in profile.two_digit_years]
                items["years"].append(f"{name} ({min(years)} to {max(years)})")
            if column.time_zone != "UTC" and profile.counts["nonzero_offset"]:
                zone = "as written" if column.time_zone in (LOCAL_ZONE, NON_UTC_ZONE) else column.time_zone
                items["zone"].append(f"{name} ({zone})")
    return _format_notes(RULE_HEADINGS, items)


def _format_variants(groups: Sequence[Sequence[str]]) -> str:
    """Return the first `MAX_VARIANT_GROUPS` groups of strings that differ only in case, and the count of the rest."""
    examples = ["/".join(group) for group in groups[:MAX_VARIANT_GROUPS]]
    if len(groups) > MAX_VARIANT_GROUPS:
        examples.append(f"{len(groups) - MAX_VARIANT_GROUPS:,} more")
    return "; ".join(examples)


def describe_update(notes: Sequence[str], added_feature_count: int, skipped_counts: Counter[str]) -> list[str]:
    """Return the ``notes`` of training, followed by one on the latest update, which replaces any earlier update's."""
    changes = [f"{added_feature_count:,} new features"] if added_feature_count else []
    changes += [f"{count:,} rows left out for {reason}" for reason, count in skipped_counts.items()]
    training_notes = [note for note in notes if not note.startswith(UPDATE_PREFIX)]
    return [*training_notes, f"{UPDATE_PREFIX}{', '.join(changes)}."] if changes else training_notes


def _format_notes(headings: Mapping[str, str], items: Mapping[str, list[str]]) -> list[str]:
    """Return a sentence for each of ``headings`` that has ``items``, in the order of the headings."""
    return [f"{heading}: {_format_list(items[key])}." for key, heading in headings.items() if items.get(key)]


def _format_list(items: Iterable[str]) -> str:
    """Return the first `MAX_LISTED_NAMES` distinct ``items``, and the count of the rest."""
    names = list(dict.fromkeys(items))
    listing = ", ".join(names[:MAX_LISTED_NAMES])
    return f"{listing} and {len(names) - MAX_LISTED_NAMES:,} more" if len(names) > MAX_LISTED_NAMES else listing
