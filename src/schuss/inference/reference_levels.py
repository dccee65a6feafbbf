"""Choose each category's reference level, whose coefficient is fixed at 0 so that the others are identified."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from schuss.data.blocks import Array
from schuss.errors import OptionError, format_option, format_suggestion
from schuss.features.encoder import Encoder
from schuss.options import Settings

if TYPE_CHECKING:
    from schuss.features.terms.one_hot import OneHotTerm

WEIGHT_TOLERANCE = 1e-9
"""Level weights within this relative distance are tied, since their rounding depends on how the rows were split."""


def list_category_terms(encoder: Encoder) -> list["OneHotTerm"]:
    """Return the terms that have an indicator for each level. For a model of arrays, Arrow is not imported."""
    return [term for term in getattr(encoder, "terms", ()) if term.type_tag == "one_hot" and term.levels]


def build_reference_mask(encoder: Encoder, settings: Settings) -> Array:
    """Return a mask of the features that are reference levels, or products with one.

    Without an intercept, the first category that ``reference_levels`` does not name keeps all its levels.
    """
    terms = {term.label: term for term in list_category_terms(encoder)}
    explicit_levels = _resolve_columns(settings.reference_levels or {}, terms)
    level_indices = {
        label: _find_level(term, explicit_levels[label]) if label in explicit_levels else _find_heaviest(term)
        for label, term in terms.items()
    }
    complete_label = (
        None if settings.fit_intercept else next((label for label in terms if label not in explicit_levels), None)
    )
    mask = np.zeros(encoder.feature_count, bool)
    for label, term in terms.items():
        mask[term.feature_indices[level_indices[label]]] = label != complete_label
    for pair in getattr(encoder, "terms", ()):
        if pair.type_tag == "pair":
            first, second = (
                np.arange(len(margin.feature_indices)) == level_indices.get(margin.label, -1)
                for margin in (pair.first, pair.second)
            )
            mask[list(pair.feature_indices)] = np.logical_or.outer(first, second).ravel()
    return mask


def _resolve_columns(levels: Mapping[object, object], terms: Mapping[str, "OneHotTerm"]) -> dict[str, object]:
    """Return ``levels`` by term label, or raise `OptionError` for a column that is not a category."""
    for column in map(str, levels):
        if column not in terms:
            raise OptionError(
                f"{format_option('reference_levels')} names {column!r}, which is not a category of the model. "
                f"{format_suggestion(column, terms) if terms else ''} "
                f"To read numbers as levels, list the column under {format_option('categorical')}.".replace("  ", " ")
            )
    return {str(column): level for column, level in levels.items()}


def _find_heaviest(term: "OneHotTerm") -> int:
    """Return the index of the first level of most weight."""
    weights = np.array(term.level_weights)
    return int(np.argmax(weights >= weights.max() * (1 - WEIGHT_TOLERANCE)))


def _find_level(term: "OneHotTerm", level: object) -> int:
    """Return the index of ``level``, which is matched as a value of the column would be."""
    from schuss.io.parsing.levels import build_keys, find_levels

    column = term.column
    text = "" if level is None or (level == "(missing)" and level not in term.levels) else str(level)
    keys, level_keys = (build_keys(texts, column.case_sensitive, column.code_width) for texts in ([text], term.levels))
    (index,) = find_levels(keys, level_keys, column.case_sensitive)
    if index < 0:
        raise OptionError(
            f"{format_option('reference_levels')} gives {term.label!r} the level {level!r}, which no training row has. "
            f"{format_suggestion(text, term.levels)}"
        )
    return int(index)
