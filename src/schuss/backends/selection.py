"""Choose the executor and the backend that the settings ask for."""

import contextlib
from collections.abc import Iterator
from typing import TypeGuard, cast

from schuss.backends import cuda
from schuss.backends.cpu.operator import CpuOperator
from schuss.backends.executor import Executor
from schuss.backends.local_executor import LocalExecutor
from schuss.data.block_store import get_memory_budget
from schuss.data.blocks import BlockSource
from schuss.data.device import get_device
from schuss.errors import OptionError, format_option
from schuss.options import Settings
from schuss.parallel import count_cores


def open_executor(
    source: BlockSource, settings: Settings, output_count: int
) -> contextlib.AbstractContextManager[Executor]:
    """Return a context manager for the executor of ``source``, which on exit waits for its threads."""
    if settings.cluster is not None:
        # A source on a cluster is its own executor.
        if not hasattr(source, "map_reduce"):
            raise OptionError(
                f"{format_option('cluster')} serves train, update, predict and evaluate, and has no effect here."
            )
        return contextlib.nullcontext(cast(Executor, source))
    thread_count = settings.threads or count_cores()
    if settings.device == "cuda":
        return _open_cuda_executor(source, settings, thread_count, output_count)
    if source.is_resident and get_device(source.load_block(0).X):
        raise OptionError(
            f"The data is on a GPU. Pass {format_option('device', 'cuda')} to train there, or copy it to the host."
        )
    return LocalExecutor(source, CpuOperator, thread_count, output_count, get_memory_budget(settings))


def is_in_host_memory(executor: Executor) -> TypeGuard[LocalExecutor]:
    """Return whether the rows stay in this process's memory, on the CPU backend."""
    return is_on_local_cpu(executor) and executor.is_resident


def is_on_local_cpu(executor: Executor) -> TypeGuard[LocalExecutor]:
    """Return whether this process's CPU backend reads the rows, from memory or from disk."""
    return isinstance(executor, LocalExecutor) and executor.operator_factory is CpuOperator


@contextlib.contextmanager
def _open_cuda_executor(
    source: BlockSource, settings: Settings, thread_count: int, output_count: int
) -> Iterator[Executor]:
    cuda.check_available()
    from schuss.backends.cuda.operator import CudaOperator
    from schuss.backends.cuda.source import open_device_source

    with (
        open_device_source(source, settings, output_count) as device_source,
        LocalExecutor(
            device_source, CudaOperator, thread_count, output_count, device_source.memory_budget, xp=CudaOperator.xp
        ) as executor,
    ):
        yield executor
