"""Map a function over shards, and merge the results in a tree. Dask schedules the tasks and reruns lost ones."""

import functools
import itertools
import pickle
import time
import uuid
import warnings
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any, NamedTuple

import cloudpickle
import dask
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from dask.typing import Key
from distributed import Client, Future, KilledWorker, get_worker
from distributed.client import ClosedClientError

from schuss.backends.summaries import merge_results
from schuss.cluster.versions import Versions, check_version, get_versions
from schuss.errors import ResourceError, SchussError, format_option

FAN_IN = 32
"""The maximum number of results that one task merges."""

MAX_INLINE_QUERY_BYTES = 2**16
"""A larger pickled function is sent to each worker once, instead of with every task."""

NO_WORKER_TIMEOUT_SECONDS = 20.0
POLL_INTERVAL_SECONDS = 0.25

type Inputs = Sequence[tuple[Any, ...]]
"""The arguments of each call. Dask replaces the futures and delayed values among them by their results."""


@contextmanager
def translate_scheduler_errors(client: Client) -> Iterator[None]:
    """Raise `ResourceError` if ``client`` has lost its scheduler, or loses it within the context."""
    try:
        if client.status != "running":
            raise ClosedClientError(f"the client is {client.status}")
        yield
    except (CancelledError, ClosedClientError, OSError) as error:
        raise ResourceError(f"The Dask scheduler was lost, or canceled the run ({error}).") from None


def _run_call(versions: Versions, pickled_function: bytes, *arguments: Any) -> Any:
    """Call a function on a worker. A `SchussError` is returned as a value, so the first in row order is reported."""
    for argument in arguments:
        if isinstance(argument, Exception):
            return argument
    try:
        # A worker that joined during the run has not been checked.
        for package, version in get_versions().items():
            check_version(f"The worker {get_worker().address}", package, version, versions[package])
        return pickle.loads(pickled_function)(*arguments)
    except SchussError as error:
        return type(error)(*error.args)  # without its traceback, which would keep the rows alive


