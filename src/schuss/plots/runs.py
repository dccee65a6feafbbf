"""The panels of the experiments: convergence curves, parameter paths and gradient variance."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from schuss.data.blocks import Array
from schuss.plots.figures import (
    COLORS,
    GRAY,
    LITERAL_TEXT,
    AxesLike,
    add_legend,
    create_panels,
    get_line_style,
    label_axes,
    shorten_text,
)

MARKER_COUNT = 4
MARKER_STAGGER = 0.382
"""The offset between the markers of consecutive lines. Multiples of the golden section are evenly distributed."""

MAX_Y_RATIO = 10
"""The y-axis ends at this multiple of the largest initial value, so that one curve cannot flatten the others."""

MAX_LINEAR_X_RATIO = 20
"""The x-axis is logarithmic if the runs' lengths differ by more than this factor."""

MIN_LOG_OPTION_RATIO = 8
"""An option's axis is logarithmic if its values differ by this factor."""

MAX_TICK_CHARACTERS = 48
CROSS_SPACING = 0.05
"""The distance between stacked crosses, as a fraction of the panel."""

BAND_OPACITY = 0.18
Y_MARGIN = 0.04
CONTOUR_RESOLUTION = 160
MAX_DRAWABLE_VALUE = 1e300


class Curve(NamedTuple):
    """One line. A curve that has ``diverged`` does not affect the limits of the axes."""

    style_index: int
    x: Array
    y: Array
    diverged: bool = False
    style: Mapping[str, Any] | None = None
    """Properties that replace those of ``style_index``."""
    band: tuple[Array, Array] | None = None
    """The lower and upper edges of a shaded range around the line."""

    def get_style(self, linewidth: float = 1.2) -> dict[str, Any]:
        return {**get_line_style(self.style_index), **(self.style or {}), "linewidth": linewidth}


def make_legend_handle(style: Mapping[str, Any], label: str) -> Line2D:
    """Return a curve's entry in a legend."""
    return Line2D([], [], label=label, **style)


def draw_curves(
    ax: Axes,
    curves: Sequence[Curve],
    x_label: str,
    y_label: str,
    minimum: float | None = None,
    *,
    is_accuracy: bool = False,
) -> None:
    """Draw curves, on logarithmic axes where they span orders of magnitude. A dotted line marks ``minimum``."""
    stable_curves = [curve for curve in curves if not curve.diverged] or curves
    final_xs = [curve.x[-1] for curve in stable_curves if curve.x[-1] > 0]
    first_x = min((curve.x[curve.x > 0][0] for curve in curves if curve.x[-1] > 0), default=0)
    if final_xs and max(final_xs) > MAX_LINEAR_X_RATIO * min(final_xs):
        ax.set_xscale("symlog", linthresh=_round_down_to_power_of_ten(first_x), linscale=0.5)
    else:
        ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=x_label != "seconds"))
    if is_accuracy:
        # The accuracy of epoch 0 is that of chance, and would flatten the rest.
        _set_accuracy_limits(ax, [edge[1:] for curve in stable_curves for edge in curve.band or [curve.y]])
    else:
        _set_y_limits(ax, stable_curves, minimum, max(abs(curve.y[0]) for curve in stable_curves) * MAX_Y_RATIO)
    curves = [_extend_to_edge(ax, curve, first_x, is_accuracy) if curve.diverged else curve for curve in curves]
    # The noisiest curves are drawn first, so that they hide no others.
    for curve in sorted(curves, key=_count_increases, reverse=True):
        scaled_x = ax.xaxis.get_transform().transform(curve.x)
        marker_indices = scaled_x.searchsorted(_get_marker_fractions(curve.style_index) * scaled_x[-1])
        marker_indices = np.unique(marker_indices.clip(0, len(scaled_x) - 1 - curve.diverged))
        is_noisy = not is_accuracy and _count_increases(curve) > len(curve.y) / 4 > 10
        ax.plot(curve.x, curve.y, markevery=marker_indices.tolist(), **curve.get_style(0.7 if is_noisy else 1.2))
        _draw_band(ax, curve)
    _mark_divergence(ax, [(curve.x[-1], curve) for curve in curves if curve.diverged], is_accuracy)
    if minimum is not None:
        ax.axhline(minimum, color=GRAY, linestyle=":", linewidth=1, zorder=1)
        y_label += " (dotted: minimum)"
    ax.set_xlim(0, None if final_xs else 1)
    label_axes(ax, x_label, y_label)


