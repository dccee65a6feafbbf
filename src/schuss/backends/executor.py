"""The interface through which solvers reach the rows, whether in memory, on disk, on a GPU or on a cluster."""

from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple, Protocol

from schuss.backends.queries import OptimizerState
from schuss.data.blocks import Array


class BlockResult(NamedTuple):
    """The outcome of an `EpochTask` on one block."""

    epoch_totals: Array
    """The result of `BlockOperator.run_epochs`: each epoch's sum of losses and final penalty."""
    step_count: int
    """The number of updates in each epoch."""
    rates: Array
    """Each epoch's last learning rate."""


class EpochTask(Protocol):
    """One or more epochs of a first-order optimizer, which can be run on any block."""

    def get_block_order(self, block_count: int, /) -> Sequence[int]:
        """Return the order in which to visit the blocks."""

    def count_averaged_iterates(self, step_count: int, /) -> int:
        """Return the number of iterates in the average after ``step_count`` updates."""

    def __call__(self, operator: Any, block_index: int, state: OptimizerState, step: int, /) -> BlockResult:
        """Update ``state`` in place on one block, starting from update number ``step``."""


class Executor(Protocol):
    """Runs queries and first-order epochs on all blocks of a data set."""

    @property
    def feature_count(self) -> int: ...

    @property
    def block_count(self) -> int: ...

    @property
    def xp(self) -> ModuleType:
        """NumPy or CuPy: the array module of the vectors that `BlockOperator.multiply_hessian` takes without a copy."""

    @property
    def is_resident(self) -> bool:
        """Whether the rows stay in memory. If not, a pass is expensive, and solvers combine queries into one."""

    @property
    def is_parallel(self) -> bool:
        """Whether `map_reduce` divides its work, and so computes a full gradient faster than an epoch kernel."""

    @property
    def replica_count(self) -> int:
        """The number of copies of the state that `run_epochs` updates on separate shards and then averages."""

    @property
    def round_count(self) -> int | None:
        """The number of communication rounds so far, or None if the rows are in this process."""

    def map_reduce[*Args, Result](
        self, query: Callable[[Any, *Args], Result], /, *args: *Args, whole_blocks: bool = False
    ) -> Result:
        """Call ``query(operator, *args)`` for every `BlockOperator`, and combine the results with `merge_results`.

        On a cluster, ``query`` and ``args`` must be picklable. With ``whole_blocks``, blocks are not split among
        threads, so that the result does not depend on the thread count.
        """

    def run_epochs(
        self, task: EpochTask, state: OptimizerState, step: int, finished_block_count: int, /
    ) -> Iterator[BlockResult]:
        """Run ``task`` on each block after the first ``finished_block_count``, updating ``state`` in place.

        ``step`` is the number of updates so far. ``state`` can be saved whenever a result is yielded.
        """
