"""The features of each source column or pair, and their moments over the training rows."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from schuss.data.blocks import Array
from schuss.errors import OptionError, format_option
from schuss.features.array_encoder import ArrayEncoder
from schuss.features.encoder import Encoder
from schuss.inference.result import Status
from schuss.problem.statistics import FeatureStatistics
from schuss.training.result import FitResult

if TYPE_CHECKING:  # the terms import Arrow, which a model of arrays does without
    from schuss.features.terms.base import AnyTerm

INTERCEPT_NAME = "(intercept)"
OFFSET_NAME = "(offset)"


class TermGroup(NamedTuple):
    """The terms of one source column or pair. A date has several, and a column of an array has none."""

    name: str
    terms: Sequence["AnyTerm"]
    feature_indices: Array


class FeatureMoments(NamedTuple):
    """Each feature's weighted mean and variance. The variance is NaN if training did not measure it."""

    mean: Array
    variance: Array


def check_has_terms(family: str, method_name: str) -> None:
    """Raise `OptionError` if the score of ``family`` is not a sum of terms."""
    if family == "mlp":
        raise OptionError(
            f"A model trained with {format_option('model', family)} does not support {method_name}: its score is not "
            f"a sum over the columns. Train with {format_option('model', 'additive')} instead."
        )


def get_terms(encoder: Encoder) -> Sequence["AnyTerm"]:
    """Return the encoder's terms, or none if each feature is a source column, as in an array or a LIBSVM file."""
    if isinstance(encoder, ArrayEncoder):
        return ()
    from schuss.features.table_encoder import TableEncoder

    assert isinstance(encoder, TableEncoder)
    return [term for term in encoder.terms if term.type_tag != "sparse"]


def has_one_feature_per_column(encoder: Encoder) -> bool:
    """Return whether ranking the features is the same as ranking the columns."""
    is_additive = getattr(encoder, "is_additive", False)
    return not is_additive and all(len(term.feature_indices) == 1 for term in get_terms(encoder))


def build_term_groups(encoder: Encoder) -> list[TermGroup]:
    """Return a group for each source column or pair, in the encoder's order and with distinct names."""
    terms = get_terms(encoder)
    if not terms:
        return [build_feature_group(encoder, index) for index in range(encoder.feature_count)]
    terms_by_source: dict[tuple[str, int | None], list[AnyTerm]] = defaultdict(list)
    for index, term in enumerate(terms):
        source = (term.label, index) if term.type_tag == "pair" else (term.input_columns[0].name, None)
        terms_by_source[source].append(term)
    used_names = {INTERCEPT_NAME, OFFSET_NAME}
    groups = []
    for (name, _), group_terms in terms_by_source.items():
        while name in used_names:  # such as the column "a:b" beside the pair of "a" and "b"
            name += "_"
        used_names.add(name)
        indices = np.concatenate([np.asarray(term.feature_indices, np.intp) for term in group_terms])
        groups.append(TermGroup(name, group_terms, indices))
    return groups


def build_feature_group(encoder: Encoder, feature_index: int) -> TermGroup:
    """Return the group of one column of an array."""
    return TermGroup(encoder.feature_names[feature_index], (), np.array([feature_index]))


def find_features(fit: FitResult, status: Status) -> Array:
    """Return a mask of the features of which some coefficient has ``status``. It is all false without a covariance."""
    if fit.inference is None:
        return np.zeros(fit.coef.shape[1], bool)
    mask: Array = (fit.inference.status[:, :-1] == status).any(axis=0)
    return mask


def get_feature_moments(encoder: Encoder, fit: FitResult) -> FeatureMoments:
    """Return the moments that training recorded. Those of a category's levels are exact even if it sampled rows.

    A level with an infinite estimate gets no weight, since its coefficient only tells where the solver stopped.
    """
    if fit.additive is not None:
        weight = fit.additive.weight
        return FeatureMoments(weight, weight * (1 - weight))  # exact for an indicator, and a bound for a B-spline
    if fit.column_summary is not None:
        statistics = FeatureStatistics(fit.column_summary)
        mean, variance = statistics.map_chunks(lambda chunk: [chunk.mean, np.maximum(chunk.variance, 0)])
    else:
        # Standardization measured the dense numeric features, which are those with a center.
        mean = fit.objective_spec.center.copy()
        variance = np.where(mean != 0, fit.objective_spec.scale**2, np.nan)
    is_infinite = find_features(fit, Status.INFINITE)
    for term in get_terms(encoder):
        level_weights = np.asarray(getattr(term, "level_weights", ()))
        # A missing date has no level, so the weights of a date's levels may not add up to that of the rows.
        if len(level_weights) and (fit.column_summary is None or term.input_columns[0].kind == "category"):
            indices = list(term.feature_indices)
            if not is_infinite[indices].all():
                level_weights = np.where(is_infinite[indices], 0, level_weights)
            mean[indices] = level_weights / level_weights.sum()
            variance[indices] = mean[indices] * (1 - mean[indices])
    return FeatureMoments(mean, variance)
