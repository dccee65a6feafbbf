"""The fused kernel for dense rows and one output, which reads each row once and keeps it in registers.

Rows do not depend on the weights, so they are prefetched one tile ahead, across steps. For a first-order optimizer
on float32 rows, a tile's products are in float32; its sums, the loss and the optimizer's state are always float64.
"""

from typing import Any

from numba_cuda_mlir import cuda
from numba_cuda_mlir.types import float64, uint32

from schuss.backends.cuda.compilation import BLOCK_SIZE, WARP_SIZE, cache_factory
from schuss.backends.cuda.device_functions import LabelArgs, MatrixArgs
from schuss.backends.cuda.exchange import COLUMNS_PER_WARP, get_thread_index, make_exchange, send_value
from schuss.backends.cuda.launching import Kernel
from schuss.backends.cuda.step_kernel import ColumnArgs, Schedule, UpdateFlags, get_step_constants
from schuss.backends.cuda.tiles import Tiling, make_tile_gradient_function, make_tile_loader
from schuss.backends.queries import OptimizerState
from schuss.formulas.losses import Loss
from schuss.formulas.optimizers import Optimizer
from schuss.formulas.update import make_update_function


def _copy_layers(stack: Any, local_stack: Any, layer_count: int, layer_size: int, column: int, store: bool) -> None:
    """Load one column of a stack of layers into a thread's ``local_stack``, or ``store`` it from there."""
    for layer in range(layer_count):
        if store:
            stack[layer * layer_size + column] = local_stack[layer, 0, 0]
        else:
            local_stack[layer, 0, 0] = stack[layer * layer_size + column]


