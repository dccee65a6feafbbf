"""The result of cross-validation: each fold's metrics, their means, and a plot."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from schuss.data.blocks import Array
from schuss.experiments.result import Experiment, make_column
from schuss.model.metric_terms import NULL_PREFIX
from schuss.model.metrics import METRIC_LABELS, Metrics
from schuss.model.model import Model
from schuss.options import check_value

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from schuss.plots.figures import AxesLike

LOSS_METRICS = ("deviance", "pinball", "log_loss", "rmse", "accuracy")
"""The first of these that a model has is the nearest to its training loss."""


class FoldResult(NamedTuple):
    """One model, its metrics on the fold that it was not trained on, and the time that both took."""

    label: object
    model: Model
    training_row_count: int
    metrics: Metrics
    seconds: float


class CrossValidation(Experiment):
    """The result of `schuss.cross_validate`. It prints as a table of the means.

    Attributes
    ----------
    table : dict
        Columns by name, with a row for each family and fold: ``model``, ``fold``, ``training_rows``, the result of
        `Model.evaluate`, and ``seconds``. ``pandas.DataFrame(result.table)`` works.
    summary : dict
        Columns by name, with a row for each family: ``model``, each metric's mean over the folds, and under
        ``NAME_std`` their sample standard deviation.
    models : list
        The `Model` of each row of ``table``.
    row_folds : array or None
        For each row of the data, the number of the fold that tested it, from 1, or 0 if none did. None above
        33,554,432 rows.
    """

    def __init__(
        self, results: Sequence[FoldResult], row_folds: Array | None, description: str, skipped_row_count: int
    ) -> None:
        self.models = [result.model for result in results]
        self.row_folds = row_folds
        names = [prefix + name for name in METRIC_LABELS for prefix in ("", NULL_PREFIX)]
        self._metric_names = [name for name in names if any(name in result.metrics for result in results)]
        table = {
            "model": make_column([model.family for model in self.models]),
            "fold": make_column([result.label for result in results]),
            "training_rows": np.array([result.training_row_count for result in results]),
        }
        for name in ("rows", *self._metric_names):
            table[name] = np.array([result.metrics.get(name, math.nan) for result in results])
        table["seconds"] = np.array([result.seconds for result in results])

        self._families = list(dict.fromkeys(table["model"]))
        notes = [description, "Each figure is a mean over the folds; std is their standard deviation."]
        if skipped_row_count:
            notes.append(f"Rows left out for no target or a weight of 0: {skipped_row_count:,}.")
        fold_count = len(results) // len(self._families)
        title = f"Cross-validation of {self.models[0].encoder.target_name} in {fold_count} folds"
        super().__init__(title, table, notes)

        self.summary = {"model": make_column(self._families)}
        for name in (*self._metric_names, "seconds"):
            self.summary[name] = self._get_values(name).mean(axis=1)
            self.summary[f"{name}_std"] = self._get_values(name).std(axis=1, ddof=1)

    def to_dict(self) -> dict[str, list[dict[str, Any]]]:
        """Return the rows of ``summary``, and under ``folds`` those of ``table``, as JSON-compatible values."""
        return {"summary": _convert_to_records(self.summary), "folds": _convert_to_records(self.table)}

    def plot(self, metric: str | None = None, *, ax: "AxesLike" = None) -> "Figure":
        """Return a Matplotlib figure of ``metric`` in each fold, by default of the one nearest to the training loss."""
        from schuss.plots.folds import plot_fold_metric

        metric = metric or next(name for name in LOSS_METRICS if name in self.table)
        check_value("metric", metric, None, tuple(name for name in METRIC_LABELS if name in self.table))
        series = dict(zip(self._families, self._get_values(metric), strict=True))
        null_values = self._get_values(NULL_PREFIX + metric)[0] if NULL_PREFIX + metric in self.table else None
        return plot_fold_metric(self._get_values("fold")[0], series, null_values, METRIC_LABELS[metric], ax)

    def _get_values(self, name: str) -> Array:
        """Return a column of ``table`` with the shape (families, folds)."""
        return self.table[name].reshape(len(self._families), -1)

    def _get_displayed_table(self) -> dict[str, Array]:
        """Return a row for each metric, with each family's mean and deviation, and the null model's mean."""
        summary = self.summary
        names = [*(name for name in self._metric_names if name in METRIC_LABELS), "seconds"]
        table = {"metric": make_column(names)}
        for index, family in enumerate(self._families):
            table[family] = np.array([summary[name][index] for name in names])
            table[f"{family}_std"] = np.array([summary[f"{name}_std"][index] for name in names])
        table["null model"] = make_column([summary.get(NULL_PREFIX + name, [""])[0] for name in names])
        return table


def _convert_to_records(columns: dict[str, Array]) -> list[dict[str, Any]]:
    """Return a record for each row. JSON has no NaN or infinity, so those become None."""
    value_lists = [
        [None if isinstance(value, float) and not math.isfinite(value) else value for value in values.tolist()]
        for values in columns.values()
    ]
    return [dict(zip(columns, row, strict=True)) for row in zip(*value_lists, strict=True)]
