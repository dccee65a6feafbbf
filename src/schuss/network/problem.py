"""A network's objective over the rows of an executor, in the roles that the training loop and the solvers need."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from schuss.backends.cpu.operator import CpuOperator
from schuss.backends.executor import BlockResult, EpochTask
from schuss.backends.queries import DataFit, OptimizerState, Subsample
from schuss.data.blocks import Array
from schuss.network.operator import NetworkConfig, NetworkOperator
from schuss.problem.problem import Evaluation, Problem


@dataclass(frozen=True, eq=False, repr=False)
class NetworkTask:
    """The `EpochTask` that runs ``task`` on a network in place of a linear model."""

    task: EpochTask
    config: NetworkConfig

    def get_block_order(self, block_count: int) -> Sequence[int]:
        return self.task.get_block_order(block_count)

    def count_averaged_iterates(self, step_count: int) -> int:
        return self.task.count_averaged_iterates(step_count)

    def __call__(self, operator: CpuOperator, block_index: int, state: OptimizerState, step: int) -> BlockResult:
        return self.task(NetworkOperator(operator, self.config), block_index, state, step)


class NetworkProblem:
    """The mean loss of a network plus its L2 penalty. Parameters have shape ``(1, architecture.stored_count)``.

    ``base`` is the problem of a linear model on the same rows, which defines the loss, the targets and the weights. The
    network's problem is also its own `EpochExecutor`.
    """

    is_parallel = False
    """`NetworkSolver` decides by itself when to compute a full gradient."""

    def __init__(self, base: Problem, config: NetworkConfig) -> None:
        self.base = base
        self.config = config
        self.row_count = base.row_count
        self.total_weight = base.total_weight
        self.block_count = base.executor.block_count
        self.is_resident = base.executor.is_resident
        # `map_reduce` divides several blocks among the threads by itself.
        self._query_config = config if self.block_count == 1 else dataclasses.replace(config, thread_count=1)

    @property
    def executor(self) -> Self:
        return self

    def run_epochs(
        self, task: EpochTask, state: OptimizerState, step: int, finished_block_count: int
    ) -> Iterator[BlockResult]:
        return self.base.executor.run_epochs(NetworkTask(task, self.config), state, step, finished_block_count)

    def compute_mean_loss(self, params: Array) -> float:
        """Return the weighted mean loss, without dropout."""
        arguments = self._query_config, self.base.data_fit, params
        return self.base.executor.map_reduce(_sum_losses, *arguments, whole_blocks=True) / self.total_weight

    def compute_value(self, params: Array) -> Evaluation:
        loss = self.compute_mean_loss(params)
        return Evaluation(loss + self.config.compute_penalty(params), loss, np.zeros(0))

    def compute_value_and_gradient(self, params: Array, subsample: Subsample | None = None) -> Evaluation:
        """Return the objective and the loss's gradient, or their estimates from ``subsample``."""
        arguments = self._query_config, self.base.data_fit, params, subsample
        loss_sum, gradient_sum = self.base.executor.map_reduce(_sum_gradients, *arguments, whole_blocks=True)
        loss = loss_sum / self.total_weight
        return Evaluation(loss + self.config.compute_penalty(params), loss, gradient_sum / self.total_weight)

    def compute_gradient_norm(self, params: Array, evaluation: Evaluation) -> float:
        """Return the norm of the objective's gradient."""
        penalty_gradient = self.config.alpha * params * self.config.architecture.create_weight_mask()
        return float(np.linalg.norm(evaluation.gradient + penalty_gradient))

    def check_rows(self) -> None:
        self.base.check_rows()


def _sum_losses(operator: CpuOperator, config: NetworkConfig, data_fit: DataFit, params: Array) -> float:
    rows = operator.transform_targets(data_fit.target_transform).rows
    return NetworkOperator(operator, config).compute_loss(data_fit, params, rows)


def _sum_gradients(
    operator: CpuOperator, config: NetworkConfig, data_fit: DataFit, params: Array, subsample: Subsample | None
) -> tuple[float, Array]:
    rows, factor = operator.select_subsample(data_fit.target_transform, subsample)
    loss_sum, gradient_sum = NetworkOperator(operator, config).compute_loss_and_gradient(data_fit, params, rows)
    return loss_sum * factor, gradient_sum * factor
