"""Resolve the options ``unpenalized`` and ``monotonic`` to a linear model's features, or an additive one's terms."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from schuss.data.blocks import Array
from schuss.errors import OptionError, format_option, format_suggestion
from schuss.features.array_encoder import ArrayEncoder
from schuss.features.encoder import Encoder
from schuss.options import Settings

if TYPE_CHECKING:  # the terms import Arrow, which a model of arrays does not need
    from schuss.features.table_encoder import TableEncoder
    from schuss.features.terms.base import AnyTerm

SIGN_BY_DIRECTION = {"increasing": 1.0, "decreasing": -1.0}


class FeatureConstraints(NamedTuple):
    """The fields of these names in `Objective`."""

    penalty_factors: Array | None = None
    signs: Array | None = None


def resolve_constraints(encoder: Encoder, settings: Settings) -> FeatureConstraints | None:
    """Return a factor of 0 for each feature of the ``unpenalized`` columns, and a sign for each ``monotonic`` one."""
    if settings.unpenalized is None and not settings.monotonic:
        return None
    factors = None
    if settings.unpenalized is not None:
        factors = np.ones(encoder.feature_count)
        is_list = isinstance(settings.unpenalized, Iterable) and not isinstance(settings.unpenalized, str)
        for column in settings.unpenalized if is_list else [settings.unpenalized]:
            factors[_find_unpenalized_features(encoder, str(column))] = 0.0
    signs = None
    if settings.monotonic:
        _check_class_count(encoder)
        signs = np.zeros(encoder.feature_count)
        for column, direction in settings.monotonic.items():
            signs[_find_monotonic_feature(encoder, str(column))] = SIGN_BY_DIRECTION[direction]
    return FeatureConstraints(factors, signs)


def resolve_term_signs(encoder: "TableEncoder", settings: Settings) -> dict[int, float]:
    """Return the sign of each ``monotonic`` term by its index, for an ``encoder`` that has no pairs yet."""
    if not settings.monotonic:
        return {}
    _check_class_count(encoder)
    index_by_feature = {
        term.feature_indices[0]: index for index, term in enumerate(encoder.terms) if term.feature_indices
    }
    return {
        index_by_feature[_find_monotonic_feature(encoder, str(column))]: SIGN_BY_DIRECTION[direction]
        for column, direction in settings.monotonic.items()
    }


def _check_class_count(encoder: Encoder) -> None:
    if encoder.classes is not None and len(encoder.classes) > 2:
        raise OptionError(
            f"{format_option('monotonic')} needs a regression or two classes, but the target has "
            f"{len(encoder.classes):,} classes, whose probabilities cannot all rise together."
        )


def _find_unpenalized_features(encoder: Encoder, column: str) -> list[int]:
    """Return the features of the terms that read only ``column``, or that have it as their label."""
    if isinstance(encoder, ArrayEncoder):
        return [_find_array_feature(encoder, column, "unpenalized")]
    terms = _find_terms(encoder, column, "unpenalized")
    own_terms = [term for term in terms if len(term.input_columns) == 1] or terms
    return [index for term in own_terms for index in term.feature_indices]


def _find_monotonic_feature(encoder: Encoder, column: str) -> int:
    """Return the feature that holds the value of ``column``, which for a date is its trend."""
    if isinstance(encoder, ArrayEncoder):
        return _find_array_feature(encoder, column, "monotonic")
    from schuss.features.terms.numeric import NumericTerm

    terms = _find_terms(encoder, column, "monotonic")
    option = format_option("monotonic")
    if pairs := [term.label for term in terms if len(term.input_columns) > 1]:
        raise OptionError(
            f"{option} cannot constrain {column!r} in a linear model, since its slope varies with the pair "
            f"{pairs[0]!r}. Leave that pair out, or use {format_option('model', 'additive')}."
        )
    for term in terms:
        if isinstance(term, NumericTerm):
            return term.feature_indices[0]
    raise OptionError(
        f"{option} names {column!r}, which was not read as a number, so its values have no order. "
        f"If they are numbers, name it under {format_option('numeric')}."
    )


def _find_terms(encoder: Encoder, name: str, option: str) -> list["AnyTerm"]:
    """Return the terms of a table's encoder that read the column ``name``, or have that label."""
    from schuss.features.table_encoder import TableEncoder

    assert isinstance(encoder, TableEncoder)
    names_by_term = {term: [term.label, *(column.name for column in term.input_columns)] for term in encoder.terms}
    for candidate in (name, f"x{name}") if name.isdecimal() else (name,):  # an array's column may be given by number
        if terms := [term for term, names in names_by_term.items() if candidate in names]:
            return terms
    candidates = dict.fromkeys(each for names in names_by_term.values() for each in names)
    raise OptionError(
        f"{format_option(option)} names {name!r}, which is not one of the columns that the model uses. "
        f"{format_suggestion(name, candidates)}"
    )


def _find_array_feature(encoder: ArrayEncoder, name: str, option: str) -> int:
    """Return the index of an array's column, given as its feature name or as the number in that name."""
    number = name.removeprefix("x")
    index = int(number) - (encoder.first_index or 0) if number.isdecimal() else -1
    if not 0 <= index < encoder.feature_count:
        names = encoder.feature_names
        raise OptionError(
            f"{format_option(option)} names {name!r}, but the data's columns are {names[0]!r} to {names[-1]!r}."
        )
    return index
