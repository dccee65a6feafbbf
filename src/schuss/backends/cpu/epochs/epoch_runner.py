"""Run epochs of a first-order optimizer over one block on the CPU: select the step method, and size the chunks."""

from typing import Any, NamedTuple

import numpy as np

from schuss.backends.cpu.compilation import MAX_KERNEL_WORK
from schuss.backends.cpu.epochs.arguments import Chunk, EpochArgs, FeatureVectors, StepMethod, has_derivative_limit
from schuss.backends.cpu.epochs.batch_gradient import GradientWorkspace, allocate_gradient_workspace
from schuss.backends.cpu.epochs.epoch_kernel import FIRST_PARAM_COLUMN, make_epoch_kernel
from schuss.backends.cpu.epochs.fused_sgd_steps import make_fused_sgd_method
from schuss.backends.cpu.epochs.lazy_scale import LazyScaleState
from schuss.backends.cpu.epochs.optimizer_steps import make_optimizer_method
from schuss.backends.cpu.epochs.prefetch import ChunkLoader
from schuss.backends.cpu.epochs.sgd_steps import make_batch_sgd_method, make_sparse_row_sgd_method
from schuss.backends.cpu.epochs.svrg import InKernelSVRGConfig, select_variance_reduction
from schuss.backends.cpu.loss_kernels import LossCallback, TargetVectors, allocate_loss_buffers, get_derivative_address
from schuss.backends.cpu.row_access import KernelMatrix, as_readonly, to_kernel_matrix
from schuss.backends.queries import OptimizerState, UpdateConfig
from schuss.backends.sgd_decay import compute_uniform_decay
from schuss.data.blocks import Array, Block, Csr
from schuss.parallel import Submit

CACHE_BYTES = 2**20
"""A block up to this size stays in the cache, where prefetching is pure overhead."""

MIN_RING_WORK = 2e6
"""The `estimate_pass_work` above which the prefetch ring repays the start of its thread."""

MAX_RING_BATCH_BYTES = 2**21
"""The largest batch that the prefetch ring copies."""

CHUNK_BYTES = 2**19
MIN_CHUNK_SIZE = 32
MAX_CHUNK_SIZE = 4096
"""The target size of a chunk, and bounds on its row count. The first rows of a chunk may miss their prefetch."""

PREFETCH_TILE_SIZE = 16
"""Rows in a tile while prefetching. A longer tile would make the prefetch distance too uneven."""

MAX_PIPELINED_FEATURES = 64
"""Up to this many features, an extra inner product of rows costs less than waiting for each derivative."""

MAX_DENSE_SGD_BATCH_SIZE = 3
"""On larger dense batches, accumulating a gradient is faster than adding each row to the coefficients."""


class EpochData(NamedTuple):
    """A block of rows and its loss, in the forms that kernels take."""

    block: Block
    X: KernelMatrix
    layout: str
    rows: Array
    """The indices of the rows of positive weight."""
    targets: TargetVectors
    loss: LossCallback
    tile_size: int
    """About the number of rows that stay in the cache between two passes over them."""
    submit_background: Submit | None

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.X, tuple)

    @property
    def entries_per_row(self) -> float:
        return self.block.entry_count / max(self.block.row_count, 1)

    @property
    def bytes_per_row(self) -> float:
        """The mean size of a row with its target. A sparse entry counts as a float64 and an int32."""
        return 8 + self.entries_per_row * (12 if isinstance(self.X, tuple) else self.X.itemsize)


class StepPlan[Workspace](NamedTuple):
    """A step method, its workspace, and the number of rows that its loss buffers must hold."""

    method: StepMethod[Workspace]
    workspace: Workspace
    buffer_size: int


def estimate_pass_work(block: Block) -> int:
    """Return the cost of one pass over ``block`` for one output, in entries read. A row's loss costs about ten."""
    return block.entry_count + 10 * block.row_count


