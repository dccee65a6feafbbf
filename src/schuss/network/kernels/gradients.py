"""The phases that compute a batch's gradient in some of the parameters, and apply the optimizer's update to them."""

import numpy as np

from schuss.backends.cpu.compilation import register_inline
from schuss.backends.cpu.intrinsics import call_void_function
from schuss.data.blocks import Array
from schuss.formulas.clipping import compute_clip_factor
from schuss.network.architecture import PANEL_WIDTH
from schuss.network.kernels.arguments import (
    ADD_GRADIENT,
    APPLY_GRADIENT,
    COMPUTE_AND_APPLY_GRADIENT,
    INPUT_COUNT,
    INPUT_OFFSET,
    INPUT_STRIDE,
    SQUARED_NORM,
    TILE_FIRST_INPUT,
    TILE_FIRST_UNIT,
    TILE_LAYER,
    TILE_OFFSET,
    TILE_ROW_COUNT,
    TILE_WEIGHT_COUNT,
    TOUCHED_COUNT,
    Job,
    KernelRows,
    Workspace,
)
from schuss.network.kernels.products import ACCUMULATE, STORE
from schuss.network.kernels.updates import GRADIENT_SCALE, RATE, STEP, apply_update


@register_inline
def _compute_squared_norm(values: Array) -> float:
    total = 0.0
    for j in range(len(values)):
        total += np.float64(values[j]) ** 2
    return total


@register_inline
def _fill_with_zeros(values: Array) -> None:
    for j in range(len(values)):
        values[j] = 0


@register_inline
def _add_embedding_gradients(
    rows: KernelRows, batch: Array, workspace: Workspace, task: int, layer: Array, embedding_offset: int
) -> None:
    """Add the gradient of each embedding that ``task`` owns, and list it in ``workspace.touched_rows``."""
    data, indices, indptr = rows.sparse
    task_count = np.uint32(len(workspace.totals))
    width = layer[INPUT_COUNT]
    touched_count = int(workspace.totals[task, TOUCHED_COUNT])
    for i in range(len(batch)):
        deltas = workspace.deltas[layer[INPUT_OFFSET] + i * layer[INPUT_STRIDE] :]
        for entry in range(indptr[batch[i]], indptr[batch[i] + 1]):
            index = indices[entry]
            if index % task_count != task:
                continue
            if not workspace.is_touched[task, index]:
                workspace.is_touched[task, index] = True
                workspace.touched_rows[task, touched_count] = index
                touched_count += 1
            value = data[entry]
            gradient = workspace.gradient[embedding_offset + index * width :]
            for j in range(width):
                gradient[j] += value * deltas[j]
    workspace.totals[task, TOUCHED_COUNT] = touched_count


@register_inline
def process_parameters(job: Job, operation: int, task: int, batch_index: int) -> None:
    """Run one of the gradient operations on this task's tiles and embeddings."""
    network, rows, workspace, steps, state, update = job
    layers = network.layers
    task_count = len(workspace.totals)
    batch = steps.order[batch_index * steps.batch_size : (batch_index + 1) * steps.batch_size]
    measures_norm = operation == ADD_GRADIENT and steps.max_gradient_norm > 0
    squared_norm = 0.0
    step_terms = workspace.step_terms[task]
    step_terms[STEP] = steps.first_step + batch_index
    step_terms[RATE] = steps.rates[min(batch_index, len(steps.rates) - 1)]
    step_terms[GRADIENT_SCALE] = 1
    if operation == APPLY_GRADIENT and steps.max_gradient_norm > 0:
        for other_task in range(task_count):
            squared_norm += workspace.totals[other_task, SQUARED_NORM]
        step_terms[GRADIENT_SCALE] = compute_clip_factor(squared_norm, steps.max_gradient_norm)

    for tile_index in range(network.tile_bounds[task], network.tile_bounds[task + 1]):
        tile = network.tiles[tile_index]
        offset = tile[TILE_OFFSET]
        size = tile[TILE_ROW_COUNT] * PANEL_WIDTH
        is_fused = operation == COMPUTE_AND_APPLY_GRADIENT
        gradient = workspace.scratch[task][:size] if is_fused else workspace.gradient[offset : offset + size]
        if operation != APPLY_GRADIENT:
            layer = tile[TILE_LAYER]
            inputs = workspace.activations[layers[layer, INPUT_OFFSET] + tile[TILE_FIRST_INPUT] :]
            deltas = workspace.deltas[layers[layer + 1, INPUT_OFFSET] + tile[TILE_FIRST_UNIT] :]
            left = inputs, 1, layers[layer, INPUT_STRIDE]
            right = deltas, layers[layer + 1, INPUT_STRIDE]
            rest = tile[TILE_ROW_COUNT], len(batch), STORE if is_fused else ACCUMULATE, gradient, gradient.dtype.type(1)
            call_void_function(network.product_address, (gradient, PANEL_WIDTH, *left, *right, *rest))
        if measures_norm:
            squared_norm += _compute_squared_norm(gradient)
        if operation != ADD_GRADIENT:
            weight_count = tile[TILE_WEIGHT_COUNT]
            apply_update(update, step_terms, state, gradient, offset, weight_count, 1)
            if weight_count < size:
                apply_update(update, step_terms, state, gradient[weight_count:], offset + weight_count, PANEL_WIDTH, 0)
        if operation == APPLY_GRADIENT:
            _fill_with_zeros(gradient)

    if operation != APPLY_GRADIENT and len(rows.sparse[0]):
        _add_embedding_gradients(rows, batch, workspace, task, layers[1], network.embedding_offset)
    if operation != ADD_GRADIENT or measures_norm:
        width = layers[1, INPUT_COUNT]
        # The full gradient at SVRG's snapshot moves every embedding, and so does a gradient from outside the kernel.
        visits_all = len(state.snapshot) > 0 or len(batch) == 0
        owned_count = (workspace.is_touched.shape[1] - task + task_count - 1) // task_count
        for i in range(owned_count if visits_all else int(workspace.totals[task, TOUCHED_COUNT])):
            index = task + i * task_count if visits_all else workspace.touched_rows[task, i]
            offset = network.embedding_offset + index * width
            gradient = workspace.gradient[offset : offset + width]
            if measures_norm:
                squared_norm += _compute_squared_norm(gradient)
            else:
                apply_update(update, step_terms, state, gradient, offset, width, 1)
                _fill_with_zeros(gradient)
                workspace.is_touched[task, index] = False
        if measures_norm:
            workspace.totals[task, SQUARED_NORM] = squared_norm
        else:
            workspace.totals[task, TOUCHED_COUNT] = 0
