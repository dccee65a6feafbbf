"""The rows that a worker holds between tasks: in memory up to its budget, and then in unlinked temporary files.

Dask frees these objects with their tasks, and pickles one to move it. Spilling does not change any result.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any, ClassVar, NamedTuple, Self

from distributed import get_worker

from schuss.backends.local_executor import LocalExecutor
from schuss.data.block_store import (
    MAX_BLOCK_BYTES,
    coalesce_blocks,
    concatenate_blocks,
    count_bytes,
    get_memory_budget,
    split_blocks,
)
from schuss.data.blocks import Block
from schuss.data.disk_source import DiskSource
from schuss.data.spill_files import Spool, open_spill_file, translate_spill_errors
from schuss.features.batch_cache import BatchStatistics
from schuss.features.table_batch import TableBatch
from schuss.options import Settings, parse_bytes

MIN_BLOCKS_PER_BUDGET = 16


def get_worker_budget(settings: Settings) -> int:
    """Return the option ``memory`` in bytes. The default is at most half of this worker's memory limit."""
    budget = get_memory_budget(settings)
    limit = get_worker().memory_manager.memory_limit
    return min(budget, limit // 2) if limit and settings.memory is None else budget


def get_max_block_bytes(settings: Settings) -> int:
    """Return the size of a block. It depends on the option ``memory``, but not on the worker."""
    memory = parse_bytes(settings.memory)
    return min(memory // MIN_BLOCKS_PER_BUDGET, MAX_BLOCK_BYTES) if memory else MAX_BLOCK_BYTES


class _WorkerStorage:
    """Memory accounting. All ``instances`` of a subclass in this process share ``budget_fraction`` of ``budget``."""

    instances: ClassVar[weakref.WeakSet[Any]]
    budget_fraction: ClassVar[float]
    _accounting_lock: ClassVar[threading.Lock] = threading.Lock()

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.resident_bytes = 0
        self.lock = threading.Lock()
        self._stack = ExitStack()
        weakref.finalize(self, self._stack.close)
        with self._accounting_lock:
            self.instances.add(self)

    def _reserve_memory(self, byte_count: int) -> bool:
        """Add ``byte_count`` to ``resident_bytes`` if it fits in the budget, and return whether it does."""
        with self._accounting_lock:
            used_bytes = sum(instance.resident_bytes for instance in self.instances)
            fits = used_bytes + byte_count <= self.budget * self.budget_fraction
            if fits:
                self.resident_bytes += byte_count
        return fits

    def __sizeof__(self) -> int:
        """Return the size by which Dask schedules transfers."""
        return self.resident_bytes


class ParseSummary(NamedTuple):
    """The statistics of the first pass over a shard, None if it had no batch, and the notes of its readers."""

    statistics: BatchStatistics | None
    notes: list[str]


class ParsedShard(_WorkerStorage):
    """The parsed batches of one shard, before encoding."""

    instances: ClassVar[weakref.WeakSet[Any]] = weakref.WeakSet()
    budget_fraction = 1 / 4

    def __init__(self, budget: int, batches: Iterable[TableBatch] = (), summary: ParseSummary | None = None) -> None:
        super().__init__(budget)
        self.summary = summary or ParseSummary(None, [])
        self._spool: Spool[TableBatch] = Spool(budget, self._stack)
        for batch in batches:
            self.add_batch(batch)

    def add_batch(self, batch: TableBatch) -> None:
        """Append ``batch``. Once one does not fit in memory, it and all later ones are spilled."""
        if not self._reserve_memory(batch.nbytes):
            self._spool.free_bytes = -1
        self._spool.add_batch(batch)

    def iter_batches(self) -> Iterator[TableBatch]:
        """Yield the batches in order. The lock is held throughout, since readers would share a file position."""
        with self.lock:
            yield from self._spool.iter_batches()

    def __reduce__(self) -> tuple[Callable[..., "ParsedShard"], tuple[Any, ...]]:
        return ParsedShard, (self.budget, list(self.iter_batches()), self.summary)


class EncodedShard(_WorkerStorage):
    """The encoded rows of one shard, as a `BlockSource`. ``executor`` caches their operators, and is not pickled."""

    instances: ClassVar[weakref.WeakSet[Any]] = weakref.WeakSet()
    budget_fraction = 1 / 3

    def __init__(self, budget: int, blocks: Iterable[Block]) -> None:
        super().__init__(budget)
        self.block_sizes: list[int] = []
        self.executor: LocalExecutor | None = None
        self._resident_blocks: list[Block] = []
        self._disk_source: DiskSource | None = None
        for block in blocks:
            self.block_sizes.append(block.row_count)
            if self._disk_source is None and self._reserve_memory(count_bytes(block)):
                self._resident_blocks.append(block)
            else:
                self._spill_block(block)

    @classmethod
    def from_blocks(cls, blocks: Iterable[Block], settings: Settings) -> Self:
        """Return a shard of the rows of ``blocks``, regrouped into blocks of about `get_max_block_bytes`."""
        max_bytes = get_max_block_bytes(settings)
        return cls(get_worker_budget(settings), coalesce_blocks(split_blocks(blocks, max_bytes), max_bytes // 3))

    def _spill_block(self, block: Block) -> None:
        """Append ``block`` to the temporary file."""
        with translate_spill_errors():
            if self._disk_source is None:
                self._disk_source = DiskSource(block.X.shape[1], open_spill_file(self._stack))
            self._disk_source.append_rows(None, block, defaultdict(int))
            self._disk_source.file.flush()

    @property
    def is_resident(self) -> bool:
        return self._disk_source is None

    @property
    def feature_count(self) -> int:
        return int(self.load_block(0).X.shape[1])

    def load_block(self, index: int) -> Block:
        if index < len(self._resident_blocks) or self._disk_source is None:
            return self._resident_blocks[index]
        return self._disk_source.load_block(index - len(self._resident_blocks))

    def __iter__(self) -> Iterator[Block]:
        return map(self.load_block, range(len(self.block_sizes)))

    def __reduce__(self) -> tuple[Callable[..., "EncodedShard"], tuple[Any, ...]]:
        return _rebuild_shard, (self.budget, list(self))


def _rebuild_shard(budget: int, blocks: list[Block]) -> EncodedShard:
    """Unpickle a shard. Its blocks are copied, since received arrays may be unaligned."""
    return EncodedShard(budget, (concatenate_blocks([block]) for block in blocks))
