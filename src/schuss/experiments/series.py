"""Group the runs of a comparison into the lines of a plot, and average each group over its seeds."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from schuss.data.blocks import Array
from schuss.experiments.grid import make_run_labels


class RunHistory(NamedTuple):
    """A run's label, its history from epoch 0 on, its path if the model has two parameters, and its options."""

    label: str
    history: dict[str, Array]
    diverged: bool
    path: Array | None
    options: dict[str, Any]


class Series(NamedTuple):
    """The runs at ``indices``, which share ``options``."""

    label: str
    options: dict[str, Any]
    indices: list[int]


class MeanCurve(NamedTuple):
    """The mean of some runs' curves, and the minimum and maximum of ``y`` if there are several."""

    x: Array
    y: Array
    band: tuple[Array, Array] | None


def group_runs(runs: Sequence[RunHistory], ignored_options: Collection[str]) -> list[Series]:
    """Return the groups of runs that differ only in ``ignored_options``, in the order of their first runs."""
    groups: dict[str, tuple[dict[str, Any], list[int]]] = {}
    for index, run in enumerate(runs):
        options = {name: value for name, value in run.options.items() if name not in ignored_options}
        groups.setdefault(repr(options), (options, []))[1].append(index)
    labels = make_run_labels([options for options, _ in groups.values()])
    return [Series(label, *group) for label, group in zip(labels, groups.values(), strict=True)]


def average_curves(runs: Sequence[RunHistory], x_column: str, y_column: str) -> MeanCurve:
    """Return the mean by epoch. A run that stopped before the others keeps its last ``y``."""
    if len(runs) == 1:
        return MeanCurve(runs[0].history[x_column], runs[0].history[y_column], None)
    length = max(len(run.history[x_column]) for run in runs)
    xs = np.full((len(runs), length), np.nan)
    ys = np.empty((len(runs), length))
    for x, y, run in zip(xs, ys, runs, strict=True):
        run_length = len(run.history[x_column])
        x[:run_length] = run.history[x_column]
        y[:] = np.pad(run.history[y_column], (0, length - run_length), "edge")
    return MeanCurve(np.maximum.accumulate(np.nanmean(xs, axis=0)), ys.mean(axis=0), (ys.min(axis=0), ys.max(axis=0)))


def select_stable_runs(runs: Sequence[RunHistory], series: Series) -> list[RunHistory]:
    """Return the runs of ``series`` that did not diverge."""
    return [runs[index] for index in series.indices if not runs[index].diverged]


def list_levels(values: Sequence[Any]) -> list[Any]:
    """Return the distinct ``values``: ascending if `is_ordered`, and otherwise in the order given."""
    levels = list(dict.fromkeys(values))
    return sorted(levels, key=lambda level: np.inf if level == "all" else level) if is_ordered(levels) else levels


def is_ordered(levels: Sequence[Any]) -> bool:
    """Return whether the levels are numbers, apart from the batch size ``"all"``."""
    return all(level == "all" or (isinstance(level, int | float) and not isinstance(level, bool)) for level in levels)
