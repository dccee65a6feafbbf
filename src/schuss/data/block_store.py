"""Storage of the design matrix within a memory budget: in memory if it fits, and otherwise in a temporary file."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack

import numpy as np

from schuss.data.blocks import Array, Block, BlockSource, MemorySource, flatten_block, unflatten_block
from schuss.data.disk_source import DiskSource
from schuss.data.spill_files import open_spill_file, translate_spill_errors
from schuss.errors import ResourceError, format_option
from schuss.options import Settings, parse_bytes

DEFAULT_MEMORY_BYTES = 8 * 2**30
"""Assumed on a system that does not report its memory."""

MAX_BLOCK_BYTES = 64 * 2**20

MAX_BLOCKS_PER_BATCH = 256
"""A batch is scattered over at most this many blocks. Otherwise the write count would be quadratic in the data size."""

BUFFER_HEADROOM = 1.1
"""The ratio of a buffer's capacity to its extrapolated final length."""


def get_memory_budget(settings: Settings) -> int:
    """Return the option ``memory`` in bytes; by default half of what the machine or container has."""
    if settings.memory is not None:
        return parse_bytes(settings.memory) or 0
    return _get_memory_limit() // 2


def check_coefficients_fit(feature_count: int, classes: Array | None, settings: Settings) -> None:
    """Raise `ResourceError` if the coefficients of a model with these ``classes`` alone exceed the memory budget."""
    output_count = 1 if classes is None or len(classes) < 3 else len(classes)
    byte_count = 8 * feature_count * output_count
    if byte_count > (budget := get_memory_budget(settings)):
        shape = f"{feature_count:,} features" + (f" for each of {output_count:,} classes" if output_count > 1 else "")
        size = f"{math.ceil(byte_count / 1e6)}MB"
        raise ResourceError(
            f"The coefficients alone take {size}, for {shape}, and the memory budget is {budget / 1e6:.0f}MB. "
            f"Set at least {format_option('memory', size)}, or leave columns out with {format_option('ignore')}."
        )


@functools.cache
def _get_memory_limit() -> int:
    """Return the container's memory limit, or else the machine's memory, in bytes."""
    import proclimits

    container = proclimits.get_memory_budget()
    return container.limit if container else proclimits.get_machine_memory_bytes() or DEFAULT_MEMORY_BYTES


def store_blocks(blocks: Iterable[Block], row_count: int, settings: Settings, stack: ExitStack) -> BlockSource:
    """Return a source of ``blocks``, which have ``row_count`` rows in all. Its file lasts until ``stack`` closes."""
    budget = get_memory_budget(settings)
    max_resident_bytes = budget // 3  # the parsed table and the solver need memory too
    batch_bytes = budget // 16
    max_batch_bytes = budget // 12

    blocks = iter(blocks)
    head = _concatenate_head(blocks, row_count, max_resident_bytes)
    head_bytes = count_bytes(head)
    if head_bytes <= max_resident_bytes:
        return MemorySource(head)

    block_count = math.ceil(head_bytes * row_count / head.row_count / min(batch_bytes, MAX_BLOCK_BYTES))
    # Unused capacity is a hole in the file. A shuffled block gets double, since the last rows may be the longest.
    capacity_ratio = (2 if settings.shuffle else 1) * row_count / head.row_count / block_count
    capacities = {name: math.ceil(capacity_ratio * len(array)) for name, array in flatten_block(head).items()}
    with translate_spill_errors():
        source = DiskSource(head.X.shape[1], open_spill_file(stack))
    blocks = itertools.chain(iter([head]), blocks)
    del head  # it is freed once it has been written
    batches = split_blocks(coalesce_blocks(blocks, batch_bytes), max_batch_bytes)
    _scatter_batches(batches, source, block_count, capacities, settings)
    return source


