"""The panels of `Model.plot_terms`: a number's curve, a category's levels, and a pair's heat map."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.ticker import MaxNLocator, NullLocator

from schuss.data.blocks import Array
from schuss.plots.figures import COLORS, GRAY, LITERAL_TEXT, label_axes, shorten_text
from schuss.plots.ticks import CompactFormatter, set_category_ticks

DENSITY_COLOR = "#d4d4d4"

DENSITY_EXTENT = 0.16
"""The fraction of a panel that the tallest bar of the data's density takes."""

MAX_DENSITY_RATIO = 2
"""A bar is cut off at this multiple of the third tallest, so that a very common value does not hide the others."""

MAX_SPACING_RATIO = 4

MIN_CENTRAL_SPAN = 0.2
"""If the lower nine tenths of a curve's points span less than this fraction of its range, its axis is logarithmic."""

MAX_MARKED_POINTS = 12


class Estimates(NamedTuple):
    """Centered ``effects`` of shape (outputs, points), with any 95% ``half_widths`` and fractions of the rows."""

    effects: Array
    half_widths: Array | None
    fractions: Array | None


class Curve(NamedTuple):
    """The effect of a number, a date or a time at ``values``, and that of a missing value."""

    x_label: str
    values: Array
    estimates: Estimates
    missing: Estimates | None


class Levels(NamedTuple):
    """The effects of some of a term's levels or words. ``note`` says which, unless they are all."""

    labels: Sequence[str]
    estimates: Estimates
    note: str


class HeatMapAxis(NamedTuple):
    """One column of a pair, with a label for each row or column of cells."""

    label: str
    tick_labels: Sequence[str]
    is_numeric: bool


class HeatMap(NamedTuple):
    """A pair's ``effects`` of shape (y, x), for one output. A cell that ``is_empty`` had almost no training row."""

    x: HeatMapAxis
    y: HeatMapAxis
    effects: Array
    is_empty: Array
    output_index: int


class TermPanel(NamedTuple):
    """The content of one panel. ``output_labels`` names each output if there are several.

    The scale of the effects reaches at least ``min_extent`` on either side of 0.
    """

    title: str
    shape: Curve | Levels | HeatMap
    effect_label: str
    output_labels: Sequence[str]
    min_extent: float


def draw_term(ax: Axes, panel: TermPanel) -> None:
    """Draw ``panel`` in ``ax``."""
    match panel.shape:
        case Curve() as curve:
            _draw_curve(ax, curve, panel)
        case Levels() as levels:
            _draw_levels(ax, levels, panel)
        case HeatMap() as heat_map:
            _draw_heat_map(ax, heat_map, panel)


def _draw_curve(ax: Axes, curve: Curve, panel: TermPanel) -> None:
    effects, half_widths, fractions = curve.estimates
    is_date = curve.values.dtype.kind == "M"
    x = dates.date2num(curve.values) if is_date else curve.values  # type: ignore[no-untyped-call]
    x_label = curve.x_label
    if is_date:
        locator = dates.AutoDateLocator(minticks=2, maxticks=6)  # type: ignore[no-untyped-call]
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    elif _set_numeric_scale(ax, x):
        x_label += " (log scale)"
    marker = "o" if len(x) <= MAX_MARKED_POINTS else ""
    for output, output_effects in enumerate(effects):
        ax.plot(x, output_effects, color=COLORS[output], linewidth=1.6, marker=marker, markersize=3.5)
        if half_widths is not None:
            limits = output_effects - half_widths[output], output_effects + half_widths[output]
            ax.fill_between(x, *limits, color=COLORS[output], alpha=0.2, linewidth=0)
    ax.update_datalim([(x[0], -panel.min_extent), (x[0], panel.min_extent)])
    _add_output_legend(ax, panel.output_labels)
    ax.axhline(0, color=GRAY, linewidth=0.8, zorder=1)
    if curve.missing is not None:
        _draw_missing_value(ax, curve.missing)
    if fractions is not None and len(x) > 1:
        _draw_density(ax, x, fractions)
    ax.yaxis.set_major_formatter(CompactFormatter())
    label_axes(ax, x_label, panel.effect_label, panel.title)


def _set_numeric_scale(ax: Axes, x: Array) -> bool:
    """Set the scale and the ticks of the x axis, and return whether it is logarithmic."""
    is_skewed = len(x) > 3 and x[0] >= 0 and np.quantile(x, 0.9) - x[0] < MIN_CENTRAL_SPAN * (x[-1] - x[0])
    is_logarithmic = bool(is_skewed and x[-1] > 30 * x[1])
    if is_logarithmic:
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(x[1])), linscale=0.4)
        ax.xaxis.set_minor_locator(NullLocator())
    else:
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=bool((x % 1 == 0).all() and len(x) > 1)))
    ax.xaxis.set_major_formatter(CompactFormatter())
    return is_logarithmic


def _draw_missing_value(ax: Axes, missing: Estimates) -> None:
    """Draw the effect of a missing value at the right edge, beyond the curve."""
    left, right = ax.xaxis.get_transform().transform(ax.get_xlim())
    extended = ax.xaxis.get_transform().inverted().transform(np.array([left, right + 0.14 * (right - left)]))
    for output, (effect,) in enumerate(missing.effects):
        half_width = 0.0 if missing.half_widths is None else missing.half_widths[output, 0]
        limits = [effect - half_width, effect + half_width]
        ax.plot([0.93, 0.93], limits, color=COLORS[output], alpha=0.5, transform=ax.get_yaxis_transform())
        ax.plot(0.93, effect, "D", color=COLORS[output], markersize=4, transform=ax.get_yaxis_transform())
    ax.text(0.93, 0.02, "missing", ha="center", fontsize=7.5, color=GRAY, transform=ax.transAxes)
    ax.set_xlim(*extended)


