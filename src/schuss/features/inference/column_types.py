"""Inferring a feature column's schema: the order in which the rules apply, and the general ones."""

from collections.abc import Sequence

from schuss.features.column_schema import ColumnSchema
from schuss.features.inference.dates import (
    add_calendar_rules,
    are_compact_dates,
    are_serial_dates,
    choose_day_first,
    match_periods,
)
from schuss.features.inference.evidence import ColumnEvidence, Decision
from schuss.features.inference.identifiers import (
    MIN_ID_COUNT,
    has_row_labels,
    is_id_candidate,
    is_nearly_distinct,
    match_codes,
)
from schuss.features.inference.levels import add_level_rules, build_category_schema, has_extra_levels
from schuss.features.inference.names import DATE_NAME, ID_NAME, STORED_INDEX, is_calendar_counter_name, is_suggestive
from schuss.features.inference.profile import ColumnProfile
from schuss.features.inference.quantities import are_numbers, choose_unit, match_durations, match_units
from schuss.options import Settings

# Strings are free text if they have few words and are mostly distinct, or have more words and many distinct values.
MIN_SHORT_TEXT_WORDS = 2
MIN_LONG_TEXT_WORDS = 4
MAX_LONG_LABEL_COUNT = 100


def infer_feature_schemas(columns: Sequence[ColumnEvidence], settings: Settings) -> dict[str, Decision]:
    """Return the decision for each column. Text that labels the rows is an id, unless no feature would be left."""
    decisions = {column.name: infer_schema(column, settings) for column in columns}
    if settings.defaults_version < 2:
        return decisions
    without_labels = dict(decisions)
    for column in columns:
        decision = decisions[column.name]
        if isinstance(decision, ColumnSchema) and decision.kind == "text" and has_row_labels(column):
            without_labels[column.name] = "id"
    has_features = any(isinstance(decision, ColumnSchema) for decision in without_labels.values())
    return without_labels if has_features else decisions


def infer_float_schema(name: str, defaults_version: int) -> ColumnSchema | None:
    """Return the schema of an undeclared column that was parsed as floats, or None if it depends on their values."""
    return None if is_suggestive(name, defaults_version) else ColumnSchema(name, "number")


def infer_schema(column: ColumnEvidence, settings: Settings) -> Decision:
    """Return a column's schema, or the reason to drop it. Raise `DataError` if the data is ambiguous."""
    name = column.name
    profile = column.profile
    counts = profile.counts
    is_undeclared = column.declared_kind is None and not column.is_duration
    are_floats = counts["parsed_as_float"] == counts["nonempty"] > 0
    if is_undeclared and are_floats and (schema := infer_float_schema(name, settings.defaults_version)):
        return schema

    is_numeric_date = counts["serial_date"] == counts["present"] > 0 and bool(DATE_NAME.search(name))
    if settings.defaults_version < 2:
        is_long = counts["long_integer"] + counts["long_float"] > counts["present"] / 2 and bool(ID_NAME.search(name))
        return _apply_general_rules(column, is_numeric_date, profile.are_all_distinct or is_long)
    is_numeric_date = (is_numeric_date and are_serial_dates(name, counts)) or are_compact_dates(column)
    if is_calendar_counter_name(name):
        column = column._replace(is_required=True)
    decision = None
    if counts["present"] and not (is_numeric_date or STORED_INDEX.fullmatch(name)):
        decision = match_codes(column) or match_periods(column) or match_durations(column) or match_units(column)
    decision = decision or _apply_general_rules(column, is_numeric_date, is_nearly_distinct(column, settings))
    if has_extra_levels(decision, column, settings):
        decision = ColumnSchema(name, "category")
    if isinstance(decision, ColumnSchema) and decision.kind in ("category", "hashed"):
        return add_level_rules(decision, profile, settings)
    if isinstance(decision, ColumnSchema) and decision.kind in ("date", "datetime", "time"):
        return add_calendar_rules(decision, profile)
    return decision


def _apply_general_rules(column: ColumnEvidence, is_numeric_date: bool, is_distinct: bool) -> Decision:
    """Try, in order: sparse, empty, number, time, date, boolean, text, id and category."""
    name = column.name
    profile = column.profile
    counts = profile.counts
    if counts["sparse"]:
        return ColumnSchema(name, "sparse")
    if counts["nonempty"] == 0:
        return "empty"
    if column.may_be_id and STORED_INDEX.fullmatch(name):
        return "id"
    kind = "date" if column.declared_kind is None and is_numeric_date else column.declared_kind
    unit = choose_unit(profile.unit_counts)
    if kind == "number" or (kind is None and are_numbers(profile, unit)):
        if is_distinct and column.may_be_id and ID_NAME.search(name) and not counts["fraction"]:
            return "id"
        return ColumnSchema(name, "number", unit) if counts["present"] else "empty"
    if kind in ("date", None) and profile.is_nearly_all(counts["time_of_day"]):
        return ColumnSchema(name, "time")
    if kind == "date" or (kind is None and profile.is_nearly_all(counts["date"])):
        day_first = choose_day_first(name, counts)
        return ColumnSchema(name, "datetime" if counts["with_time"] else "date", day_first=day_first)
    if kind is None and counts["boolean"] == counts["nonempty"]:
        return ColumnSchema(name, "boolean")
    if kind == "text" or (kind is None and _is_free_text(profile)):
        return ColumnSchema(name, "text")
    if is_distinct and is_id_candidate(column):
        return "id"
    return build_category_schema(column)


def _is_free_text(profile: ColumnProfile) -> bool:
    """Return whether strings have too many words and distinct values to be the levels of a category."""
    distinct_count = profile.distinct_count
    is_mostly_distinct = distinct_count >= MIN_ID_COUNT and distinct_count > profile.counts["nonempty"] / 2
    if profile.mean_word_count >= MIN_SHORT_TEXT_WORDS and is_mostly_distinct:
        return True
    return profile.mean_word_count >= MIN_LONG_TEXT_WORDS and distinct_count > MAX_LONG_LABEL_COUNT
