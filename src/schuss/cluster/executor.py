"""The `Executor` whose blocks are on a cluster's workers. Each query or epoch is one communication round."""

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from distributed import Future

from schuss.backends.cpu.operator import CpuOperator
from schuss.backends.executor import BlockResult, EpochTask
from schuss.backends.local_executor import LocalExecutor
from schuss.backends.queries import OptimizerState
from schuss.cluster.session import Session
from schuss.cluster.worker_storage import EncodedShard
from schuss.data.blocks import Array, Block
from schuss.errors import DataError
from schuss.parallel import limit_blas_threads


class _EpochContribution(NamedTuple):
    """One shard's term in the sum over shards. All fields but ``loss_sum`` are weighted by its fraction of the rows."""

    loss_sum: float
    penalty: float
    step_count: float
    rates: Array
    params: Array
    moments: Array
    l1_residuals: Array
    mean_lag: Array
    """`OptimizerState.average_lag` divided by the number of averaged iterates, which differs between shards."""


class ClusterExecutor:
    """An `Executor` over futures of `EncodedShard`.

    It also stands in for the `BlockSource` that training receives, although this process cannot load a block.
    """

    block_count = 1  # an epoch cannot be checkpointed between shards
    is_resident = False
    is_parallel = True
    xp: ModuleType = np

    def __init__(self, session: Session, shards: Sequence[Future], feature_count: int) -> None:
        row_counts = session.query_shards("count", _count_rows, [(shard,) for shard in shards])
        first_rows = itertools.accumulate(row_counts, initial=0)
        self._session = session
        self._inputs = list(itertools.compress(zip(shards, first_rows, strict=False), row_counts))
        if not self._inputs:
            raise DataError("There are no rows to learn from.")
        self.feature_count = feature_count
        self.block_sizes = [row_count for row_count in row_counts if row_count]
        self.replica_count = len(self._inputs)
        self.round_count = 0

    def load_block(self, index: int) -> Block:
        raise DataError("The rows are on the cluster's workers, and cannot be loaded in this process.")

    def map_reduce[*Args, Result](
        self, query: Callable[[Any, *Args], Result], /, *args: *Args, whole_blocks: bool = False
    ) -> Result:
        """Run ``query`` on every shard. Blocks are never split, so ``whole_blocks`` has no effect."""
        self.round_count += 1
        result: Result = self._session.query_shards("query", partial(_run_query, query, args), self._inputs)
        return result

    def run_epochs(
        self, task: EpochTask, state: OptimizerState, step: int, finished_block_count: int, /
    ) -> Iterator[BlockResult]:
        """Run one epoch of local SGD: each shard starts from ``state``, which becomes their row-weighted mean."""
        self.round_count += 1
        run_epoch = partial(_run_epoch, task, state, step, sum(self.block_sizes))
        merged = self._session.query_shards("epoch", run_epoch, self._inputs)
        step_count = round(merged.step_count)
        state.params[...] = merged.params
        state.moments[...] = merged.moments
        state.l1_residuals[...] = merged.l1_residuals
        state.average_lag[...] = merged.mean_lag * task.count_averaged_iterates(step + step_count)
        yield BlockResult(np.array([[merged.loss_sum, merged.penalty]]), step_count, merged.rates)


def _count_rows(shard: EncodedShard) -> list[int]:
    """Return the row count in a list, so that merging concatenates the counts of all shards."""
    return [sum(shard.block_sizes)]


def _get_local_executor(shard: EncodedShard, first_row: int) -> LocalExecutor:
    """Return the single-threaded executor of ``shard``, which is cached on it between rounds."""
    if shard.executor is None:
        source = weakref.proxy(shard)  # a reference cycle would delay freeing the rows
        memory_budget = shard.budget // max(len(EncodedShard.instances), 1)
        shard.executor = LocalExecutor(source, CpuOperator, memory_budget=memory_budget, first_row=first_row)
    return shard.executor


def _run_query(query: Callable[..., Any], args: tuple[Any, ...], shard: EncodedShard, first_row: int) -> Any:
    """Return the merged results of ``query`` on the blocks of ``shard``."""
    with shard.lock, limit_blas_threads(), np.errstate(all="ignore"):
        return _get_local_executor(shard, first_row).map_reduce(query, *args, whole_blocks=True)


def _run_epoch(
    task: EpochTask, state: OptimizerState, step: int, total_row_count: int, shard: EncodedShard, first_row: int
) -> _EpochContribution:
    """Run ``task`` on each block of ``shard``. Mutates ``state``, which is this call's own unpickled copy."""
    loss_sum = 0.0
    penalty = 0.0
    step_count = 0
    rates = np.zeros(1)
    with shard.lock, limit_blas_threads(), np.errstate(all="ignore"):
        executor = _get_local_executor(shard, first_row)
        for block_index in task.get_block_order(len(shard.block_sizes)):
            operator = executor.get_operator(block_index)
            # The block's index seeds its shuffle. Its first row, unlike its index, is unique across shards.
            result = task(operator, operator.first_row, state, step + step_count)
            if result.step_count:
                block_loss_sum, penalty = result.epoch_totals[0]
                loss_sum += block_loss_sum
                step_count += result.step_count
                rates = result.rates
        weight = sum(shard.block_sizes) / total_row_count
        mean_lag = state.average_lag / max(task.count_averaged_iterates(step + step_count), 1)
        return _EpochContribution(
            loss_sum=loss_sum,
            penalty=weight * penalty,
            step_count=weight * step_count,
            rates=weight * rates,
            params=weight * state.params,
            moments=weight * state.moments,
            l1_residuals=weight * state.l1_residuals,
            mean_lag=weight * mean_lag,
        )
