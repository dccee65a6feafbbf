"""The general kernel for first-order optimizers, which runs many batches of any layout, and its argument types."""

from typing import Any, NamedTuple

from numba_cuda_mlir import cuda

from schuss.backends.cuda.compilation import WARP_SIZE, cache_factory
from schuss.backends.cuda.device_functions import (
    LabelArgs,
    Layout,
    MatrixArgs,
    add_warp_sum,
    make_accumulate_function,
    make_loss_function,
    make_score_function,
)
from schuss.backends.cuda.launching import Kernel
from schuss.backends.queries import OptimizerState
from schuss.formulas.clipping import compute_clip_factor
from schuss.formulas.losses import Loss
from schuss.formulas.optimizers import Optimizer
from schuss.formulas.update import compute_sparse_terms, make_update_function


class UpdateFlags(NamedTuple):
    """The optional parts of an update. A lazy update changes only the columns that its batch contains."""

    has_l1: bool
    has_average: bool
    has_snapshot: bool
    is_lazy: bool
    is_clipped: bool


class Schedule(NamedTuple):
    """The steps of one launch. ``table`` holds, for each, the learning rate and the optimizer's two corrections."""

    batch_size: int
    first_step: int
    average_from: int
    l1_memory: float
    max_gradient_norm: float
    table: Any


class ColumnArgs(NamedTuple):
    """The update's constants for each column."""

    inverse_scale: Any
    l1: Any
    l2: Any
    center: Any
    inverse_density: Any


class Accumulators(NamedTuple):
    """A batch's sums. ``intercepts`` holds each output's score for a row of zeros, and then the snapshot's."""

    gradient: Any
    presence: Any
    intercepts: Any
    squared_norm: Any


class Workspace(NamedTuple):
    """Arrays of shape ``(output_count, batch_size)``."""

    scores: Any
    values: Any
    derivatives: Any
    second_derivatives: Any
    snapshot_scores: Any
    snapshot_derivatives: Any


def get_step_constants(schedule: Schedule, step: int) -> Any:
    """Return the learning rate, the corrections, the number of iterates averaged so far, and the L1 memory."""
    table = schedule.table
    averaged_count = max(schedule.first_step + step - schedule.average_from, 0) * 1.0
    return table[3 * step], (table[3 * step + 1], table[3 * step + 2]), averaged_count, schedule.l1_memory


@cache_factory
def make_corrections_kernel(optimizer_type: type[Optimizer]) -> Kernel:
    compute_corrections = optimizer_type.corrections

    def fill_corrections(optimizer: Any, first_step: int, step_count: int, table: Any) -> None:
        for step in range(cuda.grid(1), step_count, cuda.gridsize(1)):
            table[3 * step + 1], table[3 * step + 2] = compute_corrections(optimizer, first_step + step)

    return Kernel(fill_corrections, (optimizer_type,))


def _synchronize_grid(grid: Any) -> None:
    if cuda.gridDim.x == 1:
        cuda.syncthreads()
    else:
        grid.sync()


def _fill_zeros(values: Any, count: int, stride: int) -> None:
    for index in range(cuda.grid(1), count, cuda.gridsize(1)):
        values[index * stride] = 0.0


def _add_squared_norm(columns: ColumnArgs, output_count: int, width: int, sums: Accumulators) -> None:
    """Add the squared norm of the gradient's sum, in the optimizer's coordinates, to ``sums.squared_norm``."""
    squared_norm = 0.0
    for index in range(cuda.grid(1), output_count * (width + 1), cuda.gridsize(1)):
        j = index % (width + 1)
        centered_gradient = sums.gradient[index] - sums.gradient[index - j + width] * columns.center[j]
        gradient = centered_gradient * columns.inverse_scale[j]
        squared_norm += gradient * gradient
    add_warp_sum(sums.squared_norm, 0, squared_norm)


