"""Wall-clock timing of single calls and of interleaved runs."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

SHORT_CALL_RUN_FACTOR = 2
"""Multiplies ``--runs`` for calls that take milliseconds, whose times have the highest relative variance."""


class Timing(NamedTuple):
    """The duration and return value of a call."""

    seconds: float
    result: Any


def time_call(call: Callable[[], Any]) -> Timing:
    """Time ``call``. If it returns a `Timing`, measured in another process, return that instead."""
    start = time.perf_counter()
    result = call()
    return result if isinstance(result, Timing) else Timing(time.perf_counter() - start, result)


def time_interleaved(
    calls: Mapping[str, Callable[[], Any]], run_count: int = 5, *, wait_for_idle: bool = True
) -> dict[str, Timing]:
    """Warm up ``calls``, run them round-robin ``run_count`` times, and return each one's median time and last result.

    ``wait_for_idle`` can be False for calls that are too small to start threads.
    """
    latest = {name: time_call(call) for name, call in calls.items()}
    durations: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(run_count):
        for name, call in calls.items():
            if wait_for_idle:
                wait_for_idle_threads()
            latest[name] = time_call(call)
            durations[name].append(latest[name].seconds)
    return {name: Timing(statistics.median(durations[name]), latest[name].result) for name in calls}


def wait_for_idle_threads() -> None:
    """Wait up to 0.3 seconds for BLAS and OpenMP threads to stop spinning, since they would slow the next call."""
    for _ in range(30):
        start_cpu_seconds = time.process_time()
        time.sleep(0.01)
        if time.process_time() - start_cpu_seconds < 0.002:
            return