@cache_factory
def make_fused_kernel(
    tiling: Tiling, loss_type: type[Loss], optimizer_type: type[Optimizer], flags: UpdateFlags | None
) -> Kernel:
    """Return the kernel. With no ``flags`` it computes in float64, and replaces the parameters by the gradient sum."""
    _, team_size, slot_count, depth, block_count = tiling
    padded_width = tiling.padded_width
    tile_size = tiling.tile_size
    grid_tile_size = block_count * tile_size
    is_update = flags is not None
    storage_type = tiling.storage_type
    compute_type = storage_type if is_update else float64
    has_remainder = is_update and tiling.is_float32
    warps_per_team = max(1, team_size // WARP_SIZE)
    group_count = BLOCK_SIZE // max(team_size, WARP_SIZE)
    has_l1 = flags is not None and flags.has_l1
    has_average = flags is not None and flags.has_average
    moment_count = optimizer_type.moments
    update_parameter = make_update_function(optimizer_type, has_l1, has_average, False)
    advance_cursor, load_indices, load_rows, load_label = make_tile_loader(tiling)
    add_tile_gradient = make_tile_gradient_function(tiling, loss_type, compute_type)
    send_gradient, receive_gradient, receive_weights = make_exchange(team_size, slot_count, block_count)

    def copy_state(state: OptimizerState, local_state: Any, layer_size: int, column: int, store: bool) -> None:
        _, moments, l1_residuals, average_lag, _ = local_state
        _copy_layers(state.moments, moments, moment_count, layer_size, column, store)
        _copy_layers(state.l1_residuals, l1_residuals, 2 if has_l1 else 0, layer_size, column, store)
        _copy_layers(state.average_lag, average_lag, 1 if has_average else 0, layer_size, column, store)

    def run_fused_steps(
        X: MatrixArgs,
        order: Any,
        row_count: int,
        labels: LabelArgs,
        loss: Any,
        optimizer: Any,
        schedule: Schedule,
        columns: ColumnArgs,
        state: OptimizerState,
        buffer: int,
        scores: Any,
    ) -> None:
        """``buffer`` is the address of ``(block_count + 1) * padded_width`` zeros. Each row's score is stored."""
        thread = get_thread_index()
        batch_size = schedule.batch_size
        rows = cuda.local.array(depth, uint32)
        prefetched = cuda.local.array((depth, slot_count), storage_type)
        x = cuda.local.array((depth, slot_count), compute_type)
        weights = cuda.local.array(slot_count, compute_type)
        gradient = cuda.local.array(slot_count, float64)
        partial_scores = cuda.shared.array((tile_size, warps_per_team), float64)
        derivatives = cuda.shared.array(tile_size, compute_type)
        group_sums = cuda.shared.array((group_count, padded_width), float64)
        shared_weights = cuda.shared.array(padded_width, compute_type)

        # A center in float32 needs its rounding remainder too, for columns whose mean is far above their spread.
        center = cuda.local.array(slot_count, compute_type)
        center_remainder = cuda.local.array(slot_count, compute_type)
        for slot in range(slot_count):
            j = slot * team_size + thread % team_size
            exact_center = -1.0 if j == X.width else columns.center[j] if is_update and j < X.width else 0.0
            center[slot] = exact_center
            center_remainder[slot] = exact_center - float64(center[slot])
            weights[slot] = state.params[min(j, X.width)]
            gradient[slot] = 0.0

        # The threads that own a column hold its optimizer state for the whole launch.
        column = (thread // WARP_SIZE * block_count + cuda.blockIdx.x) * COLUMNS_PER_WARP + thread % COLUMNS_PER_WARP
        is_writer = thread % WARP_SIZE < COLUMNS_PER_WARP
        j = min(column, X.width)
        decay_weight = 1.0 if j < X.width else 0.0
        terms: Any = columns.inverse_scale[j], columns.l1[j], columns.l2[j], 1.0, decay_weight  # FeatureTerms
        parameter = cuda.local.array((1, 1), float64)
        local_state = (
            parameter,
            cuda.local.array((2, 1, 1), float64),
            cuda.local.array((2, 1, 1), float64),
            cuda.local.array((1, 1, 1), float64),
            cuda.local.array((2, 1, 1), float64),
        )
        parameter[0, 0] = state.params[j]
        copy_state(state, local_state, X.width + 1, j, False)

        load_indices(order, (0, 0), batch_size, row_count, rows)
        load_rows(X, rows, prefetched)
        next_label = load_label(labels, (0, 0), batch_size, row_count)
        cursor = advance_cursor((0, 0), batch_size)
        load_indices(order, cursor, batch_size, row_count, rows)
        for step in range((row_count + batch_size - 1) // batch_size):
            constants = get_step_constants(schedule, step)
            scale = 1 / min(batch_size, row_count - step * batch_size)
            for _ in range((batch_size + grid_tile_size - 1) // grid_tile_size):
                for r in range(depth):
                    for slot in range(slot_count):
                        x[r, slot] = prefetched[r, slot] - center[slot]
                        if has_remainder:
                            x[r, slot] -= center_remainder[slot]
                label = next_label
                load_rows(X, rows, prefetched)
                next_label = load_label(labels, cursor, batch_size, row_count)
                cursor = advance_cursor(cursor, batch_size)
                load_indices(order, cursor, batch_size, row_count, rows)
                add_tile_gradient(x, weights, loss, label, scores, gradient, (partial_scores, derivatives))
            send_gradient(gradient, group_sums, buffer, step)
            if column < padded_width:
                total = receive_gradient(buffer, column, step)
                if is_update:
                    update_parameter(optimizer, constants, terms, local_state, 0, 0, total * scale)
                else:
                    parameter[0, 0] = total
                if is_writer:
                    send_value(buffer, column, parameter[0, 0] if column <= X.width else 0.0, step)
            receive_weights(buffer, step, shared_weights, weights)
        if is_writer and column <= X.width:
            state.params[j] = parameter[0, 0]
            copy_state(state, local_state, X.width + 1, j, True)

    return Kernel(run_fused_steps, (tiling, loss_type, optimizer_type, flags), cooperative=True)
