"""The phases that run some of a batch's rows forward through the layers, and their derivatives backward."""

import numpy as np

from schuss.backends.cpu.compilation import register_inline
from schuss.backends.cpu.intrinsics import call_void_function, prefetch_items
from schuss.backends.cpu.loss_kernels import LossBuffers, apply_loss
from schuss.backends.cpu.tiles import load_tile, reduce_tile
from schuss.data.blocks import Array
from schuss.formulas.elementary import exp
from schuss.network.architecture import PANEL_WIDTH
from schuss.network.kernels.arguments import (
    BACKPROPAGATE_SNAPSHOT,
    EVALUATE,
    INPUT_COUNT,
    INPUT_OFFSET,
    INPUT_STRIDE,
    LOSS_SUM,
    PARAMETER_OFFSET,
    Job,
    KernelRows,
)
from schuss.network.kernels.products import ACCUMULATE, GATE, RECTIFY, STORE, transpose_block

HASH_MULTIPLIERS = np.uint32(0x7FEB352D), np.uint32(0x846CA68B)
"""Those of Chris Wellons's integer hash ``lowbias32``."""

STEP_MULTIPLIER = 0x9E3779B9

MAX_PREFETCHED_BYTES = 512

INPUT_BLOCK_ROWS = 66
"""`multiply_inputs` loads this many rows at a time, which stay in the L2 cache. It is a multiple of a product's 6."""


@register_inline
def _hash_integer(value: int | np.uint32) -> np.uint32:
    """Return 32 well-mixed bits. Numba widens every product, and each cast lets LLVM keep to 32-bit lanes."""
    bits = np.uint32(value)
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(16))) * HASH_MULTIPLIERS[0])
    bits = np.uint32(np.uint32(bits ^ (bits >> np.uint32(15))) * HASH_MULTIPLIERS[1])
    return np.uint32(bits ^ (bits >> np.uint32(16)))


@register_inline
def _apply_dropout(values: Array, key: int | np.uint32, dropout: float) -> None:
    """Set each value to 0 with probability ``dropout``, as ``key`` plus its index decides, and scale the others up."""
    threshold = np.uint32(dropout * 2.0**32)
    zero = values.dtype.type(0)
    scale = values.dtype.type(1 / (1 - dropout))
    for j in range(len(values)):
        values[j] = values[j] * scale if _hash_integer(key + j) >= threshold else zero


@register_inline
def _prefetch_rows(rows: KernelRows, row_indices: Array, dense_bytes: int) -> None:
    """Prefetch the first ``dense_bytes`` of each row of the next batch, its sparse inputs, and its targets."""
    data, indices, indptr = rows.sparse
    target, weight, offset = rows.targets
    for row in row_indices:
        if dense_bytes:
            prefetch_items(rows.dense, row * rows.row_bytes, dense_bytes, False)
        prefetch_items(target, row, 1, False)
        if len(weight):
            prefetch_items(weight, row, 1, False)
        if len(offset):
            prefetch_items(offset, row, 1, False)
        if len(data):
            prefetch_items(data, indptr[row], 8, False)
            prefetch_items(indices, indptr[row], 8, False)


@register_inline
def _load_inputs(job: Job, row_indices: Array, first_row: int, start: int, stop: int) -> None:
    """Write the dense inputs from ``start`` to ``stop`` of ``row_indices`` to the batch's rows from ``first_row``."""
    rows = job.rows
    layers = job.network.layers
    stride = layers[0, INPUT_STRIDE]
    source = rows.dense, rows.column_count, rows.table, rows.columns, layers[0, INPUT_COUNT], start, stop
    destination = job.workspace.activations[first_row * stride :], stride
    call_void_function(rows.loader_address, (*source, row_indices, len(row_indices), *destination))


