"""Seconds to a relative gap of 1e-4: schuss, with no solver option, against the fastest peer.

The first run searches for each peer's smallest sufficient budget, which takes minutes. Later runs time only the
fastest peer.
"""

import warnings
from argparse import ArgumentParser, Namespace
from functools import partial
from statistics import geometric_mean
from typing import Any

from benchmarks.cases.alpha_path import build_alpha_path_case
from benchmarks.cases.single_fit import build_l1_case, build_single_fit_case
from benchmarks.harness.datasets import load_dataset
from benchmarks.harness.memory import measure_peak_megabytes
from benchmarks.harness.reporting import print_table, select_cases
from benchmarks.harness.result_cache import ResultCache
from benchmarks.harness.timing import time_interleaved
from benchmarks.peers.isolated import IsolatedFit, start_server
from benchmarks.peers.plotting import plot_convergence
from benchmarks.peers.search import TARGET_GAP, find_fastest_peer

build_logistic_case = partial(build_single_fit_case, loss="log_loss")
build_ridge_case = partial(build_single_fit_case, loss="squared_error")
build_poisson_case = partial(build_single_fit_case, loss="poisson")
build_hinge_case = partial(build_single_fit_case, loss="hinge", alpha=1e-4)

# Group -> problem -> data set and case builder. The "fresh" group was held out while schuss's heuristics were tuned.
GROUPS = {
    "logistic": {
        name: (name, build_logistic_case) for name in ("a9a", "reviews", "flights", "fremtpl2", "fashion", "mnist")
    },
    "objectives": {
        "squared-dense": ("delays-dense", build_ridge_case),
        "squared-sparse": ("delays", build_ridge_case),
        "poisson-dense": ("claims", build_poisson_case),
        "poisson-sparse": ("claims-sparse", build_poisson_case),
        "hinge-dense": ("flights-dense", build_hinge_case),
        "hinge-sparse": ("flights", build_hinge_case),
        "l1-dense": ("fremtpl2", build_l1_case),
        "l1-sparse": ("flights", build_l1_case),
        "path-dense": ("fremtpl2", build_alpha_path_case),
        "path-sparse": ("flights", build_alpha_path_case),
    },
    "fresh": {
        "skin": ("skin", build_logistic_case),
        "sms": ("sms", build_logistic_case),
        "bikes": ("bikes", build_poisson_case),
    },
}
PROBLEMS = {name: problem for group in GROUPS.values() for name, problem in group.items()}
DTYPES = ("float32", "float64")


def add_arguments(parser: ArgumentParser) -> None:
    """Add the ``--peers`` flag."""
    parser.add_argument("--peers", action="store_true", help="find and time the fastest peer, without schuss")


def run_benchmark(options: Namespace) -> None:
    """Print a table and save a figure for each group. ``--only`` takes problems and groups."""
    warnings.filterwarnings("ignore", module="sklearn|glum|skglm|scipy")  # the iteration limits are deliberate
    patterns = [name for pattern in options.only or GROUPS for name in GROUPS.get(pattern, [pattern])]
    selected_names = select_cases(PROBLEMS, patterns)
    with start_server(options.peer_python):
        for group, problems in GROUPS.items():
            if names := [name for name in problems if name in selected_names]:
                _run_group(group, names, options)


def _run_group(group: str, names: list[str], options: Namespace) -> None:
    """Print the table and save the figure for the problems ``names`` of ``group``."""
    rows = print_table(_measure_problem(name, options) for name in names)
    if ratios := [row["Ratio"] for row in rows if row.get("Ratio")]:
        print(f"Geometric mean of {len(ratios)} {group} ratios: {geometric_mean(ratios):.2f}\n")
    figure_path = options.cache / "race" / f"{group}.png"
    plot_convergence({name: _open_caches(name, options) for name in names}, figure_path)
    print(f"Gap against seconds: {figure_path}\n")


def _open_caches(name: str, options: Namespace) -> tuple[ResultCache, ResultCache]:
    """Return the caches of a problem's results and of its peers' trials."""
    directory = options.cache / "race"
    return ResultCache(directory / f"{name}.json"), ResultCache(directory / f"{name}.trials.json")


def _measure_problem(name: str, options: Namespace) -> dict[str, Any]:
    """Return the table row of one problem. The ratio uses schuss's time in the fastest peer's dtype."""
    dataset_name, build_case = PROBLEMS[name]
    result_cache, trial_cache = _open_caches(name, options)
    case = build_case(load_dataset(dataset_name, options.data, options.cache), result_cache)
    calls = {} if options.peers else {dtype: partial(case.fit_schuss, case.X.astype(dtype)) for dtype in DTYPES}
    if not (options.quick and "peer" in result_cache):
        peer_name, calls["peer"] = find_fastest_peer(case, trial_cache)
    timings = time_interleaved(calls, options.runs)
    if "peer" in calls:
        seconds, model = timings["peer"]
        result_cache["peer"] = [peer_name, seconds, case.compute_gap(model), _measure_peer_megabytes(calls["peer"])]
    peer_name, peer_seconds, peer_gap, peer_megabytes = result_cache["peer"]
    row = {"Problem": name, "Fastest peer": peer_name, "Seconds": peer_seconds, "Gap": peer_gap, "MB": peer_megabytes}
    if options.peers:
        return row
    peer_dtype = peer_name.split()[-1]
    seconds, model = timings[peer_dtype]
    gap_by_dtype = {dtype: case.compute_gap(timings[dtype].result) for dtype in DTYPES}
    gap = gap_by_dtype[peer_dtype]
    result_cache["schuss"] = _compute_convergence_curve(model, seconds, gap)
    convergence_note = "" if model.converged else ", not converged"
    return row | {
        **{f"schuss, {dtype}": timings[dtype].seconds for dtype in DTYPES},
        "Max gap": max(gap_by_dtype.values()),
        "schuss MB": None if options.quick else measure_peak_megabytes(calls[peer_dtype]),
        "Solver": f"{model.solver}, {model.to_dict()['epochs']} epochs{convergence_note}",
        "Ratio": peer_seconds / seconds if gap <= TARGET_GAP else None,
    }


def _measure_peer_megabytes(call: partial[Any]) -> float:
    """Return the peak memory of a peer's ``call``, in the process that runs it."""
    if isinstance(call.func, IsolatedFit):
        return call.func.measure_peak_megabytes(*call.args)
    return measure_peak_megabytes(call)


def _compute_convergence_curve(model: Any, total_seconds: float, final_gap: float) -> list[tuple[float, float]]:
    """Return schuss's ``(seconds, gap)`` after each epoch. Setup time is counted before the first epoch."""
    final_point = (total_seconds, final_gap)
    epoch_seconds = model.history["seconds"]
    # SDCA's history holds each epoch's running loss, which is not the objective of any iterate.
    if "dual" in model.solver or len(epoch_seconds) <= 1:
        return [final_point]
    minimum = model.objective / (1 + final_gap)
    setup_seconds = max(0.0, total_seconds - float(epoch_seconds[-1]))
    points = [
        (setup_seconds + float(seconds), float(loss) / minimum - 1)
        for seconds, loss in zip(epoch_seconds[:-1], model.history["loss"][:-1], strict=True)
    ]
    return [*points, final_point]
