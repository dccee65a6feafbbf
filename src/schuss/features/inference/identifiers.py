"""The rules for columns that identify rows or entities: row numbers, ids, row labels and numeric codes."""

import math
import re

from schuss.features.inference.evidence import ColumnEvidence, Decision
from schuss.features.inference.levels import build_category_schema, is_case_sensitive
from schuss.features.inference.names import ID_NAME, is_code_name, is_id_name, is_quantity_name
from schuss.features.inference.profile import ColumnProfile
from schuss.options import Settings

MIN_ID_COUNT = 10  # fewer rows can be all distinct by chance
NEARLY_DISTINCT_FRACTION = 0.9
CASE_SENSITIVE_DISTINCT_FRACTION = 0.99  # the distinct count is then an estimate from a sample
MIN_INCREASING_FRACTION = 0.95  # of row numbers
MAX_ROW_LABEL_WORDS = 4
MIN_SHORT_TEXT_COUNT = 100  # fewer distinct short texts share too few words to estimate their coefficients
MAX_CELLS_PER_CODE = 20  # fewer zero-padded or long integers than one in this many are outliers, not evidence


def is_id_candidate(column: ColumnEvidence) -> bool:
    """Return whether distinct values would make ``column`` an id: it has an id's name, or enough of them."""
    return column.may_be_id and bool(ID_NAME.search(column.name) or column.profile.distinct_count >= MIN_ID_COUNT)


def is_nearly_distinct(column: ColumnEvidence, settings: Settings) -> bool:
    """Return whether the values are distinct enough to be ids. Under an id's name, a few duplicates are allowed."""
    profile = column.profile
    if profile.are_all_distinct or profile.counts["long_float"] > profile.counts["present"] / 2:
        return True
    distinct_count = profile.distinct_count
    min_fraction = NEARLY_DISTINCT_FRACTION if is_id_name(column.name) else math.inf
    if profile.sampled_strings and is_case_sensitive(profile, settings):
        distinct_count *= len(profile.sampled_strings) / len(set(profile.sampled_strings.values()))
        min_fraction = min(min_fraction, CASE_SENSITIVE_DISTINCT_FRACTION)
    return distinct_count > 1 and distinct_count >= min_fraction * profile.counts["nonempty"]


def has_row_labels(column: ColumnEvidence) -> bool:
    """Return whether a text column names its rows, as ``Mazda RX4`` in a small table or ``Order 17`` in any."""
    profile = column.profile
    if not (column.may_be_id and profile.are_all_distinct and profile.mean_word_count <= MAX_ROW_LABEL_WORDS):
        return False
    templates = {re.sub(r"\d+", "0", string) for string in profile.sampled_strings}
    is_numbered = len(templates) == 1 and min(templates)[:1].isalpha()
    return is_numbered or profile.counts["nonempty"] < MIN_SHORT_TEXT_COUNT


def has_code_format(column: ColumnEvidence) -> bool:
    """Return whether integers are zero-padded, or too long for a float, in more than a few cells.

    Fixed-width exports pad quantities too, so under a name such as ``age`` or ``amount`` the format is no evidence.
    """
    profile = column.profile
    if is_quantity_name(column.name) or not _are_integers(profile):
        return False
    counts = profile.counts
    code_count = counts["zero_padded"] + counts["long_integer"]
    return profile.has_fixed_width_codes or MAX_CELLS_PER_CODE * code_count >= counts["present"]


def match_codes(column: ColumnEvidence) -> Decision | None:
    """Return the decision for integers that are row numbers, ids or codes, and otherwise None."""
    profile = column.profile
    counts = profile.counts
    if column.declared_kind or column.is_target or column.is_duration or not _are_integers(profile):
        return None
    if column.may_be_id and column.is_unnamed_first and _are_row_numbers(profile):
        return "id"
    is_indicator = counts["zero_or_one"] >= counts["present"]
    has_code_name = is_code_name(column.name) and not is_indicator and not counts["long_float"]
    if not (has_code_name or has_code_format(column)):
        return None
    is_distinct = profile.distinct_count >= NEARLY_DISTINCT_FRACTION * counts["nonempty"]
    if is_distinct and is_id_candidate(column):
        return "id"
    if is_distinct and column.is_required and not counts["zero_padded"]:
        return None  # as a category, each level would have one row
    return build_category_schema(column)


def _are_integers(profile: ColumnProfile) -> bool:
    """Return whether most values are numbers, and all of those are integers without a unit."""
    count = profile.unit_counts[""]
    is_majority = 2 * count > profile.counts["present"]
    return count == profile.unit_counts.total() and is_majority and not profile.counts["fraction"]


def _are_row_numbers(profile: ColumnProfile) -> bool:
    """Return whether integers count up from 0 or 1. They may skip rows, or restart as in a few concatenated files."""
    counts = profile.counts
    row_count = counts["present"]
    starts_low = counts["zero_or_one"] > 0 and not counts["negative"]
    is_increasing = counts["increasing"] >= MIN_INCREASING_FRACTION * row_count
    ends_near_row_count = row_count / 4 <= profile.maximum < 2 * row_count
    return row_count >= MIN_ID_COUNT and starts_low and is_increasing and ends_near_row_count
