"""The arguments of the epoch kernel, and the division of a step's work into tasks."""

import itertools
from typing import NamedTuple

import numpy as np

from schuss.backends.cpu.loss_kernels import LossBuffers, LossCallback, TargetVectors, allocate_loss_buffers
from schuss.backends.cpu.row_access import CsrArrays
from schuss.data.blocks import Array
from schuss.network.architecture import PANEL_WIDTH, Architecture, LayerLayout, round_to_panels
from schuss.network.kernels.products import compile_product
from schuss.network.kernels.updates import CORRECTED_STEP, StateVectors, UpdateCallback

# The operations of a phase. The first three divide the batch's rows among the tasks, and the others the parameters.
EVALUATE = 0
BACKPROPAGATE = 1
BACKPROPAGATE_SNAPSHOT = 2
"""Backpropagate the negated loss at SVRG's snapshot."""
ADD_GRADIENT = 3
APPLY_GRADIENT = 4
"""Update the parameters by the accumulated gradient, and reset that to 0."""
COMPUTE_AND_APPLY_GRADIENT = 5
"""Update each tile as soon as its gradient is known, while that is in the L1 cache."""
MULTIPLY_INPUTS = 6
"""Compute the first layer's partial sums over this task's range of inputs, for all rows of the batch.

Its weights then stay in the cache of the core that updates them. Otherwise every core reads all of them in each step.
"""

# The columns of `KernelNetwork.layers`. A layer's inputs are rows of its stride, from its offset in the workspace.
PARAMETER_OFFSET = 0
INPUT_COUNT = 1
INPUT_OFFSET = 2
INPUT_STRIDE = 3

# The columns of `KernelNetwork.tiles`: consecutive rows of one panel.
TILE_LAYER = 0
TILE_FIRST_INPUT = 1
TILE_ROW_COUNT = 2
TILE_FIRST_UNIT = 3
TILE_OFFSET = 4
TILE_WEIGHT_COUNT = 5

# The columns of `Workspace.totals`.
LOSS_SUM = 0
TOUCHED_COUNT = 1
SQUARED_NORM = 8

TASK_STRIDE = 16
"""The 8-byte items between two tasks' counters. Processors fetch cache lines in pairs."""

MAX_TILE_ROWS = 72
ALIGNMENT_BYTES = 64


class KernelNetwork(NamedTuple):
    """An `Architecture` as tables. Task ``t`` owns ``tiles[tile_bounds[t]:tile_bounds[t + 1]]``.

    The last row of ``layers`` describes the scores, as the inputs of a layer that does not exist. ``input_bounds``
    divides the first layer's inputs among the tasks for `MULTIPLY_INPUTS`, and is empty without that operation.
    """

    layers: Array
    tiles: Array
    tile_bounds: Array
    input_bounds: Array
    embedding_offset: int
    is_tanh: bool
    product_address: int


class KernelRows(NamedTuple):
    """A block as the kernel reads it. ``dense`` and ``table`` are bytes, whose type only the loader knows."""

    loader_address: int
    dense: Array
    column_count: int
    row_bytes: int
    table: Array
    columns: Array
    sparse: CsrArrays
    targets: TargetVectors
    loss: LossCallback


class Workspace(NamedTuple):
    """The buffers of one batch. Those with a leading task axis are private to each task."""

    activations: Array
    deltas: Array
    """The derivatives of the loss in each layer's sums, in the layout of ``activations``."""
    partial_sums: Array
    gradient: Array
    loss_buffers: LossBuffers
    zero_intercept: Array
    scratch: Array
    derivative_sums: Array
    step_terms: Array
    totals: Array
    touched_rows: Array
    """The embeddings that have a gradient, of which ``totals`` holds the count."""
    is_touched: Array


class Steps(NamedTuple):
    """The batches of ``order``, each of which goes through the operations of ``program``."""

    program: Array
    order: Array
    batch_size: int
    first_step: int
    rates: Array
    """One learning rate, or one for each batch."""
    is_mean: bool
    """Whether a batch's gradient is divided by its row count."""
    dropout: float
    dropout_key: int
    max_gradient_norm: float
    """0 for no clipping."""