def count_rows_per_call(entries_per_row: float, output_count: int, cost_per_entry: float) -> float:
    """Return how many rows of sequential steps fit in `MAX_KERNEL_WORK`. A step's fixed cost is about 20 entries."""
    return MAX_KERNEL_WORK / ((entries_per_row + 20) * output_count * cost_per_entry)


def _plan_sgd_steps(
    config: UpdateConfig, state: OptimizerState, data: EpochData, chunk_size: int
) -> StepPlan[LazyScaleState] | None:
    """Return the plan with lazily scaled coefficients, or None if it does not apply or would be slower."""
    if not data.is_sparse and config.batch_size > MAX_DENSE_SGD_BATCH_SIZE:
        return None
    decay = compute_uniform_decay(config, state)
    if decay is None:
        return None
    optimizer_type = type(config.optimizer)
    is_averaged = len(state.average_lag) > 0
    is_standardized = bool(np.count_nonzero(config.center) or np.count_nonzero(config.inverse_scale[:-1] != 1))
    is_scalar_step = config.batch_size == 1 and len(state.params) == 1
    workspace = LazyScaleState(
        decay=decay,
        scale=np.ones(1),
        scale_sum_excess=np.zeros(1),
        squared_inverse_scale=as_readonly(np.square(config.inverse_scale) if is_standardized else config.inverse_scale),
        derivative_address=get_derivative_address(config.data_fit.loss, config.optimizer) if is_scalar_step else 0,
    )
    if not is_scalar_step:
        method = make_batch_sgd_method(optimizer_type, is_standardized, is_averaged)
        return StepPlan(method, workspace, config.batch_size)
    needs_norm = has_derivative_limit(optimizer_type)
    if data.is_sparse:
        method = make_sparse_row_sgd_method(needs_norm, is_standardized, is_averaged)
    else:
        is_pipelined = data.block.X.shape[1] <= MAX_PIPELINED_FEATURES
        method = make_fused_sgd_method(needs_norm, is_standardized, is_averaged, is_pipelined)
    return StepPlan(method, workspace, chunk_size)


def _plan_optimizer_steps(
    config: UpdateConfig, state: OptimizerState, data: EpochData, is_prefetched: bool
) -> StepPlan[GradientWorkspace]:
    """Return the plan that works for any optimizer."""
    # Batch sizes tend to be powers of two, so a tile size that is one divides them.
    tile_size = PREFETCH_TILE_SIZE if is_prefetched else 1 << data.tile_size.bit_length()
    tile_size = min(tile_size, config.batch_size)
    snapshot_row_count = data.block.row_count if isinstance(config, InKernelSVRGConfig) else tile_size
    method = make_optimizer_method(
        data.is_sparse,
        type(config.optimizer),
        tuple(config.optimizer.get_parameters()),
        state.active_fields,
        select_variance_reduction(config, state),
    )
    return StepPlan(method, allocate_gradient_workspace(config, snapshot_row_count, data.is_sparse), tile_size)


def _build_feature_vectors(config: UpdateConfig, is_sparse: bool) -> FeatureVectors:
    """Return read-only views of the vectors of ``config``."""
    center = config.center
    centered_features = center.nonzero()[0]
    if is_sparse:
        indptr = np.array([0, len(centered_features)])
        center_row, _ = to_kernel_matrix(Csr(center[centered_features], centered_features, indptr, len(center)))
    else:
        center_row = as_readonly(center[None, : -1 if len(centered_features) else 0])
    return FeatureVectors(
        center=as_readonly(center),
        inverse_scale=as_readonly(config.inverse_scale),
        l1=as_readonly(config.penalty.l1),
        l2=as_readonly(config.penalty.l2),
        density=as_readonly(config.density),
        center_row=center_row,
    )


