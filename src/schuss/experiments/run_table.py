"""The tables of a comparison: a row for each run, and a row for each group of runs that differ only by seed."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from schuss.data.blocks import Array
from schuss.experiments.grid import GridPoint
from schuss.experiments.options import X_COLUMNS
from schuss.experiments.result import make_column
from schuss.experiments.series import RunHistory, group_runs
from schuss.experiments.studies.base import Run
from schuss.options import Settings
from schuss.solvers.config import FIRST_ORDER_MAX_EPOCHS

OPTION_HEADINGS = {"loss": "loss_name", "epochs": "most_epochs"}
"""The table's heading for an option whose name is also that of a result."""

METRICS = ("loss", "tail_loss", "validation_loss", "validation_accuracy", "gradient_norm")

TAIL_FRACTION = 0.2
"""The fraction of a run's epochs that ``tail_loss`` covers by default."""


def build_run_table(points: Sequence[GridPoint], runs: Sequence[Run], tail_epochs: int | None) -> dict[str, Array]:
    """Return a row for each run: its options, its metrics, its totals and why it stopped."""
    rows = [
        _rename_options(point.display_options) | _summarize_run(run, point.settings, tail_epochs)
        for point, run in zip(points, runs, strict=True)
    ]
    return _to_columns(rows)


def build_seed_table(table: dict[str, Array], runs: Sequence[RunHistory]) -> dict[str, Array] | None:
    """Return the mean and sample standard deviation of ``table`` over the seeds that did not diverge, if seeds vary."""
    groups = group_runs(runs, ["seed"])
    if len(groups) == len(runs):
        return None
    has_divergence = any(run.diverged for run in runs)
    rows = []
    for group in groups:
        indices = [index for index in group.indices if not runs[index].diverged]
        row = _rename_options(group.options) | {"seeds": len(group.indices)}
        if has_divergence:
            row["diverged"] = len(group.indices) - len(indices)
        for name in filter(table.__contains__, (*METRICS, "epochs", "seconds")):
            values = table[name][indices or group.indices]
            row[name] = float(values.mean())
            if name in ("loss", "validation_loss", "validation_accuracy"):
                row[f"{name}_std"] = float(values.std(ddof=1)) if len(indices) > 1 else math.nan
        rows.append(row)
    return _to_columns(rows)


def _rename_options(options: dict[str, Any]) -> dict[str, Any]:
    return {OPTION_HEADINGS.get(name, name): value for name, value in options.items()}


def _to_columns(rows: Sequence[dict[str, Any]]) -> dict[str, Array]:
    return {name: make_column([row.get(name, math.nan) for row in rows]) for name in rows[0]}


def _summarize_run(run: Run, settings: Settings, tail_epochs: int | None) -> dict[str, Any]:
    """Return a run's metrics at the epoch that it returned, and its totals over the epochs that it finished."""
    history = run.history
    totals = {name: history[column][-1] for name, column in X_COLUMNS.items()}
    names = [name for name in METRICS if name.removeprefix("tail_") in history]
    if run.stop_reason is None:
        metrics = {name: math.nan if name == "validation_accuracy" else math.inf for name in names}
        epoch = min(totals["epochs"] + 1, settings.epochs or FIRST_ORDER_MAX_EPOCHS)
        return metrics | totals | {"stop_reason": f"diverged in epoch {epoch}"}
    returned_epoch = 1 + int(np.argmin(history["validation_loss"][1:])) if run.returns_best_epoch else -1
    tail_length = min(tail_epochs or math.ceil(TAIL_FRACTION * totals["epochs"]), totals["epochs"])
    metrics = {
        name: history["loss"][-tail_length:].mean() if name == "tail_loss" else history[name][returned_epoch]
        for name in names
    }
    return metrics | totals | {"stop_reason": run.stop_reason}
