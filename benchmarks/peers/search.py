"""Search for the smallest budget at which each peer reaches the target gap, pruning peers that are too slow."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.linalg import LinAlgError

from benchmarks.harness.result_cache import ResultCache
from benchmarks.harness.timing import time_call

if TYPE_CHECKING:
    from benchmarks.cases.single_fit import RaceCase

TARGET_GAP = 1e-4  # relative to the minimum
TIMEOUT_SECONDS = 60.0  # a peer that takes longer without reaching the target is pruned
NOISE_FACTOR = 1.2  # a trial is timed once, so a peer within this factor of the fastest is not pruned
MAX_SIZE_FOR_BOTH_DTYPES = 40_000_000  # on more stored values than this, a peer runs only in its first dtype
WARMUP_BUDGET = 4  # large enough to enter a solver's inner loops
REPEATED_TIMEOUT_FRACTION = 1 / 300  # a shorter trial is timed twice, since it is cheap and sensitive to noise


class Trial(NamedTuple):
    """One fit of a peer."""

    budget: int
    seconds: float
    gap: float


def find_fastest_peer(
    case: "RaceCase", trial_cache: ResultCache, timeout_seconds: float = TIMEOUT_SECONDS
) -> tuple[str, Callable[[], Any]]:
    """Return the fastest peer's name, which ends in its dtype, and its call at the smallest sufficient budget."""
    max_dtype_count = 1 if case.X.size > MAX_SIZE_FOR_BOTH_DTYPES else None
    variants = {
        f"{peer.name}, {dtype}": (peer, dtype) for peer in case.list_peers() for dtype in peer.dtypes[:max_dtype_count]
    }
    warmed_up_names = set()

    @cache
    def convert_input(convert_layout: Callable[[Any], Any], dtype: str) -> Any:
        return convert_layout(case.X.astype(dtype))

    def build_call(name: str, budget: int) -> Callable[[], Any]:
        peer, dtype = variants[name]
        return partial(peer.fit, convert_input(peer.convert_layout, dtype), budget)

    def run_trial(name: str, budget: int) -> Trial:
        peer, _ = variants[name]
        if peer.needs_warmup and name not in warmed_up_names:
            with contextlib.suppress(LinAlgError):
                build_call(name, WARMUP_BUDGET)()
            warmed_up_names.add(name)
        try:
            seconds, model = time_call(build_call(name, budget))
        except LinAlgError:  # the Hessian can be singular in float32
            return Trial(budget, math.inf, math.inf)
        if seconds < REPEATED_TIMEOUT_FRACTION * timeout_seconds:
            seconds = min(seconds, time_call(build_call(name, budget)).seconds)
        return Trial(budget, seconds, case.compute_gap(model))

    search_budgets(variants, run_trial, trial_cache, timeout_seconds)
    fastest_name = min(variants, key=lambda name: find_first_success(get_trials(trial_cache, name)).seconds)
    trials = get_trials(trial_cache, fastest_name)
    budget = find_first_success(trials).budget or trials[-1].budget
    return fastest_name, build_call(fastest_name, budget)


def search_budgets(
    names: Iterable[str],
    run_trial: Callable[[str, int], Trial],
    cache: ResultCache,
    timeout_seconds: float = TIMEOUT_SECONDS,
) -> None:
    """Call ``run_trial(name, budget)`` until the fastest peer is known.

    The next trial goes to the peer whose last failed trial was the shortest. Each trial is stored in ``cache`` under
    the peer's name, so an interrupted search resumes.
    """
    names = list(names)
    while True:
        trials = {name: get_trials(cache, name) for name in names}
        best_seconds = min(find_first_success(peer_trials).seconds for peer_trials in trials.values())
        time_limit = min(timeout_seconds, NOISE_FACTOR * best_seconds)
        budgets = {name: budget for name in names if (budget := _choose_next_budget(trials[name], time_limit))}
        if not budgets:
            return
        name = min(budgets, key=lambda name: _find_last_failure(trials[name]).seconds)
        trial = run_trial(name, budgets[name])
        print(f"  {name}, budget {trial.budget}: {trial.seconds:.3g} s, gap {trial.gap:.1e}", file=sys.stderr)
        cache[name] = sorted([*trials[name], trial])


def get_trials(cache: ResultCache, name: str) -> list[Trial]:
    """Return the cached trials of the peer ``name``, in order of increasing budget."""
    return [Trial(*fields) for fields in cache.get(name, [])]


def find_first_success(trials: list[Trial]) -> Trial:
    """Return the first trial that reached `TARGET_GAP`, or a trial with budget 0 and infinite time if none did."""
    return next((trial for trial in trials if trial.gap <= TARGET_GAP), Trial(0, math.inf, math.inf))


def _find_last_failure(trials: list[Trial]) -> Trial:
    """Return the trial with the largest budget below the first success, or a trial with budget 0 if there is none."""
    upper_bound = find_first_success(trials).budget or math.inf
    return max((trial for trial in trials if trial.budget < upper_bound), default=Trial(0, 0.0, math.inf))


def _choose_next_budget(trials: list[Trial], time_limit: float) -> int | None:
    """Double the budget until a trial succeeds, then bisect to within 5%. Return None when the peer is finished."""
    failure = _find_last_failure(trials)
    lower_bound = failure.budget
    upper_bound = find_first_success(trials).budget
    if failure.seconds >= time_limit:
        return None
    if upper_bound:
        is_resolved = upper_bound - lower_bound <= max(1, upper_bound // 20)
        return None if is_resolved else (lower_bound + upper_bound) // 2
    if failure.seconds >= time_limit / NOISE_FACTOR:
        return None
    if not lower_bound:
        return 1
    # Rounding errors or a penalized intercept can make a peer converge to a point above the target gap.
    is_stalled = lower_bound >= 16 and any(
        trial.budget <= lower_bound / 2 and math.isclose(failure.gap, trial.gap, rel_tol=1e-3) for trial in trials
    )
    if is_stalled:
        return None
    # Newton-CG's cost per iteration increases, so the budget grows more slowly after a sharp increase in time.
    growth_factor = 1.25 if len(trials) > 1 and failure.seconds > 3 * trials[-2].seconds else 2
    return math.ceil(lower_bound * min(growth_factor, time_limit / failure.seconds))
