"""Map the strings of a categorical column to level keys. Strings with equal keys are the same level."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from schuss.data.blocks import Array
from schuss.io.arrow import (
    StringArray,
    find_indices,
    from_numpy,
    get_data_bytes,
    match_regex,
    pc,
    select_masked,
    to_string_array,
)

_SCIENTIFIC_INTEGER = r"^-?[1-9](\.\d+)?e\+1\d$"  # Arrow's format for a float of 11 to 20 digits
_UPPER_CASE_CODE = re.compile(r"[A-Z][A-Z\d]{1,4}")
_INNER_CAPITAL = re.compile(r"[a-z]\d*[A-Z]")
_WORD_OR_SPACE = re.compile(r"[a-z]{3}|\s")
MIN_MIXED_CASE_FRACTION = 0.2


class MergedLevel(NamedTuple):
    """A level's most frequent string, and the total weight of all its strings."""

    name: str
    weight: float


def fold_case(texts: StringArray) -> StringArray:
    """Convert ``texts`` to lower case and to Unicode form NFKD."""
    if get_data_bytes(texts).isascii():
        return pc.ascii_lower(texts)
    return pc.utf8_lower(pc.utf8_normalize(texts, "NFKD"))


def normalize_unicode(texts: StringArray) -> StringArray:
    """Convert ``texts`` to Unicode form NFKD."""
    return texts if get_data_bytes(texts).isascii() else pc.utf8_normalize(texts, "NFKD")


def to_level_keys(texts: StringArray) -> StringArray:
    """Remove what does not distinguish levels: repeated spaces, a final period, and float notation for an integer."""
    data = get_data_bytes(texts)
    if b"e+1" in data and (mask := match_regex(texts, _SCIENTIFIC_INTEGER)).any():
        expanded = to_string_array(f"{Decimal(text):f}" for text in select_masked(texts, mask).to_pylist())
        texts = pc.replace_with_mask(texts, from_numpy(mask), expanded)
    if b"." in data:
        texts = pc.replace_substring_regex(texts, r"(?:^(-?\d+)\.0|([^.])\.)$", r"\1\2")
    return pc.replace_substring_regex(texts, "  +", " ") if b"  " in data else texts


def pad_codes(keys: StringArray, width: int) -> StringArray:
    """Restore the leading zeros that a spreadsheet or a data frame removes from codes of ``width`` digits."""
    return pc.if_else(pc.ascii_is_decimal(keys), pc.ascii_lpad(keys, width, "0"), keys) if width else keys


def build_keys(texts: Iterable[str], case_sensitive: bool = False, code_width: int = 0) -> StringArray:
    """Return the level key of each Python string."""
    normalize = normalize_unicode if case_sensitive else fold_case
    return pad_codes(to_level_keys(normalize(to_string_array(texts))), code_width)


def find_levels(keys: StringArray, level_keys: StringArray, case_sensitive: bool) -> Array:
    """Return each key's index in ``level_keys``, or -1. A key that matches exactly one level up to case gets it."""
    indices = find_indices(keys, level_keys)
    if not (case_sensitive and len(level_keys) and (indices < 0).any()):
        return indices
    folded_levels = fold_case(level_keys)
    match_counts = np.bincount(find_indices(folded_levels, folded_levels))
    candidates = find_indices(fold_case(keys), folded_levels)
    return np.where((indices < 0) & (match_counts[candidates] == 1), candidates, indices)


def _group_by_level(texts: Collection[str], case_sensitive: bool) -> list[list[str]]:
    """Partition ``texts`` by level key, in order of first occurrence."""
    groups = defaultdict(list)
    for key, text in zip(build_keys(texts, case_sensitive).to_pylist(), texts, strict=True):
        groups[key].append(text)
    return list(groups.values())


def merge_level_variants(weights: Mapping[str, float], case_sensitive: bool, code_width: int) -> dict[str, MergedLevel]:
    """Sum the ``weights`` of the strings that share a level key. The result is sorted by key."""
    texts = sorted(sorted(weights), key=weights.__getitem__, reverse=True)
    names: dict[str, str] = {}
    totals: dict[str, float] = defaultdict(float)
    for key, text in zip(build_keys(texts, case_sensitive, code_width).to_pylist(), texts, strict=True):
        names.setdefault(key, text)
        totals[key] += weights[text]
    return {key: MergedLevel(unicodedata.normalize("NFC", names[key]), totals[key]) for key in sorted(names)}


def find_case_variants(texts: Iterable[str]) -> list[list[str]]:
    """Return the groups of ``texts`` that differ only by letter case."""
    texts = sorted(texts)
    coarse_keys = {unicodedata.normalize("NFKD", text).lower().replace(" ", "").rstrip(".") for text in texts}
    if len(coarse_keys) == len(texts):
        return []  # the usual case, which saves a small table several calls to Arrow for each column
    groups = [group for group in _group_by_level(texts, case_sensitive=False) if len(group) > 1]
    variants = [[level[0] for level in _group_by_level(group, case_sensitive=True)] for group in groups]
    return [group for group in variants if len(group) > 1]


def is_case_significant(sample: Mapping[str, int]) -> bool:
    """Return whether letter case distinguishes levels. ``sample`` maps strings to their case-folded hashes.

    It does if nothing else distinguishes them (``AA``, ``Aa``, ``aa``), or if they are mixed-case codes (``aB3x``).
    """
    if len(set(sample.values())) == 1:
        return bool(find_case_variants(sample))
    code_count = sum(bool(_INNER_CAPITAL.search(text)) and not _WORD_OR_SPACE.search(text) for text in sample)
    return code_count >= max(2, MIN_MIXED_CASE_FRACTION * len(sample))


def are_upper_case_codes(sample: Collection[str]) -> bool:
    """Return whether two thirds of ``sample`` resemble ``EU`` or ``APAC``, so that ``NA`` may be a code."""
    codes = [text for text in sample if _UPPER_CASE_CODE.fullmatch(text) and text not in ("YES", "TRUE", "FALSE")]
    return bool(codes) and codes != ["NO"] and 3 * len(codes) >= 2 * len(sample)
