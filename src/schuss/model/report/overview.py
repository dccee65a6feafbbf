"""The figure of `Model.plot`: how training went, the largest effects, and predicted against actual values."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from schuss.data.blocks import Array, Block
from schuss.errors import DataError
from schuss.features.encoder import Encoder
from schuss.model import outputs, summary
from schuss.model.diagnostics import describe_rows
from schuss.model.explanation.groups import has_one_feature_per_column
from schuss.model.explanation.importance import rank_groups
from schuss.model.metrics import Metrics
from schuss.model.report.grouped_sums import NO_SUMS, GroupedSums
from schuss.model.report.outcomes import compute_row_outcomes, describe_quantity, is_expectation_predicted
from schuss.plots import model as panels
from schuss.plots.calibration import draw_calibration
from schuss.plots.figures import AxesLike, create_panels
from schuss.training.result import FitResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_SAMPLE_ROWS = 200_000

MIN_ROWS_PER_STRIPE = 20
MAX_STRIPES = 30
"""A target with so few distinct values, each that common on average, would be stripes in a scatter plot."""

CALIBRATION_GROUP_COUNT = 10


class PredictionSample(NamedTuple):
    """Actual and predicted values or class indices for a sample of rows, and sums by prediction over all of them."""

    actual: Array
    predicted: Array
    sums: GroupedSums
    sample_description: str
    total_description: str


def sample_predictions(
    encoder: Encoder, fit: FitResult, blocks: Iterable[tuple[Block, Array]], label: str
) -> PredictionSample:
    """Return the predictions for labeled blocks and their scores, or a reservoir sample of `MAX_SAMPLE_ROWS`."""
    rng = np.random.default_rng(0)
    reservoir = np.empty((3, 0))  # actual value, predicted value, random key
    sums = NO_SUMS
    row_count = 0
    for block, scores in blocks:
        row_count += len(scores)
        if outputs.is_classifier(fit):
            predicted = outputs.predict_class_indices(scores)
        else:
            outcomes = compute_row_outcomes(encoder, fit, block, scores)
            sums = sums.add_rows(outcomes.prediction, outcomes.compute_terms(), is_numeric=True)
            predicted = outputs.predict_values(scores, fit.link)
        reservoir = np.hstack([reservoir, np.stack([np.asarray(block.target), predicted, rng.random(len(scores))])])
        if reservoir.shape[1] > MAX_SAMPLE_ROWS:
            reservoir = reservoir[:, np.argpartition(reservoir[2], MAX_SAMPLE_ROWS)[:MAX_SAMPLE_ROWS]]
    if not row_count:
        raise DataError("There are no rows with a target to plot.")
    descriptions = (describe_rows(count, row_count, label) for count in (reservoir.shape[1], row_count))
    return PredictionSample(reservoir[0], reservoir[1], sums, *descriptions)


def plot_model(
    family: str,
    encoder: Encoder,
    fit: FitResult,
    validation_metrics: Metrics | None,
    sample: PredictionSample | None,
    ax: AxesLike,
) -> "Figure":
    """Return the figure. It has no panel of effects for an MLP, and none of predictions without a ``sample``."""
    has_terms = family != "mlp"
    panel_count = 1 + has_terms + (sample is not None)
    figure, axes = create_panels(panel_count, ax, column_count=panel_count)
    # An additive model's history has only the last few steps, after the search for its strengths.
    if len(fit.history["epoch"]) > 1 and family != "additive":
        panels.draw_learning_curve(axes[0], fit.history, fit.loss_name)
    else:
        panels.draw_loss_comparison(axes[0], *summary.list_losses(fit, validation_metrics))
    if has_terms:
        _draw_effects(axes[1], encoder, fit)
    if sample is not None:
        _draw_predictions(axes[-1], encoder, fit, sample)
    return figure


def _draw_effects(ax: "Axes", encoder: Encoder, fit: FitResult) -> None:
    """Draw signed effects if each column has one, and otherwise the importance of whole columns."""
    if has_one_feature_per_column(encoder):
        label = "coefficient" if fit.feature_scales is None else "coefficient times feature scale"
        panels.draw_effects(ax, fit.effects, encoder.display_names, encoder.classes, label)
    else:
        ranked = rank_groups(encoder, fit, panels.MAX_EFFECTS)
        panels.draw_importance(ax, [entry.group.name for entry in ranked], [entry.importance for entry in ranked])


def _draw_predictions(ax: "Axes", encoder: Encoder, fit: FitResult, sample: PredictionSample) -> None:
    if encoder.classes is not None:
        actual = sample.actual.astype(int)
        predicted = sample.predicted.astype(int)
        target_name = encoder.target_name
        panels.draw_confusion_matrix(ax, actual, predicted, encoder.classes, target_name, sample.sample_description)
    elif _has_stripes(sample.actual) and is_expectation_predicted(fit):
        means = sample.sums.merge_adjacent(CALIBRATION_GROUP_COUNT).compute_means()
        title = panels.wrap_title(f"Calibration on {sample.total_description}")
        draw_calibration(ax, means, describe_quantity(encoder, fit), title)
    else:
        panels.draw_predictions(ax, sample.actual, sample.predicted, encoder.target_name, sample.sample_description)


def _has_stripes(actual: Array) -> bool:
    """Return whether most rows have one of a few values, as counts, ratings and amounts that are mostly 0 do."""
    counts = np.sort(np.unique(actual, return_counts=True)[1])[::-1]
    is_discrete = len(counts) <= min(MAX_STRIPES, len(actual) / MIN_ROWS_PER_STRIPE)
    return bool(is_discrete or (len(actual) > MIN_ROWS_PER_STRIPE and 2 * counts[:5].sum() > len(actual)))
