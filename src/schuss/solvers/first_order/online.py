"""Online SGD, which needs no learning rate: the truncated stochastic model method aProx (Asi and Duchi, 2019).

It takes one step for each row, on features standardized by all rows so far, and no step passes the point where the
tangent of its row's loss reaches 0. Raw units and outliers are therefore safe.

`OnlineLearner` is the algorithm. `OnlineSolver` runs it in the training loop, for `Model.update`, and
`schuss.training.online` runs it for the estimators' ``partial_fit``.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from schuss.backends.cpu.epochs.epoch_runner import count_rows_per_call
from schuss.backends.cpu.epochs.shuffle import shuffle_rows
from schuss.backends.cpu.loss_kernels import LossBuffers, LossCallback, allocate_loss_buffers, make_loss_callback
from schuss.backends.cpu.operator import CpuOperator
from schuss.backends.queries import DataFit
from schuss.backends.summaries import ColumnSummary
from schuss.data.blocks import Array, BlockSource
from schuss.formulas.losses import Loss
from schuss.formulas.shuffling import generate_epoch_keys
from schuss.problem.objective import Objective
from schuss.problem.problem import Problem
from schuss.solvers.base import CheckpointHook, StepResult
from schuss.solvers.first_order.epoch_task import shuffle_blocks
from schuss.solvers.first_order.online_kernel import OnlineModel, StepScaling, make_online_kernel
from schuss.solvers.first_order.online_scaling import RESTANDARDIZE_GROWTH, compute_step_scaling
from schuss.solvers.state import TrainingState

COST_PER_ENTRY = 8
"""The work of an online step for each entry of its row, in the units of `MAX_KERNEL_WORK`."""


class OnlineLearner:
    """A linear model that is updated in place. It starts from ``stored_params``, after ``step`` earlier rows."""

    def __init__(self, loss: Loss, objective: Objective, stored_params: Array, step: int) -> None:
        self.data_fit = DataFit(loss, objective.target_transform)
        self.step = step
        self.model = OnlineModel(
            coef=stored_params[:, :-1].copy(),
            intercept=stored_params[:, -1].copy(),
            l1_residuals=np.zeros((2 if objective.penalty.has_l1 else 0, *stored_params.shape)),
            curvature_sums=np.zeros(3),
        )

    def __getstate__(self) -> dict[str, object]:
        """Omit the compiled loss, whose address is valid only in this process."""
        return {"data_fit": self.data_fit, "step": self.step, "model": self.model}

    def __setstate__(self, state: dict[str, object]) -> None:
        """Copy the arrays, which joblib may have mapped read-only."""
        vars(self).update(state)
        self.model = OnlineModel._make(map(np.array, self.model))

    @cached_property
    def _loss_callback(self) -> LossCallback:
        return make_loss_callback(self.data_fit.loss)

    @cached_property
    def _buffers(self) -> LossBuffers:
        return allocate_loss_buffers(1, len(self.model.coef))

    def run_pass(self, operator: CpuOperator, scaling: StepScaling, keys: Array | None) -> tuple[float, float]:
        """Take a step on each row of a block, shuffled by ``keys`` unless that is None.

        Return the weighted sum of the losses before each step, and the last learning rate.
        """
        targets = tuple(operator.get_target_vectors(self.data_fit.target_transform))
        order = operator.transform_targets(self.data_fit.target_transform).rows
        if keys is not None:
            (order,) = shuffle_rows(order, keys, is_identity=len(order) == operator.block.row_count)
        model = self.model
        kernel = make_online_kernel(operator.layout, isinstance(scaling.center_row, tuple), len(model.l1_residuals) > 0)
        rows_per_call = 1 + int(count_rows_per_call(operator.row_entries, len(model.coef), COST_PER_ENTRY))
        arguments = tuple(self._loss_callback), tuple(self._buffers), tuple(scaling), tuple(model)
        loss_sum = 0.0
        rate = 0.0
        for start in range(0, len(order), rows_per_call):
            rows = order[start : start + rows_per_call]
            call_loss_sum, rate = kernel(operator.X, targets, rows, self.step, *arguments)
            loss_sum += call_loss_sum
            self.step += len(rows)
        return loss_sum, rate


@dataclass(frozen=True, eq=False, repr=False)
class OnlineSolver:
    """Runs an `OnlineLearner` over the blocks of a source in this process. A ``seed`` of None disables shuffling."""

    problem: Problem
    source: BlockSource
    scaling: StepScaling
    seed: int | None
    name = "online SGD"

    def get_solution(self, state: TrainingState) -> Array:
        return state.params

    def get_cached_evaluation(self, state: TrainingState) -> None:
        return None

    def run_epochs(self, state: TrainingState, max_epoch_count: int, save_checkpoint: CheckpointHook) -> StepResult:
        problem = self.problem
        saved = state.first_order
        learner = OnlineLearner(problem.loss, problem.objective, problem.transform.to_stored(state.params), state.step)
        model = learner.model
        if saved.l1_residuals is not None and len(saved.l1_residuals):
            model.l1_residuals[:] = saved.l1_residuals
        if saved.online_sums is not None:
            model.curvature_sums[:] = saved.online_sums

        block_sizes = self.source.block_sizes
        first_rows = [0, *itertools.accumulate(block_sizes)]
        loss_sum = 0.0
        rate = 0.0
        for index in shuffle_blocks(self.seed, state.epoch, len(block_sizes)):
            keys = None
            if self.seed is not None and block_sizes[index] > 1:
                keys = generate_epoch_keys(self.seed, index, state.epoch, 1)
            operator = CpuOperator(self.source.load_block(index), first_rows[index])
            block_loss_sum, rate = learner.run_pass(operator, self.scaling, keys)
            loss_sum += block_loss_sum

        state.params = problem.transform.from_stored(np.column_stack([model.coef, model.intercept]))
        state.step = learner.step
        state.rows_read += problem.row_count
        saved.l1_residuals = model.l1_residuals
        saved.online_sums = model.curvature_sums.tolist()
        return StepResult([loss_sum / problem.total_weight + problem.penalty.compute_value(state.params)], [rate])


def build_online_solver(
    problem: Problem,
    source: BlockSource,
    seed: int | None,
    old_summary: ColumnSummary | None,
    old_row_count: int,
    summary: ColumnSummary,
) -> OnlineSolver:
    """Return the solver for an update on ``source``. ``summary`` covers both the old rows and the new ones."""
    if old_summary is not None and problem.row_count <= RESTANDARDIZE_GROWTH * old_row_count:
        scaling = compute_step_scaling(old_summary, old_row_count, problem.loss, problem.objective, summary)
    else:
        scaling = compute_step_scaling(summary, old_row_count + problem.row_count, problem.loss, problem.objective)
    return OnlineSolver(problem, source, scaling, seed)
