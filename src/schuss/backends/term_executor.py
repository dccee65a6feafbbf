"""The executor of an additive model, which presents another executor's bin codes as the columns of a `TermBasis`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

from schuss.backends.block_operator import BlockOperator
from schuss.backends.cpu.coded.operator import CodedOperator
from schuss.backends.executor import BlockResult, EpochTask, Executor
from schuss.backends.local_executor import LocalExecutor
from schuss.backends.queries import OptimizerState
from schuss.data.term_basis import TermBasis

CODE_WORK = 12
"""A code takes as long as about this many dense features."""


class TermExecutor:
    """Runs each query on a `CodedOperator`, wherever the blocks of ``stored`` are."""

    def __init__(self, stored: Executor, basis: TermBasis) -> None:
        if isinstance(stored, LocalExecutor):
            stored.entry_work = CODE_WORK
        self.stored = stored
        self.basis = basis
        self.feature_count = basis.parameter_count
        self.block_count = stored.block_count
        self.xp = stored.xp
        self.is_resident = stored.is_resident
        self.replica_count = stored.replica_count

    @property
    def is_parallel(self) -> bool:
        return self.stored.is_parallel

    @property
    def round_count(self) -> int | None:
        return self.stored.round_count

    def map_reduce[*Args, Result](
        self, query: Callable[[Any, *Args], Result], /, *args: *Args, whole_blocks: bool = False
    ) -> Result:
        run_query = cast("Callable[[Any, *Args], Result]", functools.partial(_run_query, self.basis, query))
        return self.stored.map_reduce(run_query, *args, whole_blocks=whole_blocks)

    def run_epochs(self, task: EpochTask, state: OptimizerState, step: int, skip: int, /) -> Iterator[BlockResult]:
        raise NotImplementedError("The first-order optimizers have no kernel for bin codes.")


def _run_query(basis: TermBasis, query: Callable[..., Any], operator: BlockOperator, *args: Any) -> Any:
    return query(CodedOperator(operator, basis), *args)
