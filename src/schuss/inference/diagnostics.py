"""Name the coefficients that have no estimate, and the conditions under which the errors are unreliable."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from schuss.data.blocks import Array
from schuss.inference.refinement import Optimum
from schuss.inference.result import Status

MAX_NAMED_FEATURES = 10

MIN_RELATIVE_EFFECT = 1e-5
"""A coefficient belongs to a null direction if its typical effect is at least this fraction of the largest."""

MIN_RELIABLE_GROUP_COUNT = 30


class Diagnosis(NamedTuple):
    """The fields of these names in `Inference`."""

    status: Array
    null_directions: Array
    notes: list[str]


def classify_coefficients(optimum: Optimum, feature_names: Sequence[str]) -> Diagnosis:
    """Return each coefficient's `Status`, with notes on those that are collinear or infinite."""
    design = optimum.point.design
    shape = contrast_count, width = optimum.point.params.shape
    status = np.full(shape, Status.FIXED, np.int8)
    status[:, design.parameter_indices] = Status.ESTIMATED
    _, collinear_indices, null_vectors = optimum.identified
    status[:, collinear_indices] = Status.COLLINEAR

    working = optimum.factorization.null_vectors
    recessions = _normalize_directions(
        design.to_stored(working.reshape(len(working), contrast_count, design.size)), design.scale
    )
    is_infinite = recessions.any(axis=0)
    status[is_infinite] = Status.INFINITE
    null_vectors = _normalize_directions(null_vectors[:, None], design.scale)
    # A collinear feature leaves each contrast unidentified.
    collinearities = np.einsum("ab,dj->dabj", np.eye(contrast_count), null_vectors[:, 0]).reshape(
        -1, contrast_count, width
    )

    notes = []
    for index, null_vector in list(zip(collinear_indices, null_vectors[:, 0], strict=True))[:MAX_NAMED_FEATURES]:
        others = np.setdiff1d(np.flatnonzero(null_vector), index)
        cause = f"is collinear with {_list_features(others, feature_names)}" if len(others) else "is 0 in every row"
        notes.append(f"No estimate: {feature_names[index]!r} {cause}, and its coefficient is fixed at 0.")
    if len(collinear_indices) > MAX_NAMED_FEATURES:
        notes.append(f"No estimate: {len(collinear_indices) - MAX_NAMED_FEATURES:,} more features are collinear.")
    if is_infinite.any():
        listing = _list_features(np.flatnonzero(is_infinite.any(axis=0)), feature_names)
        notes.append(f"No finite estimate: {listing}. The other errors come from the rows that are not fitted exactly.")
    return Diagnosis(status, np.concatenate([collinearities, recessions]), notes)


def _normalize_directions(directions: Array, scale: Array) -> Array:
    """Scale each direction so that its largest typical effect is 1, and set its rounding errors to 0."""
    effects = np.abs(directions) * np.append(scale, 1.0)
    # The stored intercept also carries the features' centers, so it is the reference only if it is alone.
    max_effects = effects[..., :-1].max(axis=(1, 2), keepdims=True, initial=0.0)
    max_effects = np.maximum(max_effects, MIN_RELATIVE_EFFECT * effects.max(axis=(1, 2), keepdims=True, initial=0.0))
    return np.where(effects > MIN_RELATIVE_EFFECT * max_effects, directions / max_effects, 0.0)


def _list_features(indices: Array, feature_names: Sequence[str]) -> str:
    names = [feature_names[index] if index < len(feature_names) else "(intercept)" for index in indices.tolist()]
    listing = ", ".join(map(repr, names[:MAX_NAMED_FEATURES]))
    return listing if len(names) <= MAX_NAMED_FEATURES else f"{listing} and {len(names) - MAX_NAMED_FEATURES:,} more"


def describe_reliability(group_count: int | None, exact_row_count: int) -> list[str]:
    """Return notes on few groups, and on ``exact_row_count`` rows of leverage 1."""
    notes = []
    if group_count is not None and group_count < MIN_RELIABLE_GROUP_COUNT:
        notes.append(f"With only {group_count} groups, clustered errors tend to be too small.")
    if exact_row_count:
        notes.append(f"Rows of leverage 1, whose variance the errors leave out: {exact_row_count:,}.")
    return notes