def _build_chunk_loader(config: UpdateConfig, data: EpochData, chunk_size: int, is_prefetched: bool) -> ChunkLoader:
    """Return the loader for ``data``, with the prefetch ring if the block is large and a thread is free."""
    if not is_prefetched:
        return ChunkLoader(data.X, data.layout, data.targets, chunk_size, prefetched_row_bytes=0, submit=None)
    targets = data.targets
    submit = None
    if estimate_pass_work(data.block) > MIN_RING_WORK:
        if 0 < config.data_fit.target_transform.class_count <= 256:
            # More labels stay in the cache while they are gathered.
            targets = targets._replace(target=targets.target.astype(np.uint8))
        needs_block_indices = isinstance(config, InKernelSVRGConfig)
        if config.batch_size * data.bytes_per_row <= MAX_RING_BATCH_BYTES and not needs_block_indices:
            submit = data.submit_background
    return ChunkLoader(data.X, data.layout, targets, chunk_size, data.bytes_per_row, submit)


class EpochRunner:
    """The kernel for one `UpdateConfig` and one block, with the buffers that it reuses between calls.

    ``state`` only selects the kernel. `run_epochs` accepts any state with the same shapes.
    """

    def __init__(self, config: UpdateConfig, state: OptimizerState, data: EpochData, is_shuffled: bool) -> None:
        output_count = len(state.params)
        batch_size = config.batch_size
        is_prefetched = is_shuffled and data.block.entry_count * 8 > CACHE_BYTES

        # The chunk size affects rounding, so it depends only on the data, never on timing.
        cost_per_entry = 8 if data.is_sparse else 1 + 4 / batch_size
        rows_per_call = count_rows_per_call(data.entries_per_row, output_count, cost_per_entry)
        max_chunk_size = min(rows_per_call, max(CHUNK_BYTES / data.bytes_per_row, MIN_CHUNK_SIZE), MAX_CHUNK_SIZE)
        chunk_size = max(1, int(max_chunk_size) // batch_size) * batch_size
        self._chunks_per_call = max(1, int(rows_per_call) // min(chunk_size, data.block.row_count or 1))

        plan: StepPlan[Any] | None = _plan_sgd_steps(config, state, data, chunk_size)
        if plan is None:
            plan = _plan_optimizer_steps(config, state, data, is_prefetched)
        self._config = config
        self._loss = data.loss
        self._kernel = make_epoch_kernel(data.layout, plan.method)
        self._workspace = plan.workspace
        self._buffers = allocate_loss_buffers(plan.buffer_size, output_count)
        self._features = _build_feature_vectors(config, data.is_sparse)
        self._all_rows = Chunk(data.X, data.rows, data.targets, data.rows, prefetch_distance=0)
        self._loader = _build_chunk_loader(config, data, chunk_size, is_prefetched)

    def run_epochs(self, order: Array, state: OptimizerState, step: int, rates: Array, records_params: bool) -> Array:
        """Update ``state`` in place by the epochs in ``order``, of shape (epoch_count, row_count).

        Return a row for each epoch: the sum of its losses, its final penalty and, if ``records_params``, its final
        parameters. ``step`` and ``rates`` are as for `BlockOperator.run_epochs`.
        """
        epoch_count, row_count = order.shape
        epoch_totals = np.zeros((epoch_count, FIRST_PARAM_COLUMN + (state.params.size if records_params else 0)))
        args = EpochArgs(
            batch_size=self._config.batch_size,
            first_step=step,
            average_from=self._config.average_from,
            rates=as_readonly(rates),
            loss=self._loss,
            buffers=self._buffers,
            features=self._features,
            state=state,
            workspace=self._workspace,
        )
        if not order.strides[0]:
            order = order[:1]  # One row is contiguous, so unshuffled epochs need no kernel of their own.
        with self._loader.open_source(order) as source:
            chunk_count = epoch_count * -(-row_count // source.chunk_size)
            for first_chunk in range(0, chunk_count, self._chunks_per_call):
                stop_chunk = min(first_chunk + self._chunks_per_call, chunk_count)
                self._kernel(source, first_chunk, stop_chunk, self._all_rows, args, epoch_totals)
        return epoch_totals
