"""The passes of a network over one block of rows: epochs of updates, and sums of the loss and its gradient."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from schuss.backends.cpu.epochs.shuffle import shuffle_rows
from schuss.backends.cpu.loss_kernels import make_loss_callback
from schuss.backends.cpu.operator import CpuOperator
from schuss.backends.cpu.row_access import as_readonly
from schuss.backends.queries import DataFit, OptimizerState, UpdateConfig
from schuss.data.blocks import Array
from schuss.formulas.optimizers import SVRG
from schuss.formulas.penalty import compute_elastic_net
from schuss.network.architecture import Architecture
from schuss.network.inputs import InputEncoding
from schuss.network.kernels import arguments
from schuss.network.kernels.arguments import Job, KernelRows, Steps, allocate_aligned
from schuss.network.kernels.epoch import run_job
from schuss.network.kernels.loading import compile_loader
from schuss.network.kernels.updates import StateVectors, UpdateCallback, make_update_callback

EVALUATION_BATCH_SIZE = 192

MIN_TASK_ROWS = 8
MIN_TASK_WORK = 1e5
"""The multiplications in a thread's share of a forward pass that pay for the barriers."""

MIN_TASK_INPUTS = 32
MIN_INPUTS_PER_BATCH_ROW = 1.5
"""From these sizes, the tasks divide the first layer's inputs among them, and not the batch's rows."""

MIN_THREADED_WORK = 5e6
"""The multiplications in a forward pass over a block that pay for waking threads."""

AVERAGE_RECENCY = 8
"""The moving average weights the iterate of step ``k`` by about ``k^(AVERAGE_RECENCY - 1)``."""

AVERAGE_SAMPLES_PER_BLOCK = 12
MIN_AVERAGE_INTERVAL = 32
"""The moving average samples the iterate at least this many steps apart, and at the end of each block."""

AVERAGE_WORK_FACTOR = 100
"""It also waits for this many multiplications for each parameter, which matters with many embeddings."""

PLAIN_PROGRAM = arguments.BACKPROPAGATE, arguments.COMPUTE_AND_APPLY_GRADIENT
GRADIENT_PROGRAM = arguments.BACKPROPAGATE, arguments.ADD_GRADIENT
CLIPPED_PROGRAM = *GRADIENT_PROGRAM, arguments.APPLY_GRADIENT
SVRG_PROGRAM = arguments.BACKPROPAGATE_SNAPSHOT, arguments.ADD_GRADIENT, *CLIPPED_PROGRAM

NO_UPDATE_RATES = np.zeros(1)


@dataclass(frozen=True, eq=False, repr=False)
class NetworkConfig:
    """All that the passes need besides the rows and the parameters. It is picklable, for a cluster's workers."""

    architecture: Architecture
    inputs: InputEncoding
    alpha: float
    dropout: float
    weight_decay: float
    has_moving_average: bool
    """Whether `OptimizerState.average_lag` holds a moving average, in place of the mean of all iterates."""
    seed: int
    thread_count: int

    def compute_penalty(self, params: Array) -> float:
        """Return the L2 penalty on the weights."""
        if not self.alpha:
            return 0.0
        weights: Any = params.reshape(-1)[self.architecture.create_weight_mask()].astype(float)
        return float(np.sum(compute_elastic_net(weights, 0.0, self.alpha)))


