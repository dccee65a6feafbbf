"""The correlations between the trend, month, weekday and hour of one column of dates or times."""

from collections.abc import Sequence

import numpy as np

from schuss.data.blocks import Array
from schuss.features.terms.base import AnyTerm
from schuss.features.terms.one_hot import OneHotTerm
from schuss.io.parsing.dates import CALENDAR_LEVELS, SECONDS_PER_DAY, SECONDS_PER_YEAR, compute_calendar_codes
from schuss.model.explanation.margins import build_margin

SAMPLE_SIZE = 4096


def estimate_term_correlations(terms: Sequence[AnyTerm], coef: Array) -> Array:
    """Return the correlation matrix of the contributions of ``terms``, for dates spread evenly over the training range.

    The first term is the trend. Within one year, it and the months can have large effects that cancel.
    """
    trend, *calendar_terms = terms
    margin = build_margin(trend)
    assert margin.values is not None
    values = np.random.default_rng(0).uniform(margin.values[0], margin.values[-1], SAMPLE_SIZE)
    seconds = values * (SECONDS_PER_DAY / 24 if trend.input_columns[0].kind == "time" else SECONDS_PER_YEAR)
    curves = (margin.basis @ coef[:, trend.feature_indices].T).T
    contributions = [np.array([np.interp(values, margin.values, curve) for curve in curves])]
    for term in calendar_terms:
        assert isinstance(term, OneHotTerm)
        levels = CALENDAR_LEVELS[term.calendar_field]
        level_coef = np.repeat(term.compute_mean_coef(coef)[:, None], len(levels), axis=1)
        level_coef[:, [levels.index(level) for level in term.levels]] = coef[:, term.feature_indices]
        contributions.append(level_coef[:, compute_calendar_codes(seconds, term.calendar_field)])
    centered = np.array([(values - values.mean(axis=1, keepdims=True)).ravel() for values in contributions])
    norms = np.linalg.norm(centered, axis=1, keepdims=True)
    unit_vectors = centered / np.where(norms > 0, norms, 1)
    correlations: Array = unit_vectors @ unit_vectors.T
    np.fill_diagonal(correlations, 1)
    return correlations
