"""Each column's importance and effective degrees of freedom, from the statistics that a fit stores."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from schuss.data.blocks import Array
from schuss.data.large_arrays import CHUNK_SIZE, iter_chunks, map_chunks
from schuss.features.encoder import Encoder
from schuss.formulas.losses import KinkedLoss
from schuss.formulas.penalty_factor import solve_penalty_factor
from schuss.inference.result import Status
from schuss.model.explanation.groups import (
    FeatureMoments,
    TermGroup,
    build_feature_group,
    build_term_groups,
    find_features,
    get_feature_moments,
    get_terms,
)
from schuss.training.result import FitResult

if TYPE_CHECKING:
    from schuss.features.terms.base import AnyTerm
    from schuss.features.terms.numeric import NumericTerm
    from schuss.features.terms.pair import PairTerm

FACTOR_STEP_COUNT = 12


class RankedGroup(NamedTuple):
    """A source column or pair, the standard deviation of its contribution, and its effective degrees of freedom."""

    group: TermGroup
    importance: float
    edf: float


def compute_feature_importance(encoder: Encoder, fit: FitResult) -> Array:
    """Return the standard deviation of each feature times its coefficient, as the root mean square over outputs.

    A level's coefficient is taken relative to its category's mean, since only their differences are identified.
    """
    moments = get_feature_moments(encoder, fit)
    square_sums: Array = np.einsum("kj,kj->j", fit.coef, fit.coef)
    for indices in _list_level_indices(encoder):
        level_coef = fit.coef[:, indices]
        square_sums[indices] = np.square(level_coef - (level_coef @ moments.mean[indices])[:, None]).sum(axis=0)
    square_sums *= moments.variance
    square_sums /= len(fit.coef)
    return np.sqrt(square_sums, out=square_sums)


def _list_level_indices(encoder: Encoder) -> list[Array]:
    """Return the feature indices of each one-hot term."""
    return [np.asarray(term.feature_indices, np.intp) for term in get_terms(encoder) if term.type_tag == "one_hot"]


def rank_features(importance: Array, fit: FitResult, count: int) -> Array:
    """Return the indices of up to ``count`` features by decreasing ``importance``, and by index among ties."""
    # Where training measured no variance, the effect stands in for the importance.
    magnitudes = importance
    if (is_unmeasured := np.isnan(importance)).any():
        magnitudes = np.where(is_unmeasured, np.abs(fit.effects).max(axis=0), importance)
    indices = np.argpartition(-magnitudes, count)[:count] if count < len(magnitudes) else np.arange(len(magnitudes))
    return indices[np.lexsort((indices, -magnitudes[indices]))]


def rank_groups(encoder: Encoder, fit: FitResult, count: int | None = None) -> list[RankedGroup]:
    """Return the first ``count`` source columns and pairs, or all, by decreasing importance."""
    if not get_terms(encoder):
        feature_edf = _compute_feature_edf(encoder, fit, get_feature_moments(encoder, fit))
        importance = compute_feature_importance(encoder, fit)
        indices = rank_features(importance, fit, encoder.feature_count if count is None else count)
        return [RankedGroup(build_feature_group(encoder, i), importance[i], feature_edf[i]) for i in indices.tolist()]
    measures = _measure_terms(encoder, fit)
    ranked = []
    for group in build_term_groups(encoder):
        deviations, edf = np.array([measures[term] for term in group.terms]).T
        ranked.append(RankedGroup(group, _combine_deviations(group.terms, deviations, fit.coef), float(edf.sum())))
    ranked.sort(key=lambda entry: np.inf if np.isnan(entry.importance) else -entry.importance)
    return ranked[:count]


def build_term_table(encoder: Encoder, fit: FitResult) -> dict[str, Array]:
    """Return the result of `Model.get_term_table`."""
    ranked = rank_groups(encoder, fit)
    return {
        "term": np.array([entry.group.name for entry in ranked], object),
        "importance": np.array([entry.importance for entry in ranked], float),
        "edf": np.array([entry.edf for entry in ranked], float),
    }


def _measure_terms(encoder: Encoder, fit: FitResult) -> dict["AnyTerm", tuple[float, float]]:
    """Return the standard deviation and the effective degrees of freedom of each term."""
    terms = get_terms(encoder)
    if fit.additive is not None:
        return dict(zip(terms, zip(fit.additive.importance, fit.additive.edf, strict=True), strict=True))
    moments = get_feature_moments(encoder, fit)
    feature_edf = _compute_feature_edf(encoder, fit, moments)
    return {
        term: (np.sqrt(_compute_term_variance(term, fit.coef, moments)), _compute_term_edf(term, fit, feature_edf))
        for term in terms
    }


def _get_indexer(term: "AnyTerm") -> slice | Array:
    """Return the term's feature indices, as a slice if they are a range, since that selects without a copy."""
    indices = term.feature_indices
    return slice(indices.start, indices.stop) if isinstance(indices, range) else np.asarray(indices, np.intp)


