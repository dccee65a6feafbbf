"""The rules by which a category's strings become levels: letter case, zero padding and NA values."""

from dataclasses import replace

from schuss.features.column_schema import MAX_CODE_WIDTH, ColumnSchema
from schuss.features.inference.evidence import ColumnEvidence, Decision
from schuss.features.inference.profile import MAX_LEVELS, ColumnProfile
from schuss.io.parsing.cells import NaLevels
from schuss.io.parsing.levels import are_upper_case_codes, find_case_variants, is_case_significant
from schuss.options import Settings


def build_category_schema(column: ColumnEvidence) -> ColumnSchema:
    """Return the schema of a category, which is hashed if it has more than `MAX_LEVELS` levels."""
    return ColumnSchema(column.name, "hashed" if column.profile.distinct_count > MAX_LEVELS else "category")


def add_level_rules(schema: ColumnSchema, profile: ColumnProfile, settings: Settings) -> ColumnSchema:
    """Return a category's ``schema`` with its ``case_sensitive``, ``code_width`` and ``na_levels``."""
    schema = replace(schema, case_sensitive=is_case_sensitive(profile, settings))
    if profile.has_fixed_width_codes:
        schema = replace(schema, code_width=min(*profile.digit_widths, MAX_CODE_WIDTH))
    if settings.keep_default_missing is None and are_upper_case_codes(profile.sampled_strings):
        return replace(schema, na_levels="NA")
    return replace(schema, na_levels=get_na_levels(settings))


def is_case_sensitive(profile: ColumnProfile, settings: Settings) -> bool:
    """Return the option ``case_sensitive``, or else what the column's strings suggest."""
    if settings.case_sensitive is None:
        return is_case_significant(profile.sampled_strings)
    return bool(settings.case_sensitive)


def get_na_levels(settings: Settings) -> NaLevels:
    """Return which of the default NA values the options make levels."""
    return "none" if settings.keep_default_missing is None or settings.keep_default_missing else "all"


def has_extra_levels(decision: Decision, column: ColumnEvidence, settings: Settings) -> bool:
    """Return whether the options give a boolean or empty column further levels, which make it a category."""
    has_na_levels = column.profile.counts["na"] > 0 and get_na_levels(settings) == "all"
    if isinstance(decision, ColumnSchema) and decision.kind == "boolean":
        return has_na_levels or bool(settings.case_sensitive and find_case_variants(column.profile.sampled_strings))
    return has_na_levels and decision == "empty" and column.declared_kind in (None, "category")
