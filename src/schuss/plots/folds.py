"""The figure of a cross-validation."""

import math
from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from schuss.data.blocks import Array
from schuss.plots.figures import (
    GRAY,
    LITERAL_TEXT,
    AxesLike,
    add_legend,
    create_panels,
    get_line_style,
    label_axes,
    shorten_text,
)

MAX_TICK_COUNT = 10
MAX_LABEL_LENGTH = 10


def plot_fold_metric(
    fold_labels: Array, series: Mapping[str, Array], null_values: Array | None, metric_label: str, ax: AxesLike
) -> Figure:
    """Draw a line through the folds for each of ``series``, and one for the null model."""
    figure, (panel,) = create_panels(1, ax, 1)
    positions = np.arange(len(fold_labels))
    for index, (name, values) in enumerate(series.items()):
        panel.plot(positions, values, label=name, **get_line_style(index))
    if null_values is not None:
        panel.plot(positions, null_values, label="null model", color=GRAY, linestyle="--", linewidth=1.2)
    ticks = positions[:: math.ceil(len(positions) / MAX_TICK_COUNT)]
    panel.set_xticks(ticks, [shorten_text(label, MAX_LABEL_LENGTH) for label in fold_labels[ticks]], **LITERAL_TEXT)
    label_axes(panel, "fold", f"held-out {metric_label}")
    add_legend(figure, None if ax is None else panel, panel.get_lines())
    return figure