@register_inline
def _sum_first_layer_terms(job: Job, params: Array, row_indices: Array, first_row: int) -> None:
    """Set the first layer's sums to the rows' partial sums, if any, plus their sparse inputs times the embeddings."""
    data, indices, indptr = job.rows.sparse
    layer = job.network.layers[1]
    width = layer[INPUT_COUNT]
    for i in range(len(row_indices)):
        position = (first_row + i) * layer[INPUT_STRIDE]
        sums = job.workspace.activations[layer[INPUT_OFFSET] + position :]
        for j in range(width):
            sums[j] = 0
        for task in range(len(job.workspace.partial_sums)):
            partial_sums = job.workspace.partial_sums[task][position:]
            for j in range(width):
                sums[j] += partial_sums[j]
        if not len(data):
            continue
        for entry in range(indptr[row_indices[i]], indptr[row_indices[i] + 1]):
            value = data[entry]
            embedding = params[job.network.embedding_offset + indices[entry] * width :]
            for j in range(width):
                sums[j] += value * embedding[j]


@register_inline
def multiply_inputs(job: Job, task: int, batch_index: int) -> None:
    """Load this task's range of the inputs of a batch, and fill its ``workspace.partial_sums``."""
    network, _, workspace, steps, state, _ = job
    layers = network.layers
    batch = steps.order[batch_index * steps.batch_size : (batch_index + 1) * steps.batch_size]
    start = network.input_bounds[task]
    stop = network.input_bounds[task + 1]
    input_count = layers[0, INPUT_COUNT]
    input_stride = layers[0, INPUT_STRIDE]
    stride = layers[1, INPUT_STRIDE]
    for first_row in range(0, len(batch), INPUT_BLOCK_ROWS):
        row_indices = batch[first_row : first_row + INPUT_BLOCK_ROWS]
        _load_inputs(job, row_indices, first_row, start, min(stop, input_count))
        inputs = workspace.activations[first_row * input_stride + start :]
        for unit in range(0, layers[1, INPUT_COUNT], PANEL_WIDTH):
            out = workspace.partial_sums[task][first_row * stride + unit :]
            panel = state.params[unit * (input_count + 1) + start * PANEL_WIDTH :]
            operands = out, stride, inputs, input_stride, 1, panel, PANEL_WIDTH
            rest = len(row_indices), stop - start, STORE, out, out.dtype.type(1)
            call_void_function(network.product_address, operands + rest)


