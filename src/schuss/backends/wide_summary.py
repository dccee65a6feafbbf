"""The features' moments in one table, where a table for each thread would exceed the memory budget or be slower."""

from typing import TypeGuard

from schuss.backends.cpu.operator import CpuOperator
from schuss.backends.executor import Executor
from schuss.backends.local_executor import LocalExecutor
from schuss.backends.queries import TargetTransform
from schuss.backends.summaries import ColumnSummary

SUMMARY_BYTES_PER_FEATURE = 100
"""What one thread takes to summarize a block, and to merge the result into its total."""

MIN_ENTRIES_PER_FEATURE = 30
"""With fewer stored values for each feature, merging the threads' tables takes longer than the threads save."""


def needs_shared_table(executor: Executor) -> TypeGuard[LocalExecutor]:
    """Return whether summaries by thread would be slower, or take more than half of the executor's memory budget."""
    if not (isinstance(executor, LocalExecutor) and executor.operator_factory is CpuOperator):
        return False
    if executor.is_resident and executor.block_count == 1:
        operator = executor.get_operator(0)
        if operator.is_sparse and operator.block.entry_count < MIN_ENTRIES_PER_FEATURE * executor.feature_count:
            return True
    return 0 < executor.memory_budget < 2 * SUMMARY_BYTES_PER_FEATURE * executor.feature_count * executor.thread_count


def summarize_in_shared_table(executor: LocalExecutor, target_transform: TargetTransform) -> ColumnSummary:
    """Return the sum of `CpuOperator.summarize_features` over the blocks, which add to one table in turn."""
    sums = None
    total_weight = 0.0
    entry_count = 0
    for _, operator in executor.iterate_blocks(range(executor.block_count)):
        assert isinstance(operator, CpuOperator)
        weight, sums = operator.add_column_sums(
            target_transform, operator.transform_targets(target_transform).rows, sums
        )
        total_weight += weight
        entry_count += operator.block.entry_count
    assert sums is not None
    return ColumnSummary.from_sums(total_weight, sums[:-1], entry_count)
