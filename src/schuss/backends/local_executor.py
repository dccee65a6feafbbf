"""The executor for blocks in this process, on a thread pool."""

import contextlib
import functools
import itertools
import math
import mmap
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np

from schuss import parallel
from schuss.backends.block_operator import SAMPLE_CACHE_NAME, BlockOperator, SampledRows
from schuss.backends.executor import BlockResult, EpochTask
from schuss.backends.queries import OptimizerState, Query
from schuss.backends.summaries import merge_results
from schuss.data.blocks import Block, BlockSource, Csr

# Work is measured in values read from a dense matrix.
MIN_THREAD_WORK = 6e5
"""The least work that pays for waking a thread."""

MAX_CHUNK_WORK = 1e8
"""The most work in one kernel call, which Ctrl-C cannot interrupt."""

CALLER_EXTRA_WORK = 3e5
"""The work that the calling thread does while another wakes. It then finishes last, and need not be woken itself."""

SPARSE_ENTRY_WORK = 3
ROW_WORK = 30
"""The work of evaluating one row's loss."""

MAX_LOADED_BLOCKS = 4
"""A streamed block takes up to a sixteenth of the memory budget, and its working arrays about as much again. More
threads than this share the blocks, as slices."""

PARAMETER_COPIES_PER_THREAD = 4
"""The transposed parameters, a block's gradient, and the thread's total before and after adding it."""

SAMPLE_MEMORY_FRACTION = 1 / 4
"""The fraction of the memory budget for the Hessian samples of streamed blocks."""

MAX_SERIAL_BLAS_VALUES = 1e5
MAX_SERIAL_BLAS_PARAMETERS = 64
"""Up to this many values and parameters BLAS hardly uses its threads, and limiting them costs more than it saves."""


class BlockSlice(NamedTuple):
    """One of ``slice_count`` equal ranges of a streamed block's rows."""

    block_index: int
    slice_index: int = 0
    slice_count: int = 1