def _run_bundle(versions: Versions, pickled_function: bytes, call_count: int, *arguments: Any) -> list[Any]:
    """Make ``call_count`` calls, whose argument lists are concatenated in ``arguments``."""
    argument_lists = itertools.batched(arguments, len(arguments) // call_count)
    return [_run_call(versions, pickled_function, *argument_list) for argument_list in argument_lists]


def _merge_all(*results: Any) -> Any:
    """Merge ``results`` from left to right."""
    return functools.reduce(merge_results, results)


def _merge_bundles(versions: Versions, call_indices: Sequence[int], *bundles: list[Any]) -> Any:
    """Merge the results in ``bundles`` in the order of their ``call_indices``, so that bundling changes no rounding."""
    results = dict(zip(call_indices, itertools.chain(*bundles), strict=True))
    return _run_call(versions, pickle.dumps(_merge_all), *(results[index] for index in sorted(results)))


class _Bundle(NamedTuple):
    """The calls that share one task, and the address of the worker that holds their shards, if any does."""

    worker: str | None
    call_indices: list[int]


class _TaskGraph:
    """The tasks of one round. ``workers`` has the preferred workers of each task."""

    def __init__(self) -> None:
        self.tasks: dict[Key, Task] = {}
        self.workers: defaultdict[Key, list[str]] = defaultdict(list)
        self._token = uuid.uuid4().hex

    def add_task(self, name: str, function: Callable[..., Any], *arguments: Any, worker: str | None = None) -> TaskRef:
        """Add the call ``function(*arguments)``, and return a reference to its result."""
        key = f"schuss-{name}-{self._token}", len(self.tasks)
        self.tasks[key] = Task(key, function, *arguments)
        if worker is not None:
            self.workers[key] = [worker]
        return TaskRef(key)


class Session:
    """One API call's use of a Dask client. Closing it releases everything that the call left on the workers.

    In each method, ``name`` labels the tasks in Dask's logs and dashboard.
    """

    def __init__(self, client: Client) -> None:
        self.client = client
        self.versions = get_versions()
        self._futures: weakref.WeakSet[Future] = weakref.WeakSet()
        self._thread_counts = self._get_thread_counts()
        self._last_round: Future | None = None

    def close(self) -> None:
        """Release all futures of this session."""
        for future in list(self._futures):
            future.release()

    def submit_calls(self, name: str, function: Callable[..., Any], inputs: Inputs) -> list[Future]:
        """Return a future for each call. The results stay on the workers."""
        delay_call = functools.partial(dask.delayed(_run_call), self.versions, cloudpickle.dumps(function))
        calls = [delay_call(*arguments, dask_key_name=f"schuss-{name}-{uuid.uuid4().hex}") for arguments in inputs]
        graph = HighLevelGraph.merge(*(call.dask for call in calls))
        return self._submit_graph(graph, [call.key for call in calls])

    def run_call[Result](self, name: str, function: Callable[..., Result], *arguments: Any) -> Result:
        """Return the result of one call on any worker."""
        (future,) = self.submit_calls(name, function, [arguments])
        result: Result = self.get_result(future)
        return result

    def iter_results[Result](self, name: str, function: Callable[..., Result], inputs: Inputs) -> Iterator[Result]:
        """Yield each call's result in order. Only enough calls to occupy the workers are submitted ahead."""
        window_size = self.get_target_task_count()
        pending = deque[Future]()
        for start in range(0, len(inputs), window_size):
            pending += self.submit_calls(name, function, inputs[start : start + window_size])
            is_last_window = start + window_size >= len(inputs)
            while len(pending) > (0 if is_last_window else window_size):
                yield self.get_result(pending.popleft())

    def map_reduce[Result](self, name: str, function: Callable[..., Result], inputs: Inputs) -> Result:
        """Like `query_shards`, for ``inputs`` that are not on the workers yet."""
        futures = self.submit_calls(name, function, inputs)
        result: Result = self.query_shards("gather", _merge_all, [(future,) for future in futures])
        return result

    def query_shards[Result](self, name: str, function: Callable[..., Result], inputs: Inputs) -> Result:
        """Return the merged results of all calls. The order of merging does not depend on the workers.

        The first argument of each call is a future, and the call runs on the worker that holds it.
        """
        shards = [arguments[0] for arguments in inputs]
        for shard in shards:
            self._wait_for(shard)  # only then is its worker known
        with translate_scheduler_errors(self.client):
            holders_by_key = self.client.who_has(shards)

        graph = _TaskGraph()
        query = cloudpickle.dumps(function)
        is_inline = len(query) <= MAX_INLINE_QUERY_BYTES
        if not is_inline:
            query = graph.add_task("query", bytes, query)
        level = []
        for group in itertools.batched(inputs, FAN_IN):
            holders = [holders_by_key.get(arguments[0].key, ()) for arguments in group]
            level.append(self._add_group_tasks(graph, name, query, group, holders))
        while len(level) > 1:
            level = [
                graph.add_task("merge", _run_call, self.versions, pickle.dumps(_merge_all), *children)
                for children in itertools.batched(level, FAN_IN)
            ]

        # Without a placement, Dask would move the shards to the worker that holds a large query.
        placement = {} if is_inline else {"workers": graph.workers.__getitem__, "allow_other_workers": True}
        with dask.annotate(**placement):
            # The previous round is released only now: sent earlier, that message would delay this one by 10 ms.
            (self._last_round,) = self._submit_graph(graph.tasks, [level[0].key])
        result: Result = self.get_result(self._last_round)
        return result

    def _add_group_tasks(
        self, graph: _TaskGraph, name: str, query: bytes | TaskRef, inputs: Inputs, holders: Sequence[Sequence[str]]
    ) -> TaskRef:
        """Add the calls on up to `FAN_IN` shards to ``graph``, and return the task that merges their results."""
        call_indices = []
        tasks = []
        for bundle in self._bundle_calls(holders):
            arguments = [argument for index in bundle.call_indices for argument in inputs[index]]
            call_count = len(bundle.call_indices)
            task = graph.add_task(name, _run_bundle, self.versions, query, call_count, *arguments, worker=bundle.worker)
            tasks.append(task)
            call_indices += bundle.call_indices
        return graph.add_task("merge", _merge_bundles, self.versions, tuple(call_indices), *tasks)

    def _bundle_calls(self, holders: Sequence[Sequence[str]]) -> list[_Bundle]:
        """Group the calls by worker, given the addresses that hold each call's shard.

        A worker with ``t`` threads gets at most ``2 t - 1`` tasks, which keeps its threads evenly loaded. A shard that
        no worker holds gets a task of its own.
        """
        # Dask spends milliseconds on each task. With 20 shards on 2 workers, as in the `overhead` case of the `cluster`
        # benchmark, a round has 3 tasks instead of 21, and a fit to 200,000 rows takes about 40% less time.
        bundles: dict[tuple[str | None, int], _Bundle] = {}
        call_counts = Counter[str | None]()
        for index, addresses in enumerate(holders):
            worker = min(addresses, default=None)
            call_counts[worker] += 1
            task_count = 2 * self._thread_counts.get(worker or "", FAN_IN) - 1
            bundle = bundles.setdefault((worker, call_counts[worker] % task_count), _Bundle(worker, []))
            bundle.call_indices.append(index)
        return list(bundles.values())

    def get_target_task_count(self) -> int:
        """Return the number of concurrent tasks that keeps the current workers busy."""
        self._thread_counts = self._get_thread_counts()
        return 2 * max(sum(self._thread_counts.values()), 1)

    def get_result(self, future: Future) -> Any:
        """Wait for ``future``, and return its value or raise its error."""
        self._wait_for(future)
        try:
            with translate_scheduler_errors(self.client):
                value = future.result()
        except KilledWorker as error:
            raise ResourceError(
                f"Workers keep dying on the task {error.task}. "
                f"If they run out of memory, give a smaller {format_option('memory')} budget."
            ) from None
        if isinstance(value, Exception):
            raise value
        return value

    def _get_thread_counts(self) -> dict[str, int]:
        """Return the thread count of each current worker, by address."""
        with translate_scheduler_errors(self.client):
            return dict(self.client.nthreads())

    def _submit_graph(self, graph: Mapping[Key, Any], keys: list[Key]) -> list[Future]:
        """Submit ``graph`` unoptimized. ``client.compute`` would first hash all task arguments, several times."""
        with warnings.catch_warnings(), translate_scheduler_errors(self.client):
            # Dask suggests scattering large arguments, but cannot recompute scattered data when a worker is lost.
            warnings.filterwarnings("ignore", "Sending large graph")
            futures: list[Future] = self.client.get(graph, keys, sync=False) if keys else []
        self._futures.update(futures)
        return futures

    def _wait_for(self, future: Future) -> None:
        """Wait until ``future`` is done. Raise `ResourceError` after `NO_WORKER_TIMEOUT_SECONDS` without a worker."""
        last_worker_time = time.monotonic()
        while not future.done():
            with translate_scheduler_errors(self.client):
                try:
                    future.exception(timeout=POLL_INTERVAL_SECONDS)  # on some systems Ctrl-C cannot interrupt a wait
                except TimeoutError:
                    if self._get_thread_counts():
                        last_worker_time = time.monotonic()
            if time.monotonic() - last_worker_time > NO_WORKER_TIMEOUT_SECONDS and not future.done():
                raise ResourceError(
                    f"The cluster has had no worker for {NO_WORKER_TIMEOUT_SECONDS:g} seconds. "
                    "Start one with `dask worker`."
                )
