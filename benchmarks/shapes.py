"""Seconds to a relative gap of 1e-4 on generated problems of many shapes: schuss against each one's fastest peer.

A problem's minimum is the least objective of schuss at a much smaller ``tol`` and of every peer's trial, all evaluated
by the reference objective.
"""

import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean
from typing import Any

import schuss
from benchmarks.cases.shapes import draw_shape, generate_objective
from benchmarks.cases.single_fit import RaceCase
from benchmarks.harness.reporting import print_table, select_cases
from benchmarks.harness.result_cache import ResultCache
from benchmarks.harness.timing import time_call, time_interleaved
from benchmarks.peers.isolated import start_server
from benchmarks.peers.search import TARGET_GAP, find_fastest_peer, get_trials
from benchmarks.reference.objective import Objective, get_coefficients

REFERENCE_TOL = 1e-6
MAX_RATIO = 20
MAX_TIMEOUT_SECONDS = 1.0
MIN_TIMEOUT_RATIO = 2
"""A peer's timeout is `MAX_RATIO` times schuss's time, or less if that is long. If every peer exceeds it, the peer's
time is a lower bound, and so is the ratio."""

MAX_HESSIAN_SIZE = 1500
"""Above this number of coefficients, one step of a superlinear peer outlasts the others' whole fit."""

MIN_PEER_SECONDS = 0.02
"""A problem counts as lost if a peer that takes longer than this is faster than schuss."""

WORST_COUNT = 5


def add_arguments(parser: ArgumentParser) -> None:
    """Add the flags that select a range of seeds. ``--only`` selects among them, by patterns such as ``1?``."""
    parser.add_argument("--count", type=int, default=200, help="number of problems")
    parser.add_argument("--first", type=int, default=0, help="seed of the first problem")


def run_benchmark(options: Namespace) -> None:
    """Print a row for each problem, then the geometric means and the worst ratios."""
    warnings.filterwarnings("ignore", module="sklearn|glum|skglm|scipy")  # the iteration limits are deliberate
    seeds = select_cases(map(str, range(options.first, options.first + options.count)), options.only)
    with start_server(options.peer_python):
        rows = print_table(measure_problem(int(seed), options) for seed in seeds)
    groups = {
        "All": rows,
        **{name: [row for row in rows if row["Problem"].startswith(name)] for name in ("dense", "sparse", "one-hot")},
        "L2": [row for row in rows if " L2 " in row["Problem"]],
        "L1 or elastic net": [row for row in rows if " L2 " not in row["Problem"]],
    }
    print_table(_summarize_group(name, group) for name, group in groups.items() if group)
    slow_rows = [row for row in rows if row["Peer, s"] > MIN_PEER_SECONDS]
    print(f"The lowest ratios where the peer takes over {MIN_PEER_SECONDS} s:\n")
    print_table(sorted(slow_rows, key=lambda row: row["Ratio"])[:WORST_COUNT])


def _summarize_group(name: str, rows: list[Any]) -> dict[str, Any]:
    """Return the summary's row for some problems."""
    slow_ratios = [row["Ratio"] for row in rows if row["Peer, s"] > MIN_PEER_SECONDS]
    return {
        "Problems": name,
        "Count": len(rows),
        "Geometric mean": geometric_mean(row["Ratio"] for row in rows),
        f"Peer over {MIN_PEER_SECONDS} s": len(slow_ratios),
        "Their geometric mean": geometric_mean(slow_ratios) if slow_ratios else None,
        "Of those, slower than the peer": sum(ratio < 1 for ratio in slow_ratios),
        "Gap above tol": sum(not row["Gap"] <= TARGET_GAP for row in rows),
    }


def fit_schuss(objective: Objective, X: Any, tol: float = TARGET_GAP) -> Any:
    """Minimize ``objective`` on the matrix ``X``, with no solver option."""
    options = {"loss": objective.loss, "alpha": objective.alpha, "l1_ratio": objective.l1_ratio}
    return schuss.train(X, objective.y, standardize=False, tol=tol, progress=False, **options)


def measure_problem(seed: int, options: Namespace) -> dict[str, Any]:
    """Return the table row of one problem."""
    objective = generate_objective(seed)
    cache = ResultCache(options.cache / "shapes" / f"{seed}.json")
    trial_cache = ResultCache(options.cache / "shapes" / f"{seed}.trials.json")

    def compute_minimum() -> float:
        with warnings.catch_warnings(action="ignore", category=schuss.ConvergenceWarning):
            return objective(*get_coefficients(fit_schuss(objective, objective.X, REFERENCE_TOL)))

    def list_peers() -> list[Any]:
        from benchmarks.peers import solvers

        dtype = objective.X.dtype.name
        is_large = objective.X.shape[1] * objective.output_count > MAX_HESSIAN_SIZE
        peers = [peer for peer in solvers.list_peers(objective) if not (is_large and peer.is_superlinear)]
        return [peer._replace(dtypes=(dtype,)) if dtype in peer.dtypes else peer for peer in peers]

    def compute_gap(model: Any) -> float:
        return objective(*get_coefficients(model)) / minimum - 1

    minimum = cache.get_or_compute("minimum", compute_minimum)
    calls: dict[str, Callable[[], Any]] = {"schuss": partial(fit_schuss, objective, objective.X)}
    if not (options.quick and "peer" in cache):
        case = RaceCase(objective.X, list_peers, partial(fit_schuss, objective), compute_gap)
        seconds = min(time_call(calls["schuss"]).seconds for _ in range(2))
        timeout_seconds = min(MAX_RATIO * seconds, max(MAX_TIMEOUT_SECONDS, MIN_TIMEOUT_RATIO * seconds))
        peer_name, peer_call = find_fastest_peer(case, trial_cache, timeout_seconds)
        if any(trial.gap <= TARGET_GAP for trial in get_trials(trial_cache, peer_name)):
            calls["peer"] = peer_call
        else:
            cache["peer"] = ["none in time", timeout_seconds]
    timings = time_interleaved(calls, options.runs)
    if "peer" in calls:
        cache["peer"] = [peer_name, timings["peer"].seconds]
    peer_name, peer_seconds = cache["peer"]
    seconds, model = timings["schuss"]
    least_peer_gap = min([0.0, *(trial.gap for name in trial_cache for trial in get_trials(trial_cache, name))])
    return {
        "Seed": seed,
        "Problem": draw_shape(seed).describe(),
        "Fastest peer": peer_name,
        "Peer, s": peer_seconds,
        "schuss, s": seconds,
        "Gap": compute_gap(model) - least_peer_gap,
        "Solver": model.solver + ("" if model.converged else ", not converged"),
        "Ratio": peer_seconds / seconds,
    }