class Job(NamedTuple):
    """Everything that a call of the kernel reads and writes."""

    network: KernelNetwork
    rows: KernelRows
    workspace: Workspace
    steps: Steps
    state: StateVectors
    update: UpdateCallback


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype | str) -> Array:
    """Return zeros that start on a cache line, so that no vector of a panel straddles two."""
    byte_count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.zeros(byte_count + ALIGNMENT_BYTES, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT_BYTES
    return memory[start : start + byte_count].view(dtype).reshape(shape)


def build_kernel_network(
    architecture: Architecture, batch_size: int, task_count: int, divides_inputs: bool
) -> KernelNetwork:
    """Return the tables of ``architecture``, with about equally many parameters in each task's tiles."""
    layouts = architecture.layouts
    sizes = [(layout.offset, layout.input_count) for layout in layouts] + [(0, architecture.output_count)]
    layers = []
    input_offset = 0
    for parameter_offset, input_count in sizes:
        # An odd number of cache lines spreads a column over all cache sets. The extra input is the bias's constant 1.
        stride = round_to_panels(input_count + 1) | PANEL_WIDTH
        layers.append((parameter_offset, input_count, input_offset, stride))
        input_offset += stride * batch_size

    shared_tiles = [
        tile
        for index in range(1 if divides_inputs else 0, len(layouts))
        for tile in _list_tiles(index, layouts[index], 0, layouts[index].input_count + 1)
    ]
    row_counts = np.array([tile[TILE_ROW_COUNT] for tile in shared_tiles])
    midpoints = row_counts.cumsum() - row_counts / 2
    bounds = np.searchsorted(midpoints, np.linspace(0, row_counts.sum(), task_count + 1))
    task_tiles = [shared_tiles[start:stop] for start, stop in itertools.pairwise(bounds)]
    input_bounds = []
    if divides_inputs:
        input_count = layouts[0].input_count
        panel_count = input_count / PANEL_WIDTH
        input_bounds = [round(panel_count * task / task_count) * PANEL_WIDTH for task in range(task_count)]
        input_bounds.append(input_count + 1)
        for tiles, (start, stop) in zip(task_tiles, itertools.pairwise(input_bounds), strict=True):
            tiles += _list_tiles(0, layouts[0], start, stop)
    return KernelNetwork(
        layers=np.array(layers, np.intp),
        tiles=np.array(list(itertools.chain(*task_tiles)), np.intp),
        tile_bounds=np.cumsum([0, *map(len, task_tiles)], dtype=np.intp),
        input_bounds=np.array(input_bounds, np.intp),
        embedding_offset=architecture.embedding_offset,
        is_tanh=architecture.activation == "tanh",
        product_address=compile_product(architecture.dtype).address,
    )


def _list_tiles(layer_index: int, layout: LayerLayout, start: int, stop: int) -> list[tuple[int, ...]]:
    """Return the rows of `KernelNetwork.tiles` for a layer's inputs from ``start`` to ``stop``."""
    offset, input_count, unit_count = layout
    tiles: list[tuple[int, ...]] = []
    for first_input in range(start, stop, MAX_TILE_ROWS):
        row_count = min(MAX_TILE_ROWS, stop - first_input)
        weight_count = min(row_count, input_count - first_input) * PANEL_WIDTH
        for first_unit in range(0, unit_count, PANEL_WIDTH):
            tile_offset = offset + first_unit * (input_count + 1) + first_input * PANEL_WIDTH
            tiles.append((layer_index, first_input, row_count, first_unit, tile_offset, weight_count))
    return tiles


def allocate_workspace(architecture: Architecture, network: KernelNetwork, batch_size: int) -> Workspace:
    """Return the buffers for batches of up to ``batch_size`` rows."""
    dtype = architecture.dtype
    task_count = len(network.tile_bounds) - 1
    size = network.layers[:, INPUT_STRIDE].sum() * batch_size
    activations = allocate_aligned((size,), dtype)
    for _, input_count, offset, stride in network.layers.tolist():
        activations[offset + input_count : offset + stride * batch_size : stride] = 1
    partial_size = network.layers[1, INPUT_STRIDE] * batch_size
    scratch_rows = max(MAX_TILE_ROWS, *(layout.unit_count for layout in architecture.layouts))
    step_terms = allocate_aligned((task_count, TASK_STRIDE), "float64")
    step_terms[:, CORRECTED_STEP] = -1
    return Workspace(
        activations=activations,
        deltas=allocate_aligned((size,), dtype),
        partial_sums=allocate_aligned((len(network.input_bounds[1:]), partial_size), dtype),
        gradient=allocate_aligned((architecture.stored_count,), dtype),
        loss_buffers=allocate_loss_buffers(batch_size, architecture.output_count),
        zero_intercept=np.zeros(architecture.output_count),
        scratch=allocate_aligned((task_count, scratch_rows * PANEL_WIDTH), dtype),
        derivative_sums=np.zeros((task_count, architecture.output_count + TASK_STRIDE)),
        step_terms=step_terms,
        totals=allocate_aligned((task_count, TASK_STRIDE), "float64"),
        touched_rows=np.zeros((task_count, architecture.embedding_count), np.uint32),
        is_touched=np.zeros((task_count, architecture.embedding_count), bool),
    )
