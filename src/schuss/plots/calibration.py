"""Panels that compare the actual with the expected mean in groups of rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from schuss.data.blocks import Array
from schuss.plots.figures import COLORS, GRAY, label_axes
from schuss.plots.terms import DENSITY_COLOR, DENSITY_EXTENT
from schuss.plots.ticks import CompactFormatter, set_category_ticks


class GroupMeans(NamedTuple):
    """For each group of rows, its weight, its two means, and the half width of a 95% interval for their difference."""

    weight: Array
    actual: Array
    expected: Array
    half_width: Array


def draw_calibration(ax: Axes, means: GroupMeans, quantity: str, title: str) -> None:
    """Draw the actual against the expected mean, for groups of rows with similar predictions."""
    ax.plot(means.expected, means.actual, "o", color=COLORS[0], markersize=4.5)
    limits = means.actual - means.half_width, means.actual + means.half_width
    ax.vlines(means.expected, *limits, color=COLORS[0], linewidth=1.2, alpha=0.55)
    ax.axline((means.expected[0], means.expected[0]), slope=1, color=GRAY, linewidth=0.8, zorder=1)
    ax.xaxis.set_major_locator(MaxNLocator(5))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(CompactFormatter())
    label_axes(ax, f"expected {quantity}", f"actual {quantity}", title)


def draw_gains(ax: Axes, means: GroupMeans, weight_name: str, quantity: str, title: str) -> None:
    """Draw the cumulative share of the target's total, from the highest prediction down. ``means`` ascend."""
    weights = np.append(0, np.cumsum(means.weight[::-1]))
    totals = np.append(0, np.cumsum((means.weight * means.actual)[::-1]))
    ax.plot(weights / weights[-1], totals / totals[-1], color=COLORS[0], linewidth=1.6, label="model")
    ax.plot([0, 1], [0, 1], color=GRAY, linewidth=0.8, label="random order")
    ax.legend(loc="lower right", frameon=False, fontsize=8.5)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    label_axes(ax, f"share of {weight_name}, highest prediction first", f"share of {quantity}", title)


def draw_group_means(
    ax: Axes, means: GroupMeans, labels: Sequence[str], is_ordered: bool, x_label: str, quantity: str, title: str
) -> None:
    """Draw both means of each group, over a bar for its weight. The means of ordered groups are joined."""
    positions = np.arange(len(labels))
    line_style = "-" if is_ordered else ""
    ax.plot(positions, means.actual, "o", color=COLORS[0], markersize=4.5, label="actual", zorder=3)
    ax.plot(positions, means.expected, "x", color=COLORS[1], markersize=5, linestyle=line_style, label="expected")
    limits = means.actual - means.half_width, means.actual + means.half_width
    ax.vlines(positions, *limits, color=COLORS[0], linewidth=1.2, alpha=0.55)
    bottom, top = ax.get_ylim()
    heights = DENSITY_EXTENT * means.weight / means.weight.max()
    ax.bar(positions, heights, 0.8, color=DENSITY_COLOR, zorder=0.6, transform=ax.get_xaxis_transform())
    ax.set_ylim(bottom - 1.2 * DENSITY_EXTENT * (top - bottom), top + 0.12 * (top - bottom))
    # The space for the bars is not part of the scale.
    ax.set_yticks([tick for tick in ax.get_yticks() if bottom <= tick <= top])
    ax.yaxis.set_major_formatter(CompactFormatter())
    ax.set_xlim(-0.6, len(labels) - 0.4)
    set_category_ticks(ax.xaxis, labels)
    ax.legend(loc="upper center", ncols=2, frameon=False, fontsize=8, borderpad=0, borderaxespad=0.1)
    label_axes(ax, x_label, quantity, title)
