"""The figure of the ``race`` benchmark: relative gap against seconds, for the peers' trials and for schuss."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.harness.result_cache import ResultCache
from benchmarks.peers.search import TARGET_GAP, Trial, find_first_success, get_trials

MIN_GAP = 1e-7  # the approximate accuracy of the reference minima


def plot_convergence(caches: Mapping[str, tuple[ResultCache, ResultCache]], path: Path) -> None:
    """Save a figure with one panel per problem. ``caches`` maps a problem to its results and its peers' trials."""
    column_count = min(3, len(caches))
    row_count = math.ceil(len(caches) / column_count)
    figure = Figure(figsize=(4 * column_count, 3 * row_count + 0.6), layout="constrained")
    colors: dict[str, str] = {}
    lines = {}
    for index, (name, (result_cache, trial_cache)) in enumerate(caches.items()):
        axes = figure.add_subplot(
            row_count, column_count, index + 1, title=name, xscale="log", yscale="log", ylim=(MIN_GAP / 2, 3)
        )
        axes.set(xlabel="seconds", ylabel="relative gap" if index % column_count == 0 else None)
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), major_formatter="{x:g}", minor_formatter="")
        axes.axhline(TARGET_GAP, color="gray", linestyle=":")
        for peer, trials in _select_best_variants(trial_cache).items():
            _, seconds, gap_values = np.array(trials).T
            color = colors.setdefault(peer, f"C{len(colors)}")
            [lines[peer]] = axes.plot(seconds, np.maximum(gap_values, MIN_GAP), ".-", color=color, linewidth=1)
        if "schuss" in result_cache:
            seconds, gap_values = np.array(result_cache["schuss"]).T
            [lines["schuss"]] = axes.plot(seconds, np.maximum(gap_values, MIN_GAP), "o-", color="black", markersize=4)
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=2 * column_count - 1, frameon=False)
    figure.savefig(path, dpi=110)


def _select_best_variants(trial_cache: ResultCache) -> dict[str, list[Trial]]:
    """Return the trials of one variant per peer: the fastest to the target gap, or else the one with the lowest gap."""
    trials = {name: get_trials(trial_cache, name) for name in trial_cache}
    worst_first = sorted(
        trials, key=lambda name: (find_first_success(trials[name]).seconds, trials[name][-1].gap), reverse=True
    )
    return {name.partition(",")[0]: trials[name] for name in worst_first}