def _make_update_function(optimizer_type: type[Optimizer], output_count: int, flags: UpdateFlags) -> Any:
    update_parameter = make_update_function(optimizer_type, flags.has_l1, flags.has_average, flags.has_snapshot)
    is_lazy = flags.is_lazy

    def update_parameters(
        optimizer: Any,
        constants: Any,
        scale: float,
        clip_factor: float,
        columns: ColumnArgs,
        state: OptimizerState,
        width: int,
        sums: Accumulators,
    ) -> None:
        """Update the parameters from ``scale`` times the gradient's sum, and accumulate the new ``intercepts``."""
        stack_shape = 2, output_count, width + 1
        arrays = (
            cuda.carray(state.params, (output_count, width + 1)),
            cuda.carray(state.moments, stack_shape),
            cuda.carray(state.l1_residuals, stack_shape),
            cuda.carray(state.average_lag, stack_shape),
            cuda.carray(state.snapshot, stack_shape),
        )
        gradient = sums.gradient
        segment_count = width // WARP_SIZE + 1
        for task in range(cuda.grid(1) // WARP_SIZE, output_count * segment_count, cuda.gridsize(1) // WARP_SIZE):
            k = task // segment_count
            j = task % segment_count * WARP_SIZE + cuda.threadIdx.x % WARP_SIZE
            intercept_term = 0.0
            is_lazy_column = is_lazy and j < width and columns.center[j] == 0
            if j <= width and not (is_lazy_column and sums.presence[j] == 0):
                index = k * (width + 1) + j
                inverse_scale = columns.inverse_scale[j]
                decay_weight = 1.0 if j < width else 0.0
                terms: Any = inverse_scale, columns.l1[j], columns.l2[j], 1.0, decay_weight  # FeatureTerms
                if is_lazy_column:
                    relative_presence = sums.presence[j] * scale * columns.inverse_density[j]
                    rate, _, _, _ = constants
                    terms = compute_sparse_terms(rate, inverse_scale, columns.l1[j], columns.l2[j], relative_presence)
                centered_gradient = gradient[index] - gradient[index - j + width] * columns.center[j]
                update_parameter(optimizer, constants, terms, arrays, k, j, centered_gradient * scale * clip_factor)
                intercept_term = state.params[index] * (1.0 if j == width else -columns.center[j])
                if j < width:
                    gradient[index] = 0.0
            add_warp_sum(sums.intercepts, k, intercept_term)

    return update_parameters


@cache_factory
def make_step_kernel(
    layout: Layout, loss_type: type[Loss], optimizer_type: type[Optimizer], flags: UpdateFlags
) -> Kernel:
    """Return the kernel. A step has four phases, each ended by a grid barrier: scores, loss, gradient and update.

    Clipping adds a phase for the gradient's norm before the update.
    """
    is_clipped = flags.is_clipped
    output_count = layout.output_count
    has_snapshot = flags.has_snapshot
    is_lazy = flags.is_lazy
    compute_scores = make_score_function(layout)
    evaluate_loss = make_loss_function(loss_type, output_count)
    accumulate_gradient = make_accumulate_function(layout)
    accumulate_presence = make_accumulate_function(layout._replace(output_count=1, transform="powers"))
    update_parameters = _make_update_function(optimizer_type, output_count, flags)

    def run_steps(
        X: MatrixArgs,
        order: Any,
        row_count: int,
        labels: LabelArgs,
        loss: Any,
        optimizer: Any,
        schedule: Schedule,
        columns: ColumnArgs,
        state: OptimizerState,
        sums: Accumulators,
        workspace: Workspace,
        loss_sum: Any,
    ) -> None:
        scores, values, derivatives, second_derivatives, snapshot_scores, snapshot_derivatives = workspace
        grid = cuda.cg.this_grid()
        total = 0.0
        for step in range((row_count + schedule.batch_size - 1) // schedule.batch_size):
            start = step * schedule.batch_size
            size = min(schedule.batch_size, row_count - start)
            rows = order + start
            compute_scores(X, rows, size, state.params, sums.intercepts, scores)
            if has_snapshot:
                compute_scores(X, rows, size, state.snapshot, sums.intercepts + output_count, snapshot_scores)
            _synchronize_grid(grid)

            total += evaluate_loss(loss, labels, start, size, scores, (values, derivatives, second_derivatives))
            if has_snapshot:
                snapshot_out = values, snapshot_derivatives, second_derivatives
                evaluate_loss(loss, labels, start, size, snapshot_scores, snapshot_out)
                for position in range(cuda.grid(1), size, cuda.gridsize(1)):
                    for k in range(output_count):
                        derivatives[k * size + position] -= snapshot_derivatives[k * size + position]
            _fill_zeros(sums.intercepts, output_count, 1)
            _fill_zeros(sums.gradient + X.width, output_count, X.width + 1)
            _fill_zeros(sums.squared_norm, 1 if is_clipped else 0, 1)
            _fill_zeros(sums.presence, X.width if is_lazy else 0, 1)
            _synchronize_grid(grid)

            accumulate_gradient(X, rows, size, (derivatives, size, 1), sums.gradient)
            if is_lazy:
                stride = labels.weight.row_stride
                accumulate_presence(X, rows, size, (labels.weight.pointer + start * stride, 0, stride), sums.presence)
            _synchronize_grid(grid)

            clip_factor = 1.0
            if is_clipped:
                _add_squared_norm(columns, output_count, X.width, sums)
                _synchronize_grid(grid)
                clip_factor = compute_clip_factor(sums.squared_norm[0] / size / size, schedule.max_gradient_norm)

            constants = get_step_constants(schedule, step)
            update_parameters(optimizer, constants, 1 / size, clip_factor, columns, state, X.width, sums)
            _synchronize_grid(grid)
        add_warp_sum(loss_sum, 0, total)

    return Kernel(run_steps, (layout, loss_type, optimizer_type, flags), cooperative=True)