class LocalExecutor:
    """An `Executor` for a `BlockSource`. Results are bitwise reproducible for a given ``thread_count``.

    Used as a context manager, it limits BLAS to one thread and turns NumPy's floating-point warnings off: solvers test
    their results for overflow. ``operator_factory(block, first_row)`` builds the operators, whose array module is
    ``xp``. ``memory_budget`` is in bytes, or 0 if it is unknown.
    """

    replica_count = 1
    round_count = None

    def __init__(
        self,
        source: BlockSource,
        operator_factory: Callable[[Block, int], BlockOperator],
        thread_count: int = 1,
        output_count: int = 1,
        memory_budget: int = 0,
        first_row: int = 0,
        xp: ModuleType = np,
    ) -> None:
        self.source = source
        self.operator_factory = operator_factory
        self.thread_count = thread_count
        self.output_count = output_count
        self.memory_budget = memory_budget
        self.xp = xp
        self.feature_count = source.feature_count
        self.block_count = len(source.block_sizes)
        self.is_resident = source.is_resident
        self.is_closed = False
        self.entry_work = 1.0
        """The work of a stored value relative to that of a feature. Set it before the first query."""
        self._block_starts = list(itertools.accumulate(source.block_sizes, initial=first_row))
        self._resident_operators: dict[int, BlockOperator] = {}
        self._cached_samples: dict[BlockSlice, tuple[Hashable, SampledRows]] = {}
        self._futures: set[Future[Any]] = set()
        self._contexts: list[contextlib.AbstractContextManager[Any]] = []

    def __enter__(self) -> Self:
        parameter_count = (self.feature_count + 1) * self.output_count
        value_count = self._block_starts[-1] * parameter_count
        self._contexts = [np.errstate(all="ignore")]
        if value_count > MAX_SERIAL_BLAS_VALUES or parameter_count > MAX_SERIAL_BLAS_PARAMETERS:
            self._contexts.append(parallel.limit_blas_threads())
        for context in self._contexts:
            context.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self.is_closed = True
        try:
            parallel.cancel_or_wait(self._futures.copy())
        finally:
            for operator in self._resident_operators.values():
                # A reference cycle through this executor would keep the user's data alive.
                operator.submit_background = None
                operator.cache = {}
            for context in reversed(self._contexts):
                context.__exit__(None, None, None)

    def replace_source(self, source: BlockSource, thread_count: int) -> "LocalExecutor":
        """Return an executor of the same backend and budget, which shares no operator with this one."""
        return LocalExecutor(source, self.operator_factory, thread_count, self.output_count, self.memory_budget)

    def open_child(self, source: BlockSource, thread_count: int) -> "LocalExecutor":
        """Return `replace_source`, already entered. It is closed with this executor."""
        child = self.replace_source(source, thread_count).__enter__()
        self._contexts.append(child)
        return child

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        """Call `parallel.submit`, such that the call has ended by the time that this executor is closed."""
        future = parallel.submit(function, *args)
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        return future

    def get_operator(self, block_index: int) -> BlockOperator:
        """Return the operator of a whole block. A streamed block keeps only its Hessian sample between calls."""
        if not self.is_resident:
            return self._load_slice(BlockSlice(block_index))
        if block_index not in self._resident_operators:
            operator = self.operator_factory(self.source.load_block(block_index), self._block_starts[block_index])
            operator.submit_background = self.submit if self.thread_count > 1 else None
            self._resident_operators[block_index] = operator
        return self._resident_operators[block_index]

    def _load_slice(self, key: BlockSlice) -> BlockOperator:
        """Return a new operator on rows of a streamed block. Only the pages that it reads are loaded."""
        block = self.source.load_block(key.block_index)
        start = block.row_count * key.slice_index // key.slice_count
        if key.slice_count > 1:
            block = block.slice_rows(start, block.row_count * (key.slice_index + 1) // key.slice_count)
        operator = self.operator_factory(block, self._block_starts[key.block_index] + start)
        if key in self._cached_samples:
            operator.cache[SAMPLE_CACHE_NAME] = self._cached_samples[key]
        return operator

    @functools.cached_property
    def _slice_count(self) -> int:
        """The number of slices of each streamed block that keeps every thread busy on `MAX_LOADED_BLOCKS` blocks."""
        max_count = math.ceil(self._max_affordable_threads / MAX_LOADED_BLOCKS)
        if max_count == 1:
            return 1
        operator = self.get_operator(0)
        useful_count = int(self._estimate_work(operator) / MIN_THREAD_WORK) if operator.is_splittable else 1
        return max(1, min(max_count, useful_count, *self.source.block_sizes))

    @functools.cached_property
    def chunks(self) -> list[BlockOperator]:
        """The operators of a resident source, with large blocks split among the threads."""
        return [chunk for index in range(self.block_count) for chunk in self._split_block(self.get_operator(index))]

    @property
    def is_parallel(self) -> bool:
        return not self.is_resident or len(self.chunks) > 1

    @functools.cached_property
    def _total_work(self) -> float:
        return sum(self._estimate_work(self.get_operator(index)) for index in range(self.block_count))

    def _estimate_work(self, operator: BlockOperator) -> float:
        """Return the work of one pass over a block."""
        entry_work = operator.block.entry_count * max(self.entry_work, SPARSE_ENTRY_WORK * operator.is_sparse)
        return (entry_work + ROW_WORK * operator.block.row_count) * (1 + self.output_count) / 2

    def _split_block(self, operator: BlockOperator) -> list[BlockOperator]:
        """Return operators on consecutive ranges of a block's rows, an equal number for each thread."""
        row_count = operator.block.row_count
        work = self._estimate_work(operator)
        thread_count = max(1, min(self.thread_count, int(work / MIN_THREAD_WORK)))
        chunk_count = min(row_count, thread_count * math.ceil(work / (thread_count * MAX_CHUNK_WORK)))
        if chunk_count <= 1 or not operator.is_splittable:
            return [operator]
        has_one_chunk_per_thread = chunk_count == thread_count < row_count / 2
        extra_rows = int(row_count * CALLER_EXTRA_WORK / work) if has_one_chunk_per_thread else 0
        stops = [extra_rows + (row_count - extra_rows) * index // chunk_count for index in range(1, chunk_count + 1)]
        chunks = []
        for start, stop in itertools.pairwise([0, *stops]):
            chunk = self.operator_factory(operator.block.slice_rows(start, stop), operator.first_row + start)
            chunk.share_row_indices(operator)
            chunks.append(chunk)
        return chunks

    def map_reduce[*Args, Result](
        self, query: Callable[[Any, *Args], Result], /, *args: *Args, whole_blocks: bool = False
    ) -> Result:
        """See `Executor.map_reduce`. Operators go to threads round-robin, and results merge in a fixed order."""
        uses_chunks = self.is_resident and not whole_blocks
        slice_count = 1 if self.is_resident or whole_blocks else self._slice_count
        operator_count = len(self.chunks) if uses_chunks else self.block_count * slice_count

        def run_query(index: int) -> Result:
            if self.is_resident:
                return query(self.chunks[index] if uses_chunks else self.get_operator(index), *args)
            key = BlockSlice(*divmod(index, slice_count), slice_count)
            operator = self._load_slice(key)
            result = query(operator, *args)
            self._cache_sample(key, operator)
            return result

        if operator_count == 1:
            return run_query(0)
        useful_count = self._count_useful_threads(args) if self.is_resident else MAX_LOADED_BLOCKS * slice_count
        thread_count = min(useful_count, self._max_affordable_threads, operator_count)

        def reduce_thread_results(thread_index: int) -> Any:
            total = None
            for index in range(thread_index, operator_count, thread_count):
                if self.is_closed:
                    return None
                total = merge_results(total, run_query(index))
            return total

        # With a fixed assignment, unlike that of `parallel_map`, the caller gets the chunk with the extra rows.
        futures = [self.submit(reduce_thread_results, index) for index in range(1, thread_count)]
        total: Result = reduce_thread_results(0)
        for future in futures:
            total = merge_results(total, future.result())
        return total

    @functools.cached_property
    def _max_affordable_threads(self) -> int:
        """The number of threads whose copies of the parameters fit in the memory budget."""
        if not self.memory_budget:
            return self.thread_count
        thread_bytes = PARAMETER_COPIES_PER_THREAD * 8 * (self.feature_count + 1) * self.output_count
        return max(1, min(self.thread_count, self.memory_budget // thread_bytes))

    def _count_useful_threads(self, args: tuple[Any, ...]) -> int:
        """Return the number of threads for a query with these arguments on a resident source."""
        if args and isinstance(args[0], Query):
            return min(self.thread_count, max(1, int(self._total_work * args[0].row_fraction / MIN_THREAD_WORK)))
        return self.thread_count

    def _cache_sample(self, key: BlockSlice, operator: BlockOperator) -> None:
        """Keep a streamed block's Hessian sample, if the samples of all blocks would fit in their memory budget."""
        if cache_entry := operator.cache.get(SAMPLE_CACHE_NAME):
            _, sampled = cache_entry
            total_bytes = sum(array.nbytes for array in sampled) * self.block_count * key.slice_count
            if total_bytes < SAMPLE_MEMORY_FRACTION * self.memory_budget:
                self._cached_samples[key] = cache_entry

    def iterate_blocks(self, order: Iterable[int]) -> Iterator[tuple[int, BlockOperator]]:
        """Yield each block's index and operator. While the caller works on a streamed block, the next one is read."""
        if self.is_resident:
            yield from ((index, self.get_operator(index)) for index in order)
            return
        upcoming = None
        for index in order:
            current = upcoming
            upcoming = self.submit(self._read_block, index)
            if current is not None:
                yield current.result()
        if upcoming is not None:
            yield upcoming.result()

    def _read_block(self, block_index: int) -> tuple[int, BlockOperator]:
        """Load a block, and touch each page of its matrix so that a memory-mapped file is read."""
        operator = self.get_operator(block_index)
        X = operator.block.X
        for array in (X.data, X.indices, X.indptr) if isinstance(X, Csr) else (X,):
            array.reshape(-1)[:: mmap.PAGESIZE // array.itemsize].sum()
        return block_index, operator

    def run_epochs(
        self, task: EpochTask, state: OptimizerState, step: int, finished_block_count: int, /
    ) -> Iterator[BlockResult]:
        order = task.get_block_order(self.block_count)[finished_block_count:]
        for block_index, operator in self.iterate_blocks(order):
            result = task(operator, block_index, state, step)
            step += result.step_count * len(result.epoch_totals)
            yield result
