"""The loop over epochs and chunks, compiled around a `StepMethod` so that no Python runs between batches."""

import functools
from collections.abc import Callable

from schuss.backends.cpu.compilation import compile_kernel, register_inline
from schuss.backends.cpu.epochs.arguments import Chunk, EpochArgs, FeatureVectors, StepMethod
from schuss.backends.cpu.epochs.prefetch import ChunkSource, count_chunks_per_epoch, get_chunk
from schuss.data.blocks import Array
from schuss.formulas.penalty import compute_elastic_net

LOSS_COLUMN = 0
PENALTY_COLUMN = 1
FIRST_PARAM_COLUMN = 2
"""The columns of an epoch's totals: the sum of its losses, its final penalty and, optionally, its final parameters."""

type EpochKernel[Workspace] = Callable[[ChunkSource, int, int, Chunk, EpochArgs[Workspace], Array], None]


@register_inline
def _record_epoch(totals: Array, params: Array, features: FeatureVectors) -> None:
    """Write the penalty at ``params`` into one epoch's ``totals``, and ``params`` too if it has those columns."""
    output_count, width = params.shape
    penalty = 0.0
    for k in range(output_count):
        for j in range(width):
            penalty += compute_elastic_net(params[k, j], features.l1[j], features.l2[j])
    totals[PENALTY_COLUMN] = penalty
    for index in range(len(totals) - FIRST_PARAM_COLUMN):
        totals[FIRST_PARAM_COLUMN + index] = params[index // width, index % width]


@functools.cache
def make_epoch_kernel[Workspace](layout: str, method: StepMethod[Workspace]) -> EpochKernel[Workspace]:
    """Return the kernel that applies ``method`` to rows of the given ``layout``."""
    run_chunk = register_inline(method.run_chunk)
    begin_epoch = register_inline(method.begin_epoch)
    end_epoch = register_inline(method.end_epoch)

    def run_chunks(
        source: ChunkSource,
        first_chunk: int,
        stop_chunk: int,
        all_rows: Chunk,
        args: EpochArgs[Workspace],
        epoch_totals: Array,
    ) -> None:
        """Run chunks ``first_chunk`` to ``stop_chunk``, numbered across epochs. Mutates the state and the totals."""
        chunks_per_epoch = count_chunks_per_epoch(source)
        steps_per_epoch = -(-source.order.shape[1] // args.batch_size)
        steps_per_chunk = source.chunk_size // args.batch_size
        for chunk_index in range(first_chunk, stop_chunk):
            epoch = chunk_index // chunks_per_epoch
            index_in_epoch = chunk_index % chunks_per_epoch
            epoch_first_step = args.first_step + epoch * steps_per_epoch
            if index_in_epoch == 0:
                begin_epoch(all_rows, args)
            step = epoch_first_step + index_in_epoch * steps_per_chunk
            epoch_totals[epoch, LOSS_COLUMN] += run_chunk(get_chunk(source, chunk_index), step, args)
            if index_in_epoch == chunks_per_epoch - 1:
                end_epoch(epoch_first_step + steps_per_epoch, args)
                _record_epoch(epoch_totals[epoch], args.state.params, args.features)

    kernel: EpochKernel[Workspace] = compile_kernel(run_chunks, f"{layout} {method.variant}", cache=method.is_cacheable)
    return kernel
