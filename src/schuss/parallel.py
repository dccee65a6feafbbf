"""The process's thread pool, the helpers that run work on it, and the limit on BLAS's own threads."""

import collections
import contextlib
import functools
import itertools
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np

type Submit = Callable[..., Future[Any]]
"""A function with the signature of `submit`."""

MAX_THREADS = 1024
"""The pool's size. Threads start on demand, and the limit is high so that a task can wait for tasks of its own."""

_blas_limit_lock = threading.Lock()


def count_cores() -> int:
    """Return the number of cores that this process may use, within its affinity and its container's CPU limit."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(core_count, math.ceil(_get_cpu_limit() or core_count))


@functools.cache
def _get_cpu_limit() -> float | None:
    import proclimits

    return proclimits.get_cpu_limit()


@functools.cache
def _get_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the pool of one process. A forked child needs its own, since it has none of its parent's threads."""
    return ThreadPoolExecutor(MAX_THREADS, "schuss")


@np.errstate(all="ignore")
def _call_without_float_warnings[Result](function: Callable[..., Result], args: tuple[Any, ...]) -> Result:
    return function(*args)


def submit[*Args, Result](function: Callable[[*Args], Result], *args: *Args) -> Future[Result]:
    """Call ``function(*args)`` on a pool thread, with NumPy's floating-point warnings off.

    Idle threads block until the next call, since starting one takes as long as a pass over a million values.
    """
    return _get_pool(os.getpid()).submit(_call_without_float_warnings, function, args)


def cancel_or_wait(futures: Iterable[Future[Any]]) -> None:
    """Cancel the futures that have not started, and wait for the others. Their exceptions are not raised."""
    if running := [future for future in futures if not (future.done() or future.cancel())]:
        wait(running)


def parallel_map[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    thread_count: int | None = None,
    submit: Submit = submit,
) -> list[Result]:
    """Return ``[function(item) for item in items]``, computed by ``thread_count`` threads including the caller.

    Each thread takes the next item as soon as it is free. ``thread_count`` defaults to `count_cores`.
    """
    pending_indices = iter(range(len(items)))
    results: dict[int, Result] = {}

    def process_pending_items() -> None:
        for index in pending_indices:
            results[index] = function(items[index])

    worker_count = min(thread_count or count_cores(), len(items)) - 1
    workers = [submit(process_pending_items) for _ in range(worker_count)]
    try:
        process_pending_items()
    finally:
        list(pending_indices)  # after an exception or Ctrl-C, the workers must start no further item
    for worker in workers:
        worker.result()
    return [results[index] for index in range(len(items))]


def parallel_imap[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Iterator[Result]:
    """Yield ``function(item)`` for each item in order, with at most ``thread_count`` calls running at once.

    At most ``thread_count + 1`` items are read ahead. No call is still running once the generator is closed.
    """
    items = iter(items)
    first_items = collections.deque(itertools.islice(items, 2))
    is_serial = thread_count == 1 or len(first_items) == 1
    # Popping releases each item, which may be a large batch, as soon as it has been processed.
    items = itertools.chain((first_items.popleft() for _ in range(len(first_items))), items)
    if is_serial:
        yield from map(function, items)
        return
    futures: collections.deque[Future[Result]] = collections.deque()
    try:
        for item in items:
            running = [future for future in futures if not future.done()]
            if len(running) == thread_count:
                wait(running, return_when=FIRST_COMPLETED)
            futures.append(submit(function, item))
            if len(futures) > thread_count:
                yield _pop_result(futures)
        while futures:
            yield _pop_result(futures)
    finally:
        cancel_or_wait(futures)


def _pop_result[Result](futures: collections.deque[Future[Result]]) -> Result:
    """Remove the first future and return its result. If Ctrl-C interrupts the wait, it stays in ``futures``."""
    result = futures[0].result()
    futures.popleft()
    return result


@contextlib.contextmanager
def run_in_background(submit: Submit | None, function: Callable[..., None], *args: Any) -> Iterator[None]:
    """Run ``function(*args)`` on another thread during the block, or after it if no thread has started it.

    Nothing is called if ``submit`` is None.
    """
    future = submit and submit(function, *args)
    try:
        yield
    finally:
        if future and future.cancel():
            function(*args)
        elif future:
            future.result()


@functools.cache
def _get_blas_controller() -> Any:
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, since its idle threads busy-wait and would take the cores from the pool.

    The limit is global to the process. A caller that entered under another's limit would restore that limit after it
    had ended, so only one caller at a time sets it, and none if it is already 1.
    """
    controller = _get_blas_controller()
    is_limited = all(library.num_threads == 1 for library in controller.lib_controllers)
    if is_limited or not _blas_limit_lock.acquire(blocking=False):
        yield
        return
    try:
        with controller.limit(limits=1):
            yield
    finally:
        _blas_limit_lock.release()