def _concatenate_head(blocks: Iterator[Block], row_count: int, max_bytes: int) -> Block:
    """Concatenate ``blocks``, which have ``row_count`` rows in all, and stop consuming them once past ``max_bytes``.

    Each block is copied as it arrives, so the peak memory is the result and one block.
    """
    buffers: dict[str, Array] = {}
    lengths: Counter[str] = Counter()
    copied_row_count = 0
    copied_bytes = 0
    for block in blocks:
        if block.row_count == row_count:
            return block
        copied_row_count += block.row_count
        copied_bytes += count_bytes(block)
        for name, array in flatten_block(block).items():
            start = lengths[name]
            stop = start + len(array)
            if name not in buffers or stop > len(buffers[name]):
                # Extrapolate from the rows so far. Pages that are never written take no memory.
                growth = min(BUFFER_HEADROOM * row_count / copied_row_count, BUFFER_HEADROOM + max_bytes / copied_bytes)
                buffer = np.empty(int(stop * growth), array.dtype)
                buffer[:start] = buffers.get(name, array)[:start]
                buffers[name] = buffer
            buffers[name][start:stop] = array
            lengths[name] = stop
        if copied_bytes > max_bytes:
            break
    return unflatten_block({name: buffer[: lengths[name]] for name, buffer in buffers.items()}, block.X.shape[1])


def _scatter_batches(
    batches: Iterable[Block], source: DiskSource, block_count: int, capacities: Mapping[str, int], settings: Settings
) -> None:
    """Append an equal random part of each batch to each of ``block_count`` blocks, so that each is a random sample.

    Without ``settings.shuffle``, the rows keep their order, and each block is filled before the next is started.
    """
    rng = np.random.default_rng(settings.seed)
    block_indices: list[int | None] = [None] * block_count  # in `source`, by partition; a full block is replaced
    rounds = (rng.permutation(block_count).tolist() if settings.shuffle else [0] for _ in itertools.count())
    partitions = itertools.chain.from_iterable(rounds)

    def append_batch(batch: Block) -> None:
        chunks = _split_evenly(batch, min(block_count, MAX_BLOCKS_PER_BATCH))
        for chunk, partition in zip(chunks, partitions, strict=False):
            block_indices[partition] = source.append_rows(block_indices[partition], chunk, capacities)
        source.file.flush()

    for batch in batches:
        with translate_spill_errors():
            append_batch(batch.take_rows(rng.permutation(batch.row_count)) if settings.shuffle else batch)


def count_bytes(block: Block) -> int:
    """Return the size of the block's rows."""
    return sum(array.nbytes for array in flatten_block(block).values())


def concatenate_blocks(blocks: Sequence[Block]) -> Block:
    """Return the rows of several blocks as one."""
    if len(blocks) == 1:
        return blocks[0]
    flattened = [flatten_block(block) for block in blocks]
    concatenated = {name: np.concatenate([arrays[name] for arrays in flattened]) for name in flattened[0]}
    return unflatten_block(concatenated, blocks[0].X.shape[1])


def coalesce_blocks(blocks: Iterable[Block], min_bytes: int) -> Iterator[Block]:
    """Concatenate consecutive blocks until each result but the last has ``min_bytes``, or `MAX_BLOCK_BYTES`."""
    pending: list[Block] = []
    pending_bytes = 0
    for block in blocks:
        pending.append(block)
        pending_bytes += count_bytes(block)
        if pending_bytes >= min(min_bytes, MAX_BLOCK_BYTES):
            yield concatenate_blocks(pending)
            pending = []
            pending_bytes = 0
    if pending:
        yield concatenate_blocks(pending)


def split_blocks(blocks: Iterable[Block], max_bytes: int) -> Iterator[Block]:
    """Yield the rows as views of at most about ``max_bytes``."""
    for block in blocks:
        yield from _split_evenly(block, math.ceil(count_bytes(block) / max_bytes))


def _split_evenly(block: Block, chunk_count: int) -> Iterator[Block]:
    """Return up to ``chunk_count`` non-empty views whose row counts differ by at most 1."""
    chunk_count = min(chunk_count, block.row_count)
    bounds = [block.row_count * index // max(chunk_count, 1) for index in range(chunk_count + 1)]
    return itertools.starmap(block.slice_rows, itertools.pairwise(bounds))
