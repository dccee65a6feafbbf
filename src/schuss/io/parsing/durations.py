"""Parse durations: ``00:12:30``, ``26:03:04``, ``1 day, 2:03:04``, ``12:30``, ``PT1H5M``, ``1h 5m``."""

from typing import NamedTuple

import numpy as np

from schuss.data.blocks import Array
from schuss.io.arrow import StringArray, extract_groups, is_nonempty, match_regex, select_masked
from schuss.io.parsing.dates import SECONDS_PER_DAY, SECONDS_PER_HOUR
from schuss.io.parsing.numbers import parse_numeric_group

SECONDS_UNIT = "seconds"
LAST_FIELD_UNIT = "minutes of h:mm or seconds of m:ss"
"""The unit of a column in which every duration has two fields. ``1:30`` is 90 under either interpretation."""

_COLON_DURATION = (
    r"^(?:(?P<days>-?\d+) days?,? \+?)?(?P<sign>-)?"
    r"(?P<first>\d+):(?:(?P<middle>[0-5]\d):)?(?P<last>[0-5]\d(?:\.\d+)?)$"
)
_UNIT_DURATION = (
    r"^(?P<sign>-)?p?(?:(?P<days>\d+) ?d(?:ays?)?)?[t ]?(?:(?P<hours>\d+) ?h(?:rs?)?)? ?"
    r"(?:(?P<minutes>\d+) ?m(?:ins?)?)? ?(?:(?P<seconds>\d+(?:\.\d+)?) ?s(?:ecs?)?)?$"
)
_ISO_TIME_OR_SEVERAL_UNITS = r"^-?p.*t|[a-z] ?\d+ ?[a-z]"


class ParsedDurations(NamedTuple):
    """Each string's seconds, or NaN. ``is_compound`` is false for one that may be a number with a unit, like ``5m``."""

    values: Array
    has_two_fields: Array
    is_compound: Array


def parse_durations(texts: StringArray) -> ParsedDurations:
    """Parse trimmed, lower-case ``texts``. Two fields count as minutes and seconds."""
    values = np.full(len(texts), np.nan)
    has_two_fields = np.zeros(len(texts), bool)

    has_colons = match_regex(texts, _COLON_DURATION)
    if has_colons.any():
        days, sign, first, middle, last = extract_groups(select_masked(texts, has_colons), _COLON_DURATION)
        has_hours = is_nonempty(middle)
        leading = parse_numeric_group(first)
        minutes = np.where(has_hours, 60 * leading + parse_numeric_group(middle), leading)
        seconds = 60 * minutes + parse_numeric_group(last)
        values[has_colons] = SECONDS_PER_DAY * parse_numeric_group(days) + _parse_signs(sign) * seconds
        has_two_fields[has_colons] = ~has_hours

    has_units = match_regex(texts, _UNIT_DURATION)
    if has_units.any():
        has_units &= match_regex(texts, r"\d")  # every group of the pattern is optional
    if not has_units.any():
        return ParsedDurations(values, has_two_fields, has_colons)
    sign, *groups = extract_groups(select_masked(texts, has_units), _UNIT_DURATION)
    seconds = np.dot([SECONDS_PER_DAY, SECONDS_PER_HOUR, 60, 1], [parse_numeric_group(group) for group in groups])
    values[has_units] = _parse_signs(sign) * seconds
    is_compound = has_colons | (has_units & match_regex(texts, _ISO_TIME_OR_SEVERAL_UNITS))
    return ParsedDurations(values, has_two_fields, is_compound)


def _parse_signs(sign: StringArray) -> Array:
    """Return -1 where the group ``sign`` captured a minus, and otherwise 1."""
    return np.where(is_nonempty(sign), -1, 1)