@register_inline
def propagate_rows(job: Job, operation: int, task: int, batch_index: int) -> None:
    """Run this task's rows of a batch, and add up their loss. Unless it only evaluates, fill ``workspace.deltas``."""
    network, rows, workspace, steps, state, _ = job
    layers = network.layers
    layer_count = len(layers) - 1
    task_count = len(workspace.totals)
    batch = steps.order[batch_index * steps.batch_size : (batch_index + 1) * steps.batch_size]
    first = len(batch) * task // task_count
    row_count = len(batch) * (task + 1) // task_count - first
    row_indices = batch[first : first + row_count]
    params = state.snapshot if operation == BACKPROPAGATE_SNAPSHOT else state.params
    activations = workspace.activations
    deltas = workspace.deltas
    dropout_scale = params.dtype.type(1 / (1 - steps.dropout))
    step_key = _hash_integer(steps.dropout_key + (steps.first_step + batch_index) * STEP_MULTIPLIER)

    has_partial_sums = len(workspace.partial_sums) > 0
    if not has_partial_sums:
        _load_inputs(job, row_indices, first, 0, layers[0, INPUT_COUNT])
    next_first = (batch_index + 1) * steps.batch_size + first
    dense_bytes = 0 if has_partial_sums else min(rows.row_bytes, MAX_PREFETCHED_BYTES)
    _prefetch_rows(rows, steps.order[next_first : next_first + row_count], dense_bytes)

    for layer in range(layer_count):
        input_count = layers[layer, INPUT_COUNT]
        unit_count = layers[layer + 1, INPUT_COUNT]
        input_stride = layers[layer, INPUT_STRIDE]
        stride = layers[layer + 1, INPUT_STRIDE]
        start = layers[layer + 1, INPUT_OFFSET] + first * stride
        inputs = activations[layers[layer, INPUT_OFFSET] + first * input_stride :]
        is_hidden = layer < layer_count - 1
        mode = RECTIFY if is_hidden and not network.is_tanh else STORE
        depth = 0 if layer == 0 and has_partial_sums else input_count + 1
        if layer == 0 and (has_partial_sums or len(rows.sparse[0]) > 0):
            _sum_first_layer_terms(job, params, row_indices, first)
            mode |= ACCUMULATE
        for unit in range(0, unit_count, PANEL_WIDTH):
            out = activations[start + unit :]
            panel = params[layers[layer, PARAMETER_OFFSET] + unit * (input_count + 1) :]
            operands = out, stride, inputs, input_stride, 1, panel, PANEL_WIDTH
            call_void_function(network.product_address, (*operands, row_count, depth, mode, out, dropout_scale))
        if is_hidden and (network.is_tanh or steps.dropout):
            for position in range(start, start + row_count * stride, stride):
                values = activations[position : position + unit_count]
                if network.is_tanh:
                    for j in range(unit_count):
                        values[j] = 1 - 2 / (exp(2.0 * values[j]) + 1)
                if steps.dropout:
                    _apply_dropout(values, step_key + position, steps.dropout)

    stride = layers[layer_count, INPUT_STRIDE]
    start = layers[layer_count, INPUT_OFFSET] + first * stride
    output_count = layers[layer_count, INPUT_COUNT]
    score, target, value, derivative, curvature = workspace.loss_buffers
    buffers = LossBuffers(score[first:], target[first:], value[first:], derivative[first:], curvature[first:])
    for i in range(row_count):
        for k in range(output_count):
            buffers.score[i, k] = activations[start + i * stride + k]
    load_tile(buffers, row_indices, workspace.zero_intercept, rows.targets)
    apply_loss(rows.loss, buffers, row_count)
    loss_sum = reduce_tile(buffers, row_indices, rows.targets.weight, workspace.derivative_sums[task][:output_count])
    factor = 1 / len(batch) if steps.is_mean else 1.0
    if operation == BACKPROPAGATE_SNAPSHOT:
        factor = -factor
    else:
        workspace.totals[task, LOSS_SUM] += loss_sum
    if operation == EVALUATE:
        return
    for i in range(row_count):
        for k in range(output_count):
            deltas[start + i * stride + k] = factor * buffers.derivative[i, k]

    transposed = workspace.scratch[task]
    for layer in range(layer_count - 1, 0, -1):
        input_count = layers[layer, INPUT_COUNT]
        unit_count = layers[layer + 1, INPUT_COUNT]
        unit_stride = layers[layer + 1, INPUT_STRIDE]
        stride = layers[layer, INPUT_STRIDE]
        start = layers[layer, INPUT_OFFSET] + first * stride
        unit_deltas = deltas[layers[layer + 1, INPUT_OFFSET] + first * unit_stride :]
        mode = STORE if network.is_tanh else GATE
        for first_input in range(0, input_count, PANEL_WIDTH):
            for unit in range(0, unit_count, PANEL_WIDTH):
                block_offset = layers[layer, PARAMETER_OFFSET] + unit * (input_count + 1) + first_input * PANEL_WIDTH
                transpose_block(params[block_offset:], transposed[unit * PANEL_WIDTH :])
            operands = deltas[start + first_input :], stride, unit_deltas, unit_stride, 1, transposed, PANEL_WIDTH
            gate = activations[start + first_input :]
            call_void_function(network.product_address, (*operands, row_count, unit_count, mode, gate, dropout_scale))
        if network.is_tanh:
            for position in range(start, start + row_count * stride, stride):
                values = activations[position : position + input_count]
                derivatives = deltas[position : position + input_count]
                for j in range(input_count):
                    derivatives[j] *= 1 - (values[j] / dropout_scale) ** 2
                if steps.dropout:
                    _apply_dropout(derivatives, step_key + position, steps.dropout)
