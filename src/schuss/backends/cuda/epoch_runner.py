"""Run epochs of a first-order optimizer on a block: select the kernel, shuffle, and split the work into launches."""

from collections.abc import Callable, Iterable
from typing import Any

import cupy
import numpy as np

from schuss.backends.cuda.compilation import BLOCK_SIZE
from schuss.backends.cuda.device_functions import LabelArgs
from schuss.backends.cuda.fused_kernel import make_fused_kernel
from schuss.backends.cuda.launching import count_multiprocessors, pack_parameters
from schuss.backends.cuda.matrix import DeviceMatrix, evaluate_loss, scramble_range
from schuss.backends.cuda.step_kernel import (
    Accumulators,
    ColumnArgs,
    Schedule,
    UpdateFlags,
    Workspace,
    make_corrections_kernel,
    make_step_kernel,
)
from schuss.backends.cuda.tiles import Tiling
from schuss.backends.queries import DataFit, OptimizerState, UpdateConfig
from schuss.backends.sgd_decay import compute_uniform_decay
from schuss.data.blocks import Array
from schuss.errors import OptionError
from schuss.formulas.optimizers import SGD, Optimizer
from schuss.formulas.penalty import compute_elastic_net
from schuss.formulas.shuffling import count_permutation_bits

LAUNCH_WORK = 4e9
"""The multiplications in one launch: a few hundredths of a second, since Ctrl-C waits for its end."""

STEP_OVERHEAD = 4e5
"""The cost of one step's synchronization, in multiplications."""


def shuffle_rows(rows: Array, keys: Array, is_identity: bool) -> Array:
    """Return ``rows`` in the order that one epoch's keys give on every device. ``is_identity`` says they are 0, 1..."""
    if not len(keys):
        return rows
    bit_count = count_permutation_bits(len(rows))
    order = scramble_range(keys, bit_count, 1 << bit_count)
    order = order[order < len(rows)]
    return order if is_identity else rows[order]


def _launch_fused(
    tiling: Tiling,
    data_fit: DataFit,
    optimizer_type: type[Optimizer],
    flags: UpdateFlags | None,
    row_count: int,
    args: Any,
) -> Array:
    """Launch the fused kernel with the arguments that both step kernels take, and return the rows' scores."""
    buffer = cupy.zeros((tiling.block_count + 1, tiling.padded_width))
    scores: Array = cupy.empty((1, row_count))
    kernel = make_fused_kernel(tiling, type(data_fit.loss), optimizer_type, flags)
    kernel(tiling.block_count * BLOCK_SIZE, *args, buffer.data.ptr, scores)
    return scores


def compute_scores_and_gradient(
    X: DeviceMatrix, tiling: Tiling, data_fit: DataFit, labels: LabelArgs, rows: Array, params: Array
) -> tuple[Array, Array]:
    """Return the rows' scores and the sum of their gradients, on the device, from one pass of the fused kernel."""
    gradient = cupy.array(params, order="C")
    unused = cupy.zeros(params.size + 2)
    schedule = Schedule(len(rows), 0, 0, 0.0, 0.0, unused)
    columns = ColumnArgs(*[unused] * len(ColumnArgs._fields))
    state = OptimizerState(gradient, unused, unused, unused, unused)
    formulas = pack_parameters(data_fit.loss), pack_parameters(SGD())
    args = X.args, rows, len(rows), labels, *formulas, schedule, columns, state
    return _launch_fused(tiling, data_fit, SGD, None, len(rows), args), gradient


