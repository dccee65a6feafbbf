"""The panels of a fitted model: its learning curve, its largest effects, and predicted against actual values."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from schuss.data.blocks import Array
from schuss.plots.figures import COLORS, GRAY, LITERAL_TEXT, get_line_style, label_axes, shorten_text
from schuss.plots.ticks import CompactFormatter, format_tick

MAX_TITLE_WIDTH = 42
MAX_EFFECTS = 12
MAX_CLASSES = 12
MAX_POINTS = 3000

MAX_HORIZONTAL_TICK_CHARACTERS = 32
"""Class labels that are longer than this in total are rotated."""

DARK_CELL_FRACTION = 0.55
"""A cell of the confusion matrix above this fraction is dark, so its text is white."""


def draw_learning_curve(ax: Axes, history: Mapping[str, Array], loss_name: str) -> None:
    """Draw the training objective, and the validation loss if it was computed, against the epoch."""
    columns = {"training, with any penalty": "loss", "validation": "validation_loss"}
    curves = {label: history[column] for label, column in columns.items() if column in history}
    for index, (label, losses) in enumerate(curves.items()):
        ax.plot(history["epoch"], losses, label=label, markevery=max(1, len(losses) // 10), **get_line_style(index))
    values = np.concatenate(list(curves.values()))
    if np.nanmax(values) > 10 * np.nanmin(values) > 0:
        ax.set_yscale("log")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    label_axes(ax, "epoch", f"loss ({loss_name})", "Learning curve" if len(curves) == 1 else "")
    if len(curves) > 1:
        ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False, fontsize=9)


def draw_loss_comparison(ax: Axes, losses: Mapping[str, float], metric_label: str) -> None:
    """Draw a labeled bar for each of ``losses``, in place of a learning curve that would be one point."""
    colors = [GRAY if "null" in label else COLORS[0] for label in losses]
    bars = ax.barh(range(len(losses)), list(losses.values()), 0.6, color=colors)
    ax.bar_label(bars, [format_tick(float(f"{loss:.4g}")) for loss in losses.values()], padding=3, fontsize=9)
    ax.set_yticks(range(len(losses)), list(losses), fontsize=9)
    ax.set_ylim(len(losses) - 0.4, -0.6)
    ax.margins(x=0.2)
    ax.xaxis.set_major_locator(MaxNLocator(4))
    ax.xaxis.set_major_formatter(CompactFormatter())
    label_axes(ax, metric_label, "", "Loss, beside the null model's")


def draw_importance(ax: Axes, names: Sequence[str], importance: Sequence[float]) -> None:
    """Draw a bar for each term."""
    ax.barh(range(len(names)), importance, 0.7, color=COLORS[0])
    ax.set_yticks(range(len(names)), [shorten_text(name, 24) for name in names], fontsize=9, **LITERAL_TEXT)
    ax.set_ylim(max(len(names), 4) - 0.5, -0.5)
    ax.xaxis.set_major_locator(MaxNLocator(4))
    ax.xaxis.set_major_formatter(CompactFormatter())
    label_axes(ax, "standard deviation of the effect", "", "Most important terms")


def wrap_title(title: str) -> str:
    """Return ``title`` in lines that fit over one panel."""
    return textwrap.fill(title, MAX_TITLE_WIDTH)


def draw_effects(ax: Axes, effects: Array, feature_names: Sequence[str], classes: Array | None, x_label: str) -> None:
    """Draw the largest of ``effects``, of shape (outputs, features), as bars."""
    flat_indices = np.argsort(-np.abs(effects), axis=None, kind="stable")[:MAX_EFFECTS]
    output_indices, feature_indices = np.unravel_index(flat_indices, effects.shape)
    labels = [shorten_text(feature_names[index], 24) for index in feature_indices.tolist()]
    if classes is not None and len(effects) > 1:
        labels = [
            f"{label} → {shorten_text(classes[index], 12)}" for label, index in zip(labels, output_indices, strict=True)
        ]
    elif classes is not None:
        x_label += f",\ntoward {shorten_text(classes[1], 16)}"
    values = effects[output_indices, feature_indices]
    ax.barh(range(len(values)), values, 0.7, color=[COLORS[value < 0] for value in values.tolist()])
    ax.set_yticks(range(len(values)), labels, fontsize=9, **LITERAL_TEXT)
    ax.set_ylim(max(len(values), 4) - 0.5, -0.5)
    ax.axvline(0, color=GRAY, linewidth=0.8)
    ax.xaxis.set_major_locator(MaxNLocator(4))
    label_axes(ax, x_label, "feature", "Largest effects")


def draw_predictions(ax: Axes, actual: Array, predicted: Array, target_name: str, rows_text: str) -> None:
    """Draw up to `MAX_POINTS` predicted against actual values. ``rows_text`` describes the rows in the title."""
    stride = math.ceil(len(actual) / MAX_POINTS)
    ax.plot(actual[::stride], predicted[::stride], ".", color=COLORS[0], alpha=0.45, markersize=5, markeredgewidth=0)
    ax.axline((actual[0], actual[0]), slope=1, color=GRAY, linewidth=0.8)
    ax.xaxis.set_major_locator(MaxNLocator(4))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(CompactFormatter())
    title = f"Predictions for {rows_text}"
    if stride > 1:
        title += f", 1 in {stride} shown"
    target_name = shorten_text(target_name, 24)
    label_axes(ax, f"actual {target_name}", f"predicted {target_name}", wrap_title(title))


def draw_confusion_matrix(
    ax: Axes, actual: Array, predicted: Array, classes: Array, target_name: str, rows_text: str
) -> None:
    """Draw the counts of the most common classes, each shaded by its fraction of the actual class."""
    class_totals = np.bincount(actual, minlength=len(classes))
    class_indices = np.sort(np.argsort(-class_totals, kind="stable")[:MAX_CLASSES])
    counts = np.array([np.bincount(predicted[actual == index], minlength=len(classes)) for index in class_indices])
    counts = counts[:, class_indices]
    fractions = counts / np.maximum(class_totals[class_indices, None], 1)
    ax.imshow(fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    fontsize = 10 if len(class_indices) < 6 else 7
    for (row, column), count in np.ndenumerate(counts):
        color = "white" if fractions[row, column] > DARK_CELL_FRACTION else "black"
        ax.text(column, row, str(count), ha="center", va="center", fontsize=fontsize, color=color)

    labels = [shorten_text(label, 16) for label in classes[class_indices]]
    is_rotated = len(labels) * max(map(len, labels)) > MAX_HORIZONTAL_TICK_CHARACTERS
    rotation: dict[str, Any] = {"rotation": 40, "ha": "right"} if is_rotated else {}
    ax.set_xticks(range(len(labels)), labels, **rotation, **LITERAL_TEXT)
    ax.set_yticks(range(len(labels)), labels, **LITERAL_TEXT)
    title = wrap_title(f"Counts of {rows_text}")
    if len(labels) < len(classes):
        title += f"\n{len(labels)} most common of {len(classes):,} classes"
    target_name = shorten_text(target_name, 24)
    label_axes(ax, f"predicted {target_name}", f"actual {target_name}", title, grid=False)
