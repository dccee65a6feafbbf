"""The lookup from a string to its effect in an ONNX graph, which must agree with the term that encodes the column.

ONNX cannot trim or case-fold strings portably. Common variants of a level are therefore looked up exactly, and the
others are matched with regular expressions. The term itself encodes each variant, which determines its effect.
"""

import functools
import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from schuss.data.blocks import Array
from schuss.features.column_schema import BOOLEAN_LITERALS
from schuss.features.table_batch import TableBatch
from schuss.features.terms.base import NO_FEATURE
from schuss.features.terms.numeric import NumericTerm
from schuss.features.terms.one_hot import OneHotTerm
from schuss.io.arrow import to_string_array
from schuss.io.parsing.cells import DEFAULT_NA_VALUES, NUMERIC_NA_VALUES, ParseOptions, parse_column

PADDING = r"[\s\pZ\x0b\x1c-\x1f\x85\x00\x{200b}\x{feff}]*"  # RE2 syntax for what `parse_column` trims
MAX_TRIE_SIZE = 5000  # in ONNX Runtime, RE2 has no memory left for its DFA at about 13,000

Tokens = tuple[str, ...]
"""A pattern, as one RE2 expression for each character or run of spaces."""


class LevelLookup(NamedTuple):
    """A string's code is its entry in ``codes``, or else the OR of the bits of the patterns that match it.

    ``effects`` has a row for each code. Code 0 is an unrecognized string.
    """

    codes: dict[str, int]
    bit_patterns: list[tuple[int, str]]
    effects: Array


def build_level_lookup(term: NumericTerm | OneHotTerm, parse_options: ParseOptions, coef: Array) -> LevelLookup:
    """Return the lookup of a categorical or boolean column."""
    variants = sorted(set(_generate_variants(term, parse_options)))
    column = parse_column(to_string_array(variants), parse_options, as_text=True)
    slots = term.encode_batch(TableBatch(len(variants), {term.column.name: column}, str), NO_FEATURE).slots
    if isinstance(term, OneHotTerm):
        codes = np.asarray(slots[0].feature_indices) + 1
        feature_indices, inverse = np.unique(np.append(0, codes), return_inverse=True)
        codes = inverse[1:]
        effects = np.vstack([term.compute_mean_coef(coef), coef.T[feature_indices[1:] - 1]])
    else:
        variant_effects = np.sum([np.reshape(values, (-1, 1)) * coef.T[index] for index, values in slots], axis=0)
        distinct_effects, inverse = np.unique(variant_effects, axis=0, return_inverse=True)
        codes = inverse.ravel() + 1
        effects = np.vstack([variant_effects[variants.index("")], distinct_effects])
    code_by_string = dict(zip(variants, codes.tolist(), strict=True))
    bit_patterns = list(_join_patterns(_build_patterns(code_by_string)))
    return LevelLookup({variant: code for variant, code in code_by_string.items() if code}, bit_patterns, effects)


def _generate_variants(term: NumericTerm | OneHotTerm, parse_options: ParseOptions) -> Iterator[str]:
    """Yield the levels and NA values, in each letter case and Unicode form."""
    texts = [*DEFAULT_NA_VALUES, *parse_options.missing, "NaN", "NaT"]
    if isinstance(term, OneHotTerm):
        stems = [level.removesuffix(".") for level in term.levels]
        texts += [*term.levels, *stems, *(f"{stem}." for stem in stems)]
        # A zero-padded code may have lost any number of its leading zeros.
        widths = range(1, term.column.code_width + 1)
        texts += [stem.lstrip("0").zfill(width) for stem in stems if stem.isdigit() for width in widths]
    else:
        texts += [*BOOLEAN_LITERALS.to_pylist(), *NUMERIC_NA_VALUES.to_pylist()]
    integers = [stem for text in texts if (stem := text.removesuffix(".0")).lstrip("-").isdigit()]
    for text in [*texts, *integers, *(f"{integer}.0" for integer in integers)]:
        for form in {text, *(unicodedata.normalize(name, text) for name in ("NFC", "NFD", "NFKC", "NFKD"))}:
            yield from (cased.strip() for cased in (form, form.lower(), form.upper(), form.title(), form.swapcase()))


def _build_patterns(code_by_string: dict[str, int]) -> dict[Tokens, int]:
    """Return disjoint patterns and their codes. A pattern ignores case if all its strings have the same code."""
    groups: dict[Tokens, dict[str, int]] = defaultdict(dict)
    for variant, code in code_by_string.items():
        collapsed = re.sub(" +", " ", variant)
        groups[tuple(map(_get_caseless_token, collapsed))][collapsed] = code
    patterns = {}
    for tokens, group in groups.items():
        if len(codes := set(group.values())) == 1:
            patterns[tokens] = codes.pop()
        else:
            patterns |= {tuple(map(_get_literal_token, variant)): code for variant, code in group.items()}
    return patterns


def _get_literal_token(character: str) -> str:
    if character == " ":
        return " +"
    return f"\\{character}" if character in r"\.+*?()|[]{}^$" else character


@functools.cache
def _get_caseless_token(character: str) -> str:
    """Return a class of a letter's cases. The flag ``(?i)`` would also equate a final sigma with a medial one."""
    cases = {case for case in (character, character.lower(), character.upper()) if len(case) == 1}
    cases = {case for case in cases if case.lower() == character.lower()}
    return f"[{''.join(sorted(cases))}]" if len(cases) > 1 else _get_literal_token(character)


def _join_patterns(code_by_pattern: dict[Tokens, int]) -> Iterator[tuple[int, str]]:
    """Yield, for each bit, expressions of the patterns whose code has it. Most columns need log2(codes) in all."""
    patterns = sorted(code_by_pattern)
    for shift in range(max(code_by_pattern.values()).bit_length()):
        bit = 1 << shift
        selected = [tokens for tokens in patterns if code_by_pattern[tokens] & bit]
        for batch in _split_patterns(selected):
            yield bit, f"{PADDING}{_format_trie(batch)}{PADDING}"


def _split_patterns(patterns: Sequence[Tokens]) -> Iterable[list[Tokens]]:
    """Split sorted patterns into batches whose tries have about `MAX_TRIE_SIZE` transitions on bytes."""
    batches = defaultdict(list)
    trie_size = 0
    for previous, tokens in itertools.pairwise([(), *patterns]):
        new_tokens = tokens[_count_common_tokens(previous, tokens) :]
        trie_size += sum(1 if token.isascii() else len(token.encode()) for token in new_tokens)
        batches[trie_size // MAX_TRIE_SIZE].append(tokens)
    return batches.values()


def _count_common_tokens(first: Tokens, second: Tokens) -> int:
    mismatches = (index for index, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(mismatches, min(len(first), len(second)))


def _format_trie(patterns: Sequence[Tokens]) -> str:
    """Return an alternation of sorted patterns with common prefixes factored out, which keeps RE2's DFA small."""
    if len(patterns) == 1:
        return "".join(patterns[0])
    prefix = patterns[0][: _count_common_tokens(patterns[0], patterns[-1])]
    suffixes = (tokens[len(prefix) :] for tokens in patterns)
    branches = [_format_trie(list(group)) for _, group in itertools.groupby(suffixes, lambda tokens: tokens[:1])]
    return f"{''.join(prefix)}(?:{'|'.join(branches)})"