def _draw_density(ax: Axes, x: Array, fractions: Array) -> None:
    """Draw a histogram along the bottom, with a bar around each of ``x``, and make room for it below the curve."""
    transform = ax.xaxis.get_transform()
    positions = transform.transform(x)
    spacings = np.diff(positions)
    # Rows lie where knots are close, so a bar does not reach far into an interval much wider than its other one.
    left_spacings = np.append(0, spacings)
    right_spacings = np.append(spacings, 0)
    max_spacings = MAX_SPACING_RATIO * np.minimum(np.append(spacings[0], spacings), np.append(spacings, spacings[-1]))
    if (np.diff(x) == 1).all():  # consecutive integers, whose outer bars are as wide as the others
        left_spacings[0] = spacings[0]
        right_spacings[-1] = spacings[-1]
    starts = positions - np.minimum(left_spacings, max_spacings) / 2
    ends = positions + np.minimum(right_spacings, max_spacings) / 2
    heights = fractions / (ends - starts)
    if not heights.any():
        return
    if len(x) > MAX_MARKED_POINTS:
        heights = np.minimum(heights, MAX_DENSITY_RATIO * np.sort(heights[heights > 0])[-3:][0])
    edges = np.column_stack([starts, ends]).ravel()
    heights = np.column_stack([heights, np.zeros(len(x))]).ravel()[:-1]
    bottom, top = ax.get_ylim()
    ax.stairs(
        DENSITY_EXTENT * heights / heights.max(),
        transform.inverted().transform(edges),
        fill=True,
        color=DENSITY_COLOR,
        zorder=0.6,
        transform=ax.get_xaxis_transform(),
    )
    ax.set_ylim(bottom - DENSITY_EXTENT * (top - bottom), top)


def _draw_levels(ax: Axes, levels: Levels, panel: TermPanel) -> None:
    effects, half_widths, fractions = levels.estimates
    positions = np.arange(len(levels.labels))
    for output, output_effects in enumerate(effects):
        y = positions + 0.5 * (output - (len(effects) - 1) / 2) / len(effects)
        ax.plot(output_effects, y, "o", color=COLORS[output], markersize=4)
        if half_widths is not None:
            limits = output_effects - half_widths[output], output_effects + half_widths[output]
            ax.hlines(y, *limits, color=COLORS[output], linewidth=1.4, alpha=0.55)
    ax.update_datalim([(-panel.min_extent, 0), (panel.min_extent, 0)])
    _add_output_legend(ax, panel.output_labels)
    ax.axvline(0, color=GRAY, linewidth=0.8, zorder=1)
    if fractions is not None and fractions.any():
        left, right = ax.get_xlim()
        widths = DENSITY_EXTENT * fractions / fractions.max()
        ax.barh(positions, widths, 0.7, color=DENSITY_COLOR, zorder=0.6, transform=ax.get_yaxis_transform())
        ax.set_xlim(left - 1.2 * DENSITY_EXTENT * (right - left), right)
    labels = [shorten_text(label, 22) for label in levels.labels]
    ax.set_yticks(positions, labels, fontsize=9 if len(labels) <= 12 else 7.5, **LITERAL_TEXT)
    ax.set_ylim(len(labels) - 0.4, -0.6)
    ax.xaxis.set_major_locator(MaxNLocator(4))
    ax.xaxis.set_major_formatter(CompactFormatter())
    label_axes(ax, panel.effect_label, levels.note, panel.title)
    ax.yaxis.label.set(fontsize=8, color=GRAY)


def _draw_heat_map(ax: Axes, heat_map: HeatMap, panel: TermPanel) -> None:
    effects = np.ma.masked_array(heat_map.effects, heat_map.is_empty)
    half_range = float(np.abs(effects.filled(0)).max(initial=panel.min_extent)) or 1.0
    image = ax.imshow(effects, cmap="RdBu_r", norm=CenteredNorm(halfrange=half_range), aspect="auto", origin="lower")
    ax.set_facecolor(DENSITY_COLOR)
    set_category_ticks(ax.xaxis, heat_map.x.tick_labels, may_skip=heat_map.x.is_numeric)
    set_category_ticks(ax.yaxis, heat_map.y.tick_labels, may_skip=heat_map.y.is_numeric)
    color_bar = ax.figure.colorbar(image, ax.inset_axes((1.03, 0, 0.04, 1)), format=CompactFormatter())
    color_bar.ax.tick_params(labelsize=8)
    output_label = f" of {panel.output_labels[heat_map.output_index]}" if panel.output_labels else ""
    color_bar.set_label(panel.effect_label + output_label, fontsize=8, **LITERAL_TEXT)
    label_axes(ax, heat_map.x.label, heat_map.y.label, panel.title, grid=False)


def _add_output_legend(ax: Axes, output_labels: Sequence[str]) -> None:
    """Name the lines drawn so far, which are one for each output."""
    if output_labels:
        legend = ax.legend(ax.lines[: len(output_labels)], output_labels, fontsize=7.5, framealpha=0.7, handlelength=1)
        for text in legend.get_texts():
            text.set(**LITERAL_TEXT)
