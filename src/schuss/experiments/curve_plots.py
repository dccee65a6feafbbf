"""Draw the series of a comparison: against the progress of training, as paths, or against an option."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from schuss.data.blocks import Array
from schuss.experiments.grid import list_varied_options
from schuss.experiments.options import X_COLUMNS, Y_LABELS
from schuss.experiments.series import RunHistory, Series, average_curves, is_ordered, list_levels, select_stable_runs
from schuss.experiments.studies.base import LossSurface
from schuss.plots import figures
from schuss.plots.runs import Curve, draw_contours, draw_curves, draw_option_curves, draw_paths

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def assign_styles(series: Sequence[Series]) -> list[dict[str, Any]]:
    """Return each line's style. In a grid, the option with the most values sets the color, and the rest the dashes."""
    styles = [figures.get_line_style(index) for index in range(len(series))]
    varied_options = list_varied_options([each.options for each in series])
    if len(varied_options) < 2:
        return styles
    levels_by_option = {name: list_levels([each.options[name] for each in series]) for name in varied_options}
    color_option = max(levels_by_option, key=lambda name: len(levels_by_option[name]))
    levels = levels_by_option[color_option]
    colors = figures.select_colors(len(levels), is_ordered(levels))
    remainders = [repr([each.options[name] for name in varied_options if name != color_option]) for each in series]
    distinct_remainders = list(dict.fromkeys(remainders))
    for style, each, remainder in zip(styles, series, remainders, strict=True):
        dash_index = distinct_remainders.index(remainder)
        style["color"] = colors[levels.index(each.options[color_option])]
        style["linestyle"] = figures.LINE_STYLES[dash_index % len(figures.LINE_STYLES)]
        style["markerfacecolor"] = "white" if dash_index % 2 else None
    return styles


class SeriesPlotter:
    """Draws ``series``, which index ``runs``, in the same styles in every panel."""

    def __init__(self, runs: Sequence[RunHistory], series: Sequence[Series]) -> None:
        self._runs = runs
        self._series = series
        self.styles = assign_styles(series)

    def get_labels(self) -> list[str]:
        """Return the legend's label of each series, which says if runs diverged."""
        labels = []
        for series in self._series:
            run_count = len(series.indices)
            diverged_count = run_count - len(select_stable_runs(self._runs, series))
            note = "diverged" if diverged_count == run_count else f"{diverged_count} of {run_count} diverged"
            labels.append(figures.shorten_text(series.label, 72) + (f" ({note})" if diverged_count else ""))
        return labels

    def draw_progress(self, ax: "Axes", y_name: str, x_name: str, minimum: float | None) -> None:
        """Draw each series' mean and range over its stable runs, and the first of its runs that diverged."""
        curves = []
        for index, series in enumerate(self._series):
            if y_name not in self._runs[series.indices[0]].history:
                continue
            stable_runs = select_stable_runs(self._runs, series)
            diverged_runs = [self._runs[index] for index in series.indices if self._runs[index].diverged]
            for runs in filter(None, (stable_runs, diverged_runs[:1])):
                x, y, band = average_curves(runs, X_COLUMNS[x_name], y_name)
                curves.append(Curve(index, x, y, runs[0].diverged, self.styles[index], band))
        is_accuracy = y_name == "validation_accuracy"
        draw_curves(ax, curves, x_name.replace("_", " "), Y_LABELS[y_name], minimum, is_accuracy=is_accuracy)

    def draw_paths(self, ax: "Axes", surface: LossSurface) -> None:
        """Draw the path of every run over the contours of ``surface``."""
        paths = [
            Curve(index, run.path[:, 0], run.path[:, 1], run.diverged, self.styles[index])
            for index, series in enumerate(self._series)
            for run in map(self._runs.__getitem__, series.indices)
            if run.path is not None
        ]
        draw_contours(ax, surface.xs, surface.ys, surface.losses)
        draw_paths(ax, paths, surface.optimum, surface.parameter_names)

    def draw_results(self, ax: "Axes", y_name: str, results: Array, option: str) -> None:
        """Draw the mean and range of ``results``, which has a value for each run, at each level of ``option``."""
        levels = list_levels([run.options[option] for run in self._runs])
        curves = []
        for index, series in enumerate(self._series):
            points = []
            for position, level in enumerate(levels):
                indices = [index for index in series.indices if self._runs[index].options[option] == level]
                values = results[[index for index in indices if not self._runs[index].diverged]]
                if indices:
                    statistics = (values.mean(), values.min(), values.max()) if len(values) else (np.nan,) * 3
                    points.append((position, *statistics))
            x, y, low, high = np.array(points).T
            curves.append(Curve(index, x, y, style=self.styles[index], band=(low, high)))
        is_accuracy = y_name == "validation_accuracy"
        draw_option_curves(ax, curves, levels, option.replace("_", " "), Y_LABELS[y_name], is_accuracy=is_accuracy)
