"""Fit an `InputEncoding`: decide which features are numeric, and scale and bin those from a sample of the rows."""

import math

import numpy as np

from schuss.backends.block_operator import BlockOperator
from schuss.backends.queries import Subsample, TargetTransform
from schuss.data.blocks import Array
from schuss.features.array_encoder import ArrayEncoder
from schuss.features.encoder import Encoder
from schuss.network.inputs import InputEncoding
from schuss.problem.problem import Problem
from schuss.problem.statistics import MAX_SPARSE_DENSITY

MAX_SAMPLE_ROWS = 20_000
MIN_SAMPLE_ROWS = 1000
MAX_SAMPLE_VALUES = 2**20

WINSORIZED_FRACTION = 0.01
"""A number's mean and deviation are computed with this fraction of its values clipped at each end."""

MAX_DEVIATIONS = 6.0
"""A scaled number is clipped to this magnitude."""

MIN_BIN_HEIGHT = 0.3
UNIT_HEIGHT_ROWS = 300_000
"""An input rises across its bin by ``sqrt(rows / UNIT_HEIGHT_ROWS)``, within limits. Higher bins fit noise sooner."""

EMBEDDING_HALF_COUNT = 1000.0
"""A sparse input that occurs in ``count`` rows is scaled by ``sqrt(count / (count + EMBEDDING_HALF_COUNT))``."""


def find_numeric_features(encoder: Encoder, problem: Problem) -> Array:
    """Return the features that enter densely: a table's numbers, and an array's columns unless they are sparse."""
    if isinstance(encoder, ArrayEncoder):
        if problem.targets.is_sparse:
            return np.flatnonzero(problem.feature_statistics.is_dense_numeric())
        return np.arange(encoder.feature_count)
    from schuss.features.table_encoder import TableEncoder  # imports Arrow
    from schuss.features.terms.numeric import NumericTerm

    assert isinstance(encoder, TableEncoder)
    return np.array(sorted(term.feature_indices[0] for term in encoder.terms if isinstance(term, NumericTerm)), np.intp)


def fit_input_encoding(problem: Problem, numeric_features: Array, bin_count: int, standardize: bool) -> InputEncoding:
    """Return the encoding with up to ``bin_count`` bins for each number. Without ``standardize`` nothing is scaled."""
    numeric_count = len(numeric_features)
    columns = np.arange(numeric_count, dtype=np.uint32)
    table = np.repeat([[0.0], [1.0], [-np.inf], [np.inf]], numeric_count, axis=1)
    identity = InputEncoding(numeric_features, columns, table, np.ones(problem.executor.feature_count - numeric_count))
    if not (standardize or bin_count):
        return identity

    sample = _draw_sample(problem, identity)
    sparse_scales = identity.sparse_scales
    if standardize:
        table = _fit_robust_scaling(problem, numeric_features, sample)
        sparse_scales = _fit_sparse_scales(problem, identity.sparse_features)
    if bin_count and numeric_count:
        height = min(max(math.sqrt(problem.row_count / UNIT_HEIGHT_ROWS), MIN_BIN_HEIGHT), 1.0)
        tables = [
            np.column_stack([table[:, j], _fit_bins(sample[:, j], bin_count, height)]) for j in range(numeric_count)
        ]
        columns = np.repeat(columns, [each.shape[1] for each in tables])
        table = np.concatenate(tables, axis=1)
    return InputEncoding(numeric_features, columns, table, sparse_scales)


def _draw_sample(problem: Problem, encoding: InputEncoding) -> Array:
    """Return the numeric features of a sample of the training rows, with each column sorted."""
    size = np.clip(MAX_SAMPLE_VALUES // max(len(encoding.numeric_features), 1), MIN_SAMPLE_ROWS, MAX_SAMPLE_ROWS)
    subsample = Subsample(seed=0, fraction=min(float(size / problem.row_count), 1.0))
    target_transform = problem.objective.target_transform
    samples = problem.executor.map_reduce(_sample_block, target_transform, subsample, encoding, whole_blocks=True)
    return np.sort(np.concatenate(samples).T).T.astype(float)


def _sample_block(
    operator: BlockOperator, target_transform: TargetTransform, subsample: Subsample, encoding: InputEncoding
) -> list[Array]:
    """Return the block's sample in a list, so that the reduction concatenates the blocks."""
    rows, _ = operator.select_subsample(target_transform, subsample)
    return [encoding.extract_numbers(operator.block.take_rows(rows.astype(np.intp)).X)]


def _fit_robust_scaling(problem: Problem, numeric_features: Array, sample: Array) -> Array:
    """Return the table that standardizes each number by its winsorized moments, and clips it.

    A number that is nearly constant in the sample is divided by its root mean square distance from that constant, over
    the rows where it differs, since its deviation would make those rows outliers.
    """
    clipped_count = int(WINSORIZED_FRACTION * len(sample))
    winsorized = sample.clip(sample[clipped_count], sample[-1 - clipped_count])
    center = winsorized.mean(axis=0)
    scale = winsorized.std(axis=0)
    median = sample[len(sample) // 2]
    differing_counts = np.count_nonzero(sample != median, axis=0)
    is_rare = differing_counts <= MAX_SPARSE_DENSITY * len(sample)
    rare_scale = np.sqrt(np.square(sample - median).sum(axis=0) / np.maximum(differing_counts, 1))
    _, fallback_scale = problem.feature_statistics.compute_standardization(fit_intercept=True)
    scale = np.where(is_rare, rare_scale, scale)
    scale = np.where(scale > 0, scale, fallback_scale[numeric_features])
    limit = np.full(len(scale), MAX_DEVIATIONS)
    return np.stack([np.where(is_rare, median, center), 1 / scale, -limit, limit])


def _fit_sparse_scales(problem: Problem, sparse_features: Array) -> Array:
    """Return factors that give a frequent feature's non-zeros a root mean square of 1, and a rare one's less.

    An adaptive optimizer moves every embedding equally far in an update, so unscaled rare levels would memorize rows.
    """
    nonzero = problem.feature_statistics.summary.nonzero
    counts = nonzero.weight[sparse_features]
    mean_squares = nonzero.mean[sparse_features] ** 2 + nonzero.scatter[sparse_features] / (counts + (counts == 0))
    counts = np.maximum(counts, 1)
    half_count = min(EMBEDDING_HALF_COUNT, problem.row_count / 10)
    scales: Array = np.sqrt(counts / (counts + half_count) / (mean_squares + (mean_squares == 0)))
    return scales


def _fit_bins(sorted_values: Array, bin_count: int, height: float) -> Array:
    """Return the table of one number's piecewise-linear encoding (Gorishniy, Rubachev and Babenko, 2022).

    The edges are quantiles in which a value that repeats ``n`` times counts ``sqrt(n)`` times, so that a point mass
    does not use up the bins.
    """
    values, counts = np.unique(sorted_values, return_counts=True)
    if len(values) < 3:
        return np.empty((4, 0))
    if len(values) > bin_count + 1:
        cumulative = np.sqrt(counts).cumsum()
        indices = cumulative.searchsorted(np.linspace(cumulative[0], cumulative[-1], bin_count + 1))
        values = values[np.unique(indices)]
    widths = np.diff(values)
    limit = np.full(len(widths), height / 2)
    return np.stack([values[:-1] + widths / 2, height / widths, -limit, limit])