def _compute_term_variance(term: "AnyTerm", coef: Array, moments: FeatureMoments) -> float:
    """Return the variance of a term's contribution, averaged over the outputs."""
    indices = _get_indexer(term)
    term_coef = coef[:, indices]
    mean = moments.mean[indices]
    variance = moments.variance[indices]
    if term.type_tag == "numeric" or term.input_columns[0].kind == "text":
        # A number whose missing values are its mean is uncorrelated with their indicator. Words are taken to be so.
        return float(np.einsum("kj,kj,j->k", term_coef, term_coef, variance).mean())
    mean_effects = term_coef @ mean
    mean_squares = variance + mean**2
    if term.type_tag == "pair":
        term_coef, mean_squares = _separate_missing_features(cast("PairTerm", term), term_coef, mean_squares)
    # At most one feature is non-zero in a row, so the products of different features vanish.
    square_means = np.einsum("kj,kj,j->k", term_coef, term_coef, mean_squares)
    return float(np.maximum(square_means - mean_effects**2, 0).mean())


def _separate_missing_features(pair: "PairTerm", coef: Array, mean_squares: Array) -> tuple[Array, Array]:
    """Return both arrays for the same function of features that are 0 where a number is missing, and not imputed."""
    coef = coef.reshape(-1, *pair.shape).copy()
    mean_squares = mean_squares.reshape(1, *pair.shape).copy()
    for axis, margin in enumerate((pair.first, pair.second), 1):
        if margin.type_tag == "numeric" and len(margin.feature_indices) == 2:
            fill_value = cast("NumericTerm", margin).fill_value
            value_coef, missing_coef = np.moveaxis(coef, axis, 0)
            missing_coef += fill_value * value_coef
            value_squares, missing_squares = np.moveaxis(mean_squares, axis, 0)
            value_squares -= fill_value**2 * missing_squares
    return coef.reshape(len(coef), -1), mean_squares.ravel()


def _combine_deviations(terms: Sequence["AnyTerm"], deviations: Array, coef: Array) -> float:
    """Return the standard deviation of the sum of a column's ``terms``, given each one's."""
    if len(terms) == 1:
        return float(deviations[0])
    from schuss.model.explanation.calendar import estimate_term_correlations

    return float(np.sqrt(np.maximum(deviations @ estimate_term_correlations(terms, coef) @ deviations, 0)))


def _compute_feature_edf(encoder: Encoder, fit: FitResult, moments: FeatureMoments) -> Array:
    """Return each feature's ``h / (h + ridge)`` for its diagonal Hessian entry ``h``, summed over the outputs.

    A coefficient that L1 or a bound holds at 0 counts as none. The result is NaN if a penalized fit has no curvature.
    """
    objective = fit.objective_spec
    factors = objective.penalty_factors
    l2_strength = fit.alpha * (1 - fit.l1_ratio)
    curvature = None
    if l2_strength and (factors is None or factors.any()):
        if fit.curvature is None or fit.column_summary is None or fit.loss is None or isinstance(fit.loss, KinkedLoss):
            return np.full(encoder.feature_count, np.nan)
        curvature = fit.curvature.estimate_curvature(fit.loss, fit.column_summary.weight)[:, None]
    is_fixed = objective.frozen | find_features(fit, Status.COLLINEAR)
    is_level = np.zeros(encoder.feature_count, bool)
    for indices in _list_level_indices(encoder):
        is_level[indices] = True

    def compute_chunk_edf(chunk: slice) -> list[Array]:
        is_nonzero = fit.coef[:, chunk] != 0
        is_free = (is_nonzero | (fit.alpha * fit.l1_ratio == 0)) & ~is_fixed[chunk]
        if objective.signs is not None:
            is_free &= is_nonzero | (objective.signs[chunk] == 0)
        if curvature is None:
            return [_scale_by_identified_outputs(is_free)]
        ridge = l2_strength * objective.scale[chunk] ** 2 * (1 if factors is None else factors[chunk])
        # The intercept is accounted for by centering a number, and by `_compute_term_edf` for levels.
        hessian = curvature * np.where(is_level[chunk], moments.mean[chunk], moments.variance[chunk])
        return [_scale_by_identified_outputs(is_free * hessian / np.maximum(hessian + ridge, np.finfo(float).tiny))]

    edf = map_chunks(compute_chunk_edf, encoder.feature_count, len(fit.coef))[0]
    return _limit_to_rows(edf, fit.row_count, max(len(fit.coef) - 1, 1))


def _limit_to_rows(edf: Array, row_count: int, output_count: int) -> Array:
    """Return the features' ``edf``, shrunk in place by `solve_penalty_factor` if the rows cannot support their sum."""
    if not edf.sum() > row_count * output_count:
        return edf

    def compute_ratios(features: slice) -> Array:
        ratios: Array = edf[features] / np.maximum(output_count - edf[features], 1e-9)
        return ratios

    stride = 1 + len(edf) // CHUNK_SIZE
    factor = solve_penalty_factor(compute_ratios(slice(None, None, stride)), row_count / stride, FACTOR_STEP_COUNT)
    for chunk in iter_chunks(len(edf)):
        ratios = compute_ratios(chunk)
        edf[chunk] = output_count * ratios / (ratios + factor)
    return edf


def _scale_by_identified_outputs(edf: Array) -> Array:
    """Sum ``edf`` of shape (outputs, features) over the outputs, of which a softmax identifies all but one."""
    total: Array = edf.mean(axis=0) * max(len(edf) - 1, 1)
    return total


def _compute_term_edf(term: "AnyTerm", fit: FitResult, feature_edf: Array) -> float:
    """Return the sum of the term's ``feature_edf``, less what a category's levels share with the intercept."""
    edf = feature_edf[_get_indexer(term)]
    total = float(edf.sum())
    if term.type_tag == "one_hot" and fit.objective_spec.fit_intercept and edf.all():
        return total - float(edf @ edf) / total
    return total