class NetworkOperator:
    """A network on the rows of a `CpuOperator`, which caches their inputs. It is an `EpochOperator`."""

    def __init__(self, operator: CpuOperator, config: NetworkConfig) -> None:
        self.operator = operator
        self.config = config
        self.architecture = config.architecture
        row_entries = operator.row_entries if self.architecture.embedding_count else 0
        self._row_work = self.architecture.embedding_offset + row_entries * self.architecture.hidden_sizes[0]

    def count_rows(self, config: UpdateConfig) -> int:
        return self.operator.count_rows(config)

    def compute_loss(self, data_fit: DataFit, params: Array, rows: Array) -> float:
        """Return the weighted sum of the loss over ``rows``, without dropout."""
        return self._run_without_updates(data_fit, params, rows, (arguments.EVALUATE,))[0]

    def compute_loss_and_gradient(self, data_fit: DataFit, params: Array, rows: Array) -> tuple[float, Array]:
        """Return `compute_loss` and its gradient, in float64 and in the shape of ``params``."""
        loss_sum, gradient = self._run_without_updates(data_fit, params, rows, GRADIENT_PROGRAM)
        return loss_sum, gradient.astype(float).reshape(params.shape)

    def run_epochs(self, config: UpdateConfig, state: OptimizerState, step: int, rates: Array, keys: Array) -> Array:
        """See `BlockOperator.run_epochs`."""
        rows = self.operator.transform_targets(config.data_fit.target_transform).rows
        if not len(rows):
            return np.zeros((len(keys), 2))
        orders = shuffle_rows(rows, keys, is_identity=len(rows) == self.operator.block.row_count)
        return self.run_in_order(config, state, step, rates, orders)

    def run_in_order(
        self, config: UpdateConfig, state: OptimizerState, step: int, rates: Array, orders: Array
    ) -> Array:
        """Do what `run_epochs` does, on the row indices in ``orders``, of shape (epoch_count, row_count)."""
        epoch_count, row_count = orders.shape
        batch_count = math.ceil(row_count / config.batch_size)
        epoch_totals = np.zeros((epoch_count, 2))
        # The kernel's vectors are aligned only if the arrays are.
        vectors = StateVectors(
            *map(self._copy_aligned, (state.params, state.moments, state.average_lag, state.snapshot))
        )
        job = self._build_job(config, vectors, min(config.batch_size, row_count), row_count)
        for epoch, order in enumerate(orders):
            first_step = step + epoch * batch_count
            epoch_rates = rates[epoch * batch_count :] if len(rates) > 1 else rates
            steps = job.steps._replace(order=order, first_step=first_step, rates=epoch_rates)
            job.workspace.totals[:, arguments.LOSS_SUM] = 0
            if self.config.has_moving_average:
                self._run_with_moving_average(job._replace(steps=steps), batch_count)
            else:
                run_job(job._replace(steps=steps), batch_count, self._row_work * steps.batch_size)
            loss_sum = job.workspace.totals[:, arguments.LOSS_SUM].sum()
            epoch_totals[epoch] = loss_sum, self.config.compute_penalty(vectors.params)
        for array, vector in zip((state.params, state.moments, state.average_lag), vectors, strict=False):
            array[...] = vector.reshape(array.shape)
        return epoch_totals

    def apply_gradient(
        self, config: UpdateConfig, state: OptimizerState, gradient: Array, step: int, rate: float
    ) -> None:
        """Update ``state`` in place by a ``gradient`` of the mean loss, without reading any row."""
        arrays = state.params, state.moments, state.average_lag, state.snapshot
        vectors = StateVectors(*(array.reshape(-1).view(self.architecture.dtype) for array in arrays))
        job = self._build_job(config, vectors, 1, 0)
        job.workspace.gradient[:] = gradient.reshape(-1)
        job.workspace.totals[0, arguments.SQUARED_NORM] = np.square(gradient).sum()
        steps = job.steps._replace(
            program=np.array([arguments.APPLY_GRADIENT]), first_step=step, rates=np.array([rate])
        )
        run_job(job._replace(steps=steps), 1, self._row_work)

    def _copy_aligned(self, array: Array) -> Array:
        vector = allocate_aligned((array.size,), self.architecture.dtype)
        vector[:] = array.reshape(-1)
        return vector

    def _run_with_moving_average(self, job: Job, batch_count: int) -> None:
        """Run the steps of ``job`` in intervals, and after each move the average toward the iterate.

        This is the polynomial-decay average of Shamir and Zhang (2013), whose window grows with the run.
        """
        steps = job.steps
        params, _, average_lag, _ = job.state
        averaged_count = steps.first_step - job.update.average_from
        average = params + average_lag / max(averaged_count, 1)
        affordable_count = int(len(steps.order) * self._row_work / (AVERAGE_WORK_FACTOR * len(params)))
        interval_count = max(1, min(AVERAGE_SAMPLES_PER_BLOCK, batch_count // MIN_AVERAGE_INTERVAL, affordable_count))
        interval = math.ceil(batch_count / interval_count)
        for first_batch in range(0, batch_count, interval):
            step_count = min(interval, batch_count - first_batch)
            interval_steps = steps._replace(
                order=steps.order[first_batch * steps.batch_size :],
                first_step=steps.first_step + first_batch,
                rates=steps.rates[first_batch:] if len(steps.rates) > 1 else steps.rates,
            )
            run_job(job._replace(steps=interval_steps), step_count, self._row_work * steps.batch_size)
            average -= params
            average *= (averaged_count / (averaged_count + step_count)) ** AVERAGE_RECENCY
            average += params
            averaged_count += step_count
        average_lag[:] = (average - params) * averaged_count

    def _run_without_updates(
        self, data_fit: DataFit, params: Array, rows: Array, program: tuple[int, ...]
    ) -> tuple[float, Array]:
        """Return the sum of the loss over ``rows``, and the gradient that ``program`` accumulates."""
        batch_size = max(1, min(EVALUATION_BATCH_SIZE, len(rows)))
        network, workspace = self._allocate_workspace(batch_size, len(rows))
        empty = np.empty(0, self.architecture.dtype)
        steps = Steps(np.array(program), np.array(rows, np.uint32), batch_size, 0, NO_UPDATE_RATES, False, 0.0, 0, 0.0)
        state = StateVectors(self._copy_aligned(params), empty, empty, empty)
        no_update = UpdateCallback(0, empty, NO_UPDATE_RATES, 0)
        job = Job(network, self._get_rows(data_fit), workspace, steps, state, no_update)
        run_job(job, math.ceil(len(rows) / batch_size), self._row_work * batch_size)
        return float(workspace.totals[:, arguments.LOSS_SUM].sum()), workspace.gradient

    def _build_job(self, config: UpdateConfig, state: StateVectors, batch_size: int, row_count: int) -> Job:
        """Return the job of updates on ``state``. Its steps lack their rows, rates and number."""
        network_config = self.config
        has_snapshot = isinstance(config.optimizer, SVRG)
        network, workspace = self._allocate_workspace(batch_size, row_count, may_divide_inputs=not has_snapshot)
        if has_snapshot:
            program: tuple[int, ...] = SVRG_PROGRAM
        else:
            program = CLIPPED_PROGRAM if config.max_gradient_norm else PLAIN_PROGRAM
        if len(network.input_bounds):
            program = arguments.MULTIPLY_INPUTS, *program
        # Workers of a cluster take the same steps on different rows, and must not share their dropout masks.
        dropout_key = int(np.random.SeedSequence([network_config.seed, self.operator.first_row]).generate_state(1)[0])
        steps = Steps(
            program=np.array(program),
            order=np.empty(0, np.uint32),
            batch_size=batch_size,
            first_step=0,
            rates=NO_UPDATE_RATES,
            is_mean=True,
            dropout=network_config.dropout,
            dropout_key=dropout_key,
            max_gradient_norm=config.max_gradient_norm or 0.0,
        )
        averages_every_step = config.average_from >= 0 and not network_config.has_moving_average
        update = make_update_callback(
            config, network_config.alpha, network_config.weight_decay, averages_every_step, self.architecture.dtype
        )
        return Job(network, self._get_rows(config.data_fit), workspace, steps, state, update)

    def _allocate_workspace(
        self, batch_size: int, row_count: int, *, may_divide_inputs: bool = False
    ) -> tuple[arguments.KernelNetwork, arguments.Workspace]:
        """Return the tables and buffers for a pass over ``row_count`` rows, on as many threads as gain from it."""
        task_count = min(
            self.config.thread_count, batch_size // MIN_TASK_ROWS, batch_size * self._row_work // MIN_TASK_WORK
        )
        if row_count * self._row_work < MIN_THREADED_WORK:
            task_count = 1
        task_count = max(int(task_count), 1)
        # The cores exchange either the first layer's weights, or partial sums for each row of the batch.
        min_input_count = max(MIN_INPUTS_PER_BATCH_ROW * batch_size, MIN_TASK_INPUTS * task_count)
        divides_inputs = may_divide_inputs and task_count > 1 and self.architecture.dense_count >= min_input_count
        network = arguments.build_kernel_network(self.architecture, batch_size, task_count, divides_inputs)
        return network, arguments.allocate_workspace(self.architecture, network, batch_size)

    def _get_rows(self, data_fit: DataFit) -> KernelRows:
        """Return the block as the kernel reads it. A dense matrix of numbers is not copied."""
        operator = self.operator
        inputs = self.config.inputs
        dtype = self.architecture.dtype

        def split_matrix() -> tuple[Array, tuple[Array, Array, Array]]:
            data, indices, indptr, _ = inputs.compute_sparse_inputs(operator.block.X, dtype)
            return as_readonly(inputs.extract_numbers(operator.block.X)), (data, indices, indptr)

        numbers, sparse = operator.get_or_compute("network inputs", (inputs.cache_key, dtype), split_matrix)
        return KernelRows(
            loader_address=compile_loader(numbers.dtype.name, dtype).address,
            dense=numbers.reshape(-1).view(np.uint8),
            column_count=numbers.shape[1],
            row_bytes=numbers.shape[1] * numbers.itemsize,
            table=np.array(inputs.table, numbers.dtype, order="C").reshape(-1).view(np.uint8),
            columns=np.array(inputs.columns, np.uint32),
            sparse=sparse,
            targets=operator.get_target_vectors(data_fit.target_transform),
            loss=make_loss_callback(data_fit.loss),
        )
