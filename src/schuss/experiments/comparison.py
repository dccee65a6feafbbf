"""The result of `schuss.compare`, and the selection of the panels that it plots."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from schuss.data.blocks import Array
from schuss.errors import OptionError, format_option
from schuss.experiments.options import X_COLUMNS, Y_LABELS
from schuss.experiments.result import Experiment
from schuss.experiments.run_table import build_seed_table
from schuss.experiments.series import RunHistory, Series, group_runs
from schuss.experiments.studies.base import LossSurface
from schuss.options import check_value

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from schuss.plots.figures import AxesLike

type Names = str | Iterable[str] | None

MAX_PLOTTED_SERIES = 24
UNAVAILABLE_MESSAGES = {
    "path": "A path needs runs on one objective with exactly two parameters, such as one feature and the intercept.",
    "validation_loss": f"To plot validation_loss, set {format_option('validation')}.",
    "validation_accuracy": f"To plot validation_accuracy, train a classifier and set {format_option('validation')}.",
    "loss": f"To plot the loss of a function, pass it as {format_option('loss')}.",
    "tail_loss": "tail_loss is one value for each run, so plot it against an option that is a list.",
}


class Panel(NamedTuple):
    """A key of `Y_LABELS`, plotted against a key of `X_COLUMNS` or an option."""

    y: str
    x: str


class Comparison(Experiment):
    """The result of `schuss.compare`, with a row of `table` for each run.

    Attributes
    ----------
    runs : list
        For each row, its ``label``, whether it ``diverged``, and its ``history``: the columns of a model's, from epoch
        0, with ``distance`` and ``excess``. With two parameters, ``path`` holds them, with shape (points, 2).
    minimum : float or None
        The minimum loss, as the automatic solver found it, if the runs share one objective.
    seed_table : dict or None
        With a list of seeds, the table that is printed: a row for each combination of the other options, with means
        and standard deviations over the seeds that did not diverge.
    """

    max_shown_rows = 200

    def __init__(
        self,
        title: str,
        table: dict[str, Array],
        notes: list[str],
        runs: list[RunHistory],
        minimum: float | None,
        surface: LossSurface | None,
    ) -> None:
        super().__init__(title, table, notes)
        self.runs = runs
        self.minimum = minimum
        self.seed_table = build_seed_table(table, runs)
        self._surface = surface
        if self.seed_table is not None:
            self.notes.append("Values are means over the seeds, with standard deviations; CSV output has every run.")

    def plot(self, y: Names = None, x: Names = "epochs", *, ax: "AxesLike" = None) -> "Figure":
        """Return a Matplotlib figure with a panel for each ``y`` against each ``x``.

        Runs that differ only by seed are drawn as their mean, in a band from their minimum to their maximum. A cross
        at the edge of a panel marks a run that diverged.

        Parameters
        ----------
        y : str or list
            ``"loss"``; ``"excess"``, the loss above its minimum as a fraction of it; ``"distance"`` from the optimum;
            ``"gradient_norm"``; ``"validation_loss"``; ``"validation_accuracy"``; or ``"path"``, for two parameters.
            Distance and gradient are in the optimizer's coordinates: standardized, if the run is. By default, up to
            four of them.
        x : str or list
            ``"epochs"``, ``"updates"``, ``"rows_read"`` or ``"seconds"``. Or one option that is a list, such as
            ``"batch_size"``, against which the runs' results are drawn; ``y`` may then be ``"tail_loss"`` too.
        ax
            The axes to draw in, one for each panel. With one and no ``y``, it gets the loss.
        """
        from schuss.experiments.curve_plots import SeriesPlotter
        from schuss.plots import figures
        from schuss.plots.runs import make_legend_handle

        panels = self._select_panels(y, x)
        if y is None and ax is not None:
            panels = self._select_panels(list(dict(panels))[: np.asarray(ax, dtype=object).size], x)
        option = None if panels[0].x in X_COLUMNS else panels[0].x
        all_series = group_runs(self.runs, ["seed", option or "seed"])
        series = self._select_best_series(all_series)
        plotter = SeriesPlotter(self.runs, series)
        column_count = 3 if len(panels) % 3 == 0 else min(len(panels), 2)
        figure, axes = figures.create_panels(len(panels), ax, column_count, is_tall=len(series) > len(figures.COLORS))
        for panel_axes, panel in zip(axes, panels, strict=True):
            if option is not None:
                plotter.draw_results(panel_axes, panel.y, self._get_results(panel.y), option)
            elif panel.y == "path" and self._surface is not None:
                plotter.draw_paths(panel_axes, self._surface)
            else:
                plotter.draw_progress(panel_axes, panel.y, panel.x, self.minimum if panel.y == "loss" else None)
        handles = list(map(make_legend_handle, plotter.styles, plotter.get_labels()))
        figures.add_legend(figure, None if ax is None else axes[-1], handles, self._describe_series(all_series, panels))
        return figure

    def _get_displayed_table(self) -> dict[str, Array]:
        return self.seed_table or self.table

    def _get_results(self, name: str) -> Array:
        """Return each run's final value of the quantity ``name``."""
        if name in self.table:
            return self.table[name]
        return np.array([run.history[name][-1] if name in run.history else np.nan for run in self.runs])

    def _select_best_series(self, series: list[Series]) -> list[Series]:
        """Return the `MAX_PLOTTED_SERIES` with the lowest median loss, in their order."""
        losses = self.table["loss" if "loss" in self.table else "gradient_norm"]
        order = np.argsort([np.median(losses[each.indices]) for each in series], kind="stable")
        return [series[index] for index in np.sort(order[:MAX_PLOTTED_SERIES])]

    def _describe_series(self, series: list[Series], panels: list[Panel]) -> str:
        """Return the legend's title: what the bands are, and which series are left out."""
        sentences = []
        seed_count = len({run.options.get("seed") for run in self.runs})
        if seed_count > 1 and any(panel.y != "path" and panel.x != "seed" for panel in panels):
            sentences.append(f"Mean and range of {seed_count} seeds")
        if len(series) > MAX_PLOTTED_SERIES:
            noun = "runs" if len(series) == len(self.runs) else "lines"
            sentences.append(f"The {MAX_PLOTTED_SERIES} of {len(series)} {noun} with the lowest loss")
            if diverged_count := sum(run.diverged for run in self.runs):
                sentences.append(f"{diverged_count} diverged")
        return ". ".join(sentences)

    def _has_quantity(self, name: str) -> bool:
        return self._surface is not None if name == "path" else any(name in run.history for run in self.runs)

    def _get_default_quantities(self) -> list[str]:
        if not self._has_quantity("distance") and self._has_quantity("validation_loss"):
            names = ["loss", "validation_loss", "gradient_norm", "validation_accuracy"]
        else:
            optional_name = next(filter(self._has_quantity, ("validation_loss", "path", "excess")), "loss")
            names = ["loss", "distance", "gradient_norm", optional_name]
        return list(dict.fromkeys(filter(self._has_quantity, names)))

    def _select_panels(self, y: Names, x: Names) -> list[Panel]:
        """Return the panels for the arguments of `plot`, or raise `OptionError`."""
        x_names = _as_list(x or "epochs")
        varied_options = [name for name in self.runs[0].options if len({run.options[name] for run in self.runs}) > 1]
        for name in x_names:
            check_value("x", name, None, tuple(dict.fromkeys([*X_COLUMNS, *varied_options])))
        is_option = any(name not in X_COLUMNS for name in x_names)
        if is_option and len(x_names) > 1:
            raise OptionError(f"An option must be the only x of a plot, not one of {x_names}.")
        default_names = [name for name in ("loss", "validation_loss", "validation_accuracy") if name in self.table]
        y_names = _as_list(y or (is_option and default_names) or self._get_default_quantities())
        for name in y_names:
            check_value("y", name, None, tuple(label for label in Y_LABELS if not (is_option and label == "path")))
            if not (self._has_quantity(name) or (is_option and name in self.table)):
                default_message = f"There is no {name} to plot, since no optimum was found."
                raise OptionError(UNAVAILABLE_MESSAGES.get(name, default_message))
        # A path has no x-quantity, so it is drawn once.
        return [Panel(y_name, x_name) for y_name in y_names for x_name in x_names[: 1 if y_name == "path" else None]]

    def _generate_report_figures(  # type: ignore[override]
        self, y: Names = None, x: Names = None
    ) -> Iterator[tuple[str, "Figure"]]:
        """Yield a figure for each panel. By default, the convergence is also plotted against every x-quantity."""
        panels = self._select_panels(y, x)
        if y is None and x is None:
            panels += self._select_panels("excess" if self._has_quantity("excess") else panels[0].y, X_COLUMNS)
        for panel in dict.fromkeys(panels):
            description = f"For each run, the {Y_LABELS[panel.y]}"
            if panel.y != "path":
                description += f", against {panel.x}"
            yield description, self.plot(panel.y, panel.x)


def _as_list(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
