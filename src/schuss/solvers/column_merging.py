"""Merge the sparse columns that have a non-zero in only one row, under an L2 penalty.

Most words of a text occur once. Under an L2 penalty, a row's singleton columns get coefficients in proportion to
``x / l2``, so one column that holds their norm gives the same scores at the same penalty. That holds in every fold.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from schuss.backends.selection import is_in_host_memory
from schuss.data.blocks import Array, Csr, MemorySource
from schuss.problem.problem import Evaluation, Problem
from schuss.solvers.base import CheckpointHook, Solver, StepResult
from schuss.solvers.state import SolverState, TrainingState

MIN_REMOVED_COLUMNS = 10_000
"""Fewer columns do not slow a solver enough to repay a copy of the rows."""

MIN_SOLVER_REMOVED_FRACTION = 0.5
"""One fit repays the copy only if its vectors shrink by this fraction."""


class ColumnMerging(NamedTuple):
    """The problem on merged columns. An original parameter is ``factors`` times the merged one at ``sources``."""

    problem: Problem
    sources: Array
    factors: Array

    def expand_params(self, params: Array) -> Array:
        """Return the original problem's parameters."""
        expanded: Array = params.take(self.sources, axis=1)
        expanded *= self.factors
        return expanded

    def merge_params(self, params: Array, scale: Array) -> Array:
        """Return merged parameters with the scores of ``params``. ``scale`` is that of the original objective."""
        weights = self.factors * np.square(np.append(scale, 1.0))
        width = self.problem.shape[1]
        squared_norms = np.bincount(self.sources, weights * self.factors, width)
        sums = [np.bincount(self.sources, weights * output_params, width) for output_params in params]
        merged: Array = np.array(sums) / (squared_norms + (squared_norms == 0))
        return merged

    def count_nonzeros(self, params: Array) -> int:
        """Return the number of non-zero coefficients in `expand_params`."""
        return int(np.count_nonzero(params, axis=0)[self.sources[:-1]] @ (self.factors[:-1] != 0))


def merge_singleton_columns(problem: Problem, min_removed_fraction: float = 0.0) -> ColumnMerging | None:
    """Return the merging, which drops empty columns too, or None if it does not apply or would remove too few."""
    executor = problem.executor
    objective = problem.objective
    is_ridge = not objective.l1_ratio and objective.penalty_factors is None and objective.signs is None
    if not (is_ridge and problem.targets.is_sparse and is_in_host_memory(executor) and executor.block_count == 1):
        return None
    block = executor.get_operator(0).block
    X = block.X
    assert isinstance(X, Csr)
    max_shared_count = (
        X.column_count - block.row_count - max(MIN_REMOVED_COLUMNS, min_removed_fraction * X.column_count)
    )
    if max_shared_count < 0:
        return None
    columns = X.indices[X.entry_range].astype(np.intp)
    is_shared = (np.bincount(columns, minlength=X.column_count) > 1) | (objective.center != 0) | objective.frozen
    shared_count = int(np.count_nonzero(is_shared))
    if shared_count > max_shared_count:
        return None

    values = X.data[X.entry_range].astype(float, copy=False)  # a norm rounded to float32 would change the objective
    rows = np.repeat(np.arange(block.row_count), np.diff(X.indptr))
    is_singleton = ~is_shared[columns]
    singleton_rows = rows[is_singleton]
    singleton_columns = columns[is_singleton]
    standardized = values[is_singleton] / objective.scale[singleton_columns]
    norms = np.sqrt(np.bincount(singleton_rows, np.square(standardized), block.row_count))
    width = shared_count + block.row_count
    sources = np.append(np.maximum(np.cumsum(is_shared) - 1, 0), width)
    factors = np.append(is_shared, 1.0)
    sources[singleton_columns] = shared_count + singleton_rows
    factors[singleton_columns] = (
        standardized / objective.scale[singleton_columns] / (norms + (norms == 0))[singleton_rows]
    )

    # Each row ends with its own merged column.
    row_stops = np.cumsum(np.bincount(rows[~is_singleton], minlength=block.row_count))
    data = np.insert(values[~is_singleton], row_stops, norms)
    indices = np.insert(sources[columns[~is_singleton]], row_stops, np.arange(shared_count, width))
    indptr = np.append(0, row_stops + np.arange(1, block.row_count + 1))
    merged_X = Csr(data, indices.astype(X.indices.dtype), indptr.astype(X.indptr.dtype), width)
    merged_objective = dataclasses.replace(
        objective,
        center=objective.center[is_shared],
        scale=objective.scale[is_shared],
        frozen=objective.frozen[is_shared],
    ).pad_features(width)
    source = MemorySource(dataclasses.replace(block, X=merged_X))
    merged_executor = executor.open_child(source, executor.thread_count)
    return ColumnMerging(Problem(merged_executor, problem.loss, merged_objective, problem.targets), sources, factors)


class MergedSolver:
    """A `Solver` of ``problem`` that runs ``solver`` on the merged columns."""

    def __init__(self, problem: Problem, merging: ColumnMerging, solver: Solver) -> None:
        self.problem = problem
        self.merging = merging
        self.solver = solver

    @property
    def name(self) -> str:
        return self.solver.name

    def run_epochs(self, state: TrainingState, max_epoch_count: int, save_checkpoint: CheckpointHook, /) -> StepResult:
        if state.solver_state is not None and _has_axis(state.solver_state, self.problem.shape[1]):
            state.solver_state = None  # from a checkpoint of a run on all columns, which continues from its parameters
        state.params = self.merging.merge_params(state.params, self.problem.objective.scale)
        try:
            return self.solver.run_epochs(state, max_epoch_count, lambda: None)
        finally:
            state.params = self.merging.expand_params(state.params)

    def get_solution(self, state: TrainingState) -> Array:
        return state.params

    def get_cached_evaluation(self, state: TrainingState) -> Evaluation | None:
        evaluation = self.solver.get_cached_evaluation(state)
        return evaluation and evaluation._replace(gradient=np.zeros(0))


def _has_axis(solver_state: SolverState, length: int) -> bool:
    """Return whether any array of ``solver_state`` has an axis of this ``length``."""
    return any(isinstance(value, np.ndarray) and length in value.shape for value in vars(solver_state).values())


def build_on_merged_columns(problem: Problem, build_solver: Callable[[Problem], Solver]) -> Solver:
    """Return ``build_solver(problem)`` or, if merging removes most columns, a `MergedSolver` around it."""
    merging = merge_singleton_columns(problem, MIN_SOLVER_REMOVED_FRACTION) if problem.objective.alpha else None
    return build_solver(problem) if merging is None else MergedSolver(problem, merging, build_solver(merging.problem))
