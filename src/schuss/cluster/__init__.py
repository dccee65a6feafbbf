"""Reading, training and scoring on a Dask cluster, with the same encoders, solvers and kernels as on one machine.

The rows are split into shards that depend only on the data. Each shard is the result of a Dask task, and each query is
a pure function of a shard, so Dask can recompute whatever a lost worker held. Dask is an optional dependency, and is
imported only when one of these functions is called with a cluster.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from schuss.errors import OptionError, ResourceError, format_option
from schuss.features.datasets import DatasetContext
from schuss.features.encoder import BatchObserver, EncodedBatch, Encoder
from schuss.features.matrices import InputData
from schuss.features.targets import Task, VectorArgument
from schuss.options import Settings


def connect_cluster(settings: Settings) -> AbstractContextManager[Settings]:
    """Return a context that yields ``settings`` with an open `Session` as its ``cluster``, if that option is set."""
    return nullcontext(settings) if settings.cluster is None else _connect_cluster(settings)


@contextmanager
def _connect_cluster(settings: Settings) -> Iterator[Settings]:
    """Yield ``settings`` with an open `Session` as its ``cluster``."""
    if settings.device != "cpu":
        raise OptionError(
            f"{format_option('cluster')} and {format_option('device', 'cuda')} cannot be combined: "
            "the workers train on their CPUs."
        )
    try:
        from schuss.cluster.connection import open_session
    except ImportError as error:
        raise ResourceError(f"A cluster needs Dask ({error}). Install it with: pip install '.[cluster]'") from None
    with open_session(settings.cluster, settings.threads) as session:
        yield dataclasses.replace(settings, cluster=session)


def open_distributed_training_data(
    data: InputData, target: VectorArgument, settings: Settings, task: Task
) -> DatasetContext:
    """Fit an encoder to ``data`` and encode it, on the workers. ``settings`` must come from `connect_cluster`."""
    from schuss.cluster.datasets import open_training_shards

    return open_training_shards(data, target, settings, task)


def open_distributed_encoded_data(
    encoder: Encoder,
    data: InputData,
    target: VectorArgument,
    settings: Settings,
    *,
    extend_vocabulary: bool,
    observer: BatchObserver | None = None,
) -> DatasetContext:
    """Encode labeled rows with ``encoder``, on the workers. ``settings`` must come from `connect_cluster`."""
    from schuss.cluster.datasets import open_update_shards

    return open_update_shards(encoder, data, target, settings, extend_vocabulary, observer)


def map_shards[Result](
    encoder: Encoder,
    data: InputData,
    settings: Settings,
    function: Callable[[Iterator[EncodedBatch]], Result],
    *,
    labeled: bool = False,
    target: VectorArgument = None,
    keep: Sequence[str] = (),
) -> Iterator[Result]:
    """Call ``function`` on the encoded batches of each shard of new rows, and yield the results in row order.

    ``labeled``, ``target`` and ``keep`` are as in `schuss.features.datasets.encode_rows`.
    """
    with _connect_cluster(settings) as settings:
        from schuss.cluster.datasets import plan_scoring

        plan = plan_scoring(encoder, data, target, settings, function, labeled, keep)
        yield from settings.cluster.iter_results("score", plan.function, plan.inputs)


def map_reduce_shards[Result](
    encoder: Encoder,
    data: InputData,
    settings: Settings,
    function: Callable[[Iterator[EncodedBatch]], Result],
    *,
    labeled: bool = False,
    target: VectorArgument = None,
    keep: Sequence[str] = (),
) -> Result:
    """Like `map_shards`, but merge the results on the workers with `schuss.backends.summaries.merge_results`."""
    with _connect_cluster(settings) as settings:
        from schuss.cluster.datasets import plan_scoring

        plan = plan_scoring(encoder, data, target, settings, function, labeled, keep)
        result: Result = settings.cluster.map_reduce("score", plan.function, plan.inputs)
        return result
