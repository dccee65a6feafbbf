"""Actual against expected values, by prediction and by column, in one pass over the rows."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from schuss.data.blocks import Array, Block
from schuss.errors import DataError
from schuss.features.column_schema import ColumnSchema
from schuss.features.encoder import Encoder
from schuss.features.terms.hashed import HashedTerm
from schuss.features.terms.numeric import NumericTerm
from schuss.model.explanation.contributions import project_rows
from schuss.model.explanation.groups import TermGroup
from schuss.model.explanation.margins import MISSING_LABEL, Margin, build_margin, is_linear_basis
from schuss.model.explanation.shapes import convert_values, describe_axis
from schuss.model.predictor import FeatureMap
from schuss.model.report.grouped_sums import NO_SUMS, GroupedSums
from schuss.model.report.outcomes import compute_row_outcomes
from schuss.plots.calibration import GroupMeans
from schuss.plots.ticks import format_distinct_values
from schuss.training.result import FitResult

MAX_NUMERIC_GROUPS = 12
MAX_DISTINCT_VALUES = 24
"""A number with up to this many values gets a group for each."""

MAX_LEVEL_GROUPS = 16
UNSEEN_LABEL = "(unseen)"
OTHER_LABEL = "(other)"


class ColumnDecoder(NamedTuple):
    """Recovers a source column from the features at ``feature_indices``.

    Their product with ``weights`` gives a key and a missing-value indicator. The key is a number, or an index into
    ``labels``.
    """

    column: ColumnSchema
    feature_indices: Array
    weights: Array
    labels: list[str] | None
    is_ordered: bool


class ColumnComparison(NamedTuple):
    """The means in each labeled group of one column's values."""

    name: str
    x_label: str
    labels: list[str]
    is_ordered: bool
    means: GroupMeans


def build_column_decoder(group: TermGroup) -> ColumnDecoder | None:
    """Return the decoder of a source column, or None for a pair, free text or hashed levels."""
    term = (
        group.terms[0]
        if group.terms
        else NumericTerm(ColumnSchema(group.name, "number"), group.feature_indices.tolist())
    )
    if len(term.input_columns) > 1 or isinstance(term, HashedTerm):
        return None
    (column,) = term.input_columns
    margin = build_margin(term)
    weights = np.zeros((len(term.feature_indices), 2))
    if margin.missing_basis is not None:
        weights[-1, 1] = 1
    labels = margin.labels
    if is_linear_basis(term):
        weights[0, 0] = 1
    else:
        weights[:, 0] = _get_point_keys(margin) @ margin.basis
        labels = None if labels is None else [MISSING_LABEL if column.kind == "time" else UNSEEN_LABEL, *labels]
    return ColumnDecoder(column, np.asarray(term.feature_indices, np.intp), weights, labels, margin.is_ordered)


def _get_point_keys(margin: Margin) -> Array:
    """Return the knots of a spline, which its features interpolate, or else the levels' numbers from 1."""
    return np.arange(1, margin.basis.shape[0] + 1) if margin.values is None else margin.values


def build_feature_map(decoders: Sequence[ColumnDecoder], feature_count: int) -> FeatureMap:
    """Return the function from encoded rows to the key and the missing-value indicator of each column."""
    projection = sparse.lil_array((feature_count, 2 * len(decoders)))
    for index, decoder in enumerate(decoders):
        projection[decoder.feature_indices, 2 * index : 2 * index + 2] = decoder.weights
    return functools.partial(project_rows, projection=projection.tocsr())


def compare_rows(
    encoder: Encoder, fit: FitResult, decoders: Sequence[ColumnDecoder], blocks: Iterable[tuple[Block, Array]]
) -> tuple[GroupedSums, list[ColumnComparison], int]:
    """Return the sums by prediction, the comparisons by column, and the row count.

    ``blocks`` are labeled rows with their scores. Their features have been replaced by `build_feature_map`.
    """
    by_prediction = NO_SUMS
    by_column = [NO_SUMS] * len(decoders)
    row_count = 0
    for block, scores in blocks:
        row_count += len(scores)
        outcomes = compute_row_outcomes(encoder, fit, block, scores)
        terms = outcomes.compute_terms()
        by_prediction = by_prediction.add_rows(outcomes.prediction, terms, is_numeric=True)
        decoded = np.asarray(block.X).reshape(len(scores), len(decoders), 2)
        for index, decoder in enumerate(decoders):
            keys = np.where(decoded[:, index, 1] > 0, np.nan, decoded[:, index, 0])
            if decoder.labels is not None:  # a boolean that training never saw missing is imputed with a fraction
                keys = np.where(keys % 1 == 0, keys, np.nan)
            by_column[index] = by_column[index].add_rows(keys, terms, is_numeric=decoder.labels is None)
    if not row_count:
        raise DataError("There are no rows with a target to report on.")
    return by_prediction, list(map(_build_comparison, decoders, by_column)), row_count


def _build_comparison(decoder: ColumnDecoder, sums: GroupedSums) -> ColumnComparison:
    """Reduce ``sums`` to as many groups as a panel can label."""
    x_label = describe_axis(decoder.column)
    if decoder.labels is None:
        if len(sums.keys) > MAX_DISTINCT_VALUES:
            sums = sums.merge_adjacent(MAX_NUMERIC_GROUPS)
            x_label = f"mean {x_label} in each group"
        values = sums.keys[~np.isnan(sums.keys)]
        labels = format_distinct_values(convert_values(decoder.column, values))
        labels += [MISSING_LABEL] * (len(sums.keys) - len(values))
        return ColumnComparison(decoder.column.name, x_label, labels, True, sums.compute_means())
    labels = [MISSING_LABEL if np.isnan(key) else decoder.labels[int(key)] for key in sums.keys]
    is_ordered = decoder.is_ordered and len(labels) <= MAX_DISTINCT_VALUES + 1
    if not is_ordered and len(labels) > MAX_LEVEL_GROUPS:
        order = np.argsort(-sums.sums[0], kind="stable")
        labels = [labels[index] for index in order]
        labels[MAX_LEVEL_GROUPS - 1 :] = [OTHER_LABEL]
        sums = GroupedSums.from_rows(np.minimum(np.arange(len(order)), MAX_LEVEL_GROUPS - 1), sums.sums[:, order])
    return ColumnComparison(decoder.column.name, x_label, labels, is_ordered, sums.compute_means())
