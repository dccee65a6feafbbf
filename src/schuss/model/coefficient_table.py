"""The table of coefficients at the end of a model's summary."""

from collections.abc import Iterable, Iterator

import numpy as np

from schuss.data.blocks import Array
from schuss.errors import escape_control_characters
from schuss.features.encoder import Encoder
from schuss.model.explanation.groups import get_terms
from schuss.model.explanation.importance import compute_feature_importance, rank_features, rank_groups
from schuss.training.result import FitResult

MAX_SHOWN_CLASSES = 6
MAX_NAME_WIDTH = 48
CELL_WIDTH = 12


def format_coefficient_table(encoder: Encoder, fit: FitResult, top: int) -> Iterator[str]:
    """Yield the table's lines: those of the features that `select_feature_indices` gives for ``top``."""
    feature_count = encoder.feature_count
    feature_indices = select_feature_indices(encoder, fit, top)
    feature_names = [escape_control_characters(encoder.display_names[index]) for index in feature_indices.tolist()]
    names = ["feature", "(intercept)", *feature_names]
    name_width = min(max(map(len, names)), MAX_NAME_WIDTH)
    for name, *cells in zip(names, *_format_columns(encoder, fit, feature_indices), strict=True):
        yield f"  {name:{name_width}}" + "".join(f"  {cell:>{CELL_WIDTH}}" for cell in cells)
    if feature_count > top:
        nonzero_count = np.count_nonzero(fit.coef.any(axis=0))
        yield f"  The {top:,} most important of {feature_count:,} features; {nonzero_count:,} are not 0."
    if len(fit.coef) > MAX_SHOWN_CLASSES:
        yield f"  The first {MAX_SHOWN_CLASSES} of {len(fit.coef):,} classes."


def select_feature_indices(encoder: Encoder, fit: FitResult, count: int) -> Array:
    """Return all features, column by column in order of importance, or else the ``count`` most important ones."""
    if encoder.feature_count <= count and get_terms(encoder):
        return np.concatenate([entry.group.feature_indices for entry in rank_groups(encoder, fit)])
    return rank_features(compute_feature_importance(encoder, fit), fit, count)


def _format_columns(encoder: Encoder, fit: FitResult, feature_indices: Array) -> list[list[str]]:
    """Return each column's heading, intercept cell and feature cells."""
    if encoder.classes is not None and len(fit.coef) > 1:
        return [
            [str(label), *_format_values([fit.intercept[output], *fit.coef[output, feature_indices]])]
            for output, label in enumerate(encoder.classes[:MAX_SHOWN_CLASSES])
        ]
    columns = [["coefficient", *_format_values([fit.intercept[0], *fit.coef[0, feature_indices]])]]
    # Where every scale is 1, the effects would repeat the coefficients.
    if fit.feature_scales is not None and (fit.feature_scales != 1).any():
        rounded_effects = [float(f"{effect:.3g}") for effect in fit.effects[0, feature_indices]]
        columns.append(["effect", "", *_format_values(rounded_effects)])
    return columns


def _format_values(values: Iterable[float]) -> list[str]:
    return [f"{value:z.6g}" for value in values]
