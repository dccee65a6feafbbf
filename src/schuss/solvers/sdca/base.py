"""What SDCA and proximal-point SDCA share: the row order, parallel sweeps, and the test for a stall.

A sweep on ``K`` threads follows CoCoA+. Each thread takes one partition of the rows and a copy of the coefficients, and
moves that copy ``K`` times as far as its dual updates imply. The mean of the copies then matches the dual variables,
and the dual objective cannot decrease.

References
----------
Ma, Smith, Jaggi, Jordan, Richtarik and Takac (2015). Adding vs. averaging in distributed primal-dual optimization.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from schuss.backends.block_operator import BlockOperator
from schuss.backends.cpu.compilation import MAX_KERNEL_WORK, lazy_kernel, register_inline
from schuss.backends.cpu.operator import CpuOperator
from schuss.backends.local_executor import LocalExecutor
from schuss.backends.queries import TargetTransform
from schuss.data.block_store import concatenate_blocks
from schuss.data.blocks import Array, Block
from schuss.formulas.shuffling import generate_uniform
from schuss.parallel import parallel_map
from schuss.problem.problem import Evaluation, Problem
from schuss.solvers.base import CheckpointHook, StepResult
from schuss.solvers.state import TrainingState

INTERCEPT_CURVATURE_FRACTION = 0.08
"""The intercept's contribution to a row's dual curvature, as a fraction of a typical row's."""

MIN_RUN_COUNT = 10_000
MAX_RUN_ENTRIES = 80
"""Limits on the runs of adjacent rows that `shuffle_in_runs` keeps together."""


@register_inline
def shuffle_in_runs(order: Array, row_entries: float, seed: int) -> None:
    """Shuffle ``order`` in place by the Fisher-Yates algorithm. Short rows move in runs, which load faster."""
    random_state = np.uint64(seed)
    run_length = int(max(1.0, min(len(order) / MIN_RUN_COUNT, MAX_RUN_ENTRIES / (row_entries + 1))))
    for last_run in range(len(order) // run_length - 1, 0, -1):
        random_state, uniform = generate_uniform(random_state)
        other_run = min(int(uniform * (last_run + 1)), last_run)
        for i in range(run_length):
            first = last_run * run_length + i
            second = other_run * run_length + i
            order[first], order[second] = order[second], order[first]


shuffle_kernel = lazy_kernel(shuffle_in_runs)


class StallCriterion(NamedTuple):
    """A solver stalls if, at the linear rate of its last ``window`` epochs, it needs over ``max_epochs`` more."""

    window: int
    max_epochs: int

    def append_gap(self, gap_history: list[float], gap: float) -> list[float]:
        """Return the part of ``[*gap_history, gap]`` that `is_met` needs."""
        return [*gap_history[-self.window :], gap]

    def is_met(self, gap_history: list[float], target_gap: float) -> bool:
        """Return whether the extrapolated gap stays above ``target_gap``."""
        if len(gap_history) <= self.window:
            return False
        ratio = min(gap_history[-1] / (gap_history[0] or 1.0), 1.0)
        return bool(gap_history[-1] * ratio ** (self.max_epochs / self.window) > target_gap)


class SDCABase(ABC):
    """A `Solver` with a dual variable for each row and output. The rows must be on this process's CPU backend."""

    def __init__(self, problem: Problem, tol: float | None, seed: int) -> None:
        assert isinstance(problem.executor, LocalExecutor)
        self.problem = problem
        self.tol = tol
        self.seed = seed
        self.executor = problem.executor
        self.thread_count = self.executor.thread_count if self.executor.is_parallel else 1
        self.evaluation: Evaluation | None = None
        self.select_block(self.executor.get_operator(0))

    def select_block(self, operator: BlockOperator, target_transform: TargetTransform | None = None) -> None:
        """Make ``operator``, ``targets`` and ``rows`` those of one block, by default under the problem's transform."""
        assert isinstance(operator, CpuOperator)
        target_transform = target_transform or self.problem.data_fit.target_transform
        self.operator = operator
        self.targets = operator.get_target_vectors(target_transform)
        self.rows = operator.transform_targets(target_transform).rows

    def select_concatenated_blocks(self, operators: Sequence[BlockOperator]) -> None:
        """Call `select_block` on a copy of the rows of ``operators``, whose targets are already transformed."""
        target_transform = self.problem.data_fit.target_transform
        blocks = []
        for operator in operators:
            target, weight, offset, _ = operator.transform_targets(target_transform)
            blocks.append(Block(operator.block.X, target, weight, offset))
        self.select_block(CpuOperator(concatenate_blocks(blocks)), TargetTransform(target_transform.class_count))

    @abstractmethod
    def run_epochs(self, state: TrainingState, max_epoch_count: int, save_checkpoint: CheckpointHook, /) -> StepResult:
        """See `Solver.run_epochs`."""

    def get_solution(self, state: TrainingState) -> Array:
        return state.params

    def get_cached_evaluation(self, state: TrainingState) -> Evaluation | None:
        return self.evaluation

    def sweep_partitions[Result](
        self, sweep: Callable[..., Result], order: Array, row_work: float, partition_count: int, shared: Sequence[Array]
    ) -> tuple[list[Array], list[Result]]:
        """Call ``sweep(partition, *shared)`` on consecutive views of ``order``, and return the views and the results.

        ``partition_count`` calls run at once, each on its own copies of the ``shared`` arrays, which are then averaged
        in place. ``sweep`` must scale its steps by ``partition_count``.
        """
        # Each partition gets from half to all of MAX_KERNEL_WORK, which amortizes the averaging.
        round_size = (int(MAX_KERNEL_WORK / row_work) + 1) * math.ceil(partition_count / 2)
        partitions: list[Array] = []
        results: list[Result] = []
        for start in range(0, len(order), round_size):
            if self.executor.is_closed:  # after Ctrl-C, which only the main thread receives
                raise InterruptedError
            rows = order[start : start + round_size]
            bounds = [len(rows) * index // partition_count for index in range(partition_count + 1)]
            round_partitions = [rows[first:stop] for first, stop in itertools.pairwise(bounds)]
            partitions += round_partitions
            results += self._sweep_and_average(sweep, round_partitions, shared)
        return partitions, results

    def _sweep_and_average[Result](
        self, sweep: Callable[..., Result], partitions: list[Array], shared: Sequence[Array]
    ) -> list[Result]:
        """Sweep each partition on its own thread, and set ``shared`` to the mean of their copies, in a fixed order."""
        if len(partitions) == 1:
            return [sweep(partitions[0], *shared)]
        copies = [[array.copy() for array in shared] for _ in partitions[1:]]
        calls = [(partition, *arrays) for partition, arrays in zip(partitions, [shared, *copies], strict=True)]
        results = parallel_map(lambda args: sweep(*args), calls, len(calls), self.executor.submit)
        for array, *array_copies in zip(shared, *copies, strict=True):
            for copy in array_copies:
                array += copy
            array /= len(partitions)
        return results
