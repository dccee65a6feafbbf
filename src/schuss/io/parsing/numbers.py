"""Parse formatted numbers: ``1,200.50``, ``1.200,50``, ``$5``, ``(5)``, ``15%``, ``12 kg``."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from schuss.data.blocks import Array
from schuss.io.arrow import (
    EMPTY_STRING,
    StringArray,
    extract_groups,
    from_numpy,
    is_nonempty,
    match_regex,
    pc,
    select_masked,
    set_nulls,
    to_numpy,
)

MAX_EXACT_INTEGER = 2**53  # distinct larger integers can round to the same float64
CURRENCY_SYMBOLS = "$€£¥₹₩₽"
UNIT_SYMBOLS = CURRENCY_SYMBOLS + "%"
CURRENCY_CODES = "usd|eur|gbp|chf"
_PHYSICAL_UNITS = (
    "mg g kg t lb oz mm cm m km in ft yd mi m2 m3 sqm sqft ha ml cl l gal cc ms s sec min h hr hour day week wk "
    "month mo year yr mph kph km/h m/s kmpl km/l mpg rpm w kw mw wh kwh hp bhp v mah nm hz khz mhz ghz "
    "kb mb gb tb mbp px kcal k"
)
COMMON_UNITS = frozenset([*_PHYSICAL_UNITS.split(), *CURRENCY_CODES.split("|")])
"""Units in the singular. Any other suffix is a unit only if it follows a space, or fractional numbers."""

_THOUSANDS_SEPARATORS = {".": "[, ']", ",": "[. ']"}  # by decimal mark
_ATTACHED_UNIT = r"^([^a-z]*\d)([a-zμ][a-z/]{0,7}[23]?\)?)$"


def _build_number_pattern(decimal_mark: str) -> str:
    """Return the RE2 pattern of a number, with the groups ``prefix``, ``digits`` and ``suffix``."""
    separator = _THOUSANDS_SEPARATORS[decimal_mark]
    integer_part = rf"\d+|[1-9]\d{{0,2}}(?:{separator}\d{{2,3}})*{separator}\d{{3}}"  # pairs: Indian grouping
    return (
        rf"^(?P<prefix>\(?[-+\x{{2212}}]?(?:[{UNIT_SYMBOLS}] ?|(?:{CURRENCY_CODES}) ?)?[-\x{{2212}}]?)"
        rf"(?P<digits>(?:(?:{integer_part})(?:[{decimal_mark}]\d*)?|[{decimal_mark}]\d+)(?:e[-+]?\d+)?)"
        rf"(?P<suffix>(?: ?[{UNIT_SYMBOLS}]| ?°[cf]?| [a-zμ][a-z/]{{0,7}}[23]?)?[-)]?)$"
    )


NUMBER_PATTERNS = {decimal_mark: _build_number_pattern(decimal_mark) for decimal_mark in ".,"}


class ParsedNumbers(NamedTuple):
    """String ``i`` is ``values[i]``, or NaN, in the unit ``units[unit_indices[i]]``. A plain number's unit is empty."""

    values: Array
    unit_indices: Array
    units: list[str]


def parse_numbers(texts: StringArray, decimal_mark: str) -> ParsedNumbers:
    """Parse trimmed, lower-case ``texts``. A percentage becomes a fraction."""
    values = np.full(len(texts), np.nan)
    unit_indices = np.zeros(len(texts), np.int32)
    pattern = NUMBER_PATTERNS[decimal_mark]
    is_number = match_regex(texts, pattern)
    if not is_number.any():
        return ParsedNumbers(values, unit_indices, [""])
    prefixes, digits, suffixes = extract_groups(select_masked(texts, is_number), pattern)
    digits = pc.replace_substring_regex(digits, _THOUSANDS_SEPARATORS[decimal_mark], "")
    magnitudes = to_numpy(pc.replace_substring(digits, ",", ".").cast(pa.float64()))
    encoded_affixes = pc.binary_join_element_wise(prefixes, suffixes, EMPTY_STRING).dictionary_encode()
    affixes = encoded_affixes.dictionary.to_pylist()
    affix_indices = to_numpy(encoded_affixes.indices)
    divisors = np.array([_get_divisor(affix) for affix in affixes])
    values[is_number] = magnitudes / divisors[affix_indices]
    values[np.isinf(values)] = np.nan
    unit_indices[is_number] = affix_indices + 1
    return ParsedNumbers(values, unit_indices, ["", *(affix.strip("()+-\N{MINUS SIGN} ") for affix in affixes)])


def parse_attached_units(texts: StringArray, decimal_mark: str, numbers: ParsedNumbers) -> ParsedNumbers:
    """Extend ``numbers``, the result of `parse_numbers`, to the ``texts`` with no space before the unit: ``12kg``."""
    mask = np.isnan(numbers.values)
    if mask.any():
        mask &= match_regex(texts, _ATTACHED_UNIT)
    if not mask.any():
        return numbers
    separated = pc.replace_substring_regex(texts, _ATTACHED_UNIT, r"\1 \2")
    return parse_numbers(pc.if_else(from_numpy(mask), separated, texts), decimal_mark)


def get_singular(unit: str) -> str:
    """Return ``year`` for ``years``. Short units are unchanged, so ``ms`` does not become ``m``."""
    return unit.removesuffix("s") if len(unit) > 2 and unit.isalpha() else unit


def _get_divisor(affix: str) -> float:
    """Return the signed divisor that the characters around the digits imply, or NaN if they are inconsistent."""
    negation_count = sum(map(affix.count, "(-\N{MINUS SIGN}"))
    if negation_count > 1 or ("(" in affix) != (")" in affix):
        return np.nan
    return (-1.0) ** negation_count * (100 if "%" in affix else 1)


def parse_numeric_group(group: StringArray) -> Array:
    """Return the numbers that a regular expression's ``group`` captured, with 0 where it is empty."""
    return to_numpy(set_nulls(group, ~is_nonempty(group)).cast(pa.float64()))
