"""Redistribute the rows among the shards at random, so that each shard is a uniform sample of the data.

Local SGD requires this. If the data is sorted by label, the mean of single-class models does not fit either class.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from distributed import Future

from schuss.cluster.session import Session
from schuss.cluster.worker_storage import EncodedShard, get_max_block_bytes
from schuss.data.block_store import concatenate_blocks, count_bytes
from schuss.data.blocks import Block
from schuss.options import Settings

MAX_FAN_OUT = 16
"""The maximum number of shards in one all-to-all exchange."""


def shuffle_shards(
    session: Session, shards: Sequence[Future], settings: Settings, seed_path: tuple[int, ...] = ()
) -> list[Future]:
    """Return new shards of the same rows. ``seed_path`` gives each exchange its own random stream.

    Above `MAX_FAN_OUT` shards the exchange has stages, within groups and then across them, to avoid a task per pair.
    """
    if len(shards) <= MAX_FAN_OUT:
        return _exchange_rows(session, shards, len(shards), settings, (*seed_path, 0))
    groups = [
        _exchange_rows(session, shards[start : start + MAX_FAN_OUT], MAX_FAN_OUT, settings, (*seed_path, 0, start))
        for start in range(0, len(shards), MAX_FAN_OUT)
    ]
    shuffled = []
    for number, cross_group in enumerate(zip(*groups, strict=True), 1):
        shuffled += shuffle_shards(session, cross_group, settings, (*seed_path, number))
    return shuffled


def _exchange_rows(
    session: Session, shards: Sequence[Future], bucket_count: int, settings: Settings, seed_path: tuple[int, ...]
) -> list[Future]:
    """Send each row of ``shards`` to one of ``bucket_count`` new shards, uniformly at random."""
    inputs = [
        (shard, (settings.seed, *seed_path, shard_index), bucket, bucket_count)
        for bucket in range(bucket_count)
        for shard_index, shard in enumerate(shards)
    ]
    fragments = session.submit_calls("scatter", partial(_extract_bucket, settings=settings), inputs)
    fragments_by_bucket = list(itertools.batched(fragments, len(shards)))
    return session.submit_calls("interleave", partial(_interleave_fragments, settings=settings), fragments_by_bucket)


def _iter_bucket_rows(shard: EncodedShard, seed: Sequence[int], bucket: int, bucket_count: int) -> Iterator[Block]:
    """Yield the rows of each block that fall in ``bucket``. Calls with equal ``seed`` partition the rows."""
    rng = np.random.default_rng(seed)
    for block in shard:
        buckets = rng.integers(bucket_count, size=block.row_count, dtype=np.uint16)
        yield block.take_rows(np.flatnonzero(buckets == bucket))


def _extract_bucket(
    shard: EncodedShard, seed: Sequence[int], bucket: int, bucket_count: int, settings: Settings
) -> EncodedShard:
    """Return the rows of ``shard`` that fall in ``bucket``."""
    return EncodedShard.from_blocks(_iter_bucket_rows(shard, seed, bucket, bucket_count), settings)


def _interleave_fragments(*fragments: EncodedShard, settings: Settings) -> EncodedShard:
    """Return the rows of ``fragments`` as one shard, in which every block samples all of them."""
    byte_count = sum(count_bytes(block) for fragment in fragments for block in fragment)
    block_count = math.ceil(byte_count / get_max_block_bytes(settings))

    def build_block(index: int) -> Block:
        samples = (_iter_bucket_rows(fragment, [settings.seed], index, block_count) for fragment in fragments)
        return concatenate_blocks(list(itertools.chain.from_iterable(samples)))

    blocks = map(build_block, range(block_count))
    return EncodedShard(fragments[0].budget, (block for block in blocks if block.row_count))
