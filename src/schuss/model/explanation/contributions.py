"""Linear maps of encoded rows: each column's contribution to the score, and the design matrix itself."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from schuss.data.blocks import Array, Matrix
from schuss.data.device import ForeignArray, to_host, to_scipy_or_numpy
from schuss.errors import OptionError
from schuss.features.encoder import EncodedBatch, Encoder
from schuss.features.matrices import InputData
from schuss.model.explanation.groups import (
    INTERCEPT_NAME,
    OFFSET_NAME,
    build_term_groups,
    get_feature_moments,
    get_terms,
)
from schuss.model.predictor import Predictor

MAX_EXPLAINED_COLUMNS = 20_000
"""An explanation is dense, so one of wider sparse rows would be thousands of times their size."""


class ExplainedBatch(NamedTuple):
    """Consecutive rows, their scores, and contributions of shape (rows, outputs) by name."""

    batch: EncodedBatch
    scores: Array
    contributions: dict[str, Array]


def project_rows(X: Matrix, projection: sparse.csr_array) -> Array:
    """Return ``X @ projection`` as an array. Features beyond the rows of ``projection`` are ignored."""
    rows = to_scipy_or_numpy(X)
    if rows.shape[1] > projection.shape[0]:
        rows = rows[:, : projection.shape[0]]
    product = rows @ projection
    return np.asarray(product.toarray() if sparse.issparse(product) else product, float)


def explain_batches(
    predictor: Predictor, data: InputData, options: Mapping[str, Any], *, center: bool = True, keep: Sequence[str] = ()
) -> Iterator[ExplainedBatch]:
    """Yield the rows a batch at a time. With ``center``, each column's training mean is moved to the intercept."""
    encoder = predictor.encoder
    fit = predictor.fit
    if not get_terms(encoder) and encoder.feature_count > MAX_EXPLAINED_COLUMNS:
        raise OptionError(
            f"explain_predictions supports up to {MAX_EXPLAINED_COLUMNS:,} columns, but the model "
            f"has {encoder.feature_count:,}. Multiply the rows by the model's coefficients instead."
        )
    groups = build_term_groups(encoder)
    group_by_feature = np.empty(encoder.feature_count, np.intp)
    for group_index, group in enumerate(groups):
        group_by_feature[group.feature_indices] = group_index
    # The feature of a term's unseen levels belongs with the first level that it averages.
    unseen_groups = [group_by_feature[indices[0]] for indices, _ in _list_unseen_averages(encoder)]
    projection = _build_group_sums(predictor.scoring_coef, np.append(group_by_feature, unseen_groups), len(groups))
    shape = len(groups), len(fit.intercept)
    group_means = np.zeros(shape)
    if center:
        group_means = (get_feature_moments(encoder, fit).mean @ projection[: encoder.feature_count]).reshape(shape)
    intercept = fit.intercept + group_means.sum(axis=0)

    map_features = functools.partial(project_rows, projection=projection)
    for batch, scores in predictor.score_rows(data, options, keep=keep, map_features=map_features):
        values = np.asarray(batch.block.X).reshape(len(scores), *shape) - group_means
        contributions = {INTERCEPT_NAME: np.tile(intercept, (len(scores), 1))}
        contributions |= {group.name: values[:, index] for index, group in enumerate(groups)}
        if batch.block.offset is not None:
            contributions[OFFSET_NAME] = np.repeat(to_host(batch.block.offset)[:, None], len(intercept), axis=1)
        yield ExplainedBatch(batch, scores, contributions)


def concatenate_contributions(explained_batches: Sequence[ExplainedBatch]) -> dict[str, Array]:
    """Return the result of `Model.explain_predictions`."""
    batches = [explained.contributions for explained in explained_batches]
    columns = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    return {name: column[:, 0] if column.shape[1] == 1 else column for name, column in columns.items()}


def transform_rows(predictor: Predictor, data: InputData, options: Mapping[str, Any]) -> ForeignArray:
    """Return the result of `Model.transform`."""
    encoder = predictor.encoder
    outcome = encoder.outcome
    # The design matrix does not depend on these, so the rows need not have them.
    placeholders = {name: 1.0 for name in ("offset", "exposure") if getattr(outcome, name)}
    batches = predictor.score_rows(data, placeholders | dict(options), map_features=_keep_features)
    matrices = [to_scipy_or_numpy(batch.block.X) for batch, _ in batches]
    is_sparse = sparse.issparse(matrices[0])
    X = sparse.vstack(matrices, format="csr") if is_sparse else np.concatenate(matrices)
    averages = _list_unseen_averages(encoder)
    if not averages:
        return X
    unseen_rows = sparse.lil_array((len(averages), encoder.feature_count))
    for row_index, (indices, fractions) in enumerate(averages):
        unseen_rows[row_index, indices] = fractions
    return X @ sparse.vstack([sparse.eye_array(encoder.feature_count), unseen_rows], format="csr")


def _keep_features(X: Matrix) -> Matrix:
    """Return ``X``, which a cluster's worker would otherwise drop."""
    return X


def _list_unseen_averages(encoder: Encoder) -> list[tuple[Array, Array]]:
    """Return, for each additional feature of rows encoded for scoring, the features that it averages and how."""
    averages = []
    for term in get_terms(encoder):
        if term.type_tag == "one_hot":
            weights = np.asarray(term.level_weights)  # type: ignore[attr-defined]
            averages.append((np.asarray(term.feature_indices), weights / weights.sum()))
    return averages


def _build_group_sums(coef: Array, group_by_feature: Array, group_count: int) -> sparse.csr_array:
    """Return the matrix of shape (features, groups * outputs) that sums each group's ``coef`` times its features."""
    output_count, feature_count = coef.shape
    column_indices = group_by_feature.astype(np.intp)[:, None] * output_count + np.arange(output_count)
    arrays = coef.T.ravel(), column_indices.ravel(), np.arange(feature_count + 1) * output_count
    return sparse.csr_array(arrays, shape=(feature_count, group_count * output_count))