class EpochRunner:
    """The kernel for one update rule on one block, and the arguments that are constant between launches."""

    def __init__(self, config: UpdateConfig, state: OptimizerState, X: DeviceMatrix, batch_size: int) -> None:
        self.config = config
        self.X = X
        self.batch_size = batch_size
        self.optimizer_type = type(config.optimizer)
        if self.optimizer_type.limit_derivative is not Optimizer.limit_derivative:
            raise OptionError(f"The optimizer {self.optimizer_type.name} has no GPU implementation. Use the CPU.")
        self.flags = UpdateFlags(
            *state.active_fields,
            is_lazy=X.is_sparse and compute_uniform_decay(config, state) is None,
            is_clipped=config.max_gradient_norm is not None,
        )
        needs_general_kernel = self.flags.has_snapshot or self.flags.is_clipped
        self.tiling = None if needs_general_kernel else X.select_tiling(config.data_fit.output_count, batch_size)
        inverse_density = 1 / np.maximum(config.density, 1e-300)
        self.columns = ColumnArgs(
            *cupy.asarray(
                np.stack([config.inverse_scale, config.penalty.l1, config.penalty.l2, config.center, inverse_density])
            )
        )
        entry_cost = 16 if X.is_sparse else 1 if self.tiling else 2
        row_work = (X.entries_per_row + 20) * config.data_fit.output_count * entry_cost
        steps_per_launch = LAUNCH_WORK / (STEP_OVERHEAD + batch_size * row_work + 8 * state.params.size)
        self.rows_per_launch = max(1, int(steps_per_launch)) * batch_size

    def run_epochs(
        self,
        state: OptimizerState,
        step: int,
        rates: Array,
        orders: Iterable[Array],
        get_labels: Callable[[Array], LabelArgs],
    ) -> Array:
        """Update ``state`` through each order of the rows. Return each epoch's sum of losses and final penalty."""
        device_state = OptimizerState(*(cupy.asarray(array, order="C") for array in state))
        totals = []
        first_step = step
        for order in orders:
            total = cupy.zeros(2)
            for start in range(0, len(order), self.rows_per_launch):
                rows = order[start : start + self.rows_per_launch]
                step_count = -(-len(rows) // self.batch_size)
                launch_rates = rates[step - first_step :][:step_count] if len(rates) > 1 else rates
                labels = get_labels(rows)
                schedule = self._build_schedule(step, step_count, launch_rates)
                # At most one long launch is queued, so that Ctrl-C is prompt.
                cupy.cuda.get_current_stream().synchronize()
                self._launch_steps(device_state, rows, labels, schedule, total)
                step += step_count
            total[1] = compute_elastic_net(device_state.params, self.columns.l1, self.columns.l2).sum()
            totals.append(total)
        for array, device_array in zip(state[:4], device_state, strict=False):
            array[:] = cupy.asnumpy(device_array)
        result: Array = cupy.asnumpy(cupy.stack(totals))
        return result

    def _build_schedule(self, first_step: int, step_count: int, rates: Array) -> Schedule:
        config = self.config
        table = cupy.empty((step_count, 3))
        table[:, 0] = cupy.asarray(rates) if len(rates) > 1 else float(rates[0])
        kernel = make_corrections_kernel(self.optimizer_type)
        kernel(step_count, pack_parameters(config.optimizer), first_step, step_count, table)
        max_norm = config.max_gradient_norm or 0.0
        return Schedule(self.batch_size, first_step, config.average_from, float(config.l1_memory), max_norm, table)

    def _launch_steps(
        self, state: OptimizerState, rows: Array, labels: LabelArgs, schedule: Schedule, loss_sum: Array
    ) -> None:
        data_fit = self.config.data_fit
        formulas = pack_parameters(data_fit.loss), pack_parameters(self.config.optimizer)
        args = self.X.args, rows, len(rows), labels, *formulas, schedule, self.columns, state
        if self.tiling:
            scores = _launch_fused(self.tiling, data_fit, self.optimizer_type, self.flags, len(rows), args)
            evaluate_loss(data_fit, labels, scores, loss_sum)
            return
        models = cupy.concatenate([state.params, *state.snapshot[:1]])
        intercepts = models[:, -1] - (models * self.columns.center).sum(axis=1)
        sums = Accumulators(cupy.zeros(state.params.shape), cupy.zeros(self.X.width + 1), intercepts, cupy.zeros(1))
        workspace = Workspace(*cupy.empty((len(Workspace._fields), data_fit.output_count * self.batch_size)))
        layout = self.X.select_layout(data_fit.output_count)
        thread_count = max(self.batch_size * max(layout.team_size, self.X.entries_per_row / 8), state.params.size / 2)
        kernel = make_step_kernel(layout, type(data_fit.loss), self.optimizer_type, self.flags)
        kernel(int(min(thread_count, 4 * BLOCK_SIZE * count_multiprocessors())), *args, sums, workspace, loss_sum)