def draw_option_curves(
    ax: Axes, curves: Sequence[Curve], levels: Sequence[Any], x_label: str, y_label: str, *, is_accuracy: bool
) -> None:
    """Draw results against the ``levels`` of an option, which ``x`` indexes. A NaN is a run that diverged."""
    positions = np.arange(len(levels), dtype=float)
    if all(isinstance(level, int | float) and not isinstance(level, bool) for level in levels):
        if 0 < MIN_LOG_OPTION_RATIO * min(levels) <= max(levels):
            ax.set_xscale("log")
        positions = np.array(levels, float)
    for curve in curves:
        curve = curve._replace(x=positions[curve.x.astype(int)])
        ax.plot(curve.x, curve.y, **curve.get_style())
        _draw_band(ax, curve)
    ax.update_datalim(np.c_[positions, positions], updatey=False)
    ax.autoscale_view()
    if is_accuracy:
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        _set_y_limits(ax, curves, None, np.inf)
    failures = [(positions[int(x)], curve) for curve in curves for x in curve.x[np.isnan(curve.y)]]
    _mark_divergence(ax, failures, is_accuracy)
    labels = [shorten_text(level, 24) for level in levels]
    is_crowded = sum(len(label) + 2 for label in labels) > MAX_TICK_CHARACTERS
    rotation: dict[str, Any] = {"rotation": 35, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    ax.set_xticks(positions, labels, **rotation, **LITERAL_TEXT)
    ax.set_xticks([], minor=True)
    label_axes(ax, x_label, y_label)


def _draw_band(ax: Axes, curve: Curve) -> None:
    if curve.band is not None:
        ax.fill_between(curve.x, *curve.band, color=curve.get_style()["color"], alpha=BAND_OPACITY, linewidth=0)


def _extend_to_edge(ax: Axes, curve: Curve, first_x: float, is_accuracy: bool) -> Curve:
    """Return a diverged curve that ends on the edge of the panel: where it first leaves, or an epoch after its end."""
    edge = ax.get_ylim()[0 if is_accuracy else 1]
    x = np.append(curve.x, 2 * curve.x[-1] - curve.x[-2] if len(curve.x) > 1 else first_x)
    y = np.append(curve.y, np.nan)
    is_outside = np.isnan(y) if is_accuracy else ~(y <= edge)
    stop = 1 + int(is_outside[1:].argmax())
    return curve._replace(x=x[: stop + 1], y=np.append(y[:stop], edge))


def _mark_divergence(ax: Axes, failures: Sequence[tuple[float, Curve]], is_accuracy: bool) -> None:
    """Put a cross at each x on the worse edge of the panel. Crosses that would overlap are stacked inwards."""
    if not failures:
        return
    to_fraction = ax.transScale + ax.transLimits
    ax.get_xlim()  # applies any pending autoscaling to ``transLimits``
    fractions: list[float] = []
    for x, curve in failures:
        fraction = to_fraction.transform((x, ax.get_ylim()[1]))[0]
        offset = CROSS_SPACING * sum(abs(fraction - other) < CROSS_SPACING for other in fractions)
        fractions.append(fraction)
        ax.plot(
            x,
            offset if is_accuracy else 1 - offset,
            marker="X",
            markersize=11,
            markeredgecolor="white",
            color=curve.get_style()["color"],
            transform=ax.get_xaxis_transform(),
            clip_on=False,
            zorder=4,
        )
    ax.set_title("✕: diverged", loc="right", fontsize=9, color=GRAY)


def _set_accuracy_limits(ax: Axes, accuracies: Sequence[Array]) -> None:
    values = np.concatenate(accuracies)
    if len(values):
        margin = max(np.ptp(values), 0.01) * Y_MARGIN
        ax.set_ylim(values.min() - margin, values.max() + margin)
    ax.yaxis.set_major_formatter(PercentFormatter(1))


def _set_y_limits(ax: Axes, curves: Sequence[Curve], minimum: float | None, max_top: float) -> None:
    """Fit the scale and the limits of the y-axis to the finite values of ``curves``, up to a positive ``max_top``."""
    edges = [edge for curve in curves for edge in curve.band or [curve.y]]
    values = np.concatenate([*edges, [] if minimum is None else [minimum]])
    values = values[np.isfinite(values)]
    has_negative_values = bool((values < 0).any())
    if not has_negative_values:
        values = values[values > 0]
    if not len(values):
        return
    top = min(values.max(), max_top or np.inf)
    bottom = values.min() if has_negative_values else max(values.min(), top * 1e-17)  # less is rounding error
    if 0 < 10 * bottom < top:
        margin = (top / bottom) ** Y_MARGIN
        ax.set_yscale("log")
        ax.set_ylim(bottom / margin, top * margin)
    elif top > bottom:
        margin = (top - bottom) * Y_MARGIN
        ax.set_ylim(bottom - margin, top + margin)
    elif any(curve.diverged for curve in curves):
        ax.set_ylim(top - abs(top), top + abs(top))


def _get_marker_fractions(style_index: int) -> Array:
    """Return the markers' positions as fractions of a line, staggered so that coincident lines are all visible."""
    return (np.arange(MARKER_COUNT) + 1 - style_index * MARKER_STAGGER % 1) / MARKER_COUNT


def _count_increases(curve: Curve) -> int:
    return int(np.count_nonzero(curve.y[1:] > curve.y[:-1]))


def _round_down_to_power_of_ten(value: float) -> float:
    return float(10 ** np.floor(np.log10(value)))


def draw_contours(ax: Axes, xs: Array, ys: Array, losses: Array) -> None:
    """Draw the contours of ``losses``, of shape (len(xs), len(ys)), interpolated by a spline."""
    from scipy.interpolate import RectBivariateSpline

    fine_xs = np.linspace(xs[0], xs[-1], CONTOUR_RESOLUTION)
    fine_ys = np.linspace(ys[0], ys[-1], CONTOUR_RESOLUTION)
    fine_losses = RectBivariateSpline(xs, ys, losses)(fine_xs, fine_ys).T
    # The area within a contour of a quadratic grows as its radius squared, so these levels are evenly spaced.
    levels = np.unique(np.quantile(fine_losses, np.linspace(0, 1, 13)[1:-1] ** 2))
    contours = ax.contour(fine_xs, fine_ys, fine_losses, levels, colors="#bbbbbb", linewidths=0.7)
    ax.clabel(contours, levels[1::3].tolist(), fmt="%.3g", fontsize=8, colors=GRAY)
    ax.set(xlim=(xs[0], xs[-1]), ylim=(ys[0], ys[-1]))


def draw_paths(ax: Axes, paths: Sequence[Curve], optimum: Array | None, parameter_names: Sequence[str]) -> None:
    """Draw the paths of two parameters, within the limits that `draw_contours` set."""
    min_x, max_x = ax.get_xlim()
    min_y, max_y = ax.get_ylim()
    # The longest paths are the noisiest, so they are drawn first.
    for path in sorted(paths, key=lambda path: -len(path.x)):
        is_inside = (min_x <= path.x) & (path.x <= max_x) & (min_y <= path.y) & (path.y <= max_y)
        # A diverging path oscillates across the whole panel, so it is cut where it first leaves.
        stop = int(is_inside.argmin()) + 1 if path.diverged and not is_inside.all() else len(is_inside)
        # The early steps are the longest, so the markers are spaced geometrically.
        marker_indices = np.unique(stop ** _get_marker_fractions(path.style_index) - 1).astype(int)
        style = path.get_style(0.9)
        ax.plot(path.x[:stop], path.y[:stop], markevery=marker_indices.tolist(), **style)
    title = "Paths over the loss"
    if optimum is not None:
        ax.plot(*optimum, "+", color="black", markersize=16, markeredgewidth=1)
        title += " (+: optimum)"
    label_axes(ax, shorten_text(parameter_names[0], 48), shorten_text(parameter_names[1], 36), title, grid=False)


def draw_variance(
    ax: Axes, batch_sizes: Array, variances: Array, standard_errors: Array, exact_sizes: Array, exact_variances: Array
) -> list[Line2D]:
    """Draw measured variances, with two standard errors, over the exact curve. Return the legend's handles."""
    (line,) = ax.plot(exact_sizes, exact_variances, color=COLORS[0], label="exact")
    ax.errorbar(batch_sizes, variances, 2 * standard_errors, fmt="none", color=COLORS[1], capsize=3)
    (dots,) = ax.plot(batch_sizes, variances, "o", color=COLORS[1], markersize=5, label="measured, ± 2 standard errors")
    ax.set_xscale("log")
    if (exact_variances > 0).any():
        # The scale is linear near 0, which is the variance of the full batch.
        threshold = _round_down_to_power_of_ten(exact_variances[exact_variances > 0].min())
        ax.set_yscale("symlog", linthresh=threshold, linscale=0.6)
        ax.set_ylim(-threshold / 4, 2 * max(exact_variances.max(), variances.max()))
    label_axes(ax, "batch size", "variance of the batch gradient")
    return [line, dots]


def draw_parameter_history(ax: Axes, histories: Mapping[str, Array]) -> list[Line2D]:
    """Draw each named parameter from its initial value to the last update. Return the legend's handles."""
    lines = []
    for index, (name, values) in enumerate(histories.items()):
        drawable = np.where(np.abs(values) < MAX_DRAWABLE_VALUE, values, np.nan)
        lines += ax.plot(
            drawable, label=shorten_text(name), markevery=max(1, len(values) // 12), **get_line_style(index)
        )
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    label_axes(ax, "updates", "parameter")
    return lines


def plot_history(history: Mapping[str, Array], ax: AxesLike) -> Figure:
    """Return a figure of one run's losses by epoch and, beside them, of the gradient's norm if ``history`` has it."""
    columns_by_label = {"loss": ("loss", "validation_loss"), "norm of the full gradient": ("gradient_norm",)}
    panels = {label: names for label, names in columns_by_label.items() if names[0] in history}
    figure, axes = create_panels(len(panels), ax, len(panels))
    for panel_axes, (label, names) in zip(axes, panels.items(), strict=True):
        curves = [Curve(index, history["epoch"], history[name]) for index, name in enumerate(names) if name in history]
        draw_curves(panel_axes, curves, "epochs", label)
    if "validation_loss" in history:
        handles = [
            make_legend_handle(get_line_style(0), "training"),
            make_legend_handle(get_line_style(1), "validation"),
        ]
        add_legend(figure, None if ax is None else axes[-1], handles)
    return figure
